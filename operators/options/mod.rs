//! The options of sinks and sources: typed builder methods, the same as string properties, and their validation.

mod cache;
mod choices;
mod columns;
pub(crate) mod interval;
mod location;
mod properties;
mod source;
mod upkeep;
mod validate;

use std::collections::BTreeMap;
use std::time::Duration;

use arrow::datatypes::SchemaRef;

pub use cache::{CacheCounts, FileCache};
pub use choices::{AfterRestore, Compression, Restart, Trigger, WriteMode};
pub use location::TableLocation;
pub(crate) use location::without_login;
#[cfg(feature = "cli")]
pub(crate) use properties::size;
#[cfg(feature = "sql")]
pub(crate) use properties::{duration, list, switch};
pub use source::SourceOptions;
pub(crate) use source::Start;
pub(crate) use validate::{
    CLEAN_LOG, ENABLE_LOCAL_TIMES, ENABLE_WIDENING, FILE_RETENTION, LOG_RETENTION, RETENTIONS, distinct,
};

/// The `app_id` of a stream that was given none.
pub(crate) const DEFAULT_APP_ID: &str = "default";

pub(crate) const DEFAULT_FILE_SIZE: u64 = 128 << 20;
pub(crate) const DEFAULT_FILES_WITH_VECTORS: usize = 399;
pub(crate) const DEFAULT_MEMORY: u64 = 512 << 20;

/// How a sink writes its table.
///
/// Options are checked when the sink starts, and a bad one is an error from every worker's handle.
///
/// ```
/// use differential_deltalake::{SinkOptions, WriteMode};
///
/// let typed = SinkOptions::new("lake/customers").write_mode(WriteMode::Upsert).merge_keys(["id"]);
/// let from_text = SinkOptions::from_properties([
///     ("table_path", "lake/customers"),
///     ("write_mode", "upsert"),
///     ("merge_keys", "id"),
/// ])?;
/// assert_eq!(format!("{typed:?}"), format!("{from_text:?}"));
/// # Ok::<(), differential_deltalake::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct SinkOptions {
    pub(crate) location: TableLocation,
    pub(crate) table_name: Option<String>,
    pub(crate) table_properties: BTreeMap<String, String>,
    pub(crate) write_mode: WriteMode,
    pub(crate) merge_keys: Vec<String>,
    pub(crate) sequence_column: Option<String>,
    pub(crate) tombstone_retention: Option<Duration>,
    pub(crate) trigger: Trigger,
    pub(crate) app_id: String,
    pub(crate) on_restart: Option<Restart>,
    pub(crate) after_restore: Option<AfterRestore>,
    pub(crate) allow_empty: bool,
    pub(crate) compression: Option<Compression>,
    pub(crate) memory_limit: Option<u64>,
    pub(crate) target_file_size: u64,
    pub(crate) partition_columns: Option<Vec<String>>,
    pub(crate) deletion_vectors: Option<bool>,
    pub(crate) max_files_with_vectors: Option<usize>,
    pub(crate) checkpoint_interval: Option<u64>,
    pub(crate) bucket_columns: Vec<String>,
    pub(crate) bucket_count: Option<u32>,
    pub(crate) zorder_columns: Vec<String>,
    pub(crate) change_data_feed: bool,
    pub(crate) optimize_write: bool,
    pub(crate) auto_compact: bool,
    pub(crate) auto_vacuum: Option<bool>,
    pub(crate) schema_evolution: bool,
    pub(crate) merge_schema: bool,
    pub(crate) overwrite_schema: bool,
    pub(crate) replace_partitions: bool,
    pub(crate) truncate_timestamps: bool,
    pub(crate) heartbeat: Option<Duration>,
    pub(crate) column_names: Vec<String>,
    pub(crate) schema: Option<SchemaRef>,
    /// Updates are the lines of a file, and a key's last line of an epoch wins.
    pub(crate) last_wins: bool,
    /// The run is a new stream, whatever its `app_id` did before. The frontier goes on.
    pub(crate) anew: bool,
    /// The id of the table that the run was planned for, if it has looked before its claim.
    pub(crate) table_id: Option<String>,
    /// Once an overwrite has replaced the table's rows, the stream has that one's offsets in place of its own.
    pub(crate) follows_overwrites: bool,
    /// The table has never held a row, so the run replaces its columns and layout if it still has none.
    pub(crate) replaces_blank: bool,
    /// Nobody asked for `reconcile`, so it must not remove rows that the stream did not write.
    pub(crate) reconcile_is_implied: bool,
    /// In `upsert`, a delete of a key that has no row is an error, since the key may be computed from missing values.
    pub(crate) deletes_must_match: bool,
}

pub(crate) fn strings(names: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    names.into_iter().map(Into::into).collect()
}

impl SinkOptions {
    /// Default options for a table, which is created if it does not exist. Property: `table_path`.
    pub fn new(table: impl Into<TableLocation>) -> Self {
        Self {
            location: table.into(),
            table_name: None,
            table_properties: BTreeMap::new(),
            write_mode: WriteMode::default(),
            merge_keys: Vec::new(),
            sequence_column: None,
            tombstone_retention: None,
            trigger: Trigger::default(),
            app_id: DEFAULT_APP_ID.into(),
            on_restart: None,
            after_restore: None,
            allow_empty: false,
            compression: None,
            memory_limit: None,
            target_file_size: DEFAULT_FILE_SIZE,
            partition_columns: None,
            deletion_vectors: None,
            max_files_with_vectors: Some(DEFAULT_FILES_WITH_VECTORS),
            checkpoint_interval: None,
            bucket_columns: Vec::new(),
            bucket_count: None,
            zorder_columns: Vec::new(),
            change_data_feed: false,
            optimize_write: true,
            auto_compact: true,
            auto_vacuum: None,
            schema_evolution: false,
            merge_schema: false,
            overwrite_schema: false,
            replace_partitions: false,
            truncate_timestamps: false,
            heartbeat: Some(Duration::from_secs(10)),
            column_names: Vec::new(),
            schema: None,
            last_wins: false,
            anew: false,
            table_id: None,
            follows_overwrites: false,
            replaces_blank: false,
            reconcile_is_implied: false,
            deletes_must_match: false,
        }
    }

    /// The table that these options write.
    pub fn location(&self) -> &TableLocation {
        &self.location
    }

    /// The name kept in a new table's metadata. It also stands for the table in metrics and logs.
    pub fn table_name(mut self, name: impl Into<String>) -> Self {
        self.table_name = Some(name.into());
        self
    }

    /// Sets a `delta.*` property of a new table, such as `delta.logRetentionDuration`.
    ///
    /// Those of retention, `delta.enableTypeWidening` and `delta.feature.timestampNtz` also apply to an existing table.
    pub fn table_property(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        let (key, value) = (key.into(), value.into());
        let duration = interval::parse(&value).filter(|_| RETENTIONS.contains(&key.as_str()));
        self.table_properties.insert(key, duration.map_or(value, interval::plain));
        self
    }

    /// Sets an option of the object store, such as `aws_region`. Property: `storage.KEY`.
    pub fn storage_option(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.location = self.location.storage_option(key, value);
        self
    }

    /// How updates change the table. Default: [`WriteMode::Mirror`].
    pub fn write_mode(mut self, mode: WriteMode) -> Self {
        self.write_mode = mode;
        self
    }

    /// The columns that identify a row. Needed by `upsert`; optional in `mirror` and `overwrite`.
    pub fn merge_keys(mut self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.merge_keys = strings(columns);
        self
    }

    /// In `upsert`, the integer, decimal, date or timestamp column whose highest value wins for a key.
    pub fn sequence_column(mut self, column: impl Into<String>) -> Self {
        self.sequence_column = Some(column.into());
        self
    }

    /// How long a deleted key's sequence is remembered, so that an older update cannot revive it. Default: 7 days.
    pub fn tombstone_retention(mut self, retention: Duration) -> Self {
        self.tombstone_retention = Some(retention);
        self
    }

    /// When to commit. Default: [`Trigger::Progress`].
    pub fn trigger(mut self, trigger: Trigger) -> Self {
        self.trigger = trigger;
        self
    }

    /// The stream's identity, under which the table stores its progress. Default: `default`.
    pub fn app_id(mut self, app_id: impl Into<String>) -> Self {
        self.app_id = app_id.into();
        self
    }

    /// What the program feeds after a restart.
    ///
    /// `mirror` and `overwrite` have no default, and refuse stored progress until it is set.
    /// The other modes default to [`Restart::Resume`].
    pub fn on_restart(mut self, restart: Restart) -> Self {
        self.on_restart = Some(restart);
        self
    }

    /// How the stream goes on after another program's RESTORE or REPLACE has undone some of its commits.
    ///
    /// There is no default: the sink stops, and refuses to start until this is set. One run with it settles the matter.
    pub fn after_restore(mut self, choice: AfterRestore) -> Self {
        self.after_restore = Some(choice);
        self
    }

    /// Lets [`Restart::Reconcile`] delete every row of the table.
    pub fn allow_empty(mut self, allow: bool) -> Self {
        self.allow_empty = allow;
        self
    }

    /// The codec of the Parquet files.
    ///
    /// Default: [`Compression::Snappy`], except for text and bytes that it hardly shrinks, such as hashes.
    pub fn compression(mut self, compression: Compression) -> Self {
        self.compression = Some(compression);
        self
    }

    /// The bytes of updates that all workers together buffer, beside the index.
    ///
    /// Default: 512 MiB, or 64 MiB a worker if that is more. A larger epoch spills to temporary files.
    pub fn memory_limit(mut self, bytes: u64) -> Self {
        self.memory_limit = Some(bytes);
        self
    }

    /// Rounds timestamps down to Delta's microseconds. By default a finer one is an error.
    pub fn truncate_timestamps(mut self, truncate: bool) -> Self {
        self.truncate_timestamps = truncate;
        self
    }

    /// How often the run's record in the table is renewed, for `ddlake monitor`. Default: 10 seconds.
    ///
    /// With `None`, or `off` as a property, the run leaves no record.
    pub fn heartbeat(mut self, period: Option<Duration>) -> Self {
        self.heartbeat = period;
        self
    }

    /// Names the columns of tuple rows, such as those of `count`: either all columns, or those without a name.
    pub fn column_names(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.column_names = strings(names);
        self
    }

    /// Overrides the type and nullability of the columns that `schema` names.
    ///
    /// Values are converted without loss, or refused. Property: `schema`, as `price decimal(9,2), sku string` or as
    /// Delta's schema JSON.
    pub fn schema(mut self, schema: impl Into<SchemaRef>) -> Self {
        self.schema = Some(schema.into());
        self
    }

    /// The options that all of a sink's workers must agree on, by name.
    pub(crate) fn shared(&self) -> Vec<(&'static str, String)> {
        macro_rules! named {
            ($($option:ident),+) => { vec![$((concat!("option `", stringify!($option), "`"), format!("{:?}", self.$option))),+] };
        }
        let mut shared = named!(
            table_name,
            table_properties,
            write_mode,
            merge_keys,
            sequence_column,
            tombstone_retention,
            trigger,
            app_id,
            on_restart,
            after_restore,
            allow_empty,
            compression,
            memory_limit,
            target_file_size,
            partition_columns,
            deletion_vectors,
            max_files_with_vectors,
            checkpoint_interval,
            bucket_columns,
            bucket_count,
            zorder_columns,
            change_data_feed,
            optimize_write,
            auto_compact,
            auto_vacuum,
            schema_evolution,
            merge_schema,
            overwrite_schema,
            replace_partitions,
            truncate_timestamps,
            last_wins,
            anew
        );
        shared.push(("option `table_path`", self.location.to_string()));
        shared
    }

    /// One worker's share of `memory_limit`.
    pub(crate) fn memory_share(&self, workers: usize) -> usize {
        let share =
            self.memory_limit.map_or((DEFAULT_MEMORY / workers as u64).max(64 << 20), |all| all / workers as u64);
        usize::try_from(share).unwrap_or(usize::MAX)
    }

    /// How long tombstones last, in milliseconds.
    pub(crate) fn tombstone_millis(&self) -> i64 {
        let retention = self.tombstone_retention.unwrap_or(Duration::from_secs(7 * 24 * 3600));
        i64::try_from(retention.as_millis()).unwrap_or(i64::MAX)
    }
}
