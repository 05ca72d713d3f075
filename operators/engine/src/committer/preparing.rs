//! The state `Preparing`, in which the workers write what an interval needs before its commit: copy-on-write files,
//! change files, and new files with the values that their rows keep from replaced rows or get from identity columns.

use std::collections::BTreeSet;
use std::sync::Arc;

use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::wire::WireBatch;
use roaring::RoaringBitmap;

use super::Committer;
use super::interval::{Interval, JobOutcome};
use super::shares::shares;
use super::state::CommitterState;
use crate::compaction::copy_on_write;
use crate::compaction::job::{ChangedRows, JobResult, JobWork, RewriteTask};
use crate::message::{FileGroup, FileId, LiveFile};

/// A job writes change files of its own, so each gets at least this many changed rows.
const MIN_CHANGED_ROWS: u64 = 1000;

/// Each job that writes change files is sent all the updated keys, so there are at most this many.
const MAX_CHANGE_JOBS: usize = 16;

pub struct Preparation {
    running: BTreeSet<u64>,
    /// What the jobs have stored so far, or the first error.
    result: Result<JobResult>,
    /// The files that are rewritten only to keep the limit on deletion vectors.
    purged: Vec<FileId>,
}

impl Committer {
    /// Starts the first interval's jobs, once a read of the log has shown that the files they will read are still live.
    pub(super) fn begin_preparing(&mut self, to_copy: Vec<LiveFile>, purged: Vec<FileId>, reads_changes: bool) {
        let Interval { layout, reads_before, .. } = &self.batcher.queue[0];
        if !self.poller.confirm_head(*reads_before, self.table.version, &mut self.outbox) {
            return;
        }
        let mut changes = if reads_changes { self.changed_rows() } else { Vec::new() };
        let tasks = copy_on_write::plan_tasks(to_copy, self.options.target_file_size);
        let count = tasks.len().min(self.owners.workers).max(changes.len());
        let tasks = shares(tasks, count, |task: &RewriteTask| task.iter().map(LiveFile::live_bytes).sum());
        let start = |tasks| {
            self.outbox.start_job(layout, Some(self.owners), JobWork::Prepare { tasks, changes: changes.pop() })
        };
        let running = tasks.into_iter().map(start).collect();
        self.state = CommitterState::Preparing(Preparation { running, result: Ok(JobResult::default()), purged });
    }

    /// The first interval's rows, in a share for each job.
    fn changed_rows(&self) -> Vec<ChangedRows> {
        let Interval { changeset, layout, reconciles, .. } = &self.batcher.queue[0];
        let file = |id: &FileId| self.table.live.get(*id).expect("rows die only in live files").file.clone();
        let rows = |(_, batch): &(FileGroup, WireBatch)| batch.num_rows() as u64;
        let dead: u64 = changeset.dead.values().map(RoaringBitmap::len).sum();
        let (deleted, retracted): (Vec<_>, _) =
            if changeset.retracted.iter().map(rows).sum::<u64>() == dead && !reconciles {
                (Vec::new(), changeset.retracted.clone())
            } else {
                (changeset.dead.iter().map(|(id, positions)| (file(id), positions.clone())).collect(), Vec::new())
            };
        let inserted: Vec<_> = self.table.stored_files(changeset).into_iter().flatten().cloned().collect();
        // A reconciliation deletes rows without knowing their keys.
        let is_listed = !layout.keyed || (layout.table_spec.change_feed && !reconciles);
        let updated = is_listed.then(|| Arc::new(changeset.updated.clone()));
        let most = ((dead / MIN_CHANGED_ROWS) as usize).min(deleted.len() + retracted.len());
        let most = if is_listed && !layout.completes_new_rows() { most } else { 1 };
        let count = most.clamp(1, self.owners.workers.min(MAX_CHANGE_JOBS));
        let deleted = shares(deleted, count, |(_, rows)| rows.len()).into_iter().zip(shares(retracted, count, rows));
        let inserted = shares(inserted, count, |file| file.rows).into_iter().rev();
        let share = |((deleted, retracted), inserted)| ChangedRows {
            deleted,
            retracted,
            inserted,
            updated: updated.clone(),
            reinserted: if layout.completes_new_rows() { changeset.reinserted.clone() } else { Vec::new() },
            needs_change_files: self.table.deleting.change_feed && dead > 0,
            high_water_marks: self.table.high_water_marks.clone(),
        };
        deleted.zip(inserted).map(share).collect()
    }

    pub(super) fn is_preparing(&self, job: u64) -> bool {
        matches!(&self.state, CommitterState::Preparing(preparation) if preparation.running.contains(&job))
    }

    /// Records the end of one job. After the last it goes from `Preparing` to `Idle`.
    pub(super) fn on_prepared(&mut self, job: u64, done: Result<JobResult>) {
        let CommitterState::Preparing(mut preparation) = std::mem::take(&mut self.state) else {
            unreachable!("the caller has checked the state")
        };
        preparation.running.remove(&job);
        preparation.result = preparation.result.and_then(|mut all| {
            let done = done?;
            all.tasks.extend(done.tasks);
            all.completed.extend(done.completed);
            all.high_water_marks.extend(done.high_water_marks);
            all.change_files.extend(done.change_files);
            Ok(all)
        });
        if !preparation.running.is_empty() {
            self.state = CommitterState::Preparing(preparation);
            return;
        }
        self.batcher.queue[0].job_outcome = Some(match preparation.result {
            Ok(result) => JobOutcome::Done { result: Box::new(result), purged: preparation.purged },
            Err(error) => JobOutcome::Failed { error, reads_before: self.poller.reads_requested() },
        });
    }
}
