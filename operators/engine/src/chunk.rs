//! Columnar chunks of updates, as they travel from an input to the writer that owns them.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::row::fingerprint::Fingerprint;
use differential_deltalake_core::row::gather::{RowRef, RowSelection};
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_core::row::wire::{WireBatch, bytes_of};
use serde::{Deserialize, Serialize};

/// A batch of updates. Every vector that is not empty has an element for each row of `batch`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Chunk {
    pub batch: WireBatch,
    pub epochs: Vec<i64>,
    pub diffs: Vec<i64>,
    /// The fingerprint by which the index knows each row. Empty while the rows are unpartitioned.
    pub keys: Vec<Fingerprint>,
    /// Each row's line in its input, if the last command wins. Otherwise empty.
    pub lines: Vec<u64>,
}

impl Chunk {
    pub fn len(&self) -> usize {
        self.diffs.len()
    }

    /// Its estimated memory, including the grouping that a writer builds over it.
    pub fn bytes(&self) -> usize {
        let per_row = if self.keys.is_empty() { 24 } else { 64 };
        bytes_of(&self.batch) + per_row * self.len() + 256 * self.batch.num_columns()
    }

    /// Fingerprints the rows, and returns a chunk for each worker that owns any. The rows keep their order.
    pub fn by_owner(mut self, layout: &Layout, seed: u64, workers: usize) -> Result<Vec<(usize, Chunk)>> {
        self.keys = layout.identities(&self.batch, seed).all(self.len());
        if workers == 1 {
            return Ok(vec![(0, self)]);
        }
        split(&[self.into()], workers, |key| key.owner(workers)).collect()
    }
}

/// Consecutive rows of a chunk.
#[derive(Clone, Debug)]
pub struct ChunkSlice {
    pub chunk: Arc<Chunk>,
    pub rows: Range<usize>,
    pub bytes: usize,
}

impl From<Chunk> for ChunkSlice {
    fn from(chunk: Chunk) -> Self {
        Self { rows: 0..chunk.len(), bytes: chunk.bytes(), chunk: Arc::new(chunk) }
    }
}

impl ChunkSlice {
    pub fn epochs(&self) -> &[i64] {
        &self.chunk.epochs[self.rows.clone()]
    }

    pub fn diffs(&self) -> &[i64] {
        &self.chunk.diffs[self.rows.clone()]
    }

    /// The rows before `epoch`, and the rest. The rows must be in epoch order.
    pub fn split_at(self, epoch: i64) -> (ChunkSlice, ChunkSlice) {
        let count = self.epochs().partition_point(|other| *other < epoch);
        let (middle, bytes) = (self.rows.start + count, self.bytes * count / self.rows.len());
        let before = ChunkSlice { chunk: self.chunk.clone(), rows: self.rows.start..middle, bytes };
        (before, ChunkSlice { chunk: self.chunk, rows: middle..self.rows.end, bytes: self.bytes - bytes })
    }

    /// The same rows with the columns of `layout`. Their fingerprints stay valid.
    pub fn recast(self, layout: &Layout) -> Result<Self> {
        if *self.chunk.batch.schema_ref() == layout.updates {
            return Ok(self);
        }
        let (bytes, chunk) = (self.bytes, self.into_chunk());
        Ok(Self { bytes, ..Chunk { batch: layout.recast(&chunk.batch)?.into(), ..chunk }.into() })
    }

    /// A chunk of just these rows.
    pub fn into_chunk(self) -> Chunk {
        let Self { chunk, rows, .. } = self;
        if rows.len() == chunk.len() {
            return Arc::unwrap_or_clone(chunk);
        }
        Chunk {
            batch: chunk.batch.slice(rows.start, rows.len()).into(),
            epochs: chunk.epochs[rows.clone()].to_vec(),
            diffs: chunk.diffs[rows.clone()].to_vec(),
            keys: chunk.keys.get(rows.clone()).unwrap_or_default().to_vec(),
            lines: chunk.lines.get(rows).unwrap_or_default().to_vec(),
        }
    }
}

/// The batches that a [`RowRef`] into `slices` points at.
pub fn sources(slices: &[ChunkSlice]) -> Arc<[RecordBatch]> {
    slices.iter().map(|slice| RecordBatch::clone(&slice.chunk.batch)).collect()
}

/// Every row of `slices`, in order.
pub fn row_refs(slices: &[ChunkSlice]) -> impl Iterator<Item = RowRef> + '_ {
    slices.iter().zip(0..).flat_map(|(slice, at)| slice.rows.clone().map(move |row| (at, row as u32)))
}

/// The fingerprint of every row of `slices`, in order. The rows must be partitioned.
pub fn keys(slices: &[ChunkSlice]) -> impl Iterator<Item = &Fingerprint> {
    slices.iter().flat_map(|slice| &slice.chunk.keys[slice.rows.clone()])
}

/// Partitions the rows of `slices` into `shares` chunks by fingerprint, and yields those that are not empty.
pub fn split(
    slices: &[ChunkSlice],
    shares: usize,
    share: impl Fn(Fingerprint) -> usize,
) -> impl Iterator<Item = Result<(usize, Chunk)>> {
    let mut routed = vec![Vec::new(); shares];
    for (slice, row) in row_refs(slices) {
        routed[share(slices[slice as usize].chunk.keys[row as usize])].push((slice, row));
    }
    let sources = sources(slices);
    let routed = routed.into_iter().enumerate().filter(|(_, rows)| !rows.is_empty());
    routed.map(move |(share, rows)| Ok((share, copy(slices, RowSelection { sources: sources.clone(), rows })?)))
}

/// A chunk of some rows of `slices`.
pub fn gather(slices: &[ChunkSlice], rows: Vec<RowRef>) -> Result<Chunk> {
    copy(slices, RowSelection { sources: sources(slices), rows })
}

fn copy(slices: &[ChunkSlice], selection: RowSelection) -> Result<Chunk> {
    fn pick<T: Copy>(slices: &[ChunkSlice], rows: &[RowRef], of: impl Fn(&Chunk) -> &[T]) -> Vec<T> {
        let mut picked = Vec::with_capacity(if of(&slices[0].chunk).is_empty() { 0 } else { rows.len() });
        picked.extend(rows.iter().filter_map(|(slice, row)| of(&slices[*slice as usize].chunk).get(*row as usize)));
        picked
    }
    let batch = concat_batches(slices[0].chunk.batch.schema_ref(), &selection.batches()?)
        .map_err(|cause| error!(Data(cause), "rows are too large to hold together ({cause}); lower `memory_limit`"))?;
    Ok(Chunk {
        batch: batch.into(),
        epochs: pick(slices, &selection.rows, |chunk| &chunk.epochs),
        diffs: pick(slices, &selection.rows, |chunk| &chunk.diffs),
        keys: pick(slices, &selection.rows, |chunk| &chunk.keys),
        lines: pick(slices, &selection.rows, |chunk| &chunk.lines),
    })
}
