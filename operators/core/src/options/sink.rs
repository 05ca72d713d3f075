//! The builder of a sink's options.

use std::time::Duration;

use arrow::datatypes::SchemaRef;

use super::{
    AfterRestore, CONSTRAINT_PREFIX, Compression, RETENTIONS, Restart, SinkConfig, TableLocation, Trigger, WriteMode,
    durations, strings,
};

/// How a sink writes its table.
///
/// Options are checked when the sink starts, and a bad one is an error from every worker's handle.
///
/// ```
/// # use differential_deltalake_core::options as differential_deltalake;
/// use differential_deltalake::{SinkOptions, WriteMode};
///
/// let typed = SinkOptions::new("lake/customers").write_mode(WriteMode::Upsert).merge_keys(["id"]);
/// let from_text = SinkOptions::from_properties([
///     ("table_path", "lake/customers"),
///     ("write_mode", "upsert"),
///     ("merge_keys", "id"),
/// ])?;
/// assert_eq!(format!("{typed:?}"), format!("{from_text:?}"));
/// # Ok::<(), differential_deltalake_core::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct SinkOptions(pub(super) SinkConfig);

#[doc(hidden)]
impl From<SinkOptions> for SinkConfig {
    fn from(options: SinkOptions) -> Self {
        options.0
    }
}

#[doc(hidden)]
impl From<SinkConfig> for SinkOptions {
    fn from(config: SinkConfig) -> Self {
        Self(config)
    }
}

impl SinkOptions {
    /// Default options for a table, which is created if it does not exist. Property: `table_path`.
    pub fn new(table: impl Into<TableLocation>) -> Self {
        Self(SinkConfig::new(table))
    }

    /// The table that these options write.
    pub fn location(&self) -> &TableLocation {
        &self.0.location
    }

    /// The name kept in a new table's metadata. It also stands for the table in metrics and logs.
    ///
    /// If the [location](TableLocation::catalog) has a catalog, it is the table's name there.
    pub fn table_name(mut self, name: impl Into<String>) -> Self {
        self.0.table_name = Some(name.into());
        self.0.location.name.clone_from(&self.0.table_name);
        self
    }

    /// Sets a `delta.*` property of a new table, such as `delta.logRetentionDuration`.
    ///
    /// The retention properties, `delta.enableTypeWidening`, `delta.feature.timestampNtz` and `delta.feature.variantType`
    /// also apply to an existing table.
    pub fn table_property(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        let (key, value) = (key.into(), value.into());
        // Spark finds a constraint only by its name in lower case.
        let key = if key.starts_with(CONSTRAINT_PREFIX) { key.to_lowercase() } else { key };
        let duration = durations::parse(&value).filter(|_| RETENTIONS.contains(&key.as_str()));
        self.0.table_properties.insert(key, duration.map_or(value, durations::plain));
        self
    }

    /// Gives a new table a CHECK constraint: a condition in Spark SQL that every row must make true.
    ///
    /// It needs the cargo feature `constraints`. Property: `delta.constraints.NAME`.
    pub fn constraint(self, name: &str, condition: impl Into<String>) -> Self {
        self.table_property(format!("{CONSTRAINT_PREFIX}{name}"), condition)
    }

    /// Sets an option of the object store, such as `aws_region`. Property: `storage.KEY`.
    pub fn storage_option(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.0.location = self.0.location.storage_option(key, value);
        self
    }

    /// How updates change the table. Default: [`WriteMode::Mirror`].
    pub fn write_mode(mut self, mode: WriteMode) -> Self {
        self.0.write_mode = mode;
        self
    }

    /// The columns that identify a row. Needed by `upsert`; optional in `mirror` and `overwrite`.
    pub fn merge_keys(mut self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.0.merge_keys = strings(columns);
        self
    }

    /// In `upsert` and `history`, the integer, decimal, date or timestamp column whose highest value wins for a key.
    pub fn sequence_column(mut self, column: impl Into<String>) -> Self {
        self.0.sequence_column = Some(column.into());
        self
    }

    /// In `upsert` and `history`, a condition such as `op = 'D'`. A row that meets it deletes its key.
    pub fn delete_when(mut self, condition: impl Into<String>) -> Self {
        self.0.delete_when = Some(condition.into());
        self
    }

    /// How long a deleted key's sequence is remembered, so that an older update cannot revive it. Default: 7 days.
    pub fn tombstone_retention(mut self, retention: Duration) -> Self {
        self.0.tombstone_retention = Some(retention);
        self
    }

    /// When to commit. Default: [`Trigger::Progress`].
    pub fn trigger(mut self, trigger: Trigger) -> Self {
        self.0.trigger = trigger;
        self
    }

    /// The stream's identity, under which the table stores its progress. Default: `default`.
    pub fn app_id(mut self, app_id: impl Into<String>) -> Self {
        self.0.app_id = app_id.into();
        self
    }

    /// What the program feeds after a restart.
    ///
    /// The default is [`Restart::Resume`]. Unless the dataflow stores its state with `persist`, `mirror` and `overwrite`
    /// have no default, and refuse stored progress until it is set.
    pub fn on_restart(mut self, restart: Restart) -> Self {
        self.0.on_restart = Some(restart);
        self
    }

    /// How the stream goes on after another program's RESTORE or REPLACE has undone some of its commits.
    ///
    /// There is no default: the sink stops, and refuses to start until this is set. Only one run needs it.
    pub fn after_restore(mut self, choice: AfterRestore) -> Self {
        self.0.after_restore = Some(choice);
        self
    }

    /// Lets [`Restart::Reconcile`] delete every row of the table.
    pub fn allow_empty(mut self, allow: bool) -> Self {
        self.0.allow_empty = allow;
        self
    }

    /// The codec of the Parquet files.
    ///
    /// Default: [`Compression::Snappy`], except for text and bytes that it hardly shrinks, such as hashes.
    pub fn compression(mut self, compression: Compression) -> Self {
        self.0.compression = Some(compression);
        self
    }

    /// The bytes of updates that all workers together buffer, beside the index.
    ///
    /// Default: 512 MiB, or 64 MiB a worker if that is more. A larger epoch spills to temporary files.
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.0.memory_limit = Some(bytes);
        self
    }

    /// Rounds timestamps down to Delta's microseconds. By default a finer one is an error.
    pub fn truncate_timestamps(mut self, truncate: bool) -> Self {
        self.0.truncate_timestamps = truncate;
        self
    }

    /// How often the run's record in the table is renewed, for `ddlake monitor`. Default: 10 seconds.
    ///
    /// With `None`, or `off` as a property, the run leaves no record.
    pub fn heartbeat(mut self, period: Option<Duration>) -> Self {
        self.0.heartbeat = period;
        self
    }

    /// Names the columns of tuple rows, such as those of `count`: either all columns, or those without a name.
    pub fn column_names(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.0.column_names = strings(names);
        self
    }

    /// Overrides the type and nullability of the columns that `schema` names.
    ///
    /// Values are converted without loss, or refused. Property: `schema`, as `price decimal(9,2), sku string` or as
    /// Delta's schema JSON.
    pub fn schema(mut self, schema: impl Into<SchemaRef>) -> Self {
        self.0.schema = Some(schema.into());
        self
    }
}
