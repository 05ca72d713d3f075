//! Runs the committer's background jobs: file rewrites, the values that new rows keep, change files, deletion vectors, the
//! stored index and merges of stored state.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_engine::compaction::job::{BackgroundJob, JobResult, JobWork, RewriteTask, Rewritten};
use differential_deltalake_engine::message::FileId;

use super::rewrite::Rewriter;
use crate::stored_index::IndexFolder;
use crate::stored_state::{StateFolder, StateFormats};
use crate::{deletion_vectors, runtime};

/// A task with fewer bytes than this spends its time waiting for the store.
const SMALL_TASK_BYTES: u64 = 1 << 20;

/// How many small tasks of a job run at once.
const SMALL_TASK_THREADS: usize = 8;

/// Rewrites tasks one after the other, or several at once if they are all small.
fn in_parallel(
    tasks: &[RewriteTask],
    rewrite: impl Fn(&RewriteTask) -> Result<Rewritten> + Sync,
) -> Result<Vec<Rewritten>> {
    let in_turn = |tasks: &[RewriteTask]| tasks.iter().map(&rewrite).collect::<Result<Vec<_>>>();
    let is_small = |task: &RewriteTask| task.iter().map(|live| live.file.size).sum::<u64>() < SMALL_TASK_BYTES;
    if tasks.len() < 2 || !tasks.iter().all(is_small) {
        return in_turn(tasks);
    }
    let shares = tasks.chunks(tasks.len().div_ceil(SMALL_TASK_THREADS)).map(|share| || in_turn(share));
    Ok(runtime::on_own_threads(shares)?.into_iter().flatten().collect())
}

/// Writes and stores a job's files, in the store and with the layout of `index`. It aborts once `stopped` is set.
pub fn run(
    index: IndexFolder,
    (state, state_formats): (StateFolder, &StateFormats),
    BackgroundJob { id, owners, work, .. }: BackgroundJob,
    stopped: &AtomicBool,
) -> Result<JobResult> {
    let go_on = || if stopped.load(Ordering::Relaxed) { bail!(Aborted, "the sink has stopped") } else { Ok(()) };
    let (IndexFolder { store, layout, .. }, files, mut result) = (index, AtomicU32::new(1), JobResult::default());
    let new_id = || FileId::Rewritten { job: id, number: files.fetch_add(1, Ordering::Relaxed) };
    let rewrite_all = |tasks: &[RewriteTask], arrange| {
        in_parallel(tasks, |task| {
            Rewriter { store, layout, owners, new_id: &mut { new_id }, on_rows: &|_| go_on() }.rewrite(task, arrange)
        })
    };
    let mut rewriter = Rewriter { store, layout, owners, new_id: &mut { new_id }, on_rows: &|_| go_on() };
    match work {
        JobWork::Compact(tasks) => result.tasks = rewrite_all(&tasks, true)?,
        JobWork::Prepare { tasks, changes } => {
            result.tasks = rewrite_all(&tasks, false)?;
            let Some(mut changes) = changes else { return Ok(result) };
            if layout.completes_new_rows() {
                result.completed = rewriter.complete_new_rows(&mut changes)?;
                result.high_water_marks.clone_from(&changes.high_water_marks);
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
        JobWork::MergeState(runs) => result.state_run = state.merge(state_formats, &runs, &go_on)?,
        JobWork::DeleteRuns(runs) => index.delete(&runs)?,
    }
    Ok(result)
}
