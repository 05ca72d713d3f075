//! Converts between Arrow batches and differential collections.

use std::rc::Rc;

use arrow::array::ArrayRef;
use arrow::datatypes::SchemaRef;
use differential_dataflow::{AsCollection, VecCollection};
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{ErrorKind, Result, catch_panic};
use differential_deltalake_dataflow::context::DataflowContext;
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Capability;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;
use timely::dataflow::operators::vec::Map;

use crate::step::batch;

/// The most rows in a batch that is made of a collection.
const BATCH_ROWS: usize = 8192;

/// Batches, each with its epoch.
pub type EpochBatches<'scope> = StreamVec<'scope, u64, (u64, DiffBatch)>;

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
pub fn collect<'scope, D: Clone + 'static, R: Clone + 'static>(
    batches: EpochBatches<'scope>,
    encode: impl Fn(&DiffBatch) -> Result<Vec<(D, R)>> + 'static,
) -> Collection<'scope, D, R> {
    let context = DataflowContext::of(batches.scope());
    let updates = move |(epoch, updates): (u64, DiffBatch)| {
        or_fail(&context, || encode(&updates)).into_iter().map(move |(row, diff)| (row, epoch, diff))
    };
    batches.flat_map(updates).as_collection()
}

/// Turns a collection into batches. `decode` gives the columns for some rows of one epoch.
pub fn batches<'scope, D: 'static>(
    rows: Collection<'scope, D>,
    schema: SchemaRef,
    decode: impl Fn(&[&D]) -> Result<Vec<ArrayRef>> + 'static,
) -> EpochBatches<'scope> {
    map_pending(rows.inner, "Batches", move |mut updates| {
        updates.sort_by_key(|(_, (_, epoch, _))| *epoch);
        let parts = updates.chunk_by(|(_, a), (_, b)| a.1 == b.1).flat_map(|run| run.chunks(BATCH_ROWS));
        let made = parts.map(|part| {
            let (rows, diffs): (Vec<_>, Vec<_>) = part.iter().map(|(_, (row, _, diff))| (row, *diff as i64)).unzip();
            let (_, (_, epoch, _)) = part[0];
            Ok((epoch, (epoch, DiffBatch::new(batch(&schema, decode(&rows)?, rows.len())?, diffs)?)))
        });
        made.collect()
    })
}
