//! Turns USING and NATURAL into ON, and gives their keys one column each.

use std::collections::{HashMap, HashSet};

use datafusion_common::{Result, plan_err};
use sqlparser::ast::{
    BinaryOperator, ExcludeSelectItem, Expr, JoinConstraint, JoinOperator, Select, SelectItem, TableFactor,
    TableWithJoins, Value, VisitMut,
};

use super::{ScopeColumn, column_name, positions, quoted, rewrite_expressions};

/// The side of a join from which a key of USING takes its value: one that the join never fills with nulls.
#[derive(Clone, Copy)]
pub(super) enum KeySide {
    Left,
    Right,
    Both,
}

pub(super) fn constraint(join: &mut JoinOperator) -> Option<(&mut JoinConstraint, KeySide)> {
    use JoinOperator::*;
    match join {
        Join(by) | Inner(by) | Left(by) | LeftOuter(by) | Semi(by) | LeftSemi(by) | Anti(by) | LeftAnti(by) => {
            Some((by, KeySide::Left))
        }
        Right(by) | RightOuter(by) => Some((by, KeySide::Right)),
        FullOuter(by) => Some((by, KeySide::Both)),
        _ => None,
    }
}

/// Whether some join has USING, NATURAL or LATERAL.
pub(super) fn needs_columns(from: &mut TableWithJoins) -> bool {
    let of_table = |table: &mut TableFactor| match table {
        TableFactor::NestedJoin { table_with_joins, .. } => needs_columns(table_with_joins),
        other => matches!(other, TableFactor::Derived { lateral: true, .. }),
    };
    of_table(&mut from.relation)
        || from.joins.iter_mut().any(|join| {
            matches!(constraint(&mut join.join_operator), Some((JoinConstraint::Using(_) | JoinConstraint::Natural, _)))
                || of_table(&mut join.relation)
        })
}

/// The columns that USING lists, or for NATURAL those that both sides have.
pub(super) fn key_names(
    constraint: &JoinConstraint,
    left: &[ScopeColumn],
    right: &[ScopeColumn],
) -> Result<Vec<String>> {
    let mut names: Vec<String> = if let JoinConstraint::Using(listed) = constraint {
        listed.iter().map(|name| Ok(column_name(name)?.value.clone())).collect::<Result<_>>()?
    } else {
        let on_right = positions(right);
        left.iter().map(|column| column.name.clone()).filter(|name| on_right.contains_key(name)).collect()
    };
    let mut seen = HashSet::new();
    names.retain(|name| seen.insert(name.clone()));
    Ok(names)
}

/// Leaves each key only in `left`, at its position there as in DuckDB. Returns the join's condition.
pub(super) fn merge_keys(
    names: &[String],
    left: &mut [ScopeColumn],
    right: &mut Vec<ScopeColumn>,
    key_side: KeySide,
) -> Result<Expr> {
    let (on_left, on_right, mut equalities) = (positions(left), positions(right), Vec::new());
    for name in names {
        let find = |positions: &HashMap<String, Option<usize>>, side| match positions.get(name) {
            Some(Some(at)) => Ok(*at),
            Some(None) => plan_err!("the {side} side of a join has several columns `{name}`, so the join needs ON"),
            None => plan_err!("the {side} side of a join has no column `{name}`"),
        };
        let (key, other) = (&mut left[find(&on_left, "left")?], &mut right[find(&on_right, "right")?]);
        equalities.push(binary(key.value(), BinaryOperator::Eq, other.value()));
        let sources = std::mem::take(&mut other.sources);
        key.is_join_key = true;
        match key_side {
            KeySide::Left => {}
            KeySide::Right => key.sources = sources,
            KeySide::Both => key.sources.extend(sources),
        }
    }
    right.retain(|column| !column.sources.is_empty());
    let condition = equalities.into_iter().reduce(|all, next| binary(all, BinaryOperator::And, next));
    Ok(condition.unwrap_or_else(|| Expr::value(Value::Boolean(true))))
}

fn binary(left: Expr, op: BinaryOperator, right: Expr) -> Expr {
    Expr::BinaryOp { left: left.into(), op, right: right.into() }
}

/// The merged keys whose name no other column has.
pub(super) fn join_keys(scope: &[ScopeColumn]) -> HashMap<&str, &ScopeColumn> {
    let unique = positions(scope).into_values().flatten().map(|at| &scope[at]);
    unique.filter(|column| column.is_join_key).map(|column| (&*column.name, column)).collect()
}

pub(super) fn replace_join_keys(clause: &mut impl VisitMut, keys: &HashMap<&str, &ScopeColumn>) {
    rewrite_expressions(clause, |expr| {
        if let Expr::Identifier(name) = expr
            && let Some(key) = keys.get(&*name.value)
        {
            *expr = key.value();
        }
    });
}

/// Replaces each bare `*` by the columns of `scope`, with its EXCLUDE, EXCEPT and REPLACE applied.
pub(super) fn expand_wildcards(select: &mut Select, scope: &[ScopeColumn]) -> Result<()> {
    for item in std::mem::take(&mut select.projection) {
        let SelectItem::Wildcard(options) = item else {
            select.projection.push(item);
            continue;
        };
        let excluded = match &options.opt_exclude {
            Some(ExcludeSelectItem::Single(name)) => std::slice::from_ref(name),
            Some(ExcludeSelectItem::Multiple(names)) => names,
            None => &[],
        };
        // For each name in the options, its replacement, or `None` if it is left out.
        let mut changes = HashMap::new();
        for replaced in options.opt_replace.iter().flat_map(|replace| &replace.items) {
            changes.insert(&replaced.column_name.value, Some(&replaced.expr));
        }
        for name in excluded {
            changes.insert(&column_name(name)?.value, None);
        }
        if let Some(except) = &options.opt_except {
            let names = [&except.first_element].into_iter().chain(&except.additional_elements);
            changes.extend(names.map(|name| (&name.value, None)));
        }
        let known = positions(scope);
        if let Some(name) = changes.keys().filter(|name| !known.contains_key(**name)).min() {
            return plan_err!("`*` has no column `{name}`");
        }
        for column in scope {
            let expr = match changes.get(&column.name) {
                None => column.value(),
                Some(Some(replacement)) => Expr::clone(replacement),
                Some(None) => continue,
            };
            select.projection.push(SelectItem::ExprWithAlias { expr, alias: quoted(&column.name) });
        }
    }
    Ok(())
}
