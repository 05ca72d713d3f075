//! Converts between Arrow batches and differential collections.

use std::rc::Rc;

use arrow::array::ArrayRef;
use arrow::datatypes::SchemaRef;
use differential_dataflow::lattice::Lattice;
use differential_dataflow::operators::ThresholdTotal;
use differential_dataflow::{AsCollection, VecCollection};
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{ErrorKind, Result, catch_panic};
use differential_deltalake_dataflow::context::DataflowContext;
use timely::container::CapacityContainerBuilder;
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;
use timely::dataflow::operators::vec::Filter;
use timely::dataflow::operators::vec::Map;
use timely::dataflow::operators::{Capability, Operator};
use timely::order::Product;
use timely::progress::Timestamp;

use crate::rows::{Row, RowCodec};
use crate::step::{Step, batch};

/// The most rows in a batch that is made of a collection.
const BATCH_ROWS: usize = 8192;

/// An epoch, or within a recursion an epoch and a level.
pub trait Time: Timestamp + Lattice + Ord + Copy {
    fn distinct(rows: VecCollection<'_, Self, Row>) -> VecCollection<'_, Self, Row>;
}

impl Time for u64 {
    fn distinct(rows: VecCollection<'_, Self, Row>) -> VecCollection<'_, Self, Row> {
        rows.distinct_total()
    }
}

impl Time for Product<u64, u64> {
    fn distinct(rows: VecCollection<'_, Self, Row>) -> VecCollection<'_, Self, Row> {
        rows.distinct()
    }
}

/// Batches, each with its time.
pub type Batches<'scope, T> = StreamVec<'scope, T, (T, DiffBatch)>;

pub type EpochBatches<'scope> = Batches<'scope, u64>;

pub type Collection<'scope, D, R = isize> = VecCollection<'scope, u64, D, R>;

/// An operator that passes all pending items to `logic` at once, each with the epoch of its message. `logic` returns
/// the items to emit, each with its own epoch.
pub fn map_pending<'scope, I: 'static, O: Clone + 'static>(
    stream: StreamVec<'scope, u64, I>,
    name: &str,
    mut logic: impl FnMut(Vec<(u64, I)>) -> Result<Vec<(u64, O)>> + 'static,
) -> StreamVec<'scope, u64, O> {
    let (context, mut builder) =
        (DataflowContext::of(stream.scope()), OperatorBuilder::new(name.into(), stream.scope()));
    let (mut input, (mut output, relayed)) = (builder.new_input(stream, Pipeline), builder.new_output::<Vec<O>>());
    builder.build(|_| {
        move |_| {
            let (mut items, mut least) = (Vec::new(), None::<Capability<u64>>);
            input.for_each(|time, data| {
                if let Some(capability) = time.retain_least(0) {
                    items.extend(data.drain(..).map(|item| (*capability.time(), item)));
                    least = least.take().into_iter().chain([capability]).min_by_key(|capability| *capability.time());
                }
            });
            let (Some(least), mut output) = (least, output.activate()) else { return };
            for (epoch, item) in or_fail(&context, || logic(items)) {
                output.give(&least.delayed(&epoch), &mut vec![item]);
            }
        }
    });
    relayed
}

/// Runs `work`. An error or a panic is reported to the dataflow context, which stops the sink, and gives no items.
pub fn or_fail<T>(context: &Rc<DataflowContext>, work: impl FnOnce() -> Result<Vec<T>>) -> Vec<T> {
    catch_panic(ErrorKind::Data, work).unwrap_or_else(|error| {
        context.fail(&error);
        Vec::new()
    })
}

/// Turns batches into a collection. `encode` gives the updates of one batch.
pub fn collect<'scope, T: Time, D: Clone + 'static, R: Clone + 'static>(
    batches: Batches<'scope, T>,
    encode: impl Fn(&DiffBatch) -> Result<Vec<(D, R)>> + 'static,
) -> VecCollection<'scope, T, D, R> {
    let context = DataflowContext::of(batches.scope());
    let updates = move |(time, updates): (T, DiffBatch)| {
        or_fail(&context, || encode(&updates)).into_iter().map(move |(row, diff)| (row, time, diff))
    };
    batches.flat_map(updates).as_collection()
}

/// Turns a collection into batches. `decode` gives the columns for some rows of one time.
pub fn batches<'scope, T: Time, D: 'static>(
    rows: VecCollection<'scope, T, D>,
    schema: SchemaRef,
    decode: impl Fn(&[&D]) -> Result<Vec<ArrayRef>> + 'static,
) -> Batches<'scope, T> {
    let context = DataflowContext::of(rows.scope());
    let make = move |part: &[&(D, T, isize)]| {
        let (rows, diffs): (Vec<_>, Vec<_>) = part.iter().map(|(row, _, diff)| (row, *diff as i64)).unzip();
        Ok((part[0].1, DiffBatch::new(batch(&schema, decode(&rows)?, rows.len())?, diffs)?))
    };
    rows.inner.unary::<CapacityContainerBuilder<Vec<_>>, _, _, _>(Pipeline, "Batches", |_, _| {
        move |input, output| {
            input.for_each_stamp(|stamp, messages| {
                let messages: Vec<_> = messages.map(std::mem::take).collect();
                let mut updates: Vec<_> = messages.iter().flatten().collect();
                updates.sort_by_key(|(_, time, _)| *time);
                let parts = updates.chunk_by(|a, b| a.1 == b.1).flat_map(|run| run.chunks(BATCH_ROWS));
                output.session(&stamp).give_iterator(or_fail(&context, || parts.map(&make).collect()).into_iter());
            });
        }
    })
}

/// The updates for whose time and diff `keeps` holds.
pub fn retain<T: Time>(
    rows: VecCollection<'_, T, Row>,
    mut keeps: impl FnMut(&T, isize) -> bool + 'static,
) -> VecCollection<'_, T, Row> {
    rows.inner.filter(move |(_, time, diff)| keeps(time, *diff)).as_collection()
}

impl RowCodec {
    /// Turns batches into a collection of their whole rows.
    pub fn collect<'scope, T: Time>(&self, rows: Batches<'scope, T>) -> VecCollection<'scope, T, Row> {
        let codec = self.clone();
        collect(rows, move |updates| codec.encode_updates(updates.batch().columns(), updates.diffs()))
    }

    /// The inverse of [`Self::collect`].
    pub fn batches<'scope, T: Time>(
        &self,
        rows: VecCollection<'scope, T, Row>,
        schema: SchemaRef,
    ) -> Batches<'scope, T> {
        let codec = self.clone();
        batches(rows, schema, move |rows| codec.decode(rows.iter().copied()))
    }
}

/// The rows on which expressions have failed.
///
/// A join can emit a row and retract it in the same epoch, and an expression may fail on such a row. So errors are a
/// collection too, and an error counts only if no retraction cancels it.
pub struct Errors<'scope, T: Time>(pub Vec<VecCollection<'scope, T, String>>);

impl<T: Time> Default for Errors<'_, T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<'scope, T: Time> Errors<'scope, T> {
    /// Applies a step, and keeps its errors.
    pub fn step(&mut self, input: Batches<'scope, T>, step: Step) -> Batches<'scope, T> {
        let results = input.flat_map(move |(time, updates)| {
            let mut results = Vec::new();
            step.apply_each(&updates, &mut results);
            results.into_iter().map(move |result| (time, result))
        });
        let errors = results
            .clone()
            .flat_map(|(time, result)| result.err().map(|(message, diff)| (message, time, diff as isize)));
        self.0.push(errors.as_collection());
        results.flat_map(|(time, result)| Some((time, result.ok()?)))
    }
}
