//! Reads a block of JSON records or change events as a batch of the planned types.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::StringArray;
use arrow::datatypes::DataType;
use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::schema::{ByName, same_name};

use super::{BoundColumn, ErrorReporter, InputReader, keep_first_error, unsuited};
use crate::blocks::Block;
use crate::debezium::{self, EventOptions};
use crate::json::columns::{JsonConverter, MemberRouter};
use crate::json::{self, JsonLayout, JsonRow};
use crate::rows::FileRows;

impl InputReader {
    pub(super) fn json(&self, layout: JsonLayout, events: Option<&EventOptions>, block: &Block) -> Result<FileRows> {
        let (mut all, mut records, mut bad, mut reader) =
            (Vec::new(), Vec::new(), Vec::new(), events.map(debezium::EventReader::new));
        let (fields, mut errors, texts) = (self.own.fields(), BTreeMap::new(), Vec::from_iter(layout.records(block)));
        let (mut router, report): (_, ErrorReporter) =
            (MemberRouter::new(fields, texts.len()), &mut |row, parse_error| {
                keep_first_error(&mut errors, row, parse_error)
            });
        // Unless a row's members are needed again, they go straight to their columns, and stay in the processor's cache.
        let is_plain =
            events.is_none() && !self.events.is_raw && self.columns.iter().all(|own| !own.column.has_default);
        let mut members = Vec::new();
        for (line, record) in texts {
            match block.parse_error(record) {
                Some(parse_error) => bad.push(parse_error.at(line, record)),
                None if is_plain && json::read_members(record, &mut members).is_ok() => {
                    router.route(all.len(), members.drain(..), "", report);
                    all.push(Vec::new().into());
                }
                None => {
                    let parsed = debezium::rows(&mut reader, &self.events, record, &mut all);
                    bad.extend(parsed.err().map(|parse_error| parse_error.at(line, record)));
                }
            }
            records.resize(all.len(), (line, record));
        }
        router.columns.iter_mut().for_each(|values| values.resize(all.len(), None));
        for (at, row) in all.iter().enumerate() {
            router.route(at, row.pairs(), "", report);
        }
        let by_name = &ByName::new(fields);
        let columns = self.columns.iter().zip(&router.columns).map(|(BoundColumn { column, as_text, .. }, values)| {
            if *as_text && let Some(number) = by_name.position(&column.name) {
                // Programs write one JSON number as `10` or as `10.0`. The second is how a double prints anyway, so it needs
                // no text, and then the two never conflict.
                let is_double = *fields[number].data_type() == DataType::Float64;
                let needs_text = |raw: &&str| !(is_double && raw.ends_with(".0"));
                let texts = router.columns[number].iter().map(|raw| json::string(raw.filter(needs_text)?).ok());
                return Ok(Arc::new(texts.collect::<StringArray>()) as _);
            }
            let (name, converter) = (&column.name, JsonConverter { column, is_of_events: events.is_some() });
            let converted = converter.convert(values, &column.data_type, name, report).map_err(unsuited)?;
            if !column.has_default {
                return Ok(converted);
            }
            let left_out = all.iter().map(|row| Some(!row.pairs().any(|(own, _)| same_name(own, name))));
            let report: ErrorReporter = &mut |row, parse_error| {
                if all[row].diff > 0 {
                    report(row, parse_error)
                }
            };
            self.with_default(name, converted, &left_out.collect(), report)
        });
        let columns = columns.collect::<Result<_>>()?;
        let unchanged = all
            .iter()
            .enumerate()
            .flat_map(|(at, row)| row.unchanged.iter().filter_map(move |name| Some((at, by_name.position(name)?))));
        let rows = self.rows(columns, all.len())?;
        let diff =
            |(at, row): (usize, &JsonRow)| if events.is_some() || row.diff != 1 { row.diff } else { rows.diff(at) };
        let has_diffs = events.is_some() || rows.diffs.is_some() || all.iter().any(|row| row.diff != 1);
        self.drop_bad_records(
            FileRows {
                diffs: has_diffs.then(|| all.iter().enumerate().map(diff).collect()),
                unchanged: unchanged.collect(),
                moved: (0..all.len()).filter(|row| all[*row].is_moved).collect(),
                positions: all.iter().enumerate().filter_map(|(at, row)| Some((at, row.position?))).collect(),
                truncates: (0..all.len()).filter(|row| all[*row].is_truncate).collect(),
                bad,
                ..rows
            },
            &records,
            errors,
        )
    }
}
