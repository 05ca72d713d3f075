//! The two ways in, serde rows and Arrow batches, turned into chunks for their owners.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::row::evolution::Evolution;
use differential_deltalake_core::row::layout::{Layout, table_schema};
use differential_deltalake_core::row::schema::{self, ByName};
use differential_deltalake_core::row::serde_rows::RowEncoder;
use differential_deltalake_core::row::wire::{WireBatch, bytes_of};
use differential_deltalake_engine::message::Fault;
use differential_deltalake_engine::partitioner::{Partitioner, Routed};
use serde::{Deserialize, Serialize};

use crate::control_channel::COORDINATOR;
use crate::epoch::{Epoch, number};

/// Serde rows are converted this many at a time, which keeps them in the cache.
const ROWS: usize = 8192;

/// Arrow batches are cut to about this size, or to what the memory limit allows.
const BYTES: usize = 8 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub enum Payload {
    Routed(Routed),
    /// For the committer, as an empty batch: the columns of some rows of an epoch.
    Columns(i64, WireBatch),
}

/// What travels on the stream between a sink's two operators.
#[derive(Clone, Serialize, Deserialize)]
pub struct DataMessage {
    pub from: usize,
    pub to: usize,
    pub bytes: usize,
    pub payload: Payload,
}

impl DataMessage {
    pub fn updates(&self) -> u64 {
        if let Payload::Routed(Routed::Updates(chunk)) = &self.payload { chunk.len() as u64 } else { 0 }
    }
}

/// Makes parcels of input rows.
pub struct Router {
    /// As the run began.
    pub layout: Arc<Layout>,
    pub partitioner: Partitioner,
    pub worker: usize,
    pub memory_share: usize,
    /// Updates before this epoch are dropped unconverted.
    pub skip_before: i64,
    pub last_wins: bool,
    pub data_messages: Vec<DataMessage>,
    pub skipped: u64,
    pub fault: Option<Fault>,
}

impl Router {
    /// Routes the rows that `batch` gives, which are in epoch order. A bad one is a fault of its epoch,
    /// and the epochs before it still go through.
    fn route(
        &mut self,
        layout: &Layout,
        epochs: &[i64],
        diffs: &[i64],
        first_line: u64,
        batch: impl Fn(Range<usize>) -> Result<RecordBatch>,
    ) {
        let start = epochs.partition_point(|epoch| *epoch < self.skip_before);
        self.skipped += start as u64;
        let mut send = |rows: Range<usize>| {
            let (epochs, diffs) = (&epochs[rows.clone()], &diffs[rows.clone()]);
            let lines =
                if self.last_wins { rows.clone().map(|row| first_line + row as u64).collect() } else { Vec::new() };
            for (to, routed) in self.partitioner.route(layout, &batch(rows)?, (epochs, diffs, lines))? {
                let bytes = if let Routed::Updates(chunk) = &routed { chunk.bytes() } else { 0 };
                self.data_messages.push(DataMessage { from: self.worker, to, bytes, payload: Payload::Routed(routed) });
            }
            Ok::<_, differential_deltalake_core::error::Error>(())
        };
        if start == epochs.len() || send(start..epochs.len()).is_ok() {
            return;
        }
        let mut at = start;
        for run in epochs[start..].chunk_by(|a, b| a == b) {
            if let Err(error) = send(at..at + run.len()) {
                return self.refuse(run[0], error);
            }
            at += run.len();
        }
    }

    fn refuse(&mut self, epoch: i64, error: differential_deltalake_core::error::Error) {
        Fault { epoch, by_rule: false, error: error.at(format_args!("epoch {epoch}")) }.keep_earliest(&mut self.fault);
    }
}

/// One way in.
pub trait Feed<T>: 'static {
    type Item: 'static;

    /// Takes a message's items, and routes them now or at a later `flush`.
    fn accept(&mut self, time: &T, items: &mut Vec<Self::Item>, router: &mut Router) -> Result<()>;

    /// How many rows are held back.
    fn held(&self) -> usize {
        0
    }

    fn flush(&mut self, _: &mut Router) {}
}

pub struct SerdeFeed<D, R> {
    encoder: RowEncoder,
    updates: Vec<(D, i64, i64)>,
    diff: std::marker::PhantomData<R>,
}

impl<D, R> SerdeFeed<D, R> {
    pub fn new(encoder: RowEncoder) -> Self {
        Self { encoder, updates: Vec::new(), diff: std::marker::PhantomData }
    }
}

impl<T: Epoch, D: Serialize + 'static, R: TryInto<i64> + 'static> Feed<T> for SerdeFeed<D, R> {
    type Item = (D, T, R);

    /// A message may hold updates of many times, so each goes by its own.
    fn accept(&mut self, earliest: &T, items: &mut Vec<(D, T, R)>, router: &mut Router) -> Result<()> {
        let earliest = number(earliest)?;
        for (row, time, diff) in items.drain(..) {
            let epoch = number(&time)?;
            match diff.try_into() {
                Ok(0) => {}
                _ if epoch < earliest => router.refuse(
                    earliest,
                    error!(Data, "an update of epoch {epoch} came this late; send it with an earlier capability"),
                ),
                Ok(diff) => self.updates.push((row, epoch, diff)),
                Err(_) => router.refuse(epoch, error!(Data, "a diff does not fit 64 bits; correct it")),
            }
            if self.updates.len() >= ROWS {
                Feed::<T>::flush(self, router);
            }
        }
        Ok(())
    }

    fn held(&self) -> usize {
        self.updates.len()
    }

    fn flush(&mut self, router: &mut Router) {
        if !self.updates.is_sorted_by_key(|(_, epoch, _)| *epoch) {
            self.updates.sort_by_key(|(_, epoch, _)| *epoch);
        }
        let (epochs, diffs): (Vec<_>, Vec<_>) = self.updates.iter().map(|(_, epoch, diff)| (*epoch, *diff)).unzip();
        router.route(&router.layout.clone(), &epochs, &diffs, 0, |rows| {
            self.encoder.encode(self.updates[rows].iter().map(|(row, ..)| row))
        });
        self.updates.clear();
    }
}

pub struct ArrowFeed {
    /// The stored form of the schema that the sink was built with.
    declared: SchemaRef,
    /// The schema of the last batch, and the layout that takes it.
    checked: Option<(SchemaRef, Arc<Layout>)>,
    /// The last epoch for which the committer was told of that layout.
    announced: Option<i64>,
}

impl ArrowFeed {
    pub fn new(declared: SchemaRef) -> Self {
        Self { declared, checked: None, announced: None }
    }

    /// What the run's first layout becomes for a batch. That rests on no other batch, so their order does not matter.
    fn layout(&mut self, batch: &RecordBatch, first: &Arc<Layout>) -> Result<Arc<Layout>> {
        if let Some((_, layout)) = self.checked.as_ref().filter(|(schema, _)| schema == batch.schema_ref()) {
            return Ok(layout.clone());
        }
        let (own, options) = (schema::stored(batch.schema_ref().fields())?, &first.options);
        // A column that the options give another type is converted, if it comes as it was declared.
        let (declared, given) =
            (ByName::new(self.declared.fields()), options.schema.as_ref().map(|given| ByName::new(given.fields())));
        let converted = own.fields().iter().map(|field| {
            let as_declared =
                declared.field(field.name()).is_some_and(|declared| declared.data_type() == field.data_type());
            given.as_ref().and_then(|given| given.field(field.name())).filter(|_| as_declared).unwrap_or(field).clone()
        });
        let wanted = table_schema(&schema::stored(&converted.collect())?, options.write_mode)?;
        let takes_it = Evolution::new(options, &first.table_spec).fit(first.table.fields(), wanted.fields())?
            == *first.table.fields();
        let layout = if takes_it { first.clone() } else { first.evolve(wanted.fields())? };
        (self.checked, self.announced) = (Some((batch.schema(), layout.clone())), None);
        Ok(layout)
    }
}

impl<T: Epoch> Feed<T> for ArrowFeed {
    type Item = DiffBatch;

    fn accept(&mut self, time: &T, items: &mut Vec<DiffBatch>, router: &mut Router) -> Result<()> {
        let epoch = number(time)?;
        for updates in items.drain(..) {
            let batch = updates.batch();
            let layout = match self.layout(batch, &router.layout) {
                Ok(layout) => layout,
                // The table holds that epoch already, and has since outgrown such rows.
                Err(_) if epoch < router.skip_before => router.layout.clone(),
                Err(error) => {
                    router.refuse(epoch, error);
                    continue;
                }
            };
            if layout.options.schema_evolution && batch.num_rows() > 0 && self.announced.replace(epoch) != Some(epoch) {
                let payload = Payload::Columns(epoch, RecordBatch::new_empty(layout.table.clone()).into());
                router.data_messages.push(DataMessage { from: router.worker, to: COORDINATOR, bytes: 0, payload });
            }
            let row_bytes = bytes_of(batch) / batch.num_rows().max(1) + 64;
            let step = (BYTES.min(router.memory_share / 16) / row_bytes).max(64);
            for (diffs, first) in updates.diffs().chunks(step).zip((0..).step_by(step)) {
                let rows = |rows: Range<usize>| Ok(batch.slice(first + rows.start, rows.len()));
                router.route(&layout, &vec![epoch; diffs.len()], diffs, updates.first_line() + first as u64, rows);
            }
        }
        Ok(())
    }
}
