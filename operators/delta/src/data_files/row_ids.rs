//! The row id and the row commit version of each row, in a table with row tracking.
//!
//! A file may store them in two hidden columns. Where it has no value there, they follow from the file's `add`.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, FieldRef, Int64Type};
use differential_deltalake_core::row::table_layout::TableLayout;
use differential_deltalake_engine::message::DataFile;

/// The two hidden columns, or none if the table does not keep row ids.
pub fn row_id_fields(layout: &TableLayout) -> Vec<FieldRef> {
    let names = layout.table_spec.row_tracking.columns().into_iter().flatten();
    names.map(|name| Arc::new(Field::new(name, DataType::Int64, true))).collect()
}

/// The values of `fields`, which [`row_id_fields`] gave, for the rows at `positions`. `stored` is what the file has.
pub fn row_id_columns(fields: &[FieldRef], file: &DataFile, stored: &RecordBatch, positions: &[u32]) -> Vec<ArrayRef> {
    let column = |(field, is_id): (&FieldRef, bool)| {
        let stored = stored.column_by_name(field.name()).and_then(|column| column.as_primitive_opt::<Int64Type>());
        let stored = stored.into_iter().flatten().chain(std::iter::repeat(None));
        let default = |position: u32| {
            let defaults = file.row_defaults?;
            if is_id { defaults.base_row_id.checked_add(position.into()) } else { Some(defaults.commit_version) }
        };
        let values = positions.iter().zip(stored).map(|(position, stored)| stored.or_else(|| default(*position)));
        Arc::new(values.collect::<Int64Array>()) as ArrayRef
    };
    fields.iter().zip([true, false]).map(column).collect()
}
