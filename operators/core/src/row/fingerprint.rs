//! 128-bit fingerprints of keys and rows.
//!
//! A fingerprint is computed from a canonical form. All NaNs are equal, the two zeros of a key are equal, and a map's
//! order and the values under a null are ignored. The form also survives schema evolution: it ignores the width of a number, null
//! fields and the order of fields.
//!
//! Bucket numbers and the index are stored, so the canonical form is part of the stored format, and must not change.
//! A stream's seed is random.

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::buffer::{BooleanBuffer, Buffer, NullBuffer, OffsetBuffer, ScalarBuffer};
use arrow::datatypes::{DataType, Fields, Float32Type, Float64Type, Int8Type, Int16Type};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

/// Identifies a key or a row. It is never all zeros, which marks an empty slot of the index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Fingerprint(pub u64, pub u64);

impl Fingerprint {
    /// The worker that owns the fingerprint. This uses other bits than the index and [`Self::share`] do.
    #[inline]
    pub fn owner(self, workers: usize) -> usize {
        scaled(self.1 >> 32, workers)
    }

    /// Which of `shares` equal parts of one worker's fingerprints it falls in.
    pub fn share(self, shares: usize) -> usize {
        scaled(self.1 & 0xffff_ffff, shares)
    }
}

/// Maps 32 random bits to `0..range`.
#[inline]
pub fn scaled(bits: u64, range: usize) -> usize {
    ((bits * range as u64) >> 32) as usize
}

/// Whether `0.0` and `-0.0` have one fingerprint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zeros {
    Equal,
    Signed,
}

/// Fingerprints rows of some columns, which must have stored types.
pub struct Fingerprinter {
    columns: Vec<HashedColumn>,
    seed: u64,
    scratch: Vec<u8>,
}

impl Fingerprinter {
    pub fn new<'a>(columns: impl IntoIterator<Item = &'a ArrayRef>, seed: u64) -> Self {
        Self {
            columns: columns.into_iter().map(|array| HashedColumn::new(array, Zeros::Equal)).collect(),
            seed,
            scratch: Vec::new(),
        }
    }

    /// Fingerprints whole rows of `batch`. Columns are identified by name, not by position. `zeros` has an element for each
    /// column, and any columns after its end are left out.
    pub fn whole(batch: &RecordBatch, seed: u64, zeros: impl IntoIterator<Item = Zeros>) -> Self {
        let values = HashedValues::named(batch.schema_ref().fields(), batch.columns(), zeros);
        Self { columns: vec![HashedColumn { nulls: None, values }], seed, scratch: Vec::new() }
    }

    #[inline]
    fn encode(&mut self, row: usize) {
        self.scratch.clear();
        for column in &self.columns {
            column.encode(row, self.seed, &mut self.scratch);
        }
    }

    pub fn row(&mut self, row: usize) -> Fingerprint {
        self.encode(row);
        let hash = xxh3_128_with_seed(&self.scratch, self.seed);
        Fingerprint(((hash >> 64) as u64).max(1), hash as u64)
    }

    /// Which of `count` buckets a row of flat columns is in. The seed plays no part.
    pub fn bucket(&mut self, row: usize, count: u32) -> u32 {
        self.encode(row);
        (xxh3_64(&self.scratch) % u64::from(count)) as u32
    }

    /// The fingerprints of the first `rows` rows.
    pub fn all(mut self, rows: usize) -> Vec<Fingerprint> {
        (0..rows).map(|row| self.row(row)).collect()
    }
}

struct HashedColumn {
    nulls: Option<NullBuffer>,
    values: HashedValues,
}

enum HashedValues {
    Boolean(BooleanBuffer),
    Float(ScalarBuffer<f32>, Zeros),
    Double(ScalarBuffer<f64>, Zeros),
    Byte(ScalarBuffer<i8>),
    Short(ScalarBuffer<i16>),
    Integer(ScalarBuffer<i32>),
    Fixed(Buffer, usize),
    Bytes(OffsetBuffer<i32>, Buffer),
    /// The fields, sorted by the hashes of their names.
    Struct(Vec<(u64, HashedColumn)>),
    List(OffsetBuffer<i32>, Box<HashedColumn>),
    Map(OffsetBuffer<i32>, Box<HashedColumn>),
}

impl HashedValues {
    fn named(fields: &Fields, arrays: &[ArrayRef], zeros: impl IntoIterator<Item = Zeros>) -> Self {
        let tags = fields.iter().map(|field| xxh3_64(field.name().to_lowercase().as_bytes()));
        let mut columns: Vec<_> =
            tags.zip(arrays.iter().zip(zeros).map(|(array, zeros)| HashedColumn::new(array, zeros))).collect();
        columns.sort_by_key(|(tag, _)| *tag);
        Self::Struct(columns)
    }
}

impl HashedColumn {
    fn new(array: &dyn Array, zeros: Zeros) -> Self {
        let values = match array.data_type() {
            DataType::Null => return Self { nulls: array.logical_nulls(), values: HashedValues::Struct(Vec::new()) },
            DataType::Boolean => HashedValues::Boolean(array.as_boolean().values().clone()),
            DataType::Float32 => HashedValues::Float(array.as_primitive::<Float32Type>().values().clone(), zeros),
            DataType::Float64 => HashedValues::Double(array.as_primitive::<Float64Type>().values().clone(), zeros),
            DataType::Utf8 => {
                let strings = array.as_string::<i32>();
                HashedValues::Bytes(strings.offsets().clone(), strings.values().clone())
            }
            DataType::Binary => {
                let bytes = array.as_binary::<i32>();
                HashedValues::Bytes(bytes.offsets().clone(), bytes.values().clone())
            }
            DataType::Int8 => HashedValues::Byte(array.as_primitive::<Int8Type>().values().clone()),
            DataType::Int16 => HashedValues::Short(array.as_primitive::<Int16Type>().values().clone()),
            DataType::Int32 | DataType::Date32 => {
                let data = array.to_data();
                HashedValues::Integer(ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len()))
            }
            DataType::Struct(fields) => {
                HashedValues::named(fields, array.as_struct().columns(), std::iter::repeat(zeros))
            }
            DataType::List(_) => {
                let list = array.as_list::<i32>();
                HashedValues::List(list.offsets().clone(), Box::new(Self::new(list.values(), zeros)))
            }
            DataType::Map(..) => {
                let map = array.as_map();
                HashedValues::Map(map.offsets().clone(), Box::new(Self::new(map.entries(), zeros)))
            }
            other => {
                let width = other.primitive_width().expect("every other stored type has a fixed width");
                let data = array.to_data();
                HashedValues::Fixed(data.buffers()[0].slice(data.offset() * width), width)
            }
        };
        Self { nulls: array.nulls().filter(|nulls| nulls.null_count() > 0).cloned(), values }
    }

    #[inline]
    fn is_null(&self, row: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(row))
    }

    /// Appends a value's canonical form, which is never a prefix of another value's.
    #[inline]
    fn encode(&self, row: usize, seed: u64, out: &mut Vec<u8>) {
        if self.is_null(row) {
            return out.push(0);
        }
        out.push(1);
        let range = |offsets: &OffsetBuffer<i32>| offsets[row] as usize..offsets[row + 1] as usize;
        match &self.values {
            HashedValues::Boolean(values) => out.push(values.value(row).into()),
            HashedValues::Float(values, zeros) => out.extend_from_slice(&canonical(values[row].into(), *zeros)),
            HashedValues::Double(values, zeros) => out.extend_from_slice(&canonical(values[row], *zeros)),
            HashedValues::Byte(values) => out.extend_from_slice(&i64::from(values[row]).to_le_bytes()),
            HashedValues::Short(values) => out.extend_from_slice(&i64::from(values[row]).to_le_bytes()),
            HashedValues::Integer(values) => out.extend_from_slice(&i64::from(values[row]).to_le_bytes()),
            // A copy of constant size compiles to one instruction.
            HashedValues::Fixed(values, 8) => out.extend_from_slice(&values[row * 8..][..8]),

            HashedValues::Fixed(values, width) => out.extend_from_slice(&values[row * width..][..*width]),
            HashedValues::Bytes(offsets, values) => {
                out.extend_from_slice(&(range(offsets).len() as u32).to_le_bytes());
                out.extend_from_slice(&values[range(offsets)]);
            }
            HashedValues::Struct(fields) => {
                for (tag, field) in fields.iter().filter(|(_, field)| !field.is_null(row)) {
                    out.extend_from_slice(&(tag | 1).to_le_bytes());
                    field.encode(row, seed, out);
                }
                out.push(0);
            }
            HashedValues::List(offsets, items) => {
                out.extend_from_slice(&(range(offsets).len() as u32).to_le_bytes());
                for item in range(offsets) {
                    items.encode(item, seed, out);
                }
            }
            HashedValues::Map(offsets, entries) => {
                let start = out.len();
                let sum = range(offsets).fold(0u128, |sum, entry| {
                    entries.encode(entry, seed, out);
                    let hash = xxh3_128_with_seed(&out[start..], seed);
                    out.truncate(start);
                    sum.wrapping_add(hash)
                });
                out.extend_from_slice(&sum.to_le_bytes());
            }
        }
    }
}

fn canonical(value: f64, zeros: Zeros) -> [u8; 8] {
    match zeros {
        _ if value.is_nan() => f64::NAN,
        // Adding zero turns negative zero into zero.
        Zeros::Equal => value + 0.0,
        Zeros::Signed => value,
    }
    .to_le_bytes()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use arrow::array::{Float64Array, Int32Array, Int64Array, StringArray};

    use super::*;

    fn of(columns: &[ArrayRef]) -> Vec<Fingerprint> {
        Fingerprinter::new(columns, 7).all(columns[0].len())
    }

    #[test]
    fn equal_floats_agree_whatever_their_bits() {
        let prints = of(&[Arc::new(Float64Array::from(vec![0.0, -0.0, f64::NAN, -f64::NAN, 1.0]))]);
        assert_eq!((prints[0], prints[2]), (prints[1], prints[3]));
        assert!(prints[0] != prints[2] && prints[0] != prints[4]);
    }

    #[test]
    fn values_do_not_run_into_each_other() {
        let left = StringArray::from(vec![Some("ab"), Some("a"), Some(""), None]);
        let right = StringArray::from(vec![Some(""), Some("b"), None, Some("")]);
        let mut prints = of(&[Arc::new(left), Arc::new(right)]);
        prints.sort();
        prints.dedup();
        assert_eq!(prints.len(), 4);
    }

    #[test]
    fn a_row_outlasts_new_columns_wider_types_and_another_order() {
        let (one, name): (ArrayRef, ArrayRef) =
            (Arc::new(Int32Array::from(vec![1])), Arc::new(StringArray::from(vec!["a"])));
        let (wide, null): (ArrayRef, ArrayRef) =
            (Arc::new(Int64Array::from(vec![1])), Arc::new(Int32Array::from(vec![None])));
        let print = |columns: &[(&str, &ArrayRef)]| {
            let batch = RecordBatch::try_from_iter(columns.iter().map(|(name, array)| (name, (*array).clone())));
            Fingerprinter::whole(&batch.unwrap(), 7, std::iter::repeat(Zeros::Signed)).row(0)
        };
        assert_eq!(print(&[("n", &one), ("s", &name)]), print(&[("x", &null), ("S", &name), ("n", &wide)]));
        assert_ne!(print(&[("a", &one), ("b", &null)]), print(&[("a", &null), ("b", &one)]));
    }

    #[test]
    fn a_slice_agrees_with_its_source() {
        let whole: ArrayRef = Arc::new(Int32Array::from(vec![Some(1), None, Some(3)]));
        assert_eq!(of(&[whole.slice(1, 2)]), of(&[whole])[1..]);
    }
}
