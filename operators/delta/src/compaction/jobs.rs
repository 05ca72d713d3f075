//! Runs the committer's background jobs: file rewrites, other programs' values, and change files.

use std::sync::atomic::{AtomicBool, Ordering};

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_engine::compaction::job::{BackgroundJob, JobResult};
use differential_deltalake_engine::message::FileId;

use super::rewrite::Rewriter;
use crate::store::Store;

/// Writes and stores a job's files. It aborts once `stopped` is set.
pub fn run(store: &Store, job: &BackgroundJob, stopped: &AtomicBool) -> Result<JobResult> {
    let mut number = 0;
    let mut rewriter = Rewriter {
        store,
        layout: &job.layout,
        owners: job.owners,
        new_id: &mut || {
            number += 1;
            FileId::Rewritten { job: job.id, number }
        },
        on_rows: &|_| if stopped.load(Ordering::Relaxed) { bail!(Aborted, "the sink has stopped") } else { Ok(()) },
    };
    let tasks = job.tasks.iter().map(|task| rewriter.rewrite(task, job.compacts)).collect::<Result<_>>()?;
    let mut result = JobResult { tasks, ..JobResult::default() };
    if let Some(mut changes) = job.changes.clone() {
        if job.layout.keeps_others_values() {
            result.completed = rewriter.keep_others_values(&mut changes)?;
        }
        if changes.needs_change_files {
            result.change_files = rewriter.change_files(&changes)?;
        }
    }
    Ok(result)
}
