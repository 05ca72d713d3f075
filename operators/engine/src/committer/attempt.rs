//! One attempt at a commit: the states `Staging`, `Staged`, `Putting` and `Reading`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::identity_columns::HighWaterMarks;
use differential_deltalake_core::row::wire::WireBatch;
use roaring::RoaringBitmap;

use super::Committer;
use super::interval::JobOutcome;
use super::retries::PutRetries;
use super::state::CommitterState;
use crate::compaction::job::JobResult;
use crate::compaction::row_remap::RowRemap;
use crate::log_requests::{LogEntry, LogReply, LogRequest, Proposal, PutOutcome, Staging, Token};
use crate::message::{Commit, DataFile, FileId, StateChanges, StoredVector, ToWriter};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum CommitSubject {
    /// The first queued interval.
    #[default]
    Interval,
    /// The first finished compaction.
    Compaction,
    /// Only the finished merges of the dataflow's state.
    StateMerges,
}

/// What a commit does to the table's files, besides adding those that the writers stored.
#[derive(Default)]
pub struct FileChanges {
    pub subject: CommitSubject,
    /// For each task of the compaction, whether the commit includes it.
    pub kept_tasks: Vec<bool>,
    pub vectors: BTreeMap<FileId, Arc<RoaringBitmap>>,
    pub removed: Vec<FileId>,
    pub rewritten: Vec<DataFile>,
    /// The files that stand for some of those that the writers stored.
    pub completed: BTreeMap<FileId, DataFile>,
    pub high_water_marks: HighWaterMarks,
    pub change_files: Vec<DataFile>,
    pub rows_removed: u64,
    /// None of its files was started before this time.
    pub begun: Duration,
}

pub struct CommitAttempt {
    token: Token,
    pub changes: FileChanges,
    /// The jobs that are storing its deletion vectors, and the vectors that they have stored.
    vector_jobs: BTreeSet<u64>,
    stored_vectors: BTreeMap<FileId, StoredVector>,
    /// The proposal as it was last put.
    proposal: Option<Proposal>,
    /// The bytes that the log wrote for that proposal.
    log_bytes: u64,
    /// Whether another writer's commit conflicts with it, so that it must be staged again.
    pub has_conflict: bool,
    /// When it was first put.
    pub put_at: Option<Duration>,
    retries: PutRetries,
}

impl CommitAttempt {
    pub fn is_putting_interval(&self) -> bool {
        self.proposal.is_some() && self.changes.subject == CommitSubject::Interval
    }
}

impl Committer {
    /// Goes from `Idle` to `Staging`.
    pub(super) fn begin_attempt(
        &mut self,
        mut changes: FileChanges,
        offsets: BTreeMap<String, String>,
        tombstones: Vec<WireBatch>,
        now: Duration,
    ) {
        let (token, has_epochs) = (self.outbox.new_token(), changes.subject == CommitSubject::Interval);
        let shares = self.vector_owners.share(&changes.vectors, &self.table.live);
        let vectors = if shares.is_some() { BTreeMap::new() } else { changes.vectors.clone() };
        let shares = shares.into_iter().flatten().enumerate();
        let shares = shares.filter(|(_, share)| !(share.flipped.is_empty() && share.forgotten.is_empty()));
        let vector_jobs = shares.map(|(worker, share)| self.outbox.store_vectors(worker, share)).collect();
        let now = now.as_millis() as i64;
        let interval = self.batcher.queue.front().filter(|_| has_epochs);
        let table_spec = interval.map(|interval| interval.layout.table_spec.clone());
        let state = (self.options.stores_state && changes.subject != CommitSubject::Compaction).then(|| {
            let mut added = StateChanges::default();
            if let Some(interval) = interval {
                added.merge(interval.changeset.state.clone());
                added.digest += self.progress.digest;
            }
            let (state, begun) = self.stored_state.stage(added);
            changes.begun = begun.map_or(changes.begun, |begun| begun.min(changes.begun));
            (state, interval.map_or(self.progress.stored, |interval| interval.upper))
        });
        self.outbox.log(LogRequest::Stage(Staging { token, table_spec, vectors, offsets, tombstones, state, now }));
        self.state = CommitterState::Staging(CommitAttempt {
            token,
            changes,
            vector_jobs,
            stored_vectors: BTreeMap::new(),
            proposal: None,
            log_bytes: 0,
            has_conflict: false,
            put_at: None,
            retries: PutRetries::default(),
        });
    }

    pub(super) fn is_storing_vectors(&self, job: u64) -> bool {
        self.state.attempt().is_some_and(|attempt| attempt.vector_jobs.contains(&job))
    }

    pub(super) fn on_vectors_stored(&mut self, job: u64, done: JobResult) {
        if let Some(attempt) = self.state.attempt_mut() {
            attempt.vector_jobs.remove(&job);
            attempt.stored_vectors.extend(done.vectors);
        }
    }

    /// Goes from `Staged` to `Putting` if the attempt is ready. During a backoff it returns when that ends.
    pub(super) fn put(&mut self, now: Duration) -> Option<Duration> {
        let CommitterState::Staged { attempt, due } = &self.state else { return None };
        if *due > now {
            return Some(*due);
        }
        let proposal = self.propose(attempt)?;
        let mut attempt = self.state.take_attempt()?;
        attempt.put_at.get_or_insert(now);
        attempt.proposal = Some(proposal.clone());
        self.state = CommitterState::Putting(attempt);
        self.outbox.log(LogRequest::Put(proposal));
        None
    }

    /// The next version, or `None` until all of its data files and deletion vectors are stored.
    fn propose(&self, CommitAttempt { changes, vector_jobs, stored_vectors, .. }: &CommitAttempt) -> Option<Proposal> {
        if !vector_jobs.is_empty() {
            return None;
        }
        let interval = self.batcher.queue.front().filter(|_| changes.subject == CommitSubject::Interval);
        let new_files = match interval {
            Some(interval) => self.table.stored_files(&interval.changeset)?,
            None => Vec::new(),
        };
        let new_files: Vec<_> =
            new_files.into_iter().map(|file| changes.completed.get(&file.id).unwrap_or(file)).collect();
        // A new schema waits for a commit that has rows or tombstones.
        let new_layout = interval
            .filter(|interval| interval.changeset.needs_commit() || self.progress.replace_pending)
            .map(|interval| &interval.layout)
            .filter(|new| self.table.layout.as_ref().is_none_or(|old| !Arc::ptr_eq(old, new)));
        let (version, mut row_ids) = (self.table.version + 1, self.table.row_ids);
        let with_row_ids = |file: &DataFile| DataFile {
            row_defaults: row_ids.as_mut().map(|ids| ids.assign(file.rows, version)),
            ..file.clone()
        };
        Some(Proposal {
            version,
            epochs: interval.map(|interval| self.progress.stored..interval.upper),
            table_spec: new_layout.map(|layout| layout.table_spec.clone()),
            changed: interval.and_then(|interval| interval.changeset.changed),
            rows_added: new_files.iter().map(|file| file.rows).sum(),
            rows_removed: changes.rows_removed,
            added: new_files.into_iter().chain(&changes.rewritten).map(with_row_ids).collect(),
            row_ids,
            high_water_marks: changes.high_water_marks.clone(),
            change_files: changes.change_files.clone(),
            vectors: stored_vectors.clone(),
            begun: changes.begun.as_millis() as i64,
            removed: changes.removed.clone(),
            previous_latency: self.progress.last_latency.filter(|_| interval.is_some()),
        })
    }

    /// Handles the log's reply to a request.
    pub fn on_reply(&mut self, reply: LogReply, now: Duration) -> Result<()> {
        match reply {
            LogReply::Staged(runs) => {
                self.stored_state.on_staged(runs);
                let attempt = self.state.take_attempt().expect("only an attempt is staged");
                self.state = CommitterState::Staged { attempt, due: now };
            }
            LogReply::Put(outcome, log_bytes) => self.on_put(outcome, log_bytes, now),
            LogReply::Read(entry) => self.on_read(entry.map(|entry| *entry), now)?,
            LogReply::Closed => self.outbox.broadcast(ToWriter::Finished {
                skipped: self.batcher.skipped,
                stale: self.counters.stale_updates,
                version: self.table.own_version,
            }),
        }
        Ok(())
    }

    /// Goes from `Putting` to `Idle` or `Reading`.
    fn on_put(&mut self, outcome: PutOutcome, log_bytes: u64, now: Duration) {
        let mut attempt = self.state.take_attempt().expect("only an attempt is put");
        attempt.log_bytes = log_bytes;
        match outcome {
            PutOutcome::Stored => return self.on_committed(attempt, now),
            PutOutcome::Exists => attempt.retries.on_failure(None),
            PutOutcome::Unclear(error) => {
                self.counters.commit_retries += 1;
                attempt.retries.on_failure(Some(error));
            }
        }
        self.state = CommitterState::Reading(attempt);
        self.poller.read(self.table.version, &mut self.outbox);
    }

    /// Handles a read of the log, in any state. From `Reading` it goes to `Idle`, or back to `Staged`.
    fn on_read(&mut self, entry: Option<LogEntry>, now: Duration) -> Result<()> {
        let token = entry.as_ref().and_then(|entry| entry.token);
        let is_own = self.state.attempt().is_some_and(|attempt| token == Some(attempt.token));
        self.poller.on_read(!is_own, now);
        if is_own {
            let attempt = self.state.take_attempt().expect("the token is the attempt's");
            self.on_committed(attempt, now);
            return Ok(());
        }
        if let Some(entry) = entry {
            if let Some(attempt) = self.state.attempt_mut() {
                self.counters.conflicts += 1;
                attempt.retries.on_version_taken();
            }
            self.on_foreign_commits(entry)?;
        }
        let Some(attempt) = self.state.attempt() else { return Ok(()) };
        let backoff = attempt.retries.backoff(self.table.version + 1)?;
        let attempt = self.state.take_attempt().expect("it was just seen");
        if attempt.has_conflict {
            self.conflict_retries.on_conflict(now, !self.batcher.queue.is_empty())?;
        } else {
            self.state = CommitterState::Staged { attempt, due: now + backoff };
        }
        Ok(())
    }

    fn on_committed(&mut self, attempt: CommitAttempt, now: Duration) {
        let CommitAttempt { changes, proposal, log_bytes, put_at, .. } = attempt;
        let proposal = proposal.expect("only a proposal is committed");
        self.table.apply(&proposal, changes.vectors, &self.options);
        self.poller.on_committed(now);
        self.conflict_retries.reset();
        if changes.subject != CommitSubject::Compaction {
            self.stored_state.on_committed();
        }
        self.outbox.log(LogRequest::Confirm);
        let bytes_written = log_bytes
            + proposal.added.iter().chain(&proposal.change_files).map(|file| file.size).sum::<u64>()
            + proposal.vectors.values().map(|vector| u64::from(vector.size)).sum::<u64>();
        let Some(epochs) = proposal.epochs else {
            if changes.subject == CommitSubject::Compaction {
                self.on_compaction_committed(changes.kept_tasks, bytes_written);
            }
            return;
        };
        let interval = self.batcher.queue.pop_front().expect("an attempt is of the first interval");
        self.counters.stale_updates += interval.changeset.stale_updates;
        let commit = Commit {
            version: proposal.version,
            epochs,
            rows_added: proposal.rows_added,
            rows_removed: proposal.rows_removed,
            files_added: proposal.added.len() as u64,
            bytes_written,
            elapsed: now.saturating_sub(interval.barrier_at),
            stages: interval.stages(put_at.unwrap_or(now), now),
        };
        if proposal.table_spec.is_some() {
            self.table.layout = Some(interval.layout);
        }
        self.progress.on_committed(&commit, now);
        self.outbox.broadcast(ToWriter::Durable { frontier: self.progress.durable, commit: Some(commit) });
        if let Some(JobOutcome::Done { result, .. }) = interval.job_outcome {
            for task in result.tasks {
                self.publish_remap(task.remap);
            }
        }
    }

    fn on_compaction_committed(&mut self, kept_tasks: Vec<bool>, bytes_written: u64) {
        self.counters.compactions += 1;
        self.counters.compaction_bytes += bytes_written;
        for (task, kept) in self.compactor.pop().unwrap_or_default().tasks.into_iter().zip(kept_tasks) {
            if kept {
                self.publish_remap(task.remap);
            }
        }
    }

    /// Applies the remap of a committed rewrite to the queued deletes, and sends it to the writers.
    fn publish_remap(&mut self, remap: RowRemap) {
        if self.is_indexed() {
            for interval in &mut self.batcher.queue {
                remap.translate(&mut interval.changeset.dead);
            }
            self.remaps.publish(remap, &mut self.outbox);
        }
    }
}
