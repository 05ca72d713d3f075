//! Enforces the lengths of Spark's `varchar(n)` and `char(n)`.
//!
//! To Delta they are strings. Spark checks their length whenever it writes a row, so one value that is too long would
//! make its OPTIMIZE and UPDATE fail on that file.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, StringArray};
use arrow::datatypes::{DataType, Fields};

use super::conform::show;
use super::field_rules;
use super::schema::{ByName, map_fields};
use crate::error::{Result, bail};

/// The length limits within a type, nested as that type is.
#[derive(Clone, Debug)]
pub enum LengthLimit {
    None,
    Varchar(usize),
    Char(usize),
    /// The limits of a struct's fields, an array's element, or a map's key and value.
    Nested(Vec<LengthLimit>),
    /// The declared type does not match the column's type.
    Unknown(String),
}

/// The limits of each top-level column that has any, with its position among `fields`, which `schema` describes.
pub fn of_columns(schema: &str, fields: &Fields) -> Vec<(usize, LengthLimit)> {
    let by_name = ByName::new(fields);
    let limit = |(path, text): (Vec<String>, String)| {
        let at = by_name.position(&path[0])?;
        let unknown = || LengthLimit::Unknown(text.clone());
        Some((at, within(fields[at].data_type(), &path[1..], &text).unwrap_or_else(unknown)))
    };
    field_rules::with_metadata(schema, field_rules::LENGTHS).into_iter().filter_map(limit).collect()
}

fn children(data_type: &DataType) -> Vec<&DataType> {
    match data_type {
        DataType::Struct(fields) => fields.iter().map(|field| field.data_type()).collect(),
        DataType::List(item) => vec![item.data_type()],
        DataType::Map(entries, _) => {
            map_fields(entries).map_or(Vec::new(), |(key, value)| vec![key.data_type(), value.data_type()])
        }
        _ => Vec::new(),
    }
}

/// The limits in a type, whose field at `path` is declared as `text`.
fn within(data_type: &DataType, path: &[String], text: &str) -> Option<LengthLimit> {
    let Some((name, rest)) = path.split_first() else { return parse(&mut &*text, data_type) };
    let limits = match data_type {
        DataType::Struct(fields) => {
            let at = fields.find(name)?.0;
            [vec![LengthLimit::None; at], vec![within(fields[at].data_type(), rest, text)?]].concat()
        }
        _ => children(data_type)
            .into_iter()
            .map(|inner| within(inner, path, text).unwrap_or(LengthLimit::None))
            .collect(),
    };
    Some(LengthLimit::Nested(limits))
}

/// Parses one type in Spark's syntax. Field names are not quoted there, so the column's own type guides the parser.
fn parse(text: &mut &str, data_type: &DataType) -> Option<LengthLimit> {
    if !data_type.is_nested() {
        let name_end = text.find([',', '>', '(']).unwrap_or(text.len());
        let end = if text[name_end..].starts_with('(') { text.find(')')? + 1 } else { name_end };
        let (name, length) = (&text[..name_end], text.get(name_end + 1..end.checked_sub(1)?));
        *text = &text[end..];
        return Some(match (name.trim(), data_type) {
            ("varchar", DataType::Utf8) => LengthLimit::Varchar(length?.trim().parse().ok()?),
            ("char", DataType::Utf8) => LengthLimit::Char(length?.trim().parse().ok()?),
            _ => LengthLimit::None,
        });
    }
    let mut limits = Vec::new();
    *text = text.split_once('<')?.1;
    for (at, inner) in children(data_type).into_iter().enumerate() {
        if let DataType::Struct(fields) = data_type {
            let after_name = text.strip_prefix(fields[at].name().as_str()).unwrap_or(text);
            *text = after_name.split_once(':')?.1;
        }
        limits.push(parse(text, inner)?);
        // The struct may have gained fields since the type was declared.
        if let Some(rest) = text.strip_prefix('>') {
            *text = rest;
            return Some(LengthLimit::Nested(limits));
        }
        *text = text.strip_prefix(',')?;
    }
    None
}

/// The values of a `char(n)` without their padding, so that equal ones are equal text.
pub fn unpadded(array: &ArrayRef) -> ArrayRef {
    Arc::new(array.as_string::<i32>().iter().map(|text| Some(text?.trim_end_matches(' '))).collect::<StringArray>())
}

impl LengthLimit {
    /// Refuses a value that is too long, in the rows for which `counts` is true. A top-level `char` is padded with
    /// spaces, as Spark does, so that equal keys match.
    pub fn apply(&self, column: &str, array: ArrayRef, counts: &dyn Fn(usize) -> bool) -> Result<ArrayRef> {
        self.check(column, &array, counts)?;
        Ok(self.pad(&array))
    }

    /// The values as Spark reads them, whether or not their writer padded them.
    pub fn pad(&self, array: &ArrayRef) -> ArrayRef {
        let (Self::Char(length), Some(texts)) = (self, array.as_string_opt::<i32>()) else { return array.clone() };
        let pad = |text: &str| text.to_owned() + &" ".repeat(length.saturating_sub(text.chars().count()));
        Arc::new(texts.iter().map(|text| text.map(pad)).collect::<StringArray>())
    }

    fn check(&self, column: &str, array: &dyn Array, counts: &dyn Fn(usize) -> bool) -> Result<()> {
        let counts = |row: usize| array.is_valid(row) && counts(row);
        match self {
            Self::None => Ok(()),
            Self::Unknown(text) => bail!(
                Table,
                "the table declares column `{column}` as {text}, which is not its type; have Spark alter the column to \
                 a plain string"
            ),
            Self::Varchar(length) | Self::Char(length) => {
                let texts = array.as_string::<i32>();
                let is_long = |text: &str| text.len() > *length && text.chars().count() > *length;
                match (0..texts.len()).find(|row| is_long(texts.value(*row)) && counts(*row)) {
                    Some(row) => bail!(
                        Data,
                        "column `{column}` holds {}, and the table allows it {length} characters; shorten the value, or \
                         have Spark alter the column to a longer varchar",
                        show(array, row)
                    ),
                    None => Ok(()),
                }
            }
            Self::Nested(limits) => {
                let (columns, offsets) = match array.data_type() {
                    DataType::List(_) => {
                        let list = array.as_list::<i32>();
                        (std::slice::from_ref(list.values()), Some(list.offsets()))
                    }
                    DataType::Map(..) => (array.as_map().entries().columns(), Some(array.as_map().offsets())),
                    DataType::Struct(_) => (array.as_struct().columns(), None),
                    _ => return Ok(()),
                };
                let inner_counts = |at: usize| match offsets {
                    Some(offsets) => {
                        let after = offsets.partition_point(|start| *start as usize <= at);
                        (1..offsets.len()).contains(&after) && counts(after - 1)
                    }
                    None => counts(at),
                };
                for (limit, inner) in limits.iter().zip(columns) {
                    limit.check(column, inner, &inner_counts)?;
                }
                Ok(())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use arrow::datatypes::Field;
    use rand::prelude::*;

    use super::*;
    use crate::row::schema::{list_of, map_of};

    const TEXT: &str = "struct<a,b>:decimal(9,2),c:map<char(2),array<varchar(10)>>,d:string>";

    fn data_type() -> DataType {
        let map = map_of(DataType::Utf8, list_of(DataType::Utf8, true), true);
        let fields = [("a,b>", DataType::Decimal128(9, 2)), ("c", map), ("d", DataType::Utf8)];
        DataType::Struct(fields.into_iter().map(|(name, data_type)| Field::new(name, data_type, true)).collect())
    }

    #[test]
    fn nested_limits_are_found_whatever_the_names() {
        let found = format!("{:?}", parse(&mut &*TEXT, &data_type()));
        assert_eq!(found, "Some(Nested([None, Nested([Char(2), Nested([Varchar(10)])]), None]))");
    }

    #[test]
    fn fuzz_declared_types() {
        let (mut rng, mut parsed) = (StdRng::seed_from_u64(1), 0);
        for _ in 0..20_000 {
            let mut text: Vec<_> = TEXT.chars().collect();
            for _ in 0..rng.random_range(1..4) {
                let at = rng.random_range(0..text.len());
                text.splice(
                    at..at + rng.random_range(0..2),
                    "<>(),:é9".chars().choose(&mut rng).filter(|_| rng.random()),
                );
            }
            parsed += usize::from(parse(&mut &*String::from_iter(text), &data_type()).is_some());
        }
        assert!((1..20_000).contains(&parsed));
    }
}
