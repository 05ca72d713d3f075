//! A writer's share of the dataflow's state. It holds each epoch's updates until a barrier covers them, and then stores
//! them or passes them on with its report.

use std::collections::BTreeMap;

use super::{Writer, WriterEffect};
use crate::message::{BarrierReport, Digest, StateChanges, StateRun, StateUpdates};

/// A changeset's updates of one collection go to the committer up to this size. The writer stores more by itself.
const MAX_REPORTED_BYTES: usize = 256 << 10;

/// What one epoch adds to the state.
#[derive(Clone, Default)]
pub struct EpochState {
    updates: Vec<StateUpdates>,
    bytes: usize,
    digest: Digest,
    /// How many of the sink's updates are in the digest.
    digested: u64,
}

pub type StateByEpoch = BTreeMap<i64, EpochState>;

pub struct PendingState {
    epochs: StateByEpoch,
    /// The size of the updates in `epochs`.
    pub bytes: usize,
    pub(crate) max_reported_bytes: usize,
    /// How many [`WriterEffect::StoreState`] have not been answered.
    storing: usize,
    /// The runs that the active barrier has stored.
    stored: Vec<StateRun>,
}

impl PendingState {
    pub(super) fn new() -> Self {
        Self {
            epochs: BTreeMap::new(),
            bytes: 0,
            max_reported_bytes: MAX_REPORTED_BYTES,
            storing: 0,
            stored: Vec::new(),
        }
    }

    pub(super) fn first_epoch(&self) -> Option<i64> {
        self.epochs.keys().next().copied()
    }

    pub(super) fn take_before(&mut self, upper: i64) -> StateByEpoch {
        let later = self.epochs.split_off(&upper);
        let taken = std::mem::replace(&mut self.epochs, later);
        self.bytes -= taken.values().map(|epoch| epoch.bytes).sum::<usize>();
        taken
    }

    /// Holds epochs again after a rollback.
    pub(super) fn put_back(&mut self, epochs: StateByEpoch) {
        self.bytes += epochs.values().map(|epoch| epoch.bytes).sum::<usize>();
        self.epochs.extend(epochs);
    }

    pub(super) fn is_storing(&self) -> bool {
        self.storing > 0
    }

    /// Adds the runs that were stored to their changesets.
    pub(super) fn report_runs(&mut self, report: &mut BarrierReport) {
        for run in self.stored.drain(..) {
            report.changesets.entry(run.frontier).or_default().state.runs.push(run);
        }
    }

    /// Drops the epochs before `start`, which the table holds, and reports their digest for the check. Those before
    /// `skip_from` can only be the restored view.
    pub(super) fn drop_stored(&mut self, start: i64, skip_from: i64, report: &mut BarrierReport) {
        for (epoch, state) in self.take_before(start) {
            report.restored.digest += state.digest;
            if epoch < skip_from {
                report.restored.has_rows |= state.digested > 0;
            } else {
                report.skipped += state.digested;
            }
        }
    }
}

impl Writer {
    /// Takes this worker's updates of a collection. Call it before the input frontier passes their epoch.
    pub fn on_state(&mut self, epoch: i64, updates: StateUpdates) {
        self.input.observe(epoch);
        let (state, bytes) = (self.stored_state.epochs.entry(epoch).or_default(), updates.bytes());
        state.updates.push(updates);
        state.bytes += bytes;
        self.stored_state.bytes += bytes;
    }

    /// Takes the digest of `count` of the sink's updates. Call it before the input frontier passes their epoch.
    pub fn on_digest(&mut self, epoch: i64, digest: Digest, count: u64) {
        let state = self.stored_state.epochs.entry(epoch).or_default();
        state.digest += digest;
        state.digested += count;
    }

    /// `run` is `None` if the updates cancelled.
    pub fn on_state_stored(&mut self, run: Option<StateRun>) {
        self.stored_state.storing -= 1;
        self.stored_state.stored.extend(run);
    }

    /// Makes the state of the changeset that ends at `upper`, and begins to store what is too large to report.
    pub(super) fn state_changes(&mut self, epochs: StateByEpoch, upper: i64) -> StateChanges {
        let (mut changes, mut by_collection) = (StateChanges::default(), BTreeMap::<_, Vec<_>>::new());
        for (epoch, EpochState { updates, digest, .. }) in epochs {
            changes.digest += digest;
            changes.is_rebuilt |= epoch < self.config.beginning.start && !updates.is_empty();
            for updates in updates {
                by_collection.entry(updates.collection.clone()).or_default().push(updates);
            }
        }
        for updates in by_collection.into_values() {
            if updates.iter().map(StateUpdates::bytes).sum::<usize>() <= self.stored_state.max_reported_bytes {
                changes.updates.extend(updates);
            } else {
                self.stored_state.storing += 1;
                self.effects.push(WriterEffect::StoreState(updates, upper));
            }
        }
        changes
    }
}
