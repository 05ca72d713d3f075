//! When the committer reads the log, other than after a put that did not succeed.
//!
//! A commit that lands shows that no other writer came first. Where no commit follows, or work comes before it, the
//! committer must look: before it calls updates durable that change nothing, before it has a data file read for a
//! commit, and now and then while it is idle.

use std::time::Duration;

use differential_deltalake_core::error::Result;

use super::Committer;
use crate::log_requests::{LogEntry, LogRequest};

/// How long an idle committer goes without knowing the log's head.
const POLL_PERIOD: Duration = Duration::from_secs(1);

/// The reads of the log. They are numbered from 1, and one at a time is under way.
pub struct Reads {
    pub asked: u64,
    pub is_under_way: bool,
    /// The last that reached the log's head.
    reached_head: u64,
    /// When the head was last known, by a read or by a commit.
    pub known_at: Duration,
}

impl Reads {
    pub fn new(now: Duration) -> Self {
        Self { asked: 0, is_under_way: false, reached_head: 0, known_at: now }
    }
}

impl Committer {
    pub(super) fn read_log(&mut self) {
        if !std::mem::replace(&mut self.reads.is_under_way, true) {
            self.reads.asked += 1;
            self.log(LogRequest::Read(self.version + 1));
        }
    }

    /// Whether a read after the first `asked` has reached the head. If not, one is asked for.
    pub(super) fn knows_head_after(&mut self, asked: u64) -> bool {
        let knows = self.reads.reached_head > asked;
        if !knows {
            self.read_log();
        }
        knows
    }

    /// Takes in a read that reached the head, with the commits of other writers that it found.
    pub(super) fn on_head(&mut self, entry: Option<LogEntry>, now: Duration) -> Result<()> {
        (self.reads.reached_head, self.reads.known_at) = (self.reads.asked, now);
        entry.map_or(Ok(()), |entry| self.foreign(entry))
    }

    /// Reads the log if the committer has been idle for long enough, and otherwise says when it will have been.
    pub(super) fn poll(&mut self, now: Duration) -> Option<Duration> {
        let due = self.reads.known_at + POLL_PERIOD;
        if self.attempt.is_some() || !self.intervals.is_empty() || self.reads.is_under_way {
            return None;
        } else if due > now {
            return Some(due);
        }
        self.read_log();
        None
    }
}
