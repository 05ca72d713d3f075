//! CASE, and the functions that choose among their arguments.

use arrow::array::{Array, ArrayRef, BooleanArray};
use arrow::compute::kernels::zip::zip;
use arrow::compute::nullif;
use arrow::datatypes::DataType;
use datafusion_common::{DataFusionError, Result, ScalarValue, plan_err};
use datafusion_expr::Operator;
use differential_deltalake_core::error::error;

use super::{Rule, exactly};
use crate::bind::{condition, null_test};
use crate::casts::{cast, convert};
use crate::comparison::{comparable, equal, sort_key, test};
use crate::expression::Expression;
use crate::types::{common, compared};

pub const RULES: &[(&str, Rule)] = &[
    ("coalesce", coalesce),
    ("greatest", |arguments| extreme(arguments, Operator::Gt)),
    ("if", |arguments| case(false, exactly::<3>(arguments)?.into())),
    ("ifnull", |arguments| coalesce(exactly::<2>(arguments)?.into())),
    ("least", |arguments| extreme(arguments, Operator::Lt)),
    ("nullif", null_if),
    ("nvl", |arguments| coalesce(exactly::<2>(arguments)?.into())),
    ("nvl2", |arguments| {
        let [tested, present, missing] = exactly(arguments)?;
        case(false, vec![null_test(tested), missing, present])
    }),
];

/// Wraps a subquery, with a number that tells it from others.
pub const SUBQUERY: &str = "subquery";

/// Fails, given the number of rows of a subquery that may have only one.
pub const SEVERAL_ROWS: &str = "several rows";

/// Stands for the values on one side of `(a, b) IN (SELECT …)`, which are compared one by one.
pub const TUPLE: &str = "tuple of";

pub const SYNTAX: &[(&str, Rule)] = &[
    (TUPLE, |_| Ok(Expression::literal(ScalarValue::Boolean(None)))),
    (SUBQUERY, |arguments| exactly(arguments).map(|[value, _]| value)),
    (SEVERAL_ROWS, |arguments| {
        Ok(Expression::of_arrays(arguments, DataType::Null, |_| {
            let remedy = "give it an aggregate, or ORDER BY and LIMIT 1";
            Err(DataFusionError::External(
                error!(Data, "a subquery that stands for one value has several rows; {remedy}").into(),
            ))
        }))
    }),
    ("case", |arguments| case(false, arguments)),
    ("case of", |arguments| case(true, arguments)),
    ("value", |arguments| exactly(arguments).map(|[value]| value)),
];

/// Gives one or more values their common type.
pub fn unified(values: Vec<Expression>) -> Result<Vec<Expression>> {
    if values.is_empty() {
        return plan_err!("it needs an argument");
    }
    let result = common(values.iter().map(Expression::data_type))?;
    values.into_iter().map(|value| cast(value, &result)).collect()
}

fn coalesce(arguments: Vec<Expression>) -> Result<Expression> {
    let arguments = unified(arguments)?;
    let result = arguments[0].data_type().clone();
    Ok(Expression::coalesce(arguments, result))
}

/// The arguments are the operand if there is one, each WHEN with its THEN, and the ELSE if there is one.
fn case(has_operand: bool, arguments: Vec<Expression>) -> Result<Expression> {
    let mut arguments = arguments.into_iter();
    let (mut tests, mut results): (Vec<_>, _) = (arguments.by_ref().take(has_operand.into()).collect(), Vec::new());
    let otherwise = loop {
        match (arguments.next(), arguments.next()) {
            (Some(when), Some(then)) => {
                tests.push(when);
                results.push(then);
            }
            (otherwise, _) => break otherwise,
        }
    };
    results.push(otherwise.unwrap_or_else(|| Expression::literal(ScalarValue::Null)));
    let tests =
        if has_operand { comparable(tests)? } else { tests.into_iter().map(condition).collect::<Result<_>>()? };
    let (mut tests, results) = (tests.into_iter(), unified(results)?);
    let (result, mut arguments) = (results[0].data_type().clone(), Vec::new());
    arguments.extend(tests.by_ref().take(has_operand.into()));
    for then in results {
        arguments.extend(tests.next());
        arguments.push(then);
    }
    Ok(Expression::case(has_operand, arguments, result))
}

fn null_if(arguments: Vec<Expression>) -> Result<Expression> {
    let [value, other] = exactly(arguments)?;
    if value.data_type().is_null() {
        return Ok(value);
    }
    let (result, both) = (value.data_type().clone(), compared([value.data_type(), other.data_type()])?);
    Ok(Expression::of_arrays(vec![value, cast(other, &both)?], result, move |values| {
        let (value, other) = (sort_key(&convert(&values[0], &both)?)?, sort_key(&values[1])?);
        Ok(nullif(&values[0], &equal(&value.into(), &other.into())?)?)
    }))
}

/// `greatest` or `least`, which ignore null arguments.
fn extreme(arguments: Vec<Expression>, beats: Operator) -> Result<Expression> {
    let arguments = unified(arguments)?;
    let result = arguments[0].data_type().clone();
    if result.is_null() {
        return Ok(Expression::literal(ScalarValue::Null));
    }
    let better = move |best: ArrayRef, next: &ArrayRef| -> Result<ArrayRef> {
        let wins = test(beats, &sort_key(next)?.into(), &sort_key(&best)?.into())?;
        let wins: BooleanArray = wins.iter().enumerate().map(|(row, wins)| wins.or(Some(best.is_null(row)))).collect();
        Ok(zip(&wins, next, &best)?)
    };
    Ok(Expression::of_arrays(arguments, result, move |values| values[1..].iter().try_fold(values[0].clone(), better))
        .infallible())
}
