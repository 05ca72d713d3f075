//! Finds two texts that are one number, such as `1.1` and `1.10`, in a column that a query groups or joins by.
//!
//! As prices they are equal, and as releases they are not. Only the user knows which they are.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use super::ErrorReporter;
use crate::parse_error::ParseError;

/// For each number of each column without its trailing zeros, what followed it in its first text. Clones share it, so it
/// covers all the files of a run. It grows with the distinct values, which the query holds anyway.
#[derive(Clone, Debug, Default)]
pub struct NumberSpellings(Arc<Mutex<HashMap<String, Endings>>>);

type Endings = HashMap<Box<str>, Box<str>>;

impl NumberSpellings {
    /// Reports the first text that spells an earlier number in another way.
    pub(super) fn check(&self, texts: &[Option<Cow<str>>], name: &str, report: ErrorReporter) {
        let mut columns = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let known = columns.entry(name.to_lowercase()).or_default();
        for (row, text) in texts.iter().enumerate() {
            let Some(text) = text.as_deref().map(str::trim) else { continue };
            let has_fraction =
                text.split_once('.').is_some_and(|(_, rest)| rest.bytes().all(|byte| byte.is_ascii_digit()));
            let number = if has_fraction { text.trim_end_matches('0').trim_end_matches('.') } else { text };
            let zeros = &text[number.len()..];
            match known.get(number) {
                None => _ = known.insert(number.into(), zeros.into()),
                Some(first) if **first == *zeros => {}
                Some(first) => {
                    let quoted = format!("\"{}\"", name.replace('"', "\"\""));
                    let cause = format!(
                        "is the same number as {number}{first}, and the query groups or joins by this column; there write \
                         `CAST({quoted} AS string)` to keep the two apart, or `CAST({quoted} AS double)` to make them one. \
                         Write the latter wherever the query computes with the column"
                    );
                    return report(row, ParseError::of_value(name, Some(text), cause).fatal());
                }
            }
        }
    }
}
