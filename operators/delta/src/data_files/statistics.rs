//! A data file's statistics in the log: building them from the Parquet footer, and parsing them.
//!
//! A bound is written only if every reader parses it to a value that is safe for data skipping. In doubt it is left
//! out, which may cost a reader time but never a row.

use std::collections::BTreeMap;

use arrow::array::{ArrayRef, StringArray};
use arrow::datatypes::{DataType, Decimal128Type, DecimalType, FieldRef};
use chrono::DateTime;
use differential_deltalake_core::row::partition::{MICROS_A_DAY, PRINTABLE_DAYS};
use differential_deltalake_core::row::schema::same_name;
use differential_deltalake_core::row::table_spec::TableSpec;
use differential_deltalake_core::row::text;
use differential_deltalake_core::row::variant::is_variant;
use parquet::file::metadata::ParquetMetaData;
use parquet::file::statistics::{Statistics, ValueStatistics};
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

/// Readers that parse a decimal bound as a double keep this many digits.
const EXACT_DIGITS: usize = 15;

#[derive(Clone, PartialEq, PartialOrd)]
enum Bound {
    Integer(i128),
    Float(f64),
    Text(String),
}

/// A column's minimum, maximum or null count.
#[derive(Serialize)]
#[serde(untagged)]
enum Statistic<'a> {
    Text(String),
    /// A decimal keeps its digits, because it never passes through a double.
    Number(Box<RawValue>),
    Struct(ByColumn<'a>),
}

/// One statistic of each column, in the order of the columns.
#[derive(Default)]
struct ByColumn<'a>(Vec<(&'a str, Statistic<'a>)>);

impl Serialize for ByColumn<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, statistic)| (name, statistic)))
    }
}

/// The statistics of a file with the schema `fields`, as JSON. Only the table's first leaf columns and its
/// clustering columns get any.
pub fn collect(fields: &[FieldRef], footer: &ParquetMetaData, table: &TableSpec) -> String {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct FileStatistics<'a> {
        num_records: i64,
        min_values: ByColumn<'a>,
        max_values: ByColumn<'a>,
        null_count: ByColumn<'a>,
    }
    let required: Vec<_> = table.cluster_columns.iter().map(Vec::as_slice).collect();
    let [min_values, max_values, null_count] =
        of_fields(fields, footer, &mut 0, &mut { table.stats_columns }, &required);
    to_json(&FileStatistics { num_records: footer.file_metadata().num_rows(), min_values, max_values, null_count })
}

/// The minimums, maximums and null counts of the next `columns` leaves of `fields`, and of the `required` ones.
fn of_fields<'a>(
    fields: &'a [FieldRef],
    footer: &ParquetMetaData,
    leaf: &mut usize,
    columns: &mut usize,
    required: &[&[String]],
) -> [ByColumn<'a>; 3] {
    let mut all: [ByColumn; 3] = Default::default();
    for field in fields {
        let required = required.iter().filter_map(|path| path.split_first());
        let required: Vec<_> =
            required.filter(|(name, _)| same_name(name, field.name())).map(|(_, rest)| rest).collect();
        let values = match field.data_type() {
            variant if is_variant(variant) => {
                let [.., nulls] =
                    (*columns > 0).then(|| of_leaf(&DataType::Binary, footer, *leaf)).flatten().unwrap_or_default();
                (*leaf, *columns) = (*leaf + leaves(variant), columns.saturating_sub(1));
                [None, None, nulls]
            }
            DataType::Struct(fields) => of_fields(fields, footer, leaf, columns, &required)
                .map(|children| (!children.0.is_empty()).then_some(Statistic::Struct(children))),
            other => {
                let values = ((*columns > 0 || !required.is_empty()) && !other.is_nested())
                    .then(|| of_leaf(other, footer, *leaf));
                *leaf += leaves(other);
                *columns = columns.saturating_sub(1);
                values.flatten().unwrap_or_default()
            }
        };
        for (by_column, value) in all.iter_mut().zip(values) {
            by_column.0.extend(value.map(|value| (field.name().as_str(), value)));
        }
    }
    all
}

/// How many columns a field counts as towards `delta.dataSkippingNumIndexedCols`.
pub fn columns_in(field: &arrow::datatypes::Field) -> usize {
    match field.data_type() {
        DataType::Struct(fields) if !is_variant(field.data_type()) => {
            fields.iter().map(|field| columns_in(field)).sum()
        }
        _ => 1,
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
fn of_leaf(data_type: &DataType, footer: &ParquetMetaData, leaf: usize) -> Option<[Option<Statistic<'static>>; 3]> {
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
    let texts = range.and_then(|(min, max)| logged(min, data_type, false).zip(logged(max, data_type, true)));
    let (min, max) = texts.unzip();
    Some([min, max, number(nulls)])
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

/// A bound as the log spells it. `None` if some reader could misread it.
fn logged(bound: Bound, data_type: &DataType, is_upper: bool) -> Option<Statistic<'static>> {
    let time = |millis: i64, format: &str| {
        let printable = PRINTABLE_DAYS.contains(&millis.div_euclid(MICROS_A_DAY / 1000));
        DateTime::from_timestamp_millis(millis)
            .filter(|_| printable)
            .map(|time| Statistic::Text(time.format(format).to_string()))
    };
    match (bound, data_type) {
        (Bound::Text(text), DataType::Utf8) => Some(Statistic::Text(text)),
        (Bound::Float(value), _) => serde_json::Number::from_f64(value).and_then(number),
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
                .then(|| number(Decimal128Type::format_decimal(value, *precision, *scale)))?
        }
        (Bound::Integer(value), _) => number(value),
        (Bound::Text(_), _) => None,
    }
}

fn number(digits: impl ToString) -> Option<Statistic<'static>> {
    RawValue::from_string(digits.to_string()).ok().map(Statistic::Number)
}

fn to_json(statistics: &impl Serialize) -> String {
    serde_json::to_string(statistics).expect("all keys are strings")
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
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Widened {
        num_records: u64,
        #[serde(flatten)]
        others: BTreeMap<String, Box<RawValue>>,
        tight_bounds: bool,
    }
    let mut others = parse(stats);
    others.retain(|name, _| name != "numRecords" && name != "tightBounds");
    to_json(&Widened { num_records: rows, others, tight_bounds: false })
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
