//! Plans a query from its innermost subquery outwards, and resolves the names that DataFusion would resolve wrongly.
//!
//! Each subquery is planned once, and its parent reads it like a WITH query. So the columns of a FROM clause are known
//! before its SELECT is planned, and the SELECT can be rewritten into a form that DataFusion gets right:
//!
//! - USING and NATURAL become ON, and `*` over them becomes a list of columns.
//! - An alias in HAVING that is also the name of an ungrouped input column becomes its expression.
//! - Results, group keys and aggregates that DataFusion would give the same name get different ones.

mod having;
mod naming;
mod using;

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;

use datafusion_common::{Result, internal_err, plan_datafusion_err, plan_err};
use datafusion_expr::LogicalPlan;
use datafusion_expr::planner::ContextProvider;
use datafusion_sql::planner::{PlannerContext, SqlToRel};
use having::resolve_having;
use naming::{is_aggregation, mark_constants_and_casts, name_results_apart};
use sqlparser::ast::{
    Expr, Ident, JoinConstraint, ObjectName, Query, Select, SelectFlavor, SelectItem, SetExpr, SetQuantifier,
    Statement, TableAlias, TableFactor, TableWithJoins, VisitMut, WildcardAdditionalOptions, visit_expressions_mut,
};
use sqlparser::dialect::GenericDialect;
use sqlparser::parser::Parser;
use using::{constraint, expand_wildcards, has_using, join_keys, key_names, merge_keys, replace_join_keys};

use crate::audit::AGGREGATES;
use crate::statement::GENERATED;
use crate::syntax::call;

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

fn column_name(name: &ObjectName) -> Result<&Ident> {
    let only = if let [only] = &name.0[..] { only.as_ident() } else { None };
    only.ok_or_else(|| plan_datafusion_err!("`{name}` must be a column's name without its table"))
}

/// The position of each name, or `None` if several columns have it.
fn positions(scope: &[ScopeColumn]) -> HashMap<String, Option<usize>> {
    let mut positions = HashMap::new();
    for (at, column) in scope.iter().enumerate() {
        positions.entry(column.name.clone()).and_modify(|position| *position = None).or_insert(Some(at));
    }
    positions
}

/// Calls `rewrite` on every expression, after the expressions inside it.
fn rewrite_expressions(clause: &mut impl VisitMut, mut rewrite: impl FnMut(&mut Expr)) {
    _ = visit_expressions_mut(clause, |expr| {
        rewrite(expr);
        ControlFlow::<()>::Continue(())
    });
}

fn is_aggregate_call(expr: &Expr) -> bool {
    let Expr::Function(function) = expr else { return false };
    column_name(&function.name).is_ok_and(|name| AGGREGATES.contains(&&*name.value))
}
