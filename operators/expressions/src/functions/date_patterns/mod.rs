//! Patterns that write and read times: Java's `yyyy-MM-dd`, PostgreSQL's `YYYY-MM-DD`, and `%Y-%m-%d`.

mod notations;
mod reading;

use std::fmt::Write;

use chrono::format::{Fixed, Item};
use chrono::{Datelike, NaiveDateTime, Timelike};
use datafusion_common::{Result, exec_datafusion_err, exec_err, plan_err};
use reading::{parse_letters, parse_percent};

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

fn strip_word<'a>(text: &'a str, word: &str) -> Option<&'a str> {
    text.split_at_checked(word.len()).filter(|(start, _)| start.eq_ignore_ascii_case(word)).map(|(_, rest)| rest)
}

impl Pattern {
    pub fn format(&self, time: NaiveDateTime) -> Result<String> {
        // Each notation has its own way to write other years.
        if !(1..=9999).contains(&time.year()) {
            return exec_err!("a pattern writes only the years 1 to 9999, so {time} needs a cast to string");
        }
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
        let parts: Vec<_> = notations::WORDS.split_whitespace().chain(others).chain([" "]).collect();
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
