//! Aggregates an epoch's batches on each worker, so that differential sees one update for each group.

use std::collections::BTreeMap;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Int64Type};
use differential_dataflow::AsCollection;
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::Result;
use differential_deltalake_dataflow::context::DataflowContext;
use hashbrown::HashTable;
use timely::container::CapacityContainerBuilder;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;
use xxhash_rust::xxh3::xxh3_64;

use super::sums::{HIGH, LOW, NULLS, float_part, integer_parts, slot};
use super::{Aggregate, GroupState, scale};
use crate::collections::{Collection, EpochBatches, or_fail};
use crate::relation::Function;
use crate::rows::Row;
use crate::step::row_error;

/// An open epoch's groups are passed on once they take about this much memory.
const MAX_BYTES: usize = 128 << 20;

/// What a combiner computes from its batches, whose first columns are the keys.
#[derive(Clone)]
pub struct Combiner {
    pub aggregate: Aggregate,
    /// The slot that counts the rows.
    pub counter: u32,
    /// The functions that it computes, each with the column of its argument.
    pub arguments: Vec<(usize, usize)>,
}

/// Groups, with a column of accumulators for each slot. A column ends where the rest would be zeros.
#[derive(Default)]
struct Groups {
    numbers: HashTable<(Row, u32)>,
    key_bytes: usize,
    slots: Vec<Vec<i128>>,
    /// By function, for `min` and `max`. A group with no value yet has an empty row.
    extremes: BTreeMap<usize, Vec<Row>>,
}

impl Groups {
    /// The number of each key's group. Hashing all keys first lets the processor overlap the lookups' cache misses.
    fn find_or_add(&mut self, keys: Vec<Row>) -> Vec<u32> {
        let hashes: Vec<_> = keys.iter().map(|key| xxh3_64(key)).collect();
        let number = |(key, hash): (Row, u64)| {
            if let Some((_, number)) = self.numbers.find(hash, |(own, _)| *own == key) {
                return *number;
            }
            let number = self.numbers.len() as u32;
            self.key_bytes += key.len();
            self.numbers.insert_unique(hash, (key, number), |(own, _)| xxh3_64(own));
            number
        };
        keys.into_iter().zip(hashes).map(number).collect()
    }

    #[inline]
    fn column(&mut self, slot: u32) -> &mut [i128] {
        if self.slots.len() <= slot as usize {
            self.slots.resize(slot as usize + 1, Vec::new());
        }
        let column = &mut self.slots[slot as usize];
        column.resize(self.numbers.len(), 0);
        column
    }

    fn add(&mut self, slot: u32, values: impl Iterator<Item = (u32, i128)>) {
        let mut values = values.peekable();
        if values.peek().is_some() {
            let column = self.column(slot);
            for (group, value) in values {
                column[group as usize] = column[group as usize].wrapping_add(value);
            }
        }
    }

    fn bytes(&self) -> usize {
        let cells = self.slots.iter().map(Vec::len).sum::<usize>() * size_of::<i128>();
        cells + self.key_bytes + self.numbers.len() * size_of::<(Row, u32)>() * (1 + self.extremes.len())
    }

    fn into_updates(mut self, epoch: u64) -> impl Iterator<Item = (Row, u64, GroupState)> {
        let slots: Vec<_> = (0..).zip(self.slots).filter(|(_, column)| !column.is_empty()).collect();
        self.numbers.into_iter().map(move |(key, group)| {
            let mut state = GroupState::default();
            for (slot, column) in &slots {
                state.sums.add(*slot, column.get(group as usize).copied().unwrap_or(0));
            }
            let extremes = self.extremes.iter_mut().map(|(nth, all)| (*nth, std::mem::take(&mut all[group as usize])));
            state.extremes = extremes.filter(|(_, value)| !value.is_empty()).collect();
            (key, epoch, state)
        })
    }
}

impl Combiner {
    pub fn build<'scope>(self, input: EpochBatches<'scope>) -> Collection<'scope, Row, GroupState> {
        let (context, mut epochs) = (DataflowContext::of(input.scope()), BTreeMap::new());
        let updates = input.unary_frontier::<CapacityContainerBuilder<Vec<_>>, _, _, _>(Pipeline, "Combine", |_, _| {
            move |(input, frontier), output| {
                input.for_each(|time, batches| {
                    for (epoch, updates) in batches.drain(..) {
                        let (capability, groups) =
                            epochs.entry(epoch).or_insert_with(|| (time.delayed(&epoch, 0), Groups::default()));
                        or_fail(&context, || self.add(groups, &updates).map(|()| Vec::<()>::new()));
                        if groups.bytes() > MAX_BYTES {
                            output.session(capability).give_iterator(std::mem::take(groups).into_updates(epoch));
                        }
                    }
                });
                while let Some(first) = epochs.first_entry().filter(|first| !frontier.less_equal(first.key())) {
                    let (epoch, (capability, groups)) = first.remove_entry();
                    output.session(&capability).give_iterator(groups.into_updates(epoch));
                }
            }
        });
        updates.as_collection()
    }

    fn add(&self, groups: &mut Groups, updates: &DiffBatch) -> Result<()> {
        let numbers = groups.find_or_add(self.aggregate.keys_of(updates)?);
        let rows = || numbers.iter().copied().zip(updates.diffs().iter().map(|diff| i128::from(*diff)));
        groups.add(self.counter, rows());
        for &(nth, column) in &self.arguments {
            let (function, values) = (self.aggregate.functions[nth], updates.batch().column(column));
            if function.is_min_or_max() {
                self.add_extremes(groups, nth, &numbers, values)?;
                continue;
            }
            if let Some(nulls) = values.logical_nulls() {
                groups.add(slot(nth, NULLS), rows().zip(&nulls).filter(|(_, is_valid)| !is_valid).map(|(row, _)| row));
            }
            if function.kind == Function::Count {
                continue;
            } else if self.aggregate.sums_floats(nth) {
                let values = cast(values, &DataType::Float64).map_err(row_error)?;
                for ((group, diff), value) in rows().zip(values.as_primitive::<Float64Type>()) {
                    if let Some((own, part)) = value.filter(|value| *value != 0.0).map(float_part) {
                        let sum = &mut groups.column(slot(nth, own))[group as usize];
                        *sum = sum.wrapping_add(part.wrapping_mul(diff));
                    }
                }
            } else if let Some(values) = values.as_primitive_opt::<Int64Type>() {
                let parts =
                    rows().zip(values).map(|((group, diff), value)| (group, i128::from(value.unwrap_or(0)) * diff));
                groups.add(slot(nth, LOW), parts);
            } else {
                let values = cast(values, &DataType::Decimal128(38, scale(values.data_type()))).map_err(row_error)?;
                for (own, half) in [(LOW, 0), (HIGH, 1)] {
                    let parts = rows().zip(values.as_primitive::<Decimal128Type>());
                    let parts = parts.map(|((group, diff), value)| {
                        (group, integer_parts(value.unwrap_or(0))[half].wrapping_mul(diff))
                    });
                    groups.add(slot(nth, own), parts.filter(|(_, part)| *part != 0));
                }
            }
        }
        Ok(())
    }

    fn add_extremes(&self, groups: &mut Groups, nth: usize, numbers: &[u32], values: &ArrayRef) -> Result<()> {
        let (extremes, nulls) = (groups.extremes.entry(nth).or_default(), values.logical_nulls());
        extremes.resize(groups.numbers.len(), Row::default());
        for (row, (value, group)) in self.aggregate.encode(nth, values)?.into_iter().zip(numbers).enumerate() {
            let extreme = &mut extremes[*group as usize];
            if nulls.as_ref().is_none_or(|nulls| nulls.is_valid(row)) && (extreme.is_empty() || value < *extreme) {
                *extreme = value;
            }
        }
        Ok(())
    }
}
