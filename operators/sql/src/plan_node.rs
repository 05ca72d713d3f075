//! The operators of a compiled query, as a tree.

use arrow::array::RecordBatch;
use arrow::datatypes::{FieldRef, SchemaRef};
use differential_deltalake_core::row::schema::type_name;

use crate::aggregate::Aggregate;
use crate::join::Join;
use crate::step::Step;

pub enum PlanNode {
    /// Reads these columns of the input with this index.
    Scan(usize, SchemaRef),
    /// One row with no columns, which a SELECT without FROM reads.
    Start,
    /// Rows of literals.
    Rows(RecordBatch),
    Step(Box<PlanNode>, Step),
    Union(Vec<PlanNode>),
    Join(Box<[PlanNode; 2]>, Join),
    Aggregate(Box<PlanNode>, Aggregate),
}

impl PlanNode {
    pub fn children(&self) -> &[PlanNode] {
        match self {
            Self::Scan(..) | Self::Start | Self::Rows(_) => &[],
            Self::Step(input, _) | Self::Aggregate(input, _) => std::slice::from_ref(input),
            Self::Union(inputs) => inputs,
            Self::Join(inputs, _) => &inputs[..],
        }
    }

    /// `None` if the node has no columns, or no rows.
    pub fn schema(&self) -> Option<SchemaRef> {
        match self {
            Self::Scan(_, schema) | Self::Step(_, Step::Project(_, schema) | Step::Store(schema)) => {
                Some(schema.clone())
            }
            Self::Rows(rows) => Some(rows.schema()),
            Self::Join(_, join) => Some(join.schema()),
            Self::Aggregate(_, aggregate) => Some(aggregate.schema()),
            Self::Start | Self::Step(_, Step::Filter(_)) | Self::Union(_) => {
                self.children().iter().find_map(Self::schema)
            }
        }
    }

    /// The columns of an input that this node and the nodes below it read.
    pub fn reads(&self, input: usize) -> Vec<FieldRef> {
        match self {
            Self::Scan(nth, columns) if *nth == input => columns.fields().to_vec(),
            _ => self.children().iter().flat_map(|child| child.reads(input)).collect(),
        }
    }

    /// Whether some rows of an input reach a join or the result without being grouped. `is_grouped` says whether those of
    /// this node are.
    pub fn keeps_rows(&self, input: usize, is_grouped: bool) -> bool {
        let is_grouped = match self {
            Self::Scan(nth, _) => return *nth == input && !is_grouped,
            Self::Aggregate(..) => true,
            Self::Join(..) => false,
            _ => is_grouped,
        };
        self.children().iter().any(|child| child.keeps_rows(input, is_grouped))
    }

    /// Whether the node never retracts a row, given that of each input.
    pub fn is_append_only(&self, inputs: &[bool]) -> bool {
        match self {
            Self::Scan(nth, _) => inputs[*nth],
            Self::Join(..) | Self::Aggregate(..) => false,
            _ => self.children().iter().all(|child| child.is_append_only(inputs)),
        }
    }

    /// The nodes that may store rows, each with the types of those rows, as text.
    pub fn describe_state(&self) -> String {
        let stores = matches!(self, Self::Join(..) | Self::Aggregate(..) | Self::Step(_, Step::Store(_)));
        let describe = |child: &Self| {
            let Some(schema) = child.schema().filter(|_| stores) else { return child.describe_state() };
            let types: Vec<_> = schema.fields().iter().map(|field| type_name(field.data_type())).collect();
            format!("({}; {})", types.join(", "), child.describe_state())
        };
        self.children().iter().map(describe).collect()
    }
}
