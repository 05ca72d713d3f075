//! A record that cannot be loaded, and why.

use differential_deltalake_core::error::{Error, error};
use serde::Serialize;

/// What is wrong with a record.
#[derive(Clone, Debug, Serialize)]
pub struct ParseError {
    pub column: Option<String>,
    pub value: Option<String>,
    /// Goes on from the value if there is one, and else from the line. It ends with the remedy.
    pub cause: String,
    /// Whether the record is sound and must be loaded, so that it may not be set aside.
    #[serde(skip)]
    pub is_fatal: bool,
}

impl ParseError {
    pub fn of_record(cause: impl Into<String>) -> Self {
        Self { column: None, value: None, cause: cause.into(), is_fatal: false }
    }

    pub fn of_value(column: &str, value: Option<&str>, cause: impl Into<String>) -> Self {
        Self { column: Some(column.into()), value: value.map(shortened), cause: cause.into(), is_fatal: false }
    }

    pub fn fatal(self) -> Self {
        Self { is_fatal: true, ..self }
    }

    pub fn at(self, line: u64, record: &str) -> BadRecord {
        BadRecord { line, parse_error: self, record: record.into() }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct BadRecord {
    pub line: u64,
    #[serde(flatten)]
    pub parse_error: ParseError,
    /// As the file has it.
    pub record: String,
}

impl From<BadRecord> for Error {
    fn from(BadRecord { line, parse_error: ParseError { column, value, cause, .. }, .. }: BadRecord) -> Self {
        match (column, value) {
            (Some(column), Some(value)) => error!(Data, "line {line}, column `{column}`: {value:?} {cause}"),
            (Some(column), None) => error!(Data, "line {line}, column `{column}` {cause}"),
            (None, _) => error!(Data, "line {line} {cause}"),
        }
    }
}

/// Text for a message.
pub fn shortened(text: &str) -> String {
    text.char_indices().nth(80).map_or_else(|| text.into(), |(end, _)| format!("{}…", &text[..end]))
}

pub fn damaged(cause: &dyn std::fmt::Display) -> Error {
    error!(Data, "it is damaged or cut short, and cannot be read to its end ({cause}); get a whole copy")
}

/// Whether a file may give this error only because its end is not written yet.
pub fn is_cut_short(error: &Error) -> bool {
    ["is damaged or cut short", "that is not closed", "it is empty"].iter().any(|part| error.to_string().contains(part))
}
