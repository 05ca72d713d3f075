//! Errors, options, schemas and fingerprints, which all other crates of `differential-deltalake` share.

pub mod diff_batch;
pub mod error;
pub mod options;
pub mod row;

pub use error::{Error, ErrorKind, Result};
