//! Fills in the large values that an update left out as unchanged, from an earlier change of the epoch or from the table.
//!
//! Only the places of the values are kept, so a large transaction needs no memory for the values themselves.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use arrow::array::{Array, RecordBatch, UInt32Array};
use arrow::compute::{interleave, take};
use arrow::error::ArrowError;
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{Error, Result, error};
use differential_deltalake_core::row::fingerprint::Fingerprint;
use differential_deltalake_core::row::layout::recast;
use differential_deltalake_delta::row_finder::{CURRENT, RowFinder, key_fingerprints};
use differential_deltalake_delta::runtime;

use super::changes::{Chunk, Gap, StoredChunk};

/// Rows with gaps are filled in this many at a time.
const ROWS_AT_ONCE: usize = 1024;

/// The row that has a value.
#[derive(Clone, Copy)]
enum Place {
    Table(Fingerprint),
    /// A chunk's number, and a row of it.
    Change(usize, u32),
}

pub struct GapFiller<'a> {
    chunks: &'a [StoredChunk],
    keys: &'a [usize],
    /// For each key and column that some gap needs, where its latest value is.
    latest: HashMap<(Fingerprint, usize), Place>,
    columns: BTreeSet<usize>,
}

fn failed(cause: ArrowError) -> Error {
    error!(Data(cause), "unchanged values cannot be filled in ({cause}); set REPLICA IDENTITY FULL on the table")
}

impl<'a> GapFiller<'a> {
    pub fn new(chunks: &'a [StoredChunk], keys: &'a [usize]) -> Result<Self> {
        let mut filler = Self { chunks, keys, latest: HashMap::new(), columns: BTreeSet::new() };
        for chunk in chunks {
            let Chunk::Rows(updates, gaps) = chunk.load()? else { continue };
            let keys = filler.keys_of(updates.batch());
            for Gap { row, column, is_moved } in gaps {
                let key = keys[row - usize::from(is_moved)];
                filler.latest.insert((key, column), Place::Table(key));
                filler.columns.insert(column);
            }
        }
        Ok(filler)
    }

    fn keys_of(&self, batch: &RecordBatch) -> Vec<Fingerprint> {
        key_fingerprints(self.keys.iter().map(|at| batch.column(*at)), batch.num_rows())
    }

    /// Delivers the `nth` chunk with its gaps filled. Call it for every chunk in order, while `finder` has the table as
    /// it was before the epoch. `missing` is the error for a row that the table lacks.
    pub fn fill(
        &mut self,
        (nth, updates, gaps): (usize, &DiffBatch, &[Gap]),
        finder: &mut RowFinder,
        missing: &Error,
        deliver: &mut dyn FnMut(DiffBatch) -> Result<()>,
    ) -> Result<()> {
        let (keys, mut gaps) = (self.keys_of(updates.batch()), gaps.iter().peekable());
        let (mut first, mut wanted) = (0, Vec::new());
        for (row, key) in keys.iter().enumerate() {
            for column in self.columns.iter().copied().filter(|_| updates.diffs()[row] > 0) {
                let gap = gaps.next_if(|gap| (gap.row, gap.column) == (row, column));
                let old = gap.map(|gap| self.latest[&(keys[row - usize::from(gap.is_moved)], column)]);
                wanted.extend(old.map(|place| (row - first, column, place)));
                self.latest
                    .entry((*key, column))
                    .and_modify(|own| *own = old.unwrap_or(Place::Change(nth, row as u32)));
            }
            if wanted.len() >= ROWS_AT_ONCE || row + 1 == keys.len() {
                let part = updates.slice(std::mem::replace(&mut first, row + 1)..row + 1);
                deliver(part.with_rows(self.filled(part.batch(), std::mem::take(&mut wanted), finder, missing)?))?;
            }
        }
        Ok(())
    }

    /// `wanted` has the row, the column and the value's place of each gap.
    fn filled(
        &self,
        batch: &RecordBatch,
        wanted: Vec<(usize, usize, Place)>,
        finder: &mut RowFinder,
        missing: &Error,
    ) -> Result<RecordBatch> {
        let (mut sources, mut of_keys, mut of_changes) =
            (vec![batch.clone()], Vec::new(), BTreeMap::<_, Vec<_>>::new());
        for (.., place) in &wanted {
            match place {
                Place::Table(key) => of_keys.push((*key, CURRENT)),
                Place::Change(chunk, row) => of_changes.entry(*chunk).or_default().push(*row),
            }
        }
        if !of_keys.is_empty() {
            let keep = &mut |rows| recast(&rows, batch.schema_ref()).map(|rows| sources.push(rows));
            runtime::on_own_thread(|| finder.find(&of_keys, keep))?;
        }
        let (mut in_table, mut in_changes) = (HashMap::new(), HashMap::new());
        for (source, rows) in sources.iter().enumerate().skip(1) {
            in_table.extend(self.keys_of(rows).into_iter().enumerate().map(|(row, key)| (key, (source, row))));
        }
        for (chunk, rows) in of_changes {
            let Chunk::Rows(updates, _) = self.chunks[chunk].load()? else { continue };
            in_changes.extend(rows.iter().enumerate().map(|(at, row)| ((chunk, *row), (sources.len(), at))));
            let rows = UInt32Array::from(rows);
            let columns = updates.batch().columns().iter().map(|own| take(own, &rows, None)).collect::<Result<_, _>>();
            sources.push(columns.and_then(|columns| RecordBatch::try_new(batch.schema(), columns)).map_err(failed)?);
        }
        let mut columns = batch.columns().to_vec();
        for column in wanted.iter().map(|own| own.1).collect::<BTreeSet<_>>() {
            let mut places: Vec<_> = (0..batch.num_rows()).map(|row| (0, row)).collect();
            for (row, _, place) in wanted.iter().filter(|own| own.1 == column) {
                places[*row] = match place {
                    Place::Table(key) => *in_table.get(key).ok_or_else(|| missing.clone())?,
                    Place::Change(chunk, row) => in_changes[&(*chunk, *row)],
                };
            }
            let arrays: Vec<&dyn Array> = sources.iter().map(|rows| &**rows.column(column)).collect();
            columns[column] = interleave(&arrays, &places).map_err(failed)?;
        }
        RecordBatch::try_new(batch.schema(), columns).map_err(failed)
    }
}
