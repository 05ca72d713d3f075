//! The functions of text whose meaning in DataFusion is neither Spark's nor DuckDB's.

use std::sync::Arc;

use arrow::array::{AsArray, StringArray};
use arrow::datatypes::DataType::{Int64, Null, Utf8};
use arrow::datatypes::Int64Type;
use datafusion_common::{DataFusionError, Result, exec_err, plan_err};
use differential_deltalake_core::error::error;

use super::{Rule, each_row, typed};
use crate::expression::Expression;

pub const RULES: &[(&str, Rule)] = &[
    ("initcap", initcap),
    ("lpad", |arguments| pad(arguments, true)),
    ("overlay", overlay),
    ("rpad", |arguments| pad(arguments, false)),
    ("substr", substring),
    ("substring", substring),
    ("to_hex", to_hex),
];

/// The function that stops a query in which two texts of one number would count as equal.
pub const TWO_TEXTS: &str = "two texts";

pub const SYNTAX: &[(&str, Rule)] = &[(TWO_TEXTS, two_texts)];

/// Always fails. The arguments are a column's name and its two texts, which are null if they are not known.
fn two_texts(arguments: Vec<Expression>) -> Result<Expression> {
    Ok(Expression::of_arrays(typed(arguments, 3, &[Utf8, Utf8, Utf8])?, Null, |values| {
        let text = |at: usize| values[at].as_string::<i32>().iter().next().flatten();
        let name = text(0).unwrap_or_default();
        let quoted = format!("\"{}\"", name.replace('"', "\"\""));
        let texts = text(1).zip(text(2)).map_or("two texts".into(), |(one, other)| format!("{one} and {other}"));
        Err(DataFusionError::External(Box::new(error!(
            Data,
            "the query compares `{name}`, where {texts} are the same number; there write `CAST({quoted} AS string)` to \
             keep the two apart, or `CAST({quoted} AS double)` to make them one, and cast what it is compared with alike"
        ))))
    }))
}

/// The characters from `start`, which counts from 1, or from the end if it is negative. A negative `length` takes the
/// characters before `start`.
fn part(text: &str, start: i64, length: Option<i64>) -> &str {
    let first = if start < 0 { start + text.chars().count() as i64 } else { start - 1 };
    let other = length.map_or(i64::MAX, |length| first.saturating_add(length));
    let (from, to) = (first.min(other).max(0) as usize, first.max(other).max(0) as usize);
    let offset = |text: &str, count: usize| {
        if count < text.len() { text.char_indices().nth(count).map_or(text.len(), |(at, _)| at) } else { text.len() }
    };
    let rest = &text[offset(text, from)..];
    &rest[..offset(rest, to - from)]
}

fn substring(arguments: Vec<Expression>) -> Result<Expression> {
    Ok(Expression::of_arrays(typed(arguments, 2, &[Utf8, Int64, Int64])?, Utf8, |values| {
        let (texts, starts) = (values[0].as_string::<i32>(), values[1].as_primitive::<Int64Type>());
        let lengths = values.get(2).map(AsArray::as_primitive::<Int64Type>);
        let parts: StringArray = each_row(values, |row| {
            Ok(part(texts.value(row), starts.value(row), lengths.map(|lengths| lengths.value(row))))
        })?;
        Ok(Arc::new(parts))
    })
    .infallible())
}

fn overlay(arguments: Vec<Expression>) -> Result<Expression> {
    Ok(Expression::of_arrays(typed(arguments, 3, &[Utf8, Utf8, Int64, Int64])?, Utf8, |values| {
        let number = |at: usize, row| values.get(at).map(|numbers| numbers.as_primitive::<Int64Type>().value(row));
        let overlaid: StringArray = each_row(values, |row| {
            let [text, new] = [0, 1].map(|at| values[at].as_string::<i32>().value(row));
            let start = number(2, row).unwrap_or_default();
            let length = number(3, row).filter(|length| *length >= 0).unwrap_or_else(|| new.chars().count() as i64);
            let before = part(text, 1, Some(start.max(1) - 1));
            Ok([before, new, part(text, start.saturating_add(length), None)].concat())
        })?;
        Ok(Arc::new(overlaid))
    })
    .infallible())
}

/// Truncates or pads a text to a number of characters.
fn pad(arguments: Vec<Expression>, is_left: bool) -> Result<Expression> {
    Ok(Expression::of_arrays(typed(arguments, 2, &[Utf8, Int64, Utf8])?, Utf8, move |values| {
        let mut bytes_left = i32::MAX as usize;
        let padded: StringArray = each_row(values, |row| {
            let length = values[1].as_primitive::<Int64Type>().value(row).max(0);
            let text = part(values[0].as_string::<i32>().value(row), 1, Some(length));
            let filler = values.get(2).map_or(" ", |fillers| fillers.as_string::<i32>().value(row));
            let missing = length as usize - text.chars().count();
            let widest = filler.chars().map(char::len_utf8).max().unwrap_or_default();
            match bytes_left.checked_sub(missing.saturating_mul(widest).saturating_add(text.len())) {
                Some(left) => bytes_left = left,
                None => return exec_err!("overflow: the padded texts are longer than 2 GiB"),
            }
            let filling: String = filler.chars().cycle().take(missing).collect();
            Ok(if is_left { filling + text } else { text.to_owned() + &filling })
        })?;
        Ok(Arc::new(padded))
    }))
}

/// Capitalizes each word. As in Spark, only a space ends a word.
fn initcap(arguments: Vec<Expression>) -> Result<Expression> {
    let capitalized = |text: &str| {
        let mut result = String::with_capacity(text.len());
        for word in text.to_lowercase().split_inclusive(' ') {
            let mut letters = word.chars();
            let mut capital = letters.next().into_iter().flat_map(char::to_uppercase);
            result.extend(capital.next().into_iter().chain(capital.flat_map(char::to_lowercase)).chain(letters));
        }
        result
    };
    Ok(Expression::of_arrays(typed(arguments, 1, &[Utf8])?, Utf8, move |values| {
        Ok(Arc::new(values[0].as_string::<i32>().iter().map(|text| text.map(capitalized)).collect::<StringArray>()))
    })
    .infallible())
}

fn to_hex(arguments: Vec<Expression>) -> Result<Expression> {
    if !arguments.iter().all(|argument| argument.data_type().is_integer() || argument.data_type().is_null()) {
        return plan_err!("it takes an integer");
    }
    Ok(Expression::of_arrays(typed(arguments, 1, &[Int64])?, Utf8, |values| {
        let numbers = values[0].as_primitive::<Int64Type>().iter();
        Ok(Arc::new(numbers.map(|number| Some(format!("{:X}", number?))).collect::<StringArray>()))
    })
    .infallible())
}
