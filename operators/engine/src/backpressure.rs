//! Backpressure: whether a worker's input should wait.
//!
//! Timely's channels are unbounded, so a worker counts the bytes that it has sent and that the writers have not yet
//! acknowledged. A writer also reports when its store has fallen behind.

use serde::{Deserialize, Serialize};

/// A flow-control message between workers.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum FlowControl {
    /// The sender acknowledges this many more of the recipient's bytes.
    Taken(usize),
    /// Whether the sender's writer has fallen behind.
    Congested(bool),
}

pub struct Backpressure {
    budget: usize,
    in_flight: usize,
    /// For each worker, the bytes received from it and not yet acknowledged.
    unacknowledged: Vec<usize>,
    congested: Vec<bool>,
}

impl Backpressure {
    pub fn new(memory_share: usize, workers: usize) -> Self {
        Self {
            budget: memory_share / 4,
            in_flight: 0,
            unacknowledged: vec![0; workers],
            congested: vec![false; workers],
        }
    }

    pub fn has_capacity(&self) -> bool {
        self.in_flight <= self.budget && !self.congested.contains(&true)
    }

    pub fn sent(&mut self, bytes: usize) {
        self.in_flight += bytes;
    }

    /// Counts bytes received from `worker`, and returns an acknowledgement if one is due. A sender's unacknowledged
    /// bytes, summed over all recipients, stay under half of its budget.
    pub fn record_received(&mut self, worker: usize, bytes: usize) -> Option<FlowControl> {
        self.unacknowledged[worker] += bytes;
        let enough = self.unacknowledged[worker] > self.budget / (2 * self.unacknowledged.len());
        enough.then(|| FlowControl::Taken(std::mem::take(&mut self.unacknowledged[worker])))
    }

    pub fn on_flow(&mut self, worker: usize, flow: FlowControl) {
        match flow {
            FlowControl::Taken(bytes) => self.in_flight -= bytes,
            FlowControl::Congested(congested) => self.congested[worker] = congested,
        }
    }
}
