//! How far the stream has been committed: its stored and durable frontiers, and its source offsets.

use std::collections::BTreeMap;
use std::time::Duration;

use differential_deltalake_core::options::Trigger;

use crate::message::{Changeset, Commit, Digest};
use crate::restart::RunStart;

/// Progress that changes no row is committed at most this often, and at the end of the run.
const PROGRESS_PERIOD: Duration = Duration::from_secs(60);

pub struct CommitProgress {
    pub beginning: RunStart,
    /// The frontier in the table's `txn` action.
    pub stored: i64,
    /// Every change before this frontier is in the table.
    pub durable: i64,
    /// Each source's latest offset since `stored`, for the next commit.
    pub offsets: BTreeMap<String, String>,
    /// The digest of the epochs from `stored` to `durable`, for the next commit.
    pub digest: Digest,
    /// Whether the commit that replaces the table's rows is still to come.
    pub replace_pending: bool,
    /// Whether the reconciliation is still to be committed.
    pub reconcile_pending: bool,
    /// Whether the restored view has yet to pass its check.
    pub check_pending: bool,
    pub started_at: Duration,
    /// When the last interval was committed.
    pub last_commit_at: Option<Duration>,
    /// The last interval's version, and how long its commit took.
    pub last_latency: Option<(u64, Duration)>,
}

impl CommitProgress {
    pub fn new(beginning: RunStart, now: Duration) -> Self {
        Self {
            beginning,
            stored: beginning.start,
            durable: beginning.start,
            offsets: BTreeMap::new(),
            digest: Digest::default(),
            replace_pending: beginning.replace,
            reconcile_pending: beginning.reconcile,
            check_pending: beginning.checks(),
            started_at: now,
            last_commit_at: None,
            last_latency: None,
        }
    }

    /// Whether the next interval needs a commit even if it changes nothing.
    pub fn must_commit(&self) -> bool {
        self.replace_pending || self.reconcile_pending
    }

    /// Whether the table's rows are still to be replaced, or compared with a view.
    pub fn is_starting(&self) -> bool {
        self.must_commit() || self.check_pending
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
        self.digest = Digest::default();
        self.last_commit_at = Some(now);
        self.last_latency = Some((commit.version, commit.elapsed));
    }
}
