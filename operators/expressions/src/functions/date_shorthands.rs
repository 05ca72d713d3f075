//! Spark's everyday names for what `extract` and the operators do with dates.

use arrow::datatypes::DataType::{Date32, Int32, Int64};
use datafusion_common::{Result, ScalarValue, plan_err};

use super::{Rule, call, exactly, typed};
use crate::casts::cast;
use crate::expression::Expression;
use crate::types::INTERVAL;

pub const RULES: &[(&str, Rule)] = &[
    ("add_months", |arguments| {
        exactly(typed(arguments, 2, &[Date32, Int64])?).and_then(|[day, count]| add_months(day, count))
    }),
    ("date", |arguments| call("to_date", exactly::<1>(arguments)?)),
    ("date_add", |arguments| shift("+", arguments)),
    ("date_sub", |arguments| shift("-", arguments)),
    ("datediff", days_between),
    ("day", |arguments| part("day", arguments)),
    ("dayofweek", |arguments| call("+", [part("dow", arguments)?, Expression::literal(1)])),
    ("dayofyear", |arguments| part("doy", arguments)),
    ("hour", |arguments| part("hour", arguments)),
    ("last_day", last_day),
    ("minute", |arguments| part("minute", arguments)),
    ("month", |arguments| part("month", arguments)),
    ("quarter", |arguments| part("quarter", arguments)),
    ("second", |arguments| part("second", arguments)),
    ("weekday", |arguments| call("-", [part("isodow", arguments)?, Expression::literal(1)])),
    ("weekofyear", |arguments| part("week", arguments)),
    ("year", |arguments| part("year", arguments)),
];

fn part(unit: &str, arguments: Vec<Expression>) -> Result<Expression> {
    exactly(arguments).and_then(|[value]| call("date_part", [Expression::literal(unit), value]))
}

/// Moves a date by a number of days as in Spark, or any time by an interval as in DuckDB.
fn shift(operator: &str, arguments: Vec<Expression>) -> Result<Expression> {
    let moves_by_interval = arguments.get(1).is_some_and(|own| *own.data_type() == INTERVAL);
    call(operator, exactly::<2>(if moves_by_interval { arguments } else { typed(arguments, 2, &[Date32, Int64])? })?)
}

fn add_months(day: Expression, count: Expression) -> Result<Expression> {
    let months = call("*", [count, Expression::literal(ScalarValue::new_interval_mdn(1, 0, 0))])?;
    cast(call("+", [day, months])?, &Date32)
}

fn last_day(arguments: Vec<Expression>) -> Result<Expression> {
    let [day] = exactly(typed(arguments, 1, &[Date32])?)?;
    let first = cast(call("date_trunc", [Expression::literal("month"), day])?, &Date32)?;
    call("-", [add_months(first, Expression::literal(1i64))?, Expression::literal(1i64)])
}

fn days_between(arguments: Vec<Expression>) -> Result<Expression> {
    if arguments.len() == 3 {
        return plan_err!(
            "with a unit, Spark counts whole units and DuckDB the boundaries between them, so it needs `datediff(end, start)` for days, or arithmetic on `year` and `month`, or on `to_unixtime`"
        );
    }
    cast(call("-", exactly::<2>(typed(arguments, 2, &[Date32, Date32])?)?)?, &Int32)
}
