//! What writers and the committer tell each other. All of it can cross processes.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use differential_deltalake_core::error::Error;
use differential_deltalake_core::row::fingerprint::Fingerprint;
use differential_deltalake_core::row::table_spec::TableSpec;
use differential_deltalake_core::row::wire::WireBatch;
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use crate::chunk::Chunk;
use crate::compaction::row_remap::WriterRemap;

/// Names a data file within one run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum FileId {
    /// One that the committer found in the log.
    Found(u64),
    /// One that a worker wrote.
    Written { worker: u32, number: u64 },
    /// One that pools what several workers or passes planned.
    Coalesced(u64),
    /// One that a job made of other files' rows.
    Rewritten { job: u64, number: u32 },
}

/// What the rows of a file have in common. Files are pooled and merged only within one group.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FileGroup {
    /// The partition columns' values, each in one spelling.
    pub partition: Vec<Option<String>>,
    /// `None` if the table has no buckets, or another program wrote the file.
    pub bucket: Option<u32>,
    /// The partition values as the log has them, if a timestamp among them has no zone. Spark reads such a value in
    /// its session's zone, so a rewrite must not spell it anew.
    pub zoneless: Option<Vec<Option<String>>>,
}

impl FileGroup {
    /// The partition values to write into the log.
    pub fn logged_partition(&self) -> &[Option<String>] {
        self.zoneless.as_ref().unwrap_or(&self.partition)
    }
}

/// Positions of rows, by file.
pub type Positions = BTreeMap<FileId, RoaringBitmap>;

/// The rows that have left the table, by file.
pub type Gone = BTreeMap<FileId, GoneRows>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum GoneRows {
    All,
    At(RoaringBitmap),
}

impl GoneRows {
    pub fn contains(&self, position: u32) -> bool {
        match self {
            Self::All => true,
            Self::At(positions) => positions.contains(position),
        }
    }
}

/// The positions of all of a file's rows.
pub fn every(rows: u64) -> RoaringBitmap {
    let mut all = RoaringBitmap::new();
    all.insert_range(0..rows as u32);
    all
}

/// A stored data file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DataFile {
    pub id: FileId,
    /// Its name in the store, below the table's folder.
    pub path: String,
    pub size: u64,
    /// The rows in the file, dead ones included.
    pub rows: u64,
    pub group: FileGroup,
    pub stats: Option<String>,
}

/// In the name of a file that is one of several cells of a Z-order.
pub const CELL_MARK: &str = ".zorder";

impl DataFile {
    /// About how large it would be without some of its rows.
    pub fn bytes_without(&self, dead: &RoaringBitmap) -> u64 {
        let live = self.rows.saturating_sub(dead.len());
        (u128::from(self.size) * u128::from(live) / u128::from(self.rows.max(1))) as u64
    }

    /// Whether merging it with others would undo a Z-order.
    pub fn is_cell(&self) -> bool {
        self.path.strip_suffix(".parquet").is_some_and(|name| name.ends_with(CELL_MARK))
    }
}

/// A data file of the table, and the positions of its dead rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LiveFile {
    pub file: DataFile,
    pub dead: Arc<RoaringBitmap>,
}

impl LiveFile {
    pub fn live_rows(&self) -> u64 {
        self.file.rows.saturating_sub(self.dead.len())
    }

    /// About how large the file would be without its dead rows.
    pub fn live_bytes(&self) -> u64 {
        self.file.bytes_without(&self.dead)
    }
}

/// A new file, before it is stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlannedDataFile {
    pub id: FileId,
    pub group: FileGroup,
    pub rows: u32,
    /// Set while its writer holds it back as a piece, to be pooled with others.
    pub piece: Option<FragmentSize>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FragmentSize {
    pub in_memory: usize,
    /// An estimate.
    pub stored: u64,
}

/// Asks for pieces to be written as one file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CoalesceRequest {
    pub file: FileId,
    pub group: FileGroup,
    /// The worker that writes it, to which the others send their pieces.
    pub by: usize,
    pub pieces: Vec<FileId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Coalescing {
    /// Where the recipient's pieces will begin, or `None` for those that are not needed.
    Placed(Vec<(FileId, Option<(FileId, u32)>)>),
    Orders(Vec<CoalesceRequest>),
    /// From another writer.
    Fragments(Vec<(FileId, Vec<WireBatch>)>),
}

/// Between writers, as they bring rows to their owners.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reshuffle {
    Rows {
        from: usize,
        chunk: Chunk,
    },
    /// Answers `Rows`.
    Taken,
    /// The sender has no more for the cut that ends at `upper`.
    Ended {
        upper: i64,
    },
}

/// Asks the writers for the updates of `[lower, upper)`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Barrier {
    pub lower: i64,
    pub upper: i64,
    pub grouping: Grouping,
    /// The frontier that the run resumed from.
    pub start: i64,
    /// Updates from this epoch up to `start` are dropped. Earlier ones are an error.
    pub skip_from: i64,
    /// Milliseconds since 1970, for tombstones.
    pub now: i64,
    /// The table's columns from this cut on, if they change.
    pub table_spec: Option<TableSpec>,
    /// The first epoch whose columns the table cannot take.
    pub fault: Option<Fault>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Grouping {
    /// One part for the whole cut.
    Whole,
    /// A part for each epoch that has updates.
    ByEpoch,
    /// One part, in which all updates count as one epoch and are the whole view.
    Reconcile,
}

/// Asks a writer to read files, and to send each row to its owner.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Scan {
    pub files: Vec<LiveFile>,
    /// Batches of stored tombstones, read like files.
    pub tombstones: Vec<WireBatch>,
    /// The live rows of all writers' files, by the log's word.
    pub rows: u64,
    /// Whether whole rows are fingerprinted, beside their keys.
    pub whole_rows: bool,
    pub purpose: Purpose,
}

/// What the rows of a scan are to the index.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum Purpose {
    /// They are its first.
    #[default]
    Build,
    /// They are the rows of these files, which another program has rewritten.
    Rewrite(Vec<FileId>),
    /// They are new, and another program has deleted those given.
    Edit(Gone),
}

/// A writer's answer to a scan.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Scanned {
    /// After a rewrite, where the rows of each undurable part's deletes have moved to.
    pub moved: BTreeMap<i64, Positions>,
    /// Whether the files of a rewrite held other rows than those that they replace.
    pub rows_differ: bool,
    /// Whether an edit is of a key that an undurable part has updates for.
    pub overlaps: bool,
    /// The files of this writer's share that the store no longer has.
    pub missing: Vec<(FileId, Error)>,
}

/// Rows that a scan found. `keys` has an element for each, and so has any other vector that is not empty.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ScannedRows {
    /// `None` for tombstones.
    pub file: Option<FileId>,
    pub keys: Vec<Fingerprint>,
    pub positions: Vec<u32>,
    pub whole_rows: Vec<Fingerprint>,
    pub sequences: Vec<i128>,
    pub deleted_at: Vec<i64>,
}

/// A source's position once an epoch is done.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offset {
    pub epoch: i64,
    pub source: String,
    pub offset: String,
}

/// What some epochs do to the table: one writer's share, or all writers' merged.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Changeset {
    /// The first and last epoch at which the rows may have changed.
    pub changed: Option<(i64, i64)>,
    pub added: Vec<PlannedDataFile>,
    pub dead: Positions,
    pub tombstones: Vec<WireBatch>,
    pub offsets: Vec<Offset>,
    /// Whether some of its files are older than its cut.
    pub flushed_eagerly: bool,
    /// Whether it has updates, even if they change nothing.
    pub has_updates: bool,
    /// The updates that lost to a higher sequence which came before them.
    pub stale_updates: u64,
}

impl Changeset {
    /// Whether it needs a commit before it is durable. Changes that cancel across epochs do: a later run
    /// that was fed them again could commit the first without the second.
    pub fn needs_commit(&self) -> bool {
        self.changed.is_some() || !self.tombstones.is_empty()
    }

    pub fn note_change(&mut self, first: i64, last: i64) {
        self.changed = Some(self.changed.map_or((first, last), |old| (old.0.min(first), old.1.max(last))));
    }

    pub fn merge(&mut self, other: Changeset) {
        other.changed.into_iter().for_each(|(first, last)| self.note_change(first, last));
        self.flushed_eagerly |= other.flushed_eagerly;
        self.has_updates |= other.has_updates;
        self.stale_updates += other.stale_updates;
        self.added.extend(other.added);
        self.tombstones.extend(other.tombstones);
        self.offsets.extend(other.offsets);
        for (file, positions) in other.dead {
            *self.dead.entry(file).or_default() |= positions;
        }
    }
}

/// An error that belongs to an epoch. The epochs before it can still be committed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    pub epoch: i64,
    /// Whether a write mode's rule found it. Other faults drop rows, which can then break the rules.
    pub by_rule: bool,
    pub error: Error,
}

impl Fault {
    /// Keeps the earlier of two faults in `slot`.
    pub fn keep_earliest(self, slot: &mut Option<Fault>) {
        if slot.as_ref().is_none_or(|kept| (self.epoch, self.by_rule) < (kept.epoch, kept.by_rule)) {
            *slot = Some(self);
        }
    }
}

/// A writer's answer to a cut.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BarrierReport {
    /// By the frontier at which each ends.
    pub parts: BTreeMap<i64, Changeset>,
    pub fault: Option<Fault>,
    /// Updates dropped as already stored.
    pub skipped: u64,
}

/// One version that a sink committed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Commit {
    /// The table's new version.
    pub version: u64,
    /// The epochs it covers. The version is the result of all updates before their end, and of no others.
    pub epochs: Range<i64>,
    /// Rows written.
    pub rows_added: u64,
    /// Rows deleted.
    pub rows_removed: u64,
    /// Data files written.
    pub files_added: u64,
    /// Bytes of data files, deletion vectors, side files and log.
    pub bytes_written: u64,
    /// From when the epochs were cut until they were durable.
    pub elapsed: Duration,
    /// What `elapsed` is made of.
    pub stages: Stages,
}

/// Where the time of a commit went, in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stages {
    /// Until the last worker had applied the updates to its index.
    pub apply: Duration,
    /// Waiting for earlier commits.
    pub queue: Duration,
    /// Until its data files, deletion vectors and side files were stored.
    pub write: Duration,
    /// Putting the version into the log, with any retries.
    pub commit: Duration,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToWriter {
    Barrier(Barrier),
    Scan(Scan),
    Coalescing(Coalescing),
    Reshuffle(Reshuffle),
    /// Rows that a committed rewrite of our own has moved.
    Remapped(WriterRemap),
    /// From another writer's scan.
    Found(ScannedRows),
    /// Another writer has sent all that it found.
    ScanEnded,
    /// Takes back all that is not durable, so that its cuts can be applied again. These are the table's files.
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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ToCommitter {
    Report(BarrierReport),
    /// Files that a report names, or will name, are stored.
    Written(Vec<DataFile>),
    /// The scan is in the index.
    Scanned(Scanned),
    /// The sender has taken in one [`ToWriter::Remapped`], and will not name its old files again.
    Remapped,
    /// The input has closed, and this worker's program waits for the epochs before `through`, or with
    /// `None` finishes. `seen` is its last frontier, or its last update's epoch plus one.
    Closed {
        through: Option<i64>,
        seen: i64,
    },
    /// The epochs before this are not to wait for a timed trigger.
    Flush {
        before: i64,
    },
    /// The sink restarts with others: it skips what it holds from this epoch on, or reconciles at it.
    RestartTogether {
        epoch: i64,
    },
    /// A source's snapshot has this epoch.
    Snapshot {
        epoch: i64,
    },
}
