//! Timely and differential dataflow operators that keep a Delta Lake table equal to a collection, exactly once.
//!
//! A differential *collection* is a set of rows that changes over time. [`SinkDelta::sink_delta`] commits those changes
//! to a table. The sink remembers where each row is, so a delete or an update sets one bit in a deletion vector, where
//! a MERGE would scan or rewrite files. Spark, Trino, DuckDB and Polars can read the table meanwhile.
//!
//! This program keeps the count of each word in the table `lake/words`:
//!
//! ```
//! use differential_dataflow::input::Input;
//! use differential_deltalake::{Cluster, Persist, SinkDelta, SinkOptions};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # std::env::set_current_dir(&folder).unwrap();
//! let options = SinkOptions::new("lake/words").column_names(["word", "count"]);
//! let summaries = Cluster::new(2).run(move |worker| {
//!     let (mut words, sink) = worker.dataflow::<u64, _, _>(|scope| {
//!         let (input, words) = scope.new_collection::<String, isize>();
//!         (input, words.persist("words").count().sink_delta(&options))
//!     });
//!     words.advance_to(sink.resume_epoch(worker)?);
//!     words.insert("delta".to_string());
//!     drop(words);
//!     sink.finish(worker)
//! })?;
//! assert_eq!(summaries[0].rows_added, 1);
//! # Ok::<(), differential_deltalake::Error>(())
//! ```
//!
//! # Terms
//!
//! - An *epoch* is a time of the dataflow: it numbers a batch of changes.
//! - A *frontier* is the first epoch that is not yet complete.
//! - A *version* is one of the Delta table. It holds every change before some frontier, and no other. [`History`] maps
//!   between versions and epochs.
//! - A *stream* is what one `app_id` has written to a table. A run *claims* its stream when it starts, which stops any
//!   earlier run of that stream.
//!
//! # Where to look
//!
//! | To | Use |
//! |---|---|
//! | Write serde rows or Arrow batches | [`SinkDelta`] or [`SinkDeltaArrow`], with [`SinkOptions`] and a [`WriteMode`] |
//! | Wait for commits, store offsets and restart | [`DeltaSink`], [`Restart`], [`resume_together`] |
//! | Keep the state of joins and aggregates across restarts | [`Persist`] |
//! | Read a table as a collection, or follow its changes | [`SourceDelta`], with [`SourceOptions`] |
//! | Join without shuffling the large side | [`Joins`], [`SharedTable`] |
//! | Run workers on one machine or several | [`Cluster`] |
//! | Maintain a table beyond what its sink does | [`Optimize`], [`Vacuum`], [`Verify`], [`Restore`], [`Advise`] |
//! | Delete rows by a condition, and erase them for good | [`Delete`] |
//! | Watch a sink | [`Metrics`], and the `metrics` and `tracing` crates, to which sinks report |
//! | Handle a failure | [`Error`], whose [`ErrorKind`] says what to do |
//!
//! # Cargo features
//!
//! None is on by default, and local tables need none.
//!
//! | Feature | Adds |
//! |---|---|
//! | `s3`, `azure`, `gcs` | Tables at the URLs of those object stores |
//! | `catalogs` | Tables by their names in Unity Catalog and AWS Glue, and all three stores |
//! | `constraints` | Writing to tables with CHECK constraints, invariants, generated columns and defaults |
//! | `deltalake` | `DeltaTableLocation`, by which an open `deltalake::DeltaTable` names a sink or a source |
//! | `sql` | `Sql`, which keeps tables from SQL queries over files and other tables, and `constraints` |
//! | `postgres` | `Replicate`, which keeps a PostgreSQL database's tables in Delta, and lets a dataflow read them |
//! | `kafka` | `SourceKafka`, which reads a topic as a collection |
//! | `prometheus` | `serve_metrics`, an HTTP server for `/metrics` and `/health` |

/// The crates whose types this library's functions take, at the versions that it uses.
pub use {arrow, differential_dataflow, object_store, timely};

#[cfg(any(feature = "sql", feature = "postgres"))]
pub use differential_deltalake_connectors::Loaded;
#[cfg(feature = "kafka")]
pub use differential_deltalake_connectors::{KafkaOptions, KafkaRecord, KafkaSource, SourceKafka};
#[cfg(feature = "postgres")]
pub use differential_deltalake_connectors::{Replica, Replicate};
pub use differential_deltalake_core::diff_batch::DiffBatch;
pub use differential_deltalake_core::options::{
    AfterRestore, CacheCounts, Compression, FileCache, Restart, SinkOptions, TableLocation, Trigger, WriteMode,
};
pub use differential_deltalake_core::{Error, ErrorKind, Result};
#[cfg(feature = "prometheus")]
pub use differential_deltalake_dataflow::serve_metrics;
pub use differential_deltalake_dataflow::{
    Cluster, CommonEpoch, DeltaSink, DeltaSource, Epoch, InputLag, Joins, Metrics, Persist, ResumePoint, ResumePoints,
    SharedTable, SinkDelta, SinkDeltaArrow, SinkSummary, SourceDelta, common_epoch, resume_together,
};
#[cfg(feature = "deltalake")]
pub use differential_deltalake_delta::DeltaTableLocation;
pub use differential_deltalake_delta::{
    Advise, Delete, Deleted, EpochVersion, Finding, History, Optimize, Optimized, Progress, Purged, Restore, Restored,
    SourceOptions, SourceSummary, Vacuum, Vacuumed, Verified, Verify, Version,
};
pub use differential_deltalake_engine::message::{Commit, Stages};
#[cfg(feature = "sql")]
pub use differential_deltalake_sql::Sql;
