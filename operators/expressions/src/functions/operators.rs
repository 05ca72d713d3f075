//! Arithmetic on numbers and times, the bitwise operators, and `||`.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, PrimitiveArray, new_empty_array};
use arrow::compute::kernels::concat_elements::concat_elements_dyn;
use arrow::compute::kernels::{bitwise, numeric};
use arrow::compute::try_binary;
use arrow::datatypes::DataType::*;
use arrow::datatypes::*;
use arrow::error::ArrowError;
use datafusion_common::{Result, ScalarValue, exec_err, plan_err};
use differential_deltalake_core::row::schema::TIMESTAMP_NTZ;

use super::{Binary, Rule, apply_kernel, exactly, typed};
use crate::calendar::{MICROS_PER_DAY, NANOS_PER_DAY, add_interval, to_datetime};
use crate::casts::cast;
use crate::expression::Expression;
use crate::types::{INTERVAL, MAX_PRECISION, TIME, common, digits};

/// Applies a bitwise kernel to two integers of one type.
macro_rules! on_bits {
    ($kernel:path) => {
        |arguments| {
            let (arguments, result) = integers(arguments)?;
            let kernel = |values: &[ArrayRef]| {
                let (left, right) = (&values[0], &values[1]);
                Ok(match left.data_type() {
                    Int32 => Arc::new($kernel(left.as_primitive::<Int32Type>(), right.as_primitive())?) as ArrayRef,
                    _ => Arc::new($kernel(left.as_primitive::<Int64Type>(), right.as_primitive())?),
                })
            };
            Ok(Expression::of_arrays(arguments, result, kernel).infallible())
        }
    };
}

pub const RULES: &[(&str, Rule)] = &[
    ("+", |arguments| exactly(arguments).and_then(|[left, right]| add(left, right))),
    ("-", |arguments| exactly(arguments).and_then(|[left, right]| subtract(left, right))),
    ("*", |arguments| exactly(arguments).and_then(|[left, right]| multiply(left, right))),
    ("/", divide),
    ("//", |arguments| exactly(integers(arguments)?.0).and_then(|[left, right]| arithmetic(left, right, numeric::div))),
    ("%", |arguments| exactly(arguments).and_then(|[left, right]| arithmetic(left, right, numeric::rem))),
    ("&", on_bits!(bitwise::bitwise_and)),
    ("|", on_bits!(bitwise::bitwise_or)),
    ("^", on_bits!(bitwise::bitwise_xor)),
    ("<<", on_bits!(bitwise::bitwise_shift_left)),
    (">>", on_bits!(bitwise::bitwise_shift_right)),
    ("||", concatenate),
];

fn integers(arguments: Vec<Expression>) -> Result<(Vec<Expression>, DataType)> {
    if !arguments.iter().all(|argument| argument.data_type().is_integer() || argument.data_type().is_null()) {
        return plan_err!("it takes integers");
    }
    let result = common(arguments.iter().map(Expression::data_type).chain([&Int32]))?;
    Ok((typed(arguments, 2, &[result.clone(), result.clone()])?, result))
}

/// Applies an Arrow kernel, which fails on an overflow and decides the precision and scale of a decimal result.
fn arithmetic(left: Expression, right: Expression, kernel: Binary<ArrayRef>) -> Result<Expression> {
    let both = common([left.data_type(), right.data_type()]).ok().filter(|both| both.is_numeric() || both.is_null());
    let Some(both) = both else { return plan_err!("it is not defined for these types, so one needs a CAST") };
    // No decimal type suits every text, so arithmetic on text and a decimal is done in doubles, as in Spark.
    let has_text = *left.data_type() == Utf8 || *right.data_type() == Utf8;
    let both = if has_text && both.is_decimal() { Float64 } else { both };
    let operand = |value: Expression| match digits(value.data_type()) {
        Some((precision, scale)) if both.is_decimal() => cast(value, &Decimal128(precision, scale)),
        _ => cast(value, if both.is_null() { &Int64 } else { &both }),
    };
    let (left, right) = (operand(left)?, operand(right)?);
    let result = kernel(&new_empty_array(left.data_type()), &new_empty_array(right.data_type()))?.data_type().clone();
    Ok(Expression::call(vec![left, right], result, move |values, _| {
        let result = apply_kernel(&values[0], &values[1], kernel)?;
        match result.as_primitive_opt::<Decimal128Type>() {
            Some(all) if all.precision() == MAX_PRECISION && all.validate_decimal_precision(MAX_PRECISION).is_err() => {
                exec_err!("overflow: a decimal has more than {MAX_PRECISION} digits")
            }
            _ => Ok(result),
        }
    }))
}

/// An expression that applies `value` to each pair of arguments. `value` returns `None` for an overflow.
fn checked<A: ArrowPrimitiveType, B: ArrowPrimitiveType, R: ArrowPrimitiveType>(
    arguments: [Expression; 2],
    result: DataType,
    value: fn(A::Native, B::Native) -> Option<R::Native>,
) -> Expression {
    Expression::of_arrays(arguments.into(), result.clone(), move |values| {
        let overflow = || ArrowError::ArithmeticOverflow("the date, time or interval is out of range".into());
        let (left, right) = (values[0].as_primitive::<A>(), values[1].as_primitive::<B>());
        let values: PrimitiveArray<R> = try_binary(left, right, |a, b| value(a, b).ok_or_else(overflow))?;
        Ok(Arc::new(values.with_data_type(result.clone())))
    })
}

fn add(left: Expression, right: Expression) -> Result<Expression> {
    let (a, b) = (left.data_type().clone(), right.data_type().clone());
    match (&a, &b) {
        (Interval(_), Interval(_) | Null) | (Null, Interval(_)) => {
            let arguments = [cast(left, &INTERVAL)?, cast(right, &INTERVAL)?];
            Ok(checked::<IntervalMonthDayNanoType, IntervalMonthDayNanoType, IntervalMonthDayNanoType>(
                arguments,
                INTERVAL,
                IntervalMonthDayNano::checked_add,
            ))
        }
        (Interval(_), _) => add(right, left),
        (_, Date32 | Timestamp(..)) if !matches!(a, Date32 | Timestamp(..)) => add(right, left),
        (Date32, _) if b.is_integer() || b.is_null() => {
            Ok(checked::<Date32Type, Int64Type, Date32Type>([left, cast(right, &Int64)?], Date32, |date, days| {
                let sum = days.checked_add(date.into())?;
                to_datetime(sum.checked_mul(MICROS_PER_DAY)?).map(|_| sum as i32)
            }))
        }
        (Date32, Time64(_)) => Ok(checked::<Date32Type, Time64NanosecondType, TimestampMicrosecondType>(
            [left, right],
            TIMESTAMP_NTZ,
            |date, nanos| i64::from(date).checked_mul(MICROS_PER_DAY)?.checked_add(nanos / 1000),
        )),
        (Time64(_), Interval(_)) => {
            Ok(checked::<Time64NanosecondType, IntervalMonthDayNanoType, Time64NanosecondType>(
                [left, right],
                TIME,
                |nanos, interval| Some((nanos + interval.nanoseconds % NANOS_PER_DAY).rem_euclid(NANOS_PER_DAY)),
            ))
        }
        (Date32 | Timestamp(..) | Utf8, Interval(_)) | (Timestamp(..), Null) => {
            let is_whole_days = matches!(
                right.as_literal(),
                Some(ScalarValue::IntervalMonthDayNano(Some(interval))) if interval.nanoseconds == 0
            );
            let result = if matches!(a, Timestamp(..)) { a.clone() } else { TIMESTAMP_NTZ };
            let sum = checked::<TimestampMicrosecondType, IntervalMonthDayNanoType, TimestampMicrosecondType>(
                [cast(left, &result)?, cast(right, &INTERVAL)?],
                result,
                add_interval,
            );
            if a == Date32 && is_whole_days { cast(sum, &Date32) } else { Ok(sum) }
        }
        _ => arithmetic(left, right, numeric::add),
    }
}

fn subtract(left: Expression, right: Expression) -> Result<Expression> {
    let (a, b) = (left.data_type().clone(), right.data_type().clone());
    let is_time = |of: &DataType| matches!(of, Date32 | Timestamp(..));
    match (&a, &b) {
        (_, Interval(_)) | (Interval(_), Null) => add(left, negate(right)?),
        (Date32, _) if b.is_integer() => add(left, negate(cast(right, &Int64)?)?),
        _ if is_time(&a) || is_time(&b) => {
            let both = common([&a, &b])?;
            let arguments = [cast(left, &both)?, cast(right, &both)?];
            Ok(match both {
                Date32 => checked::<Date32Type, Date32Type, Int64Type>(arguments, Int64, |a, b| {
                    Some(i64::from(a) - i64::from(b))
                }),
                _ => checked::<TimestampMicrosecondType, TimestampMicrosecondType, IntervalMonthDayNanoType>(
                    arguments,
                    INTERVAL,
                    |a, b| {
                        let micros = a.checked_sub(b)?;
                        Some(IntervalMonthDayNano::new(
                            0,
                            (micros / MICROS_PER_DAY) as i32,
                            micros % MICROS_PER_DAY * 1000,
                        ))
                    },
                ),
            })
        }
        _ => arithmetic(left, right, numeric::sub),
    }
}

fn multiply(left: Expression, right: Expression) -> Result<Expression> {
    match (left.data_type(), right.data_type()) {
        (count, Interval(_)) if count.is_integer() => multiply(right, left),
        (Interval(_), count) if count.is_integer() => {
            let times = |interval: IntervalMonthDayNano, count: i64| {
                let scaled = |part: i32| i32::try_from(count.checked_mul(part.into())?).ok();
                let (months, days) = (scaled(interval.months)?, scaled(interval.days)?);
                // Nanoseconds alone reach only 292 years.
                let nanos = i128::from(interval.nanoseconds) * i128::from(count);
                let carried = if i64::try_from(nanos).is_ok() { 0 } else { nanos / i128::from(NANOS_PER_DAY) };
                let rest = (nanos - carried * i128::from(NANOS_PER_DAY)) as i64;
                Some(IntervalMonthDayNano::new(months, days.checked_add(carried.try_into().ok()?)?, rest))
            };
            let arguments = [left, cast(right, &Int64)?];
            Ok(checked::<IntervalMonthDayNanoType, Int64Type, IntervalMonthDayNanoType>(arguments, INTERVAL, times))
        }
        _ => arithmetic(left, right, numeric::mul),
    }
}

fn divide(arguments: Vec<Expression>) -> Result<Expression> {
    Ok(Expression::of_arrays(typed(arguments, 2, &[Float64, Float64])?, Float64, |values| {
        let [a, b] = [0, 1].map(|at| values[at].as_primitive::<Float64Type>());
        if !b.values().contains(&0.0) {
            return Ok(numeric::div(a, b)?);
        }
        // A zero may lie under a null, or divide one, so check row by row.
        let quotient =
            |row| if b.value(row) == 0.0 { exec_err!("division by zero") } else { Ok(a.value(row) / b.value(row)) };
        let quotients: PrimitiveArray<Float64Type> = super::each_row(values, quotient)?;
        Ok(Arc::new(quotients))
    }))
}

pub fn negate(value: Expression) -> Result<Expression> {
    match value.data_type().clone() {
        Null => Ok(value),
        own if own.is_numeric() || own == INTERVAL => {
            Ok(Expression::of_arrays(vec![value], own, |values| Ok(numeric::neg(&values[0])?)))
        }
        other => plan_err!("{other} cannot be negated"),
    }
}

fn concatenate(arguments: Vec<Expression>) -> Result<Expression> {
    let result = if arguments.iter().all(|argument| *argument.data_type() == DataType::Binary) {
        DataType::Binary
    } else {
        Utf8
    };
    let arguments = typed(arguments, 2, &[result.clone(), result.clone()])?;
    Ok(Expression::of_arrays(arguments, result, |values| Ok(concat_elements_dyn(&values[0], &values[1])?)))
}
