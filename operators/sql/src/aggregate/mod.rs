//! GROUP BY and DISTINCT.
//!
//! Counts and sums travel as diffs, so a group's state is one entry, and so do `min` and `max` of an input that is
//! append-only. Otherwise those two, and any function with DISTINCT, keep each group's distinct values.

mod combiner;
mod group_state;
mod stored;
mod sums;

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, Decimal128Array, Float64Array, Int64Array, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef, Schema, SchemaRef, i256};
use differential_dataflow::Hashable;
use differential_dataflow::difference::Semigroup;
use differential_dataflow::operators::{CountTotal, ThresholdTotal};
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_expressions::comparison::sort_key;
use differential_deltalake_expressions::types::INTERVAL;

use self::combiner::Combiner;
use self::group_state::GroupState;
use self::stored::{StoredGroups, StoredValues};
use self::sums::{ALIVE, DISTINCT, NULLS, ROWS, Sums, slot};
use crate::collections::{Collection, EpochBatches, batches, collect};
use crate::dataflow::StatefulBuilder;
use crate::rows::{Row, RowCodec};
use crate::state::NodeRows;
use crate::step::row_error;

/// `min` and `max` are a hierarchical reduction, with this many hash buckets per group at each level. A change then
/// reads only a few hundred values, however large its group is.
const BUCKETS_PER_LEVEL: [u64; 3] = [1 << 16, 1 << 8, 1];

pub const SUM_OF_SECONDS: &str = "give it the interval's seconds, `extract(epoch from …)`";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum AggregateKind {
    Count,
    Sum,
    Average,
    Min,
    Max,
}

#[derive(Clone, Copy, Debug)]
pub struct AggregateCall {
    kind: AggregateKind,
    distinct: bool,
}

impl AggregateCall {
    pub fn new(name: &str, distinct: bool) -> Self {
        let kinds = [
            ("sum", AggregateKind::Sum),
            ("avg", AggregateKind::Average),
            ("min", AggregateKind::Min),
            ("max", AggregateKind::Max),
        ];
        Self {
            kind: kinds
                .into_iter()
                .find(|(aggregate, _)| *aggregate == name)
                .map_or(AggregateKind::Count, |(_, kind)| kind),
            distinct,
        }
    }

    fn is_min_or_max(self) -> bool {
        matches!(self.kind, AggregateKind::Min | AggregateKind::Max)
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
                .then(|| RowCodec::ordered(&fields, function.kind == AggregateKind::Max))
                .transpose()
        };
        for (_, result) in
            functions.iter().zip(&schema.fields()[keys..]).filter(|(function, _)| !function.is_min_or_max())
        {
            if !matches!(
                result.data_type(),
                DataType::Int64 | DataType::UInt64 | DataType::Float64 | DataType::Decimal128(..)
            ) {
                let (name, data_type) = (result.name(), result.data_type());
                if matches!(data_type, DataType::Interval(_) | DataType::Duration(_)) {
                    bail!(Options, "{name} is not supported on an interval; {SUM_OF_SECONDS}");
                }
                bail!(Options, "{name} is not supported on {data_type}; cast its argument to a number");
            }
        }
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
        self.schema.field(self.keys + nth).data_type().is_floating()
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
            let sums = groups.iter().map(|(_, state)| Some(&state.sums).filter(|sums| count(sums) != 0));
            let divisor = |sums: &Sums| if function.kind == AggregateKind::Average { count(sums) } else { 1 };
            let column: ArrayRef = match (function.kind, field.data_type()) {
                _ if function.is_min_or_max() => {
                    self.decode(nth, groups.iter().map(|(_, state)| state.extreme(nth)))?
                }
                (AggregateKind::Count, _) => {
                    Arc::new(Int64Array::from_iter_values(sums.map(|sums| sums.map_or(0, |sums| count(sums) as i64))))
                }
                (_, DataType::Float64) => Arc::new(
                    sums.map(|sums| sums.map(|sums| sums.float(nth) / divisor(sums) as f64)).collect::<Float64Array>(),
                ),
                (_, result) => {
                    let shift = i256::from_i128(10)
                        .wrapping_pow((scale(result) - scale(self.argument(nth).data_type())).max(0) as u32);
                    let limit = if let DataType::Decimal128(precision, _) = result {
                        10u128.pow((*precision).into()) - 1
                    } else {
                        i64::MAX as u128
                    };
                    let exact = |sums: &Sums| {
                        let value = match (sums.integer(nth), divisor(sums)) {
                            (sum, 1) if shift == i256::ONE => sum,
                            (sum, divisor) => rounded(sum.wrapping_mul(shift), divisor),
                        };
                        value.to_i128().filter(|value| value.unsigned_abs() <= limit).ok_or_else(|| {
                            error!(
                                Data,
                                "{} is too large for its type; cast its argument to DECIMAL(38, 0) or DOUBLE",
                                field.name()
                            )
                        })
                    };
                    let values = sums.map(|sums| sums.map(exact).transpose()).collect::<Result<Decimal128Array>>()?;
                    Arc::new(values.with_data_type(DataType::Decimal128(38, scale(result))))
                }
            };
            columns.push(cast(&column, field.data_type()).map_err(row_error)?);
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

fn scale(data_type: &DataType) -> i8 {
    if let DataType::Decimal128(_, scale) = data_type { *scale } else { 0 }
}

/// A quotient, with a half rounded away from zero.
fn rounded(sum: i256, count: i128) -> i256 {
    let half = i256::from_i128(count / 2);
    (if sum.is_negative() { sum.wrapping_sub(half) } else { sum.wrapping_add(half) })
        .wrapping_div(i256::from_i128(count))
}
