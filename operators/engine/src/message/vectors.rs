//! The messages by which workers store deletion vectors for the committer.

use serde::{Deserialize, Serialize};

use super::{FileId, Positions};

/// Asks a worker to store the vectors of some files that it owns.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct VectorChanges {
    /// For each vector to store, the positions in which it differs from the worker's copy.
    pub flipped: Positions,
    /// The worker's files that have left the table.
    pub forgotten: Vec<FileId>,
}

/// Where a deletion vector is stored.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct StoredVector {
    /// The UUID in the name of its file.
    pub file: u128,
    pub offset: u32,
    pub size: u32,
    pub cardinality: u64,
}
