//! File formats: schema inference for CSV, JSON, Debezium and Parquet files, and their rows as Arrow batches.
//!
//! ```text
//! file ─► blocks of whole records ─► schema inference ─► (the connector's plan) ─► reader: batches, bad records
//! ```
//!
//! A file is read twice. Schema inference sees every value before any is loaded, so a surprising value late in the file
//! cannot break a load halfway.

mod added_columns;
#[cfg(feature = "avro")]
mod avro;
mod blocks;
mod conventions;
mod csv;
mod debezium;
#[cfg(test)]
mod fuzz;
mod inference;
mod json;
mod locale_format;
mod messages;
mod options;
mod parse_error;
mod reader;
mod rows;
pub mod value_text;

pub use added_columns::SEQUENCE_TYPE;
#[cfg(feature = "avro")]
pub use avro::AvroReader;
pub use blocks::{Extent, continues, decompressed, is_plain_text};
pub use conventions::Conventions;
pub use csv::choose_locale::LocaleResolver;
pub use debezium::flattened::DELETED as DELETE_MARKER;
pub use debezium::positions::EventPositions;
pub use debezium::{EventOptions, is_delete_event};
pub use inference::text_type::TypeCandidates;
pub use inference::value_types::{ObservedFields, ObservedType};
pub use inference::{InferenceRequest, InferredColumns, InferredFile, infer_schema};
pub use messages::{Messages, RecordOrigin, RecordPart, key_differs, key_row, key_text};
pub use options::{FileOptions, FileOrder, OnAmbiguous, OnChanged};
pub use parse_error::{BadRecord, IncompleteFile, ParseError, ValidRecord};
pub use reader::{InputReader, TableRules, TargetColumn, is_text_column, text_column};
pub use rows::FileRows;

/// The limit on a record's length. An unclosed quote would otherwise swallow the rest of the file.
const MAX_RECORD_BYTES: usize = 64 << 20;

/// The most columns, nested ones included.
const MAX_COLUMNS: usize = 10_000;

/// The limit on nesting. A table's schema is JSON that is three times as deep, and readers stop at 128 levels.
const MAX_DEPTH: usize = 32;

/// The usual marker of a missing value in R and in many exports. It is also Namibia's country code.
const NA: &str = "NA";

/// The marker of null in the exports of PostgreSQL, MySQL and Hive.
pub const NULL_MARK: &str = "\\N";

/// Whether text in a CSV field could be read as a number, a date or a boolean.
pub fn is_value(text: &str) -> bool {
    let mut evidence = inference::locale_evidence::LocaleEvidence::default();
    evidence.observe(text, 0, None);
    [0, 1].iter().any(|variant| evidence.candidates(*variant).data_type() != arrow::datatypes::DataType::Utf8)
}
