//! Converts a stored collection's updates to Arrow batches and back, and merges sorted runs of them.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use differential_dataflow::consolidation::consolidate;
use differential_dataflow::difference::Semigroup;
use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::row::serde_values::ValueColumn;
use differential_deltalake_delta::stored_state::{SortedBatches, StateFormat};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// How many updates are encoded at a time.
pub const BATCH_ROWS: usize = 4096;

/// The columns in which a collection is stored. Decoding must give exactly the updates that were encoded.
pub trait StateCodec<D, R>: Send + Sync + 'static {
    fn schema(&self) -> SchemaRef;

    fn encode(&self, updates: &[(D, R)]) -> Result<RecordBatch>;

    fn decode(&self, batch: &RecordBatch) -> Result<Vec<(D, R)>>;
}

/// Stores serde values in the columns `data` and `diff`.
pub struct SerdeCodec {
    data: ValueColumn,
    diff: ValueColumn,
    schema: SchemaRef,
}

impl SerdeCodec {
    pub fn new<D: DeserializeOwned, R: DeserializeOwned>() -> Self {
        let (data, diff) = (ValueColumn::new::<D>("data"), ValueColumn::new::<R>("diff"));
        Self { schema: Schema::new([data.field.clone(), diff.field.clone()]).into(), data, diff }
    }
}

impl<D: Serialize + DeserializeOwned, R: Serialize + DeserializeOwned> StateCodec<D, R> for SerdeCodec {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn encode(&self, updates: &[(D, R)]) -> Result<RecordBatch> {
        let data = self.data.encode(updates.iter().map(|(data, _)| data))?;
        let diffs = self.diff.encode(updates.iter().map(|(_, diff)| diff))?;
        RecordBatch::try_new(self.schema.clone(), vec![data, diffs])
            .map_err(|cause| error!(Schema(cause), "the updates cannot be made columns ({cause}); change their type"))
    }

    fn decode(&self, batch: &RecordBatch) -> Result<Vec<(D, R)>> {
        Ok(self.data.decode(batch.column(0))?.into_iter().zip(self.diff.decode(batch.column(1))?).collect())
    }
}

/// Merges the runs of a collection, and holds one batch of each at a time.
pub struct Merger<D, R>(pub Arc<dyn StateCodec<D, R>>);

impl<D: Ord + 'static, R: Semigroup + 'static> StateFormat for Merger<D, R> {
    fn schema(&self) -> SchemaRef {
        self.0.schema()
    }

    fn merge(&self, runs: Vec<SortedBatches>, emit: &mut dyn FnMut(RecordBatch) -> Result<()>) -> Result<()> {
        let mut cursors: Vec<_> = runs.into_iter().map(|run| (run, VecDeque::<(D, R)>::new())).collect();
        let mut merged = Vec::new();
        loop {
            for (run, held) in &mut cursors {
                while held.is_empty()
                    && let Some(batch) = run.next()
                {
                    *held = self.0.decode(&batch?)?.into();
                }
            }
            cursors.retain(|(_, held)| !held.is_empty());
            // No run has anything up to the least of their last keys that it has not read yet.
            let last_key = |nth: &usize| cursors[*nth].1.back().map(|(data, _)| data);
            let Some(least) = (0..cursors.len()).min_by_key(last_key) else { break };
            let mut round = Vec::from(std::mem::take(&mut cursors[least].1));
            let last = round.len() - 1;
            for (_, held) in &mut cursors {
                let count = held.partition_point(|(data, _)| *data <= round[last].0);
                round.extend(held.drain(..count));
            }
            consolidate(&mut round);
            merged.append(&mut round);
            let whole = merged.len() - merged.len() % BATCH_ROWS;
            merged[..whole].chunks(BATCH_ROWS).try_for_each(|updates| emit(self.0.encode(updates)?))?;
            merged.drain(..whole);
        }
        if merged.is_empty() { Ok(()) } else { emit(self.0.encode(&merged)?) }
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn a_merge_is_the_sorted_sum_of_its_runs() {
        let codec: Arc<dyn StateCodec<u32, i64>> = Arc::new(SerdeCodec::new::<u32, i64>());
        for seed in 0..60 {
            let (mut rng, mut runs, mut expected) = (StdRng::seed_from_u64(seed), Vec::new(), Vec::new());
            let keys = [5, 300, 20_000][seed as usize % 3];
            for _ in 0..rng.random_range(0..6) {
                let count = rng.random_range(0..keys);
                let mut run = Vec::from_iter((0..count).map(|_| (rng.random_range(0..keys), rng.random_range(-1..=1))));
                consolidate(&mut run);
                let batches: Vec<_> =
                    run.chunks(rng.random_range(1..keys as usize)).map(|own| codec.encode(own)).collect();
                runs.push(Box::new(batches.into_iter()) as SortedBatches);
                expected.extend(run);
            }
            let mut merged = Vec::new();
            Merger(codec.clone()).merge(runs, &mut |batch| codec.decode(&batch).map(|own| merged.extend(own))).unwrap();
            consolidate(&mut expected);
            assert_eq!(merged, expected, "seed {seed}");
        }
    }
}
