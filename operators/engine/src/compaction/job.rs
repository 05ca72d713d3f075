//! Background jobs, in which a worker writes data files, change files or runs of the index for the committer.

use std::sync::Arc;

use differential_deltalake_core::row::fingerprint::Fingerprint;
use differential_deltalake_core::row::identity_columns::HighWaterMarks;
use differential_deltalake_core::row::table_spec::TableSpec;
use differential_deltalake_core::row::wire::WireBatch;
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::row_remap::RowRemap;
use crate::message::{
    DataFile, FileGroup, FileId, IndexRun, LiveFile, Positions, RunId, StateRun, StoredVector, all_positions,
};

/// Files of one group, whose live rows are to be rewritten. Together they hold fewer than 2^32 rows.
pub type RewriteTask = Vec<LiveFile>;

/// How many rows a task of several files may hold. Each row costs 28 bytes until the task's remap is applied.
pub const MAX_TASK_ROWS: u64 = 1 << 22;

/// How fingerprints are assigned to writers, so that a row remap can be divided among them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Owners {
    pub seed: u64,
    pub workers: usize,
}

/// Some rows of one commit, for a job that must read them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ChangedRows {
    pub deleted: Vec<(DataFile, RoaringBitmap)>,
    /// Deleted rows that need not be read.
    pub retracted: Vec<(FileGroup, WireBatch)>,
    pub inserted: Vec<DataFile>,
    /// The keys that both lose and gain a row. If the writers did not list them, the job has all of the commit's rows,
    /// and finds them by itself.
    pub updated: Option<Arc<Vec<Fingerprint>>>,
    /// The keys whose inserted row does not replace their deleted one.
    pub reinserted: Vec<Fingerprint>,
    pub needs_change_files: bool,
    pub high_water_marks: HighWaterMarks,
}

/// Work that the committer gives to a worker, which does it on a thread of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BackgroundJob {
    pub id: u64,
    pub table_spec: Arc<TableSpec>,
    /// `None` if the stream keeps no index.
    pub owners: Option<Owners>,
    pub work: JobWork,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum JobWork {
    /// Rewrites files, and clusters their rows as the options ask.
    Compact(Vec<RewriteTask>),
    /// Writes some of the files that an interval needs before it can delete rows.
    Prepare {
        tasks: Vec<RewriteTask>,
        changes: Option<ChangedRows>,
    },
    /// Stores a run of the index for the live rows of these files. It sorts about `rows_at_once` rows at a time.
    BuildRun {
        files: Vec<LiveFile>,
        rows_at_once: u64,
    },
    /// Stores one run with the entries of these, less the rows that they call omitted.
    MergeRuns(Vec<IndexRun>),
    DeleteRuns(Vec<IndexRun>),
    /// Stores the sum of some runs of one collection of the dataflow's state.
    MergeState(Vec<StateRun>),
    /// Stores deletion vectors in one file.
    StoreVectors(Vec<(FileId, Arc<RoaringBitmap>)>),
}

/// The result of one task: its new files, and where each row went.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rewritten {
    pub files: Vec<DataFile>,
    pub remap: RowRemap,
}

/// What committing a rewrite does to the table's files.
#[derive(Default)]
pub struct RewriteChanges {
    pub removed: Vec<FileId>,
    /// Each new file, with its rows that have been deleted since the task was planned.
    pub added: Vec<(DataFile, RoaringBitmap)>,
}

impl Rewritten {
    /// Carries over the deletes made since `task` was planned. `dead_now` gives an input's dead rows, or `None`
    /// if it has left the table: then its rows were deleted, or are in other files.
    ///
    /// Returns `None` if the rewrite is obsolete, or if it would need deletion vectors and `may_use_vectors` is false.
    pub fn carry<'a>(
        &self,
        task: &RewriteTask,
        dead_now: impl Fn(&LiveFile) -> Option<&'a RoaringBitmap>,
        may_use_vectors: bool,
    ) -> Option<RewriteChanges> {
        let (mut carried, mut dead) = (RewriteChanges::default(), Positions::new());
        for planned in task {
            let now = dead_now(planned);
            // A restore brings rows back that the rewrite left out.
            if now.is_some_and(|now| !planned.dead.is_subset(now)) {
                return None;
            }
            carried.removed.extend(now.map(|_| planned.file.id));
            dead.insert(
                planned.file.id,
                now.map_or_else(|| all_positions(planned.file.rows), |now| now - &*planned.dead),
            );
        }
        self.remap.translate(&mut dead);
        let usable = !carried.removed.is_empty() && (may_use_vectors || dead.is_empty());
        let added = self.files.iter().map(|file| (file.clone(), dead.remove(&file.id).unwrap_or_default()));
        carried.added.extend(added.filter(|(file, dead)| dead.len() < file.rows));
        usable.then_some(carried)
    }
}

/// What a job stored.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobResult {
    /// One for each task.
    pub tasks: Vec<Rewritten>,
    /// Inserted files that were written again with the values that their rows keep or get. Each has the id of the file that it
    /// stands for, and the same keys at the same positions.
    pub completed: Vec<DataFile>,
    /// The marks of the identity columns that gave out values for those.
    pub high_water_marks: HighWaterMarks,
    pub change_files: Vec<DataFile>,
    pub vectors: Vec<(FileId, StoredVector)>,
    pub run: Option<IndexRun>,
    /// The run that a merge could not read, in which case it stored none.
    pub lost_run: Option<RunId>,
    /// The result of a merge of state, unless all its updates cancelled.
    pub state_run: Option<StateRun>,
}
