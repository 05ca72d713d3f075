//! GROUP BY and DISTINCT.
//!
//! Counts and sums travel as diffs, so a group's state is one entry, and so do `min` and `max` of an input that is
//! append-only. Otherwise those two, and any function with DISTINCT, keep each group's distinct values.

mod combiner;
mod group_state;
mod stored;
mod sums;
mod totals;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, new_null_array};
use arrow::compute::{SortOptions, cast};
use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef};
use differential_dataflow::Hashable;
use differential_dataflow::difference::Semigroup;
use differential_dataflow::operators::{CountTotal, ThresholdTotal};
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::Result;
use differential_deltalake_expressions::comparison::sort_key;
use differential_deltalake_expressions::types::INTERVAL;

use self::combiner::Combiner;
use self::group_state::GroupState;
use self::stored::{StoredGroups, StoredValues};
use self::sums::{ALIVE, DISTINCT, NULLS, ROWS, Sums, slot};
pub use self::totals::{SUM_OF_SECONDS, sliding_sums};
use self::totals::{check_summable, scale, sums_floats, totals};
use crate::collections::{Collection, EpochBatches, batches, collect};
use crate::dataflow::StatefulBuilder;
use crate::relation::{Call, Function};
use crate::rows::{Row, RowCodec};
use crate::state::NodeRows;
use crate::step::row_error;

/// `min` and `max` are a hierarchical reduction, with this many hash buckets per group at each level. A change then
/// reads only a few hundred values, however large its group is.
const BUCKETS_PER_LEVEL: [u64; 3] = [1 << 16, 1 << 8, 1];

#[derive(Clone, Copy, Debug)]
pub struct AggregateCall {
    kind: Function,
    distinct: bool,
}

impl AggregateCall {
    pub fn new(call: &Call) -> Self {
        Self { kind: call.function, distinct: call.is_distinct }
    }

    fn is_min_or_max(self) -> bool {
        self.kind.is_min_or_max()
    }

    /// Whether a stored value has two columns: its sort key, and then the value itself. The sort key of an interval
    /// does not tell `50 hours` from `2 days 2 hours`.
    fn keeps_original(self, argument: &DataType) -> bool {
        self.is_min_or_max() && *argument == INTERVAL
    }
}

/// The aggregation operator. Its input has the group keys first, and then one argument for each function.
#[derive(Clone)]
pub struct Aggregate {
    keys: usize,
    key: RowCodec,
    functions: Vec<AggregateCall>,
    /// For each function, the codec of its argument if the values are kept in state, as for `min`, `max` and DISTINCT.
    values: Vec<Option<RowCodec>>,
    input: SchemaRef,
    schema: SchemaRef,
}

impl Aggregate {
    pub fn new(input: &SchemaRef, functions: Vec<AggregateCall>, schema: SchemaRef) -> Result<Self> {
        let keys = input.fields().len() - functions.len();
        let codec = |(function, field): (&AggregateCall, &FieldRef)| {
            let fields = vec![field.clone(); if function.keeps_original(field.data_type()) { 2 } else { 1 }];
            (function.distinct || function.is_min_or_max())
                .then(|| {
                    RowCodec::ordered(
                        &fields,
                        std::iter::repeat(SortOptions::new(function.kind == Function::Max, true)),
                    )
                })
                .transpose()
        };
        let results = functions.iter().zip(&schema.fields()[keys..]);
        results.filter(|(function, _)| !function.is_min_or_max()).try_for_each(|(_, result)| check_summable(result))?;
        let values = functions.iter().zip(&input.fields()[keys..]).map(codec).collect::<Result<_>>()?;
        Ok(Self { keys, key: RowCodec::new(&input.fields()[..keys])?, functions, values, input: input.clone(), schema })
    }

    pub fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn key_fields(&self) -> &[FieldRef] {
        &self.schema.fields()[..self.keys]
    }

    fn argument(&self, nth: usize) -> &FieldRef {
        &self.input.fields()[self.keys + nth]
    }

    fn sums_floats(&self, nth: usize) -> bool {
        sums_floats(self.schema.field(self.keys + nth).data_type())
    }

    pub fn build<'scope>(
        &self,
        input: NodeRows<'scope>,
        is_append_only: bool,
        builder: &mut StatefulBuilder<'scope>,
    ) -> EpochBatches<'scope> {
        let needs_values = |nth: &usize| match self.functions[*nth] {
            function if function.is_min_or_max() => !is_append_only,
            function => function.distinct,
        };
        let (of_values, in_diffs): (Vec<_>, Vec<_>) = (0..self.functions.len()).partition(needs_values);
        let combiner = |counter, arguments| Combiner { aggregate: self.clone(), counter, arguments };
        let plain = combiner(ROWS, in_diffs.iter().map(|nth| (*nth, self.keys + nth)).collect());
        let codec = StoredGroups::new(self, in_diffs.into_iter());
        let mut states = builder.stored(input.clone(), |rows| plain.clone().build(rows), "groups", codec, Row::hashed);
        // An aggregate without keys has one group even if it has no input.
        if self.keys == 0 {
            states = states.concat(combiner(ALIVE, Vec::new()).build(builder.start.clone()));
        }
        let mut extremes = None;
        for nth in of_values {
            let values = |rows| {
                let aggregate = self.clone();
                collect(rows, move |updates| aggregate.values_of(nth, updates, aggregate.keys + nth))
            };
            let values =
                builder.stored(input.clone(), values, "values", StoredValues::new(self, nth), <(Row, Row)>::hashed);
            if self.functions[nth].is_min_or_max() {
                let values = values.map(move |(key, value)| ((key, nth), value));
                extremes = extremes.into_iter().chain([values]).reduce(Collection::concat);
            } else {
                let (aggregate, fields) = (self.clone(), [self.key_fields(), &[self.argument(nth).clone()]].concat());
                let distinct = batches(values.distinct_total(), Arc::new(Schema::new(fields)), move |values| {
                    aggregate.decode_values(nth, values.iter().copied())
                });
                states = states.concat(combiner(slot(nth, DISTINCT), vec![(nth, self.keys)]).build(distinct));
            }
        }
        let mut groups = states.count_total();
        if let Some(values) = extremes {
            groups = groups.concat(least(values)).reduce(|_, parts, group| {
                let mut state = GroupState::default();
                for (part, _) in parts {
                    state.plus_equals(*part);
                }
                group.push((state, 1));
            });
        }
        let aggregate = self.clone();
        batches(groups, self.schema.clone(), move |groups| aggregate.results(groups))
    }

    fn keys_of(&self, updates: &DiffBatch) -> Result<Vec<Row>> {
        self.key.encode_keys(&updates.batch().columns()[..self.keys], updates.diffs().len())
    }

    /// The values of a function's argument in `column` that are not null, each with its group's key.
    fn values_of(&self, nth: usize, updates: &DiffBatch, column: usize) -> Result<Vec<((Row, Row), isize)>> {
        let values = updates.batch().column(column);
        let (nulls, pairs) =
            (values.logical_nulls(), self.keys_of(updates)?.into_iter().zip(self.encode(nth, values)?));
        let updates = pairs.zip(updates.diffs()).enumerate();
        let valid = updates.filter(|(row, _)| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(*row)));
        Ok(valid.map(|(_, (pair, diff))| (pair, *diff as isize)).collect())
    }

    /// The inverse of [`Self::values_of`].
    fn decode_values<'a>(
        &self,
        nth: usize,
        pairs: impl Iterator<Item = &'a (Row, Row)> + Clone,
    ) -> Result<Vec<ArrayRef>> {
        let mut columns = self.key.decode(pairs.clone().map(|(key, _)| key))?;
        columns.push(self.decode(nth, pairs.map(|(_, value)| Some(value)))?);
        Ok(columns)
    }

    fn codec(&self, nth: usize) -> &RowCodec {
        self.values[nth].as_ref().expect("only `min`, `max` and DISTINCT keep values")
    }

    fn encode(&self, nth: usize, values: &ArrayRef) -> Result<Vec<Row>> {
        let mut columns = vec![sort_key(values).map_err(row_error)?];
        if self.functions[nth].keeps_original(values.data_type()) {
            columns.push(values.clone());
        }
        self.codec(nth).encode(&columns, values.len())
    }

    /// Decodes the values that a function keeps in state into one column.
    fn decode<'a>(&self, nth: usize, values: impl Iterator<Item = Option<&'a Row>>) -> Result<ArrayRef> {
        let (null, values) =
            (self.encode(nth, &new_null_array(self.argument(nth).data_type(), 1))?, Vec::from_iter(values));
        let mut columns = self.codec(nth).decode(values.iter().map(|value| value.unwrap_or(&null[0])))?;
        Ok(columns.swap_remove(columns.len() - 1))
    }

    fn results(&self, groups: &[&(Row, GroupState)]) -> Result<Vec<ArrayRef>> {
        let mut columns = self.key.decode(groups.iter().map(|(key, _)| key))?;
        for (nth, (function, field)) in self.functions.iter().zip(&self.schema.fields()[self.keys..]).enumerate() {
            let count = |sums: &Sums| match function.distinct {
                true => sums.get(slot(nth, DISTINCT)),
                false => sums.get(ROWS) - sums.get(slot(nth, NULLS)),
            };
            columns.push(if function.is_min_or_max() {
                cast(&self.decode(nth, groups.iter().map(|(_, state)| state.extreme(nth)))?, field.data_type())
                    .map_err(row_error)?
            } else {
                let groups = groups.iter().map(|(_, state)| (count(&state.sums), &state.sums));
                totals((nth, function.kind), groups, self.argument(nth).data_type(), field)?
            });
        }
        Ok(columns)
    }
}

/// The least value of each group and function.
fn least(values: Collection<((Row, usize), Row)>) -> Collection<(Row, GroupState)> {
    let narrowed = BUCKETS_PER_LEVEL.into_iter().fold(values, |values, parts| {
        let bucketed = values.map(move |(key, value)| ((key, xxhash_rust::xxh3::xxh3_64(&value) % parts), value));
        let found = bucketed.reduce(|_, values, found| found.push((values[0].0.clone(), 1)));
        found.map(|((key, _), value)| (key, value))
    });
    narrowed.map(|((key, nth), value)| (key, GroupState { extremes: [(nth, value)].into(), ..GroupState::default() }))
}
