//! Gives different names to the results, group keys and aggregates that DataFusion would confuse.

use std::collections::HashSet;
use std::ops::ControlFlow;

use datafusion_common::{DFSchema, TableReference};
use sqlparser::ast::{Expr, GroupByExpr, OrderBy, Select, SelectItem, visit_expressions};

use super::{is_aggregate_call, rewrite_expressions};
use crate::statement::generated_alias;
use crate::syntax::{call, take};

/// DataFusion refuses two results of one name, as in `SELECT k, y, y`, even where the names are never used.
pub(super) fn name_results_apart(results: &mut [SelectItem], is_positional: bool) {
    let mut names = HashSet::new();
    for (at, item) in results.iter_mut().enumerate() {
        match item {
            SelectItem::UnnamedExpr(expr) => {
                let name = if let Expr::Identifier(name) = expr { Some(name.value.clone()) } else { None };
                if is_positional || name.as_ref().is_some_and(|name| !names.insert(name.clone())) {
                    let alias = generated_alias(at, name.as_deref().unwrap_or_default());
                    *item = SelectItem::ExprWithAlias { expr: take(expr), alias };
                }
            }
            SelectItem::ExprWithAlias { alias, .. } => {
                let is_repeated = !names.insert(alias.value.clone());
                if is_repeated && is_positional {
                    *alias = generated_alias(at, &alias.value);
                }
            }
            _ => {}
        }
    }
}

/// Gives a result that is a column of an enclosing query that column's name, which DataFusion does not.
pub(super) fn name_outer_columns(results: &mut [SelectItem], from: &DFSchema) {
    for item in results {
        let SelectItem::UnnamedExpr(expr) = item else { continue };
        let (table, name) = match &*expr {
            Expr::Identifier(name) => (None, name.clone()),
            Expr::CompoundIdentifier(parts) if let [table, name] = &parts[..] => (Some(&*table.value), name.clone()),
            _ => continue,
        };
        let is_it = |own: Option<&TableReference>| table.is_none() || own.map(TableReference::table) == table;
        if !from.iter().any(|(own, field)| *field.name() == name.value && is_it(own)) {
            *item = SelectItem::ExprWithAlias { expr: take(expr), alias: name };
        }
    }
}

/// Whether a SELECT has groups or windows.
pub(super) fn is_aggregation(select: &Select, order: &Option<OrderBy>) -> bool {
    let stop_at_aggregate =
        |expr: &Expr| if is_aggregate_call(expr) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    !matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.is_empty())
        || select.having.is_some()
        || select.qualify.is_some()
        || visit_expressions(order, stop_at_aggregate).is_break()
        || visit_expressions(&select.projection, stop_at_aggregate).is_break()
}

/// Wraps two kinds of expression in the identity function `value`.
///
/// - A constant result: DataFusion would read `1 AS v … GROUP BY v` as `GROUP BY 1`.
/// - A cast: DataFusion leaves casts out of names, and so could not tell `min(t)` from `min(CAST(t AS date))`.
pub(super) fn mark_constants_and_casts(select: &mut Select, order: &mut Option<OrderBy>) {
    fn is_constant(expr: &Expr) -> bool {
        match expr {
            Expr::Nested(inner) | Expr::UnaryOp { expr: inner, .. } => is_constant(inner),
            other => matches!(other, Expr::Value(_)),
        }
    }
    let mark_cast = |expr: &mut Expr| {
        if matches!(expr, Expr::Cast { .. }) {
            *expr = call("value", [take(expr)]);
        }
    };
    rewrite_expressions(&mut select.projection, mark_cast);
    rewrite_expressions(&mut select.group_by, mark_cast);
    rewrite_expressions(&mut select.having, mark_cast);
    rewrite_expressions(&mut select.qualify, mark_cast);
    rewrite_expressions(&mut select.distinct, mark_cast);
    rewrite_expressions(order, mark_cast);
    for item in &mut select.projection {
        if let SelectItem::ExprWithAlias { expr, .. } = item
            && is_constant(expr)
        {
            *expr = call("value", [take(expr)]);
        }
    }
}
