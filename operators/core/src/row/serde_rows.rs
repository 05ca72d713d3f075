//! Converts serde rows to record batches, and back.
//!
//! A struct's fields are columns. Tuples are flattened, with the structs directly inside them, so
//! `((Airline { code, name }, day), count)` has four columns. Dates and decimals pass through text,
//! because `serde_arrow` would round them in silence.

use std::any::type_name;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayData, ArrayRef, AsArray, FixedSizeBinaryArray, LargeStringArray, RecordBatch, StructArray, UInt8Array,
    UInt32Array, make_array, new_null_array,
};
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::conform::Conformer;
use super::schema::{self, list_of, map_fields, map_of};
use super::serde_trace::{CHAR, SerdeShape, trace};
use crate::error::{Result, bail, error};
use crate::options::{SinkConfig, SinkOptions};

/// Turns rows of one type into batches.
pub struct RowEncoder {
    /// The whole row as one field, in the form that serde writes.
    written: [FieldRef; 1],
    /// For each column, its path through the nested structs of `written`.
    paths: Vec<Vec<usize>>,
    names: Vec<String>,
    /// Whether the columns come only from the `schema` option, so that a row may have fields beyond them.
    untraced: bool,
    /// The stored schema of the rows.
    pub schema: SchemaRef,
}

struct SerdeColumn<'a> {
    name: Option<String>,
    path: Vec<usize>,
    shape: &'a SerdeShape,
}

impl RowEncoder {
    pub fn new<D: DeserializeOwned>(options: &SinkConfig) -> Result<Self> {
        let mut untraced = false;
        let shape = match (trace::<D>(), &options.schema) {
            (Ok(SerdeShape::Map(..)) | Err(_), Some(explicit)) => {
                untraced = true;
                shape_of(&DataType::Struct(schema::stored(explicit.fields())?.fields))
            }
            (Ok(shape), _) => shape,
            (Err(cause), None) => bail!(
                Schema,
                "no columns follow from `{}`: {cause}. Change the type, or list every column with `schema`",
                type_name::<D>()
            ),
        };
        let mut columns = Vec::new();
        flatten(&shape, Vec::new(), &mut columns);
        let names = name(&columns, options)?;
        let fields = columns.iter().zip(&names).map(|(column, name)| {
            Field::new(name, data_type(column.shape, false), matches!(column.shape, SerdeShape::Optional(_)))
        });
        let mut fields: Fields = fields.collect();
        if let Some(explicit) = &options.schema {
            fields = schema::overridden(&fields, explicit)?;
        }
        let encoder = Self {
            written: [Arc::new(Field::new("row", data_type(&shape, true), true))],
            paths: columns.into_iter().map(|column| column.path).collect(),
            schema: Arc::new(schema::stored(&fields)?),
            names,
            untraced,
        };
        encoder.encode::<()>([].iter())?;
        Ok(encoder)
    }

    /// Refuses a field that has no column, which `serde_arrow` would ignore.
    fn check_fields(&self, row: &impl Serialize) -> Result<()> {
        let Ok(serde_json::Value::Object(fields)) = serde_json::to_value(row) else { return Ok(()) };
        match fields.keys().find(|field| !self.names.contains(field)) {
            Some(field) => bail!(
                Schema,
                "a row has the field `{field}`, which `schema` does not list; for this type, list every field"
            ),
            None => Ok(()),
        }
    }

    /// A batch of `rows`, with the columns' names but not yet their stored types.
    pub fn encode<'a, D: Serialize + 'a>(&self, rows: impl ExactSizeIterator<Item = &'a D>) -> Result<RecordBatch> {
        let refuse =
            |cause: serde_arrow::Error| error!(Data(cause), "a row does not suit its columns ({cause}); correct it");
        let mut builder = serde_arrow::ArrayBuilder::from_arrow(&self.written).map_err(refuse)?;
        builder.reserve(rows.len());
        for row in rows {
            if self.untraced {
                self.check_fields(row)?;
            }
            builder.push((row,)).map_err(refuse)?;
        }
        let whole = builder.into_arrow().map_err(refuse)?;
        let column = |path: &Vec<usize>| path.iter().fold(&whole[0], |array, at| array.as_struct().column(*at)).clone();
        let columns: Vec<ArrayRef> = self.paths.iter().map(column).collect();
        let fields =
            self.names.iter().zip(&columns).map(|(name, array)| Field::new(name, array.data_type().clone(), true));
        RecordBatch::try_new(Arc::new(Schema::new(fields.collect::<Fields>())), columns)
            .map_err(|cause| error!(Schema(cause), "the rows cannot be made columns: {cause}"))
    }
}

/// Turns batches into rows of one type, under the rules by which [`RowEncoder`] made them.
pub struct RowDecoder(Option<RowEncoder>);

impl RowDecoder {
    /// `columns` names the columns of a tuple.
    pub fn new<D: DeserializeOwned>(columns: Option<&[String]>) -> Result<Self> {
        // A type whose structure cannot be traced gets all columns as they are.
        if matches!(trace::<D>(), Ok(SerdeShape::Map(..)) | Err(_)) {
            return Ok(Self(None));
        }
        let encoder = RowEncoder::new::<D>(&SinkOptions::new("").column_names(columns.unwrap_or_default()).into());
        encoder.map(|encoder| Self(Some(encoder))).map_err(|error| match error.kind() {
            crate::error::ErrorKind::Options => error!(
                Options,
                "`columns` does not suit `{}`; name each of its columns, or only those without a name",
                type_name::<D>()
            ),
            _ => error,
        })
    }

    /// The columns that the row type takes, in order, if it could be traced.
    pub fn columns(&self) -> Option<Vec<String>> {
        self.0.as_ref().map(|encoder| encoder.names.clone())
    }

    pub fn decode<D: DeserializeOwned>(&self, batch: &RecordBatch) -> Result<Vec<D>> {
        let refuse = |cause: serde_arrow::Error| {
            error!(
                Schema(cause),
                "a row is no `{}` ({cause}); change the type, with an `Option` for a null",
                type_name::<D>()
            )
        };
        let Some(encoder) = &self.0 else { return serde_arrow::from_record_batch(batch).map_err(refuse) };
        let whole = make_array(readable(encoder.assemble(encoder.written[0].data_type(), &[], batch)?.to_data())?);
        let field = Arc::new(Field::new("row", whole.data_type().clone(), true));
        let rows: Vec<(D,)> = serde_arrow::from_arrow(&[field], &[whole]).map_err(refuse)?;
        Ok(rows.into_iter().map(|(row,)| row).collect())
    }
}

/// Converts arrays to the forms that `serde_arrow` can read. It reads a `char` only from a number, and a byte array
/// only from a struct, though it writes neither that way.
pub(super) fn readable(data: ArrayData) -> Result<ArrayData> {
    if let DataType::FixedSizeBinary(length) = *data.data_type() {
        let arrays = FixedSizeBinaryArray::from(data);
        let byte = |at: usize| {
            let bytes = UInt8Array::from_iter_values(arrays.iter().map(|bytes| bytes.map_or(0, |bytes| bytes[at])));
            (Arc::new(Field::new(at.to_string(), DataType::UInt8, true)), Arc::new(bytes) as ArrayRef)
        };
        let (fields, bytes): (Vec<_>, _) = (0..length as usize).map(byte).unzip();
        return Ok(StructArray::new(fields.into(), bytes, arrays.nulls().cloned()).into());
    }
    if data.data_type() == &CHAR {
        let code = |text: &str| match text.parse::<char>() {
            Ok(letter) => Ok(u32::from(letter)),
            Err(_) => bail!(Schema, "{text:?} is not one `char`; change the field's type to `String`"),
        };
        let texts = LargeStringArray::from(data);
        return Ok(texts.iter().map(|text| text.map(code).transpose()).collect::<Result<UInt32Array>>()?.into());
    }
    let children = data.child_data().iter().cloned().map(readable).collect::<Result<Vec<_>>>()?;
    let retyped =
        |field: &FieldRef, at: usize| Arc::new(Field::clone(field).with_data_type(children[at].data_type().clone()));
    let data_type = match data.data_type() {
        DataType::Struct(fields) => {
            DataType::Struct(fields.iter().enumerate().map(|(at, field)| retyped(field, at)).collect())
        }
        DataType::List(item) => DataType::List(retyped(item, 0)),
        DataType::Map(entries, sorted) => DataType::Map(retyped(entries, 0), *sorted),
        other => other.clone(),
    };
    if &data_type == data.data_type() {
        return Ok(data);
    }
    let changed = data.into_builder().data_type(data_type).child_data(children).build();
    changed.map_err(|cause| error!(Schema(cause), "the columns cannot be made rows: {cause}"))
}

impl RowEncoder {
    /// Assembles the part of `written` that lies at `path` from the columns of `batch`.
    fn assemble(&self, data_type: &DataType, path: &[usize], batch: &RecordBatch) -> Result<ArrayRef> {
        match (self.paths.iter().position(|column| column == path), data_type) {
            (Some(at), _) => Conformer { column: &self.names[at], truncate: false }.conform(batch.column(at), data_type).map_err(|cause| {
                let (name, stored) = (&self.names[at], schema::type_name(batch.column(at).data_type()));
                error!(Schema, "column `{name}` is {stored}, and the rows' field cannot hold it; change the field's type ({cause})")
            }),
            (None, DataType::Struct(fields)) => {
                let parts = fields.iter().enumerate().map(|(at, field)| self.assemble(field.data_type(), &[path, &[at]].concat(), batch));
                let whole = StructArray::try_new_with_length(fields.clone(), parts.collect::<Result<_>>()?, None, batch.num_rows());
                Ok(Arc::new(whole.map_err(|cause| error!(Schema(cause), "the columns cannot be made rows: {cause}"))?))
            }
            (None, _) => Ok(new_null_array(data_type, batch.num_rows())),
        }
    }
}

fn flatten<'a>(shape: &'a SerdeShape, path: Vec<usize>, columns: &mut Vec<SerdeColumn<'a>>) {
    let step = |at: usize| [&path[..], &[at]].concat();
    match shape {
        SerdeShape::Unit => {}
        SerdeShape::Tuple(items) => {
            for (at, item) in items.iter().enumerate() {
                flatten(item, step(at), columns);
            }
        }
        SerdeShape::Struct(fields) => {
            let fields = fields.iter().enumerate().filter(|(_, (_, shape))| *shape != SerdeShape::Unit);
            columns.extend(fields.map(|(at, (name, shape))| SerdeColumn {
                name: Some(name.clone()),
                path: step(at),
                shape,
            }));
        }
        _ => columns.push(SerdeColumn { name: None, path, shape }),
    }
}

fn name(columns: &[SerdeColumn], options: &SinkConfig) -> Result<Vec<String>> {
    let unnamed = columns.iter().filter(|column| column.name.is_none()).count();
    let given = &options.column_names;
    if given.len() == columns.len() {
        return Ok(given.clone());
    }
    if !given.is_empty() && given.len() != unnamed {
        let (given, all) = (given.len(), columns.len());
        bail!(
            Options,
            "`column_names` has {given} names; give one for each of the {all} columns, or of the {unnamed} unnamed"
        );
    }
    let explicit = options.schema.as_ref().filter(|schema| schema.fields().len() == columns.len());
    let mut given = given.iter().cloned();
    let names = columns.iter().enumerate().map(|(at, column)| {
        let chosen = column.name.clone().or_else(|| given.next());
        let chosen = chosen.or_else(|| explicit.map(|schema| schema.field(at).name().clone()));
        chosen.unwrap_or_else(|| if columns.len() == 1 { "value".into() } else { format!("_{}", at + 1) })
    });
    Ok(names.collect())
}

/// The Arrow type that serde writes for `shape` if `as_written`, and otherwise the column's type. Nested fields are
/// nullable.
pub(super) fn data_type(shape: &SerdeShape, as_written: bool) -> DataType {
    let structure = |fields: &mut dyn Iterator<Item = (String, &SerdeShape)>| {
        let kept = fields.filter(|(_, shape)| as_written || **shape != SerdeShape::Unit);
        DataType::Struct(kept.map(|(name, shape)| Field::new(name, data_type(shape, as_written), true)).collect())
    };
    match shape {
        SerdeShape::Unit => DataType::Null,
        SerdeShape::Leaf { written, meant } => if as_written { written } else { meant }.clone(),
        SerdeShape::Optional(inner) => data_type(inner, as_written),
        SerdeShape::Struct(fields) => structure(&mut fields.iter().map(|(name, shape)| (name.clone(), shape))),
        SerdeShape::Tuple(items) => {
            structure(&mut items.iter().enumerate().map(|(at, item)| (format!("_{}", at + 1), item)))
        }
        SerdeShape::List(item) => list_of(data_type(item, as_written), true),
        SerdeShape::Map(key, value) => map_of(data_type(key, as_written), data_type(value, as_written), true),
    }
}

/// The structure of a type that could not be traced, derived from the stored type that the user gave for it.
fn shape_of(stored: &DataType) -> SerdeShape {
    let boxed = |field: &FieldRef| Box::new(shape_of(field.data_type()));
    match stored {
        DataType::Struct(fields) => {
            SerdeShape::Struct(fields.iter().map(|field| (field.name().clone(), shape_of(field.data_type()))).collect())
        }
        DataType::List(item) => SerdeShape::List(boxed(item)),
        DataType::Map(entries, _) => {
            map_fields(entries).map_or(SerdeShape::Unit, |(k, v)| SerdeShape::Map(boxed(k), boxed(v)))
        }
        DataType::Date32 | DataType::Timestamp(..) | DataType::Decimal128(..) => {
            SerdeShape::Leaf { written: DataType::Utf8, meant: stored.clone() }
        }
        _ => SerdeShape::Leaf { written: stored.clone(), meant: stored.clone() },
    }
}
