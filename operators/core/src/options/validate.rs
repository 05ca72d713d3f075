//! The checks on options that need neither rows nor a table.

use std::collections::{BTreeMap, HashSet};

use delta_kernel::table_properties::TableProperties;

use super::{Restart, SinkConfig, SinkOptions, WriteMode, durations};
use crate::error::{Result, bail};

pub const FILE_RETENTION: &str = "delta.deletedFileRetentionDuration";
pub const LOG_RETENTION: &str = "delta.logRetentionDuration";
const TRANSACTION_RETENTION: &str = "delta.setTransactionRetentionDuration";
pub const RETENTIONS: [&str; 3] = [FILE_RETENTION, LOG_RETENTION, TRANSACTION_RETENTION];
pub const CLEAN_LOG: &str = "delta.enableExpiredLogCleanup";
pub const ENABLE_WIDENING: &str = "delta.enableTypeWidening";
pub const ENABLE_ROW_TRACKING: &str = "delta.enableRowTracking";
pub const ENABLE_LOCAL_TIMES: &str = "delta.feature.timestampNtz";
pub const ENABLE_VARIANTS: &str = "delta.feature.variantType";

/// Begins the property of a CHECK constraint. The rest is its name.
pub const CONSTRAINT_PREFIX: &str = "delta.constraints.";

/// The table properties whose demands on a writer this library meets.
const TABLE_PROPERTIES: &[&str] = &[
    "delta.appendOnly",
    "delta.checkpointInterval",
    "delta.dataSkippingNumIndexedCols",
    FILE_RETENTION,
    CLEAN_LOG,
    ENABLE_ROW_TRACKING,
    ENABLE_WIDENING,
    ENABLE_LOCAL_TIMES,
    ENABLE_VARIANTS,
    LOG_RETENTION,
    TRANSACTION_RETENTION,
];

const MIN_MEMORY_LIMIT: u64 = 64 << 10;
const MAX_BUCKETS: u32 = 65_536;

/// Spark refuses more.
const MAX_CLUSTER_COLUMNS: usize = 4;

impl SinkOptions {
    /// Checks that the options make sense together. A sink does this when it starts.
    pub fn validate(&self) -> Result<()> {
        self.0.validate()
    }
}

impl SinkConfig {
    pub fn validate(&self) -> Result<()> {
        if self.location.is_missing() {
            bail!(Options, "`table_path` is missing; give the table's folder or URL");
        }
        if self.app_id.is_empty() {
            bail!(Options, "`app_id` is empty; give the stream a name, or leave it out");
        }
        if self.checkpoint_interval == Some(0) {
            bail!(Options, "`checkpoint_interval` is 0; use at least 1");
        }
        if self.heartbeat.is_some_and(|period| !(100..=86_400_000).contains(&period.as_millis())) {
            bail!(Options, "`heartbeat` must be between 100ms and a day; correct it, or turn it `off`");
        }
        check_sizes(self.target_file_size, self.memory_limit)?;
        distinct("merge_keys", &self.merge_keys)?;
        distinct("partition_columns", self.partition_columns.as_deref().unwrap_or_default())?;
        self.validate_mode()?;
        self.validate_layout()?;
        self.validate_table_properties()
    }

    fn validate_mode(&self) -> Result<()> {
        let mode = self.write_mode;
        if mode.takes_commands() && self.merge_keys.is_empty() {
            bail!(Options, "`write_mode = {mode}` needs `merge_keys`; name the columns that identify a row");
        }
        if !mode.deletes() && !self.merge_keys.is_empty() {
            bail!(Options, "`merge_keys` means nothing in `{mode}`; leave it out, or use `write_mode = upsert`");
        }
        if !mode.takes_commands() && self.delete_when.is_some() {
            bail!(Options, "`delete_when` means nothing in `{mode}`; leave it out, or use `upsert` with `merge_keys`");
        }
        if !mode.takes_commands() && self.sequence_column.is_some() {
            bail!(Options, "`sequence_column` means nothing in `{mode}`; leave it out, or use `write_mode = upsert`");
        }
        if self.tombstone_retention.is_some() && self.sequence_column.is_none() {
            bail!(Options, "`tombstone_retention` needs `sequence_column`; set that, or leave both out");
        }
        if let Some(restart @ (Restart::Reconcile | Restart::Repair)) = self.on_restart.filter(|_| !mode.mirrors()) {
            bail!(Options, "`on_restart = {restart}` needs `mirror` or `overwrite`; in `{mode}` use resume or replay");
        }
        if self.after_restore.is_some() && mode.mirrors() {
            bail!(Options, "`after_restore` means nothing in `{mode}`; use `on_restart = reconcile` after a restore");
        }
        if self.allow_empty && !mode.mirrors() {
            bail!(Options, "`allow_empty` means nothing in `{mode}`, which cannot reconcile; leave it out");
        }
        if self.overwrite_schema && mode != WriteMode::Overwrite && !self.anew {
            bail!(
                Options,
                "`overwrite_schema` means nothing in `{mode}`; leave it out, or use `write_mode = overwrite`"
            );
        }
        if self.replace_partitions && mode != WriteMode::Append {
            bail!(
                Options,
                "`replace_partitions` means nothing in `{mode}`; leave it out, or use `write_mode = append`"
            );
        }
        Ok(())
    }

    fn validate_layout(&self) -> Result<()> {
        distinct("bucket_columns", &self.bucket_columns)?;
        distinct("zorder_columns", &self.zorder_columns)?;
        let clustering = self.cluster_columns.as_deref().unwrap_or_default();
        distinct("cluster_columns", clustering)?;
        if clustering.len() > MAX_CLUSTER_COLUMNS {
            bail!(Options, "`cluster_columns` names {} columns; name at most {MAX_CLUSTER_COLUMNS}", clustering.len());
        }
        let other_layouts = [
            ("partition_columns", self.partition_columns.as_deref().unwrap_or_default()),
            ("bucket_columns", &self.bucket_columns),
            ("zorder_columns", &self.zorder_columns),
        ];
        if let Some((other, _)) =
            other_layouts.iter().find(|(_, columns)| !columns.is_empty() && !clustering.is_empty())
        {
            bail!(Options, "`cluster_columns` and `{other}` exclude each other; leave one out");
        }
        if self.bucket_columns.is_empty() != self.bucket_count.is_none() {
            bail!(Options, "`bucket_columns` and `bucket_count` need each other; set both, or leave both out");
        }
        if self.bucket_count.is_some_and(|count| !(1..=MAX_BUCKETS).contains(&count)) {
            bail!(Options, "`bucket_count` is out of range; use 1 to {MAX_BUCKETS}");
        }
        if !self.zorder_columns.is_empty() && !self.auto_compact {
            bail!(
                Options,
                "`zorder_columns` takes effect in compaction, and `auto_compact` is off; turn it on, or leave the \
                 columns out and Z-order the table with `optimize` later"
            );
        }
        Ok(())
    }

    fn validate_table_properties(&self) -> Result<()> {
        for (key, value) in &self.table_properties {
            match key.as_str() {
                "delta.enableDeletionVectors" => {
                    bail!(Options, "`{key}` follows from `deletion_vectors`; set that instead")
                }
                "delta.enableChangeDataFeed" => {
                    bail!(Options, "`{key}` follows from `change_data_feed`; set that instead")
                }
                _ if let Some(name) = key.strip_prefix(CONSTRAINT_PREFIX) => {
                    if name.is_empty() || !name.chars().all(|letter| letter.is_alphanumeric() || letter == '_') {
                        bail!(Options, "a constraint cannot be called {name:?}; use letters, digits and underscores");
                    }
                    continue;
                }
                ENABLE_LOCAL_TIMES | ENABLE_VARIANTS if value == "supported" => continue,
                ENABLE_LOCAL_TIMES | ENABLE_VARIANTS => {
                    bail!(Options, "`{key}` cannot be {value:?}; use supported, or leave it out")
                }
                _ if RETENTIONS.contains(&key.as_str()) && durations::parse(value).is_none() => {
                    bail!(Options, "`{key}` cannot be {value:?}; write a duration such as `interval 7 days`")
                }
                _ => {}
            }
            if !TABLE_PROPERTIES.contains(&key.as_str()) {
                bail!(Options, "the table property {key:?} is not supported; use {}", TABLE_PROPERTIES.join(", "));
            }
            let parsed = TableProperties::from([(key, value)]);
            if !parsed.unknown_properties.is_empty() {
                bail!(
                    Options,
                    "`{key}` cannot be {value:?}; use true, false, a number or `interval 7 days`, as it needs"
                );
            }
            if parsed.append_only == Some(true) && self.removes_rows() {
                bail!(Options, "`{key}` forbids the deletes of {}; use plain `append` or `changelog`", self.deleter());
            }
        }
        Ok(())
    }

    /// The option that makes the sink remove rows, for messages.
    pub fn deleter(&self) -> String {
        if self.replace_partitions { "`replace_partitions`".into() } else { format!("`{}`", self.write_mode) }
    }
}

/// The CHECK constraints among a table's properties.
pub fn constraints_among<'a>(
    properties: impl IntoIterator<Item = (&'a String, &'a String)>,
) -> BTreeMap<String, String> {
    let constraint = |(key, sql): (&String, &String)| Some((key.strip_prefix(CONSTRAINT_PREFIX)?.into(), sql.clone()));
    properties.into_iter().filter_map(constraint).collect()
}

pub fn check_sizes(target_file_size: u64, memory_limit: Option<u64>) -> Result<()> {
    if target_file_size == 0 {
        bail!(Options, "`target_file_size` is 0; use a size such as 128MiB");
    }
    if let Some(limit) = memory_limit.filter(|limit| *limit < MIN_MEMORY_LIMIT) {
        bail!(Options, "`memory_limit` is {limit} bytes; use at least 64KiB");
    }
    Ok(())
}

pub fn distinct(property: &str, names: &[String]) -> Result<()> {
    let mut seen = HashSet::new();
    match names.iter().find(|name| !seen.insert(name.to_lowercase())) {
        Some(name) => bail!(Options, "`{property}` names {name:?} twice; name each column once"),
        None => Ok(()),
    }
}
