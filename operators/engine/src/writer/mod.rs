//! The writer, which applies updates for the fingerprints that it owns. Each worker has one.
//!
//! It buffers updates until a barrier covers them, decides which rows are added and which are deleted, plans the new
//! files, and reports to the committer. It reads no data file to do so.
//!
//! Each name in this diagram is a variant of `WriterState`:
//!
//! ```text
//! Idle ─┬─ a barrier ─┬───────────────────┬─► Applying ─ report ─► Idle
//!       │             └─► Reshuffling ────┘    ▲   │ a pass has keys that the stored index may know
//!       │                                      └─ LookingUp
//!       └─ a scan ─► Scanning ───────────────────────────────────► Idle
//! ```
//!
//! In every state it goes on buffering updates, flushing them eagerly and coalescing fragments.

mod apply;
pub mod buffer;
mod eager_flush;
mod eager_inserts;
mod file_numbers;
mod file_output;
mod fragments;
mod hot_keys;
mod input;
mod owned_vectors;
mod pass;
mod passes;
mod pending_deletes;
mod reshuffle;
mod rollback;
mod row_locations;
pub mod row_placement;
mod scan;
mod stored_state;
mod tombstones;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use apply::ActiveBarrier;
use buffer::{Buffer, Spill};
use differential_deltalake_core::error::Result;
use differential_deltalake_core::options::Trigger;
use differential_deltalake_core::row::layout::Layout;
use eager_flush::EagerFlush;
use eager_inserts::EagerInserts;
use file_output::FileOutput;
pub use file_output::{JobSize, WriteJob};
use input::InputProgress;
use owned_vectors::OwnedVectors;
use reshuffle::Reshuffler;
use rollback::UndurableWork;
use row_locations::RowLocations;
use scan::WriterScan;
use stored_state::PendingState;

use crate::compaction::job::{BackgroundJob, JobWork};
use crate::message::{
    Barrier, Coalescing, DataFile, Fault, Lookup, Offset, Scan, ScannedRows, StateUpdates, ToCommitter, ToWriter,
};
use crate::partitioner::Routed;
use crate::restart::RunStart;

/// If more changesets than this wait to be durable, or more epochs wait for their barrier, the store is too slow for
/// the input. A changeset takes about 10 kB, however few rows it has.
const MAX_UNDURABLE_CHANGESETS: usize = 1024;

#[derive(Debug)]
pub enum WriterEffect {
    ToCommitter(ToCommitter),
    ToWriter(usize, ToWriter),
    /// Answered by [`Writer::on_written`].
    Write(WriteJob),
    /// Answered by [`Writer::on_rows_scanned`] for each batch, and then by [`Writer::on_scan_ended`].
    Scan(Scan, Arc<Layout>),
    /// Reads back an epoch's eagerly flushed files, which no commit will name. Answered by
    /// [`Writer::on_rows_read_back`] for each batch, and then by [`Writer::on_read_back_ended`].
    ReadBack(i64, Vec<DataFile>, Arc<Layout>),
    /// Answered by [`Writer::on_looked_up`].
    Lookup(Lookup, Arc<Layout>),
    /// Answered by [`ToCommitter::JobDone`].
    Job(BackgroundJob, Arc<Layout>),
    /// Stores updates of one collection as a run with this frontier. Answered by [`Writer::on_state_stored`].
    StoreState(Vec<StateUpdates>, i64),
}

/// What all writers of a run agree on.
#[derive(Clone)]
pub struct WriterConfig {
    /// The layout as of the last barrier.
    pub layout: Arc<Layout>,
    pub seed: u64,
    pub workers: usize,
    pub beginning: RunStart,
}

/// The committer sends a scan only when it has every report, and a barrier only when every scan has ended. So these
/// states exclude each other.
#[derive(Default)]
enum WriterState {
    #[default]
    Idle,
    /// The barrier covers an epoch with retractions, so unpartitioned rows are first sent to their owners.
    Reshuffling(Box<Barrier>),
    Applying(Box<ActiveBarrier>),
    /// The next pass waits for the stored index.
    LookingUp(Box<ActiveBarrier>),
    Scanning(WriterScan),
}

/// The state machine that writes. Call the `on_` methods with events, then [`Self::work`], and then carry out
/// [`Self::take_effects`].
pub struct Writer {
    worker: usize,
    config: WriterConfig,
    state: WriterState,
    /// The barriers that have been received and not begun.
    barriers: VecDeque<Barrier>,
    /// Messages of other writers' scans that came before this writer was told to scan.
    early_scan_messages: Vec<Option<ScannedRows>>,
    input: InputProgress,
    buffer: Buffer,
    pub rows: RowLocations,
    output: FileOutput,
    eager_flush: EagerFlush,
    eager_inserts: EagerInserts,
    reshuffler: Reshuffler,
    undurable: UndurableWork,
    vectors: OwnedVectors,
    pub(crate) stored_state: PendingState,
    effects: Vec<WriterEffect>,
}

impl Writer {
    pub fn new(worker: usize, config: WriterConfig, spill: Box<dyn Spill>) -> Self {
        let options = &config.layout.options;
        // Updates get a quarter of the memory share at each stage: in flight, buffered, in a pass, and being written.
        let budget = (options.memory_share(config.workers) / 4).max(1);
        let compares_rows = config.beginning.compares_rows(options.write_mode);
        Self {
            worker,
            state: WriterState::Idle,
            barriers: VecDeque::new(),
            early_scan_messages: Vec::new(),
            input: InputProgress::new(),
            buffer: Buffer::new(budget, spill),
            rows: RowLocations::new(config.layout.sequence.is_some(), compares_rows, (budget / 32) as u64),
            output: FileOutput::new(worker, options.target_file_size),
            eager_flush: EagerFlush::default(),
            eager_inserts: EagerInserts::default(),
            reshuffler: Reshuffler::default(),
            undurable: UndurableWork::default(),
            vectors: OwnedVectors::default(),
            stored_state: PendingState::new(),
            effects: Vec::new(),
            config,
        }
    }

    pub fn take_effects(&mut self) -> Vec<WriterEffect> {
        std::mem::take(&mut self.effects)
    }

    pub fn on_routed(&mut self, routed: Routed) -> Result<()> {
        let chunk = match routed {
            Routed::Updates(chunk) => chunk,
            Routed::Retractions(epoch) => {
                self.reshuffler.epochs_with_retractions.insert(epoch);
                return Ok(());
            }
        };
        let (Some(&first), Some(&last)) = (chunk.epochs.first(), chunk.epochs.last()) else { return Ok(()) };
        self.input.observe(last);
        if self.input.fault.as_ref().is_some_and(|fault| fault.epoch <= first) {
            return Ok(());
        }
        if self.config.layout.options.trigger == Trigger::Epoch {
            self.input.waiting_epochs.extend(chunk.epochs.chunk_by(i64::eq).map(|run| run[0]));
        }
        self.flush_eagerly(&chunk)?;
        self.insert_eagerly(&chunk)?;
        self.buffer.push(chunk)
    }

    /// Records input on this worker that could not be converted to a chunk.
    pub fn on_bad_input(&mut self, fault: Fault) {
        self.input.observe(fault.epoch);
        fault.keep_earliest(&mut self.input.fault);
    }

    /// Counts updates that this worker's input dropped as already stored.
    pub fn on_skipped(&mut self, updates: u64) {
        self.input.skipped += updates;
    }

    pub fn on_offset(&mut self, offset: Offset) -> Result<()> {
        self.input.on_offset(offset)
    }

    /// Records the input frontier, which is `None` once the input has closed.
    pub fn on_frontier(&mut self, frontier: Option<i64>) {
        self.input.on_frontier(frontier);
        self.buffer.close(self.input.frontier);
    }

    /// Called after the input has closed. The program waits for the epochs before `through`, or with `None` finishes.
    pub fn signal_end_of_input(&mut self, through: Option<i64>) {
        self.tell_committer(ToCommitter::Closed { through, seen: self.input.seen });
    }

    pub fn on_message(&mut self, message: ToWriter) -> Result<()> {
        match message {
            ToWriter::Barrier(barrier) => self.barriers.push_back(barrier),
            ToWriter::Durable { frontier, .. } => {
                self.rows.on_durable(frontier);
                self.undurable.on_durable(frontier);
            }
            ToWriter::Scan(scan) => self.begin_scan(scan)?,
            ToWriter::Found(found) => self.on_scan_message(Some(found)),
            ToWriter::ScanEnded => self.on_scan_message(None),
            ToWriter::RollBack(live) => self.roll_back(&live.into_iter().collect())?,
            ToWriter::Coalescing(coalescing) => self.on_coalescing(coalescing)?,
            ToWriter::Reshuffle(reshuffle) => self.on_reshuffle(reshuffle)?,
            ToWriter::Remapped(remap) => self.rows.queue_remap(remap),
            ToWriter::IndexUpdate(update) => self.rows.queue_update(update),
            ToWriter::StoreVectors(id, changes) => {
                let (layout, work) = (self.config.layout.clone(), JobWork::StoreVectors(self.vectors.apply(changes)));
                self.effects.push(WriterEffect::Job(
                    BackgroundJob { id, table_spec: layout.table_spec.clone(), owners: None, work },
                    layout,
                ));
            }
            ToWriter::Job(job) => {
                let mut layout = self.config.layout.clone();
                if layout.table_spec != job.table_spec {
                    layout = Arc::new(Layout::new((*job.table_spec).clone(), layout.options.clone())?);
                }
                self.effects.push(WriterEffect::Job(job, layout));
            }
            ToWriter::Finished { .. } => {}
        }
        Ok(())
    }

    fn on_coalescing(&mut self, message: Coalescing) -> Result<()> {
        let fragments = &mut self.output.fragments;
        match message {
            Coalescing::Placed(placed) => {
                let mut coalesced = HashMap::new();
                for (fragment, start) in placed {
                    if let Some(start) = start {
                        coalesced.insert(fragment, start);
                    } else {
                        fragments.take(fragment);
                    }
                }
                self.rows.on_coalesced(coalesced);
            }
            Coalescing::Requests(requests) => {
                for (to, message) in fragments.on_requests(self.worker, requests)? {
                    self.effects.push(WriterEffect::ToWriter(to, ToWriter::Coalescing(message)));
                }
            }
            Coalescing::Fragments(arrived) => fragments.on_fragments(arrived),
        }
        self.effects.extend(self.output.write_coalesced(&self.config.layout)?);
        Ok(())
    }

    pub fn on_written(&mut self, files: Vec<DataFile>, size: JobSize) {
        self.output.on_written(&files, size);
        let files = files
            .into_iter()
            .filter_map(|file| self.eager_inserts.withhold(self.eager_flush.withhold(file)?))
            .collect();
        self.tell_committer(ToCommitter::Written(files));
    }

    /// Whether the input should wait. The wait never depends on an open epoch or on a trigger's timer.
    pub fn congested(&self) -> bool {
        let applying = if let WriterState::Applying(active) | WriterState::LookingUp(active) = &self.state {
            active.bytes()
        } else {
            0
        };
        let busy = !matches!(self.state, WriterState::Idle) || self.undurable.changesets() > 0;
        let (writing, budget) = (self.output.writing_bytes(), self.buffer.budget);
        let backlog =
            self.buffer.closed_bytes() + applying + self.output.fragments.bytes + writing + self.stored_state.bytes;
        (busy && (backlog > budget || self.input.has_more_waiting_epochs_than(MAX_UNDURABLE_CHANGESETS)))
            || ((self.config.layout.options.flushes_eagerly() || self.eager_inserts.epoch().is_some())
                && writing > budget)
            || self.undurable.changesets() > MAX_UNDURABLE_CHANGESETS
    }

    /// Applies a step of the row remaps and the stored index's updates, unless a barrier is being applied or files are
    /// being scanned. Returns whether it did any work.
    pub fn apply_index_changes(&mut self) -> Result<bool> {
        if !matches!(self.state, WriterState::Idle | WriterState::Reshuffling(_)) || !self.rows.has_changes() {
            return Ok(false);
        }
        if let Some(done) = self.rows.apply_change_step()? {
            self.tell_committer(done);
        }
        Ok(true)
    }

    fn tell_committer(&mut self, message: ToCommitter) {
        self.effects.push(WriterEffect::ToCommitter(message));
    }
}
