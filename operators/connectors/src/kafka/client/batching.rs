//! Turns the records that a consumer gives into batches of JSON Lines.

use differential_deltalake_core::error::Result;
use differential_deltalake_formats::{Messages, ParseError, RecordOrigin, key_row};

use super::registry::Registry;
use crate::kafka::records::{RecordRules, Tombstones};

/// A record as it was fetched.
#[derive(Clone, Copy)]
pub struct RawRecord<B> {
    pub partition: i32,
    pub offset: i64,
    pub time: Option<i64>,
    pub key: Option<B>,
    pub value: Option<B>,
}

impl RawRecord<&[u8]> {
    pub fn to_owned(self) -> RawRecord<Vec<u8>> {
        let Self { partition, offset, time, key, value } = self;
        RawRecord { partition, offset, time, key: key.map(Vec::from), value: value.map(Vec::from) }
    }
}

impl RawRecord<Vec<u8>> {
    pub fn borrowed(&self) -> RawRecord<&[u8]> {
        let Self { partition, offset, time, .. } = *self;
        RawRecord { partition, offset, time, key: self.key.as_deref(), value: self.value.as_deref() }
    }
}

pub struct Batcher {
    registry: Option<Registry>,
    /// With a registry, the records that wait to be converted together, and their bytes.
    framed: (Vec<RawRecord<Vec<u8>>>, usize),
    messages: Messages,
    /// The key and the value of the first record that had both.
    example: Option<(String, String)>,
}

impl Batcher {
    pub fn new(registry: Option<Registry>) -> Self {
        Self { registry, framed: Default::default(), messages: Messages::default(), example: None }
    }

    #[inline]
    pub fn is_full(&self, rules: &RecordRules) -> bool {
        self.messages.origins.len() + self.framed.0.len() >= rules.most_records
            || self.messages.text.len() + self.framed.1 >= rules.most_bytes
    }

    #[inline]
    pub fn push(&mut self, record: RawRecord<&[u8]>, rules: &RecordRules) {
        if self.registry.is_none() {
            return self.push_json(record, rules);
        }
        self.framed.1 += record.value.unwrap_or_default().len();
        self.framed.0.push(record.to_owned());
    }

    #[inline]
    fn push_json(&mut self, RawRecord { partition, offset, time, key, value }: RawRecord<&[u8]>, rules: &RecordRules) {
        let text = || key.and_then(|own| str::from_utf8(own).ok());
        let origin =
            RecordOrigin { partition, offset, time, key: rules.keeps_keys.then(text).flatten().map(String::from) };
        if rules.keeps_keys && key.is_some() && origin.key.is_none() {
            let error = ParseError::of_record("has a key that is not UTF-8; leave `source.kafka.key_column` out");
            return self.messages.push_bad(origin, error, value.unwrap_or_default());
        }
        let deleted = match (value.filter(|own| own != b"null"), &rules.tombstones) {
            (Some(value), tombstones) => {
                if let (None, Tombstones::Delete { .. }, Some(key)) = (&self.example, tombstones, key) {
                    self.example = Some((String::from_utf8_lossy(key).into(), String::from_utf8_lossy(value).into()));
                }
                return self.messages.push(origin, value);
            }
            (None, Tombstones::Skip) => return,
            (None, Tombstones::Delete { keys, others }) => {
                let key = text().or(keys.is_empty().then_some(""));
                key_row(key, (keys, others), self.example.as_ref().map(|(key, value)| (&**key, &**value)))
            }
            (None, Tombstones::Refuse) => Err(ParseError::of_record(
                "has no value, and so deletes its key, which this query filters or computes; load the topic into a table \
                 with `merge_keys`, and query that",
            )),
        };
        match deleted {
            Ok(row) => self.messages.push_delete(origin, &row),
            Err(error) => self.messages.push_bad(origin, error, key.unwrap_or_default()),
        }
    }

    pub fn finish(&mut self, rules: &RecordRules) -> Result<Messages> {
        let (records, _) = std::mem::take(&mut self.framed);
        let Some(registry) = &mut self.registry else { return Ok(std::mem::take(&mut self.messages)) };
        let needs_keys = rules.keeps_keys || matches!(rules.tombstones, Tombstones::Delete { .. });
        // A number that is written as bytes may begin with zeros too, but no schema has the id 0.
        let is_framed = |key: &&[u8]| needs_keys && !key.starts_with(&[0; 5]);
        let (keys, values): (Vec<_>, Vec<_>) =
            records.iter().map(|own| (own.key.as_deref().filter(is_framed), own.value.as_deref())).unzip();
        let (keys, values) =
            (registry.convert(&keys, &mut Vec::new())?, registry.convert(&values, &mut self.messages.declared)?);
        for ((record, key), value) in records.iter().map(RawRecord::borrowed).zip(keys).zip(values) {
            match key.transpose().and_then(|key| Ok((key, value.transpose()?))) {
                Ok((key, value)) => {
                    let plain = key.as_ref().and_then(|json| serde_json::from_slice::<String>(json).ok());
                    let key = plain.as_ref().map(String::as_bytes).or(key.as_deref()).or(record.key);
                    self.push_json(RawRecord { key, value: value.as_deref().or(record.value), ..record }, rules)
                }
                Err(cause) => {
                    let origin = RecordOrigin {
                        partition: record.partition,
                        offset: record.offset,
                        time: record.time,
                        key: None,
                    };
                    let error = ParseError::of_record(format!("does not suit its Avro schema ({cause}); correct it"));
                    self.messages.push_bad(
                        origin,
                        error,
                        record.value.unwrap_or_default().escape_ascii().to_string().as_bytes(),
                    );
                }
            }
        }
        Ok(std::mem::take(&mut self.messages))
    }
}
