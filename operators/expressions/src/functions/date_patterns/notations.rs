//! Turns a pattern's text into its items, and decides whether it is in Java's notation or in PostgreSQL's.

use chrono::format::StrftimeItems;
use datafusion_common::{Result, plan_err};

use super::{Case, Notation, Pattern, PatternField, PatternItem, PatternItems, strip_word};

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
pub(super) const WORDS: &str = "YYYY YY IYYY IW ID Q MONTH MON MM MI MS WW DDD DD DAY DY D HH24 HH12 HH SS US FF1 FF2 FF3 \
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
