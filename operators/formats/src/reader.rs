//! The second reading of a file: its rows as batches of the planned types, and its bad records.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, BinaryArray, Int64Array, RecordBatch, RecordBatchOptions};
use arrow::datatypes::{DataType, Field, Fields, Schema, SchemaRef};
use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_core::row::conform::Conformer;
use differential_deltalake_core::row::schema::{ByName, same_name, type_name};
use differential_deltalake_core::row::text::{self, Unfit};
use encoding_rs::Encoding;

use crate::added_columns::Added;
use crate::blocks::{self, Block, Content, Extent, Framing};
use crate::conventions::Conventions;
use crate::csv::Escape;
use crate::csv::table::{CsvTable, Header};
use crate::debezium::{self, EventOptions, flattened};
use crate::inference::text_type::Guess;
use crate::inference::{FileFormat, InferredFile, open_parquet};
use crate::json::columns::{Converter, MemberRouter};
use crate::locale_format::LocaleFormat;
use crate::options::FileOptions;
use crate::parse_error::{ParseError, damaged};
use crate::rows::FileRows;
use crate::{NA, NULL_MARK, json};

/// The most values in a batch of JSON, whose records may leave most columns out.
const BATCH_VALUES: usize = 2 << 20;

/// Hears of a row's flaw.
pub type ErrorReporter<'a> = &'a mut dyn FnMut(usize, ParseError);

/// What a column's values must be.
#[derive(Clone, Debug)]
pub struct TargetColumn {
    pub name: String,
    pub data_type: DataType,
    /// Whether an inserted row must have a value.
    pub required: bool,
    /// Whether the table has a default for it, so that a record which leaves it out does not mean null.
    pub has_default: bool,
    /// Whether a value that the type would not keep as it is written is refused.
    pub exact: bool,
    pub is_key: bool,
    /// Whether its type was taken from earlier input, so that a number beyond it is no bad record.
    pub is_inferred: bool,
    pub truncate_timestamps: bool,
}

impl TargetColumn {
    /// Parses text for the column, or for the part of it at `path`. A bad value is reported, and is null.
    pub fn parse<'a>(
        &self,
        texts: impl Iterator<Item = Option<Cow<'a, str>>>,
        target: &DataType,
        path: &str,
        report: ErrorReporter,
    ) -> ArrayRef {
        if *target == DataType::Utf8 {
            return text::parse_each(texts, target, false, &mut |_, _, _| {});
        }
        // In a key, `1.0` and `-0` are other texts than `1` and `0`.
        let is_strict = self.is_key && self.is_inferred && target.is_integer();
        let (mut inexact, checks, is_integer) =
            (Vec::new(), self.exact || is_strict, target.is_integer() && !is_strict);
        let texts = texts.enumerate().map(|(row, text)| {
            let mut text = text?;
            // Programs that have no null for integers write 12.0.
            if is_integer
                && let Some((whole, _)) = text.split_once('.').filter(|(_, rest)| rest.bytes().all(|byte| byte == b'0'))
            {
                text = whole.to_owned().into();
            }
            if checks {
                inexact.extend(
                    (!Guess::of(&text).is_kept_by(target)
                        || (is_strict && text == "-0")
                        || (*target == DataType::Float32 && !fits_float(&text)))
                    .then(|| (row, text.to_string())),
                );
            }
            Some(text)
        });
        let type_ = type_name(target);
        let parsed = text::parse_each(texts, target, self.truncate_timestamps, &mut |row, text, unfit| {
            if let Some(parse_error) = self.outgrown(text, target, path) {
                return report(row, parse_error);
            }
            let cause = match unfit {
                Unfit::TooFine => "is finer than Delta's microseconds; give `--set truncate_timestamps=true`".into(),
                Unfit::Invalid => {
                    format!("is not a {type_}; correct it, name it with `--null`, or set it aside with `--rejects`")
                }
            };
            report(row, ParseError::of_value(path, Some(text), cause));
        });
        for (row, text) in inexact {
            let widening = if self.is_inferred && target.is_integer() {
                format!("give `--widen {}`", self.name)
            } else {
                "correct it".into()
            };
            let cause = format!(
                "would not be stored as it is written in a {type_}; {widening}, or accept that by naming the column in `--set schema=…`"
            );
            let outgrown = self.outgrown(&text, target, path).filter(|_| self.is_key);
            report(row, outgrown.unwrap_or(ParseError::of_value(path, Some(&text), cause)));
        }
        parsed
    }

    /// The flaw of a sound value that only a wider type than the inferred one can hold.
    fn outgrown(&self, text: &str, target: &DataType, path: &str) -> Option<ParseError> {
        let is_number = text::float::<f64>(text).is_some_and(f64::is_finite);
        let is_whole = target.is_integer() || matches!(target, DataType::Decimal128(..));
        (self.is_inferred && is_whole && (is_number || (self.is_key && text == NA))).then(|| {
            let (type_, name) = (type_name(target), &self.name);
            let flag =
                if name.chars().all(|c| c.is_alphanumeric() || c == '_') { name.clone() } else { format!("'{name}'") };
            let cause = format!(
                "is not a {type_}, which is the type that earlier values gave the column; give `--widen {flag}`"
            );
            let is_same_key = self.is_key && text::float::<f64>(text).is_some_and(|number| number.fract() == 0.0);
            let other = format!(" to make it another key, or `--set 'schema={name} {type_}'` if it is that number");
            ParseError::of_value(path, Some(text), if is_same_key { cause + &other } else { cause }).fatal()
        })
    }
}

/// Whether a number is a float's shortest spelling, or its exact value.
fn fits_float(text: &str) -> bool {
    let (Ok(float), Ok(double)) = (text.parse::<f32>(), text.parse::<f64>()) else { return true };
    float.is_nan() || f64::from(float) == double || float.to_string().parse() == Ok(double)
}

/// A column, and how a CSV file has it.
#[derive(Clone)]
struct Placed {
    column: TargetColumn,
    at: usize,
    spelling: Option<LocaleFormat>,
    /// The bare texts that are null, beside the empty field.
    nulls: Vec<String>,
}

/// How to read one file's rows.
#[derive(Clone)]
pub struct Reading {
    format: FileFormat,
    encoding: Option<&'static Encoding>,
    /// That of the file's own columns, all nullable.
    own: SchemaRef,
    /// The batches' schema, which has the added columns after those.
    schema: SchemaRef,
    columns: Vec<Placed>,
    added: Vec<Added>,
    /// How to apply its rows, if they are flattened change events that the reader of envelopes does not see.
    flattened: Option<EventOptions>,
    /// Whether bad records are handed over, and are no error.
    pub rejects: bool,
}

impl Reading {
    /// The file has just these columns.
    pub fn new(
        survey: &mut InferredFile,
        columns: Vec<TargetColumn>,
        options: &FileOptions,
        events: &EventOptions,
        conventions: &mut Conventions,
    ) -> Self {
        let of_csv = survey.csv_columns();
        let fields = columns.iter().map(|column| Field::new(&column.name, column.data_type.clone(), true));
        let schema = Arc::new(Schema::new(fields.collect::<Fields>()));
        let places: HashMap<_, _> = of_csv.iter().enumerate().map(|(at, own)| (own.name.to_lowercase(), at)).collect();
        let has_na = |column: &TargetColumn| {
            !column.is_key && places.get(&column.name.to_lowercase()).is_some_and(|at| of_csv[*at].has_na)
        };
        let is_among_values = columns.iter().any(|column| column.data_type != DataType::Utf8 && has_na(column));
        let mut with_na = Vec::new();
        let place = |mut column: TargetColumn| {
            let (at, is_text) = (places.get(&column.name.to_lowercase()).copied(), column.data_type == DataType::Utf8);
            column.exact &= column.data_type == DataType::Float32
                || at.is_none_or(|at| !of_csv[at].guess.is_kept_by(&column.data_type));
            let mut nulls = vec![options.null.clone().unwrap_or(NULL_MARK.into())];
            let name = column.name.to_lowercase();
            if has_na(&column) && (!is_text || *conventions.na_is_null.entry(name).or_insert(is_among_values)) {
                nulls.push(NA.into());
                with_na.push(column.name.clone());
            }
            Placed {
                column,
                at: at.unwrap_or(0),
                spelling: at.and_then(|at| of_csv[at].spelling).filter(|_| !is_text),
                nulls,
            }
        };
        let columns = columns.into_iter().map(place).collect();
        if !with_na.is_empty() {
            let why = if is_among_values { "since it stands among numbers or dates" } else { "as in earlier files" };
            survey.notes.push(format!("reading {NA} as null, {why}; it is in {}", with_na.join(", ")));
        }
        let is_flattened = survey.is_of_events && !matches!(survey.format, FileFormat::Json(_, Some(_)));
        Self {
            format: survey.format.clone(),
            encoding: survey.encoding,
            own: schema.clone(),
            schema,
            columns,
            added: Vec::new(),
            flattened: is_flattened.then(|| events.clone()),
            rejects: options.rejects.is_some(),
        }
    }

    /// Gives every row one more column, after its others.
    pub fn add(&mut self, name: &str, data_type: DataType, added: Added) {
        let fields = self.schema.fields().iter().cloned().chain([Arc::new(Field::new(name, data_type, true))]);
        self.schema = Arc::new(Schema::new(fields.collect::<Fields>()));
        self.added.push(added);
    }

    pub fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    /// Hands over rows, with how many of the file's bytes are read, until `deliver` fails.
    pub fn read(
        &self,
        file: File,
        extent: &Extent,
        deliver: &mut dyn FnMut(FileRows, u64) -> Result<()>,
    ) -> Result<()> {
        let deliver = &mut |rows, read| deliver(self.with_added(rows)?, read);
        match (blocks::open(&Arc::new(file), extent, self.encoding)?, &self.format) {
            (Content::Parquet(file), FileFormat::Parquet) => self.parquet(file, deliver),
            (Content::Text(text), FileFormat::Csv(header)) => {
                text.each_block(Framing::Csv(header.dialect), |block| self.csv(header, &block), deliver)
            }
            (Content::Text(text), FileFormat::Json(layout, events)) => {
                let most = BATCH_VALUES / self.own.flattened_fields().len().max(1);
                let (text, framing) = layout.frame(text, most.max(1))?;
                text.each_block(framing, |block| self.json(*layout, events.as_ref(), &block), deliver)
            }
            _ => bail!(Data, "it changed while it was being loaded; load it once it is complete"),
        }
    }

    fn with_added(&self, mut rows: FileRows) -> Result<FileRows> {
        for added in &self.added {
            let columns: Vec<_> = rows.batch.columns().iter().cloned().chain([added.values(&rows.batch)?]).collect();
            let schema = Arc::new(Schema::new(self.schema.fields()[..columns.len()].to_vec()));
            rows.batch = RecordBatch::try_new(schema, columns).map_err(|cause| damaged(&cause))?;
        }
        Ok(rows)
    }

    fn parquet(&self, file: File, deliver: &mut dyn FnMut(FileRows, u64) -> Result<()>) -> Result<()> {
        let size = file.metadata().map_or(0, |metadata| metadata.len());
        let (reader, decoding) = open_parquet(file)?;
        let in_file = ByName::new(reader.schema().fields());
        let find = |Placed { column, .. }: &Placed| {
            let missing = || error!(Data, "it no longer has the column `{}`; load it once it is complete", column.name);
            in_file.position(&column.name).ok_or_else(missing)
        };
        let order = self.columns.iter().map(find).collect::<Result<Vec<_>>>()?;
        let (all, mut done) = (reader.metadata().file_metadata().num_rows().max(1) as f64, 0);
        for batch in reader.build().map_err(|cause| damaged(&cause))? {
            for batch in batch.and_then(|batch| decoding.finish(batch, false)).map_err(|cause| damaged(&cause))? {
                let columns = self.columns.iter().zip(&order).map(|(Placed { column, .. }, at)| {
                    Conformer { column: &column.name, truncate: column.truncate_timestamps }
                        .conform(batch.column(*at), &column.data_type)
                });
                let columns = columns
                    .collect::<Result<_>>()
                    .map_err(|error| error.at(format_args!("rows {} to {}", done + 1, done + batch.num_rows())))?;
                done += batch.num_rows();
                deliver(self.rows(columns, batch.num_rows())?, (size as f64 * done as f64 / all) as u64)?;
            }
        }
        Ok(())
    }

    fn rows(&self, columns: Vec<ArrayRef>, count: usize) -> Result<FileRows> {
        let options = RecordBatchOptions::new().with_row_count(Some(count));
        let batch = RecordBatch::try_new_with_options(self.own.clone(), columns, &options);
        let mut rows = FileRows::from(batch.map_err(|cause| damaged(&cause))?);
        self.flattened.iter().try_for_each(|events| flattened::mark_deletes(&mut rows, events))?;
        Ok(rows)
    }

    fn csv(&self, header: &Header, block: &Block) -> Result<FileRows> {
        let (table, mut flaws) = (header.table(block)?, BTreeMap::new());
        let columns = self.columns.iter().map(|Placed { column, at, spelling, nulls }| {
            let target = &column.data_type;
            if let Some(integers) = short_integers(&table, *at, target, nulls) {
                return Ok(integers);
            }
            let is_text = matches!(target, DataType::Utf8 | DataType::Binary);
            let is_strict = column.is_key && column.is_inferred && target.is_integer();
            let texts = table.column(*at).map(|cell| {
                let field = table.field(cell);
                // Databases that write backslashes have `\N` for null, and nothing for the empty string.
                let is_empty = if is_text {
                    field.raw.is_empty() && !field.quoted && header.dialect.escape != Escape::Backslash
                } else {
                    field.is_blank()
                };
                if is_empty || (!field.quoted && nulls.iter().any(|null| null == field.raw)) {
                    return None;
                }
                Some(match spelling {
                    _ if is_strict => field.raw.trim().into(),
                    // As PostgreSQL writes them.
                    _ if *target == DataType::Boolean && ["t", "f"].contains(&field.raw) => {
                        (field.raw == "t").to_string().into()
                    }
                    Some(spelling) if !target.is_nested() => spelling
                        .respell(field.raw, target)
                        .unwrap_or_else(|| format!("{} (among decimal commas)", field.raw).into()),
                    _ => field.text(),
                })
            });
            let report: ErrorReporter = &mut |row, parse_error| {
                let written = ParseError::of_value(&column.name, Some(&table.field(table.cell(row, *at)).text()), "");
                note(&mut flaws, row, ParseError { value: written.value, ..parse_error });
            };
            // `ddlake read` writes a binary in hexadecimal, and a nested value as JSON.
            match target {
                DataType::Binary => Ok(binaries(texts, &column.name, report)),
                nested if nested.is_nested() => {
                    let texts: Vec<_> = texts.collect();
                    let values: Vec<_> = texts.iter().map(Option::as_deref).collect();
                    Converter { column, is_of_events: false }
                        .convert(&values, target, &column.name, report)
                        .map_err(unsuited)
                }
                _ => Ok(column.parse(texts, target, &column.name, report)),
            }
        });
        let rows =
            FileRows { bad: table.bad.clone(), ..self.rows(columns.collect::<Result<_>>()?, table.records.len())? };
        self.sift(rows, &table.records, flaws)
    }

    fn json(&self, layout: json::JsonLayout, events: Option<&EventOptions>, block: &Block) -> Result<FileRows> {
        let (mut all, mut records, mut bad, mut reader) =
            (Vec::new(), Vec::new(), Vec::new(), events.map(debezium::EventReader::new));
        for (line, record) in layout.records(block) {
            match block.parse_error(record).map_or_else(|| debezium::rows(&mut reader, record), Err) {
                Ok(rows) => all.extend(rows),
                Err(parse_error) => bad.push(parse_error.at(line, record)),
            }
            records.resize(all.len(), (line, record));
        }
        let (fields, mut flaws) = (self.own.fields(), BTreeMap::new());
        let (mut dealer, report): (_, ErrorReporter) =
            (MemberRouter::new(fields, all.len()), &mut |row, parse_error| note(&mut flaws, row, parse_error));
        all.iter().enumerate().for_each(|(at, row)| dealer.deal(at, row.pairs(), "", report));
        for TargetColumn { name, .. } in self.columns.iter().map(|own| &own.column).filter(|column| column.has_default)
        {
            let lacks = |at: &usize| all[*at].diff > 0 && !all[*at].pairs().any(|(own, _)| same_name(own, name));
            let cause = "is left out, and this library does not fill in the table's default; give it a value, or null";
            (0..all.len()).filter(lacks).for_each(|at| report(at, ParseError::of_value(name, None, cause)));
        }
        let by_name = &ByName::new(fields);
        let columns = self.columns.iter().zip(&dealer.columns).map(|(Placed { column, .. }, values)| {
            Converter { column, is_of_events: events.is_some() }.convert(
                values,
                &column.data_type,
                &column.name,
                report,
            )
        });
        let columns = columns.collect::<Result<_, _>>().map_err(unsuited)?;
        let unchanged = all
            .iter()
            .enumerate()
            .flat_map(|(at, row)| row.unchanged.iter().filter_map(move |name| Some((at, by_name.position(name)?))));
        let rows = self.rows(columns, all.len())?;
        self.sift(
            FileRows {
                diffs: events.map(|_| all.iter().map(|row| row.diff).collect()).or(rows.diffs),
                unchanged: unchanged.collect(),
                moved: (0..all.len()).filter(|row| all[*row].is_moved).collect(),
                positions: all.iter().enumerate().filter_map(|(at, row)| Some((at, row.position?))).collect(),
                truncates: (0..all.len()).filter(|row| all[*row].is_truncate).collect(),
                bad,
                ..rows
            },
            &records,
            flaws,
        )
    }

    /// Leaves out the records that have a flaw, or refuses the first. `records` has each row's line and text.
    fn sift(
        &self,
        mut rows: FileRows,
        records: &[(u64, &str)],
        mut flaws: BTreeMap<usize, ParseError>,
    ) -> Result<FileRows> {
        for (at, column) in self.columns.iter().map(|own| &own.column).enumerate() {
            if !column.required || rows.batch.column(at).null_count() == 0 {
                continue;
            }
            let is_needed =
                |row: usize| rows.diff(row) > 0 && rows.unchanged.binary_search_by_key(&row, |(row, _)| *row).is_err();
            for row in (0..records.len()).filter(|row| rows.batch.column(at).is_null(*row) && is_needed(*row)) {
                flaws.entry(row).or_insert_with(|| {
                    ParseError::of_value(
                        &column.name,
                        None,
                        "has no value, as NOT NULL, sequence, epoch and diff columns must; give it one",
                    )
                });
            }
        }
        rows.lines = records.iter().map(|(line, _)| *line).collect();
        if !flaws.is_empty() {
            let mut kept = vec![true; records.len()];
            for (row, parse_error) in flaws {
                let (line, text) = records[row];
                rows.bad.extend((kept[row] || parse_error.is_fatal).then(|| parse_error.at(line, text)));
                // An update's two rows go together.
                let pair = row.saturating_sub(1)..records.len().min(row + 2);
                pair.filter(|other| std::ptr::eq(records[*other].1, text)).for_each(|other| kept[other] = false);
            }
            rows = rows.only(&kept)?;
        }
        rows.bad.sort_by_key(|bad| bad.line);
        match rows.bad.iter().find(|bad| !self.rejects || bad.parse_error.is_fatal) {
            Some(bad) => Err(bad.clone().into()),
            None => Ok(rows),
        }
    }
}

/// Keeps a row's first flaw. A record that is bad anyway needs no wider column.
fn note(flaws: &mut BTreeMap<usize, ParseError>, row: usize, parse_error: ParseError) {
    if flaws.get(&row).is_none_or(|first| first.is_fatal && !parse_error.is_fatal && first.column != parse_error.column)
    {
        flaws.insert(row, parse_error);
    }
}

fn unsuited(cause: arrow::error::ArrowError) -> differential_deltalake_core::error::Error {
    error!(Data, "its values do not suit their columns ({cause}); correct them")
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

/// A column of plain integers with no nulls, which is common, and is several times faster so.
fn short_integers(table: &CsvTable, at: usize, target: &DataType, nulls: &[String]) -> Option<ArrayRef> {
    if *target != DataType::Int64 || nulls.iter().any(|null| null.parse::<i64>().is_ok()) {
        return None;
    }
    let mut integers = Vec::with_capacity(table.records.len());
    for cell in table.column(at) {
        let other = || {
            Some(table.field(cell).raw).filter(|text| *text != "-0" && Guess::default().see_integer(text))?.parse().ok()
        };
        integers.push(table.short_integer(cell).map(i64::from).or_else(other)?);
    }
    Some(Arc::new(Int64Array::from(integers)))
}
