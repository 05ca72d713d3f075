//! Backpressure: whether a worker's input should wait.
//!
//! Timely's channels are unbounded, so a worker counts the bytes that it has sent and that writers
//! have not yet taken. Writers also say when their store has fallen behind.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Flow {
    /// The sender has taken this many more of the recipient's bytes.
    Taken(usize),
    Congested(bool),
}

pub struct Backpressure {
    budget: usize,
    on_their_way: usize,
    /// Bytes taken from each worker that it has not been told of.
    untold: Vec<usize>,
    congested: Vec<bool>,
}

impl Backpressure {
    pub fn new(memory_share: usize, workers: usize) -> Self {
        Self { budget: memory_share / 4, on_their_way: 0, untold: vec![0; workers], congested: vec![false; workers] }
    }

    pub fn has_room(&self) -> bool {
        self.on_their_way <= self.budget && !self.congested.contains(&true)
    }

    pub fn sent(&mut self, bytes: usize) {
        self.on_their_way += bytes;
    }

    /// Notes bytes from `worker`, and gives what to tell it. All that is untold stays under half a budget.
    pub fn took(&mut self, worker: usize, bytes: usize) -> Option<Flow> {
        self.untold[worker] += bytes;
        let enough = self.untold[worker] > self.budget / (2 * self.untold.len());
        enough.then(|| Flow::Taken(std::mem::take(&mut self.untold[worker])))
    }

    pub fn on_flow(&mut self, worker: usize, flow: Flow) {
        match flow {
            Flow::Taken(bytes) => self.on_their_way -= bytes,
            Flow::Congested(congested) => self.congested[worker] = congested,
        }
    }
}
