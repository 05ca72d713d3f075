//! Recursive WITH queries, as differential's iteration.
//!
//! The recursive term is linear in its work table. So the sum of all levels is the fixed point of "the first rows, plus
//! the term over the rows so far", and a change to an input costs only the rows that it adds or takes away.

use std::collections::HashMap;

use arrow::datatypes::SchemaRef;
use differential_dataflow::operators::iterate::Variable;
use differential_deltalake_core::error::{Result, error};
use differential_deltalake_dataflow::context::DataflowContext;
use timely::dataflow::operators::Concatenate;
use timely::order::Product;

use crate::collections::{Batches, EpochBatches, Errors, retain};
use crate::dataflow::StatefulBuilder;
use crate::plan_node::PlanNode;
use crate::rows::RowCodec;

const MAX_LEVELS: u64 = 10_000;

/// The most rows that a recursion adds or takes away on one worker in one epoch.
const MAX_ROWS: u64 = 50_000_000;

/// An epoch and a level.
type Level = Product<u64, u64>;

/// `first` has the first rows, with the columns of `schema`.
pub fn recursion<'scope>(
    (first, schema): (EpochBatches<'scope>, SchemaRef),
    term: &PlanNode,
    is_distinct: bool,
    builder: &mut StatefulBuilder<'scope>,
) -> Result<EpochBatches<'scope>> {
    let (outer, codec) = (first.scope(), RowCodec::new(schema.fields())?);
    let (context, mut counts) = (DataflowContext::of(outer), HashMap::<u64, u64>::new());
    let is_within_limits = move |level: &Level, diff: isize| {
        if level.inner == 0 {
            counts.retain(|epoch, _| *epoch >= level.outer);
        }
        let count = counts.entry(level.outer).or_default();
        *count = count.saturating_add(diff.unsigned_abs() as u64);
        let is_within = level.inner <= MAX_LEVELS && *count <= MAX_ROWS;
        if !is_within {
            context.fail(&error!(
                Data,
                "a recursive WITH query has not ended within {MAX_LEVELS} levels, or {MAX_ROWS} rows on one worker; \
                 if its rows have a cycle, use UNION in place of UNION ALL, or limit its depth with WHERE"
            ));
        }
        is_within
    };
    let all = outer.iterative::<u64, _, _>(|inner| {
        let (variable, so_far) = Variable::new(inner, Product::new(0, 1));
        let mut errors = Errors::default();
        let more = apply(term, codec.batches(so_far, schema.clone()), builder, &mut errors);
        let all = codec.collect(first).enter(inner).concat(codec.collect(more));
        let all = retain(if is_distinct { all.distinct() } else { all.consolidate() }, is_within_limits);
        variable.set(all.clone());
        builder.errors.0.extend(errors.0.into_iter().map(|own| own.leave(outer)));
        all.leave(outer)
    });
    Ok(codec.batches(all, schema))
}

/// Builds a node that reads the work table. The inputs of its joins that do not are built outside the iteration.
fn apply<'outer, 'inner>(
    node: &PlanNode,
    work: Batches<'inner, Level>,
    builder: &mut StatefulBuilder<'outer>,
    errors: &mut Errors<'inner, Level>,
) -> Batches<'inner, Level> {
    let scope = work.scope();
    match node {
        PlanNode::Step(input, step) => {
            let rows = apply(input, work, builder, errors);
            errors.step(rows, step.clone())
        }
        PlanNode::Union(all) => {
            scope.concatenate(Vec::from_iter(all.iter().map(|own| apply(own, work.clone(), builder, errors))))
        }
        PlanNode::Join(inputs, join) => {
            let sides = [0, 1].map(|nth| match &inputs[nth] {
                own if own.is_recursive() => join.sides[nth].keyed(apply(own, work.clone(), builder, errors)),
                other => join.sides[nth].stored(builder.node(other), builder).enter(scope),
            });
            join.build(sides, errors)
        }
        _ => work,
    }
}
