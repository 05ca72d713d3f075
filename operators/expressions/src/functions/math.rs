//! Functions of numbers. Rounding and `abs` are exact on integers and decimals, and the rest work on doubles.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray, Decimal128Array, Float64Array};
use arrow::compute::kernels::cmp::lt;
use arrow::compute::kernels::numeric::neg;
use arrow::compute::kernels::zip::zip;
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::{Decimal128Type, Float64Type, Int64Type};
use datafusion_common::{Result, ScalarValue, exec_datafusion_err, plan_err};

use super::{Rule, each_row, exactly, typed};
use crate::casts::{cast, convert};
use crate::expression::Expression;
use crate::types::{MAX_PRECISION, digits};

pub const RULES: &[(&str, Rule)] = &[
    ("abs", absolute),
    ("acos", |arguments| unary(arguments, f64::acos)),
    ("acosh", |arguments| unary(arguments, f64::acosh)),
    ("asin", |arguments| unary(arguments, f64::asin)),
    ("asinh", |arguments| unary(arguments, f64::asinh)),
    ("atan", |arguments| unary(arguments, f64::atan)),
    ("atan2", |arguments| partial(arguments, 2, |y, x| Some(y.atan2(x)))),
    ("atanh", |arguments| unary(arguments, f64::atanh)),
    ("cbrt", |arguments| unary(arguments, f64::cbrt)),
    ("ceil", |arguments| to_whole(arguments, Rounding::Up)),
    ("cos", |arguments| unary(arguments, f64::cos)),
    ("cosh", |arguments| unary(arguments, f64::cosh)),
    ("cot", |arguments| unary(arguments, |x| 1.0 / x.tan())),
    ("degrees", |arguments| unary(arguments, f64::to_degrees)),
    ("exp", |arguments| unary(arguments, f64::exp)),
    ("floor", |arguments| to_whole(arguments, Rounding::Down)),
    ("isnan", |arguments| test(arguments, f64::is_nan)),
    ("iszero", |arguments| test(arguments, |x| x == 0.0)),
    ("ln", |arguments| partial(arguments, 1, |x, _| positive(x).map(f64::ln))),
    ("log", logarithm),
    ("log10", |arguments| partial(arguments, 1, |x, _| positive(x).map(f64::log10))),
    ("log2", |arguments| partial(arguments, 1, |x, _| positive(x).map(f64::log2))),
    ("mod", |arguments| super::call("%", exactly::<2>(arguments)?)),
    ("nanvl", unless_nan),
    ("pi", |arguments| exactly(arguments).map(|[]| Expression::literal(std::f64::consts::PI))),
    ("pow", |arguments| partial(arguments, 2, |x, y| Some(x.powf(y)))),
    ("power", |arguments| partial(arguments, 2, |x, y| Some(x.powf(y)))),
    ("radians", |arguments| unary(arguments, f64::to_radians)),
    ("round", |arguments| round(arguments, Rounding::Nearest)),
    ("signum", |arguments| unary(arguments, |x| if x == 0.0 { x } else { x.signum() })),
    ("sin", |arguments| unary(arguments, f64::sin)),
    ("sinh", |arguments| unary(arguments, f64::sinh)),
    ("sqrt", |arguments| partial(arguments, 1, |x, _| if x < 0.0 { None } else { Some(x.sqrt()) })),
    ("tan", |arguments| unary(arguments, f64::tan)),
    ("tanh", |arguments| unary(arguments, f64::tanh)),
    ("trunc", |arguments| round(arguments, Rounding::TowardsZero)),
];

fn unary(arguments: Vec<Expression>, value: fn(f64) -> f64) -> Result<Expression> {
    let kernel = move |values: &[ArrayRef]| {
        Ok(Arc::new(values[0].as_primitive::<Float64Type>().unary::<_, Float64Type>(value)) as ArrayRef)
    };
    Ok(Expression::of_arrays(typed(arguments, 1, &[Float64])?, Float64, kernel).infallible())
}

/// A function of `count` doubles, which gives `None` where it is not defined. A single argument is passed twice.
fn partial(arguments: Vec<Expression>, count: usize, value: fn(f64, f64) -> Option<f64>) -> Result<Expression> {
    Ok(Expression::of_arrays(typed(arguments, count, &vec![Float64; count])?, Float64, move |values| {
        let [first, last] = [0, count - 1].map(|at| values[at].as_primitive::<Float64Type>());
        let results: Float64Array = each_row(values, |row| {
            let (first, last) = (first.value(row), last.value(row));
            value(first, last).ok_or_else(|| exec_datafusion_err!("a logarithm or root of {last} is not defined"))
        })?;
        Ok(Arc::new(results))
    }))
}

fn positive(x: f64) -> Option<f64> {
    if x <= 0.0 { None } else { Some(x) }
}

fn logarithm(arguments: Vec<Expression>) -> Result<Expression> {
    match arguments.len() {
        1 => partial(arguments, 1, |x, _| positive(x).map(f64::log10)),
        _ => partial(arguments, 2, |base, x| {
            Some(positive(x)?.log10() / positive(base).filter(|base| *base != 1.0)?.log10())
        }),
    }
}

fn test(arguments: Vec<Expression>, holds: fn(f64) -> bool) -> Result<Expression> {
    let kernel = move |values: &[ArrayRef]| {
        Ok(Arc::new(BooleanArray::from_unary(values[0].as_primitive::<Float64Type>(), holds)) as ArrayRef)
    };
    Ok(Expression::of_arrays(typed(arguments, 1, &[Float64])?, Boolean, kernel).infallible())
}

fn unless_nan(arguments: Vec<Expression>) -> Result<Expression> {
    let result = if arguments.iter().all(|argument| *argument.data_type() == Float32) { Float32 } else { Float64 };
    let chosen = Expression::of_arrays(typed(arguments, 2, &[Float64, Float64])?, Float64, |values| {
        let pairs = values[0].as_primitive::<Float64Type>().iter().zip(values[1].as_primitive::<Float64Type>());
        Ok(Arc::new(pairs.map(|(x, other)| if x?.is_nan() { other } else { x }).collect::<Float64Array>()))
    });
    cast(chosen.infallible(), &result)
}

/// The type of a first argument that may be any number.
fn number_type(arguments: &[Expression]) -> Result<DataType> {
    match arguments.first().map(Expression::data_type) {
        Some(own) if own.is_numeric() => Ok(own.clone()),
        Some(Null | Utf8) => Ok(Float64),
        _ => plan_err!("it takes a number"),
    }
}

fn absolute(arguments: Vec<Expression>) -> Result<Expression> {
    let own = number_type(&arguments)?;
    if own.is_floating() {
        return cast(unary(arguments, f64::abs)?, &own);
    }
    let zero = ScalarValue::new_zero(&own)?;
    Ok(Expression::of_arrays(exactly::<1>(arguments)?.into(), own, move |values| {
        Ok(zip(&lt(&values[0], &zero.to_scalar()?)?, &neg(&values[0])?, &values[0])?)
    }))
}

#[derive(Clone, Copy)]
enum Rounding {
    /// A half goes away from zero.
    Nearest,
    TowardsZero,
    Down,
    Up,
}

impl Rounding {
    fn of_float(self, x: f64, places: i64) -> f64 {
        let whole = match self {
            Self::Nearest => f64::round,
            Self::TowardsZero => f64::trunc,
            Self::Down => f64::floor,
            Self::Up => f64::ceil,
        };
        let power = 10f64.powf(places.unsigned_abs() as f64);
        match if places < 0 { whole(x / power) * power } else { whole(x * power) / power } {
            rounded if rounded.is_finite() => rounded,
            _ if places < 0 && x.is_finite() => 0.0,
            _ => x,
        }
    }

    /// Rounds so that the last `dropped` digits are zero, and then removes the last `removed` of those.
    fn of_digits(self, x: i128, dropped: i64, removed: u32) -> Option<i128> {
        if dropped > MAX_PRECISION.into() {
            return Some(0);
        }
        let dropped = dropped.max(0) as u32;
        let unit = 10i128.pow(dropped);
        let (whole, rest) = (x / unit, x % unit);
        let carry = match self {
            Self::Nearest if rest.abs() >= unit - rest.abs() => rest.signum(),
            Self::Down => rest.signum().min(0),
            Self::Up => rest.signum().max(0),
            _ => 0,
        };
        (whole + carry).checked_mul(10i128.pow(dropped.checked_sub(removed)?))
    }
}

/// `ceil` or `floor`. An integer argument gives a `bigint`, as in Spark.
fn to_whole(arguments: Vec<Expression>, rounding: Rounding) -> Result<Expression> {
    let [value] = exactly(arguments)?;
    if value.data_type().is_integer() { cast(value, &Int64) } else { round(vec![value], rounding) }
}

/// The result has the argument's type, except that a literal number of places reduces the scale of a decimal.
fn round(mut arguments: Vec<Expression>, rounding: Rounding) -> Result<Expression> {
    let own = number_type(&arguments)?;
    if arguments.len() == 1 {
        arguments.push(Expression::literal(0i64));
    }
    let Some((precision, scale)) = digits(&own) else {
        let rounded = Expression::of_arrays(typed(arguments, 2, &[Float64, Int64])?, Float64, move |values| {
            let (x, places) = (values[0].as_primitive::<Float64Type>(), values[1].as_primitive::<Int64Type>());
            let rounded: Float64Array = arrow::compute::binary(x, places, |x, places| rounding.of_float(x, places))?;
            Ok(Arc::new(rounded))
        });
        return cast(rounded.infallible(), &own);
    };
    let arguments = typed(arguments, 2, &[Decimal128(precision, scale), Int64])?;
    let kept = match arguments[1].as_literal() {
        Some(ScalarValue::Int64(Some(places))) => (*places).max(0).min(scale.into()) as i8,
        _ => scale,
    };
    let result = match own {
        Decimal128(..) if kept < scale => Decimal128(precision, kept),
        Decimal128(..) => Decimal128((precision + 1).min(MAX_PRECISION), kept),
        integer => integer,
    };
    Ok(Expression::of_arrays(arguments, result.clone(), move |values| {
        let (x, places) = (values[0].as_primitive::<Decimal128Type>(), values[1].as_primitive::<Int64Type>());
        let rounded: Decimal128Array = each_row(values, |row| {
            let dropped = i64::from(scale).saturating_sub(places.value(row));
            let rounded = rounding.of_digits(x.value(row), dropped, (scale - kept) as u32);
            let rounded = rounded.filter(|rounded| rounded.unsigned_abs() < 10u128.pow(MAX_PRECISION.into()));
            rounded.ok_or_else(|| exec_datafusion_err!("overflow: a decimal has more than {MAX_PRECISION} digits"))
        })?;
        convert(&(Arc::new(rounded.with_data_type(Decimal128(MAX_PRECISION, kept))) as ArrayRef), &result)
    }))
}
