//! The columns in which an aggregate stores its groups, and the values of the functions that need them all.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal128Array, Int64Array, ListArray, RecordBatch, StructArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Decimal128Type, Field, FieldRef, Fields, Int64Type, SchemaRef};
use differential_deltalake_core::error::Result;
use differential_deltalake_dataflow::state::StateCodec;

use super::sums::{HIGH, LOW, NAN, NULLS, ROWS, slot};
use super::{Aggregate, GroupState};
use crate::relation::{Function, shown};
use crate::rows::Row;
use crate::state::StateColumns;
use crate::step::row_error;

const WIDE: DataType = DataType::Decimal128(38, 0);

/// What one column holds of a group's state. Slots are stored as they are, so that a retraction cancels each of them.
#[derive(Clone, Copy)]
enum GroupColumn {
    Count(u32),
    Sum(u32),
    /// A list of a function's slots for floats.
    Floats(usize),
    Extreme(usize),
}

fn float_fields() -> Fields {
    vec![Field::new("slot", DataType::Int64, true), Field::new("sum", WIDE, true)].into()
}

fn float_item() -> FieldRef {
    Field::new("element", DataType::Struct(float_fields()), true).into()
}

fn wide(values: impl Iterator<Item = i128>) -> ArrayRef {
    Arc::new(Decimal128Array::from_iter_values(values).with_data_type(WIDE))
}

/// One row for each group: its keys, and then its accumulators.
pub struct StoredGroups {
    aggregate: Aggregate,
    contents: Vec<GroupColumn>,
    columns: StateColumns,
}

impl StoredGroups {
    pub fn new(aggregate: &Aggregate, functions: impl Iterator<Item = usize>) -> Self {
        let mut all = vec![("rows".to_owned(), DataType::Int64, GroupColumn::Count(ROWS))];
        for nth in functions {
            let name = shown(aggregate.schema.field(aggregate.keys + nth).name()).to_owned();
            let function = aggregate.functions[nth];
            let argument = aggregate.argument(nth).data_type();
            if function.is_min_or_max() {
                all.push((name.clone(), argument.clone(), GroupColumn::Extreme(nth)));
                continue;
            }
            all.push((format!("{name} nulls"), DataType::Int64, GroupColumn::Count(slot(nth, NULLS))));
            if function.kind == Function::Count {
                continue;
            } else if aggregate.sums_floats(nth) {
                all.push((name.clone(), DataType::List(float_item()), GroupColumn::Floats(nth)));
            } else {
                all.push((name.clone(), WIDE, GroupColumn::Sum(slot(nth, LOW))));
                if *argument != DataType::Int64 {
                    all.push((format!("{name} high"), WIDE, GroupColumn::Sum(slot(nth, HIGH))));
                }
            }
        }
        let fields = all.iter().map(|(name, data_type, _)| Field::new(name, data_type.clone(), true).into());
        let columns = StateColumns::new(aggregate.key_fields().iter().cloned().chain(fields));
        Self { aggregate: aggregate.clone(), contents: all.into_iter().map(|(.., own)| own).collect(), columns }
    }
}

impl StateCodec<Row, GroupState> for StoredGroups {
    fn schema(&self) -> SchemaRef {
        self.columns.schema.clone()
    }

    fn encode(&self, updates: &[(Row, GroupState)]) -> Result<RecordBatch> {
        let mut columns = self.aggregate.key.decode(updates.iter().map(|(key, _)| key))?;
        let states = || updates.iter().map(|(_, state)| state);
        for content in &self.contents {
            columns.push(match *content {
                GroupColumn::Count(slot) => {
                    Arc::new(Int64Array::from_iter_values(states().map(|own| own.sums.get(slot) as i64)))
                }
                GroupColumn::Sum(slot) => wide(states().map(|own| own.sums.get(slot))),
                GroupColumn::Extreme(nth) => self.aggregate.decode(nth, states().map(|own| own.extreme(nth)))?,
                GroupColumn::Floats(nth) => {
                    let parts = || states().flat_map(|own| own.sums.of_function(nth, NAN));
                    let slots = Arc::new(Int64Array::from_iter_values(parts().map(|(own, _)| own.into())));
                    let parts =
                        StructArray::try_new(float_fields(), vec![slots, wide(parts().map(|(_, sum)| sum))], None);
                    let lengths =
                        OffsetBuffer::from_lengths(states().map(|own| own.sums.of_function(nth, NAN).count()));
                    let lists =
                        parts.and_then(|parts| ListArray::try_new(float_item(), lengths, Arc::new(parts), None));
                    Arc::new(lists.map_err(row_error)?)
                }
            });
        }
        self.columns.pack(&columns, updates.len())
    }

    fn decode(&self, stored: &RecordBatch) -> Result<Vec<(Row, GroupState)>> {
        let columns = self.columns.unpack(stored)?;
        let (keys, columns) = columns.split_at(self.aggregate.keys);
        let keys = self.aggregate.key.encode(keys, stored.num_rows())?;
        let mut updates: Vec<_> = keys.into_iter().map(|key| (key, GroupState::default())).collect();
        for (content, column) in self.contents.iter().zip(columns) {
            let states = updates.iter_mut().map(|(_, state)| state);
            match *content {
                GroupColumn::Count(slot) => {
                    for (state, count) in states.zip(column.as_primitive::<Int64Type>().values()) {
                        state.sums.add(slot, (*count).into());
                    }
                }
                GroupColumn::Sum(slot) => {
                    for (state, sum) in states.zip(column.as_primitive::<Decimal128Type>().values()) {
                        state.sums.add(slot, *sum);
                    }
                }
                GroupColumn::Extreme(nth) => {
                    let nulls = column.logical_nulls();
                    for (row, (state, value)) in states.zip(self.aggregate.encode(nth, column)?).enumerate() {
                        if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)) {
                            state.extremes = state.extremes.iter().cloned().chain([(nth, value)]).collect();
                        }
                    }
                }
                GroupColumn::Floats(nth) => {
                    let lists = column.as_list::<i32>();
                    let parts = lists.values().as_struct();
                    let (slots, sums) =
                        (parts.column(0).as_primitive::<Int64Type>(), parts.column(1).as_primitive::<Decimal128Type>());
                    for (state, ends) in states.zip(lists.offsets().windows(2)) {
                        for at in ends[0] as usize..ends[1] as usize {
                            state.sums.add(slot(nth, slots.value(at) as u32), sums.value(at));
                        }
                    }
                }
            }
        }
        Ok(updates)
    }
}

/// One row for each distinct value of one function in each group, with its number of copies.
pub struct StoredValues {
    aggregate: Aggregate,
    nth: usize,
    columns: StateColumns,
}

impl StoredValues {
    pub fn new(aggregate: &Aggregate, nth: usize) -> Self {
        let value = Field::new("value", aggregate.argument(nth).data_type().clone(), true).into();
        Self {
            aggregate: aggregate.clone(),
            nth,
            columns: StateColumns::with_diffs(&[aggregate.key_fields(), &[value]].concat()),
        }
    }
}

impl StateCodec<(Row, Row), isize> for StoredValues {
    fn schema(&self) -> SchemaRef {
        self.columns.schema.clone()
    }

    fn encode(&self, updates: &[((Row, Row), isize)]) -> Result<RecordBatch> {
        self.columns
            .pack_updates(self.aggregate.decode_values(self.nth, updates.iter().map(|(pair, _)| pair))?, updates)
    }

    fn decode(&self, stored: &RecordBatch) -> Result<Vec<((Row, Row), isize)>> {
        self.aggregate.values_of(self.nth, &self.columns.unpack_updates(stored)?, self.aggregate.keys)
    }
}
