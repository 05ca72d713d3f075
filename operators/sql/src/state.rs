//! Where a query stores its state, and the columns in which it does.
//!
//! What comes from an input without passing an operator with state is *new* rows, of which earlier runs had others. Each such
//! operator stores what it needs of those. Its own result is then *whole* after a restart, and is not stored again.

use std::sync::Arc;

use arrow::array::ArrayData;
use arrow::array::{Array, ArrayRef, AsArray, Int64Array, RecordBatch, make_array};
use arrow::datatypes::{DataType, Field, FieldRef, Int64Type, Schema, SchemaRef};
use differential_dataflow::Hashable;
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::column_mapping::retyped;
use differential_deltalake_dataflow::state::{StateCodec, persist_with};
use differential_deltalake_expressions::types::INTERVAL;
use timely::dataflow::operators::Concat;

use crate::collections::EpochBatches;
use crate::rows::{Row, RowCodec};
use crate::step::{batch, row_error};

/// The rows of a plan node, in two parts.
#[derive(Clone, Default)]
pub struct NodeRows<'scope> {
    pub new: Option<EpochBatches<'scope>>,
    pub whole: Option<EpochBatches<'scope>>,
}

impl<'scope> NodeRows<'scope> {
    pub fn whole(rows: EpochBatches<'scope>) -> Self {
        Self { new: None, whole: Some(rows) }
    }

    pub fn map(self, mut logic: impl FnMut(EpochBatches<'scope>) -> EpochBatches<'scope>) -> Self {
        Self { new: self.new.map(&mut logic), whole: self.whole.map(logic) }
    }

    pub fn concat(self, other: Self) -> Self {
        let both = |a: Option<EpochBatches<'scope>>, b| a.into_iter().chain(b).reduce(Concat::concat);
        Self { new: both(self.new, other.new), whole: both(self.whole, other.whole) }
    }
}

/// The columns of a stored collection. Arrow's row format may change between versions, so it is never stored.
#[derive(Clone)]
pub struct StateColumns {
    fields: Vec<FieldRef>,
    pub schema: SchemaRef,
}

/// Parquet has no type for an interval, so it is stored as its 16 bytes.
fn storable(data_type: &DataType) -> DataType {
    match data_type {
        own if *own == INTERVAL => DataType::FixedSizeBinary(16),
        DataType::Struct(fields) => {
            DataType::Struct(fields.iter().map(|own| retyped(own, storable(own.data_type()))).collect())
        }
        other => other.clone(),
    }
}

/// Gives an array a type that has the same buffers.
fn reinterpret(data: ArrayData, data_type: &DataType) -> Result<ArrayData> {
    let children = match data_type {
        _ if data.data_type() == data_type => return Ok(data),
        DataType::Struct(fields) => {
            let children = data.child_data().iter().zip(fields);
            children.map(|(child, field)| reinterpret(child.clone(), field.data_type())).collect::<Result<_>>()?
        }
        _ => Vec::new(),
    };
    data.into_builder().data_type(data_type.clone()).child_data(children).align_buffers(true).build().map_err(row_error)
}

fn reinterpret_all(columns: &[ArrayRef], fields: &[FieldRef]) -> Result<Vec<ArrayRef>> {
    let one =
        |(column, field): (&ArrayRef, &FieldRef)| reinterpret(column.to_data(), field.data_type()).map(make_array);
    columns.iter().zip(fields).map(one).collect()
}

impl StateColumns {
    /// A column keeps its field's name, unless an earlier one has that.
    pub fn new(fields: impl IntoIterator<Item = FieldRef>) -> Self {
        let (fields, mut names) = (Vec::from_iter(fields), std::collections::HashSet::new());
        let stored = fields.iter().enumerate().map(|(at, field)| {
            let name = crate::relation::shown(field.name());
            let name = if !name.is_empty() && names.insert(name) { name.into() } else { format!("{name}#{at}") };
            Field::new(name, storable(field.data_type()), true)
        });
        Self { schema: Arc::new(Schema::new(stored.collect::<Vec<_>>())), fields }
    }

    /// As [`Self::new`], with a last column for the diffs.
    pub fn with_diffs(fields: &[FieldRef]) -> Self {
        Self::new(fields.iter().cloned().chain([Field::new("diff", DataType::Int64, true).into()]))
    }

    pub fn pack(&self, columns: &[ArrayRef], count: usize) -> Result<RecordBatch> {
        batch(&self.schema, reinterpret_all(columns, self.schema.fields())?, count)
    }

    pub fn unpack(&self, stored: &RecordBatch) -> Result<Vec<ArrayRef>> {
        reinterpret_all(stored.columns(), &self.fields)
    }

    /// Packs the `columns` of `updates`, and their diffs.
    pub fn pack_updates<D>(&self, mut columns: Vec<ArrayRef>, updates: &[(D, isize)]) -> Result<RecordBatch> {
        columns.push(Arc::new(Int64Array::from_iter_values(updates.iter().map(|(_, diff)| *diff as i64))));
        self.pack(&columns, updates.len())
    }

    pub fn unpack_updates(&self, stored: &RecordBatch) -> Result<DiffBatch> {
        let mut columns = self.unpack(stored)?;
        let diffs = columns.swap_remove(columns.len() - 1);
        let schema = Arc::new(Schema::new(&self.fields[..columns.len()]));
        DiffBatch::new(batch(&schema, columns, stored.num_rows())?, &diffs.as_primitive::<Int64Type>().values()[..])
    }
}

/// Stores whole rows.
#[derive(Clone)]
pub struct StoredRows {
    codec: RowCodec,
    schema: SchemaRef,
    columns: StateColumns,
}

impl StoredRows {
    pub fn new(schema: SchemaRef) -> Result<Self> {
        Ok(Self { codec: RowCodec::new(schema.fields())?, columns: StateColumns::with_diffs(schema.fields()), schema })
    }

    pub fn persist<'scope>(self, rows: EpochBatches<'scope>, name: &str) -> EpochBatches<'scope> {
        let (codec, schema) = (self.codec.clone(), self.schema.clone());
        codec.batches(persist_with(codec.collect(rows), name, self, Row::hashed), schema)
    }
}

impl StateCodec<Row, isize> for StoredRows {
    fn schema(&self) -> SchemaRef {
        self.columns.schema.clone()
    }

    fn encode(&self, updates: &[(Row, isize)]) -> Result<RecordBatch> {
        self.columns.pack_updates(self.codec.decode(updates.iter().map(|(row, _)| row))?, updates)
    }

    fn decode(&self, stored: &RecordBatch) -> Result<Vec<(Row, isize)>> {
        let updates = self.columns.unpack_updates(stored)?;
        self.codec.encode_updates(updates.batch().columns(), updates.diffs())
    }
}
