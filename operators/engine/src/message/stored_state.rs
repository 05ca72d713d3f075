//! The dataflow's state, on its way to the table and as it is stored there.
//!
//! The state is a set of named collections. Each is the sum of its *runs*, and a run is a list of sorted updates.

use arrow::array::RecordBatch;
use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::fingerprint::{Fingerprint, Fingerprinter, Zeros};
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_core::row::wire::{WireBatch, bytes_of};
use serde::{Deserialize, Serialize};

/// The consolidated updates of one collection in one epoch, on one worker. They are sorted across the batches.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StateUpdates {
    pub collection: String,
    pub batches: Vec<WireBatch>,
}

impl StateUpdates {
    pub fn bytes(&self) -> usize {
        self.batches.iter().map(|batch| bytes_of(batch)).sum()
    }
}

/// Stored updates of one collection. It is part of the stored format, so the names of its fields must not change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StateRun {
    pub collection: String,
    pub id: u64,
    pub files: u32,
    pub rows: u64,
    /// The frontier of the commit that its oldest updates came with. Runs that share it are different workers' shares.
    pub frontier: i64,
}

/// The sum of all updates that a stream has got, each as the fingerprint of its row times its diff.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Digest(pub u64, pub u64);

impl Digest {
    /// The digest of some input rows, whatever their epochs.
    pub fn of(layout: &Layout, input: &RecordBatch, diffs: &[i64]) -> Result<Self> {
        let rows = layout.conform(input, &vec![0; diffs.len()], diffs)?;
        let (mut fingerprints, mut digest) =
            (Fingerprinter::whole(&rows, 0, std::iter::repeat(Zeros::Equal)), Self::default());
        for (row, diff) in diffs.iter().enumerate() {
            let Fingerprint(first, second) = fingerprints.row(row);
            digest += Self(first.wrapping_mul(*diff as u64), second.wrapping_mul(*diff as u64));
        }
        Ok(digest)
    }
}

impl std::ops::AddAssign for Digest {
    fn add_assign(&mut self, other: Self) {
        *self = Self(self.0.wrapping_add(other.0), self.1.wrapping_add(other.1));
    }
}

/// A state, or an addition to one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StateChanges {
    pub runs: Vec<StateRun>,
    /// Updates that are too few for a file of their own. The log stores those of all workers together.
    pub updates: Vec<StateUpdates>,
    pub digest: Digest,
    /// Whether a replay has rebuilt the state. It then replaces the stored one, even if its updates have all cancelled.
    pub is_rebuilt: bool,
}

impl StateChanges {
    pub fn has_updates(&self) -> bool {
        self.is_rebuilt || !(self.runs.is_empty() && self.updates.is_empty())
    }

    pub fn merge(&mut self, other: Self) {
        self.runs.extend(other.runs);
        self.updates.extend(other.updates);
        self.digest += other.digest;
        self.is_rebuilt |= other.is_rebuilt;
    }
}
