//! A selection of rows from several batches, which are copied only when necessary.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::interleave_record_batch;

use crate::error::{Result, error};

/// The index of a batch, and of a row in it.
pub type RowRef = (u32, u32);

/// The most rows in one gathered batch.
const BATCH_ROWS: usize = 8192;

/// A sequence of rows of `sources`.
#[derive(Clone, Debug)]
pub struct RowSelection {
    pub sources: Arc<[RecordBatch]>,
    pub rows: Vec<RowRef>,
}

impl RowSelection {
    /// The selected rows, in order. Runs of neighbouring rows are not copied.
    pub fn batches(&self) -> Result<Vec<RecordBatch>> {
        let mut batches = Vec::new();
        let mut rest = &self.rows[..];
        while let Some(&(source, first)) = rest.first() {
            let run = rest.iter().zip(first..).take_while(|(row, next)| **row == (source, *next)).count();
            let whole = run >= BATCH_ROWS / 8 || run == rest.len();
            let (chunk, after) = rest.split_at(if whole { run } else { rest.len().min(BATCH_ROWS) });
            let source = &self.sources[source as usize];
            batches.push(if whole { source.slice(first as usize, run) } else { self.copy(chunk)? });
            rest = after;
        }
        Ok(batches)
    }

    /// Copies rows into one batch. Only the sources in use are passed on, since interleaving costs time for each.
    fn copy(&self, rows: &[RowRef]) -> Result<RecordBatch> {
        let (mut used, mut numbers) = (Vec::new(), HashMap::new());
        let mut indices = Vec::with_capacity(rows.len());
        for run in rows.chunk_by(|a, b| a.0 == b.0) {
            let number = *numbers.entry(run[0].0).or_insert_with(|| {
                used.push(&self.sources[run[0].0 as usize]);
                used.len() - 1
            });
            indices.extend(run.iter().map(|(_, row)| (number, *row as usize)));
        }
        interleave_record_batch(&used, &indices)
            .map_err(|cause| error!(Data(cause), "rows are too large to store together ({cause}); use smaller values"))
    }
}
