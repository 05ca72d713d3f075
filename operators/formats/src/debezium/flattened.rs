//! Flattened Debezium events that the event reader does not see: those in CSV or Parquet, or in a JSON file whose first
//! records do not look like events.

use arrow::array::{AsArray, StringArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_core::row::schema::position;

use super::{EventOptions, UNAVAILABLE};
use crate::parse_error::{ParseError, damaged};
use crate::rows::FileRows;

pub const DELETED: &str = "__deleted";
pub const OPERATION: &str = "__op";

/// What a value of `__deleted` says. Databases export a boolean as `t` or `1`.
pub fn is_deleted(text: &str) -> Result<bool, ParseError> {
    match &*text.trim().to_lowercase() {
        "true" | "t" | "1" => Ok(true),
        "false" | "f" | "0" | "" => Ok(false),
        _ => Err(ParseError::of_value(DELETED, Some(text), NO_BOOLEAN)),
    }
}

const NO_BOOLEAN: &str = "is neither true nor false; correct it, or rename the column if it does not mark deletes";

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
    let diffs =
        diffs.map_err(|bad| error!(Data, "column `{DELETED}`: {:?} {NO_BOOLEAN}", bad.value.unwrap_or_default()))?;
    rows.diffs = Some(diffs);
    Ok(())
}

/// Refuses an upsert that would store Debezium's placeholder in place of a value.
pub fn refuse_placeholders(rows: &FileRows) -> Result<()> {
    for (field, column) in rows.batch.schema_ref().fields().iter().zip(rows.batch.columns()) {
        let mut values = column.as_string_opt::<i32>().into_iter().flatten().enumerate();
        if values.any(|(row, value)| value == Some(UNAVAILABLE) && rows.diff(row) > 0) {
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
