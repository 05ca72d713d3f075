//! What a table stores for each stream that writes to it: its progress, its claim, its state and its run records.

pub mod fencing;
pub(crate) mod foreign_restores;
pub mod history_tombstones;
mod overwrites;
pub mod peek;
pub mod progress;
mod resume_state;
pub mod run_record;
pub mod side_files;
mod start_checks;
pub(crate) mod state_manifest;
pub(crate) mod stored_stream;
