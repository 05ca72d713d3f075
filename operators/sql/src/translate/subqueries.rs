//! Subqueries in expressions. Each becomes a join that adds a column to the rows of its query, or drops some of them.

use arrow::datatypes::{DataType, FieldRef};
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_common::{Result, ScalarValue, plan_err};
use datafusion_expr::expr::{Exists, InSubquery, SetComparison, SetQuantifier};
use datafusion_expr::utils::split_conjunction_owned;
use datafusion_expr::{Expr, LogicalPlan, binary_expr, lit};
use differential_deltalake_expressions::functions::{SEVERAL_ROWS, TUPLE};

use super::{Scope, Table, Translator};
use crate::relation::{Call, Function, JoinKind, Named, Operator, Relation, cannot_fail, column};
use crate::syntax::planned_call;

pub fn has_subquery(expr: &Expr) -> bool {
    use Expr::*;
    let is_subquery =
        |node: &Expr| Ok(matches!(node, Exists(_) | InSubquery(_) | ScalarSubquery(_) | SetComparison(_)));
    expr.exists(is_subquery).is_ok_and(|found| found)
}

fn has_at_most_one_row(relation: &Relation) -> bool {
    match &relation.operator {
        Operator::Start => true,
        Operator::Aggregate { keys, .. } => keys.is_empty(),
        Operator::Extend(_) | Operator::Project(_) | Operator::Filter(_) => has_at_most_one_row(&relation.inputs[0]),
        _ => false,
    }
}

/// True if `any` holds, or else null if `is_unknown` holds.
fn any_of(any: Expr, is_unknown: Expr) -> Result<Expr> {
    planned_call("case", vec![any, lit(true), is_unknown, lit(ScalarValue::Boolean(None)), lit(false)])
}

fn tuple(value: &Expr) -> Option<&[Expr]> {
    if let Expr::ScalarFunction(call) = value { (call.name() == TUPLE).then_some(&call.args) } else { None }
}

fn negated(test: Expr, negates: bool) -> Expr {
    if negates { !test } else { test }
}

impl Translator<'_> {
    pub(super) fn subquery(&mut self, plan: &LogicalPlan, scope: &Scope) -> Result<Table> {
        self.outer.push(scope.clone());
        let table = self.table(plan);
        self.outer.pop();
        table
    }

    /// A subquery that is to be read several times, and its one column.
    fn shared_subquery(&mut self, plan: &LogicalPlan, scope: &Scope) -> Result<(Relation, Expr)> {
        let Table { relation, columns, .. } = self.subquery(plan, scope)?;
        Ok((self.share(relation), only_column(&columns)?))
    }

    /// Applies a WHERE. A conjunct that is EXISTS or IN needs only a semi or an anti join.
    pub(super) fn filter(&mut self, relation: Relation, condition: &Expr, scope: &Scope) -> Result<Relation> {
        let (mut later, schema) = (split_conjunction_owned(self.resolve(condition, scope)?), relation.schema()?);
        let mut is_guarded = false;
        let is_first = |own: &mut Expr| {
            is_guarded |= has_subquery(own);
            !is_guarded || cannot_fail(own, &schema)
        };
        let mut relation = relation.filter(later.extract_if(.., is_first).collect());
        for condition in later {
            let (condition, is_negated) = match condition {
                Expr::Not(inner) => (*inner, true),
                other => (other, false),
            };
            relation = match condition {
                Expr::Exists(Exists { subquery, negated }) => {
                    let (rows, is_anti) = (self.subquery(&subquery.subquery, scope)?.relation, negated != is_negated);
                    self.apply(relation, rows, if is_anti { JoinKind::Anti } else { JoinKind::Semi }, Vec::new())?
                }
                Expr::InSubquery(InSubquery { expr, subquery, negated }) if negated == is_negated => {
                    let value = self.join_subqueries(*expr, scope, &mut relation)?;
                    let (rows, equal) = self.equal_rows(value, &subquery.subquery, scope)?;
                    self.apply(relation, rows, JoinKind::Semi, vec![equal])?
                }
                Expr::InSubquery(InSubquery { expr, subquery, .. }) if tuple(&expr).is_none() => {
                    let value = self.join_subqueries(*expr, scope, &mut relation)?;
                    let (rows, item) = self.shared_subquery(&subquery.subquery, scope)?;
                    let (copy, equal) = (self.copy(&rows)?, value.clone().eq(item.clone()));
                    relation = self.apply(relation, copy, JoinKind::Anti, vec![equal])?;
                    let is_unknown = self.may_equal_null(&mut relation, value, rows, item)?;
                    relation.filter(vec![!is_unknown])
                }
                other => {
                    let test = self.join_subqueries(other, scope, &mut relation)?;
                    relation.filter(vec![negated(test, is_negated)])
                }
            };
        }
        Ok(relation)
    }

    /// Joins `relation` with each subquery of an expression, and gives the expression over the result.
    pub(super) fn join_subqueries(&mut self, expr: Expr, scope: &Scope, relation: &mut Relation) -> Result<Expr> {
        let joined = expr.transform_up(|node| {
            Ok(Transformed::yes(match node {
                Expr::Exists(own) => {
                    let rows = self.subquery(&own.subquery.subquery, scope)?.relation;
                    negated(self.mark(relation, rows, Vec::new())?, own.negated)
                }
                Expr::InSubquery(own) if tuple(&own.expr).is_some() => {
                    let (rows, equal) = self.equal_rows(*own.expr, &own.subquery.subquery, scope)?;
                    negated(self.any(relation, rows, equal)?, own.negated)
                }
                Expr::InSubquery(own) => {
                    let (rows, item) = self.shared_subquery(&own.subquery.subquery, scope)?;
                    let copy = self.copy(&rows)?;
                    let found = self.mark(relation, copy, vec![Expr::clone(&own.expr).eq(item.clone())])?;
                    negated(any_of(found, self.may_equal_null(relation, *own.expr, rows, item)?)?, own.negated)
                }
                // `x > ALL (…)` is the negation of `NOT x > ANY (…)`.
                Expr::SetComparison(SetComparison { expr, subquery, op, quantifier }) => {
                    let (rows, item) = self.shared_subquery(&subquery.subquery, scope)?;
                    let is_all = quantifier == SetQuantifier::All;
                    negated(self.any(relation, rows, negated(binary_expr(*expr, op, item), is_all))?, is_all)
                }
                Expr::ScalarSubquery(own) => {
                    let Table { relation: rows, columns, .. } = self.subquery(&own.subquery, scope)?;
                    let value = only_column(&columns)?;
                    if has_at_most_one_row(&rows) {
                        return self.scalar(relation, rows, value).map(Transformed::yes);
                    }
                    let calls = vec![
                        self.call(Function::Count, lit(1i64), &DataType::Int64),
                        self.call(Function::Min, value, columns[0].data_type()),
                    ];
                    let [count, value] = [0, 1].map(|nth| column(&calls[nth].0));
                    let failure = planned_call(SEVERAL_ROWS, vec![count.clone()])?;
                    let only = planned_call("case", vec![count.gt(lit(1i64)), failure, value])?;
                    self.scalar(relation, rows.then(Operator::Aggregate { keys: Vec::new(), calls }), only)?
                }
                other => other,
            }))
        });
        Ok(joined?.data)
    }

    fn call(&self, function: Function, argument: Expr, result: &DataType) -> Named<Call> {
        (
            self.names.field(&format!("{function:?}").to_lowercase(), result),
            Call { function, argument, is_distinct: false },
        )
    }

    /// The subquery of an IN, and the condition that a row of it equals `value`.
    fn equal_rows(&mut self, value: Expr, plan: &LogicalPlan, scope: &Scope) -> Result<(Relation, Expr)> {
        let (values, plan) = match (tuple(&value), &plan.inputs()[..]) {
            (Some(values), [below_placeholder]) => (values, *below_placeholder),
            _ => (std::slice::from_ref(&value), plan),
        };
        let Table { relation, columns, .. } = self.subquery(plan, scope)?;
        if columns.len() != values.len() {
            return plan_err!("an IN compares {} values with a subquery of {} columns", values.len(), columns.len());
        }
        let equalities = values.iter().zip(&columns).map(|(value, own)| value.clone().eq(column(own)));
        Ok((relation, equalities.reduce(Expr::and).unwrap_or_default()))
    }

    /// True if `test` holds for one of `rows`, or else null if it is null for one.
    fn any(&mut self, relation: &mut Relation, rows: Relation, test: Expr) -> Result<Expr> {
        let rows = self.share(rows);
        let copy = self.copy(&rows)?;
        let found = self.mark(relation, copy, vec![test.clone()])?;
        any_of(found, self.mark(relation, rows, vec![test.is_null()])?)
    }

    /// A column that says whether one of `rows` meets the conditions.
    fn mark(&mut self, relation: &mut Relation, rows: Relation, conditions: Vec<Expr>) -> Result<Expr> {
        let mark = self.names.field("exists", &DataType::Boolean);
        *relation = self.apply(relation.take(), rows, JoinKind::Mark(mark.clone()), conditions)?;
        Ok(column(&mark))
    }

    /// Whether comparing `value` with the `item` of some of `rows` gives null. The query's rows are joined with two flags,
    /// which seldom change, and not with the counts behind them.
    fn may_equal_null(&mut self, relation: &mut Relation, value: Expr, rows: Relation, item: Expr) -> Result<Expr> {
        let calls = Vec::from([lit(1i64), item].map(|counted| self.call(Function::Count, counted, &DataType::Int64)));
        let [all, values] = [0, 1].map(|nth| column(&calls[nth].0));
        let mut counts = rows.then(Operator::Aggregate { keys: Vec::new(), calls });
        // Null if there is no row, and otherwise whether one has a null.
        let has_null = planned_call("case", vec![all.clone().gt(lit(0i64)), all.gt(values)])?;
        let has_null = column(&self.compute(&mut counts, [(has_null, "has null")])?[0]);
        let has_null = self.scalar(relation, counts, has_null)?;
        Ok(has_null.clone().is_true().or(has_null.is_false().and(value.is_null())))
    }
}

fn only_column(columns: &[FieldRef]) -> Result<Expr> {
    if let [only] = columns { Ok(column(only)) } else { plan_err!("a subquery in an expression must have one column") }
}
