//! Reads a table as updates: a snapshot, and then the changes of each version.
//!
//! ```text
//! log ─► Follower ─ VersionRead ─► assign_tasks ─ ReadTask ─► fetch ─► rows and diffs
//! ```
//!
//! A version's changes come from its change files if it has any. Otherwise a file with a new deletion vector
//! contributes the difference between its two vectors, and the rest is the added files minus the removed ones.

mod data_skipping;
pub mod fetch;
pub mod filter;
pub mod follower;
pub mod options;
pub(crate) mod query;
pub mod read_plan;
mod start;
