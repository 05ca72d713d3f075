//! Converts a sink's input, serde rows or Arrow batches, into chunks for the workers that own the rows.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{Error, Result, error};
use differential_deltalake_core::options::{SinkConfig, WriteMode};
use differential_deltalake_core::row::evolution::Evolution;
use differential_deltalake_core::row::layout::{Layout, table_schema};
use differential_deltalake_core::row::schema::{self, ByName};
use differential_deltalake_core::row::serde_rows::RowEncoder;
use differential_deltalake_core::row::wire::{WireBatch, bytes_of};
use differential_deltalake_delta::row_rules::RowRules;
use differential_deltalake_delta::stream::fencing::ResumeState;
use differential_deltalake_engine::committer::Announcement;
use differential_deltalake_engine::message::{Digest, Fault};
use differential_deltalake_engine::partitioner::{Partitioner, Routed};
use serde::{Deserialize, Serialize};

use super::delete_marks::DeleteMarks;
use crate::control_channel::COORDINATOR;
use crate::epoch::{Epoch, to_epoch};

/// Serde rows are converted this many at a time, which keeps them in the cache.
const ROWS_PER_BATCH: usize = 8192;

/// Arrow batches are sliced to about this size, or less if the memory limit requires it.
const BYTES_PER_BATCH: usize = 8 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub enum DataPayload {
    Routed(Routed),
    /// Tells the committer the columns of some rows of an epoch, as an empty batch.
    Columns(i64, Announcement, WireBatch),
}

/// What travels on the stream between a sink's two operators.
#[derive(Clone, Serialize, Deserialize)]
pub struct DataMessage {
    pub from: usize,
    pub to: usize,
    pub bytes: usize,
    pub payload: DataPayload,
}

impl DataMessage {
    pub fn updates(&self) -> u64 {
        if let DataPayload::Routed(Routed::Updates(chunk)) = &self.payload { chunk.len() as u64 } else { 0 }
    }
}

/// Partitions input rows into data messages.
pub struct Router {
    /// The layout at the start of the run.
    pub(super) layout: Arc<Layout>,
    pub(super) delete_marks: DeleteMarks,
    rules: Rc<RowRules>,
    partitioner: Partitioner,
    worker: usize,
    memory_share: usize,
    /// Updates before this epoch are dropped unconverted.
    skip_before: i64,
    last_wins: bool,
    /// Whether the committer must know which columns the input has, since the table may have another program's.
    announces_input: bool,
    /// The epoch and the input's schema that it was last told.
    announced: Option<(i64, SchemaRef)>,
    pub output: Vec<DataMessage>,
    /// How many updates were dropped because of `skip_before`.
    pub skipped: u64,
    /// In a mode that keeps a digest: some updates' epoch, their digest and their number.
    pub digests: Vec<(i64, Digest, u64)>,
    /// Whether the updates before `skip_before` are a restored view, and so are only digested.
    checks_digest: bool,
    /// The bad input with the earliest epoch.
    pub fault: Option<Fault>,
}

impl Router {
    pub fn new(
        layout: Arc<Layout>,
        resume_state: &ResumeState,
        options: &SinkConfig,
        worker: usize,
        workers: usize,
    ) -> Result<Self> {
        let beginning = resume_state.beginning;
        // Without `schema_evolution` the input cannot have a column that is added during the run.
        let may_adopt = options.schema_evolution || !layout.table_spec.others_columns.is_empty();
        let checks_digest = beginning.checks() && options.keeps_digest();
        Ok(Self {
            delete_marks: DeleteMarks::new(&layout)?,
            digests: Vec::new(),
            checks_digest,
            rules: RowRules::new(&layout)?.into(),
            announces_input: may_adopt && options.write_mode == WriteMode::Upsert,
            announced: None,
            layout,
            partitioner: Partitioner::new(resume_state.seed, worker, workers),
            worker,
            memory_share: options.memory_share(workers),
            skip_before: if beginning.skip_early || checks_digest { beginning.start } else { i64::MIN },
            last_wins: options.last_wins && options.write_mode != WriteMode::History,
            output: Vec::new(),
            skipped: 0,
            fault: None,
        })
    }

    /// Routes the rows that `batch` returns, which are in epoch order. A bad row fails its own epoch, and the epochs
    /// before it still go through.
    fn route(
        &mut self,
        (layout, rules): (&Layout, &RowRules),
        epochs: &[i64],
        diffs: &[i64],
        first_line: u64,
        batch: impl Fn(Range<usize>) -> Result<RecordBatch>,
    ) {
        let start = epochs.partition_point(|epoch| *epoch < self.skip_before);
        if !self.checks_digest {
            self.skipped += start as u64;
        }
        let is_history = layout.options.write_mode == WriteMode::History;
        if layout.options.keeps_digest() {
            let mut end = 0;
            for run in epochs[..if is_history { start } else { epochs.len() }].chunk_by(|a, b| a == b) {
                end += run.len();
                let rows = end - run.len()..end;
                // A row that cannot be converted fails its epoch below, or else the check.
                let own = batch(rows.clone()).and_then(|batch| Digest::of(layout, &batch, &diffs[rows]));
                self.digests.push((run[0], own.unwrap_or_default(), run.len() as u64));
            }
        }
        let mut send = |rows: Range<usize>| {
            let (epochs, diffs) = (&epochs[rows.clone()], &diffs[rows.clone()]);
            let lines =
                if self.last_wins { rows.clone().map(|row| first_line + row as u64).collect() } else { Vec::new() };
            let batch = batch(rows)?;
            let diffs = &*if is_history { diffs.into() } else { self.delete_marks.apply(&batch, diffs)? };
            if self.announces_input {
                self.announce_input(batch.schema_ref(), epochs, diffs)?;
            }
            let batch = rules.enforce(layout, &batch, |row| diffs[row] > 0 || layout.changelog.is_some())?;
            for (to, routed) in self.partitioner.route(layout, &batch, (epochs, diffs, lines))? {
                let bytes = if let Routed::Updates(chunk) = &routed { chunk.bytes() } else { 0 };
                self.output.push(DataMessage { from: self.worker, to, bytes, payload: DataPayload::Routed(routed) });
            }
            Ok::<_, Error>(())
        };
        if start == epochs.len() || send(start..epochs.len()).is_ok() {
            return;
        }
        let mut at = start;
        for run in epochs[start..].chunk_by(|a, b| a == b) {
            if let Err(error) = send(at..at + run.len()) {
                return self.reject(run[0], error);
            }
            at += run.len();
        }
    }

    /// Announces the input's columns for each epoch with an insert. A retraction's columns decide nothing.
    fn announce_input(&mut self, schema: &SchemaRef, epochs: &[i64], diffs: &[i64]) -> Result<()> {
        let mut inserting: Vec<_> =
            epochs.iter().zip(diffs).filter(|(_, diff)| **diff > 0).map(|(epoch, _)| *epoch).collect();
        inserting.dedup();
        for epoch in inserting {
            let announced = Some((epoch, schema.clone()));
            if self.announced != announced {
                self.announced = announced;
                self.announce(epoch, Announcement::Supplied, Arc::new(schema::stored(schema.fields())?));
            }
        }
        Ok(())
    }

    fn announce(&mut self, epoch: i64, announcement: Announcement, schema: SchemaRef) {
        let payload = DataPayload::Columns(epoch, announcement, RecordBatch::new_empty(schema).into());
        self.output.push(DataMessage { from: self.worker, to: COORDINATOR, bytes: 0, payload });
    }

    /// A history's digest is that of its input, because that is what a restored view gives again.
    pub(super) fn digest_history_input(&mut self, epoch: i64, batch: &RecordBatch, diffs: &[i64]) {
        if self.layout.options.keeps_digest() && epoch >= self.skip_before {
            self.digests.push((epoch, Digest::of(&self.layout, batch, diffs).unwrap_or_default(), diffs.len() as u64));
        }
    }

    pub(super) fn reject(&mut self, epoch: i64, error: Error) {
        Fault { epoch, by_rule: false, error: error.at(format_args!("epoch {epoch}")) }.keep_earliest(&mut self.fault);
    }
}

/// Adapts one kind of input to the router.
pub trait InputAdapter<T>: 'static {
    type Item: 'static;

    /// Takes a message's items, and routes them now or at a later `flush`.
    fn accept(&mut self, time: &T, items: &mut Vec<Self::Item>, router: &mut Router) -> Result<()>;

    /// How many rows wait for a `flush`.
    fn buffered_rows(&self) -> usize {
        0
    }

    fn flush(&mut self, _: &mut Router) {}
}

pub struct SerdeAdapter<D, R> {
    encoder: RowEncoder,
    updates: Vec<(D, i64, i64)>,
    diff: std::marker::PhantomData<R>,
}

impl<D, R> SerdeAdapter<D, R> {
    pub fn new(encoder: RowEncoder) -> Self {
        Self { encoder, updates: Vec::new(), diff: std::marker::PhantomData }
    }
}

impl<T: Epoch, D: Serialize + 'static, R: TryInto<i64> + 'static> InputAdapter<T> for SerdeAdapter<D, R> {
    type Item = (D, T, R);

    /// A timely message may hold updates of many times, so each update's own time gives its epoch.
    fn accept(&mut self, earliest: &T, items: &mut Vec<(D, T, R)>, router: &mut Router) -> Result<()> {
        let earliest = to_epoch(earliest)?;
        for (row, time, diff) in items.drain(..) {
            let epoch = to_epoch(&time)?;
            match diff.try_into() {
                Ok(0) => {}
                _ if epoch < earliest => router.reject(
                    earliest,
                    error!(Data, "an update of epoch {epoch} came this late; send it with an earlier capability"),
                ),
                Ok(diff) => self.updates.push((row, epoch, diff)),
                Err(_) => router.reject(epoch, error!(Data, "a diff does not fit 64 bits; correct it")),
            }
            if self.updates.len() >= ROWS_PER_BATCH {
                InputAdapter::<T>::flush(self, router);
            }
        }
        Ok(())
    }

    fn buffered_rows(&self) -> usize {
        self.updates.len()
    }

    fn flush(&mut self, router: &mut Router) {
        if !self.updates.is_sorted_by_key(|(_, epoch, _)| *epoch) {
            self.updates.sort_by_key(|(_, epoch, _)| *epoch);
        }
        let (epochs, diffs): (Vec<_>, Vec<_>) = self.updates.iter().map(|(_, epoch, diff)| (*epoch, *diff)).unzip();
        router.route((&router.layout.clone(), &router.rules.clone()), &epochs, &diffs, 0, |rows| {
            self.encoder.encode(self.updates[rows].iter().map(|(row, ..)| row))
        });
        self.updates.clear();
    }
}

pub struct ArrowAdapter {
    /// The stored form of the schema that the sink was built with.
    declared: SchemaRef,
    /// The schema of the last batch, and the layout and rules that fit it.
    checked: Option<(SchemaRef, Arc<Layout>, Rc<RowRules>)>,
    /// The last epoch for which the committer was told of that layout.
    announced: Option<i64>,
}

impl ArrowAdapter {
    pub fn new(declared: SchemaRef) -> Self {
        Self { declared, checked: None, announced: None }
    }

    /// Evolves the run's first layout to fit a batch. The result depends on no other batch, so their order does not
    /// matter.
    fn layout(&mut self, batch: &RecordBatch, router: &Router) -> Result<(Arc<Layout>, Rc<RowRules>)> {
        if let Some((_, layout, rules)) = self.checked.as_ref().filter(|(schema, ..)| schema == batch.schema_ref()) {
            return Ok((layout.clone(), rules.clone()));
        }
        let first = &router.layout;
        let (own, options) = (schema::stored(batch.schema_ref().fields())?, &first.options);
        // If the options override a column's type, convert the column, provided that it arrives with its declared type.
        let (declared, given) =
            (ByName::new(self.declared.fields()), options.schema.as_ref().map(|given| ByName::new(given.fields())));
        let converted = own.fields().iter().map(|field| {
            let as_declared =
                declared.field(field.name()).is_some_and(|declared| declared.data_type() == field.data_type());
            given.as_ref().and_then(|given| given.field(field.name())).filter(|_| as_declared).unwrap_or(field).clone()
        });
        let wanted = table_schema(&schema::stored(&converted.collect())?, options.write_mode)?;
        let fits = Evolution::new(options, &first.table_spec).fit(first.table.fields(), wanted.fields())?
            == *first.table.fields();
        let layout = if fits { first.clone() } else { first.evolve(wanted.fields())? };
        let rules = if fits { router.rules.clone() } else { router.rules.evolve(&layout)?.into() };
        (self.checked, self.announced) = (Some((batch.schema(), layout.clone(), rules.clone())), None);
        Ok((layout, rules))
    }
}

impl<T: Epoch> InputAdapter<T> for ArrowAdapter {
    type Item = DiffBatch;

    fn accept(&mut self, time: &T, items: &mut Vec<DiffBatch>, router: &mut Router) -> Result<()> {
        let epoch = to_epoch(time)?;
        for updates in items.drain(..) {
            let batch = updates.batch();
            let (layout, rules) = match self.layout(batch, router) {
                Ok(fitting) => fitting,
                // The table already holds this epoch, so its rows are skipped even if they no longer fit the schema.
                Err(_) if epoch < router.skip_before => (router.layout.clone(), router.rules.clone()),
                Err(error) => {
                    router.reject(epoch, error);
                    continue;
                }
            };
            if layout.options.schema_evolution && batch.num_rows() > 0 && self.announced.replace(epoch) != Some(epoch) {
                router.announce(epoch, Announcement::Needed, layout.table.clone());
            }
            let row_bytes = bytes_of(batch) / batch.num_rows().max(1) + 64;
            let step = (BYTES_PER_BATCH.min(router.memory_share / 16) / row_bytes).max(64);
            for (diffs, first) in updates.diffs().chunks(step).zip((0..).step_by(step)) {
                let rows = |rows: Range<usize>| Ok(batch.slice(first + rows.start, rows.len()));
                router.route(
                    (&layout, &rules),
                    &vec![epoch; diffs.len()],
                    diffs,
                    updates.first_line() + first as u64,
                    rows,
                );
            }
        }
        Ok(())
    }
}
