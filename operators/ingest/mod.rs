//! Jobs that keep a table from files and other tables, each file and version exactly once.
//!
//! ```text
//! files ─► Selector ─► Planner ─► Feeder (worker 0) ─┐
//!                                                    ├─► any query ─► the sink
//! Delta tables ─► sources ───────────────────────────┘
//! ```
//!
//! Worker 0 finds the inputs, decides which are new and what their columns are, and orders all workers to build a
//! job's dataflow. It then reads the files in order, and all workers write.

mod arrivals;
mod driver;
mod feeder;
mod format;
mod hive;
mod input_file;
mod inputs;
mod job;
mod late;
mod lease;
mod ledger;
mod left_out;
mod matching;
mod moves;
mod plan;
mod prepare;
mod rejects;
mod remote;
mod selection;
mod stream;
mod truncate;
mod types;
mod unchanged;
mod widening;

pub use driver::run;
#[cfg(feature = "cli")]
pub use format::{NULL_MARK, is_value};
pub use job::{Batches, Input, Job, Loaded, Observer, Query, Settings, View};
