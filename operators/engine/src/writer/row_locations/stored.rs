//! Moves rows between the stored index and the index in memory.

use std::collections::HashSet;

use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::fingerprint::Fingerprint;

use super::{PREFETCH_BATCH, RowLocations};
use crate::message::{FoundRow, IndexUpdate, Lookup};

/// A key with more entries than this is remembered as loaded, so that each of its updates does not read them all.
const MANY_COPIES: usize = 64;

impl RowLocations {
    /// The lookup that must be answered before these keys are updated, if any.
    pub(in crate::writer) fn lookup_for<'a>(&self, keys: impl Iterator<Item = &'a Fingerprint>) -> Option<Lookup> {
        let runs = self.covered.runs();
        (!runs.is_empty()).then(|| Lookup {
            keys: keys.filter(|key| self.loaded_keys.is_empty() || !self.loaded_keys.contains(key)).copied().collect(),
            runs: runs.to_vec(),
        })
    }

    /// Adds the live ones of the rows that a lookup found to the index in memory, unless it has them.
    pub(in crate::writer) fn load(&mut self, mut found: Vec<FoundRow>) {
        found.sort_by_key(|row| row.key.1);
        for rows in found.chunk_by(|a, b| a.key == b.key).filter(|rows| rows.len() > MANY_COPIES) {
            self.loaded_keys.insert(rows[0].key);
        }
        found.retain(|row| self.covered.is_stored((row.file, row.position)));
        let (keys, mut in_memory): (Vec<_>, _) = (found.iter().map(|row| row.key).collect(), HashSet::new());
        let (mut done, mut prefetched) = (0, 0);
        for rows in found.chunk_by(|a, b| a.key == b.key) {
            if done >= prefetched {
                prefetched = keys.len().min(done + PREFETCH_BATCH);
                self.index.prefetch(&keys[done..prefetched]);
            }
            done += rows.len();
            if !in_memory.is_empty() {
                in_memory = HashSet::new();
            }
            in_memory.extend(self.index.locations(rows[0].key).map(|location| self.files.locate(location)));
            for row in rows.iter().filter(|row| !in_memory.contains(&(row.file, row.position))) {
                self.add(row.key, (row.file, row.position), row.sequence);
                self.loaded_rows += 1;
            }
        }
    }

    pub(super) fn update_covered(&mut self, update: IndexUpdate) -> Result<()> {
        let (has_new_runs, is_ending) = (!update.added.is_empty(), update.is_ending);
        self.covered.update(update);
        if has_new_runs {
            self.pending_deletes.for_each_location(|location| _ = self.covered.exclude(location))?;
            if !is_ending {
                self.evict();
            }
        }
        Ok(())
    }

    /// Drops the stored rows from memory.
    pub(super) fn evict(&mut self) {
        let by_number: Vec<_> = self.files.files().map(|file| self.covered.excluded(file?)).collect();
        if by_number.iter().any(Option::is_some) {
            self.index.retain(|location| {
                let position = self.files.locate(location).1;
                let is_stored = by_number[location.file as usize].is_some_and(|excluded| !excluded.contains(position));
                if is_stored {
                    self.files.release(location);
                }
                !is_stored
            });
            self.evictions += 1;
        }
        self.loaded_rows = 0;
        self.loaded_keys.clear();
    }
}
