//! Rollback: in `upsert`, a writer keeps its input until it is durable, so that it can apply it again.
//!
//! What an update does depends on the rows that its key has. If another program changes those rows before the update is
//! committed, every writer resets its index to the table as it is, and the committer sends its barriers again.

use std::collections::{HashSet, VecDeque};

use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::fingerprint::Fingerprint;

use super::Writer;
use super::buffer::BufferedUpdates;
use super::stored_state::StateByEpoch;
use super::tombstones::{TombstoneMap, TombstoneUndoLog};
use crate::message::{BarrierReport, FileId, Offset};

/// The input of a changeset that is not durable yet.
struct AppliedInput {
    /// The frontier at which the changeset ends.
    upper: i64,
    updates: Vec<BufferedUpdates>,
    offsets: Vec<Offset>,
    state: StateByEpoch,
    tombstone_undo_log: TombstoneUndoLog,
    /// How many evictions the index had had when it was applied.
    evictions: u64,
}

impl AppliedInput {
    fn for_each_key(&self, mut visit: impl FnMut(Fingerprint)) -> Result<()> {
        for updates in &self.updates {
            let slice = updates.clone().load()?;
            for key in &slice.chunk.keys[slice.rows] {
                visit(*key);
            }
        }
        Ok(())
    }
}

/// What a writer has applied and is not durable yet.
#[derive(Default)]
pub struct UndurableWork {
    /// The frontiers at which the reported changesets and barriers end.
    uppers: VecDeque<i64>,
    /// In `upsert`, the input of those changesets. Otherwise empty.
    inputs: VecDeque<AppliedInput>,
}

impl UndurableWork {
    pub fn changesets(&self) -> usize {
        self.uppers.len()
    }

    pub fn keep_input(
        &mut self,
        upper: i64,
        updates: Vec<BufferedUpdates>,
        (offsets, state): (Vec<Offset>, StateByEpoch),
        evictions: u64,
    ) {
        self.inputs.push_back(AppliedInput {
            upper,
            updates,
            offsets,
            state,
            tombstone_undo_log: Vec::new(),
            evictions,
        });
    }

    /// Whether some kept input was applied before the last of the index's `evictions`.
    pub fn precedes_eviction(&self, evictions: u64) -> bool {
        self.inputs.front().is_some_and(|input| input.evictions < evictions)
    }

    /// Keeps the tombstones' undo log with the input that was kept last.
    pub fn keep_tombstone_undo_log(&mut self, tombstones: &mut TombstoneMap) {
        if let Some(input) = self.inputs.back_mut() {
            input.tombstone_undo_log = tombstones.take_undo_log();
        }
    }

    /// Records the report on the barrier that ends at `upper`.
    pub fn on_reported(&mut self, report: &BarrierReport, upper: i64) {
        self.uppers.extend(report.changesets.keys().copied().filter(|end| *end < upper).chain([upper]));
    }

    pub fn on_durable(&mut self, frontier: i64) {
        while self.uppers.pop_front_if(|upper| *upper <= frontier).is_some() {}
        while self.inputs.pop_front_if(|input| input.upper <= frontier).is_some() {}
    }

    /// The keys of the kept updates.
    pub fn keys(&self) -> Result<HashSet<Fingerprint>> {
        let mut keys = HashSet::new();
        for input in &self.inputs {
            input.for_each_key(|key| {
                keys.insert(key);
            })?;
        }
        Ok(keys)
    }
}

impl Writer {
    /// Resets the index to the rows of the `live` files, and buffers the updates that are not durable again.
    pub(super) fn roll_back(&mut self, live: &HashSet<FileId>) -> Result<()> {
        self.undo_eager_inserts();
        while let Some(input) = self.undurable.inputs.pop_back() {
            input.for_each_key(|key| self.rows.forget_uncommitted(key, live))?;
            self.rows.tombstones.undo(input.tombstone_undo_log);
            self.stored_state.put_back(input.state);
            for offset in input.offsets {
                self.input.keep_offset(offset);
            }
            for updates in input.updates {
                self.buffer.put_back(updates);
            }
        }
        self.undurable.uppers.clear();
        self.rows.undo_deletes(live)
    }
}
