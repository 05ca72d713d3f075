//! Finds two texts that are one number, such as `1.1` and `1.10`, in the columns that a query groups or joins by.
//!
//! As prices they are equal, and as releases they are not. Only the user knows which they are.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use super::ErrorReporter;
use crate::parse_error::ParseError;

/// How each number was first written, in each group of columns that are compared with each other. Clones share it, so it
/// covers all the inputs of a run. It grows with the distinct values, which the query holds anyway.
#[derive(Clone, Debug, Default)]
pub struct NumberSpellings {
    groups: Arc<Mutex<HashMap<String, FirstSpellings>>>,
    group: String,
}

/// For each number without its trailing zeros, what followed it, and in which column.
type FirstSpellings = HashMap<Box<str>, (Box<str>, Arc<str>)>;

impl NumberSpellings {
    /// A clone that checks the columns of one group.
    pub fn of_group(&self, group: &str) -> Self {
        Self { groups: self.groups.clone(), group: group.into() }
    }

    /// Reports the first text that spells an earlier number in another way.
    pub(super) fn check(&self, texts: &[Option<Cow<str>>], name: &str, report: ErrorReporter) {
        let mut groups = self.groups.lock().unwrap_or_else(PoisonError::into_inner);
        let (known, column) = (groups.entry(self.group.clone()).or_default(), Arc::<str>::from(name));
        for (row, text) in texts.iter().enumerate() {
            let Some(text) = text.as_deref().map(str::trim) else { continue };
            let has_fraction =
                text.split_once('.').is_some_and(|(_, rest)| rest.bytes().all(|byte| byte.is_ascii_digit()));
            let number = if has_fraction { text.trim_end_matches('0').trim_end_matches('.') } else { text };
            let zeros = &text[number.len()..];
            match known.get(number) {
                None => _ = known.insert(number.into(), (zeros.into(), column.clone())),
                Some((first, _)) if **first == *zeros => {}
                Some((first, other)) => {
                    let quoted = format!("\"{}\"", name.replace('"', "\"\""));
                    let cause = format!(
                        "is the same number as {number}{first} in `{other}`, and the query groups or joins by it; there write \
                         `CAST({quoted} AS string)` to keep the two apart, or `CAST({quoted} AS double)` to make them one, \
                         and cast the other side of a join or union alike. Write the latter wherever the query computes \
                         with the column"
                    );
                    return report(row, ParseError::of_value(name, Some(text), cause).fatal());
                }
            }
        }
    }
}
