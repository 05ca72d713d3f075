//! Strict parsing of text into stored types. A value is read exactly, or not at all.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, PrimitiveBuilder, StringArray, StringBuilder};
use arrow::compute::kernels::cast_utils::string_to_datetime;
use arrow::datatypes::*;
use chrono::{DateTime, NaiveDate, NaiveDateTime, Utc};

/// Why a text is not a value of a type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConversionError {
    Invalid,
    /// A timestamp that is finer than a microsecond.
    TooFine,
}

/// Parses every value, or gives the first row that is unfit. `truncate` lets fine timestamps round down.
pub fn parse(texts: &StringArray, target: &DataType, truncate: bool) -> Result<ArrayRef, (usize, ConversionError)> {
    if *target == DataType::Utf8 {
        return Ok(Arc::new(texts.clone()));
    }
    let mut first = None;
    let parsed = parse_each(texts.iter(), target, truncate, &mut |row, _, unfit| _ = first.get_or_insert((row, unfit)));
    first.map_or(Ok(parsed), Err)
}

/// Receives the index, text and cause of each row that cannot be parsed.
type UnfitReporter<'a> = &'a mut dyn FnMut(usize, &str, ConversionError);

/// As [`parse`], but it reports each unfit value and makes it null.
pub fn parse_each(
    texts: impl Iterator<Item = Option<impl AsRef<str>>>,
    target: &DataType,
    truncate: bool,
    report: UnfitReporter,
) -> ArrayRef {
    fn valid<T>(parse: impl Fn(&str) -> Option<T>) -> impl Fn(&str) -> Result<T, ConversionError> {
        move |text| parse(text).ok_or(ConversionError::Invalid)
    }
    match target {
        DataType::Utf8 => {
            let mut strings = StringBuilder::with_capacity(texts.size_hint().0, 8 * texts.size_hint().0);
            for text in texts {
                strings.append_option(text);
            }
            Arc::new(strings.finish())
        }
        DataType::Boolean => Arc::new(each(texts, valid(boolean), report).collect::<BooleanArray>()),
        DataType::Int8 => primitives::<Int8Type>(target, each(texts, valid(|text| text.parse().ok()), report)),
        DataType::Int16 => primitives::<Int16Type>(target, each(texts, valid(|text| text.parse().ok()), report)),
        DataType::Int32 => primitives::<Int32Type>(target, each(texts, valid(|text| text.parse().ok()), report)),
        DataType::Int64 => primitives::<Int64Type>(target, each(texts, valid(|text| text.parse().ok()), report)),
        DataType::Float32 => primitives::<Float32Type>(target, each(texts, valid(float), report)),
        DataType::Float64 => primitives::<Float64Type>(target, each(texts, valid(float), report)),
        DataType::Date32 => primitives::<Date32Type>(target, each(texts, valid(date), report)),
        DataType::Decimal128(precision, scale) => {
            primitives::<Decimal128Type>(target, each(texts, valid(|text| decimal(text, *precision, *scale)), report))
        }
        DataType::Timestamp(_, zone) => {
            let micros = |text: &str| {
                let instant =
                    instant(text).filter(|_| zone.is_some() || !has_offset(text)).ok_or(ConversionError::Invalid)?;
                let fine = instant.timestamp_subsec_nanos() % 1_000 != 0;
                if fine && !truncate { Err(ConversionError::TooFine) } else { Ok(instant.timestamp_micros()) }
            };
            primitives::<TimestampMicrosecondType>(target, each(texts, micros, report))
        }
        _ => arrow::array::new_null_array(target, each(texts, valid(|_| None::<()>), report).count()),
    }
}

fn each<T>(
    texts: impl Iterator<Item = Option<impl AsRef<str>>>,
    parse: impl Fn(&str) -> Result<T, ConversionError>,
    report: UnfitReporter,
) -> impl Iterator<Item = Option<T>> {
    texts.enumerate().map(move |(row, text)| {
        let text = text?;
        parse(text.as_ref()).map_err(|unfit| report(row, text.as_ref(), unfit)).ok()
    })
}

fn primitives<T: ArrowPrimitiveType>(target: &DataType, values: impl Iterator<Item = Option<T::Native>>) -> ArrayRef {
    let mut builder = PrimitiveBuilder::<T>::with_capacity(values.size_hint().0);
    for value in values {
        builder.append_option(value);
    }
    Arc::new(builder.finish().with_data_type(target.clone()))
}

pub fn boolean(text: &str) -> Option<bool> {
    [("true", true), ("false", false)].into_iter().find(|(word, _)| text.eq_ignore_ascii_case(word)).map(|pair| pair.1)
}

/// A float, unless it is finite and too large for the type.
pub fn float<T: std::str::FromStr + Copy + Into<f64>>(text: &str) -> Option<T> {
    let value: T = text.parse().ok()?;
    (value.into().is_finite() || !text.bytes().any(|byte| byte.is_ascii_digit())).then_some(value)
}

/// Days since 1970 of a `YYYY-MM-DD` date.
pub fn date(text: &str) -> Option<i32> {
    let date = match text.as_bytes() {
        [b'0'..=b'9', _, _, _, b'-', b'0'..=b'9', _, b'-', b'0'..=b'9', _] => {
            let (year, month, day) = (text.get(..4)?, text.get(5..7)?, text.get(8..)?);
            NaiveDate::from_ymd_opt(year.parse().ok()?, month.parse().ok()?, day.parse().ok()?)?
        }
        [b'+' | b'-', ..] => text.parse().ok()?,
        _ => return None,
    };
    Some(Date32Type::from_naive_date(date))
}

/// An ISO 8601 timestamp. One without an offset is taken as UTC.
pub fn instant(text: &str) -> Option<DateTime<Utc>> {
    if text.starts_with(['+', '-']) {
        return text.parse().or_else(|_| text.parse::<NaiveDateTime>().map(|naive| naive.and_utc())).ok();
    }
    // Spreadsheets leave the seconds out.
    if text.len() == 16 { string_to_datetime(&Utc, &format!("{text}:00")) } else { string_to_datetime(&Utc, text) }.ok()
}

/// Whether a timestamp's text has a zone or offset after its time of day.
pub fn has_offset(text: &str) -> bool {
    let time = text.split_once(':').map_or("", |(_, time)| time);
    time.bytes().any(|byte| !matches!(byte, b'0'..=b'9' | b':' | b'.'))
}

/// The unscaled value of a decimal, if it fits without rounding.
pub fn decimal(text: &str, precision: u8, scale: i8) -> Option<i128> {
    let (number, exponent) = match text.split_once(['e', 'E']) {
        Some((number, exponent)) => (number, i64::from(exponent.parse::<i32>().ok()?)),
        None => (text, 0),
    };
    let unsigned = number.strip_prefix(['-', '+']).unwrap_or(number);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let digits = || whole.bytes().chain(fraction.bytes());
    if digits().next().is_none() || !digits().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let zeros = digits().rev().take_while(|byte| *byte == b'0').count();
    let mut significant = digits().take(whole.len() + fraction.len() - zeros);
    let value = significant.try_fold(0i128, |sum, byte| sum.checked_mul(10)?.checked_add(i128::from(byte - b'0')))?;
    if value == 0 {
        return Some(0);
    }
    let shift = u32::try_from(exponent + i64::from(scale) + zeros as i64 - fraction.len() as i64).ok()?;
    let value = value.checked_mul(10i128.checked_pow(shift)?).filter(|value| *value < 10i128.pow(precision.into()))?;
    Some(if number.starts_with('-') { -value } else { value })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn decimals_are_exact_or_refused() {
        for (text, value) in [("1.5", 150), ("-0.01", -1), ("1.500", 150), ("1e2", 10000), ("0.000", 0), (".5", 50)] {
            assert_eq!(decimal(text, 5, 2), Some(value), "{text}");
        }
        for text in ["1.005", "1000", "", "-", ".", "1,5", "1e", "1e-3", "--1", "1e999999999"] {
            assert_eq!(decimal(text, 5, 2), None, "{text}");
        }
        assert_eq!(decimal(&"9".repeat(38), 38, 0), Some(10i128.pow(38) - 1));
    }

    #[test]
    fn a_float_that_overflows_is_refused() {
        assert_eq!(float::<f32>("1e39"), None);
        assert_eq!(float::<f64>("-inf"), Some(f64::NEG_INFINITY));
    }

    #[test]
    fn a_local_timestamp_takes_no_offset() {
        let texts = StringArray::from(vec!["2024-01-02 03:04:05", "2024-01-02T03:04:05+01:00"]);
        assert_eq!(parse(&texts, &crate::row::schema::TIMESTAMP_NTZ, false).err(), Some((1, ConversionError::Invalid)));
    }
}
