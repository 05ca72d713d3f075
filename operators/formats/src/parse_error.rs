//! Parse errors, and the bad records that have them.

use arrow::datatypes::DataType;
use differential_deltalake_core::error::{Error, error};
use differential_deltalake_core::row::schema::type_name;
use serde::Serialize;

/// What is wrong with a record.
#[derive(Clone, Debug, Serialize)]
pub struct ParseError {
    pub column: Option<String>,
    pub value: Option<String>,
    /// The rest of a sentence whose subject is the value, or else the line. It ends with the remedy.
    pub cause: String,
    /// Whether the record is valid and must be loaded, so that it may not go to the rejects file.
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

/// A line of the rejects file, whose keys are these fields' names.
#[derive(Clone, Debug, Serialize)]
pub struct BadRecord {
    pub line: u64,
    #[serde(flatten)]
    pub parse_error: ParseError,
    /// The record's text in the file.
    pub record: String,
}

impl From<BadRecord> for Error {
    fn from(BadRecord { line, parse_error: ParseError { column, value, cause, is_fatal }, .. }: BadRecord) -> Self {
        let error = match (column, value) {
            (Some(column), Some(value)) => error!(Data, "line {line}, column `{column}`: {value:?} {cause}"),
            (Some(column), None) => error!(Data, "line {line}, column `{column}` {cause}"),
            (None, _) => error!(Data, "line {line} {cause}"),
        };
        if is_fatal { error.caused_by(ValidRecord) } else { error }
    }
}

/// A type's name with its indefinite article, as in "a long" or "an integer".
pub fn type_with_article(data_type: &DataType) -> String {
    let name = type_name(data_type);
    let article = if name.starts_with(['a', 'e', 'i', 'o', 'u']) { "an" } else { "a" };
    format!("{article} {name}")
}

/// Shortens a text for a message.
pub fn shortened(text: &str) -> String {
    text.char_indices().nth(80).map_or_else(|| text.into(), |(end, _)| format!("{}…", &text[..end]))
}

pub fn damaged(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    error!(Data, "it is damaged or cut short, and cannot be read to its end ({cause}); get a whole copy")
        .caused_by(IncompleteFile(Some(Box::new(cause))))
}

/// The cause of an error in a record that must be loaded, so that neither it nor its file may be set aside.
#[derive(Debug, thiserror::Error)]
#[error("the record is valid, and does not suit the table")]
pub struct ValidRecord;

/// The cause of an error that may only mean that the end of the file has not been written yet.
#[derive(Debug, Default, thiserror::Error)]
#[error("the file may be incomplete")]
pub struct IncompleteFile(#[source] Option<Box<dyn std::error::Error + Send + Sync>>);
