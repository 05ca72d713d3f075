//! The queue of the committer's changes to a writer's index: row remaps, and updates of the stored index. They are
//! applied in order, and between barriers.

use differential_deltalake_core::error::Result;

use super::RowLocations;
use super::remap::PendingRemap;
use crate::compaction::row_remap::WriterRemap;
use crate::message::{IndexUpdate, ToCommitter};

/// If more rows than this wait in remaps behind the first, the remaps go before the next barrier.
const MAX_REMAP_BACKLOG: usize = 1 << 20;

pub enum IndexChange {
    Remap(PendingRemap),
    Update(IndexUpdate),
}

impl RowLocations {
    pub(in crate::writer) fn queue_remap(&mut self, remap: WriterRemap) {
        self.changes.push_back(IndexChange::Remap(PendingRemap::new(remap)));
    }

    pub(in crate::writer) fn queue_update(&mut self, update: IndexUpdate) {
        self.changes.push_back(IndexChange::Update(update));
    }

    /// Forgets the deletes before a durable frontier. A new run that waits in the queue knows only the deletes that
    /// were durable before it, so until then they are all kept.
    pub(in crate::writer) fn on_durable(&mut self, frontier: i64) {
        self.durable = frontier;
        if !self.awaits_new_runs() {
            self.pending_deletes.on_durable(frontier);
        }
    }

    fn awaits_new_runs(&self) -> bool {
        self.changes.iter().any(|change| matches!(change, IndexChange::Update(update) if !update.added.is_empty()))
    }

    pub(in crate::writer) fn has_changes(&self) -> bool {
        !self.changes.is_empty() || self.loaded_rows > self.most_loaded_rows
    }

    /// Whether the changes go before the next barrier, because memory depends on them.
    pub(in crate::writer) fn are_changes_overdue(&self) -> bool {
        let rows = |change: &IndexChange| if let IndexChange::Remap(pending) = change { pending.len() } else { 0 };
        self.changes.iter().skip(1).map(rows).sum::<usize>() > MAX_REMAP_BACKLOG
            || self.awaits_new_runs()
            || self.loaded_rows > self.most_loaded_rows
    }

    /// Applies one step of the first change. If that completes it, returns what the committer must be told.
    pub(in crate::writer) fn apply_change_step(&mut self) -> Result<Option<ToCommitter>> {
        Ok(match self.changes.pop_front() {
            Some(IndexChange::Remap(pending)) => match self.apply_remap_step(pending) {
                Some(rest) => {
                    self.changes.push_front(IndexChange::Remap(rest));
                    None
                }
                None => Some(ToCommitter::Remapped),
            },
            Some(IndexChange::Update(update)) => {
                self.update_covered(update)?;
                self.on_durable(self.durable);
                Some(ToCommitter::IndexUpdated)
            }
            None => {
                self.evict();
                None
            }
        })
    }
}
