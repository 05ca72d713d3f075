//! The operators of a compiled query, as a tree.

use arrow::array::RecordBatch;
use arrow::datatypes::{FieldRef, SchemaRef};
use differential_deltalake_core::row::schema::type_name;

use crate::aggregate::Aggregate;
use crate::join::Join;
use crate::sorted::{TopK, Window};
use crate::step::Step;

pub enum PlanNode {
    /// Reads these columns of the input with this index.
    Scan(usize, SchemaRef),
    /// The result of the shared node with this index.
    Shared(usize, SchemaRef),
    /// The rows so far of the recursion above.
    WorkTable(SchemaRef),
    /// One row with no columns, which a SELECT without FROM reads.
    Start,
    /// Rows of literals.
    Rows(RecordBatch),
    Step(Box<PlanNode>, Step),
    Union(Vec<PlanNode>),
    Join(Box<[PlanNode; 2]>, Join),
    Aggregate(Box<PlanNode>, Aggregate),
    Window(Box<PlanNode>, Window),
    TopK(Box<PlanNode>, TopK),
    /// The first rows, the term that makes more, and whether equal rows count once.
    Recursion(Box<[PlanNode; 2]>, bool),
}

/// A whole query.
pub struct PlanNodes {
    pub root: PlanNode,
    /// Each reads only earlier ones.
    pub shared: Vec<PlanNode>,
}

impl PlanNodes {
    fn trees(&self) -> impl Iterator<Item = &PlanNode> {
        self.shared.iter().chain([&self.root])
    }

    /// The columns of an input that the query reads.
    pub fn reads(&self, input: usize) -> Vec<FieldRef> {
        self.trees().flat_map(|tree| tree.reads(input)).collect()
    }

    /// Whether some rows of an input are kept as they are, and not only their groups.
    pub fn keeps_rows(&self, input: usize) -> bool {
        self.trees().any(|tree| tree.keeps_rows(input, false))
    }

    pub fn describe_state(&self) -> String {
        self.trees().map(PlanNode::describe_state).collect()
    }
}

impl PlanNode {
    pub fn children(&self) -> &[PlanNode] {
        match self {
            Self::Scan(..) | Self::Shared(..) | Self::WorkTable(_) | Self::Start | Self::Rows(_) => &[],
            Self::Step(input, _) | Self::Aggregate(input, _) | Self::Window(input, _) | Self::TopK(input, _) => {
                std::slice::from_ref(input)
            }
            Self::Union(inputs) => inputs,
            Self::Join(inputs, _) | Self::Recursion(inputs, _) => &inputs[..],
        }
    }

    fn holds_state(&self) -> bool {
        matches!(self, Self::Join(..) | Self::Aggregate(..) | Self::Window(..) | Self::TopK(..) | Self::Recursion(..))
    }

    /// `None` if the node has no columns.
    pub fn schema(&self) -> Option<SchemaRef> {
        match self {
            Self::Scan(_, schema) | Self::Shared(_, schema) | Self::WorkTable(schema) => Some(schema.clone()),
            Self::Step(_, Step::Project(_, schema) | Step::Unnest { schema, .. } | Step::Store(schema)) => {
                Some(schema.clone())
            }
            Self::Rows(rows) => Some(rows.schema()),
            Self::Join(_, join) => Some(join.schema()),
            Self::Aggregate(_, aggregate) => Some(aggregate.schema()),
            Self::Window(_, window) => Some(window.schema()),
            Self::TopK(_, top) => Some(top.rows.schema()),
            Self::Start | Self::Step(..) | Self::Union(_) | Self::Recursion(..) => {
                self.children().iter().find_map(Self::schema)
            }
        }
    }

    fn reads(&self, input: usize) -> Vec<FieldRef> {
        match self {
            Self::Scan(nth, columns) if *nth == input => columns.fields().to_vec(),
            _ => self.children().iter().flat_map(|child| child.reads(input)).collect(),
        }
    }

    /// `is_grouped` says whether the rows of this node reach an aggregate before any other state.
    fn keeps_rows(&self, input: usize, is_grouped: bool) -> bool {
        let is_grouped = match self {
            Self::Scan(nth, _) => return *nth == input && !is_grouped,
            Self::Aggregate(..) => true,
            _ => is_grouped && !self.holds_state(),
        };
        self.children().iter().any(|child| child.keeps_rows(input, is_grouped))
    }

    /// Whether the node never retracts a row, given that of each input.
    pub fn is_append_only(&self, inputs: &[bool]) -> bool {
        match self {
            Self::Scan(nth, _) => inputs[*nth],
            Self::Shared(..) => false,
            _ => !self.holds_state() && self.children().iter().all(|child| child.is_append_only(inputs)),
        }
    }

    /// Whether it reads the work table of a recursion above it.
    pub fn is_recursive(&self) -> bool {
        match self {
            Self::WorkTable(_) => true,
            Self::Recursion(..) => false,
            _ => self.children().iter().any(Self::is_recursive),
        }
    }

    /// The nodes that may store rows, each with the types of those rows, as text.
    fn describe_state(&self) -> String {
        let stores = self.holds_state() || matches!(self, Self::Step(_, Step::Store(_)));
        let describe = |child: &Self| {
            let Some(schema) = child.schema().filter(|_| stores) else { return child.describe_state() };
            let types: Vec<_> = schema.fields().iter().map(|field| type_name(field.data_type())).collect();
            format!("({}; {})", types.join(", "), child.describe_state())
        };
        let input = if let Self::Scan(nth, _) = self { nth.to_string() } else { String::new() };
        self.children().iter().map(describe).chain([input]).collect()
    }
}
