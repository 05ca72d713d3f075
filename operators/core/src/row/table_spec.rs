//! The table specification: what a table's metadata says about its rows and files, in a form that can cross processes.

use std::collections::{BTreeMap, BTreeSet};

use arrow::datatypes::Schema;
use serde::{Deserialize, Serialize};

use super::column_mapping::{self, ColumnMappingMode};
use super::identity_columns::IdentityColumn;
use super::{field_rules, schema};
use crate::error::Result;
use crate::options::{ENABLE_WIDENING, SinkConfig, constraints_among};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Buckets {
    pub columns: Vec<String>,
    pub count: u32,
}

/// What a table's row tracking asks of a writer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum RowTracking {
    #[default]
    Off,
    /// New files get row ids, which a rewrite does not keep.
    Supported,
    /// A rewrite also keeps each row's id and commit version, in the hidden columns with these names.
    Enabled([String; 2]),
}

impl RowTracking {
    pub fn columns(&self) -> Option<&[String; 2]> {
        if let Self::Enabled(columns) = self { Some(columns) } else { None }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TableSpec {
    /// The table's `schemaString`, without the high water marks of its identity columns.
    pub schema: String,
    /// The SQL of each CHECK constraint, by name.
    pub constraints: BTreeMap<String, String>,
    pub partition_columns: Vec<String>,
    pub buckets: Option<Buckets>,
    /// Each clustering column, as the physical names of the fields that lead to it.
    pub cluster_columns: Vec<Vec<String>>,
    pub row_tracking: RowTracking,
    pub mapping: ColumnMappingMode,
    /// The highest id that column mapping has given out.
    pub max_column_id: i64,
    /// How many leaves get statistics in the log.
    pub stats_columns: usize,
    pub change_feed: bool,
    /// Whether rows are deleted by vectors, which only readers from 2023 on support.
    pub deletion_vectors: bool,
    /// Whether the protocol lets a column be widened.
    pub widening: bool,
    /// Whether the protocol has `timestamp_ntz`.
    pub local_times: bool,
    /// Whether the protocol has `variant`.
    pub variants: bool,
    /// The fields that the stream's input need not have, as [`schema::paths`]: those that other programs added since the
    /// stream began, and the [optional columns](Self::optional_columns) that the input has never had.
    pub others_columns: BTreeSet<String>,
}

impl TableSpec {
    /// What `options` say of a table that does not exist yet, apart from its columns.
    pub fn of_new_table(options: &SinkConfig) -> Self {
        let widening = options.table_properties.get(ENABLE_WIDENING).is_some_and(|value| value == "true");
        let constraints = constraints_among(&options.table_properties);
        Self { widening, constraints, local_times: true, variants: true, ..Self::default() }
    }

    /// The lower-case names of the columns that have a default or are identity columns. The table fills them in.
    pub fn optional_columns(&self) -> Result<BTreeSet<String>> {
        let identities = IdentityColumn::all(&self.schema)?.into_iter().map(|column| column.name.to_lowercase());
        Ok(field_rules::defaults(&self.schema).into_iter().map(|(name, _)| name).chain(identities).collect())
    }

    /// Whether it has a constraint, an invariant or a generated column.
    pub fn has_conditions(&self) -> bool {
        !self.constraints.is_empty()
            || !field_rules::generated(&self.schema).is_empty()
            || !field_rules::invariants(&self.schema).is_empty()
    }

    /// The stored schema.
    pub fn columns(&self) -> Result<Schema> {
        schema::from_json(&self.schema)
    }

    /// The same table with `columns`. Those that it has already keep their comments, ids and physical names.
    pub fn with_columns(&self, columns: &Schema) -> Result<Self> {
        let mut max_column_id = (self.mapping != ColumnMappingMode::None).then_some(self.max_column_id);
        let schema = column_mapping::carry_over(&self.schema, &schema::to_json(columns)?, &mut max_column_id)?;
        Ok(Self { schema, max_column_id: max_column_id.unwrap_or(self.max_column_id), ..self.clone() })
    }
}
