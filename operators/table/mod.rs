//! A Delta table in a store: its log, data files, statistics and deletion vectors. All I/O, and no timely.
//!
//! The Delta kernel loads snapshots and reconciles checkpoints. The commit loop and the feature gate are
//! our own, because `deltalake`'s relist the log for each commit, rebase in silence, and cannot
//! recognise a commit as their own.

pub(crate) mod actions;
mod anchor;
mod census;
pub(crate) mod checkpoint;
pub(crate) mod checkpoint_file;
mod checksum;
pub(crate) mod claim;
mod cloud;
pub(crate) mod commit_log;
pub(crate) mod data_file;
pub(crate) mod feed;
mod gate;
pub(crate) mod head;
pub(crate) mod history;
pub(crate) mod live_files;
mod local;
pub(crate) mod log;
pub(crate) mod open_file;
mod outside;
mod overwrites;
pub(crate) mod parquet_file;
#[cfg(feature = "sql")]
pub(crate) mod peek;
pub(crate) mod read;
pub mod restores;
pub(crate) mod runs;
pub(crate) mod runtime;
pub(crate) mod scan;
pub(crate) mod shape;
pub(crate) mod side_files;
pub(crate) mod snapshot;
pub(crate) mod spill;
pub(crate) mod stats;
pub(crate) mod store;
pub(crate) mod stream;
mod turns;
pub(crate) mod vectors;
