//! Rebases dates and timestamps from Spark's legacy calendar to the proleptic Gregorian one.
//!
//! Spark 2, and later ones in the rebase mode LEGACY, count days by the Julian calendar before October 1582, and give
//! a zone its present standard offset before 1900. A file's footer says so, and Spark converts as it reads. So do we.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::timezone::Tz;
use arrow::array::{Array, ArrayData, ArrayRef, AsArray, RecordBatch, make_array};
use arrow::datatypes::{DataType, Date32Type, TimeUnit, TimestampMicrosecondType, TimestampMillisecondType};
use arrow::error::ArrowError;
use chrono::{DateTime, NaiveDate, Offset, TimeZone};
use parquet::basic::Type;
use parquet::file::metadata::FileMetaData;

use super::partition::MICROS_A_DAY;

const VERSION: &str = "org.apache.spark.version";

/// The footer entry that tells Spark 3 that a file's old dates are proleptic Gregorian. Without it, Spark refuses them.
pub const PROLEPTIC_MARK: (&str, &str) = (VERSION, "3.5.0");

/// 15 October 1582, in days since 1970.
const FIRST_GREGORIAN_DAY: i64 = -141_427;

/// 1 January 1900, in microseconds since 1970.
const YEAR_1900: i64 = -25_567 * MICROS_A_DAY;

/// The columns of a file that are in the legacy calendar.
pub struct LegacyCalendar {
    /// For each top-level column, whether each of its leaves is in the legacy calendar.
    columns: HashMap<String, Vec<bool>>,
    /// The writer's time zone, which Spark records from version 3.2 on.
    zone: Option<Tz>,
}

impl LegacyCalendar {
    /// `None` for a file in the proleptic Gregorian calendar.
    pub fn of(file: &FileMetaData) -> Option<Self> {
        let entry = |key: &str| file.key_value_metadata()?.iter().find(|entry| entry.key == key);
        let version = entry(VERSION)?.value.as_deref()?;
        let others = version < "3.0.0" || entry("org.apache.spark.legacyDateTime").is_some();
        let int96 = version < "3.1.0" || entry("org.apache.spark.legacyINT96").is_some();
        if !others && !int96 {
            return None;
        }
        let (schema, mut columns) = (file.schema_descr(), HashMap::<_, Vec<_>>::new());
        for (at, leaf) in schema.columns().iter().enumerate() {
            let is_legacy = if leaf.physical_type() == Type::INT96 { int96 } else { others };
            columns.entry(schema.get_column_root(at).name().to_owned()).or_default().push(is_legacy);
        }
        let zone = entry("org.apache.spark.timeZone").and_then(|zone| parse_zone(zone.value.as_deref()?));
        Some(Self { columns, zone })
    }

    /// Converts whole top-level columns of the file. A file that names no zone is read as UTC. With `exact`, a value
    /// that depends on the missing zone is an error instead.
    pub fn convert(&self, batch: &RecordBatch, exact: bool) -> Result<RecordBatch, ArrowError> {
        let mut columns = Vec::new();
        for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
            let mut leaves = self.columns.get(field.name()).into_iter().flatten().copied();
            columns.push(make_array(self.convert_leaves(column.to_data(), &mut leaves, exact)?));
        }
        if columns.is_empty() { Ok(batch.clone()) } else { RecordBatch::try_new(batch.schema(), columns) }
    }

    fn convert_leaves(
        &self,
        data: ArrayData,
        leaves: &mut dyn Iterator<Item = bool>,
        exact: bool,
    ) -> Result<ArrayData, ArrowError> {
        if !data.child_data().is_empty() {
            let children = data.child_data().iter().map(|child| self.convert_leaves(child.clone(), leaves, exact));
            let children = children.collect::<Result<_, _>>()?;
            return data.into_builder().child_data(children).build();
        } else if leaves.next() != Some(true) {
            return Ok(data);
        }
        let instant = |micros: i64| match self.zone {
            _ if micros >= YEAR_1900 => Ok(micros),
            None if exact => Err(ArrowError::CastError(
                "it has a timestamp from before 1900 in Spark's legacy calendar, and does not say in which time zone"
                    .into(),
            )),
            zone => Ok(gregorian_instant(micros, zone).unwrap_or(micros)),
        };
        let array = make_array(data);
        let converted: ArrayRef = match array.data_type() {
            DataType::Date32 => {
                let days = array.as_primitive::<Date32Type>();
                Arc::new(days.unary::<_, Date32Type>(|day| gregorian_day(day.into()) as i32))
            }
            zoned @ DataType::Timestamp(TimeUnit::Microsecond, Some(_)) => {
                let micros = array.as_primitive::<TimestampMicrosecondType>();
                Arc::new(micros.try_unary::<_, TimestampMicrosecondType, _>(instant)?.with_data_type(zoned.clone()))
            }
            zoned @ DataType::Timestamp(TimeUnit::Millisecond, Some(_)) => {
                let millis = array.as_primitive::<TimestampMillisecondType>();
                let instant =
                    |millis: i64| millis.checked_mul(1000).map_or(Ok(millis), |micros| Ok(instant(micros)? / 1000));
                let millis = millis.try_unary::<_, TimestampMillisecondType, ArrowError>(instant)?;
                Arc::new(millis.with_data_type(zoned.clone()))
            }
            _ => array,
        };
        Ok(converted.to_data())
    }
}

/// A zone as Java names it.
fn parse_zone(name: &str) -> Option<Tz> {
    let offset = name.strip_prefix("GMT").or(name.strip_prefix("UTC")).filter(|rest| rest.starts_with(['+', '-']));
    offset.unwrap_or(if name == "Z" { "UTC" } else { name }).parse().ok()
}

/// The Gregorian day with the same year, month and day. A 29 February that the Gregorian calendar lacks becomes 1
/// March.
fn gregorian_day(day: i64) -> i64 {
    if day >= FIRST_GREGORIAN_DAY {
        return day;
    }
    // Years are counted from 1 March, so that a leap day is the last of each four years' 1,461 days.
    const MARCH_OF_YEAR_0: i64 = -719_470;
    let since = day - MARCH_OF_YEAR_0;
    let year = (4 * since + 3).div_euclid(1461);
    let in_year = since - (1461 * year).div_euclid(4);
    let march = NaiveDate::from_ymd_opt(year as i32, 3, 1);
    march.map_or(day, |march| i64::from(Date32Type::from_naive_date(march)) + in_year)
}

/// The instant that has the same date and time of day in the zone. `None` is UTC.
fn gregorian_instant(micros: i64, zone: Option<Tz>) -> Option<i64> {
    let offset_in = |zone: Tz, month| {
        let time = NaiveDate::from_ymd_opt(2025, month, 1)?.and_hms_opt(0, 0, 0)?;
        Some(i64::from(zone.offset_from_utc_datetime(&time).fix().local_minus_utc()))
    };
    // The standard offset is that of winter, in either hemisphere.
    let standard = zone.map_or(Some(0), |zone| offset_in(zone, 1).min(offset_in(zone, 7)))?;
    let local = micros.checked_add(standard * 1_000_000)?;
    let day = gregorian_day(local.div_euclid(MICROS_A_DAY));
    let local = day.checked_mul(MICROS_A_DAY)?.checked_add(local.rem_euclid(MICROS_A_DAY))?;
    let Some(zone) = zone else { return Some(local) };
    let local = DateTime::from_timestamp_micros(local)?.naive_utc();
    Some(zone.from_local_datetime(&local).earliest()?.timestamp_micros())
}

#[cfg(test)]
mod tests {
    use chrono::Datelike;

    use super::*;

    #[test]
    fn each_julian_day_keeps_its_name() {
        // Counts back from 4 October 1582, the last Julian day.
        let (mut year, mut month, mut day) = (1582, 10, 4);
        for number in (-800_000..FIRST_GREGORIAN_DAY).rev() {
            let converted = Date32Type::to_naive_date_opt(gregorian_day(number) as i32).unwrap();
            let exists = NaiveDate::from_ymd_opt(year, month, day).is_some();
            let expected = if exists { (year, month, day) } else { (year, 3, 1) };
            assert_eq!((converted.year(), converted.month(), converted.day()), expected);
            day -= 1;
            if day == 0 {
                (year, month) = if month == 1 { (year - 1, 12) } else { (year, month - 1) };
                day = [31, 28 + u32::from(year % 4 == 0), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month as usize - 1];
            }
        }
        assert_eq!(gregorian_day(FIRST_GREGORIAN_DAY), FIRST_GREGORIAN_DAY);
    }

    #[test]
    fn an_old_instant_keeps_its_time_of_day_in_its_zone() {
        // Los Angeles is 8 hours behind today, and was 7:52:58 behind until 1883.
        let noon = NaiveDate::from_ymd_opt(1800, 6, 1).unwrap().and_hms_opt(12, 0, 0).unwrap().and_utc();
        let [stored, expected] =
            [8 * 3600, 7 * 3600 + 52 * 60 + 58].map(|behind| noon.timestamp_micros() + behind * 1_000_000);
        assert_eq!(gregorian_instant(stored, parse_zone("America/Los_Angeles")), Some(expected));
        assert_eq!(gregorian_instant(stored, parse_zone("GMT-08:00")), Some(stored));
    }
}
