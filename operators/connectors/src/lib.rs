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

mod change_events;
mod driver;
mod files;
mod job;
mod prepare;
mod stream;

pub use driver::run;
pub use job::{Batches, Job, JobInput, Loaded, Observer, PlannedQuery, Query, Settings};
