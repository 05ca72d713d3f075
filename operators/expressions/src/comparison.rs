//! Equality and order, which are the same in every operator, function, join and group.

use std::cmp::Ordering;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, make_array, make_comparator};
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::kernels::cmp;
use arrow::compute::{SortOptions, and_kleene, or_kleene};
use arrow::datatypes::{DataType, Field, IntervalMonthDayNano, IntervalMonthDayNanoType, Schema};
use datafusion_common::{Result, exec_err};
use datafusion_expr::{ColumnarValue, Operator};
use datafusion_physical_expr::expressions::{Column, in_list, lit};
use differential_deltalake_core::row::floats;

use crate::calendar::NANOS_PER_DAY;
use crate::casts::cast;
use crate::expression::Expression;
use crate::functions::{Binary, apply_kernel};
use crate::types::{INTERVAL, compared};

/// Whether two values of the type can be equal though their bits differ.
fn has_several_encodings(data_type: &DataType) -> bool {
    match data_type {
        DataType::Struct(fields) => fields.iter().any(|field| has_several_encodings(field.data_type())),
        DataType::List(field) | DataType::Map(field, _) => has_several_encodings(field.data_type()),
        other => other.is_floating() || *other == INTERVAL,
    }
}

/// Gives equal values the same bits: -0.0 becomes 0.0, all NaNs become one NaN, and 24 hours become a day.
fn canonical(values: &ArrayRef) -> Result<ArrayRef> {
    Ok(match values.data_type() {
        other if !has_several_encodings(other) => values.clone(),
        DataType::Float32 | DataType::Float64 => floats::canonical(values),
        DataType::Interval(_) => {
            let intervals = values.as_primitive::<IntervalMonthDayNanoType>();
            Arc::new(
                intervals.unary::<_, IntervalMonthDayNanoType>(|x| carry_days(x.months, x.days.into(), x.nanoseconds)),
            )
        }
        _ => {
            let data = values.to_data();
            let children = data.child_data().iter().map(|child| Ok(canonical(&make_array(child.clone()))?.to_data()));
            let children = children.collect::<Result<_>>()?;
            make_array(data.into_builder().child_data(children).build()?)
        }
    })
}

/// An interval whose time is less than a day, and has the same sign as its days.
fn carry_days(months: i32, days: i64, nanos: i64) -> IntervalMonthDayNano {
    let day = i128::from(NANOS_PER_DAY);
    let total = i128::from(days) * day + i128::from(nanos);
    IntervalMonthDayNano::new(
        months,
        (total / day).clamp(i32::MIN.into(), i32::MAX.into()) as i32,
        (total % day) as i64,
    )
}

/// Like [`canonical`], but a month also counts as 30 days. Intervals in the result are only fit for comparing.
pub fn sort_key(values: &ArrayRef) -> Result<ArrayRef> {
    let Some(intervals) = values.as_primitive_opt::<IntervalMonthDayNanoType>() else { return canonical(values) };
    Ok(Arc::new(intervals.unary::<_, IntervalMonthDayNanoType>(|x| {
        carry_days(0, i64::from(x.months) * 30 + i64::from(x.days), x.nanoseconds)
    })))
}

/// Casts the values to their common type, and to a form in which equal values have the same bits.
pub fn comparable(values: Vec<Expression>) -> Result<Vec<Expression>> {
    let common = match compared(values.iter().map(Expression::data_type))? {
        DataType::Null => DataType::Boolean,
        other => other,
    };
    let keyed = |value| {
        if has_several_encodings(&common) {
            Expression::of_arrays(vec![value], common.clone(), |values| sort_key(&values[0])).infallible()
        } else {
            value
        }
    };
    values.into_iter().map(|value| cast(value, &common).map(keyed)).collect()
}

/// Compares [`comparable`] values.
pub fn test(operator: Operator, left: &ColumnarValue, right: &ColumnarValue) -> Result<BooleanArray> {
    use Operator::*;
    let (kernel, holds): (Binary<BooleanArray>, fn(Ordering) -> bool) = match operator {
        Eq => (cmp::eq, Ordering::is_eq),
        NotEq => (cmp::neq, Ordering::is_ne),
        Lt => (cmp::lt, Ordering::is_lt),
        LtEq => (cmp::lt_eq, Ordering::is_le),
        Gt => (cmp::gt, Ordering::is_gt),
        GtEq => (cmp::gt_eq, Ordering::is_ge),
        IsDistinctFrom => (cmp::distinct, Ordering::is_ne),
        IsNotDistinctFrom => (cmp::not_distinct, Ordering::is_eq),
        other => return exec_err!("{other} is not a comparison"),
    };
    if !left.data_type().is_nested() {
        return apply_kernel(left, right, kernel);
    }
    let both = ColumnarValue::values_to_arrays(&[left.clone(), right.clone()])?;
    let order = make_comparator(&both[0], &both[1], SortOptions::default())?;
    let nulls = NullBuffer::union(both[0].nulls(), both[1].nulls());
    let nulls = nulls.filter(|_| !matches!(operator, IsDistinctFrom | IsNotDistinctFrom));
    Ok(BooleanArray::new(BooleanBuffer::collect_bool(both[0].len(), |row| holds(order(row, row))), nulls))
}

pub fn equal(left: &ColumnarValue, right: &ColumnarValue) -> Result<BooleanArray> {
    test(Operator::Eq, left, right)
}

pub fn compare(left: Expression, operator: Operator, right: Expression) -> Result<Expression> {
    let kernel = move |values: &[ColumnarValue], _| Ok(Arc::new(test(operator, &values[0], &values[1])?) as ArrayRef);
    Ok(Expression::call(comparable(vec![left, right])?, DataType::Boolean, kernel).infallible())
}

/// The arguments are the value and its two bounds.
pub fn between(arguments: Vec<Expression>) -> Result<Expression> {
    let kernel = |values: &[ColumnarValue], rows| {
        let value = values[0].to_array(rows)?.into();
        let (low, high) = (test(Operator::GtEq, &value, &values[1])?, test(Operator::LtEq, &value, &values[2])?);
        Ok(Arc::new(and_kleene(&low, &high)?) as ArrayRef)
    };
    Ok(Expression::call(comparable(arguments)?, DataType::Boolean, kernel).infallible())
}

/// The arguments are the value and then the list.
pub fn is_in(arguments: Vec<Expression>) -> Result<Expression> {
    let mut arguments = comparable(arguments)?;
    let data_type = arguments[0].data_type().clone();
    let literals: Option<Vec<_>> = arguments[1..].iter().map(|item| item.as_literal().cloned().map(lit)).collect();
    if let Some(literals) = literals.filter(|literals| literals.len() > 4 && !data_type.is_nested()) {
        let schema = Arc::new(Schema::new(vec![Field::new("value", data_type, true)]));
        let lookup = in_list(Arc::new(Column::new("value", 0)), literals, &false, &schema)?;
        arguments.truncate(1);
        let kernel = move |values: &[ArrayRef]| {
            lookup.evaluate(&RecordBatch::try_new(schema.clone(), values.into())?)?.into_array(values[0].len())
        };
        return Ok(Expression::of_arrays(arguments, DataType::Boolean, kernel).infallible());
    }
    let kernel = |values: &[ColumnarValue], rows| {
        let (value, mut found) = (values[0].to_array(rows)?.into(), BooleanArray::from(vec![false; rows]));
        for item in &values[1..] {
            found = or_kleene(&found, &equal(&value, item)?)?;
        }
        Ok(Arc::new(found) as ArrayRef)
    };
    Ok(Expression::call(arguments, DataType::Boolean, kernel).infallible())
}
