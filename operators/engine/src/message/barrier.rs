//! A barrier, and a writer's report on it.

use std::collections::BTreeMap;

use differential_deltalake_core::error::Error;
use differential_deltalake_core::row::table_spec::TableSpec;
use serde::{Deserialize, Serialize};

use super::{Changeset, Digest};

/// Asks the writers for the updates of `[lower, upper)`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Barrier {
    pub lower: i64,
    pub upper: i64,
    pub grouping: Grouping,
    /// The frontier that the run resumed from.
    pub start: i64,
    /// Updates from this epoch up to `start` are dropped. Earlier ones are an error.
    pub skip_from: i64,
    /// Milliseconds since 1970, for tombstones.
    pub now: i64,
    /// The table's schema from this barrier on, if it changes.
    pub table_spec: Option<Box<TableSpec>>,
    /// The first epoch whose columns the table cannot take.
    pub fault: Option<Fault>,
}

/// How a barrier's epochs are grouped into changesets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Grouping {
    /// One changeset for the whole barrier.
    Whole,
    /// One changeset for each epoch that has updates.
    ByEpoch,
    /// One changeset, in which all updates count as one epoch and make up the whole view.
    Reconcile,
    /// No change. The updates before the run's first epoch are the view that the restored state gives, and any
    /// difference from the table is a fault.
    Check,
}

/// An error that belongs to an epoch. The epochs before it can still be committed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    pub epoch: i64,
    /// Whether a write mode's rule found it. Other faults drop rows, which can then break the rules.
    pub by_rule: bool,
    pub error: Error,
}

impl Fault {
    /// Keeps the earlier of two faults in `slot`.
    pub fn keep_earliest(self, slot: &mut Option<Fault>) {
        if slot.as_ref().is_none_or(|kept| (self.epoch, self.by_rule) < (kept.epoch, kept.by_rule)) {
            *slot = Some(self);
        }
    }
}

/// A writer's answer to a barrier.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BarrierReport {
    /// Keyed by the frontier at which each ends.
    pub changesets: BTreeMap<i64, Changeset>,
    pub fault: Option<Fault>,
    /// Updates dropped as already stored.
    pub skipped: u64,
    pub restored: RestoredView,
}

/// What a check found before the run's first epoch, in a mode that keeps a digest.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct RestoredView {
    pub digest: Digest,
    /// Whether the restored state gave any update.
    pub has_rows: bool,
}
