//! Finds two texts that are one number, such as `1.1` and `1.10`, in the columns that a query compares.
//!
//! As prices they are equal, and as releases they are not. Only the user knows which they are.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use super::ErrorReporter;
use crate::parse_error::ParseError;

/// An input of a query by its index, and one of its columns by its lower-case name.
pub type InputColumn = (usize, String);

/// Columns and quoted texts whose values a query compares with each other.
#[derive(Clone, Debug)]
pub struct ComparedSet {
    pub columns: Vec<InputColumn>,
    pub texts: Vec<String>,
}

/// Checks the columns of one input. All inputs of a run share its state, which grows with the distinct values. The query
/// holds those anyway.
#[derive(Clone, Debug, Default)]
pub struct NumberSpellings {
    state: Arc<Mutex<ComparedGroups>>,
    input: usize,
}

#[derive(Debug, Default)]
struct ComparedGroups {
    /// The same number for all columns whose values meet.
    group_of: HashMap<InputColumn, usize>,
    spellings: HashMap<usize, FirstSpellings>,
}

/// For each number without its trailing zeros, what followed it in its first text, and where that was.
type FirstSpellings = HashMap<Box<str>, (Box<str>, Arc<str>)>;

/// A number without the zeros that end its fraction, and what that leaves out.
fn split_zeros(text: &str) -> (&str, &str) {
    let has_fraction = text.split_once('.').is_some_and(|(_, rest)| rest.bytes().all(|byte| byte.is_ascii_digit()));
    text.split_at(if has_fraction { text.trim_end_matches('0').trim_end_matches('.').len() } else { text.len() })
}

impl NumberSpellings {
    pub fn of_input(&self, input: usize) -> Self {
        Self { state: self.state.clone(), input }
    }

    /// Begins to check the sets of columns whose values meet. Sets that overlap become one group.
    pub fn compare(&self, sets: &[ComparedSet]) {
        let (mut sets_of, mut group_of) = (HashMap::<_, Vec<_>>::new(), HashMap::new());
        for (column, set) in sets.iter().flat_map(|set| set.columns.iter().map(move |column| (column, &set.columns))) {
            sets_of.entry(column).or_default().push(set);
        }
        for (group, set) in sets.iter().enumerate() {
            let mut pending: Vec<_> = set.columns.iter().collect();
            while let Some(column) = pending.pop() {
                if let Some(sets) = sets_of.remove(column) {
                    group_of.insert(column.clone(), group);
                    pending.extend(sets.into_iter().flatten());
                }
            }
        }
        let mut spellings = HashMap::<_, FirstSpellings>::new();
        for ComparedSet { columns, texts } in sets {
            let Some(group) = columns.first().map(|column| group_of[column]) else { continue };
            for (number, zeros) in texts.iter().map(|text| split_zeros(text)) {
                spellings.entry(group).or_default().insert(number.into(), (zeros.into(), "the query".into()));
            }
        }
        *self.state.lock().unwrap_or_else(PoisonError::into_inner) = ComparedGroups { group_of, spellings };
    }

    /// The group of a column, if it is checked.
    pub(super) fn group(&self, name: &str) -> Option<usize> {
        self.state
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .group_of
            .get(&(self.input, name.to_lowercase()))
            .copied()
    }

    /// Reports the first text that spells an earlier number in another way.
    pub(super) fn check(&self, texts: &[Option<Cow<str>>], name: &str, report: ErrorReporter) {
        let Some(group) = self.group(name) else { return };
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let (known, column) = (state.spellings.entry(group).or_default(), Arc::<str>::from(format!("`{name}`")));
        for (row, text) in texts.iter().enumerate() {
            let Some(text) = text.as_deref().map(str::trim) else { continue };
            let (number, zeros) = split_zeros(text);
            match known.get(number) {
                None => _ = known.insert(number.into(), (zeros.into(), column.clone())),
                Some((first, _)) if **first == *zeros => {}
                Some((first, other)) => {
                    let quoted = format!("\"{}\"", name.replace('"', "\"\""));
                    let cause = format!(
                        "is the same number as {number}{first} in {other}, and the query compares it; there write \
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
