//! How far the stream has been committed: its stored and durable frontiers, and its source offsets.

use std::collections::BTreeMap;
use std::time::Duration;

use differential_deltalake_core::options::Trigger;

use super::Claimed;
use crate::message::{Changeset, Commit};

/// Progress that changes no row is committed at most this often, and at the end of the run.
const PROGRESS_PERIOD: Duration = Duration::from_secs(60);

pub struct CommitProgress {
    /// The frontier in the table's `txn` action.
    pub stored: i64,
    /// Every change before this frontier is in the table.
    pub durable: i64,
    /// Each source's latest offset since `stored`, for the next commit.
    pub offsets: BTreeMap<String, String>,
    /// Whether the commit that replaces the table's rows is still to come.
    pub replace_pending: bool,
    /// Whether the reconciliation is still to be committed.
    pub reconcile_pending: bool,
    pub started_at: Duration,
    /// When the last interval was committed.
    pub last_commit_at: Option<Duration>,
    /// The last interval's version, and how long its commit took.
    pub last_latency: Option<(u64, Duration)>,
}

impl CommitProgress {
    pub fn new(Claimed { beginning, .. }: &Claimed, now: Duration) -> Self {
        Self {
            stored: beginning.start,
            durable: beginning.start,
            offsets: BTreeMap::new(),
            replace_pending: beginning.replace,
            reconcile_pending: beginning.reconcile,
            started_at: now,
            last_commit_at: None,
            last_latency: None,
        }
    }

    /// Whether the next interval needs a commit even if it changes nothing.
    pub fn must_commit(&self) -> bool {
        self.replace_pending || self.reconcile_pending
    }

    pub fn is_all_stored(&self) -> bool {
        self.durable == self.stored
    }

    /// When a commit that holds only progress is due.
    pub fn progress_commit_due(&self, trigger: Trigger) -> Duration {
        let period = if let Trigger::Every(period) = trigger { period } else { Duration::ZERO };
        self.last_commit_at.unwrap_or(self.started_at).saturating_add(period.max(PROGRESS_PERIOD))
    }

    /// Takes a changeset's offsets, and keeps the latest of each source.
    pub fn take_offsets(&mut self, changeset: &mut Changeset) {
        changeset.offsets.sort_by_key(|offset| offset.epoch);
        self.offsets.extend(changeset.offsets.drain(..).map(|offset| (offset.source, offset.offset)));
    }

    pub fn on_committed(&mut self, commit: &Commit, now: Duration) {
        (self.stored, self.durable) = (commit.epochs.end, commit.epochs.end);
        (self.replace_pending, self.reconcile_pending) = (false, false);
        self.offsets.clear();
        self.last_commit_at = Some(now);
        self.last_latency = Some((commit.version, commit.elapsed));
    }
}
