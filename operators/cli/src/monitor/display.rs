//! Formats numbers and times for people.

/// Formats milliseconds since 1970, in UTC.
pub fn instant(time: i64, format: &str) -> String {
    chrono::DateTime::from_timestamp_millis(time).map_or("?".into(), |time| time.format(format).to_string())
}

pub fn time(time: i64) -> String {
    instant(time, "%Y-%m-%d %H:%M:%S")
}

pub fn duration(millis: f64) -> String {
    let seconds = (millis / 1e3) as u64;
    match seconds {
        0 if millis < 10.0 && millis.fract() > 0.0 => format!("{millis:.1} ms"),
        0 => format!("{millis:.0} ms"),
        1..60 => format!("{:.1} s", millis / 1e3),
        60..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        3600..86_400 => format!("{} h {} min", seconds / 3600, seconds % 3600 / 60),
        _ => format!("{} d {} h", seconds / 86_400, seconds % 86_400 / 3600),
    }
}

/// Formats a round number of milliseconds in its largest unit, such as `10 min`.
pub fn period(millis: i64) -> String {
    let units = [(86_400_000, "d"), (3_600_000, "h"), (60_000, "min")];
    let (unit, name) = units.into_iter().find(|(unit, _)| millis % unit == 0).unwrap_or((1000, "s"));
    format!("{} {name}", millis / unit)
}

pub fn number(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

/// Abbreviates a number for a chart's axis, such as `1.5M`.
pub fn short(value: f64) -> String {
    let (unit, name) =
        [(1e9, "G"), (1e6, "M"), (1e3, "k")].into_iter().find(|(unit, _)| value >= *unit).unwrap_or((1.0, ""));
    format!("{}{name}", (value / unit * 1e4).round() / 1e4)
}
