//! Infers the type of a column of text: the first type that holds all its values exactly.

use arrow::datatypes::DataType;
use differential_deltalake_core::row::schema::{TIMESTAMP_NTZ, timestamp};
use differential_deltalake_core::row::text;

const LONG: u16 = 1;
const DOUBLE: u16 = 1 << 1;
const DECIMAL: u16 = 1 << 2;
const BOOLEAN: u16 = 1 << 3;
const DATE: u16 = 1 << 4;
const INSTANT: u16 = 1 << 5;
const LOCAL_TIME: u16 = 1 << 6;
/// Not a type: every value is an integer in canonical form, so that no two different texts are the same number.
const PLAIN: u16 = 1 << 7;
/// Not a type either: every value is a whole number, such as `1` or `1.0`.
const WHOLE: u16 = 1 << 8;

/// The types that can hold all the values observed so far.
#[derive(Clone, Copy, Debug)]
pub struct TypeCandidates {
    allowed: u16,
    has_value: bool,
    /// The most digits before and after a decimal point.
    digits: (usize, usize),
}

impl Default for TypeCandidates {
    fn default() -> Self {
        Self { allowed: u16::MAX, has_value: false, digits: (0, 0) }
    }
}

impl TypeCandidates {
    pub fn of(value: &str) -> Self {
        let mut candidates = Self::default();
        candidates.observe(value);
        candidates
    }

    /// Whether a type that parses the values also preserves them. A long drops the zeros of `007`, a double may drop
    /// digits, and a timestamp would make up a zone.
    pub fn is_kept_by(&self, data_type: &DataType) -> bool {
        self.allowed
            & match data_type {
                integer if integer.is_integer() => LONG,
                DataType::Float32 | DataType::Float64 => DOUBLE,
                DataType::Decimal128(..) => DECIMAL | DOUBLE,
                DataType::Timestamp(_, Some(_)) => INSTANT,
                _ => return true,
            }
            != 0
    }

    /// The candidates for values that are text whatever they look like.
    pub fn text() -> Self {
        Self { allowed: 0, has_value: true, digits: (0, 0) }
    }

    /// Records that some value was normalized before it was observed, so that its text in the file differs.
    pub fn mark_normalized(&mut self) {
        self.allowed &= !PLAIN;
    }

    /// Whether the inferred type could turn two different texts into one number, as with `1.1` and `1.10`.
    pub fn merges_texts(&self) -> bool {
        self.data_type().is_numeric() && self.allowed & PLAIN == 0
    }

    /// Whether all values are whole numbers, and some are written with a point.
    pub fn has_integers_with_point(&self) -> bool {
        self.allowed & WHOLE != 0 && self.scale() > 0
    }

    /// The type that holds both these values and a column's earlier integers.
    pub fn type_with_integers(mut self) -> DataType {
        self.observe_integer("1");
        match self.data_type() {
            DataType::Decimal128(_, scale) if scale > 19 => DataType::Utf8,
            data_type => data_type,
        }
    }

    /// The most digits after a decimal point.
    pub fn scale(&self) -> usize {
        self.digits.1
    }

    pub fn is_text(&self) -> bool {
        self.allowed == 0
    }

    pub fn has_value(&self) -> bool {
        self.has_value
    }

    /// The fast path: observes the value if it is a short plain integer, as most are. Returns whether it was.
    #[inline]
    pub fn observe_integer(&mut self, value: &str) -> bool {
        let digits = value.strip_prefix('-').unwrap_or(value).as_bytes();
        let is_plain =
            matches!(digits, [b'0'] | [b'1'..=b'9', ..]) && digits.len() <= 15 && digits.iter().all(u8::is_ascii_digit);
        if is_plain {
            (self.allowed, self.has_value) =
                (self.allowed & (LONG | DOUBLE | DECIMAL | WHOLE | if value == "-0" { 0 } else { PLAIN }), true);
            self.digits.0 = self.digits.0.max(digits.len());
        }
        is_plain
    }

    /// Observes a JSON string, which cannot be a number or a boolean.
    pub fn observe_string(&mut self, value: &str) {
        self.observe(value);
        // JSON has no other way to write these numbers.
        if ["NaN", "inf", "-inf"].contains(&value) {
            return;
        }
        (self.allowed, self.has_value) = (self.allowed & (DATE | INSTANT | LOCAL_TIME), true);
    }

    pub fn observe(&mut self, value: &str) {
        if self.allowed == 0 || self.observe_integer(value) {
            return;
        }
        // These may also be ordinary words, so alone they do not make the column a double.
        if ["nan", "inf", "-inf", "infinity", "-infinity"].iter().any(|word| value.eq_ignore_ascii_case(word)) {
            self.allowed &= DOUBLE;
            return;
        }
        self.has_value = true;
        self.allowed &= match self.number(value) {
            Some(allowed) => allowed,
            None if text::boolean(value).is_some() => BOOLEAN,
            None if !value.starts_with(|first: char| first.is_ascii_digit()) => 0,
            None if text::date(value).is_some() => DATE | LOCAL_TIME,
            None if value.len() < 16 || text::instant(value).is_none() => 0,
            None if text::has_offset(value) => INSTANT,
            None => LOCAL_TIME,
        };
    }

    /// The types that can hold `value`, if it is a number. `007` and `+1555` are codes, whose exact text matters.
    fn number(&mut self, value: &str) -> Option<u16> {
        let unsigned = value.strip_prefix('-').unwrap_or(value);
        let (whole, rest) = unsigned.split_at(unsigned.bytes().take_while(u8::is_ascii_digit).count());
        let after_point = rest.strip_prefix('.').unwrap_or(rest);
        let (fraction, exponent) = after_point.split_at(after_point.bytes().take_while(u8::is_ascii_digit).count());
        if (whole.len() > 1 && whole.starts_with('0')) || whole.len() + fraction.len() == 0 {
            return None;
        }
        self.digits = (self.digits.0.max(whole.len()), self.digits.1.max(fraction.len()));
        let long = if rest.is_empty() && (whole.len() < 19 || value.parse::<i64>().is_ok()) { LONG } else { 0 };
        let is_whole = exponent.is_empty() && fraction.bytes().all(|digit| digit == b'0');
        let form = if is_whole { WHOLE } else { 0 };
        if exponent.is_empty() && whole.len() + fraction.len() <= 15 {
            return Some(long | form | DOUBLE | DECIMAL);
        }
        // A double is exact enough if it prints the same digits again.
        let double = text::float::<f64>(value)?.abs();
        let digits = format!("{whole}{fraction}");
        let digits = digits.trim_matches('0');
        let printed = format!("{double:.*e}", digits.len().clamp(1, 40) - 1).replace('.', "");
        let shortest = format!("{double:e}").replace('.', "");
        let exact = digits.is_empty() || [printed, shortest].iter().any(|text| text.starts_with(&format!("{digits}e")));
        let double = if exact { DOUBLE } else { 0 };
        let plain = if rest.is_empty() { PLAIN } else { 0 };
        Some(long | form | double | plain | if exponent.is_empty() { DECIMAL } else { 0 })
    }

    pub fn merge(&mut self, other: TypeCandidates) {
        self.allowed &= other.allowed;
        self.has_value |= other.has_value;
        self.digits = (self.digits.0.max(other.digits.0), self.digits.1.max(other.digits.1));
    }

    pub fn data_type(&self) -> DataType {
        let allows = |kind: u16| self.has_value && self.allowed & kind != 0;
        match () {
            () if allows(LONG) => DataType::Int64,
            () if allows(DECIMAL) && self.digits.1 == 0 && (19..=38).contains(&self.digits.0) => {
                DataType::Decimal128(38, 0)
            }
            () if allows(DOUBLE) => DataType::Float64,
            () if allows(DECIMAL) && self.digits.0 + self.digits.1 <= 38 => {
                DataType::Decimal128(38, self.digits.1 as i8)
            }
            () if allows(BOOLEAN) => DataType::Boolean,
            () if allows(DATE) => DataType::Date32,
            () if allows(INSTANT) => timestamp(),
            () if allows(LOCAL_TIME) => TIMESTAMP_NTZ,
            () => DataType::Utf8,
        }
    }
}

#[cfg(test)]
mod tests {
    use differential_deltalake_core::row::schema::type_name;

    use super::*;

    #[test]
    fn a_column_gets_the_first_type_that_loses_nothing() {
        let cases: &[(&[&str], &str)] = &[
            (&["1", "-20", "0"], "long"),
            (&["1", "007"], "string"),
            (&["+15551234"], "string"),
            (&["1", "2.5", "1e-3", "NaN", "0.30000000000000004", "0.10000000000000001"], "double"),
            (&["nan"], "string"),
            (&["9223372036854775807"], "long"),
            (&["9223372036854775808"], "decimal(38,0)"),
            (&["9007199254740993", "0.5"], "decimal(38,1)"),
            (&["0.12345678901234567891"], "decimal(38,20)"),
            (&["1e999"], "string"),
            (&["true", "FALSE"], "boolean"),
            (&["2024-02-29"], "date"),
            (&["2023-02-29"], "string"),
            (&["2024-01-02T03:04:05Z", "2024-01-02 03:04:05+01:00"], "timestamp"),
            (&["2024-01-02 03:04:05.5", "2024-01-02 03:04"], "timestamp_ntz"),
            (&["2024-01-02T03:04:05Z", "2024-01-02 03:04:05"], "string"),
            (&["1", "1.2.3"], "string"),
            (&[], "string"),
        ];
        for (values, expected) in cases {
            let mut candidates = TypeCandidates::default();
            for value in *values {
                candidates.observe(value);
            }
            assert_eq!(type_name(&candidates.data_type()), *expected, "{values:?}");
        }
    }
}
