//! Writes and reads a table's Parquet files.

pub mod encode;
pub mod index_scan;
pub(crate) mod open_file;
pub(crate) mod parquet_file;
mod point_read;
pub mod read;
mod row_ids;
pub(crate) mod statistics;
