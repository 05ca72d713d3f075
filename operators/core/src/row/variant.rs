//! Delta's `variant` type: its form in Arrow and in a table's schema, and its conversion from and to JSON.

use std::fmt;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BinaryBuilder, StringArray, StructArray};
use arrow::buffer::NullBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Fields};
use arrow::error::ArrowError;
use parquet_variant::{
    ObjectFieldBuilder, Variant, VariantBuilder, VariantBuilderExt, VariantDecimal4, VariantDecimal8, VariantDecimal16,
};
use parquet_variant_compute::{VariantArray, unshred_variant};
use parquet_variant_json::VariantToJson;
use serde::Deserializer;
use serde::de::{MapAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::error::{ErrorKind, catch_panic};

/// Arrow's extension type for a variant.
pub const EXTENSION: &str = "arrow.parquet.variant";

/// A key in the metadata of the field `metadata`. It tells a variant from a plain struct, here as in PySpark's Arrow.
const MARK: &str = "variant";

const MAX_DEPTH: usize = 100;

fn fields() -> Fields {
    let metadata = Field::new("metadata", DataType::Binary, false).with_metadata([(MARK.into(), "true".into())].into());
    vec![Field::new("value", DataType::Binary, false), metadata].into()
}

pub fn data_type() -> DataType {
    DataType::Struct(fields())
}

pub fn is_variant(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Struct(fields) if fields.iter().take(3).any(|own| own.metadata().contains_key(MARK)))
}

fn replace_types(described: &mut Value, is_replaced: fn(&Value) -> bool, new: &Value) {
    if is_replaced(described) {
        return described.clone_from(new);
    }
    for (key, inner) in described.as_object_mut().into_iter().flatten() {
        match (key.as_str(), inner) {
            ("fields", Value::Array(fields)) => {
                let types = fields.iter_mut().filter_map(|field| field.get_mut("type"));
                types.for_each(|inner| replace_types(inner, is_replaced, new))
            }
            ("elementType" | "keyType" | "valueType", inner) => replace_types(inner, is_replaced, new),
            _ => {}
        }
    }
}

/// Replaces each `variant` in Delta's schema JSON by its struct, because the kernel's Arrow type has no mark.
pub fn expand(schema: &mut Value) {
    let field = |name, metadata| json!({ "name": name, "type": "binary", "nullable": false, "metadata": metadata });
    let fields = [field("value", json!({})), field("metadata", json!({ MARK: "true" }))];
    replace_types(schema, |own| own == "variant", &json!({ "type": "struct", "fields": fields }));
}

/// Undoes [`expand`].
pub fn collapse(schema: &mut Value) {
    replace_types(schema, |own| !own["fields"][1]["metadata"][MARK].is_null(), &"variant".into());
}

/// Converts variants in any of their Arrow forms, also shredded ones.
pub fn from_struct(array: &dyn Array) -> Result<ArrayRef, ArrowError> {
    let whole = unshred_variant(&VariantArray::try_new(array)?)?;
    let columns = [whole.value_column(), whole.metadata_column()].map(|column| cast(column, &DataType::Binary));
    let columns = columns.into_iter().collect::<Result<_, _>>()?;
    Ok(Arc::new(StructArray::try_new(fields(), columns, whole.nulls().cloned())?))
}

/// Parses JSON texts. One that is not valid is reported with its row and the cause, and becomes null.
pub fn from_json<'a>(texts: impl Iterator<Item = Option<&'a str>>, report: &mut dyn FnMut(usize, String)) -> ArrayRef {
    let (mut values, mut dictionaries, mut valid) = (BinaryBuilder::new(), BinaryBuilder::new(), Vec::new());
    for (row, text) in texts.enumerate() {
        let encoded = text.and_then(|text| encode(text).map_err(|cause| report(row, cause.to_string())).ok());
        valid.push(encoded.is_some());
        let (metadata, value) = encoded.unwrap_or_default();
        values.append_value(value);
        dictionaries.append_value(metadata);
    }
    let columns: Vec<ArrayRef> = vec![Arc::new(values.finish()), Arc::new(dictionaries.finish())];
    Arc::new(StructArray::new(fields(), columns, Some(NullBuffer::from(valid))))
}

pub fn to_json(array: &dyn Array) -> Result<StringArray, ArrowError> {
    let [values, dictionaries] = [0, 1].map(|at| array.as_struct().column(at).as_binary::<i32>());
    // `Variant::try_new` would refuse an object that has the empty key. Without it, damaged bytes cause a panic.
    let text = |row| Variant::new(dictionaries.value(row), values.value(row)).to_json_string();
    let texts = || (0..array.len()).map(|row| array.is_valid(row).then(|| text(row)).transpose()).collect();
    catch_panic(ErrorKind::Data, || Ok(texts())).map_err(|error| ArrowError::ExternalError(error.into()))?
}

type JsonError = Box<dyn std::error::Error>;

/// The metadata and the value. Equal JSON gives equal bytes, whatever the order of its members.
fn encode(text: &str) -> Result<(Vec<u8>, Vec<u8>), JsonError> {
    let mut builder = VariantBuilder::new();
    append(serde_json::from_str(text)?, &mut builder, 0)?;
    Ok(builder.finish())
}

/// The variant crate's own conversion would make every fraction a double, and so lose digits.
fn append(json: &RawValue, builder: &mut impl VariantBuilderExt, depth: usize) -> Result<(), JsonError> {
    let text = json.get();
    match text.as_bytes()[0] {
        b'{' | b'[' if depth == MAX_DEPTH => Err(format!("it is nested more than {MAX_DEPTH} deep"))?,
        b'{' => {
            let mut members = serde_json::Deserializer::from_str(text).deserialize_map(Members)?;
            members.sort_by(|a, b| a.0.cmp(&b.0));
            if let Some(pair) = members.windows(2).find(|pair| pair[0].0 == pair[1].0) {
                Err(format!("an object has the key {:?} twice", pair[0].0))?;
            }
            let mut object = builder.try_new_object()?;
            for (key, value) in &members {
                append(value, &mut ObjectFieldBuilder::new(key, &mut object), depth + 1)?;
            }
            object.finish();
        }
        b'[' => {
            let mut list = builder.try_new_list()?;
            for item in serde_json::from_str::<Vec<&RawValue>>(text)? {
                append(item, &mut list, depth + 1)?;
            }
            list.finish();
        }
        b'"' => builder.append_value(serde_json::from_str::<String>(text)?.as_str()),
        b't' | b'f' => builder.append_value(text == "true"),
        b'n' => builder.append_value(Variant::Null),
        _ => builder.append_value(number(text).ok_or("a number is too large for a double")?),
    }
    Ok(())
}

/// As in Spark's `parse_json`: the smallest integer or decimal that holds the digits, or else a double.
fn number(text: &str) -> Option<Variant<'static, 'static>> {
    let integer = || {
        let small = text.parse::<i8>().map(Variant::from).or_else(|_| text.parse::<i16>().map(Variant::from));
        small
            .or_else(|_| text.parse::<i32>().map(Variant::from))
            .or_else(|_| text.parse::<i64>().map(Variant::from))
            .ok()
    };
    let decimal = || {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let (digits, scale) = (format!("{whole}{fraction}").parse::<i128>().ok()?, fraction.len().try_into().ok()?);
        let short = || VariantDecimal4::try_new(digits.try_into().ok()?, scale).ok().map(Variant::from);
        let long = || VariantDecimal8::try_new(digits.try_into().ok()?, scale).ok().map(Variant::from);
        short().or_else(long).or_else(|| VariantDecimal16::try_new(digits, scale).ok().map(Variant::from))
    };
    integer().or_else(decimal).or_else(|| text.parse::<f64>().ok().filter(|x| x.is_finite()).map(Variant::from))
}

/// Reads an object's members, with any repeated keys.
struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = Vec<(String, &'de RawValue)>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| members.next_entry().transpose()).collect()
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    const SAMPLE: &str = r#"{"a":[1,-300,12345678901234567890.123456789,null,true],"b":{"":0,"é":"x\n"},"c":-1.05}"#;

    fn round_trip(text: &str) -> Option<String> {
        let json = to_json(&from_json([Some(text)].into_iter(), &mut |_, _| {})).unwrap();
        json.is_valid(0).then(|| json.value(0).into())
    }

    #[test]
    fn json_keeps_its_digits_and_bad_json_is_refused() {
        assert_eq!(round_trip(SAMPLE).unwrap(), SAMPLE);
        assert_eq!(encode(r#" {"a": 1, "b": 2}"#).unwrap(), encode(r#"{"b":2,"a":1}"#).unwrap());
        for bad in ["", "x", "{\"a\":1,\"a\":2}", "1e999", &("[".repeat(101) + &"]".repeat(101))] {
            assert_eq!(round_trip(bad), None, "{bad}");
        }
    }

    #[test]
    fn fuzzed_json_is_refused_or_comes_back_equal() {
        let (sample, mut accepted): (Vec<_>, _) = (SAMPLE.chars().collect(), 0);
        for seed in 0..3000 {
            let (mut rng, mut text) = (StdRng::seed_from_u64(seed), sample.clone());
            let at = rng.random_range(0..text.len() - 3);
            text.splice(at..at + rng.random_range(0..3), sample.choose(&mut rng).copied());
            if let Some(json) = round_trip(&String::from_iter(text)) {
                assert_eq!(round_trip(&json).as_ref(), Some(&json), "seed {seed}");
                accepted += 1;
            }
        }
        assert!((100..2900).contains(&accepted), "{accepted}");
    }
}
