//! Window functions, and LIMIT and DISTINCT ON, which are conditions on a row's number.

use arrow::datatypes::DataType;
use datafusion_common::{DFSchema, Result, ScalarValue, plan_datafusion_err, plan_err};
use datafusion_expr::expr::NullTreatment;
use datafusion_expr::{
    DistinctOn, Expr, ExprSchemable, Limit, LogicalPlan, SortExpr, WindowFrame, WindowFrameBound, WindowFrameUnits,
    cast, lit,
};
use differential_deltalake_expressions::bind::bind;
use differential_deltalake_expressions::types::{INTERVAL, MAX_PRECISION, compared};

use super::aggregates::{Expansion, NTH, Part, WrittenCall};
use super::{Table, Translator};
use crate::relation::{
    FrameBound, Function, JoinKind, Named, Operator, Partitions, Relation, Window, WindowCall, column, not_distinct,
    shown,
};
use crate::syntax::planned_call;

type Frame = [FrameBound<Expr>; 2];

/// The calls that share a PARTITION BY and an ORDER BY.
struct WindowCalls {
    partitions: Partitions,
    framed: Vec<Named<WindowCall<Expr>>>,
    /// Those over the whole partition, which are a GROUP BY and a join.
    grouped: Vec<Named<Part>>,
}

/// The value of an integer constant. It is `None` for null.
fn integer(value: &Expr, what: &str) -> Result<Option<i64>> {
    let own = bind(value, &DFSchema::empty()).ok().and_then(|own| own.as_literal().cloned());
    match own.filter(|own| own.is_null() || own.data_type().is_integer()).map(|own| own.cast_to(&DataType::Int64)) {
        Some(Ok(ScalarValue::Int64(own))) => Ok(own),
        _ => plan_err!("{what} must be a constant integer"),
    }
}

fn at_least(value: &Expr, least: i64, what: &str) -> Result<i64> {
    integer(value, what)?
        .filter(|own| *own >= least)
        .ok_or_else(|| plan_datafusion_err!("{what} must be at least {least}"))
}

fn frame(written: &WindowFrame, order: &[SortExpr], schema: &DFSchema) -> Result<Frame> {
    let bound = |written_bound: &WindowFrameBound| {
        let (distance, is_before) = match written_bound {
            _ if written_bound.is_unbounded() => return Ok(FrameBound::Unbounded),
            WindowFrameBound::CurrentRow if written.units == WindowFrameUnits::Rows => return Ok(FrameBound::Rows(0)),
            WindowFrameBound::CurrentRow if order.is_empty() => return Ok(FrameBound::Unbounded),
            WindowFrameBound::CurrentRow => return Ok(FrameBound::Groups(0)),
            WindowFrameBound::Preceding(distance) => (distance, true),
            WindowFrameBound::Following(distance) => (distance, false),
        };
        let signed = |count: &u64| i64::try_from(*count).unwrap_or(i64::MAX) * if is_before { -1 } else { 1 };
        match (distance, order) {
            (ScalarValue::UInt64(Some(count)), _) if written.units == WindowFrameUnits::Rows => {
                Ok(FrameBound::Rows(signed(count)))
            }
            (ScalarValue::UInt64(Some(count)), _) => Ok(FrameBound::Groups(signed(count))),
            (ScalarValue::Utf8(Some(text)), [key]) => range_bound(key, text, is_before, schema),
            _ => plan_err!("a RANGE with a distance needs one column in its ORDER BY"),
        }
    };
    Ok([bound(&written.start_bound)?, bound(&written.end_bound)?])
}

/// `distance` is a number or an interval, as the query has written it.
fn range_bound(key: &SortExpr, distance: &str, is_before: bool, schema: &DFSchema) -> Result<FrameBound<Expr>> {
    let own = key.expr.get_type(schema)?;
    let data_type = match distance.split_once('.') {
        _ if distance.trim_start().starts_with('-') => return plan_err!("a RANGE's distance must not be negative"),
        _ if own.is_temporal() && distance.parse::<f64>().is_err() => INTERVAL,
        None if own.is_numeric() || own == DataType::Date32 => DataType::Int64,
        Some((_, places)) if own.is_numeric() && places.len() <= 18 => {
            DataType::Decimal128(MAX_PRECISION, places.len() as i8)
        }
        _ => return plan_err!("a RANGE needs a number beside numbers, and an INTERVAL beside times"),
    };
    let operator = if is_before == key.asc { "-" } else { "+" };
    let bound = planned_call(operator, vec![key.expr.clone(), cast(lit(distance), data_type)])?;
    let common = compared([&own, &bound.get_type(schema)?])?;
    Ok(FrameBound::Range([cast(key.expr.clone(), common.clone()), cast(bound, common)]))
}

impl Translator<'_> {
    pub(super) fn windows(&mut self, window: &datafusion_expr::logical_plan::Window) -> Result<Table> {
        let mut table = self.table(&window.input)?;
        let (scope, rows) = (table.scope(&window.input), &mut table.relation);
        let (mut all, mut values) = (Vec::<WindowCalls>::new(), Vec::new());
        let functions: Vec<_> = window.window_expr.iter().map(|own| own.clone().unalias_nested().data).collect();
        for function in &functions {
            let Expr::WindowFunction(function) = function else { return plan_err!("{function} is not supported") };
            let (name, params) = (function.fun.name(), &function.params);
            let call = WrittenCall {
                name,
                arguments: self.expressions(&params.args, &scope, rows)?,
                is_distinct: params.distinct,
                filter: params.filter.as_ref().map(|own| self.expression(own, &scope, rows)).transpose()?,
                order: Vec::new(),
                ignores_nulls: params.null_treatment == Some(NullTreatment::IgnoreNulls),
            };
            let (keys, mut order) =
                (self.expressions(&params.partition_by, &scope, rows)?, self.order(&params.order_by, &scope, rows)?);
            let schema = rows.schema()?;
            let frame = frame(&params.window_frame, &order, &schema)?;
            if order.is_empty() && !["rank", "dense_rank", "percent_rank", "cume_dist"].contains(&name) {
                order.clone_from(&table.order);
            }
            let partitions = Partitions::new(keys, order);
            let at = all.iter().position(|own| own.partitions == partitions).unwrap_or(all.len());
            if at == all.len() {
                all.push(WindowCalls { partitions, framed: Vec::new(), grouped: Vec::new() });
            }
            values.push((self.window_call(&call, &frame, &mut all[at], &schema)?, name));
        }
        for WindowCalls { partitions, framed, grouped } in all {
            if !grouped.is_empty() {
                *rows = self.with_groups(rows.take(), &partitions.keys, grouped)?;
            }
            if !framed.is_empty() {
                *rows = rows.take().then(Operator::Window(Window { partitions, calls: framed, is_first_only: false }));
            }
        }
        table.columns.extend(self.compute(&mut table.relation, values)?);
        Ok(table)
    }

    /// Adds what a call needs to `calls`, and gives its value.
    fn window_call(
        &self,
        call: &WrittenCall,
        frame: &Frame,
        calls: &mut WindowCalls,
        schema: &DFSchema,
    ) -> Result<Expr> {
        let (name, order, WindowCalls { framed, grouped, .. }) = (call.name, &calls.partitions.order.clone(), calls);
        let mut add = |own: WindowCall<Expr>, result: DataType| {
            let at = framed.iter().position(|(_, other)| *other == own).unwrap_or(framed.len());
            if at == framed.len() {
                framed.push((self.names.field(name, &result), own));
            }
            column(&framed[at].0)
        };
        let mut nth = |position, value: &Expr, frame: &Frame| {
            let condition = if call.ignores_nulls { value.clone().is_not_null() } else { lit(true) };
            let own = WindowCall {
                function: Function::Nth(position),
                argument: value.clone(),
                condition,
                frame: frame.clone(),
            };
            value.get_type(schema).map(|result| add(own, result))
        };
        let (function, result) = match (name, &call.arguments[..]) {
            ("row_number", []) => (Function::RowNumber, DataType::Int64),
            ("rank", []) => (Function::Rank, DataType::Int64),
            ("dense_rank", []) => (Function::DenseRank, DataType::Int64),
            ("percent_rank", []) => (Function::PercentRank, DataType::Float64),
            ("cume_dist", []) => (Function::CumeDist, DataType::Float64),
            ("ntile", [count]) => (Function::Ntile(at_least(count, 1, "the number of tiles")? as u64), DataType::Int64),
            (NTH, [value, position]) => {
                return nth(at_least(position, 1, "the position of `nth_value`")?, value, frame);
            }
            ("lag" | "lead", [value, others @ ..]) if others.len() <= 2 => {
                let distance = others.first().map_or(Ok(1), |own| at_least(own, -i64::MAX, "the distance"))?;
                let (position, frame) = match if name == "lag" { -distance } else { distance } {
                    0 => (1, [FrameBound::Rows(0), FrameBound::Rows(0)]),
                    before @ ..0 => (before, [FrameBound::Unbounded, FrameBound::Rows(-1)]),
                    after => (after, [FrameBound::Rows(1), FrameBound::Unbounded]),
                };
                let found = nth(position, value, &frame)?;
                let Some(default) = others.get(1) else { return Ok(found) };
                let is_found = if call.ignores_nulls { found.clone() } else { nth(position, &lit(true), &frame)? };
                return planned_call("case", vec![is_found.is_not_null(), found, default.clone()]);
            }
            _ => {
                let is_whole = *frame == [FrameBound::Unbounded, FrameBound::Unbounded];
                let add = &mut |part: Part| match part.call.function {
                    Function::Nth(_) if part.order.is_empty() => framed_part(part, frame, schema, &mut add),
                    _ if is_whole => self.add_part(grouped, part, name, order, schema),
                    _ if part.call.is_distinct || !part.order.is_empty() => {
                        let distinct = if part.call.is_distinct { " with DISTINCT" } else { "" };
                        plan_err!(
                            "`{name}`{distinct} is supported only over a whole partition, with no ORDER BY or frame"
                        )
                    }
                    _ => framed_part(part, frame, schema, &mut add),
                };
                return Expansion { call, schema, add }.expand();
            }
        };
        Ok(add(WindowCall::whole(function, lit(true)), result))
    }

    /// Gives each row the `parts` of its group.
    fn with_groups(&mut self, rows: Relation, keys: &[Expr], parts: Vec<Named<Part>>) -> Result<Relation> {
        let (schema, rows) = (rows.schema()?, self.share(rows));
        let named = |key: &Expr| {
            let name = key.try_as_col().map_or("key", |own| shown(&own.name));
            Ok((self.names.field(name, &key.get_type(&schema)?), key.clone()))
        };
        let keys = keys.iter().map(named).collect::<Result<Vec<_>>>()?;
        let equalities = keys.iter().map(|(field, key)| not_distinct(key.clone(), column(field))).collect();
        let copy = self.copy(&rows)?;
        Ok(rows.join(self.groups(copy, keys, parts)?, JoinKind::Left, equalities))
    }

    /// The rows of each partition that come after the first `skipped`, up to the one with the number `last`.
    pub(super) fn ranked(&self, rows: Relation, partitions: Partitions, skipped: i64, last: Option<i64>) -> Relation {
        let field = self.names.field("row_number", &DataType::Int64);
        let after = (skipped > 0).then(|| column(&field).gt(lit(skipped)));
        let conditions = last.map(|last| column(&field).lt_eq(lit(last))).into_iter().chain(after).collect();
        let calls = vec![(field, WindowCall::whole(Function::RowNumber, lit(true)))];
        rows.then(Operator::Window(Window { partitions, calls, is_first_only: false })).filter(conditions)
    }

    pub(super) fn limit(&mut self, limit: &Limit) -> Result<Table> {
        let count =
            |value: &Option<Box<Expr>>, what| match value.as_ref().map(|own| integer(own, what)).transpose()?.flatten()
            {
                Some(..0) => plan_err!("{what} must not be negative"),
                count => Ok(count),
            };
        let (skipped, count) = (count(&limit.skip, "OFFSET")?.unwrap_or(0), count(&limit.fetch, "LIMIT")?);
        let table = self.table(&limit.input)?;
        let partitions = Partitions::new(Vec::new(), table.order.clone());
        let last = count.map(|count| count.saturating_add(skipped));
        Ok(Table { relation: self.ranked(table.relation, partitions, skipped, last), ..table })
    }

    pub(super) fn distinct_on(&mut self, distinct: &DistinctOn, plan: &LogicalPlan) -> Result<Table> {
        let mut table = self.table(&distinct.input)?;
        let scope = table.scope(&distinct.input);
        let keys = self.expressions(&distinct.on_expr, &scope, &mut table.relation)?;
        if let Some(order) = &distinct.sort_expr {
            table.order = self.order(order.get(keys.len()..).unwrap_or_default(), &scope, &mut table.relation)?;
        }
        let order = table.order.iter().filter(|own| !keys.contains(&own.expr)).cloned().collect();
        table.relation = self.ranked(table.relation.take(), Partitions::new(keys, order), 0, Some(1));
        self.project(table, &distinct.select_expr, &scope, plan)
    }
}

fn framed_part(
    part: Part,
    frame: &Frame,
    schema: &DFSchema,
    add: &mut impl FnMut(WindowCall<Expr>, DataType) -> Expr,
) -> Result<Expr> {
    let (function, argument) = (part.call.function, part.filtered_call()?.argument);
    let condition = part.condition.clone().map_or(lit(true), Expr::is_true);
    part.finish(add(WindowCall { function, argument, condition, frame: frame.clone() }, part.call_type(schema)?))
}
