//! The row remaps of committed rewrites, kept until every writer has applied them.
//!
//! Until then a writer may report a delete at a row's old location, which the committer translates.

use std::collections::VecDeque;

use super::outbox::CommitterOutbox;
use crate::compaction::row_remap::RowRemap;
use crate::message::{Positions, ToWriter};

pub struct RemapTracker {
    /// Oldest first.
    remaps: VecDeque<RowRemap>,
    /// For each writer, how many of `remaps` it has applied.
    applied: Vec<usize>,
}

impl RemapTracker {
    pub fn new(workers: usize) -> Self {
        Self { remaps: VecDeque::new(), applied: vec![0; workers] }
    }

    pub fn is_empty(&self) -> bool {
        self.remaps.is_empty()
    }

    /// Sends each writer its share of a remap, and keeps the remap.
    pub fn publish(&mut self, mut remap: RowRemap, outbox: &mut CommitterOutbox) {
        for (worker, share) in remap.take_writer_remaps().enumerate() {
            outbox.send(worker, ToWriter::Remapped(share));
        }
        self.remaps.push_back(remap);
    }

    /// Translates positions in rewritten files into the rows' current positions.
    pub fn translate(&self, positions: &mut Positions) {
        for remap in &self.remaps {
            remap.translate(positions);
        }
    }

    pub fn on_applied(&mut self, worker: usize) {
        self.applied[worker] += 1;
    }

    /// Drops the remaps that every writer has applied.
    pub fn retire_applied(&mut self) {
        while !self.applied.contains(&0) {
            self.remaps.pop_front();
            for applied in &mut self.applied {
                *applied -= 1;
            }
        }
    }
}
