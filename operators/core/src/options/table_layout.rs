//! The options for a table's file layout, maintenance and schema evolution.

use super::{SinkOptions, strings};

impl SinkOptions {
    /// The size in bytes that data files should reach. Default: 128 MiB.
    pub fn target_file_size(mut self, bytes: u64) -> Self {
        self.0.target_file_size = bytes;
        self
    }

    /// A new table's partition columns. Unset, an existing table keeps its own. Property: `partition_columns`.
    pub fn partition_by(mut self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.0.partition_columns = Some(strings(columns));
        self
    }

    /// Distributes a new table's rows over `count` buckets by a hash of `columns`, so that a file holds one bucket.
    ///
    /// Unset, an existing table keeps its own. Properties: `bucket_columns` and `bucket_count`.
    pub fn bucket_by(mut self, columns: impl IntoIterator<Item = impl Into<String>>, count: u32) -> Self {
        (self.0.bucket_columns, self.0.bucket_count) = (strings(columns), Some(count));
        self
    }

    /// Has compaction cluster the rows that it rewrites by these columns. Property: `zorder_columns`.
    pub fn zorder_by(mut self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.0.zorder_columns = strings(columns);
        self
    }

    /// A new table's clustering columns, by which all compaction orders its rows. `a.b` is a struct's field.
    ///
    /// Unset, an existing table keeps its own. Property: `cluster_columns`.
    pub fn cluster_by(mut self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.0.cluster_columns = Some(strings(columns));
        self
    }

    /// Whether a delete marks its row in a deletion vector, or else rewrites the row's file.
    ///
    /// Unset, a new table gets vectors if its mode deletes, and an existing table decides. `true` turns them on
    /// in an existing table, which raises its protocol.
    pub fn deletion_vectors(mut self, enable: bool) -> Self {
        self.0.deletion_vectors = Some(enable);
        self
    }

    /// How many of the table's files may have a deletion vector. Past that, a commit rewrites the cheapest of them.
    ///
    /// Default: 399, since `deltalake` and Polars hang at about 500. `None`, or `off` as a property, lifts the limit.
    pub fn max_files_with_vectors(mut self, limit: Option<usize>) -> Self {
        self.0.max_files_with_vectors = limit;
        self
    }

    /// Turns on the table's change data feed. A table that has it on gets change files in any case.
    pub fn change_data_feed(mut self, enable: bool) -> Self {
        self.0.change_data_feed = enable;
        self
    }

    /// Whether the workers coalesce their rows of a partition into one file, when each has few. Default: on.
    pub fn optimize_write(mut self, enable: bool) -> Self {
        self.0.optimize_write = enable;
        self
    }

    /// Whether small files are merged and deleted rows purged in the background. Default: on.
    pub fn auto_compact(mut self, enable: bool) -> Self {
        self.0.auto_compact = enable;
        self
    }

    /// Whether files and log past the table's retention are removed in the background.
    ///
    /// Default: on for a table that this library created.
    pub fn auto_vacuum(mut self, enable: bool) -> Self {
        self.0.auto_vacuum = Some(enable);
        self
    }

    /// Versions between checkpoints. Default: the table's `delta.checkpointInterval`.
    ///
    /// Without either it is 100, and grows with the checkpoint so that each commit pays the same share of it.
    pub fn checkpoint_interval(mut self, versions: u64) -> Self {
        self.0.checkpoint_interval = Some(versions);
        self
    }

    /// Adds the input's new columns to the table, and casts narrower input up.
    ///
    /// A table's column is widened only if it also has `delta.enableTypeWidening`.
    pub fn schema_evolution(mut self, enable: bool) -> Self {
        self.0.schema_evolution = enable;
        self
    }

    /// Accepts input that lacks some of the table's columns, and stores null in them.
    pub fn merge_schema(mut self, enable: bool) -> Self {
        self.0.merge_schema = enable;
        self
    }

    /// Has a new `overwrite` stream replace the table's columns, partitions and buckets along with its rows.
    pub fn overwrite_schema(mut self, enable: bool) -> Self {
        self.0.overwrite_schema = enable;
        self
    }

    /// In `append`, has each epoch replace the partitions that it has rows for.
    pub fn replace_partitions(mut self, enable: bool) -> Self {
        self.0.replace_partitions = enable;
        self
    }
}
