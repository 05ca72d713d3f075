//! Schema inference for a JSON file, of plain records or of change events.

use differential_deltalake_core::error::Result;

use super::value_types::{ObserveError, ObservedFields};
use super::{BlockSummary, FileFormat, InferredColumns, InferredFile, SchemaInferrer, check_limits};
use crate::blocks::{Block, TextStream};
use crate::debezium::{self, EventOptions};
use crate::json::JsonLayout;

impl SchemaInferrer<'_> {
    /// Debezium's flattening adds no field by default. Only a placeholder then shows that the records are its events.
    pub(super) fn json(&self, text: TextStream, layout: JsonLayout) -> Result<InferredFile> {
        let inferred = self.json_with(text, layout, self.request.events)?;
        if !inferred.has_unmarked_placeholder {
            return Ok(inferred);
        }
        self.json_with(self.text()?, layout, &EventOptions { has_unmarked_events: true, ..self.request.events.clone() })
    }

    fn json_with(&self, text: TextStream, layout: JsonLayout, events: &EventOptions) -> Result<InferredFile> {
        let (mut text, framing) = layout.frame(text, usize::MAX)?;
        let (first, epoch_column, is_upsert) = (text.peek(framing)?, self.request.epoch_column, events.is_upsert);
        let are_events = !events.is_raw && events.are_events(layout.records(&first).map(|(_, record)| record));
        let events = are_events.then_some(events);
        let (mut inferred, mut members) = (InferredFile::default(), ObservedFields::default());
        let work = |block: Block| {
            let (mut summary, mut members, mut count) = (BlockSummary::new(&block), ObservedFields::default(), 0);
            let (mut reader, mut unchanged) = (events.map(debezium::EventReader::new), Vec::new());
            if let Some(reader) = reader.as_mut().filter(|_| self.request.events.refuses_repeats) {
                reader.positions = Some(Default::default());
            }
            let (is_suspect, mut rows) = (is_upsert && events.is_none(), Vec::new());
            for (line, record) in layout.records(&block) {
                match debezium::rows(&mut reader, self.request.events, record, &mut rows) {
                    Err(parse_error) if parse_error.is_fatal => return Err(parse_error.at(line, "").into()),
                    Err(parse_error) => summary.refuse(parse_error.at(line, "")),
                    Ok(()) => {}
                }
                for mut row in rows.drain(..) {
                    match members.observe(row.pairs(), 0, &mut count) {
                        Ok(()) if row.is_truncate => summary.has_truncate = true,
                        Ok(()) => summary.has_rows = true,
                        Err(ObserveError::Malformed(parse_error)) => summary.refuse(parse_error.at(line, "")),
                        Err(ObserveError::LimitExceeded(error)) => return Err(error.at(format_args!("line {line}"))),
                    }
                    summary.has_unmarked_placeholder |=
                        is_suspect && row.pairs().any(|(_, raw)| debezium::is_placeholder(raw));
                    if let Some(name) = epoch_column {
                        summary.observe_epoch(name, row.get(name), line);
                    }
                    add_new(&mut unchanged, std::mem::take(&mut row.unchanged));
                }
            }
            summary.has_envelopes = reader.as_ref().is_some_and(|reader| reader.has_envelopes);
            summary.positions = reader.as_mut().and_then(|reader| reader.positions.take()).unwrap_or_default();
            let (declared, tables) = reader.map(|reader| (reader.declared, reader.tables)).unwrap_or_default();
            for fields in &declared {
                check_limits(fields)?;
            }
            for field in declared.iter().flatten() {
                members.declare(field);
            }
            Ok((summary, members, unchanged, tables))
        };
        text.each_block(framing, work, |(mut summary, later, unchanged, tables), position| {
            inferred.positions.extend(std::mem::take(&mut summary.positions));
            inferred.has_unmarked_placeholder |= summary.has_unmarked_placeholder;
            inferred.has_envelopes |= summary.has_envelopes;
            self.take(&mut inferred, summary, position)?;
            add_new(&mut inferred.unchanged, unchanged);
            add_new(&mut inferred.source_tables, tables);
            inferred.source_tables.truncate(2);
            members.add(&later)
        })?;
        let (format, columns) = (FileFormat::Json(layout, events.cloned()), InferredColumns::Json(members));
        Ok(InferredFile { format, columns, is_of_events: events.is_some(), ..inferred })
    }
}

fn add_new(all: &mut Vec<String>, names: Vec<String>) {
    for name in names {
        if !all.contains(&name) {
            all.push(name);
        }
    }
}
