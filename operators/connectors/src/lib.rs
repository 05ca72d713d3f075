//! Jobs that load files and other Delta tables into a table, each file and version exactly once.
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
mod prepare;
mod query;
mod settings;
mod stored_inputs;

pub use driver::run;
pub use explain::explain;
pub use job::{Job, JobInput, Loaded, Observer};
pub use query::{Batches, PlannedQuery, Query, QueryInput, is_text_column, text_column};
pub use settings::Settings;
