//! Formats a column's values as plain text or as JSON.

use std::sync::Arc;

use arrow::array::{Array, AsArray, MapArray, StringArray, StructArray};
use arrow::datatypes::{DataType, Field, FieldRef};
use arrow::error::Result;
use arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder, make_encoder};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use base64::prelude::{BASE64_STANDARD, Engine};
use differential_deltalake_core::row::schema::contains;
use differential_deltalake_core::row::variant::{self, is_variant};

/// The text of each value of a column. `None` is null.
type Texts = Vec<Option<String>>;

pub fn as_text(column: &dyn Array) -> Result<Texts> {
    if contains(column.data_type(), &is_variant) {
        return as_json(column);
    }
    let formatter = ArrayFormatter::try_new(column, &FormatOptions::new().with_null("null"))?;
    let nulls = column.logical_nulls();
    let is_valid = |row| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row));
    (0..column.len()).map(|row| is_valid(row).then(|| formatter.value(row).try_to_string()).transpose()).collect()
}

pub fn as_json(column: &dyn Array) -> Result<Texts> {
    let field = Arc::new(Field::new("", column.data_type().clone(), true));
    let options = EncoderOptions::default().with_explicit_nulls(true).with_encoder_factory(Arc::new(ExactValues));
    let mut encoder = make_encoder(&field, column, &options)?;
    let mut encode = |row| {
        (!encoder.is_null(row)).then(|| {
            let mut json = Vec::new();
            encoder.encode(row, &mut json);
            String::from_utf8_lossy(&json).into_owned()
        })
    };
    Ok((0..column.len()).map(&mut encode).collect())
}

/// Encodes the types for which `arrow_json` would lose a value, or write one that `load` cannot read back.
#[derive(Debug)]
struct ExactValues;

impl EncoderFactory for ExactValues {
    fn make_default_encoder<'a>(
        &self,
        _: &'a FieldRef,
        array: &'a dyn Array,
        _: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>> {
        let quoted = |text: String| serde_json::Value::from(text).to_string();
        let values = match array.data_type() {
            own if is_variant(own) => variant::to_json(array)?.iter().map(|json| json.map(String::from)).collect(),
            DataType::Binary => {
                array.as_binary::<i32>().iter().map(|bytes| Some(quoted(BASE64_STANDARD.encode(bytes?)))).collect()
            }
            // JSON has no NaN or infinity. They are quoted, where `arrow_json` writes null.
            float if float.is_floating() => {
                let json =
                    |text: String| if text.ends_with(|c: char| c.is_ascii_digit()) { text } else { quoted(text) };
                as_text(array)?.into_iter().map(|text| text.map(json)).collect()
            }
            // For a date that it cannot format, `arrow_json` writes its error as the value.
            time if time.is_temporal() => as_text(array)?.into_iter().map(|text| text.map(quoted)).collect(),
            DataType::Map(..) if *array.as_map().key_type() != DataType::Utf8 => {
                as_json(&with_text_keys(array.as_map())?)?
            }
            _ => return Ok(None),
        };
        Ok(Some(NullableEncoder::new(Box::new(JsonTexts(values)), array.nulls().cloned())))
    }
}

struct JsonTexts(Texts);

impl Encoder for JsonTexts {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        out.extend(self.0[row].as_deref().unwrap_or("null").as_bytes());
    }
}

fn with_text_keys(map: &MapArray) -> Result<MapArray> {
    let fields = vec![Field::new("key", DataType::Utf8, false), Field::new("value", map.value_type().clone(), true)];
    let keys = match map.key_type() {
        DataType::Binary => {
            map.keys().as_binary::<i32>().iter().map(|key| Some(BASE64_STANDARD.encode(key?))).collect()
        }
        nested if nested.is_nested() => as_json(map.keys())?,
        _ => as_text(map.keys())?,
    };
    let keys = Arc::new(StringArray::from(keys));
    let entries = StructArray::try_new(fields.into(), vec![keys, map.values().clone()], None)?;
    let field = Field::new("entries", entries.data_type().clone(), false);
    MapArray::try_new(field.into(), map.offsets().clone(), entries, map.nulls().cloned(), false)
}
