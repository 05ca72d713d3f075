//! Column mapping, and the other metadata that a table's schema keeps on its fields.
//!
//! Everything else in the library uses the names that users see. Only data files, statistics and partition
//! values have the physical ones.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayData, ArrayRef, make_array};
use arrow::datatypes::{DataType, Field, FieldRef, Fields};
use arrow::error::ArrowError;
use parquet::arrow::PARQUET_FIELD_ID_META_KEY as FIELD_ID;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::schema::{ByName, map_fields};
use super::variant::is_variant;
use crate::error::{Result, error};

const ID: &str = "delta.columnMapping.id";
const PHYSICAL_NAME: &str = "delta.columnMapping.physicalName";
pub const TYPE_CHANGES: &str = "delta.typeChanges";

/// Delta's column mapping mode, which says how a column is found in a data file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ColumnMappingMode {
    #[default]
    None,
    Name,
    Id,
}

fn parse(schema: &str) -> Result<Value> {
    serde_json::from_str(schema).map_err(|cause| error!(Table(cause), "the table's schema cannot be read: {cause}"))
}

/// `fields` with the physical names and ids of data files. `schema` is the `schemaString` that describes them.
pub fn physical(fields: &Fields, schema: &str, mapping: ColumnMappingMode) -> Result<Fields> {
    if mapping == ColumnMappingMode::None { Ok(fields.clone()) } else { physical_fields(fields, &parse(schema)?) }
}

fn physical_fields(fields: &Fields, described: &Value) -> Result<Fields> {
    let mapped = fields.iter().enumerate().map(|(at, field)| {
        let described = &described["fields"][at];
        let (name, id) =
            described["metadata"][PHYSICAL_NAME].as_str().zip(described["metadata"][ID].as_i64()).ok_or_else(|| {
                error!(
                    Table,
                    "the table maps its columns, and `{}` has no physical name or id; repair it",
                    field.name()
                )
            })?;
        let data_type = physical_type(field.data_type(), &described["type"])?;
        Ok(Field::new(name, data_type, field.is_nullable()).with_metadata([(FIELD_ID.into(), id.to_string())].into()))
    });
    mapped.collect()
}

fn physical_type(data_type: &DataType, described: &Value) -> Result<DataType> {
    let inner = |field: &FieldRef, key: &str| Ok(retyped(field, physical_type(field.data_type(), &described[key])?));
    Ok(match data_type {
        DataType::Struct(fields) if !is_variant(data_type) => DataType::Struct(physical_fields(fields, described)?),
        DataType::List(item) => DataType::List(inner(item, "elementType")?),
        DataType::Map(entries, sorted) => {
            let pair =
                map_fields(entries).into_iter().flat_map(|(key, value)| [(key, "keyType"), (value, "valueType")]);
            let pair = pair.map(|(field, key)| inner(field, key)).collect::<Result<Fields>>()?;
            DataType::Map(retyped(entries, DataType::Struct(pair)), *sorted)
        }
        flat => flat.clone(),
    })
}

pub fn retyped(field: &Field, data_type: DataType) -> FieldRef {
    Arc::new(field.clone().with_data_type(data_type))
}

impl ColumnMappingMode {
    /// Returns a function that finds a physical field's position among a file's fields.
    pub fn finder(self, in_file: &Fields) -> impl Fn(&Field) -> Option<usize> {
        let id = move |field: &Field| field.metadata().get(FIELD_ID).filter(|_| self == Self::Id).cloned();
        let by_id: HashMap<_, _> =
            in_file.iter().enumerate().filter_map(|(at, field)| Some((id(field)?, at))).collect();
        let by_name = ByName::new(in_file);
        move |physical| {
            let without_id = || by_name.position(physical.name()).filter(|at| id(&in_file[*at]).is_none());
            id(physical).and_then(|id| by_id.get(&id).copied()).or_else(without_id)
        }
    }

    /// Renames the fields of a file's type to the table's logical names. Fields that the table has dropped get an empty
    /// name.
    pub fn logical(self, in_file: &DataType, physical: &DataType, logical: &DataType) -> DataType {
        use DataType::*;
        let inner = |a: &FieldRef, b: &FieldRef, c: &FieldRef| {
            retyped(a, self.logical(a.data_type(), b.data_type(), c.data_type()))
        };
        match (in_file, physical, logical) {
            _ if is_variant(logical) => in_file.clone(),
            (Struct(in_file), Struct(physical), Struct(logical)) => {
                let mut named: Vec<_> = in_file.iter().map(|field| Field::clone(field).with_name("")).collect();
                let find = self.finder(in_file);
                for (physical, logical) in physical.iter().zip(logical) {
                    if let Some(at) = find(physical) {
                        named[at] = Field::clone(&inner(&in_file[at], physical, logical)).with_name(logical.name());
                    }
                }
                Struct(named.into())
            }
            (List(a), List(b), List(c)) => List(inner(a, b, c)),
            (Map(a, sorted), Map(b, _), Map(c, _)) => match (map_fields(a), map_fields(b), map_fields(c)) {
                (Some(x), Some(y), Some(z)) => {
                    Map(retyped(a, Struct([inner(x.0, y.0, z.0), inner(x.1, y.1, z.1)].into())), *sorted)
                }
                _ => in_file.clone(),
            },
            _ => in_file.clone(),
        }
    }
}

/// `array` under a type that differs from its own only in the names and metadata of its fields.
pub fn relabel(array: &ArrayRef, data_type: &DataType) -> Result<ArrayRef, ArrowError> {
    fn relabel(data: ArrayData, data_type: &DataType) -> Result<ArrayData, ArrowError> {
        let fields = match data_type {
            DataType::Struct(fields) => fields,
            DataType::List(inner) | DataType::Map(inner, _) => std::slice::from_ref(inner),
            _ => return Ok(data),
        };
        let children =
            data.child_data().iter().zip(fields).map(|(child, field)| relabel(child.clone(), field.data_type()));
        let children = children.collect::<Result<_, _>>()?;
        data.into_builder().data_type(data_type.clone()).child_data(children).build()
    }
    if array.data_type() == data_type { Ok(array.clone()) } else { relabel(array.to_data(), data_type).map(make_array) }
}

/// The schema `new`, with the metadata that `old` has on its fields and a record of each changed type.
///
/// With `max_id`, new fields get the ids after it, and physical names.
pub fn carry_over(old: &str, new: &str, max_id: &mut Option<i64>) -> Result<String> {
    let mut new = parse(new)?;
    carry(&if old.is_empty() { Value::Null } else { parse(old)? }, &mut new, "", &mut Vec::new(), max_id);
    Ok(new.to_string())
}

/// A schema without the record of its columns' changed types, for a table whose files all have the new ones.
pub fn without_type_changes(schema: &str) -> Result<String> {
    fn strip(data_type: &mut Value) {
        for key in ["elementType", "keyType", "valueType"] {
            if let Some(inner) = data_type.get_mut(key) {
                strip(inner);
            }
        }
        for field in data_type.get_mut("fields").and_then(Value::as_array_mut).into_iter().flatten() {
            field["metadata"].as_object_mut().and_then(|metadata| metadata.remove(TYPE_CHANGES));
            strip(&mut field["type"]);
        }
    }
    let mut schema = parse(schema)?;
    strip(&mut schema);
    Ok(schema.to_string())
}

/// Copies field metadata from `old` to `new`. `path` leads from the enclosing field to these types, and `changes`
/// collects that field's type changes.
fn carry(old: &Value, new: &mut Value, path: &str, changes: &mut Vec<Value>, max_id: &mut Option<i64>) {
    if new.is_string() && old.is_string() && old != new {
        let mut change = json!({ "fromType": old, "toType": new });
        if let Some(path) = path.strip_prefix('.') {
            change["fieldPath"] = path.into();
        }
        changes.push(change);
    }
    for (key, step) in [("elementType", "element"), ("keyType", "key"), ("valueType", "value")] {
        if let Some(inner) = new.get_mut(key) {
            carry(&old[key], inner, &format!("{path}.{step}"), changes, max_id);
        }
    }
    let old_fields = old["fields"].as_array().into_iter().flatten();
    let old_fields: HashMap<_, _> = old_fields.map(|field| (field["name"].as_str(), field)).collect();
    for field in new.get_mut("fields").and_then(Value::as_array_mut).into_iter().flatten() {
        let before = old_fields.get(&field["name"].as_str()).copied();
        let mut metadata = before.and_then(|before| before["metadata"].as_object()).cloned().unwrap_or_default();
        if let (None, Some(id)) = (before, max_id.as_mut()) {
            *id = id.saturating_add(1);
            metadata.insert(ID.into(), (*id).into());
            metadata.insert(PHYSICAL_NAME.into(), format!("col-{}", uuid::Uuid::new_v4()).into());
        }
        let mut changes = metadata.get(TYPE_CHANGES).and_then(Value::as_array).cloned().unwrap_or_default();
        carry(before.map_or(&Value::Null, |before| &before["type"]), &mut field["type"], "", &mut changes, max_id);
        if !changes.is_empty() {
            metadata.insert(TYPE_CHANGES.into(), changes.into());
        }
        field["metadata"] = metadata.into();
    }
}
