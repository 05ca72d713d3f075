//! Converts serde values to one Arrow column and back, without loss.
//!
//! Unlike a table's rows, these need not have Delta's types. A value that no column can hold exactly, such as an enum with
//! data, is encoded with bincode, as timely does between processes.

use std::any::type_name;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BinaryBuilder, make_array};
use arrow::datatypes::{DataType, Field, FieldRef};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::serde_rows::{data_type, readable};
use super::serde_trace::{SerdeShape, trace};
use crate::error::{Error, Result, error};

/// The column for values of one type.
pub struct ValueColumn {
    pub field: FieldRef,
    is_bincode: bool,
}

/// Whether a column of Parquet tells all the values of a shape apart.
fn is_exact(shape: &SerdeShape) -> bool {
    match shape {
        SerdeShape::Unit => true,
        SerdeShape::Leaf { written, .. } => *written != DataType::FixedSizeBinary(0),
        SerdeShape::Optional(inner) => {
            !matches!(**inner, SerdeShape::Optional(_) | SerdeShape::Unit) && is_exact(inner)
        }
        SerdeShape::Struct(fields) => !fields.is_empty() && fields.iter().all(|(_, field)| is_exact(field)),
        SerdeShape::Tuple(items) => !items.is_empty() && items.iter().all(is_exact),
        SerdeShape::List(item) => **item != SerdeShape::Unit && is_exact(item),
        SerdeShape::Map(key, value) => {
            matches!(**key, SerdeShape::Leaf { .. }) && **value != SerdeShape::Unit && is_exact(key) && is_exact(value)
        }
    }
}

impl ValueColumn {
    pub fn new<V: DeserializeOwned>(name: &str) -> Self {
        let shape = trace::<V>().ok().filter(is_exact);
        let stored = shape.as_ref().map_or(DataType::Binary, |shape| data_type(shape, true));
        Self { field: Field::new(name, stored, true).into(), is_bincode: shape.is_none() }
    }

    pub fn encode<'a, V: Serialize + 'a>(&self, values: impl ExactSizeIterator<Item = &'a V>) -> Result<ArrayRef> {
        let refuse = |cause: &dyn std::fmt::Display| {
            error!(Data, "a `{}` cannot be stored ({cause}); give it a type that serde can read back", type_name::<V>())
        };
        if self.is_bincode {
            let mut column = BinaryBuilder::new();
            for value in values {
                column.append_value(bincode::serialize(value).map_err(|cause| refuse(&cause))?);
            }
            return Ok(Arc::new(column.finish()));
        }
        let build = || {
            let mut builder = serde_arrow::ArrayBuilder::from_arrow(std::slice::from_ref(&self.field))?;
            builder.reserve(values.len());
            for value in values {
                builder.push((value,))?;
            }
            builder.into_arrow()
        };
        build().map(|mut columns| columns.swap_remove(0)).map_err(|cause| refuse(&cause))
    }

    /// `column` must have the type of [`Self::field`].
    pub fn decode<V: DeserializeOwned>(&self, column: &ArrayRef) -> Result<Vec<V>> {
        if self.is_bincode {
            let values = column.as_binary::<i32>().iter();
            return values
                .map(|bytes| bincode::deserialize(bytes.unwrap_or_default()).map_err(unreadable::<V>))
                .collect();
        }
        let column = make_array(readable(column.to_data())?);
        let field = Arc::new(Field::new("", column.data_type().clone(), true));
        let values: Vec<(V,)> = serde_arrow::from_arrow(&[field], &[column]).map_err(unreadable::<V>)?;
        Ok(values.into_iter().map(|(value,)| value).collect())
    }
}

fn unreadable<V>(cause: impl std::fmt::Display) -> Error {
    error!(
        Schema,
        "a stored value is no `{}` ({cause}); use the type that stored it, or start once with `on_restart = reconcile` and \
         feed the whole input",
        type_name::<V>()
    )
}
