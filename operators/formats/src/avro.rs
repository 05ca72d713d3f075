//! Converts Avro records, framed with the id of their schema as a schema registry's clients frame them, to JSON.

use std::sync::Arc;

use arrow::array::{RecordBatch, StructArray};
use arrow::datatypes::SchemaRef;
use arrow_avro::reader::{Decoder, ReaderBuilder};
use arrow_avro::schema::{AvroSchema, Fingerprint, FingerprintAlgorithm, SchemaStore};
use differential_deltalake_core::error::{Error, ErrorKind, Result, bail, catch_panic, error};
use differential_deltalake_core::row::layout::recast;
use differential_deltalake_core::row::schema;
use serde_json::{Value, json};

use crate::value_text::as_json;

/// Debezium names its types for time in a property of its own, and not with Avro's logical types.
const DEBEZIUM_TYPES: [(&str, &str); 6] = [
    ("Date", "date"),
    ("Time", "time-millis"),
    ("MicroTime", "time-micros"),
    ("Timestamp", "local-timestamp-millis"),
    ("MicroTimestamp", "local-timestamp-micros"),
    ("NanoTimestamp", "local-timestamp-nanos"),
];

/// Gives Debezium's types their logical types, and keeps a UUID as text.
fn name_types(schema: &mut Value) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(name_types),
        Value::Object(members) => {
            let name = members.get("connect.name").and_then(|own| own.as_str()?.strip_prefix("io.debezium.time."));
            if let Some((_, logical)) = DEBEZIUM_TYPES.iter().find(|(own, _)| Some(*own) == name) {
                members.insert("logicalType".into(), json!(logical));
            }
            members.retain(|name, value| name != "logicalType" || value != "uuid");
            members.values_mut().for_each(name_types);
        }
        _ => {}
    }
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    error!(Data, "{cause}")
}

/// Reads the records of one schema.
pub struct AvroReader {
    store: SchemaStore,
    /// The stored types of the records' fields.
    pub schema: SchemaRef,
    /// Whether the schema is of one value, such as a key's, which is read as a record of one field.
    is_scalar: bool,
}

fn decoder(store: &SchemaStore, rows: usize) -> Result<Decoder> {
    ReaderBuilder::new()
        .with_writer_schema_store(store.clone())
        .with_batch_size(rows)
        .build_decoder()
        .map_err(unreadable)
}

impl AvroReader {
    pub fn new(id: u32, schema: &str) -> Result<Self> {
        let read = || {
            let mut own: Value = serde_json::from_str(schema).map_err(unreadable)?;
            name_types(&mut own);
            let is_scalar = own["type"] != "record";
            if is_scalar {
                own = json!({"type": "record", "name": "scalar", "fields": [{"name": "value", "type": own}]});
            }
            let mut store = SchemaStore::new_with_type(FingerprintAlgorithm::Id);
            store.set(Fingerprint::Id(id), AvroSchema::new(own.to_string())).map_err(unreadable)?;
            Ok(Self { schema: Arc::new(schema::stored(decoder(&store, 1)?.schema().fields())?), store, is_scalar })
        };
        catch_panic(ErrorKind::Schema, read).map_err(|cause| {
            error!(Schema, "the Avro schema {id} cannot be read ({cause}); write the topic without recursive types, and without unions other than with null")
        })
    }

    fn decode(&self, records: &[&[u8]]) -> Result<Vec<String>> {
        let mut decoder = decoder(&self.store, records.len())?;
        for (before, record) in records.iter().enumerate() {
            if decoder.decode(record).map_err(unreadable)? < record.len()
                || decoder.capacity() + before + 1 != records.len()
            {
                bail!(Data, "its length is not that of one record");
            }
        }
        let batch = decoder.flush().map_err(unreadable)?.unwrap_or_else(|| RecordBatch::new_empty(self.schema.clone()));
        let batch = recast(&batch, &self.schema)?;
        let texts = if self.is_scalar { as_json(batch.column(0)) } else { as_json(&StructArray::from(batch)) };
        Ok(texts.map_err(unreadable)?.into_iter().map(|own| own.unwrap_or("null".into())).collect())
    }

    /// The JSON of each record, or why it has none.
    pub fn to_json(&self, records: &[&[u8]]) -> Vec<Result<String>> {
        match catch_panic(ErrorKind::Data, || self.decode(records)) {
            Ok(all) => all.into_iter().map(Ok).collect(),
            Err(error) if records.len() == 1 => vec![Err(error)],
            Err(_) => records.chunks(records.len().div_ceil(2)).flat_map(|half| self.to_json(half)).collect(),
        }
    }
}
