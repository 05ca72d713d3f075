//! LIKE and regular expressions. Their patterns are translated for Arrow's and DataFusion's kernels.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use ::regex::{Captures, Regex};
use arrow::array::{ArrayRef, AsArray, Int64Array, ListBuilder, StringArray, StringBuilder};
use arrow::compute::kernels::comparison;
use arrow::datatypes::DataType::{self, Boolean, Int64, Utf8};
use datafusion_common::{Result, ScalarValue, exec_err, plan_err};
use datafusion_expr::ScalarUDF;
use datafusion_functions::regex;

use super::{Rule, apply_kernel, call_datafusion, typed};
use crate::casts::cast;
use crate::expression::Expression;

pub const RULES: &[(&str, Rule)] = &[
    ("regexp_count", count),
    ("regexp_extract", extract),
    ("regexp_instr", |arguments| search(&regex::regexp_instr(), arguments)),
    ("regexp_like", |arguments| search(&regex::regexp_like(), arguments)),
    ("regexp_match", |arguments| search(&regex::regexp_match(), arguments)),
    ("regexp_replace", replace),
    ("regexp_split_to_array", split),
    ("split", |arguments| match arguments.get(1).and_then(Expression::as_text) {
        Some(plain) if !plain.is_empty() && !plain.contains(|own| r"\.+*?()|[]{}^$".contains(own)) => split(arguments),
        _ => plan_err!(
            "Spark splits at a regular expression, as `regexp_split_to_array` does, and DuckDB at a text, as `string_split` does"
        ),
    }),
];

fn translated(
    text: Expression,
    translate: impl Fn(&str) -> Result<String> + Send + Sync + 'static,
) -> Result<Expression> {
    Ok(Expression::of_arrays(vec![cast(text, &Utf8)?], Utf8, move |values| {
        let texts = values[0].as_string::<i32>().iter().map(|text| text.map(&translate).transpose());
        Ok(Arc::new(texts.collect::<Result<StringArray>>()?))
    }))
}

pub fn like(text: Expression, pattern: Expression, escape: Option<char>, ignores_case: bool) -> Result<Expression> {
    let pattern = match escape {
        Some(escape) => translated(pattern, move |pattern| with_backslashes(pattern, escape))?,
        None => pattern,
    };
    let kernel = if ignores_case { comparison::ilike } else { comparison::like };
    let arguments = typed(vec![text, pattern], 2, &[Utf8, Utf8])?;
    Ok(Expression::call(arguments, Boolean, move |values, _| {
        Ok(Arc::new(apply_kernel(&values[0], &values[1], kernel)?) as ArrayRef)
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

/// Restricts classes such as `\d` and `\w` to ASCII, as in Java and RE2.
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
    let first = [cast(text, &Utf8)?, translated(pattern, |pattern| Ok(with_ascii_classes(pattern)))?];
    call_datafusion(function, first.into_iter().chain(arguments).collect())
}

pub fn matches_whole(text: Expression, pattern: Expression) -> Result<Expression> {
    search(&regex::regexp_like(), vec![text, translated(pattern, |pattern| Ok(format!("^(?:{pattern})$")))?])
}

fn compile(pattern: &str) -> Result<Regex> {
    Regex::new(&with_ascii_classes(pattern)).or_else(|cause| exec_err!("the regular expression is not valid: {cause}"))
}

/// The matches that Spark finds. Unlike those of `Regex`, they include an empty match directly after another match.
fn matches<'a>(pattern: &'a Regex, text: &'a str) -> impl Iterator<Item = Captures<'a>> {
    std::iter::successors(pattern.captures(text), |last| {
        let last = last.get_match();
        let skipped = if last.is_empty() { text[last.end()..].chars().next()?.len_utf8() } else { 0 };
        pattern.captures_at(text, last.end() + skipped)
    })
}

fn literal_pattern(pattern: Option<&Expression>) -> Result<Regex> {
    pattern.and_then(Expression::as_text).map_or_else(|| plan_err!("its pattern must be a literal"), compile)
}

/// A group of the first match, or an empty text.
fn extract(arguments: Vec<Expression>) -> Result<Expression> {
    let mut arguments = typed(arguments, 2, &[Utf8, Utf8, Int64])?;
    let pattern = literal_pattern(arguments.get(1))?;
    let group = match arguments.get(2).map(Expression::as_literal) {
        None if pattern.captures_len() == 1 => 0,
        None => {
            return plan_err!(
                "Spark would take group 1 and DuckDB the whole match, so it needs 1 or 0 as its third argument"
            );
        }
        Some(Some(ScalarValue::Int64(Some(group)))) if (0..pattern.captures_len() as i64).contains(group) => {
            *group as usize
        }
        Some(_) => return plan_err!("its third argument must be the number of one of the pattern's groups"),
    };
    arguments.truncate(1);
    let kernel = move |values: &[ArrayRef]| {
        let found = |text| pattern.captures(text).and_then(|own| own.get(group)).map_or("", |own| own.as_str());
        Ok(Arc::new(values[0].as_string::<i32>().iter().map(|text| text.map(found)).collect::<StringArray>())
            as ArrayRef)
    };
    Ok(Expression::of_arrays(arguments, Utf8, kernel).infallible())
}

fn split(arguments: Vec<Expression>) -> Result<Expression> {
    let mut arguments = typed(arguments, 2, &[Utf8, Utf8])?;
    let pattern = literal_pattern(arguments.pop().as_ref())?;
    if pattern.is_match("") {
        return plan_err!("its pattern must not match an empty text");
    }
    let kernel = move |values: &[ArrayRef]| {
        let mut lists = ListBuilder::new(StringBuilder::new());
        lists.extend(values[0].as_string::<i32>().iter().map(|text| text.map(|text| pattern.split(text).map(Some))));
        Ok(Arc::new(lists.finish()) as ArrayRef)
    };
    Ok(Expression::of_arrays(arguments, DataType::new_list(Utf8, true), kernel).infallible())
}

/// Spark has the form with two arguments. The others are DataFusion's.
fn count(arguments: Vec<Expression>) -> Result<Expression> {
    if arguments.len() != 2 {
        return search(&regex::regexp_count(), arguments);
    }
    let arguments = arguments.into_iter().map(|argument| cast(argument, &Utf8)).collect::<Result<_>>()?;
    Ok(Expression::of_arrays(arguments, Int64, |values| {
        let mut compiled = HashMap::new();
        let counts = values[0].as_string::<i32>().iter().zip(values[1].as_string::<i32>()).map(|pair| {
            let (Some(text), Some(pattern)) = pair else { return Ok(None) };
            let pattern = match compiled.entry(pattern) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(new) => new.insert(compile(pattern)?),
            };
            Ok(Some(matches(pattern, text).count() as i64))
        });
        Ok(Arc::new(counts.collect::<Result<Int64Array>>()?))
    }))
}

fn replace_all(pattern: &Regex, text: &str, replacement: &str) -> String {
    let (mut result, mut copied) = (String::new(), 0);
    for found in matches(pattern, text) {
        result.push_str(&text[copied..found.get_match().start()]);
        found.expand(replacement, &mut result);
        copied = found.get_match().end();
    }
    result + &text[copied..]
}

/// The number of capturing groups in a regular expression.
fn count_groups(pattern: &str) -> u32 {
    let (mut groups, mut open_classes, mut rest) = (0, 0, pattern.chars());
    while let Some(next) = rest.next() {
        let after = rest.as_str();
        match next {
            '\\' => _ = rest.next(),
            '[' => open_classes += 1,
            ']' if open_classes > 0 => open_classes -= 1,
            '(' if open_classes == 0 => {
                groups += u32::from(!after.starts_with('?') || after.starts_with("?<") || after.starts_with("?P<"));
            }
            _ => {}
        }
    }
    groups
}

/// The digits that directly follow a `$`.
fn dollar_digits(replacement: &str) -> impl Iterator<Item = u32> {
    replacement.split('$').skip(1).filter_map(|after| after.chars().next()?.to_digit(10))
}

/// DuckDB writes a group as `\1` and replaces the first match. Spark writes it as `$1` and replaces all matches.
///
/// Spark's meaning applies only if the pattern and the replacement are literals, and the pattern has every group that
/// the replacement names. So `US$10` is plain text beside a pattern without groups.
fn replace(mut arguments: Vec<Expression>) -> Result<Expression> {
    if arguments.len() < 3 {
        return plan_err!("it takes a text, a pattern and a replacement");
    }
    let replacement = arguments.remove(2);
    let sparks_groups = arguments[1].as_text().map(count_groups).filter(|groups| {
        let mut referenced = replacement.as_text().into_iter().flat_map(dollar_digits).peekable();
        referenced.peek().is_some() && referenced.all(|group| group <= *groups)
    });
    let is_sparks = sparks_groups.is_some();
    if is_sparks
        && arguments.len() == 2
        && let (Some(pattern), Some(replacement)) = (arguments[1].as_text(), replacement.as_text())
    {
        let replacement = with_braced_groups(replacement, sparks_groups);
        let pattern = compile(pattern)?;
        return translated(arguments.swap_remove(0), move |text| Ok(replace_all(&pattern, text, &replacement)));
    }
    arguments.insert(2, translated(replacement, move |text| Ok(with_braced_groups(text, sparks_groups)))?);
    search(&regex::regexp_replace(), arguments)
}

/// Writes groups as `${1}`, and a plain dollar as `$$`. `sparks_groups` is the pattern's number of groups if `$1` is
/// one.
fn with_braced_groups(replacement: &str, sparks_groups: Option<u32>) -> String {
    let (mut result, mut rest) = (String::new(), replacement.chars().peekable());
    while let Some(next) = rest.next() {
        let may_be_group = next == '\\' || (next == '$' && sparks_groups.is_some());
        if let Some(mut group) = rest.next_if(|c| may_be_group && c.is_ascii_digit()).and_then(|c| c.to_digit(10)) {
            // Spark takes further digits for as long as they name a group.
            while let Some(longer) = rest.peek().and_then(|c| c.to_digit(10)).map(|digit| group * 10 + digit)
                && next == '$'
                && Some(longer) <= sparks_groups
            {
                group = longer;
                rest.next();
            }
            result.push_str(&format!("${{{group}}}"));
            continue;
        }
        match rest.next_if(|escaped| next == '\\' && matches!(escaped, '\\' | '$')).unwrap_or(next) {
            '$' => result.push_str("$$"),
            // An empty group after the backslash keeps DataFusion from reading it and a following digit as a group.
            '\\' => result.push_str("\\${-}"),
            other => result.push(other),
        }
    }
    result
}
