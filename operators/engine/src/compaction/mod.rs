//! Which files a sink compacts, the jobs that rewrite them, and where their rows go. The `delta` crate does the rewriting.

pub mod job;
pub(crate) mod planner;
pub mod row_remap;
pub mod vector_limit;
