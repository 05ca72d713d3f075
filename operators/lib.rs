//! Timely and differential dataflow operators that keep a Delta Lake table equal to a collection.
//!
//! [`SinkDelta::sink_delta`] turns a collection's updates into Delta commits as its frontier moves, and
//! [`SinkDeltaArrow::sink_delta_arrow`] does so for Arrow batches. The sink remembers where each row is,
//! so a delete costs one bit in a deletion vector and reads no data.
//!
//! ```
//! use differential_dataflow::input::Input;
//! use differential_deltalake::{Cluster, Restart, SinkDelta, SinkOptions};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # std::env::set_current_dir(&folder).unwrap();
//! let options = SinkOptions::new("lake/words").column_names(["word", "count"]).on_restart(Restart::Reconcile);
//! let summaries = Cluster::new(2).run(move |worker| {
//!     let (mut words, sink) = worker.dataflow::<u64, _, _>(|scope| {
//!         let (input, words) = scope.new_collection::<String, isize>();
//!         (input, words.count().sink_delta(&options))
//!     });
//!     words.insert("delta".to_string());
//!     drop(words);
//!     sink.finish(worker)
//! })?;
//! assert_eq!(summaries[0].rows_added, 1);
//! # Ok::<(), differential_deltalake::Error>(())
//! ```
//!
//! An *epoch* is a time of the dataflow, a *version* is one of the table, and a *frontier* is the first
//! epoch that is not yet done. [`History`] maps between them.
//!
//! [`SourceDelta`] reads a table as a collection, so that a chain of tables is exactly once from end to end.
//!
//! With the feature `sql`, `Sql` keeps tables from files and other tables with no dataflow code.
//!
//! A sink compacts and vacuums its own table. [`Optimize`], [`Vacuum`], [`Verify`] and [`Restore`] work on demand.
//!
//! Sinks report to the `metrics` facade and to `tracing`. [`Metrics`] is a snapshot, and [`Advise`] reviews a table.

#[cfg(feature = "sql")]
pub use differential_deltalake_connectors::Loaded;
pub use differential_deltalake_core::diff_batch::DiffBatch;
pub use differential_deltalake_core::options::{
    AfterRestore, CacheCounts, Compression, FileCache, Restart, SinkOptions, TableLocation, Trigger, WriteMode,
};
pub use differential_deltalake_core::{Error, ErrorKind, Result};
#[cfg(feature = "prometheus")]
pub use differential_deltalake_dataflow::serve_metrics;
pub use differential_deltalake_dataflow::{
    Cluster, CommonEpoch, DeltaSink, DeltaSource, Epoch, Joins, Metrics, ResumePoint, ResumePoints, SharedTable,
    SinkDelta, SinkDeltaArrow, SinkSummary, SourceDelta, common_epoch, resume_together,
};
pub use differential_deltalake_delta::{
    Advise, EpochVersion, Finding, History, Optimize, Optimized, Progress, Restore, Restored, SourceOptions,
    SourceSummary, Vacuum, Vacuumed, Verified, Verify, Version,
};
pub use differential_deltalake_engine::message::{Commit, Stages};
#[cfg(feature = "sql")]
pub use differential_deltalake_sql::Sql;
/// The crates whose types this library's functions take, at the versions that it uses.
pub use {arrow, differential_dataflow, object_store, timely};
