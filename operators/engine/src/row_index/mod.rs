//! The row index, which maps a fingerprint to the locations of its rows. Each writer indexes the keys that it owns.
//!
//! [`RowIndex`] is all that applying updates needs. It has no lookup of a single key, so that the cache misses of a
//! batch overlap. Scans, repairs and remaps use further methods of [`InMemoryIndex`].
//!
//! The rows of [`CoveredFiles`] are in the stored index. Before a pass, the writer looks the pass's keys up there, and
//! adds their live rows to the index in memory. So the rules for updates see one index.

mod covered_files;
mod in_memory;

pub use covered_files::CoveredFiles;
use differential_deltalake_core::row::fingerprint::Fingerprint;
pub use in_memory::InMemoryIndex;

/// Where a row is: a file, by the writer's own number for it, and a position in that file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RowLocation {
    pub file: u32,
    pub position: u32,
}

/// What the index holds for a fingerprint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IndexEntry {
    /// How many live rows have the fingerprint. At least one.
    pub copies: usize,
    /// The highest sequence among those rows, or zero if the stream has no sequence column.
    pub sequence: i128,
}

/// A multimap from fingerprints to the locations and sequences of live rows.
///
/// A change to one key never changes another key's entry. So a writer looks up a batch of distinct keys, and then
/// changes them one by one.
pub trait RowIndex {
    /// Sets each of `entries` to the entry of the key at the same position, or to `None` if that key has no row. The
    /// two slices have the same length.
    fn lookup(&self, keys: &[Fingerprint], entries: &mut [Option<IndexEntry>]);

    /// Adds a row. If the key already has one, this is a further copy.
    fn insert(&mut self, key: Fingerprint, location: RowLocation, sequence: i128);

    /// Gives a key's only row another location and sequence, and returns the old ones. An absent key stays absent.
    fn replace(&mut self, key: Fingerprint, location: RowLocation, sequence: i128) -> Option<(RowLocation, i128)>;

    /// Removes one of a key's rows, and returns its location and sequence.
    fn remove(&mut self, key: Fingerprint) -> Option<(RowLocation, i128)>;
}
