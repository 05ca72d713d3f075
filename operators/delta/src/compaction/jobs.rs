//! Runs the committer's background jobs: file rewrites, other programs' values, change files, deletion vectors and
//! the stored index.

use std::sync::atomic::{AtomicBool, Ordering};

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_engine::compaction::job::{BackgroundJob, JobResult, JobWork};
use differential_deltalake_engine::message::FileId;

use super::rewrite::Rewriter;
use crate::deletion_vectors;
use crate::stored_index::IndexFolder;

/// Writes and stores a job's files, in the store and with the layout of `index`. It aborts once `stopped` is set.
pub fn run(
    index: IndexFolder,
    BackgroundJob { id, owners, work, .. }: BackgroundJob,
    stopped: &AtomicBool,
) -> Result<JobResult> {
    let go_on = || if stopped.load(Ordering::Relaxed) { bail!(Aborted, "the sink has stopped") } else { Ok(()) };
    let (IndexFolder { store, layout, .. }, mut number, mut result) = (index, 0, JobResult::default());
    let new_id = &mut || {
        number += 1;
        FileId::Rewritten { job: id, number }
    };
    let mut rewriter = Rewriter { store, layout, owners, new_id, on_rows: &|_| go_on() };
    match work {
        JobWork::Compact(tasks) => {
            result.tasks = tasks.iter().map(|task| rewriter.rewrite(task, true)).collect::<Result<_>>()?;
        }
        JobWork::Prepare { tasks, changes } => {
            result.tasks = tasks.iter().map(|task| rewriter.rewrite(task, false)).collect::<Result<_>>()?;
            let Some(mut changes) = changes else { return Ok(result) };
            if layout.keeps_others_values() {
                result.completed = rewriter.keep_others_values(&mut changes)?;
            }
            if changes.needs_change_files {
                result.change_files = rewriter.change_files(&changes)?;
            }
        }
        JobWork::BuildRun { files, rows_at_once } => {
            result.run = Some(index.build(&files, rows_at_once, rewriter.seed(), &go_on)?)
        }
        JobWork::MergeRuns(runs) => result = index.merge(&runs, rewriter.seed(), &go_on)?,
        JobWork::StoreVectors(vectors) => {
            let packed = deletion_vectors::pack(vectors.iter().map(|(_, vector)| &**vector))?;
            if let Some((path, bytes)) = packed.file {
                store.put_fresh_now(&path, bytes)?;
            }
            result.vectors = vectors.iter().map(|(id, _)| *id).zip(packed.vectors).collect();
        }
        JobWork::DeleteRuns(runs) => index.delete(&runs)?,
    }
    Ok(result)
}
