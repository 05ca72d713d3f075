//! Spark's number literals, arithmetic and rounding.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Decimal128Array};
use arrow::compute::try_binary;
use arrow::datatypes::DataType::*;
use arrow::datatypes::{Decimal128Type, Float64Type, Int64Type, i256};
use arrow::error::ArrowError;
use datafusion_common::{Result, ScalarValue, plan_datafusion_err, plan_err};

use super::coercion::{cast, is_time, unify};
use super::functions::call;
use crate::casts::{self, parse_decimal};
use crate::expression::Expression;
use crate::types::{INTERVAL, MAX_PRECISION, digits};

/// A decimal result that would have more than 38 digits keeps at least this many after its point.
const LEAST_SCALE: i32 = 6;

pub fn literal(written: &str) -> Result<Expression> {
    let text = written.to_uppercase();
    let (number, suffix) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let (whole, fraction) = number.trim_start_matches('-').split_once('.').unwrap_or((number, ""));
    let precision = (whole.trim_start_matches(['-', '0']).len() + fraction.len()).max(1);
    let decimal = (precision <= MAX_PRECISION.into() && !number.contains('E'))
        .then_some(Decimal128(precision as u8, fraction.len() as i8));
    let data_type = match suffix {
        "" if number.parse::<i32>().is_ok() => Some(Int32),
        "" if number.parse::<i64>().is_ok() => Some(Int64),
        "" if number.contains('E') => Some(Float64),
        "" | "BD" => decimal,
        "Y" => Some(Int8),
        "S" => Some(Int16),
        "L" => Some(Int64),
        "F" => Some(Float32),
        "D" => Some(Float64),
        _ => None,
    };
    let value = data_type.map(|to| casts::cast(Expression::literal(number), &to)).transpose()?;
    let value = value.filter(|value| value.as_literal().is_some());
    value.ok_or_else(|| plan_datafusion_err!("the number {written} is not supported"))
}

/// An integer literal as the shortest decimal that holds it, which is its type beside a decimal.
pub fn as_short_decimal(value: Expression) -> Result<Expression> {
    match value.as_literal().filter(|_| matches!(value.data_type(), Int16 | Int32 | Int64)) {
        Some(number) => {
            let precision = number.to_string().trim_start_matches('-').len();
            cast(value, &Decimal128(precision as u8, 0))
        }
        None => Ok(value),
    }
}

/// `operator` is one of `+ - * / %`.
pub fn arithmetic(left: Expression, operator: &str, right: Expression) -> Result<Expression> {
    let (a, b) = (left.data_type().clone(), right.data_type().clone());
    let is_in_days = matches!(
        right.as_literal(),
        Some(ScalarValue::IntervalMonthDayNano(Some(interval))) if interval.nanoseconds == 0
    );
    match operator {
        "+" | "-" if a == Date32 && (is_in_days || matches!(b, Int8 | Int16 | Int32)) => {
            call(operator, vec![left, right])
        }
        "+" | "-" if a != Date32 && is_time(&a) && b == INTERVAL => call(operator, vec![left, right]),
        "%" if a.is_integer() && b.is_integer() => call(operator, vec![left, right]),
        _ if operator == "%" || !a.is_numeric() || !b.is_numeric() => {
            plan_err!("{operator} is not supported for these types")
        }
        _ if let (true, Some(a), Some(b)) = (a.is_decimal() || b.is_decimal(), digits(&a), digits(&b)) => {
            let operands = [cast(left, &Decimal128(a.0, a.1))?, cast(right, &Decimal128(b.0, b.1))?];
            Ok(decimal_arithmetic(operands, operator, (a.0.into(), a.1.into()), (b.0.into(), b.1.into())))
        }
        _ => call(operator, unify(vec![left, right])?),
    }
}

/// The precision and scale of a decimal result.
fn result_size(operator: &str, (p1, s1): (i32, i32), (p2, s2): (i32, i32)) -> (i32, i32) {
    let (whole, scale) = match operator {
        "*" => (p1 - s1 + p2 - s2 + 1, s1 + s2),
        "/" => (p1 - s1 + s2, LEAST_SCALE.max(s1 + p2 + 1)),
        _ => ((p1 - s1).max(p2 - s2) + 1, s1.max(s2)),
    };
    let most = i32::from(MAX_PRECISION);
    if whole + scale <= most { (whole + scale, scale) } else { (most, (most - whole).max(scale.min(LEAST_SCALE))) }
}

/// Computes the exact result as a fraction, and rounds that half away from zero.
fn decimal_arithmetic(operands: [Expression; 2], operator: &str, a: (i32, i32), b: (i32, i32)) -> Expression {
    let ((precision, scale), (s1, s2), operator) = (result_size(operator, a, b), (a.1, b.1), operator.to_owned());
    let power = |exponent: i32| i256::from_i128(10).wrapping_pow(exponent.max(0) as u32);
    let exact_scale = match &*operator {
        "*" => s1 + s2,
        "/" => s1 - s2,
        _ => s1.max(s2),
    };
    let [up, down, first, second, limit] =
        [scale - exact_scale, exact_scale - scale, s2 - s1, s1 - s2, precision].map(power);
    let value = move |x: i256, y: i256| {
        let (numerator, denominator) = match &*operator {
            "*" => (x * y, i256::ONE),
            "/" => (x, y),
            "+" => (x * first + y * second, i256::ONE),
            _ => (x * first - y * second, i256::ONE),
        };
        let (numerator, denominator) = (numerator.checked_mul(up)?, denominator.checked_mul(down)?);
        let (quotient, rest) = (numerator.checked_div(denominator)?, (numerator % denominator).wrapping_abs());
        let is_rounded_away = rest >= denominator.wrapping_abs() - rest;
        let rounded = if is_rounded_away { quotient + numerator.signum() * denominator.signum() } else { quotient };
        rounded.to_i128().filter(|_| rounded.wrapping_abs() < limit)
    };
    let result = Decimal128(precision as u8, scale as i8);
    Expression::of_arrays(operands.into(), result.clone(), move |values| {
        let [left, right] = [0, 1].map(|at| values[at].as_primitive::<Decimal128Type>());
        let values: Decimal128Array = try_binary(left, right, |x, y| {
            let overflow = || ArrowError::ArithmeticOverflow("a decimal has more than 38 digits".into());
            value(i256::from_i128(x), i256::from_i128(y))
                .ok_or_else(|| if y == 0 { ArrowError::DivideByZero } else { overflow() })
        })?;
        Ok(Arc::new(values.with_data_type(result.clone())))
    })
}

/// Rounds half away from zero, to a literal number of places.
pub fn round(value: Expression, places: Option<Expression>) -> Result<Expression> {
    let places = match places.as_ref().map(Expression::as_literal) {
        None => 0,
        Some(Some(ScalarValue::Int32(Some(places @ 0..=18)))) => *places as i8,
        _ => return plan_err!("`round` is supported only for 0 to 18 places"),
    };
    match *value.data_type() {
        Decimal128(precision, scale) => {
            let kept = scale.min(places);
            cast(value, &Decimal128((precision - (scale - kept) as u8 + 1).min(MAX_PRECISION), kept))
        }
        Float64 => Ok(Expression::of_arrays(vec![value], Float64, move |values| {
            // Spark rounds the digits that the double prints as.
            let rounded = |x: f64| {
                let digits: i128 = parse_decimal(&x.to_string(), MAX_PRECISION, places)?;
                format!("{digits}e-{places}").parse().ok()
            };
            Ok(Arc::new(values[0].as_primitive::<Float64Type>().unary::<_, Float64Type>(|x| rounded(x).unwrap_or(x))))
        })),
        ref integer if integer.is_integer() => Ok(value),
        _ => plan_err!("`round` is not supported for this type"),
    }
}

/// `name` is `floor` or `ceil`.
pub fn to_whole(name: &str, value: Expression) -> Result<Expression> {
    let whole = if name == "floor" { f64::floor } else { f64::ceil };
    match *value.data_type() {
        Decimal128(_, 0) => Ok(value),
        Decimal128(precision, scale) => cast(call(name, vec![value])?, &Decimal128(precision - scale as u8 + 1, 0)),
        Float32 | Float64 => Ok(Expression::of_arrays(vec![cast(value, &Float64)?], Int64, move |values| {
            Ok(Arc::new(values[0].as_primitive::<Float64Type>().unary::<_, Int64Type>(|x| whole(x) as i64)) as ArrayRef)
        })),
        ref integer if integer.is_integer() => cast(value, &Int64),
        _ => plan_err!("`{name}` is not supported for this type"),
    }
}
