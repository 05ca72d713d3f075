//! The messages between the writers and the committer. All of them can be sent between processes.

mod barrier;
mod changeset;
mod coalescing;
mod commit;
mod data_file;
mod index_run;
mod reshuffle;
mod scan;
mod stored_state;
mod vectors;

pub use barrier::{Barrier, BarrierReport, Fault, Grouping, RestoredView};
pub use changeset::{Changeset, Offset};
pub use coalescing::{CoalesceRequest, Coalescing};
pub use commit::{Commit, Stages};
pub use data_file::{
    Clustering, ClusteringMark, DataFile, FileGroup, FileId, FragmentSize, LiveFile, PlannedDataFile, Positions,
    RowDefaults, RowIdCounter, UNCOUNTED, ZORDER_CELL_SUFFIX, all_positions,
};
pub use index_run::{
    FoundRow, IndexRun, IndexUpdate, Lookup, LookupResult, RunFile, RunId, RunShape, match_live_files,
};
pub use reshuffle::Reshuffle;
pub use scan::{Purpose, RemovedRows, RemovedRowsByFile, Scan, Scanned, ScannedRows};
use serde::{Deserialize, Serialize};
pub use stored_state::{Digest, StateChanges, StateRun, StateUpdates};
pub use vectors::{StoredVector, VectorChanges};

use crate::compaction::job::{BackgroundJob, JobResult};
use crate::compaction::row_remap::WriterRemap;
use differential_deltalake_core::error::Result;

/// A control message for a writer, from the committer or from another writer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToWriter {
    Barrier(Barrier),
    Scan(Scan),
    Coalescing(Coalescing),
    Reshuffle(Reshuffle),
    /// The new locations of rows after one of the sink's own rewrites was committed.
    Remapped(WriterRemap),
    IndexUpdate(IndexUpdate),
    /// Answered by [`ToCommitter::JobDone`].
    Job(BackgroundJob),
    /// A job with this id, and answered in the same way.
    StoreVectors(u64, VectorChanges),
    /// Rows that the recipient owns, from any writer's scan.
    Found(ScannedRows),
    /// Another writer has sent all that it found.
    ScanEnded,
    /// Undoes everything that is not durable, so that its barriers can be applied again. It lists the table's live
    /// files.
    RollBack(Vec<FileId>),
    /// Every change before `frontier` is stored.
    Durable {
        frontier: i64,
        commit: Option<Commit>,
    },
    /// The run is over, and all of it is stored.
    Finished {
        skipped: u64,
        stale: u64,
        version: u64,
    },
}

/// A control message for the committer, from a worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToCommitter {
    Report(BarrierReport),
    /// Files that a report names, or will name, are stored.
    Written(Vec<DataFile>),
    /// The sender's index includes the whole scan.
    Scanned(Scanned),
    /// The sender has applied one [`ToWriter::Remapped`], and will not name its old files again.
    Remapped,
    /// The sender has applied one [`ToWriter::IndexUpdate`], and will not read the runs that it replaced again.
    IndexUpdated,
    /// A run of the stored index is missing or damaged.
    RunLost(RunId),
    JobDone(u64, Box<Result<JobResult>>),
    /// The input has closed. This worker's program waits for the epochs before `through`, or finishes if that is
    /// `None`. `seen` is its last frontier, or its last update's epoch plus one.
    Closed {
        through: Option<i64>,
        seen: i64,
    },
    /// The epochs before this one must not wait for a timed trigger.
    Flush {
        before: i64,
    },
    /// The sink restarts together with other sinks: it skips what it holds from this epoch on, or reconciles at this
    /// epoch.
    RestartTogether {
        epoch: i64,
    },
    /// A source's snapshot has this epoch.
    Snapshot {
        epoch: i64,
    },
}
