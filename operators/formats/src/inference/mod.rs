//! Schema inference, the first pass over a file. It finds the format, the locale formats, the possible column types and
//! the range of epochs.

mod json;
pub(crate) mod locale_evidence;
pub(crate) mod parquet;
pub(crate) mod text_type;
pub(crate) mod value_types;

use std::cell::Cell;
use std::fs::File;
use std::sync::Arc;

use arrow::datatypes::{DataType, Fields};
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::spell;
use differential_deltalake_core::row::schema::{map_fields, position, same_name};
use encoding_rs::{Encoding, UTF_8};
use serde::{Deserialize, Serialize};
use value_types::{ObservedFields, too_deep};

use crate::MAX_DEPTH;
use crate::blocks::{self, Block, Extent, FileContent, TextStream};
use crate::conventions::Conventions;
use crate::csv::Escape;
use crate::csv::columns::CsvColumn;
use crate::csv::table::CsvHeader;
use crate::debezium::positions::EventPositions;
use crate::debezium::{EventOptions, flattened};
use crate::json::JsonLayout;
use crate::messages::Messages;
use crate::options::FileOptions;
use crate::parse_error::{BadRecord, ParseError};

/// A file's format, with what is needed to find its records.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub enum FileFormat {
    #[default]
    Parquet,
    Csv(CsvHeader),
    Json(JsonLayout, Option<EventOptions>),
}

pub enum InferredColumns {
    Parquet(Fields),
    /// One for each column of the header.
    Csv(Vec<CsvColumn>),
    Json(ObservedFields),
}

impl Default for InferredColumns {
    fn default() -> Self {
        Self::Parquet(Fields::empty())
    }
}

/// The options and the stream's state that schema inference starts from.
#[derive(Clone, Copy)]
pub struct InferenceRequest<'a> {
    pub options: &'a FileOptions,
    pub conventions: &'a Conventions,
    pub epoch_column: Option<&'a str>,
    pub events: &'a EventOptions,
    /// Candidate column names for a file with no header, the likeliest first.
    pub layouts: &'a [Vec<String>],
    /// Whether a name outside those lists would become a new column, instead of being refused.
    pub adds_columns: bool,
}

/// The result of schema inference for one file.
#[derive(Default)]
pub struct InferredFile {
    pub format: FileFormat,
    pub encoding: Option<&'static Encoding>,
    pub columns: InferredColumns,
    /// The first and last value of the epoch column.
    pub epochs: Option<(i64, i64)>,
    pub has_rows: bool,
    /// Whether its rows are change events.
    pub is_of_events: bool,
    /// Whether some of those are not flattened.
    pub has_envelopes: bool,
    /// It is empty unless an event that is sent again would count twice.
    pub positions: EventPositions,
    /// Whether a record that was not taken for an event has Debezium's placeholder.
    pub(crate) has_unmarked_placeholder: bool,
    pub has_truncate: bool,
    /// The columns that some event leaves out as unchanged.
    pub unchanged: Vec<String>,
    /// The first two source tables that its events name.
    pub source_tables: Vec<String>,
    /// Messages for the user about what was inferred.
    pub notes: Vec<String>,
}

/// What inference learns from one block, whether it is CSV or JSON.
#[derive(Default)]
pub struct BlockSummary {
    /// Each change of epoch, and its line.
    epochs: Vec<(i64, u64)>,
    pub bad: Option<BadRecord>,
    needs_encoding: bool,
    pub has_rows: bool,
    has_envelopes: bool,
    positions: EventPositions,
    has_unmarked_placeholder: bool,
    has_truncate: bool,
}

impl BlockSummary {
    pub fn new(block: &Block) -> Self {
        Self { needs_encoding: block.needs_encoding, ..Self::default() }
    }

    fn refuse(&mut self, bad: BadRecord) {
        self.bad = self.bad.take().into_iter().chain([bad]).min_by_key(|bad| bad.line);
    }

    pub fn observe_epoch(&mut self, column: &str, text: Option<&str>, line: u64) {
        match text.and_then(|text| text.trim().parse().ok()) {
            Some(epoch) if self.epochs.last().is_some_and(|(last, _)| *last == epoch) => {}
            Some(epoch) => self.epochs.push((epoch, line)),
            None => self.refuse(
                ParseError::of_value(column, text.or(Some("")), "is no epoch; give it a whole number").at(line, ""),
            ),
        }
    }
}

/// The state of schema inference for one file. Each format adds its own methods.
pub struct SchemaInferrer<'a> {
    file: Arc<File>,
    extent: &'a Extent,
    pub request: &'a InferenceRequest<'a>,
    progress: &'a dyn Fn(u64),
    encoding: Option<&'static Encoding>,
    /// Whether inference stopped at bytes that are not UTF-8.
    pub needs_encoding: Cell<bool>,
}

/// Infers a file's schema by reading all of it, before any row is loaded. `progress` receives the bytes read so far.
pub fn infer_schema(
    file: File,
    extent: &Extent,
    request: &InferenceRequest,
    progress: &dyn Fn(u64),
) -> Result<InferredFile> {
    let (file, encoding) = (Arc::new(file), request.options.encoding);
    let mut inferrer = SchemaInferrer { file, extent, request, progress, encoding, needs_encoding: Cell::new(false) };
    let outcome = inferrer.run();
    if !inferrer.needs_encoding.take() {
        return outcome;
    }
    let usual = request.conventions.encoding.as_ref();
    let usual = usual.and_then(|(name, is_given)| Some((Encoding::for_label(name.as_bytes())?, *is_given)));
    let encoding = match usual {
        Some((given, true)) => given,
        _ => blocks::detect(&inferrer.file, extent.end, usual.map(|(usual, _)| usual))?,
    };
    inferrer.encoding = Some(encoding);
    let mut inferred = inferrer.run()?;
    if encoding != UTF_8 {
        let (name, remedy) = (encoding.name(), spell("`file.encoding` names another"));
        inferred.notes.push(format!("it is not UTF-8, and is read as {name}; {remedy}"));
    }
    Ok(inferred)
}

fn depth(data_type: &DataType) -> usize {
    match data_type {
        DataType::Struct(fields) => 1 + fields.iter().map(|field| depth(field.data_type())).max().unwrap_or(0),
        DataType::List(item) | DataType::LargeList(item) => 1 + depth(item.data_type()),
        DataType::Map(entries, _) => 1 + map_fields(entries).map_or(0, |(_, value)| depth(value.data_type())),
        _ => 0,
    }
}

/// Refuses a declared schema that has too many columns, or is nested too deeply.
fn check_limits(fields: &Fields) -> Result<()> {
    if fields.len() > crate::MAX_COLUMNS {
        bail!(Data, "it has {} columns, and the most is {}; split it", fields.len(), crate::MAX_COLUMNS);
    }
    if fields.iter().any(|field| depth(field.data_type()) > MAX_DEPTH) { too_deep() } else { Ok(()) }
}

impl InferredFile {
    fn observe_epoch(&mut self, epoch: i64, place: std::fmt::Arguments) -> Result<()> {
        let (first, last) = self.epochs.unwrap_or((epoch, epoch));
        if epoch < last {
            bail!(Data, "{place} has epoch {epoch} after epoch {last}; sort the input by its epoch column");
        } else if !(0..i64::MAX).contains(&epoch) {
            bail!(Data, "{place} has epoch {epoch}; use epochs from 0 to {}", i64::MAX - 1);
        }
        self.epochs = Some((first, epoch));
        Ok(())
    }

    /// Gives the columns the types that the records' Avro schemas declare.
    pub fn declare(&mut self, messages: &Messages) {
        if let InferredColumns::Json(members) = &mut self.columns {
            for fields in messages.declared_columns(self.has_envelopes) {
                fields.iter().for_each(|field| members.declare(field));
            }
        }
    }

    pub fn csv_columns(&self) -> &[CsvColumn] {
        if let InferredColumns::Csv(columns) = &self.columns { columns } else { &[] }
    }

    pub fn has_column(&self, name: &str) -> bool {
        match &self.columns {
            InferredColumns::Parquet(fields) => position(fields, name).is_some(),
            InferredColumns::Csv(columns) => columns.iter().any(|column| same_name(&column.name, name)),
            InferredColumns::Json(members) => members.get(name).is_some(),
        }
    }

    /// Records the file's encoding and quoting in the conventions, for the stream's later files.
    pub fn record_conventions(&self, options: &FileOptions, conventions: &mut Conventions) {
        conventions.has_events |= self.is_of_events;
        if let Some(encoding) = self.encoding.filter(|own| *own != UTF_8 && own.is_ascii_compatible()) {
            conventions.encoding.get_or_insert((encoding.name().into(), false));
        }
        if let FileFormat::Csv(CsvHeader { dialect, .. }) = &self.format {
            let own = conventions.by_separator.entry(dialect.separator.into()).or_default();
            own.unquoted = !dialect.quotes || (own.unquoted && options.quotes.is_none());
            own.escape = options.escape.or(Some(dialect.escape).filter(|own| *own != Escape::Double)).or(own.escape);
            own.decimal_comma = options.decimal_comma.or(own.decimal_comma);
        }
    }
}

impl SchemaInferrer<'_> {
    fn run(&self) -> Result<InferredFile> {
        let mut inferred = match blocks::open(&self.file, self.extent, self.encoding)? {
            FileContent::Parquet(file) => self.parquet(file)?,
            FileContent::Text(text) => {
                let found = || JsonLayout::of(text.start()).filter(|_| self.request.options.separator.is_none());
                match if self.request.events.is_of_messages { Some(JsonLayout::Lines) } else { found() } {
                    Some(layout) => self.json(text, layout)?,
                    None => self.csv()?,
                }
            }
        };
        inferred.is_of_events |= self.request.events.is_upsert
            && [flattened::DELETED, flattened::OPERATION].iter().any(|name| inferred.has_column(name));
        inferred.is_of_events &= inferred.has_rows || inferred.has_truncate;
        Ok(InferredFile { encoding: self.encoding, ..inferred })
    }

    pub fn text(&self) -> Result<TextStream> {
        match blocks::open(&self.file, self.extent, self.encoding)? {
            FileContent::Text(text) => Ok(text),
            FileContent::Parquet(_) => bail!(Data, "it changed while it was being loaded; load it once it is complete"),
        }
    }

    /// Adds a block's summary to the file's. Fails on a bad record, unless there is a rejects file.
    pub fn take(&self, inferred: &mut InferredFile, block: BlockSummary, position: u64) -> Result<()> {
        if block.needs_encoding {
            self.needs_encoding.set(true);
            bail!(Data, "it is not UTF-8; {}", spell("name its encoding with `file.encoding`"));
        } else if let Some(bad) = block.bad.filter(|_| self.request.options.rejects.is_none()) {
            return Err(bad.into());
        }
        for (epoch, line) in block.epochs {
            inferred.observe_epoch(epoch, format_args!("line {line}"))?;
        }
        inferred.has_rows |= block.has_rows;
        inferred.has_truncate |= block.has_truncate;
        (self.progress)(position);
        Ok(())
    }
}
