//! A topic's records as JSON Lines, so that they are inferred and read as a file is.

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Array, Int64Array, StringArray, TimestampMicrosecondArray};
use arrow::datatypes::{DataType, Fields};
use differential_deltalake_core::error::Error;
use differential_deltalake_core::row::schema::{self, same_name};
use serde::{Deserialize, Serialize};

use crate::debezium::unwrap_payload;
use crate::json::{self, JsonObject};
use crate::parse_error::{BadRecord, ParseError};

/// Begins the line of a record that has no value. The columns of its key follow, as an object.
pub(crate) const KEY_DELETE: char = '\u{1}';

/// The first line is empty, so that no value can make the text look compressed or encoded.
const FIRST_LINE: u64 = 2;

/// What a record has besides its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum RecordPart {
    Key,
    Partition,
    Offset,
    Time,
}

impl RecordPart {
    pub fn data_type(self) -> DataType {
        match self {
            Self::Key => DataType::Utf8,
            Self::Partition => DataType::Int32,
            Self::Offset => DataType::Int64,
            Self::Time => schema::timestamp(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RecordOrigin {
    pub partition: i32,
    pub offset: i64,
    /// In milliseconds since 1970.
    pub time: Option<i64>,
    /// Set only if it is needed.
    pub key: Option<String>,
}

/// Some records, with a line for each. That of a bad record is empty.
#[derive(Clone, Serialize, Deserialize)]
pub struct Messages {
    pub text: String,
    pub origins: Vec<RecordOrigin>,
    /// The line, the fault and the value of each record that is no JSON object.
    bad: Vec<(u64, String, String)>,
    /// The columns of each Avro schema among them, as Delta's schema JSON.
    pub declared: Vec<String>,
}

impl Default for Messages {
    fn default() -> Self {
        Self { text: "\n".into(), origins: Vec::new(), bad: Vec::new(), declared: Vec::new() }
    }
}

impl Messages {
    fn end_line(&mut self, origin: RecordOrigin) {
        self.text.push('\n');
        self.origins.push(origin);
    }

    #[inline]
    pub fn push(&mut self, origin: RecordOrigin, value: &[u8]) {
        let cause = match str::from_utf8(value.trim_ascii()) {
            Ok(json) if json.starts_with('{') && json.len() <= crate::MAX_RECORD_BYTES => {
                // In JSON a tab is allowed exactly where a line's end is.
                match memchr::memchr(b'\n', json.as_bytes()) {
                    Some(_) => self.text += &json.replace('\n', "\t"),
                    None => self.text += json,
                }
                return self.end_line(origin);
            }
            _ if value.len() > crate::MAX_RECORD_BYTES => "is longer than 64 MiB; split it",
            _ if value.first() == Some(&0) => "is not JSON; if it is Avro, set `source.kafka.schema.registry.url`",
            Ok(_) => "is not a JSON object; correct it",
            Err(_) => "is not UTF-8; correct it",
        };
        self.push_bad(origin, ParseError::of_record(cause), value);
    }

    /// Adds the delete of a key, whose columns are the JSON object `key`.
    pub fn push_delete(&mut self, origin: RecordOrigin, key: &str) {
        self.text.push(KEY_DELETE);
        self.text += &key.replace('\n', "\t");
        self.end_line(origin);
    }

    pub fn push_bad(&mut self, origin: RecordOrigin, error: ParseError, value: &[u8]) {
        self.bad.push((FIRST_LINE + self.origins.len() as u64, error.cause, String::from_utf8_lossy(value).into()));
        self.end_line(origin);
    }

    pub fn bad_records(&self) -> Vec<BadRecord> {
        self.bad.iter().map(|(line, cause, value)| ParseError::of_record(cause).at(*line, value)).collect()
    }

    /// Each record's origin and JSON. A delete has none, and a bad record's is empty.
    pub fn records(&self) -> impl Iterator<Item = (&RecordOrigin, Option<&str>)> {
        self.origins
            .iter()
            .zip(self.text.split('\n').skip(1).map(|line| Some(line).filter(|own| !own.starts_with(KEY_DELETE))))
    }

    pub fn origin(&self, line: u64) -> Option<&RecordOrigin> {
        self.origins.get(line.checked_sub(FIRST_LINE)? as usize)
    }

    /// Replaces the line that `error` names by its partition and offset.
    pub fn locate(&self, error: Error) -> Error {
        let message = error.to_string();
        let located = message.match_indices("line ").find_map(|(at, word)| {
            let rest = &message[at + word.len()..];
            let (line, rest) = rest.split_at(rest.find(|letter: char| !letter.is_ascii_digit())?);
            let RecordOrigin { partition, offset, .. } = self.origin(line.parse().ok()?)?;
            Some(format!("{}partition {partition}, offset {offset}{rest}", &message[..at]))
        });
        located.map_or(error.clone(), |message| Error::new(error.kind(), message))
    }

    pub(crate) fn column(&self, part: RecordPart, lines: &[u64]) -> ArrayRef {
        let origins = lines.iter().map(|line| self.origin(*line));
        match part {
            RecordPart::Key => Arc::new(origins.map(|own| own?.key.as_ref()).collect::<StringArray>()),
            RecordPart::Partition => Arc::new(origins.map(|own| Some(own?.partition)).collect::<Int32Array>()),
            RecordPart::Offset => Arc::new(origins.map(|own| Some(own?.offset)).collect::<Int64Array>()),
            RecordPart::Time => {
                let times: TimestampMicrosecondArray = origins.map(|own| own?.time?.checked_mul(1000)).collect();
                Arc::new(times.with_data_type(part.data_type()))
            }
        }
    }

    /// The columns that the Avro schemas declare for rows. Those of change events are their after-images'.
    pub fn declared_columns(&self, are_events: bool) -> impl Iterator<Item = Fields> {
        self.declared.iter().filter_map(|json| schema::from_json(json).ok()).map(move |own| {
            match own.fields.find("after") {
                Some((_, after)) if are_events && let DataType::Struct(fields) = after.data_type() => fields.clone(),
                _ => own.fields,
            }
        })
    }
}

fn member<'a>(object: &JsonObject<'a>, name: &str) -> Option<&'a str> {
    object.iter().find(|(own, _)| same_name(own, name)).map(|(_, raw)| *raw)
}

/// The values that a record's key gives the `columns`, as JSON. The key is an object that has them, or the one value.
fn key_values(key: &str, columns: &[String]) -> Option<Vec<String>> {
    match (unwrap_payload(key.trim()), columns) {
        (_, []) => Some(Vec::new()),
        (Ok(Some((object, _))), _) => {
            let scalar =
                member(&object, "payload").filter(|_| columns.len() == 1 && member(&object, "schema").is_some());
            columns.iter().map(|name| member(&object, name).or(scalar).map(String::from)).collect()
        }
        (_, [_]) => {
            let is_json =
                matches!(serde_json::from_str(key), Ok(serde_json::Value::Number(_) | serde_json::Value::String(_)));
            Some(vec![if is_json && key.trim() == key { key.into() } else { serde_json::json!(key).to_string() }])
        }
        _ => None,
    }
}

/// A record's key as text. Kafka's own serializers write a number as four or eight bytes, and no text begins with a zero.
pub fn key_text(key: &[u8]) -> Option<Cow<'_, str>> {
    match key {
        [0, ..] if matches!(key.len(), 4 | 8) => {
            Some(key.iter().fold(0, |sum, byte| sum << 8 | u64::from(*byte)).to_string().into())
        }
        _ => str::from_utf8(key).ok().map(Cow::from),
    }
}

/// Whether a record shows that the topic's keys are not the values of the merge keys.
pub fn key_differs(key: &str, value: &str, keys: &[String]) -> bool {
    let Ok(Some((row, _))) = unwrap_payload(value) else { return false };
    let differs = |(name, of_key): (&String, String)| {
        member(&row, name).is_some_and(|own| own != "null" && json::string(own).ok() != json::string(&of_key).ok())
    };
    keys.iter().zip(key_values(key, keys).unwrap_or_default()).any(differs)
}

/// The row that deletes a record's `key`, as a JSON object of the merge keys, and of a null for each of `others`.
pub fn key_row(
    key: Option<&str>,
    (keys, others): (&[String], &[String]),
    keys_differ: bool,
) -> Result<String, ParseError> {
    let Some(values) = key.and_then(|key| key_values(key, keys)).filter(|_| !keys_differ) else {
        let why = if keys_differ { "the topic's keys are not the values of" } else { "that does not give" };
        return Err(ParseError::of_record(format!(
            "has no value, and so deletes its key, but {why} `{}`; load the topic into a new table whose merge key is \
             `source.kafka.key_column`",
            keys.join(", ")
        )));
    };
    let members = keys.iter().zip(values).chain(others.iter().map(|name| (name, "null".into())));
    let members: Vec<_> = members.map(|(name, raw)| format!("{}:{raw}", serde_json::json!(name))).collect();
    Ok(format!("{{{}}}", members.join(",")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_gives_the_merge_keys_in_each_of_its_usual_forms() {
        let id = ["id".to_owned()];
        let row = |key| key_row(Some(key), (&id, &[]), false).ok();
        for (key, value) in [
            ("7", "7"),
            ("007", r#""007""#),
            (r#""a""#, r#""a""#),
            (r#"{"ID":7,"x":1}"#, "7"),
            (r#"{"schema":{},"payload":{"id":7}}"#, "7"),
            (r#"{"schema":{},"payload":7}"#, "7"),
        ] {
            assert_eq!(row(key), Some(format!(r#"{{"id":{value}}}"#)), "{key}");
            assert!(!key_differs(key, &format!(r#"{{"id":{value}}}"#), &id) && key_differs(key, r#"{"id":2}"#, &id));
        }
        assert_eq!(row(r#"{"x":1}"#), None);
        assert_eq!(key_text(&300i64.to_be_bytes()).as_deref(), Some("300"));
    }
}
