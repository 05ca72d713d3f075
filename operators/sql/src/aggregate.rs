//! GROUP BY and DISTINCT.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Decimal128Array, Float64Array, Int64Array, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Decimal128Type, Float64Type, Schema, SchemaRef, i256};
use differential_dataflow::operators::{CountTotal, ThresholdTotal};
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{Result, bail, error};

use crate::rows::{Codec, Collection, Row, Timed, batches, collect};
use crate::step::failed;
use crate::sums::Sums;

/// A least or greatest value is found among so many parts of its group, then so many, and then one. So a change looks at
/// some hundred values, however large the group.
const PARTS: [u64; 3] = [1 << 16, 1 << 8, 1];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum AggregateKind {
    Count,
    Sum,
    Average,
    Least,
    Greatest,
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
            ("min", AggregateKind::Least),
            ("max", AggregateKind::Greatest),
        ];
        Self {
            kind: kinds.into_iter().find(|(own, _)| *own == name).map_or(AggregateKind::Count, |(_, kind)| kind),
            distinct,
        }
    }

    fn is_extreme(self) -> bool {
        matches!(self.kind, AggregateKind::Least | AggregateKind::Greatest)
    }
}

/// A group's key, its sums, and its least and greatest values by function.
type GroupRow = (Row, (Sums, Vec<(usize, Row)>));

/// Its input has the keys first, and then each function's argument.
#[derive(Clone)]
pub struct Aggregate {
    keys: usize,
    key: Codec,
    functions: Vec<AggregateCall>,
    /// Of the arguments whose values are kept.
    values: Vec<Option<Codec>>,
    input: SchemaRef,
    schema: SchemaRef,
}

impl Aggregate {
    pub fn new(input: &SchemaRef, functions: Vec<AggregateCall>, schema: SchemaRef) -> Result<Self> {
        let keys = input.fields().len() - functions.len();
        let codec = |(function, field): (&AggregateCall, _)| {
            (function.distinct || function.is_extreme()).then(|| Codec::new(std::slice::from_ref(field))).transpose()
        };
        for (_, result) in functions.iter().zip(&schema.fields()[keys..]).filter(|(function, _)| !function.is_extreme())
        {
            if !matches!(
                result.data_type(),
                DataType::Int64 | DataType::UInt64 | DataType::Float64 | DataType::Decimal128(..)
            ) {
                bail!(
                    Options,
                    "{} is not supported on {}; cast its argument to a number",
                    result.name(),
                    result.data_type()
                );
            }
        }
        let values = functions.iter().zip(&input.fields()[keys..]).map(codec).collect::<Result<_>>()?;
        Ok(Self { keys, key: Codec::new(&input.fields()[..keys])?, functions, values, input: input.clone(), schema })
    }

    /// `start` keeps the one group of an aggregate without keys there, though it has no rows.
    pub fn build<'scope>(&self, input: Timed<'scope>, start: Timed<'scope>) -> Timed<'scope> {
        let all = || 0..self.functions.len();
        let plain = all().filter(|nth| self.values[*nth].is_none()).map(|nth| (nth, self.keys + nth));
        let mut sums = self.sums(input.clone(), plain.collect());
        if self.keys == 0 {
            sums = sums.concat(self.sums(start, Vec::new()));
        }
        for nth in all().filter(|nth| self.functions[*nth].distinct && !self.functions[*nth].is_extreme()) {
            let fields = [&self.input.fields()[..self.keys], &self.input.fields()[self.keys + nth..][..1]].concat();
            let (own, values) = (self.clone(), self.values(input.clone(), vec![nth]).distinct_total());
            let distinct = batches(values, Arc::new(Schema::new(fields)), move |values| {
                Ok([
                    own.key.decode(values.iter().map(|((key, _), _)| key))?,
                    own.decode(nth, values.iter().map(|(_, value)| Some(value)))?,
                ]
                .concat())
            });
            sums = sums.concat(self.sums(distinct, vec![(nth, self.keys)]));
        }
        let mut groups: Collection<GroupRow> = sums.count_total().map(|(key, sums)| (key, (sums, Vec::new())));
        if let extremes @ [_, ..] = &all().filter(|nth| self.functions[*nth].is_extreme()).collect::<Vec<_>>()[..] {
            let extremes = self.extremes(self.values(input, extremes.into()));
            groups = groups.concat(extremes).reduce(|_, parts, group| {
                let sums = parts.iter().map(|((sums, _), _)| sums).max().cloned().unwrap_or_default();
                group.push(((sums, parts.iter().flat_map(|((_, values), _)| values.clone()).collect()), 1));
            });
        }
        let own = self.clone();
        batches(groups, self.schema.clone(), move |groups| own.results(groups))
    }

    fn keys_of(&self, updates: &DiffBatch) -> Result<Vec<Row>> {
        self.key.encode_keys(&updates.batch().columns()[..self.keys], updates.diffs().len())
    }

    /// Each batch's sums by key, for some functions and the columns of their arguments. A last count is of all rows.
    fn sums<'scope>(&self, input: Timed<'scope>, arguments: Vec<(usize, usize)>) -> Collection<'scope, Row, Sums> {
        let own = self.clone();
        collect(input, move |updates| {
            let mut places = HashMap::new();
            let place = |key| {
                let next = places.len();
                *places.entry(key).or_insert(next)
            };
            let groups: Vec<_> = own.keys_of(updates)?.into_iter().map(place).collect();
            let (mut sums, rows) =
                (vec![Sums::default(); places.len()], || groups.iter().zip(updates.diffs()).enumerate());
            for &(nth, column) in &arguments {
                let values = updates.batch().column(column);
                let nulls = values.logical_nulls();
                let rows = || rows().filter(|(row, _)| nulls.as_ref().is_none_or(|nulls| nulls.is_valid(*row)));
                rows().for_each(|(_, (group, diff))| sums[*group].add_count(nth, *diff));
                if own.functions[nth].kind == AggregateKind::Count {
                    continue;
                } else if own.schema.field(own.keys + nth).data_type().is_floating() {
                    let values = cast(values, &DataType::Float64).map_err(failed)?;
                    let values = values.as_primitive::<Float64Type>();
                    rows().for_each(|(row, (group, diff))| sums[*group].add_float(nth, values.value(row), *diff));
                } else {
                    let values = cast(values, &DataType::Decimal128(38, scale(values.data_type()))).map_err(failed)?;
                    let values = values.as_primitive::<Decimal128Type>();
                    rows().for_each(|(row, (group, diff))| sums[*group].add_integer(nth, values.value(row), *diff));
                }
            }
            rows().for_each(|(_, (group, diff))| sums[*group].add_count(own.functions.len(), *diff));
            Ok(places.into_iter().map(|(key, at)| (key, std::mem::take(&mut sums[at]))).collect())
        })
    }

    /// Some functions' arguments that are not null, by key and function.
    fn values<'scope>(&self, input: Timed<'scope>, functions: Vec<usize>) -> Collection<'scope, ((Row, usize), Row)> {
        let own = self.clone();
        collect(input, move |updates| {
            let (keys, mut all) = (own.keys_of(updates)?, Vec::new());
            for (nth, codec) in functions.iter().filter_map(|nth| Some((*nth, own.values[*nth].as_ref()?))) {
                let column = updates.batch().column(own.keys + nth);
                let (nulls, values) =
                    (column.logical_nulls(), codec.encode_keys(std::slice::from_ref(column), keys.len())?);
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
        let narrowed = PARTS.into_iter().fold(values, |values, parts| {
            let functions = self.functions.clone();
            let parted = values.map(move |(key, value)| ((key, xxhash_rust::xxh3::xxh3_64(&value) % parts), value));
            let found = parted.reduce(move |((_, nth), _), values, found| {
                let at = if functions[*nth].kind == AggregateKind::Least { 0 } else { values.len() - 1 };
                found.push((values[at].0.clone(), 1));
            });
            found.map(|((key, _), value)| (key, value))
        });
        narrowed.map(|((key, nth), value)| (key, (Sums::default(), vec![(nth, value)])))
    }

    /// A function's kept values as a column.
    fn decode<'a>(&self, nth: usize, values: impl Iterator<Item = Option<&'a Row>>) -> Result<Vec<ArrayRef>> {
        let Some(codec) = &self.values[nth] else { return Ok(Vec::new()) };
        let null = codec.encode(&[new_null_array(self.input.field(self.keys + nth).data_type(), 1)], 1)?;
        let values: Vec<_> = values.collect();
        codec.decode(values.iter().map(|value| value.unwrap_or(&null[0])))
    }

    fn results(&self, groups: &[&GroupRow]) -> Result<Vec<ArrayRef>> {
        let mut columns = self.key.decode(groups.iter().map(|(key, _)| key))?;
        for (nth, (function, field)) in self.functions.iter().zip(&self.schema.fields()[self.keys..]).enumerate() {
            let sums = groups.iter().map(|(_, (sums, _))| Some(sums).filter(|sums| sums.count(nth) != 0));
            let divisor = |sums: &Sums| if function.kind == AggregateKind::Average { sums.count(nth) } else { 1 };
            let column: ArrayRef = match (function.kind, field.data_type()) {
                _ if function.is_extreme() => {
                    let values = groups
                        .iter()
                        .map(|(_, (_, values))| values.iter().find(|(own, _)| *own == nth).map(|(_, value)| value));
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
                    let most = if let DataType::Decimal128(precision, _) = result {
                        10u128.pow((*precision).into()) - 1
                    } else {
                        i64::MAX as u128
                    };
                    let exact = |sums: &Sums| {
                        let value = rounded(sums.integer(nth).wrapping_mul(shift), divisor(sums)).to_i128();
                        value.filter(|value| value.unsigned_abs() <= most).ok_or_else(|| {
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
            columns.push(cast(&column, field.data_type()).map_err(failed)?);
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
