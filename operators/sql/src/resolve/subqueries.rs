//! Plans the subqueries that see other rows than their inputs': those in expressions, LATERAL ones, and recursive ones.

use std::ops::ControlFlow;

use datafusion_common::{DFSchema, DataFusionError, Result, TableReference, plan_err};
use datafusion_expr::LogicalPlan;
use datafusion_expr::planner::ContextProvider;
use datafusion_sql::planner::PlannerContext;
use sqlparser::ast::{
    Cte, Expr, Query, SetExpr, SetOperator, SetQuantifier, TableWithJoins, Value, Visit, VisitMut, VisitorMut,
    visit_expressions, visit_relations,
};

use super::{Marker, NameResolver, query_of, rewrite_expressions, select_from};
use crate::syntax::{call, take, text_literal};
use differential_deltalake_expressions::functions::{SUBQUERY, TUPLE};

fn is_subquery(expr: &Expr) -> bool {
    matches!(expr, Expr::Subquery(_) | Expr::Exists { .. } | Expr::InSubquery { .. })
}

pub(super) fn has_subquery(clause: &impl Visit) -> bool {
    visit_expressions(clause, |expr| if is_subquery(expr) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        .is_break()
}

/// Whether a part of a query reads a table of this name.
pub(super) fn reads(part: &impl Visit, name: &str) -> bool {
    let is_it = |own: &sqlparser::ast::ObjectName| {
        own.0.first().and_then(|own| own.as_ident()).is_some_and(|own| own.value == name)
    };
    visit_relations(part, |own| if is_it(own) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }).is_break()
}

/// Writes each field of a struct in `outer` as a call, since DataFusion finds none in an enclosing query.
fn with_outer_fields(query: &mut Query, outer: &DFSchema) {
    rewrite_expressions(query, |expr| {
        let Expr::CompoundIdentifier(parts) = expr else { return };
        let is_struct = |length: &usize| {
            let table = (*length == 2).then(|| TableReference::bare(&*parts[0].value));
            outer
                .field_with_name(table.as_ref(), &parts[length - 1].value)
                .is_ok_and(|field| field.data_type().is_nested())
        };
        if let Some(length) = (1..parts.len().min(3)).rev().find(is_struct) {
            let fields: Vec<_> = parts.drain(length..).map(|field| text_literal(&field.value)).collect();
            let root = if length == 1 { Expr::Identifier(parts.remove(0)) } else { take(expr) };
            *expr = call("get_field", [root].into_iter().chain(fields));
        }
    });
}

struct SubqueryPlanner<'a, 'b, C: ContextProvider> {
    resolver: &'a mut NameResolver<'b, C>,
    context: &'a mut PlannerContext,
    outer: &'a DFSchema,
    /// The hashes of the texts of the subqueries being visited.
    hashes: Vec<u64>,
}

impl<C: ContextProvider> VisitorMut for SubqueryPlanner<'_, '_, C> {
    type Break = DataFusionError;

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<DataFusionError> {
        let mut results = "*";
        if let Expr::InSubquery { expr: tested, .. } = expr
            && let Expr::Tuple(values) = &mut **tested
        {
            // DataFusion takes only one column, so it gets a placeholder on each side.
            (**tested, results) = (call(TUPLE, std::mem::take(values)), "true");
        }
        let (Expr::Subquery(query) | Expr::Exists { subquery: query, .. } | Expr::InSubquery { subquery: query, .. }) =
            expr
        else {
            return ControlFlow::Continue(());
        };
        self.hashes.push(xxhash_rust::xxh3::xxh3_64(query.to_string().as_bytes()));
        let planned = self.resolver.dependent(query, self.outer, self.context, true);
        let stand_in = planned.and_then(|plan| {
            let relation = self.resolver.register(plan, None, self.context)?;
            select_from(results, TableWithJoins { relation, joins: Vec::new() })
        });
        stand_in.map(|own| *query = own).map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }

    /// DataFusion would give different subqueries one name, so each is wrapped in a call that has its hash.
    fn post_visit_expr(&mut self, expr: &mut Expr) -> ControlFlow<DataFusionError> {
        if let Expr::AnyOp { right, .. } | Expr::AllOp { right, .. } = expr
            && let Expr::Function(wrapper) = &mut **right
        {
            // DataFusion must see this subquery itself.
            let subquery = crate::syntax::arguments_mut(wrapper).next().map(take);
            **right = subquery.unwrap_or_else(|| take(right));
        } else if is_subquery(expr) {
            let hash = self.hashes.pop().unwrap_or_default() >> 1;
            *expr = call(SUBQUERY, [take(expr), Expr::value(Value::Number(hash.to_string(), false))]);
        }
        ControlFlow::Continue(())
    }
}

impl<C: ContextProvider> NameResolver<'_, C> {
    /// Plans a query that may use the columns of `outer`.
    pub(super) fn dependent(
        &mut self,
        query: &Query,
        outer: &DFSchema,
        context: &PlannerContext,
        is_positional: bool,
    ) -> Result<LogicalPlan> {
        let (mut query, mut context) = (query.clone(), context.clone());
        with_outer_fields(&mut query, outer);
        context.append_outer_query_schema(outer.clone().into());
        self.query(query, &context, is_positional)
    }

    /// Plans the subqueries in a clause's expressions, and leaves a `SELECT *` of each in its place.
    pub(super) fn subqueries(
        &mut self,
        clause: &mut impl VisitMut,
        outer: &DFSchema,
        context: &mut PlannerContext,
    ) -> Result<()> {
        clause
            .visit(&mut SubqueryPlanner { resolver: self, context, outer, hashes: Vec::new() })
            .break_value()
            .map_or(Ok(()), Err)
    }

    /// Plans a WITH query that reads itself.
    pub(super) fn recursive(&mut self, Cte { alias, query, .. }: Cte, context: &PlannerContext) -> Result<LogicalPlan> {
        let (name, mut context, mut query) = (alias.name.value.clone(), context.clone(), *query);
        self.with_queries(&mut query, &mut context)?;
        let is_plain = query.order_by.is_none() && query.limit_clause.is_none();
        let (first, term, is_distinct) = match *query.body {
            SetExpr::SetOperation {
                op: SetOperator::Union,
                set_quantifier: all @ (SetQuantifier::All | SetQuantifier::Distinct | SetQuantifier::None),
                left,
                right,
            } if is_plain && !reads(&left, &name) => (left, right, all != SetQuantifier::All),
            _ => {
                return plan_err!(
                    "the recursive query `{name}` must be its first rows, UNION, and then the one part that reads it, with no ORDER BY or LIMIT"
                );
            }
        };
        let first = self.query(*query_of(*first)?, &context, !alias.columns.is_empty())?;
        let first =
            self.register(first, Some(alias), &mut context).and_then(|table| self.plan_table(table, &mut context))?;
        let (id, schema) = (self.next_number(), first.schema().clone());
        context.insert_cte(&name, Marker::WorkTable(id).node(Vec::new(), schema.clone()));
        let term = self.query(*query_of(*term)?, &context, true)?;
        if term.schema().fields().len() != schema.fields().len() {
            return plan_err!("the two parts of the recursive query `{name}` have different numbers of columns");
        }
        Ok(Marker::Recursive { id, is_distinct }.node(vec![first, term], schema))
    }
}
