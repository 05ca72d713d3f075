//! Rows: schemas, conversion from serde and Arrow, and fingerprints. No I/O.
//!
//! Every input is converted to the table's own column types before anything else looks at it, so a
//! row from the input and the same row read back from Parquet have one fingerprint.

pub(crate) mod blueprint;
pub(crate) mod calendar;
pub(crate) mod conform;
pub(crate) mod declared;
pub(crate) mod decoding;
pub(crate) mod evolution;
pub(crate) mod filter;
pub(crate) mod fingerprint;
pub(crate) mod footer;
pub(crate) mod gather;
pub(crate) mod layout;
pub(crate) mod lengths;
pub(crate) mod mapping;
pub(crate) mod partition;
pub(crate) mod schema;
pub(crate) mod serde_rows;
pub(crate) mod skipping;
pub(crate) mod text;
mod trace;
pub(crate) mod wire;
