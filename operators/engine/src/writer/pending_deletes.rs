//! Pending deletes: the rows that a writer has deleted, kept until the delete is durable.
//!
//! Only a repair, a rollback or a new run of the stored index reads them again.

use std::collections::{BTreeMap, HashMap, VecDeque};

use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::fingerprint::Fingerprint;
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::buffer::{Buffer, Spilled};
use crate::compaction::row_remap::RemapLookup;
use crate::message::{FileId, Positions};

#[derive(Serialize, Deserialize)]
pub struct PendingDelete {
    /// The fingerprint of the whole row if a reconciliation deleted it, and otherwise that of the key.
    pub fingerprint: Fingerprint,
    pub file: FileId,
    pub position: u32,
    pub sequence: i128,
}

/// New locations for rows that the sink itself has moved.
pub enum Relocation {
    /// For each coalesced fragment, its file and its first position there.
    Fragments(HashMap<FileId, (FileId, u32)>),
    Rows(RemapLookup),
}

impl Relocation {
    fn apply(&self, (file, position): (FileId, u32)) -> (FileId, u32) {
        let moved = match self {
            Self::Fragments(fragments) => fragments.get(&file).map(|(file, first)| (*file, first + position)),
            Self::Rows(rows) => rows.get((file, position)),
        };
        moved.unwrap_or((file, position))
    }
}

#[derive(Default)]
pub struct PendingDeletes {
    /// The deletes of the pass in progress.
    pub fresh: Vec<PendingDelete>,
    /// Keyed by the frontier at which their changeset ends.
    pub in_memory: BTreeMap<i64, Vec<PendingDelete>>,
    spilled: BTreeMap<i64, Vec<Spilled<Vec<PendingDelete>>>>,
    /// How many deletes `in_memory` holds.
    count: usize,
    /// Relocations are applied lazily, because pending deletes are seldom read. Each is kept until the changesets that
    /// existed when it was made, up to the given frontier, are durable.
    relocations: VecDeque<(i64, Relocation)>,
}

impl PendingDeletes {
    /// Assigns the fresh deletes to the changeset that ends at `upper`, and adds their positions to `dead`.
    pub fn end_pass(&mut self, upper: i64, dead: &mut Positions, buffer: &mut Buffer) -> Result<()> {
        let mut deletes = std::mem::take(&mut self.fresh);
        let mut by_file = hashbrown::HashMap::<_, Vec<_>>::new();
        for delete in &deletes {
            by_file.entry(delete.file).or_default().push(delete.position);
        }
        for (file, mut positions) in by_file {
            positions.sort_unstable();
            *dead.entry(file).or_default() |= RoaringBitmap::from_sorted_iter(positions).expect("a row dies once");
        }
        if deletes.is_empty() {
            return Ok(());
        }
        if (self.count + deletes.len()) * size_of::<PendingDelete>() > buffer.budget / 8 {
            self.spilled.entry(upper).or_default().push(buffer.spill(&deletes)?);
        } else {
            self.count += deletes.len();
            self.in_memory.entry(upper).or_default().append(&mut deletes);
        }
        Ok(())
    }

    pub fn relocate(&mut self, relocation: Relocation) {
        let last = self.in_memory.keys().next_back().max(self.spilled.keys().next_back());
        if let Some(last) = last {
            self.relocations.push_back((*last, relocation));
        }
    }

    /// Loads all pending deletes into memory, with their current locations.
    pub fn load(&mut self) -> Result<()> {
        for (upper, spilled) in std::mem::take(&mut self.spilled) {
            for mut deletes in spilled.into_iter().map(|load| load()).collect::<Result<Vec<_>>>()? {
                self.count += deletes.len();
                self.in_memory.entry(upper).or_default().append(&mut deletes);
            }
        }
        for (_, relocation) in self.relocations.drain(..) {
            for delete in self.in_memory.values_mut().flatten() {
                (delete.file, delete.position) = relocation.apply((delete.file, delete.position));
            }
        }
        Ok(())
    }

    /// Delivers the current location of each pending delete. Those that are spilled stay so.
    pub fn for_each_location(&self, mut deliver: impl FnMut((FileId, u32))) -> Result<()> {
        let mut deliver_all = |deletes: &[PendingDelete]| {
            for delete in deletes {
                let relocations = self.relocations.iter().map(|(_, relocation)| relocation);
                deliver(relocations.fold((delete.file, delete.position), |at, relocation| relocation.apply(at)));
            }
        };
        self.in_memory.values().for_each(|deletes| deliver_all(deletes));
        self.spilled.values().flatten().try_for_each(|load| load().map(|deletes| deliver_all(&deletes)))
    }

    /// Removes the deletes that pass `test`, and returns them.
    pub fn remove_where(&mut self, test: impl Fn(&PendingDelete) -> bool) -> Result<Vec<PendingDelete>> {
        self.load()?;
        let removed: Vec<_> =
            self.in_memory.values_mut().flat_map(|deletes| deletes.extract_if(.., |delete| test(delete))).collect();
        self.count -= removed.len();
        Ok(removed)
    }

    /// Forgets the deletes before a durable frontier.
    pub fn on_durable(&mut self, frontier: i64) {
        self.spilled.retain(|upper, _| *upper > frontier);
        self.relocations.retain(|(upper, _)| *upper > frontier);
        while let Some(changeset) = self.in_memory.first_entry().filter(|changeset| *changeset.key() <= frontier) {
            self.count -= changeset.remove().len();
        }
    }
}
