//! The roles that a sink gives to a table's columns, and the conversion of its input to those columns.

use std::collections::BTreeSet;
use std::ops::Deref;
use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, Decimal128Array, Int64Array, RecordBatch, RecordBatchOptions, new_null_array,
};
use arrow::compute::cast;
use arrow::datatypes::*;

use super::conform::Conformer;
use super::evolution::Evolution;
use super::field_path::FieldPath;
use super::fingerprint::Zeros;
use super::schema::{ByName, position, type_name};
use super::table_layout::{TableLayout, find, find_arranging};
use super::table_spec::TableSpec;
use super::{field_rules, partition};
use crate::error::{Result, bail, error};
use crate::options::{SinkConfig, WriteMode};

pub const EPOCH_COLUMN: &str = "_epoch";
pub const DIFF_COLUMN: &str = "_diff";
pub const VALID_FROM: &str = "valid_from";
pub const VALID_TO: &str = "valid_to";
pub const CHANGE_TYPE_COLUMN: &str = "_change_type";

/// The schema of a table for rows of `input`.
pub fn table_schema(input: &Schema, mode: WriteMode) -> Result<Schema> {
    let mut fields = input.fields().to_vec();
    if mode == WriteMode::Changelog {
        for name in [EPOCH_COLUMN, DIFF_COLUMN] {
            if position(input.fields(), name).is_some() {
                bail!(Schema, "`changelog` adds the column `{name}`, which the rows already have; rename theirs");
            }
            fields.push(Arc::new(Field::new(name, DataType::Int64, false)));
        }
    }
    Ok(Schema::new(fields))
}

/// A table's layout, with the roles that a sink's options give to its columns. Every number is a position in `table`.
#[derive(Clone, Debug)]
pub struct Layout {
    columns: TableLayout,
    pub options: Arc<SinkConfig>,
    pub sequence: Option<usize>,
    /// What a compaction orders rows by: the clustering columns, or else those of `zorder_columns`.
    pub zorder: Vec<FieldPath>,
    /// A change log's `_epoch` and `_diff`.
    pub changelog: Option<(usize, usize)>,
    /// In a mode that deletes, the default and identity columns that the table fills in because the input lacks them.
    pub filled: Vec<usize>,
    /// The fields whose values a row takes from the row that it replaces, as in `others_columns`.
    pub kept_fields: BTreeSet<String>,
    has_conditions: bool,
}

impl Deref for Layout {
    type Target = TableLayout;

    fn deref(&self) -> &TableLayout {
        &self.columns
    }
}

impl Layout {
    pub fn new(table_spec: TableSpec, options: impl Into<Arc<SinkConfig>>) -> Result<Self> {
        let options = options.into();
        // A history has many rows for a key, so its rows are known by all their values.
        let is_history = options.write_mode == WriteMode::History;
        let mut columns = TableLayout::with_keys(table_spec, if is_history { &[] } else { &options.merge_keys })?;
        columns.zeros = if options.is_serde { Zeros::Equal } else { Zeros::Signed };
        let (table_spec, mut filled, mut kept_fields) = (columns.table_spec.clone(), Vec::new(), BTreeSet::new());
        if options.write_mode.deletes() {
            let lacking = &table_spec.optional_columns()? & &table_spec.others_columns;
            let generated = field_rules::generated(&table_spec.schema).into_iter().map(|(name, _)| name);
            let find = |name: &str| position(columns.table.fields(), name);
            filled.extend(lacking.iter().filter_map(|name| find(name)));
            columns.ignored = generated.filter_map(|name| find(&name)).chain(filled.iter().copied()).collect();
            if options.write_mode == WriteMode::Upsert {
                kept_fields.clone_from(&table_spec.others_columns);
            } else if columns.keyed {
                kept_fields = lacking;
            } else {
                columns.identity.retain(|at| !columns.ignored.contains(at));
            }
        }
        let TableLayout { partitions, buckets, .. } = &columns;
        let fields = columns.table.fields();
        let find = |property, name: &str| find(fields, property, name);
        if options.replace_partitions && partitions.is_empty() {
            bail!(
                Options,
                "`replace_partitions` needs a partitioned table; set `partition_columns`, or use `overwrite`"
            );
        }
        let zorder = find_arranging(fields, "zorder_columns", &options.zorder_columns, partitions)?;
        let zorder = match &columns.clustering[..] {
            [] => zorder.into_iter().map(FieldPath::from).collect(),
            clustering if zorder.is_empty() => clustering.to_vec(),
            _ => bail!(
                Options,
                "the table is clustered by {:?}, which a Z-order would undo; leave the Z-order's columns out",
                columns.cluster_names()
            ),
        };
        let sequence = options
            .sequence_column
            .as_ref()
            .filter(|_| !is_history)
            .map(|name| find("sequence_column", name))
            .transpose()?;
        if let Some(at) = sequence {
            check_sequence(&fields[at], columns.keyed && columns.identity.contains(&at))?;
        }
        let changelog = match options.write_mode {
            WriteMode::Changelog => Some((find("write_mode", EPOCH_COLUMN)?, find("write_mode", DIFF_COLUMN)?)),
            _ => None,
        };
        if changelog.is_some_and(|(_, diff)| partitions.contains(&diff) || buckets.contains(&diff)) {
            bail!(Options, "a change log cannot be partitioned or bucketed by `{DIFF_COLUMN}`; use another column");
        }
        let has_conditions = table_spec.has_conditions();
        Ok(Self { columns, options, sequence, zorder, changelog, filled, kept_fields, has_conditions })
    }

    /// The schema evolution rules for rows that arrive once the run has begun.
    pub fn evolution(&self) -> Evolution {
        let mut evolution = Evolution::new(&self.options, &self.table_spec);
        (evolution.running, evolution.has_begun) = (true, true);
        evolution
    }

    /// The layout that also accepts rows of `input`. It is this one if no change is needed.
    pub fn evolve(self: &Arc<Self>, input: &Fields) -> Result<Arc<Self>> {
        let evolved = self.evolution().evolve(&self.table_spec, input)?;
        evolved.map_or(Ok(self.clone()), |table_spec| Self::new(table_spec, self.options.clone()).map(Arc::new))
    }

    /// Whether a row that replaces another takes some of that row's values.
    pub fn keeps_others_values(&self) -> bool {
        !self.kept_fields.is_empty()
    }

    /// Whether a row that replaces another takes that row's id.
    pub fn keeps_row_ids(&self) -> bool {
        self.keyed && self.table_spec.row_tracking.columns().is_some()
    }

    /// Whether a commit that replaces rows must complete its new ones.
    pub fn completes_new_rows(&self) -> bool {
        self.keeps_others_values() || self.keeps_row_ids() || self.always_completes_new_rows()
    }

    /// Whether every commit must do so: to give out identity values, or to check conditions on values that are kept.
    pub fn always_completes_new_rows(&self) -> bool {
        !self.identity_columns.is_empty() || self.checks_kept_values()
    }

    /// Whether the table's conditions may read values that a row keeps from the row that it replaces.
    pub fn checks_kept_values(&self) -> bool {
        self.has_conditions && (self.keeps_others_values() || self.checks_all_at_commit())
    }

    /// With `merge_schema`, a worker may leave a rule to the commit after the rule's column has stopped being kept. So
    /// the commit applies every rule.
    pub fn checks_all_at_commit(&self) -> bool {
        self.options.merge_schema && self.options.write_mode == WriteMode::Upsert
    }

    /// Whether a retraction deletes only a row with exactly its values, so that it can stand for that row.
    pub fn retracts_whole_rows(&self) -> bool {
        let has_floats = || self.table.flattened_fields().iter().any(|field| field.data_type().is_floating());
        !self.keyed
            && self.lengths.is_empty()
            && self.ignored.is_empty()
            && (self.zeros == Zeros::Signed || !has_floats())
    }

    /// Describes all that decides a row's fingerprint and sequence. A stored index is valid while this stays the same.
    pub fn index_columns(&self) -> Vec<String> {
        let describe = |role: &str, at: usize| {
            let length = self.lengths.iter().find(|(column, _)| *column == at).map(|(_, limit)| format!("{limit:?}"));
            let (field, physical) = (self.table.field(at), &self.physical[at]);
            let parts = [
                role,
                field.name(),
                &type_name(field.data_type()),
                physical.name(),
                &type_name(physical.data_type()),
                &length.unwrap_or_default(),
            ];
            parts.join("|")
        };
        let role = match self.zeros {
            _ if self.keyed => "key",
            Zeros::Equal => "value",
            Zeros::Signed => "signed value",
        };
        self.identity
            .iter()
            .map(|at| describe(role, *at))
            .chain(self.sequence.map(|at| describe("sequence", at)))
            .collect()
    }

    /// The columns that the index needs: the keys, and then the sequence.
    pub fn index_positions(&self) -> Vec<usize> {
        self.identity.iter().copied().chain(self.sequence).collect()
    }

    /// Converts input rows to the schema of updates, and checks the values that will be stored.
    pub fn conform(&self, input: &RecordBatch, epochs: &[i64], diffs: &[i64]) -> Result<RecordBatch> {
        let stored = |row: usize| diffs[row] > 0 || self.changelog.is_some();
        let (of_input, mut lengths) = (ByName::new(input.schema_ref().fields()), self.lengths.iter().peekable());
        let columns = self.table.fields().iter().enumerate().map(|(at, field)| -> Result<ArrayRef> {
            let name = field.name();
            let mut array: ArrayRef = match (self.changelog, of_input.position(name)) {
                (Some((epoch, _)), _) if at == epoch => Arc::new(Int64Array::from(epochs.to_vec())),
                // The diff is filled in after consolidation.
                (Some((_, diff)), _) if at == diff => Arc::new(Int64Array::from_value(0, diffs.len())),
                (_, Some(from)) => Conformer { column: name, truncate: self.options.truncate_timestamps }
                    .conform(input.column(from), field.data_type())?,
                (_, None) => new_null_array(field.data_type(), diffs.len()),
            };
            while let Some((_, limit)) = lengths.next_if(|(column, _)| *column == at) {
                array = limit.apply(name, array, &stored)?;
            }
            // The table's rules check the columns that it computes.
            let is_required = !field.is_nullable() && !self.computed.contains(&at);
            let nulls = array.nulls().filter(|nulls| is_required && nulls.null_count() > 0);
            if nulls.is_some_and(|nulls| (0..nulls.len()).any(|row| nulls.is_null(row) && stored(row))) {
                bail!(Data, "column `{name}` is NOT NULL, and a row has a null in it; give it a value");
            }
            if self.partitions.contains(&at) {
                partition::check_values(name, &array, stored)?;
            }
            Ok(array)
        });
        RecordBatch::try_new(self.updates.clone(), columns.collect::<Result<_>>()?)
            .map_err(|cause| error!(Schema(cause), "the rows do not suit the table ({cause}); give them its columns"))
    }

    /// Converts input rows to `schema`, which has their columns.
    pub fn convert(&self, input: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
        recast_with(input, schema, self.options.truncate_timestamps)
    }

    /// Converts updates from an earlier or later layout of the run to this one.
    pub fn recast(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        recast(batch, &self.updates)
    }

    /// A row's sequence, or `None` where it is null or there is no sequence column.
    pub fn sequence(&self, batch: &RecordBatch, row: usize) -> Option<i128> {
        sequence_at(batch.column(self.sequence?), row)
    }

    /// Replaces the sequences of some rows of `batch`.
    pub fn with_sequences(&self, batch: &RecordBatch, new: impl Iterator<Item = (usize, i128)>) -> Result<RecordBatch> {
        let (Some(at), mut columns) = (self.sequence, batch.columns().to_vec()) else { return Ok(batch.clone()) };
        let mut all: Vec<_> = (0..batch.num_rows()).map(|row| sequence_at(&columns[at], row)).collect();
        for (row, sequence) in new {
            all[row] = Some(sequence);
        }
        columns[at] = sequence_array(all, batch.column(at).data_type())?;
        let batch = RecordBatch::try_new(batch.schema(), columns);
        batch.map_err(|cause| error!(Schema(cause), "a snapshot's rows cannot be given their sequence: {cause}"))
    }

    /// A row's key, or the whole row if there is none, for messages.
    pub fn describe(&self, batch: &RecordBatch, row: usize) -> String {
        let is_shown = |at: &usize| self.changelog.is_none_or(|(_, diff)| *at != diff);
        self.describe_columns(self.identity.iter().copied().filter(is_shown), batch, row)
    }
}

/// Converts `batch` to `schema`. Columns are matched by name, and missing ones are null.
pub fn recast(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    recast_with(batch, schema, false)
}

fn recast_with(batch: &RecordBatch, schema: &SchemaRef, truncate: bool) -> Result<RecordBatch> {
    if batch.schema_ref() == schema {
        return Ok(batch.clone());
    }
    let own = ByName::new(batch.schema_ref().fields());
    let columns = schema.fields().iter().map(|field| match own.position(field.name()) {
        Some(at) => Conformer { column: field.name(), truncate }.conform(batch.column(at), field.data_type()),
        None => Ok(new_null_array(field.data_type(), batch.num_rows())),
    });
    RecordBatch::try_new_with_options(
        schema.clone(),
        columns.collect::<Result<_>>()?,
        &RecordBatchOptions::new().with_row_count(Some(batch.num_rows())),
    )
    .map_err(|cause| error!(Schema(cause), "the rows do not suit the table ({cause}); give them its columns"))
}

/// A column of sequences.
pub fn sequence_array(all: Vec<Option<i128>>, data_type: &DataType) -> Result<ArrayRef> {
    match data_type {
        DataType::Decimal128(..) => Ok(Arc::new(Decimal128Array::from(all).with_data_type(data_type.clone()))),
        _ => cast(&all.iter().map(|own| own.map(|own| own as i64)).collect::<Int64Array>(), data_type)
            .map_err(|cause| error!(Schema(cause), "the sequences do not suit their column: {cause}")),
    }
}

/// A value of a sequence column, or `None` if it is null.
pub fn sequence_at(array: &dyn Array, row: usize) -> Option<i128> {
    array.is_valid(row).then(|| match array.data_type() {
        DataType::Int8 => array.as_primitive::<Int8Type>().value(row).into(),
        DataType::Int16 => array.as_primitive::<Int16Type>().value(row).into(),
        DataType::Int32 => array.as_primitive::<Int32Type>().value(row).into(),
        DataType::Int64 => array.as_primitive::<Int64Type>().value(row).into(),
        DataType::Date32 => array.as_primitive::<Date32Type>().value(row).into(),
        DataType::Timestamp(..) => array.as_primitive::<TimestampMicrosecondType>().value(row).into(),
        _ => array.as_primitive::<Decimal128Type>().value(row),
    })
}

pub fn check_sequence(field: &Field, is_key: bool) -> Result<()> {
    let (name, type_) = (field.name(), field.data_type());
    if is_key {
        bail!(Options, "`{name}` is both a merge key and the sequence column; use it as only one");
    }
    if !type_.is_integer() && !matches!(type_, DataType::Decimal128(..) | DataType::Date32 | DataType::Timestamp(..)) {
        let type_ = type_name(type_);
        bail!(Options, "the sequence column `{name}` is {type_}; use an integer, decimal, date or timestamp column");
    }
    Ok(())
}
