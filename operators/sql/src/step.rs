//! Stateless operators on batches: filters, projections, unnesting, and the conversion to the table's schema.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int32Array, Int64Array, RecordBatch, RecordBatchOptions, UInt32Array};
use arrow::compute::{CastOptions, cast_with_options, filter_record_batch, take};
use arrow::datatypes::{DataType, Int64Type, SchemaRef};
use datafusion_common::DataFusionError;
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{Error, ErrorKind, Result, catch_panic, error};
use differential_deltalake_core::options::widening_remedy;
use differential_deltalake_core::row::conform::{Conformer, UnfitValue};

use differential_deltalake_expressions::casts::convert;

pub type SharedExpression = Arc<differential_deltalake_expressions::expression::Expression>;

#[derive(Clone)]
pub enum Step {
    Filter(SharedExpression),
    Project(Vec<SharedExpression>, SchemaRef),
    /// A row for each item of the list in the first column: the other columns, the item, and its position from 1.
    Unnest {
        keeps_empty: bool,
        schema: SchemaRef,
    },
    /// Multiplies each row's diff.
    Repeat(SharedExpression),
    /// Gives the columns their stored names and types, without loss.
    Store(SchemaRef),
}

pub fn row_error(cause: impl Into<DataFusionError>) -> Error {
    match cause.into().find_root() {
        DataFusionError::External(own) if let Some(own) = own.downcast_ref::<Error>() => own.clone(),
        cause => error!(
            Data,
            "the query fails on a row: {}; correct the input, or guard the expression with CASE or TRY_CAST",
            cause.message()
        ),
    }
}

/// Whether a result is cast to suit a string column, as Spark and DuckDB do on an INSERT.
pub fn is_stored_as_text(result: &DataType, column: &DataType) -> bool {
    column.is_string() && (result.is_numeric() || result.is_temporal() || *result == DataType::Boolean)
}

pub fn batch(schema: &SchemaRef, columns: Vec<ArrayRef>, rows: usize) -> Result<RecordBatch> {
    RecordBatch::try_new_with_options(schema.clone(), columns, &RecordBatchOptions::new().with_row_count(Some(rows)))
        .map_err(row_error)
}

fn evaluate(expression: &SharedExpression, rows: &RecordBatch, target: &DataType) -> Result<ArrayRef> {
    let values = expression.evaluate(rows).map_err(row_error)?;
    if values.data_type() == target {
        return Ok(values);
    }
    cast_with_options(&values, target, &CastOptions { safe: false, ..CastOptions::default() }).map_err(row_error)
}

fn unnest(updates: &DiffBatch, keeps_empty: bool, schema: &SchemaRef) -> Result<DiffBatch> {
    let (lists, others) = (updates.batch().column(0).as_list::<i32>(), &updates.batch().columns()[1..]);
    let (mut rows, mut items, mut positions) = (Vec::new(), Vec::new(), Vec::new());
    for (row, ends) in lists.offsets().windows(2).enumerate() {
        let own = if lists.is_valid(row) { ends[0]..ends[1] } else { 0..0 };
        for item in own.clone().map(Some).chain((keeps_empty && own.is_empty()).then_some(None)) {
            rows.push(row as u32);
            items.push(item);
            positions.push(item.map(|item| i64::from(item - own.start) + 1));
        }
    }
    let (diffs, rows) =
        (Vec::from_iter(rows.iter().map(|row| updates.diffs()[*row as usize])), UInt32Array::from(rows));
    let columns = others.iter().map(|own| take(own, &rows, None));
    let columns = columns
        .chain([take(lists.values(), &Int32Array::from(items), None), Ok(Arc::new(Int64Array::from(positions)) as _)]);
    DiffBatch::new(batch(schema, columns.collect::<Result<_, _>>().map_err(row_error)?, diffs.len())?, diffs)
}

impl Step {
    pub fn apply(&self, updates: &DiffBatch) -> Result<DiffBatch> {
        let rows = updates.batch();
        catch_panic(ErrorKind::Data, || match self {
            Self::Filter(condition) => {
                let passing = evaluate(condition, rows, &DataType::Boolean)?;
                let passing = passing.as_boolean();
                let diffs = updates
                    .diffs()
                    .iter()
                    .zip(passing)
                    .filter(|(_, passes)| *passes == Some(true))
                    .map(|(diff, _)| *diff);
                Ok(DiffBatch::new(filter_record_batch(rows, passing).map_err(row_error)?, diffs.collect::<Vec<_>>())?
                    .at_line(updates.first_line()))
            }
            Self::Project(expressions, schema) => {
                let columns = expressions
                    .iter()
                    .zip(schema.fields())
                    .map(|(expression, field)| evaluate(expression, rows, field.data_type()));
                Ok(updates.with_rows(batch(schema, columns.collect::<Result<_>>()?, rows.num_rows())?))
            }
            Self::Unnest { keeps_empty, schema } => unnest(updates, *keeps_empty, schema),
            Self::Repeat(copies) => {
                let copies = evaluate(copies, rows, &DataType::Int64)?;
                let diffs = updates.diffs().iter().zip(copies.as_primitive::<Int64Type>().values());
                DiffBatch::new(
                    rows.clone(),
                    diffs.map(|(diff, copies)| diff.saturating_mul(*copies)).collect::<Vec<_>>(),
                )
            }
            Self::Store(schema) => {
                let columns = rows.columns().iter().zip(schema.fields());
                let columns = columns.map(|(column, field)| {
                    if is_stored_as_text(column.data_type(), field.data_type()) {
                        return convert(column, field.data_type()).map_err(row_error);
                    }
                    let conformed =
                        Conformer { column: field.name(), truncate: false }.conform(column, field.data_type());
                    conformed.map_err(|error| match error.cause::<UnfitValue>() {
                        Some(unfit) if field.data_type().is_numeric() => {
                            let remedy = widening_remedy(field.name());
                            error!(Data, "{unfit}; {remedy}, or round it in the query")
                        }
                        _ => error,
                    })
                });
                Ok(updates.with_rows(batch(schema, columns.collect::<Result<_>>()?, rows.num_rows())?))
            }
        })
    }

    /// Like [`apply`](Self::apply), but bisects a failing batch, so that each failing row gives an error with its diff.
    pub fn apply_each(&self, updates: &DiffBatch, results: &mut Vec<Result<DiffBatch, (String, i64)>>) {
        match (self.apply(updates), updates.diffs()) {
            (_, []) => {}
            (Ok(updates), _) => results.push(Ok(updates)),
            (Err(error), [diff]) => results.push(Err((error.to_string(), *diff))),
            (Err(_), diffs) => {
                let middle = diffs.len() / 2;
                self.apply_each(&updates.slice(0..middle), results);
                self.apply_each(&updates.slice(middle..diffs.len()), results);
            }
        }
    }
}
