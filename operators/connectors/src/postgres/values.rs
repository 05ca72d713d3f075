//! Reads the text of PostgreSQL's values into Arrow columns. `COPY` and the stream of changes both send that text.

use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{NullBuffer, OffsetBuffer};
use arrow::datatypes::{DataType, Date32Type, FieldRef};
use chrono::NaiveDate;
use differential_deltalake_core::row::schema::{TIMESTAMP_NTZ, list_of, timestamp};
use differential_deltalake_core::row::text;

const DAY: i64 = 86_400_000_000;

/// The days of 0001-01-01 and 9999-12-31, which stand for the two infinities.
const FIRST_DAY: i32 = -719_162;
const LAST_DAY: i32 = 2_932_896;

/// The stored type for a built-in type's id and modifier, inside `dimensions` arrays. Any other is stored as its text.
pub fn data_type(id: u32, modifier: i32, dimensions: u32) -> DataType {
    let (precision, scale) = (modifier.saturating_sub(4) >> 16, modifier.saturating_sub(4) & 0xffff);
    let own = match id {
        16 => DataType::Boolean,
        17 => DataType::Binary,
        21 => DataType::Int16,
        23 => DataType::Int32,
        20 | 26 => DataType::Int64,
        700 => DataType::Float32,
        701 => DataType::Float64,
        1082 => DataType::Date32,
        1114 => TIMESTAMP_NTZ,
        1184 => timestamp(),
        1700 if (1..=38).contains(&precision) && scale <= precision => {
            DataType::Decimal128(precision as u8, scale as i8)
        }
        _ => DataType::Utf8,
    };
    match dimensions {
        0 => own,
        1 => list_of(own, true),
        _ => DataType::Utf8,
    }
}

pub enum ColumnBuilder {
    Boolean(BooleanBuilder),
    Short(Int16Builder),
    Integer(Int32Builder),
    Long(Int64Builder),
    Float(Float32Builder),
    Double(Float64Builder),
    Decimal(Decimal128Builder, u8, i8),
    /// These two also say whether they take the infinities.
    Date(Date32Builder, bool),
    Timestamp(TimestampMicrosecondBuilder, bool),
    /// It is checked to be UTF-8 when it is finished.
    Text(BinaryBuilder),
    Binary(BinaryBuilder),
    /// The items' field and values, and each list's length.
    List(FieldRef, Box<ColumnBuilder>, Vec<Option<usize>>),
}

impl ColumnBuilder {
    /// A key takes no infinity, since it could not be told from the day that stands for it.
    pub fn new(data_type: &DataType, is_key: bool) -> Self {
        match data_type {
            DataType::Boolean => Self::Boolean(Default::default()),
            DataType::Int16 => Self::Short(Default::default()),
            DataType::Int32 => Self::Integer(Default::default()),
            DataType::Int64 => Self::Long(Default::default()),
            DataType::Float32 => Self::Float(Default::default()),
            DataType::Float64 => Self::Double(Default::default()),
            DataType::Decimal128(precision, scale) => {
                Self::Decimal(Decimal128Builder::new().with_data_type(data_type.clone()), *precision, *scale)
            }
            DataType::Date32 => Self::Date(Default::default(), !is_key),
            DataType::Timestamp(..) => {
                Self::Timestamp(TimestampMicrosecondBuilder::new().with_data_type(data_type.clone()), !is_key)
            }
            DataType::Binary => Self::Binary(Default::default()),
            DataType::List(item) => Self::List(item.clone(), Self::new(item.data_type(), is_key).into(), Vec::new()),
            _ => Self::Text(Default::default()),
        }
    }

    /// Adds a value. `None` if the column's type cannot hold it, after which the builder is useless.
    #[inline]
    pub fn push(&mut self, value: Option<&[u8]>) -> Option<()> {
        #[inline]
        fn parsed<T>(value: Option<&[u8]>, parse: impl FnOnce(&[u8]) -> Option<T>) -> Option<Option<T>> {
            value.map_or(Some(None), |bytes| parse(bytes).map(Some))
        }
        match self {
            Self::Boolean(own) => own.append_option(value.map(|bytes| bytes == b"t")),
            Self::Short(own) => own.append_option(parsed(value, |bytes| integer(bytes)?.try_into().ok())?),
            Self::Integer(own) => own.append_option(parsed(value, |bytes| integer(bytes)?.try_into().ok())?),
            Self::Long(own) => own.append_option(parsed(value, integer)?),
            Self::Float(own) => own.append_option(parsed(value, |bytes| str::from_utf8(bytes).ok()?.parse().ok())?),
            Self::Double(own) => own.append_option(parsed(value, |bytes| str::from_utf8(bytes).ok()?.parse().ok())?),
            Self::Decimal(own, precision, scale) => own
                .append_option(parsed(value, |bytes| text::decimal(str::from_utf8(bytes).ok()?, *precision, *scale))?),
            Self::Date(own, takes_infinity) => own.append_option(parsed(value, |bytes| {
                instant(bytes, *takes_infinity)?.div_euclid(DAY).try_into().ok()
            })?),
            Self::Timestamp(own, takes_infinity) => {
                own.append_option(parsed(value, |bytes| instant(bytes, *takes_infinity))?)
            }
            Self::Text(own) => own.append_option(value),
            Self::Binary(own) => own.append_option(parsed(value, hexadecimal)?),
            Self::List(_, items, lengths) => lengths.push(parsed(value, |bytes| push_items(bytes, items))?),
        }
        Some(())
    }

    /// Takes the values so far. `None` if a text is not UTF-8.
    pub fn finish(&mut self) -> Option<ArrayRef> {
        Some(match self {
            Self::Boolean(own) => Arc::new(own.finish()),
            Self::Short(own) => Arc::new(own.finish()),
            Self::Integer(own) => Arc::new(own.finish()),
            Self::Long(own) => Arc::new(own.finish()),
            Self::Float(own) => Arc::new(own.finish()),
            Self::Double(own) => Arc::new(own.finish()),
            Self::Decimal(own, ..) => Arc::new(own.finish()),
            Self::Date(own, _) => Arc::new(own.finish()),
            Self::Timestamp(own, _) => Arc::new(own.finish()),
            Self::Text(own) => Arc::new(StringArray::try_from_binary(own.finish()).ok()?),
            Self::Binary(own) => Arc::new(own.finish()),
            Self::List(field, items, lengths) => {
                let nulls: NullBuffer = lengths.iter().map(Option::is_some).collect();
                let offsets = OffsetBuffer::from_lengths(lengths.drain(..).map(Option::unwrap_or_default));
                Arc::new(ListArray::try_new(field.clone(), offsets, items.finish()?, Some(nulls)).ok()?)
            }
        })
    }
}

#[inline]
fn integer(bytes: &[u8]) -> Option<i64> {
    let digits = bytes.strip_prefix(b"-").unwrap_or(bytes);
    // The lowest number has no positive twin, so the sum is built negative.
    let add =
        |sum: i64, byte: &u8| sum.checked_mul(10)?.checked_sub(byte.is_ascii_digit().then(|| byte - b'0')?.into());
    let negative = digits.iter().try_fold(0, add).filter(|_| !digits.is_empty())?;
    if digits.len() < bytes.len() { Some(negative) } else { negative.checked_neg() }
}

fn hexadecimal(bytes: &[u8]) -> Option<Vec<u8>> {
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    bytes
        .strip_prefix(b"\\x")?
        .chunks(2)
        .map(|pair| Some((digit(pair.first()?)? * 16 + digit(pair.get(1)?)?) as u8))
        .collect()
}

/// Microseconds since 1970 of a date, or of a timestamp in UTC.
fn instant(bytes: &[u8], takes_infinity: bool) -> Option<i64> {
    match bytes {
        b"infinity" if takes_infinity => return Some((i64::from(LAST_DAY) + 1) * DAY - 1),
        b"-infinity" if takes_infinity => return Some(i64::from(FIRST_DAY) * DAY),
        _ => {}
    }
    let (own, is_before_christ) = bytes.strip_suffix(b" BC").map_or((bytes, false), |own| (own, true));
    let mut parts = own.strip_suffix(b"+00").unwrap_or(own).split(|byte| b"- :.".contains(byte));
    let mut number = || parts.next().map_or(Some(0), |part| u16::try_from(integer(part)?).ok().map(u32::from));
    let (year, month, day) = (number()? as i32, number()?, number()?);
    let date = NaiveDate::from_ymd_opt(if is_before_christ { 1 - year } else { year }, month, day)?;
    let seconds = i64::from(number()? * 3600 + number()? * 60 + number()?);
    let fraction = |digits: &[u8]| 10i64.pow(6usize.checked_sub(digits.len())? as u32).checked_mul(integer(digits)?);
    let micros = parts.next().map_or(Some(0), fraction)?;
    Some(i64::from(Date32Type::from_naive_date(date)) * DAY + seconds * 1_000_000 + micros)
}

/// Adds the items of an array such as `{1,NULL,"a \"b"}`, and returns their number. Its lower bound is dropped.
fn push_items(bytes: &[u8], items: &mut ColumnBuilder) -> Option<usize> {
    let mut rest = bytes[memchr::memchr(b'{', bytes)? + 1..].strip_suffix(b"}")?;
    let (mut count, mut item) = (0, Vec::new());
    while !rest.is_empty() {
        if let Some(quoted) = rest.strip_prefix(b"\"") {
            let mut letters = quoted.iter();
            item.clear();
            while let Some(byte) = Some(letters.next()?).filter(|byte| **byte != b'"') {
                item.push(*if *byte == b'\\' { letters.next()? } else { byte });
            }
            items.push(Some(&item))?;
            rest = letters.as_slice();
        } else {
            let plain = rest.split_off(..memchr::memchr(b',', rest).unwrap_or(rest.len()))?;
            items.push(Some(Some(plain).filter(|own| !own.starts_with(b"{"))?).filter(|own| own != b"NULL"))?;
        }
        (rest, count) = (rest.strip_prefix(b",").unwrap_or(rest), count + 1);
    }
    Some(count)
}

#[cfg(test)]
mod tests {
    use arrow::util::display::array_value_to_string;
    use rand::prelude::*;

    use super::*;

    const SAMPLES: [(u32, u32, &str, Option<&str>); 11] = [
        (20, 0, "-9223372036854775808", Some("-9223372036854775808")),
        (21, 0, "32768", None),
        (17, 0, "\\x00ff", Some("00ff")),
        (701, 0, "-Infinity", Some("-inf")),
        (1082, 0, "0044-03-15 BC", Some("-0043-03-15")),
        (1082, 0, "infinity", Some("9999-12-31")),
        (1114, 0, "1969-12-31 23:59:59.25", Some("1969-12-31T23:59:59.250")),
        (1184, 0, "2024-02-29 01:02:03.000004+00", Some("2024-02-29T01:02:03.000004Z")),
        (25, 1, r#"{a,NULL,"NULL","","b \"\\,"}"#, Some(r#"[a, , NULL, , b "\,]"#)),
        (23, 1, "[0:1]={1,2}", Some("[1, 2]")),
        (25, 1, "{{a},{b}}", None),
    ];

    fn read(id: u32, dimensions: u32, text: &[u8]) -> Option<ArrayRef> {
        let mut builder = ColumnBuilder::new(&data_type(id, -1, dimensions), false);
        builder.push(Some(text))?;
        builder.finish()
    }

    #[test]
    fn a_value_is_read_exactly_or_not_at_all() {
        for (id, dimensions, text, expected) in SAMPLES {
            let shown = read(id, dimensions, text.as_bytes()).map(|own| array_value_to_string(&own, 0).unwrap());
            assert_eq!(shown.as_deref(), expected, "{text}");
        }
    }

    #[test]
    fn damaged_text_gives_one_value_or_none() {
        let random = &mut StdRng::seed_from_u64(0);
        for (id, dimensions, text, _) in SAMPLES.into_iter().cycle().take(100_000) {
            let mut bytes = text.as_bytes().to_vec();
            for _ in 0..random.random_range(1..4) {
                let at = random.random_range(0..=bytes.len());
                let removed = at..bytes.len().min(at + random.random_range(0..3));
                bytes.splice(removed, b"099-:. {}\",\\\xff".choose(random).copied());
            }
            assert!(read(id, dimensions, &bytes).is_none_or(|column| column.len() == 1));
        }
    }
}
