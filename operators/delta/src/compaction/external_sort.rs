//! Sorts rows by a small number in bounded memory: past a budget they are dealt into temporary files by range.

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::UInt32Type;
use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::gather::RowSelection;
use differential_deltalake_core::row::wire::{WireBatch, bytes_of};
use differential_deltalake_engine::writer::buffer::{Buffer, Spilled};

use crate::spill::TemporaryFiles;

/// What sorting a row costs, beside the row.
const ROW_OVERHEAD: usize = 24;

/// The last column of every batch is its key.
pub struct Sorter {
    keys: u64,
    rows: u64,
    spill: Buffer,
    held: Vec<RecordBatch>,
    held_bytes: usize,
    /// Equal ranges of keys, each of which should fit the budget. Empty until something is spilled.
    shares: Vec<Vec<Spilled<Vec<WireBatch>>>>,
}

pub fn keys_of(batch: &RecordBatch) -> &[u32] {
    batch.column(batch.num_columns() - 1).as_primitive::<UInt32Type>().values()
}

impl Sorter {
    /// For about `rows` rows with keys below `keys`.
    pub fn new(keys: u32, rows: u64, budget: usize) -> Self {
        let spill = Buffer::new(budget, Box::<TemporaryFiles>::default());
        Self { keys: keys.into(), rows, spill, held: Vec::new(), held_bytes: 0, shares: Vec::new() }
    }

    fn hold(&mut self, batch: RecordBatch) {
        self.held_bytes += bytes_of(&batch) + ROW_OVERHEAD * batch.num_rows();
        self.held.push(batch);
    }

    pub fn push(&mut self, batch: RecordBatch) -> Result<()> {
        self.hold(batch);
        if self.held_bytes > self.spill.budget { self.deal() } else { Ok(()) }
    }

    /// Empties the memory into runs of rows that `run` gives one number, in order.
    fn drain(&mut self, run: impl Fn(u32) -> usize) -> Vec<(usize, RowSelection)> {
        let rows = self
            .held
            .iter()
            .zip(0..)
            .flat_map(|(batch, at)| keys_of(batch).iter().zip(0..).map(move |(key, row)| (*key, (at, row))));
        let mut rows: Vec<_> = rows.collect();
        rows.sort_unstable();
        let sources: std::sync::Arc<[_]> = std::mem::take(&mut self.held).into();
        self.held_bytes = 0;
        let select = |rows: &[(u32, _)]| RowSelection {
            sources: sources.clone(),
            rows: rows.iter().map(|(_, row)| *row).collect(),
        };
        rows.chunk_by(|a, b| run(a.0) == run(b.0)).map(|rows| (run(rows[0].0), select(rows))).collect()
    }

    fn deal(&mut self) -> Result<()> {
        if self.shares.is_empty() {
            let held = self.held.iter().map(RecordBatch::num_rows).sum::<usize>().max(1) as u64;
            let budgets = self.rows.div_ceil(held) * self.held_bytes.div_ceil(self.spill.budget) as u64;
            self.shares.resize_with(budgets.clamp(1, self.keys) as usize, Vec::new);
        }
        let (shares, keys) = (self.shares.len() as u64, self.keys);
        for (share, rows) in self.drain(|key| (u64::from(key) * shares / keys) as usize) {
            let batches: Vec<_> = rows.batches()?.into_iter().map(WireBatch::from).collect();
            self.shares[share].push(self.spill.spill(&batches)?);
        }
        Ok(())
    }

    /// Hands over all rows. They are in order, unless so many share a few keys that they do not fit twice the budget.
    pub fn finish(mut self, deliver: &mut dyn FnMut(RecordBatch) -> Result<()>) -> Result<()> {
        let mut flush = |sorter: &mut Self| {
            let mut runs = sorter.drain(|key| key as usize / 16).into_iter();
            runs.try_for_each(|(_, rows)| rows.batches()?.into_iter().try_for_each(&mut *deliver))
        };
        if self.shares.is_empty() {
            return flush(&mut self);
        }
        self.deal()?;
        for share in std::mem::take(&mut self.shares) {
            for load in share {
                load()?.into_iter().for_each(|batch| self.hold(RecordBatch::clone(&batch)));
                if self.held_bytes > 2 * self.spill.budget {
                    flush(&mut self)?;
                }
            }
            flush(&mut self)?;
        }
        Ok(())
    }
}
