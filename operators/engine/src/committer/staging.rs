//! Chooses the next commit, and works out what it does to the table's files.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use differential_deltalake_core::error::{Result, bail};

use super::Committer;
use super::attempt::{CommitSubject, FileChanges};
use super::interval::{Interval, JobOutcome};

use crate::compaction::job::RewriteChanges;
use crate::compaction::vector_limit;
use crate::message::{Changeset, FileId, LiveFile, ToWriter};

impl Committer {
    /// If the committer is idle, stages a finished compaction, or else the first interval that needs a commit.
    /// Returns when a commit that holds only progress will be due.
    pub(super) fn stage_next(&mut self, now: Duration) -> Result<Option<Duration>> {
        if self.poller.is_reading() {
            return Ok(None);
        }
        // A compaction must not replace files that the first interval's job has already read.
        let is_prepared = self.batcher.queue.front().is_some_and(|interval| interval.job_outcome.is_some());
        while self.state.is_idle() && !is_prepared && !self.compactor.ready.is_empty() {
            self.stage_compaction(now);
        }
        if !self.state.is_idle() {
            return Ok(None);
        }
        self.skip_empty_intervals();
        if self.poller.is_reading() {
            return Ok(None);
        }
        if self.batcher.queue.is_empty() {
            // An interval that is being gathered will probably carry the progress with it.
            if !self.batcher.is_empty() || self.batcher.fault.is_some() {
                return Ok(None);
            } else if self.progress.is_all_stored() {
                return Ok(self.stage_state_merges(now));
            }
            let due = self.progress.progress_commit_due(self.options.trigger);
            if due > now && !self.batcher.trigger.ended() {
                return Ok(Some(due));
            }
            let layout = self.batcher.schemas.layout.clone();
            let empty = Interval::new(self.progress.durable, Changeset::default(), layout, now);
            self.batcher.queue.push_back(Interval { gathered_at: Some(now), ..empty });
        }
        self.stage_interval(now)?;
        Ok(None)
    }

    /// Stages a commit that only names the finished merges of state, or returns when one will be due.
    fn stage_state_merges(&mut self, now: Duration) -> Option<Duration> {
        let due = self.stored_state.commit_due(self.batcher.trigger.ended())?;
        if due > now {
            return Some(due);
        }
        let changes = FileChanges { subject: CommitSubject::StateMerges, begun: now, ..FileChanges::default() };
        self.begin_attempt(changes, BTreeMap::new(), Vec::new(), now);
        None
    }

    /// Advances the durable frontier over the leading intervals that need no commit.
    fn skip_empty_intervals(&mut self) {
        let durable_before = self.progress.durable;
        while let Some(next) = self.batcher.queue.front() {
            if self.progress.must_commit() || next.changeset.needs_commit() {
                break;
            }
            // Updates that change nothing in the table as it was may change it as another writer has left it.
            if next.changeset.has_updates
                && !self.poller.confirm_head(next.reads_before, self.table.version, &mut self.outbox)
            {
                break;
            }
            let mut empty = self.batcher.queue.pop_front().expect("it was just seen");
            self.progress.take_offsets(&mut empty.changeset);
            self.progress.digest += empty.changeset.state.digest;
            self.progress.durable = empty.upper;
            self.counters.stale_updates += empty.changeset.stale_updates;
            self.conflict_retries.reset();
        }
        if self.progress.durable > durable_before {
            self.outbox.broadcast(ToWriter::Durable { frontier: self.progress.durable, commit: None });
        }
    }

    /// Goes from `Idle` to `Staging` with the first interval, or to `Preparing` if that first needs a job.
    fn stage_interval(&mut self, now: Duration) -> Result<()> {
        self.batcher.queue[0].staged_at.get_or_insert(now);
        let interval = &self.batcher.queue[0];
        let prepared = match &interval.job_outcome {
            None => None,
            Some(JobOutcome::Done { result, purged }) => Some((result, purged)),
            Some(JobOutcome::Failed { error, reads_before }) => {
                let is_final = self.poller.confirm_head(*reads_before, self.table.version, &mut self.outbox);
                return if is_final { Err(error.clone()) } else { Ok(()) };
            }
        };
        let Interval { changeset, layout, .. } = interval;
        let keeps_values = layout.completes_new_rows() && !changeset.added.is_empty();
        let reads_changes = ((self.table.deleting.change_feed || keeps_values) && !changeset.dead.is_empty())
            || (keeps_values && layout.always_completes_new_rows());
        if reads_changes && self.table.stored_files(&interval.changeset).is_none() {
            return Ok(());
        }
        let (mut changes, mut to_copy) = self.plan_removals(interval);
        self.check_reconcile_keeps_rows(interval, changes.rows_removed)?;
        let purged = prepared.map_or_else(|| self.files_over_vector_limit(&changes), |(_, purged)| purged.clone());
        for id in &purged {
            let before = self.table.live.get(*id).expect("only live files are purged");
            let dead = changes.vectors.remove(id).unwrap_or_else(|| before.dead.clone());
            changes.removed.push(*id);
            to_copy.push(LiveFile { file: before.file.clone(), dead });
        }
        if let Some((result, _)) = prepared {
            changes.rewritten = result.tasks.iter().flat_map(|task| task.files.clone()).collect();
            changes.completed = result.completed.iter().map(|file| (file.id, file.clone())).collect();
            changes.high_water_marks = result.high_water_marks.clone();
            changes.change_files = result.change_files.clone();
        } else if reads_changes || !to_copy.is_empty() {
            self.begin_preparing(to_copy, purged, reads_changes);
            return Ok(());
        }
        let Interval { changeset, upper, .. } = &mut self.batcher.queue[0];
        if self.progress.replace_pending && !changes.removed.is_empty() {
            let last = changeset.changed.map_or(upper.saturating_sub(1), |(_, last)| last);
            changeset.note_change(self.progress.stored, last);
        }
        self.progress.take_offsets(changeset);
        let (offsets, tombstones) = (self.progress.offsets.clone(), changeset.tombstones.clone());
        self.begin_attempt(changes, offsets, tombstones, now);
        Ok(())
    }

    /// The files that an interval removes and the deletion vectors that it sets, and the files to copy on write.
    fn plan_removals(&self, Interval { changeset, barrier_at, .. }: &Interval) -> (FileChanges, Vec<LiveFile>) {
        let live = &self.table.live;
        let replaced: Vec<_> = if self.progress.replace_pending {
            live.all().collect()
        } else if self.options.replace_partitions {
            let partitions: BTreeSet<_> = changeset.added.iter().map(|file| &file.group.partition).collect();
            partitions.into_iter().flat_map(|partition| live.of_partition(partition)).collect()
        } else {
            Vec::new()
        };
        let mut changes = FileChanges {
            begun: if changeset.flushed_eagerly { self.progress.started_at } else { *barrier_at },
            removed: replaced.iter().map(|live| live.file.id).collect(),
            rows_removed: replaced.iter().map(|live| live.live_rows()).sum(),
            ..FileChanges::default()
        };
        let mut to_copy = Vec::new();
        for (id, deleted) in &changeset.dead {
            let before = live.get(*id).expect("rows die only in live files");
            let after = LiveFile { file: before.file.clone(), dead: Arc::new(&*before.dead | deleted) };
            changes.rows_removed += deleted.len();
            if after.live_rows() == 0 {
                changes.removed.push(*id);
            } else if self.table.deleting.by_vector {
                changes.vectors.insert(*id, after.dead);
            } else {
                changes.removed.push(*id);
                to_copy.push(after);
            }
        }
        (changes, to_copy)
    }

    /// Refuses a reconciliation that would empty the table, unless the options allow that.
    fn check_reconcile_keeps_rows(&self, interval: &Interval, rows_removed: u64) -> Result<()> {
        if interval.reconciles && !self.options.allow_empty && rows_removed > 0 && interval.changeset.added.is_empty() {
            let live: u64 = self.table.live.all().map(LiveFile::live_rows).sum();
            if live == rows_removed {
                bail!(
                    Data,
                    "`reconcile` would delete all {live} rows of the table, since the view is empty at epoch {}; \
                     set `allow_empty` if that is right, or else give the whole input, which a program must feed at or \
                     before `resume_epoch()`",
                    interval.upper - 1
                );
            }
        }
        Ok(())
    }

    /// The files to rewrite, so that a commit which sets deletion vectors leaves few enough files with one.
    fn files_over_vector_limit(&self, changes: &FileChanges) -> Vec<FileId> {
        let with_vectors = &self.table.live.with_vectors;
        let Some(limit) = self.options.max_files_with_vectors else { return Vec::new() };
        if changes.vectors.is_empty() || with_vectors.len() + changes.vectors.len() <= limit {
            return Vec::new();
        }
        let removed: BTreeSet<_> = changes.removed.iter().collect();
        let others = with_vectors.iter().filter(|id| !changes.vectors.contains_key(id) && !removed.contains(id));
        let costs = changes.vectors.keys().chain(others).filter_map(|id| {
            let live = self.table.live.get(*id)?;
            Some((live.file.bytes_without(changes.vectors.get(id).unwrap_or(&live.dead)), *id))
        });
        vector_limit::to_purge(costs.collect(), limit)
    }

    /// Stages the first finished compaction, with the deletes made since it was planned. Drops it if no task is usable.
    fn stage_compaction(&mut self, now: Duration) {
        let may_use_vectors = self.table.deleting.by_vector && self.is_indexed();
        let (live, (job, result)) = (&self.table.live, &self.compactor.ready[0]);
        let mut changes =
            FileChanges { subject: CommitSubject::Compaction, begun: job.begun, ..FileChanges::default() };
        let mut with_vectors = live.with_vectors.len();
        let limit = self.options.max_files_with_vectors.unwrap_or(usize::MAX).max(with_vectors);
        for (task, rewritten) in job.tasks.iter().zip(&result.tasks) {
            let carried = rewritten.carry(task, |planned| Some(&*live.get(planned.file.id)?.dead), may_use_vectors);
            let with_vectors_after = |RewriteChanges { removed, added }: &RewriteChanges| {
                with_vectors + added.iter().filter(|(_, dead)| !dead.is_empty()).count()
                    - removed.iter().filter(|id| live.with_vectors.contains(id)).count()
            };
            let carried = carried.filter(|carried| !job.is_cancelled && with_vectors_after(carried) <= limit);
            changes.kept_tasks.push(carried.is_some());
            let Some(carried) = carried else { continue };
            with_vectors = with_vectors_after(&carried);
            changes.removed.extend(carried.removed);
            for (file, dead) in carried.added {
                if !dead.is_empty() {
                    changes.vectors.insert(file.id, Arc::new(dead));
                }
                changes.rewritten.push(file);
            }
        }
        if changes.removed.is_empty() {
            self.compactor.pop();
        } else {
            self.begin_attempt(changes, BTreeMap::new(), Vec::new(), now);
        }
    }
}
