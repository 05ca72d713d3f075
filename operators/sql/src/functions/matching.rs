//! LIKE and regular expressions. The patterns are respelled for Arrow's and DataFusion's kernels.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, StringArray};
use arrow::compute::kernels::comparison;
use arrow::datatypes::DataType::{Boolean, Utf8};
use datafusion_common::{Result, exec_err, plan_err};
use datafusion_expr::ScalarUDF;
use datafusion_functions::regex;

use super::{Rule, borrow, typed, with_data};
use crate::casts::cast;
use crate::expression::Expression;

pub const RULES: &[(&str, Rule)] = &[
    ("regexp_count", |arguments| search(&regex::regexp_count(), arguments)),
    ("regexp_instr", |arguments| search(&regex::regexp_instr(), arguments)),
    ("regexp_like", |arguments| search(&regex::regexp_like(), arguments)),
    ("regexp_match", |arguments| search(&regex::regexp_match(), arguments)),
    ("regexp_replace", replace),
];

fn respelled(text: Expression, respell: impl Fn(&str) -> Result<String> + Send + Sync + 'static) -> Result<Expression> {
    Ok(Expression::of_arrays(vec![cast(text, &Utf8)?], Utf8, move |values| {
        let texts = values[0].as_string::<i32>().iter().map(|text| text.map(&respell).transpose());
        Ok(Arc::new(texts.collect::<Result<StringArray>>()?))
    }))
}

pub fn like(text: Expression, pattern: Expression, escape: Option<char>, ignores_case: bool) -> Result<Expression> {
    let pattern = match escape {
        Some(escape) => respelled(pattern, move |pattern| with_backslashes(pattern, escape))?,
        None => pattern,
    };
    let kernel = if ignores_case { comparison::ilike } else { comparison::like };
    let arguments = typed(vec![text, pattern], 2, &[Utf8, Utf8])?;
    Ok(Expression::call(arguments, Boolean, move |values, _| {
        Ok(Arc::new(with_data(&values[0], &values[1], kernel)?) as ArrayRef)
    })
    .infallible())
}

fn with_backslashes(pattern: &str, escape: char) -> Result<String> {
    let (mut result, mut rest) = (String::new(), pattern.chars());
    while let Some(next) = rest.next() {
        match next {
            _ if next == escape => match rest.next() {
                Some(escaped) => result.extend(['\\', escaped]),
                None => return exec_err!("the LIKE pattern '{pattern}' ends with its escape character"),
            },
            '\\' => result.push_str(r"\\"),
            other => result.push(other),
        }
    }
    Ok(result)
}

/// In Java and RE2 the classes such as `\d` and `\w` hold only ASCII.
fn with_ascii_classes(pattern: &str) -> String {
    let (mut result, mut rest) = (String::new(), pattern.chars());
    while let Some(next) = rest.next() {
        match (next == '\\').then(|| rest.next()).flatten() {
            Some('d') => result.push_str("[0-9]"),
            Some('D') => result.push_str("[^0-9]"),
            Some('w') => result.push_str("[0-9A-Za-z_]"),
            Some('W') => result.push_str("[^0-9A-Za-z_]"),
            Some('s') => result.push_str(r"[\t\n\f\r\x20]"),
            Some('S') => result.push_str(r"[^\t\n\f\r\x20]"),
            Some('b') => result.push_str(r"(?-u:\b)"),
            escaped => result.extend([next].into_iter().chain(escaped)),
        }
    }
    result
}

/// The first arguments are the text and the pattern.
fn search(function: &Arc<ScalarUDF>, arguments: Vec<Expression>) -> Result<Expression> {
    let mut arguments = arguments.into_iter();
    let (Some(text), Some(pattern)) = (arguments.next(), arguments.next()) else {
        return plan_err!("it takes a text and a pattern");
    };
    let first = [cast(text, &Utf8)?, respelled(pattern, |pattern| Ok(with_ascii_classes(pattern)))?];
    borrow(function, first.into_iter().chain(arguments).collect())
}

pub fn matches_whole(text: Expression, pattern: Expression) -> Result<Expression> {
    search(&regex::regexp_like(), vec![text, respelled(pattern, |pattern| Ok(format!("^(?:{pattern})$")))?])
}

/// DuckDB writes a group `\1` and replaces the first match. Spark writes it `$1` and replaces all.
fn replace(mut arguments: Vec<Expression>) -> Result<Expression> {
    if arguments.len() < 3 {
        return plan_err!("it takes a text, a pattern and a replacement");
    }
    let replacement = arguments.remove(2);
    let is_sparks = replacement
        .as_text()
        .is_some_and(|text| text.split('$').skip(1).any(|after| after.starts_with(|c: char| c.is_ascii_digit())));
    arguments.insert(2, respelled(replacement, move |text| Ok(with_braced_groups(text, is_sparks)))?);
    if is_sparks && arguments.len() == 3 {
        arguments.push(Expression::literal("g"));
    }
    search(&regex::regexp_replace(), arguments)
}

/// Writes groups as `${1}`, and a plain dollar as `$$`.
fn with_braced_groups(replacement: &str, is_sparks: bool) -> String {
    let (mut result, mut rest) = (String::new(), replacement.chars().peekable());
    while let Some(next) = rest.next() {
        let may_be_group = next == '\\' || (next == '$' && is_sparks);
        if let Some(group) = rest.next_if(|digit| may_be_group && digit.is_ascii_digit()) {
            result.extend(['$', '{', group, '}']);
            continue;
        }
        match rest.next_if(|escaped| next == '\\' && matches!(escaped, '\\' | '$')).unwrap_or(next) {
            '$' => result.push_str("$$"),
            // A group that never exists keeps DataFusion from reading this and a digit as one.
            '\\' => result.push_str("\\${-}"),
            other => result.push(other),
        }
    }
    result
}
