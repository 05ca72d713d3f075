//! A writer's knowledge of where its rows are, kept true through scans, deletes and rewrites.

use std::collections::{BTreeMap, HashMap, HashSet};

use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::fingerprint::Fingerprint;

use super::buffer::Buffer;
use super::file_numbers::FileNumbers;
use super::pending_deletes::{PendingDelete, PendingDeletes, Rename};
use crate::compaction::row_remap::{Lookup, WriterRemap};
use crate::message::{FileId, Gone, Positions, Scanned, ScannedRows};
use crate::row_index::{Index, RowLocation};
use crate::write_modes::Before;

/// How many moves are taken in at a time, which is about a millisecond's work.
const REMAPS_AT_ONCE: usize = 16_384;

/// Moves that are being taken in.
pub struct PendingRemap {
    moved: WriterRemap,
    done: usize,
    /// The moves of rows that were not at their key's first place: they are deleted, or further copies.
    missed: Vec<(u32, u32)>,
    /// The keys that have further copies.
    crowded: HashSet<Fingerprint>,
}

impl PendingRemap {
    pub fn rows(&self) -> usize {
        self.moved.rows.len()
    }
}

impl From<WriterRemap> for PendingRemap {
    fn from(moved: WriterRemap) -> Self {
        Self { moved, done: 0, missed: Vec::new(), crowded: HashSet::new() }
    }
}

/// The state of a scan of files that replace others.
struct Repair {
    replaced: HashSet<FileId>,
    /// The undurable kills in replaced files, as their part and their position in its list.
    lost: HashMap<Fingerprint, Vec<(i64, usize)>>,
    /// For rows with several copies, how many places have been looked at.
    cursors: HashMap<Fingerprint, usize>,
    moved: BTreeMap<i64, Positions>,
    /// Whether a row was found that the replaced files did not hold.
    has_stray: bool,
}

/// A key's sequence when it was deleted, and the time of that.
pub type Tombstone = (i128, i64);

pub struct RowLocations {
    index: Index,
    files: FileNumbers,
    /// Until a reconciliation, the table's rows by the fingerprint of the whole row.
    unclaimed: Option<Index>,
    tombstones: HashMap<Fingerprint, Tombstone>,
    /// The keys that got a tombstone since this was last emptied, each with the one that it had.
    pub replaced_tombstones: Vec<(Fingerprint, Option<Tombstone>)>,
    /// The size at which expired tombstones are next swept.
    sweep_at: usize,
    pub pending_deletes: PendingDeletes,
    repair: Option<Repair>,
}

impl RowLocations {
    pub fn new(sequenced: bool, reconcile: bool) -> Self {
        Self {
            index: Index::new(sequenced),
            files: FileNumbers::default(),
            unclaimed: reconcile.then(|| Index::new(false)),
            tombstones: HashMap::new(),
            replaced_tombstones: Vec::new(),
            sweep_at: 1024,
            pending_deletes: PendingDeletes::default(),
            repair: None,
        }
    }

    /// Says about how many rows a scan will bring.
    pub fn expect(&mut self, rows: u64) {
        self.unclaimed.iter_mut().chain([&mut self.index]).for_each(|index| index.expect(rows));
    }

    pub fn index_size(&self) -> (u64, u64) {
        self.index.size()
    }

    pub fn warm(&self, keys: &[Fingerprint]) {
        self.index.warm(keys);
    }

    /// What the table holds for a key. Tombstones from before `horizon` have expired.
    pub fn before(&self, key: Fingerprint, horizon: i64) -> Before {
        match self.index.get(key) {
            Some(entry) => Before { copies: entry.copies, sequence: Some(entry.sequence) },
            None => {
                let tombstone = self.tombstones.get(&key).filter(|(_, deleted_at)| *deleted_at >= horizon);
                Before { copies: 0, sequence: tombstone.map(|(sequence, _)| *sequence) }
            }
        }
    }

    pub fn add(&mut self, key: Fingerprint, (file, position): (FileId, u32), sequence: i128) {
        self.index.insert(key, self.files.place(file, position), sequence);
    }

    /// Deletes one copy of a key's row.
    pub fn delete(&mut self, key: Fingerprint) {
        if let Some(old) = self.index.remove(key) {
            self.mark_deleted(key, old);
        }
    }

    /// Deletes a key's only row and adds another.
    pub fn replace(&mut self, key: Fingerprint, (file, position): (FileId, u32), sequence: i128) {
        if let Some(old) = self.index.replace(key, self.files.place(file, position), sequence) {
            self.mark_deleted(key, old);
        }
    }

    fn mark_deleted(&mut self, fingerprint: Fingerprint, (place, sequence): (RowLocation, i128)) {
        let (file, position) = self.files.release(place);
        self.pending_deletes.fresh.push(PendingDelete { fingerprint, file, position, sequence });
    }

    pub fn add_tombstone(&mut self, key: Fingerprint, sequence: i128, deleted_at: i64) {
        self.replaced_tombstones.push((key, self.tombstones.insert(key, (sequence, deleted_at))));
    }

    /// Gives a key the tombstone that [`Self::replaced_tombstones`] kept for it.
    pub fn restore_tombstone(&mut self, key: Fingerprint, tombstone: Option<Tombstone>) {
        match tombstone {
            Some(tombstone) => self.tombstones.insert(key, tombstone),
            None => self.tombstones.remove(&key),
        };
    }

    /// Forgets the key's rows in files that are not `live`.
    pub fn forget_uncommitted(&mut self, key: Fingerprint, live: &HashSet<FileId>) {
        for place in self.index.remove_where(key, |place| !live.contains(&self.files.locate(place).0)) {
            self.files.release(place);
        }
    }

    /// Undoes every delete that is not durable, of a row in a `live` file.
    pub fn undo_deletes(&mut self, live: &HashSet<FileId>) -> Result<()> {
        for delete in
            self.pending_deletes.remove_where(|_| true)?.into_iter().filter(|delete| live.contains(&delete.file))
        {
            self.add(delete.fingerprint, (delete.file, delete.position), delete.sequence);
        }
        Ok(())
    }

    /// Forgets rows that another program has deleted, and the deletes that wait on them. Gives the keys of both.
    pub fn forget(&mut self, gone: &Gone) -> Result<Vec<Fingerprint>> {
        let index = self.unclaimed.as_mut().unwrap_or(&mut self.index);
        // This runs for each row of the index, so it does not search `gone`.
        let of_number: Vec<_> = self.files.files().map(|file| gone.get(&file?)).collect();
        let is_gone = |files: &FileNumbers, place: RowLocation| {
            of_number[place.file as usize].is_some_and(|rows| rows.contains(files.locate(place).1))
        };
        let is_needed = of_number.iter().any(Option::is_some);
        let mut keys = if is_needed { index.keys_where(|place| is_gone(&self.files, place)) } else { Vec::new() };
        for key in &keys {
            for place in index.remove_where(*key, |place| is_gone(&self.files, place)) {
                self.files.release(place);
            }
        }
        let lost = self
            .pending_deletes
            .remove_where(|delete| gone.get(&delete.file).is_some_and(|rows| rows.contains(delete.position)))?;
        keys.extend(lost.iter().map(|delete| delete.fingerprint));
        Ok(keys)
    }

    /// Frees the tombstones from before `horizon`, now and then.
    pub fn sweep(&mut self, horizon: i64) {
        if self.tombstones.len() >= self.sweep_at {
            self.tombstones.retain(|_, (_, deleted_at)| *deleted_at >= horizon);
            self.sweep_at = (2 * self.tombstones.len()).max(1024);
        }
    }

    /// In a reconciliation, keeps a stored copy of `whole_row` if there is one.
    pub fn claim(&mut self, key: Fingerprint, whole_row: Fingerprint) -> bool {
        let place = self.unclaimed.as_mut().and_then(|unclaimed| unclaimed.remove(whole_row));
        place.map(|(place, _)| self.index.insert(key, place, 0)).is_some()
    }

    /// Ends a reconciliation: the rows that the view did not claim die in the part that ends at `upper`.
    pub fn delete_unclaimed(&mut self, upper: i64, dead: &mut Positions, buffer: &mut Buffer) -> Result<()> {
        for (whole_row, place) in self.unclaimed.take().into_iter().flat_map(Index::into_places) {
            self.mark_deleted(whole_row, (place, 0));
            if self.pending_deletes.fresh.len() * size_of::<PendingDelete>() > buffer.budget {
                self.pending_deletes.settle(upper, dead, buffer)?;
            }
        }
        self.pending_deletes.settle(upper, dead, buffer)
    }

    /// Takes in where pieces begin in the files that pool them.
    pub fn coalesced(&mut self, pieces: HashMap<FileId, (FileId, u32)>) {
        pieces.iter().for_each(|(piece, place)| self.files.coalesced(*piece, *place));
        self.pending_deletes.rename(Rename::Fragments(pieces));
    }

    /// Takes in some of the moves, and says whether those were the last.
    pub fn apply_remap(&mut self, PendingRemap { moved, done, missed, crowded }: &mut PendingRemap) -> bool {
        let end = moved.rows.len().min(*done + REMAPS_AT_ONCE);
        let mut eager_flush = Vec::new();
        for rows in moved.rows[std::mem::replace(done, end)..end].chunks(64) {
            eager_flush.clear();
            eager_flush.extend(rows.iter().map(|(key, ..)| *key));
            self.index.warm(&eager_flush);
            for &(key, from, to) in rows {
                match self
                    .index
                    .place_mut(key, 0)
                    .filter(|place| self.files.locate(**place) == moved.inputs.locate(from))
                {
                    Some(place) => self.files.repoint(place, moved.outputs.locate(to)),
                    None => {
                        missed.push((from, to));
                        crowded.extend(self.index.has_copies(key).then_some(key));
                    }
                }
            }
        }
        if end < moved.rows.len() {
            return false;
        }
        let missed = Lookup::new(moved, std::mem::take(missed));
        for key in crowded.drain() {
            for nth in 1.. {
                let Some(place) = self.index.place_mut(key, nth) else { break };
                missed.get(self.files.locate(*place)).into_iter().for_each(|to| self.files.repoint(place, to));
            }
        }
        self.pending_deletes.rename(Rename::Rows(missed));
        true
    }

    /// Expects the rows of `replaced` to be found again in other files.
    pub fn begin_repair(&mut self, replaced: Vec<FileId>) -> Result<()> {
        self.pending_deletes.load()?;
        let replaced: HashSet<_> = replaced.into_iter().collect();
        let mut lost = HashMap::<_, Vec<_>>::new();
        for (upper, pending_deletes) in &self.pending_deletes.in_memory {
            for (at, delete) in pending_deletes.iter().enumerate().filter(|(_, delete)| replaced.contains(&delete.file))
            {
                lost.entry(delete.fingerprint).or_default().push((*upper, at));
            }
        }
        self.repair =
            Some(Repair { replaced, lost, cursors: HashMap::new(), moved: BTreeMap::new(), has_stray: false });
        Ok(())
    }

    /// Takes in rows from a scan.
    pub fn found(&mut self, found: &ScannedRows) {
        for (row, &key) in found.keys.iter().enumerate() {
            if row % 64 == 0 {
                self.index.warm(&found.keys[row..found.keys.len().min(row + 64)]);
            }
            let sequence = found.sequences.get(row).copied().unwrap_or_default();
            let whole_row = found.whole_rows.get(row).copied().unwrap_or(key);
            let Some(file) = found.file else {
                let stored = (sequence, found.deleted_at[row]);
                self.tombstones.entry(key).and_modify(|kept| *kept = stored.max(*kept)).or_insert(stored);
                continue;
            };
            let to = (file, found.positions[row]);
            if self.repair.is_some() {
                // Of a key's several rows, a reconciliation may have kept one and deleted another.
                let placed = (whole_row != key && self.remap_delete(whole_row, to))
                    || self.move_row(key, whole_row, to)
                    || self.remap_delete(key, to);
                if let Some(repair) = &mut self.repair {
                    repair.has_stray |= !placed;
                }
            } else if let Some(unclaimed) = &mut self.unclaimed {
                unclaimed.insert(whole_row, self.files.place(to.0, to.1), 0);
            } else {
                self.add(key, to, sequence);
            }
        }
    }

    fn remap_delete(&mut self, fingerprint: Fingerprint, (file, position): (FileId, u32)) -> bool {
        let Some(repair) = &mut self.repair else { return false };
        let Some((upper, at)) = repair.lost.get_mut(&fingerprint).and_then(Vec::pop) else { return false };
        repair.moved.entry(upper).or_default().entry(file).or_default().insert(position);
        self.pending_deletes
            .in_memory
            .get_mut(&upper)
            .map(|pending_deletes| (pending_deletes[at].file, pending_deletes[at].position) = (file, position))
            .is_some()
    }

    fn move_row(&mut self, key: Fingerprint, whole_row: Fingerprint, (file, position): (FileId, u32)) -> bool {
        let Some(repair) = &mut self.repair else { return false };
        let (index, key) = self.unclaimed.as_mut().map_or((&mut self.index, key), |unclaimed| (unclaimed, whole_row));
        let mut nth = repair.cursors.get(&key).copied().unwrap_or(0);
        while let Some(place) = index.place_mut(key, nth) {
            if repair.replaced.contains(&self.files.locate(*place).0) {
                self.files.repoint(place, (file, position));
                if nth > 0 {
                    repair.cursors.insert(key, nth + 1);
                }
                return true;
            }
            nth += 1;
        }
        false
    }

    pub fn end_scan(&mut self) -> Scanned {
        let Some(repair) = self.repair.take() else { return Scanned::default() };
        let rows_left = self.files.files().flatten().any(|file| repair.replaced.contains(&file));
        let rows_differ =
            repair.has_stray || rows_left || repair.lost.values().any(|pending_deletes| !pending_deletes.is_empty());
        Scanned { moved: repair.moved, rows_differ, ..Scanned::default() }
    }
}
