//! Carries the text of an input's numbers through the plan, for fractions in text files and for folders' values.
//!
//! `1.1` and `1.10` are equal as prices, and differ as releases. So the reader offers each such column a second time,
//! as text, under the name that [`text_column`] gives. Here every operator passes those columns on, and uses them:
//!
//! - Where a number becomes text, its own text is taken.
//! - Where two texts of one number would be grouped or matched, the query fails. Only the user knows which is meant.
//!
//! A text is null if the number has none, as in Parquet or after arithmetic. The optimizer later drops the text columns
//! that nothing uses, and the reader then leaves them out.

pub mod checks;
mod expressions;

use std::collections::{HashMap, HashSet};

use arrow::datatypes::{DataType, Field, FieldRef, SchemaRef};
use datafusion_common::Result;
use datafusion_expr::{Expr, ExprSchemable, lit};
use differential_deltalake_connectors::{is_text_column, text_column};

use checks::{Ambiguity, fields_of, with_checks};
use expressions::{TextRewriter, no_text, when};

use crate::relation::{
    Call, Function, Named, Names, Operator, Origin, Partitions, Relation, RelationalPlan, Window, WindowCall, column,
    passed,
};
use crate::syntax::planned_call;

/// Says whether a result is to be stored as text, given its position and whether it is a fractional number.
pub type WantsText<'a> = &'a dyn Fn(usize, bool) -> bool;

struct TextCarrier<'a> {
    names: &'a Names,
    /// The text columns that each origin has.
    offered: HashMap<Origin, HashSet<String>>,
}

fn text_names<'a>(fields: impl IntoIterator<Item = &'a FieldRef>) -> HashSet<String> {
    fields.into_iter().map(|field| field.name().to_lowercase()).filter(|name| is_text_column(name)).collect()
}

fn text_field(number: &FieldRef) -> FieldRef {
    Field::new(text_column(number.name()), DataType::Utf8, true).into()
}

/// The query's results come without text columns. A result for which `wants_text` holds becomes its text, if it has one.
pub fn carry_texts(
    plan: RelationalPlan,
    inputs: &[(&str, SchemaRef)],
    names: &Names,
    wants_text: WantsText,
) -> Result<RelationalPlan> {
    let offered = inputs.iter().enumerate().map(|(nth, (_, own))| (Origin::Input(nth), text_names(own.fields())));
    let (mut carrier, mut shared) = (TextCarrier { names, offered: offered.collect() }, Vec::new());
    if carrier.offered.values().all(HashSet::is_empty) {
        return Ok(plan);
    }
    for relation in plan.shared {
        shared.push(carrier.carry(relation)?);
        carrier.offered.insert(Origin::Shared(shared.len() - 1), text_names(&shared[shared.len() - 1].fields));
    }
    let Relation { mut operator, mut inputs, .. } = plan.root;
    let input = carrier.carry(inputs.remove(0))?;
    let schema = input.schema()?;
    if let (Operator::Project(results), rewriter) = (&mut operator, TextRewriter::new(&schema)) {
        for (at, (field, value)) in results.iter_mut().enumerate() {
            if wants_text(at, rewriter.is_fractional(value)) {
                *value = rewriter.as_text(std::mem::take(value))?;
                *field = names.field(field.name(), &value.get_type(&schema)?);
            }
        }
    }
    Ok(RelationalPlan { root: input.then(operator), shared })
}

/// Gives a relation exactly the text columns that `texts` names, with null for those that it lacks.
fn with_text_columns(relation: Relation, texts: &HashSet<String>) -> Relation {
    let numbers = relation.fields.iter().filter(|field| !is_text_column(field.name()));
    let texts = numbers.clone().map(text_field).filter(|text| texts.contains(&text.name().to_lowercase()));
    let texts = texts.map(|text| if relation.fields.contains(&text) { passed(&text) } else { (text, no_text()) });
    let values = numbers.map(passed).chain(texts).collect();
    relation.then(Operator::Project(values))
}

impl TextCarrier<'_> {
    fn carry(&mut self, Relation { mut operator, inputs: old, .. }: Relation) -> Result<Relation> {
        let mut inputs = Vec::new();
        for input in old {
            inputs.push(self.carry(input)?);
            if let Operator::Recursive { id, .. } = operator {
                self.offered.insert(Origin::WorkTable(id), text_names(&inputs[0].fields));
            }
        }
        if let Operator::Read(origin, columns) = &mut operator {
            let texts = columns.iter().map(|(field, source)| (text_field(field), text_column(source)));
            let texts: Vec<_> =
                texts.filter(|(_, source)| self.offered[origin].contains(&source.to_lowercase())).collect();
            columns.extend(texts);
        }
        let texts = text_names(inputs.iter().flat_map(|input| &input.fields));
        let mut relation = Relation::new(operator, inputs);
        if texts.is_empty() {
            return Ok(relation);
        }
        let schema = relation.input_schema()?;
        let rewriter = TextRewriter::new(&schema);
        for expr in relation.operator.expressions_mut() {
            *expr = rewriter.with_texts(std::mem::take(expr))?;
        }
        let Relation { mut operator, mut inputs, fields } = relation;
        let is_of_join = [&operator, &inputs[0].operator].iter().any(|own| matches!(own, Operator::Join(..)));
        match &mut operator {
            Operator::Extend(values) | Operator::Project(values) => {
                for (field, value) in values.clone() {
                    values.extend(rewriter.text(&value)?.map(|text| (text_field(&field), text)));
                }
            }
            Operator::Aggregate { keys, calls } => return self.aggregate(inputs.remove(0), keys, calls, &rewriter),
            Operator::Window(window) => inputs[0] = self.window(inputs[0].take(), window, &rewriter)?,
            Operator::Union => inputs = inputs.into_iter().map(|input| with_text_columns(input, &texts)).collect(),
            &mut Operator::Recursive { id, is_distinct } => {
                let texts = &self.offered[&Origin::WorkTable(id)];
                let all =
                    Relation::new(operator, inputs.into_iter().map(|own| with_text_columns(own, texts)).collect());
                // The recursion has kept a number apart from itself with another text, or with none.
                let keys: Vec<_> = fields.iter().filter(|own| !is_text_column(own.name())).map(passed).collect();
                return if is_distinct && !texts.is_empty() {
                    self.aggregate(all, &keys, &[], &rewriter)
                } else {
                    Ok(all)
                };
            }
            _ => {}
        }
        let is_condition = matches!(operator, Operator::Filter(_) | Operator::Join(..));
        for expr in operator.expressions_mut() {
            *expr = with_checks(std::mem::take(expr), &rewriter, is_condition && is_of_join)?;
        }
        Ok(match operator {
            Operator::Filter(conditions) => inputs.remove(0).filter(conditions),
            Operator::Join(kind, conditions) => inputs.remove(0).join(inputs.remove(0), kind, conditions),
            other => Relation::new(other, inputs),
        })
    }

    /// Gives the text to the functions that pick a value, and returns the input with a check of the partitions' keys.
    fn window(&self, input: Relation, window: &mut Window, rewriter: &TextRewriter) -> Result<Relation> {
        for (field, call) in
            window.calls.clone().into_iter().filter(|(_, own)| matches!(own.function, Function::Nth(_)))
        {
            window.calls.extend(
                rewriter.text(&call.argument)?.map(|argument| (text_field(&field), WindowCall { argument, ..call })),
            );
        }
        let (mut calls, mut checks) = (Vec::new(), Vec::new());
        for value in window.partitions.keys.iter().flat_map(fields_of) {
            let Some(text) = rewriter.fraction_text(value)? else { continue };
            let texts = [Function::Min, Function::Max].map(|function| {
                calls.push((self.names.field("spelling", &DataType::Utf8), WindowCall::whole(function, text.clone())));
                column(&calls[calls.len() - 1].0)
            });
            let condition = texts[0].clone().not_eq(texts[1].clone());
            checks.push(Ambiguity { condition, column: rewriter.name(value), texts }.fail_or(lit(true))?);
        }
        if calls.is_empty() {
            return Ok(input);
        }
        let partitions = Partitions::new(window.partitions.keys.clone(), Vec::new());
        Ok(input.then(Operator::Window(Window { partitions, calls, is_first_only: false })).filter(checks))
    }

    /// A group is ambiguous if the least and the greatest text of one of its keys differ.
    fn aggregate(
        &self,
        input: Relation,
        keys: &[Named<Expr>],
        calls: &[Named<Call>],
        rewriter: &TextRewriter,
    ) -> Result<Relation> {
        let (schema, mut all_calls, mut texts, mut checks) = (input.schema()?, calls.to_vec(), Vec::new(), Vec::new());
        let mut add = |function, argument: Expr| -> Result<Expr> {
            let is_distinct = function == Function::Count;
            let field =
                self.names.field("spelling", &if is_distinct { DataType::Int64 } else { argument.get_type(&schema)? });
            all_calls.push((field.clone(), Call { function, argument, is_distinct }));
            Ok(column(&field))
        };
        for (field, key, value) in
            keys.iter().flat_map(|(field, key)| fields_of(key).into_iter().map(move |own| (field, key, own)))
        {
            let Some(text) = rewriter.text(value)? else { continue };
            let least = add(Function::Min, text.clone())?;
            texts.extend(rewriter.text(key)?.map(|_| (text_field(field), least.clone())));
            if rewriter.is_fractional(value) {
                let greatest = add(Function::Max, text)?;
                let condition = least.clone().not_eq(greatest.clone());
                checks.push(Ambiguity { condition, column: rewriter.name(value), texts: [least, greatest] });
            }
        }
        for (field, Call { function, argument: value, is_distinct }) in calls {
            let Some(text) = rewriter.text(value)? else { continue };
            if function.is_min_or_max() {
                // The extreme of the pairs has the text of the extreme number.
                let pair = add(
                    *function,
                    when(value.clone().is_not_null(), planned_call("struct", vec![value.clone(), text])?)?,
                )?;
                texts.push((text_field(field), planned_call("get_field", vec![pair, lit("c1")])?));
            } else if *is_distinct && rewriter.is_fractional(value) {
                let numbers = add(Function::Count, when(text.clone().is_not_null(), value.clone())?)?;
                let condition = numbers.not_eq(add(Function::Count, text)?);
                checks.push(Ambiguity { condition, column: rewriter.name(value), texts: [no_text(), no_text()] });
            }
        }
        let mut operator = Operator::Aggregate { keys: keys.to_vec(), calls: all_calls };
        for expr in operator.expressions_mut().into_iter().take(keys.len() + calls.len()) {
            *expr = with_checks(std::mem::take(expr), rewriter, false)?;
        }
        let checks = checks.into_iter().map(|ambiguity| ambiguity.fail_or(lit(true))).collect::<Result<_>>()?;
        Ok(input.then(operator).filter(checks).extend(texts))
    }
}
