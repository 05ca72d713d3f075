//! Reads a time from a text, by a pattern's items.

use chrono::NaiveDate;
use chrono::format::{Fixed, Item, Numeric, Parsed};

use super::{PatternField, PatternItem, strip_word};
use crate::calendar::{MICROS_PER_SECOND, from_local, take_fraction, take_number, take_offset, to_micros};

pub(super) fn parse_percent(items: &[Item], mut text: &str) -> Option<i64> {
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

pub(super) fn parse_letters(items: &[PatternItem], mut text: &str) -> Option<i64> {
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
