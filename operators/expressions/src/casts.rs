//! CAST and TRY_CAST, and the casts that operators and functions imply.

use std::fmt::Debug;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, PrimitiveArray, StringArray, new_null_array};
use arrow::compute::{CastOptions, can_cast_types};
use arrow::datatypes::*;
use arrow::util::display::array_value_to_string;
use datafusion_common::{Result, exec_err, plan_err};
use datafusion_expr::ColumnarValue;
use differential_deltalake_core::row::schema::contains;
use differential_deltalake_core::row::variant::is_variant;

use crate::calendar::*;
use crate::expression::Expression;
use crate::types::{MAX_PRECISION, digits, standard};

/// The type through which a timestamp is cast to or from a number, which counts seconds.
const SECONDS: DataType = DataType::Decimal128(MAX_PRECISION, 6);

pub const ONLY_COPIED: &str = "a query can only copy a variant; load the values that it needs as columns of their own";

pub fn cast(value: Expression, to: &DataType) -> Result<Expression> {
    let (from, target) = (value.data_type().clone(), to.clone());
    if from == *to {
        return Ok(value);
    }
    check(&from, to)?;
    let cast = Expression::of_arrays(vec![value], to.clone(), move |values| convert(&values[0], &target));
    Ok(if always_succeeds(&from, to) { cast.infallible() } else { cast })
}

pub fn try_cast(value: Expression, to: &DataType) -> Result<Expression> {
    let target = to.clone();
    check(value.data_type(), to)?;
    let cast = Expression::of_arrays(vec![value], to.clone(), move |values| convert_or_null(&values[0], &target));
    Ok(if to.is_nested() { cast } else { cast.infallible() })
}

fn check(from: &DataType, to: &DataType) -> Result<()> {
    use DataType::*;
    if contains(from, &is_variant) && !contains(to, &is_variant) {
        return plan_err!("{ONLY_COPIED}");
    }
    let is_number = |of: &DataType| of.is_numeric() || *of == Boolean;
    let is_defined = match (&standard(from), &standard(to)) {
        (Null, _) | (List(_) | Struct(_) | Map(..), Utf8) => true,
        (from, to) if from.is_nested() || to.is_nested() => {
            matches!((from, to), (Struct(_), Struct(_))) || (from.is_nested() && can_cast_types(from, to))
        }
        (from, to) if from == to || (is_number(from) && is_number(to)) => true,
        (Utf8, _) | (_, Utf8) | (Timestamp(..) | Date32, Timestamp(..) | Date32) | (Timestamp(..), Time64(_)) => true,
        (Timestamp(..), other) | (other, Timestamp(..)) => other.is_numeric(),
        _ => false,
    };
    if is_defined { Ok(()) } else { plan_err!("{from} cannot be cast to {to}") }
}

fn always_succeeds(from: &DataType, to: &DataType) -> bool {
    match (digits(from), digits(to)) {
        (Some(from), Some(into)) => {
            into.1 >= from.1 && into.0 as i8 - into.1 >= from.0 as i8 - from.1 && {
                // An integer type does not hold every number of its own length. A `bigint` has 19 digits, although
                // `digits` counts 20 as Spark does.
                !to.is_integer() || from.0 < into.0.min(19)
            }
        }
        _ => {
            from.is_null()
                || (from.is_numeric() && to.is_floating())
                || matches!((from, to), (DataType::Date32 | DataType::Timestamp(..), DataType::Timestamp(..)))
        }
    }
}

/// Fails on the first value that the type cannot hold.
pub fn convert(values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    if to.is_nested() && !values.data_type().is_null() {
        return ColumnarValue::from(values.clone()).cast_to(to, None)?.into_array(values.len());
    }
    let converted = convert_or_null(values, to)?;
    if converted.logical_null_count() > values.logical_null_count()
        && let Some(row) = (0..values.len()).find(|row| converted.is_null(*row) && values.is_valid(*row))
    {
        let value: String = array_value_to_string(values, row)?.chars().take(100).collect();
        return exec_err!("'{value}' cannot be cast to {to}");
    }
    Ok(converted)
}

fn convert_or_null(values: &ArrayRef, to: &DataType) -> Result<ArrayRef> {
    use DataType::*;
    let by_arrow = |values: &ArrayRef, to: &DataType| Ok(arrow::compute::cast(values, to)?);
    let through = |between: &DataType| convert_or_null(&convert_or_null(values, between)?, to);
    match (values.data_type(), to) {
        (from, _) if from == to => Ok(values.clone()),
        (Null, _) => Ok(new_null_array(to, values.len())),
        (List(_) | Struct(_) | Map(..), Utf8) => nested_text(values),
        (from, _) if from.is_nested() => {
            ColumnarValue::from(values.clone()).cast_to(to, Some(&CastOptions::default()))?.into_array(values.len())
        }
        (from, _) if *from != standard(from) => convert_or_null(&by_arrow(values, &standard(from))?, to),
        (_, Timestamp(unit @ (TimeUnit::Second | TimeUnit::Millisecond), _)) => {
            let length = if *unit == TimeUnit::Second { MICROS_PER_SECOND } else { 1000 };
            let rounded = |micros: i64| micros.saturating_add(micros.signum() * length / 2) / length;
            let times = convert_or_null(values, &standard(to))?;
            by_arrow(
                &(Arc::new(times.as_primitive::<TimestampMicrosecondType>().unary::<_, Int64Type>(rounded)) as _),
                to,
            )
        }
        _ if *to != standard(to) => by_arrow(&convert_or_null(values, &standard(to))?, to),
        (_, Utf8) => to_text(values),
        (Utf8, _) => from_text(values.as_string(), to),
        (Timestamp(..), Timestamp(_, zone)) => {
            Ok(Arc::new(values.as_primitive::<TimestampMicrosecondType>().clone().with_timezone_opt(zone.clone())))
        }
        (Date32, Timestamp(_, zone)) => {
            let micros = |days| i64::from(days).checked_mul(MICROS_PER_DAY);
            let micros = values.as_primitive::<Date32Type>().unary_opt::<_, TimestampMicrosecondType>(micros);
            Ok(Arc::new(micros.with_timezone_opt(zone.clone())))
        }
        (Timestamp(..), _) => {
            let micros = values.as_primitive::<TimestampMicrosecondType>();
            match to {
                Date32 => Ok(Arc::new(micros.unary::<_, Date32Type>(|x| x.div_euclid(MICROS_PER_DAY) as i32))),
                Time64(_) => {
                    Ok(Arc::new(micros.unary::<_, Time64NanosecondType>(|x| x.rem_euclid(MICROS_PER_DAY) * 1000)))
                }
                _ if to.is_integer() => {
                    by_arrow(&(Arc::new(micros.unary::<_, Int64Type>(|x| x.div_euclid(MICROS_PER_SECOND))) as _), to)
                }
                _ => convert_or_null(
                    &(Arc::new(micros.unary::<_, Decimal128Type>(i128::from).with_data_type(SECONDS)) as _),
                    to,
                ),
            }
        }
        (_, Timestamp(_, zone)) => {
            let micros = |x: i128| i64::try_from(x).ok().filter(|micros| to_datetime(*micros).is_some());
            let seconds = convert_or_null(values, &SECONDS)?;
            let micros = seconds.as_primitive::<Decimal128Type>().unary_opt::<_, TimestampMicrosecondType>(micros);
            Ok(Arc::new(micros.with_timezone_opt(zone.clone())))
        }
        // Arrow rounds twice where the digits or the power of ten are more than a float holds.
        (Decimal128(_, scale), Float64) => {
            let power = 10f64.powi((*scale).into());
            Ok(Arc::new(values.as_primitive::<Decimal128Type>().unary_opt::<_, Float64Type>(|x| {
                let is_exact = x.unsigned_abs() < 1 << 53 && (0..=22).contains(scale);
                if is_exact { Some(x as i64 as f64 / power) } else { format!("{x}e{}", -scale).parse().ok() }
            })))
        }
        (Decimal128(..), Float32 | Boolean) => through(&Float64),
        (Boolean, Decimal128(..)) => through(&Int32),
        (Float32, Decimal128(..)) => through(&Float64),
        _ => by_arrow(values, to),
    }
}

fn to_text(values: &ArrayRef) -> Result<ArrayRef> {
    fn each<T: ArrowPrimitiveType>(values: &ArrayRef, text: impl Fn(T::Native) -> Option<String>) -> ArrayRef {
        Arc::new(values.as_primitive::<T>().iter().map(|value| text(value?)).collect::<StringArray>())
    }
    Ok(match values.data_type() {
        DataType::Float32 => each::<Float32Type>(values, |x| Some(float_text(x))),
        DataType::Float64 => each::<Float64Type>(values, |x| Some(float_text(x))),
        DataType::Timestamp(_, zone) => {
            let offset = if zone.is_some() { "+00" } else { "" };
            each::<TimestampMicrosecondType>(values, |micros| Some(timestamp_text(micros)? + offset))
        }
        DataType::Time64(_) => {
            each::<Time64NanosecondType>(values, |nanos| Some(time_text(nanos.unsigned_abs() / 1000)))
        }
        DataType::Interval(IntervalUnit::MonthDayNano) => {
            each::<IntervalMonthDayNanoType>(values, |interval| Some(interval_text(interval)))
        }
        _ => arrow::compute::cast(values, &DataType::Utf8)?,
    })
}

/// Writes lists, structs and maps as DuckDB does: `[1, NULL]`, `{'a': 1}` and `{a=1}`.
fn nested_text(values: &ArrayRef) -> Result<ArrayRef> {
    let entries = |offsets: &[i32], row: usize| offsets[row] as usize..offsets[row + 1] as usize;
    let rows = |text: &dyn Fn(usize) -> String| -> ArrayRef {
        Arc::new((0..values.len()).map(|row| values.is_valid(row).then(|| text(row))).collect::<StringArray>())
    };
    Ok(if let Some(lists) = values.as_list_opt::<i32>() {
        let items = element_texts(lists.values())?;
        rows(&|row| format!("[{}]", items[entries(lists.offsets(), row)].join(", ")))
    } else if let Some(maps) = values.as_map_opt() {
        let pairs = element_texts(maps.keys())?.into_iter().zip(element_texts(maps.values())?);
        let pairs: Vec<_> = pairs.map(|(key, value)| format!("{key}={value}")).collect();
        rows(&|row| format!("{{{}}}", pairs[entries(maps.offsets(), row)].join(", ")))
    } else {
        let structs = values.as_struct();
        let columns = structs.columns().iter().map(element_texts).collect::<Result<Vec<_>>>()?;
        rows(&|row| {
            let fields = structs.fields().iter().zip(&columns);
            let fields: Vec<_> =
                fields.map(|(field, texts)| format!("{}: {}", quote(field.name()), texts[row])).collect();
            format!("{{{}}}", fields.join(", "))
        })
    })
}

/// The texts of values inside a list, a struct or a map. One that could be misread there is quoted.
fn element_texts(values: &ArrayRef) -> Result<Vec<String>> {
    let needs_quotes = |text: &str| {
        text.is_empty()
            || text.trim_ascii() != text
            || text.eq_ignore_ascii_case("null")
            || text.contains(['"', '\'', '(', ')', ',', ':', '=', '[', ']', '{', '}'])
    };
    let texts = convert(values, &DataType::Utf8)?;
    let texts = texts.as_string::<i32>().iter().map(|text| match text {
        None => "NULL".into(),
        Some(text) if !values.data_type().is_nested() && needs_quotes(text) => quote(text),
        Some(text) => text.into(),
    });
    Ok(texts.collect())
}

fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\\', r"\\").replace('\'', r"\'"))
}

/// The shortest digits that parse back to the same float. Values below 0.0001 or from 1e+16 on get an exponent.
fn float_text(value: impl Debug) -> String {
    let text = format!("{value:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

fn from_text(texts: &StringArray, to: &DataType) -> Result<ArrayRef> {
    fn each<T: ArrowPrimitiveType>(
        texts: &StringArray,
        to: &DataType,
        parse: impl Fn(&str) -> Option<T::Native>,
    ) -> ArrayRef {
        let values: PrimitiveArray<T> = texts.iter().map(|text| parse(text?.trim_ascii())).collect();
        Arc::new(values.with_data_type(to.clone()))
    }
    Ok(match to {
        DataType::Boolean => {
            Arc::new(texts.iter().map(|text| parse_boolean(text?.trim_ascii())).collect::<BooleanArray>())
        }
        DataType::Float32 => each::<Float32Type>(texts, to, |text| text.parse().ok()),
        DataType::Float64 => each::<Float64Type>(texts, to, |text| text.parse().ok()),
        DataType::Date32 => each::<Date32Type>(texts, to, parse_date),
        DataType::Timestamp(..) => each::<TimestampMicrosecondType>(texts, to, parse_timestamp),
        DataType::Decimal128(precision, scale) => {
            each::<Decimal128Type>(texts, to, |text| parse_decimal(text, *precision, *scale))
        }
        DataType::Decimal256(precision, scale) => {
            each::<Decimal256Type>(texts, to, |text| parse_decimal(text, *precision, *scale))
        }
        _ if to.is_integer() => {
            arrow::compute::cast(&each::<Int64Type>(texts, &DataType::Int64, |text| text.parse().ok()), to)?
        }
        _ => arrow::compute::cast(texts, to)?,
    })
}

fn parse_boolean(text: &str) -> Option<bool> {
    let is_one_of = |words: [&str; 5]| words.iter().any(|word| text.eq_ignore_ascii_case(word));
    let is_true = is_one_of(["true", "t", "yes", "y", "1"]);
    (is_true || is_one_of(["false", "f", "no", "n", "0"])).then_some(is_true)
}

/// Parses a decimal into its unscaled value. A half is rounded away from zero.
pub(crate) fn parse_decimal<T: ArrowNativeTypeOp>(text: &str, precision: u8, scale: i8) -> Option<T> {
    let (number, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let unsigned = number.strip_prefix(['+', '-']).unwrap_or(number);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let digits = || whole.bytes().chain(fraction.bytes());
    if digits().next().is_none() || !digits().all(|digit| digit.is_ascii_digit()) {
        return None;
    }
    let kept = whole.len() as i64 + i64::from(exponent.parse::<i16>().ok()?) + i64::from(scale);
    let Ok(kept) = usize::try_from(kept) else { return Some(T::ZERO) };
    let (ten, mut padded) =
        (T::usize_as(10), digits().map(|digit| usize::from(digit - b'0')).chain(std::iter::repeat(0)));
    let append = |value: T, digit| value.mul_checked(ten).ok()?.add_checked(T::usize_as(digit)).ok();
    let value = padded.by_ref().take(kept).try_fold(T::ZERO, append)?;
    let value = value.add_checked(T::usize_as((padded.next()? >= 5).into())).ok()?;
    let fits = value.is_lt(ten.pow_checked(precision.into()).ok()?);
    fits.then_some(if number.starts_with('-') { value.neg_wrapping() } else { value })
}
