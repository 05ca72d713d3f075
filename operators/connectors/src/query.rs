//! The interface through which a query, such as a SQL statement, transforms a job's inputs.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{Fields, SchemaRef};
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::Result;
use timely::dataflow::StreamVec;

pub type Batches<'scope> = StreamVec<'scope, u64, DiffBatch>;

/// Stands for all columns among the names that a query compares, as in `SELECT DISTINCT *`.
pub const EVERY_COLUMN: &str = "*";

/// How a query compares a column's values with each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ComparedAs {
    /// In whatever type the column has.
    Inferred,
    /// After a cast to text, and the query computes nothing from its numbers without another cast.
    Text,
}

/// An input column whose texts a query may have to keep apart.
#[derive(Clone, Debug)]
pub struct ComparedColumn {
    pub how: ComparedAs,
    /// The same for all columns whose values meet, such as the two sides of a join.
    pub group: String,
}

/// A transformation between a job's inputs and its table. These methods work before the inputs' columns are known.
pub trait Query: Send + Sync + std::fmt::Display {
    fn holds_state(&self) -> bool;

    fn drops_rows(&self) -> bool;

    /// The input column that passes unchanged into the table's `column`, if any.
    fn source_of(&self, column: &str) -> Option<String>;

    /// The input columns whose text becomes part of the table's `column`.
    fn texts_in(&self, column: &str) -> Vec<String>;

    /// The input columns by whose values the query groups, joins or removes duplicates, and those that it only uses
    /// through casts, one of which is to text. The names are in lower case.
    fn compared_columns(&self) -> BTreeMap<String, ComparedColumn>;

    /// The name by which the query refers to an input.
    fn input_name(&self, nth: usize) -> &str;

    /// Plans the query for inputs with these schemas. `table` has the target table's columns, if it exists.
    fn plan(self: Arc<Self>, inputs: Vec<SchemaRef>, table: Option<Fields>) -> Result<Box<dyn PlannedQuery>>;
}

/// A query that has been planned.
pub trait PlannedQuery {
    fn schema(&self) -> SchemaRef;

    /// The columns that the query needs from an input, or `None` for all.
    fn columns(&self, nth: usize) -> Option<Vec<String>>;

    /// Builds the query's dataflow. `start` carries one row, in the run's first epoch.
    fn build<'scope>(self: Box<Self>, inputs: Vec<Batches<'scope>>, start: Batches<'scope>) -> Batches<'scope>;
}
