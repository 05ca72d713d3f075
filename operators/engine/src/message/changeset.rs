//! A changeset: what some epochs do to the table.

use differential_deltalake_core::row::fingerprint::Fingerprint;
use differential_deltalake_core::row::wire::WireBatch;
use serde::{Deserialize, Serialize};

use super::{FileGroup, PlannedDataFile, Positions, StateChanges};

/// A source's position once an epoch is done.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Offset {
    pub epoch: i64,
    pub source: String,
    pub offset: String,
}

/// What some epochs do to the table: one writer's share, or all writers' merged.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Changeset {
    /// The first and last epoch at which the rows may have changed.
    pub changed: Option<(i64, i64)>,
    pub added: Vec<PlannedDataFile>,
    pub dead: Positions,
    /// For a change feed, the values of the rows in `dead`, if the retractions had them. It may have only some.
    pub retracted: Vec<(FileGroup, WireBatch)>,
    /// The keys that lose a stored row and gain a new one. They are listed only for a change feed.
    pub updated: Vec<Fingerprint>,
    /// The keys that lose a stored row and gain a new one, and were deleted in between.
    pub reinserted: Vec<Fingerprint>,
    pub tombstones: Vec<WireBatch>,
    pub offsets: Vec<Offset>,
    pub state: StateChanges,
    /// Whether some of its files were flushed before its barrier.
    pub flushed_eagerly: bool,
    /// Whether it has updates, even if they change nothing.
    pub has_updates: bool,
    /// How many updates were dropped because an earlier one had a higher sequence.
    pub stale_updates: u64,
}

impl Changeset {
    /// Whether it needs a commit before it is durable. Changes that cancel across epochs do: a later run
    /// that was fed them again could commit the first without the second.
    pub fn needs_commit(&self) -> bool {
        self.changed.is_some() || !self.tombstones.is_empty() || self.state.has_updates()
    }

    /// Widens `changed` to include the epochs from `first` to `last`.
    pub fn note_change(&mut self, first: i64, last: i64) {
        self.changed = Some(self.changed.map_or((first, last), |old| (old.0.min(first), old.1.max(last))));
    }

    pub fn merge(&mut self, other: Changeset) {
        if let Some((first, last)) = other.changed {
            self.note_change(first, last);
        }
        self.flushed_eagerly |= other.flushed_eagerly;
        self.has_updates |= other.has_updates;
        self.stale_updates += other.stale_updates;
        self.added.extend(other.added);
        self.retracted.extend(other.retracted);
        self.updated.extend(other.updated);
        self.reinserted.extend(other.reinserted);
        self.tombstones.extend(other.tombstones);
        self.offsets.extend(other.offsets);
        self.state.merge(other.state);
        for (file, positions) in other.dead {
            *self.dead.entry(file).or_default() |= positions;
        }
    }
}
