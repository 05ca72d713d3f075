//! Builds the dataflow for a query's plan nodes.

use std::sync::Arc;

use arrow::datatypes::{Fields, Schema, SchemaRef};
use differential_dataflow::AsCollection;
use differential_deltalake_connectors::{Batches, PlannedQuery, is_text_column};
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_core::row::layout::recast;
use differential_deltalake_core::row::schema::ByName;
use differential_deltalake_dataflow::context::DataflowContext;
use timely::dataflow::operators::vec::{Filter, Map};
use timely::dataflow::operators::{Concat, Concatenate};

use crate::compile::PlanNode;
use crate::rows::{Collection, EpochBatches, map_pending, or_fail};
use crate::statement::Statement;
use crate::step::Step;

pub struct Plan {
    pub statement: Arc<Statement>,
    pub inputs: Vec<SchemaRef>,
    pub root: PlanNode,
    pub schema: SchemaRef,
}

impl PlanNode {
    fn children(&self) -> &[PlanNode] {
        match self {
            Self::Scan(..) | Self::Start | Self::Rows(_) => &[],
            Self::Step(input, _) | Self::Aggregate(input, _) => std::slice::from_ref(input),
            Self::Union(inputs) => inputs,
            Self::Join(inputs, _) => &inputs[..],
        }
    }

    /// The columns of an input that this node and the nodes below it read.
    fn reads(&self, input: usize) -> Vec<String> {
        match self {
            Self::Scan(nth, columns) if *nth == input => {
                columns.fields().iter().map(|field| field.name().clone()).collect()
            }
            _ => self.children().iter().flat_map(|child| child.reads(input)).collect(),
        }
    }

    /// Evaluates a stateless query on one batch of one input.
    fn evaluate(&self, input: usize, updates: &DiffBatch) -> Result<Vec<DiffBatch>> {
        match self {
            Self::Scan(nth, columns) => (*nth == input).then(|| scan(updates, columns)).into_iter().collect(),
            Self::Step(from, step) => from
                .evaluate(input, updates)?
                .iter()
                .filter(|updates| !updates.diffs().is_empty())
                .map(|updates| step.apply(updates))
                .collect(),
            Self::Union(all) => {
                Ok(all.iter().map(|from| from.evaluate(input, updates)).collect::<Result<Vec<_>>>()?.concat())
            }
            _ => bail!(Options, "the query holds state in a way that is not supported; use a join or GROUP BY"),
        }
    }
}

fn scan(updates: &DiffBatch, columns: &SchemaRef) -> Result<DiffBatch> {
    Ok(updates.with_rows(recast(updates.batch(), columns)?))
}

impl PlannedQuery for Plan {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn text_columns(&self, nth: usize) -> Vec<String> {
        self.root.reads(nth).into_iter().filter(|name| is_text_column(name)).collect()
    }

    fn columns(&self, nth: usize) -> Option<Vec<String>> {
        let mut columns = self.root.reads(nth);
        columns.sort();
        columns.dedup();
        (!self.statement.properties.has_wildcard).then_some(columns)
    }

    fn build<'scope>(self: Box<Self>, inputs: Vec<Batches<'scope>>, start: Batches<'scope>) -> Batches<'scope> {
        let scope = start.scope();
        if !self.statement.properties.holds_state {
            let plan = std::rc::Rc::<Self>::from(self);
            return scope
                .concatenate(inputs.into_iter().enumerate().map(|(nth, input)| plan.clone().stateless(nth, input)));
        }
        let timed = |input, columns: Option<SchemaRef>| {
            let check = move |(epoch, updates): (u64, DiffBatch)| {
                let columns = columns.as_ref().map(|columns| ByName::new(columns.fields()));
                let is_new = |name: &&String| columns.as_ref().is_some_and(|columns| columns.position(name).is_none());
                match updates.batch().schema_ref().fields().iter().map(|field| field.name()).find(is_new) {
                    Some(name) => bail!(
                        Schema,
                        "an input has gained the column `{name}`, which `*` would take; start the query again"
                    ),
                    None => Ok((epoch, (epoch, updates))),
                }
            };
            map_pending(input, "Timed", move |batches| batches.into_iter().map(&check).collect())
        };
        let inputs = inputs
            .into_iter()
            .zip(&self.inputs)
            .map(|(input, columns)| timed(input, self.statement.properties.has_wildcard.then(|| columns.clone())));
        let mut builder = StatefulBuilder { inputs: inputs.collect(), start: timed(start, None), errors: Vec::new() };
        let results = map_pending(builder.node(&self.root), "Untimed", |batches| {
            Ok(batches.into_iter().map(|(_, timed)| timed).collect())
        });
        // The errors hold back the sink's frontier, so the sink commits nothing of an epoch that has an error.
        let errors = differential_dataflow::collection::concatenate(scope, builder.errors).consolidate();
        results.concat(map_pending(errors.inner, "Errors", |errors| {
            errors.first().map_or(Ok(Vec::new()), |(_, (message, ..))| Err(error!(Data, "{message}")))
        }))
    }
}

impl Plan {
    /// Runs a stateless query on one input, and plans the query again whenever that input's schema changes.
    fn stateless(self: std::rc::Rc<Self>, nth: usize, input: Batches<'_>) -> Batches<'_> {
        let (context, mut last) = (DataflowContext::of(input.scope()), None::<(SchemaRef, Option<PlanNode>)>);
        input.flat_map(move |updates| {
            or_fail(&context, || {
                let own = updates.batch().schema();
                if last.as_ref().is_none_or(|(columns, _)| *columns != own) {
                    last = Some((own.clone(), self.replan(nth, &own)?));
                }
                last.as_ref().and_then(|(_, root)| root.as_ref()).unwrap_or(&self.root).evaluate(nth, &updates)
            })
        })
    }

    /// Plans the query for an input's new schema. Returns `None` if the original plan still fits.
    fn replan(&self, nth: usize, own: &Schema) -> Result<Option<PlanNode>> {
        let planned = self.inputs[nth].fields();
        let (of_planned, of_own) = (ByName::new(planned), ByName::new(own.fields()));
        let is_planned = |field: &Arc<arrow::datatypes::Field>| {
            of_planned.field(field.name()).is_some_and(|planned| planned.data_type() == field.data_type())
        };
        if own.fields().iter().all(is_planned) {
            return Ok(None);
        }
        let old = planned.iter().map(|field| of_own.field(field.name()).unwrap_or(field));
        let new = own.fields().iter().filter(|field| of_planned.position(field.name()).is_none());
        let mut inputs = self.inputs.clone();
        inputs[nth] = Arc::new(Schema::new(old.chain(new).cloned().collect::<Fields>()));
        Ok(Some(self.statement.compile(&inputs, Some(self.schema.fields()), &[])?.0))
    }
}

/// Builds a query with state.
pub struct StatefulBuilder<'scope> {
    inputs: Vec<EpochBatches<'scope>>,
    start: EpochBatches<'scope>,
    /// A join can emit a row and retract it in the same epoch, and an expression may fail on such a row. So errors are
    /// a collection too, and an error counts only if no retraction cancels it.
    errors: Vec<Collection<'scope, String>>,
}

impl<'scope> StatefulBuilder<'scope> {
    fn node(&mut self, node: &PlanNode) -> EpochBatches<'scope> {
        let inputs: Vec<_> = node.children().iter().map(|child| self.node(child)).collect();
        match node {
            PlanNode::Scan(nth, columns) => {
                let (context, columns) = (DataflowContext::of(self.start.scope()), columns.clone());
                self.inputs[*nth].clone().flat_map(move |(epoch, updates)| {
                    or_fail(&context, || Ok(vec![(epoch, scan(&updates, &columns)?)]))
                })
            }
            PlanNode::Start => self.start.clone(),
            PlanNode::Rows(rows) => {
                let (context, rows) = (DataflowContext::of(self.start.scope()), rows.clone());
                self.start.clone().flat_map(move |(epoch, start)| {
                    let diffs = vec![start.diffs().iter().sum::<i64>(); rows.num_rows()];
                    or_fail(&context, || Ok(vec![(epoch, DiffBatch::new(rows.clone(), diffs)?)]))
                })
            }
            PlanNode::Step(_, step) => self.step(inputs[0].clone(), step.clone()),
            PlanNode::Union(_) => {
                inputs.into_iter().reduce(Concat::concat).unwrap_or_else(|| self.start.clone().filter(|_| false))
            }
            PlanNode::Join(_, join) => join.build([inputs[0].clone(), inputs[1].clone()], self),
            PlanNode::Aggregate(_, aggregate) => aggregate.build(inputs[0].clone(), self.start.clone()),
        }
    }

    pub fn step(&mut self, input: EpochBatches<'scope>, step: Step) -> EpochBatches<'scope> {
        let results = input.flat_map(move |(epoch, updates)| {
            let mut results = Vec::new();
            step.apply_each(&updates, &mut results);
            results.into_iter().map(move |result| (epoch, result))
        });
        let errors = results
            .clone()
            .flat_map(|(epoch, result)| result.err().map(|(message, diff)| (message, epoch, diff as isize)));
        self.errors.push(errors.as_collection());
        results.flat_map(|(epoch, result)| Some((epoch, result.ok()?)))
    }
}
