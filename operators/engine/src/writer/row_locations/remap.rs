//! Applies the row remaps of the sink's own rewrites to the index, in bounded steps.

use std::collections::HashSet;

use differential_deltalake_core::row::fingerprint::Fingerprint;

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
    /// Those rows' keys, if they have further copies.
    keys_with_copies: HashSet<Fingerprint>,
}

impl RowLocations {
    pub(in crate::writer) fn queue_remap(&mut self, remap: WriterRemap) {
        self.remaps.push_back(PendingRemap { remap, done: 0, missed: Vec::new(), keys_with_copies: HashSet::new() });
    }

    pub(in crate::writer) fn has_remaps(&self) -> bool {
        !self.remaps.is_empty()
    }

    /// How many rows wait in the remaps behind the first.
    pub(in crate::writer) fn remap_backlog(&self) -> usize {
        self.remaps.iter().skip(1).map(|pending| pending.remap.rows.len()).sum()
    }

    /// Applies one step of the first remap, and returns whether that completed it.
    pub(in crate::writer) fn apply_remap_step(&mut self) -> bool {
        let Some(PendingRemap { remap, done, missed, keys_with_copies }) = self.remaps.front_mut() else {
            return false;
        };
        let end = remap.rows.len().min(*done + ROWS_PER_STEP);
        let mut keys = Vec::new();
        for rows in remap.rows[std::mem::replace(done, end)..end].chunks(PREFETCH_BATCH) {
            keys.clear();
            keys.extend(rows.iter().map(|(key, ..)| *key));
            self.index.prefetch(&keys);
            for &(key, from, to) in rows {
                match self.index.location_mut(key, 0) {
                    Some(first) if self.files.locate(*first) == remap.inputs.locate(from) => {
                        self.files.repoint(first, remap.outputs.locate(to));
                    }
                    _ => {
                        missed.push((from, to));
                        if self.index.has_copies(key) {
                            keys_with_copies.insert(key);
                        }
                    }
                }
            }
        }
        if end < remap.rows.len() {
            return false;
        }
        let missed = RemapLookup::new(remap, std::mem::take(missed));
        for key in keys_with_copies.drain() {
            for nth in 1.. {
                let Some(location) = self.index.location_mut(key, nth) else { break };
                if let Some(to) = missed.get(self.files.locate(*location)) {
                    self.files.repoint(location, to);
                }
            }
        }
        self.pending_deletes.relocate(Relocation::Rows(missed));
        self.remaps.pop_front();
        true
    }
}
