//! All I/O on a Delta table: its store, log, data files, statistics and deletion vectors. It does not use timely.
//!
//! The Delta kernel loads snapshots and reconciles checkpoints. The commit loop and the feature gate are our own,
//! because `deltalake`'s commit loop lists the log again for each commit, rebases silently, and cannot recognise its
//! own commit.
//!
//! | Modules | Job |
//! |---|---|
//! | `store` | Requests to a local folder or an object store, with retries |
//! | `log` | Actions, commits, snapshots and checkpoints in `_delta_log` |
//! | `table_metadata`, `table_features` | The protocol and metadata, and which features are refused |
//! | `row_rules` | Constraints, generated columns and defaults |
//! | `catalog` | Unity Catalog and AWS Glue |
//! | `data_files`, `deletion_vectors`, `change_feed`, `new_rows`, `checksum` | The files that commits reference |
//! | `stream` | Fencing, and each stream's progress, state and run records |
//! | `stored_index` | The runs that map fingerprints to rows |
//! | `stored_state` | The files that hold a dataflow's state |
//! | `committer_io` | A sink's commits, as its committer requests them |
//! | `compaction` | File rewrites, Z-order and [`Optimize`] |
//! | `maintenance` | [`Vacuum`], [`Verify`], [`Restore`], [`Advise`] and type widening |
//! | `delete` | [`Delete`], and the purge that erases the deleted rows from the folder |
//! | `source` | A table as a snapshot followed by each version's changes |
//! | `history`, `table_statistics` | The version-to-epoch map, and counts of the live files |
//! | `runtime`, `spill`, `positioned`, `log_context` | The I/O threads, temporary and local files, and the fields of log events |

#[cfg(feature = "catalogs")]
mod catalog;
mod change_feed;
mod checksum;
mod committer_io;
pub mod compaction;
pub mod data_files;
pub mod delete;
mod deletion_vectors;
pub mod history;
pub mod log;
pub mod log_context;
pub mod maintenance;
mod new_rows;
#[cfg(feature = "deltalake")]
mod opened_table;
mod positioned;
pub mod row_finder;
pub mod row_rules;
pub mod runtime;
mod sample_lake;
pub mod source;
pub mod spill;
pub mod store;
pub mod stored_index;
pub mod stored_state;
pub mod stream;
mod table_features;
mod table_metadata;
mod table_protocol;
pub mod table_statistics;

pub use compaction::optimize::{Optimize, Optimized};
pub use delete::{Delete, Deleted, Purged};
pub use history::{EpochVersion, History, Version};
pub use maintenance::advise::{Advise, Finding};
pub use maintenance::progress::Progress;
pub use maintenance::restore::{Restore, Restored};
pub use maintenance::vacuum::{Vacuum, Vacuumed};
pub use maintenance::verify::{Verified, Verify};
#[cfg(feature = "deltalake")]
pub use opened_table::DeltaTableLocation;
pub use source::options::SourceOptions;
pub use source::read_plan::SourceSummary;
