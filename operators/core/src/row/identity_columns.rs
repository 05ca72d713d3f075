//! Delta's identity columns, whose values the table gives out, and the record of those that it has given out.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::error::{Result, error};

const PREFIX: &str = "delta.identity.";
const START: &str = "delta.identity.start";
const STEP: &str = "delta.identity.step";
const ALLOWS_EXPLICIT: &str = "delta.identity.allowExplicitInsert";
const HIGH_WATER_MARK: &str = "delta.identity.highWaterMark";

/// The last value that each identity column has given out, by the column's name.
pub type HighWaterMarks = BTreeMap<String, i64>;

#[derive(Clone, Debug, PartialEq)]
pub struct IdentityColumn {
    /// Its position in the table.
    pub at: usize,
    pub name: String,
    /// Whether the input may have values for it.
    pub allows_explicit: bool,
    start: i64,
    step: i64,
}

impl IdentityColumn {
    /// The identity columns of a `schemaString`.
    pub fn all(schema: &str) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for (at, field) in top_fields(&mut parse(schema)).enumerate() {
            let (metadata, name) = (&field["metadata"], field["name"].as_str().unwrap_or_default().to_owned());
            if metadata.as_object().is_some_and(|metadata| metadata.keys().any(|key| key.starts_with(PREFIX))) {
                let step = metadata[STEP].as_i64().filter(|step| *step != 0 && field["type"] == "long");
                let (start, step) = metadata[START].as_i64().zip(step).ok_or_else(|| {
                    error!(Table, "the identity column `{name}` is not a long with a start and a step; repair it")
                })?;
                all.push(Self { at, name, allows_explicit: metadata[ALLOWS_EXPLICIT] == true, start, step });
            }
        }
        Ok(all)
    }

    /// Gives out the first of `start + k * step` that lies beyond the column's mark, and makes that the mark.
    pub fn next(&self, mark: &mut Option<i64>) -> Result<i64> {
        let (start, step) = (i128::from(self.start), i128::from(self.step));
        let steps = mark.map_or(0, |mark| ((i128::from(mark) - start) * step.signum()).div_euclid(step.abs()) + 1);
        let next = i64::try_from(start + steps.max(0) * step)
            .map_err(|_| error!(Table, "the identity column `{}` has no value left; use a new table", self.name))?;
        Ok(*mark.insert(next))
    }
}

/// `Null` if the schema has no identity column.
fn parse(schema: &str) -> Value {
    schema.contains(PREFIX).then(|| serde_json::from_str(schema).ok()).flatten().unwrap_or_default()
}

fn top_fields(schema: &mut Value) -> impl Iterator<Item = &mut Value> {
    schema.get_mut("fields").and_then(Value::as_array_mut).into_iter().flatten()
}

/// Splits the marks off a `schemaString`. They change with every commit, and the rest seldom does.
pub fn split_marks(schema: &str) -> (String, HighWaterMarks) {
    let (mut parsed, mut marks) = (parse(schema), HighWaterMarks::new());
    for field in top_fields(&mut parsed) {
        let mark = field["metadata"].as_object_mut().and_then(|metadata| metadata.remove(HIGH_WATER_MARK)?.as_i64());
        marks.extend(field["name"].as_str().map(String::from).zip(mark));
    }
    (if parsed.is_null() { schema.into() } else { parsed.to_string() }, marks)
}

/// A `schemaString` whose marks have advanced to `marks`. A mark never goes back, because its values may be in use.
pub fn with_marks(schema: &str, marks: &HighWaterMarks) -> String {
    let mut parsed = parse(schema);
    for field in top_fields(&mut parsed) {
        let new = field["name"].as_str().and_then(|name| marks.get(name));
        let Some((&new, step)) = new.zip(field["metadata"][STEP].as_i64()) else { continue };
        let old = field["metadata"][HIGH_WATER_MARK].as_i64().unwrap_or(new);
        field["metadata"][HIGH_WATER_MARK] = if step > 0 { new.max(old) } else { new.min(old) }.into();
    }
    if parsed.is_null() { schema.into() } else { parsed.to_string() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_value_is_the_first_of_the_series_beyond_the_mark() {
        for (start, step) in [(1, 1), (10, 3), (-4, 7), (5, -2)] {
            let column = IdentityColumn { at: 0, name: "id".into(), allows_explicit: false, start, step };
            assert_eq!(column.next(&mut None).unwrap(), start);
            for mark in -30..30 {
                let expected = (0..).map(|k| start + k * step).find(|value| (value - mark) * step > 0);
                assert_eq!(column.next(&mut Some(mark)).ok(), expected, "{start} {step} {mark}");
            }
            assert!(column.next(&mut Some(if step > 0 { i64::MAX } else { i64::MIN })).is_err());
        }
    }
}
