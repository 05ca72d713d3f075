//! Type coercion: the standard type of each kind of value, and the common type of several values.

use arrow::datatypes::{DataType, IntervalUnit, TimeUnit};
use datafusion_common::{Result, plan_datafusion_err};
use datafusion_expr::binary::comparison_coercion;
use differential_deltalake_core::row::schema::{TIMESTAMP_NTZ, timestamp};

pub const INTERVAL: DataType = DataType::Interval(IntervalUnit::MonthDayNano);
pub const TIME: DataType = DataType::Time64(TimeUnit::Nanosecond);

/// The most digits that a stored decimal has.
pub const MAX_PRECISION: u8 = 38;

/// A double tells apart all decimals of up to this many digits.
const DOUBLE_DIGITS: u8 = 15;

/// The type that expressions use for a kind of value, such as `Utf8` for all text.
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

/// The common type of two types that are not text. It may be a decimal that is too wide to store.
fn common_of_two(a: &DataType, b: &DataType) -> Option<DataType> {
    use DataType::*;
    Some(match (a, b) {
        _ if a == b => a.clone(),
        (Null, other) | (other, Null) => other.clone(),
        _ if a.is_integer() && b.is_integer() => a.max(b).clone(),
        (Float64, other) | (other, Float64) if other.is_numeric() => Float64,
        (Float32, other) | (other, Float32) if other.is_numeric() => Float32,
        _ if let (Some(a), Some(b)) = (digits(a), digits(b)) => {
            let (whole, scale) = ((a.0 as i8 - a.1).max(b.0 as i8 - b.1), a.1.max(b.1));
            let precision = whole.saturating_add(scale) as u8;
            if precision > MAX_PRECISION { Decimal256(precision, scale) } else { Decimal128(precision, scale) }
        }
        (Date32, Timestamp(..)) | (Timestamp(_, None), Timestamp(..)) => b.clone(),
        (Timestamp(..), Date32 | Timestamp(..)) => a.clone(),
        _ if a.is_nested() && b.is_nested() => comparison_coercion(a, b)?,
        _ => return None,
    })
}

/// The type in which values are compared.
pub fn compared<'a>(types: impl IntoIterator<Item = &'a DataType>) -> Result<DataType> {
    unify(types, |_, _| DataType::Decimal256(2 * MAX_PRECISION, MAX_PRECISION as i8))
}

/// The type of a result that is one of several values.
pub fn common<'a>(types: impl IntoIterator<Item = &'a DataType>) -> Result<DataType> {
    // The text gets the places that the decimal's whole digits leave, up to 18.
    let beside_text = |precision: u8, scale: i8| {
        DataType::Decimal128(MAX_PRECISION, (MAX_PRECISION as i8 - (precision as i8 - scale)).min(18).max(scale))
    };
    Ok(match unify(types, beside_text)? {
        DataType::Decimal256(_, scale) => DataType::Decimal128(MAX_PRECISION, scale),
        other => other,
    })
}

/// Text takes its type from all the other values together, so their order does not matter. Beside a decimal it is a
/// double, unless the decimal has more digits than a double holds. Then `beside_long_decimal` gives the type.
fn unify<'a>(
    types: impl IntoIterator<Item = &'a DataType>,
    beside_long_decimal: fn(u8, i8) -> DataType,
) -> Result<DataType> {
    use DataType::*;
    let mismatch =
        |a: &DataType, b: &DataType| plan_datafusion_err!("{a} and {b} have no common type, so one needs a CAST");
    let (mut all, mut has_text, mut has_long_decimal) = (Null, false, false);
    for next in types.into_iter().map(standard) {
        has_long_decimal |= matches!(next, Decimal128(precision, _) if precision > DOUBLE_DIGITS);
        if next == Utf8 {
            has_text = true;
        } else {
            all = common_of_two(&all, &next).ok_or_else(|| mismatch(&all, &next))?;
        }
    }
    Ok(match all {
        _ if !has_text => all,
        Null => Utf8,
        Decimal128(precision, scale) | Decimal256(precision, scale) if has_long_decimal => {
            beside_long_decimal(precision, scale)
        }
        _ if all.is_integer() => Int64,
        _ if all.is_numeric() => Float64,
        _ if all.is_nested() => return Err(mismatch(&all, &Utf8)),
        _ => all,
    })
}
