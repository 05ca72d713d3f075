//! Applies a table's rules to a batch of a sink's input.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BooleanArray, NullArray, RecordBatch, RecordBatchOptions, new_null_array};
use arrow::buffer::BooleanBuffer;
use arrow::compute::kernels::zip::zip;
use arrow::datatypes::{Field, Fields, Schema};
use arrow::error::ArrowError;
use differential_deltalake_core::error::{Error, Result, bail, error};
use differential_deltalake_core::row::conform::Conformer;
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_core::row::schema::{self, ByName, position};

use super::{RowRules, Violation, kept_in};

/// A batch of input, with the table's columns as far as they have been needed.
struct InputColumns<'a> {
    layout: &'a Layout,
    input: &'a RecordBatch,
    /// For each of the table's columns, its position in the input.
    in_input: Vec<Option<usize>>,
    /// For each of the table's columns, its values or else a placeholder.
    values: Vec<ArrayRef>,
    /// The columns of `values` that are no placeholder.
    known: BTreeSet<usize>,
}

impl<'a> InputColumns<'a> {
    fn new(layout: &'a Layout, input: &'a RecordBatch) -> Self {
        let by_name = ByName::new(input.schema_ref().fields());
        let in_input: Vec<_> = layout.table.fields().iter().map(|field| by_name.position(field.name())).collect();
        let values = vec![Arc::new(NullArray::new(input.num_rows())) as ArrayRef; in_input.len()];
        Self { layout, input, in_input, values, known: BTreeSet::new() }
    }

    /// Converts some columns to the table's types.
    fn load(&mut self, columns: &[usize]) -> Result<()> {
        for &at in columns.iter().filter(|at| self.known.insert(**at)) {
            let (field, truncate) = (self.layout.table.field(at), self.layout.options.truncate_timestamps);
            self.values[at] = match self.in_input[at] {
                Some(own) => {
                    Conformer { column: field.name(), truncate }.conform(self.input.column(own), field.data_type())?
                }
                None => new_null_array(field.data_type(), self.input.num_rows()),
            };
        }
        Ok(())
    }

    fn set(&mut self, at: usize, values: ArrayRef) {
        self.values[at] = values;
        self.known.insert(at);
    }

    /// Which rows get a value of one of these columns only when they are committed.
    fn waiting_rows(&self, sources: &[usize]) -> BooleanArray {
        let (layout, paths) = (self.layout, schema::paths(self.input.schema_ref().fields()));
        let is_kept = sources.iter().any(|at| kept_in(layout, *at).any(|path| !paths.contains(path)));
        let identities: Vec<_> = sources.iter().filter(|at| layout.is_identity_column(**at)).collect();
        let waits = |row| is_kept || identities.iter().any(|at| self.values[**at].is_null(row));
        BooleanBuffer::collect_bool(self.input.num_rows(), waits).into()
    }

    /// Refuses a column whose value may change at the commit, if that value decides the row's key or file.
    fn check_movable(&self, at: usize) -> Result<()> {
        let layout = self.layout;
        if layout.partitions.contains(&at)
            || layout.buckets.contains(&at)
            || (layout.keyed && layout.identity.contains(&at))
        {
            let name = layout.table.field(at).name();
            bail!(
                Schema,
                "`{name}` decides where a row is stored, and its value would be known only at the commit; give the \
                 input that column, and those that it is generated from"
            );
        }
        Ok(())
    }

    /// The input with the converted and the new columns. `filled` are those that it may have lacked.
    fn into_batch(self, filled: &BTreeSet<usize>) -> Result<RecordBatch> {
        let (mut fields, mut columns) = (self.input.schema_ref().fields().to_vec(), self.input.columns().to_vec());
        for at in self.known {
            let field = Arc::new(Field::clone(self.layout.table.field(at)).with_nullable(true));
            if let Some(own) = self.in_input[at] {
                (fields[own], columns[own]) = (field, self.values[at].clone());
            } else if filled.contains(&at) {
                fields.push(field);
                columns.push(self.values[at].clone());
            }
        }
        let options = RecordBatchOptions::new().with_row_count(Some(self.input.num_rows()));
        RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), columns, &options).map_err(unsuited)
    }

    /// Checks the values that the input has for the identity columns.
    fn check_identities(&mut self, violations: &mut Vec<Violation>) -> Result<()> {
        let (layout, mode) = (self.layout, self.layout.options.write_mode);
        for column in &layout.identity_columns {
            let (name, is_given) = (&column.name, self.in_input[column.at].is_some());
            if is_given && !column.allows_explicit {
                bail!(
                    Schema,
                    "only the table gives out the values of the identity column `{name}`; leave it out of the input"
                );
            }
            self.load(&[column.at])?;
            // A mode that deletes must know its rows by what the input says of them.
            if mode.deletes() && is_given {
                let cause = format!("has no value for the identity column `{name}`, as other rows of the input have");
                let rows = (0..self.input.num_rows()).filter(|row| self.values[column.at].is_null(*row));
                violations.extend(rows.map(|row| Violation { row, cause: cause.clone() }));
            } else if self.values[column.at].null_count() > 0 {
                self.check_movable(column.at)?;
            }
        }
        Ok(())
    }
}

fn unsuited(cause: ArrowError) -> Error {
    error!(Schema(cause), "the rows do not suit the table ({cause}); give them its columns")
}

/// A mirror compares its rows by the columns that its input had at the start, so the same ones must be filled in.
fn check_mirror(layout: &Layout, input: &Fields) -> Result<()> {
    let identities = layout.identity_columns.iter().map(|column| &column.at);
    for at in layout.filled.iter().chain(identities).filter(|_| layout.options.write_mode.mirrors()) {
        let name = layout.table.field(*at).name();
        if layout.filled.contains(at) == position(input, name).is_some() {
            bail!(
                Schema,
                "some of the input has `{name}`, which the table fills in for the rest; give it to all or none"
            );
        }
    }
    Ok(())
}

impl RowRules {
    /// Returns `input` with its defaults and generated columns, and the violations of the rules in the order of their rows.
    ///
    /// A null in a generated column stands for its value. Retractions may violate rules, because they may have only a key.
    pub fn apply(&self, layout: &Layout, input: &RecordBatch) -> Result<(RecordBatch, Vec<Violation>)> {
        if self.is_empty() && layout.identity_columns.is_empty() {
            return Ok((input.clone(), Vec::new()));
        }
        let (mut columns, mut filled, mut violations) = (InputColumns::new(layout, input), BTreeSet::new(), Vec::new());
        columns.check_identities(&mut violations)?;
        for (at, rule) in &self.defaults {
            if columns.in_input[*at].is_none() {
                if kept_in(layout, *at).next().is_some() {
                    columns.check_movable(*at)?;
                }
                columns.set(*at, rule.as_ref().map_err(Clone::clone)?.constant(self.fields.len(), input.num_rows())?);
                filled.insert(*at);
            }
        }
        for (at, rule) in &self.generated {
            columns.load(rule.columns())?;
            columns.load(&[*at])?;
            let (waiting, mut own) = (columns.waiting_rows(&self.sources(rule)), Vec::new());
            let mut values = rule.generate(layout, *at, &columns.values, &mut own);
            if waiting.true_count() > 0 {
                columns.check_movable(*at)?;
                // The commit checks what the input gave.
                values = zip(&waiting, &columns.values[*at], &values).map_err(unsuited)?;
            }
            violations.extend(own.into_iter().filter(|own| !waiting.value(own.row)));
            columns.set(*at, values);
            filled.insert(*at);
        }
        for rule in &self.conditions {
            columns.load(rule.columns())?;
            let (waiting, mut own) = (columns.waiting_rows(&self.sources(rule)), Vec::new());
            if waiting.false_count() > 0 {
                rule.check(layout, &columns.values, &mut own);
            }
            violations.extend(own.into_iter().filter(|own| !waiting.value(own.row)));
        }
        violations.sort_by_key(|violation| violation.row);
        violations.dedup_by_key(|violation| violation.row);
        Ok((columns.into_batch(&filled)?, violations))
    }

    /// As [`Self::apply`], but a violation by a row that `is_stored` is an error.
    pub fn enforce(
        &self,
        layout: &Layout,
        input: &RecordBatch,
        is_stored: impl Fn(usize) -> bool,
    ) -> Result<RecordBatch> {
        check_mirror(layout, input.schema_ref().fields())?;
        let (batch, violations) = self.apply(layout, input)?;
        let Some(Violation { row, cause }) = violations.into_iter().find(|violation| is_stored(violation.row)) else {
            return Ok(batch);
        };
        let one = batch.slice(row, 1);
        let mut columns = InputColumns::new(layout, &one);
        let shown: Vec<_> = layout.identity.iter().copied().filter(|at| columns.in_input[*at].is_some()).collect();
        columns.load(&shown)?;
        bail!(
            Data,
            "the row with {} {cause}; correct it",
            layout.describe_values(shown.into_iter(), &columns.values, 0)
        )
    }
}
