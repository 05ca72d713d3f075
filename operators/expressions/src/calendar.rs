//! Calendar arithmetic, parsing and formatting, for dates as days and timestamps as microseconds since 1970.

use arrow::array::timezone::Tz;
use arrow::datatypes::IntervalMonthDayNano;
use chrono::{DateTime, Datelike, Months, NaiveDate, NaiveDateTime, NaiveTime, Offset, TimeDelta, TimeZone, Timelike};

pub const MICROS_PER_SECOND: i64 = 1_000_000;
pub const MICROS_PER_DAY: i64 = 86_400 * MICROS_PER_SECOND;
pub const NANOS_PER_DAY: i64 = 1000 * MICROS_PER_DAY;

/// The last year for which the time zone tables list daylight saving.
const LAST_LISTED_YEAR: i32 = 2099;

pub fn to_datetime(micros: i64) -> Option<NaiveDateTime> {
    DateTime::from_timestamp_micros(micros).map(|time| time.naive_utc())
}

pub fn to_micros(time: NaiveDateTime) -> i64 {
    time.and_utc().timestamp_micros()
}

pub fn to_days(date: NaiveDate) -> i32 {
    date.signed_duration_since(DateTime::UNIX_EPOCH.date_naive()).num_days() as i32
}

/// Adds the months first. A day that the month lacks becomes its last.
pub fn add_interval(micros: i64, interval: IntervalMonthDayNano) -> Option<i64> {
    let (time, months) = (to_datetime(micros)?, Months::new(interval.months.unsigned_abs()));
    let time = if interval.months < 0 { time.checked_sub_months(months) } else { time.checked_add_months(months) }?;
    let rest = TimeDelta::try_days(interval.days.into())? + TimeDelta::microseconds(interval.nanoseconds / 1000);
    time.checked_add_signed(rest).map(to_micros)
}

/// Moves a time after [`LAST_LISTED_YEAR`] to a listed year with the same weekdays, and so the same daylight saving.
fn in_listed_year(time: NaiveDateTime) -> Option<NaiveDateTime> {
    if time.year() <= LAST_LISTED_YEAR {
        return Some(time);
    }
    let mut candidates = (LAST_LISTED_YEAR - 27..=LAST_LISTED_YEAR).filter_map(|year| time.with_year(year));
    candidates.find(|other| other.weekday() == time.weekday())
}

/// The local time in a zone at an instant.
pub fn to_local(micros: i64, zone: Tz) -> Option<i64> {
    let offset = zone.offset_from_utc_datetime(&in_listed_year(to_datetime(micros)?)?);
    micros.checked_add(i64::from(offset.fix().local_minus_utc()) * MICROS_PER_SECOND)
}

/// The instant of a local time in a zone. A time that occurs twice gives the later instant, and a time that daylight
/// saving skips uses the offset from before the change.
pub fn from_local(micros: i64, zone: Tz) -> Option<i64> {
    let time = in_listed_year(to_datetime(micros)?)?;
    let before = || Some(zone.offset_from_utc_datetime(&time.checked_sub_signed(TimeDelta::days(1))?));
    let offset = zone.offset_from_local_datetime(&time).latest().or_else(before)?;
    micros.checked_sub(i64::from(offset.fix().local_minus_utc()) * MICROS_PER_SECOND)
}

/// Takes a number of `least` to `most` digits off the front.
pub fn take_number(text: &mut &str, least: usize, most: usize) -> Option<u32> {
    let count = text.bytes().take(most).take_while(u8::is_ascii_digit).count();
    let number = text[..count].parse().ok().filter(|_| count >= least)?;
    *text = &text[count..];
    Some(number)
}

/// Takes at most `most` digits after a point off the front, as nanoseconds.
pub fn take_fraction(text: &mut &str, most: usize) -> Option<u32> {
    let before = text.len();
    let number = take_number(text, 1, most.min(9))?;
    Some(number * 10u32.pow((9 - (before - text.len())) as u32))
}

fn take_mark(text: &mut &str, marks: &[char]) -> Option<()> {
    text.strip_prefix(marks).map(|rest| *text = rest)
}

/// Takes `Z`, `+01`, `+0130` or `+01:30` off the front, as seconds.
pub fn take_offset(text: &mut &str) -> Option<i64> {
    if take_mark(text, &['Z']).is_some() {
        return Some(0);
    }
    let sign = if text.starts_with('-') { -1 } else { 1 };
    take_mark(text, &['+', '-'])?;
    let hours = take_number(text, 1, 2)?;
    let minutes = match take_mark(text, &[':']) {
        Some(()) => take_number(text, 2, 2)?,
        None => take_number(text, 2, 2).unwrap_or_default(),
    };
    (hours <= 18 && minutes < 60).then_some(sign * i64::from(hours * 3600 + minutes * 60))
}

fn take_date(text: &mut &str) -> Option<NaiveDate> {
    let year = take_number(text, 4, 6)?;
    let mut next = || take_mark(text, &['-', '/']).and_then(|()| take_number(text, 1, 2));
    let (month, day) = (next()?, next()?);
    NaiveDate::from_ymd_opt(year as i32, month, day)
}

fn take_time(text: &mut &str) -> Option<NaiveTime> {
    let hour = take_number(text, 1, 2)?;
    take_mark(text, &[':'])?;
    let (minute, mut second, mut nanos) = (take_number(text, 1, 2)?, 0, 0);
    if take_mark(text, &[':']).is_some() {
        second = take_number(text, 1, 2)?;
        if take_mark(text, &['.']).is_some() {
            nanos = take_fraction(text, 6).unwrap_or_default();
            *text = text.trim_start_matches(|c: char| c.is_ascii_digit());
        }
    }
    NaiveTime::from_hms_nano_opt(hour, minute, second, nanos)
}

/// Parses a date, and ignores any time and offset after it.
pub fn parse_date(mut text: &str) -> Option<i32> {
    take_date(&mut text).filter(|_| text.is_empty() || text.starts_with([' ', 'T'])).map(to_days)
}

pub fn parse_timestamp(mut text: &str) -> Option<i64> {
    let date = take_date(&mut text)?;
    if text.is_empty() {
        return Some(to_micros(date.into()));
    }
    text = text.strip_prefix([' ', 'T'])?.trim_start();
    let micros = to_micros(date.and_time(take_time(&mut text)?));
    text = text.trim_start();
    match text.chars().next() {
        None => Some(micros),
        Some(first) if first.is_alphabetic() && text != "Z" => from_local(micros, text.parse().ok()?),
        _ => take_offset(&mut text).filter(|_| text.is_empty()).map(|offset| micros - offset * MICROS_PER_SECOND),
    }
}

/// Formats `HH:MM:SS`, where the hours may exceed 23, and any fraction without trailing zeros.
pub fn time_text(micros: u64) -> String {
    let (seconds, fraction) = (micros / 1_000_000, format!(".{:06}", micros % 1_000_000));
    let fraction = fraction.trim_end_matches('0').trim_end_matches('.');
    format!("{:02}:{:02}:{:02}{fraction}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

pub fn timestamp_text(micros: i64) -> Option<String> {
    let time = to_datetime(micros)?;
    let of_day = u64::from(time.num_seconds_from_midnight()) * 1_000_000 + u64::from(time.nanosecond() / 1000);
    Some(format!("{} {}", time.date(), time_text(of_day)))
}

/// Formats an interval like `1 year 2 days 03:00:00`.
pub fn interval_text(interval: IntervalMonthDayNano) -> String {
    let units = [(interval.months / 12, "year"), (interval.months % 12, "month"), (interval.days, "day")];
    let counted =
        |(count, unit): (i32, _)| format!("{count} {unit}{}", if count.unsigned_abs() == 1 { "" } else { "s" });
    let mut parts: Vec<_> = units.into_iter().filter(|(count, _)| *count != 0).map(counted).collect();
    if interval.nanoseconds != 0 || parts.is_empty() {
        let sign = if interval.nanoseconds < 0 { "-" } else { "" };
        parts.push(format!("{sign}{}", time_text(interval.nanoseconds.unsigned_abs() / 1000)));
    }
    parts.join(" ")
}
