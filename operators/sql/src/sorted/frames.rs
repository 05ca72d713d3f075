//! Computes window functions over the frames of sorted rows, in time that does not depend on the frames' sizes.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Float64Array, Int64Array, ListArray, UInt64Array, make_comparator};
use arrow::buffer::OffsetBuffer;
use arrow::compute::{SortOptions, cast, take};
use arrow::datatypes::{Field, FieldRef};
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_expressions::comparison::sort_key;

use crate::aggregate::sliding_sums;
use crate::relation::{FrameBound, Function, WindowCall};
use crate::step::row_error;

/// The most items in the lists of one batch of partitions.
const MAX_ITEMS: usize = 1 << 28;

/// Where a row is. A *group* is a run of rows that the order leaves tied.
pub struct Place<'a> {
    pub row: usize,
    pub group: usize,
    /// The groups of its partition.
    pub partition: &'a Range<usize>,
}

/// Whole partitions, one after the other.
pub struct SortedBatch<'a> {
    pub columns: &'a [ArrayRef],
    /// The first row of each group, and then the number of rows.
    pub groups: &'a [usize],
    /// The rows for which a result is wanted.
    pub places: &'a [Place<'a>],
    /// How the first sort key is sorted.
    pub options: Option<SortOptions>,
}

/// `from` moved by `distance`, but no further than the ends of `range`.
fn moved(from: usize, distance: i64, range: Range<usize>) -> usize {
    from.saturating_add_signed(distance as isize).clamp(range.start, range.end)
}

/// The first of `range` for which `is_before` is false.
fn partition_point(Range { mut start, mut end }: Range<usize>, is_before: impl Fn(usize) -> bool) -> usize {
    while start < end {
        let middle = start.midpoint(end);
        (start, end) = if is_before(middle) { (middle + 1, end) } else { (start, middle) };
    }
    start
}

fn pick(values: &ArrayRef, rows: impl Iterator<Item = Option<usize>>) -> Result<ArrayRef> {
    take(values, &rows.map(|row| row.map(|row| row as u64)).collect::<UInt64Array>(), None).map_err(row_error)
}

impl SortedBatch<'_> {
    fn rows_of(&self, place: &Place) -> Range<usize> {
        self.groups[place.partition.start]..self.groups[place.partition.end]
    }

    /// For each place, the first row of its frame, or with `is_end` the row after its last.
    fn bounds(&self, bound: &FrameBound<usize>, is_end: bool) -> Result<Vec<usize>> {
        let each = |at: &dyn Fn(&Place) -> usize| self.places.iter().map(at).collect();
        Ok(match bound {
            FrameBound::Unbounded => {
                each(&|place| if is_end { self.rows_of(place).end } else { self.rows_of(place).start })
            }
            FrameBound::Rows(distance) => {
                each(&|place| moved(place.row + usize::from(is_end), *distance, self.rows_of(place)))
            }
            FrameBound::Groups(distance) => {
                each(&|place| self.groups[moved(place.group + usize::from(is_end), *distance, place.partition.clone())])
            }
            FrameBound::Range(columns) => {
                let [keys, bounds] = columns.map(|at| sort_key(&self.columns[at]).map_err(row_error));
                let order = make_comparator(&keys?, &bounds?, self.options.unwrap_or_default()).map_err(row_error)?;
                let is_before = |row, place: &Place| {
                    if is_end { order(row, place.row).is_le() } else { order(row, place.row).is_lt() }
                };
                each(&|place| partition_point(self.rows_of(place), |row| is_before(row, place)))
            }
        })
    }

    pub fn evaluate(&self, call: &WindowCall<usize>, result: &FieldRef) -> Result<ArrayRef> {
        let integers = |value: &dyn Fn(&Place, Range<usize>) -> usize| -> ArrayRef {
            Arc::new(Int64Array::from_iter_values(
                self.places.iter().map(|own| value(own, self.rows_of(own)) as i64 + 1),
            ))
        };
        let shares = |value: &dyn Fn(&Place, Range<usize>) -> [usize; 2]| -> ArrayRef {
            let shares = self.places.iter().map(|own| value(own, self.rows_of(own)));
            Arc::new(Float64Array::from_iter_values(shares.map(|[part, all]| part as f64 / all.max(1) as f64)))
        };
        let column = match call.function {
            Function::RowNumber => integers(&|place, rows| place.row - rows.start),
            Function::Rank => integers(&|place, rows| self.groups[place.group] - rows.start),
            Function::DenseRank => integers(&|place, _| place.group - place.partition.start),
            Function::PercentRank => shares(&|place, rows| [self.groups[place.group] - rows.start, rows.len() - 1]),
            Function::CumeDist => shares(&|place, rows| [self.groups[place.group + 1] - rows.start, rows.len()]),
            // The first tiles have one more row than the others.
            Function::Ntile(tiles) => integers(&|place, rows| {
                let (nth, size, larger) =
                    (place.row - rows.start, rows.len() / tiles as usize, rows.len() % tiles as usize);
                if nth < larger * (size + 1) { nth / (size + 1) } else { (nth - larger) / size }
            }),
            _ => self.over_frames(call, result)?,
        };
        cast(&column, result.data_type()).map_err(row_error)
    }

    fn over_frames(&self, call: &WindowCall<usize>, result: &FieldRef) -> Result<ArrayRef> {
        let (values, starts, ends) =
            (&self.columns[call.argument], self.bounds(&call.frame[0], false)?, self.bounds(&call.frame[1], true)?);
        let frames = starts.into_iter().zip(ends).map(|(start, end)| start..end.max(start));
        let counted: Vec<_> = self.columns[call.condition].as_boolean().values().set_indices().collect();
        let counted_in = |frame: Range<usize>| {
            &counted[counted.partition_point(|row| *row < frame.start)..counted.partition_point(|row| *row < frame.end)]
        };
        match call.function {
            Function::Nth(position) => pick(
                values,
                frames.map(counted_in).map(|rows| {
                    let distance = position.unsigned_abs() as usize;
                    rows.get(if position > 0 { distance - 1 } else { rows.len().checked_sub(distance)? }).copied()
                }),
            ),
            Function::Min | Function::Max => {
                pick(values, extremes(values, call.function == Function::Max, frames)?.into_iter())
            }
            Function::List => {
                let lists: Vec<_> = frames.map(counted_in).collect();
                if lists.iter().map(|rows| rows.len()).sum::<usize>() > MAX_ITEMS {
                    bail!(
                        Data,
                        "a group's or a window's lists have more than {MAX_ITEMS} items; make the groups or the frames smaller"
                    );
                }
                let items = pick(values, lists.iter().flat_map(|rows| rows.iter().copied().map(Some)))?;
                let (field, ends) = (
                    Field::new_list_field(items.data_type().clone(), true),
                    OffsetBuffer::from_lengths(lists.iter().map(|rows| rows.len())),
                );
                let nulls = lists.iter().map(|rows| !rows.is_empty()).collect();
                Ok(Arc::new(ListArray::try_new(field.into(), ends, items, Some(nulls)).map_err(row_error)?))
            }
            function => sliding_sums(function, values, frames, result),
        }
    }
}

/// The row with each frame's least or greatest value, from a segment tree.
fn extremes(values: &ArrayRef, is_max: bool, frames: impl Iterator<Item = Range<usize>>) -> Result<Vec<Option<usize>>> {
    let (keys, count) = (sort_key(values).map_err(row_error)?, values.len());
    let order = make_comparator(&keys, &keys, SortOptions::new(is_max, false)).map_err(row_error)?;
    let better = |a: usize, b: usize| if order(b, a).then(b.cmp(&a)).is_lt() { b } else { a };
    let mut tree: Vec<_> = (0..count).chain(0..count).collect();
    for at in (1..count).rev() {
        tree[at] = better(tree[2 * at], tree[2 * at + 1]);
    }
    let extreme = |frame: Range<usize>| {
        let (mut best, mut start, mut end) = (frame.clone().next()?, frame.start + count, frame.end + count);
        while start < end {
            best = if start % 2 == 1 { better(best, tree[start]) } else { best };
            best = if end % 2 == 1 { better(best, tree[end - 1]) } else { best };
            (start, end) = (start.div_ceil(2), end / 2);
        }
        Some(best)
    };
    Ok(frames.map(extreme).collect())
}
