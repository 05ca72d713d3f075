//! The feature gate: which Delta table features this library can read and write.
//!
//! A feature that a table lists but does not use is accepted. An active feature that the sink cannot honour is refused
//! by name, before anything is written.

use arrow::datatypes::DataType;
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::{
    CONSTRAINT_PREFIX, ENABLE_LOCAL_TIMES, ENABLE_VARIANTS, ENABLE_WIDENING, SinkConfig,
};
use differential_deltalake_core::row::column_mapping::TYPE_CHANGES;
use differential_deltalake_core::row::schema::{self, contains, same_name};
use differential_deltalake_core::row::{evolution, field_rules};
use serde_json::{Value, json};

use crate::table_metadata::{NEVER_PARTITIONED, TableMetadata};

/// Features that this writer honours, or that matter only when a property or a column shows them to be active.
const ACCEPTED_FEATURES: &[&str] = &[
    "allowColumnDefaults",
    "appendOnly",
    "catalogManaged",
    "changeDataFeed",
    "checkConstraints",
    "checkpointProtection",
    "clustering",
    "columnMapping",
    "deletionVectors",
    "domainMetadata",
    "generatedColumns",
    "icebergCompatV1",
    "icebergCompatV2",
    "identityColumns",
    "inCommitTimestamp",
    "invariants",
    "rowTracking",
    "timestampNtz",
    "typeWidening",
    "typeWidening-preview",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantShredding",
    "variantShredding-preview",
    "variantType",
    "variantType-preview",
];

/// Features that are active while a table property is true.
const PROPERTY_FEATURES: &[(&str, &str)] =
    &[("delta.enableIcebergCompatV1", "icebergCompatV1"), ("delta.enableIcebergCompatV2", "icebergCompatV2")];

impl TableMetadata {
    /// Refuses a table that this library cannot write.
    pub fn check(&self) -> Result<()> {
        let (reader, writer) = (self.protocol.min_reader_version(), self.protocol.min_writer_version());
        if reader > 3 || writer > 7 {
            bail!(Table, "the table needs reader version {reader} and writer version {writer}; use a newer library");
        }
        let mut lacking: Vec<_> =
            self.writer_features().into_iter().filter(|name| !ACCEPTED_FEATURES.contains(&&**name)).collect();
        lacking.extend(PROPERTY_FEATURES.iter().filter(|(key, _)| self.is_on(key)).map(|(_, name)| name.to_string()));
        lacking.sort();
        lacking.dedup();
        if !lacking.is_empty() {
            bail!(
                Table,
                "the table uses {}, which this library cannot honour; write to a new table, and have Spark merge that into \
                 this one",
                lacking.join(", ")
            );
        }
        self.check_type_changes()
    }

    /// Refuses a table for which this library can write no data file.
    pub fn check_data_files(&self) -> Result<()> {
        let layout = self.layout()?;
        let holds_void = |at: &&usize| contains(layout.table.field(**at).data_type(), &DataType::is_null);
        match layout.data.iter().find(holds_void).map(|at| layout.table.field(*at).name()) {
            Some(name) => bail!(Table, "column `{name}` has a void type inside it; have Spark give that a type"),
            None if layout.data.is_empty() => bail!(Table, "all the data columns are void; have Spark give one a type"),
            None => Ok(()),
        }
    }

    /// Refuses a column whose older files hold a type that Delta does not widen to its present one.
    fn check_type_changes(&self) -> Result<()> {
        let data_type = |name: &Value| {
            let field = json!({ "name": "a", "type": name, "nullable": true, "metadata": {} });
            let schema = schema::from_json(&json!({ "type": "struct", "fields": [field] }).to_string()).ok()?;
            Some(schema.field(0).data_type().clone())
        };
        let is_known = |change: &Value| {
            // Spark also records a longer varchar, which is a string before and after.
            let is_text = |name: &Value| name.as_str().is_some_and(|name| name == "string" || name.contains("char("));
            let (from, to) = (&change["fromType"], &change["toType"]);
            (is_text(from) && is_text(to))
                || data_type(from)
                    .zip(data_type(to))
                    .is_some_and(|(from, to)| from.is_null() || evolution::widens(&from, &to))
        };
        let mut unknown = None;
        field_rules::for_each_field(self.metadata.schema_string(), &mut |path, field| {
            if let Some(change) =
                field["metadata"][TYPE_CHANGES].as_array().into_iter().flatten().find(|change| !is_known(change))
            {
                unknown =
                    Some(format!("`{}` went from {} to {}", path.join("."), change["fromType"], change["toType"]));
            }
        });
        match unknown {
            Some(change) => {
                bail!(Table, "column {change}, which this library cannot read as a widening; use a newer one")
            }
            None => Ok(()),
        }
    }

    /// Refuses a table that this library cannot read.
    pub fn check_readable(&self) -> Result<()> {
        let mut features = self.protocol.reader_features().into_iter().flatten().map(ToString::to_string);
        match features.find(|feature| !ACCEPTED_FEATURES.contains(&feature.as_str())) {
            Some(feature) => {
                bail!(Table, "reading the table needs {feature}, which this library lacks; use a newer one")
            }
            None => self.check_type_changes(),
        }
    }

    pub fn is_append_only(&self) -> bool {
        self.is_on("delta.appendOnly")
    }

    /// Refuses a table that a sink cannot write with `options`.
    pub fn check_for(&self, options: &SinkConfig) -> Result<()> {
        self.check()?;
        if !options.overwrite_schema {
            self.check_data_files()?;
        }
        if self.is_append_only() && options.removes_rows() {
            let deleter = options.deleter();
            bail!(
                Table,
                "the table has `delta.appendOnly`, and {deleter} deletes rows; use plain `append` or `changelog`"
            );
        }
        Ok(())
    }

    /// Refuses partitions, buckets and clustering columns other than the table's.
    pub fn check_layout(&self, options: &SinkConfig) -> Result<()> {
        const REMEDY: &str = "leave it out, or replace the table with `write_mode = overwrite` and `overwrite_schema`";
        let same = |a: &[String], b: &[String]| a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same_name(a, b));
        let (ours, buckets) = (self.metadata.partition_columns(), self.table_spec()?.buckets);
        if let Some(asked) = options.partition_columns.as_ref().filter(|asked| !same(asked, ours)) {
            if self.supports("clustering") {
                bail!(Options, "{NEVER_PARTITIONED}");
            }
            bail!(Options, "`partition_columns` is {asked:?}, but the table is partitioned by {ours:?}; {REMEDY}");
        }
        if let Some(asked) = &options.cluster_columns
            && let ours = self.layout()?.cluster_names()
            && !same(asked, &ours)
        {
            bail!(Options, "`cluster_columns` is {asked:?}, but the table is clustered by {ours:?}; {REMEDY}");
        }
        let (asked, count) = (&options.bucket_columns, options.bucket_count);
        match (count, buckets) {
            (Some(count), Some(ours)) if count != ours.count || !same(asked, &ours.columns) => bail!(
                Options,
                "`bucket_columns` is {asked:?} in {count} buckets, but the table has {:?} in {}; {REMEDY}",
                ours.columns,
                ours.count
            ),
            (Some(_), None) => bail!(Options, "`bucket_columns` is {asked:?}, but the table has no buckets; {REMEDY}"),
            _ => Ok(()),
        }
    }

    /// Refuses a name and properties for a new table that the existing one contradicts.
    pub fn check_properties(&self, options: &SinkConfig) -> Result<()> {
        // Ignore a retention that cannot be parsed. Checkpoints and vacuum report it.
        let plain = self.clone().with_plain_retention().unwrap_or_else(|_| self.clone());
        let name = options
            .table_name
            .iter()
            .filter(|_| options.location.in_catalog().is_none())
            .map(|name| ("table_name", name, self.metadata.name()));
        let properties = options
            .table_properties
            .iter()
            .filter(|(key, _)| ![ENABLE_LOCAL_TIMES, ENABLE_VARIANTS, ENABLE_WIDENING].contains(&key.as_str()))
            .map(|(key, value)| (key.as_str(), value, plain.property(key)));
        // Spark stores a constraint with spaces between all its words.
        let is_same = |key: &str, asked: &str, ours: &str| {
            asked == ours || (key.starts_with(CONSTRAINT_PREFIX) && without_spaces(asked) == without_spaces(ours))
        };
        match name.chain(properties).find(|(key, asked, ours)| !ours.is_some_and(|ours| is_same(key, asked, ours))) {
            Some((key, asked, ours)) => bail!(
                Options,
                "`{key}` is {asked:?}, but it applies only to a new table, and this one has {}; leave it out",
                ours.map_or("none".into(), |ours| format!("{ours:?}"))
            ),
            None => Ok(()),
        }
    }
}

/// Removes the spaces outside quotes.
fn without_spaces(sql: &str) -> String {
    let (mut quote, mut is_escaped) = (None, false);
    let is_kept = |letter: &char| {
        match quote {
            Some(open) if open == *letter && !is_escaped => quote = None,
            None if "'\"`".contains(*letter) => quote = Some(*letter),
            _ => {}
        }
        is_escaped = *letter == '\\' && !is_escaped;
        quote.is_some() || *letter != ' '
    };
    sql.chars().filter(is_kept).collect()
}
