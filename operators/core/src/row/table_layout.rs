//! The roles that a table's columns have for any reader: keys, partitions, buckets and data.

use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::datatypes::{DataType, Field, FieldRef, Fields, Schema, SchemaRef};

use super::conform::show;
use super::field_path::FieldPath;
use super::fingerprint::{Fingerprinter, Zeros};
use super::identity_columns::IdentityColumn;
use super::layout::CHANGE_TYPE_COLUMN;
use super::schema::{ByName, contains, names, position, type_name};
use super::table_spec::TableSpec;
use super::text_lengths::{self, LengthLimit};
use super::{column_mapping, field_rules, partition, variant};
use crate::error::{Result, bail, error, suggestion};

/// What readers of a change feed add to the table's columns.
const FEED_COLUMNS: [&str; 3] = [CHANGE_TYPE_COLUMN, "_commit_version", "_commit_timestamp"];

/// A table's columns and their roles. Every number is a position in `table`.
#[derive(Clone, Debug)]
pub struct TableLayout {
    pub table_spec: Arc<TableSpec>,
    pub table: SchemaRef,
    /// The table's fields with the physical names of data files.
    pub physical: Fields,
    /// The schema of updates: the table's, all nullable, since a retraction may hold only its key.
    pub updates: SchemaRef,
    /// The columns that identify a row: the merge keys, or else all columns that are not `ignored`.
    pub identity: Vec<usize>,
    pub keyed: bool,
    /// The columns that play no part when whole rows are compared, because their values do not come from the input.
    pub(super) ignored: Vec<usize>,
    pub identity_columns: Vec<IdentityColumn>,
    /// The identity and the generated columns.
    pub(super) computed: Vec<usize>,
    /// Whether rows that differ only in the sign of a zero are the same row.
    pub(super) zeros: Zeros,
    pub partitions: Vec<usize>,
    pub buckets: Vec<usize>,
    pub clustering: Vec<FieldPath>,
    /// The columns that data files hold.
    pub data: Vec<usize>,
    /// The columns whose text is of limited length.
    pub(super) lengths: Vec<(usize, LengthLimit)>,
}

/// The positions of the columns that the option `property` names.
pub fn find_all(fields: &Fields, property: &str, wanted: &[String]) -> Result<Vec<usize>> {
    let by_name = ByName::new(fields);
    wanted.iter().map(|name| by_name.position(name).map_or_else(|| find(fields, property, name), Ok)).collect()
}

pub fn find(fields: &Fields, property: &str, name: &str) -> Result<usize> {
    position(fields, name).ok_or_else(|| {
        let near = suggestion(name, fields.iter().map(|field| field.name().as_str()));
        error!(Options, "`{property}` names {name:?}, which is no column{near}; the columns are {}", names(fields))
    })
}

/// As [`find_all`], for bucket and Z-order columns, which must be flat and not partition columns.
pub(super) fn find_arranging(
    fields: &Fields,
    property: &str,
    wanted: &[String],
    partitions: &[usize],
) -> Result<Vec<usize>> {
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

impl TableLayout {
    /// The layout in which a row is identified by all its columns.
    pub fn new(table_spec: TableSpec) -> Result<Self> {
        Self::with_keys(table_spec, &[])
    }

    pub fn with_keys(table_spec: TableSpec, merge_keys: &[String]) -> Result<Self> {
        let table = table_spec.columns()?;
        let fields = table.fields();
        let keys = find_all(fields, "merge_keys", merge_keys)?;
        if let Some(key) =
            keys.iter().map(|at| &fields[*at]).find(|key| contains(key.data_type(), &variant::is_variant))
        {
            bail!(
                Options,
                "`merge_keys` names `{}`, which holds a variant and cannot be compared; name another",
                key.name()
            );
        }
        let partitions = find_all(fields, "partition_columns", &table_spec.partition_columns)?;
        for at in &partitions {
            partition::check_type(&fields[*at])?;
        }
        if let Some(name) = FEED_COLUMNS.iter().find(|name| table_spec.change_feed && position(fields, name).is_some())
        {
            bail!(Schema, "a change data feed adds the column `{name}`, which the rows already have; rename theirs");
        }
        let bucketing = table_spec.buckets.as_ref().map_or(&[][..], |buckets| &buckets.columns);
        let buckets = find_arranging(fields, "bucket_columns", bucketing, &partitions)?;
        let data =
            (0..fields.len()).filter(|at| !partitions.contains(at) && !fields[*at].data_type().is_null()).collect();
        if partitions.len() == fields.len() {
            bail!(Options, "`partition_columns` names every column; leave at least one for the data files");
        }
        let updates: Fields = fields.iter().map(|field| Field::clone(field).with_nullable(true)).collect();
        let identity_columns = IdentityColumn::all(&table_spec.schema)?;
        let mut physical = column_mapping::physical(fields, &table_spec.schema, table_spec.mapping)?.to_vec();
        let generated = field_rules::generated(&table_spec.schema).into_iter();
        let generated = generated.filter_map(|(name, _)| position(fields, &name));
        let computed: Vec<_> = identity_columns.iter().map(|column| column.at).chain(generated).collect();
        // A writer's file may have nulls there, until its commit gives them values.
        for at in &computed {
            Arc::make_mut(&mut physical[*at]).set_nullable(true);
        }
        let physical = Fields::from(physical);
        let find_path = |names: &Vec<String>| FieldPath::find(&physical, names.iter().map(String::as_str));
        Ok(Self {
            clustering: table_spec.cluster_columns.iter().filter_map(find_path).collect(),
            updates: Arc::new(Schema::new(updates)),
            keyed: !keys.is_empty(),
            zeros: Zeros::Signed,
            ignored: Vec::new(),
            identity_columns,
            computed,
            identity: if keys.is_empty() { (0..fields.len()).collect() } else { keys },
            physical,
            lengths: text_lengths::of_columns(&table_spec.schema, fields),
            table: Arc::new(table),
            table_spec: Arc::new(table_spec),
            partitions,
            buckets,
            data,
        })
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
            && self.table_spec.cluster_columns == old.table_spec.cluster_columns
            && self.table_spec.row_tracking == old.table_spec.row_tracking
    }

    /// The clustering columns, with dots between the names of nested fields.
    pub fn cluster_names(&self) -> Vec<String> {
        self.clustering.iter().map(|path| path.names(self.table.fields()).join(".")).collect()
    }

    /// The physical names of the clustering columns that the option `cluster_columns` asks for.
    pub fn find_cluster_columns(&self, wanted: &[String]) -> Result<Vec<Vec<String>>> {
        let fields = self.table.fields();
        let physical_names = |name: &String| {
            let nested = FieldPath::find(fields, name.split('.')).filter(|_| position(fields, name).is_none());
            let path = nested.map_or_else(|| find(fields, "cluster_columns", name).map(FieldPath::from), Ok)?;
            let type_ = path.fields(fields).pop().map_or(&DataType::Null, |field| field.data_type());
            if !(type_.is_numeric() || type_.is_temporal() || type_.is_string()) {
                let type_ = type_name(type_);
                bail!(
                    Options,
                    "`cluster_columns` names `{name}`, which is {type_}; name numbers, dates, times or text"
                );
            }
            Ok(path.names(&self.physical))
        };
        wanted.iter().map(physical_names).collect()
    }

    pub fn all(&self) -> Vec<usize> {
        (0..self.table.fields().len()).collect()
    }

    /// The names of some columns, in the table's letter case.
    pub fn names(&self, columns: &[usize]) -> Vec<String> {
        columns.iter().map(|at| self.table.field(*at).name().clone()).collect()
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
        columns: impl IntoIterator<Item = usize> + Clone,
        batch: &RecordBatch,
        seed: u64,
    ) -> Fingerprinter {
        if self.ignored.is_empty() {
            return self.all_values(columns, batch, seed);
        }
        let compared = (0..batch.num_columns()).zip(columns).filter(|(_, at)| !self.ignored.contains(at));
        let (in_batch, columns): (Vec<_>, Vec<_>) = compared.unzip();
        self.all_values(columns, &batch.project(&in_batch).expect("they are the batch's columns"), seed)
    }

    fn all_values(
        &self,
        columns: impl IntoIterator<Item = usize> + Clone,
        batch: &RecordBatch,
        seed: u64,
    ) -> Fingerprinter {
        // Both zeros are one partition.
        let zeros =
            columns.clone().into_iter().map(|at| if self.partitions.contains(&at) { Zeros::Equal } else { self.zeros });
        if self.lengths.is_empty() {
            return Fingerprinter::whole(batch, seed, zeros);
        }
        let padded = RecordBatch::try_new(batch.schema(), self.padded(columns, batch.columns()));
        Fingerprinter::whole(&padded.expect("padding keeps types and nulls"), seed, zeros)
    }

    pub fn is_identity_column(&self, column: usize) -> bool {
        self.identity_columns.iter().any(|own| own.at == column)
    }

    /// Whether a column is a `char(n)`, which files hold with and without padding.
    pub fn is_char(&self, column: usize) -> bool {
        self.char_length(column).is_some()
    }

    pub(super) fn char_length(&self, column: usize) -> Option<usize> {
        self.lengths.iter().find_map(|own| {
            if let (at, LengthLimit::Char(length)) = own
                && *at == column
            {
                Some(*length)
            } else {
                None
            }
        })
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

    /// The values that identify a row, for messages.
    pub fn describe_columns(&self, columns: impl Iterator<Item = usize>, batch: &RecordBatch, row: usize) -> String {
        format!("{} ({})", if self.keyed { "key" } else { "row" }, self.describe_values(columns, batch.columns(), row))
    }

    /// Some of a row's values with their names, for messages. `arrays` has all the table's columns.
    pub fn describe_values(&self, columns: impl Iterator<Item = usize>, arrays: &[ArrayRef], row: usize) -> String {
        let values = columns.map(|at| format!("{} = {}", self.table.field(at).name(), show(&arrays[at], row)));
        values.collect::<Vec<_>>().join(", ")
    }
}
