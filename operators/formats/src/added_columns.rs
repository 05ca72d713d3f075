//! Columns that are added to a file's rows: partition values from folder names, the parts of a topic's
//! records, and a composite sequence.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Decimal128Array, RecordBatch, UInt32Array};
use arrow::compute::take;
use arrow::datatypes::DataType;
use arrow::util::display::array_value_to_string;
use differential_deltalake_core::diff_batch::KEY_DELETE_DIFF;
use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::row::layout::sequence_at;
use differential_deltalake_core::row::schema::position;
use differential_deltalake_core::row::wire::WireBatch;
use serde::{Deserialize, Serialize};

use crate::messages::{Messages, RecordPart};
use crate::parse_error::damaged;
use crate::rows::FileRows;

/// The type of a sequence that is packed from several columns.
pub const SEQUENCE_TYPE: DataType = DataType::Decimal128(38, 0);

/// A column that the file itself does not hold.
#[derive(Clone, Serialize, Deserialize)]
pub enum AddedColumn {
    /// One value for all rows, as a batch of one row and column.
    Constant(WireBatch),
    OfRecord(RecordPart),
    /// A number that sorts as these two or three columns do together.
    Sequence(Vec<String>),
}

impl AddedColumn {
    pub fn constant(value: ArrayRef) -> Result<Self> {
        RecordBatch::try_from_iter([("", value)]).map(|batch| Self::Constant(batch.into())).map_err(damaged)
    }

    pub fn values(&self, rows: &FileRows, messages: Option<&Messages>) -> Result<ArrayRef> {
        let batch = &rows.batch;
        match self {
            Self::OfRecord(part) => Ok(messages.unwrap_or(&Messages::default()).column(*part, &rows.lines)),
            Self::Constant(value) => {
                take(value.column(0), &UInt32Array::from_value(0, batch.num_rows()), None).map_err(damaged)
            }
            Self::Sequence(names) => {
                // 38 decimal digits hold 126 bits. With three parts, the first is wide enough for microseconds since
                // 1970.
                let widths: &[u32] = if names.len() == 2 { &[63, 63] } else { &[53, 43, 30] };
                let mut packed = vec![Some(0); batch.num_rows()];
                for (name, bits) in names.iter().zip(widths) {
                    let at = position(batch.schema_ref().fields(), name);
                    let column = batch.column(
                        at.ok_or_else(|| error!(Schema, "it has no column `{name}`; correct `sequence_column`"))?,
                    );
                    for (row, sum) in packed.iter_mut().enumerate() {
                        if rows.diff(row) == KEY_DELETE_DIFF && column.is_null(row) {
                            *sum = None;
                            continue;
                        }
                        let part = part(column, row).filter(|part| (0..1 << bits).contains(part)).ok_or_else(|| {
                            // The text is only for the message, which is still useful without it.
                            let value = array_value_to_string(column, row).unwrap_or_default();
                            error!(
                                Data,
                                "column `{name}`: {value:?} cannot be part of a sequence; use whole numbers from 0 to 2^{bits}, \
                                 dates, timestamps, or names such as mysql-bin.000003"
                            )
                        })?;
                        *sum = sum.map(|sum| sum << bits | part);
                    }
                }
                Ok(Arc::new(Decimal128Array::from(packed).with_data_type(SEQUENCE_TYPE)))
            }
        }
    }
}

/// A value as one integer part of a composite sequence.
fn part(column: &ArrayRef, row: usize) -> Option<i128> {
    match column.data_type() {
        // A binlog file's name ends with its number, which gains a digit after 999999, so the text does not sort.
        DataType::Utf8 if column.is_valid(row) => column.as_string::<i32>().value(row).rsplit_once('.')?.1.parse().ok(),
        DataType::Decimal128(..) | DataType::Date32 | DataType::Timestamp(..) => sequence_at(column, row),
        integer if integer.is_signed_integer() => sequence_at(column, row),
        _ => None,
    }
}
