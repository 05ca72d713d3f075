//! A source's options.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use arrow::datatypes::SchemaRef;
use differential_deltalake_core::error::{Error, Result, bail, error, suggestion};
use differential_deltalake_core::options::{
    DEFAULT_APP_ID, TableLocation, count, duration, list, strings, switch, texts,
};
use serde::{Deserialize, Deserializer};

use super::follower::OpenedSourceTable;
use crate::runtime;
use crate::store::Store;

const PROPERTIES: &[&str] = &[
    "table_path",
    "cache_size",
    "at_version",
    "at_time",
    "at_epoch",
    "changes_from",
    "until_version",
    "follow",
    "poll_interval",
    "columns",
    "filter",
    "app_id",
    "original_epochs",
    "by_bucket",
    "name",
    "reload",
];

/// What a source reads first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourceStart {
    Latest,
    Version(u64),
    Time(SystemTime),
    Epoch(i64),
    /// No snapshot, only the changes from this version on.
    Changes(u64),
}

/// What a source reads of a table. By default that is a snapshot of its latest version.
///
/// ```
/// use differential_deltalake::SourceOptions;
///
/// let options = SourceOptions::new("lake/flights").columns(["carrier", "dest"]).filter("month = 7").follow(true);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct SourceOptions(SourceConfig);

/// The values of a [`SourceOptions`], as the other crates of this library read them.
#[derive(Clone, Debug)]
pub struct SourceConfig {
    pub location: TableLocation,
    pub start: SourceStart,
    pub until: Option<u64>,
    pub follow: bool,
    pub poll_interval: Option<Duration>,
    pub columns: Option<Vec<String>>,
    pub filter: Option<String>,
    pub app_id: String,
    pub original_epochs: bool,
    pub by_bucket: bool,
    pub name: Option<String>,
    pub reload: bool,
    /// The SQL query that the source's rows feed, if any.
    pub purpose: String,
    /// Whether the table stands for stored state: when that is restored, the source reads its stored version again.
    pub is_state: bool,
    /// A filter that the rows must pass later anyway. It is no part of the selection, and is ignored if it is not valid.
    pub implied_filter: Option<String>,
    /// Whether the sinks' positions are ignored, because they repair their tables in the snapshot's epoch.
    pub starts_over: bool,
    /// Whether the versions that were committed while the dataflow was stopped share one epoch, as a snapshot would.
    pub catches_up_at_once: bool,
    /// The error of what writes the table, if that is a part of this program and has failed.
    pub writer_failure: Arc<OnceLock<Error>>,
}

impl SourceConfig {
    pub fn new(table: impl Into<TableLocation>) -> Self {
        Self {
            location: table.into(),
            start: SourceStart::Latest,
            until: None,
            follow: false,
            poll_interval: None,
            columns: None,
            filter: None,
            app_id: DEFAULT_APP_ID.into(),
            original_epochs: false,
            by_bucket: false,
            name: None,
            reload: false,
            purpose: String::new(),
            is_state: false,
            implied_filter: None,
            starts_over: false,
            catches_up_at_once: false,
            writer_failure: Arc::default(),
        }
    }

    /// Sets one option, as [`SourceOptions::set`] does.
    pub fn set(self, key: &str, value: &str) -> Result<Self> {
        SourceOptions(self).set(key, value).map(Self::from)
    }
}

#[doc(hidden)]
impl From<SourceOptions> for SourceConfig {
    fn from(options: SourceOptions) -> Self {
        options.0
    }
}

#[doc(hidden)]
impl From<SourceConfig> for SourceOptions {
    fn from(config: SourceConfig) -> Self {
        Self(config)
    }
}

impl SourceOptions {
    /// Default options for an existing table. Property: `table_path`.
    pub fn new(table: impl Into<TableLocation>) -> Self {
        Self(SourceConfig::new(table))
    }

    /// The table that these options read.
    pub fn location(&self) -> &TableLocation {
        &self.0.location
    }

    /// Begins with a snapshot of this version.
    pub fn at_version(self, version: u64) -> Self {
        Self(SourceConfig { start: SourceStart::Version(version), ..self.0 })
    }

    /// Begins with a snapshot of the version that was the latest at this time. As a property, in RFC 3339.
    pub fn at_time(self, time: SystemTime) -> Self {
        Self(SourceConfig { start: SourceStart::Time(time), ..self.0 })
    }

    /// Begins with a snapshot of the version that holds the stream's updates up to and including this epoch.
    pub fn at_epoch(self, epoch: i64) -> Self {
        Self(SourceConfig { start: SourceStart::Epoch(epoch), ..self.0 })
    }

    /// Skips the snapshot, and reads the changes of this version and of each later one up to the latest.
    pub fn changes_from(self, version: u64) -> Self {
        Self(SourceConfig { start: SourceStart::Changes(version), ..self.0 })
    }

    /// Continues with the changes of each later version, up to and including this one.
    pub fn until_version(self, version: u64) -> Self {
        Self(SourceConfig { until: Some(version), ..self.0 })
    }

    /// Continues with the changes of each later version, and waits for new versions.
    pub fn follow(self, follow: bool) -> Self {
        Self(SourceConfig { follow, ..self.0 })
    }

    /// How often to poll for a new version. Default: 20 ms in a local folder, and otherwise 500 ms.
    pub fn poll_interval(self, interval: Duration) -> Self {
        Self(SourceConfig { poll_interval: Some(interval), ..self.0 })
    }

    /// Reads only these columns, in this order. For serde rows they name the columns of a tuple.
    pub fn columns(self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self(SourceConfig { columns: Some(strings(columns)), ..self.0 })
    }

    /// Reads only the rows for which a SQL condition holds, and skips the files and row groups that have none.
    ///
    /// It compares columns with literals, as in `day >= '2024-03-01' AND (origin IN ('JFK', 'LGA') OR dest IS NULL)`.
    pub fn filter(self, condition: impl Into<String>) -> Self {
        Self(SourceConfig { filter: Some(condition.into()), ..self.0 })
    }

    /// The stream that [`at_epoch`](Self::at_epoch) and [`original_epochs`](Self::original_epochs) refer to.
    pub fn app_id(self, app_id: impl Into<String>) -> Self {
        Self(SourceConfig { app_id: app_id.into(), ..self.0 })
    }

    /// Gives updates the epochs at which a sink wrote them, and reads a `changelog` as the collection that made it.
    pub fn original_epochs(self, original_epochs: bool) -> Self {
        Self(SourceConfig { original_epochs, ..self.0 })
    }

    /// Reads each bucket on one worker, for `Joins::local_join`.
    pub fn by_bucket(self, by_bucket: bool) -> Self {
        Self(SourceConfig { by_bucket, ..self.0 })
    }

    /// A name that keeps the stored positions apart when one dataflow has two sources of the same table.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self(SourceConfig { name: Some(name.into()), ..self.0 })
    }

    /// Reads the table from its start in every run, and stores no position. That suits a lookup table.
    pub fn reload(self, reload: bool) -> Self {
        Self(SourceConfig { reload, ..self.0 })
    }

    /// Sets an option of the object store, such as `aws_region`. Property: `storage.KEY`.
    pub fn storage_option(self, key: impl Into<String>, value: impl Into<String>) -> Self {
        Self(SourceConfig { location: self.0.location.storage_option(key, value), ..self.0 })
    }

    /// Reads the log, and returns the schema of the source's batches at its last version, or at the table's latest.
    pub fn read_schema(&self) -> Result<SchemaRef> {
        let schema =
            runtime::on_own_thread(|| Ok(OpenedSourceTable::new(&Store::open(self.location())?, &self.0)?.schema()));
        schema.map(Arc::new).map_err(|error| error.at(self.location()))
    }

    /// Builds options from the key-value pairs that [`set`](Self::set) takes. They must include `table_path`.
    pub fn from_properties(properties: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>) -> Result<Self> {
        let set = |options: Self, (key, value): (_, _)| options.set(AsRef::as_ref(&key), AsRef::as_ref(&value));
        let options = properties.into_iter().try_fold(Self::new(""), set)?;
        if options.location().is_missing() {
            bail!(Options, "a source has no `table_path`; set it to a folder or a URL");
        }
        Ok(options)
    }

    /// Sets one option by its method's name, or `storage.KEY` or `cache_size`.
    pub fn set(mut self, key: &str, value: &str) -> Result<Self> {
        let key = key.trim();
        if self.0.location.set(key, value)? {
            return Ok(self);
        }
        let bad = |form: &str| error!(Options, "`{key}` cannot be {value:?}; use {form}");
        Ok(match key {
            "at_version" => self.at_version(count(key, value)?),
            "at_time" => {
                let time = chrono::DateTime::parse_from_rfc3339(value.trim());
                let time =
                    time.or_else(|_| chrono::DateTime::parse_from_rfc3339(&format!("{}T00:00:00Z", value.trim())));
                self.at_time(time.map_err(|_| bad("a time such as 2024-03-01T12:00:00Z"))?.into())
            }
            "at_epoch" => self.at_epoch(value.trim().parse().map_err(|_| bad("a whole number"))?),
            "changes_from" => self.changes_from(count(key, value)?),
            "until_version" => self.until_version(count(key, value)?),
            "follow" => self.follow(switch(key, value)?),
            "poll_interval" => self.poll_interval(duration(key, value)?),
            "columns" => self.columns(list(key, value)?),
            "filter" => self.filter(value),
            "app_id" => self.app_id(value),
            "original_epochs" => self.original_epochs(switch(key, value)?),
            "by_bucket" => self.by_bucket(switch(key, value)?),
            "name" => self.name(value),
            "reload" => self.reload(switch(key, value)?),
            _ => {
                let near = suggestion(key, PROPERTIES.iter().copied());
                bail!(Options, "unknown source property {key:?}{near}; correct it, or leave it out")
            }
        })
    }
}

/// Deserializes from a map of properties, as `SinkOptions` does.
impl<'de> Deserialize<'de> for SourceOptions {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_properties(texts(deserializer)?).map_err(serde::de::Error::custom)
    }
}
