//! Flattened Debezium events that the event reader does not see: those in CSV or Parquet, or in a JSON file whose first
//! records do not look like events.

use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, UInt8Type};
use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_core::row::schema::position;

use super::{EventOptions, UNAVAILABLE, is_placeholder_text};
use crate::parse_error::{ParseError, damaged};
use crate::rows::FileRows;

pub const DELETED: &str = "__deleted";
pub const OPERATION: &str = "__op";

/// What a value of `__deleted` says. Databases export a boolean as `t` or `1`.
pub fn is_deleted(text: &str) -> Result<bool, ParseError> {
    let is_one_of = |words: &[&str]| words.iter().any(|word| word.eq_ignore_ascii_case(text.trim()));
    if is_one_of(&["false", "f", "0", ""]) {
        return Ok(false);
    }
    let cause = "is neither true nor false; correct it, or rename the column if it does not mark deletes";
    if is_one_of(&["true", "t", "1"]) { Ok(true) } else { Err(ParseError::of_value(DELETED, Some(text), cause)) }
}

/// Sets the rows' diffs from their `__deleted` and `__op` columns.
pub fn mark_deletes(rows: &mut FileRows, events: &EventOptions) -> Result<()> {
    let (batch, fields) = (&rows.batch, rows.batch.schema_ref().fields());
    let texts = |name: &str| -> Result<StringArray> {
        let Some(at) = position(fields, name) else { return Ok(StringArray::new_null(batch.num_rows())) };
        Ok(cast(batch.column(at), &DataType::Utf8).map_err(damaged)?.as_string().clone())
    };
    let diff = |(deleted, operation): (Option<&str>, Option<&str>)| match operation {
        _ if is_deleted(deleted.unwrap_or_default())? => Ok(-1),
        Some("d") => Ok(-1),
        Some("r") => Ok(events.snapshot_diff(|name| name.starts_with("__"))),
        _ => Ok(1),
    };
    let diffs: Result<Vec<_>, ParseError> = texts(DELETED)?.iter().zip(&texts(OPERATION)?).map(diff).collect();
    let refuse =
        |bad: ParseError| error!(Data, "column `{DELETED}`: {:?} {}", bad.value.unwrap_or_default(), bad.cause);
    rows.diffs = Some(diffs.map_err(refuse)?);
    Ok(())
}

/// Refuses an upsert that would store Debezium's placeholder in place of a value.
pub fn refuse_placeholders(rows: &FileRows) -> Result<()> {
    for (field, column) in rows.batch.schema_ref().fields().iter().zip(rows.batch.columns()) {
        if placeholder_rows(column).into_iter().any(|row| rows.diff(row) > 0) {
            bail!(
                Data,
                "an event leaves `{}` out as unchanged, which is filled in only for JSON; write the events as JSON, or set \
                 REPLICA IDENTITY FULL at the source",
                field.name()
            );
        }
    }
    Ok(())
}

/// The rows that hold the placeholder in any of its forms.
fn placeholder_rows(column: &ArrayRef) -> Vec<usize> {
    fn matching<T>(values: impl IntoIterator<Item = Option<T>>, test: impl Fn(T) -> bool) -> Vec<usize> {
        values.into_iter().enumerate().filter_map(|(row, value)| test(value?).then_some(row)).collect()
    }
    // The rows whose only item is the placeholder.
    let of_items = |items: &ArrayRef, offsets: &[i32]| {
        let found = placeholder_rows(items);
        let ranges = offsets.windows(2).enumerate().map(|(row, own)| column.is_valid(row).then_some(own));
        matching(ranges, |own| own[1] - own[0] == 1 && found.binary_search(&(own[0] as usize)).is_ok())
    };
    let spells_it = |items: ArrayRef| {
        items.len() == UNAVAILABLE.len()
            && cast(&items, &DataType::UInt8)
                .is_ok_and(|bytes| bytes.as_primitive::<UInt8Type>().iter().eq(UNAVAILABLE.bytes().map(Some)))
    };
    match column.data_type() {
        DataType::Utf8 => matching(column.as_string::<i32>(), is_placeholder_text),
        DataType::Binary => matching(column.as_binary::<i32>(), |bytes| bytes == UNAVAILABLE.as_bytes()),
        DataType::List(item) if item.data_type().is_integer() => matching(column.as_list::<i32>().iter(), spells_it),
        DataType::List(_) => of_items(column.as_list::<i32>().values(), column.as_list::<i32>().offsets()),
        DataType::Map(..) => of_items(column.as_map().keys(), column.as_map().offsets()),
        _ => Vec::new(),
    }
}
