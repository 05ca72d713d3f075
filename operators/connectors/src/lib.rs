//! Jobs that load files, topics and other Delta tables into a table, each file, record and version exactly once. A
//! database is replicated by the module `postgres`, and a job reads its Delta tables.
//!
//! ```text
//! files ─► FileSelector ─► FilePlanner ─► Feeder (worker 0) ─┐
//!                                                            ├─► optional query ─► sink
//! Delta tables ─► sources ───────────────────────────────────┘
//! ```
//!
//! Worker 0 lists the inputs, decides which are new and what their columns are, and tells all workers to build the
//! job's dataflow. It then reads the files in order, and all workers write.

mod change_events;
mod driver;
mod explain;
mod files;
mod input_writer;
mod job;
mod kafka;
#[cfg(feature = "postgres")]
mod postgres;
mod prepare;
mod query;
mod reader_threads;
mod settings;
mod stored_inputs;
mod supervisor;

pub use driver::run;
pub use explain::explain;
pub use job::{Job, JobInput, Loaded, LoggingObserver, Observer};
#[cfg(feature = "kafka")]
pub use kafka::{KafkaOptions, KafkaRecord, KafkaSource, SourceKafka};
#[cfg(feature = "postgres")]
pub use postgres::{Replica, Replicate, Replication};
pub use query::{Batches, PlannedQuery, Query, QueryInput, is_text_column, text_column};
pub use settings::Settings;
