//! The durable frontier and the commits of a run, as far as one worker has heard.

use std::collections::VecDeque;

use differential_deltalake_engine::message::Commit;

use super::handle::SinkSummary;

/// How many commits a handle remembers.
const RECENT_COMMITS: usize = 10_000;

#[derive(Default)]
pub struct DurableProgress {
    /// The first epoch that is not durable. `None` until the table is claimed.
    pub frontier: Option<i64>,
    /// Oldest first.
    pub recent_commits: VecDeque<Commit>,
    commit_count: u64,
    rows_added: u64,
    rows_removed: u64,
}

impl DurableProgress {
    pub fn on_commit(&mut self, commit: &Commit) {
        self.commit_count += 1;
        self.rows_added += commit.rows_added;
        self.rows_removed += commit.rows_removed;
        if self.recent_commits.len() == RECENT_COMMITS {
            self.recent_commits.pop_front();
        }
        self.recent_commits.push_back(commit.clone());
    }

    /// Builds a finished run's summary. The arguments are what only the committer knows.
    pub fn summary(&self, version: u64, skipped_updates: u64, stale_updates: u64) -> SinkSummary {
        SinkSummary {
            version,
            frontier: self.frontier.unwrap_or_default(),
            commits: self.recent_commits.clone().into(),
            commit_count: self.commit_count,
            rows_added: self.rows_added,
            rows_removed: self.rows_removed,
            skipped_updates,
            stale_updates,
        }
    }
}
