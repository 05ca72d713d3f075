//! Compiles relations into plan nodes, whose expressions are bound to the positions of their columns.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Field, FieldRef, Fields, Schema, SchemaRef};
use datafusion_common::{DFSchema, ScalarValue};
use datafusion_expr::Expr;
use differential_deltalake_core::error::Result;
use differential_deltalake_expressions::bind::{bind, condition};
use differential_deltalake_expressions::casts::cast;
use differential_deltalake_expressions::comparison::comparable;
use differential_deltalake_expressions::expression::Expression;
use differential_deltalake_expressions::types::INTERVAL;

use crate::aggregate::{Aggregate, AggregateCall};
use crate::join::Join;
use crate::plan_node::{PlanNode, PlanNodes};
use crate::planner::planning_error;
use crate::relation::{
    self, Call, FrameBound, Function, JoinKind, Named, Operator, Origin, Partitions, Relation, RelationalPlan,
    WindowCall, as_equality, cannot_fail, column, passed, reads_only,
};
use crate::sorted::{SortedRows, TopK, Window};
use crate::statement::GENERATED;
use crate::step::Step;

/// A plan node, and the columns that it gives.
struct Compiled {
    node: PlanNode,
    fields: Vec<FieldRef>,
}

#[derive(Default)]
struct Compiler {
    /// The columns of the shared relations and of the work tables.
    origins: HashMap<Origin, Vec<FieldRef>>,
}

pub fn compile(plan: &RelationalPlan) -> Result<PlanNodes> {
    let (mut compiler, mut shared) = (Compiler::default(), Vec::new());
    for (nth, relation) in plan.shared.iter().enumerate() {
        shared.push(compiler.compile(relation)?.node);
        compiler.origins.insert(Origin::Shared(nth), relation.fields.clone());
    }
    Ok(PlanNodes { root: compiler.compile(&plan.root)?.node, shared })
}

fn schema(fields: &[FieldRef]) -> SchemaRef {
    Arc::new(Schema::new(fields))
}

fn names(fields: &[FieldRef]) -> impl Iterator<Item = &String> {
    fields.iter().map(|field| field.name())
}

fn planned<T>(result: datafusion_common::Result<T>) -> Result<T> {
    result.map_err(planning_error)
}

/// One filter for each condition, those that cannot fail first. A filter sees only the rows that passed the earlier ones.
fn filters<'a>(conditions: impl IntoIterator<Item = &'a Expr>, input: &DFSchema) -> Result<Vec<Step>> {
    let mut conditions = Vec::from_iter(conditions);
    conditions.sort_by_cached_key(|own| !cannot_fail(own, input));
    conditions.into_iter().map(|own| Ok(Step::Filter(planned(bind(own, input).and_then(condition))?.into()))).collect()
}

fn literal_rows(rows: &[Vec<Expr>], schema: &SchemaRef) -> Option<RecordBatch> {
    let column = |(at, field): (usize, &Arc<Field>)| {
        let item = |row: &Vec<Expr>| {
            cast(bind(&row[at], &DFSchema::empty()).ok()?, field.data_type()).ok()?.as_literal().cloned()
        };
        ScalarValue::iter_to_array(rows.iter().map(item).collect::<Option<Vec<_>>>()?).ok()
    };
    RecordBatch::try_new(schema.clone(), schema.fields().iter().enumerate().map(column).collect::<Option<_>>()?).ok()
}

impl Compiled {
    fn step(self, step: Step) -> Self {
        Self { node: PlanNode::Step(self.node.into(), step), ..self }
    }

    fn schema(&self) -> Result<DFSchema> {
        planned(relation::schema_of(&self.fields))
    }

    fn with_columns(self, values: Vec<Expression>, fields: Vec<FieldRef>) -> Self {
        Self {
            node: self.step(Step::Project(values.into_iter().map(Arc::new).collect(), schema(&fields))).node,
            fields,
        }
    }

    /// Binds values over its columns, and casts each to the type of its own column.
    fn bind(&self, values: &[Named<Expr>]) -> Result<Vec<Expression>> {
        let input = self.schema()?;
        let bound = |(field, value): &Named<Expr>| match value {
            Expr::Column(own) => {
                let at = input.index_of_column(own)?;
                cast(Expression::column(at, self.fields[at].data_type().clone()), field.data_type())
            }
            other => cast(bind(other, &input)?, field.data_type()),
        };
        planned(values.iter().map(bound).collect())
    }

    fn project(self, values: &[Named<Expr>]) -> Result<Self> {
        let bound = self.bind(values)?;
        Ok(self.with_columns(bound, values.iter().map(|(field, _)| field.clone()).collect()))
    }

    fn select(self, fields: &[FieldRef]) -> Result<Self> {
        if self.fields == fields { Ok(self) } else { self.project(&Vec::from_iter(fields.iter().map(passed))) }
    }

    /// Gives some unnamed values, and then the columns `kept`.
    fn prepend(self, mut values: Vec<Expression>, kept: &[FieldRef]) -> Result<Self> {
        let unnamed = values
            .iter()
            .enumerate()
            .map(|(at, value)| Arc::new(Field::new(format!("{GENERATED}#{at}"), value.data_type().clone(), true)));
        let fields = unnamed.chain(kept.iter().cloned()).collect();
        values.extend(self.bind(&Vec::from_iter(kept.iter().map(passed)))?);
        Ok(self.with_columns(values, fields))
    }

    /// Gives the partitions' keys, their order and ties, the `arguments`, and then the columns `kept`.
    fn sorted(self, partitions: &Partitions, arguments: &[&Expr], kept: &[FieldRef]) -> Result<(Self, SortedRows)> {
        let (Partitions { keys, order, ties }, input) = (partitions, self.schema()?);
        let values = keys.iter().chain(order.iter().map(|own| &own.expr)).chain(ties).chain(arguments.iter().copied());
        let rows = self.prepend(planned(values.map(|own| bind(own, &input)).collect())?, kept)?;
        let sorted = SortedRows::new(&rows.fields, keys.len(), order)?;
        Ok((rows, sorted))
    }

    /// Those of its columns that have one of these names.
    fn among<'a>(&self, names: impl Iterator<Item = &'a String>) -> Vec<FieldRef> {
        let names: HashSet<_> = names.collect();
        self.fields.iter().filter(|field| names.contains(field.name())).cloned().collect()
    }
}

impl Compiler {
    /// The result has exactly the relation's `fields`.
    fn compile(&mut self, relation: &Relation) -> Result<Compiled> {
        let Relation { operator, inputs, fields } = relation;
        if let Operator::Recursive { id, .. } = operator {
            self.origins.insert(Origin::WorkTable(*id), inputs[0].fields.clone());
        }
        let mut inputs = inputs.iter().map(|input| self.compile(input)).collect::<Result<Vec<_>>>()?;
        let leaf = |node, fields: &[FieldRef]| Compiled { node, fields: fields.to_vec() };
        let compiled = match operator {
            Operator::Read(Origin::Input(nth), columns) => {
                let sources = columns.iter().map(|(field, source)| Field::clone(field).with_name(source));
                leaf(PlanNode::Scan(*nth, Arc::new(Schema::new(sources.collect::<Fields>()))), fields)
            }
            Operator::Read(origin, columns) => {
                let own = schema(&self.origins[origin]);
                let node = if let Origin::Shared(nth) = origin {
                    PlanNode::Shared(*nth, own)
                } else {
                    PlanNode::WorkTable(own)
                };
                let source = |name| Expr::Column(datafusion_common::Column::from_name(name));
                let values: Vec<_> = columns.iter().map(|(field, name)| (field.clone(), source(name))).collect();
                leaf(node, &self.origins[origin]).project(&values)?
            }
            Operator::Start => leaf(PlanNode::Start, &[]),
            Operator::Values(own, rows) if let Some(rows) = literal_rows(rows, &schema(own)) => {
                leaf(PlanNode::Rows(rows), own)
            }
            // An item could not be folded into a literal. If it fails, it does so when the query runs.
            Operator::Values(own, rows) => {
                let row = |row: &Vec<Expr>| {
                    leaf(PlanNode::Start, &[]).project(&Vec::from_iter(own.iter().cloned().zip(row.clone())))
                };
                leaf(PlanNode::Union(rows.iter().map(|own| Ok(row(own)?.node)).collect::<Result<_>>()?), own)
            }
            Operator::Filter(conditions) => {
                filters(conditions, &inputs[0].schema()?)?.into_iter().fold(inputs.remove(0), Compiled::step)
            }
            Operator::Extend(values) => {
                let values: Vec<_> = inputs[0].among(names(fields)).iter().map(passed).chain(values.clone()).collect();
                inputs.remove(0).project(&values)?
            }
            Operator::Project(values) => inputs.remove(0).project(values)?,
            Operator::Unnest { list, item, position, keeps_empty } => {
                let (list, kept) = (planned(bind(list, &inputs[0].schema()?))?, inputs[0].among(names(fields)));
                let own = [&kept[..], &[item.clone(), position.clone()]].concat();
                let step = Step::Unnest { keeps_empty: *keeps_empty, schema: schema(&own) };
                leaf(inputs.remove(0).prepend(vec![list], &kept)?.step(step).node, &own)
            }
            Operator::Repeat(count) => {
                let count = planned(bind(count, &inputs[0].schema()?))?;
                inputs.remove(0).step(Step::Repeat(count.into()))
            }
            Operator::Union => leaf(
                PlanNode::Union(inputs.into_iter().map(|own| Ok(own.select(fields)?.node)).collect::<Result<_>>()?),
                fields,
            ),
            Operator::Join(kind, conditions) => join([inputs.remove(0), inputs.remove(0)], kind, conditions, fields)?,
            Operator::Aggregate { keys, calls } => aggregate(inputs.remove(0), keys, calls)?,
            Operator::Window(own) => window(inputs.remove(0), own, fields)?,
            Operator::TopK(partitions, function, limit) => {
                let (input, rows) = inputs.remove(0).sorted(partitions, &[], fields)?;
                let fields = &rows.schema().fields().to_vec();
                leaf(PlanNode::TopK(input.node.into(), TopK { rows, function: *function, limit: *limit }), fields)
            }
            Operator::Recursive { is_distinct, .. } => {
                let (first, own) = (inputs.remove(0), relation.inputs[0].fields.clone());
                leaf(PlanNode::Recursion([first.node, inputs.remove(0).select(&own)?.node].into(), *is_distinct), &own)
            }
        };
        compiled.select(fields)
    }
}

/// Each side keeps only the columns of `fields`, and those that a condition other than a key reads.
fn join([left, right]: [Compiled; 2], kind: &JoinKind, conditions: &[Expr], fields: &[FieldRef]) -> Result<Compiled> {
    let schemas = [left.schema()?, right.schema()?];
    let (mut keys, mut nulls_match, mut others) = ([Vec::new(), Vec::new()], Vec::new(), Vec::new());
    for condition in conditions {
        let is_in_order = |pair: &[&Expr; 2]| {
            pair.iter().zip(&schemas).all(|(own, side)| own.any_column_refs() && reads_only(own, side))
        };
        let key = as_equality(condition)
            .and_then(|([a, b], nulls)| Some(([[a, b], [b, a]].into_iter().find(is_in_order)?, nulls)));
        let Some((pair, nulls)) = key else {
            others.push(condition);
            continue;
        };
        let pair = pair.iter().zip(&schemas).map(|(own, side)| bind(own, side));
        for (keys, key) in keys.iter_mut().zip(planned(pair.collect::<Result<_, _>>().and_then(comparable))?) {
            keys.push(key);
        }
        nulls_match.push(nulls);
    }
    // To tell which rows have a match, a join with other conditions needs all that decides it.
    let tested =
        if *kind == JoinKind::Inner || others.is_empty() { others.clone() } else { Vec::from_iter(conditions) };
    let read = || tested.iter().flat_map(|own| own.column_refs()).map(|own| &own.name);
    let [of_left, of_right] = [&left, &right].map(|side| side.among(names(fields).chain(read())));
    let (pairs, [left_keys, right_keys]) = ([&of_left[..], &of_right].concat(), keys);
    let filter = filters(others, &planned(relation::schema_of(&pairs))?)?;
    let (left, right) = (left.prepend(left_keys, &of_left)?, right.prepend(right_keys, &of_right)?);
    let join = Join::new([&left.fields[..], &right.fields], &nulls_match, kind.clone(), filter)?;
    Ok(Compiled { fields: join.schema().fields().to_vec(), node: PlanNode::Join([left.node, right.node].into(), join) })
}

fn aggregate(input: Compiled, keys: &[Named<Expr>], calls: &[Named<Call>]) -> Result<Compiled> {
    let (mut calls, mut results) = (calls.to_vec(), Vec::from_iter(keys.iter().map(|(field, _)| passed(field))));
    results.extend(calls.iter().map(|(field, _)| passed(field)));
    // Equal intervals can be written differently, as `50 hours` and `2 days 2 hours` are. A group shows a key as one of
    // its own rows has it, which an extra `min` finds.
    for (at, (field, key)) in keys.iter().enumerate().filter(|(_, (field, _))| *field.data_type() == INTERVAL) {
        let least = Arc::new(Field::new(format!("{} least", field.name()), INTERVAL, true));
        results[at].1 = column(&least);
        calls.push((least, Call { function: Function::Min, argument: key.clone(), is_distinct: false }));
    }
    let (own, mut values) = (input.schema()?, input.bind(keys)?);
    values.extend(planned(calls.iter().map(|(_, call)| bind(&call.argument, &own)).collect::<Result<Vec<_>, _>>())?);
    let (input, functions) =
        (input.prepend(values, &[])?, calls.iter().map(|(_, call)| AggregateCall::new(call)).collect());
    let fields: Vec<_> =
        keys.iter().map(|(field, _)| field).chain(calls.iter().map(|(field, _)| field)).cloned().collect();
    let aggregate = Aggregate::new(&schema(&input.fields), functions, schema(&fields))?;
    let (has_intervals, groups) =
        (fields.len() > results.len(), Compiled { node: PlanNode::Aggregate(input.node.into(), aggregate), fields });
    if has_intervals { groups.project(&results) } else { Ok(groups) }
}

fn window(input: Compiled, window: &relation::Window, fields: &[FieldRef]) -> Result<Compiled> {
    let (kept, mut arguments, mut calls) = (input.among(names(fields)), Vec::new(), Vec::new());
    for (field, WindowCall { function, argument, condition, frame }) in &window.calls {
        let mut position = |value| {
            window.partitions.ties.len()
                + arguments.iter().position(|own| *own == value).unwrap_or_else(|| {
                    arguments.push(value);
                    arguments.len() - 1
                })
        };
        let (argument, condition) = (position(argument), position(condition));
        let frame = frame.each_ref().map(|bound| match bound {
            FrameBound::Unbounded => FrameBound::Unbounded,
            FrameBound::Rows(distance) => FrameBound::Rows(*distance),
            FrameBound::Groups(distance) => FrameBound::Groups(*distance),
            FrameBound::Range(values) => FrameBound::Range(values.each_ref().map(&mut position)),
        });
        calls.push((field.clone(), WindowCall { function: *function, argument, condition, frame }));
    }
    let (input, rows) = input.sorted(&window.partitions, &arguments, &kept)?;
    let operator = Window::new(rows, &kept, calls, window.is_first_only)?;
    Ok(Compiled { fields: operator.schema().fields().to_vec(), node: PlanNode::Window(input.node.into(), operator) })
}
