//! Patterns that write and read times: Java's `yyyy-MM-dd`, PostgreSQL's `YYYY-MM-DD`, and `%Y-%m-%d`.

use std::fmt::Write;

use chrono::format::{Fixed, Item, Numeric, Parsed, StrftimeItems};
use chrono::{Datelike, NaiveDate, NaiveDateTime, Timelike};
use datafusion_common::{Result, exec_datafusion_err, plan_err};

use crate::calendar::{MICROS_PER_SECOND, from_local, take_fraction, take_number, take_offset, to_micros};

const MONTHS: [&str; 12] = [
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
];
const WEEKDAYS: [&str; 7] = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];

/// How a pattern without `%` is read.
#[derive(Clone, Copy, PartialEq)]
pub enum Notation {
    Java,
    /// Java's if Spark accepts the pattern and it has no word of PostgreSQL's such as `HH24`, and else PostgreSQL's.
    Either,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum PatternField {
    Year,
    /// The year's last two digits. A value below `pivot` is read as in the 2000s, and any other as in the 1900s.
    ShortYear {
        pivot: u32,
    },
    IsoYear,
    Quarter,
    Month,
    IsoWeek,
    /// Counted from the first of January.
    WeekOfYear,
    Day,
    DayOfYear,
    /// From 1 for Monday.
    Weekday,
    WeekdayFromSunday,
    /// From 1 for the morning.
    HalfOfDay,
    Hour,
    /// From 1 to 24.
    ClockHour,
    /// From 0 to 11.
    HourOfHalf,
    /// From 1 to 12.
    ClockHourOfHalf,
    Minute,
    Second,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Case {
    Upper,
    Lower,
    Title,
}

#[derive(Clone, Debug, PartialEq)]
enum PatternItem {
    Text(String),
    /// A number that is written with at least `width` digits, and read from `least` to `most` digits.
    Number {
        field: PatternField,
        width: usize,
        least: usize,
        most: usize,
    },
    /// The name of a month, a weekday or a half of the day, padded with spaces to `width`.
    Name {
        field: PatternField,
        is_short: bool,
        case: Case,
        width: usize,
    },
    /// This many digits of the fraction of a second.
    Fraction(usize),
    /// An offset from UTC, with the text that it writes for UTC itself.
    Offset(&'static str),
}

pub struct Pattern(PatternItems);

enum PatternItems {
    Percent(Vec<Item<'static>>),
    Letters(Vec<PatternItem>),
}

impl PatternField {
    fn of(self, time: NaiveDateTime) -> i32 {
        (match self {
            Self::Year => return time.year(),
            Self::ShortYear { .. } => return time.year().rem_euclid(100),
            Self::IsoYear => return time.iso_week().year(),
            Self::Quarter => time.quarter(),
            Self::Month => time.month(),
            Self::IsoWeek => time.iso_week().week(),
            Self::WeekOfYear => time.ordinal0() / 7 + 1,
            Self::Day => time.day(),
            Self::DayOfYear => time.ordinal(),
            Self::Weekday => time.weekday().number_from_monday(),
            Self::WeekdayFromSunday => time.weekday().number_from_sunday(),
            Self::HalfOfDay => time.hour() / 12 + 1,
            Self::Hour => time.hour(),
            Self::ClockHour => (time.hour() + 23) % 24 + 1,
            Self::HourOfHalf => time.hour() % 12,
            Self::ClockHourOfHalf => time.hour12().1,
            Self::Minute => time.minute(),
            Self::Second => time.second(),
        }) as i32
    }

    fn names(self, is_short: bool) -> impl Iterator<Item = &'static str> {
        let names = match self {
            Self::Month => &MONTHS[..],
            Self::Weekday => &WEEKDAYS,
            _ => &["AM", "PM"],
        };
        names.iter().map(move |name| if is_short { &name[..name.len().min(3)] } else { name })
    }

    fn is_hour(self) -> bool {
        matches!(self, Self::Hour | Self::ClockHour | Self::HourOfHalf | Self::ClockHourOfHalf)
    }
}

impl PatternItem {
    fn field(&self) -> Option<PatternField> {
        if let Self::Number { field, .. } | Self::Name { field, .. } = self { Some(*field) } else { None }
    }
}

/// Parses the Java letters that Spark accepts, except eras, zone names and optional parts. The error is the first run
/// of letters that is not supported.
fn java(mut pattern: &str) -> Result<Vec<PatternItem>, &str> {
    let mut items = Vec::new();
    while let Some(letter) = pattern.chars().next() {
        if let Some(quoted) = pattern.strip_prefix('\'') {
            let (mut text, mut rest) =
                quoted.split_once('\'').map(|(text, rest)| (text.to_owned(), rest)).ok_or("'")?;
            while let Some((more, after)) = rest.strip_prefix('\'').and_then(|rest| rest.split_once('\'')) {
                (text, rest) = (text + "'" + more, after);
            }
            items.push(PatternItem::Text(if text.is_empty() { "'".into() } else { text }));
            pattern = rest;
            continue;
        }
        let (run, rest) = pattern.split_at(pattern.len() - pattern.trim_start_matches(letter).len());
        let width = run.len();
        let number = |field, most| PatternItem::Number { field, width, least: width, most };
        let name = |field| PatternItem::Name { field, is_short: width < 4, case: Case::Title, width: 0 };
        items.push(match (letter, width) {
            ('y', 2) => number(PatternField::ShortYear { pivot: 100 }, 2),
            ('y', 1..=6) => number(PatternField::Year, width.max(4)),
            ('Q' | 'q', 1..=2) => number(PatternField::Quarter, 2),
            ('M' | 'L', 1..=2) => number(PatternField::Month, 2),
            ('M' | 'L', 3..=4) => name(PatternField::Month),
            ('d', 1..=2) => number(PatternField::Day, 2),
            ('D', 1..=3) => number(PatternField::DayOfYear, 3),
            ('E', 1..=4) => name(PatternField::Weekday),
            ('a', 1) => name(PatternField::HalfOfDay),
            ('H', 1..=2) => number(PatternField::Hour, 2),
            ('k', 1..=2) => number(PatternField::ClockHour, 2),
            ('K', 1..=2) => number(PatternField::HourOfHalf, 2),
            ('h', 1..=2) => number(PatternField::ClockHourOfHalf, 2),
            ('m', 1..=2) => number(PatternField::Minute, 2),
            ('s', 1..=2) => number(PatternField::Second, 2),
            ('S', 1..=9) => PatternItem::Fraction(width),
            ('X', 1..=5) | ('Z', 5) => PatternItem::Offset("Z"),
            ('x', 1) => PatternItem::Offset("+00"),
            ('x', 2 | 4) | ('Z', 1..=3) => PatternItem::Offset("+0000"),
            ('x', 3 | 5) => PatternItem::Offset("+00:00"),
            ('a'..='z' | 'A'..='Z' | '[' | ']' | '{' | '}' | '#', _) => return Err(run),
            _ => PatternItem::Text(run.into()),
        });
        pattern = rest;
    }
    Ok(items)
}

/// PostgreSQL's fields. Each comes before any that is a prefix of it, so that the longest matches.
const WORDS: &str = "YYYY YY IYYY IW ID Q MONTH MON MM MI MS WW DDD DD DAY DY D HH24 HH12 HH SS US FF1 FF2 FF3 \
    FF4 FF5 FF6 AM PM OF TZH:TZM TZH";

/// Parses a PostgreSQL pattern. PostgreSQL copies unknown letters to the output. Here only `T` and `Z` may go without
/// quotes, so that a typo is an error.
fn postgres(mut pattern: &str) -> Result<Vec<PatternItem>, &str> {
    let mut items = Vec::new();
    while let Some(first) = pattern.chars().next() {
        if let Some(quoted) = pattern.strip_prefix('"') {
            let (text, rest) = quoted.split_once('"').ok_or("\"")?;
            items.push(PatternItem::Text(text.into()));
            pattern = rest;
            continue;
        }
        let unfilled = strip_word(pattern, "FM");
        let start = unfilled.unwrap_or(pattern);
        let Some((word, rest)) = WORDS.split_whitespace().find_map(|word| Some((word, strip_word(start, word)?)))
        else {
            let (text, rest) = pattern.split_at(first.len_utf8());
            if first.is_ascii_alphabetic()
                && (!matches!(first, 'T' | 'Z') || pattern.starts_with("TZ") || pattern.starts_with("TH"))
            {
                return Err(text);
            }
            items.push(PatternItem::Text(text.into()));
            pattern = rest;
            continue;
        };
        let case = match start.as_bytes() {
            [first, ..] if first.is_ascii_lowercase() => Case::Lower,
            [_, second, ..] if second.is_ascii_lowercase() => Case::Title,
            _ => Case::Upper,
        };
        let filled = |width| if unfilled.is_some() { 0 } else { width };
        let number = |field, most| PatternItem::Number { field, width: filled(most), least: 1, most };
        let name =
            |field, is_short| PatternItem::Name { field, is_short, case, width: filled(if is_short { 0 } else { 9 }) };
        items.push(match word {
            "YYYY" => number(PatternField::Year, 4),
            "YY" => number(PatternField::ShortYear { pivot: 70 }, 2),
            "IYYY" => number(PatternField::IsoYear, 4),
            "IW" => number(PatternField::IsoWeek, 2),
            "ID" => number(PatternField::Weekday, 1),
            "Q" => number(PatternField::Quarter, 1),
            "MONTH" | "MON" => name(PatternField::Month, word == "MON"),
            "MM" => number(PatternField::Month, 2),
            "MI" => number(PatternField::Minute, 2),
            "WW" => number(PatternField::WeekOfYear, 2),
            "DDD" => number(PatternField::DayOfYear, 3),
            "DD" => number(PatternField::Day, 2),
            "DAY" | "DY" => name(PatternField::Weekday, word == "DY"),
            // A lone `d` is Java's day of the month far more often than PostgreSQL's weekday.
            "D" if case == Case::Lower => return Err("d"),
            "D" => number(PatternField::WeekdayFromSunday, 1),
            "HH24" => number(PatternField::Hour, 2),
            "HH12" | "HH" => number(PatternField::ClockHourOfHalf, 2),
            "SS" if strip_word(rest, "S").is_some() => return Err("SSS"),
            "SS" => number(PatternField::Second, 2),
            "MS" => PatternItem::Fraction(3),
            "US" => PatternItem::Fraction(6),
            "AM" | "PM" => name(PatternField::HalfOfDay, true),
            "OF" | "TZH" => PatternItem::Offset("+00"),
            "TZH:TZM" => PatternItem::Offset("+00:00"),
            // Only `FF1` to `FF6` are left, so the digit always parses.
            _ => PatternItem::Fraction(word[2..].parse().unwrap_or_default()),
        });
        pattern = rest;
    }
    Ok(items)
}

fn strip_word<'a>(text: &'a str, word: &str) -> Option<&'a str> {
    text.split_at_checked(word.len()).filter(|(start, _)| start.eq_ignore_ascii_case(word)).map(|(_, rest)| rest)
}

/// Whether a pattern has one of PostgreSQL's words that Java would read letter by letter, such as `HH24` or `Day`.
fn has_postgres_word(pattern: &str) -> bool {
    // Text in Java's quotes does not count.
    pattern.to_ascii_lowercase().split('\'').step_by(2).any(|part| {
        part.contains("hh24")
            || part.contains("hh12")
            || part.split(|c: char| !c.is_ascii_alphabetic()).any(|word| ["day", "dy", "am"].contains(&word))
    })
}

fn count_fields(items: &[PatternItem], is_counted: impl Fn(PatternField) -> bool) -> usize {
    items.iter().filter_map(PatternItem::field).filter(|field| is_counted(*field)).count()
}

fn has_field(items: &[PatternItem], wanted: PatternField) -> bool {
    count_fields(items, |field| field == wanted) > 0
}

/// Whether Java's reading of a pattern is probably not what its author meant, if PostgreSQL can read it too.
fn is_unlikely_java(items: &[PatternItem]) -> bool {
    use PatternField::*;
    let has_date = count_fields(items, |field| matches!(field, Year | ShortYear { .. } | Day)) > 0;
    // In Java `DD` is the day of the year, `mm` is the minute, and `SS` is a fraction of a second.
    items.iter().any(|item| matches!(item, PatternItem::Number { field: DayOfYear, width: ..3, .. }))
        || (has_field(items, DayOfYear) && has_field(items, Month))
        || (has_field(items, Minute) && has_date && count_fields(items, PatternField::is_hour) == 0)
        || (items.iter().any(|item| matches!(item, PatternItem::Fraction(..3))) && !has_field(items, Second))
}

/// Whether PostgreSQL's reading of a pattern shows that part of it was written in Java's notation.
fn is_unlikely_postgres(items: &[PatternItem]) -> bool {
    use PatternField::*;
    let is_month_number = |item: &PatternItem| matches!(item, PatternItem::Number { field: Month, .. });
    // `MMMM` would be the month twice, and `DDDD` the day of the year and then the weekday.
    let splits_a_run = items.windows(2).any(|pair| match (pair[0].field(), pair[1].field()) {
        (Some(DayOfYear), Some(Day | WeekdayFromSunday)) | (Some(Year), Some(ShortYear { .. })) => true,
        (first, second) => first.is_some() && first == second,
    });
    // The `mm` of `HH:mm` would be the month.
    let has_month_for_minute = (count_fields(items, PatternField::is_hour) > 0
        && count_fields(items, |field| field == Month) > 1)
        || items.windows(3).any(|three| {
            three[0].field().is_some_and(PatternField::is_hour)
                && matches!(&three[1], PatternItem::Text(text) if text == ":")
                && is_month_number(&three[2])
        });
    // The `D` of `YYYY-MM-D` would be the weekday.
    let has_weekday_for_day =
        has_field(items, WeekdayFromSunday) && items.iter().any(is_month_number) && !has_field(items, Day);
    splits_a_run || has_month_for_minute || has_weekday_for_day
}

impl Pattern {
    pub fn new(pattern: &str, notation: Notation) -> Result<Self> {
        if pattern.contains('%') {
            return match StrftimeItems::new(pattern).parse_to_owned() {
                Ok(items) => Ok(Self(PatternItems::Percent(items))),
                Err(_) => plan_err!("the pattern '{pattern}' has a `%` code that is not known"),
            };
        }
        const EXAMPLES: &str = "Java's 'yyyy-MM-dd HH:mm:ss' or PostgreSQL's 'YYYY-MM-DD HH24:MI:SS'";
        let (as_java, as_postgres) = (java(pattern), postgres(pattern));
        let is_postgres = notation == Notation::Either && has_postgres_word(pattern);
        let items = match (&as_java, &as_postgres) {
            (Ok(items), Ok(_)) if notation == Notation::Either && !is_postgres && is_unlikely_java(items) => {
                return plan_err!("the pattern '{pattern}' has two meanings, so it must be written like {EXAMPLES}");
            }
            (Ok(items), _) if !is_postgres => items,
            (Err(part), _) if notation == Notation::Java => {
                return plan_err!(
                    "`{part}` in '{pattern}' is not supported in a Java pattern, such as 'yyyy-MM-dd HH:mm:ss'"
                );
            }
            (_, Ok(items)) if !is_unlikely_postgres(items) => items,
            _ => return plan_err!("the pattern '{pattern}' is not supported, and must be written like {EXAMPLES}"),
        };
        Ok(Self(PatternItems::Letters(items.clone())))
    }

    pub fn format(&self, time: NaiveDateTime) -> Result<String> {
        let mut text = String::new();
        let written = match &self.0 {
            PatternItems::Percent(items) => write!(text, "{}", time.and_utc().format_with_items(items.iter())),
            PatternItems::Letters(items) => items.iter().try_for_each(|item| match *item {
                PatternItem::Text(ref own) => text.write_str(own),
                PatternItem::Offset(utc) => text.write_str(utc),
                PatternItem::Number { field, width, .. } => write!(text, "{:0width$}", field.of(time)),
                PatternItem::Fraction(digits) => {
                    write!(text, "{:0digits$}", time.nanosecond() / 10u32.pow(9 - digits as u32))
                }
                PatternItem::Name { field, is_short, case, width } => {
                    let name = field.names(is_short).nth(field.of(time) as usize - 1).unwrap_or_default();
                    match case {
                        Case::Upper => write!(text, "{:width$}", name.to_uppercase()),
                        Case::Lower => write!(text, "{:width$}", name.to_lowercase()),
                        Case::Title => write!(text, "{name:width$}"),
                    }
                }
            }),
        };
        written.map(|()| text).map_err(|_| exec_datafusion_err!("the pattern cannot write {time}"))
    }

    /// Whether the pattern has an offset or the name of a time zone.
    pub fn has_zone(&self) -> bool {
        use Fixed::*;
        match &self.0 {
            PatternItems::Letters(items) => items.iter().any(|item| matches!(item, PatternItem::Offset(_))),
            PatternItems::Percent(items) => items.iter().any(|item| {
                matches!(
                    item,
                    Item::Fixed(
                        TimezoneName
                            | TimezoneOffset
                            | TimezoneOffsetZ
                            | TimezoneOffsetColon
                            | TimezoneOffsetColonZ
                            | TimezoneOffsetDoubleColon
                            | TimezoneOffsetTripleColon
                            | RFC2822
                            | RFC3339
                    )
                )
            }),
        }
    }

    /// Refuses a pattern with a week or a quarter, which can be formatted but not parsed.
    pub fn check_readable(&self) -> Result<()> {
        let PatternItems::Letters(items) = &self.0 else { return Ok(()) };
        let is_unread = |field| {
            matches!(
                field,
                PatternField::IsoYear | PatternField::IsoWeek | PatternField::WeekOfYear | PatternField::Quarter
            )
        };
        if items.iter().filter_map(PatternItem::field).any(is_unread) {
            return plan_err!("a pattern with a week or a quarter cannot be read");
        }
        Ok(())
    }

    /// Parses a text into microseconds since 1970. Fields that the pattern lacks are those of 1970-01-01 00:00:00.
    pub fn parse(&self, text: &str) -> Option<i64> {
        match &self.0 {
            PatternItems::Percent(items) => parse_percent(items, text),
            PatternItems::Letters(items) => parse_letters(items, text),
        }
    }
}

fn parse_percent(items: &[Item], mut text: &str) -> Option<i64> {
    let (mut parsed, mut zone) = (Parsed::new(), None);
    for item in items {
        match item {
            // chrono would skip the zone's name.
            Item::Fixed(Fixed::TimezoneName) => {
                let end = text.find(|c: char| !c.is_ascii_alphanumeric() && !"/_+-:".contains(c));
                let (name, rest) = text.split_at(end.unwrap_or(text.len()));
                (zone, text) = (Some(name), rest);
            }
            // chrono would read the digits of `%f` as a count of nanoseconds, so that `.5` became 5 ns.
            Item::Numeric(Numeric::Nanosecond, _) => parsed.set_nanosecond(take_fraction(&mut text, 9)?.into()).ok()?,
            _ => text = chrono::format::parse_and_remainder(&mut parsed, text, [item].into_iter()).ok()?,
        }
    }
    if !text.is_empty() {
        return None;
    }
    if parsed.timestamp().is_none() {
        // Fill in defaults. A setter fails, and changes nothing, if the text has already given another value.
        if parsed.to_naive_date().is_err() {
            _ = (parsed.set_month(1), parsed.set_day(1));
        }
        if parsed.hour_mod_12().is_none() {
            _ = parsed.set_hour(0);
        }
        _ = (parsed.set_ampm(false), parsed.set_minute(0));
    }
    let offset = parsed.offset().unwrap_or_default();
    let local = to_micros(parsed.to_naive_datetime_with_offset(offset).ok()?);
    match zone.filter(|name| *name != "Z" && parsed.offset().is_none() && parsed.timestamp().is_none()) {
        Some(name) => from_local(local, name.parse().ok()?),
        None => Some(local - i64::from(offset) * MICROS_PER_SECOND),
    }
}

fn parse_letters(items: &[PatternItem], mut text: &str) -> Option<i64> {
    let (mut found, mut nanos, mut offset) = (Vec::new(), 0, 0);
    for item in items {
        match *item {
            PatternItem::Text(ref own) => text = strip_word(text, own)?,
            PatternItem::Number { field, least, most, .. } => found.push((field, take_number(&mut text, least, most)?)),
            PatternItem::Fraction(digits) => nanos = take_fraction(&mut text, digits)?,
            PatternItem::Offset(_) => offset = take_offset(&mut text)?,
            PatternItem::Name { field, is_short, width, .. } => {
                let mut names = field.names(is_short).zip(1..);
                let (rest, number, name) = names.find_map(|(name, nth)| Some((strip_word(text, name)?, nth, name)))?;
                text = rest.strip_prefix(&" ".repeat(width.saturating_sub(name.len()))).unwrap_or(rest);
                found.push((field, number));
            }
        }
    }
    let (mut year, mut month, mut day, mut ordinal) = (1970, 1, 1, None);
    let (mut hour, mut hour_of_half, mut afternoon, mut minute, mut second) = (None, 0, 0, 0, 0);
    for &(field, value) in &found {
        match field {
            PatternField::Year => year = value,
            PatternField::ShortYear { pivot } => year = value + if value < pivot { 2000 } else { 1900 },
            PatternField::Month => month = value,
            PatternField::Day => day = value,
            PatternField::DayOfYear => ordinal = Some(value),
            PatternField::Hour | PatternField::ClockHour => hour = Some(value % 24),
            PatternField::HourOfHalf | PatternField::ClockHourOfHalf => hour_of_half = value % 12,
            PatternField::HalfOfDay => afternoon = (value - 1) * 12,
            PatternField::Minute => minute = value,
            PatternField::Second => second = value,
            _ => {}
        }
    }
    let date = match ordinal {
        Some(ordinal) => NaiveDate::from_yo_opt(year as i32, ordinal),
        None => NaiveDate::from_ymd_opt(year as i32, month, day),
    };
    let time = date?.and_hms_nano_opt(hour.unwrap_or(hour_of_half + afternoon), minute, second, nanos)?;
    // This finds a value out of range, and two that contradict each other.
    let fits = text.is_empty() && found.iter().all(|(field, value)| field.of(time) == *value as i32);
    fits.then(|| to_micros(time) - offset * MICROS_PER_SECOND)
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;
    use crate::calendar::{parse_date, parse_timestamp, to_datetime};

    fn any_time(rng: &mut StdRng) -> i64 {
        rng.random_range(-62_135_596_800_000_000..253_402_300_800_000_000)
    }

    #[test]
    fn a_whole_pattern_reads_what_it_wrote() {
        let mut rng = StdRng::seed_from_u64(0);
        for pattern in [
            "yyyyMMddHHmmssSSSSSS",
            "EEEE, d MMMM yyyy 'at' h:m:s.SSSSSS a XXX",
            "yyyy-DDD kk:mm:ss.SSSSSSSSS Z",
            "YYYY-MM-DD\"T\"HH24:MI:SS.USOF",
            "Day, FMDD Month YYYY HH12:MI:SS.FF6 am",
            "%Y-%m-%d %I:%M:%S%.f %p %z",
        ] {
            let own = Pattern::new(pattern, Notation::Either).unwrap();
            for micros in (0..500).map(|_| any_time(&mut rng)) {
                let text = own.format(to_datetime(micros).unwrap()).unwrap();
                assert_eq!(own.parse(&text), Some(micros), "{pattern}: {text}");
            }
        }
    }

    #[test]
    fn no_pattern_or_text_causes_a_panic() {
        let others = "y yy M MMM d E a H h k m s S X Z ' \" FM - : . + é 𝄞 0 12 99 2024 % %Y %s %#z %+ %.f".split(' ');
        let parts: Vec<_> = WORDS.split_whitespace().chain(others).chain([" "]).collect();
        for seed in 0..std::env::var("FUZZ_CASES").map_or(5000, |cases| cases.parse().unwrap()) {
            let mut rng = StdRng::seed_from_u64(seed);
            let pattern: String = (0..rng.random_range(0..7)).map(|_| *parts.choose(&mut rng).unwrap()).collect();
            let Ok(own) = Pattern::new(&pattern, Notation::Either) else { continue };
            let time = to_datetime(any_time(&mut rng)).unwrap();
            for text in own.format(time).into_iter().chain([time.to_string()]) {
                let mut letters: Vec<_> = text.chars().collect();
                let at = rng.random_range(0..=letters.len());
                letters.splice(
                    at..(at + rng.random_range(0..2)).min(letters.len()),
                    parts.choose(&mut rng).unwrap().chars(),
                );
                for text in [text, String::from_iter(letters)] {
                    _ = (own.parse(&text), parse_date(&text), parse_timestamp(&text));
                }
            }
        }
    }
}
