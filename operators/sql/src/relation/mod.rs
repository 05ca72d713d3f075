//! A query as a tree of relational operators, between DataFusion's logical plan and the plan nodes.
//!
//! Every column has a name that no other in its relation has, and keeps it on its way up. So a subquery's alias or a
//! SELECT that only renames needs no operator, and a condition or a join can be moved without resolving names again.
//! A column of an enclosing query is an [`Expr::OuterReferenceColumn`], until the subquery has become a join.

mod explain;
mod operator;
mod source_filter;

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap};

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion_common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion_common::{Column, DFSchema, Result};
use datafusion_expr::utils::split_conjunction_owned;
use datafusion_expr::{Expr, lit};
use differential_deltalake_expressions::bind::bind;

pub use self::operator::*;
use crate::statement::GENERATED;

#[derive(Clone)]
pub struct Relation {
    pub operator: Operator,
    pub inputs: Vec<Relation>,
    pub fields: Vec<FieldRef>,
}

/// A whole query.
pub struct RelationalPlan {
    pub root: Relation,
    /// The relations that several others read. Each reads only earlier ones.
    pub shared: Vec<Relation>,
}

/// Makes up the columns' names.
#[derive(Default)]
pub struct Names(Cell<usize>);

impl Names {
    /// A new column, which is shown as `name`.
    pub fn field(&self, name: &str, data_type: &DataType) -> FieldRef {
        self.0.update(|count| count + 1);
        Field::new(format!("{}{GENERATED}{}", shown(name), self.0.get()), data_type.clone(), true).into()
    }

    pub fn like(&self, field: &FieldRef) -> FieldRef {
        self.field(field.name(), field.data_type())
    }
}

/// A column's name without its number.
pub fn shown(name: &str) -> &str {
    name.split(GENERATED).next().unwrap_or(name)
}

pub fn column(field: &FieldRef) -> Expr {
    Expr::Column(Column::from_name(field.name()))
}

/// A column that is passed on as it is.
pub fn passed(field: &FieldRef) -> Named<Expr> {
    (field.clone(), column(field))
}

pub fn not_distinct(left: Expr, right: Expr) -> Expr {
    datafusion_expr::binary_expr(left, datafusion_expr::Operator::IsNotDistinctFrom, right)
}

pub fn schema_of(fields: &[FieldRef]) -> Result<DFSchema> {
    DFSchema::from_unqualified_fields(fields.into(), HashMap::new())
}

/// Whether no row can make an expression fail, so that it may be evaluated earlier than the query says.
pub fn cannot_fail(expr: &Expr, schema: &DFSchema) -> bool {
    bind(expr, schema).is_ok_and(|bound| !bound.can_fail())
}

/// Whether an expression reads no other columns than those of `schema`.
pub fn reads_only(expr: &Expr, schema: &DFSchema) -> bool {
    expr.column_refs().iter().all(|column| schema.has_column(column))
}

/// The operands of an equality, and whether two nulls pass it.
pub fn as_equality(condition: &Expr) -> Option<([&Expr; 2], bool)> {
    use datafusion_expr::Operator::{Eq, IsNotDistinctFrom};
    let Expr::BinaryExpr(own) = condition else { return None };
    matches!(own.op, Eq | IsNotDistinctFrom).then(|| ([&*own.left, &*own.right], own.op == IsNotDistinctFrom))
}

/// Replaces each node of an expression for which `replacement` has something.
pub fn replace(expr: Expr, replacement: impl Fn(&Expr) -> Option<Expr>) -> Expr {
    let replaced = expr.transform_up(|node| Ok(replacement(&node).map_or(Transformed::no(node), Transformed::yes)));
    replaced.expect("no replacement fails").data
}

/// Puts each of `values` in the place of its column.
pub fn substitute(expr: Expr, values: &[Named<Expr>]) -> Expr {
    replace(expr, |node| {
        let name = &node.try_as_col()?.name;
        values.iter().find(|(field, _)| field.name() == name).map(|(_, value)| value.clone())
    })
}

fn conjuncts(conditions: Vec<Expr>) -> Vec<Expr> {
    conditions.into_iter().flat_map(split_conjunction_owned).filter(|own| *own != lit(true)).collect()
}

impl Relation {
    pub fn new(operator: Operator, inputs: Vec<Self>) -> Self {
        Self { fields: operator.fields(&inputs), operator, inputs }
    }

    pub fn then(self, operator: Operator) -> Self {
        Self::new(operator, vec![self])
    }

    pub fn filter(self, conditions: Vec<Expr>) -> Self {
        let conditions = conjuncts(conditions);
        if conditions.is_empty() { self } else { self.then(Operator::Filter(conditions)) }
    }

    pub fn extend(self, values: Vec<Named<Expr>>) -> Self {
        if values.is_empty() { self } else { self.then(Operator::Extend(values)) }
    }

    pub fn join(self, right: Self, kind: JoinKind, conditions: Vec<Expr>) -> Self {
        Self::new(Operator::Join(kind, conjuncts(conditions)), vec![self, right])
    }

    /// Moves the relation out, and leaves a placeholder.
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::new(Operator::Start, Vec::new()))
    }

    pub fn schema(&self) -> Result<DFSchema> {
        schema_of(&self.fields)
    }

    /// The columns that the operator's expressions see.
    pub fn input_schema(&self) -> Result<DFSchema> {
        let count = if matches!(self.operator, Operator::Join(..)) { 2 } else { 1 };
        schema_of(&self.inputs.iter().take(count).flat_map(|input| input.fields.clone()).collect::<Vec<_>>())
    }

    /// The relation and all below it.
    pub fn nodes(&self) -> impl Iterator<Item = &Self> {
        let mut pending = vec![self];
        std::iter::from_fn(move || pending.pop().inspect(|node| pending.extend(&node.inputs)))
    }

    pub fn holds_state(&self) -> bool {
        use Operator::*;
        self.nodes().any(|node| matches!(node.operator, Join(..) | Aggregate { .. } | Window(_) | Recursive { .. }))
    }

    /// Whether it reads the work table of a recursion that is above it.
    pub fn reads_work_table(&self) -> bool {
        let is_own =
            |id| self.nodes().any(|node| matches!(node.operator, Operator::Recursive { id: own, .. } if own == id));
        self.nodes().any(|node| matches!(node.operator, Operator::Read(Origin::WorkTable(id), _) if !is_own(id)))
    }

    /// The names of the enclosing queries' columns that it uses.
    pub fn outer_columns(&self) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        for expr in self.nodes().flat_map(|node| node.operator.expressions()) {
            _ = expr.apply(|node| {
                if let Expr::OuterReferenceColumn(field, _) = node {
                    names.insert(field.name().clone());
                }
                Ok(TreeNodeRecursion::Continue)
            });
        }
        names
    }
}
