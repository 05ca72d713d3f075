//! The file connector: lists files, selects the new ones, plans their columns, and feeds their rows to a dataflow.

mod column_types;
pub(crate) mod feeder;
pub(crate) mod file_log;
mod hive_folders;
mod horizon;
pub(crate) mod input_file;
mod late;
mod lease;
mod left_out;
pub(crate) mod listing;
mod matching;
mod moved_files;
pub(crate) mod plan;
mod query_input;
pub(crate) mod rejects;
mod remote;
pub(crate) mod selection;
mod set_aside;
pub(crate) mod split_assigner;
pub(crate) mod split_reader;
mod table_rules;
mod target_columns;
pub(crate) mod watcher;
mod widening;
