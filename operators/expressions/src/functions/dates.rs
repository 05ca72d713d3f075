//! Functions of dates and timestamps. All work in microseconds, which reach far beyond the years 1 to 9999.

use std::sync::Arc;

use arrow::array::timezone::Tz;
use arrow::array::{
    ArrayRef, AsArray, Date32Array, Int32Array, PrimitiveArray, StringArray, TimestampMicrosecondArray,
};
use arrow::datatypes::DataType::*;
use arrow::datatypes::*;
use chrono::{Datelike, NaiveDate, NaiveDateTime, Timelike};
use datafusion_common::{DataFusionError, Result, exec_datafusion_err, plan_datafusion_err, plan_err};
use differential_deltalake_core::row::schema::{TIMESTAMP_NTZ, timestamp};

use super::date_patterns::{Notation, Pattern};
use super::{Rule, each_row, exactly, typed};
use crate::calendar::*;
use crate::casts::cast;
use crate::expression::Expression;
use crate::types::{INTERVAL, TIME};

pub const RULES: &[(&str, Rule)] = &[
    ("date_bin", bin),
    ("date_format", |arguments| format(arguments, Notation::Java)),
    ("date_part", part),
    ("date_trunc", truncate),
    ("datepart", part),
    ("datetrunc", truncate),
    ("from_unixtime", from_unix_time),
    ("make_date", make_date),
    ("to_char", |arguments| format(arguments, Notation::Either)),
    ("to_date", to_date),
    ("to_local_time", |arguments| exactly(typed(arguments, 1, &[TIMESTAMP_NTZ])?).map(|[time]| time)),
    ("to_timestamp", to_timestamp),
    ("to_timestamp_micros", |arguments| to_timestamp_in(arguments, 1000)),
    ("to_timestamp_millis", |arguments| to_timestamp_in(arguments, 1_000_000)),
    ("to_timestamp_nanos", |arguments| to_timestamp_in(arguments, 1)),
    ("to_timestamp_seconds", |arguments| to_timestamp_in(arguments, 1_000_000_000)),
    ("to_unixtime", |arguments| cast(to_timestamp(arguments)?, &Int64)),
];

pub const SYNTAX: &[(&str, Rule)] = &[("at time zone", at_time_zone)];

#[derive(Clone, Copy, PartialEq)]
enum Unit {
    Millennium,
    Century,
    Decade,
    Year,
    IsoYear,
    Quarter,
    Month,
    Week,
    Day,
    DayOfWeek,
    IsoDayOfWeek,
    DayOfYear,
    Hour,
    Minute,
    Second,
    Millisecond,
    Microsecond,
    Epoch,
}

impl Unit {
    fn parse(name: &str) -> Option<Self> {
        let name = name.trim_matches(['\'', '"']).to_lowercase();
        Some(match name.strip_suffix('s').filter(|singular| singular.len() > 1).unwrap_or(&name) {
            "millennium" | "millennia" => Self::Millennium,
            "century" | "centurie" => Self::Century,
            "decade" => Self::Decade,
            "year" | "y" | "yr" | "yy" | "yyyy" => Self::Year,
            "isoyear" | "yearofweek" => Self::IsoYear,
            "quarter" | "qtr" => Self::Quarter,
            "month" | "mon" | "mm" => Self::Month,
            "week" | "w" | "weekofyear" => Self::Week,
            "day" | "d" | "dd" | "dayofmonth" => Self::Day,
            "dow" | "dayofweek" | "weekday" => Self::DayOfWeek,
            "isodow" | "dow_iso" | "dayofweek_iso" => Self::IsoDayOfWeek,
            "doy" | "dayofyear" => Self::DayOfYear,
            "hour" | "h" | "hr" => Self::Hour,
            "minute" | "m" | "min" => Self::Minute,
            "second" | "s" | "sec" => Self::Second,
            "millisecond" | "ms" | "msec" => Self::Millisecond,
            "microsecond" | "us" | "usec" => Self::Microsecond,
            "epoch" => Self::Epoch,
            _ => return None,
        })
    }

    /// The unit's length in microseconds, if it is shorter than a day.
    fn micros(self) -> Option<i64> {
        match self {
            Self::Hour => Some(3600 * MICROS_PER_SECOND),
            Self::Minute => Some(60 * MICROS_PER_SECOND),
            Self::Second | Self::Epoch => Some(MICROS_PER_SECOND),
            Self::Millisecond => Some(1000),
            Self::Microsecond => Some(1),
            _ => None,
        }
    }

    fn of_time(self, time: NaiveDateTime) -> Option<i32> {
        let (year, micros) = (time.year(), (time.second() * 1_000_000 + time.nanosecond() / 1000) as i32);
        let ordinal = |years: i32| if year > 0 { (year - 1) / years + 1 } else { year / years - 1 };
        Some(match self {
            Self::Millennium => ordinal(1000),
            Self::Century => ordinal(100),
            Self::Decade => year / 10,
            Self::Year => year,
            Self::IsoYear => time.iso_week().year(),
            Self::Quarter => time.quarter() as i32,
            Self::Month => time.month() as i32,
            Self::Week => time.iso_week().week() as i32,
            Self::Day => time.day() as i32,
            Self::DayOfWeek => time.weekday().num_days_from_sunday() as i32,
            Self::IsoDayOfWeek => time.weekday().number_from_monday() as i32,
            Self::DayOfYear => time.ordinal() as i32,
            Self::Hour => time.hour() as i32,
            Self::Minute => time.minute() as i32,
            Self::Second | Self::Millisecond | Self::Microsecond => micros / self.micros()? as i32,
            Self::Epoch => return None,
        })
    }

    fn of_interval(self, interval: IntervalMonthDayNano) -> Option<i32> {
        let (micros, minute) = (interval.nanoseconds / 1000, 60 * MICROS_PER_SECOND);
        match self {
            Self::Year => Some(interval.months / 12),
            Self::Month => Some(interval.months % 12),
            Self::Day => Some(interval.days),
            Self::Hour => Some((micros / minute / 60) as i32),
            Self::Minute => Some((micros / minute % 60) as i32),
            _ => Some((micros % minute / self.micros()?) as i32),
        }
    }

    /// The start of the unit that holds a time.
    fn start(self, micros: i64) -> Option<i64> {
        if let Some(length) = self.micros() {
            return micros.checked_sub(micros.rem_euclid(length));
        }
        let date = to_datetime(micros)?.date();
        let first = |years: i32, month| NaiveDate::from_ymd_opt(date.year() / years * years, month, 1);
        let start = match self {
            Self::Millennium => first(1000, 1),
            Self::Century => first(100, 1),
            Self::Decade => first(10, 1),
            Self::Year => first(1, 1),
            Self::IsoYear => NaiveDate::from_isoywd_opt(date.iso_week().year(), 1, chrono::Weekday::Mon),
            Self::Quarter => first(1, date.month0() / 3 * 3 + 1),
            Self::Month => first(1, date.month()),
            Self::Week => date.week(chrono::Weekday::Mon).checked_first_day(),
            _ => Some(date),
        };
        start.map(|start| to_micros(start.into()))
    }
}

fn out_of_range() -> DataFusionError {
    exec_datafusion_err!("a date or time is out of range")
}

/// An expression that applies `value` to each value of `argument`. `value` returns `None` for a result out of range.
fn each<A: ArrowPrimitiveType, R: ArrowPrimitiveType>(
    argument: Expression,
    result: DataType,
    value: impl Fn(A::Native) -> Option<R::Native> + Send + Sync + 'static,
) -> Expression {
    Expression::of_arrays(vec![argument], result.clone(), move |values| {
        let values: PrimitiveArray<R> =
            values[0].as_primitive::<A>().try_unary(|x| value(x).ok_or_else(out_of_range))?;
        Ok(Arc::new(values.with_data_type(result.clone())))
    })
}

/// Casts a date or a text to a timestamp, and leaves a timestamp as it is.
fn as_timestamp(value: Expression) -> Result<Expression> {
    match value.data_type() {
        Timestamp(..) => Ok(value),
        Date32 | Utf8 | Null => cast(value, &TIMESTAMP_NTZ),
        other => plan_err!("{other} is given where a date or a timestamp is needed"),
    }
}

/// Like [`as_timestamp`], but also takes a time of day, which it puts on 1970-01-01.
fn with_date(value: Expression) -> Result<Expression> {
    match value.data_type() {
        Time64(_) => {
            Ok(each::<Time64NanosecondType, TimestampMicrosecondType>(value, TIMESTAMP_NTZ, |x| Some(x / 1000)))
        }
        _ => as_timestamp(value),
    }
}

fn unit_and_value(arguments: Vec<Expression>) -> Result<(Unit, Expression)> {
    let [unit, value] = exactly(arguments)?;
    let Some(name) = unit.as_text() else { return plan_err!("the unit must be a literal, such as 'month'") };
    let unit = Unit::parse(name).ok_or_else(|| plan_datafusion_err!("there is no unit '{name}'"))?;
    if *value.data_type() == TIME && unit.micros().is_none() {
        return plan_err!("a time has no {name}");
    }
    Ok((unit, value))
}

fn part(arguments: Vec<Expression>) -> Result<Expression> {
    let (unit, value) = unit_and_value(arguments)?;
    match (unit, value.data_type()) {
        (Unit::Epoch, Interval(_)) => Ok(each::<IntervalMonthDayNanoType, Float64Type>(value, Float64, |x| {
            let days = f64::from(x.months / 12) * 365.25 + f64::from(x.months % 12) * 30.0 + f64::from(x.days);
            Some(days * 86_400.0 + x.nanoseconds as f64 / 1e9)
        })),
        (Unit::Epoch, _) => cast(with_date(value)?, &Float64),
        (_, Interval(_)) if unit.of_interval(IntervalMonthDayNano::ZERO).is_none() => {
            plan_err!("an interval has no such unit")
        }
        (_, Interval(_)) => Ok(each::<IntervalMonthDayNanoType, Int32Type>(value, Int32, move |x| unit.of_interval(x))),
        _ => Ok(each::<TimestampMicrosecondType, Int32Type>(with_date(value)?, Int32, move |x| {
            unit.of_time(to_datetime(x)?)
        })),
    }
}

fn truncate(arguments: Vec<Expression>) -> Result<Expression> {
    let (unit, value) = unit_and_value(arguments)?;
    let (is_time, value) = (*value.data_type() == TIME, with_date(value)?);
    let result = value.data_type().clone();
    let start = each::<TimestampMicrosecondType, TimestampMicrosecondType>(value, result, move |x| unit.start(x));
    if is_time { cast(start, &TIME) } else { Ok(start) }
}

/// The start of the bin that holds `micros`. Bins are `stride` long, and one of them starts at `origin`.
fn bin_start(stride: IntervalMonthDayNano, micros: i64, origin: i64) -> Option<i64> {
    let length = i64::from(stride.days).checked_mul(MICROS_PER_DAY)?.checked_add(stride.nanoseconds / 1000)?;
    if stride.months == 0 && length > 0 {
        return micros.checked_sub(micros.checked_sub(origin)?.rem_euclid(length));
    }
    let month = |micros| to_datetime(micros).map(|time| time.year() * 12 + time.month0() as i32);
    let strides = (month(micros)? - month(origin)?).checked_div_euclid(stride.months)?;
    let start =
        |strides: i32| add_interval(origin, IntervalMonthDayNano::new(strides.checked_mul(stride.months)?, 0, 0));
    start(strides)
        .filter(|start| *start <= micros)
        .or_else(|| start(strides - 1))
        .filter(|_| stride.months > 0 && length == 0)
}

fn bin(arguments: Vec<Expression>) -> Result<Expression> {
    let result = arguments.get(1).map(Expression::data_type).filter(|own| matches!(own, Timestamp(..)));
    let result = result.cloned().unwrap_or(TIMESTAMP_NTZ);
    let arguments = typed(arguments, 2, &[INTERVAL, result.clone(), result.clone()])?;
    Ok(Expression::of_arrays(arguments, result.clone(), move |values| {
        let time =
            |at: usize, row| values.get(at).map_or(0, |own| own.as_primitive::<TimestampMicrosecondType>().value(row));
        let starts: TimestampMicrosecondArray = each_row(values, |row| {
            bin_start(values[0].as_primitive::<IntervalMonthDayNanoType>().value(row), time(1, row), time(2, row))
                .ok_or_else(|| {
                    exec_datafusion_err!("date_bin needs a positive stride, of months alone or of no months")
                })
        })?;
        Ok(Arc::new(starts.with_data_type(result.clone())))
    }))
}

fn make_date(arguments: Vec<Expression>) -> Result<Expression> {
    Ok(Expression::of_arrays(typed(arguments, 3, &[Int32, Int32, Int32])?, Date32, |values| {
        let parts: [&Int32Array; 3] = [0, 1, 2].map(|at| values[at].as_primitive());
        let dates: Date32Array = each_row(values, |row| {
            let [year, month, day] = parts.map(|part| part.value(row));
            let date = NaiveDate::from_ymd_opt(year, month as u32, day as u32);
            date.map(to_days).ok_or_else(|| exec_datafusion_err!("there is no date {year}-{month}-{day}"))
        })?;
        Ok(Arc::new(dates))
    }))
}

/// Converts an instant to the local time in a zone, or a local time in that zone to an instant.
fn at_time_zone(arguments: Vec<Expression>) -> Result<Expression> {
    let [time, zone] = exactly(arguments)?;
    let (time, zone) = (as_timestamp(time)?, cast(zone, &Utf8)?);
    zone.as_text().map(str::parse::<Tz>).transpose()?;
    let is_instant = *time.data_type() != TIMESTAMP_NTZ;
    let result = if is_instant { TIMESTAMP_NTZ } else { timestamp() };
    Ok(Expression::of_arrays(vec![time, zone], result.clone(), move |values| {
        let (times, zones) = (values[0].as_primitive::<TimestampMicrosecondType>(), values[1].as_string::<i32>());
        let shift = if is_instant { to_local } else { from_local };
        let shifted: TimestampMicrosecondArray =
            each_row(values, |row| shift(times.value(row), zones.value(row).parse()?).ok_or_else(out_of_range))?;
        Ok(Arc::new(shifted.with_data_type(result.clone())))
    }))
}

/// A column of patterns. A pattern is parsed only if it differs from that of the previous row.
struct Patterns<'a> {
    texts: &'a StringArray,
    notation: Notation,
    last: Option<(&'a str, Pattern)>,
}

impl<'a> Patterns<'a> {
    fn new(texts: &'a ArrayRef, notation: Notation) -> Self {
        Self { texts: texts.as_string(), notation, last: None }
    }

    fn at(&mut self, row: usize) -> Result<&Pattern> {
        let text = self.texts.value(row);
        let last = match self.last.take() {
            Some(last) if last.0 == text => last,
            _ => (text, Pattern::new(text, self.notation)?),
        };
        Ok(&self.last.insert(last).1)
    }
}

fn format(arguments: Vec<Expression>, notation: Notation) -> Result<Expression> {
    let [time, pattern] = exactly(arguments)?;
    let is_local = *time.data_type() == TIMESTAMP_NTZ;
    let check = move |pattern: &Pattern| {
        if is_local && pattern.has_zone() {
            return plan_err!(
                "a timestamp without a time zone has no offset to write, so leave the offset out of the pattern, or \
                 cast a time in UTC to timestamptz"
            );
        }
        Ok(())
    };
    let arguments = vec![with_date(time)?, cast(pattern, &Utf8)?];
    if let Some(pattern) = arguments[1].as_text() {
        check(&Pattern::new(pattern, notation)?)?;
    }
    Ok(Expression::of_arrays(arguments, Utf8, move |values| {
        let (times, mut patterns) =
            (values[0].as_primitive::<TimestampMicrosecondType>(), Patterns::new(&values[1], notation));
        let texts: StringArray = each_row(values, |row| {
            let pattern = patterns.at(row)?;
            check(pattern)?;
            pattern.format(to_datetime(times.value(row)).ok_or_else(out_of_range)?)
        })?;
        Ok(Arc::new(texts))
    }))
}

/// Parses the first argument with the first of the patterns after it that fits. The result is an instant if a literal
/// pattern has an offset or a zone.
fn parse(arguments: Vec<Expression>) -> Result<Expression> {
    let parameters = vec![Utf8; arguments.len()];
    let arguments = typed(arguments, 2, &parameters)?;
    let mut result = TIMESTAMP_NTZ;
    for pattern in arguments[1..].iter().filter_map(Expression::as_text) {
        let pattern = Pattern::new(pattern, Notation::Either)?;
        pattern.check_readable()?;
        if pattern.has_zone() {
            result = timestamp();
        }
    }
    Ok(Expression::of_arrays(arguments, result.clone(), move |values| {
        let mut all: Vec<_> = values[1..].iter().map(|texts| Patterns::new(texts, Notation::Either)).collect();
        let times: TimestampMicrosecondArray = each_row(values, |row| {
            let text = values[0].as_string::<i32>().value(row);
            for patterns in &mut all {
                if let Some(micros) = patterns.at(row)?.parse(text) {
                    return Ok(micros);
                }
            }
            Err(exec_datafusion_err!("'{text}' does not fit the pattern '{}'", all[0].texts.value(row)))
        })?;
        Ok(Arc::new(times.with_data_type(result.clone())))
    }))
}

fn to_timestamp(arguments: Vec<Expression>) -> Result<Expression> {
    match <[_; 1]>::try_from(arguments) {
        Ok([value]) if value.data_type().is_numeric() || *value.data_type() == timestamp() => cast(value, &timestamp()),
        Ok([value]) => cast(value, &TIMESTAMP_NTZ),
        Err(arguments)
            if arguments.first().is_some_and(|first| matches!(first.data_type(), Date32 | Timestamp(..))) =>
        {
            to_timestamp(arguments.into_iter().take(1).collect())
        }
        Err(arguments) => parse(arguments),
    }
}

fn to_date(arguments: Vec<Expression>) -> Result<Expression> {
    match <[_; 1]>::try_from(arguments) {
        Ok([value]) if value.data_type().is_numeric() => {
            plan_err!("a number needs a pattern such as 'yyyyMMdd', or to be added to DATE '1970-01-01'")
        }
        Ok([value]) => cast(value, &Date32),
        Err(arguments) => cast(to_timestamp(arguments)?, &Date32),
    }
}

/// `nanos` is the length of a unit. A number counts such units since 1970, and any other value is truncated to them.
fn to_timestamp_in(arguments: Vec<Expression>, nanos: i64) -> Result<Expression> {
    let micros = (nanos / 1000).max(1);
    match <[_; 1]>::try_from(arguments) {
        Ok([count]) if count.data_type().is_numeric() => {
            Ok(each::<Int64Type, TimestampMicrosecondType>(cast(count, &Int64)?, timestamp(), move |count| {
                let time = if nanos < 1000 { count.div_euclid(1000) } else { count.checked_mul(micros)? };
                to_datetime(time).map(|_| time)
            }))
        }
        other => {
            let time = to_timestamp(other.map_or_else(|arguments| arguments, Vec::from))?;
            let result = time.data_type().clone();
            let truncated = move |time: i64| time.checked_sub(time.rem_euclid(micros));
            Ok(each::<TimestampMicrosecondType, TimestampMicrosecondType>(time, result, truncated))
        }
    }
}

/// Gives the local time in UTC, or in the zone that the second argument names. With a pattern instead, it gives text.
fn from_unix_time(arguments: Vec<Expression>) -> Result<Expression> {
    let mut arguments = typed(arguments, 1, &[Int64, Utf8])?;
    let instant = cast(arguments.remove(0), &timestamp())?;
    match arguments.pop() {
        None => cast(instant, &TIMESTAMP_NTZ),
        Some(zone) if zone.as_text().is_some_and(|zone| zone.parse::<Tz>().is_ok()) => {
            at_time_zone(vec![instant, zone])
        }
        Some(pattern) => format(vec![instant, pattern], Notation::Java),
    }
}
