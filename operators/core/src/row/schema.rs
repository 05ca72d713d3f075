//! Delta's types as Arrow types.
//!
//! Several Arrow types can represent one Delta type. A *stored* schema uses exactly one of them for each, and carries
//! no metadata but the mark of a [variant].

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, LazyLock};

use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, TimeUnit};
use delta_kernel::engine::arrow_conversion::{TryIntoArrow, TryIntoKernel};
use delta_kernel::schema::StructType;

use super::variant::{self, is_variant};
use crate::error::{Result, bail, error};

/// Delta's `timestamp`.
pub fn timestamp() -> DataType {
    DataType::Timestamp(TimeUnit::Microsecond, Some("UTC".into()))
}

/// Delta's `timestamp_ntz`.
pub const TIMESTAMP_NTZ: DataType = DataType::Timestamp(TimeUnit::Microsecond, None);

pub fn list_of(element: DataType, nullable: bool) -> DataType {
    DataType::List(Arc::new(Field::new("element", element, nullable)))
}

pub fn map_of(key: DataType, value: DataType, nullable: bool) -> DataType {
    let entry = Fields::from(vec![Field::new("key", key, false), Field::new("value", value, nullable)]);
    DataType::Map(Arc::new(Field::new("key_value", DataType::Struct(entry), false)), false)
}

/// The key and value fields of a map's entries.
pub fn map_fields(entries: &Field) -> Option<(&FieldRef, &FieldRef)> {
    match entries.data_type() {
        DataType::Struct(fields) if fields.len() == 2 => Some((&fields[0], &fields[1])),
        _ => None,
    }
}

/// Whether two names refer to the same column. Delta ignores letter case.
pub fn same_name(a: &str, b: &str) -> bool {
    a == b || a.to_lowercase() == b.to_lowercase()
}

/// The position of the field called `name`. To look many up, use [`ByName`].
pub fn position(fields: &Fields, name: &str) -> Option<usize> {
    fields.iter().position(|field| same_name(field.name(), name))
}

/// Finds fields by name in constant time.
pub struct ByName<'a> {
    fields: &'a Fields,
    positions: OnceCell<HashMap<String, usize>>,
}

impl<'a> ByName<'a> {
    pub fn new(fields: &'a Fields) -> Self {
        Self { fields, positions: OnceCell::new() }
    }

    pub fn position(&self, name: &str) -> Option<usize> {
        let all =
            || self.fields.iter().enumerate().rev().map(|(at, field)| (field.name().to_lowercase(), at)).collect();
        self.positions.get_or_init(all).get(&name.to_lowercase()).copied()
    }

    pub fn field(&self, name: &str) -> Option<&'a FieldRef> {
        self.position(name).map(|at| &self.fields[at])
    }
}

/// The fields' names, for messages.
pub fn names(fields: &Fields) -> String {
    fields.iter().map(|field| format!("`{}`", field.name())).collect::<Vec<_>>().join(", ")
}

/// The schema under which Delta stores columns of `fields`.
pub fn stored(fields: &Fields) -> Result<Schema> {
    stored_fields(fields, "", &DataType::Utf8).map(Schema::new)
}

/// `untyped` is the type for a field that can hold only nulls.
fn stored_fields(fields: &Fields, parent: &str, untyped: &DataType) -> Result<Fields> {
    if fields.is_empty() {
        let what = if parent.is_empty() { "the rows have".into() } else { format!("`{parent}` has") };
        bail!(Schema, "{what} no fields, which Parquet cannot store; add one");
    }
    let mut seen = HashSet::new();
    let stored = fields.iter().map(|field| {
        let path = if parent.is_empty() { field.name().clone() } else { format!("{parent}.{}", field.name()) };
        if field.name().is_empty() {
            bail!(Schema, "a column has an empty name; name it");
        }
        if !seen.insert(field.name().to_lowercase()) {
            bail!(Schema, "two columns are called `{path}`, and Delta ignores letter case; rename one");
        }
        let nullable = field.is_nullable() || field.data_type().is_null();
        Ok(Field::new(field.name(), stored_type(type_of(field), &path, untyped)?, nullable))
    });
    stored.collect()
}

/// A field's type, which is a variant if Arrow's extension type says so.
fn type_of(field: &Field) -> &DataType {
    static VARIANT: LazyLock<DataType> = LazyLock::new(variant::data_type);
    if field.extension_type_name() == Some(variant::EXTENSION) { &VARIANT } else { field.data_type() }
}

fn stored_type(data_type: &DataType, path: &str, untyped: &DataType) -> Result<DataType> {
    use DataType::*;
    let inner = |data_type| stored_type(data_type, path, untyped);
    Ok(match data_type {
        Boolean | Int8 | Int16 | Int32 | Int64 | Float32 | Float64 => data_type.clone(),
        UInt8 => Int16,
        UInt16 => Int32,
        UInt32 | UInt64 => Int64,
        Float16 => Float32,
        Null => untyped.clone(),
        Utf8 | LargeUtf8 | Utf8View | Time32(_) | Time64(_) => Utf8,
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => Binary,
        Date32 | Date64 => Date32,
        Timestamp(_, Some(_)) => timestamp(),
        Timestamp(_, None) => TIMESTAMP_NTZ,
        Decimal32(precision, scale)
        | Decimal64(precision, scale)
        | Decimal128(precision, scale)
        | Decimal256(precision, scale)
            if (1..=38).contains(precision) && (0..=*precision as i8).contains(scale) =>
        {
            Decimal128(*precision, *scale)
        }
        Dictionary(_, values) => inner(values)?,
        RunEndEncoded(_, values) => inner(values.data_type())?,
        List(item) | LargeList(item) | ListView(item) | LargeListView(item) | FixedSizeList(item, _) => {
            list_of(inner(type_of(item))?, item.is_nullable())
        }
        Map(entries, _) => match map_fields(entries) {
            Some((key, value)) => map_of(inner(key.data_type())?, inner(type_of(value))?, value.is_nullable()),
            None => bail!(Schema, "the map `{path}` does not have a key and a value; rebuild it"),
        },
        Struct(_) if is_variant(data_type) => variant::data_type(),
        Struct(fields) => Struct(stored_fields(fields, path, untyped)?),
        _ => bail!(Schema, "column `{path}` is {data_type}, for which Delta has no type; convert it, or leave it out"),
    })
}

/// Delta's name for a stored type.
pub fn type_name(data_type: &DataType) -> String {
    use DataType::*;
    match data_type {
        Null => "void".into(),
        Boolean => "boolean".into(),
        Int8 => "byte".into(),
        Int16 => "short".into(),
        Int32 => "integer".into(),
        Int64 => "long".into(),
        Float32 => "float".into(),
        Float64 => "double".into(),
        Utf8 => "string".into(),
        Binary => "binary".into(),
        Date32 => "date".into(),
        Timestamp(_, Some(_)) => "timestamp".into(),
        Timestamp(_, None) => "timestamp_ntz".into(),
        Decimal128(precision, scale) => format!("decimal({precision},{scale})"),
        List(item) => format!("array<{}>", type_name(item.data_type())),
        Map(entries, _) => type_name(entries.data_type()).replacen("struct", "map", 1),
        Struct(_) if is_variant(data_type) => "variant".into(),
        Struct(fields) => {
            let fields = fields.iter().map(|field| format!("{}: {}", field.name(), type_name(field.data_type())));
            format!("struct<{}>", fields.collect::<Vec<_>>().join(", "))
        }
        other => other.to_string(),
    }
}

/// Whether `test` holds for the type or for any type inside it.
pub fn contains(data_type: &DataType, test: &impl Fn(&DataType) -> bool) -> bool {
    test(data_type)
        || match data_type {
            DataType::List(inner) | DataType::Map(inner, _) => contains(inner.data_type(), test),
            DataType::Struct(fields) => fields.iter().any(|field| contains(field.data_type(), test)),
            _ => false,
        }
}

/// `derived` with the columns that `explicit` names replaced, in `explicit`'s order if it names them all.
pub fn overridden(derived: &Fields, explicit: &Schema) -> Result<Fields> {
    let (explicit, of_derived) = (explicit.fields(), ByName::new(derived));
    if let Some(field) = explicit.iter().find(|field| of_derived.position(field.name()).is_none()) {
        bail!(
            Schema,
            "`schema` names `{}`, but the rows' columns are {}; use those names",
            field.name(),
            names(derived)
        );
    }
    if explicit.len() >= derived.len() {
        return Ok(explicit.clone());
    }
    let explicit = ByName::new(explicit);
    Ok(derived.iter().map(|field| explicit.field(field.name()).unwrap_or(field).clone()).collect())
}

/// A new column, with NOT NULL only where Spark can enforce it.
///
/// Spark checks a field even where its enclosing struct is null, and refuses a NOT NULL field in an array or map.
pub fn enforceable(field: &Field) -> FieldRef {
    fn loosened(field: &Field, may_be_absent: bool) -> Field {
        let inner = |inner: &FieldRef| Arc::new(loosened(inner, true));
        let data_type = match field.data_type() {
            DataType::Struct(fields) if !is_variant(field.data_type()) => {
                let may_be_absent = may_be_absent || field.is_nullable();
                let member =
                    |own: &FieldRef| loosened(own, may_be_absent).with_nullable(may_be_absent || own.is_nullable());
                DataType::Struct(fields.iter().map(member).collect())
            }
            DataType::List(item) => DataType::List(inner(item)),
            DataType::Map(entries, _) if let Some((key, value)) = map_fields(entries) => {
                map_of(inner(key).data_type().clone(), inner(value).data_type().clone(), value.is_nullable())
            }
            flat => flat.clone(),
        };
        field.clone().with_data_type(data_type)
    }
    Arc::new(loosened(field, false))
}

/// The paths of all fields, such as `place.city`, in lower case. An array or map adds nothing to a path.
pub fn paths(fields: &Fields) -> Vec<String> {
    fn inside(data_type: &DataType) -> Vec<String> {
        match data_type {
            DataType::Struct(fields) if !is_variant(data_type) => paths(fields),
            DataType::List(inner) | DataType::Map(inner, _) => inside(inner.data_type()),
            _ => Vec::new(),
        }
    }
    let mut all = Vec::new();
    for field in fields {
        let name = field.name().to_lowercase();
        all.extend(inside(field.data_type()).into_iter().map(|path| format!("{name}.{path}")));
        all.push(name);
    }
    all
}

/// Whether a type is or holds `timestamp_ntz`, which a table's protocol must allow.
pub fn has_local_times(data_type: &DataType) -> bool {
    contains(data_type, &|inner| *inner == TIMESTAMP_NTZ)
}

/// A stored schema as a table's `schemaString`.
pub fn to_json(schema: &Schema) -> Result<String> {
    let refuse = |cause: String| error!(Schema(cause), "Delta cannot describe these columns: {cause}");
    let delta: StructType = schema.try_into_kernel().map_err(|cause| refuse(cause.to_string()))?;
    if !has_variants(schema.fields()) {
        return serde_json::to_string(&delta).map_err(|cause| refuse(cause.to_string()));
    }
    let mut json = serde_json::json!(delta);
    variant::collapse(&mut json);
    Ok(json.to_string())
}

pub fn has_variants(fields: &Fields) -> bool {
    fields.iter().any(|field| contains(field.data_type(), &is_variant))
}

/// The Arrow schema that Delta's schema JSON describes, or else why it describes none.
pub fn described_by(mut json: serde_json::Value) -> Result<Schema, String> {
    variant::expand(&mut json);
    let delta: StructType = serde_json::from_value(json).map_err(|cause| cause.to_string())?;
    (&delta).try_into_arrow().map_err(|cause: arrow::error::ArrowError| cause.to_string())
}

/// The stored schema that a `schemaString` describes. Unlike an input, a table may have `void` columns.
pub fn from_json(json: &str) -> Result<Schema> {
    let refuse = |cause: String| error!(Table(cause), "the table's schema cannot be read: {cause}");
    let schema =
        serde_json::from_str(json).map_err(|cause| cause.to_string()).and_then(described_by).map_err(refuse)?;
    stored_fields(schema.fields(), "", &DataType::Null).map(Schema::new)
}
