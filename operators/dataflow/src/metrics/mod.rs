//! Counters and events: what a sink tells its handle, the `metrics` facade and the log.
//!
//! ```text
//! worker ─► Meter ─► Metrics, a snapshot ─► the handle, the run's record, the health route
//!             └────► Series, twice a second ─► the facade's recorder
//! ```
//!
//! A worker only adds to plain numbers. Others read them, so they stay true while it waits for a stalled store.

#[cfg(feature = "prometheus")]
pub mod http;
pub(crate) mod meter;
pub mod series;
#[cfg(feature = "prometheus")]
pub mod server;

use std::time::Duration;

use differential_deltalake_delta::table_statistics::TableStatistics;
use differential_deltalake_engine::committer::Counters;
use differential_deltalake_engine::message::Stages;
use serde::{Deserialize, Serialize};

/// A sink's counts since its run began, and its state now, as far as one worker has heard.
///
/// They are of the whole sink, unless they say "this worker".
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Metrics {
    /// Updates that were fed on this worker.
    pub updates_in: u64,
    /// Updates that the exchange gave to this worker.
    pub worker_updates: u64,
    /// The most updates that any worker was given, over the mean. It is 1 where they share evenly.
    pub skew: f64,
    /// The keys in this worker's index.
    pub index_rows: u64,
    /// The memory of this worker's index.
    pub index_bytes: u64,
    /// The time for which this worker's input had no room.
    pub backpressure: Duration,
    /// This worker's requests to the store that were made again.
    pub store_retries: u64,

    /// The first epoch that is still open.
    pub input_frontier: Option<i64>,
    /// The first epoch that is not durable. `None` until the table is claimed.
    pub durable_frontier: Option<i64>,
    /// How many epochs are closed and not durable.
    pub lag_epochs: u64,
    /// How long ago the oldest of them closed.
    pub lag: Duration,
    /// How long work has waited, beyond the trigger's period, while nothing became durable.
    pub stalled: Duration,

    /// The version of the last commit of epochs, or else of the claim.
    pub version: Option<u64>,
    /// Commits of epochs.
    pub commit_count: u64,
    /// Rows written.
    pub rows_added: u64,
    /// Rows deleted.
    pub rows_removed: u64,
    /// Data files that those commits wrote.
    pub files_added: u64,
    /// All the bytes that they wrote.
    pub bytes_written: u64,
    /// Their time, summed by stage.
    pub stages: Stages,
    /// Puts of a commit that got no clear reply.
    pub commit_retries: u64,
    /// Versions that another writer took first.
    pub conflicts: u64,
    /// Updates that were dropped because their key already had a higher sequence.
    pub stale_updates: u64,

    /// Commits of compactions.
    pub compactions: u64,
    /// Compactions that failed, and are tried again later.
    pub compaction_failures: u64,
    /// The bytes that compactions wrote.
    pub compaction_bytes: u64,

    /// The table's live files.
    pub files: u64,
    /// Those below a quarter of `target_file_size`.
    pub small_files: u64,
    /// The size of the live files.
    pub table_bytes: u64,
    /// Their rows that deletion vectors hide.
    pub dead_rows: u64,
}

/// What a worker has been fed, and been given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Load {
    pub fed: u64,
    pub given: u64,
}

/// What only worker 0 knows, and tells the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    pub counters: Counters,
    pub table_statistics: TableStatistics,
    /// Of all workers, as of their last reports.
    pub load: Load,
    pub skew: f64,
}
