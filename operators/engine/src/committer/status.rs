//! The committer's activity and counters, for metrics and run records.

use serde::{Deserialize, Serialize};

use super::Committer;
use super::state::CommitterState;

/// What a run's oldest unfinished work is waiting for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Activity {
    /// Claiming the table, or reading its keys.
    Start,
    Input,
    Apply,
    Write,
    Commit,
    /// The last compactions and checkpoint.
    Finish,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counters {
    pub conflicts: u64,
    pub stale_updates: u64,
    pub commit_retries: u64,
    pub compactions: u64,
    pub compaction_failures: u64,
    pub compaction_bytes: u64,
}

impl Committer {
    /// The last version that it has written or read.
    pub fn log_version(&self) -> u64 {
        self.table.version
    }

    pub fn activity(&self) -> Activity {
        if matches!(self.state, CommitterState::Indexing(_) | CommitterState::Scanning(_)) {
            Activity::Start
        } else if self.state.attempt().is_some_and(|attempt| attempt.put_at.is_some()) {
            Activity::Commit
        } else if !self.batcher.queue.is_empty() {
            Activity::Write
        } else if !self.batcher.is_empty() || self.batcher.fault.is_some() {
            Activity::Apply
        } else if self.batcher.trigger.ended() {
            Activity::Finish
        } else {
            Activity::Input
        }
    }
}
