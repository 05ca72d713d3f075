//! Rows: schemas, conversion from serde and Arrow, and fingerprints. No I/O.
//!
//! Every input is converted to the table's own column types before anything else looks at it, so a
//! row from the input and the same row read back from Parquet have one fingerprint.

pub mod column_mapping;
pub mod conform;
pub mod evolution;
pub mod field_path;
pub mod field_rules;
pub mod fingerprint;
pub mod floats;
pub mod gather;
pub mod identity_columns;
pub mod layout;
pub mod legacy_calendar;
pub mod parquet_decoding;
pub mod parquet_footer;
pub mod partition;
pub mod schema;
pub mod serde_rows;
mod serde_trace;
pub mod serde_values;
pub mod table_layout;
pub mod table_spec;
pub mod text;
pub mod text_lengths;
pub mod thrift;
pub mod tombstones;
pub mod variant;
pub mod wire;
