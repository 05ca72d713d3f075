//! Builds the dataflow for a query's plan nodes.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{Fields, Schema, SchemaRef};
use differential_dataflow::ExchangeData;
use differential_dataflow::collection::concatenate;
use differential_dataflow::difference::Semigroup;
use differential_deltalake_connectors::{Batches, PlannedQuery, QueryInput, is_text_column};
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_core::row::layout::recast;
use differential_deltalake_core::row::schema::{ByName, type_name};
use differential_deltalake_dataflow::context::DataflowContext;
use differential_deltalake_dataflow::state::{StateCodec, persist_with};
use timely::dataflow::operators::vec::Map;
use timely::dataflow::operators::{Concat, Concatenate};

use crate::collections::{Collection, EpochBatches, Errors, map_pending, or_fail};
use crate::plan_node::{PlanNode, PlanNodes};
use crate::recursion::recursion;
use crate::relation::RelationalPlan;
use crate::state::{NodeRows, StoredRows};
use crate::statement::Statement;
use crate::step::Step;

pub struct Plan {
    pub statement: Arc<Statement>,
    pub inputs: Vec<SchemaRef>,
    pub relations: RelationalPlan,
    pub nodes: PlanNodes,
    pub schema: SchemaRef,
}

impl PlanNode {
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
        self.nodes.reads(nth).iter().map(|field| field.name().clone()).filter(|name| is_text_column(name)).collect()
    }

    fn columns(&self, nth: usize) -> Option<Vec<String>> {
        let mut columns: Vec<_> = self.nodes.reads(nth).iter().map(|field| field.name().clone()).collect();
        columns.sort();
        columns.dedup();
        (!self.statement.properties.has_wildcard).then_some(columns)
    }

    fn column_types(&self, nth: usize) -> BTreeMap<String, String> {
        let columns = self.nodes.reads(nth).into_iter().filter(|field| !is_text_column(field.name()));
        columns.map(|field| (field.name().clone(), type_name(field.data_type()))).collect()
    }

    fn keeps_rows(&self, nth: usize) -> bool {
        self.nodes.keeps_rows(nth)
    }

    fn describe_state(&self) -> String {
        self.nodes.describe_state()
    }

    fn source_filter(&self, nth: usize) -> Option<String> {
        self.relations.source_filter(nth)
    }

    fn explain(&self, is_append_only: &[bool]) -> String {
        let names = self.statement.inputs.iter().map(|(name, _)| name.as_str());
        self.relations.explain(&names.zip(is_append_only.iter().copied()).collect::<Vec<_>>())
    }

    fn build<'scope>(self: Box<Self>, inputs: Vec<QueryInput<'scope>>, start: Batches<'scope>) -> Batches<'scope> {
        let scope = start.scope();
        if !self.statement.properties.holds_state {
            let plan = std::rc::Rc::<Self>::from(self);
            return scope.concatenate(
                inputs.into_iter().enumerate().map(|(nth, input)| plan.clone().stateless(nth, input.batches)),
            );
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
        let append_only = inputs.iter().map(|input| input.is_append_only).collect();
        let inputs = inputs.into_iter().zip(&self.inputs).map(|(input, columns)| {
            let rows = timed(input.batches, self.statement.properties.has_wildcard.then(|| columns.clone()));
            if input.needs_state { NodeRows { new: Some(rows), whole: None } } else { NodeRows::whole(rows) }
        });
        let (inputs, start) = (inputs.collect(), timed(start, None));
        let mut builder =
            StatefulBuilder { inputs, append_only, start, shared: Vec::new(), errors: Errors::default(), stored: 0 };
        for node in &self.nodes.shared {
            let rows = builder.node(node);
            builder.shared.push(rows);
        }
        let results = scope.concatenate(builder.node(&self.nodes.root).whole);
        let results =
            map_pending(results, "Untimed", |batches| Ok(batches.into_iter().map(|(_, timed)| timed).collect()));
        // The errors hold back the sink's frontier, so the sink commits nothing of an epoch that has an error.
        let errors = concatenate(scope, builder.errors.0).consolidate();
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
                last.as_ref().and_then(|(_, root)| root.as_ref()).unwrap_or(&self.nodes.root).evaluate(nth, &updates)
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
        Ok(Some(self.statement.compile(&inputs, Some(self.schema.fields()), &[], &[])?.nodes.root))
    }
}

/// Builds a query with state.
pub struct StatefulBuilder<'scope> {
    inputs: Vec<NodeRows<'scope>>,
    /// Whether each input is append-only.
    append_only: Vec<bool>,
    pub start: EpochBatches<'scope>,
    shared: Vec<NodeRows<'scope>>,
    pub errors: Errors<'scope, u64>,
    /// How many collections are stored so far.
    stored: usize,
}

impl<'scope> StatefulBuilder<'scope> {
    pub fn node(&mut self, node: &PlanNode) -> NodeRows<'scope> {
        let children = node.children().iter().filter(|child| !child.is_recursive());
        let inputs: Vec<_> = children.map(|child| self.node(child)).collect();
        let context = DataflowContext::of(self.start.scope());
        match node {
            PlanNode::Scan(nth, columns) => self.inputs[*nth].clone().map(|rows| {
                let (context, columns) = (context.clone(), columns.clone());
                rows.flat_map(move |(epoch, updates)| {
                    or_fail(&context, || Ok(vec![(epoch, scan(&updates, &columns)?)]))
                })
            }),
            PlanNode::Shared(nth, _) => self.shared[*nth].clone(),
            PlanNode::WorkTable(_) => NodeRows::default(),
            PlanNode::Start => NodeRows::whole(self.start.clone()),
            PlanNode::Rows(rows) => {
                let rows = rows.clone();
                NodeRows::whole(self.start.clone().flat_map(move |(epoch, start)| {
                    let diffs = vec![start.diffs().iter().sum::<i64>(); rows.num_rows()];
                    or_fail(&context, || Ok(vec![(epoch, DiffBatch::new(rows.clone(), diffs)?)]))
                }))
            }
            PlanNode::Step(input, step @ Step::Store(_)) => {
                let rows = self.whole(inputs[0].clone(), input.schema());
                NodeRows::whole(self.errors.step(rows, step.clone()))
            }
            PlanNode::Step(_, step) => inputs[0].clone().map(|rows| self.errors.step(rows, step.clone())),
            PlanNode::Union(_) => inputs.into_iter().fold(NodeRows::default(), NodeRows::concat),
            PlanNode::Join(_, join) => {
                let sides = [0, 1].map(|nth| join.sides[nth].stored(inputs[nth].clone(), self));
                NodeRows::whole(join.build(sides, &mut self.errors))
            }
            PlanNode::Window(_, window) => NodeRows::whole(window.build(inputs[0].clone(), self)),
            PlanNode::TopK(input, top) => {
                NodeRows::whole(top.build(inputs[0].clone(), input.is_append_only(&self.append_only), self))
            }
            PlanNode::Recursion(parts, is_distinct) => {
                let first = self.whole(inputs[0].clone(), node.schema());
                let all = |schema| recursion((first.clone(), schema), &parts[1], *is_distinct, self);
                NodeRows::whole(
                    first.scope().concatenate(or_fail(&context, || node.schema().into_iter().map(all).collect())),
                )
            }
            PlanNode::Aggregate(input, aggregate) => {
                NodeRows::whole(aggregate.build(inputs[0].clone(), input.is_append_only(&self.append_only), self))
            }
        }
    }

    fn next_name(&mut self, role: &str) -> String {
        self.stored += 1;
        format!("{}: {role}", self.stored)
    }

    /// All the rows as one stream, for which the new ones are stored as they are.
    fn whole(&mut self, NodeRows { new, whole }: NodeRows<'scope>, schema: Option<SchemaRef>) -> EpochBatches<'scope> {
        let context = DataflowContext::of(self.start.scope());
        let stored = new.zip(schema).into_iter().flat_map(|(new, schema)| {
            or_fail(&context, || Ok(vec![StoredRows::new(schema)?.persist(new, &self.next_name("rows"))]))
        });
        let all: Vec<_> = stored.chain(whole).collect();
        self.start.scope().concatenate(all)
    }

    /// The collection that `collect` makes of all the rows. Its part from the new rows is stored.
    pub fn stored<D: ExchangeData, R: ExchangeData + Semigroup>(
        &mut self,
        NodeRows { new, whole }: NodeRows<'scope>,
        collect: impl Fn(EpochBatches<'scope>) -> Collection<'scope, D, R>,
        role: &str,
        codec: impl StateCodec<D, R>,
        hash: impl Fn(&D) -> u64 + 'static,
    ) -> Collection<'scope, D, R> {
        let stored = new.map(|new| persist_with(collect(new), &self.next_name(role), codec, hash));
        concatenate(self.start.scope(), stored.into_iter().chain(whole.map(collect)))
    }
}
