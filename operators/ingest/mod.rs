//! Jobs that keep a table from files and other tables, each file and version exactly once.
//!
//! ```text
//! files ─► Planner ─► Feeder (worker 0) ─┐
//!                                        ├─► any query ─► the sink
//! Delta tables ─► sources ───────────────┘
//! ```
//!
//! Worker 0 finds the inputs, decides which are new and what their columns are, and orders all workers to build a
//! job's dataflow. It then reads the files in order, and all workers write.

mod arrivals;
mod driver;
mod feeder;
mod format;
mod inputs;
mod job;
mod ledger;
mod plan;
mod prepare;
mod rejects;
mod remote;
mod types;
mod unchanged;

pub use driver::run;
pub use job::{Batches, Input, Job, Loaded, Observer, Query, Settings, View};
