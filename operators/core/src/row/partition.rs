//! Partition values: their validation, and their text form in the log.

use arrow::array::{Array, ArrayRef, AsArray, StringArray, UInt32Array, new_null_array};
use arrow::compute::take;
use arrow::datatypes::{DataType, Date32Type, Field, TimestampMicrosecondType};
use delta_kernel::engine::arrow_conversion::TryIntoKernel;
use delta_kernel::engine::arrow_conversion::scalar::extract_primitive_scalar;
use delta_kernel::partition::serialization::serialize_partition_value;

use super::conform::show;
use super::schema::type_name;
use crate::error::{Result, bail, error};

/// The folder name for null in Hive-style paths. Some readers also take this value itself for null.
pub const NULL_FOLDER: &str = "__HIVE_DEFAULT_PARTITION__";

/// The years 1 to 9999, in days since 1970: the only ones that all readers parse from text.
pub const PRINTABLE_DAYS: std::ops::RangeInclusive<i64> = -719_162..=2_932_896;

pub const MICROS_A_DAY: i64 = 86_400_000_000;

/// Refuses a column by which no table can be partitioned.
pub fn check_type(field: &Field) -> Result<()> {
    if field.data_type().is_nested() || field.data_type() == &DataType::Binary {
        let (name, type_) = (field.name(), type_name(field.data_type()));
        bail!(
            Options,
            "`{name}` is {type_}, which cannot be a partition column for this library; partition the table by another"
        );
    }
    Ok(())
}

/// Refuses a value that readers would not get back from the log. Only rows for which `counts` is true are checked.
pub fn check_values(name: &str, array: &dyn Array, counts: impl Fn(usize) -> bool) -> Result<()> {
    let first =
        |bad: &dyn Fn(usize) -> bool| (0..array.len()).find(|&row| array.is_valid(row) && counts(row) && bad(row));
    let (row, reason) = match array.data_type() {
        DataType::Utf8 => {
            let texts = array.as_string::<i32>();
            (first(&|row| matches!(texts.value(row), "" | NULL_FOLDER)), "readers would take it for null")
        }
        DataType::Date32 => {
            let days = array.as_primitive::<Date32Type>();
            (first(&|row| !PRINTABLE_DAYS.contains(&days.value(row).into())), "its year is not 1 to 9999")
        }
        DataType::Timestamp(..) => {
            let micros = array.as_primitive::<TimestampMicrosecondType>();
            let day = |row| micros.value(row).div_euclid(MICROS_A_DAY);
            (first(&|row| !PRINTABLE_DAYS.contains(&day(row))), "its year is not 1 to 9999")
        }
        _ => return Ok(()),
    };
    match row.map(|row| show(array, row)) {
        Some(value) => {
            bail!(Data, "partition column `{name}` cannot hold {value}: {reason}; use null or another value")
        }
        None => Ok(()),
    }
}

/// Formats a partition value for the log.
pub fn to_text(array: &dyn Array, row: usize) -> Result<Option<String>> {
    extract_primitive_scalar(array, row)
        .and_then(|scalar| serialize_partition_value(&scalar))
        // Readers compare the text, and would not take "-0.0" for zero.
        .map(
            |text| {
                if array.data_type().is_floating() && text.as_deref() == Some("-0.0") {
                    Some("0.0".into())
                } else {
                    text
                }
            },
        )
        .map_err(|cause| error!(Data(cause), "{} cannot be a partition value ({cause}); use another", show(array, row)))
}

/// Whether a value from the log is an instant that each reader places in its own time zone.
pub fn is_zoneless(field: &Field, text: Option<&str>) -> bool {
    matches!(field.data_type(), DataType::Timestamp(_, Some(_)))
        && text.is_some_and(|text| !text.is_empty() && !super::text::has_offset(text))
}

/// A column of `rows` copies of a value from the log.
pub fn from_text(field: &Field, text: Option<&str>, rows: usize) -> Result<ArrayRef> {
    let Some(text) = text.filter(|text| !text.is_empty()) else { return Ok(new_null_array(field.data_type(), rows)) };
    let array = match field.data_type() {
        // The value may have been written before the column was widened from an integer, a date or another scale.
        wide @ (DataType::Decimal128(..) | DataType::Timestamp(..)) => {
            let one = super::text::parse(&StringArray::from(vec![text]), wide, true).ok();
            one.and_then(|one| take(&one, &UInt32Array::from_value(0, rows), None).ok())
        }
        other => {
            let delta: Option<delta_kernel::schema::DataType> = other.try_into_kernel().ok();
            delta.and_then(|delta| delta.as_primitive_opt()?.parse_scalar(text).ok()?.to_array(rows).ok())
        }
    };
    array.ok_or_else(|| {
        let (name, type_) = (field.name(), type_name(field.data_type()));
        error!(
            Table,
            "the log gives {text:?} for partition column `{name}`, which is not of type {type_}; repair the table"
        )
    })
}
