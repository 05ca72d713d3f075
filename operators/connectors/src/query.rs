//! The interface through which a query, such as a SQL statement, transforms a job's inputs.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{Fields, SchemaRef};
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::Result;
pub use differential_deltalake_formats::{is_text_column, text_column};
use timely::dataflow::StreamVec;

pub type Batches<'scope> = StreamVec<'scope, u64, DiffBatch>;

/// One input of a query's dataflow.
pub struct QueryInput<'scope> {
    pub batches: Batches<'scope>,
    /// Whether it never retracts a row.
    pub is_append_only: bool,
    /// Whether each run gives only its new rows, so that the query must store what it needs of the earlier ones.
    pub needs_state: bool,
}

/// A transformation between a job's inputs and its table. These methods work before the inputs' columns are known.
pub trait Query: Send + Sync + std::fmt::Display {
    fn holds_state(&self) -> bool;

    fn drops_rows(&self) -> bool;

    /// The input column that passes unchanged into the table's `column`, if any.
    fn source_of(&self, column: &str) -> Option<String>;

    /// The input columns whose text becomes part of the table's `column`.
    fn texts_in(&self, column: &str) -> Vec<String>;

    /// Whether the query may order or compute with an input column, so that its type matters.
    fn computes_with(&self, column: &str) -> bool;

    /// The name by which the query refers to an input.
    fn input_name(&self, nth: usize) -> &str;

    /// Plans the query for inputs with these schemas. `table` has the target table's columns, if it exists. `keys`
    /// are its merge keys and partition columns, in which different texts must stay apart. `input_bytes` decides the order of joins.
    ///
    /// An input of files also offers a [`text_column`] for each column of numbers whose text may differ from a cast's.
    fn plan(
        self: Arc<Self>,
        inputs: Vec<SchemaRef>,
        table: Option<Fields>,
        keys: &[String],
        input_bytes: &[u64],
    ) -> Result<Box<dyn PlannedQuery>>;
}

/// A query that has been planned.
pub trait PlannedQuery {
    fn schema(&self) -> SchemaRef;

    /// The text columns that the query needs from an input.
    fn text_columns(&self, nth: usize) -> Vec<String>;

    /// The columns that the query needs from an input, or `None` for all.
    fn columns(&self, nth: usize) -> Option<Vec<String>>;

    /// The names and types of the columns that the query reads from an input, without text columns.
    fn column_types(&self, nth: usize) -> BTreeMap<String, String>;

    /// Whether the query's state would hold a copy of an input's rows, and not only their groups.
    fn keeps_rows(&self, nth: usize) -> bool;

    /// A text that differs between two plans of one query unless each can restore the other's state.
    fn describe_state(&self) -> String;

    /// A source's filter that every row passes which the query needs from an input.
    fn source_filter(&self, nth: usize) -> Option<String>;

    /// Describes the plan, given whether each input never retracts a row.
    fn explain(&self, is_append_only: &[bool]) -> String;

    /// Builds the query's dataflow. `start` carries one row, in the epoch of the restored state or else the run's first.
    fn build<'scope>(self: Box<Self>, inputs: Vec<QueryInput<'scope>>, start: Batches<'scope>) -> Batches<'scope>;
}
