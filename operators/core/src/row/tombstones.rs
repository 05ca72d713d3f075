//! Tombstones as Arrow batches. A tombstone holds the fingerprint of a deleted key, and none of its values.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Decimal128Array, Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Decimal128Type, Field, Int64Type, Schema};

use super::fingerprint::Fingerprint;
use super::layout::{Layout, recast, sequence_at};
use super::schema::type_name;
use crate::error::Result;

/// A key's fingerprint, its sequence, and the time of its delete in milliseconds since 1970.
pub type Tombstone = (Fingerprint, i128, i64);

const SEQUENCE_TYPE: DataType = DataType::Decimal128(38, 0);

pub fn schema() -> Schema {
    let fields = [
        ("fingerprint_0", DataType::Int64),
        ("fingerprint_1", DataType::Int64),
        ("sequence", SEQUENCE_TYPE),
        ("deleted_at", DataType::Int64),
    ];
    Schema::new(fields.map(|(name, data_type)| Field::new(name, data_type, false)).to_vec())
}

pub fn encode(tombstones: impl Iterator<Item = Tombstone> + Clone) -> RecordBatch {
    let longs =
        |of: fn(Tombstone) -> i64| Arc::new(Int64Array::from_iter_values(tombstones.clone().map(of))) as ArrayRef;
    let sequences =
        Decimal128Array::from_iter_values(tombstones.clone().map(|own| own.1)).with_data_type(SEQUENCE_TYPE);
    let columns =
        vec![longs(|own| own.0.0 as i64), longs(|own| own.0.1 as i64), Arc::new(sequences), longs(|own| own.2)];
    RecordBatch::try_new(Arc::new(schema()), columns).expect("the columns are those of the schema")
}

/// The batch must have the columns of [`schema`].
pub fn decode(batch: &RecordBatch) -> impl Iterator<Item = Tombstone> {
    let longs = |at: usize| batch.column(at).as_primitive::<Int64Type>().values();
    let (first, second, times, sequences) =
        (longs(0), longs(1), longs(3), batch.column(2).as_primitive::<Decimal128Type>().values());
    (0..batch.num_rows()).map(|row| (Fingerprint(first[row] as u64, second[row] as u64), sequences[row], times[row]))
}

/// Converts the tombstones of stored format 1, whose columns are `key_0` and so on, `sequence` and `deleted_at`.
pub fn of_format_1(batch: &RecordBatch, layout: &Layout, seed: u64) -> Result<RecordBatch> {
    let width = layout.identity.len();
    let names = (0..width).map(|nth| format!("key_{nth}")).chain(["sequence".into()]);
    let fields = names.zip(layout.index_positions()).map(|(name, at)| layout.updates.field(at).clone().with_name(name));
    let fields: Vec<_> = fields.chain([Field::new("deleted_at", DataType::Int64, false)]).collect();
    let batch = recast(batch, &Arc::new(Schema::new(fields)))?;
    let (keys, times) = (
        layout.keys(batch.columns(), seed).all(batch.num_rows()),
        batch.columns()[batch.num_columns() - 1].as_primitive::<Int64Type>(),
    );
    let tombstone = |row: usize| Some((keys[row], sequence_at(batch.column(width), row)?, times.value(row)));
    Ok(encode((0..batch.num_rows()).filter_map(tombstone)))
}

/// For each flat field of the keys and the sequence, the part of its type that decides what a tombstone holds for a
/// value. Tombstones stay valid while no field's changes.
pub fn forms(layout: &Layout) -> BTreeMap<String, String> {
    fn collect(path: String, data_type: &DataType, padding: &str, forms: &mut BTreeMap<String, String>) {
        let form = match data_type {
            DataType::Struct(fields) => {
                return fields
                    .iter()
                    .for_each(|field| collect(format!("{path}.{}", field.name()), field.data_type(), padding, forms));
            }
            DataType::List(inner) | DataType::Map(inner, _) => return collect(path, inner.data_type(), padding, forms),
            DataType::Decimal128(_, scale) => format!("decimal of scale {scale}"),
            number if number.is_integer() => "integer".into(),
            number if number.is_floating() => "floating point".into(),
            other => type_name(other) + padding,
        };
        forms.insert(path.to_lowercase(), form);
    }
    let mut forms = BTreeMap::new();
    for at in layout.index_positions() {
        let (field, padding) =
            (layout.table.field(at), layout.char_length(at).map(|length| format!(" of {length} characters")));
        collect(field.name().clone(), field.data_type(), &padding.unwrap_or_default(), &mut forms);
    }
    forms
}
