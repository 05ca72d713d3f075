//! Functions of JSON in text. A text that is no JSON, or lacks the path, gives null.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, AsArray, BooleanArray, Int64Array, ListBuilder, StringArray, StringBuilder};
use arrow::datatypes::DataType::{self, Boolean, Int64, Utf8};
use datafusion_common::{Result, ScalarValue, plan_err};
use regex::{Captures, Regex};
use serde_json::value::RawValue;

use super::{Rule, exactly, typed};
use crate::expression::Expression;

pub const RULES: &[(&str, Rule)] = &[
    ("get_json_object", |arguments| match arguments.get(1).and_then(Expression::as_text) {
        Some(path) if !path.starts_with('$') || path.contains("[*]") => {
            plan_err!("its path begins with `$` and has no `[*]`, for which `json_extract_string` gives a list")
        }
        _ => extract(arguments, as_text),
    }),
    ("json_array_length", |arguments| {
        let length = |text: Option<&str>| Some(serde_json::from_str::<Vec<&RawValue>>(text?).ok()?.len() as i64);
        of_text(arguments, Int64, move |texts| Arc::new(texts.iter().map(length).collect::<Int64Array>()))
    }),
    ("json_extract", |arguments| extract(arguments, as_json)),
    ("json_extract_string", |arguments| extract(arguments, as_text)),
    ("json_valid", |arguments| {
        let is_valid = |text: Option<&str>| Some(serde_json::from_str::<&RawValue>(text?).is_ok());
        of_text(arguments, Boolean, move |texts| Arc::new(texts.iter().map(is_valid).collect::<BooleanArray>()))
    }),
];

pub const SYNTAX: &[(&str, Rule)] =
    &[("->", |arguments| extract(arguments, as_json)), ("->>", |arguments| extract(arguments, as_text))];

#[derive(PartialEq)]
enum PathStep {
    Field(String),
    Item(usize),
    AllItems,
}

fn of_text(
    arguments: Vec<Expression>,
    result: DataType,
    kernel: impl Fn(&StringArray) -> ArrayRef + Send + Sync + 'static,
) -> Result<Expression> {
    Ok(Expression::of_arrays(typed(arguments, 1, &[Utf8])?, result, move |values| Ok(kernel(values[0].as_string())))
        .infallible())
}

/// A path such as `$.a[0]['b c']`, a field's name, or an item's position from 0.
fn parse_path(path: &Expression) -> Result<Vec<PathStep>> {
    static STEP: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"^(?:\."([^"]*)"|\['([^']*)'\]|\.([^.\[*"]+)|\[([0-9]{1,9})\]|\[\*\])"#)
            .expect("the pattern is valid")
    });
    let mut rest = match (path.as_text(), path.as_literal()) {
        (Some(path), _) if path.starts_with('$') => &path[1..],
        (Some(name), _) if !name.starts_with('/') => return Ok(vec![PathStep::Field(name.into())]),
        (_, Some(ScalarValue::Int64(Some(at @ 0..)))) => return Ok(vec![PathStep::Item(*at as usize)]),
        _ => return plan_err!("its path must be a literal such as '$.a[0].b'"),
    };
    let mut steps = Vec::new();
    while !rest.is_empty() {
        let Some(step) = STEP.captures(rest) else { return plan_err!("its path cannot be read from `{rest}` on") };
        steps.push(match ((1..=3).find_map(|group| step.get(group)), step.get(4)) {
            (Some(name), _) => PathStep::Field(name.as_str().into()),
            (_, at) => at.and_then(|at| at.as_str().parse().ok()).map_or(PathStep::AllItems, PathStep::Item),
        });
        rest = &rest[step.get_match().end()..];
    }
    Ok(steps)
}

/// The values at a path, or `None` if the text is no JSON.
fn find<'a>(text: &'a str, path: &[PathStep]) -> Option<Vec<&'a RawValue>> {
    let follow = |value: &'a RawValue, step: &PathStep| -> Option<Vec<_>> {
        let items = || serde_json::from_str::<Vec<&RawValue>>(value.get()).ok();
        match step {
            PathStep::Field(name) => {
                Some(vec![serde_json::from_str::<HashMap<String, &RawValue>>(value.get()).ok()?.remove(name)?])
            }
            PathStep::Item(at) => Some(vec![*items()?.get(*at)?]),
            PathStep::AllItems => items(),
        }
    };
    let root = vec![serde_json::from_str(text).ok()?];
    Some(
        path.iter()
            .fold(root, |values, step| values.into_iter().filter_map(|own| follow(own, step)).flatten().collect()),
    )
}

/// The value without the space between its tokens, and without escapes that it does not need.
fn as_json(value: &RawValue) -> Option<String> {
    static TEXT_OR_SPACE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|\s+"#).expect("the pattern is valid"));
    let plain = |found: &Captures| match serde_json::from_str::<String>(&found[0]) {
        Ok(text) => serde_json::Value::String(text).to_string(),
        Err(_) => found[0].trim().to_owned(),
    };
    Some(TEXT_OR_SPACE.replace_all(value.get(), plain).into())
}

fn as_text(value: &RawValue) -> Option<String> {
    serde_json::from_str(value.get()).unwrap_or_else(|_| as_json(value))
}

/// A path with `[*]` gives a list.
fn extract(arguments: Vec<Expression>, text_of: fn(&RawValue) -> Option<String>) -> Result<Expression> {
    let [json, path] = exactly(arguments)?;
    let path = parse_path(&path)?;
    if !path.contains(&PathStep::AllItems) {
        return of_text(vec![json], Utf8, move |texts| {
            Arc::new(texts.iter().map(|text| text_of(find(text?, &path)?.first()?)).collect::<StringArray>())
        });
    }
    of_text(vec![json], DataType::new_list(Utf8, true), move |texts| {
        let mut lists = ListBuilder::new(StringBuilder::new());
        lists.extend(texts.iter().map(|text| Some(find(text?, &path)?.into_iter().map(text_of))));
        Arc::new(lists.finish())
    })
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn no_path_causes_a_panic_and_a_found_value_is_json() {
        let (text, mut found) = (r#"{"a": [{"b c": "x \" y"}, [1, 2.50]], "é": null}"#, 0);
        let pieces = [".a", "[0]", "[1]", "[*]", "['b c']", ".é", ".\"a\"", "[", "'", ".", "$", "9999999999"];
        for mut rng in (0..5000).map(StdRng::seed_from_u64) {
            let path: String = (0..rng.random_range(0..4)).map(|_| *pieces.choose(&mut rng).unwrap()).collect();
            let Ok(path) = parse_path(&Expression::literal(&*format!("${path}"))) else { continue };
            for value in find(text, &path).unwrap() {
                let [short, long] =
                    [&as_json(value).unwrap(), value.get()].map(serde_json::from_str::<serde_json::Value>);
                assert_eq!(short.unwrap(), long.unwrap());
                found += 1;
            }
        }
        assert!(found > 1000, "{found}");
    }
}
