//! The first reading of a file: its format, its spellings, what its values allow, and its epochs.

pub(crate) mod text_type;
pub(crate) mod value_types;

use std::cell::Cell;
use std::fs::File;
use std::sync::Arc;

use arrow::datatypes::{DataType, Fields};
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::row::field_rules;
use differential_deltalake_core::row::parquet_decoding::Decoding;
use differential_deltalake_core::row::schema::{map_fields, position, same_name};
use encoding_rs::{Encoding, UTF_8};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ParquetRecordBatchReaderBuilder};
use parquet::basic::LogicalType;
use parquet::errors::ParquetError;
use parquet::file::metadata::{FileMetaData, FooterTail};
use parquet::file::reader::{ChunkReader, Length};
use parquet::schema::types::Type;
use value_types::{SeenFields, Unseen, too_deep};

use crate::blocks::{self, Block, Content, Extent, Text};
use crate::conventions::Conventions;
use crate::csv::Escape;
use crate::csv::columns::CsvColumn;
use crate::csv::table::Header;
use crate::debezium::{self, EventOptions, flattened};
use crate::options::FileOptions;
use crate::parse_error::{BadRecord, ParseError, damaged};
use crate::{DEEPEST, json};

const PARQUET_BATCH_ROWS: usize = 32_768;

/// How to find a file's records.
#[derive(Clone, Debug, Default)]
pub enum FileFormat {
    #[default]
    Parquet,
    Csv(Header),
    Json(json::JsonLayout, Option<EventOptions>),
}

pub enum InferredColumns {
    Parquet(Fields),
    /// One for each of the header's.
    Csv(Vec<CsvColumn>),
    Json(SeenFields),
}

impl Default for InferredColumns {
    fn default() -> Self {
        Self::Parquet(Fields::empty())
    }
}

/// What is known before a file is read.
#[derive(Clone, Copy)]
pub struct InferenceRequest<'a> {
    pub options: &'a FileOptions,
    pub conventions: &'a Conventions,
    pub epoch_column: Option<&'a str>,
    pub events: &'a EventOptions,
    /// The names that the columns of a file with no header may have, the likeliest first.
    pub layouts: &'a [Vec<String>],
    /// Whether a name that none of those has would become a column, and not be refused.
    pub adds_columns: bool,
}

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
    pub has_truncate: bool,
    /// The columns in which an event keeps the old value.
    pub unchanged: Vec<String>,
    /// The first two tables that its events are of, if they say.
    pub source_tables: Vec<String>,
    /// What was decided for the user.
    pub notes: Vec<String>,
}

/// What is learnt from any block of text.
#[derive(Default)]
pub struct Common {
    /// Each change of epoch, and its line.
    epochs: Vec<(i64, u64)>,
    pub bad: Option<BadRecord>,
    needs_encoding: bool,
    pub has_rows: bool,
    has_truncate: bool,
}

impl Common {
    pub fn new(block: &Block) -> Self {
        Self { needs_encoding: block.needs_encoding, ..Self::default() }
    }

    fn refuse(&mut self, bad: BadRecord) {
        self.bad = self.bad.take().into_iter().chain([bad]).min_by_key(|bad| bad.line);
    }

    pub fn see_epoch(&mut self, column: &str, text: Option<&str>, line: u64) {
        match text.and_then(|text| text.trim().parse().ok()) {
            Some(epoch) if self.epochs.last().is_some_and(|(last, _)| *last == epoch) => {}
            Some(epoch) => self.epochs.push((epoch, line)),
            None => self.refuse(
                ParseError::of_value(column, text.or(Some("")), "is no epoch; give it a whole number").at(line, ""),
            ),
        }
    }
}

pub struct Inferrer<'a> {
    file: Arc<File>,
    extent: &'a Extent,
    pub request: &'a InferenceRequest<'a>,
    progress: &'a dyn Fn(u64),
    encoding: Option<&'static Encoding>,
    /// Whether the survey stopped at bytes that are not UTF-8.
    pub needs_encoding: Cell<bool>,
}

/// Reads a whole file before any of it is loaded. `progress` hears how many of its bytes are read.
pub fn survey(file: File, extent: &Extent, request: &InferenceRequest, progress: &dyn Fn(u64)) -> Result<InferredFile> {
    let (file, encoding) = (Arc::new(file), request.options.encoding);
    let mut inferrer = Inferrer { file, extent, request, progress, encoding, needs_encoding: Cell::new(false) };
    let surveyed = inferrer.run();
    if !inferrer.needs_encoding.take() {
        return surveyed;
    }
    let usual = request.conventions.encoding.as_ref();
    let usual = usual.and_then(|(name, is_given)| Some((Encoding::for_label(name.as_bytes())?, *is_given)));
    let encoding = match usual {
        Some((given, true)) => given,
        _ => blocks::detect(&inferrer.file, extent.end, usual.map(|(usual, _)| usual))?,
    };
    inferrer.encoding = Some(encoding);
    let mut survey = inferrer.run()?;
    if encoding != UTF_8 {
        survey.notes.push(format!("it is not UTF-8, and is read as {}; `--encoding` names another", encoding.name()));
    }
    Ok(survey)
}

fn read_footer(file: &File) -> Result<ArrowReaderMetadata, ParquetError> {
    let before = |end: u64, length: usize| match end.checked_sub(length as u64) {
        Some(start) => file.get_bytes(start, length),
        None => Err(ParquetError::EOF("it is shorter than its footer".into())),
    };
    let tail = FooterTail::try_from(&before(file.len(), 8)?[..])?;
    let footer =
        differential_deltalake_core::row::parquet_footer::decode(&before(file.len() - 8, tail.metadata_length())?)?;
    ArrowReaderMetadata::try_new(footer.into(), Default::default())
}

pub fn open_parquet(file: File) -> Result<(ParquetRecordBatchReaderBuilder<File>, Decoding)> {
    let footer = read_footer(&file).and_then(|footer| Decoding::of(footer, PARQUET_BATCH_ROWS));
    let (footer, decoding) = footer.map_err(|cause| damaged(&cause))?;
    Ok((
        ParquetRecordBatchReaderBuilder::new_with_metadata(file, footer).with_batch_size(decoding.batch_rows),
        decoding,
    ))
}

/// A column that holds a variant. Arrow would read it as a struct of two binaries.
fn variant_column(footer: &FileMetaData) -> Option<String> {
    fn has_variant(node: &Type) -> bool {
        matches!(node.get_basic_info().logical_type_ref(), Some(LogicalType::Variant { .. }))
            || (node.is_group() && node.get_fields().iter().any(|inner| has_variant(inner)))
    }
    let marked = footer.schema().get_fields().iter().find(|column| has_variant(column));
    // Spark 4.0 does not mark one, but notes its own schema.
    let mut entries = footer.key_value_metadata().into_iter().flatten();
    let noted = entries.find(|entry| entry.key == "org.apache.spark.sql.parquet.row.metadata");
    let noted = || field_rules::variant_columns(noted?.value.as_deref()?).pop();
    marked.map(|column| column.name().to_owned()).or_else(noted)
}

fn depth(data_type: &DataType) -> usize {
    match data_type {
        DataType::Struct(fields) => 1 + fields.iter().map(|field| depth(field.data_type())).max().unwrap_or(0),
        DataType::List(item) | DataType::LargeList(item) => 1 + depth(item.data_type()),
        DataType::Map(entries, _) => 1 + map_fields(entries).map_or(0, |(_, value)| depth(value.data_type())),
        _ => 0,
    }
}

/// Refuses a file's own schema if it is past the limits.
fn check_limits(fields: &Fields) -> Result<()> {
    if fields.len() > crate::MOST_COLUMNS {
        bail!(Data, "it has {} columns, and the most is {}; split it", fields.len(), crate::MOST_COLUMNS);
    }
    if fields.iter().any(|field| depth(field.data_type()) > DEEPEST) { too_deep() } else { Ok(()) }
}

impl InferredFile {
    fn see_epoch(&mut self, epoch: i64, place: std::fmt::Arguments) -> Result<()> {
        let (first, last) = self.epochs.unwrap_or((epoch, epoch));
        if epoch < last {
            bail!(Data, "{place} has epoch {epoch} after epoch {last}; sort the input by its epoch column");
        } else if !(0..i64::MAX).contains(&epoch) {
            bail!(Data, "{place} has epoch {epoch}; use epochs from 0 to {}", i64::MAX - 1);
        }
        self.epochs = Some((first, epoch));
        Ok(())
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

    /// Keeps its encoding and its quoting for the stream's later files.
    pub fn teach(&self, options: &FileOptions, conventions: &mut Conventions) {
        if let Some(encoding) = self.encoding.filter(|own| *own != UTF_8 && own.is_ascii_compatible()) {
            conventions.encoding.get_or_insert((encoding.name().into(), false));
        }
        if let FileFormat::Csv(Header { dialect, .. }) = &self.format {
            let own = conventions.by_separator.entry(dialect.separator.into()).or_default();
            own.unquoted = !dialect.quotes || (own.unquoted && options.quotes.is_none());
            own.escape = options.escape.or(Some(dialect.escape).filter(|own| *own != Escape::Double)).or(own.escape);
            own.decimal_comma = options.decimal_comma.or(own.decimal_comma);
        }
    }
}

impl Inferrer<'_> {
    fn run(&self) -> Result<InferredFile> {
        let mut survey = match blocks::open(&self.file, self.extent, self.encoding)? {
            Content::Parquet(file) => self.parquet(file)?,
            Content::Text(text) => {
                match json::JsonLayout::of(text.start()).filter(|_| self.request.options.separator.is_none()) {
                    Some(layout) => self.json(text, layout)?,
                    None => self.csv()?,
                }
            }
        };
        survey.is_of_events |= self.request.events.is_upsert
            && [flattened::DELETED, flattened::OPERATION].iter().any(|name| survey.has_column(name));
        survey.is_of_events &= survey.has_rows || survey.has_truncate;
        Ok(InferredFile { encoding: self.encoding, ..survey })
    }

    pub fn text(&self) -> Result<Text> {
        match blocks::open(&self.file, self.extent, self.encoding)? {
            Content::Text(text) => Ok(text),
            Content::Parquet(_) => bail!(Data, "it changed while it was being loaded; load it once it is complete"),
        }
    }

    pub fn take(&self, survey: &mut InferredFile, block: Common, position: u64) -> Result<()> {
        if block.needs_encoding {
            self.needs_encoding.set(true);
            bail!(Data, "it is not UTF-8; name its encoding with `--encoding`");
        } else if let Some(bad) = block.bad.filter(|_| self.request.options.rejects.is_none()) {
            return Err(bad.into());
        }
        block.epochs.into_iter().try_for_each(|(epoch, line)| survey.see_epoch(epoch, format_args!("line {line}")))?;
        survey.has_rows |= block.has_rows;
        survey.has_truncate |= block.has_truncate;
        (self.progress)(position);
        Ok(())
    }

    fn parquet(&self, file: File) -> Result<InferredFile> {
        let (reader, _) = open_parquet(file)?;
        let fields = reader.schema().fields().clone();
        check_limits(&fields)?;
        if let Some(name) = variant_column(reader.metadata().file_metadata()) {
            bail!(Data, "column `{name}` holds a variant, which this library cannot store; save it as JSON text");
        }
        let mut survey =
            InferredFile { has_rows: reader.metadata().file_metadata().num_rows() > 0, ..InferredFile::default() };
        if let Some((name, at)) = self.request.epoch_column.and_then(|name| Some((name, position(&fields, name)?))) {
            let (mask, mut row) = (ProjectionMask::roots(reader.parquet_schema(), [at]), 0);
            for batch in reader.with_projection(mask).build().map_err(|cause| damaged(&cause))? {
                for epoch in DiffBatch::take_epochs(&mut batch.map_err(|cause| damaged(&cause))?, name)? {
                    row += 1;
                    survey.see_epoch(epoch, format_args!("row {row}"))?;
                }
            }
        }
        Ok(InferredFile { columns: InferredColumns::Parquet(fields), ..survey })
    }

    fn json(&self, text: Text, layout: json::JsonLayout) -> Result<InferredFile> {
        let (mut text, framing) = layout.frame(text, usize::MAX)?;
        let (first, InferenceRequest { events, epoch_column, .. }) = (text.peek(framing)?, *self.request);
        let events = events.are(layout.records(&first).map(|(_, record)| record)).then_some(events);
        let (mut survey, mut members) = (InferredFile::default(), SeenFields::default());
        let work = |block: Block| {
            let (mut common, mut members, mut count) = (Common::new(&block), SeenFields::default(), 0);
            let (mut reader, mut unchanged) = (events.map(debezium::EventReader::new), Vec::new());
            for (line, record) in layout.records(&block) {
                let rows = match debezium::rows(&mut reader, record) {
                    Err(parse_error) if parse_error.is_fatal => return Err(parse_error.at(line, "").into()),
                    rows => rows.map_err(|parse_error| common.refuse(parse_error.at(line, ""))),
                };
                for mut row in rows.unwrap_or_default() {
                    match members.see(row.pairs(), 0, &mut count) {
                        Ok(()) if row.is_truncate => common.has_truncate = true,
                        Ok(()) => common.has_rows = true,
                        Err(Unseen::Flawed(parse_error)) => common.refuse(parse_error.at(line, "")),
                        Err(Unseen::PastLimit(error)) => return Err(error.at(format_args!("line {line}"))),
                    }
                    epoch_column.into_iter().for_each(|name| common.see_epoch(name, row.get(name), line));
                    add_new(&mut unchanged, std::mem::take(&mut row.unchanged));
                }
            }
            let (declared, tables) = reader.map(|reader| (reader.declared, reader.tables)).unwrap_or_default();
            declared.iter().try_for_each(check_limits)?;
            declared.iter().flatten().for_each(|field| members.declare(field));
            Ok((common, members, unchanged, tables))
        };
        text.each_block(framing, work, |(common, later, unchanged, tables), position| {
            self.take(&mut survey, common, position)?;
            add_new(&mut survey.unchanged, unchanged);
            add_new(&mut survey.source_tables, tables);
            survey.source_tables.truncate(2);
            members.add(&later)
        })?;
        let (format, columns) = (FileFormat::Json(layout, events.cloned()), InferredColumns::Json(members));
        Ok(InferredFile { format, columns, is_of_events: events.is_some(), ..survey })
    }
}

fn add_new(all: &mut Vec<String>, names: Vec<String>) {
    names.into_iter().for_each(|name| all.extend((!all.contains(&name)).then_some(name)));
}
