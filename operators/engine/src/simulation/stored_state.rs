//! The simulated dataflow's state: what its workers store and restore, and the checks on each version's runs.
//!
//! The one collection counts the values of `v`. An epoch's digest is a made-up number.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::datatypes::Int64Type;

use super::model::Story;
use super::table::SimulatedTable;
use super::{Sabotage, World};
use crate::message::{Digest, StateChanges, StateRun, StateUpdates};

pub type Counts = BTreeMap<i64, i64>;

fn sum(updates: impl IntoIterator<Item = (i64, i64)>) -> Counts {
    let mut counts = Counts::new();
    for (key, diff) in updates {
        *counts.entry(key).or_default() += diff;
    }
    counts.retain(|_, count| *count != 0);
    counts
}

/// What some epochs add to the state.
pub fn state_of(story: &Story, epochs: Range<i64>) -> Counts {
    let updates = epochs.filter_map(|epoch| story.epochs.get(epoch as usize)).flatten();
    sum(updates.map(|(row, diff)| (row.v, *diff)))
}

pub fn digest_of(epochs: Range<i64>) -> Digest {
    Digest(epochs.map(|epoch| 1 << (2 * epoch)).sum(), 0)
}

/// One worker's share of some updates, if it has any.
pub fn share_of(counts: Counts, worker: usize, workers: usize) -> Option<StateUpdates> {
    let (keys, diffs): (Vec<_>, Vec<_>) = counts.into_iter().skip(worker).step_by(workers).unzip();
    let columns =
        [("key", keys), ("diff", diffs)].map(|(name, own)| (name, Arc::new(Int64Array::from(own)) as ArrayRef));
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    (batch.num_rows() > 0).then(|| StateUpdates { collection: "counts".into(), batches: vec![batch.into()] })
}

impl SimulatedTable {
    pub fn stored_state(&self) -> StateChanges {
        self.log.iter().rev().find_map(|version| version.state.clone()).unwrap_or_default()
    }
}

impl World {
    fn add_run(&mut self, counts: Counts, frontier: i64) -> Option<StateRun> {
        let (id, rows) = (self.state_runs.len() as u64, counts.len() as u64);
        self.state_runs.push(counts);
        (rows > 0).then(|| StateRun { collection: "counts".into(), id, files: 1, rows, frontier })
    }

    fn sum_of(&self, runs: &[StateRun]) -> Counts {
        sum(runs.iter().flat_map(|run| self.state_runs[run.id as usize].clone()))
    }

    pub fn store_state(&mut self, updates: &[StateUpdates], frontier: i64) -> Option<StateRun> {
        let batches = updates.iter().flat_map(|own| &own.batches);
        let column = |batch: &RecordBatch, nth| batch.column(nth).as_primitive::<Int64Type>().values().to_vec();
        self.add_run(sum(batches.flat_map(|batch| column(batch, 0).into_iter().zip(column(batch, 1)))), frontier)
    }

    pub fn merge_state(&mut self, runs: &[StateRun]) -> Option<StateRun> {
        let read = &runs[usize::from(self.sabotage == Some(Sabotage::LoseMergedRun))..];
        self.add_run(self.sum_of(read), runs.iter().map(|run| run.frontier).min().unwrap())
    }

    /// Checks the state that the latest version names.
    pub fn check_state(&self) {
        let (StateChanges { runs, digest, .. }, epochs) =
            (self.table.stored_state(), 0..self.table.frontier().unwrap_or(0));
        assert_eq!(self.sum_of(&runs), state_of(&self.story, epochs.clone()), "the state at {epochs:?}");
        assert!(self.stream.mirrors() || digest == digest_of(epochs.clone()), "the digest at {epochs:?}");
    }
}
