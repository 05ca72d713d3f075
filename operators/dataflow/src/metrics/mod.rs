//! A sink's metrics and log events, for its handle, the `metrics` facade and `tracing`.
//!
//! ```text
//! worker ─► Meter ─► Metrics, a snapshot ─► the handle, the run record, /health
//!             └────► Series, twice a second ─► the facade's recorder
//! ```
//!
//! A worker only updates plain numbers. Other threads read them, so reports stay current while the worker waits for a
//! stalled store.

pub mod backlog;
#[cfg(feature = "prometheus")]
pub mod http;
pub mod meter;
pub mod series;
#[cfg(feature = "prometheus")]
pub mod server;

use std::time::Duration;

use differential_deltalake_delta::table_statistics::TableStatistics;
use differential_deltalake_engine::committer::Counters;
use differential_deltalake_engine::message::Stages;
use serde::{Deserialize, Serialize};

use self::backlog::InputLag;

/// A sink's counts since its run began, and its state now, as far as one worker has heard.
///
/// Each field covers the whole sink, unless it says "this worker".
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Metrics {
    /// Updates that were fed on this worker.
    pub updates_in: u64,
    /// Updates that the exchange gave to this worker.
    pub worker_updates: u64,
    /// The busiest worker's updates divided by the mean. It is 1 if the workers share the updates evenly.
    pub skew: f64,
    /// The keys in this worker's index.
    pub index_rows: u64,
    /// The memory of this worker's index.
    pub index_bytes: u64,
    /// The time that this worker's input spent under backpressure.
    pub backpressure: Duration,
    /// This worker's requests to the store that were retried.
    pub store_retries: u64,

    /// The first epoch that is still open.
    pub input_frontier: Option<i64>,
    /// The first epoch that is not durable. `None` until the table is claimed.
    pub durable_frontier: Option<i64>,
    /// How many epochs are closed and not durable.
    pub lag_epochs: u64,
    /// How far the table is behind: the longest lag of any of `inputs`, or the time since the oldest of those epochs closed.
    pub lag: Duration,
    /// On worker 0, how far the table is behind each input that one of this library's sources reads.
    pub inputs: Vec<InputLag>,
    /// How long work has waited, beyond the trigger's period, while nothing became durable.
    pub stalled: Duration,

    /// The version of the last commit of epochs, or else of the claim.
    pub version: Option<u64>,
    /// Commits of epochs, which leaves out claims and compactions.
    pub commit_count: u64,
    /// Rows written.
    pub rows_added: u64,
    /// Rows deleted.
    pub rows_removed: u64,
    /// Data files that those commits wrote.
    pub files_added: u64,
    /// All the bytes that those commits wrote.
    pub bytes_written: u64,
    /// The time that those commits took, summed by stage.
    pub stages: Stages,
    /// Puts of a commit that got no clear reply.
    pub commit_retries: u64,
    /// Versions that another writer took first.
    pub conflicts: u64,
    /// Updates that were dropped because their key already had a higher sequence.
    pub stale_updates: u64,
    /// On worker 0, the bad records that went to a rejects file.
    pub rejected_records: u64,
    /// On worker 0, the input files that were set aside whole.
    pub rejected_files: u64,
    /// On worker 0, how often a run that follows its inputs has started again by itself.
    pub restarts: u64,

    /// Commits of compactions.
    pub compactions: u64,
    /// Compactions that failed, and are tried again later.
    pub compaction_failures: u64,
    /// The bytes that compactions wrote.
    pub compaction_bytes: u64,

    /// The table's live files.
    pub files: u64,
    /// Live files below a quarter of `target_file_size`.
    pub small_files: u64,
    /// The size of the live files.
    pub table_bytes: u64,
    /// Rows of the live files that deletion vectors hide.
    pub dead_rows: u64,
}

/// How many updates a worker was fed by its input, and how many it received from the exchange.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct WorkerLoad {
    pub fed: u64,
    pub received: u64,
}

/// The numbers that only worker 0 knows, which it broadcasts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SinkTotals {
    pub counters: Counters,
    pub table_statistics: TableStatistics,
    /// The sum over all workers, as of their last reports.
    pub load: WorkerLoad,
    pub skew: f64,
}
