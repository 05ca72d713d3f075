//! Options as string properties, for configuration files and the command line.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::{SinkConfig, SinkOptions};
use crate::error::{Result, bail, error, suggestion};

/// Every property that [`SinkOptions::set`] applies.
const PROPERTIES: &[&str] = &[
    "table_path",
    "table_name",
    "catalog",
    "write_mode",
    "merge_keys",
    "sequence_column",
    "delete_when",
    "tombstone_retention",
    "trigger",
    "app_id",
    "on_restart",
    "after_restore",
    "allow_empty",
    "compression",
    "memory_limit",
    "cache_size",
    "target_file_size",
    "partition_columns",
    "deletion_vectors",
    "max_files_with_vectors",
    "checkpoint_interval",
    "bucket_columns",
    "bucket_count",
    "zorder_columns",
    "cluster_columns",
    "change_data_feed",
    "optimize_write",
    "auto_compact",
    "auto_vacuum",
    "schema_evolution",
    "merge_schema",
    "overwrite_schema",
    "replace_partitions",
    "truncate_timestamps",
    "heartbeat",
    "column_names",
    "schema",
];

impl SinkOptions {
    /// Options from string properties, which must name the table.
    pub fn from_properties(properties: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>) -> Result<Self> {
        let set = |options: Self, (key, value): (_, _)| options.set(AsRef::as_ref(&key), AsRef::as_ref(&value));
        let options = properties.into_iter().try_fold(Self::new(""), set)?;
        options.validate()?;
        Ok(options)
    }

    /// Sets one option by its property name. A list is a JSON array, or names between commas.
    pub fn set(mut self, key: &str, value: &str) -> Result<Self> {
        let key = key.trim();
        if self.0.location.set(key, value)? {
            return Ok(self);
        }
        if key.starts_with("delta.") {
            return Ok(self.table_property(key, value));
        }
        Ok(match key {
            "table_name" => self.table_name(value),
            "write_mode" => self.write_mode(value.parse()?),
            "merge_keys" => self.merge_keys(list(key, value)?),
            "sequence_column" => self.sequence_column(value.trim()),
            "delete_when" => self.delete_when(value),
            "tombstone_retention" => self.tombstone_retention(duration(key, value)?),
            "trigger" => self.trigger(value.parse()?),
            "app_id" => self.app_id(value),
            "on_restart" => self.on_restart(value.parse()?),
            "after_restore" => self.after_restore(value.parse()?),
            "max_files_with_vectors" if value.trim().eq_ignore_ascii_case("off") => self.max_files_with_vectors(None),
            "max_files_with_vectors" => self.max_files_with_vectors(Some(count(key, value)? as usize)),
            "allow_empty" => self.allow_empty(switch(key, value)?),
            "compression" => self.compression(value.parse()?),
            "memory_limit" => self.memory_limit(size(key, value)?),
            "target_file_size" => self.target_file_size(size(key, value)?),
            "partition_columns" => self.partition_by(list(key, value)?),
            "deletion_vectors" => self.deletion_vectors(switch(key, value)?),
            "checkpoint_interval" => self.checkpoint_interval(count(key, value)?),
            "truncate_timestamps" => self.truncate_timestamps(switch(key, value)?),
            "heartbeat" if switch(key, value) == Ok(false) => self.heartbeat(None),
            "heartbeat" => self.heartbeat(Some(duration(key, value)?)),
            "column_names" => self.column_names(list(key, value)?),
            "schema" => self.schema(super::columns::parse(value)?),
            "bucket_columns" => Self(SinkConfig { bucket_columns: list(key, value)?, ..self.0 }),
            "bucket_count" => {
                Self(SinkConfig { bucket_count: Some(count(key, value)?.try_into().unwrap_or(u32::MAX)), ..self.0 })
            }
            "zorder_columns" => self.zorder_by(list(key, value)?),
            "cluster_columns" => self.cluster_by(list(key, value)?),
            "change_data_feed" => self.change_data_feed(switch(key, value)?),
            "optimize_write" => self.optimize_write(switch(key, value)?),
            "auto_compact" => self.auto_compact(switch(key, value)?),
            "auto_vacuum" => self.auto_vacuum(switch(key, value)?),
            "schema_evolution" => self.schema_evolution(switch(key, value)?),
            "merge_schema" => self.merge_schema(switch(key, value)?),
            "overwrite_schema" => self.overwrite_schema(switch(key, value)?),
            "replace_partitions" => self.replace_partitions(switch(key, value)?),
            _ => {
                let known = PROPERTIES.iter().copied();
                bail!(Options, "unknown property {key:?}{}; correct it, or leave it out", suggestion(key, known))
            }
        })
    }
}

impl SinkConfig {
    /// Sets one option, as [`SinkOptions::set`] does.
    pub fn set(self, key: &str, value: &str) -> Result<Self> {
        SinkOptions(self).set(key, value).map(Self::from)
    }
}

/// Reads a map of properties. Values may also be booleans, numbers and lists.
impl<'de> Deserialize<'de> for SinkOptions {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_properties(texts(deserializer)?).map_err(serde::de::Error::custom)
    }
}

/// The properties of a map, with each value as text.
pub fn texts<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<(String, String)>, D::Error> {
    let properties = BTreeMap::<String, Value>::deserialize(deserializer)?.into_iter();
    let texts = properties.filter_map(|(key, value)| match value {
        Value::Null => None,
        Value::String(text) => Some((key, text)),
        other => Some((key, other.to_string())),
    });
    Ok(texts.collect())
}

pub fn list(key: &str, value: &str) -> Result<Vec<String>> {
    let value = value.trim();
    if value.starts_with('[') {
        return serde_json::from_str(value)
            .map_err(|_| error!(Options, "`{key}` cannot be {value}; write [\"a\", \"b\"] or a,b"));
    }
    Ok(value.split(',').map(str::trim).filter(|name| !name.is_empty()).map(String::from).collect())
}

pub fn switch(key: &str, value: &str) -> Result<bool> {
    match value.trim().to_lowercase().as_str() {
        "true" | "on" | "yes" | "1" => Ok(true),
        "false" | "off" | "no" | "0" => Ok(false),
        _ => bail!(Options, "`{key}` cannot be {value:?}; use true or false"),
    }
}

pub fn count(key: &str, value: &str) -> Result<u64> {
    value.trim().parse().map_err(|_| error!(Options, "`{key}` cannot be {value:?}; use a whole number"))
}

pub fn duration(key: &str, value: &str) -> Result<Duration> {
    humantime::parse_duration(value.trim())
        .map_err(|_| error!(Options, "`{key}` cannot be {value:?}; use a duration such as 12h or 7d"))
}

pub fn size(key: &str, value: &str) -> Result<u64> {
    let text = value.trim().to_lowercase();
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let factor: Option<u64> = match unit.trim() {
        "" | "b" => Some(1),
        "kb" => Some(1_000),
        "mb" => Some(1_000_000),
        "gb" => Some(1_000_000_000),
        "k" | "kib" => Some(1 << 10),
        "m" | "mib" => Some(1 << 20),
        "g" | "gib" => Some(1 << 30),
        _ => None,
    };
    factor
        .and_then(|factor| factor.checked_mul(digits.parse().ok()?))
        .ok_or_else(|| error!(Options, "`{key}` cannot be {value:?}; use a size such as 500MB or 2GiB"))
}
