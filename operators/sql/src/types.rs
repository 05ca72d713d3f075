//! The type that values of several types take together.

use arrow::datatypes::{DataType, IntervalUnit, TimeUnit};
use datafusion_common::{Result, plan_datafusion_err};
use datafusion_expr::binary::comparison_coercion;
use differential_deltalake_core::row::schema::{TIMESTAMP_NTZ, timestamp};

pub const INTERVAL: DataType = DataType::Interval(IntervalUnit::MonthDayNano);
pub const TIME: DataType = DataType::Time64(TimeUnit::Nanosecond);

/// The most digits that a stored decimal has.
pub const DIGITS: u8 = 38;

/// The one type in which expressions hold values of a kind.
pub fn standard(data_type: &DataType) -> DataType {
    use DataType::*;
    match data_type {
        UInt8 => Int16,
        UInt16 => Int32,
        UInt32 => Int64,
        UInt64 => Decimal128(20, 0),
        Utf8View | LargeUtf8 => Utf8,
        BinaryView | LargeBinary | FixedSizeBinary(_) => Binary,
        Timestamp(_, None) => TIMESTAMP_NTZ,
        Timestamp(_, Some(_)) => timestamp(),
        Time32(_) | Time64(_) => TIME,
        Dictionary(_, values) => standard(values),
        other => other.clone(),
    }
}

/// The precision and scale of a decimal that holds every value of an exact number's type.
pub fn digits(data_type: &DataType) -> Option<(u8, i8)> {
    match data_type {
        DataType::Int8 => Some((3, 0)),
        DataType::Int16 => Some((5, 0)),
        DataType::Int32 => Some((10, 0)),
        DataType::Int64 => Some((20, 0)),
        DataType::Decimal128(precision, scale) | DataType::Decimal256(precision, scale) => Some((*precision, *scale)),
        _ => None,
    }
}

/// A decimal may come out wider than can be stored.
fn of_both(a: &DataType, b: &DataType) -> Option<DataType> {
    use DataType::*;
    Some(match (a, b) {
        _ if a == b => a.clone(),
        (Null, other) | (other, Null) => other.clone(),
        (Utf8, other) | (other, Utf8) => match other {
            _ if other.is_integer() => Int64,
            _ if other.is_numeric() => Float64,
            _ if other.is_nested() => return None,
            _ => other.clone(),
        },
        _ if a.is_integer() && b.is_integer() => a.max(b).clone(),
        (Float64, other) | (other, Float64) if other.is_numeric() => Float64,
        (Float32, other) | (other, Float32) if other.is_numeric() => Float32,
        _ if let (Some(a), Some(b)) = (digits(a), digits(b)) => {
            let (whole, scale) = ((a.0 as i8 - a.1).max(b.0 as i8 - b.1), a.1.max(b.1));
            let precision = whole.saturating_add(scale) as u8;
            if precision > DIGITS { Decimal256(precision, scale) } else { Decimal128(precision, scale) }
        }
        (Date32, Timestamp(..)) | (Timestamp(_, None), Timestamp(..)) => b.clone(),
        (Timestamp(..), Date32 | Timestamp(..)) => a.clone(),
        _ if a.is_nested() && b.is_nested() => comparison_coercion(a, b)?,
        _ => return None,
    })
}

/// The type in which values are compared.
pub fn compared<'a>(types: impl IntoIterator<Item = &'a DataType>) -> Result<DataType> {
    types.into_iter().try_fold(DataType::Null, |all, next| {
        of_both(&all, &standard(next))
            .ok_or_else(|| plan_datafusion_err!("{all} and {next} have no common type, so one needs a CAST"))
    })
}

/// The type of a result that is one of several values.
pub fn common<'a>(types: impl IntoIterator<Item = &'a DataType>) -> Result<DataType> {
    Ok(match compared(types)? {
        DataType::Decimal256(_, scale) => DataType::Decimal128(DIGITS, scale),
        other => other,
    })
}
