//! The committer's reads of the log, by which it learns of other writers' commits.
//!
//! A put that succeeds proves that no other writer came first. Without that proof the committer must read the log:
//! after any other put, before it calls updates durable that change nothing, before a job reads data files for a
//! commit, and periodically while it is idle.

use std::time::Duration;

use super::outbox::CommitterOutbox;
use crate::log_requests::LogRequest;

/// How long an idle committer goes without knowing the log's head.
const POLL_PERIOD: Duration = Duration::from_secs(1);

/// Reads are numbered from 1, and at most one is in flight. Each begins after `known`, the last version known.
pub struct LogPoller {
    requested: u64,
    is_reading: bool,
    /// The number of the last read that reached the log's head.
    reached_head: u64,
    /// When the head was last known, by a read or by a commit.
    head_known_at: Duration,
}

impl LogPoller {
    pub fn new(now: Duration) -> Self {
        Self { requested: 0, is_reading: false, reached_head: 0, head_known_at: now }
    }

    pub fn reads_requested(&self) -> u64 {
        self.requested
    }

    pub fn is_reading(&self) -> bool {
        self.is_reading
    }

    /// Requests a read, unless one is in flight.
    pub fn read(&mut self, known: u64, outbox: &mut CommitterOutbox) {
        if !self.is_reading {
            self.is_reading = true;
            self.requested += 1;
            outbox.log(LogRequest::Read(known + 1));
        }
    }

    /// Whether a read later than the first `reads_before` has reached the head. If none has, this requests one.
    pub fn confirm_head(&mut self, reads_before: u64, known: u64, outbox: &mut CommitterOutbox) -> bool {
        let confirmed = self.reached_head > reads_before;
        if !confirmed {
            self.read(known, outbox);
        }
        confirmed
    }

    /// For an idle committer: requests a read if one is due, or returns when it will be.
    pub fn poll(&mut self, now: Duration, known: u64, outbox: &mut CommitterOutbox) -> Option<Duration> {
        let due = self.head_known_at + POLL_PERIOD;
        if !self.is_reading && due > now {
            return Some(due);
        }
        self.read(known, outbox);
        None
    }

    /// A read has ended. One that stopped at the sink's own commit has not `reached_head`.
    pub fn on_read(&mut self, reached_head: bool, now: Duration) {
        self.is_reading = false;
        if reached_head {
            (self.reached_head, self.head_known_at) = (self.requested, now);
        }
    }

    pub fn on_committed(&mut self, now: Duration) {
        self.head_known_at = now;
    }
}
