//! What a table stores of each stream that writes it: its progress, its claim, its state and the records of its runs.

pub mod fencing;
pub(crate) mod foreign_restores;
mod overwrites;
pub mod peek;
pub mod progress;
pub mod run_record;
pub mod side_files;
