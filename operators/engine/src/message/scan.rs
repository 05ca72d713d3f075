//! The messages of a scan, which builds or repairs the row index.

use std::collections::BTreeMap;

use differential_deltalake_core::error::Error;
use differential_deltalake_core::row::fingerprint::Fingerprint;
use differential_deltalake_core::row::tombstones;
use differential_deltalake_core::row::wire::WireBatch;
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::{FileId, LiveFile, Positions};

/// Asks a writer to read files, and to send each row to its owner.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Scan {
    pub files: Vec<LiveFile>,
    /// Batches of stored tombstones, which are scanned like files.
    pub tombstones: Vec<WireBatch>,
    /// How many live rows the files of all writers hold, according to the log.
    pub rows: u64,
    /// Whether whole rows are fingerprinted as well as their keys.
    pub whole_rows: bool,
    /// Whether the stored index has covered any file in this run.
    pub has_stored_rows: bool,
    pub purpose: Purpose,
}

/// What a scan does to the row index.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum Purpose {
    /// It builds the index at the start of a run.
    #[default]
    Build,
    /// It finds the new locations of the rows of these files, which another program has rewritten.
    Rewrite(Vec<FileId>),
    /// It adds rows that another program inserted, and removes the given rows, which that program deleted.
    Edit(RemovedRowsByFile),
}

/// A writer's answer to a scan.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Scanned {
    /// After a rewrite, the new positions of the pending deletes, by the upper of their changeset.
    pub remapped_deletes: BTreeMap<i64, Positions>,
    /// Whether the files of a rewrite held other rows than those that they replace.
    pub rows_differ: bool,
    /// Whether another program edited a key that has updates which are applied and not yet durable.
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

impl ScannedRows {
    pub fn of_tombstones(batch: &WireBatch) -> Self {
        let (keys, sequences, deleted_at) = tombstones::decode(batch).collect();
        Self { keys, sequences, deleted_at, ..Self::default() }
    }
}

/// The rows that have left the table, by file.
pub type RemovedRowsByFile = BTreeMap<FileId, RemovedRows>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum RemovedRows {
    All,
    At(RoaringBitmap),
}

impl RemovedRows {
    pub fn contains(&self, position: u32) -> bool {
        match self {
            Self::All => true,
            Self::At(positions) => positions.contains(position),
        }
    }
}
