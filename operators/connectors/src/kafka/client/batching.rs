//! Turns the records that a consumer gives into batches of JSON Lines.

use std::collections::BTreeMap;

use differential_deltalake_core::error::Result;
use differential_deltalake_formats::{
    Messages, ParseError, RecordOrigin, is_delete_event, key_differs, key_row, key_text,
};

use super::registry::Registry;
use crate::kafka::records::{RecordRules, Tombstones};

/// The keys of this many records of each batch are compared with their values.
const COMPARED_KEYS: usize = 32;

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

#[derive(Default)]
pub struct Batcher {
    registry: Option<Registry>,
    /// With a registry, the records that wait to be converted together, and their bytes.
    framed: (Vec<RawRecord<Vec<u8>>>, usize),
    messages: Messages,
    compared: usize,
    pub keys_differ: bool,
    /// The offset, key and value of each partition's latest record that had those.
    latest: BTreeMap<i32, (i64, Vec<u8>, Vec<u8>)>,
}

impl Batcher {
    pub fn new(registry: Option<Registry>) -> Self {
        Self { registry, ..Self::default() }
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
    fn push_json(&mut self, record: RawRecord<&[u8]>, rules: &RecordRules) {
        let RawRecord { partition, offset, time, key, value } = record;
        let (text, value) = (|| key.and_then(key_text), value.filter(|own| own != b"null"));
        let origin =
            RecordOrigin { partition, offset, time, key: rules.keeps_keys.then(text).flatten().map(String::from) };
        let deleted = match (value, &rules.tombstones) {
            _ if rules.keeps_keys && key.is_some() && origin.key.is_none() => {
                Err(ParseError::of_record("has a key that is not UTF-8; leave `source.kafka.key_column` out"))
            }
            _ if rules.needs_keys && key.is_none() => {
                Err(ParseError::of_record("has no key, though that is a merge key; give it one"))
            }
            (Some(value), tombstones) => {
                if let (Tombstones::Delete { keys, others, .. }, Some(key)) = (tombstones, key) {
                    self.observe((partition, offset), (key, value), keys, !others.is_empty());
                }
                return self.messages.push(origin, value);
            }
            (None, Tombstones::Skip) => return,
            (None, _) if self.follows_its_delete(record) => return,
            (None, Tombstones::Delete { keys, others, keys_differ }) => {
                let key = text().or(keys.is_empty().then_some("".into()));
                key_row(key.as_deref(), (keys, others), *keys_differ || self.keys_differ)
            }
            (None, Tombstones::Refuse) => Err(ParseError::of_record(
                "has no value, and so deletes its key, which this query filters or computes; load the topic into a table \
                 with `merge_keys`, and query that",
            )),
        };
        match deleted {
            Ok(row) => self.messages.push_delete(origin, &row),
            Err(error) => self.messages.push_bad(origin, error, value.or(key).unwrap_or_default()),
        }
    }

    /// Notes what a record says of later ones that have no value.
    #[inline]
    fn observe(
        &mut self,
        (partition, offset): (i32, i64),
        (key, value): (&[u8], &[u8]),
        keys: &[String],
        has_sequence: bool,
    ) {
        if self.compared < COMPARED_KEYS {
            let key = key_text(key).unwrap_or_else(|| String::from_utf8_lossy(key));
            self.keys_differ |= key_differs(&key, &String::from_utf8_lossy(value), keys);
            self.compared += 1;
        }
        if has_sequence {
            let latest = self.latest.entry(partition).or_default();
            latest.0 = offset;
            key.clone_into(&mut latest.1);
            value.clone_into(&mut latest.2);
        }
    }

    /// Debezium sends a record with no value after each delete. Only the delete has the sequence, which keeps a pair that is
    /// sent again from deleting a newer row.
    fn follows_its_delete(&self, record: RawRecord<&[u8]>) -> bool {
        self.latest.get(&record.partition).is_some_and(|(offset, key, value)| {
            *offset < record.offset && record.key == Some(key) && str::from_utf8(value).is_ok_and(is_delete_event)
        })
    }

    pub fn finish(&mut self, rules: &RecordRules) -> Result<Messages> {
        let (records, _) = std::mem::take(&mut self.framed);
        self.compared = 0;
        let Some(registry) = &mut self.registry else { return Ok(std::mem::take(&mut self.messages)) };
        let needs_keys = rules.keeps_keys || matches!(rules.tombstones, Tombstones::Delete { .. });
        // A number that is written as bytes may begin with a zero too. No schema then has that id, and none has the id 0.
        let is_framed = |key: &&[u8]| needs_keys && !key.starts_with(&[0; 5]);
        let (keys, values): (Vec<_>, Vec<_>) =
            records.iter().map(|own| (own.key.as_deref().filter(is_framed), own.value.as_deref())).unzip();
        let (keys, values) =
            (registry.convert(&keys, &mut Vec::new())?, registry.convert(&values, &mut self.messages.declared)?);
        for ((record, key), value) in records.iter().map(RawRecord::borrowed).zip(keys).zip(values) {
            let key = key.filter(|own| own.is_ok() || record.key.is_none_or(|own| own.len() != 8));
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
