//! Carries the text of a CSV column of fractional numbers through the plan, beside the numbers.
//!
//! `1.1` and `1.10` are equal as prices, and differ as releases. So the reader offers each such column a second time,
//! as text, under the name that [`text_column`] gives. Here every node passes those columns on, and uses them:
//!
//! - Where a number becomes text, its own text is taken.
//! - Where two texts of one number would be grouped or matched, the query fails, since only the user knows which is meant.
//!
//! A text is null if the number has none, as in Parquet or after arithmetic. The optimizer later drops the text columns
//! that nothing uses, and the reader then leaves them out.

mod expressions;

use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion_common::tree_node::Transformed;
use datafusion_common::{Column, DFSchema, Result};
use datafusion_expr::expr::AggregateFunction;
use datafusion_expr::expr_rewriter::NamePreserver;
use datafusion_expr::utils::grouping_set_to_exprlist;
use datafusion_expr::{Aggregate, Distinct, Expr, Filter, LogicalPlan, Projection, Union, lit};
use datafusion_functions_aggregate::expr_fn::{count_distinct, max, min};
use differential_deltalake_connectors::{is_text_column, text_column};

use expressions::{TextRewriter, fail_if, no_text, when};

use crate::syntax::planned_call;

/// Rewrites one node, whose inputs have been rewritten.
pub fn carry_texts(plan: LogicalPlan) -> Result<LogicalPlan> {
    let has_texts = |input: &&LogicalPlan| input.schema().fields().iter().any(|field| is_text_column(field.name()));
    if !plan.inputs().iter().any(has_texts) {
        return Ok(plan);
    }
    match plan {
        LogicalPlan::Projection(Projection { expr, input, .. }) => project(expr, input),
        LogicalPlan::Aggregate(Aggregate { input, group_expr, aggr_expr, .. }) => {
            aggregate(input, grouping_set_to_exprlist(&group_expr)?.into_iter().cloned().collect(), aggr_expr)
        }
        LogicalPlan::Distinct(Distinct::All(input)) => {
            let keys = values(input.schema());
            aggregate(input, keys, Vec::new())
        }
        LogicalPlan::Union(all) => union(all),
        LogicalPlan::Filter(Filter { predicate, input, .. }) => {
            let predicate =
                TextRewriter::new(input.schema()).condition(predicate, matches!(*input, LogicalPlan::Join(_)))?;
            Filter::try_new(predicate, input).map(LogicalPlan::Filter)
        }
        join @ LogicalPlan::Join(_) => {
            let join = join.recompute_schema()?;
            let schema = join.schema().clone();
            let rewriter = TextRewriter::new(&schema);
            Ok(join.map_expressions(|on| rewriter.condition(on, true).map(Transformed::yes))?.data)
        }
        other => Ok(other),
    }
}

/// The query's results without the text columns. A result for which `wants_text` holds becomes its text, if it has one.
pub fn results(plan: LogicalPlan, wants_text: &dyn Fn(usize, &str) -> bool) -> Result<LogicalPlan> {
    let (rewriter, mut results) = (TextRewriter::new(plan.schema()), values(plan.schema()));
    if results.len() == plan.schema().fields().len() {
        return Ok(plan);
    }
    for (at, result) in results.iter_mut().enumerate() {
        let (table, name) = result.qualified_name();
        if wants_text(at, &name) {
            *result = rewriter.as_text(std::mem::take(result))?.alias_qualified(table, name);
        }
    }
    Projection::try_new(results, plan.into()).map(LogicalPlan::Projection)
}

/// The columns that the query itself sees.
fn values(schema: &DFSchema) -> Vec<Expr> {
    schema.columns().into_iter().filter(|column| !is_text_column(&column.name)).map(Expr::Column).collect()
}

/// Names `text` as the text column of `value`.
fn named_after(value: &Expr, text: Expr) -> Expr {
    let (table, name) = value.qualified_name();
    text.alias_qualified(table, text_column(&name))
}

fn output_column(expr: &Expr) -> Expr {
    let (table, name) = expr.qualified_name();
    Expr::Column(Column::new(table, name))
}

/// Rewrites a node's outputs, which keep their names because the nodes above refer to those.
fn rewrite_outputs(outputs: Vec<Expr>, rewriter: &TextRewriter) -> Result<Vec<Expr>> {
    let rewrite = |output: Expr| {
        let name = NamePreserver::new_for_projection().save(&output);
        Ok(name.restore(rewriter.rewrite(output)?))
    };
    outputs.into_iter().map(rewrite).collect()
}

fn project(values: Vec<Expr>, input: Arc<LogicalPlan>) -> Result<LogicalPlan> {
    let rewriter = TextRewriter::new(input.schema());
    let (mut values, mut texts) = (rewrite_outputs(values, &rewriter)?, Vec::new());
    for value in &values {
        texts.extend(rewriter.text(value)?.map(|text| named_after(value, text)));
    }
    values.extend(texts);
    Projection::try_new(values, input).map(LogicalPlan::Projection)
}

/// A group is ambiguous if the least and the greatest text of one of its keys differ.
fn aggregate(input: Arc<LogicalPlan>, keys: Vec<Expr>, calls: Vec<Expr>) -> Result<LogicalPlan> {
    let rewriter = TextRewriter::new(input.schema());
    let (keys, mut calls) = (rewrite_outputs(keys, &rewriter)?, rewrite_outputs(calls, &rewriter)?);
    let (mut added, mut checks) = (Vec::new(), Vec::new());
    // A call that only a check reads.
    let mut add = |call: Expr| {
        let call = call.alias(text_column(&format!("check {}", added.len())));
        added.push(call);
        output_column(&added[added.len() - 1])
    };
    let mut texts = Vec::new();
    for key in &keys {
        if let Some(text) = rewriter.text(key)? {
            let least = named_after(key, min(text.clone()));
            let both = [output_column(&least), add(max(text))];
            checks.push(fail_if(both[0].clone().not_eq(both[1].clone()), rewriter.name(key), both, lit(true))?);
            texts.push(least);
        }
    }
    for call in &calls {
        let Expr::AggregateFunction(AggregateFunction { func, params }) = call.clone().unalias() else { continue };
        let [value] = &params.args[..] else { continue };
        let Some(mut text) = rewriter.text(value)? else { continue };
        if let Some(filter) = &params.filter {
            text = when(Expr::clone(filter), text)?;
        }
        match func.name() {
            "count" if params.distinct => {
                let numbers = add(count_distinct(when(text.clone().is_not_null(), value.clone())?));
                let differ = numbers.not_eq(add(count_distinct(text)));
                checks.push(fail_if(differ, rewriter.name(value), [no_text(), no_text()], lit(true))?);
            }
            // The extreme of the pairs has the text of the extreme number.
            "min" | "max" => {
                let pair = when(value.clone().is_not_null(), planned_call("struct", vec![value.clone(), text])?)?;
                let mut params = params.clone();
                params.args = vec![pair];
                texts.push(named_after(call, Expr::AggregateFunction(AggregateFunction { func, params })));
            }
            _ => {}
        }
    }
    calls.extend(texts.into_iter().chain(added));
    let groups = LogicalPlan::Aggregate(Aggregate::try_new(input, keys, calls)?);
    match checks.into_iter().reduce(Expr::and) {
        Some(checks) => Filter::try_new(checks, groups.into()).map(LogicalPlan::Filter),
        None => Ok(groups),
    }
}

/// Gives all sides the same text columns. A column that is text on some side is text on all.
fn union(Union { inputs, schema }: Union) -> Result<LogicalPlan> {
    let rewriters: Vec<_> = inputs.iter().map(|input| TextRewriter::new(input.schema())).collect();
    let mut sides: Vec<_> = inputs.iter().map(|input| values(input.schema())).collect();
    let mut fields: Vec<_> = schema.iter().map(|(table, field)| (table.cloned(), field.clone())).collect();
    for (at, (table, field)) in schema.iter().enumerate() {
        let texts = sides.iter().zip(&rewriters).map(|(side, rewriter)| rewriter.text(&side[at]));
        let texts = texts.collect::<Result<Vec<_>>>()?;
        if texts.iter().all(Option::is_none) {
            continue;
        }
        let is_text = sides.iter().zip(&rewriters).any(|(side, rewriter)| rewriter.is_string(&side[at]));
        for ((side, rewriter), text) in sides.iter_mut().zip(&rewriters).zip(texts) {
            if is_text {
                let (table, name) = side[at].qualified_name();
                side[at] = rewriter.as_text(side[at].clone())?.alias_qualified(table, name);
            } else {
                side.push(named_after(&side[at], text.unwrap_or_else(no_text)));
            }
        }
        if !is_text {
            fields.push((table.cloned(), Field::new(text_column(field.name()), DataType::Utf8, true).into()));
        }
    }
    let side = |(columns, input)| Projection::try_new(columns, input).map(|own| Arc::new(LogicalPlan::Projection(own)));
    let inputs = sides.into_iter().zip(inputs.iter().cloned()).map(side).collect::<Result<_>>()?;
    Ok(LogicalPlan::Union(Union { inputs, schema: DFSchema::new_with_metadata(fields, Default::default())?.into() }))
}
