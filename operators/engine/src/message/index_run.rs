//! The runs of the stored index, and the messages about them.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use differential_deltalake_core::row::fingerprint::Fingerprint;
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::{DataFile, FileId, LiveFile, UNCOUNTED};

/// Names a run. It is random.
pub type RunId = u64;

/// An immutable list, sorted by fingerprint, of where the rows of some data files are.
///
/// Data files never change, so an entry is true for ever. Whether its row is live is for the log to say.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct IndexRun {
    pub id: RunId,
    pub entries: u64,
    pub shape: RunShape,
    /// In the order of `first`. An entry that lies in none of them is ignored.
    pub files: Vec<RunFile>,
}

/// How a run is laid out in the store.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunShape {
    /// How many blocks each segment has.
    pub segments: Vec<u32>,
    /// Over how many of a segment's blocks its fingerprints are spread. Any further blocks hold what overflowed.
    pub home_blocks: u32,
    /// How many entries lie before each of some equal ranges of fingerprints, and last how many there are in all.
    pub ranks: Vec<u64>,
    /// The width of an entry's sequence.
    pub sequence_bytes: usize,
}

impl RunShape {
    /// The share of all keys for which a lookup must read the run, because it has entries in their range.
    pub fn share_of_keys(&self) -> f64 {
        let empty_ranges = self.ranks.windows(2).filter(|range| range[0] == range[1]).count();
        1.0 - empty_ranges as f64 / self.ranks.len().saturating_sub(1).max(1) as f64
    }
}

/// A data file that a run covers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunFile {
    pub file: DataFile,
    /// An entry has its row's number among the rows of all the run's files. This is the number of the file's first row.
    pub first: u64,
    /// The positions for which the run may have no entry, because their rows were dead.
    pub omitted: Arc<RoaringBitmap>,
}

/// Leaves each of the runs from a store with the `live` files that it can cover, under their ids. A file goes to the
/// largest such run.
pub fn match_live_files<'a>(runs: &mut [IndexRun], live: impl Iterator<Item = &'a LiveFile>) {
    let mut by_path: HashMap<_, _> = live.filter(|_| !runs.is_empty()).map(|live| (&live.file.path, live)).collect();
    runs.sort_by_key(|run| Reverse(run.entries));
    for run in runs {
        run.files.retain_mut(|RunFile { file, omitted, .. }| {
            // A restore may have brought back a row for which the run has no entry.
            let is_covered = |live: &&LiveFile| {
                (live.file.size, &live.file.group) == (file.size, &file.group)
                    && [file.rows, UNCOUNTED].contains(&live.file.rows)
                    && omitted.is_subset(&live.dead)
            };
            let Some(live) = by_path.get(&file.path).copied().filter(is_covered) else { return false };
            by_path.remove(&live.file.path);
            file.id = live.file.id;
            true
        });
    }
}

impl IndexRun {
    /// The index in `files`, and the position, of the row with this number.
    pub fn locate(&self, number: u64) -> Option<(usize, u32)> {
        let nth = self.files.partition_point(|own| own.first <= number).checked_sub(1)?;
        let position = number - self.files[nth].first;
        (position < self.files[nth].file.rows).then_some((nth, position as u32))
    }
}

/// Tells the writers which files the stored index covers from now on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct IndexUpdate {
    /// Each has only its live files, whose `omitted` includes all their dead rows. They leave any run that they were in.
    pub added: Vec<IndexRun>,
    /// The covered files that have left the table.
    pub removed: Vec<FileId>,
    /// Whether the sink is ending, so that it is not worth the time to drop the runs' rows from memory.
    pub is_ending: bool,
}

/// Asks for all the entries that some runs have for some keys.
#[derive(Debug)]
pub struct Lookup {
    /// In any order, and with repeats.
    pub keys: Vec<Fingerprint>,
    pub runs: Vec<Arc<IndexRun>>,
}

/// The answer to a [`Lookup`].
#[derive(Debug, Default)]
pub struct LookupResult {
    pub rows: Vec<FoundRow>,
    /// The runs that could not be read. Their rows were found by reading their data files.
    pub lost_runs: Vec<RunId>,
}

/// A row that a run names. It may be dead.
#[derive(Clone, Copy, Debug)]
pub struct FoundRow {
    pub key: Fingerprint,
    pub file: FileId,
    pub position: u32,
    pub sequence: i128,
}
