//! One pass over updates: it groups them by key, applies the write mode's rules to each key, and updates the row index.

use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_core::options::WriteMode;
use differential_deltalake_core::row::fingerprint::{Fingerprint, Fingerprinter};
use differential_deltalake_core::row::gather::RowRef;
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_core::row::tombstones;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::row_locations::RowLocations;
use super::row_placement::RowPlacer;
use crate::chunk::{ChunkSlice, keys, row_refs};
use crate::message::{Changeset, Fault, FileId};
use crate::write_modes::{KeyOutcome, MAX_COPIES, RowValues, StoredKey, Update, WriteRules};

/// How many keys are looked up in the row index together.
const LOOKUP_BATCH: usize = 64;

/// Ends a key's linked list of updates.
const END: u32 = u32::MAX;

/// A pass's updates, which answer the rules' questions about rows.
struct PassUpdates<'a> {
    slices: &'a [ChunkSlice],
    layout: &'a Layout,
    seed: u64,
    /// One for each slice, made when it is first needed. Most keys have one update, so their rows are never compared.
    whole_rows: Vec<Option<Fingerprinter>>,
}

impl RowValues for PassUpdates<'_> {
    fn fingerprint(&mut self, (slice, row): RowRef) -> Fingerprint {
        let chunk = &self.slices[slice as usize].chunk;
        if !self.layout.keyed {
            return chunk.keys[row as usize];
        }
        let new = || self.layout.whole_rows(0.., &chunk.batch, self.seed);
        self.whole_rows[slice as usize].get_or_insert_with(new).row(row as usize)
    }

    fn sequence(&self, (slice, row): RowRef) -> Option<i128> {
        self.layout.sequence(&self.slices[slice as usize].chunk.batch, row as usize)
    }

    fn line(&self, (slice, row): RowRef) -> u64 {
        self.slices[slice as usize].chunk.lines.get(row as usize).copied().unwrap_or_default()
    }
}

pub struct Pass<'a> {
    pub layout: &'a Layout,
    pub rules: WriteRules,
    pub seed: u64,
    /// In a reconciliation, the epoch that every update counts as.
    pub reconcile: Option<i64>,
    /// Whether the reconciliation ends with a fault at a row that the table lacks.
    pub only_checks: bool,
    pub now: i64,
    /// Tombstones from before this time have expired.
    pub expiry: i64,
    pub rows: &'a mut RowLocations,
    pub placer: RowPlacer<'a>,
    pub changeset: &'a mut Changeset,
    pub fault: &'a mut Option<Fault>,
    /// For a change feed, a retraction for each deleted row, if it can stand for that row.
    pub retracted: Option<Vec<RowRef>>,
    /// How many copies of rows the pass has added, beyond the first of each.
    pub extra_copies: i128,
    /// Whether the pass ends with a fault at anything but the only insert of a new key.
    pub inserts_only: bool,
}

impl Pass<'_> {
    /// Applies `slices`. New rows keep the order in which their keys first appeared, which preserves any clustering.
    pub fn run(&mut self, slices: &[ChunkSlice]) -> Result<()> {
        let plain = |slice: &ChunkSlice| slice.diffs().iter().all(|diff| *diff == 1);
        if self.rules.mode == WriteMode::Append && slices.iter().all(plain) {
            for slice in slices {
                for epoch in slice.epochs() {
                    self.changeset.note_change(*epoch, *epoch);
                }
            }
            for (slice, nth) in slices.iter().zip(0..) {
                for row in slice.rows.clone() {
                    self.placer.place((nth, row as u32), 1)?;
                }
            }
            return Ok(());
        }
        let refs: Vec<RowRef> = row_refs(slices).collect();
        let keys: Vec<_> = keys(slices).copied().collect();
        let (firsts, next) = group_by_key(&keys);
        let whole_rows = slices.iter().map(|_| None).collect();
        let mut values = PassUpdates { slices, layout: self.layout, seed: self.seed, whole_rows };
        let (mut updates, mut scratch, mut tombstones) = (Vec::new(), Vec::new(), Vec::new());
        let lists_updates = self.layout.table_spec.change_feed && self.layout.keyed;
        let (mut batch, mut entries) = ([Fingerprint::default(); LOOKUP_BATCH], [None; LOOKUP_BATCH]);
        for firsts in firsts.chunks(LOOKUP_BATCH) {
            let (batch, entries) = (&mut batch[..firsts.len()], &mut entries[..firsts.len()]);
            for (key, first) in batch.iter_mut().zip(firsts) {
                *key = keys[*first as usize];
            }
            // The keys are distinct, so applying one key's outcome leaves the other keys' entries valid.
            self.rows.lookup(batch, entries);
            self.rows.prefetch_unmatched(firsts.iter().map(|first| values.fingerprint(refs[*first as usize])));
            for ((&first, &key), &entry) in firsts.iter().zip(&*batch).zip(&*entries) {
                let of_key = std::iter::successors(Some(first), |at| Some(next[*at as usize]).filter(|at| *at != END));
                updates.clear();
                updates.extend(of_key.map(|at| self.update(slices, refs[at as usize])));
                updates.sort_by_key(|update| update.epoch);
                let before = self.rows.stored_key(key, entry, self.expiry);
                if self.inserts_only && !(matches!(updates[..], [Update { diff: 1, .. }]) && before.sequence.is_none())
                {
                    let error = error!(Data, "a key has more than one insert");
                    *self.fault = Some(Fault { epoch: updates[0].epoch, by_rule: true, error });
                    return Ok(());
                }
                match self.rules.evaluate(&updates, before, &mut values, &mut scratch) {
                    Ok(outcome) => {
                        let changed = self.apply(key, before, outcome, &mut values)?;
                        if changed && self.only_checks {
                            let (slice, row) = outcome.add.map_or(updates[0].row, |(row, _)| row);
                            let columns = slices[slice as usize].chunk.batch.columns();
                            let values = self.layout.describe_values(0..columns.len(), columns, row as usize);
                            let error = error!(Data, "the view has a row ({values}) that the table lacks");
                            *self.fault = Some(Fault { epoch: updates[0].epoch, by_rule: true, error });
                            return Ok(());
                        }
                        tombstones.extend(outcome.tombstone.map(|sequence| (key, sequence)));
                        if let Some(retracted) = &mut self.retracted {
                            retracted.extend((0..outcome.delete).map(|_| updates[0].row));
                        }
                        if lists_updates && outcome.delete > 0 && outcome.add.is_some() {
                            self.changeset.updated.push(key);
                        }
                        self.changeset.reinserted.extend(outcome.is_reinserted.then_some(key));
                        self.changeset.stale_updates += outcome.stale;
                        // Changes that cancel across epochs leave states between them that no version holds.
                        let (first, last) = (updates[0].epoch, updates[updates.len() - 1].epoch);
                        if changed || first < last {
                            self.changeset.note_change(first, last);
                        }
                    }
                    Err((violation, update)) if self.fault.as_ref().is_none_or(|kept| update.epoch < kept.epoch) => {
                        let (slice, row) = update.row;
                        let what = self.layout.describe(&slices[slice as usize].chunk.batch, row as usize);
                        let error = error!(Data, "epoch {}: {}", update.epoch, violation.explain(&what));
                        *self.fault = Some(Fault { epoch: update.epoch, by_rule: true, error });
                    }
                    Err(_) => {}
                }
            }
        }
        if !tombstones.is_empty() {
            self.changeset.tombstones.push(
                tombstones::encode(tombstones.into_iter().map(|(key, sequence)| (key, sequence, self.now))).into(),
            );
        }
        Ok(())
    }

    fn update(&self, slices: &[ChunkSlice], row: RowRef) -> Update {
        let chunk = &slices[row.0 as usize].chunk;
        let epoch = self.reconcile.unwrap_or(chunk.epochs[row.1 as usize]);
        Update { epoch, diff: chunk.diffs[row.1 as usize].into(), row }
    }

    /// Carries out an outcome, and returns whether it changed any row.
    fn apply(
        &mut self,
        key: Fingerprint,
        before: StoredKey,
        outcome: KeyOutcome,
        values: &mut PassUpdates,
    ) -> Result<bool> {
        if let Some(sequence) = outcome.tombstone {
            self.rows.tombstones.add(key, sequence, self.now);
        }
        if let (1, 1, Some((row, 1))) = (before.copies, outcome.delete, outcome.add) {
            let location = self.place(row, &outcome)?;
            self.rows.replace(key, location, outcome.sequence);
            return Ok(true);
        }
        for _ in 0..outcome.delete {
            self.rows.delete(key);
        }
        let Some((row, diff)) = outcome.add else { return Ok(outcome.delete > 0) };
        if self.rules.mode == WriteMode::Changelog {
            self.placer.place(row, diff)?;
            return Ok(true);
        }
        // Each copy is a row to write, and a pass holds them all at once.
        self.extra_copies += i128::from(diff) - 1;
        if self.extra_copies > MAX_COPIES {
            bail!(
                Data,
                "the diffs ask for more than {MAX_COPIES} copies of rows at once; check them, or use smaller epochs"
            );
        }
        let mut changed = outcome.delete > 0;
        for _ in 0..diff {
            if self.reconcile.is_some() && self.rows.match_stored_row(key, values.fingerprint(row)) {
                continue;
            }
            let location = self.place(row, &outcome)?;
            if self.rules.mode.deletes() {
                self.rows.add(key, location, outcome.sequence);
            }
            changed = true;
        }
        Ok(changed)
    }

    #[inline]
    fn place(&mut self, row: RowRef, outcome: &KeyOutcome) -> Result<(FileId, u32)> {
        let location = self.placer.place(row, 1)?;
        if outcome.is_resequenced {
            self.placer.resequence_last(outcome.sequence);
        }
        Ok(location)
    }
}

/// Returns the position of each distinct key's first update, in order, and for each update the position of the key's
/// next.
fn group_by_key(keys: &[Fingerprint]) -> (Vec<u32>, Vec<u32>) {
    let (mut firsts, mut next) = (Vec::with_capacity(keys.len()), vec![END; keys.len()]);
    let mut lasts = HashTable::<u32>::with_capacity(keys.len());
    for (key, at) in keys.iter().zip(0..) {
        match lasts.entry(key.0, |last| keys[*last as usize] == *key, |last| keys[*last as usize].0) {
            Entry::Occupied(mut last) => next[std::mem::replace(last.get_mut(), at) as usize] = at,
            Entry::Vacant(last) => {
                last.insert(at);
                firsts.push(at);
            }
        }
    }
    (firsts, next)
}
