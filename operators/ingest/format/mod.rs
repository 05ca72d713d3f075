//! File formats: what a file holds, and its rows as batches.
//!
//! ```text
//! file ─► blocks of whole records ─► survey: spellings, types, epochs ─► (the plan) ─► reading: batches, bad records
//! ```
//!
//! A file is read twice. The survey sees every value before any is loaded, so a late one breaks nothing.

mod added;
mod blocks;
mod connect;
mod conventions;
mod csv;
mod csv_columns;
mod csv_survey;
mod csv_table;
mod debezium;
mod dialect;
mod fault;
mod flattened;
#[cfg(test)]
mod fuzz;
mod infer;
mod json;
mod json_columns;
mod options;
mod reader;
mod rows;
mod seen;
mod settle;
mod spelling;
mod survey;

pub use added::{Added, SEQUENCE_TYPE};
pub use blocks::{Extent, continues, decompressed, is_plain_text};
pub use conventions::Conventions;
pub use debezium::Events;
pub use fault::{Bad, Flaw, is_cut_short};
pub use infer::Guess;
pub use options::{FileOptions, OnChanged, OnDoubt};
pub use reader::{Column, Reading};
pub use rows::Rows;
pub use seen::{Members, Seen};
pub use settle::Settler;
pub use survey::{Columns, Request, Survey, survey};

/// The longest record. An unclosed quote would otherwise take in the rest of the file.
const LONGEST_RECORD: usize = 64 << 20;

/// The most columns, nested ones included.
const MOST_COLUMNS: usize = 10_000;

/// The deepest nesting. A table's schema is JSON that is three times as deep, and readers stop at 128.
const DEEPEST: usize = 32;

/// The usual spelling of a missing value in R and in many exports. It is also Namibia.
const NA: &str = "NA";

/// The spelling of null in the exports of PostgreSQL, MySQL and Hive.
pub const NULL_MARK: &str = "\\N";

/// Whether text in a CSV field could be read as a number, a date or a boolean.
pub fn is_value(text: &str) -> bool {
    let mut spelled = spelling::Spelled::default();
    spelled.see(text, 0, None);
    [0, 1].iter().any(|way| spelled.guess(*way).data_type() != arrow::datatypes::DataType::Utf8)
}
