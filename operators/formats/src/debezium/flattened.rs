//! Flattened Debezium events that the event reader does not see: those in CSV or Parquet, or in a JSON file whose first
//! records do not look like events.

use arrow::array::{AsArray, StringArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::row::schema::position;

use super::{EventOptions, UNAVAILABLE};
use crate::parse_error::damaged;
use crate::rows::FileRows;

pub const DELETED: &str = "__deleted";
pub const OPERATION: &str = "__op";

/// Sets the rows' diffs from their `__deleted` and `__op` columns.
pub fn mark_deletes(rows: &mut FileRows, events: &EventOptions) -> Result<()> {
    let (batch, fields) = (&rows.batch, rows.batch.schema_ref().fields());
    let texts = |name: &str| -> Result<StringArray> {
        let Some(at) = position(fields, name) else { return Ok(StringArray::new_null(batch.num_rows())) };
        Ok(cast(batch.column(at), &DataType::Utf8).map_err(damaged)?.as_string().clone())
    };
    let diff = |(deleted, operation): (Option<&str>, Option<&str>)| match operation {
        _ if deleted.is_some_and(|deleted| deleted.eq_ignore_ascii_case("true")) => -1,
        Some("d") => -1,
        Some("r") => events.snapshot_diff(|name| name.starts_with("__")),
        _ => 1,
    };
    let diffs: Vec<_> = texts(DELETED)?.iter().zip(&texts(OPERATION)?).map(diff).collect();
    for (field, column) in fields.iter().zip(batch.columns()) {
        let mut values = column.as_string_opt::<i32>().into_iter().flatten().zip(&diffs);
        if values.any(|(value, diff)| value == Some(UNAVAILABLE) && *diff > 0) {
            bail!(
                Data,
                "an event leaves `{}` out as unchanged, which is filled in only for JSON that has `__deleted` in each record; write the events so, or set \
                 REPLICA IDENTITY FULL at the source",
                field.name()
            );
        }
    }
    rows.diffs = Some(diffs);
    Ok(())
}
