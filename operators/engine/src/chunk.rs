//! Updates in columns, as they travel from an input to the writer that owns them.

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

/// Some updates. Every vector has an element for each row of `batch`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Chunk {
    pub batch: WireBatch,
    pub epochs: Vec<i64>,
    pub diffs: Vec<i64>,
    /// What the index knows each row by. Empty while the rows have no owner.
    pub keys: Vec<Fingerprint>,
    /// Each row's place in its input, where the last command wins. Otherwise empty.
    pub lines: Vec<u64>,
}

impl Chunk {
    pub fn len(&self) -> usize {
        self.diffs.len()
    }

    /// About how much memory it takes, with the grouping that a writer builds over it.
    pub fn bytes(&self) -> usize {
        let beside = if self.keys.is_empty() { 24 } else { 64 };
        bytes_of(&self.batch) + beside * self.len() + 256 * self.batch.num_columns()
    }

    /// Fingerprints the rows, and gives those of each worker that owns any, still in order.
    pub fn by_owner(mut self, layout: &Layout, seed: u64, workers: usize) -> Result<Vec<(usize, Chunk)>> {
        self.keys = layout.identities(&self.batch, seed).all(self.len());
        if workers == 1 {
            return Ok(vec![(0, self)]);
        }
        split(&[self.into()], workers, |key| key.owner(workers)).collect()
    }
}

/// Neighbouring rows of a chunk.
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

    /// The same rows with the columns of `layout`. Their fingerprints hold.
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

/// The batches that a [`RowRef`] into `pieces` points at.
pub fn sources(pieces: &[ChunkSlice]) -> Arc<[RecordBatch]> {
    pieces.iter().map(|piece| RecordBatch::clone(&piece.chunk.batch)).collect()
}

/// Every row of `pieces`, in order.
pub fn row_refs(pieces: &[ChunkSlice]) -> impl Iterator<Item = RowRef> + '_ {
    pieces.iter().zip(0..).flat_map(|(piece, at)| piece.rows.clone().map(move |row| (at, row as u32)))
}

/// Deals the rows of `pieces` into `shares` chunks by fingerprint, and yields those that got any.
pub fn split(
    pieces: &[ChunkSlice],
    shares: usize,
    share: impl Fn(Fingerprint) -> usize,
) -> impl Iterator<Item = Result<(usize, Chunk)>> {
    let mut routed = vec![Vec::new(); shares];
    for (piece, row) in row_refs(pieces) {
        routed[share(pieces[piece as usize].chunk.keys[row as usize])].push((piece, row));
    }
    let sources = sources(pieces);
    let routed = routed.into_iter().enumerate().filter(|(_, rows)| !rows.is_empty());
    routed.map(move |(share, rows)| Ok((share, copy(pieces, RowSelection { sources: sources.clone(), rows })?)))
}

/// A chunk of some rows of `pieces`.
pub fn gather(pieces: &[ChunkSlice], rows: Vec<RowRef>) -> Result<Chunk> {
    copy(pieces, RowSelection { sources: sources(pieces), rows })
}

fn copy(pieces: &[ChunkSlice], selection: RowSelection) -> Result<Chunk> {
    fn pick<T: Copy>(pieces: &[ChunkSlice], rows: &[RowRef], of: impl Fn(&Chunk) -> &[T]) -> Vec<T> {
        let mut picked = Vec::with_capacity(if of(&pieces[0].chunk).is_empty() { 0 } else { rows.len() });
        picked.extend(rows.iter().filter_map(|(piece, row)| of(&pieces[*piece as usize].chunk).get(*row as usize)));
        picked
    }
    let batch = concat_batches(pieces[0].chunk.batch.schema_ref(), &selection.batches()?)
        .map_err(|cause| error!(Data, "rows are too large to hold together ({cause}); lower `memory_limit`"))?;
    Ok(Chunk {
        batch: batch.into(),
        epochs: pick(pieces, &selection.rows, |chunk| &chunk.epochs),
        diffs: pick(pieces, &selection.rows, |chunk| &chunk.diffs),
        keys: pick(pieces, &selection.rows, |chunk| &chunk.keys),
        lines: pick(pieces, &selection.rows, |chunk| &chunk.lines),
    })
}
