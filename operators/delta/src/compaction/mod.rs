//! Rewrites data files: for a sink's compactions and copy on write, and for `Optimize`. The engine plans a sink's.

mod external_sort;
pub mod jobs;
pub mod optimize;
pub(crate) mod rewrite;
mod zorder;
