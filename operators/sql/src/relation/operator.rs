//! The relational operators.

use arrow::datatypes::FieldRef;
use datafusion_expr::{Expr, SortExpr};

use super::Relation;

/// A column, and what gives its values.
pub type Named<T> = (FieldRef, T);

#[derive(Clone)]
pub enum Operator {
    /// Gives some of the origin's columns, each under a new name.
    Read(Origin, Vec<Named<String>>),
    /// One row with no columns.
    Start,
    Values(Vec<FieldRef>, Vec<Vec<Expr>>),
    /// Each condition sees only the rows that passed the earlier ones, unless it cannot fail.
    Filter(Vec<Expr>),
    /// Adds columns to the input's.
    Extend(Vec<Named<Expr>>),
    /// Replaces the input's columns.
    Project(Vec<Named<Expr>>),
    /// A row for each item of a list. With `keeps_empty`, a list without items gives one row of nulls.
    Unnest {
        list: Expr,
        item: FieldRef,
        position: FieldRef,
        keeps_empty: bool,
    },
    /// Gives each row this many times.
    Repeat(Expr),
    /// Its inputs have the same columns.
    Union,
    Join(JoinKind, Vec<Expr>),
    Aggregate {
        keys: Vec<Named<Expr>>,
        calls: Vec<Named<Call>>,
    },
    Window(Window),
    /// The rows whose rank by this function is at most this number.
    TopK(Partitions, Function, u64),
    /// Its inputs are the first rows, and the term that makes more from its work table.
    Recursive {
        id: usize,
        is_distinct: bool,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Origin {
    Input(usize),
    Shared(usize),
    /// The rows that the recursion with this id has so far.
    WorkTable(usize),
}

#[derive(Clone, PartialEq)]
pub enum JoinKind {
    Inner,
    Left,
    Full,
    Semi,
    Anti,
    /// Each left row once, with this column to say whether it has a match.
    Mark(FieldRef),
}

/// What an aggregate or a window computes. Every function that a query may call is an expression over these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Function {
    Count,
    Sum,
    Average,
    /// A list of doubles that add up to the sum without rounding.
    ExactSum,
    Min,
    Max,
    /// All values, in order.
    List,
    /// The value at this position, from 1 for the first or from -1 for the last.
    Nth(i64),
    RowNumber,
    Rank,
    DenseRank,
    PercentRank,
    CumeDist,
    Ntile(u64),
}

#[derive(Clone, PartialEq)]
pub struct Call {
    pub function: Function,
    pub argument: Expr,
    pub is_distinct: bool,
}

/// Divides rows by some keys, and sorts each part. Rows that the order leaves tied are sorted by their other columns.
#[derive(Clone, PartialEq)]
pub struct Partitions {
    pub keys: Vec<Expr>,
    pub order: Vec<SortExpr>,
    /// The first of those other columns. Two operators that have the same ones break ties alike.
    pub ties: Vec<Expr>,
}

impl Partitions {
    pub fn new(keys: Vec<Expr>, order: Vec<SortExpr>) -> Self {
        Self { keys, order, ties: Vec::new() }
    }
}

#[derive(Clone)]
pub struct Window {
    pub partitions: Partitions,
    pub calls: Vec<Named<WindowCall<Expr>>>,
    /// Whether it gives only the first row of each partition.
    pub is_first_only: bool,
}

/// `V` is an expression, or the position of the column that has its values.
#[derive(Clone, PartialEq)]
pub struct WindowCall<V> {
    pub function: Function,
    pub argument: V,
    /// The function passes over the rows for which this is not true.
    pub condition: V,
    pub frame: [FrameBound<V>; 2],
}

/// Where a frame begins or ends, both inclusive. A negative distance is before the row.
#[derive(Clone, PartialEq)]
pub enum FrameBound<V> {
    Unbounded,
    Rows(i64),
    /// In groups of tied rows.
    Groups(i64),
    /// The rows' sort key, and the value that it has at the bound.
    Range([V; 2]),
}

impl Function {
    pub fn is_min_or_max(self) -> bool {
        matches!(self, Self::Min | Self::Max)
    }
}

impl WindowCall<Expr> {
    /// A call whose frame is the whole partition.
    pub fn whole(function: Function, argument: Expr) -> Self {
        let frame = [FrameBound::Unbounded, FrameBound::Unbounded];
        Self { function, argument, condition: datafusion_expr::lit(true), frame }
    }
}

/// The expressions of an operator, by shared or by mutable reference.
macro_rules! expressions {
    ($operator:expr, $iter:ident $(, $mutable:tt)?) => {{
        let mut all = Vec::new();
        match $operator {
            Operator::Read(..) | Operator::Start | Operator::Union | Operator::Recursive { .. } => {}
            Operator::Values(_, rows) => all.extend(rows.$iter().flatten()),
            Operator::Filter(conditions) | Operator::Join(_, conditions) => all.extend(conditions),
            Operator::Extend(values) | Operator::Project(values) => all.extend(values.$iter().map(|(_, own)| own)),
            Operator::Unnest { list: own, .. } | Operator::Repeat(own) => all.push(own),
            Operator::Aggregate { keys, calls } => {
                all.extend(keys.$iter().map(|(_, own)| own));
                all.extend(calls.$iter().map(|(_, Call { argument, .. })| argument));
            }
            Operator::Window(Window { partitions: Partitions { keys, order, ties }, calls, .. }) => {
                all.extend(keys.$iter().chain(ties).chain(order.$iter().map(|own| &$($mutable)? own.expr)));
                for (_, WindowCall { argument, condition, frame, .. }) in calls {
                    all.extend([argument, condition]);
                    for bound in frame {
                        if let FrameBound::Range(values) = bound {
                            all.extend(values);
                        }
                    }
                }
            }
            Operator::TopK(Partitions { keys, order, ties }, ..) => {
                all.extend(keys.$iter().chain(ties).chain(order.$iter().map(|own| &$($mutable)? own.expr)));
            }
        }
        all
    }};
}

fn fields_of<T>(named: &[Named<T>]) -> impl Iterator<Item = FieldRef> {
    named.iter().map(|(field, _)| field.clone())
}

impl Operator {
    pub fn expressions(&self) -> Vec<&Expr> {
        expressions!(self, iter)
    }

    pub fn expressions_mut(&mut self) -> Vec<&mut Expr> {
        expressions!(self, iter_mut, mut)
    }

    /// The columns that it gives for these inputs.
    pub fn fields(&self, inputs: &[Relation]) -> Vec<FieldRef> {
        let input = || inputs[0].fields.iter().cloned();
        match self {
            Self::Start => Vec::new(),
            Self::Read(_, columns) => fields_of(columns).collect(),
            Self::Values(fields, _) => fields.clone(),
            Self::Project(values) => fields_of(values).collect(),
            Self::Aggregate { keys, calls } => fields_of(keys).chain(fields_of(calls)).collect(),
            Self::Extend(values) => input().chain(fields_of(values)).collect(),
            Self::Window(window) => input().chain(fields_of(&window.calls)).collect(),
            Self::Unnest { item, position, .. } => input().chain([item.clone(), position.clone()]).collect(),
            Self::Join(JoinKind::Mark(mark), _) => input().chain([mark.clone()]).collect(),
            Self::Join(JoinKind::Inner | JoinKind::Left | JoinKind::Full, _) => {
                input().chain(inputs[1].fields.iter().cloned()).collect()
            }
            Self::Join(..)
            | Self::Filter(_)
            | Self::Repeat(_)
            | Self::Union
            | Self::TopK(..)
            | Self::Recursive { .. } => input().collect(),
        }
    }
}
