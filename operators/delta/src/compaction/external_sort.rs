//! An external sort of rows by a small integer key. Past a memory budget, rows are range-partitioned into temporary
//! files.

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::UInt32Type;
use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::gather::RowSelection;
use differential_deltalake_core::row::wire::{WireBatch, bytes_of};
use differential_deltalake_engine::writer::buffer::{Buffer, Spilled};

use crate::spill::TemporaryFiles;

/// The bytes that sorting needs for each row, on top of the row's data.
const ROW_OVERHEAD: usize = 24;

/// Sorts batches by their last column, which is the key.
pub struct ExternalSorter {
    keys: u64,
    rows: u64,
    spill: Buffer,
    buffered: Vec<RecordBatch>,
    buffered_bytes: usize,
    /// The spilled rows, in equal ranges of keys that should each fit the budget. Empty until the first spill.
    ranges: Vec<Vec<Spilled<Vec<WireBatch>>>>,
}

pub fn keys_of(batch: &RecordBatch) -> &[u32] {
    batch.column(batch.num_columns() - 1).as_primitive::<UInt32Type>().values()
}

impl ExternalSorter {
    /// A sorter for about `rows` rows, whose keys are all below `keys`.
    pub fn new(keys: u32, rows: u64, budget: usize) -> Self {
        let spill = Buffer::new(budget, Box::<TemporaryFiles>::default());
        Self { keys: keys.into(), rows, spill, buffered: Vec::new(), buffered_bytes: 0, ranges: Vec::new() }
    }

    fn buffer(&mut self, batch: RecordBatch) {
        self.buffered_bytes += bytes_of(&batch) + ROW_OVERHEAD * batch.num_rows();
        self.buffered.push(batch);
    }

    pub fn push(&mut self, batch: RecordBatch) -> Result<()> {
        self.buffer(batch);
        if self.buffered_bytes > self.spill.budget { self.spill_by_range() } else { Ok(()) }
    }

    /// Sorts the buffered rows and takes them out, as runs of rows whose keys `run` maps to the same number.
    fn drain(&mut self, run: impl Fn(u32) -> usize) -> Vec<(usize, RowSelection)> {
        let rows = self
            .buffered
            .iter()
            .zip(0..)
            .flat_map(|(batch, at)| keys_of(batch).iter().zip(0..).map(move |(key, row)| (*key, (at, row))));
        let mut rows: Vec<_> = rows.collect();
        rows.sort_unstable();
        let sources: std::sync::Arc<[_]> = std::mem::take(&mut self.buffered).into();
        self.buffered_bytes = 0;
        let select = |rows: &[(u32, _)]| RowSelection {
            sources: sources.clone(),
            rows: rows.iter().map(|(_, row)| *row).collect(),
        };
        rows.chunk_by(|a, b| run(a.0) == run(b.0)).map(|rows| (run(rows[0].0), select(rows))).collect()
    }

    fn spill_by_range(&mut self) -> Result<()> {
        if self.ranges.is_empty() {
            let buffered = self.buffered.iter().map(RecordBatch::num_rows).sum::<usize>().max(1) as u64;
            let budgets = self.rows.div_ceil(buffered) * self.buffered_bytes.div_ceil(self.spill.budget) as u64;
            self.ranges.resize_with(budgets.clamp(1, self.keys) as usize, Vec::new);
        }
        let (ranges, keys) = (self.ranges.len() as u64, self.keys);
        for (range, rows) in self.drain(|key| (u64::from(key) * ranges / keys) as usize) {
            let batches: Vec<_> = rows.batches()?.into_iter().map(WireBatch::from).collect();
            self.ranges[range].push(self.spill.spill(&batches)?);
        }
        Ok(())
    }

    /// Delivers all rows. They are sorted, unless so many share a few keys that they exceed twice the budget.
    pub fn finish(mut self, deliver: &mut dyn FnMut(RecordBatch) -> Result<()>) -> Result<()> {
        let mut flush = |sorter: &mut Self| {
            let mut runs = sorter.drain(|key| key as usize / 16).into_iter();
            runs.try_for_each(|(_, rows)| rows.batches()?.into_iter().try_for_each(&mut *deliver))
        };
        if self.ranges.is_empty() {
            return flush(&mut self);
        }
        self.spill_by_range()?;
        for range in std::mem::take(&mut self.ranges) {
            for load in range {
                for batch in load()? {
                    self.buffer(RecordBatch::clone(&batch));
                }
                if self.buffered_bytes > 2 * self.spill.budget {
                    flush(&mut self)?;
                }
            }
            flush(&mut self)?;
        }
        Ok(())
    }
}
