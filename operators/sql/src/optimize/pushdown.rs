//! Moves the conditions that cannot fail towards the inputs, and makes a top-k of a limit on a rank.

use arrow::datatypes::FieldRef;
use datafusion_common::{Result, ScalarValue};
use datafusion_expr::{BinaryExpr, Expr, Operator as Comparison, lit};

use super::join_order::order_joins;
use super::sizes::Sizes;
use crate::number_texts::checks::is_check;
use crate::relation::{
    Function, JoinKind, Named, Operator, Relation, Window, cannot_fail, passed, reads_only, schema_of, substitute,
};

/// A semi join is moved below other joins if its subquery is smaller than the table that it filters by this factor.
const SEMI_JOIN_RATIO: f64 = 4.0;

pub fn is_inner_join(relation: &Relation) -> bool {
    match relation.operator {
        Operator::Filter(_) => is_inner_join(&relation.inputs[0]),
        _ => matches!(relation.operator, Operator::Join(JoinKind::Inner, _)),
    }
}

/// Takes the conditions that read only `values`, and gives them in terms of what those are computed from.
fn through(conditions: &mut Vec<Expr>, values: &[Named<Expr>]) -> Result<Vec<Expr>> {
    let plain: Vec<_> = values.iter().filter(|(_, value)| matches!(value, Expr::Column(_))).cloned().collect();
    let schema = schema_of(&plain.iter().map(|(field, _)| field.clone()).collect::<Vec<_>>())?;
    Ok(conditions.extract_if(.., |own| reads_only(own, &schema)).map(|own| substitute(own, &plain)).collect())
}

/// Whether values of a key that are equal are also the same, unlike 0.0 and -0.0.
fn is_exact(field: &FieldRef) -> bool {
    let own = field.data_type();
    !own.is_floating() && !own.is_nested() && !matches!(own, arrow::datatypes::DataType::Interval(_))
}

/// Optimizes a relation, and filters it by `conditions`, which cannot fail.
pub fn push(mut relation: Relation, mut conditions: Vec<Expr>, sizes: &Sizes) -> Result<Relation> {
    if is_inner_join(&relation) {
        return order_joins(relation, conditions, sizes);
    } else if lower_semi_join(&mut relation, sizes)? {
        return push(relation, conditions, sizes);
    }
    let schemas = relation.inputs.iter().map(Relation::schema).collect::<Result<Vec<_>>>()?;
    let Relation { mut operator, mut inputs, .. } = relation;
    let mut below = vec![Vec::new(); inputs.len()];
    let mut of_first_input = || conditions.extract_if(.., |own| reads_only(own, &schemas[0])).collect();
    match &mut operator {
        // A condition on a group's results could drop an ambiguous group before it is noticed.
        Operator::Filter(own)
            if own.iter().any(is_check)
                && matches!(inputs[0].operator, Operator::Aggregate { .. } | Operator::Window(_)) => {}
        Operator::Filter(own) => {
            conditions.splice(..0, own.extract_if(.., |own| cannot_fail(own, &schemas[0])));
            return Ok(push(inputs.remove(0), conditions, sizes)?.filter(std::mem::take(own)));
        }
        Operator::Extend(_) | Operator::Unnest { .. } | Operator::Repeat(_) => below[0] = of_first_input(),
        Operator::Union => below.fill(std::mem::take(&mut conditions)),
        Operator::Project(values) => below[0] = through(&mut conditions, values)?,
        Operator::Aggregate { keys, .. } if !keys.is_empty() => {
            below[0] =
                through(&mut conditions, &Vec::from_iter(keys.iter().filter(|(key, _)| is_exact(key)).cloned()))?;
        }
        Operator::Join(kind, own) if *kind != JoinKind::Full => {
            below[0] = of_first_input();
            for side in (usize::from(*kind != JoinKind::Semi)..2).rev() {
                below[side].extend(own.extract_if(.., |own| cannot_fail(own, &schemas[side])));
            }
        }
        Operator::Window(window) => {
            let keys = inputs[0].fields.iter().filter(|own| is_exact(own)).map(passed);
            let keys: Vec<_> = keys.filter(|(_, key)| window.partitions.keys.contains(key)).collect();
            let input = push(inputs.remove(0), through(&mut conditions, &keys)?, sizes)?;
            return Ok(ranked(input, window.clone(), conditions));
        }
        _ => {}
    }
    let inputs = inputs.into_iter().zip(below).map(|(input, own)| push(input, own, sizes)).collect::<Result<_>>()?;
    Ok(Relation::new(operator, inputs).filter(conditions))
}

/// Moves a semi join with a small subquery to the one table of an inner join that it filters. Returns whether it has.
fn lower_semi_join(relation: &mut Relation, sizes: &Sizes) -> Result<bool> {
    let Operator::Join(JoinKind::Semi, conditions) = &relation.operator else { return Ok(false) };
    let (both, right) = (relation.input_schema()?, relation.inputs[1].schema()?);
    if !is_inner_join(&relation.inputs[0]) || !conditions.iter().all(|own| cannot_fail(own, &both)) {
        return Ok(false);
    }
    let (conditions, [left, subquery]) = (conditions.clone(), &mut relation.inputs[..]) else { return Ok(false) };
    let used: Vec<_> = conditions.iter().flat_map(Expr::column_refs).filter(|own| !right.has_column(own)).collect();
    let has_all = |table: &Relation| used.iter().all(|own| table.fields.iter().any(|field| *field.name() == own.name));
    let mut table = &mut *left;
    while is_inner_join(table) {
        let Some(side) = table.inputs.iter().position(has_all) else { return Ok(false) };
        table = &mut table.inputs[side];
    }
    if sizes.of(subquery).bytes * SEMI_JOIN_RATIO > sizes.of(table).bytes {
        return Ok(false);
    }
    *table = table.take().join(subquery.take(), JoinKind::Semi, conditions);
    *relation = left.take();
    Ok(true)
}

/// The highest rank that passes a condition on `rank`, and whether all lower ones pass it too.
fn limit_of(condition: &Expr, rank: &FieldRef) -> Option<(i64, bool)> {
    let is_rank = |own: &Expr| own.try_as_col().is_some_and(|own| own.name == *rank.name());
    let (operator, value) = match condition {
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if is_rank(left) => (*op, right),
        Expr::BinaryExpr(BinaryExpr { left, op, right }) if is_rank(right) => (op.swap()?, left),
        Expr::Between(own) if is_rank(&own.expr) && !own.negated => (Comparison::Eq, &own.high),
        _ => return None,
    };
    let ScalarValue::Int64(Some(value)) = *value.as_literal()? else { return None };
    match operator {
        Comparison::LtEq => Some((value, true)),
        Comparison::Lt => Some((value.saturating_sub(1), true)),
        Comparison::Eq => Some((value, value == 1 && !matches!(condition, Expr::Between(_)))),
        _ => None,
    }
}

/// A window over `input`, filtered by `conditions`. If those limit a rank, the window sees only the rows up to it.
fn ranked(mut input: Relation, window: Window, mut conditions: Vec<Expr>) -> Relation {
    use Function::{DenseRank, Rank, RowNumber};
    let has_only_ranks = window.calls.iter().all(|(_, call)| matches!(call.function, RowNumber | Rank | DenseRank));
    let limits = window.calls.iter().filter(|_| has_only_ranks).flat_map(|(rank, call)| {
        conditions.iter().enumerate().filter_map(|(at, own)| Some((limit_of(own, rank)?, at, call.function)))
    });
    if let Some(((limit, is_implied), at, function)) = limits.min_by_key(|(limit, ..)| limit.0) {
        input = input.then(Operator::TopK(window.partitions.clone(), function, limit.max(0) as u64));
        if is_implied {
            conditions.remove(at);
        }
        if limit == 1 && (function == RowNumber || window.calls.len() == 1) {
            return input
                .extend(window.calls.into_iter().map(|(rank, _)| (rank, lit(1i64))).collect())
                .filter(conditions);
        }
    }
    input.then(Operator::Window(window)).filter(conditions)
}
