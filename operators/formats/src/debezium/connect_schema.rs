//! The Kafka Connect schemas in Debezium's events, and the conversion of their logical types to plain JSON.

use std::borrow::Cow;
use std::collections::HashMap;

use arrow::datatypes::{DataType, Field, Fields};
use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::{DateTime, NaiveTime};
use differential_deltalake_core::row::schema::{TIMESTAMP_NTZ, list_of, map_of, timestamp};
use serde::Deserialize;

use crate::json;

/// Delta has no infinite date or time, so infinities become the earliest and latest values that every engine reads.
const INFINITIES: [(&str, &str); 2] = [("0001-01-01", "T00:00:00"), ("9999-12-31", "T23:59:59.999999")];

/// If `raw` is the connector's encoding of minus or plus infinity for `target`, returns the date or time to store.
pub fn infinity(raw: &str, target: &DataType) -> Option<String> {
    let is_positive = match (raw.trim_matches('"'), raw.parse::<i64>(), target) {
        (_, _, other) if !other.is_temporal() => return None,
        ("infinity" | "+infinity", ..) => true,
        ("-infinity", ..) => false,
        // The largest and smallest milliseconds, as days, overflow 32 bits.
        (_, Ok(-622_191_234 | -2_147_472_692), DataType::Date32) => true,
        (_, Ok(-625_821_272 | -2_147_472_691), DataType::Date32) => false,
        (_, Ok(ticks), DataType::Timestamp(..))
            if [1, 1000].iter().any(|unit| (ticks / unit).unsigned_abs() / 100_000 == 92_233_720_368) =>
        {
            ticks > 0
        }
        _ => return None,
    };
    let (date, time) = INFINITIES[usize::from(is_positive)];
    Some(match target {
        DataType::Timestamp(_, zone) => format!("{date}{time}{}", if zone.is_some() { "Z" } else { "" }),
        _ => date.into(),
    })
}

#[derive(Debug, Deserialize)]
pub struct ConnectSchema {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    name: String,
    #[serde(default)]
    pub field: String,
    #[serde(default)]
    pub fields: Vec<ConnectSchema>,
    #[serde(alias = "values")]
    items: Option<Box<ConnectSchema>>,
    #[serde(default)]
    parameters: HashMap<String, serde_json::Value>,
}

/// A Connect logical type. The numbers are ticks per second.
#[derive(Clone, Copy)]
enum ConnectLogicalType {
    Decimal,
    ScaledDecimal,
    Days,
    Local(i64),
    TimeOfDay(i64),
    Text(fn() -> DataType),
}

impl ConnectSchema {
    fn logical(&self) -> Option<ConnectLogicalType> {
        const MILLI: i64 = 1_000;
        const MICRO: i64 = 1_000_000;
        const NANO: i64 = 1_000_000_000;
        let name = self.name.strip_prefix("io.debezium.").or(self.name.strip_prefix("org.apache.kafka.connect."))?;
        Some(match name {
            "data.Decimal" => ConnectLogicalType::Decimal,
            "data.VariableScaleDecimal" => ConnectLogicalType::ScaledDecimal,
            "time.Date" | "data.Date" => ConnectLogicalType::Days,
            "time.Timestamp" | "data.Timestamp" => ConnectLogicalType::Local(MILLI),
            "time.MicroTimestamp" => ConnectLogicalType::Local(MICRO),
            "time.NanoTimestamp" => ConnectLogicalType::Local(NANO),
            "time.Time" | "data.Time" => ConnectLogicalType::TimeOfDay(MILLI),
            "time.MicroTime" => ConnectLogicalType::TimeOfDay(MICRO),
            "time.NanoTime" => ConnectLogicalType::TimeOfDay(NANO),
            "time.ZonedTimestamp" | "time.IsoTimestamp" => ConnectLogicalType::Text(timestamp),
            _ => return None,
        })
    }

    fn parameter(&self, name: &str) -> Option<i64> {
        let value = self.parameters.get(name)?;
        value.as_i64().or_else(|| value.as_str()?.parse().ok())
    }

    pub fn columns(&self) -> Fields {
        self.fields.iter().map(|schema| Field::new(&schema.field, schema.data_type(), true)).collect()
    }

    fn data_type(&self) -> DataType {
        let item = || self.items.as_ref().map_or(DataType::Utf8, |item| item.data_type());
        match (self.logical(), &*self.kind) {
            (Some(ConnectLogicalType::Decimal), _) => {
                let scale = self.parameter("scale").unwrap_or(0).clamp(-1000, 1000);
                let precision =
                    self.parameter("connect.decimal.precision").map(|own| own.clamp(1, 1000) - scale.min(0));
                match precision.unwrap_or(38).max(scale) {
                    precision @ ..=38 => DataType::Decimal128(precision as u8, scale.max(0) as i8),
                    _ => DataType::Utf8,
                }
            }
            // No decimal type holds every such number, and a column's type cannot be changed later.
            (Some(ConnectLogicalType::ScaledDecimal), _) => DataType::Utf8,
            (Some(ConnectLogicalType::Days), _) => DataType::Date32,
            (Some(ConnectLogicalType::Local(_)), _) => TIMESTAMP_NTZ,
            (Some(ConnectLogicalType::Text(data_type)), _) => data_type(),
            (Some(ConnectLogicalType::TimeOfDay(_)), _) => DataType::Utf8,
            (_, "int8") => DataType::Int8,
            (_, "int16") => DataType::Int16,
            (_, "int32") => DataType::Int32,
            (_, "int64") => DataType::Int64,
            (_, "float" | "float32") => DataType::Float32,
            (_, "double" | "float64") => DataType::Float64,
            (_, "boolean") => DataType::Boolean,
            (_, "bytes") => DataType::Binary,
            (_, "array") => list_of(item(), true),
            (_, "map") => map_of(DataType::Utf8, item(), true),
            (_, "struct") if !self.fields.is_empty() => DataType::Struct(self.columns()),
            _ => DataType::Utf8,
        }
    }

    pub fn of_field(&self, name: &str, hint: usize) -> Option<&Self> {
        self.fields.get(hint).into_iter().chain(&self.fields).find(|schema| schema.field == name)
    }

    /// Converts the logical types in a value to plain JSON. Returns `None` if the value does not match the schema.
    pub fn plain<'a>(&self, raw: &'a str) -> Option<Cow<'a, str>> {
        let since_1970 = |ticks: i64| {
            let count = raw.parse::<i64>().ok()?;
            DateTime::from_timestamp(
                count.div_euclid(ticks),
                (count.rem_euclid(ticks) * (1_000_000_000 / ticks)) as u32,
            )
        };
        let text = match (self.logical(), raw.as_bytes().first()?) {
            (Some(_), _) if let Some(text) = infinity(raw, &self.data_type()) => text,
            (_, b'n') | (Some(ConnectLogicalType::Text(_)), _) => return Some(raw.into()),
            (Some(ConnectLogicalType::Decimal), b'"') => decimal(raw, self.parameter("scale").unwrap_or(0))?,
            (Some(ConnectLogicalType::Decimal), _) => return Some(raw.into()),
            (Some(ConnectLogicalType::ScaledDecimal), _) => {
                let parts = json::members(raw).ok()?;
                decimal(json::member(&parts, "value")?, json::member(&parts, "scale")?.parse().ok()?)?
            }
            (Some(ConnectLogicalType::Days), _) => {
                DateTime::from_timestamp(i64::from(raw.parse::<i32>().ok()?) * 86_400, 0)?.date_naive().to_string()
            }
            (Some(ConnectLogicalType::Local(ticks)), _) => format!("{:?}", since_1970(ticks)?.naive_utc()),
            (Some(ConnectLogicalType::TimeOfDay(ticks)), _) => {
                // MySQL's times are also durations, below zero and beyond a day.
                let count = raw.parse::<i64>().ok()?;
                let (seconds, part) = ((count / ticks).unsigned_abs(), (count % ticks).abs() * (1_000_000_000 / ticks));
                let time =
                    NaiveTime::from_num_seconds_from_midnight_opt((seconds % 3600) as u32, part as u32)?.to_string();
                format!("{}{:02}{}", if count < 0 { "-" } else { "" }, seconds / 3600, &time[2..])
            }
            (None, b'[') if let Some(item) = &self.items => {
                let items = json::items(raw).ok()?.into_iter().map(|raw| item.plain(raw));
                return Some(format!("[{}]", items.collect::<Option<Vec<_>>>()?.join(",")).into());
            }
            (None, b'{') => {
                let members = json::members(raw).ok()?.into_iter().enumerate().map(|(hint, (name, raw))| {
                    let schema = self.items.as_deref().or_else(|| self.of_field(&name, hint));
                    Some(format!(
                        "{}:{}",
                        serde_json::json!(name),
                        schema.map_or(Some(raw.into()), |schema| schema.plain(raw))?
                    ))
                });
                return Some(format!("{{{}}}", members.collect::<Option<Vec<_>>>()?.join(",")).into());
            }
            (None, _) => return Some(raw.into()),
        };
        Some(format!("\"{text}\"").into())
    }
}

/// The longest number that is read, in bytes. Converting it to digits takes quadratic time.
const MAX_NUMBER_BYTES: usize = 4096;

/// The decimal digits of a big-endian two's complement integer.
fn signed_digits(bytes: &[u8]) -> Option<String> {
    const BASE: u64 = 1_000_000_000;
    let is_negative = *bytes.first().filter(|_| bytes.len() <= MAX_NUMBER_BYTES)? >= 0x80;
    // The magnitude in base 10^9, lowest group first. A negative number's magnitude is its complement plus one.
    let mut groups = vec![0];
    let steps =
        bytes.iter().map(|byte| (256, if is_negative { !byte } else { *byte })).chain([(1, is_negative.into())]);
    for (factor, byte) in steps {
        let mut carry = u64::from(byte);
        for group in &mut groups {
            let sum = *group * factor + carry;
            (*group, carry) = (sum % BASE, sum / BASE);
        }
        if carry > 0 {
            groups.push(carry);
        }
    }
    let first = format!("{}{}", if is_negative { "-" } else { "" }, groups.pop()?);
    Some(groups.iter().rev().fold(first, |text, group| text + &format!("{group:09}")))
}

/// Formats a decimal from the Base64 of its unscaled value, a big-endian two's complement integer.
fn decimal(raw: &str, scale: i64) -> Option<String> {
    let bytes = BASE64_STANDARD.decode(&*json::string(raw).ok()?).ok()?;
    let unscaled = signed_digits(&bytes)?;
    let (sign, digits) = unscaled.split_at(usize::from(unscaled.starts_with('-')));
    Some(match scale {
        -1000..=0 => format!("{unscaled}{}", "0".repeat(if digits == "0" { 0 } else { -scale as usize })),
        1..=20_000 => {
            let digits = format!("{digits:0>0$}", scale as usize + 1);
            let (whole, fraction) = digits.split_at(digits.len() - scale as usize);
            format!("{sign}{whole}.{fraction}")
        }
        _ => return None,
    })
}
