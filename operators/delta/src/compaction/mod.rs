//! Rewrites data files, for a sink's compaction and copy on write, and for `Optimize`. The engine plans a sink's
//! rewrites.

mod external_sort;
pub mod jobs;
pub mod optimize;
pub(crate) mod rewrite;
mod zorder;
