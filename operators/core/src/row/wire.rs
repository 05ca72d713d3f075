//! Record batches that can be serialized for exchange between processes.

use std::ops::Deref;
use std::sync::OnceLock;

use arrow::array::RecordBatch;
use arrow::buffer::Buffer;
use arrow::error::ArrowError;
use arrow::ipc::reader::StreamDecoder;
use arrow::ipc::writer::StreamWriter;
use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A batch that serde writes as Arrow IPC. Between threads it is only moved.
#[derive(Clone, Debug)]
pub struct WireBatch {
    batch: RecordBatch,
    /// Kept because timely serializes a message to measure it, and again to send it.
    encoded: OnceLock<Bytes>,
}

impl From<RecordBatch> for WireBatch {
    fn from(batch: RecordBatch) -> Self {
        Self { batch, encoded: OnceLock::new() }
    }
}

impl Deref for WireBatch {
    type Target = RecordBatch;

    fn deref(&self) -> &RecordBatch {
        &self.batch
    }
}

fn encode(batch: &RecordBatch) -> Result<Bytes, ArrowError> {
    let mut writer = StreamWriter::try_new(Vec::with_capacity(bytes_of(batch) + 4096), batch.schema_ref())?;
    writer.write(batch)?;
    writer.into_inner().map(Bytes::from)
}

impl Serialize for WireBatch {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let encoded = match self.encoded.get() {
            Some(encoded) => encoded,
            None => {
                let encoded = encode(&self.batch).map_err(serde::ser::Error::custom)?;
                self.encoded.get_or_init(|| encoded)
            }
        };
        encoded.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for WireBatch {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        use serde::de::Error;
        // The decoder's columns point into these bytes, whereas `StreamReader` would copy them.
        let mut encoded = Buffer::from(Bytes::deserialize(deserializer)?);
        let batch = StreamDecoder::new().decode(&mut encoded).map_err(Error::custom)?;
        batch.map(Self::from).ok_or_else(|| Error::custom("no record batch"))
    }
}

/// The bytes of a batch's own rows, not of the larger batch that it may be a slice of.
pub fn bytes_of(batch: &RecordBatch) -> usize {
    let columns = batch.columns().iter();
    columns.map(|column| column.to_data().get_slice_memory_size().unwrap_or(column.get_array_memory_size())).sum()
}

/// Serializes a schema as an empty batch. It is for `#[serde(with = "…")]`.
pub mod schema {
    use arrow::datatypes::SchemaRef;

    use super::*;

    pub fn serialize<S: Serializer>(schema: &SchemaRef, serializer: S) -> Result<S::Ok, S::Error> {
        WireBatch::from(RecordBatch::new_empty(schema.clone())).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SchemaRef, D::Error> {
        WireBatch::deserialize(deserializer).map(|batch| batch.schema())
    }
}

/// As [`schema`], for a type.
pub mod data_type {
    use arrow::datatypes::{DataType, Field, Schema};

    use super::*;

    pub fn serialize<S: Serializer>(data_type: &DataType, serializer: S) -> Result<S::Ok, S::Error> {
        schema::serialize(&Schema::new(vec![Field::new("", data_type.clone(), true)]).into(), serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<DataType, D::Error> {
        let schema = schema::deserialize(deserializer)?;
        schema
            .fields()
            .first()
            .map(|field| field.data_type().clone())
            .ok_or_else(|| serde::de::Error::custom("no type"))
    }
}
