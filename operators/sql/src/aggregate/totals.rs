//! Turns accumulators into the results of `count`, `sum` and `avg`, for groups and for a window's frames.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal128Array, Float64Array, Int64Array, ListArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal128Type, FieldRef, Float64Type, i256};
use differential_deltalake_core::error::{Result, bail, error};

use super::sums::{HIGH, LOW, ROWS, Sums, float_part, integer_parts, slot};
use crate::relation::{Function, shown};
use crate::step::row_error;

pub const SUM_OF_SECONDS: &str = "give it the interval's seconds, `extract(epoch from …)`";

pub fn scale(data_type: &DataType) -> i8 {
    if let DataType::Decimal128(_, scale) = data_type { *scale } else { 0 }
}

/// Whether a function with this result adds up floats.
pub fn sums_floats(result: &DataType) -> bool {
    result.is_floating() || result.is_nested()
}

/// Refuses a sum or an average whose result is no number.
pub fn check_summable(result: &FieldRef) -> Result<()> {
    match (shown(result.name()), result.data_type()) {
        (_, DataType::Int64 | DataType::UInt64 | DataType::Float64 | DataType::Decimal128(..) | DataType::List(_)) => {
            Ok(())
        }
        (name, DataType::Interval(_) | DataType::Duration(_)) => {
            bail!(Options, "{name} is not supported on an interval; {SUM_OF_SECONDS}")
        }
        (name, other) => bail!(Options, "{name} is not supported on {other}; cast its argument to a number"),
    }
}

/// The results of the `nth` function, given each group's number of values and its accumulators.
pub fn totals<'a>(
    (nth, function): (usize, Function),
    groups: impl Iterator<Item = (i128, &'a Sums)>,
    argument: &DataType,
    result: &FieldRef,
) -> Result<ArrayRef> {
    if function == Function::Count {
        return Ok(Arc::new(Int64Array::from_iter_values(groups.map(|(count, _)| count as i64))));
    }
    let groups = groups
        .map(|(count, sums)| (count != 0).then_some((if function == Function::Average { count } else { 1 }, sums)));
    let column: ArrayRef = match result.data_type() {
        DataType::List(_) => Arc::new(ListArray::from_iter_primitive::<Float64Type, _, _>(
            groups.map(|group| group.map(|(_, sums)| sums.exact_floats(nth).map(Some))),
        )),
        DataType::Float64 => Arc::new(
            groups.map(|group| group.map(|(divisor, sums)| sums.float(nth) / divisor as f64)).collect::<Float64Array>(),
        ),
        exact => {
            let shift = i256::from_i128(10).wrapping_pow((scale(exact) - scale(argument)).max(0) as u32);
            let limit = if let DataType::Decimal128(precision, _) = exact {
                10u128.pow((*precision).into()) - 1
            } else {
                i64::MAX as u128
            };
            let value = |(divisor, sums): (i128, &Sums)| {
                let value = match (sums.integer(nth), divisor) {
                    (sum, 1) if shift == i256::ONE => sum,
                    (sum, divisor) => rounded(sum.wrapping_mul(shift), divisor),
                };
                value.to_i128().filter(|value| value.unsigned_abs() <= limit).ok_or_else(|| {
                    let name = shown(result.name());
                    error!(Data, "a {name} is too large for its type; cast its argument to DECIMAL(38, 0) or DOUBLE")
                })
            };
            let values = groups.map(|group| group.map(value).transpose()).collect::<Result<Decimal128Array>>()?;
            Arc::new(values.with_data_type(DataType::Decimal128(38, scale(exact))))
        }
    };
    cast(&column, result.data_type()).map_err(row_error)
}

/// A quotient, with a half rounded away from zero.
fn rounded(sum: i256, count: i128) -> i256 {
    let half = i256::from_i128(count / 2);
    (if sum.is_negative() { sum.wrapping_sub(half) } else { sum.wrapping_add(half) })
        .wrapping_div(i256::from_i128(count))
}

/// A function's result for each frame of `values`. It adds and takes away only the rows by which two frames differ.
pub fn sliding_sums(
    function: Function,
    values: &ArrayRef,
    frames: impl Iterator<Item = Range<usize>>,
    result: &FieldRef,
) -> Result<ArrayRef> {
    let (argument, nulls, is_float) = (values.data_type(), values.logical_nulls(), sums_floats(result.data_type()));
    let summed = if is_float { DataType::Float64 } else { DataType::Decimal128(38, scale(argument)) };
    let values = (function != Function::Count).then(|| cast(values, &summed)).transpose().map_err(row_error)?;
    let (mut sums, mut last, mut all) = (Sums::default(), 0..0, Vec::new());
    for frame in frames {
        let changes = [
            (last.end..frame.end, 1),
            (frame.end..last.end, -1),
            (last.start..frame.start, -1),
            (frame.start..last.start, 1),
        ];
        let changes = changes.into_iter().flat_map(|(rows, diff)| rows.map(move |row| (row, diff)));
        for (row, diff) in changes.filter(|(row, _)| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(*row))) {
            sums.add(ROWS, diff);
            match &values {
                Some(values) if is_float => {
                    let (own, part) = float_part(values.as_primitive::<Float64Type>().value(row));
                    sums.add(slot(0, own), part * diff);
                }
                Some(values) => {
                    for (own, part) in
                        [LOW, HIGH].into_iter().zip(integer_parts(values.as_primitive::<Decimal128Type>().value(row)))
                    {
                        sums.add(slot(0, own), part * diff);
                    }
                }
                None => {}
            }
        }
        all.push(sums.clone());
        last = frame;
    }
    totals((0, function), all.iter().map(|sums| (sums.get(ROWS), sums)), argument, result)
}
