//! Rewrites clauses and calls that DataFusion lacks, or would plan wrongly, into ones that it plans.

use std::collections::HashMap;
use std::ops::ControlFlow;

use datafusion_common::{DataFusionError, Result, plan_datafusion_err};
use differential_deltalake_expressions::functions::{EXPLODE, EXPLODE_OUTER, EXPLODE_POSITION};
use sqlparser::ast::*;

use crate::resolve::{query_of_results, quoted};
use crate::syntax::{call, text_literal};
use crate::translate::aggregates::NTH;

/// The names by which a query may explode a list: whether an empty one gives a row, and whether positions come first.
pub const GENERATORS: [(&str, bool, bool); 5] = [
    ("unnest", false, false),
    ("explode", false, false),
    ("explode_outer", true, false),
    ("posexplode", false, true),
    ("posexplode_outer", true, true),
];

#[derive(Default)]
pub struct ClauseRewriter {
    /// For each query being visited, the windows that its SELECT has named.
    windows: Vec<HashMap<String, WindowSpec>>,
}

type Rewritten = ControlFlow<DataFusionError>;

fn flow(result: Result<()>) -> Rewritten {
    result.map_or_else(ControlFlow::Break, ControlFlow::Continue)
}

fn number(value: u8) -> Expr {
    Expr::value(Value::Number(value.to_string(), false))
}

/// Fills a window in from the one that it names.
fn inherit(mut own: WindowSpec, named: Option<&HashMap<String, WindowSpec>>) -> Result<WindowSpec> {
    let Some(name) = own.window_name.take() else { return Ok(own) };
    let base = named
        .and_then(|all| all.get(&name.value))
        .ok_or_else(|| plan_datafusion_err!("there is no window `{name}`"))?;
    if !own.partition_by.is_empty() || (!own.order_by.is_empty() && !base.order_by.is_empty()) {
        return Err(plan_datafusion_err!(
            "a window that builds on `{name}` cannot have its own PARTITION BY, or a second ORDER BY"
        ));
    }
    own.order_by.extend(base.order_by.clone());
    Ok(WindowSpec {
        partition_by: base.partition_by.clone(),
        window_frame: own.window_frame.or(base.window_frame.clone()),
        ..own
    })
}

fn named(name: Ident) -> WindowSpec {
    WindowSpec { window_name: Some(name), partition_by: Vec::new(), order_by: Vec::new(), window_frame: None }
}

/// `LATERAL (SELECT values) AS name (columns)`. Without `columns`, the first has the table's name.
fn lateral(values: Vec<Expr>, name: Ident, columns: Vec<Ident>) -> Result<TableFactor> {
    let mut columns = columns.into_iter().chain([name.clone(), quoted("ordinality")]);
    let results = values.into_iter().zip(&mut columns).map(|(expr, alias)| SelectItem::ExprWithAlias { expr, alias });
    let alias = Some(TableAlias { explicit: true, name, columns: Vec::new(), at: None });
    Ok(TableFactor::Derived { lateral: true, subquery: query_of_results(results.collect())?, alias, sample: None })
}

/// Spark's `LATERAL VIEW explode(list) name AS columns`. Two columns for the items are a map's key and value.
fn lateral_view(
    LateralView { lateral_view, lateral_view_name, lateral_col_alias: mut columns, outer }: LateralView,
) -> Result<TableFactor> {
    let refusal = || plan_datafusion_err!("LATERAL VIEW takes `explode` or `posexplode` of one list or map");
    let Expr::Function(mut function) = lateral_view else { return Err(refusal()) };
    let (_, is_outer, has_positions) =
        GENERATORS.into_iter().find(|(name, ..)| function.name.to_string() == *name).ok_or_else(refusal)?;
    let [list] = &Vec::from_iter(crate::syntax::arguments_mut(&mut function))[..] else { return Err(refusal()) };
    if columns.is_empty() {
        columns.extend(["pos", "col"][usize::from(!has_positions)..].iter().map(|name| quoted(name)));
    }
    let is_map = columns.len() == 2 + usize::from(has_positions);
    let list = if is_map { call("map_entries", [Expr::clone(list)]) } else { Expr::clone(list) };
    let item = call(if outer || is_outer { EXPLODE_OUTER } else { EXPLODE }, [list.clone()]);
    let position = has_positions.then(|| call("-", [call(EXPLODE_POSITION, [list]), number(1)]));
    let fields = ["key", "value"].map(|name| call("get_field", [item.clone(), text_literal(name)]));
    let name = lateral_view_name.0.last().and_then(ObjectNamePart::as_ident).ok_or_else(refusal)?;
    lateral(
        position.into_iter().chain(if is_map { fields.into() } else { vec![item] }).collect(),
        name.clone(),
        columns,
    )
}

/// The result that a number stands for, and its alias.
fn result_at(results: &[SelectItem], key: &Expr) -> Result<Option<(Expr, Option<Ident>)>> {
    let Some(position) = matches!(key, Expr::Value(_)).then(|| key.to_string().parse::<usize>().ok()).flatten() else {
        return Ok(None);
    };
    let result = |item: &SelectItem| match item {
        SelectItem::UnnamedExpr(expr) => Some((expr.clone(), None)),
        SelectItem::ExprWithAlias { expr, alias } => Some((expr.clone(), Some(alias.clone()))),
        _ => None,
    };
    let found = position.checked_sub(1).and_then(|at| results.iter().map_while(result).nth(at));
    found.map(Some).ok_or_else(|| plan_datafusion_err!("there is no result {position} before any `*`"))
}

/// DataFusion wants the keys of DISTINCT ON to begin the ORDER BY. So they are put there, and the translation skips them.
fn distinct_on(select: &mut Select, order: &mut Option<OrderBy>) -> Result<()> {
    let Some(Distinct::On(keys)) = &mut select.distinct else { return Ok(()) };
    for key in &mut *keys {
        if let Some((expr, alias)) = result_at(&select.projection, key)? {
            *key = alias.map_or(expr, Expr::Identifier);
        }
    }
    let sorted = |key: &Expr| OrderByExpr { expr: key.clone(), options: OrderByOptions::default(), with_fill: None };
    match order.as_mut().map(|own| &mut own.kind) {
        Some(OrderByKind::Expressions(order)) => _ = order.splice(..0, keys.iter().map(sorted)),
        Some(OrderByKind::All(_)) => {
            return Err(plan_datafusion_err!("DISTINCT ON needs its ORDER BY to list the columns"));
        }
        None => {}
    }
    Ok(())
}

impl ClauseRewriter {
    fn select(&mut self, select: &mut Select) -> Result<()> {
        let mut windows = HashMap::new();
        for NamedWindowDefinition(name, window) in std::mem::take(&mut select.named_window) {
            let window = match window {
                NamedWindowExpr::NamedWindow(other) => named(other),
                NamedWindowExpr::WindowSpec(own) => own,
            };
            windows.insert(name.value, inherit(window, Some(&windows))?);
        }
        if let Some(own) = self.windows.last_mut() {
            *own = windows;
        }
        for view in std::mem::take(&mut select.lateral_views) {
            select.from.push(TableWithJoins { relation: lateral_view(view)?, joins: Vec::new() });
        }
        if let GroupByExpr::Expressions(keys, modifiers) = &mut select.group_by
            && let Some(modifier) = modifiers.pop()
        {
            let sets = keys.drain(..).map(|key| vec![key]).collect();
            keys.push(match modifier {
                GroupByWithModifier::GroupingSets(own) => own,
                GroupByWithModifier::Cube => Expr::Cube(sets),
                _ => Expr::Rollup(sets),
            });
        }
        if let GroupByExpr::Expressions(keys, _) = &mut select.group_by {
            let sets = keys.iter_mut().filter_map(|key| match key {
                Expr::Rollup(sets) | Expr::Cube(sets) | Expr::GroupingSets(sets) => Some(sets),
                _ => None,
            });
            for key in sets.flatten().flatten() {
                if let Some((expr, _)) = result_at(&select.projection, key)? {
                    *key = expr;
                }
            }
        }
        // A side of a UNION is no query of its own, so the positions in its DISTINCT ON are resolved here.
        if matches!(&select.distinct, Some(Distinct::On(keys)) if keys.iter().any(|key| matches!(key, Expr::Value(_))))
        {
            distinct_on(select, &mut None)?;
        }
        Ok(())
    }

    fn function(&self, function: &mut Function) -> Result<()> {
        let name = function.name.to_string();
        // DataFusion has rules of its own for these names.
        let renames = [
            ("first_value", "first"),
            ("last_value", "last"),
            ("nth_value", NTH),
            ("unnest", EXPLODE),
            ("percentile_cont", "percentile"),
            ("quantile_cont", "percentile"),
        ];
        if let Some((_, new)) = renames.into_iter().find(|(old, _)| *old == name) {
            function.name = quoted(new).into();
        }
        if let Some(over) = function.over.take() {
            let window = match over {
                WindowType::NamedWindow(name) => named(name),
                WindowType::WindowSpec(own) => own,
            };
            let mut window = inherit(window, self.windows.last())?;
            // DataFusion would choose ROWS if it takes the sort key to be unique.
            if !window.order_by.is_empty() {
                window.window_frame.get_or_insert_default();
            }
            // DataFusion reads a frame's interval only if it is quoted.
            for bound in
                window.window_frame.iter_mut().flat_map(|own| own.end_bound.iter_mut().chain([&mut own.start_bound]))
            {
                if let WindowFrameBound::Preceding(Some(distance)) | WindowFrameBound::Following(Some(distance)) = bound
                    && let Expr::Interval(Interval { value, .. }) = &mut **distance
                    && matches!(&**value, Expr::Value(own) if matches!(own.value, Value::Number(..)))
                {
                    **value = text_literal(&value.to_string());
                }
            }
            function.over = Some(WindowType::WindowSpec(window));
        }
        let FunctionArguments::List(list) = &mut function.args else { return Ok(()) };
        if name == "count" && matches!(list.args[..], [FunctionArg::Unnamed(FunctionArgExpr::Wildcard)]) {
            list.args[0] = FunctionArg::Unnamed(number(1).into());
        }
        if let Some(first) = function.within_group.first() {
            if name.starts_with("percentile") || name.starts_with("quantile") {
                list.args.insert(0, FunctionArg::Unnamed(first.expr.clone().into()));
            }
            list.clauses.push(FunctionArgumentClause::OrderBy(std::mem::take(&mut function.within_group)));
        }
        Ok(())
    }
}

impl VisitorMut for ClauseRewriter {
    type Break = DataFusionError;

    fn pre_visit_query(&mut self, query: &mut Query) -> Rewritten {
        self.windows.push(HashMap::new());
        if let Some(Fetch { quantity, .. }) = query.fetch.take() {
            let offset = if let Some(LimitClause::LimitOffset { offset, .. }) = query.limit_clause.take() {
                offset
            } else {
                None
            };
            query.limit_clause =
                Some(LimitClause::LimitOffset { limit: quantity.or(Some(number(1))), offset, limit_by: Vec::new() });
        }
        let SetExpr::Select(select) = &mut *query.body else { return ControlFlow::Continue(()) };
        flow(distinct_on(select, &mut query.order_by))
    }

    fn post_visit_query(&mut self, _: &mut Query) -> Rewritten {
        self.windows.pop();
        ControlFlow::Continue(())
    }

    fn pre_visit_select(&mut self, select: &mut Select) -> Rewritten {
        flow(self.select(select))
    }

    fn pre_visit_table_factor(&mut self, table: &mut TableFactor) -> Rewritten {
        let TableFactor::UNNEST { alias, array_exprs, with_ordinality, .. } = table else {
            return ControlFlow::Continue(());
        };
        let position = with_ordinality.then(|| call(EXPLODE_POSITION, array_exprs.clone()));
        let values = [call(EXPLODE, array_exprs.clone())].into_iter().chain(position).collect();
        let (name, columns) = alias.take().map_or((quoted("unnest"), Vec::new()), |own| (own.name, own.columns));
        flow(lateral(values, name, columns.into_iter().map(|own| own.name).collect()).map(|own| *table = own))
    }

    fn pre_visit_expr(&mut self, expr: &mut Expr) -> Rewritten {
        if let Expr::Function(function) = expr { flow(self.function(function)) } else { ControlFlow::Continue(()) }
    }
}
