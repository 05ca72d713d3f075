//! Builds the index from a scan, and repairs it after another program has rewritten files or edited rows.

use std::collections::{BTreeMap, HashMap, HashSet};

use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::fingerprint::Fingerprint;

use super::{PREFETCH_BATCH, RowLocations};
use crate::message::{FileId, Positions, RemovedRows, RemovedRowsByFile, Scanned, ScannedRows};
use crate::row_index::{RowIndex, RowLocation};
use crate::writer::file_numbers::FileNumbers;

/// The state of a scan of files that replace others.
#[derive(Default)]
pub struct RewriteRepair {
    replaced: HashSet<FileId>,
    /// The pending deletes in replaced files whose rows have not been found again. Each is given as the upper of its
    /// changeset and its index in that changeset's list.
    lost_deletes: HashMap<Fingerprint, Vec<(i64, usize)>>,
    /// For keys with several copies, how many locations have been examined.
    cursors: HashMap<Fingerprint, usize>,
    remapped_deletes: BTreeMap<i64, Positions>,
    /// Whether a row was found that the replaced files did not hold.
    has_unknown_row: bool,
    /// Whether the replaced files may have held rows that were only in the stored index.
    has_stored_rows: bool,
}

impl RowLocations {
    /// Gives an estimate of how many rows the first scan will find.
    pub(in crate::writer) fn expect(&mut self, rows: u64) {
        self.index.expect(rows);
        if let Some(unmatched) = &mut self.unmatched {
            unmatched.expect(rows);
        }
    }

    /// Forgets rows that another program has deleted, and the pending deletes of such rows. Returns the keys of both.
    pub(in crate::writer) fn forget_removed(&mut self, removed: &RemovedRowsByFile) -> Result<Vec<Fingerprint>> {
        for (file, rows) in removed {
            if let RemovedRows::At(positions) = rows {
                self.covered.exclude_all(*file, positions);
            }
        }
        let index = self.unmatched.as_mut().unwrap_or(&mut self.index);
        // The test runs for each row of the index, so `removed` is searched beforehand, once for each file number.
        let by_number: Vec<_> = self.files.files().map(|file| removed.get(&file?)).collect();
        let is_removed = |files: &FileNumbers, at: RowLocation| {
            by_number[at.file as usize].is_some_and(|rows| rows.contains(files.locate(at).1))
        };
        let is_affected = by_number.iter().any(Option::is_some);
        let mut keys = if is_affected { index.keys_where(|at| is_removed(&self.files, at)) } else { Vec::new() };
        for key in &keys {
            for location in index.remove_where(*key, |at| is_removed(&self.files, at)) {
                self.files.release(location);
            }
        }
        let obsolete = self
            .pending_deletes
            .remove_where(|delete| removed.get(&delete.file).is_some_and(|rows| rows.contains(delete.position)))?;
        keys.extend(obsolete.iter().map(|delete| delete.fingerprint));
        Ok(keys)
    }

    /// Prepares for a scan that finds the rows of the `replaced` files again in other files.
    pub(in crate::writer) fn begin_repair(&mut self, replaced: Vec<FileId>, has_stored_rows: bool) -> Result<()> {
        self.pending_deletes.load()?;
        let mut repair =
            RewriteRepair { replaced: replaced.into_iter().collect(), has_stored_rows, ..RewriteRepair::default() };
        for (upper, deletes) in &self.pending_deletes.in_memory {
            for (at, delete) in deletes.iter().enumerate() {
                if repair.replaced.contains(&delete.file) {
                    repair.lost_deletes.entry(delete.fingerprint).or_default().push((*upper, at));
                }
            }
        }
        self.repair = Some(repair);
        Ok(())
    }

    pub(in crate::writer) fn on_scanned_rows(&mut self, found: &ScannedRows) {
        for (row, &key) in found.keys.iter().enumerate() {
            if row % PREFETCH_BATCH == 0 {
                self.index.prefetch(&found.keys[row..found.keys.len().min(row + PREFETCH_BATCH)]);
            }
            let sequence = found.sequences.get(row).copied().unwrap_or_default();
            let whole_row = found.whole_rows.get(row).copied().unwrap_or(key);
            let Some(file) = found.file else {
                self.tombstones.add_stored(key, (sequence, found.deleted_at[row]));
                continue;
            };
            let to = (file, found.positions[row]);
            if self.repair.is_some() {
                // A reconciliation may have kept one of a key's rows and deleted another, so the whole row goes first.
                let is_known = (whole_row != key && self.relocate_delete(whole_row, to, sequence))
                    || self.relocate_row(key, whole_row, to, sequence)
                    || self.relocate_delete(key, to, sequence);
                if !is_known && let Some(repair) = &mut self.repair {
                    repair.has_unknown_row |= !repair.has_stored_rows;
                    self.add_unless_stored(key, to, sequence);
                }
            } else if let Some(unmatched) = &mut self.unmatched {
                unmatched.insert(whole_row, self.files.acquire(to.0, to.1), 0);
            } else {
                self.add_unless_stored(key, to, sequence);
            }
        }
    }

    #[inline]
    fn add_unless_stored(&mut self, key: Fingerprint, location: (FileId, u32), sequence: i128) {
        if !self.covered.is_stored(location) {
            self.add(key, location, sequence);
        }
    }

    /// Points a pending delete in a replaced file at a new location. Returns false if the fingerprint has none.
    fn relocate_delete(&mut self, fingerprint: Fingerprint, (file, position): (FileId, u32), sequence: i128) -> bool {
        let Some(repair) = &mut self.repair else { return false };
        let Some((upper, at)) = repair.lost_deletes.get_mut(&fingerprint).and_then(Vec::pop) else { return false };
        repair.remapped_deletes.entry(upper).or_default().entry(file).or_default().insert(position);
        let Some(deletes) = self.pending_deletes.in_memory.get_mut(&upper) else { return false };
        (deletes[at].file, deletes[at].position, deletes[at].sequence) = (file, position, sequence);
        self.covered.exclude((file, position));
        true
    }

    /// Points a live row in a replaced file at a new location. Returns false if the key has none.
    ///
    /// The row there may be another of the key's rows, so the entry takes its sequence too.
    fn relocate_row(&mut self, key: Fingerprint, whole_row: Fingerprint, to: (FileId, u32), sequence: i128) -> bool {
        let Some(repair) = &mut self.repair else { return false };
        let (index, key) = match &mut self.unmatched {
            Some(unmatched) => (unmatched, whole_row),
            None => (&mut self.index, key),
        };
        let mut nth = repair.cursors.get(&key).copied().unwrap_or(0);
        while let Some(location) = index.location_mut(key, nth) {
            if repair.replaced.contains(&self.files.locate(*location).0) {
                self.files.repoint(location, to);
                index.set_sequence(key, nth, sequence);
                if nth > 0 {
                    repair.cursors.insert(key, nth + 1);
                }
                return true;
            }
            nth += 1;
        }
        false
    }

    pub(in crate::writer) fn end_scan(&mut self) -> Scanned {
        let Some(repair) = self.repair.take() else { return Scanned::default() };
        let has_lost_rows = self.files.files().flatten().any(|file| repair.replaced.contains(&file));
        let has_lost_deletes = repair.lost_deletes.values().any(|deletes| !deletes.is_empty());
        let rows_differ = repair.has_unknown_row || has_lost_rows || has_lost_deletes;
        Scanned { remapped_deletes: repair.remapped_deletes, rows_differ, ..Scanned::default() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_keeps_its_highest_sequence_if_only_its_lower_row_was_in_memory() {
        let (key, mut rows, mut entries) = (Fingerprint(1, 1), RowLocations::new(true, false, 100), [None]);
        rows.add(key, (FileId::Found(1), 0), 11);
        rows.begin_repair(vec![FileId::Found(1), FileId::Found(2)], true).unwrap();
        let (file, keys, positions, sequences) = (Some(FileId::Found(3)), vec![key; 2], vec![0, 1], vec![12, 11]);
        rows.on_scanned_rows(&ScannedRows { file, keys, positions, sequences, ..ScannedRows::default() });
        rows.lookup(&[key], &mut entries);
        assert_eq!(entries.map(|entry| entry.map(|entry| (entry.copies, entry.sequence))), [Some((2, 12))]);
    }
}
