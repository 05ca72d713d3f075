//! Which writer gets which updates.
//!
//! An update goes to the owner of its fingerprint. In `append` an insert need meet no other update unless something is
//! retracted, so chunks of plain inserts travel whole and *unowned*, to each worker in turn. Every writer is told of an
//! epoch that turns out to be *mixed*, with some other diff, and they then bring its rows to their owners.

use arrow::array::RecordBatch;
use differential_deltalake_core::error::Result;
use differential_deltalake_core::options::WriteMode;
use differential_deltalake_core::row::layout::Layout;
use serde::{Deserialize, Serialize};

use crate::chunk::Chunk;

/// For a writer. It must arrive before that writer's frontier passes its epochs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Routed {
    Updates(Chunk),
    /// Comes before the updates that make the epoch mixed.
    Retractions(i64),
}

pub struct Partitioner {
    seed: u64,
    workers: usize,
    /// The worker that gets the next unowned chunk.
    turn: usize,
    /// The last epoch that this dealer found mixed. A stream that has had one will likely have more.
    epochs_with_retractions: Option<i64>,
}

impl Partitioner {
    pub fn new(seed: u64, worker: usize, workers: usize) -> Self {
        Self { seed, workers, turn: worker, epochs_with_retractions: None }
    }

    /// Converts and checks input rows, which are in epoch order, and gives what to send to each worker.
    pub fn route(
        &mut self,
        layout: &Layout,
        input: &RecordBatch,
        (epochs, diffs, lines): (&[i64], &[i64], Vec<u64>),
    ) -> Result<Vec<(usize, Routed)>> {
        let batch = layout.conform(input, epochs, diffs)?.into();
        let chunk = Chunk { batch, epochs: epochs.to_vec(), diffs: diffs.to_vec(), keys: Vec::new(), lines };
        let appends = layout.options.write_mode == WriteMode::Append;
        if appends && self.epochs_with_retractions.is_none() && diffs.iter().all(|diff| *diff == 1) {
            let to = self.turn;
            self.turn = (to + 1) % self.workers;
            return Ok(vec![(to, Routed::Updates(chunk))]);
        }
        let (owned, mut routed) = (chunk.by_owner(layout, self.seed, self.workers)?, Vec::new());
        for (epoch, _) in epochs.iter().zip(diffs).filter(|(_, diff)| appends && **diff != 1) {
            if self.epochs_with_retractions.replace(*epoch) != Some(*epoch) {
                routed.extend((0..self.workers).map(|to| (to, Routed::Retractions(*epoch))));
            }
        }
        routed.extend(owned.into_iter().map(|(to, chunk)| (to, Routed::Updates(chunk))));
        Ok(routed)
    }
}
