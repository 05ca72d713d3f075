//! A table's protocol and metadata: reading, creating and altering them.

use std::collections::BTreeSet;
use std::time::Duration;

use arrow::datatypes::{Fields, Schema};
use delta_kernel::actions::{Metadata, Protocol};
use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_core::options::{
    CLEAN_LOG, CONSTRAINT_PREFIX, ENABLE_LOCAL_TIMES, ENABLE_ROW_TRACKING, ENABLE_VARIANTS, ENABLE_WIDENING,
    FILE_RETENTION, LOG_RETENTION, RETENTIONS, SinkConfig, constraints_among, durations, size,
};
use differential_deltalake_core::row::column_mapping::{ColumnMappingMode, TYPE_CHANGES};
use differential_deltalake_core::row::field_rules;
use differential_deltalake_core::row::identity_columns::{self, HighWaterMarks};
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_core::row::schema;
use differential_deltalake_core::row::table_layout::TableLayout;
use differential_deltalake_core::row::table_spec::{Buckets, RowTracking, TableSpec};
use differential_deltalake_engine::log_requests::DeleteStrategy;
use serde_json::{Value, json};

use crate::log::actions::Action;
use crate::log::domains::DomainMetadata;
use crate::log_context::log;
use crate::store::Store;

const ENABLE_VECTORS: &str = "delta.enableDeletionVectors";
const ENABLE_FEED: &str = "delta.enableChangeDataFeed";
const MAPPING_MODE: &str = "delta.columnMapping.mode";
const MAX_COLUMN_ID: &str = "delta.columnMapping.maxColumnId";
const STATS_AS_JSON: &str = "delta.checkpoint.writeStatsAsJson";
const ROW_TRACKING_COLUMNS: [&str; 2] =
    ["delta.rowTracking.materializedRowIdColumnName", "delta.rowTracking.materializedRowCommitVersionColumnName"];
const CREATED: &str = "ddlake.created";
const BUCKET_COLUMNS: &str = "ddlake.bucketColumns";
const BUCKET_COUNT: &str = "ddlake.bucketCount";
const BUCKET_HASH: &str = "ddlake.bucketHash";
const HASH: &str = "xxh3-64";

pub const NEVER_PARTITIONED: &str =
    "a table that has been clustered can have no partitions, also not by a restore; load the rows into a new table";

pub const DAY: Duration = Duration::from_secs(24 * 3600);

/// A table's `protocol` and `metaData` actions, and its clustering columns.
#[derive(Clone, PartialEq)]
pub struct TableMetadata {
    pub protocol: Protocol,
    pub metadata: Metadata,
    /// As in [`TableSpec`].
    pub cluster_columns: Vec<Vec<String>>,
}

impl TableMetadata {
    /// A new table, with the lowest protocol that it needs.
    pub fn create(columns: &Schema, options: &SinkConfig, now: i64) -> Result<Self> {
        let mut configuration = options.table_properties.clone();
        configuration.retain(|key, _| ![ENABLE_LOCAL_TIMES, ENABLE_VARIANTS].contains(&key.as_str()));
        configuration.insert(CREATED.into(), "true".into());
        if let Some(interval) = options.checkpoint_interval {
            configuration.entry("delta.checkpointInterval".into()).or_insert(interval.min(i32::MAX as u64).to_string());
        }
        let mut table_metadata = Self {
            protocol: parse(json!({ "minReaderVersion": 1, "minWriterVersion": 2 }))?,
            metadata: parse(json!({
                "id": uuid::Uuid::new_v4().to_string(),
                "name": options.table_name,
                "format": { "provider": "parquet", "options": {} },
                "schemaString": "",
                "partitionColumns": [],
                "createdTime": now,
                "configuration": configuration,
            }))?,
            cluster_columns: Vec::new(),
        };
        if table_metadata.is_on(ENABLE_ROW_TRACKING) {
            table_metadata.support("domainMetadata")?;
            table_metadata.support("rowTracking")?;
            for (key, prefix) in ROW_TRACKING_COLUMNS.into_iter().zip(["_row-id-col", "_row-commit-version-col"]) {
                table_metadata.set(key, Some(format!("{prefix}-{}", uuid::Uuid::new_v4())))?;
            }
        }
        table_metadata.follow(&table_metadata.replacement(columns, options)?)?;
        // Spark 4.0 cannot read a variant from a file that has a deletion vector.
        let has_variants = table_metadata.supports_variants() || options.table_properties.contains_key(ENABLE_VARIANTS);
        if options.deletion_vectors.is_none() && options.write_mode.deletes() && !has_variants {
            table_metadata.enable(ENABLE_VECTORS, "deletionVectors")?;
        }
        if table_metadata.is_on(ENABLE_WIDENING) {
            table_metadata.support("typeWidening")?;
        }
        for (key, feature) in [(ENABLE_LOCAL_TIMES, "timestampNtz"), (ENABLE_VARIANTS, "variantType")] {
            if options.table_properties.contains_key(key) {
                table_metadata.support(feature)?;
            }
        }
        if options.table_properties.keys().any(|key| key.starts_with(CONSTRAINT_PREFIX)) {
            table_metadata.support("checkConstraints")?;
        }
        table_metadata.grant(options)?;
        Ok(table_metadata)
    }

    /// Turns on the features that `options` ask for, and sets the retention properties that they give.
    pub fn grant(&mut self, options: &SinkConfig) -> Result<()> {
        for key in [FILE_RETENTION, LOG_RETENTION, CLEAN_LOG] {
            if let Some(value) = options.table_properties.get(key) {
                self.set(key, Some(value.clone()))?;
            }
        }
        if options.deletion_vectors == Some(true) {
            self.enable(ENABLE_VECTORS, "deletionVectors")?;
        }
        if options.change_data_feed {
            self.enable(ENABLE_FEED, "changeDataFeed")?;
        }
        Ok(())
    }

    pub fn property(&self, key: &str) -> Option<&str> {
        self.metadata.configuration().get(key).map(String::as_str)
    }

    pub fn is_on(&self, key: &str) -> bool {
        self.property(key).is_some_and(|value| value.eq_ignore_ascii_case("true"))
    }

    pub(crate) fn set(&mut self, key: &str, value: Option<String>) -> Result<()> {
        if self.property(key) != value.as_deref() {
            let mut configuration = self.metadata.configuration().clone();
            configuration.remove(key);
            configuration.extend(value.map(|value| (key.into(), value)));
            self.alter("configuration", json!(configuration))?;
        }
        Ok(())
    }

    fn alter(&mut self, member: &str, value: Value) -> Result<()> {
        let mut metadata = json!(self.metadata);
        metadata[member] = value;
        self.metadata = parse(metadata)?;
        Ok(())
    }

    fn enable(&mut self, property: &str, feature: &str) -> Result<()> {
        if !self.is_on(property) {
            self.set(property, Some("true".into()))?;
        }
        self.support(feature)
    }

    pub fn has_vectors(&self) -> bool {
        self.is_on(ENABLE_VECTORS) && self.supports("deletionVectors")
    }

    pub fn deleting(&self, options: &SinkConfig) -> DeleteStrategy {
        DeleteStrategy {
            by_vector: self.has_vectors() && options.deletion_vectors != Some(false),
            change_feed: self.is_on(ENABLE_FEED),
        }
    }

    /// Whether each commit must have an in-commit timestamp.
    pub fn has_timestamps(&self) -> bool {
        self.is_on("delta.enableInCommitTimestamps") && self.supports("inCommitTimestamp")
    }

    pub fn row_tracking(&self) -> RowTracking {
        match ROW_TRACKING_COLUMNS.map(|key| self.property(key)) {
            _ if !self.supports("rowTracking") || self.is_on("delta.rowTrackingSuspended") => RowTracking::Off,
            [Some(id), Some(version)] if self.is_on(ENABLE_ROW_TRACKING) => {
                RowTracking::Enabled([id.into(), version.into()])
            }
            _ => RowTracking::Supported,
        }
    }

    /// The size that the table wants for its files, if it has a valid one. Spark's units are binary, as `mb` is here.
    pub fn target_file_size(&self) -> Option<u64> {
        let text = self.property("delta.targetFileSize")?.trim_end_matches(['b', 'B']);
        size("", text).ok().filter(|bytes| *bytes > 0)
    }

    /// The log before this version may be cleaned up only all at once, because it has a feature that was dropped.
    pub fn protected_before(&self) -> Result<u64> {
        const KEY: &str = "delta.requireCheckpointProtectionBeforeVersion";
        let Some(text) = self.property(KEY).filter(|_| self.supports("checkpointProtection")) else { return Ok(0) };
        text.parse().map_err(|_| error!(Table, "the table's `{KEY}` is {text:?}, which is no version; correct it"))
    }

    /// Whether this library created the table.
    pub fn is_ours(&self) -> bool {
        self.is_on(CREATED)
    }

    /// The retention of the files of old versions, and that of the log. The latter is `None` if the log is never
    /// cleaned up.
    pub fn retention(&self) -> Result<(Duration, Option<Duration>)> {
        let cleans = self.property(CLEAN_LOG).is_none() || self.is_on(CLEAN_LOG);
        let log = cleans.then(|| self.duration(LOG_RETENTION)).transpose()?;
        Ok((self.duration(FILE_RETENTION)?.unwrap_or(7 * DAY), log.map(|log| log.unwrap_or(30 * DAY))))
    }

    fn duration(&self, key: &str) -> Result<Option<Duration>> {
        // Falling back on a default could remove files that the table's owner meant to keep.
        let parse = |text| {
            durations::parse(text).ok_or_else(|| {
                error!(
                    Table,
                    "the table's `{key}` is {text:?}, which is no duration; set it to one such as `interval 30 days`"
                )
            })
        };
        self.property(key).map(parse).transpose()
    }

    /// This metadata with each retention in the one spelling that the kernel parses.
    pub fn with_plain_retention(mut self) -> Result<Self> {
        for key in RETENTIONS {
            self.set(key, self.duration(key)?.map(durations::plain))?;
        }
        Ok(self)
    }

    /// Whether checkpoints hold statistics as JSON.
    pub fn has_json_statistics(&self) -> bool {
        self.property(STATS_AS_JSON).is_none() || self.is_on(STATS_AS_JSON)
    }

    /// Warns if the table has a column name that keeps Spark from altering it, unless it already had one `before`.
    pub fn warn_about_column_names(&self, store: &Store, before: Option<&Self>) {
        let refused = |table_metadata: &Self| field_rules::names_spark_refuses(table_metadata.metadata.schema_string());
        let is_mapped = self.table_spec().is_ok_and(|table_spec| table_spec.mapping != ColumnMappingMode::None);
        if let Some(column) =
            refused(self).first().filter(|_| !is_mapped && before.is_none_or(|before| refused(before).is_empty()))
        {
            log!(
                WARN,
                store.log_context,
                column,
                "Spark can read this table, but cannot alter it while a column's name has a space or one of ,;{{}}()= \
                 in it; rename the column in the input, or have Spark turn on column mapping"
            );
        }
    }

    /// As [`Self::table_spec`], with the features that `options` allow. They raise the protocol only once a column
    /// needs them.
    pub fn table_spec_for(&self, options: &SinkConfig) -> Result<TableSpec> {
        let (table_spec, asked) = (self.table_spec()?, |key| options.table_properties.get(key));
        let widening = asked(ENABLE_WIDENING).map_or(table_spec.widening, |value| value == "true");
        Ok(TableSpec {
            widening,
            local_times: table_spec.local_times || asked(ENABLE_LOCAL_TIMES).is_some(),
            variants: table_spec.variants || asked(ENABLE_VARIANTS).is_some(),
            ..table_spec
        })
    }

    pub fn table_spec(&self) -> Result<TableSpec> {
        let number = |key| self.property(key).and_then(|count| count.parse::<i64>().ok());
        let mapping = match self.property(MAPPING_MODE).filter(|_| self.supports("columnMapping")) {
            Some(mode) if mode.eq_ignore_ascii_case("name") => ColumnMappingMode::Name,
            Some(mode) if mode.eq_ignore_ascii_case("id") => ColumnMappingMode::Id,
            _ => ColumnMappingMode::None,
        };
        let buckets = self.property(BUCKET_COLUMNS).map(|columns| {
            let count = number(BUCKET_COUNT).and_then(|count| u32::try_from(count).ok()).filter(|count| *count > 0);
            let known =
                serde_json::from_str(columns).ok().zip(count).filter(|_| self.property(BUCKET_HASH) == Some(HASH));
            known.map(|(columns, count)| Buckets { columns, count }).ok_or_else(|| {
                error!(
                    Table,
                    "the table's `ddlake.bucket*` properties are damaged or newer; correct them, or use a newer library"
                )
            })
        });
        // Another writer may have dropped a bucket column, and left the properties.
        let is_whole = |buckets: &Buckets| {
            schema::from_json(self.metadata.schema_string()).is_ok_and(|columns| {
                buckets.columns.iter().all(|name| schema::position(columns.fields(), name).is_some())
            })
        };
        Ok(TableSpec {
            schema: identity_columns::split_marks(self.metadata.schema_string()).0,
            constraints: constraints_among(self.metadata.configuration()),
            partition_columns: self.metadata.partition_columns().to_vec(),
            buckets: buckets.transpose()?.filter(is_whole),
            cluster_columns: self.cluster_columns.clone(),
            row_tracking: self.row_tracking(),
            mapping,
            max_column_id: number(MAX_COLUMN_ID).unwrap_or(0),
            stats_columns: usize::try_from(number("delta.dataSkippingNumIndexedCols").unwrap_or(32))
                .unwrap_or(usize::MAX),
            change_feed: self.is_on(ENABLE_FEED),
            deletion_vectors: self.has_vectors(),
            widening: self.is_on(ENABLE_WIDENING) && self.supports("typeWidening"),
            local_times: self.supports("timestampNtz"),
            variants: self.supports_variants(),
            others_columns: BTreeSet::new(),
        })
    }

    /// The table's layout, for work that belongs to no stream.
    pub fn layout(&self) -> Result<TableLayout> {
        TableLayout::new(self.table_spec()?)
    }

    /// The specification of the table if its schema is replaced by `columns`, and its partitions, buckets and clustering
    /// columns by those of `options`.
    pub fn replacement(&self, columns: &Schema, options: &SinkConfig) -> Result<TableSpec> {
        let old = self.table_spec_for(options)?;
        let table_spec = TableSpec {
            schema: String::new(),
            partition_columns: options.partition_columns.clone().unwrap_or_default(),
            buckets: options.bucket_count.map(|count| Buckets { columns: options.bucket_columns.clone(), count }),
            cluster_columns: Vec::new(),
            local_times: old.local_times || has_local_times(columns),
            variants: old.variants || schema::has_variants(columns.fields()),
            ..old
        };
        let mut table_spec = table_spec.with_columns(&Schema::new(
            columns.fields().iter().map(|field| schema::enforceable(field)).collect::<Fields>(),
        ))?;
        // The options may spell names in another case.
        let layout = Layout::new(table_spec.clone(), options.clone())?;
        table_spec.partition_columns = layout.names(&layout.partitions);
        if let Some(buckets) = &mut table_spec.buckets {
            buckets.columns = layout.names(&layout.buckets);
        }
        table_spec.cluster_columns =
            layout.find_cluster_columns(options.cluster_columns.as_deref().unwrap_or_default())?;
        Ok(table_spec)
    }

    /// Gives the table the columns and layout of `table_spec`. Column-mapping ids are never reused.
    pub fn follow(&mut self, table_spec: &TableSpec) -> Result<()> {
        let old = self.table_spec()?;
        if table_spec.schema != old.schema {
            self.alter(
                "schemaString",
                json!(identity_columns::with_marks(&table_spec.schema, &self.high_water_marks())),
            )?;
        }
        self.alter("partitionColumns", json!(table_spec.partition_columns))?;
        let buckets = table_spec.buckets.as_ref();
        self.set(BUCKET_COLUMNS, buckets.map(|buckets| json!(buckets.columns).to_string()))?;
        self.set(BUCKET_COUNT, buckets.map(|buckets| buckets.count.to_string()))?;
        self.set(BUCKET_HASH, buckets.map(|_| HASH.into()))?;
        self.cluster_columns.clone_from(&table_spec.cluster_columns);
        if !self.cluster_columns.is_empty() {
            self.support("domainMetadata")?;
            self.support("clustering")?;
        }
        if self.supports("clustering") && !table_spec.partition_columns.is_empty() {
            bail!(Table, "{NEVER_PARTITIONED}");
        }
        if table_spec.max_column_id > old.max_column_id {
            self.set(MAX_COLUMN_ID, Some(table_spec.max_column_id.to_string()))?;
        }
        if table_spec.mapping != old.mapping {
            self.set(MAPPING_MODE, Some(format!("{:?}", table_spec.mapping).to_lowercase()))?;
        }
        if table_spec.widening && table_spec.schema.contains(TYPE_CHANGES) {
            let is_widened = table_spec.schema.matches("toType").count() > old.schema.matches("toType").count();
            if let Some(feature) =
                ["icebergCompatV1", "icebergCompatV2"].iter().find(|name| is_widened && self.supports(name))
            {
                bail!(Table, "the table lists {feature}, which restricts how a column is widened; have Spark widen it");
            }
            self.enable(ENABLE_WIDENING, "typeWidening")?;
        }
        let columns = table_spec.columns()?;
        if has_local_times(&columns) {
            self.support("timestampNtz")?;
        }
        if schema::has_variants(columns.fields()) && !self.supports_variants() {
            self.support("variantType")?;
        }
        self.support_not_null()
    }

    pub fn high_water_marks(&self) -> HighWaterMarks {
        identity_columns::split_marks(self.metadata.schema_string()).1
    }

    /// Records that the identity columns have given out the values up to `marks`.
    pub fn advance_identities(&mut self, marks: &HighWaterMarks) -> Result<()> {
        if *marks == self.high_water_marks() {
            return Ok(());
        }
        self.alter("schemaString", json!(identity_columns::with_marks(self.metadata.schema_string(), marks)))
    }

    /// Makes the table's CHECK constraints those of `other`.
    pub fn take_constraints(&mut self, other: &Self) -> Result<()> {
        let keys = [&*self, other].into_iter().flat_map(|own| own.metadata.configuration().keys().cloned());
        for key in keys.filter(|key| key.starts_with(CONSTRAINT_PREFIX)).collect::<Vec<_>>() {
            self.set(&key, other.property(&key).map(String::from))?;
            self.support("checkConstraints")?;
        }
        Ok(())
    }

    /// The actions that give a table this protocol and metadata, if it has those of `before`.
    pub fn actions_after(&self, before: &Self) -> Vec<Action<'_>> {
        let protocol = (self.protocol != before.protocol).then_some(Action::Protocol(&self.protocol));
        let metadata = (self != before).then_some(Action::MetaData(&self.metadata));
        protocol.into_iter().chain(metadata).chain(self.clustering_after(&before.cluster_columns)).collect()
    }

    /// The action that gives a table these clustering columns, if it has those of `before`.
    pub fn clustering_after(&self, before: &[Vec<String>]) -> Option<Action<'static>> {
        (self.cluster_columns != before)
            .then(|| Action::DomainMetadata(DomainMetadata::of_clustering(&self.cluster_columns)))
    }
}

fn has_local_times(columns: &Schema) -> bool {
    columns.fields().iter().any(|field| schema::has_local_times(field.data_type()))
}

pub(crate) fn parse<T: serde::de::DeserializeOwned>(action: Value) -> Result<T> {
    serde_json::from_value(action)
        .map_err(|cause| error!(Table(cause), "the table's protocol or metadata is not valid: {cause}"))
}
