//! A Delta table in a store: its log, data files, statistics and deletion vectors. All I/O, and no timely.
//!
//! The Delta kernel loads snapshots and reconciles checkpoints. The commit loop and the feature gate are
//! our own, because `deltalake`'s relist the log for each commit, rebase in silence, and cannot
//! recognise a commit as their own.

mod change_feed;
mod checksum;
mod commit_log;
pub mod compaction;
pub mod data_files;
mod deletion_vectors;
pub mod history;
pub mod log;
pub mod log_context;
pub mod maintenance;
pub mod runtime;
mod sample_lake;
pub mod source;
pub mod spill;
pub mod store;
pub mod stream;
mod table_features;
mod table_metadata;
pub mod table_statistics;

pub use compaction::optimize::{Optimize, Optimized};
pub use history::{EpochVersion, History, Version};
pub use maintenance::advise::{Advise, Finding};
pub use maintenance::progress::Progress;
pub use maintenance::restore::{Restore, Restored};
pub use maintenance::vacuum::{Vacuum, Vacuumed};
pub use maintenance::verify::{Verified, Verify};
pub use source::options::SourceOptions;
pub use source::step::SourceSummary;
