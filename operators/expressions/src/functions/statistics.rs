//! The last steps of the statistical aggregates, from a group's exact sums or from the list of its values.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, Float64Array, UInt64Array};
use arrow::compute::{SortOptions, sort_to_indices, take};
use arrow::datatypes::{DataType, Float64Type, Int64Type};
use datafusion_common::{Result, ScalarValue, plan_err};
use num_bigint::BigInt;
use num_traits::{Float, ToPrimitive};

use super::{Rule, each_row, exactly};
use crate::casts::{cast, convert};
use crate::comparison::sort_key;
use crate::expression::Expression;

/// What rounding takes from the product of two doubles.
pub const PRODUCT_ERROR: &str = "product error";

/// The sum of `(x - mean x) * (y - mean y)`. It takes the number of rows, and the exact sums of `x`, of `y`, of `x * y` and
/// of that product's error. Only its result is rounded, so large values that lie close together lose nothing.
pub const COMOMENT: &str = "comoment";

/// These take a list without nulls, a fraction, and whether to count from the greatest. The first interpolates.
pub const PERCENTILE: &str = "percentile of";
pub const PERCENTILE_DISC: &str = "discrete percentile of";

pub const SYNTAX: &[(&str, Rule)] = &[
    (PRODUCT_ERROR, |arguments| {
        let kernel = |values: &[ArrayRef]| {
            let [x, y] = [0, 1].map(|at| values[at].as_primitive::<Float64Type>());
            let errors: Float64Array = arrow::compute::binary(x, y, |x, y| x.mul_add(y, -(x * y)))?;
            Ok(Arc::new(errors) as ArrayRef)
        };
        Ok(Expression::of_arrays(arguments, DataType::Float64, kernel).infallible())
    }),
    (COMOMENT, |arguments| Ok(Expression::of_arrays(arguments, DataType::Float64, comoment).infallible())),
    (PERCENTILE, |arguments| percentile(arguments, true)),
    (PERCENTILE_DISC, |arguments| percentile(arguments, false)),
];

/// Every finite double is an integer times two to the minus this.
const PLACES: i32 = 1075;

/// The sum of some doubles in units of the last of the `PLACES`, if all are finite.
fn exact_sum(values: &ArrayRef) -> Option<BigInt> {
    let exact = |value: &f64| {
        let (mantissa, exponent, sign) = value.integer_decode();
        value.is_finite().then(|| BigInt::from(mantissa as i64 * i64::from(sign)) << (i32::from(exponent) + PLACES))
    };
    values.as_primitive::<Float64Type>().values().iter().map(exact).sum()
}

fn comoment(values: &[ArrayRef]) -> Result<ArrayRef> {
    let of_row = |row: usize| {
        let (count, sum) = (values[0].as_primitive::<Int64Type>().value(row), |at: usize| {
            exact_sum(&values[at].as_list::<i32>().value(row))
        });
        let exact: BigInt = (((sum(3)? + sum(4)?) * count) << PLACES) - sum(1)? * sum(2)?;
        let dropped = exact.bits().saturating_sub(128) as i32;
        let power = dropped - 2 * PLACES;
        Some((exact >> dropped).to_f64()? / count as f64 * 2f64.powi(power / 2) * 2f64.powi(power - power / 2))
    };
    Ok(Arc::new(each_row::<_, Float64Array>(values, |row| Ok(of_row(row).unwrap_or(f64::NAN)))?))
}

fn percentile(arguments: Vec<Expression>, interpolates: bool) -> Result<Expression> {
    let [list, fraction, is_descending] = exactly(arguments)?;
    let DataType::List(item) = list.data_type().clone() else { return plan_err!("it takes a list") };
    if interpolates && !item.data_type().is_numeric() && !item.data_type().is_null() {
        return plan_err!("a median or a percentile needs numbers, except for `percentile_disc`");
    }
    let options = SortOptions::new(is_descending.as_literal() == Some(&ScalarValue::from(true)), false);
    let result = if interpolates { DataType::Float64 } else { item.data_type().clone() };
    Ok(Expression::of_arrays(vec![list, cast(fraction, &DataType::Float64)?], result, move |values| {
        let (lists, fractions) = (values[0].as_list::<i32>(), values[1].as_primitive::<Float64Type>());
        // For each list, the items on both sides of the fraction, and how far it lies from the first.
        let places: Vec<_> = each_row(values, |row| {
            let (fraction, sorted) =
                (fractions.value(row), sort_to_indices(&sort_key(&lists.value(row))?, Some(options), None)?);
            if !(0.0..=1.0).contains(&fraction) {
                return plan_err!("a percentile's fraction is {fraction}, and not from 0 to 1");
            }
            let (count, item) =
                (sorted.len() as f64, |at: f64| lists.offsets()[row] as u64 + u64::from(sorted.value(at as usize)));
            let (exact, above) = (fraction * (count - 1.0), (fraction * count).ceil() - 1.0);
            let first = if (above / count) >= fraction { above - 1.0 } else { above };
            Ok(if interpolates {
                ([exact.floor(), exact.ceil()].map(item), exact.fract())
            } else {
                ([item(first.max(0.0)); 2], 0.0)
            })
        })?;
        let side = |nth: usize| {
            take(
                lists.values(),
                &places.iter().map(|own| own.map(|(items, _)| items[nth])).collect::<UInt64Array>(),
                None,
            )
        };
        if !interpolates {
            return Ok(side(0)?);
        }
        let [low, high] = [convert(&side(0)?, &DataType::Float64)?, convert(&side(1)?, &DataType::Float64)?];
        let between = |(row, place): (usize, &Option<(_, f64)>)| {
            let ((_, share), [low, high]) =
                (place.as_ref()?, [&low, &high].map(|own| own.as_primitive::<Float64Type>().value(row)));
            Some(if low == high { low } else { low * (1.0 - share) + high * share })
        };
        Ok(Arc::new(places.iter().enumerate().map(between).collect::<Float64Array>()))
    }))
}
