//! Nodes of DataFusion's logical plan for what it cannot plan, or would plan wrongly. Only our translation reads them.

use std::cmp::Ordering;
use std::fmt::Formatter;
use std::sync::Arc;

use datafusion_common::{DFSchemaRef, Result};
use datafusion_expr::{Expr, Extension, LogicalPlan, UserDefinedLogicalNodeCore};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Hash)]
pub enum Marker {
    /// The WITH query with this id. Each use has a copy of its plan. `depth` counts the queries that enclose its definition.
    With { id: usize, depth: usize },
    /// A subquery in FROM that sees the tables before it.
    Lateral,
    /// INTERSECT or EXCEPT. Its input is the UNION ALL of the two sides.
    SetOperation { is_intersect: bool, is_all: bool },
    /// Its inputs are the first rows and the recursive term.
    Recursive { id: usize, is_distinct: bool },
    /// What that term reads under the query's own name.
    WorkTable(usize),
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Marked {
    pub marker: Marker,
    pub inputs: Vec<LogicalPlan>,
    schema: DFSchemaRef,
}

impl Marker {
    pub fn node(self, inputs: Vec<LogicalPlan>, schema: DFSchemaRef) -> LogicalPlan {
        LogicalPlan::Extension(Extension { node: Arc::new(Marked { marker: self, inputs, schema }) })
    }

    pub fn around(self, input: LogicalPlan) -> LogicalPlan {
        let schema = input.schema().clone();
        self.node(vec![input], schema)
    }
}

impl Marked {
    pub fn of(plan: &LogicalPlan) -> Option<&Self> {
        if let LogicalPlan::Extension(own) = plan { own.node.as_any().downcast_ref() } else { None }
    }
}

impl PartialOrd for Marked {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        (self.marker, &self.inputs)
            .partial_cmp(&(other.marker, &other.inputs))
            .filter(|order| order.is_ne() || self == other)
    }
}

impl UserDefinedLogicalNodeCore for Marked {
    fn name(&self) -> &str {
        "Marked"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        self.inputs.iter().collect()
    }

    fn schema(&self) -> &DFSchemaRef {
        &self.schema
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut Formatter) -> std::fmt::Result {
        write!(f, "{:?}", self.marker)
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, inputs: Vec<LogicalPlan>) -> Result<Self> {
        Ok(Self { marker: self.marker, inputs, schema: self.schema.clone() })
    }
}
