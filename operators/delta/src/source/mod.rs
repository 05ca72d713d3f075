//! A table as updates: a snapshot, and then what each version changed.
//!
//! ```text
//! log ─► Follower ─ Step ─► (dealt among workers) ─ Work ─► Fetcher ─► rows and diffs
//! ```
//!
//! A version's changes come from its change files if it has any. Otherwise a file that got another deletion vector
//! gives the difference of the two, and the rest is the added files minus the removed ones.

mod data_skipping;
pub mod fetch;
mod filter;
pub mod follower;
pub mod options;
mod query;
mod start;
pub mod step;
