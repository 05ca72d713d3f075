//! What the committer is doing, and what has happened to it, for whoever watches.

use serde::{Deserialize, Serialize};

use super::Committer;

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
    pub fn activity(&self) -> Activity {
        match &self.attempt {
            _ if self.repairs.is_scanning() => Activity::Start,
            Some(attempt) if attempt.put_at.is_some() => Activity::Commit,
            _ if !self.intervals.queue.is_empty() => Activity::Write,
            _ if !self.intervals.is_empty() || self.intervals.fault.is_some() => Activity::Apply,
            _ if self.barrier_trigger.ended() => Activity::Finish,
            _ => Activity::Input,
        }
    }
}
