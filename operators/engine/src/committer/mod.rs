//! The committer, which turns a sink's intervals and compactions into Delta versions. Each sink has one.
//!
//! Each name in this diagram is a variant of `CommitterState`:
//!
//! ```text
//! Idle ─► Staging ─► Staged ─► Putting ─ stored ────────────────────────────────► Idle
//!  │                   ▲          │ exists, or unclear
//!  │                   │          ▼
//!  │                   └─ retry ─ Reading ─ its own token, or a conflict ───────► Idle
//!  │
//!  ├─ a delete needs files written ─► Preparing ────────────────────────────────► Idle
//!  │
//!  ├─ a start, or foreign commits ─► Indexing ─► Scanning ─┬────────────────────► Idle
//!  │                                                       └─► CheckingMissingFiles ─► Idle
//!  └─ everything is stored ─► Closing
//! ```
//!
//! The committer keeps the live files in memory, so a commit lists nothing and loads no snapshot. Barriers, write
//! coalescing, compaction and the stored index overlap with a commit, so their progress is kept in parts of their own.

mod attempt;
mod batcher;
mod foreign_commits;
mod index_repair;
mod interval;
mod log_polling;
mod outbox;
mod preparing;
mod progress;
mod remaps;
mod retries;
mod schema_changes;
mod shares;
mod staging;
mod state;
mod status;
pub(crate) mod stored_index;
pub(crate) mod stored_state;
mod table_state;
pub(crate) mod tracked_files;
mod trigger;
mod vector_owners;
pub(crate) mod write_coalescer;

use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::Fields;
use attempt::CommitAttempt;
use batcher::Batcher;
use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::options::{SinkConfig, Trigger};
use differential_deltalake_core::row::identity_columns::HighWaterMarks;
use differential_deltalake_core::row::wire::WireBatch;
use index_repair::IndexRepair;
use interval::merge_partition_overwrites;
use log_polling::LogPoller;
pub use outbox::CommitterEffect;
use outbox::CommitterOutbox;
use progress::CommitProgress;
use remaps::RemapTracker;
use retries::ConflictRetries;
pub use schema_changes::Announcement;
use state::CommitterState;
pub use status::{Activity, Counters};
use stored_index::{IndexPolicy, SinkPhase, StoredIndex};
use stored_state::StoredState;
use table_state::KnownTable;
use vector_owners::VectorOwners;
use write_coalescer::WriteCoalescer;

use crate::compaction::job::{JobResult, JobWork, Owners};
use crate::compaction::planner::Compactor;
use crate::log_requests::{DeleteStrategy, LogRequest};
use crate::message::RowIdCounter;
use crate::message::{
    BarrierReport, Fault, IndexRun, LiveFile, Purpose, RestoredView, StateChanges, ToCommitter, ToWriter,
};
use crate::restart::RunStart;
use crate::writer::WriterConfig;

/// The table as a run finds it, just after its claim.
pub struct Claimed {
    pub beginning: RunStart,
    pub version: u64,
    /// The live files that the stream keeps track of.
    pub files: Vec<LiveFile>,
    /// The runs of the stream's stored index that have the seed and the columns of its fingerprints.
    pub runs: Vec<IndexRun>,
    pub tombstones: Vec<WireBatch>,
    /// The dataflow's stored state. It is empty unless it is restored.
    pub state: StateChanges,
    pub deleting: DeleteStrategy,
    /// Set if the table's new files get row ids.
    pub row_ids: Option<RowIdCounter>,
    pub high_water_marks: HighWaterMarks,
    /// Whether the run's schema differs from the table's. The first commit that has rows then sets it.
    pub evolved: bool,
    /// A random number, from which the run's commit tokens are derived.
    pub seed: u64,
}

/// The state machine that commits. Call the `on_` methods with events, then [`Self::work`], and then carry out
/// [`Self::take_effects`].
pub struct Committer {
    options: Arc<SinkConfig>,
    owners: Owners,
    state: CommitterState,
    table: KnownTable,
    progress: CommitProgress,
    batcher: Batcher,
    coalescer: WriteCoalescer,
    pub(super) compactor: Compactor,
    pub(super) index: StoredIndex,
    pub(super) stored_state: StoredState,
    /// Whether the next start will probably look keys up, rather than compare or replace the whole table as this one did.
    indexes_at_exit: bool,
    phase: SinkPhase,
    remaps: RemapTracker,
    pub(super) vector_owners: VectorOwners,
    repair: IndexRepair,
    poller: LogPoller,
    conflict_retries: ConflictRetries,
    pub counters: Counters,
    outbox: CommitterOutbox,
}

impl Committer {
    /// Every `now` is a time since 1970, and must never go back.
    pub fn new(WriterConfig { layout, seed, workers, .. }: WriterConfig, claimed: Claimed, now: Duration) -> Self {
        let options = layout.options.clone();
        let table = KnownTable::new(&claimed, layout.clone());
        let mut committer = Self {
            owners: Owners { seed, workers },
            state: CommitterState::Idle,

            progress: CommitProgress::new(claimed.beginning, now),
            batcher: Batcher::new(layout, &claimed.beginning, workers),
            coalescer: WriteCoalescer::new(options.target_file_size, options.memory_share(workers) / 2, workers),
            compactor: Compactor::new(options.target_file_size, workers),
            remaps: RemapTracker::new(workers),
            vector_owners: VectorOwners::new(workers),
            repair: IndexRepair::default(),
            poller: LogPoller::new(now),
            conflict_retries: ConflictRetries::default(),
            counters: Counters::default(),
            outbox: CommitterOutbox::new(claimed.seed, workers),
            index: StoredIndex::new(IndexPolicy::new(&options, workers), workers, claimed.runs, &table.live),
            stored_state: StoredState::new(claimed.state),
            indexes_at_exit: !(claimed.beginning.reconcile
                || claimed.beginning.replace
                || (options.stores_state && options.write_mode.mirrors())),
            phase: SinkPhase::Committing,
            table,
            options,
        };
        if !(claimed.files.is_empty() && claimed.tombstones.is_empty()) {
            committer.begin_scan(claimed.files, claimed.tombstones, Purpose::Build);
        }
        committer
    }

    pub fn take_effects(&mut self) -> Vec<CommitterEffect> {
        self.outbox.take()
    }

    /// Records a finite input frontier.
    pub fn on_frontier(&mut self, frontier: i64) {
        self.batcher.trigger.on_frontier(frontier);
    }

    /// Records the columns of some rows of an epoch. It must be called before the frontier passes that epoch.
    pub fn on_columns(&mut self, epoch: i64, announcement: Announcement, fields: Fields) {
        self.batcher.schemas.announce(epoch, announcement, fields);
    }

    pub fn on_message(&mut self, worker: usize, message: ToCommitter, now: Duration) -> Result<()> {
        match message {
            ToCommitter::Report(report) => self.on_report(report),
            ToCommitter::Written(files) => {
                for file in files {
                    self.coalescer.on_written(file.id);
                    self.table.uncommitted.insert(file.id, file);
                }
            }
            ToCommitter::Remapped => self.remaps.on_applied(worker),
            ToCommitter::IndexUpdated => self.index.on_applied(worker),
            ToCommitter::RunLost(run) => self.index.on_lost(run),
            ToCommitter::JobDone(job, done) => {
                self.outbox.on_job_done(worker, job);
                self.on_done(job, *done, now)?;
            }
            ToCommitter::Closed { through, seen } => self.batcher.trigger.on_closed(worker, through, seen),
            ToCommitter::Flush { before } => self.batcher.trigger.flush(before),
            ToCommitter::RestartTogether { epoch } => self.batcher.trigger.restart_together(epoch),
            ToCommitter::Snapshot { epoch } => self.batcher.trigger.on_snapshot(epoch),
            ToCommitter::Scanned(scanned) => self.on_scanned(scanned),
        }
        Ok(())
    }

    fn on_report(&mut self, report: BarrierReport) {
        let Some(mut intervals) = self.batcher.on_report(report) else { return };
        if self.progress.check_pending {
            return self.end_check();
        }
        for interval in &mut intervals {
            interval.reads_before = self.poller.reads_requested();
            self.remaps.translate(&mut interval.changeset.dead);
        }
        let merges = self.options.replace_partitions && self.options.trigger != Trigger::Epoch;
        let unneeded = if merges { merge_partition_overwrites(&mut intervals) } else { Vec::new() };
        self.outbox.send_coalescing(self.coalescer.plan(&mut intervals, unneeded));
        self.batcher.queue.extend(intervals);
    }

    /// Ends the check of the restored view, once every writer has reported on it.
    fn end_check(&mut self) {
        let RestoredView { digest, has_rows } = self.batcher.restored;
        // Beside other sinks, one that gets no restored row need not depend on the state.
        if (has_rows || !self.options.has_other_sinks) && digest != self.stored_state.digest {
            let error = error!(Data, "the view differs from the sum of the updates that the stream has written");
            self.batcher.fault.get_or_insert(Fault { epoch: self.progress.stored, by_rule: true, error });
        }
        match &mut self.batcher.fault {
            Some(fault) => fault.error = self.progress.beginning.failed_check(&fault.error, self.options.write_mode),
            None => {
                self.progress.check_pending = false;
                self.outbox.broadcast(ToWriter::Durable { frontier: self.progress.durable, commit: None });
            }
        }
    }

    /// Handles the end of a background job. Only one that a commit needs stops the sink if it fails.
    fn on_done(&mut self, job: u64, done: Result<JobResult>, now: Duration) -> Result<()> {
        if self.is_storing_vectors(job) {
            self.on_vectors_stored(job, done?);
        } else if self.is_preparing(job) {
            self.on_prepared(job, done);
        } else if self.stored_state.is_merging(job) {
            match done {
                Ok(done) => self.stored_state.on_merged(job, done.state_run, now),
                Err(_) => self.stored_state.on_merge_failed(job, now),
            }
        } else if self.index.is_running(job) {
            self.index.on_done(job, done.ok(), now);
        } else {
            self.counters.compaction_failures += u64::from(done.is_err());
            self.compactor.on_done(job, done.ok(), now);
        }
        Ok(())
    }

    /// Does everything that is due, and returns the time at which more will be.
    pub fn work(&mut self, now: Duration) -> Result<Option<Duration>> {
        self.batcher.stamp_gathered(now);
        self.outbox.send_coalescing(self.coalescer.dispatch());
        // A report that is waiting for the other writers' reports may still name a remap's old files.
        if !self.batcher.is_gathering() {
            self.remaps.retire_applied();
        }
        if matches!(self.state, CommitterState::Closing) || !self.repair_index(now)? {
            return Ok(None);
        }
        let progress_due = self.stage_next(now)?;
        let put_due = self.put(now);
        if let Some(fault) = self.batcher.final_fault() {
            return if self.batcher.queue.is_empty() { Err(fault.error.clone()) } else { Ok(put_due) };
        }
        self.maintain_index(self.phase, now);
        self.plan_state_merges(now);
        let barrier_due = self.send_barrier(now);
        let drained = self.batcher.trigger.ended() && self.batcher.is_empty();
        // A run gets one last round of compactions, so that it leaves few files and still ends promptly.
        if !drained || self.compactor.begin_last_round() {
            self.plan_compactions(now);
        }
        if drained && self.compactor.is_idle() && self.indexes_at_exit {
            self.phase = SinkPhase::Ending;
            self.maintain_index(self.phase, now);
        }
        let is_quiet = self.state.is_idle() && self.compactor.is_idle() && !self.poller.is_reading();
        if drained && is_quiet && self.index.is_idle() && self.stored_state.is_idle() && self.progress.is_all_stored() {
            self.state = CommitterState::Closing;
            self.outbox.log(LogRequest::Close);
            return Ok(None);
        }
        let may_poll = self.state.is_idle() && self.batcher.is_empty();
        let poll_due = if may_poll { self.poller.poll(now, self.table.version, &mut self.outbox) } else { None };
        Ok([progress_due, put_due, barrier_due, poll_due, self.compactor.due(now)].into_iter().flatten().min())
    }

    /// Whether the writers keep a row index.
    fn is_indexed(&self) -> bool {
        self.options.write_mode.deletes()
    }

    /// Sends a barrier if one is due, or returns when it will be. The next interval is encoded during the previous
    /// one's put, and no sooner.
    fn send_barrier(&mut self, now: Duration) -> Option<Duration> {
        let putting = self.state.attempt().is_some_and(CommitAttempt::is_putting_interval);
        let overlap = putting && !matches!(self.options.trigger, Trigger::Every(_));
        if self.batcher.is_gathering()
            || self.batcher.queue.len() > usize::from(overlap)
            || self.index.is_behind(&self.table.live)
        {
            return None;
        }
        let sent = if !self.batcher.has_replays() {
            let due = self.batcher.trigger.due(self.progress.last_commit_at)?;
            if due > now {
                return Some(due);
            }
            self.batcher.new_barrier(now)
        } else if self.coalescer.is_idle() {
            self.batcher.next_replay()?
        } else {
            // A replay takes the writers back to its schema, so they must first store the files that have a later one.
            return None;
        };
        if self.batcher.queue.is_empty() {
            // Any file that is left was replaced or rolled back before a commit named it.
            self.table.uncommitted.clear();
        }
        self.outbox.broadcast(ToWriter::Barrier(sent.barrier.clone()));
        self.batcher.await_reports(sent, self.owners.workers, self.progress.durable);
        None
    }

    fn plan_compactions(&mut self, now: Duration) {
        if !self.options.auto_compact {
            self.table.live.touched.clear();
            return;
        }
        let Some(layout) = self.table.layout.as_ref().filter(|_| !self.progress.is_starting()) else { return };
        while let Some(tasks) = self.compactor.plan(self.outbox.next_job_id(), &mut self.table.live, now) {
            self.outbox.start_job(layout, self.is_indexed().then_some(self.owners), JobWork::Compact(tasks));
        }
    }

    fn plan_state_merges(&mut self, now: Duration) {
        // A merge decodes the state, which only the check shows to have the meaning that this run gives it.
        while !self.progress.is_starting()
            && let Some(runs) = self.stored_state.plan(self.outbox.next_job_id(), now)
        {
            self.outbox.start_job(&self.batcher.schemas.layout, None, JobWork::MergeState(runs));
        }
    }

    /// Puts new runs of the stored index to use, and starts the jobs that are due.
    fn maintain_index(&mut self, phase: SinkPhase, now: Duration) {
        // A reconciliation needs every row in memory, and rows that the first commit replaces are never looked up.
        if !self.is_indexed() || self.progress.is_starting() {
            return;
        }
        self.index.publish(&mut self.table.live, phase, &mut self.outbox);
        while let Some(work) = self.index.plan(self.outbox.next_job_id(), &self.table.live, phase, now) {
            self.outbox.start_job(&self.batcher.schemas.layout, Some(self.owners), work);
        }
    }
}
