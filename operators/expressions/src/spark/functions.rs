//! The supported functions of Spark SQL, each for the types at which we give Spark's value.

use std::sync::Arc;

use arrow::array::{Array, AsArray, Int32Array, StringArray};
use arrow::datatypes::DataType::{self, *};
use arrow::datatypes::Int32Type;
use datafusion_common::{Result, plan_datafusion_err, plan_err};
use differential_deltalake_core::row::schema::{timestamp, type_name};

use super::coercion::{cast, is_time, unify};
use super::{numbers, patterns};
use crate::bind::{inverted, null_test};
use crate::expression::Expression;
use crate::functions::{each_row, exactly, find};

/// The parts of a pattern of `date_format`, apart from the marks between them.
const DATE_FIELDS: [&str; 6] = ["yyyy", "MM", "dd", "HH", "mm", "ss"];

/// Calls one of the functions that queries have.
pub fn call(name: &str, arguments: Vec<Expression>) -> Result<Expression> {
    find(name).ok_or_else(|| plan_datafusion_err!("`{name}` is not supported"))?.apply(arguments)
}

fn is_int(data_type: &DataType) -> bool {
    matches!(data_type, Int8 | Int16 | Int32)
}

/// `name` is in lower case.
pub fn apply(name: &str, mut arguments: Vec<Expression>) -> Result<Expression> {
    let types: Vec<_> = arguments.iter().map(|argument| argument.data_type().clone()).collect();
    let texts: Vec<_> = arguments.iter().map(|argument| argument.as_text().map(String::from)).collect();
    let are_texts = types.iter().all(|own| *own == Utf8);
    let is_unit = |at: usize, units: &str| {
        texts[at].as_ref().is_some_and(|unit| units.split(' ').any(|own| own.eq_ignore_ascii_case(unit)))
    };
    let with_unit = |function, unit: &str, time| call(function, vec![Expression::literal(unit), time]);
    match (name, &types[..]) {
        ("coalesce", [_, ..]) | ("ifnull" | "nvl", [_, _]) | ("greatest" | "least", [_, _, ..]) => {
            call(name, unify(arguments)?)
        }
        ("nullif", [own, _]) => cast(call(name, unify(arguments)?)?, own),
        ("if", [Boolean, _, _]) => {
            let results = unify(arguments.split_off(1))?;
            call("case", arguments.into_iter().chain(results).collect())
        }
        ("isnull" | "isnotnull", [_]) => Ok(inverted(null_test(arguments.remove(0)), name == "isnotnull")),
        ("isnan", [Float32 | Float64]) => call("coalesce", vec![call(name, arguments)?, Expression::literal(false)]),
        ("abs", [number]) if number.is_numeric() => call(name, arguments),
        ("floor", [_]) => numbers::to_whole(name, arguments.remove(0)),
        ("ceil" | "ceiling", [_]) => numbers::to_whole("ceil", arguments.remove(0)),
        ("round", [_] | [_, _]) => numbers::round(arguments.remove(0), arguments.pop()),

        ("char_length" | "character_length" | "len" | "length", [Utf8]) => call("length", arguments),
        ("lower" | "ltrim" | "rtrim" | "trim" | "upper", [Utf8]) | ("contains", [Utf8, Utf8]) => call(name, arguments),
        ("startswith", [Utf8, Utf8]) => call("starts_with", arguments),
        ("endswith", [Utf8, Utf8]) => call("ends_with", arguments),
        ("concat_ws", [_, _, ..]) if are_texts => call(name, arguments),
        ("concat", [_, ..]) if types.iter().all(|own| !own.is_binary() && !own.is_nested()) => {
            let join = |all, next| call("||", vec![all, cast(next, &Utf8)?]);
            arguments.into_iter().try_fold(Expression::literal(""), join)
        }
        ("substr" | "substring", [Utf8, numbers @ ..])
            if matches!(numbers.len(), 1 | 2) && numbers.iter().all(is_int) =>
        {
            arguments.extend((numbers.len() == 1).then(|| Expression::literal(i32::MAX)));
            substring(exactly(arguments)?)
        }
        ("left", [Utf8, count]) if is_int(count) => {
            arguments.insert(1, Expression::literal(1));
            substring(exactly(arguments)?)
        }
        ("regexp" | "regexp_like" | "rlike", [_, _]) => patterns::rlike(arguments.remove(0), &arguments[0]),
        ("array_size" | "cardinality" | "size", [List(_)]) => Ok(Expression::of_arrays(arguments, Int32, |values| {
            let lists = values[0].as_list::<i32>();
            let lengths = lists.offsets().lengths().map(|length| length as i32).collect();
            Ok(Arc::new(Int32Array::new(lengths, lists.nulls().cloned())))
        })),

        ("year" | "quarter" | "month" | "weekofyear" | "day" | "dayofmonth" | "dayofyear", [time])
        | ("hour" | "minute" | "second", [time])
            if is_time(time) =>
        {
            with_unit("date_part", name, arguments.remove(0))
        }
        ("dayofweek", [time]) if is_time(time) => {
            call("+", vec![with_unit("date_part", "dow", arguments.remove(0))?, Expression::literal(1)])
        }
        ("date" | "to_date", [_]) => cast(arguments.remove(0), &Date32),
        ("date_add" | "date_sub", [_, days]) if is_int(days) => {
            let [date, days] = exactly(arguments)?;
            call(if name == "date_add" { "+" } else { "-" }, vec![cast(date, &Date32)?, days])
        }
        ("datediff", [_, _]) => {
            let dates = arguments.into_iter().map(|date| cast(date, &Date32)).collect::<Result<_>>()?;
            cast(call("-", dates)?, &Int32)
        }
        ("date_trunc", [_, _]) if is_unit(0, "year yyyy yy quarter month mm mon week day dd hour minute second") => {
            let [unit, time] = exactly(arguments)?;
            call(name, vec![unit, cast(time, &timestamp())?])
        }
        ("trunc", [_, _]) if is_unit(1, "year yyyy yy quarter month mm mon week") => {
            let [date, unit] = exactly(arguments)?;
            cast(call("date_trunc", vec![unit, cast(date, &Date32)?])?, &Date32)
        }
        ("date_format", [time, Utf8]) if is_time(time) && texts[1].as_deref().is_some_and(is_plain_date_pattern) => {
            call(name, arguments)
        }
        _ => {
            let shown = types.iter().zip(&texts).take(4);
            let shown =
                shown.map(|(own, text)| text.as_ref().map_or_else(|| type_name(own), |text| format!("'{text}'")));
            plan_err!("{name}({}) is not supported", shown.collect::<Vec<_>>().join(", "))
        }
    }
}

fn is_plain_date_pattern(pattern: &str) -> bool {
    let is_plain = |run: &[u8]| b"-/:. _".contains(&run[0]) || DATE_FIELDS.iter().any(|field| field.as_bytes() == run);
    pattern.as_bytes().chunk_by(|a, b| a == b).all(is_plain)
}

/// Unlike in a query, position 0 is the first character, and a negative length gives none.
fn substring([text, position, length]: [Expression; 3]) -> Result<Expression> {
    Ok(Expression::of_arrays(vec![text, cast(position, &Int32)?, cast(length, &Int32)?], Utf8, |values| {
        let parts: StringArray = each_row(values, |row| {
            let text = values[0].as_string::<i32>().value(row);
            let [position, length] = [1, 2].map(|at| i64::from(values[at].as_primitive::<Int32Type>().value(row)));
            let start = if position < 0 { text.chars().count() as i64 + position } else { (position - 1).max(0) };
            Ok(text.chars().take((start + length).max(0) as usize).skip(start.max(0) as usize).collect::<String>())
        })?;
        Ok(Arc::new(parts))
    }))
}
