//! Lossless conversion of Arrow arrays to stored types. A value that would change is an error.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::NullBuffer;
use arrow::compute::kernels::cmp::distinct;
use arrow::compute::{cast, is_null, nullif};
use arrow::datatypes::*;
use arrow::error::ArrowError;
use arrow::util::display::{ArrayFormatter, FormatOptions};

use super::schema::{ByName, map_fields, type_name};
use super::text::{self, ConversionError};
use super::variant::{self, is_variant};
use crate::error::{Error, Result, error};

/// Converts one column.
#[derive(Clone, Copy)]
pub struct Conformer<'a> {
    /// The column's name, for messages.
    pub column: &'a str,
    /// Whether timestamps that are finer than a microsecond round down.
    pub truncate: bool,
}

impl Conformer<'_> {
    /// Converts `array` to `target`. A struct's fields are matched by name, and missing ones are null.
    pub fn conform(self, array: &ArrayRef, target: &DataType) -> Result<ArrayRef> {
        use DataType::*;
        match (array.data_type(), target) {
            (Null, _) => Ok(new_null_array(target, array.len())),
            (_, Null) => match array.logical_nulls().map_or(Some(0), |nulls| nulls.valid_indices().next()) {
                Some(row) if row < array.len() => Err(self.unfit(array, row, target, ConversionError::Invalid)),
                _ => Ok(new_null_array(target, array.len())),
            },
            (Dictionary(_, values), _) => self.conform(&self.cast(array, values)?, target),
            (RunEndEncoded(_, values), _) => self.conform(&self.cast(array, values.data_type())?, target),
            (Struct(_), _) if is_variant(target) => variant::from_struct(array).map_err(|cause| self.refuse(cause)),
            (Utf8, _) if is_variant(target) => self.variants(array.as_string()),
            (source, Utf8) if is_variant(source) => {
                let json = variant::from_struct(array).and_then(|variants| variant::to_json(&variants));
                Ok(Arc::new(json.map_err(|cause| self.refuse(cause))?))
            }
            (Struct(_), Struct(fields)) => Ok(Arc::new(self.structs(array.as_struct(), fields)?)),
            (LargeList(item) | ListView(item) | LargeListView(item) | FixedSizeList(item, _), List(_)) => {
                self.conform(&self.cast(array, &List(item.clone()))?, target)
            }
            (List(_), List(item)) => {
                let list = array.as_list::<i32>();
                let (offsets, range) = rebased(list.offsets());
                let values = self.conform(&list.values().slice(range.start, range.len()), item.data_type())?;
                let list = ListArray::try_new(item.clone(), offsets, values, list.nulls().cloned());
                Ok(Arc::new(list.map_err(|cause| self.refuse(cause))?))
            }
            (Map(..), Map(entries, _)) => Ok(Arc::new(self.maps(array.as_map(), entries)?)),
            (LargeUtf8 | Utf8View, _) => self.conform(&self.cast(array, &Utf8)?, target),
            (Utf8, Binary | LargeUtf8) | (Time32(_) | Time64(_), Utf8) => self.cast(array, target),
            (LargeBinary | BinaryView | FixedSizeBinary(_), Binary) => self.cast(array, target),
            (Utf8, _) => text::parse(array.as_string(), target, self.truncate)
                .map_err(|(row, unfit)| self.unfit(array, row, target, unfit)),
            (Timestamp(unit, _), Timestamp(TimeUnit::Microsecond, _)) => self.timestamps(array, *unit, target),
            (Decimal128(..), Decimal128(precision, _)) if array.data_type() == target => {
                let bound = 10u128.pow(u32::from(*precision));
                let mut values = array.as_primitive::<Decimal128Type>().iter();
                match values.position(|value| value.is_some_and(|value| value.unsigned_abs() >= bound)) {
                    Some(row) => Err(self.unfit(array, row, target, ConversionError::Invalid)),
                    None => Ok(array.clone()),
                }
            }
            (source, _) if source == target => Ok(array.clone()),
            (source, _) if source.is_nested() || target.is_nested() => Err(self.mismatch(source, target)),
            _ => self.round_trip(array, target),
        }
    }

    fn variants(self, texts: &StringArray) -> Result<ArrayRef> {
        let mut first = None;
        let variants = variant::from_json(texts.iter(), &mut |row, cause| _ = first.get_or_insert((row, cause)));
        first.map_or(Ok(variants), |(row, cause)| {
            let (column, value) = (self.column, show(texts, row));
            Err(error!(
                Data,
                "column `{column}` holds {value}, which is not JSON as a variant needs ({cause}); correct it"
            ))
        })
    }

    fn structs(self, array: &StructArray, fields: &Fields) -> Result<StructArray> {
        let own = ByName::new(array.fields());
        let children = fields.iter().map(|field| match own.position(field.name()) {
            None => Ok(new_null_array(field.data_type(), array.len())),
            // The child values under a null struct are arbitrary, and need not convert.
            Some(at) if array.null_count() > 0 && !array.column(at).data_type().is_null() => {
                let masked = is_null(array).and_then(|nulls| nullif(array.column(at), &nulls));
                self.conform(&masked.map_err(|cause| self.refuse(cause))?, field.data_type())
            }
            Some(at) => self.conform(array.column(at), field.data_type()),
        });
        let nulls: Option<NullBuffer> = array.nulls().cloned();
        StructArray::try_new(fields.clone(), children.collect::<Result<_>>()?, nulls)
            .map_err(|cause| self.refuse(cause))
    }

    fn maps(self, map: &MapArray, entries: &FieldRef) -> Result<MapArray> {
        let (key, value) = map_fields(entries).ok_or_else(|| self.mismatch(map.data_type(), entries.data_type()))?;
        let (offsets, range) = rebased(map.offsets());
        let children = vec![
            self.conform(&map.keys().slice(range.start, range.len()), key.data_type())?,
            self.conform(&map.values().slice(range.start, range.len()), value.data_type())?,
        ];
        StructArray::try_new(vec![key.clone(), value.clone()].into(), children, None)
            .and_then(|pairs| MapArray::try_new(entries.clone(), offsets, pairs, map.nulls().cloned(), false))
            .map_err(|cause| self.refuse(cause))
    }

    /// Changes the unit. The zone is only a label: Arrow's values count from 1970 in UTC.
    fn timestamps(self, array: &ArrayRef, unit: TimeUnit, target: &DataType) -> Result<ArrayRef> {
        let ticks = self.cast(array, &DataType::Int64)?;
        let ticks = ticks.as_primitive::<Int64Type>();
        let micros = |tick: i64| match unit {
            TimeUnit::Second => tick.checked_mul(1_000_000).ok_or(ConversionError::Invalid),
            TimeUnit::Millisecond => tick.checked_mul(1_000).ok_or(ConversionError::Invalid),
            TimeUnit::Microsecond => Ok(tick),
            TimeUnit::Nanosecond if self.truncate || tick % 1_000 == 0 => Ok(tick.div_euclid(1_000)),
            TimeUnit::Nanosecond => Err(ConversionError::TooFine),
        };
        match ticks.try_unary::<_, TimestampMicrosecondType, _>(|tick| micros(tick).map_err(|unfit| (tick, unfit))) {
            Ok(micros) => Ok(Arc::new(micros.with_data_type(target.clone()))),
            Err((tick, unfit)) => {
                let row = ticks.iter().position(|other| other == Some(tick)).unwrap_or_default();
                Err(self.unfit(array, row, target, unfit))
            }
        }
    }

    /// Casts, and proves that nothing was lost by casting back.
    fn round_trip(self, array: &ArrayRef, target: &DataType) -> Result<ArrayRef> {
        let converted = self.cast(array, target)?;
        let back = self.cast(&converted, array.data_type())?;
        let changed = distinct(array, &back).map_err(|cause| self.refuse(cause))?;
        match changed.values().set_indices().next() {
            Some(row) => Err(self.unfit(array, row, target, ConversionError::Invalid)),
            None => Ok(converted),
        }
    }

    fn cast(self, array: &ArrayRef, target: &DataType) -> Result<ArrayRef> {
        if !arrow::compute::can_cast_types(array.data_type(), target) {
            return Err(self.mismatch(array.data_type(), target));
        }
        cast(array, target).map_err(|cause| self.refuse(cause))
    }

    fn mismatch(self, source: &DataType, target: &DataType) -> Error {
        let (column, source, target) = (self.column, type_name(source), type_name(target));
        error!(Schema, "column `{column}` holds {source}, which cannot be stored as {target}; convert it first")
    }

    fn refuse(self, cause: ArrowError) -> Error {
        let unfit = UnfitValue(format!("column `{}` does not fit its type in the table ({cause})", self.column));
        error!(Data, "{unfit}; correct the value").caused_by(unfit)
    }

    fn unfit(self, array: &dyn Array, row: usize, target: &DataType, unfit: ConversionError) -> Error {
        let (column, value) = (self.column, show(array, row));
        match unfit {
            ConversionError::TooFine => error!(
                Data,
                "column `{column}` holds {value}, which is finer than Delta's microseconds; round it, or set \
                 `truncate_timestamps`"
            ),
            ConversionError::Invalid => {
                let unfit =
                    UnfitValue(format!("column `{column}` holds {value}, which does not fit {}", type_name(target)));
                error!(Data, "{unfit}; correct the value, or give the column another type with `schema`")
                    .caused_by(unfit)
            }
        }
    }
}

/// The cause of an error for a value that its column's type cannot hold. It lets a caller offer another remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UnfitValue(String);

/// Offsets that start at zero, and the range of the values that they cover.
fn rebased(offsets: &arrow::buffer::OffsetBuffer<i32>) -> (arrow::buffer::OffsetBuffer<i32>, std::ops::Range<usize>) {
    let range = offsets[0] as usize..offsets[offsets.len() - 1] as usize;
    let rebased =
        if range.start == 0 { offsets.clone() } else { arrow::buffer::OffsetBuffer::from_lengths(offsets.lengths()) };
    (rebased, range)
}

/// Formats one value for a message. Text is quoted, and a long value is shortened.
pub fn show(array: &dyn Array, row: usize) -> String {
    const LONGEST: usize = 80;
    let formatter = ArrayFormatter::try_new(array, &FormatOptions::new().with_null("null"));
    let mut text = formatter.and_then(|formatter| formatter.value(row).try_to_string()).unwrap_or_else(|_| "?".into());
    if let Some((end, _)) = text.char_indices().nth(LONGEST) {
        text.replace_range(end.., "…");
    }
    if array.data_type() == &DataType::Utf8 && array.is_valid(row) { format!("{text:?}") } else { text }
}
