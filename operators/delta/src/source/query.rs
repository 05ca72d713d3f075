//! A source's columns and filter, under one layout of its table.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema};
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::row::evolution::Evolution;
use differential_deltalake_core::row::layout::{DIFF_COLUMN, EPOCH_COLUMN};
use differential_deltalake_core::row::partition;
use differential_deltalake_core::row::schema::{ByName, position, same_name, type_name};
use differential_deltalake_core::row::table_layout::{TableLayout, find_all};
use differential_deltalake_engine::message::DataFile;
use serde_json::value::RawValue;

use super::data_skipping::ColumnBounds;
use super::filter::Filter;
use super::read_plan::{ReadRequest, SourceSummary};
use super::start::SNAPSHOT_AGAIN;
use crate::data_files::statistics;
use crate::log::actions::StringMap;
use crate::log::live_files::FileDescriber;
use crate::source::options::SourceConfig;

pub struct SourceQuery {
    pub layout: TableLayout,
    /// The columns to read: the output columns, then a change log's `_epoch` and `_diff`, then any that the filter
    /// needs.
    fields: Fields,
    output_columns: usize,
    /// The text of `filter`.
    condition: Option<String>,
    filter: Option<Filter>,
    /// The buckets that can hold rows that pass the filter.
    buckets: Option<HashSet<u32>>,
    describer: FileDescriber,
}

impl SourceQuery {
    /// `later` has the columns of the source's last version. Those that `layout` lacks are read as null.
    pub fn new(layout: TableLayout, options: &SourceConfig, changelog: bool, later: &Fields) -> Result<Self> {
        let own = layout.table.fields();
        let of_own = ByName::new(own);
        let all: Fields =
            own.iter().chain(later.iter().filter(|field| of_own.position(field.name()).is_none())).cloned().collect();
        let of_log = if changelog {
            find_all(&all, "original_epochs", &[EPOCH_COLUMN.into(), DIFF_COLUMN.into()])?
        } else {
            Vec::new()
        };
        let mut columns = match &options.columns {
            Some(names) => find_all(&all, "columns", names)?,
            None => (0..own.len()).filter(|at| !of_log.contains(at)).collect(),
        };
        let output_columns = columns.len();
        columns.extend(of_log);
        options.filter.iter().try_for_each(|own| Filter::parse(own, &all).map(drop))?;
        let both = options.implied_filter.as_ref().map(|implied| match &options.filter {
            Some(own) => format!("({own}\n) AND {implied}"),
            None => implied.clone(),
        });
        let condition = both.filter(|both| Filter::parse(both, &all).is_ok()).or(options.filter.clone());
        let parse = |fields| condition.as_ref().map(|condition| Filter::parse(condition, fields)).transpose();
        for at in parse(&all)?.iter().flat_map(Filter::columns) {
            if !columns.contains(&at) {
                columns.push(at);
            }
        }
        let fields: Fields = columns.iter().map(|at| Field::clone(&all[*at]).with_nullable(true)).collect();
        let filter = parse(&fields)?;
        let by_buckets =
            layout.table_spec.buckets.as_ref().filter(|_| !layout.buckets.iter().any(|at| layout.is_char(*at)));
        let buckets = filter.as_ref().zip(by_buckets).and_then(|(filter, buckets)| {
            filter.buckets(
                &fields,
                &buckets.columns.iter().map(|name| position(&fields, name)).collect::<Option<Vec<_>>>()?,
                buckets.count,
            )
        });
        Ok(Self { layout, fields, output_columns, condition, filter, buckets, describer: FileDescriber::default() })
    }

    /// The output columns, which are NOT NULL where the table's are.
    pub fn schema(&self) -> Schema {
        let table = ByName::new(self.layout.table.fields());
        let declared = |field: &FieldRef| table.field(field.name()).unwrap_or(field).clone();
        Schema::new(self.fields[..self.output_columns].iter().map(declared).collect::<Fields>())
    }

    pub fn request(&self, changelog: bool, before: Option<&Self>) -> ReadRequest {
        ReadRequest {
            columns: RecordBatch::new_empty(Arc::new(Schema::new(self.fields.clone()))).into(),
            output_columns: self.output_columns,
            filter: self.condition.clone(),
            changelog,
            before: before.map(|before| (*before.layout.table_spec).clone()),
            after: (*self.layout.table_spec).clone(),
        }
    }

    /// Refuses a new layout under which the rows that were already emitted could not be retracted.
    pub fn check_followed_by(&self, new: &TableLayout, version: u64) -> Result<()> {
        let (layout, old, new) = (new, self.layout.table.fields(), new.table.fields());
        let (of_old, of_new) = (ByName::new(old), ByName::new(new));
        let filtered: Vec<_> = self.filter.iter().flat_map(Filter::columns).collect();
        let changes = self.fields.iter().enumerate().filter_map(|(nth, field)| {
            let (name, before) = (field.name(), of_old.position(field.name())?);
            let Some(after) = of_new.position(name) else { return Some(format!("`{name}` is gone")) };
            let (was, is) = (old[before].data_type(), new[after].data_type());
            // In another float type, the filter's literal would be a different number.
            let changes_filter = filtered.contains(&nth) && was.is_floating() && was != is;
            if !same_name(self.layout.physical[before].name(), layout.physical[after].name()) {
                Some(format!("`{name}` is now another column"))
            } else if changes_filter || !Evolution::has_only_grown(&old[before], &new[after]) {
                Some(format!("`{name}` went from {} to {}", type_name(was), type_name(is)))
            } else {
                None
            }
        });
        let changes = changes.collect::<Vec<_>>().join("; ");
        if !changes.is_empty() {
            bail!(
                Schema,
                "version {version} changes the table's columns: {changes}. End before it with `until_version`, or begin from \
                 a snapshot of it or a later one, {SNAPSHOT_AGAIN}"
            );
        }
        Ok(())
    }

    /// Describes a file from the log, unless the filter rules it out.
    pub fn select_file(
        &mut self,
        (uri, partition, size): (&str, &StringMap, i64),
        statistics: Option<&str>,
        skipped: &mut SourceSummary,
    ) -> Result<Option<DataFile>> {
        let mut file = self.describer.describe(&self.layout, uri, partition, size)?;
        file.rows = statistics::rows(statistics).unwrap_or(file.rows);
        let Some(filter) = &self.filter else { return Ok(Some(file)) };
        let all: statistics::StatisticsObject =
            statistics.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        let members = ["minValues", "maxValues", "nullCount"].map(|name| statistics::object(all.get(name).copied()));
        let count = if !filter.may_match(&|at| self.of_partition(&file, at).unwrap_or_default()) {
            &mut skipped.files_skipped_by_partition
        } else if file.group.bucket.zip(self.buckets.as_ref()).is_some_and(|(bucket, left)| !left.contains(&bucket)) {
            &mut skipped.files_skipped_by_bucket
        } else if !filter.may_match(&|at| {
            self.of_partition(&file, at).or_else(|| self.of_log(&members, file.rows, at)).unwrap_or_default()
        }) {
            &mut skipped.files_skipped_by_statistics
        } else {
            return Ok(Some(file));
        };
        *count += 1;
        Ok(None)
    }

    /// The table column of field `at`, unless its logged bounds do not apply to the values that are read, as for
    /// `char(n)`.
    fn with_bounds(&self, at: usize) -> Option<usize> {
        position(self.layout.table.fields(), self.fields[at].name()).filter(|column| !self.layout.is_char(*column))
    }

    fn of_partition(&self, file: &DataFile, at: usize) -> Option<ColumnBounds> {
        let column = self.with_bounds(at)?;
        let nth = self.layout.partitions.iter().position(|partition| *partition == column)?;
        partition::from_text(&self.fields[at], file.group.partition[nth].as_deref(), 1).ok().map(ColumnBounds::exactly)
    }

    fn of_log(&self, members: &[statistics::StatisticsObject; 3], rows: u64, at: usize) -> Option<ColumnBounds> {
        let (data_type, column) = (self.fields[at].data_type(), self.with_bounds(at)?);
        let [min, max, nulls] =
            members.each_ref().map(|members| members.get(self.layout.physical[column].name()).copied());
        let is_sound = |json: &&RawValue| match data_type {
            DataType::Decimal128(..) => statistics::is_exact(json),
            // A bound that was written for a float parses to a different number as a double.
            DataType::Float64 => {
                !self.layout.table_spec.schema.contains(differential_deltalake_core::row::column_mapping::TYPE_CHANGES)
            }
            _ => true,
        };
        let [min, max] = [min, max].map(|json| statistics::bound(json.filter(is_sound)?, data_type));
        let nulls = nulls.filter(|_| !data_type.is_nested()).and_then(|nulls| nulls.get().parse::<u64>().ok());
        Some(ColumnBounds { min, max, exact: false, all_null: nulls == Some(rows), none_null: nulls == Some(0) })
    }
}
