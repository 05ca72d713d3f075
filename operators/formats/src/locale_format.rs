//! Locale formats: normalizes numbers and dates as people write them, such as `1.234,5`, for the strict parser.
//!
//! There are two *variants*. Variant 0 has a decimal point or the day first, and variant 1 a decimal comma or the month
//! first. A value that only one variant accepts is a vote for it. `csv::choose_locale` counts the votes.

use std::borrow::Cow;

use arrow::datatypes::DataType;
use chrono::{Month, NaiveDate};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DateOrder {
    Dmy,
    Mdy,
    Ymd,
    /// Only ISO 8601 is a date.
    None,
}

pub fn is_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

/// Normalizes a number to a decimal point and no thousands separators. `comma` says that it has a decimal comma.
pub fn number(text: &str, comma: bool) -> Option<Cow<'_, str>> {
    let (point, group) = if comma { (',', '.') } else { ('.', ',') };
    // Accounting writes negative numbers as `(1.5)` or `1.5-`. Without decimals, those are more likely labels.
    let in_accounts = text.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')).or(text.strip_suffix('-'));
    if let Some(rest) = text.strip_prefix('−').or(in_accounts.filter(|rest| rest.contains(point))) {
        let plain = rest.starts_with(|c: char| c.is_ascii_digit()) && !rest.ends_with('-');
        return Some(format!("-{}", plain.then(|| number(rest, comma))??).into());
    }
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    let is_whole = |c: char| c.is_ascii_digit() || [group, '\'', '’', '\u{a0}', '\u{202f}'].contains(&c);
    let (whole, rest) = unsigned.split_at(unsigned.find(|c| !is_whole(c)).unwrap_or(unsigned.len()));
    let tail = rest.strip_prefix(point).unwrap_or(rest);
    let (fraction, exponent) = tail.split_at(tail.bytes().take_while(u8::is_ascii_digit).count());
    let power = exponent.strip_prefix(['e', 'E']).map(|power| power.strip_prefix(['-', '+']).unwrap_or(power));
    if !(exponent.is_empty() || power.is_some_and(|power| !power.is_empty() && is_digits(power)))
        || (fraction.is_empty() && (whole.is_empty() || (comma && tail.len() < rest.len())))
    {
        return None;
    } else if is_digits(whole) && (!comma || tail.len() == rest.len()) {
        return Some(text.into());
    }
    let mut groups = whole.split(|c: char| !c.is_ascii_digit());
    let first = groups.next()?;
    if first.len() < whole.len()
        && !((1..=3).contains(&first.len()) && !first.starts_with('0') && groups.all(|group| group.len() == 3))
    {
        return None;
    }
    let mut plain: String =
        text[..text.len() - rest.len()].chars().filter(|c| c.is_ascii_digit() || *c == '-').collect();
    plain.extend([if tail.len() < rest.len() { "." } else { "" }, tail]);
    Some(plain.into())
}

/// Whether the text looks like ISO 8601, which is left to the strict parser.
pub fn is_iso(text: &str) -> bool {
    let bytes = text.as_bytes();
    bytes.len() >= 10
        && (bytes[4], bytes[7]) == (b'-', b'-')
        && (bytes.len() == 10 || (bytes.get(13) == Some(&b':') && !text.ends_with(['M', 'm'])))
}

/// Normalizes a date with an optional time to ISO 8601. Also returns whether its year had two digits. `given` overrides
/// `month_first`.
pub fn date_time(text: &str, month_first: bool, given: Option<DateOrder>) -> Option<(String, bool)> {
    if !(6..=48).contains(&text.len()) || given == Some(DateOrder::None) {
        return None;
    }
    let (mut parts, mut marks, mut rest) = ([""; 3], [""; 3], text);
    for (part, mark) in parts.iter_mut().zip(&mut marks) {
        let is_word = rest.starts_with(|c: char| c.is_ascii_alphabetic());
        (*part, rest) = rest.split_at(
            rest.bytes().take_while(|b| if is_word { b.is_ascii_alphabetic() } else { b.is_ascii_digit() }).count(),
        );
        (*mark, rest) = rest.split_at(rest.bytes().take_while(|byte| b"/.-, ".contains(byte)).count());
        if part.is_empty() || (mark.is_empty() && !rest.is_empty() && !rest.starts_with('T')) {
            return None;
        }
    }
    let [a, b, c] = parts;
    let is_numeric = is_digits(a) && is_digits(b);
    if is_numeric && (marks[0] != marks[1] || !["/", ".", "-"].contains(&marks[0]))
        || !["", " ", ", ", "  "].contains(&marks[2])
    {
        return None;
    }
    let [year, month, day] = match given {
        _ if !is_digits(a) => [c, a, b],
        _ if a.len() == 4 => [a, b, c],
        Some(DateOrder::Ymd) if c.len() != 4 => [a, b, c],
        _ if !is_numeric => [c, b, a],
        Some(DateOrder::Mdy) => [c, a, b],
        // Nobody writes the month first between full stops.
        None if month_first && marks[0] != "." => [c, a, b],
        _ => [c, b, a],
    };
    // Versions and codes look like dates unless they are written out in full.
    let is_full = day.len() == 2 && month.len() == 2;
    let is_short = year.len() == 2;
    if day.len() > 2
        || (is_numeric
            && (month.len() > 2 || (marks[0] != "/" && (is_short || (a.len() == 4 && marks[0] == ".")) && !is_full)))
        || !(is_short || year.len() == 4)
    {
        return None;
    }
    let month = month.parse().ok().or_else(|| Some(month.parse::<Month>().ok()?.number_from_month()))?;
    // Two-digit years follow POSIX: 1969 to 2068.
    let year = year
        .parse()
        .map(|year: i32| {
            year + if !is_short {
                0
            } else if year < 69 {
                2000
            } else {
                1900
            }
        })
        .ok()?;
    let date = NaiveDate::from_ymd_opt(year, month, day.parse().ok()?)?;
    Some((
        if rest.is_empty() {
            date.to_string()
        } else {
            format!("{date}T{}", time_of_day(rest.strip_prefix('T').unwrap_or(rest))?)
        },
        is_short,
    ))
}

/// Normalizes a time of day to `HH:MM:SS` on a 24-hour clock, and keeps any zone as written.
fn time_of_day(text: &str) -> Option<String> {
    let (time, rest) =
        text.split_at(text.bytes().take_while(|byte| byte.is_ascii_digit() || b":.".contains(byte)).count());
    let ((hour, minutes), rest) = (time.split_once(':')?, rest.trim_start());
    let hour: u8 = hour.parse().ok()?;
    let half = ["am", "pm"].iter().position(|half| rest.get(..2).is_some_and(|first| first.eq_ignore_ascii_case(half)));
    let (hour, zone) = match half {
        Some(half) => ((1..=12).contains(&hour).then_some(hour % 12 + 12 * half as u8)?, rest[2..].trim_start()),
        None => (hour, rest),
    };
    Some(format!("{hour:02}:{minutes}{}{zone}", if minutes.contains(':') { "" } else { ":00" }))
}

/// How a column's values are written.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct LocaleFormat {
    pub variant: usize,
    pub order: Option<DateOrder>,
}

impl LocaleFormat {
    /// Normalizes a value for the strict parser. `None` if that parser would misread it, as `1.5` among decimal commas.
    pub fn normalize<'a>(self, text: &'a str, target: &DataType) -> Option<Cow<'a, str>> {
        let text = text.trim();
        if target.is_numeric() {
            number(text, self.variant == 1)
                .or_else(|| (self.variant == 0 || !text.contains('.')).then_some(text.into()))
        } else if target.is_temporal() && !is_iso(text) {
            Some(date_time(text, self.variant == 1, self.order).map_or(text.into(), |(iso, _)| iso.into()))
        } else {
            Some(text.into())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_lose_their_groups_and_keep_their_digits() {
        let cases = [
            ("1,5", None, Some("1.5")),
            ("1,234", Some("1234"), Some("1.234")),
            ("0,125", None, Some("0.125")),
            ("-1.234,50", None, Some("-1234.50")),
            ("1,234,567.5e-3", Some("1234567.5e-3"), None),
            ("1\u{a0}234,5", None, Some("1234.5")),
            ("1,23,4", None, None),
            ("(1.5)", Some("-1.5"), None),
            ("1,5-", None, Some("-1.5")),
            ("−7", Some("-7"), Some("-7")),
            ("(1)", None, None),
            ("1,", None, None),
            ("-", None, None),
            ("5'10", None, None),
        ];
        for (text, point, comma) in cases {
            assert_eq!((number(text, false).as_deref(), number(text, true).as_deref()), (point, comma), "{text}");
        }
    }

    #[test]
    fn dates_become_iso_and_versions_do_not() {
        let cases = [
            ("1/2/2024", Some("2024-02-01"), Some("2024-01-02")),
            ("13-02-2024 9:05", Some("2024-02-13T09:05:00"), None),
            ("2/13/2024 12:05:01 AM", None, Some("2024-02-13T00:05:01")),
            ("01.02.2024", Some("2024-02-01"), Some("2024-02-01")),
            ("2024/2/1T23:00:00Z", Some("2024-02-01T23:00:00Z"), Some("2024-02-01T23:00:00Z")),
            ("February 1, 2024", Some("2024-02-01"), Some("2024-02-01")),
            ("01-FEB-69", Some("1969-02-01"), Some("1969-02-01")),
            ("1.2.24", None, None),
            ("2024.1.2", None, None),
            ("1 2 2024", None, None),
            ("30/02/2024", None, None),
            ("1/2/2024.", None, None),
        ];
        for (text, day_first, month_first) in cases {
            let read = [false, true].map(|month_first| date_time(text, month_first, None).map(|(iso, _)| iso));
            assert_eq!([read[0].as_deref(), read[1].as_deref()], [day_first, month_first], "{text}");
        }
    }
}
