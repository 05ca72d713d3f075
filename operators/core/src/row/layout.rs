//! The roles of a table's columns: keys, sequence, partitions, buckets and data.

use std::sync::Arc;

use arrow::array::{
    Array, ArrayRef, AsArray, Decimal128Array, Int64Array, RecordBatch, RecordBatchOptions, new_null_array,
};
use arrow::compute::cast;
use arrow::datatypes::*;

use super::conform::{Conformer, show};
use super::evolution::Evolution;
use super::fingerprint::Fingerprinter;
use super::schema::{ByName, names, position, type_name};
use super::table_spec::TableSpec;
use super::text_lengths::{self, LengthLimit};
use super::{column_mapping, partition};
use crate::error::{Result, bail, error, suggestion};
use crate::options::{SinkConfig, WriteMode};

pub const EPOCH_COLUMN: &str = "_epoch";
pub const DIFF_COLUMN: &str = "_diff";
pub const CHANGE_TYPE_COLUMN: &str = "_change_type";

/// What readers of a change feed add to the table's columns.
const FEED_COLUMNS: [&str; 3] = [CHANGE_TYPE_COLUMN, "_commit_version", "_commit_timestamp"];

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

/// A table's columns and their roles. Every number is a position in `table`.
#[derive(Clone, Debug)]
pub struct Layout {
    pub table_spec: Arc<TableSpec>,
    pub options: Arc<SinkConfig>,
    pub table: SchemaRef,
    /// The table's fields with the physical names of data files.
    pub physical: Fields,
    /// The schema of updates: the table's, all nullable, since a retraction may hold only its key.
    pub updates: SchemaRef,
    /// The columns that identify a row in the index: the merge keys, or else all columns.
    pub identity: Vec<usize>,
    pub keyed: bool,
    pub sequence: Option<usize>,
    pub partitions: Vec<usize>,
    pub buckets: Vec<usize>,
    pub zorder: Vec<usize>,
    /// The columns that data files hold.
    pub data: Vec<usize>,
    /// A change log's `_epoch` and `_diff`.
    pub changelog: Option<(usize, usize)>,
    /// The columns whose text is of limited length.
    lengths: Vec<(usize, LengthLimit)>,
}

/// The positions of the columns that the option `property` names.
pub fn find_all(fields: &Fields, property: &str, wanted: &[String]) -> Result<Vec<usize>> {
    let by_name = ByName::new(fields);
    wanted.iter().map(|name| by_name.position(name).map_or_else(|| find(fields, property, name), Ok)).collect()
}

fn find(fields: &Fields, property: &str, name: &str) -> Result<usize> {
    position(fields, name).ok_or_else(|| {
        let near = suggestion(name, fields.iter().map(|field| field.name().as_str()));
        error!(Options, "`{property}` names {name:?}, which is no column{near}; the columns are {}", names(fields))
    })
}

/// As [`find_all`], for bucket and Z-order columns, which must be flat and not partition columns.
fn find_arranging(fields: &Fields, property: &str, wanted: &[String], partitions: &[usize]) -> Result<Vec<usize>> {
    let columns = find_all(fields, property, wanted)?;
    for at in &columns {
        let (name, type_) = (fields[*at].name(), fields[*at].data_type());
        if partitions.contains(at) {
            bail!(
                Options,
                "`{property}` names the partition column `{name}`, which has one value in a file; leave it out"
            );
        } else if type_.is_nested() {
            bail!(Options, "`{property}` names `{name}`, which is {}; name a flat column", type_name(type_));
        }
    }
    Ok(columns)
}

impl Layout {
    pub fn new(table_spec: TableSpec, options: impl Into<Arc<SinkConfig>>) -> Result<Self> {
        let (table, options) = (table_spec.columns()?, options.into());
        let fields = table.fields();
        let find = |property, name: &str| find(fields, property, name);
        let keys = find_all(fields, "merge_keys", &options.merge_keys)?;
        let partitions = find_all(fields, "partition_columns", &table_spec.partition_columns)?;
        for at in &partitions {
            partition::check_type(&fields[*at])?;
        }
        if options.replace_partitions && partitions.is_empty() {
            bail!(
                Options,
                "`replace_partitions` needs a partitioned table; set `partition_columns`, or use `overwrite`"
            );
        }
        if let Some(name) = FEED_COLUMNS.iter().find(|name| table_spec.change_feed && position(fields, name).is_some())
        {
            bail!(Schema, "a change data feed adds the column `{name}`, which the rows already have; rename theirs");
        }
        let bucketing = table_spec.buckets.as_ref().map_or(&[][..], |buckets| &buckets.columns);
        let buckets = find_arranging(fields, "bucket_columns", bucketing, &partitions)?;
        let zorder = find_arranging(fields, "zorder_columns", &options.zorder_columns, &partitions)?;
        let data =
            (0..fields.len()).filter(|at| !partitions.contains(at) && !fields[*at].data_type().is_null()).collect();
        if partitions.len() == fields.len() {
            bail!(Options, "`partition_columns` names every column; leave at least one for the data files");
        }
        let sequence = options.sequence_column.as_ref().map(|name| find("sequence_column", name)).transpose()?;
        if let Some(at) = sequence {
            check_sequence(&fields[at], keys.contains(&at))?;
        }
        let changelog = match options.write_mode {
            WriteMode::Changelog => Some((find("write_mode", EPOCH_COLUMN)?, find("write_mode", DIFF_COLUMN)?)),
            _ => None,
        };
        if changelog.is_some_and(|(_, diff)| partitions.contains(&diff) || buckets.contains(&diff)) {
            bail!(Options, "a change log cannot be partitioned or bucketed by `{DIFF_COLUMN}`; use another column");
        }
        let updates: Fields = fields.iter().map(|field| Field::clone(field).with_nullable(true)).collect();
        Ok(Self {
            updates: Arc::new(Schema::new(updates)),
            keyed: !keys.is_empty(),
            identity: if keys.is_empty() { (0..fields.len()).collect() } else { keys },
            physical: column_mapping::physical(fields, &table_spec.schema, table_spec.mapping)?,
            lengths: text_lengths::of_columns(&table_spec.schema, fields),
            table: Arc::new(table),
            table_spec: Arc::new(table_spec),
            options,
            sequence,
            partitions,
            buckets,
            zorder,
            data,
            changelog,
        })
    }

    /// The schema evolution rules for rows that arrive once the run has begun.
    pub fn evolution(&self) -> Evolution {
        let mut evolution = Evolution::new(&self.options, &self.table_spec);
        evolution.running = true;
        evolution
    }

    /// The layout that also accepts rows of `input`. It is this one if no change is needed.
    pub fn evolve(self: &Arc<Self>, input: &Fields) -> Result<Arc<Self>> {
        let evolved = self.evolution().evolve(&self.table_spec, input)?;
        evolved.map_or(Ok(self.clone()), |table_spec| Self::new(table_spec, self.options.clone()).map(Arc::new))
    }

    /// Whether this layout only adds nullable fields to `old`, so that files written with `old` are valid in it.
    pub fn extends(&self, old: &Self) -> bool {
        // Each pair is a logical type and its physical type.
        fn extends(new: (&DataType, &DataType), old: (&DataType, &DataType)) -> bool {
            use DataType::*;
            let same = |new: (&Field, &Field), old: (&Field, &Field)| {
                (new.0.is_nullable() || !old.0.is_nullable())
                    && (new.1.name(), new.1.metadata()) == (old.1.name(), old.1.metadata())
                    && extends((new.0.data_type(), new.1.data_type()), (old.0.data_type(), old.1.data_type()))
            };
            match (new, old) {
                ((Struct(new), Struct(new_physical)), (Struct(old), Struct(old_physical))) => {
                    let (of_new, of_old) = (ByName::new(new), ByName::new(old));
                    let is_kept = |(field, physical): (&FieldRef, &FieldRef)| {
                        of_new
                            .position(field.name())
                            .is_some_and(|at| same((&new[at], &new_physical[at]), (field, physical)))
                    };
                    old.iter().zip(old_physical).all(is_kept)
                        && new.iter().all(|field| field.is_nullable() || of_old.position(field.name()).is_some())
                }
                ((List(a), List(b)), (List(c), List(d))) | ((Map(a, _), Map(b, _)), (Map(c, _), Map(d, _))) => {
                    same((a, b), (c, d))
                }
                _ => new == old,
            }
        }
        let [new_types, old_types] = [self, old]
            .map(|layout| [layout.table.fields(), &layout.physical].map(|all| DataType::Struct(all.clone())));
        extends((&new_types[0], &new_types[1]), (&old_types[0], &old_types[1]))
            && self.names(&self.partitions) == old.names(&old.partitions)
            && self.table_spec.buckets == old.table_spec.buckets
    }

    pub fn all(&self) -> Vec<usize> {
        (0..self.table.fields().len()).collect()
    }

    /// The names of some columns, in the table's letter case.
    pub fn names(&self, columns: &[usize]) -> Vec<String> {
        columns.iter().map(|at| self.table.field(*at).name().clone()).collect()
    }

    /// What a tombstone keeps: the keys and the sequence.
    pub fn tombstone_columns(&self) -> Vec<usize> {
        self.identity.iter().copied().chain(self.sequence).collect()
    }

    /// The schema of tombstones: [`Self::tombstone_columns`], and when the key was deleted.
    pub fn tombstone_schema(&self) -> SchemaRef {
        let names = (0..self.identity.len()).map(|nth| format!("key_{nth}")).chain(["sequence".into()]);
        let kept = names.zip(self.tombstone_columns()).map(|(name, at)| self.updates.field(at).clone().with_name(name));
        Arc::new(Schema::new(kept.chain([Field::new("deleted_at", DataType::Int64, false)]).collect::<Fields>()))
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
            let nulls = array.nulls().filter(|nulls| !field.is_nullable() && nulls.null_count() > 0);
            if nulls.is_some_and(|nulls| (0..nulls.len()).any(|row| nulls.is_null(row) && stored(row))) {
                bail!(Data, "column `{name}` is NOT NULL, and a row has a null in it; give it a value");
            }
            if self.partitions.contains(&at) {
                partition::check_values(name, &array, stored)?;
            }
            Ok(array)
        });
        RecordBatch::try_new(self.updates.clone(), columns.collect::<Result<_>>()?)
            .map_err(|cause| error!(Schema, "the rows do not suit the table ({cause}); give them its columns"))
    }

    /// Converts updates from an earlier or later layout of the run to this one.
    pub fn recast(&self, batch: &RecordBatch) -> Result<RecordBatch> {
        recast(batch, &self.updates)
    }

    /// Fingerprints the identity columns of `batch`.
    pub fn identities(&self, batch: &RecordBatch, seed: u64) -> Fingerprinter {
        if self.keyed {
            self.keys(self.identity.iter().map(|at| batch.column(*at)), seed)
        } else {
            self.whole_rows(0.., batch, seed)
        }
    }

    /// Fingerprints the merge keys, which are the first of `arrays`.
    pub fn keys<'a>(&self, arrays: impl IntoIterator<Item = &'a ArrayRef>, seed: u64) -> Fingerprinter {
        Fingerprinter::new(&self.padded(self.identity.iter().copied(), arrays), seed)
    }

    /// Fingerprints a batch that has all the table's `columns`, in that order.
    pub fn whole_rows(
        &self,
        columns: impl IntoIterator<Item = usize>,
        batch: &RecordBatch,
        seed: u64,
    ) -> Fingerprinter {
        if self.lengths.is_empty() {
            return Fingerprinter::whole(batch, seed);
        }
        let padded = RecordBatch::try_new(batch.schema(), self.padded(columns, batch.columns()));
        Fingerprinter::whole(&padded.expect("padding keeps types and nulls"), seed)
    }

    /// Whether a column is a `char(n)`, which files hold with and without padding.
    pub fn is_char(&self, column: usize) -> bool {
        self.lengths.iter().any(|(at, limit)| *at == column && matches!(limit, LengthLimit::Char(_)))
    }

    /// Pads `char(n)` columns. Their values are compared with padding, which not every writer stores.
    fn padded<'a>(
        &self,
        columns: impl IntoIterator<Item = usize>,
        arrays: impl IntoIterator<Item = &'a ArrayRef>,
    ) -> Vec<ArrayRef> {
        let pad = |(array, at): (&ArrayRef, usize)| match self.lengths.binary_search_by_key(&at, |(column, _)| *column)
        {
            Ok(nth) => self.lengths[nth].1.pad(array),
            Err(_) => array.clone(),
        };
        arrays.into_iter().zip(columns).map(pad).collect()
    }

    /// Returns a function from a row of `batch` to its bucket, if the table has buckets.
    pub fn bucketer(&self, batch: &RecordBatch) -> Option<impl FnMut(usize) -> u32 + use<>> {
        let count = self.table_spec.buckets.as_ref()?.count;
        let mut columns = Fingerprinter::new(self.buckets.iter().map(|at| batch.column(*at)), 0);
        Some(move |row| columns.bucket(row, count))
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
        let (data_type, longs) = (columns[at].data_type(), || all.iter().map(|own| own.map(|own| own as i64)));
        let sequences = match data_type {
            DataType::Decimal128(..) => Ok(Arc::new(Decimal128Array::from(all).with_data_type(data_type.clone())) as _),
            _ => cast(&longs().collect::<Int64Array>(), data_type),
        };
        let batch = sequences.and_then(|sequences| {
            columns[at] = sequences;
            RecordBatch::try_new(batch.schema(), columns)
        });
        batch.map_err(|cause| error!(Schema, "a snapshot's rows cannot be given their sequence: {cause}"))
    }

    /// A row's key, or the whole row if there is none, for messages.
    pub fn describe(&self, batch: &RecordBatch, row: usize) -> String {
        let values = self
            .identity
            .iter()
            .filter(|at| self.changelog.is_none_or(|(_, diff)| **at != diff))
            .map(|at| format!("{} = {}", self.table.field(*at).name(), show(batch.column(*at), row)));
        format!("{} ({})", if self.keyed { "key" } else { "row" }, values.collect::<Vec<_>>().join(", "))
    }
}

/// Converts `batch` to `schema`. Columns are matched by name, and missing ones are null.
pub fn recast(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    if batch.schema_ref() == schema {
        return Ok(batch.clone());
    }
    let own = ByName::new(batch.schema_ref().fields());
    let columns = schema.fields().iter().map(|field| match own.position(field.name()) {
        Some(at) => Conformer { column: field.name(), truncate: false }.conform(batch.column(at), field.data_type()),
        None => Ok(new_null_array(field.data_type(), batch.num_rows())),
    });
    RecordBatch::try_new_with_options(
        schema.clone(),
        columns.collect::<Result<_>>()?,
        &RecordBatchOptions::new().with_row_count(Some(batch.num_rows())),
    )
    .map_err(|cause| error!(Schema, "the rows do not suit the table ({cause}); give them its columns"))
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

fn check_sequence(field: &Field, is_key: bool) -> Result<()> {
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
