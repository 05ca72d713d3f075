//! GROUP BY and DISTINCT.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal128Array, Float64Array, Int64Array, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal128Type, FieldRef, Float64Type, Schema, SchemaRef, i256};
use differential_dataflow::operators::{CountTotal, ThresholdTotal};
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{Result, bail, error};

use crate::rows::{Collection, EpochBatches, Row, RowCodec, batches, collect};
use crate::step::row_error;
use crate::sums::Sums;
use differential_deltalake_expressions::comparison::sort_key;
use differential_deltalake_expressions::types::INTERVAL;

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

/// A group's key, its sums, and the results of its `min` and `max` calls, each with the call's index.
type GroupRow = (Row, (Sums, Vec<(usize, Row)>));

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
            (function.distinct || function.is_min_or_max()).then(|| RowCodec::new(&fields)).transpose()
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

    /// An aggregate without keys has one group even if it has no input. The row in `start` keeps that group alive.
    pub fn build<'scope>(&self, input: EpochBatches<'scope>, start: EpochBatches<'scope>) -> EpochBatches<'scope> {
        let all = || 0..self.functions.len();
        let plain = all().filter(|nth| self.values[*nth].is_none()).map(|nth| (nth, self.keys + nth));
        let mut sums = self.sums(input.clone(), plain.collect());
        if self.keys == 0 {
            sums = sums.concat(self.sums(start, Vec::new()));
        }
        for nth in all().filter(|nth| self.functions[*nth].distinct && !self.functions[*nth].is_min_or_max()) {
            let fields = [&self.input.fields()[..self.keys], &self.input.fields()[self.keys + nth..][..1]].concat();
            let (aggregate, values) = (self.clone(), self.values(input.clone(), vec![nth]).distinct_total());
            let distinct = batches(values, Arc::new(Schema::new(fields)), move |values| {
                Ok([
                    aggregate.key.decode(values.iter().map(|((key, _), _)| key))?,
                    aggregate.decode(nth, values.iter().map(|(_, value)| Some(value)))?,
                ]
                .concat())
            });
            sums = sums.concat(self.sums(distinct, vec![(nth, self.keys)]));
        }
        let mut groups: Collection<GroupRow> = sums.count_total().map(|(key, sums)| (key, (sums, Vec::new())));
        if let extremes @ [_, ..] = &all().filter(|nth| self.functions[*nth].is_min_or_max()).collect::<Vec<_>>()[..] {
            let extremes = self.extremes(self.values(input, extremes.into()));
            groups = groups.concat(extremes).reduce(|_, parts, group| {
                let sums = parts.iter().map(|((sums, _), _)| sums).max().cloned().unwrap_or_default();
                group.push(((sums, parts.iter().flat_map(|((_, values), _)| values.clone()).collect()), 1));
            });
        }
        let aggregate = self.clone();
        batches(groups, self.schema.clone(), move |groups| aggregate.results(groups))
    }

    fn keys_of(&self, updates: &DiffBatch) -> Result<Vec<Row>> {
        self.key.encode_keys(&updates.batch().columns()[..self.keys], updates.diffs().len())
    }

    /// Pre-aggregates each batch by key. `arguments` pairs a function's index with the column of its argument. One more
    /// count, after those of the functions, counts all rows, so that a group of nulls exists.
    fn sums<'scope>(
        &self,
        input: EpochBatches<'scope>,
        arguments: Vec<(usize, usize)>,
    ) -> Collection<'scope, Row, Sums> {
        let aggregate = self.clone();
        collect(input, move |updates| {
            let mut group_indices = HashMap::new();
            let index_of = |key| {
                let next = group_indices.len();
                *group_indices.entry(key).or_insert(next)
            };
            let groups: Vec<_> = aggregate.keys_of(updates)?.into_iter().map(index_of).collect();
            let (mut sums, rows) =
                (vec![Sums::default(); group_indices.len()], || groups.iter().zip(updates.diffs()).enumerate());
            for &(nth, column) in &arguments {
                let values = updates.batch().column(column);
                let nulls = values.logical_nulls();
                let rows = || rows().filter(|(row, _)| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(*row)));
                for (_, (group, diff)) in rows() {
                    sums[*group].add_count(nth, *diff);
                }
                if aggregate.functions[nth].kind == AggregateKind::Count {
                    continue;
                } else if aggregate.schema.field(aggregate.keys + nth).data_type().is_floating() {
                    let values = cast(values, &DataType::Float64).map_err(row_error)?;
                    let values = values.as_primitive::<Float64Type>();
                    for (row, (group, diff)) in rows() {
                        sums[*group].add_float(nth, values.value(row), *diff);
                    }
                } else {
                    let values =
                        cast(values, &DataType::Decimal128(38, scale(values.data_type()))).map_err(row_error)?;
                    let values = values.as_primitive::<Decimal128Type>();
                    for (row, (group, diff)) in rows() {
                        sums[*group].add_integer(nth, values.value(row), *diff);
                    }
                }
            }
            for (_, (group, diff)) in rows() {
                sums[*group].add_count(aggregate.functions.len(), *diff);
            }
            Ok(group_indices.into_iter().map(|(key, at)| (key, std::mem::take(&mut sums[at]))).collect())
        })
    }

    /// The non-null arguments of `functions`, keyed by group and function.
    fn values<'scope>(
        &self,
        input: EpochBatches<'scope>,
        functions: Vec<usize>,
    ) -> Collection<'scope, ((Row, usize), Row)> {
        let aggregate = self.clone();
        collect(input, move |updates| {
            let (keys, mut all) = (aggregate.keys_of(updates)?, Vec::new());
            for (nth, codec) in functions.iter().filter_map(|nth| Some((*nth, aggregate.values[*nth].as_ref()?))) {
                let column = updates.batch().column(aggregate.keys + nth);
                let (nulls, values) = (column.logical_nulls(), aggregate.encode(nth, codec, column)?);
                let values = values
                    .into_iter()
                    .enumerate()
                    .filter(|(row, _)| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(*row)));
                all.extend(
                    values.map(|(row, value)| (((keys[row].clone(), nth), value), updates.diffs()[row] as isize)),
                );
            }
            Ok(all)
        })
    }

    fn extremes<'scope>(&self, values: Collection<'scope, ((Row, usize), Row)>) -> Collection<'scope, GroupRow> {
        let narrowed = BUCKETS_PER_LEVEL.into_iter().fold(values, |values, parts| {
            let functions = self.functions.clone();
            let bucketed = values.map(move |(key, value)| ((key, xxhash_rust::xxh3::xxh3_64(&value) % parts), value));
            let found = bucketed.reduce(move |((_, nth), _), values, found| {
                let at = if functions[*nth].kind == AggregateKind::Min { 0 } else { values.len() - 1 };
                found.push((values[at].0.clone(), 1));
            });
            found.map(|((key, _), value)| (key, value))
        });
        narrowed.map(|((key, nth), value)| (key, (Sums::default(), vec![(nth, value)])))
    }

    fn encode(&self, nth: usize, codec: &RowCodec, values: &ArrayRef) -> Result<Vec<Row>> {
        let mut columns = vec![sort_key(values).map_err(row_error)?];
        if self.functions[nth].keeps_original(values.data_type()) {
            columns.push(values.clone());
        }
        codec.encode(&columns, values.len())
    }

    /// Decodes the values that a function keeps in state into one column.
    fn decode<'a>(&self, nth: usize, values: impl Iterator<Item = Option<&'a Row>>) -> Result<Vec<ArrayRef>> {
        let Some(codec) = &self.values[nth] else { return Ok(Vec::new()) };
        let null = self.encode(nth, codec, &new_null_array(self.input.field(self.keys + nth).data_type(), 1))?;
        let values: Vec<_> = values.collect();
        let mut columns = codec.decode(values.iter().map(|value| value.unwrap_or(&null[0])))?;
        Ok(columns.split_off(columns.len() - 1))
    }

    fn results(&self, groups: &[&GroupRow]) -> Result<Vec<ArrayRef>> {
        let mut columns = self.key.decode(groups.iter().map(|(key, _)| key))?;
        for (nth, (function, field)) in self.functions.iter().zip(&self.schema.fields()[self.keys..]).enumerate() {
            let sums = groups.iter().map(|(_, (sums, _))| Some(sums).filter(|sums| sums.count(nth) != 0));
            let divisor = |sums: &Sums| if function.kind == AggregateKind::Average { sums.count(nth) } else { 1 };
            let column: ArrayRef = match (function.kind, field.data_type()) {
                _ if function.is_min_or_max() => {
                    let values = groups.iter().map(|(_, (_, values))| {
                        values.iter().find(|(aggregate, _)| *aggregate == nth).map(|(_, value)| value)
                    });
                    self.decode(nth, values)?.swap_remove(0)
                }
                (AggregateKind::Count, _) => Arc::new(Int64Array::from_iter_values(
                    sums.map(|sums| sums.map_or(0, |sums| sums.count(nth) as i64)),
                )),
                (_, DataType::Float64) => Arc::new(
                    sums.map(|sums| sums.map(|sums| sums.float(nth) / divisor(sums) as f64)).collect::<Float64Array>(),
                ),
                (_, result) => {
                    let shift = i256::from_i128(10).wrapping_pow(
                        (scale(result) - scale(self.input.field(self.keys + nth).data_type())).max(0) as u32,
                    );
                    let limit = if let DataType::Decimal128(precision, _) = result {
                        10u128.pow((*precision).into()) - 1
                    } else {
                        i64::MAX as u128
                    };
                    let exact = |sums: &Sums| {
                        let value = rounded(sums.integer(nth).wrapping_mul(shift), divisor(sums)).to_i128();
                        value.filter(|value| value.unsigned_abs() <= limit).ok_or_else(|| {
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

fn scale(data_type: &DataType) -> i8 {
    if let DataType::Decimal128(_, scale) = data_type { *scale } else { 0 }
}

/// A quotient, with a half rounded away from zero.
fn rounded(sum: i256, count: i128) -> i256 {
    let half = i256::from_i128(count / 2);
    (if sum.is_negative() { sum.wrapping_sub(half) } else { sum.wrapping_add(half) })
        .wrapping_div(i256::from_i128(count))
}
