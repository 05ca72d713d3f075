//! `write_mode = history`: two operators in front of the sink, which turn a key's updates into its versions.
//!
//! ```text
//! updates ─► convert ─ exchange by key ─► versions ─ rows with `valid_from` and `valid_to` ─► the sink's operators
//!                                            ▲
//!                                            └── the key's stored versions, read from the table
//! ```
//!
//! To end a version is to retract its row and insert it with another `valid_to`, so the sink itself keeps a multiset.

mod events;
mod versions;

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::take_record_batch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_core::options::SinkConfig;
use differential_deltalake_core::row::layout::{VALID_FROM, VALID_TO, check_sequence, recast};
use differential_deltalake_core::row::schema::{self, ByName, position, same_name};
use differential_deltalake_core::row::serde_rows::RowEncoder;
use differential_deltalake_core::row::table_layout::{find, find_all};
use differential_deltalake_delta::row_finder::key_fingerprints;
use serde::{Deserialize, Serialize};
use timely::container::CapacityContainerBuilder;
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::{Exchange, Pipeline};
use timely::dataflow::operators::{Capability, Operator};

use self::versions::VersionKeeper;
use super::handle::DeltaSink;
use super::node::SinkNode;
use super::operators::build;
use super::routing::{ArrowAdapter, Router};
use crate::context::DataflowContext;
use crate::epoch::{Epoch, to_epoch, to_time};

/// Some updates of one epoch, for the worker that owns their keys.
#[derive(Clone, Serialize, Deserialize)]
struct OwnedUpdates {
    worker: usize,
    epoch: i64,
    updates: DiffBatch,
    /// Each row's position in its input.
    lines: Vec<u64>,
    /// Whether `delete_when` marks each row.
    marks: Vec<bool>,
}

/// The columns of the history of rows with the `input` columns.
fn history_schema(input: &Schema, options: &SinkConfig) -> Result<SchemaRef> {
    let keys = find_all(input.fields(), "merge_keys", &options.merge_keys)?;
    let sequence = options.sequence_column.as_ref().map(|name| find(input.fields(), "sequence_column", name));
    let time = match sequence.transpose()? {
        Some(at) => check_sequence(input.field(at), keys.contains(&at)).map(|()| input.field(at).data_type())?,
        None => &DataType::Int64,
    };
    let mut fields = input.fields().to_vec();
    for name in [VALID_FROM, VALID_TO] {
        match position(input.fields(), name) {
            None => fields.push(Arc::new(Field::new(name, time.clone(), true))),
            Some(_) if name == VALID_FROM && options.sequence_column.iter().any(|own| same_name(own, name)) => {}
            Some(_) => bail!(Schema, "`history` adds the column `{name}`, which the rows already have; rename theirs"),
        }
    }
    Ok(Arc::new(Schema::new(fields)))
}

/// Encodes serde rows as one batch for each of their epochs, of which none may be before `earliest`.
pub(super) fn encode_by_epoch<D: Serialize, T: Epoch, R: TryInto<i64>>(
    encoder: &RowEncoder,
    earliest: i64,
    updates: Vec<(D, T, R)>,
) -> Result<Vec<(i64, DiffBatch)>> {
    let mut epochs = BTreeMap::<_, (Vec<_>, Vec<_>)>::new();
    for (row, time, diff) in updates {
        let (epoch, diff) = (to_epoch(&time)?, diff.try_into());
        let diff = diff.map_err(|_| error!(Data, "a diff does not fit 64 bits; correct it"))?;
        if epoch < earliest {
            bail!(Data, "an update of epoch {epoch} came this late; send it with an earlier capability");
        }
        epochs.entry(epoch).or_default().extend([(row, diff)]);
    }
    let encode = |rows: Vec<D>, diffs| DiffBatch::new(encoder.encode(rows.iter())?, diffs);
    epochs.into_iter().map(|(epoch, (rows, diffs))| Ok((epoch, encode(rows, diffs)?))).collect()
}

/// Converts updates to the table's types, and divides them among the owners of their keys.
fn divide(
    (epoch, updates): (i64, DiffBatch),
    declared: &Schema,
    router: &mut Router,
    workers: usize,
) -> Result<Vec<OwnedUpdates>> {
    let (layout, given) = (router.layout.clone(), updates.batch());
    let (table, declared) = (ByName::new(layout.updates.fields()), ByName::new(declared.fields()));
    let own = schema::stored(given.schema_ref().fields())?;
    let fields = own.fields().iter().map(|field| {
        // The claim has checked the declared types. The sink checks any other.
        let is_declared = declared.field(field.name()).is_some_and(|own| own.data_type() == field.data_type());
        let stored = table.field(field.name()).filter(|_| is_declared || layout.options.is_serde);
        Field::clone(stored.unwrap_or(field)).with_nullable(true)
    });
    let batch = layout.convert(given, &Arc::new(Schema::new(fields.collect::<Vec<_>>())))?;
    let (diffs, marks) = (updates.diffs(), router.delete_marks.find(&batch)?);
    router.digest_history_input(epoch, &batch, diffs);
    let keys = find_all(batch.schema_ref().fields(), "merge_keys", &layout.options.merge_keys)?;
    let mut shares = vec![Vec::new(); workers];
    for (row, key) in (0..).zip(key_fingerprints(keys.iter().map(|at| batch.column(*at)), batch.num_rows())) {
        shares[key.owner(workers)].push(row);
    }
    let share = |(worker, rows): (usize, Vec<u32>)| {
        let lines = rows.iter().map(|row| updates.first_line() + u64::from(*row)).collect();
        let diffs: Vec<_> = rows.iter().map(|row| diffs[*row as usize]).collect();
        let marks = rows.iter().map(|row| marks.as_ref().is_some_and(|marks| marks[*row as usize])).collect();
        Ok(OwnedUpdates { worker, epoch, updates: DiffBatch::new(take(&batch, rows)?, diffs)?, lines, marks })
    };
    shares.into_iter().enumerate().filter(|(_, rows)| !rows.is_empty()).map(share).collect()
}

fn take(batch: &RecordBatch, rows: Vec<u32>) -> Result<RecordBatch> {
    take_record_batch(batch, &UInt32Array::from(rows))
        .map_err(|cause| error!(Data(cause), "the rows cannot be copied ({cause}); send smaller batches"))
}

/// The sink, which is built after the operators that feed it.
#[derive(Clone, Default)]
struct SinkLink(Rc<OnceCell<Weak<RefCell<SinkNode>>>>);

impl SinkLink {
    /// `None` until the table is claimed.
    fn started(&self) -> Option<Rc<RefCell<SinkNode>>> {
        self.0.get()?.upgrade().filter(|node| !node.borrow().is_starting())
    }
}

/// Builds a sink that keeps the history of `stream`.
///
/// `input` has the stored types of the columns, as they arrive and as the options want them. `batches` turns a message's
/// items into updates, each with its epoch.
pub(super) fn sink_history<T: Epoch, I: 'static>(
    stream: StreamVec<'_, T, I>,
    options: &SinkConfig,
    input: Result<(SchemaRef, SchemaRef)>,
    mut batches: impl FnMut(i64, Vec<I>) -> Result<Vec<(i64, DiffBatch)>> + 'static,
) -> DeltaSink<T> {
    let (scope, link) = (stream.scope(), SinkLink::default());
    let (worker, workers, context) = (scope.index(), scope.peers(), DataflowContext::of(scope));
    let declared = input.as_ref().map_or_else(|_| Arc::new(Schema::empty()), |(declared, _)| declared.clone());
    let sink = link.clone();
    let owned = stream.unary::<CapacityContainerBuilder<Vec<_>>, _, _, _>(Pipeline, "HistoryRoute", |_, info| {
        context.sinks.upstream.add(scope.activator_for(info.address));
        move |input, output| {
            let Some(node) = sink.started() else { return };
            input.for_each(|time, items| {
                let mut node = node.borrow_mut();
                let (Some(router), Some(capability)) = (node.router(), time.retain_least(0)) else { return };
                let Ok(earliest) = to_epoch(capability.time()) else { return };
                let all = batches(earliest, std::mem::take(items)).map_err(|error| router.reject(earliest, error));
                for (epoch, updates) in all.unwrap_or_default() {
                    match divide((epoch, updates), &declared, router, workers) {
                        Ok(shares) => output.session(&capability).give_iterator(shares.into_iter()),
                        Err(error) => router.reject(epoch, error),
                    }
                }
                node.report_routed();
            });
        }
    });

    let (sink, by_owner) = (link.clone(), Exchange::new(|own: &OwnedUpdates| own.worker as u64));
    let rows = owned.unary_frontier::<CapacityContainerBuilder<Vec<_>>, _, _, _>(by_owner, "History", |_, info| {
        context.sinks.upstream.add(scope.activator_for(info.address));
        let (mut open, mut keeper) = (BTreeMap::<i64, (Capability<T>, Vec<_>)>::new(), None);
        move |(input, frontier), output| {
            let Some(node) = sink.started() else { return };
            input.for_each(|time, items| {
                for own in items.drain(..) {
                    // The epoch was made from a time, so it converts back.
                    let Ok(at) = to_time(own.epoch) else { continue };
                    open.entry(own.epoch).or_insert_with(|| (time.delayed(&at, 0), Vec::new())).1.push(own);
                }
            });
            let (mut capabilities, mut closed) = (BTreeMap::new(), Vec::new());
            while let Some(first) = open.first_entry().filter(|first| !frontier.less_equal(first.get().0.time())) {
                let (epoch, (capability, updates)) = first.remove_entry();
                capabilities.insert(epoch, capability);
                closed.push((epoch, updates));
            }
            let mut node = node.borrow_mut();
            if closed.is_empty() || node.router().is_none() {
                return;
            }
            let keeper = keeper.get_or_insert_with(|| VersionKeeper::new(&mut node, worker, workers));
            let mut give = |epoch, rows| output.session(&capabilities[&epoch]).give(rows);
            let kept =
                keeper.as_mut().map_err(|error| error.clone()).and_then(|own| own.apply(closed, &mut node, &mut give));
            kept.unwrap_or_else(|error| node.fail(error));
            node.report_routed();
        }
    });

    let schema = input.and_then(|(_, stored)| history_schema(&stored, options));
    let handle = build(rows, options, schema.map(|schema| (schema.clone(), ArrowAdapter::new(schema))));
    link.0.get_or_init(|| Rc::downgrade(&handle.node));
    handle
}

/// Updates of an epoch that the table holds already, as the sink needs them to skip, check or refuse them.
fn without_times(updates: &DiffBatch, table: &Schema) -> Result<DiffBatch> {
    let own = updates.batch().schema_ref().fields();
    let is_time = |name: &str| [VALID_FROM, VALID_TO].contains(&name) && position(own, name).is_none();
    let fields = own.iter().chain(table.fields().iter().filter(|field| is_time(field.name())));
    Ok(updates.with_rows(recast(updates.batch(), &Arc::new(Schema::new(fields.cloned().collect::<Vec<_>>())))?))
}
