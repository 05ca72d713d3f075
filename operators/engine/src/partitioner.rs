//! The partitioner, which routes each update to a writer.
//!
//! An update goes to the owner of its fingerprint. Append mode skips that hash exchange, because an insert need not
//! meet any other update: chunks of plain inserts go round-robin, whole and *unpartitioned*. If an epoch holds a
//! retraction after all (or any diff other than 1), every writer is told, and they reshuffle its rows.

use arrow::array::RecordBatch;
use differential_deltalake_core::error::Result;
use differential_deltalake_core::options::WriteMode;
use differential_deltalake_core::row::layout::Layout;
use serde::{Deserialize, Serialize};

use crate::chunk::Chunk;

/// A data message for a writer. It must arrive before that writer's frontier passes its epochs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Routed {
    Updates(Chunk),
    /// This epoch has a diff other than 1. The message comes before the updates that have it.
    Retractions(i64),
}

pub struct Partitioner {
    seed: u64,
    workers: usize,
    /// The worker that gets the next unpartitioned chunk.
    next_worker: usize,
    /// The last epoch in which this partitioner saw a retraction. Once it is set, all rows are partitioned, because a
    /// stream that has had one retraction will probably have more.
    last_epoch_with_retractions: Option<i64>,
}

impl Partitioner {
    pub fn new(seed: u64, worker: usize, workers: usize) -> Self {
        Self { seed, workers, next_worker: worker, last_epoch_with_retractions: None }
    }

    /// Converts and checks input rows, which must be in epoch order. Returns the messages, each with its worker.
    pub fn route(
        &mut self,
        layout: &Layout,
        input: &RecordBatch,
        (epochs, diffs, lines): (&[i64], &[i64], Vec<u64>),
    ) -> Result<Vec<(usize, Routed)>> {
        let batch = layout.conform(input, epochs, diffs)?.into();
        let chunk = Chunk { batch, epochs: epochs.to_vec(), diffs: diffs.to_vec(), keys: Vec::new(), lines };
        let appends = layout.options.write_mode == WriteMode::Append;
        if appends && self.last_epoch_with_retractions.is_none() && diffs.iter().all(|diff| *diff == 1) {
            let to = self.next_worker;
            self.next_worker = (to + 1) % self.workers;
            return Ok(vec![(to, Routed::Updates(chunk))]);
        }
        let (owned, mut routed) = (chunk.by_owner(layout, self.seed, self.workers)?, Vec::new());
        for (epoch, _) in epochs.iter().zip(diffs).filter(|(_, diff)| appends && **diff != 1) {
            if self.last_epoch_with_retractions.replace(*epoch) != Some(*epoch) {
                routed.extend((0..self.workers).map(|to| (to, Routed::Retractions(*epoch))));
            }
        }
        routed.extend(owned.into_iter().map(|(to, chunk)| (to, Routed::Updates(chunk))));
        Ok(routed)
    }
}
