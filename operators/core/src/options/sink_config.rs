//! The values of a sink's options, and what follows from them.

use std::collections::BTreeMap;
use std::time::Duration;

use arrow::datatypes::SchemaRef;

use super::{
    AfterRestore, Compression, DEFAULT_APP_ID, DEFAULT_FILE_SIZE, DEFAULT_FILES_WITH_VECTORS, DEFAULT_MEMORY, Restart,
    TableLocation, Trigger, WriteMode,
};

/// The values of a [`SinkOptions`](super::SinkOptions), as the other crates of this library read them.
///
/// The fields from `is_serde` on have no option. The sink sets the first three, and loads and SQL statements set the
/// others.
#[derive(Clone, Debug)]
pub struct SinkConfig {
    pub location: TableLocation,
    pub table_name: Option<String>,
    pub table_properties: BTreeMap<String, String>,
    pub write_mode: WriteMode,
    pub merge_keys: Vec<String>,
    pub sequence_column: Option<String>,
    pub delete_when: Option<String>,
    pub tombstone_retention: Option<Duration>,
    pub trigger: Trigger,
    pub app_id: String,
    pub on_restart: Option<Restart>,
    pub after_restore: Option<AfterRestore>,
    pub allow_empty: bool,
    pub compression: Option<Compression>,
    pub memory_limit: Option<u64>,
    pub target_file_size: u64,
    pub partition_columns: Option<Vec<String>>,
    pub deletion_vectors: Option<bool>,
    pub max_files_with_vectors: Option<usize>,
    pub checkpoint_interval: Option<u64>,
    pub bucket_columns: Vec<String>,
    pub bucket_count: Option<u32>,
    pub zorder_columns: Vec<String>,
    pub cluster_columns: Option<Vec<String>>,
    pub change_data_feed: bool,
    pub optimize_write: bool,
    pub auto_compact: bool,
    pub auto_vacuum: Option<bool>,
    pub schema_evolution: bool,
    pub merge_schema: bool,
    pub overwrite_schema: bool,
    pub replace_partitions: bool,
    pub truncate_timestamps: bool,
    pub heartbeat: Option<Duration>,
    pub column_names: Vec<String>,
    pub schema: Option<SchemaRef>,
    /// The rows are Rust values. Their schema is fixed, their decimals fit any decimal column, and their two zeros are
    /// equal, as differential finds them in an `OrderedFloat`.
    pub is_serde: bool,
    /// The dataflow's state is committed with the rows, and restored at a start.
    pub stores_state: bool,
    /// The dataflow has other sinks, so this one's rows need not come from its state.
    pub has_other_sinks: bool,
    /// Updates are the lines of a file, and a key's last line of an epoch wins.
    pub last_wins: bool,
    /// In `history`, no update comes with a lower sequence than an earlier one.
    pub is_in_order: bool,
    /// The run starts a new stream, whatever its `app_id` did before. Only the frontier carries over.
    pub anew: bool,
    /// The id of the table that the run was planned for, if it read the table before its claim.
    pub table_id: Option<String>,
    /// Once an overwrite has replaced the table's rows, the stream takes the overwrite's offsets in place of its own.
    pub follows_overwrites: bool,
    /// The table has never held a row, so the run replaces its columns and layout if it still has none.
    pub replaces_blank: bool,
    /// The user did not ask for `reconcile` or `repair`, so it must not remove rows that the stream did not write.
    pub reconcile_is_implied: bool,
    /// In `upsert`, a delete of a key that has no row is an error, since the key may be computed from missing values.
    pub deletes_must_match: bool,
}

impl SinkConfig {
    pub fn new(table: impl Into<TableLocation>) -> Self {
        Self {
            location: table.into(),
            table_name: None,
            table_properties: BTreeMap::new(),
            write_mode: WriteMode::default(),
            merge_keys: Vec::new(),
            sequence_column: None,
            delete_when: None,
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
            cluster_columns: None,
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
            is_serde: false,
            stores_state: false,
            has_other_sinks: false,
            last_wins: false,
            is_in_order: false,
            anew: false,
            table_id: None,
            follows_overwrites: false,
            replaces_blank: false,
            reconcile_is_implied: false,
            deletes_must_match: false,
        }
    }

    /// The options that all of a sink's workers must agree on, by name.
    pub fn shared(&self) -> Vec<(&'static str, String)> {
        macro_rules! named {
            ($($option:ident),+) => { vec![$((concat!("option `", stringify!($option), "`"), format!("{:?}", self.$option))),+] };
        }
        let mut shared = named!(
            table_name,
            table_properties,
            write_mode,
            merge_keys,
            sequence_column,
            delete_when,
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
            cluster_columns,
            change_data_feed,
            optimize_write,
            auto_compact,
            auto_vacuum,
            schema_evolution,
            merge_schema,
            overwrite_schema,
            replace_partitions,
            truncate_timestamps,
            stores_state,
            last_wins,
            anew
        );
        shared.push(("option `table_path`", self.location.to_string()));
        shared
    }

    /// One worker's share of `memory_limit`.
    pub fn memory_share(&self, workers: usize) -> usize {
        let share =
            self.memory_limit.map_or((DEFAULT_MEMORY / workers as u64).max(64 << 20), |all| all / workers as u64);
        usize::try_from(share).unwrap_or(usize::MAX)
    }

    /// The time before which tombstones have expired. Both times are in milliseconds since 1970.
    pub fn tombstone_expiry(&self, now: i64) -> i64 {
        let retention = self.tombstone_retention.unwrap_or(Duration::from_secs(7 * 24 * 3600));
        now.saturating_sub(i64::try_from(retention.as_millis()).unwrap_or(i64::MAX))
    }

    /// Whether a restored view is checked against a digest of the stream's updates, since the table is no copy of it.
    pub fn keeps_digest(&self) -> bool {
        self.stores_state && !self.write_mode.mirrors()
    }

    /// Whether the sink ever removes rows from the table.
    pub fn removes_rows(&self) -> bool {
        self.write_mode.deletes() || self.replace_partitions
    }

    /// Whether rows may be stored before their epoch closes: no later epoch retracts them, and their columns are final.
    pub fn flushes_eagerly(&self) -> bool {
        self.write_mode == WriteMode::Append && !self.schema_evolution
    }

    /// Whether the sink must remember a live file of `size` bytes.
    pub fn tracks(&self, size: u64) -> bool {
        self.removes_rows() || (self.auto_compact && size < self.target_file_size / 4)
    }
}
