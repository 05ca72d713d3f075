//! In `upsert`, a writer keeps what it has applied until that is durable, so that it can be applied again.
//!
//! What an update does depends on the rows that its key has. If another program changes those before the update is
//! committed, every writer takes its index back to the table as it is, and the committer repeats its cuts.

use std::collections::HashSet;

use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::fingerprint::Fingerprint;

use super::Writer;
use super::buffer::BufferedUpdates;
use super::row_locations::Tombstone;
use crate::message::{FileId, Offset};

/// The input of a part that is not durable yet.
pub struct Applied {
    /// The frontier at which the part ends.
    pub upper: i64,
    pub updates: Vec<BufferedUpdates>,
    pub offsets: Vec<Offset>,
    pub replaced_tombstones: Vec<(Fingerprint, Option<Tombstone>)>,
}

impl Applied {
    fn for_each_key(&self, mut visit: impl FnMut(Fingerprint)) -> Result<()> {
        for held in &self.updates {
            let piece = held.clone().load()?;
            piece.chunk.keys[piece.rows].iter().copied().for_each(&mut visit);
        }
        Ok(())
    }
}

impl Writer {
    /// The keys that have updates which are applied and not durable.
    pub(super) fn undurable_keys(&self) -> Result<HashSet<Fingerprint>> {
        let mut keys = HashSet::new();
        for applied in &self.applied {
            applied.for_each_key(|key| _ = keys.insert(key))?;
        }
        Ok(keys)
    }

    /// Makes the index that of the `live` files, and buffers again the updates that are not durable.
    pub(super) fn roll_back(&mut self, live: &HashSet<FileId>) -> Result<()> {
        while let Some(applied) = self.applied.pop_back() {
            applied.for_each_key(|key| self.rows.forget_uncommitted(key, live))?;
            for (key, tombstone) in applied.replaced_tombstones.into_iter().rev() {
                self.rows.restore_tombstone(key, tombstone);
            }
            for offset in applied.offsets {
                self.offsets.entry(offset.epoch).or_default().push(offset);
            }
            for held in applied.updates {
                self.buffer.put_back(held);
            }
        }
        self.undurable.clear();
        self.rows.undo_deletes(live)
    }
}
