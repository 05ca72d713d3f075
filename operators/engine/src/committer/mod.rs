//! The committer: one for each sink, which turns intervals and compactions into versions.
//!
//! ```text
//! Idle ─► (Revising) ─► Staging ─► Staged ─► Putting ─ stored ──────────► Idle
//!  ▲                                 ▲          │ exists, or unclear
//!  │                                 │          ▼
//!  │                                 └───── Reading ─ its own token ────► Idle
//!  └──── Repairing ◄─ foreign commits ──────────┘
//! ```
//!
//! It keeps the live files in memory, so a commit lists nothing and loads no snapshot. *Revising* is the job that
//! some tables need before rows can be deleted: copy on write, or change files.

mod attempt;
mod foreign_commits;
mod index_repair;
mod intervals;
mod log_polling;
mod schema_changes;
mod staging;
mod status;
pub(crate) mod tracked_files;
mod trigger;
pub(crate) mod write_coalescer;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use arrow::datatypes::Fields;
use attempt::CommitAttempt;
use differential_deltalake_core::error::{Error, Result};
use differential_deltalake_core::options::{SinkConfig, Trigger};
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_core::row::wire::WireBatch;
use index_repair::Repairs;
use intervals::{Intervals, SentBarrier, fold};
use log_polling::Reads;
use schema_changes::Schemas;
pub use status::{Activity, Counters};
use tracked_files::TrackedFiles;
use trigger::BarrierTrigger;
use write_coalescer::WriteCoalescer;

use crate::compaction::job::{BackgroundJob, JobResult, Owners};
use crate::compaction::planner::Compactor;
use crate::compaction::row_remap::RowRemap;
use crate::log_requests::*;
use crate::message::*;
use crate::restart::Beginning;
use crate::writer::WriterConfig;

#[derive(Debug)]
pub enum CommitterEffect {
    ToWriter(usize, ToWriter),
    ToAll(ToWriter),
    Log(LogRequest),
    /// Answered by [`Committer::on_done`].
    Job(BackgroundJob),
}

/// The table as a run finds it, just after its claim.
pub struct Claimed {
    pub beginning: Beginning,
    pub version: u64,
    /// Those that the stream keeps track of.
    pub files: Vec<LiveFile>,
    pub tombstones: Vec<WireBatch>,
    pub deleting: Deleting,
    /// Whether the run begins with other columns than the table has, which its first rows bring along.
    pub evolved: bool,
    /// Random, and the source of the run's tokens.
    pub seed: u64,
}

/// The job for the interval at the front of the queue.
struct Revision {
    job: u64,
    /// The files that it rewrites only to keep the limit on deletion vectors.
    purged: Vec<FileId>,
    outcome: Option<Result<JobResult, Failure>>,
}

/// A job's error. Another program may have replaced a file that it read, which a read of the log would show.
struct Failure {
    error: Error,
    reads_before: u64,
}

pub struct Committer {
    options: Arc<SinkConfig>,
    owners: Owners,
    barrier_trigger: BarrierTrigger,
    schemas: Schemas,
    intervals: Intervals,
    coalescer: WriteCoalescer,
    pub(super) compactor: Compactor,
    /// The last version read or written.
    version: u64,
    /// The last version written.
    own_version: u64,
    /// `None` until the table has the run's columns.
    layout: Option<Arc<Layout>>,
    deleting: Deleting,
    live: TrackedFiles,
    /// Stored files that no commit names yet.
    written: HashMap<FileId, DataFile>,
    /// Committed moves that some writer has yet to take in, oldest first.
    remap: VecDeque<RowRemap>,
    /// How many of those each writer has.
    moved: Vec<usize>,
    replace: bool,
    /// Whether the reconciliation is yet to be committed.
    reconcile: bool,
    stored: i64,
    durable: i64,
    /// The offsets recorded since `stored`, for the next commit.
    offsets: BTreeMap<String, String>,
    revision: Option<Revision>,
    attempt: Option<CommitAttempt>,
    last_token: Token,
    last_job: u64,
    /// Since when other writers have outdated every attempt, and how many those are.
    losses: Option<(Duration, u32)>,
    reads: Reads,
    repairs: Repairs,
    began: Duration,
    last_commit: Option<Duration>,
    /// The last interval's version, and how long it took.
    latency: Option<(u64, Duration)>,
    pub counters: Counters,
    closing: bool,
    effects: Vec<CommitterEffect>,
}

impl Committer {
    /// Times are since 1970, and never go back.
    pub fn new(WriterConfig { layout, seed, workers, .. }: WriterConfig, claimed: Claimed, now: Duration) -> Self {
        let (options, beginning, version) = (layout.options.clone(), claimed.beginning, claimed.version);
        let mut committer = Self {
            owners: Owners { seed, workers },
            barrier_trigger: BarrierTrigger::new(&options, &beginning, workers),
            schemas: Schemas::new(layout.clone()),
            intervals: Intervals::default(),
            coalescer: WriteCoalescer::new(options.target_file_size, options.memory_share(workers) / 2, workers),
            compactor: Compactor::new(options.target_file_size),
            options,
            version,
            own_version: version,
            layout: (!claimed.evolved).then_some(layout),
            deleting: claimed.deleting,
            live: TrackedFiles::default(),
            written: HashMap::new(),
            remap: VecDeque::new(),
            moved: vec![0; workers],
            replace: beginning.replace,
            reconcile: beginning.reconcile,
            stored: beginning.start,
            durable: beginning.start,
            offsets: BTreeMap::new(),
            revision: None,
            attempt: None,
            last_token: Token::from(claimed.seed) << 64,
            last_job: 0,
            losses: None,
            reads: Reads::new(now),
            repairs: Repairs::default(),
            began: now,
            last_commit: None,
            latency: None,
            counters: Counters::default(),
            closing: false,
            effects: Vec::new(),
        };
        claimed.files.iter().for_each(|live| committer.live.insert(live.clone()));
        if !(claimed.files.is_empty() && claimed.tombstones.is_empty()) {
            committer.scan(claimed.files, claimed.tombstones, Purpose::Build);
        }
        committer
    }

    pub fn take_effects(&mut self) -> Vec<CommitterEffect> {
        std::mem::take(&mut self.effects)
    }

    /// A finite input frontier.
    pub fn on_frontier(&mut self, frontier: i64) {
        self.barrier_trigger.on_frontier(frontier);
    }

    /// Columns that some rows of an epoch have, before the frontier passes it.
    pub fn on_columns(&mut self, epoch: i64, fields: Fields) {
        self.schemas.announce(epoch, fields);
    }

    pub fn on_message(&mut self, worker: usize, message: ToCommitter) {
        match message {
            ToCommitter::Report(report) => self.on_report(report),
            ToCommitter::Written(files) => {
                files.iter().for_each(|file| self.coalescer.on_written(file.id));
                self.written.extend(files.into_iter().map(|file| (file.id, file)));
            }
            ToCommitter::Remapped => self.moved[worker] += 1,
            ToCommitter::Closed { through, seen } => self.barrier_trigger.on_closed(worker, through, seen),
            ToCommitter::Flush { before } => self.barrier_trigger.flush(before),
            ToCommitter::RestartTogether { epoch } => self.barrier_trigger.restart_together(epoch),
            ToCommitter::Snapshot { epoch } => self.barrier_trigger.on_snapshot(epoch),
            ToCommitter::Scanned(scanned) => self.on_scanned(scanned),
        }
    }

    fn on_report(&mut self, report: BarrierReport) {
        let Some(mut intervals) = self.intervals.on_report(report) else { return };
        for interval in &mut intervals {
            interval.reads_before = self.reads.asked;
            self.remap.iter().for_each(|remap| remap.translate(&mut interval.part.dead));
        }
        let folds = self.options.replace_partitions && self.options.trigger != Trigger::Epoch;
        let unneeded = if folds { fold(&mut intervals) } else { Vec::new() };
        let placed = self.coalescer.pool(&mut intervals, unneeded);
        self.send_coalescing(placed);
        self.intervals.queue.extend(intervals);
    }

    /// The end of a job. Only a compaction may fail without stopping the sink.
    pub fn on_done(&mut self, job: u64, done: Result<JobResult>, now: Duration) {
        match &mut self.revision {
            Some(revision) if revision.job == job => {
                revision.outcome = Some(done.map_err(|error| Failure { error, reads_before: self.reads.asked }));
            }
            _ if self.compactor.is_running(job) => {
                self.counters.compaction_failures += u64::from(done.is_err());
                self.compactor.on_done(job, done.ok(), now)
            }
            // Another writer's commit has outdated it.
            _ => {}
        }
    }

    /// Does all that is due, and gives the time at which more will be.
    pub fn work(&mut self, now: Duration) -> Result<Option<Duration>> {
        let unseen = self.intervals.queue.iter_mut().rev().take_while(|interval| interval.gathered_at.is_none());
        unseen.for_each(|interval| interval.gathered_at = Some(now));
        let orders = self.coalescer.dispatch();
        self.send_coalescing(orders);
        let gathering = self.intervals.gathering();
        // A report that is waiting for the others may still name the old files.
        while !gathering && !self.moved.contains(&0) {
            self.remap.pop_front();
            self.moved.iter_mut().for_each(|moved| *moved -= 1);
        }
        if self.closing || !self.repair()? {
            return Ok(None);
        }
        let progress_due = self.advance(now)?;
        let put_due = self.put(now);
        if let Some(fault) = self.intervals.fault.as_ref().filter(|_| !gathering && self.intervals.repeats.is_empty()) {
            return if self.intervals.queue.is_empty() { Err(fault.error.clone()) } else { Ok(put_due) };
        }
        let barrier_due = self.barrier(now);
        let drained = self.barrier_trigger.ended() && self.intervals.is_empty();
        // The end of a run gets one more round, so that it leaves few files and yet does not drag on.
        if !drained || (self.compactor.is_idle() && !std::mem::replace(&mut self.compactor.winding_up, true)) {
            self.plan_compactions(now);
        }
        let is_quiet = self.compactor.is_idle() && self.attempt.is_none() && !self.reads.is_under_way;
        if drained && is_quiet && self.durable == self.stored {
            self.closing = true;
            self.log(LogRequest::Close);
            return Ok(None);
        }
        Ok([progress_due, put_due, barrier_due, self.poll(now)].into_iter().flatten().min())
    }

    fn log(&mut self, request: LogRequest) {
        self.effects.push(CommitterEffect::Log(request));
    }

    fn send_coalescing(&mut self, messages: Vec<(usize, Coalescing)>) {
        self.effects.extend(
            messages.into_iter().map(|(to, message)| CommitterEffect::ToWriter(to, ToWriter::Coalescing(message))),
        );
    }

    fn indexed(&self) -> bool {
        self.options.write_mode.deletes()
    }

    /// Cuts if that is due. The next interval is encoded while the last is put, and no sooner.
    fn barrier(&mut self, now: Duration) -> Option<Duration> {
        let putting = self.attempt.as_ref().is_some_and(CommitAttempt::is_putting_interval);
        let overlap = putting && !matches!(self.options.trigger, Trigger::Every(_));
        if self.intervals.gathering() || self.intervals.queue.len() > usize::from(overlap) {
            return None;
        }
        let made = if self.intervals.repeats.is_empty() {
            let due = self.barrier_trigger.due(self.last_commit)?;
            if due > now {
                return Some(due);
            }
            let barrier = self.barrier_trigger.barrier(&mut self.schemas, now);
            SentBarrier { barrier, layout: self.schemas.layout.clone(), barrier_at: now }
        } else {
            // The writers go back to the cut's columns, so they first store the files that have later ones.
            let mut made = self.intervals.repeats.pop_front_if(|_| self.coalescer.is_idle())?;
            made.barrier.table_spec = Some((*made.layout.table_spec).clone());
            made
        };
        if self.intervals.queue.is_empty() {
            // What is left was replaced or rolled back before any commit named it.
            self.written.clear();
        }
        self.effects.push(CommitterEffect::ToAll(ToWriter::Barrier(made.barrier.clone())));
        self.intervals.expect(made, self.owners.workers, self.durable);
        None
    }

    fn plan_compactions(&mut self, now: Duration) {
        let may = self.options.auto_compact && !self.replace && !self.reconcile;
        let Some(layout) = self.layout.clone().filter(|_| may) else {
            if !self.options.auto_compact {
                self.live.touched.clear();
            }
            return;
        };
        while let Some(tasks) = self.compactor.plan(self.last_job + 1, &mut self.live, now) {
            self.last_job += 1;
            let (id, owners) = (self.last_job, self.indexed().then_some(self.owners));
            let job = BackgroundJob { id, layout: layout.clone(), owners, tasks, compacts: true, changes: None };
            self.effects.push(CommitterEffect::Job(job));
        }
    }
}
