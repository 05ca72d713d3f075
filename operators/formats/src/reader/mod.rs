//! The second pass over a file, which reads its rows as batches of the planned types, and its bad records.

mod csv;
mod json;
mod parquet;
mod table_rules;
mod target_column;

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, StringArray};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_core::row::wire;
use encoding_rs::Encoding;
use serde::{Deserialize, Serialize};

use crate::added_columns::{AddedColumn, SEQUENCE_TYPE};
use crate::blocks::{self, Block, Extent, FileContent, Framing};
use crate::conventions::Conventions;
use crate::debezium::{EventOptions, flattened};
use crate::inference::{FileFormat, InferredFile};
use crate::locale_format::LocaleFormat;
use crate::messages::{Messages, RecordPart};
use crate::options::FileOptions;
use crate::parse_error::{ParseError, damaged};
use crate::rows::FileRows;
use crate::{NA, NULL_MARK};

pub use table_rules::TableRules;
pub use target_column::{ErrorReporter, TargetColumn};

/// The most values in a batch of JSON. The block size is no bound, because records may leave most columns out.
const BATCH_VALUES: usize = 2 << 20;

/// Ends the name of a text column. A table's columns cannot have such a name.
const TEXT_SUFFIX: &str = "\0text";

/// The name of the column that has the file's text for each number of the column `name`.
pub fn text_column(name: &str) -> String {
    format!("{name}{TEXT_SUFFIX}")
}

pub fn is_text_column(name: &str) -> bool {
    name.ends_with(TEXT_SUFFIX)
}

/// A target column, with its position and format in a CSV file.
#[derive(Clone, Serialize, Deserialize)]
struct BoundColumn {
    column: TargetColumn,
    at: usize,
    locale: Option<LocaleFormat>,
    /// The unquoted texts that mean null, besides the empty field.
    nulls: Vec<String>,
    /// Whether it gives the numbers' texts, with a decimal point and no digit groups.
    as_text: bool,
}

/// Reads one file's rows with the planned columns.
#[derive(Clone, Serialize, Deserialize)]
pub struct InputReader {
    format: FileFormat,
    /// The name of the text's encoding, unless it is plain UTF-8.
    encoding: Option<String>,
    /// The schema of the file's own columns, all nullable.
    #[serde(with = "wire::schema")]
    own: SchemaRef,
    /// The schema of the batches: the file's own columns without any marker, and then the added ones.
    #[serde(with = "wire::schema")]
    schema: SchemaRef,
    columns: Vec<BoundColumn>,
    added: Vec<AddedColumn>,
    events: EventOptions,
    /// Whether the rows are flattened change events that the event reader does not see.
    is_flattened: bool,
    /// Whether the rows are upserts in which nothing fills Debezium's placeholders in.
    refuses_placeholders: bool,
    /// Whether bad records are returned with the rows, instead of failing the read.
    pub rejects: bool,
    /// The names and texts of the values that come from folders.
    folder_texts: Vec<(String, Option<String>)>,
    /// Which of how many ranges of a Parquet file's row groups is read.
    part: (usize, usize),
    /// The rules of the table that the rows go straight into. They do not travel to other processes, whose sink then
    /// finds a violation without its line.
    #[serde(skip)]
    pub rules: Option<Arc<dyn TableRules>>,
    /// The records that the file holds, if it is a part of a topic.
    #[serde(skip)]
    pub messages: Option<Arc<Messages>>,
}

impl InputReader {
    /// `columns` must be exactly the file's own columns, but for a `marker` of deletes, which the rows will not have.
    pub fn new(
        inferred: &mut InferredFile,
        mut columns: Vec<TargetColumn>,
        marker: Option<TargetColumn>,
        options: &FileOptions,
        events: &EventOptions,
        conventions: &mut Conventions,
    ) -> Self {
        let of_csv = inferred.csv_columns();
        let schema_of = |columns: &[TargetColumn]| {
            let fields = columns.iter().map(|column| Field::new(&column.name, column.data_type.clone(), true));
            Arc::new(Schema::new(fields.collect::<Fields>()))
        };
        let schema = schema_of(&columns);
        columns.extend(marker);
        let own = schema_of(&columns);
        let places: HashMap<_, _> = of_csv.iter().enumerate().map(|(at, own)| (own.name.to_lowercase(), at)).collect();
        let has_na = |column: &TargetColumn| {
            !column.is_key && places.get(&column.name.to_lowercase()).is_some_and(|at| of_csv[*at].has_na)
        };
        let is_among_values = columns.iter().any(|column| column.data_type != DataType::Utf8 && has_na(column));
        let mut with_na = Vec::new();
        let place = |mut column: TargetColumn| {
            let (at, is_text) = (places.get(&column.name.to_lowercase()).copied(), column.data_type == DataType::Utf8);
            column.exact &= column.data_type == DataType::Float32
                || at.is_none_or(|at| !of_csv[at].candidates.is_kept_by(&column.data_type));
            let mut nulls = vec![options.null.clone().unwrap_or(NULL_MARK.into())];
            let name = column.name.to_lowercase();
            if has_na(&column) && (!is_text || *conventions.na_is_null.entry(name).or_insert(is_among_values)) {
                nulls.push(NA.into());
                with_na.push(column.name.clone());
            }
            BoundColumn {
                column,
                at: at.unwrap_or(0),
                locale: at.and_then(|at| of_csv[at].locale).filter(|_| !is_text),
                nulls,
                as_text: false,
            }
        };
        let columns = columns.into_iter().map(place).collect();
        if !with_na.is_empty() {
            let why = if is_among_values { "since it stands among numbers or dates" } else { "as in earlier files" };
            inferred.notes.push(format!("reading {NA} as null, {why}; it is in {}", with_na.join(", ")));
        }
        let has_event_reader = matches!(inferred.format, FileFormat::Json(_, Some(_)));
        Self {
            format: inferred.format.clone(),
            encoding: inferred.encoding.map(|encoding| encoding.name().into()),
            own,
            schema,
            columns,
            added: Vec::new(),
            events: events.clone(),
            is_flattened: inferred.is_of_events && !has_event_reader,
            refuses_placeholders: events.is_upsert && !has_event_reader,
            rejects: options.rejects.is_some(),
            folder_texts: Vec::new(),
            part: (0, 1),
            rules: None,
            messages: None,
        }
    }

    /// Appends a column that has one value, from the name of a folder. `text` is `written` without any padding.
    pub fn add_folder_value(&mut self, column: &TargetColumn, text: Option<&str>, written: Option<&str>) -> Result<()> {
        let (name, mut parse_error) = (&column.name, None);
        let texts = [text.map(Into::into)].into_iter();
        let value = column.parse(texts, &column.data_type, name, &mut |_, own| parse_error = Some(own));
        if let Some(ParseError { cause, .. }) = parse_error {
            bail!(Data, "its folder gives `{name}` the value {:?}, which {cause}", text.unwrap_or_default());
        }
        // A plain integer needs no text, and a query is faster without.
        let written = written.filter(|_| !column.data_type.is_integer() || written != text);
        self.folder_texts.push((name.clone(), written.map(Into::into)));
        self.add(name, column.data_type.clone(), AddedColumn::constant(value)?);
        Ok(())
    }

    /// Appends a column that has a part of each row's record.
    pub fn add_record_part(&mut self, name: &str, part: RecordPart) {
        self.add(name, part.data_type(), AddedColumn::OfRecord(part));
    }

    /// Appends a sequence that is packed from several columns.
    pub fn add_sequence(&mut self, name: &str, parts: Vec<String>) {
        self.add(name, SEQUENCE_TYPE, AddedColumn::Sequence(parts));
    }

    /// Adds those of the `wanted` [text columns](text_column) whose numbers come from CSV, JSON records or a folder's name.
    pub fn add_text_columns(&mut self, wanted: &[String]) -> Result<()> {
        let if_wanted = |name: &str| Some(text_column(&name.to_lowercase())).filter(|name| wanted.contains(name));
        let of_file = if matches!(self.format, FileFormat::Csv(_) | FileFormat::Json(_, None)) {
            self.columns.clone()
        } else {
            Vec::new()
        };
        for (name, number) in of_file.into_iter().filter_map(|own| Some((if_wanted(&own.column.name)?, own))) {
            for schema in [&mut self.own, &mut self.schema] {
                let mut fields = schema.fields().to_vec();
                fields.insert(self.columns.len(), Arc::new(Field::new(&name, DataType::Utf8, true)));
                *schema = Arc::new(Schema::new(fields));
            }
            self.columns.push(BoundColumn { as_text: true, ..number });
        }
        for (name, text) in std::mem::take(&mut self.folder_texts) {
            if let Some(name) = if_wanted(&name) {
                self.add(&name, DataType::Utf8, AddedColumn::constant(Arc::new(StringArray::from(vec![text])))?);
            }
        }
        Ok(())
    }

    fn add(&mut self, name: &str, data_type: DataType, added: AddedColumn) {
        let fields = self.schema.fields().iter().cloned().chain([Arc::new(Field::new(name, data_type, true))]);
        self.schema = Arc::new(Schema::new(fields.collect::<Fields>()));
        self.added.push(added);
    }

    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    pub fn is_of_parquet(&self) -> bool {
        matches!(self.format, FileFormat::Parquet)
    }

    /// A reader of the `nth` of `count` ranges of a Parquet file's row groups.
    pub fn part(&self, nth: usize, count: usize) -> Self {
        Self { part: (nth, count), ..self.clone() }
    }

    /// Passes batches of rows to `deliver`, each with the number of bytes read so far. Stops if `deliver` fails.
    pub fn read(
        &self,
        file: File,
        extent: &Extent,
        deliver: &mut dyn FnMut(FileRows, u64) -> Result<()>,
    ) -> Result<()> {
        let deliver = &mut |rows: FileRows, read| deliver(self.with_added(rows, self.messages.as_deref())?, read);
        let encoding = self.encoding.as_ref().and_then(|name| Encoding::for_label(name.as_bytes()));
        match (blocks::open(&Arc::new(file), extent, encoding)?, &self.format) {
            (FileContent::Parquet(file), FileFormat::Parquet) => self.parquet(file, deliver),
            (FileContent::Text(text), FileFormat::Csv(header)) => {
                text.each_block(Framing::Csv(header.dialect), |block| self.csv(header, &block), deliver)
            }
            (FileContent::Text(text), FileFormat::Json(layout, events)) => {
                let most = BATCH_VALUES / self.own.flattened_fields().len().max(1);
                let (text, framing) = layout.frame(text, most.max(1))?;
                text.each_block(framing, |block| self.json(*layout, events.as_ref(), &block), deliver)
            }
            _ => bail!(Data, "it changed while it was being loaded; load it once it is complete"),
        }
    }

    /// Reads some records of a topic on the calling thread.
    pub fn read_messages(&self, messages: &Messages) -> Result<FileRows> {
        match &self.format {
            FileFormat::Json(layout, events)
                if messages.origins.len() * self.own.flattened_fields().len() <= 8 * BATCH_VALUES =>
            {
                self.with_added(
                    self.json(*layout, events.as_ref(), &Block::of_text(messages.text.clone()))?,
                    Some(messages),
                )
            }
            _ => bail!(Data, "the records have too many values for one batch; read them as a file"),
        }
    }

    fn with_added(&self, rows: FileRows, messages: Option<&Messages>) -> Result<FileRows> {
        self.added.iter().try_fold(rows, |rows, added| {
            let columns: Vec<_> =
                rows.batch.columns().iter().cloned().chain([added.values(&rows, messages)?]).collect();
            let schema = Arc::new(Schema::new(self.schema.fields()[..columns.len()].to_vec()));
            Ok(FileRows { batch: RecordBatch::try_new(schema, columns).map_err(damaged)?, ..rows })
        })
    }

    fn rows(&self, columns: Vec<ArrayRef>, count: usize) -> Result<FileRows> {
        let options = RecordBatchOptions::new().with_row_count(Some(count));
        let batch = RecordBatch::try_new_with_options(self.own.clone(), columns, &options);
        let mut rows = FileRows::from(batch.map_err(damaged)?);
        if self.is_flattened {
            flattened::mark_deletes(&mut rows, &self.events)?;
        }
        if self.refuses_placeholders {
            flattened::refuse_placeholders(&rows)?;
        }
        let kept = self.schema.fields().len() - self.added.len();
        if kept < self.columns.len() {
            rows.batch.remove_column(kept);
        }
        Ok(rows)
    }

    /// Moves the records with errors to `rows.bad`, or fails on the first. `records` has each row's line and text.
    fn drop_bad_records(
        &self,
        mut rows: FileRows,
        records: &[(u64, &str)],
        mut errors: BTreeMap<usize, ParseError>,
    ) -> Result<FileRows> {
        for (at, column) in self.columns.iter().map(|own| &own.column).enumerate() {
            if !column.required || rows.batch.column(at).null_count() == 0 {
                continue;
            }
            let is_needed =
                |row: usize| rows.diff(row) > 0 && rows.unchanged.binary_search_by_key(&row, |(row, _)| *row).is_err();
            for row in (0..records.len()).filter(|row| rows.batch.column(at).is_null(*row) && is_needed(*row)) {
                let cause = if column.is_key && self.events.is_of_messages {
                    "is a merge key, and has no value; give it one, or use the record's key with `source.kafka.key_column`"
                } else {
                    "has no value, as NOT NULL, sequence, epoch and diff columns must; give it one"
                };
                errors.entry(row).or_insert_with(|| ParseError::of_value(&column.name, None, cause));
            }
        }
        rows.lines = records.iter().map(|(line, _)| *line).collect();
        let records = drop_records(&mut rows, records, errors)?;
        let violations = self.violations(&rows)?;
        drop_records(&mut rows, &records, violations)?;
        rows.bad.sort_by_key(|bad| bad.line);
        match rows.bad.iter().find(|bad| !self.rejects || bad.parse_error.is_fatal) {
            Some(bad) => Err(bad.clone().into()),
            None => Ok(rows),
        }
    }
}

/// Moves the rows with errors to `rows.bad`, and returns the records that are left.
fn drop_records<'a, 'r>(
    rows: &mut FileRows,
    records: &'a [(u64, &'r str)],
    errors: BTreeMap<usize, ParseError>,
) -> Result<Cow<'a, [(u64, &'r str)]>> {
    if errors.is_empty() {
        return Ok(records.into());
    }
    let mut kept = vec![true; records.len()];
    for (row, parse_error) in errors {
        let (line, text) = records[row];
        if kept[row] || parse_error.is_fatal {
            rows.bad.push(parse_error.at(line, text));
        }
        // An update's two rows come from one record, and are dropped together.
        let pair = row.saturating_sub(1)..records.len().min(row + 2);
        for other in pair {
            if std::ptr::eq(records[other].1, text) {
                kept[other] = false;
            }
        }
    }
    *rows = rows.only(&kept)?;
    Ok(records.iter().zip(kept).filter_map(|(record, kept)| kept.then_some(*record)).collect())
}

/// Keeps a row's first error. An ordinary error in another column replaces a fatal one, because a record that is
/// rejected anyway needs no wider column.
fn keep_first_error(errors: &mut BTreeMap<usize, ParseError>, row: usize, parse_error: ParseError) {
    if errors
        .get(&row)
        .is_none_or(|first| first.is_fatal && !parse_error.is_fatal && first.column != parse_error.column)
    {
        errors.insert(row, parse_error);
    }
}

fn unsuited(cause: arrow::error::ArrowError) -> differential_deltalake_core::error::Error {
    error!(Data(cause), "its values do not suit their columns ({cause}); correct them")
}
