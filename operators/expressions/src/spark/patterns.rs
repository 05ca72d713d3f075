//! LIKE, and those of Java's regular expressions that have an equivalent here.

use std::sync::Arc;

use arrow::array::{AsArray, BooleanArray};
use arrow::datatypes::DataType::{Boolean, Utf8};
use datafusion_common::{Result, plan_datafusion_err, plan_err};
use regex::Regex;

use super::functions::call;
use crate::expression::Expression;
use crate::functions::matching;

const LINE_ENDS: &str = r"\n\r\x{85}\x{2028}\x{2029}";

fn literal_pattern<'a>(text: &Expression, pattern: &'a Expression) -> Result<&'a str> {
    let pattern = pattern.as_text().filter(|_| *text.data_type() == Utf8);
    pattern.ok_or_else(|| plan_datafusion_err!("a pattern is supported only as a literal, and for a string"))
}

pub fn like(text: Expression, pattern: Expression, ignores_case: bool) -> Result<Expression> {
    let mut letters = literal_pattern(&text, &pattern)?.chars();
    // Spark matches such a character in some patterns, and never in others.
    if letters.clone().any(|letter| letter.len_utf16() > 1) {
        return plan_err!("LIKE is not supported for a pattern with a character beyond U+FFFF");
    }
    while letters.any(|letter| letter == '\\') {
        if !matches!(letters.next(), Some('%' | '_' | '\\')) {
            return plan_err!("in LIKE a backslash must stand before %, _ or another");
        }
    }
    let folded = |value| if ignores_case { call("lower", vec![value]) } else { Ok(value) };
    matching::like(folded(text)?, folded(pattern)?, None, false)
}

pub fn rlike(text: Expression, pattern: &Expression) -> Result<Expression> {
    let java = literal_pattern(&text, pattern)?;
    let compiled = translate(java).and_then(|own| Regex::new(&own).ok());
    let compiled = compiled.ok_or_else(|| plan_datafusion_err!("the regular expression {java} is not supported"))?;
    Ok(Expression::of_arrays(vec![text], Boolean, move |values| {
        let found = values[0].as_string::<i32>().iter().map(|text| Some(compiled.is_match(text?)));
        Ok(Arc::new(found.collect::<BooleanArray>()))
    }))
}

/// `None` for flags, lookaround, possessive quantifiers, operations on classes, and escapes other than `\d \w \s \t`.
fn translate(java: &str) -> Option<String> {
    let (mut own, mut rest, mut is_in_class) = (String::new(), java.chars(), false);
    while let Some(letter) = rest.next() {
        let after = rest.as_str();
        match letter {
            '\\' => match rest.next()? {
                'd' => own.push_str("[0-9]"),
                'D' => own.push_str("[^0-9]"),
                'w' => own.push_str("[0-9A-Za-z_]"),
                'W' => own.push_str("[^0-9A-Za-z_]"),
                's' => own.push_str(r"[\t-\r\x20]"),
                'S' => own.push_str(r"[^\t-\r\x20]"),
                't' => own.push('\t'),
                mark if mark.is_ascii_punctuation() => own.push_str(&format!(r"\x{:02x}", mark as u8)),
                _ => return None,
            },
            '[' if is_in_class || after.trim_start_matches('^').starts_with(']') => return None,
            '&' | '-' | '~' if is_in_class && after.starts_with(letter) => return None,
            '[' | ']' => {
                is_in_class = letter == '[';
                own.push(letter);
            }
            _ if is_in_class => own.push(letter),
            '.' => own.push_str(&format!("[^{LINE_ENDS}]")),
            // It also matches before a last line end, but not between CR and LF.
            '$' if after.trim_start_matches(')').is_empty() || after.trim_start_matches(')').starts_with("|^") => {
                own.push_str(r"(?:\z|\r\n\z|(?mR:$)[\r\n]\z|[\x{85}\x{2028}\x{2029}]\z)")
            }
            '$' => return None,
            '(' if after.starts_with('?') && !after.starts_with("?:") => return None,
            '*' | '+' | '?' | '}' if after.starts_with(['+', '*', '{']) => return None,
            _ => own.push(letter),
        }
    }
    Some(own)
}
