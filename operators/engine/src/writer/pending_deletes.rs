//! The rows that a writer has deleted, kept until that is durable. Only a repair reads them again.

use std::collections::{BTreeMap, HashMap, VecDeque};

use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::fingerprint::Fingerprint;
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::buffer::{Buffer, Spilled};
use crate::compaction::row_remap::Lookup;
use crate::message::{FileId, Positions};

#[derive(Serialize, Deserialize)]
pub struct PendingDelete {
    /// Of the whole row if a reconciliation deleted it, and otherwise of the key.
    pub fingerprint: Fingerprint,
    pub file: FileId,
    pub position: u32,
    pub sequence: i128,
}

/// New places for rows that the sink itself has moved.
pub enum Rename {
    /// Where each piece begins in its file.
    Fragments(HashMap<FileId, (FileId, u32)>),
    Rows(Lookup),
}

#[derive(Default)]
pub struct PendingDeletes {
    /// Those of the pass under way.
    pub fresh: Vec<PendingDelete>,
    /// By the frontier at which their part ends.
    pub in_memory: BTreeMap<i64, Vec<PendingDelete>>,
    spilled: BTreeMap<i64, Vec<Spilled<Vec<PendingDelete>>>>,
    count: usize,
    /// Not yet applied to the kills of the parts up to that frontier, since they are seldom read.
    renames: VecDeque<(i64, Rename)>,
}

impl PendingDeletes {
    /// Files the fresh kills under the part that ends at `upper`, and adds their positions to `dead`.
    pub fn settle(&mut self, upper: i64, dead: &mut Positions, buffer: &mut Buffer) -> Result<()> {
        let mut pending_deletes = std::mem::take(&mut self.fresh);
        pending_deletes.sort_unstable_by_key(|delete| (delete.file, delete.position));
        for of_file in pending_deletes.chunk_by(|a, b| a.file == b.file) {
            let positions = RoaringBitmap::from_sorted_iter(of_file.iter().map(|delete| delete.position));
            *dead.entry(of_file[0].file).or_default() |= positions.expect("a row dies once");
        }
        if pending_deletes.is_empty() {
            return Ok(());
        }
        if (self.count + pending_deletes.len()) * size_of::<PendingDelete>() > buffer.budget / 8 {
            self.spilled.entry(upper).or_default().push(buffer.spill(&pending_deletes)?);
        } else {
            self.count += pending_deletes.len();
            self.in_memory.entry(upper).or_default().append(&mut pending_deletes);
        }
        Ok(())
    }

    pub fn rename(&mut self, rename: Rename) {
        let last = self.in_memory.keys().next_back().max(self.spilled.keys().next_back());
        self.renames.extend(last.map(|last| (*last, rename)));
    }

    /// Brings them all into memory, at their latest places.
    pub fn load(&mut self) -> Result<()> {
        for (upper, spilled) in std::mem::take(&mut self.spilled) {
            for mut pending_deletes in spilled.into_iter().map(|load| load()).collect::<Result<Vec<_>>>()? {
                self.count += pending_deletes.len();
                self.in_memory.entry(upper).or_default().append(&mut pending_deletes);
            }
        }
        for (_, rename) in self.renames.drain(..) {
            for delete in self.in_memory.values_mut().flatten() {
                let renamed = match &rename {
                    Rename::Fragments(pieces) => {
                        pieces.get(&delete.file).map(|(file, first)| (*file, first + delete.position))
                    }
                    Rename::Rows(rows) => rows.get((delete.file, delete.position)),
                };
                (delete.file, delete.position) = renamed.unwrap_or((delete.file, delete.position));
            }
        }
        Ok(())
    }

    /// Removes the kills that pass `test`, and returns them.
    pub fn remove_where(&mut self, test: impl Fn(&PendingDelete) -> bool) -> Result<Vec<PendingDelete>> {
        self.load()?;
        let removed: Vec<_> = self
            .in_memory
            .values_mut()
            .flat_map(|pending_deletes| pending_deletes.extract_if(.., |delete| test(delete)))
            .collect();
        self.count -= removed.len();
        Ok(removed)
    }

    /// Forgets those before a durable frontier.
    pub fn durable(&mut self, frontier: i64) {
        self.spilled.retain(|upper, _| *upper > frontier);
        self.renames.retain(|(upper, _)| *upper > frontier);
        while let Some(part) = self.in_memory.first_entry().filter(|part| *part.key() <= frontier) {
            self.count -= part.remove().len();
        }
    }
}
