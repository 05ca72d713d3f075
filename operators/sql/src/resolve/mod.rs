//! Plans a query from its innermost subquery outwards, and resolves the names that DataFusion would resolve wrongly.
//!
//! Each subquery is planned once, and its parent reads it like a WITH query. So the columns of a FROM clause are known
//! before its SELECT is planned, and the SELECT can be rewritten into a form that DataFusion gets right:
//!
//! - USING and NATURAL become ON, and `*` over them becomes a list of columns.
//! - An alias in HAVING that is also the name of an ungrouped input column becomes its expression.
//! - Subqueries in expressions, LATERAL ones, recursive ones, EXCEPT and INTERSECT get a [`Marker`] or a name.
//! - Results, group keys and aggregates that DataFusion would give the same name get different ones.

mod having;
mod markers;
mod naming;
mod subqueries;
mod using;

use std::collections::{HashMap, HashSet};
use std::ops::ControlFlow;

use datafusion_common::{DFSchema, Result, internal_err, plan_datafusion_err, plan_err};
use datafusion_expr::LogicalPlan;
use datafusion_expr::planner::ContextProvider;
use datafusion_sql::planner::{PlannerContext, SqlToRel};
use having::resolve_having;
use naming::{is_aggregation, mark_constants_and_casts, name_outer_columns, name_results_apart};
use sqlparser::ast::{
    Distinct, Expr, Ident, JoinConstraint, JoinOperator, ObjectName, OrderBy, Query, Select, SelectFlavor, SelectItem,
    SetExpr, SetOperator, SetQuantifier, Statement, TableAlias, TableFactor, TableWithJoins, VisitMut,
    WildcardAdditionalOptions, visit_expressions_mut,
};
use sqlparser::dialect::GenericDialect;
use sqlparser::parser::Parser;
use using::{constraint, expand_wildcards, join_keys, key_names, merge_keys, needs_columns, replace_join_keys};

pub use self::markers::{Marked, Marker};
use self::subqueries::{has_subquery, reads};
use crate::statement::GENERATED;
use crate::syntax::call;
use crate::translate::aggregates::is_aggregate;

pub fn plan_query(catalog: &impl ContextProvider, mut query: Query) -> Result<LogicalPlan> {
    // A table's rows have no order.
    if query.limit_clause.is_none()
        && !matches!(&*query.body, SetExpr::Select(own) if matches!(own.distinct, Some(Distinct::On(_))))
    {
        query.order_by = None;
    }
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

/// What is known of a FROM clause so far.
struct FromClause {
    /// Whether the SELECT needs its columns before it is planned. If not, `schema` stays empty.
    needs_scope: bool,
    schema: DFSchema,
}

impl<C: ContextProvider> NameResolver<'_, C> {
    fn next_number(&mut self) -> usize {
        self.subqueries += 1;
        self.subqueries
    }

    /// `is_positional` says that the results' names do not matter, as on the right side of a UNION.
    fn query(&mut self, mut query: Query, outer: &PlannerContext, is_positional: bool) -> Result<LogicalPlan> {
        let mut context = outer.clone();
        self.with_queries(&mut query, &mut context)?;
        let is_positional = is_positional && query.order_by.is_none();
        match &mut *query.body {
            SetExpr::Select(select) => self.select(select, &mut query.order_by, &mut context, is_positional)?,
            body => self.body(body, &mut context, is_positional)?,
        }
        self.planner.sql_statement_to_plan_with_context(Statement::Query(query.into()), &mut context)
    }

    /// Takes a query's WITH clause, and adds its queries to `context`.
    fn with_queries(&mut self, query: &mut Query, context: &mut PlannerContext) -> Result<()> {
        let (Some(with), mut names) = (query.with.take(), HashSet::new()) else { return Ok(()) };
        for cte in with.cte_tables {
            let (name, alias) = (cte.alias.name.value.clone(), cte.alias.clone());
            if !names.insert(name.clone()) {
                return plan_err!("two WITH queries have the name `{name}`");
            }
            let plan = match with.recursive && reads(&cte.query, &name) {
                true => self.recursive(cte, context)?,
                false => self.query(*cte.query, context, !alias.columns.is_empty())?,
            };
            let plan =
                Marker::With { id: self.next_number(), depth: context.outer_queries_schemas().len() }.around(plan);
            let plan = self.register(plan, Some(alias), context).and_then(|table| self.plan_table(table, context))?;
            context.insert_cte(name, plan);
        }
        Ok(())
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
        self.register(plan, alias, context)
    }

    /// Returns a table that stands for a plan in `context`.
    fn register(
        &mut self,
        plan: LogicalPlan,
        alias: Option<TableAlias>,
        context: &mut PlannerContext,
    ) -> Result<TableFactor> {
        let generated = format!("{GENERATED}{}", self.next_number());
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
            SetExpr::Select(select) => self.select(select, &mut None, context, is_positional),
            SetExpr::Query(query) if query.with.is_none() && query.order_by.is_none() => {
                self.body(&mut query.body, context, is_positional)
            }
            SetExpr::Query(query) => {
                *query = all_from(self.subquery(Query::clone(query), None, context, is_positional)?)?;
                Ok(())
            }
            SetExpr::SetOperation { left, right, set_quantifier, op } => {
                use SetQuantifier::{All, AllByName, ByName, DistinctByName};
                let is_by_name = matches!(set_quantifier, ByName | AllByName | DistinctByName);
                self.body(left, context, is_positional && !is_by_name)?;
                self.body(right, context, !is_by_name)?;
                if *op != SetOperator::Union && !is_by_name {
                    let marker = Marker::SetOperation {
                        is_intersect: *op == SetOperator::Intersect,
                        is_all: *set_quantifier == All,
                    };
                    (*op, *set_quantifier) = (SetOperator::Union, All);
                    let union = self
                        .planner
                        .sql_statement_to_plan_with_context(Statement::Query(query_of(body.clone())?), context)?;
                    *body = *all_from(self.register(marker.around(union), None, context)?)?.body;
                }
                Ok(())
            }
            other => self.subqueries(other, &DFSchema::empty(), context),
        }
    }

    fn select(
        &mut self,
        select: &mut Select,
        order: &mut Option<OrderBy>,
        context: &mut PlannerContext,
        is_positional: bool,
    ) -> Result<()> {
        if select.flavor == SelectFlavor::FromFirstNoSelect {
            select.projection = vec![SelectItem::Wildcard(WildcardAdditionalOptions::default())];
        }
        let has_subqueries = has_subquery(select) || has_subquery(order);
        let is_dependent = context.latest_outer_query_schema().is_some();
        let needs_scope = is_dependent
            || select.having.is_some()
            || select.qualify.is_some()
            || has_subqueries
            || select.from.iter_mut().any(needs_columns);
        let (mut tables, mut from, mut scope) =
            (std::mem::take(&mut select.from), FromClause { needs_scope, schema: DFSchema::empty() }, Vec::new());
        for table in &mut tables {
            scope.extend(self.joins(table, context, &mut from)?);
        }
        if has_subqueries {
            self.subqueries(select, &from.schema, context)?;
            self.subqueries(order, &from.schema, context)?;
        }
        select.from = tables;
        if is_dependent {
            name_outer_columns(&mut select.projection, &from.schema);
        }
        resolve_having(select, &scope);
        if scope.iter().any(|column| column.is_join_key) {
            expand_wildcards(select, &scope)?;
        }
        name_results_apart(&mut select.projection, is_positional);
        let mut keys = join_keys(&scope);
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
        replace_join_keys(&mut select.qualify, &keys);
        // In these two clauses an alias comes first.
        for item in &select.projection {
            if let SelectItem::ExprWithAlias { alias, .. } = item {
                keys.remove(&*alias.value);
            }
        }
        replace_join_keys(&mut select.distinct, &keys);
        replace_join_keys(order, &keys);
        if is_aggregation(select, order) {
            mark_constants_and_casts(select, order);
        }
        Ok(())
    }

    /// Plans the subqueries in `tables`, and turns USING and NATURAL into ON. Returns its columns if they are needed.
    fn joins(
        &mut self,
        tables: &mut TableWithJoins,
        context: &mut PlannerContext,
        from: &mut FromClause,
    ) -> Result<Vec<ScopeColumn>> {
        let mut scope = self.table(&mut tables.relation, context, from)?;
        for join in &mut tables.joins {
            let (mut right, width) = (self.table(&mut join.relation, context, from)?, scope.len());
            match &mut join.join_operator {
                JoinOperator::Semi(own) => join.join_operator = JoinOperator::LeftSemi(own.clone()),
                JoinOperator::Anti(own) => join.join_operator = JoinOperator::LeftAnti(own.clone()),
                _ => {}
            }
            match constraint(&mut join.join_operator) {
                Some((constraint @ (JoinConstraint::Using(_) | JoinConstraint::Natural), key_side)) => {
                    let names = key_names(constraint, &scope, &right)?;
                    *constraint = JoinConstraint::On(merge_keys(&names, &mut scope, &mut right, key_side)?);
                    scope.extend(right);
                }
                Some((JoinConstraint::On(condition), _)) => {
                    scope.extend(right);
                    self.subqueries(condition, &from.schema, context)?;
                    replace_join_keys(condition, &join_keys(&scope));
                }
                _ => scope.extend(right),
            }
            if matches!(join.join_operator, JoinOperator::LeftSemi(_) | JoinOperator::LeftAnti(_)) {
                scope.truncate(width);
            }
        }
        Ok(scope)
    }

    fn table(
        &mut self,
        table: &mut TableFactor,
        context: &mut PlannerContext,
        from: &mut FromClause,
    ) -> Result<Vec<ScopeColumn>> {
        match table {
            TableFactor::NestedJoin { table_with_joins, alias: None } => {
                return self.joins(table_with_joins, context, from);
            }
            TableFactor::NestedJoin { table_with_joins, alias } => {
                let query = select_from("*", TableWithJoins::clone(table_with_joins))?;
                *table = self.subquery(*query, alias.take(), context, false)?;
            }
            TableFactor::Derived { subquery, alias, lateral, .. } => {
                let is_renamed = alias.as_ref().is_some_and(|alias| !alias.columns.is_empty());
                if from.needs_scope && alias.is_none() {
                    let name = quoted(&format!("unnamed_subquery{}", self.next_number()));
                    *alias = Some(TableAlias { explicit: true, name, columns: Vec::new(), at: None });
                }
                let plan = match lateral {
                    true => Marker::Lateral.around(self.dependent(subquery, &from.schema, context, is_renamed)?),
                    false => self.query(Query::clone(subquery), context, is_renamed)?,
                };
                *table = self.register(plan, alias.take(), context)?;
            }
            _ => {}
        }
        if !from.needs_scope {
            return Ok(Vec::new());
        }
        let plan = self.plan_table(table.clone(), context)?;
        from.schema.merge(plan.schema());
        let columns = plan.schema().iter().map(|(qualifier, field)| {
            let parts = qualifier.map(|qualifier| qualifier.table()).into_iter().chain([field.name().as_str()]);
            let source = Expr::CompoundIdentifier(parts.map(quoted).collect());
            ScopeColumn { name: field.name().clone(), sources: vec![source], is_join_key: false }
        });
        Ok(columns.collect())
    }
}

pub fn quoted(name: &str) -> Ident {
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

fn all_from(relation: TableFactor) -> Result<Box<Query>> {
    select_from("*", TableWithJoins { relation, joins: Vec::new() })
}

fn query_of(body: SetExpr) -> Result<Box<Query>> {
    let query = Parser::new(&GenericDialect).try_with_sql("SELECT 1")?.parse_query()?;
    Ok(Query { body: body.into(), ..*query }.into())
}

/// The query `SELECT results`.
pub fn query_of_results(results: Vec<SelectItem>) -> Result<Box<Query>> {
    let select = Parser::new(&GenericDialect).try_with_sql("SELECT 1")?.parse_select()?;
    query_of(SetExpr::Select(Select { projection: results, ..select }.into()))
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

/// A window function counts too.
fn is_aggregate_call(expr: &Expr) -> bool {
    let Expr::Function(function) = expr else { return false };
    function.over.is_some() || column_name(&function.name).is_ok_and(|name| is_aggregate(&name.value))
}
