//! Decides which runs the stored index has: when one is built, merged, put to use and deleted.
//!
//! A live file is either *covered* by one run, or indexed in the writers' memory. Once the files that are not covered
//! hold too many rows, jobs build runs for them. A lookup costs one read in each run that has entries near its key,
//! so runs of similar size are merged. No commit names a run, and a run that is lost is built again.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use differential_deltalake_core::options::SinkConfig;

use super::outbox::CommitterOutbox;
use super::tracked_files::TrackedFiles;
use crate::compaction::job::{JobResult, JobWork};
use crate::message::{FileId, IndexRun, IndexUpdate, LiveFile, RunFile, RunId, ToWriter, match_live_files};

/// How long no run is built or merged, after a job has failed.
const FAILURE_BACKOFF: Duration = Duration::from_secs(60);

/// The most runs that one job merges.
const MAX_MERGED_RUNS: usize = 64;

/// A job that builds a run sorts at most this many times `rows_at_once`, which bounds its temporary files.
const MAX_SORTED_PARTS: u64 = 256;

#[derive(Clone, Copy)]
pub struct IndexPolicy {
    /// Runs are built once the files that none covers have more rows than this.
    pub rows_in_memory: u64,
    /// The same for the end of a sink's run. The next start scans this many rows at most.
    pub rows_at_exit: u64,
    /// How many rows a job sorts at once.
    pub rows_at_once: u64,
    /// Runs are merged once a lookup reads this many of them.
    pub fan_in: usize,
}

impl IndexPolicy {
    /// The index in memory may take about as much as `memory_limit`, at 32 bytes a row.
    pub fn new(options: &SinkConfig, workers: usize) -> Self {
        let share = options.memory_share(workers) as u64;
        let rows_in_memory = (share / 32).saturating_mul(workers as u64);
        Self {
            rows_in_memory,
            rows_at_exit: (rows_in_memory / 16).min(1 << 20),
            rows_at_once: (share / 256).max(1),
            fan_in: 4,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SinkPhase {
    /// A scan waits for the runs that are being built.
    Indexing,
    Committing,
    /// Everything is committed.
    Ending,
}

enum IndexJob {
    /// `uncovered_rows` are those of its rows that no run covered when it began.
    Build {
        files: Vec<FileId>,
        uncovered_rows: u64,
    },
    Merge,
    Delete,
}

pub struct StoredIndex {
    pub policy: IndexPolicy,
    /// The runs that cover a live file.
    runs: BTreeMap<RunId, IndexRun>,
    lost: BTreeSet<RunId>,
    /// The runs that are stored, and that the writers do not know yet.
    ready: Vec<IndexRun>,
    running: BTreeMap<u64, IndexJob>,
    /// For each update that a writer has yet to apply, the runs that it made obsolete.
    obsolete: VecDeque<Vec<IndexRun>>,
    /// For each writer, how many of those updates it has applied.
    applied: Vec<usize>,
    /// Whether runs are being built, until few rows are left in memory.
    is_filling: bool,
    /// Whether the runs have changed since merges were last considered.
    has_changed: bool,
    resume_at: Duration,
    /// Whether a job has failed. There may be no room for temporary files, so later builds sort in memory.
    has_failed: bool,
    /// Whether a run has ever covered a file.
    pub is_used: bool,
}

impl StoredIndex {
    /// `found` are the runs in the store. They name their files by path, and those files have no ids yet.
    pub fn new(policy: IndexPolicy, workers: usize, mut found: Vec<IndexRun>, live: &TrackedFiles) -> Self {
        match_live_files(&mut found, live.all());
        Self {
            policy,
            runs: BTreeMap::new(),
            lost: BTreeSet::new(),
            ready: found,
            running: BTreeMap::new(),
            obsolete: VecDeque::new(),
            applied: vec![0; workers],
            is_filling: false,
            has_changed: false,
            resume_at: Duration::ZERO,
            has_failed: false,
            is_used: false,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.ready.is_empty() && self.obsolete.is_empty()
    }

    pub fn is_running(&self, job: u64) -> bool {
        self.running.contains_key(&job)
    }

    pub fn is_building(&self) -> bool {
        self.builds().next().is_some()
    }

    /// Whether barriers must wait for the runs that are being built. They do if memory would still be full after those.
    pub fn is_behind(&self, live: &TrackedFiles) -> bool {
        let building: u64 = self.builds().map(|(_, uncovered_rows)| uncovered_rows).sum();
        self.is_building() && live.uncovered_rows.saturating_sub(building) > self.policy.rows_in_memory
    }

    fn builds(&self) -> impl Iterator<Item = (&Vec<FileId>, u64)> {
        self.running.values().filter_map(|job| match job {
            IndexJob::Build { files, uncovered_rows } => Some((files, *uncovered_rows)),
            _ => None,
        })
    }

    pub fn on_lost(&mut self, run: RunId) {
        if self.runs.contains_key(&run) {
            self.lost.insert(run);
        }
    }

    pub fn on_applied(&mut self, worker: usize) {
        self.applied[worker] += 1;
    }

    /// Records the end of a job. `None` means that it failed.
    pub fn on_done(&mut self, job: u64, done: Option<JobResult>, now: Duration) {
        match (self.running.remove(&job), done) {
            // The next start deletes what is left.
            (Some(IndexJob::Delete), _) => {}
            (_, None) => (self.resume_at, self.has_changed, self.has_failed) = (now + FAILURE_BACKOFF, true, true),
            (_, Some(JobResult { run, lost_run, .. })) => {
                self.ready.extend(run);
                if let Some(run) = lost_run {
                    self.on_lost(run);
                }
            }
        }
    }

    /// Tells the writers of the new runs, and of the covered files that have left the table.
    pub fn publish(&mut self, live: &mut TrackedFiles, phase: SinkPhase, outbox: &mut CommitterOutbox) {
        if self.ready.is_empty() && live.removed_covered.is_empty() {
            return;
        }
        let mut added = Vec::new();
        for run in std::mem::take(&mut self.ready) {
            for own in &run.files {
                live.cover(own.file.id, run.id);
            }
            added.push(run.id);
            self.runs.insert(run.id, run);
        }
        let obsolete = self.runs.extract_if(.., |run, _| live.covered_by(*run).next().is_none());
        self.obsolete.push_back(obsolete.map(|(_, run)| run).collect());
        self.lost.retain(|run| self.runs.contains_key(run));
        let added: Vec<_> =
            added.iter().filter_map(|run| self.runs.get(run)).map(|run| as_it_is_now(run, live)).collect();
        (self.has_changed, self.is_used) = (true, self.is_used || !added.is_empty());
        outbox.broadcast(ToWriter::IndexUpdate(IndexUpdate {
            added,
            removed: std::mem::take(&mut live.removed_covered),
            is_ending: phase == SinkPhase::Ending,
        }));
    }

    /// Plans a job with this `id` and counts it as running, if one is due.
    pub fn plan(&mut self, id: u64, live: &TrackedFiles, phase: SinkPhase, now: Duration) -> Option<JobWork> {
        let (job, work) = match self.take_obsolete() {
            runs if !runs.is_empty() => (IndexJob::Delete, JobWork::DeleteRuns(runs)),
            _ if now < self.resume_at => return None,
            _ => match self.pick_files(live, phase) {
                Some(files) => {
                    let uncovered = files.iter().filter(|own| live.run_of(own.file.id).is_none());
                    let job = IndexJob::Build {
                        files: files.iter().map(|live| live.file.id).collect(),
                        uncovered_rows: uncovered.map(LiveFile::live_rows).sum(),
                    };
                    (job, JobWork::BuildRun { files, rows_at_once: self.policy.rows_at_once })
                }
                None => (IndexJob::Merge, JobWork::MergeRuns(self.pick_runs(live)?)),
            },
        };
        self.running.insert(id, job);
        Some(work)
    }

    /// The runs that no writer reads any more.
    fn take_obsolete(&mut self) -> Vec<IndexRun> {
        let count = self.applied.iter().copied().min().unwrap_or(0);
        for applied in &mut self.applied {
            *applied -= count;
        }
        self.obsolete.drain(..count).flatten().collect()
    }

    /// The files for the next run to build: those of lost runs, and then those that none covers. The workers that are not
    /// building take equal shares of them, so that there are few runs.
    fn pick_files(&mut self, live: &TrackedFiles, phase: SinkPhase) -> Option<Vec<LiveFile>> {
        let most_rows = if phase == SinkPhase::Ending { self.policy.rows_at_exit } else { self.policy.rows_in_memory };
        self.is_filling |= live.uncovered_rows > most_rows;
        let free_workers = self.applied.len().saturating_sub(self.builds().count()) as u64;
        // While commits go on, half of the cores are left to them.
        let is_waited_for = phase != SinkPhase::Committing || self.is_behind(live);
        let reserved_workers = if is_waited_for { 0 } else { self.applied.len() as u64 / 2 };
        if (!self.is_filling && self.lost.is_empty()) || free_workers <= reserved_workers {
            return None;
        }
        let busy: BTreeSet<_> = self.builds().flat_map(|(files, _)| files).collect();
        let is_free = |live: &&LiveFile| !busy.contains(&live.file.id);
        let mut files: Vec<_> = self.lost.iter().flat_map(|run| live.covered_by(*run)).filter(is_free).collect();
        if self.is_filling {
            let mut uncovered: Vec<_> =
                live.all().filter(|own| live.run_of(own.file.id).is_none()).filter(is_free).collect();
            // The smallest files stay in memory, because a compaction will soon replace them.
            uncovered.sort_by_key(|live| live.live_rows());
            let mut rows = 0;
            let left = uncovered.iter().take_while(|live| {
                rows += live.live_rows();
                rows <= self.policy.rows_at_exit / 4
            });
            let left = left.count();
            // This keeps a writer's files together. They hold only its keys, so no other writer reads their run.
            uncovered[left..].sort_by_key(|live| live.file.id);
            files.extend(uncovered.drain(left..));
        }
        let (mut rows, all) = (0, files.iter().map(|live| live.live_rows()).sum::<u64>());
        let parts = if self.has_failed { 1 } else { MAX_SORTED_PARTS };
        let share = (all / free_workers).clamp(self.policy.rows_at_once, parts * self.policy.rows_at_once);
        let fitting = files.iter().take_while(|live| {
            rows += live.live_rows();
            rows - live.live_rows() / 2 <= share
        });
        let count = fitting.count().max(1);
        self.is_filling &= count < files.len();
        Some(files.get(..count)?.iter().copied().cloned().collect())
    }

    /// The smallest runs, if a lookup reads enough of them and none is over half of the result. A run of which half is
    /// dead is merged in any case, with the smaller ones.
    fn pick_runs(&mut self, live: &TrackedFiles) -> Option<Vec<IndexRun>> {
        let is_merging = self.running.values().any(|job| matches!(job, IndexJob::Merge));
        // The runs that are being built are merged together once they are all there.
        let awaits_builds = self.is_building() && self.runs.len() < MAX_MERGED_RUNS / 2;
        if is_merging || awaits_builds || !std::mem::take(&mut self.has_changed) {
            return None;
        }
        let rows = |run: &IndexRun| live.covered_by(run.id).map(LiveFile::live_rows).sum::<u64>();
        let mut runs: Vec<_> =
            self.runs.values().filter(|run| !self.lost.contains(&run.id)).map(|run| (rows(run), run)).collect();
        runs.sort_by_key(|(rows, _)| *rows);
        runs.truncate(MAX_MERGED_RUNS);
        let last = (0..runs.len()).rfind(|last| {
            let ((rows, run), smaller) = (runs[*last], runs[..*last].iter().map(|(rows, _)| rows).sum::<u64>());
            // The runs of a first load each hold one writer's keys, so merging them would save no read.
            let reads: f64 = runs[..=*last].iter().map(|(_, run)| run.shape.share_of_keys()).sum();
            let is_worth_it = reads >= self.policy.fan_in as f64 || last + 1 == MAX_MERGED_RUNS;
            (is_worth_it && rows <= smaller) || rows < run.entries / 2
        })?;
        Some(runs[..=last].iter().map(|(_, run)| as_it_is_now(run, live)).collect())
    }
}

/// A run with only the files that it still covers, and with all their dead rows omitted.
fn as_it_is_now(run: &IndexRun, live: &TrackedFiles) -> IndexRun {
    let files = run.files.iter().filter(|own| live.run_of(own.file.id) == Some(run.id)).filter_map(|own| {
        let dead = &live.get(own.file.id)?.dead;
        let omitted = if own.omitted.is_subset(dead) { dead.clone() } else { Arc::new(&*own.omitted | &**dead) };
        Some(RunFile { omitted, ..own.clone() })
    });
    IndexRun { files: files.collect(), shape: run.shape.clone(), ..*run }
}
