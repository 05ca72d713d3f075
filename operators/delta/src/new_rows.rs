//! Completes a commit's new rows with what the writers' input does not have.
//!
//! A row keeps the row id of the row that it replaces, and its values of the columns that other programs or the table
//! filled in. A row that then still lacks the value of an identity column gets the next one. Before the commit, this
//! reads the replaced rows, and writes again each new file that has a row to complete.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, Int64Array, StructArray, UInt64Array, new_null_array};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{interleave, take_arrays};
use arrow::datatypes::{DataType, Field, Fields, Int64Type};
use arrow::error::ArrowError;
use differential_deltalake_core::error::{Error, Result, error};
use differential_deltalake_core::row::fingerprint::Fingerprint;
use differential_deltalake_core::row::identity_columns::{HighWaterMarks, IdentityColumn};
use differential_deltalake_engine::compaction::job::ChangedRows;
use differential_deltalake_engine::message::DataFile;

use crate::compaction::rewrite::Rewriter;
use crate::data_files::encode::NewFile;
use crate::data_files::read::{DataFileReader, ReadExtras, ReadRows, RowSelector};
use crate::row_rules::RowRules;

/// The fields of a column that a row keeps from the row that it replaces. Those inside an array or a map are left out, since the elements
/// of a new array have no counterparts in the old one.
enum KeptFields {
    All,
    /// Some fields of a struct, by position.
    Some(Vec<(usize, KeptFields)>),
}

impl KeptFields {
    fn among(fields: &Fields, prefix: &str, others: &BTreeSet<String>) -> Vec<(usize, Self)> {
        let of_field = |field: &Field| {
            let path = format!("{prefix}{}", field.name().to_lowercase());
            match field.data_type() {
                _ if others.contains(&path) => Some(Self::All),
                DataType::Struct(fields) => {
                    let inner = Self::among(fields, &format!("{path}."), others);
                    (!inner.is_empty()).then_some(Self::Some(inner))
                }
                _ => None,
            }
        };
        fields.iter().enumerate().filter_map(|(at, field)| Some((at, of_field(field)?))).collect()
    }

    fn has_value(&self, array: &dyn Array, row: usize) -> bool {
        array.is_valid(row)
            && match self {
                Self::All => !array.data_type().is_null(),
                Self::Some(fields) => {
                    fields.iter().any(|(at, field)| field.has_value(array.as_struct().column(*at), row))
                }
            }
    }

    /// `new`, with these fields taken from `old` in the rows that `keep`.
    fn merge(&self, new: &ArrayRef, old: &ArrayRef, keep: &BooleanArray) -> Result<ArrayRef, ArrowError> {
        let Self::Some(others) = self else { return zip(keep, old, new) };
        let (fields, mut columns, nulls) = new.as_struct().clone().into_parts();
        for (at, field) in others {
            columns[*at] = field.merge(&columns[*at], old.as_struct().column(*at), keep)?;
        }
        Ok(Arc::new(StructArray::try_new(fields, columns, nulls)?))
    }
}

/// The values to keep.
struct StoredValues {
    /// For each key, a batch and a row in it.
    rows: HashMap<Fingerprint, (usize, usize)>,
    /// The columns that have another program's fields, and then any row id. The first batch is one row of nulls.
    batches: Vec<Vec<ArrayRef>>,
}

fn refuse(cause: ArrowError) -> Error {
    error!(Data(cause), "the values that replaced rows pass on cannot be kept ({cause}); use smaller epochs")
}

/// `values` with the column's next values in place of its nulls.
fn give_out(column: &IdentityColumn, values: &ArrayRef, marks: &mut HighWaterMarks) -> Result<ArrayRef> {
    let mut mark = marks.get(&column.name).copied();
    let values = values.as_primitive::<Int64Type>().iter().map(|own| own.map_or_else(|| column.next(&mut mark), Ok));
    let values = Int64Array::from(values.collect::<Result<Vec<_>>>()?);
    marks.extend(mark.map(|mark| (column.name.clone(), mark)));
    Ok(Arc::new(values))
}

impl Rewriter<'_> {
    /// Replaces each inserted file that has a row to complete, and returns the replacements. It advances the marks.
    pub fn complete_new_rows(&self, changes: &mut ChangedRows) -> Result<Vec<DataFile>> {
        let Self { store, layout, on_rows, .. } = *self;
        let others = KeptFields::among(layout.updates.fields(), "", &layout.kept_fields);
        let stored = self.read_kept_values(changes, &others)?;
        let rules = layout.always_completes_new_rows().then(|| RowRules::new(layout)).transpose()?;
        let rules = rules.filter(|rules| rules.has_late_rules(layout));
        if stored.rows.is_empty() && layout.identity_columns.is_empty() && rules.is_none() {
            return Ok(Vec::new());
        }
        let files: Vec<_> = changes.inserted.iter().map(|file| (file, RowSelector::All)).collect();
        let mut incomplete = BTreeSet::new();
        let keys = if layout.keyed { &layout.identity[..] } else { &[] };
        let columns: Vec<_> = keys.iter().copied().chain(layout.identity_columns.iter().map(|own| own.at)).collect();
        DataFileReader { store, layout, columns: &columns }.read(&files, &mut |ReadRows { nth, batch, .. }| {
            let (keys, identities) = batch.columns().split_at(keys.len());
            let keeps_a_value = || {
                let mut keys = layout.keys(keys, self.seed());
                !stored.rows.is_empty() && (0..batch.num_rows()).any(|row| stored.rows.contains_key(&keys.row(row)))
            };
            if rules.is_some() || identities.iter().any(|values| values.null_count() > 0) || keeps_a_value() {
                incomplete.insert(nth);
            }
            on_rows(0)
        })?;
        let mut completed = Vec::new();
        for nth in incomplete {
            changes.inserted[nth] = self.complete(&changes.inserted[nth], &others, &stored, &mut |columns| {
                for column in &layout.identity_columns {
                    columns[column.at] = give_out(column, &columns[column.at], &mut changes.high_water_marks)?;
                }
                rules.as_ref().map_or(Ok(()), |rules| rules.apply_late(layout, columns))
            })?;
            completed.push(changes.inserted[nth].clone());
        }
        Ok(completed)
    }

    fn read_kept_values(&self, changes: &ChangedRows, others: &[(usize, KeptFields)]) -> Result<StoredValues> {
        let Self { store, layout, on_rows, .. } = *self;
        let nulls = others.iter().map(|(at, _)| new_null_array(layout.updates.field(*at).data_type(), 1));
        let nulls: Vec<_> = nulls.chain(layout.keeps_row_ids().then(|| new_null_array(&DataType::Int64, 1))).collect();
        let (count, mut stored) = (nulls.len(), StoredValues { rows: HashMap::new(), batches: vec![nulls] });
        if count == 0 {
            return Ok(stored);
        }
        let columns: Vec<_> = layout.identity.iter().copied().chain(others.iter().map(|(at, _)| *at)).collect();
        let files: Vec<_> = changes.deleted.iter().map(|(file, rows)| (file, RowSelector::Only(rows))).collect();
        let extras = ReadExtras { exact: true, row_ids: true, ..ReadExtras::default() };
        DataFileReader { store, layout, columns: &columns }.read_with(
            &files,
            &extras,
            &mut |ReadRows { batch, .. }| {
                let (mut keys, values) =
                    (layout.keys(batch.columns(), self.seed()), &batch.columns()[layout.identity.len()..][..count]);
                let has_value = |row: &usize| {
                    // A null is kept too where the new row has a default.
                    layout.keeps_row_ids()
                        || !layout.filled.is_empty()
                        || others.iter().zip(values).any(|((_, field), array)| field.has_value(array, *row))
                };
                let rows: Vec<_> = (0..batch.num_rows()).filter(has_value).collect();
                if !rows.is_empty() {
                    let nth = stored.batches.len();
                    stored.rows.extend(rows.iter().enumerate().map(|(kept, row)| (keys.row(*row), (nth, kept))));
                    let rows = UInt64Array::from_iter_values(rows.into_iter().map(|row| row as u64));
                    stored.batches.push(take_arrays(values, &rows, None).map_err(refuse)?);
                }
                on_rows(0)
            },
        )?;
        for key in &changes.reinserted {
            stored.rows.remove(key);
        }
        Ok(stored)
    }

    /// Writes a file again with the values that its rows keep. `finish` may then change its columns further.
    fn complete(
        &self,
        file: &DataFile,
        others: &[(usize, KeptFields)],
        stored: &StoredValues,
        finish: &mut dyn FnMut(&mut [ArrayRef]) -> Result<()>,
    ) -> Result<DataFile> {
        let Self { store, layout, on_rows, .. } = *self;
        let mut completed = NewFile::rewritten(layout, file.group.clone(), file.is_cell());
        let extras = ReadExtras { exact: true, ..ReadExtras::default() };
        let reader = DataFileReader { store, layout, columns: &layout.all() };
        reader.read_with(&[(file, RowSelector::All)], &extras, &mut |ReadRows { batch, .. }| {
            let keys = layout.identities(&batch, self.seed()).all(batch.num_rows());
            let rows: Vec<_> = keys.iter().map(|key| stored.rows.get(key).copied().unwrap_or((0, 0))).collect();
            let keep = BooleanArray::from_iter(rows.iter().map(|(batch, _)| Some(*batch > 0)));
            let mut columns = batch.columns().to_vec();
            let old = |nth: usize| {
                let sources: Vec<&dyn Array> = stored.batches.iter().map(|batch| &*batch[nth]).collect();
                interleave(&sources, &rows).map_err(refuse)
            };
            for (nth, (at, field)) in others.iter().enumerate() {
                columns[*at] = field.merge(&columns[*at], &old(nth)?, &keep).map_err(refuse)?;
            }
            finish(&mut columns)?;
            if layout.keeps_row_ids() {
                // An updated row has the commit version of its file.
                columns.extend([old(others.len())?, new_null_array(&DataType::Int64, rows.len())]);
            } else if layout.table_spec.row_tracking.columns().is_some() {
                columns.extend([0, 1].map(|_| new_null_array(&DataType::Int64, rows.len())));
            }
            completed.write(&columns)?;
            on_rows(batch.num_rows() as u64)
        })?;
        completed.store(store, file.id)
    }
}
