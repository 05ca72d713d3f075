//! File formats: what a file holds, and its rows as batches.
//!
//! ```text
//! file ─► blocks of whole records ─► survey: spellings, types, epochs ─► (the plan) ─► reading: batches, bad records
//! ```
//!
//! A file is read twice. The survey sees every value before any is loaded, so a late one breaks nothing.

mod added_columns;
mod blocks;
mod conventions;
mod csv;
mod debezium;
#[cfg(test)]
mod fuzz;
pub mod inference;
mod json;
mod locale_format;
mod options;
mod parse_error;
mod reader;
mod rows;

pub use added_columns::{Added, SEQUENCE_TYPE};
pub use blocks::{Extent, continues, decompressed, is_plain_text};
pub use conventions::Conventions;
pub use csv::choose_locale::Settler;
pub use debezium::EventOptions;
pub use inference::text_type::Guess;
pub use inference::value_types::{Seen, SeenFields};
pub use inference::{InferenceRequest, InferredColumns, InferredFile, survey};
pub use options::{FileOptions, OnChanged, OnDoubt};
pub use parse_error::{BadRecord, ParseError, is_cut_short};
pub use reader::{Reading, TargetColumn};
pub use rows::FileRows;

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
    let mut spelled = locale_format::LocaleEvidence::default();
    spelled.see(text, 0, None);
    [0, 1].iter().any(|way| spelled.guess(*way).data_type() != arrow::datatypes::DataType::Utf8)
}
