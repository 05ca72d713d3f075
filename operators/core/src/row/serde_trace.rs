//! Traces the structure of a serde type by deserializing a made-up value of it.
//!
//! `serde_arrow` has such a tracer, but it cannot get past a type that parses a string, such as a date.
//! This one knows the common ones by name, and tries a few texts on the rest.

use std::any::type_name;
use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use arrow::datatypes::{DataType, TimeUnit};
use serde::de::value::Error;
use serde::de::{self, DeserializeOwned, DeserializeSeed, Error as _, IntoDeserializer, Visitor};

use super::schema::{TIMESTAMP_NTZ, timestamp};

/// The type of a decimal that declares no precision: Spark's default for one.
const DECIMAL: DataType = DataType::Decimal128(38, 18);

const MAX_DEPTH: usize = 32;

/// Texts for types that parse a string: a time, an address, a socket, a UUID, a URL, a version, a name.
const TEXTS: &[&str] = &[
    "",
    "0",
    "00:00:00",
    "127.0.0.1",
    "::1",
    "127.0.0.1:1",
    "00000000-0000-0000-0000-000000000000",
    "file:///",
    "0.0.0",
    "Mon",
    "January",
    "UTC",
    "a",
];

/// The structure of a Rust type, as serde presents it.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum SerdeShape {
    #[default]
    Unit,
    /// A value that serde writes as `written`, and that becomes a column of `meant`.
    Leaf {
        written: DataType,
        meant: DataType,
    },
    Optional(Box<SerdeShape>),
    Struct(Vec<(String, SerdeShape)>),
    Tuple(Vec<SerdeShape>),
    List(Box<SerdeShape>),
    Map(Box<SerdeShape>, Box<SerdeShape>),
}

/// The Arrow type that a `char` is written as. No other type uses it, so it marks a `char`.
pub const CHAR: DataType = DataType::LargeUtf8;

fn leaf(data_type: DataType) -> SerdeShape {
    SerdeShape::Leaf { written: data_type.clone(), meant: data_type }
}

/// Traces the structure of `T`, or says why that is impossible.
pub fn trace<T: DeserializeOwned>() -> Result<SerdeShape, String> {
    let state = TraceState::default();
    loop {
        let mut shape = SerdeShape::Unit;
        state.retry.set(false);
        match T::deserialize(Tracer { shape: &mut shape, path: String::new(), depth: 0, state: &state }) {
            Ok(_) if state.variant.get() + 1 >= state.most_variants.get() => return Ok(shape),
            Ok(_) => state.variant.set(state.variant.get() + 1),
            Err(_) if state.retry.get() => {}
            Err(cause) => return Err(cause.to_string()),
        }
    }
}

/// The state that carries over from one tracing attempt to the next.
#[derive(Default)]
struct TraceState {
    /// The variant that enums take in this attempt.
    variant: Cell<usize>,
    most_variants: Cell<usize>,
    /// How many of `TEXTS` each field has refused.
    refused: RefCell<HashMap<String, usize>>,
    retry: Cell<bool>,
}

struct Tracer<'a> {
    shape: &'a mut SerdeShape,
    path: String,
    depth: usize,
    state: &'a TraceState,
}

impl<'a> Tracer<'a> {
    fn refuse(&self, reason: &str) -> Error {
        let what = if self.path.is_empty() { "the row type".into() } else { format!("`{}`", &self.path[1..]) };
        Error::custom(format!("{what} {reason}"))
    }

    /// Returns serde's access to the children called `names`, which collects their structures.
    fn children(&self, names: impl IntoIterator<Item = impl ToString>) -> Result<ChildTracer<'a>, Error> {
        if self.depth >= MAX_DEPTH {
            let top = self.path[1..].split('.').next().unwrap_or_default();
            return Err(Error::custom(format!("`{top}` is recursive, or nested more than {MAX_DEPTH} deep")));
        }
        let paths = names.into_iter().map(|name| format!("{}.{}", self.path, name.to_string())).collect();
        Ok(ChildTracer { paths, shapes: Vec::new(), depth: self.depth + 1, state: self.state })
    }

    /// Handles the dates and decimals, which serde writes as text.
    fn known_text<'de, V: Visitor<'de>>() -> Option<(&'static str, DataType)> {
        let name = type_name::<V::Value>().split('<').next().unwrap_or_default();
        let in_chrono = name.starts_with("chrono::");
        match name.rsplit("::").next() {
            Some("NaiveDate") if in_chrono => Some(("1970-01-01", DataType::Date32)),
            Some("NaiveDateTime") if in_chrono => Some(("1970-01-01T00:00:00", TIMESTAMP_NTZ)),
            Some("DateTime") if in_chrono => Some(("1970-01-01T00:00:00Z", timestamp())),
            Some("Decimal" | "BigDecimal") => Some(("1", DECIMAL)),
            _ => None,
        }
    }
}

macro_rules! leaves {
    ($($method:ident: $visit:ident($value:expr) as $type:ident,)+) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            *self.shape = leaf(DataType::$type);
            visitor.$visit($value)
        }
    )+};
}

impl<'de> de::Deserializer<'de> for Tracer<'_> {
    type Error = Error;

    leaves! {
        deserialize_bool: visit_bool(false) as Boolean,
        deserialize_i8: visit_i8(1) as Int8,
        deserialize_i16: visit_i16(1) as Int16,
        deserialize_i32: visit_i32(1) as Int32,
        deserialize_u8: visit_u8(1) as UInt8,
        deserialize_u16: visit_u16(1) as UInt16,
        deserialize_u32: visit_u32(1) as UInt32,
        deserialize_u64: visit_u64(1) as UInt64,
        deserialize_f32: visit_f32(1.0) as Float32,
        deserialize_f64: visit_f64(1.0) as Float64,

        deserialize_bytes: visit_bytes(&[]) as Binary,
        deserialize_byte_buf: visit_bytes(&[]) as Binary,
    }

    serde::forward_to_deserialize_any! { identifier ignored_any }

    fn deserialize_char<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        *self.shape = SerdeShape::Leaf { written: CHAR, meant: DataType::Utf8 };
        visitor.visit_char('a')
    }

    fn deserialize_i128<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        Err(self.refuse("is a 128-bit integer; use a 64-bit one or a decimal"))
    }

    fn deserialize_u128<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_i128(visitor)
    }

    /// Also handles chrono's `ts_seconds` and similar adapters.
    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let units =
            [("Nano", TimeUnit::Nanosecond), ("Micro", TimeUnit::Microsecond), ("Milli", TimeUnit::Millisecond)];
        let unit =
            units.iter().find(|(word, _)| type_name::<V>().contains(word)).map_or(TimeUnit::Second, |unit| unit.1);
        *self.shape = match Self::known_text::<V>() {
            Some((_, DataType::Timestamp(_, zone))) => leaf(DataType::Timestamp(unit, zone)),
            _ => leaf(DataType::Int64),
        };
        visitor.visit_i64(1)
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match Self::known_text::<V>() {
            Some(_) => self.deserialize_str(visitor),
            None => Err(self.refuse("has no fixed shape")),
        }
    }

    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if let Some((text, meant)) = Self::known_text::<V>() {
            *self.shape = SerdeShape::Leaf { written: DataType::Utf8, meant };
            return visitor.visit_str(text);
        }
        *self.shape = leaf(DataType::Utf8);
        let mut refused = self.state.refused.borrow_mut();
        let refused = refused.entry(self.path.clone()).or_default();
        let text = TEXTS.get(*refused).ok_or_else(|| self.refuse("is parsed from a text of unknown form"))?;
        visitor.visit_str(text).inspect_err(|_: &Error| {
            *refused += 1;
            self.state.retry.set(true);
        })
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let mut inner = SerdeShape::Unit;
        let (path, depth) = (self.path.clone(), self.children([""])?.depth);
        let value = visitor.visit_some(Tracer { shape: &mut inner, path, depth, state: self.state })?;
        *self.shape = SerdeShape::Optional(Box::new(inner));
        Ok(value)
    }

    fn deserialize_unit<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let mut children = self.children(["element"])?;
        let value = visitor.visit_seq(&mut children)?;
        *self.shape = sequence(children.shapes.pop().unwrap_or_default());
        Ok(value)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, Error> {
        let mut children = self.children(0..length)?;
        let value = visitor.visit_seq(&mut children)?;
        let is_array = type_name::<V::Value>().starts_with('[');
        *self.shape = match children.shapes.first() {
            Some(element) if is_array && *element == leaf(DataType::UInt8) => {
                SerdeShape::Leaf { written: DataType::FixedSizeBinary(length as i32), meant: DataType::Binary }
            }
            Some(element) if is_array => sequence(element.clone()),
            _ => SerdeShape::Tuple(children.shapes),
        };
        Ok(value)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(self, _: &str, length: usize, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_tuple(length, visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let mut children = self.children(["key", "value"])?;
        let value = visitor.visit_map(&mut children)?;
        let mut shapes = children.shapes.into_iter().map(Box::new);
        *self.shape = SerdeShape::Map(shapes.next().unwrap_or_default(), shapes.next().unwrap_or_default());
        Ok(value)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        let mut children = self.children(fields)?;
        let value = visitor.visit_seq(&mut children)?;
        if children.shapes.len() != fields.len() {
            return Err(self.refuse("has a field with a serde alias, which hides the field's name"));
        }
        *self.shape = SerdeShape::Struct(fields.iter().map(|name| name.to_string()).zip(children.shapes).collect());
        Ok(value)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.state.most_variants.set(self.state.most_variants.get().max(variants.len()));
        let variant = variants.get(self.state.variant.get()).or(variants.first()).copied().unwrap_or_default();
        *self.shape = leaf(DataType::Utf8);
        visitor.visit_enum(variant.into_deserializer()).map_err(|_: Error| {
            self.refuse(&format!("is an enum whose variant `{variant}` holds data; use a struct of options"))
        })
    }
}

/// A sequence of bytes is binary, and any other a list.
fn sequence(element: SerdeShape) -> SerdeShape {
    if element == leaf(DataType::UInt8) { leaf(DataType::Binary) } else { SerdeShape::List(Box::new(element)) }
}

struct ChildTracer<'a> {
    paths: Vec<String>,
    shapes: Vec<SerdeShape>,
    depth: usize,
    state: &'a TraceState,
}

impl<'de> de::SeqAccess<'de> for ChildTracer<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        let Some(path) = self.paths.get(self.shapes.len()).cloned() else { return Ok(None) };
        let mut shape = SerdeShape::Unit;
        let value = seed.deserialize(Tracer { shape: &mut shape, path, depth: self.depth, state: self.state })?;
        self.shapes.push(shape);
        Ok(Some(value))
    }
}

impl<'de> de::MapAccess<'de> for ChildTracer<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>, Error> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        de::SeqAccess::next_element_seed(self, seed)?.ok_or_else(|| Error::custom("a map has a value with no key"))
    }
}
