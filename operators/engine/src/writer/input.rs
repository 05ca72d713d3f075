//! What a writer knows of its input besides the updates: its frontier, its source offsets and its faults.

use std::collections::{BTreeMap, BTreeSet};

use differential_deltalake_core::error::{Result, bail};

use crate::message::{Fault, Offset};

pub struct InputProgress {
    /// The input frontier; `i64::MAX` once the input has closed.
    pub frontier: i64,
    /// The last finite frontier, or the last update's epoch plus one if that is later.
    pub seen: i64,
    /// The offsets that no changeset has taken yet, by epoch.
    offsets: BTreeMap<i64, Vec<Offset>>,
    /// The earliest bad input. It is reported with the barrier that covers it.
    pub fault: Option<Fault>,
    /// How many updates were dropped as already stored, since the last report.
    pub skipped: u64,
    /// If each epoch gets its own version, the epochs with updates that no barrier has covered yet.
    pub waiting_epochs: BTreeSet<i64>,
}

impl InputProgress {
    pub fn new() -> Self {
        Self {
            frontier: i64::MIN,
            seen: i64::MIN,
            offsets: BTreeMap::new(),
            fault: None,
            skipped: 0,
            waiting_epochs: BTreeSet::new(),
        }
    }

    /// Records that the input has something at `epoch`.
    pub fn observe(&mut self, epoch: i64) {
        self.seen = self.seen.max(epoch.saturating_add(1));
    }

    pub fn on_frontier(&mut self, frontier: Option<i64>) {
        self.seen = self.seen.max(frontier.unwrap_or(i64::MIN));
        self.frontier = frontier.unwrap_or(i64::MAX);
    }

    pub fn on_offset(&mut self, offset: Offset) -> Result<()> {
        let Offset { epoch, source, .. } = &offset;
        if *epoch < self.frontier {
            bail!(
                Data,
                "the offset of {source:?} came after epoch {epoch} closed; record it before advancing the input"
            );
        }
        self.observe(*epoch);
        self.keep_offset(offset);
        Ok(())
    }

    pub fn keep_offset(&mut self, offset: Offset) {
        self.offsets.entry(offset.epoch).or_default().push(offset);
    }

    pub fn first_offset_epoch(&self) -> Option<i64> {
        self.offsets.keys().next().copied()
    }

    /// Removes the offsets of the epochs before `upper`.
    pub fn take_offsets(&mut self, upper: i64) -> Vec<Offset> {
        let later = self.offsets.split_off(&upper);
        std::mem::replace(&mut self.offsets, later).into_values().flatten().collect()
    }

    /// Whether more than `limit` closed epochs wait for their barrier.
    pub fn has_more_waiting_epochs_than(&self, limit: usize) -> bool {
        self.waiting_epochs.iter().nth(limit).is_some_and(|epoch| *epoch < self.frontier)
    }
}
