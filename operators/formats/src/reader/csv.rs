//! Reads a block of CSV as a batch of the planned types.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, Int64Array, StringArray};
use arrow::datatypes::DataType;
use differential_deltalake_core::error::Result;

use super::{BoundColumn, ErrorReporter, InputReader, keep_first_error, unsuited};
use crate::blocks::Block;
use crate::csv::Escape;
use crate::csv::table::{CsvHeader, CsvTable};
use crate::inference::text_type::TypeCandidates;
use crate::json::columns::JsonConverter;
use crate::parse_error::ParseError;
use crate::rows::FileRows;

impl InputReader {
    pub(super) fn csv(&self, header: &CsvHeader, block: &Block) -> Result<FileRows> {
        let (table, mut errors) = (header.table(block)?, BTreeMap::new());
        let columns = self.columns.iter().map(|BoundColumn { column, at, locale, nulls, as_text }| {
            let target = &column.data_type;
            if let Some(integers) = short_integers(&table, *at, target, nulls) {
                return Ok(integers);
            }
            let is_text = matches!(target, DataType::Utf8 | DataType::Binary);
            let is_strict = column.is_key && column.is_inferred && target.is_integer();
            let texts = table.column(*at).map(|cell| {
                let field = table.field(cell);
                // Databases that escape with backslashes write `\N` for null, so their empty field is an empty string.
                let is_empty = if is_text {
                    field.raw.is_empty() && !field.quoted && header.dialect.escape != Escape::Backslash
                } else {
                    field.is_blank()
                };
                if is_empty || (!field.quoted && nulls.iter().any(|null| null == field.raw)) {
                    return None;
                }
                Some(match locale {
                    _ if is_strict => field.raw.trim().into(),
                    // PostgreSQL writes booleans as `t` and `f`.
                    _ if *target == DataType::Boolean && ["t", "f"].contains(&field.raw) => {
                        (field.raw == "t").to_string().into()
                    }
                    Some(locale) if !target.is_nested() => locale
                        .normalize(field.raw, target)
                        .unwrap_or_else(|| format!("{} (among decimal commas)", field.raw).into()),
                    _ => field.text(),
                })
            });
            let report: ErrorReporter = &mut |row, parse_error| {
                let written = ParseError::of_value(&column.name, Some(&table.field(table.cell(row, *at)).text()), "");
                keep_first_error(&mut errors, row, ParseError { value: written.value, ..parse_error });
            };
            // `ddlake read` writes a binary in hexadecimal, and a nested value as JSON.
            match target {
                _ if *as_text => {
                    Ok(Arc::new(texts.map(|text| Some(text?.trim().to_owned())).collect::<StringArray>()) as _)
                }
                DataType::Binary => Ok(binaries(texts, &column.name, report)),
                nested if nested.is_nested() => {
                    let texts: Vec<_> = texts.collect();
                    let values: Vec<_> = texts.iter().map(Option::as_deref).collect();
                    JsonConverter { column, is_of_events: false }
                        .convert(&values, target, &column.name, report)
                        .map_err(unsuited)
                }
                _ => Ok(column.parse(texts, target, &column.name, report)),
            }
        });
        let rows =
            FileRows { bad: table.bad.clone(), ..self.rows(columns.collect::<Result<_>>()?, table.records.len())? };
        self.drop_bad_records(rows, &table.records, errors)
    }
}

fn binaries<'a>(texts: impl Iterator<Item = Option<Cow<'a, str>>>, name: &str, report: ErrorReporter) -> ArrayRef {
    let decode = |(row, text): (usize, Option<Cow<str>>)| {
        let (text, digit) = (text?, |byte: u8| char::from(byte).to_digit(16));
        let pairs = text
            .strip_prefix("\\x")
            .unwrap_or(&text)
            .as_bytes()
            .chunks(2)
            .map(|pair| Some((digit(pair[0])? << 4 | digit(*pair.get(1)?)?) as u8));
        let bytes = pairs.collect::<Option<Vec<_>>>();
        if bytes.is_none() {
            report(
                row,
                ParseError::of_value(name, Some(&text), "is not hexadecimal, as a binary in CSV must be; correct it"),
            );
        }
        bytes
    };
    Arc::new(texts.enumerate().map(decode).collect::<BinaryArray>())
}

/// The fast path for a column of plain integers with no nulls, which is common. It is several times faster.
fn short_integers(table: &CsvTable, at: usize, target: &DataType, nulls: &[String]) -> Option<ArrayRef> {
    if *target != DataType::Int64 || nulls.iter().any(|null| null.parse::<i64>().is_ok()) {
        return None;
    }
    let mut integers = Vec::with_capacity(table.records.len());
    for cell in table.column(at) {
        let other = || {
            Some(table.field(cell).raw)
                .filter(|text| *text != "-0" && TypeCandidates::default().observe_integer(text))?
                .parse()
                .ok()
        };
        integers.push(table.short_integer(cell).map(i64::from).or_else(other)?);
    }
    Some(Arc::new(Int64Array::from(integers)))
}
