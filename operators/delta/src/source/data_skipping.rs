//! Data skipping: whether a file, row group or bucket can hold rows that pass a filter.
//!
//! Statistics may come from any writer, so a statistic is trusted only as far as every writer keeps it accurate.

use std::cmp::Ordering;
use std::collections::HashSet;

use arrow::array::{Array, ArrayRef, AsArray, make_comparator, new_null_array};
use arrow::compute::SortOptions;
use arrow::datatypes::{DataType, Fields, Float32Type, Float64Type, TimestampMicrosecondType};
use differential_deltalake_core::row::fingerprint::Fingerprinter;
use differential_deltalake_core::row::floats::canonical;

use super::filter::{Comparison, Filter};

/// If a filter allows more combinations of bucket-column values than this, no bucket is skipped.
const MAX_COMBINATIONS: usize = 10_000;

/// What is known of a column's values. The default means that nothing is known.
#[derive(Default)]
pub struct ColumnBounds {
    /// Each bound is an array of one value.
    pub min: Option<ArrayRef>,
    pub max: Option<ArrayRef>,
    /// Whether all rows have the same value, as in a partition column.
    pub exact: bool,
    pub all_null: bool,
    pub none_null: bool,
}

impl ColumnBounds {
    pub fn exactly(value: ArrayRef) -> Self {
        let all_null = value.is_null(0);
        Self { min: Some(value.clone()), max: Some(value), exact: true, all_null, none_null: !all_null }
    }

    /// Compares a bound with `value`. `None` if the bound cannot be trusted.
    fn order(&self, bound: &Option<ArrayRef>, value: &ArrayRef) -> Option<Ordering> {
        let bound =
            bound.as_ref().filter(|bound| bound.is_valid(0) && (self.exact || !(is_nan(bound) || is_nan(value))))?;
        Some(make_comparator(&canonical(bound), value, SortOptions::default()).ok()?(0, 0))
    }

    fn may_compare(&self, comparison: Comparison, value: &ArrayRef) -> bool {
        use Ordering::*;
        let (min, mut max) = (self.order(&self.min, value), self.order(&self.max, value));
        let mut hides_nan = false;
        match (self.max.as_ref().filter(|_| max.is_some() && !self.exact), value.data_type()) {
            // Writers truncate strings, and truncate timestamps to milliseconds.
            (Some(bound), DataType::Utf8)
                if value.as_string::<i32>().value(0).starts_with(bound.as_string::<i32>().value(0)) =>
            {
                max = None
            }
            (Some(bound), DataType::Timestamp(..)) => {
                let micros = |array: &ArrayRef| array.as_primitive::<TimestampMicrosecondType>().value(0);
                max = Some(micros(bound).saturating_add(999).cmp(&micros(value)));
            }
            // Many writers leave NaN out of the bounds, though it is above every number.
            (Some(_), DataType::Float32 | DataType::Float64) => hides_nan = true,
            _ => {}
        }
        !self.all_null
            && match comparison {
                Comparison::Equal => min != Some(Greater) && max != Some(Less),
                Comparison::NotEqual => hides_nan || min != Some(Equal) || max != Some(Equal),
                Comparison::Less => min.is_none_or(Ordering::is_lt),
                Comparison::AtMost => min != Some(Greater),
                Comparison::Greater => hides_nan || max.is_none_or(Ordering::is_gt),
                Comparison::AtLeast => hides_nan || max != Some(Less),
            }
    }
}

fn is_nan(value: &ArrayRef) -> bool {
    value.as_primitive_opt::<Float32Type>().is_some_and(|value| value.value(0).is_nan())
        || value.as_primitive_opt::<Float64Type>().is_some_and(|value| value.value(0).is_nan())
}

impl Filter {
    /// False only if no row within `bounds` passes.
    pub fn may_match(&self, bounds: &dyn Fn(usize) -> ColumnBounds) -> bool {
        match self {
            Self::All(parts) => parts.iter().all(|part| part.may_match(bounds)),
            Self::Any(parts) => parts.iter().any(|part| part.may_match(bounds)),
            Self::IsNull(at, true) => !bounds(*at).none_null,
            Self::IsNull(at, false) => !bounds(*at).all_null,
            Self::Compare(at, comparison, value) => bounds(*at).may_compare(*comparison, value),
        }
    }

    /// The values that a column can have in a row that passes. `None` unless the filter limits it to a list.
    fn values(&self, column: usize, data_type: &DataType) -> Option<Vec<ArrayRef>> {
        match self {
            Self::All(parts) => parts.iter().filter_map(|part| part.values(column, data_type)).min_by_key(Vec::len),
            Self::Any(parts) => {
                Some(parts.iter().map(|part| part.values(column, data_type)).collect::<Option<Vec<_>>>()?.concat())
            }
            Self::Compare(at, Comparison::Equal, value) if *at == column => Some(vec![value.clone()]),
            Self::IsNull(at, true) if *at == column => Some(vec![new_null_array(data_type, 1)]),
            _ => None,
        }
    }

    /// Which of the `count` buckets on `columns` can hold rows that pass. `None` if all of them can.
    pub fn buckets(&self, fields: &Fields, columns: &[usize], count: u32) -> Option<HashSet<u32>> {
        let mut rows = vec![Vec::new()];
        for at in columns {
            let values = self
                .values(*at, fields[*at].data_type())
                .filter(|values| rows.len() * values.len() <= MAX_COMBINATIONS)?;
            rows = rows
                .iter()
                .flat_map(|row| values.iter().map(move |value| [row, std::slice::from_ref(value)].concat()))
                .collect();
        }
        Some(rows.iter().map(|row| Fingerprinter::new(row, 0).bucket(0, count)).collect())
    }
}
