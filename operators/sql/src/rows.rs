//! Converts between Arrow batches and differential collections, whose rows are bytes in Arrow's row format.

use std::rc::Rc;
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{FieldRef, SchemaRef};
use arrow::row::{RowConverter, SortField};
use differential_dataflow::{AsCollection, VecCollection};
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{ErrorKind, Result, catch_panic, error};
use differential_deltalake_dataflow::context::DataflowContext;
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Capability;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;
use timely::dataflow::operators::vec::Map;

use crate::step::{batch, row_error};
use differential_deltalake_expressions::comparison::sort_key;

/// The most rows in a batch that is made of a collection.
const BATCH_ROWS: usize = 8192;

/// Equal rows have equal bytes, and the bytes of a column sort as its values do.
pub type Row = Vec<u8>;

/// Batches, each with its epoch.
pub type EpochBatches<'scope> = StreamVec<'scope, u64, (u64, DiffBatch)>;

pub type Collection<'scope, D, R = isize> = VecCollection<'scope, u64, D, R>;

#[derive(Clone)]
pub struct RowCodec(Arc<RowConverter>);

impl RowCodec {
    pub fn new(fields: &[FieldRef]) -> Result<Self> {
        let converter =
            RowConverter::new(fields.iter().map(|field| SortField::new(field.data_type().clone())).collect());
        let refuse = |cause| {
            error!(
                Options(cause),
                "a column of this type is not supported in a join or a group ({cause}); leave it out"
            )
        };
        converter.map(|converter| Self(Arc::new(converter))).map_err(refuse)
    }

    pub fn encode(&self, columns: &[ArrayRef], count: usize) -> Result<Vec<Row>> {
        if columns.is_empty() {
            return Ok(vec![Row::new(); count]);
        }
        Ok(self.0.convert_columns(columns).map_err(row_error)?.iter().map(|row| row.as_ref().into()).collect())
    }

    /// Encodes keys, so that values which SQL considers equal get equal bytes.
    pub fn encode_keys(&self, columns: &[ArrayRef], count: usize) -> Result<Vec<Row>> {
        self.encode(&columns.iter().map(sort_key).collect::<Result<Vec<_>, _>>().map_err(row_error)?, count)
    }

    pub fn decode<'a>(&self, rows: impl Iterator<Item = &'a Row>) -> Result<Vec<ArrayRef>> {
        let parser = self.0.parser();
        let rows: Vec<_> = rows.filter(|row| !row.is_empty()).map(|row| parser.parse(row)).collect();
        self.0.convert_rows(rows).map_err(row_error)
    }
}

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
