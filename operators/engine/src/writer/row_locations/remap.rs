//! Applies the row remaps of the sink's own rewrites to the index, in bounded steps.
//!
//! No run covers a new file, so a row that was only in the stored index comes into memory.

use std::collections::HashSet;

use super::{PREFETCH_BATCH, RowLocations};
use crate::compaction::row_remap::{RemapLookup, WriterRemap};
use crate::writer::pending_deletes::Relocation;

/// How many rows are remapped in one step, which is about a millisecond's work.
const ROWS_PER_STEP: usize = 16_384;

/// A remap, and how far it has been applied.
pub struct PendingRemap {
    remap: WriterRemap,
    done: usize,
    /// The old and new numbers of rows that were not at their key's first location: deleted rows, or further copies.
    missed: Vec<(u32, u32)>,
    /// Those of them whose key has further copies, as indices into the remap.
    with_copies: Vec<usize>,
}

impl PendingRemap {
    pub fn new(remap: WriterRemap) -> Self {
        Self { remap, done: 0, missed: Vec::new(), with_copies: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.remap.rows.len()
    }
}

impl RowLocations {
    /// Applies one step of a remap, and returns it unless that completed it.
    pub(super) fn apply_remap_step(&mut self, mut pending: PendingRemap) -> Option<PendingRemap> {
        let PendingRemap { remap, done, missed, with_copies } = &mut pending;
        let end = remap.rows.len().min(*done + ROWS_PER_STEP);
        let mut keys = Vec::new();
        for rows in remap.rows[*done..end].chunks(PREFETCH_BATCH) {
            keys.clear();
            keys.extend(rows.iter().map(|(key, ..)| *key));
            self.index.prefetch(&keys);
            for (&(key, from, to), nth) in rows.iter().zip(*done..) {
                let old = remap.inputs.locate(from);
                if let Some(first) = self.index.location_mut(key, 0).filter(|first| self.files.locate(**first) == old) {
                    self.files.repoint(first, remap.outputs.locate(to));
                    self.covered.exclude(old);
                } else if self.index.has_copies(key) {
                    missed.push((from, to));
                    with_copies.push(nth);
                } else if !self.load_moved_row(remap, nth) {
                    missed.push((from, to));
                }
            }
            *done += rows.len();
        }
        if end < remap.rows.len() {
            return Some(pending);
        }
        let missed = RemapLookup::new(remap, std::mem::take(missed));
        for key in with_copies.iter().map(|nth| remap.rows[*nth].0).collect::<HashSet<_>>() {
            for nth in 0.. {
                let Some(location) = self.index.location_mut(key, nth) else { break };
                let old = self.files.locate(*location);
                if let Some(to) = missed.get(old) {
                    self.files.repoint(location, to);
                    self.covered.exclude(old);
                }
            }
        }
        for nth in with_copies {
            self.load_moved_row(remap, *nth);
        }
        self.pending_deletes.relocate(Relocation::Rows(missed));
        None
    }

    /// Adds a row that is not in memory at its new location, if it is stored at its old one. Returns whether it was.
    fn load_moved_row(&mut self, remap: &WriterRemap, nth: usize) -> bool {
        let (key, from, to) = remap.rows[nth];
        let is_stored = self.covered.exclude(remap.inputs.locate(from));
        if is_stored {
            self.add(key, remap.outputs.locate(to), remap.sequences.get(nth).copied().unwrap_or_default());
        }
        is_stored
    }
}
