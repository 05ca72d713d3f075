//! Carries the text of an input's numbers through the plan, for fractions in text files and for folders' values.
//!
//! `1.1` and `1.10` are equal as prices, and differ as releases. So the reader offers each such column a second time,
//! as text, under the name that [`text_column`] gives. Here every node passes those columns on, and uses them:
//!
//! - Where a number becomes text, its own text is taken.
//! - Where two texts of one number would be grouped or matched, the query fails. Only the user knows which is meant.
//!
//! A text is null if the number has none, as in Parquet or after arithmetic. The optimizer later drops the text columns
//! that nothing uses, and the reader then leaves them out.

pub mod checks;
mod expressions;

use std::sync::Arc;

use arrow::datatypes::{DataType, Field};
use datafusion_common::tree_node::Transformed;
use datafusion_common::{Column, DFSchema, Result};
use datafusion_expr::expr::AggregateFunction;
use datafusion_expr::expr_rewriter::NamePreserver;
use datafusion_expr::utils::{conjunction, grouping_set_to_exprlist};
use datafusion_expr::{Aggregate, Distinct, Expr, Filter, LogicalPlan, Projection, Union, lit};
use datafusion_functions_aggregate::expr_fn::{count_distinct, max, min};
use differential_deltalake_connectors::{is_text_column, text_column};

use checks::{Ambiguity, fields_of, with_checks};
use expressions::{TextRewriter, no_text, when};

use crate::statement::GENERATED;
use crate::syntax::planned_call;

/// Says whether a result is to be stored as text, given its position, its name, and whether it is a fractional number.
pub type WantsText<'a> = &'a dyn Fn(usize, &str, bool) -> bool;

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
            let rewriter = TextRewriter::new(input.schema());
            let predicate =
                with_checks(rewriter.with_texts(predicate)?, &rewriter, matches!(*input, LogicalPlan::Join(_)))?;
            Filter::try_new(predicate, input).map(LogicalPlan::Filter)
        }
        join @ LogicalPlan::Join(_) => {
            let join = join.recompute_schema()?;
            let schema = join.schema().clone();
            let rewriter = TextRewriter::new(&schema);
            Ok(join
                .map_expressions(|on| with_checks(rewriter.with_texts(on)?, &rewriter, true).map(Transformed::yes))?
                .data)
        }
        other => Ok(other),
    }
}

/// The query's results without the text columns. A result for which `wants_text` holds becomes its text, if it has one.
pub fn results(plan: LogicalPlan, wants_text: WantsText) -> Result<LogicalPlan> {
    let (rewriter, mut results) = (TextRewriter::new(plan.schema()), values(plan.schema()));
    if results.len() == plan.schema().fields().len() {
        return Ok(plan);
    }
    for (at, result) in results.iter_mut().enumerate() {
        let (table, name) = result.qualified_name();
        if wants_text(at, &name, rewriter.is_fractional(result)) {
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
fn map_outputs(outputs: Vec<Expr>, rewrite: impl Fn(Expr) -> Result<Expr>) -> Result<Vec<Expr>> {
    let renamed = |output: Expr| Ok(NamePreserver::new_for_projection().save(&output).restore(rewrite(output)?));
    outputs.into_iter().map(renamed).collect()
}

fn project(values: Vec<Expr>, input: Arc<LogicalPlan>) -> Result<LogicalPlan> {
    let rewriter = TextRewriter::new(input.schema());
    let (values, mut texts) = (map_outputs(values, |value| rewriter.with_texts(value))?, Vec::new());
    for value in &values {
        texts.extend(rewriter.text(value)?.map(|text| named_after(value, text)));
    }
    let values = map_outputs(values, |value| with_checks(value, &rewriter, false))?;
    Projection::try_new([values, texts].concat(), input).map(LogicalPlan::Projection)
}

/// A group is ambiguous if the least and the greatest text of one of its keys differ.
fn aggregate(input: Arc<LogicalPlan>, keys: Vec<Expr>, calls: Vec<Expr>) -> Result<LogicalPlan> {
    let rewriter = TextRewriter::new(input.schema());
    let [keys, calls] = [keys, calls].map(|outputs| map_outputs(outputs, |own| rewriter.with_texts(own)));
    let (keys, calls) = (keys?, calls?);
    // The calls that this adds, and the text columns that they give.
    let (mut added, mut texts, mut checks) = (Vec::new(), Vec::new(), Vec::new());
    let mut add = |call: Expr| {
        let name = format!("{GENERATED}{}", added.len());
        added.push(call.alias(&name));
        Expr::Column(Column::from_name(name))
    };
    for (key, value) in keys.iter().flat_map(|key| fields_of(key).into_iter().map(move |value| (key, value))) {
        let Some(text) = rewriter.text(value)? else { continue };
        let least = add(min(text.clone()));
        texts.extend(rewriter.text(key)?.map(|_| named_after(key, least.clone())));
        if rewriter.is_fractional(value) {
            let greatest = add(max(text));
            let condition = least.clone().not_eq(greatest.clone());
            checks.push(Ambiguity { condition, column: rewriter.name(value), texts: [least, greatest] });
        }
    }
    for call in &calls {
        let Expr::AggregateFunction(AggregateFunction { func, mut params }) = call.clone().unalias() else { continue };
        let [value] = &params.args[..] else { continue };
        let Some(mut text) = rewriter.text(value)? else { continue };
        if ["min", "max"].contains(&func.name()) {
            // The extreme of the pairs has the text of the extreme number.
            params.args = vec![when(value.clone().is_not_null(), planned_call("struct", vec![value.clone(), text])?)?];
            let pair = add(Expr::AggregateFunction(AggregateFunction { func, params }));
            texts.push(named_after(call, planned_call("get_field", vec![pair, lit("c1")])?));
        } else if params.distinct && rewriter.is_fractional(value) {
            if let Some(filter) = &params.filter {
                text = when(Expr::clone(filter), text)?;
            }
            let numbers = add(count_distinct(when(text.clone().is_not_null(), value.clone())?));
            let condition = numbers.not_eq(add(count_distinct(text)));
            checks.push(Ambiguity { condition, column: rewriter.name(value), texts: [no_text(), no_text()] });
        }
    }
    let outputs = keys.iter().chain(&calls).map(output_column).chain(texts).collect();
    let [keys, calls] = [keys, calls].map(|outputs| map_outputs(outputs, |own| with_checks(own, &rewriter, false)));
    let mut groups = LogicalPlan::Aggregate(Aggregate::try_new(input.clone(), keys?, [calls?, added].concat())?);
    let checks = checks.into_iter().map(|ambiguity| ambiguity.fail_or(lit(true))).collect::<Result<Vec<_>>>()?;
    if let Some(checks) = conjunction(checks) {
        groups = LogicalPlan::Filter(Filter::try_new(checks, groups.into())?);
    }
    Projection::try_new(outputs, groups.into()).map(LogicalPlan::Projection)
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
