//! An interval of epochs that waits to be committed.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use differential_deltalake_core::error::Error;
use differential_deltalake_core::row::layout::Layout;

use crate::compaction::job::JobResult;
use crate::message::{Changeset, FileId, PlannedDataFile, Stages};

/// Epochs that all writers have reported on. They begin where the previous interval ends.
pub struct Interval {
    pub upper: i64,
    pub changeset: Changeset,
    pub layout: Arc<Layout>,
    pub reconciles: bool,
    /// When its barrier was made.
    pub barrier_at: Duration,
    /// When the last writer's report had arrived.
    pub gathered_at: Option<Duration>,
    /// When its turn to be committed came.
    pub staged_at: Option<Duration>,
    /// How many reads of the log had been requested when it was gathered.
    pub reads_before: u64,
    /// Set once its copy-on-write or change-file job has ended. Only the first in the queue has such a job. The
    /// outcome outlives an abandoned attempt, unless the conflicting commit affects the job.
    pub job_outcome: Option<JobOutcome>,
}

/// How the jobs of the state `Preparing` ended.
pub enum JobOutcome {
    /// `purged` are the files that it rewrote only to keep the limit on deletion vectors.
    Done { result: Box<JobResult>, purged: Vec<FileId> },
    /// Another program may have replaced a file that the job read. So the error stops the sink only after a read of
    /// the log, later than the first `reads_before`, has not shown that.
    Failed { error: Error, reads_before: u64 },
}

impl Interval {
    pub fn new(upper: i64, changeset: Changeset, layout: Arc<Layout>, barrier_at: Duration) -> Self {
        Self {
            upper,
            changeset,
            layout,
            reconciles: false,
            barrier_at,
            gathered_at: None,
            staged_at: None,
            reads_before: 0,
            job_outcome: None,
        }
    }

    /// Where its time went, given that it was first put at `put_at` and is durable `now`.
    pub fn stages(&self, put_at: Duration, now: Duration) -> Stages {
        let gathered_at = self.gathered_at.unwrap_or(self.barrier_at);
        let staged_at = self.staged_at.unwrap_or(gathered_at);
        Stages {
            apply: gathered_at.saturating_sub(self.barrier_at),
            queue: staged_at.saturating_sub(gathered_at),
            write: put_at.saturating_sub(staged_at),
            commit: now.saturating_sub(put_at),
        }
    }
}

/// Merges epochs that each replace their partitions into one interval. Returns the files that later epochs replace.
pub fn merge_partition_overwrites(intervals: &mut Vec<Interval>) -> Vec<PlannedDataFile> {
    let Some(mut merged) = intervals.pop() else { return Vec::new() };
    let partitions = |changeset: &Changeset| {
        changeset.added.iter().map(|file| file.group.partition.clone()).collect::<BTreeSet<_>>()
    };
    let (mut overwritten, mut replaced) = (partitions(&merged.changeset), Vec::new());
    while let Some(Interval { mut changeset, .. }) = intervals.pop() {
        replaced.extend(changeset.added.extract_if(.., |file| overwritten.contains(&file.group.partition)));
        overwritten.extend(partitions(&changeset));
        merged.changeset.merge(changeset);
    }
    intervals.push(merged);
    replaced
}
