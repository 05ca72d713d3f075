//! Plans a query from its innermost subquery outwards, and resolves the names that DataFusion would resolve wrongly.
//!
//! Each subquery is planned once, and its parent reads it like a WITH query. So the columns of a FROM clause are known
//! before its SELECT is planned, and the SELECT can be rewritten into a form that DataFusion gets right:
//!
//! - USING and NATURAL become ON, and `*` over them becomes a list of columns.
//! - An alias in HAVING that is also the name of an ungrouped input column becomes its expression.
//! - Results, group keys and aggregates that DataFusion would give the same name get different ones.

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;

use datafusion_common::{Result, internal_err, plan_datafusion_err, plan_err};
use datafusion_expr::LogicalPlan;
use datafusion_expr::planner::ContextProvider;
use datafusion_sql::planner::{PlannerContext, SqlToRel};
use sqlparser::ast::{
    BinaryOperator, ExcludeSelectItem, Expr, GroupByExpr, Ident, JoinConstraint, JoinOperator, ObjectName, Query,
    Select, SelectFlavor, SelectItem, SetExpr, SetQuantifier, Statement, TableAlias, TableFactor, TableWithJoins,
    Value, VisitMut, VisitorMut, WildcardAdditionalOptions, visit_expressions, visit_expressions_mut,
};
use sqlparser::dialect::GenericDialect;
use sqlparser::parser::Parser;

use crate::audit::AGGREGATES;
use crate::statement::{GENERATED, generated_alias};
use crate::syntax::{call, take};

pub fn plan_query(catalog: &impl ContextProvider, query: Query) -> Result<LogicalPlan> {
    NameResolver { planner: SqlToRel::new(catalog), subqueries: 0 }.query(query, &PlannerContext::new(), false)
}

struct NameResolver<'a, C: ContextProvider> {
    planner: SqlToRel<'a, C>,
    /// How many subqueries have been given a generated name.
    subqueries: usize,
}

/// A column of a FROM clause, as `*` and an unqualified name see it.
struct ScopeColumn {
    name: String,
    /// The qualified columns behind it. Only the key of a full join has several, and its value is their `coalesce`.
    sources: Vec<Expr>,
    /// Whether USING or NATURAL has merged it from both sides of a join.
    is_join_key: bool,
}

impl ScopeColumn {
    fn value(&self) -> Expr {
        if let [only] = &self.sources[..] { only.clone() } else { call("coalesce", self.sources.clone()) }
    }
}

impl<C: ContextProvider> NameResolver<'_, C> {
    /// `is_positional` says that the results' names do not matter, as on the right side of a UNION.
    fn query(&mut self, mut query: Query, outer: &PlannerContext, is_positional: bool) -> Result<LogicalPlan> {
        let (mut context, mut names) = (outer.clone(), HashSet::new());
        for cte in query.with.take().into_iter().flat_map(|with| with.cte_tables) {
            let name = cte.alias.name.value.clone();
            if !names.insert(name.clone()) {
                return plan_err!("two WITH queries have the name `{name}`");
            }
            let is_renamed = !cte.alias.columns.is_empty();
            let table = self.subquery(*cte.query, Some(cte.alias), &mut context, is_renamed)?;
            let plan = self.plan_table(table, &mut context)?;
            context.insert_cte(name, plan);
        }
        self.body(&mut query.body, &mut context, is_positional)?;
        self.planner.sql_statement_to_plan_with_context(Statement::Query(query.into()), &mut context)
    }

    /// Plans a subquery, and returns a table that stands for it in `context`.
    fn subquery(
        &mut self,
        query: Query,
        alias: Option<TableAlias>,
        context: &mut PlannerContext,
        is_positional: bool,
    ) -> Result<TableFactor> {
        let plan = self.query(query, context, is_positional)?;
        self.subqueries += 1;
        let generated = format!("{GENERATED}{}", self.subqueries);
        let mut table = Parser::new(&GenericDialect).try_with_sql("t")?.parse_table_factor()?;
        if let TableFactor::Table { name, alias: table_alias, .. } = &mut table {
            (*name, *table_alias) = (quoted(&generated).into(), alias);
        }
        context.insert_cte(generated, plan);
        Ok(table)
    }

    /// DataFusion plans a table only as part of a query, so this plans one and takes its input.
    fn plan_table(&self, relation: TableFactor, context: &mut PlannerContext) -> Result<LogicalPlan> {
        let query = select_from("1", TableWithJoins { relation, joins: Vec::new() })?;
        match self.planner.sql_statement_to_plan_with_context(Statement::Query(query), context)? {
            LogicalPlan::Projection(projection) => Ok(std::sync::Arc::unwrap_or_clone(projection.input)),
            _ => internal_err!("a SELECT was not planned as a projection"),
        }
    }

    fn body(&mut self, body: &mut SetExpr, context: &mut PlannerContext, is_positional: bool) -> Result<()> {
        match body {
            SetExpr::Select(select) => self.select(select, context, is_positional),
            SetExpr::Query(query) if query.with.is_none() => self.body(&mut query.body, context, is_positional),
            SetExpr::Query(query) => {
                let relation = self.subquery(Query::clone(query), None, context, is_positional)?;
                *query = select_from("*", TableWithJoins { relation, joins: Vec::new() })?;
                Ok(())
            }
            SetExpr::SetOperation { left, right, set_quantifier, .. } => {
                use SetQuantifier::{AllByName, ByName, DistinctByName};
                let is_by_name = matches!(set_quantifier, ByName | AllByName | DistinctByName);
                self.body(left, context, is_positional && !is_by_name)?;
                self.body(right, context, !is_by_name)
            }
            _ => Ok(()),
        }
    }

    fn select(&mut self, select: &mut Select, context: &mut PlannerContext, is_positional: bool) -> Result<()> {
        if select.flavor == SelectFlavor::FromFirstNoSelect {
            select.projection = vec![SelectItem::Wildcard(WildcardAdditionalOptions::default())];
        }
        let needs_scope = select.having.is_some() || select.from.iter_mut().any(has_using);
        let mut scope = Vec::new();
        for from in &mut select.from {
            scope.extend(self.joins(from, context, needs_scope)?);
        }
        resolve_having(select, &scope);
        if scope.iter().any(|column| column.is_join_key) {
            expand_wildcards(select, &scope)?;
        }
        name_results_apart(&mut select.projection, is_positional);
        let keys = join_keys(&scope);
        for item in &mut select.projection {
            if let SelectItem::UnnamedExpr(Expr::Identifier(name)) = item
                && let Some(key) = keys.get(&*name.value)
            {
                *item = SelectItem::ExprWithAlias { expr: key.value(), alias: name.clone() };
            }
        }
        replace_join_keys(&mut select.projection, &keys);
        replace_join_keys(&mut select.selection, &keys);
        replace_join_keys(&mut select.group_by, &keys);
        replace_join_keys(&mut select.having, &keys);
        if is_aggregation(select) {
            mark_constants_and_casts(select);
        }
        Ok(())
    }

    /// Plans the subqueries in `from`, and turns USING and NATURAL into ON. Returns its columns if `needs_scope`.
    fn joins(
        &mut self,
        from: &mut TableWithJoins,
        context: &mut PlannerContext,
        needs_scope: bool,
    ) -> Result<Vec<ScopeColumn>> {
        let mut scope = self.table(&mut from.relation, context, needs_scope)?;
        for join in &mut from.joins {
            let mut right = self.table(&mut join.relation, context, needs_scope)?;
            match constraint(&mut join.join_operator) {
                Some((constraint @ (JoinConstraint::Using(_) | JoinConstraint::Natural), key_side)) => {
                    let names = key_names(constraint, &scope, &right)?;
                    *constraint = JoinConstraint::On(merge_keys(&names, &mut scope, &mut right, key_side)?);
                    scope.extend(right);
                }
                Some((JoinConstraint::On(condition), _)) => {
                    scope.extend(right);
                    replace_join_keys(condition, &join_keys(&scope));
                }
                _ => scope.extend(right),
            }
        }
        Ok(scope)
    }

    fn table(
        &mut self,
        table: &mut TableFactor,
        context: &mut PlannerContext,
        needs_scope: bool,
    ) -> Result<Vec<ScopeColumn>> {
        match table {
            TableFactor::NestedJoin { table_with_joins, alias: None } => {
                return self.joins(table_with_joins, context, needs_scope);
            }
            TableFactor::NestedJoin { table_with_joins, alias } => {
                let query = select_from("*", TableWithJoins::clone(table_with_joins))?;
                *table = self.subquery(*query, alias.take(), context, false)?;
            }
            TableFactor::Derived { subquery, alias, .. } => {
                let is_renamed = alias.as_ref().is_some_and(|alias| !alias.columns.is_empty());
                if needs_scope && alias.is_none() {
                    self.subqueries += 1;
                    let name = quoted(&format!("unnamed_subquery{}", self.subqueries));
                    *alias = Some(TableAlias { explicit: true, name, columns: Vec::new(), at: None });
                }
                *table = self.subquery(Query::clone(subquery), alias.take(), context, is_renamed)?;
            }
            _ => {}
        }
        if !needs_scope {
            return Ok(Vec::new());
        }
        let plan = self.plan_table(table.clone(), context)?;
        let columns = plan.schema().iter().map(|(qualifier, field)| {
            let parts = qualifier.map(|qualifier| qualifier.table()).into_iter().chain([field.name().as_str()]);
            let source = Expr::CompoundIdentifier(parts.map(quoted).collect());
            ScopeColumn { name: field.name().clone(), sources: vec![source], is_join_key: false }
        });
        Ok(columns.collect())
    }
}

fn quoted(name: &str) -> Ident {
    Ident::with_quote('"', name)
}

/// The query `SELECT results FROM from`.
fn select_from(results: &str, from: TableWithJoins) -> Result<Box<Query>> {
    let mut query = Parser::new(&GenericDialect).try_with_sql(&format!("SELECT {results}"))?.parse_query()?;
    if let SetExpr::Select(select) = &mut *query.body {
        select.from = vec![from];
    }
    Ok(query)
}

/// The side of a join from which a key of USING takes its value: one that the join never fills with nulls.
#[derive(Clone, Copy)]
enum KeySide {
    Left,
    Right,
    Both,
}

fn constraint(join: &mut JoinOperator) -> Option<(&mut JoinConstraint, KeySide)> {
    use JoinOperator::*;
    match join {
        Join(by) | Inner(by) | Left(by) | LeftOuter(by) => Some((by, KeySide::Left)),
        Right(by) | RightOuter(by) => Some((by, KeySide::Right)),
        FullOuter(by) => Some((by, KeySide::Both)),
        _ => None,
    }
}

fn has_using(from: &mut TableWithJoins) -> bool {
    let nests_using = |table: &mut TableFactor| match table {
        TableFactor::NestedJoin { table_with_joins, .. } => has_using(table_with_joins),
        _ => false,
    };
    nests_using(&mut from.relation)
        || from.joins.iter_mut().any(|join| {
            matches!(constraint(&mut join.join_operator), Some((JoinConstraint::Using(_) | JoinConstraint::Natural, _)))
                || nests_using(&mut join.relation)
        })
}

fn column_name(name: &ObjectName) -> Result<&Ident> {
    let only = if let [only] = &name.0[..] { only.as_ident() } else { None };
    only.ok_or_else(|| plan_datafusion_err!("`{name}` must be a column's name without its table"))
}

/// The columns that USING lists, or for NATURAL those that both sides have.
fn key_names(constraint: &JoinConstraint, left: &[ScopeColumn], right: &[ScopeColumn]) -> Result<Vec<String>> {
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

/// The position of each name, or `None` if several columns have it.
fn positions(scope: &[ScopeColumn]) -> HashMap<String, Option<usize>> {
    let mut positions = HashMap::new();
    for (at, column) in scope.iter().enumerate() {
        positions.entry(column.name.clone()).and_modify(|position| *position = None).or_insert(Some(at));
    }
    positions
}

/// Leaves each key only in `left`, at its position there as in DuckDB. Returns the join's condition.
fn merge_keys(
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
fn join_keys(scope: &[ScopeColumn]) -> HashMap<&str, &ScopeColumn> {
    let unique = positions(scope).into_values().flatten().map(|at| &scope[at]);
    unique.filter(|column| column.is_join_key).map(|column| (&*column.name, column)).collect()
}

fn replace_join_keys(clause: &mut impl VisitMut, keys: &HashMap<&str, &ScopeColumn>) {
    rewrite_expressions(clause, |expr| {
        if let Expr::Identifier(name) = expr
            && let Some(key) = keys.get(&*name.value)
        {
            *expr = key.value();
        }
    });
}

/// Calls `rewrite` on every expression, after the expressions inside it.
fn rewrite_expressions(clause: &mut impl VisitMut, mut rewrite: impl FnMut(&mut Expr)) {
    _ = visit_expressions_mut(clause, |expr| {
        rewrite(expr);
        ControlFlow::<()>::Continue(())
    });
}

/// Replaces each bare `*` by the columns of `scope`, with its EXCLUDE, EXCEPT and REPLACE applied.
fn expand_wildcards(select: &mut Select, scope: &[ScopeColumn]) -> Result<()> {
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

/// DataFusion refuses two results of one name, as in `SELECT k, y, y`, even where the names are never used.
fn name_results_apart(results: &mut [SelectItem], is_positional: bool) {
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

fn is_aggregate_call(expr: &Expr) -> bool {
    let Expr::Function(function) = expr else { return false };
    column_name(&function.name).is_ok_and(|name| AGGREGATES.contains(&&*name.value))
}

fn is_aggregation(select: &Select) -> bool {
    let stop_at_aggregate =
        |expr: &Expr| if is_aggregate_call(expr) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    !matches!(&select.group_by, GroupByExpr::Expressions(keys, _) if keys.is_empty())
        || select.having.is_some()
        || visit_expressions(&select.projection, stop_at_aggregate).is_break()
}

/// Wraps two kinds of expression in the identity function `value`.
///
/// - A constant result: DataFusion would read `1 AS v … GROUP BY v` as `GROUP BY 1`.
/// - A cast: DataFusion leaves casts out of names, and so could not tell `min(t)` from `min(CAST(t AS date))`.
fn mark_constants_and_casts(select: &mut Select) {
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
    for item in &mut select.projection {
        if let SelectItem::ExprWithAlias { expr, .. } = item
            && is_constant(expr)
        {
            *expr = call("value", [take(expr)]);
        }
    }
}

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

/// In HAVING, a name that is both an input column and an alias means the column inside an aggregate or a group key, and
/// the alias anywhere else. DataFusion always takes the column.
fn resolve_having(select: &mut Select, scope: &[ScopeColumn]) {
    let Some(having) = &mut select.having else { return };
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
            keys.iter().map(|key| result(key).copied().unwrap_or(key)).collect()
        }
    };
    aliases.retain(|name, _| columns.contains_key(*name));
    if !aliases.is_empty() {
        let group_keys = keys.into_iter().map(normalized).collect();
        _ = VisitMut::visit(having, &mut HavingAliases { aliases, group_keys, depth_in_group: 0 });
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
