//! One pass over updates: group them by key, judge each key, and update the index.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_core::options::WriteMode;
use differential_deltalake_core::row::fingerprint::{Fingerprint, Fingerprinter};
use differential_deltalake_core::row::gather::{RowRef, RowSelection};
use differential_deltalake_core::row::layout::Layout;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::row_locations::RowLocations;
use super::row_placement::Placer;
use crate::chunk::{ChunkSlice, row_refs, sources};
use crate::message::{Changeset, Fault, FileId};
use crate::write_modes::{Before, MAX_COPIES, Outcome, RowValues, Rules, Update};

/// How many keys' index slots are fetched together.
const LOOKAHEAD: usize = 64;

/// Ends a key's chain of updates.
const END: u32 = u32::MAX;

/// A pass's updates, and what the rules ask of them.
struct PassUpdates<'a> {
    pieces: &'a [ChunkSlice],
    layout: &'a Layout,
    seed: u64,
    /// For each piece, once needed: most keys have one update, and their rows are never compared.
    whole_rows: Vec<Option<Fingerprinter>>,
}

impl RowValues for PassUpdates<'_> {
    fn fingerprint(&mut self, (piece, row): RowRef) -> Fingerprint {
        let chunk = &self.pieces[piece as usize].chunk;
        if !self.layout.keyed {
            return chunk.keys[row as usize];
        }
        let new = || Fingerprinter::whole(&chunk.batch, self.seed);
        self.whole_rows[piece as usize].get_or_insert_with(new).row(row as usize)
    }

    fn sequence(&self, (piece, row): RowRef) -> Option<i128> {
        self.layout.sequence(&self.pieces[piece as usize].chunk.batch, row as usize)
    }

    fn line(&self, (piece, row): RowRef) -> u64 {
        self.pieces[piece as usize].chunk.lines.get(row as usize).copied().unwrap_or_default()
    }
}

pub struct Pass<'a> {
    pub layout: &'a Layout,
    pub rules: Rules,
    pub seed: u64,
    /// In a reconciliation, the epoch that every update counts as.
    pub reconcile: Option<i64>,
    pub now: i64,
    /// Tombstones from before this time have expired.
    pub horizon: i64,
    pub rows: &'a mut RowLocations,
    pub placer: Placer<'a>,
    pub part: &'a mut Changeset,
    pub fault: &'a mut Option<Fault>,
    /// The copies of rows so far, beyond the first of each.
    pub copies: i128,
}

impl Pass<'_> {
    /// Applies `pieces`. New rows keep the order in which their keys first came, and with it any clustering.
    pub fn run(&mut self, pieces: &[ChunkSlice]) -> Result<()> {
        let plain = |piece: &ChunkSlice| piece.diffs().iter().all(|diff| *diff == 1);
        if self.rules.mode == WriteMode::Append && pieces.iter().all(plain) {
            pieces.iter().flat_map(ChunkSlice::epochs).for_each(|epoch| self.part.note_change(*epoch, *epoch));
            return row_refs(pieces).try_for_each(|row| self.placer.place(row, 1).map(drop));
        }
        let refs: Vec<RowRef> = row_refs(pieces).collect();
        let keys: Vec<_> = pieces.iter().flat_map(|piece| &piece.chunk.keys[piece.rows.clone()]).copied().collect();
        let (firsts, next) = chains(&keys);
        let whole_rows = pieces.iter().map(|_| None).collect();
        let mut values = PassUpdates { pieces, layout: self.layout, seed: self.seed, whole_rows };
        let (mut updates, mut scratch, mut tombstones) = (Vec::new(), Vec::new(), Vec::new());
        let mut eager_flush = Vec::with_capacity(LOOKAHEAD);
        for firsts in firsts.chunks(LOOKAHEAD) {
            eager_flush.clear();
            eager_flush.extend(firsts.iter().map(|first| keys[*first as usize]));
            self.rows.warm(&eager_flush);
            for (&first, &key) in firsts.iter().zip(&eager_flush) {
                let chain = std::iter::successors(Some(first), |at| Some(next[*at as usize]).filter(|at| *at != END));
                updates.clear();
                updates.extend(chain.map(|at| self.update(pieces, refs[at as usize])));
                updates.sort_by_key(|update| update.epoch);
                let before = self.rows.before(key, self.horizon);
                match self.rules.judge(&updates, before, &mut values, &mut scratch) {
                    Ok(outcome) => {
                        let changed = self.apply(key, before, outcome, &mut values)?;
                        tombstones.extend(outcome.tombstone);
                        self.part.stale_updates += outcome.stale;
                        // Changes that cancel across epochs leave states between them that no version holds.
                        let (first, last) = (updates[0].epoch, updates[updates.len() - 1].epoch);
                        if changed || first < last {
                            self.part.note_change(first, last);
                        }
                    }
                    Err((breach, update)) if self.fault.as_ref().is_none_or(|kept| update.epoch < kept.epoch) => {
                        let (piece, row) = update.row;
                        let what = self.layout.describe(&pieces[piece as usize].chunk.batch, row as usize);
                        let error = error!(Data, "epoch {}: {}", update.epoch, breach.explain(&what));
                        *self.fault = Some(Fault { epoch: update.epoch, by_rule: true, error });
                    }
                    Err(_) => {}
                }
            }
        }
        self.record_tombstones(RowSelection { sources: sources(pieces), rows: tombstones })
    }

    fn update(&self, pieces: &[ChunkSlice], row: RowRef) -> Update {
        let chunk = &pieces[row.0 as usize].chunk;
        let epoch = self.reconcile.unwrap_or(chunk.epochs[row.1 as usize]);
        Update { epoch, diff: chunk.diffs[row.1 as usize].into(), row }
    }

    /// Carries out an outcome, and says whether that changed any row.
    fn apply(&mut self, key: Fingerprint, before: Before, outcome: Outcome, values: &mut PassUpdates) -> Result<bool> {
        if let (1, 1, Some((row, 1))) = (before.copies, outcome.delete, outcome.add) {
            let place = self.place(row, &outcome)?;
            self.rows.replace(key, place, outcome.sequence);
            return Ok(true);
        }
        (0..outcome.delete).for_each(|_| self.rows.delete(key));
        if outcome.tombstone.is_some() {
            self.rows.add_tombstone(key, outcome.sequence, self.now);
        }
        let Some((row, diff)) = outcome.add else { return Ok(outcome.delete > 0) };
        if self.rules.mode == WriteMode::Changelog {
            return self.placer.place(row, diff).map(|_| true);
        }
        // Each copy is a row to write, and a pass holds them all at once.
        self.copies += i128::from(diff) - 1;
        if self.copies > MAX_COPIES {
            bail!(
                Data,
                "the diffs ask for more than {MAX_COPIES} copies of rows at once; check them, or use smaller epochs"
            );
        }
        let mut changed = outcome.delete > 0;
        for _ in 0..diff {
            if self.reconcile.is_some() && self.rows.claim(key, values.fingerprint(row)) {
                continue;
            }
            let place = self.place(row, &outcome)?;
            if self.rules.mode.deletes() {
                self.rows.add(key, place, outcome.sequence);
            }
            changed = true;
        }
        Ok(changed)
    }

    #[inline]
    fn place(&mut self, row: RowRef, outcome: &Outcome) -> Result<(FileId, u32)> {
        let place = self.placer.place(row, 1)?;
        if outcome.is_resequenced {
            self.placer.resequence_last(outcome.sequence);
        }
        Ok(place)
    }

    /// Adds the retractions' keys and sequences to the part, with the time as a last column.
    fn record_tombstones(&mut self, retractions: RowSelection) -> Result<()> {
        for batch in retractions.batches()? {
            let kept = self.layout.tombstone_columns().into_iter().map(|at| batch.column(at).clone());
            let now: ArrayRef = Arc::new(Int64Array::from_value(self.now, batch.num_rows()));
            let tombstones = RecordBatch::try_new(self.layout.tombstone_schema(), kept.chain([now]).collect())
                .map_err(|cause| error!(Schema, "tombstones cannot be recorded: {cause}"))?;
            self.part.tombstones.push(tombstones.into());
        }
        Ok(())
    }
}

/// The position of each distinct key's first update, in order, and for each update the key's next.
fn chains(keys: &[Fingerprint]) -> (Vec<u32>, Vec<u32>) {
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
