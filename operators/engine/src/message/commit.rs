//! What a sink reports to its program about each commit.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// One version that a sink committed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Commit {
    /// The table's new version.
    pub version: u64,
    /// The epochs it covers. The version is the result of all updates before their end, and of no others.
    pub epochs: Range<i64>,
    /// Rows written.
    pub rows_added: u64,
    /// Rows deleted.
    pub rows_removed: u64,
    /// Data files written.
    pub files_added: u64,
    /// Bytes of data files, deletion vectors, side files and log.
    pub bytes_written: u64,
    /// The time from the barrier that closed the epochs until they were durable.
    pub elapsed: Duration,
    /// What `elapsed` is made of.
    pub stages: Stages,
}

/// Where the time of a commit went, in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stages {
    /// Until the last worker had applied the updates to its index.
    pub apply: Duration,
    /// Waiting for earlier commits.
    pub queue: Duration,
    /// Until its data files, deletion vectors and side files were stored.
    pub write: Duration,
    /// Putting the version into the log, with any retries.
    pub commit: Duration,
}
