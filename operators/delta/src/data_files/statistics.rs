//! A data file's statistics in the log: building them from the Parquet footer, and parsing them.
//!
//! A bound is written only if every reader parses it to a value that is safe for data skipping. In doubt it is left
//! out, which may cost a reader time but never a row.

use std::collections::BTreeMap;

use arrow::array::{ArrayRef, StringArray};
use arrow::datatypes::{DataType, Decimal128Type, DecimalType, Fields};
use chrono::DateTime;
use differential_deltalake_core::row::partition::{MICROS_A_DAY, PRINTABLE_DAYS};
use differential_deltalake_core::row::text;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::statistics::{Statistics, ValueStatistics};
use serde_json::value::RawValue;

/// Readers that parse a decimal bound as a double keep this many digits.
const EXACT_DIGITS: usize = 15;

#[derive(Clone, PartialEq, PartialOrd)]
enum Bound {
    Integer(i128),
    Float(f64),
    Text(String),
}

/// The members of `minValues`, `maxValues` and `nullCount`, as JSON.
type StatisticsMembers = [Vec<String>; 3];

/// The statistics of a file with the schema `fields`, as JSON. Only the first `columns` leaf columns get any.
pub fn collect(fields: &Fields, footer: &ParquetMetaData, mut columns: usize) -> String {
    let [min, max, nulls] = members(fields, footer, &mut 0, &mut columns).map(|members| members.join(","));
    let rows = footer.file_metadata().num_rows();
    format!(r#"{{"numRecords":{rows},"minValues":{{{min}}},"maxValues":{{{max}}},"nullCount":{{{nulls}}}}}"#)
}

fn members(fields: &Fields, footer: &ParquetMetaData, leaf: &mut usize, columns: &mut usize) -> StatisticsMembers {
    let mut all = StatisticsMembers::default();
    for field in fields {
        let values = match field.data_type() {
            DataType::Struct(fields) => members(fields, footer, leaf, columns)
                .map(|members| (!members.is_empty()).then(|| format!("{{{}}}", members.join(",")))),
            other => {
                let values = (*columns > 0 && !other.is_nested()).then(|| of_leaf(other, footer, *leaf));
                *leaf += leaves(other);
                *columns = columns.saturating_sub(1);
                values.flatten().unwrap_or_default()
            }
        };
        for (members, value) in all.iter_mut().zip(values) {
            members.extend(value.map(|value| format!("{}:{value}", quoted(field.name()))));
        }
    }
    all
}

/// How many columns a field counts as towards `delta.dataSkippingNumIndexedCols`.
pub fn columns_in(field: &arrow::datatypes::Field) -> usize {
    if let DataType::Struct(fields) = field.data_type() {
        fields.iter().map(|field| columns_in(field)).sum()
    } else {
        1
    }
}

fn leaves(data_type: &DataType) -> usize {
    match data_type {
        DataType::Struct(fields) => fields.iter().map(|field| leaves(field.data_type())).sum(),
        DataType::List(inner) | DataType::Map(inner, _) => leaves(inner.data_type()),
        _ => 1,
    }
}

/// A leaf column's minimum, maximum and null count. `None` if the footer has none, as for floats that include a NaN.
fn of_leaf(data_type: &DataType, footer: &ParquetMetaData, leaf: usize) -> Option<[Option<String>; 3]> {
    let (mut nulls, mut groups) = (0, Vec::new());
    for group in footer.row_groups() {
        let statistics = group.column(leaf).statistics()?;
        let group_nulls = statistics.null_count_opt()?;
        nulls += group_nulls;
        if group_nulls < group.num_rows() as u64 {
            groups.push(bounds(statistics));
        }
    }
    let widen = |(low, high): (Bound, Bound), (min, max)| {
        (if min < low { min } else { low }, if max > high { max } else { high })
    };
    let range = groups.into_iter().collect::<Option<Vec<_>>>().and_then(|groups| groups.into_iter().reduce(widen));
    let texts = range.and_then(|(min, max)| json(min, data_type, false).zip(json(max, data_type, true)));
    let (min, max) = texts.unzip();
    Some([min, max, Some(nulls.to_string())])
}

fn bounds(statistics: &Statistics) -> Option<(Bound, Bound)> {
    fn both<T>(values: &ValueStatistics<T>, bound: impl Fn(&T) -> Option<Bound>) -> Option<(Bound, Bound)> {
        bound(values.min_opt()?).zip(bound(values.max_opt()?))
    }
    match statistics {
        Statistics::Int32(values) => both(values, |value| Some(Bound::Integer((*value).into()))),
        Statistics::Int64(values) => both(values, |value| Some(Bound::Integer((*value).into()))),
        Statistics::Float(values) => both(values, |value| Some(Bound::Float((*value).into()))),
        Statistics::Double(values) => both(values, |value| Some(Bound::Float(*value))),
        // The Parquet writer has already truncated long strings, and raised the upper bound to compensate.
        Statistics::ByteArray(values) => both(values, |value| Some(Bound::Text(value.as_utf8().ok()?.into()))),
        Statistics::FixedLenByteArray(values) => both(values, |value| {
            let (first, rest) = value.data().split_first()?;
            Some(Bound::Integer(rest.iter().fold((*first as i8).into(), |sum, byte| sum << 8 | i128::from(*byte))))
        }),
        Statistics::Boolean(_) | Statistics::Int96(_) => None,
    }
}

fn json(bound: Bound, data_type: &DataType, is_upper: bool) -> Option<String> {
    let time = |millis: i64, format: &str| {
        let printable = PRINTABLE_DAYS.contains(&millis.div_euclid(MICROS_A_DAY / 1000));
        DateTime::from_timestamp_millis(millis).filter(|_| printable).map(|time| format!("\"{}\"", time.format(format)))
    };
    match (bound, data_type) {
        (Bound::Text(text), DataType::Utf8) => Some(quoted(&text)),
        (Bound::Float(value), _) => serde_json::Number::from_f64(value).map(|number| number.to_string()),
        (Bound::Integer(days), DataType::Date32) => time(days as i64 * (MICROS_A_DAY / 1000), "%Y-%m-%d"),
        // The log keeps milliseconds. Round the upper bound up, because not every reader allows for truncation.
        (Bound::Integer(micros), DataType::Timestamp(_, zone)) => {
            let millis = (micros + if is_upper { 999 } else { 0 }).div_euclid(1000) as i64;
            time(millis, if zone.is_some() { "%Y-%m-%dT%H:%M:%S%.3fZ" } else { "%Y-%m-%dT%H:%M:%S%.3f" })
        }
        (Bound::Integer(value), DataType::Decimal128(precision, scale)) => {
            let digits = value.unsigned_abs().to_string();
            let fraction_zeros = (digits.len() - digits.trim_end_matches('0').len()).min(*scale as usize);
            (digits.len() - fraction_zeros <= EXACT_DIGITS)
                .then(|| Decimal128Type::format_decimal(value, *precision, *scale))
        }
        (Bound::Integer(value), _) => Some(value.to_string()),
        (Bound::Text(_), _) => None,
    }
}

fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// Parses statistics into raw JSON members, so that no number is rounded. Statistics are optional, so malformed ones
/// count as absent.
fn parse(stats: Option<&str>) -> BTreeMap<String, Box<RawValue>> {
    stats.and_then(|stats| serde_json::from_str(stats).ok()).unwrap_or_default()
}

/// The number of rows in a file, if its statistics have it.
pub fn rows(stats: Option<&str>) -> Option<u64> {
    parse(stats).get("numRecords")?.get().parse().ok()
}

/// A file's statistics in the form that a deletion vector requires: `numRecords` counts the deleted rows too, and
/// `tightBounds` is false.
pub fn widened(stats: Option<&str>, rows: u64) -> String {
    let members = parse(stats).into_iter().filter(|(name, _)| name != "numRecords" && name != "tightBounds");
    let members: String = members.map(|(name, value)| format!(",{}:{value}", quoted(&name))).collect();
    format!(r#"{{"numRecords":{rows}{members},"tightBounds":false}}"#)
}

pub type StatisticsObject<'a> = BTreeMap<String, &'a RawValue>;

/// The members of a JSON object. Anything else has none, since statistics that cannot be parsed only prevent skipping.
pub fn object(json: Option<&RawValue>) -> StatisticsObject<'_> {
    json.and_then(|json| serde_json::from_str(json.get()).ok()).unwrap_or_default()
}

/// Parses a bound from the log into an array of one value of the column's type.
pub fn bound(json: &RawValue, data_type: &DataType) -> Option<ArrayRef> {
    let text = serde_json::from_str::<Option<String>>(json.get()).unwrap_or_else(|_| Some(json.get().into()))?;
    text::parse(&StringArray::from(vec![text]), data_type, true).ok()
}

/// Whether a decimal bound has so few digits that it is exact even if its writer held it as a double.
pub fn is_exact(json: &RawValue) -> bool {
    let digits: String = json.get().chars().filter(char::is_ascii_digit).collect();
    digits.trim_start_matches('0').len() < EXACT_DIGITS && !json.get().contains(['e', 'E'])
}
