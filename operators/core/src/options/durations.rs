//! Durations in table properties, in Spark's syntax: `interval 1 week 2 days`, or just `30 days`.

use std::time::Duration;

/// Each unit's length in microseconds, longest first. Months and years have no fixed length, and Spark refuses them
/// too.
const UNITS: [(&str, u64); 7] = [
    ("week", 604_800_000_000),
    ("day", 86_400_000_000),
    ("hour", 3_600_000_000),
    ("minute", 60_000_000),
    ("second", 1_000_000),
    ("millisecond", 1_000),
    ("microsecond", 1),
];

pub fn parse(text: &str) -> Option<Duration> {
    let text = text.to_lowercase();
    let mut words = text.split_whitespace().peekable();
    words.next_if_eq(&"interval");
    words.peek()?;
    let mut micros = 0i128;
    while let Some(word) = words.next() {
        let number = if ["+", "-"].contains(&word) { format!("{word}{}", words.next()?) } else { word.into() };
        let unit = words.next()?;
        let (_, length) = UNITS.into_iter().find(|(name, _)| unit.strip_suffix('s').unwrap_or(unit) == *name)?;
        // Only seconds may have a fraction.
        micros = micros.checked_add(match number.contains('.') {
            true if length == 1_000_000 => (number.parse::<f64>().ok()? * 1e6).round() as i128,
            _ => i128::from(number.parse::<i64>().ok()?) * i128::from(length),
        })?;
    }
    u64::try_from(micros).ok().map(Duration::from_micros)
}

/// Formats a duration with a single unit, which every engine reads alike. Engines built on the Delta kernel ignore
/// whatever follows the first unit.
pub fn plain(duration: Duration) -> String {
    let micros = duration.as_micros();
    // Days are more usual than weeks.
    let (name, length) =
        UNITS[1..].iter().find(|(_, length)| micros.is_multiple_of((*length).into())).unwrap_or(&UNITS[6]);
    format!("interval {} {name}s", micros / u128::from(*length))
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn durations_are_read_as_spark_reads_them() {
        for (text, millis) in [
            ("30 days", 30 * 86_400_000),
            (" INTERVAL 1 Week  2 day ", 9 * 86_400_000),
            ("interval 2 hours - 30 minutes", 90 * 60_000),
            ("+1.5 seconds", 1500),
            ("interval 0 hours", 0),
        ] {
            assert_eq!(parse(text), Some(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "interval", "30", "30days", "1 month", "-1 day", "1.5 days", "7 days 3", "1e400. seconds"] {
            assert_eq!(parse(text), None, "{text}");
        }
    }

    #[test]
    fn fuzz_durations() {
        let words = ["interval", "1", "-", "+2", "9223372036854775807", "1.e99", "0.5", "weeks", "second", "days", "é"];
        let (mut rng, mut parsed) = (StdRng::seed_from_u64(1), 0);
        for _ in 0..50_000 {
            let text: Vec<_> = (0..rng.random_range(0..6)).map(|_| *words.choose(&mut rng).unwrap()).collect();
            if let Some(duration) = parse(&text.join(" ")) {
                assert_eq!(parse(&plain(duration)), Some(duration));
                parsed += 1;
            }
        }
        assert!(parsed > 100);
    }
}
