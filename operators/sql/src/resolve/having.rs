//! Resolves the aliases in HAVING.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;

use sqlparser::ast::{Expr, GroupByExpr, Ident, Select, SelectItem, VisitMut, VisitorMut};

use super::{ScopeColumn, is_aggregate_call, positions, rewrite_expressions};
use crate::syntax::take;

/// An expression without qualifiers, quotes and parentheses, so that two spellings of a group key are equal.
fn normalized(expr: &Expr) -> Expr {
    let mut expr = expr.clone();
    rewrite_expressions(&mut expr, |expr| match expr {
        Expr::Nested(inner) => *expr = take(inner),
        Expr::Identifier(name) => name.quote_style = None,
        Expr::CompoundIdentifier(parts) => *expr = Expr::Identifier(Ident::new(&parts[parts.len() - 1].value)),
        _ => {}
    });
    expr
}

/// In HAVING, and in the QUALIFY of groups, a name that is both an input column and an alias means the column inside an aggregate or a group key, and
/// the alias anywhere else. DataFusion always takes the column.
pub(super) fn resolve_having(select: &mut Select, scope: &[ScopeColumn]) {
    let is_grouped = !matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.is_empty());
    let conditions = Vec::from_iter(select.having.iter_mut().chain(select.qualify.iter_mut().filter(|_| is_grouped)));
    let (columns, mut results, mut aliases) = (positions(scope), Vec::new(), HashMap::new());
    for item in &select.projection {
        if let SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } = item {
            results.push(expr);
        }
        if let SelectItem::ExprWithAlias { expr, alias } = item {
            aliases.insert(&*alias.value, expr);
        }
    }
    let keys = match &select.group_by {
        GroupByExpr::All(_) => results,
        GroupByExpr::Expressions(keys, _) => {
            let result = |key: &Expr| match key {
                Expr::Value(position) => results.get(position.to_string().parse::<usize>().ok()?.checked_sub(1)?),
                Expr::Identifier(name) if !columns.contains_key(&name.value) => aliases.get(&*name.value),
                _ => None,
            };
            let all = keys.iter().flat_map(|key| match key {
                Expr::Rollup(sets) | Expr::Cube(sets) | Expr::GroupingSets(sets) => sets.iter().flatten().collect(),
                other => vec![other],
            });
            all.map(|key| result(key).copied().unwrap_or(key)).collect()
        }
    };
    aliases.retain(|name, _| columns.contains_key(*name));
    if !aliases.is_empty() {
        let group_keys = keys.into_iter().map(normalized).collect();
        let mut visitor = HavingAliases { aliases, group_keys, depth_in_group: 0 };
        conditions.into_iter().for_each(|condition| _ = VisitMut::visit(condition, &mut visitor));
    }
}

struct HavingAliases<'a> {
    /// The aliases that are also input columns.
    aliases: HashMap<&'a str, &'a Expr>,
    group_keys: HashSet<Expr>,
    /// How deep the visit is inside an aggregate or a group key. It is 0 outside them.
    depth_in_group: usize,
}

impl VisitorMut for HavingAliases<'_> {
    type Break = ();

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        if self.depth_in_group > 0 || is_aggregate_call(expr) || self.group_keys.contains(&normalized(expr)) {
            self.depth_in_group += 1;
        }
        ControlFlow::Continue(())
    }

    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<()> {
        if self.depth_in_group > 0 {
            self.depth_in_group -= 1;
        } else if let Expr::Identifier(name) = expr
            && let Some(aliased) = self.aliases.get(&*name.value)
        {
            *expr = Expr::clone(aliased);
        }
        ControlFlow::Continue(())
    }
}
