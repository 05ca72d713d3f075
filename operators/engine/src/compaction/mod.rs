//! Compaction and other rewrites: which files to rewrite, the jobs that do it, and where their rows go.
//!
//! The `delta` crate runs the jobs.

pub(crate) mod copy_on_write;
pub mod job;
pub(crate) mod planner;
pub mod row_remap;
pub mod vector_limit;
