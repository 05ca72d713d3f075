//! Detects a CSV file's separator and header from its first lines, and refuses an ambiguous file.

use std::cmp::Reverse;

use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_core::options::spell;

use super::columns::normalized_name;
use super::table::CsvHeader;
use super::{CsvField, CsvRecord, Dialect, Quoting};
use crate::inference::InferenceRequest;
use crate::inference::locale_evidence::LocaleEvidence;
use crate::parse_error::IncompleteFile;
use crate::parse_error::shortened;
use crate::{MAX_COLUMNS, NA, NULL_MARK};

const SEPARATORS: [u8; 5] = [b',', b';', b'\t', b'|', 1];

/// How many records are sampled.
const SAMPLE_ROWS: usize = 200;

/// Detects the byte that ends a text's lines.
pub fn newline(start: &[u8]) -> u8 {
    let after = start.iter().skip_while(|byte| !b"\r\n".contains(byte)).find(|byte| **byte != b'\r');
    if after.is_some_and(|byte| *byte != b'\n') { b'\r' } else { b'\n' }
}

struct SampleRow<'a> {
    record: CsvRecord<'a>,
    fields: Vec<CsvField<'a>>,
    /// Whether an empty row comes before it.
    after_gap: bool,
}

impl SampleRow<'_> {
    fn filled(&self) -> usize {
        self.fields.iter().filter(|field| !field.is_blank()).count()
    }

    /// Whether the row has text only at its left, as when a spreadsheet saves a title above rows with `usual` values.
    fn is_caption(&self, usual: usize) -> bool {
        let filled = self.filled();
        filled < usual && 2 * filled <= self.fields.len() && self.fields[filled..].iter().all(CsvField::is_blank)
    }

    fn has_value(&self) -> bool {
        self.fields.iter().any(|field| !field.quoted && (field.raw == NA || is_value(field)))
    }

    fn is_comment(&self) -> bool {
        self.record.text.starts_with("# ") || self.record.text.starts_with("sep=")
    }

    fn begins_with_value(&self) -> bool {
        !self.fields[0].quoted && is_value(&self.fields[0])
    }
}

fn is_value(field: &CsvField) -> bool {
    crate::is_value(field.raw)
}

fn is_year(field: &&CsvField) -> bool {
    field.raw.parse().is_ok_and(|year: u16| (1900..=2100).contains(&year))
}

fn is_date(field: &CsvField) -> bool {
    let mut evidence = LocaleEvidence::default();
    evidence.observe(field.raw, 0, None);
    [0, 1].iter().any(|variant| evidence.candidates(*variant).data_type().is_temporal())
}

/// A file's first rows, parsed with one candidate separator.
struct DialectSample<'a> {
    dialect: Dialect,
    rows: Vec<SampleRow<'a>>,
    /// The most common number of fields above 1, and how many rows have it.
    width: usize,
    fitting: usize,
}

impl<'a> DialectSample<'a> {
    fn new(text: &'a str, dialect: Dialect, first_line: u64) -> Self {
        let (mut records, mut rows, mut after_gap) = (dialect.records(text, 1), Vec::new(), false);
        let mut fields = Vec::new();
        while let Some(record) = records.next(&mut fields).filter(|_| rows.len() < SAMPLE_ROWS) {
            let (fields, is_empty) =
                (std::mem::take(&mut fields), record.text.trim_matches([' ', '\t', ',', ';']).is_empty());
            if !is_empty && record.line >= first_line && !fields.iter().all(CsvField::is_blank) {
                rows.push(SampleRow { record, fields, after_gap });
            }
            after_gap = is_empty;
        }
        let widths = || rows.iter().filter(|row| row.record.quoting == Quoting::Sound).map(|row| row.record.width);
        let counted =
            widths().filter(|width| *width > 1).map(|width| (width, widths().filter(|w| *w == width).count()));
        let (width, fitting) = counted.min_by_key(|(_, count)| Reverse(*count)).unwrap_or((1, 0));
        Self { dialect, rows, width, fitting }
    }

    /// The first row before `end` that may be data, in a file with no header.
    fn first_row(&self, end: usize) -> Option<usize> {
        let is_row = |row: &SampleRow| {
            !row.record.text.starts_with("sep=") && (!row.is_comment() || row.record.width == self.width)
        };
        self.rows[..end].iter().position(is_row)
    }

    /// Returns the index of the header row.
    fn header(&self) -> Result<usize> {
        let fits = |row: &SampleRow| row.record.width == self.width;
        let mut filled: Vec<_> = self.rows.iter().filter(|row| fits(row)).map(SampleRow::filled).collect();
        filled.sort();
        let usual = filled.get(filled.len() / 2).copied().unwrap_or(0);
        let first = self.rows.iter().position(|row| !row.record.text.starts_with("sep=")).unwrap_or(0);
        let found = self.rows.iter().position(|row| fits(row) && !row.is_caption(usual) && !row.is_comment());
        let Some(at) = found.filter(|at| *at > first && !self.rows[*at].begins_with_value()) else { return Ok(first) };
        let (above, header, below) = (&self.rows[first..at], &self.rows[at], &self.rows[at + 1..]);
        let heads_values =
            |column: usize| below.iter().filter(|row| fits(row)).filter_map(|row| row.fields.get(column)).any(is_value);
        let is_title = |row: &SampleRow| if fits(row) { row.is_caption(usual) } else { row.is_comment() };
        let is_set_off = header.after_gap || above.iter().all(is_title);
        if header.has_value() && !is_set_off {
            return Ok(first);
        } else if header.has_value() || !(is_set_off || (0..header.fields.len()).any(heads_values)) {
            let (first, line) = (above[0].record.line, header.record.line);
            let remedy = spell(&format!(
                "give `file.header_line = {first}` or `file.header_line = {line}`, or `file.no_header` if it has none, \
                 or `file.separator` if it has one column"
            ));
            bail!(Data, "either line {first} or line {line} may be the header; {remedy}");
        }
        Ok(at)
    }

    /// Finds a field of row `at` that looks like the values below it, and so may not be a column name. A year or a date
    /// above other numbers does not count, because such headers are common.
    fn value_among_names(&self, at: usize) -> Option<&str> {
        let row = &self.rows[at];
        let is_row = |other: &&SampleRow| {
            let first = other.fields[0].raw.trim_matches(['\u{feff}', '"']);
            other.fields.len() == row.fields.len() && (first != row.fields[0].raw || other.has_value())
        };
        let rows: Vec<_> = self.rows[at + 1..].iter().filter(is_row).collect();
        let below = |column: usize| rows.iter().map(move |row| &row.fields[column]).filter(|own| !own.is_blank());
        let is_name =
            |(column, field): (usize, &CsvField)| !is_value(field) && !field.is_blank() && below(column).any(is_value);
        let has_name = row.fields.iter().enumerate().any(is_name);
        let is_like_row = |(column, field): &(usize, &CsvField)| {
            let others: Vec<_> = below(*column).collect();
            if !field.quoted && [NA, NULL_MARK].contains(&field.raw) {
                return field.raw == NULL_MARK
                    || (others.iter().any(|other| is_value(other))
                        && row.fields.iter().enumerate().filter(|own| is_name(*own)).count() == 1);
            } else if !is_value(field) {
                return !has_name
                    && row.fields.len() > 1
                    && field.raw.len() > 1
                    && !field.quoted
                    && others.contains(field);
            } else if field.quoted && (others.is_empty() || others.iter().any(|other| !other.quoted)) {
                return false;
            }
            let is_alike = |other: &&CsvField| is_value(other) && is_date(other) == is_date(field);
            if *column == 0 && !field.quoted {
                true
            } else if is_year(field) {
                !others.is_empty() && others.iter().all(is_year)
            } else {
                others.is_empty() || others.iter().any(is_alike)
            }
        };
        row.fields.iter().enumerate().find(is_like_row).map(|(_, field)| field.raw)
    }

    /// Returns the column names for a file that has no header, or `None` if row `at` is the header.
    fn missing_header(&self, at: usize, request: &InferenceRequest) -> Result<Option<Vec<String>>> {
        let (SampleRow { record, fields, .. }, options) = (&self.rows[at], request.options);
        let fitting = request.layouts.iter().find(|names| names.len() == fields.len());
        let known: std::collections::HashSet<_> =
            request.layouts.iter().flatten().map(|name| normalized_name(name)).collect();
        let named = fields.iter().filter(|field| known.contains(&normalized_name(field.raw))).count();
        let lacked_before = request.conventions.no_header && 2 * named <= fields.len();
        let line = record.line;
        let ambiguity = match self.value_among_names(at) {
            _ if options.no_header => {
                let numbered = || (0..fields.len()).map(|at| format!("_c{at}")).collect();
                return Ok(Some(fitting.cloned().unwrap_or_else(numbered)));
            }
            _ if options.header_line.is_some() => return Ok(None),
            _ if fitting.is_some()
                && (lacked_before
                    || (named == 0
                        && self.rows[at].fields.iter().any(|own| is_value(own) || own.raw == NULL_MARK))) =>
            {
                return Ok(fitting.cloned());
            }
            _ if named > 0 && !self.rows[at].begins_with_value() || 2 * named > fields.len() => return Ok(None),
            Some(value) => format!("{:?} looks like the values below it", shortened(value)),
            None if fitting.is_some() && named == 0 && request.adds_columns => "it has none of the known names".into(),
            None => return Ok(None),
        };
        let remedy =
            format!("give `file.no_header` if it is a row, or `file.header_line = {line}` if it names the columns");
        bail!(Data, "line {line} may be a row or the header, since {ambiguity}; {}", spell(&remedy))
    }
}

/// Picks the sample in which the most rows have the same width, and among those the widest.
fn likeliest(mut samples: Vec<DialectSample>) -> Result<DialectSample> {
    let rank = |sample: &DialectSample| Reverse((sample.fitting, sample.width));
    samples.sort_by_key(rank);
    if let [first, second, ..] = &samples[..]
        && first.fitting > 0
        && rank(first) == rank(second)
    {
        let [a, b] = [first, second].map(|sample| char::from(sample.dialect.separator));
        bail!(Data, "it may be separated by {a:?} or by {b:?}; {}", spell("say which with `file.separator`"));
    }
    Ok(samples.swap_remove(0))
}

/// Detects the separator and the header in `text`, which holds a file's first lines.
pub fn header(text: &str, dialect: Dialect, request: &InferenceRequest) -> Result<CsvHeader> {
    let options = request.options;
    if text.trim_start().starts_with('<') && !options.no_header {
        bail!(
            Data,
            "it begins with what looks like XML or HTML; make it CSV under a header line, or quote the first name"
        );
    }
    let hinted = text
        .strip_prefix("sep=")
        .and_then(|rest| rest.bytes().next())
        .filter(|byte| byte.is_ascii_punctuation() && *byte != b'"');
    let given = options.separator.or(hinted);
    let sample = |separator: u8| {
        DialectSample::new(
            text,
            Dialect { separator, newline: newline(text.as_bytes()), padded: true, ..dialect },
            options.header_line.unwrap_or(0),
        )
    };
    let mut best =
        likeliest(given.as_ref().map_or(&SEPARATORS[..], std::slice::from_ref).iter().copied().map(sample).collect())?;
    if best.rows.is_empty() {
        let part = spell(if options.header_line.is_some() { " from `file.header_line` on" } else { "" });
        return Err(error!(Data, "it is empty{part}; leave it out, or give it a header line if it is CSV")
            .caused_by(IncompleteFile::default()));
    }
    // In a file of one column, a few values may hold what looks like a separator.
    let is_one_column = 2 * best.fitting < best.rows.len() && best.rows.last().is_some_and(|row| row.record.width == 1);
    let at = match options.header_line {
        Some(_) => 0,
        None if options.no_header => best.first_row(best.rows.len()).unwrap_or(0),
        None if best.fitting == 0 || is_one_column => {
            let is_header =
                |at: &usize| best.rows[*at].after_gap && !best.rows[..=*at].iter().any(SampleRow::has_value);
            let below_title = (1..best.rows.len().min(5))
                .find(is_header)
                .filter(|at| best.rows.get(at + 1).is_some_and(SampleRow::begins_with_value));
            below_title.unwrap_or(0)
        }
        None => best.header()?,
    };
    let SampleRow { record, fields, .. } = &best.rows[at];
    if record.width > MAX_COLUMNS {
        bail!(
            Data,
            "its header has {} columns, and the most is {MAX_COLUMNS}; {}",
            record.width,
            spell("check `file.separator`, or split it")
        );
    }
    let missing = best.missing_header(at, request)?;
    if record.quoting != Quoting::Sound && missing.is_none() {
        bail!(
            Data,
            "line {} has a name whose quotes do not match; {}",
            record.line,
            spell("correct the header, or give `file.quote = none`")
        );
    }
    // Without a header, a title cannot be told from a row that is too short.
    let at = if missing.is_some() { best.first_row(at).unwrap_or(at) } else { at };
    let (line, quoted) = match missing {
        Some(_) => (best.rows[at].record.line - 1, Vec::new()),
        None => (record.line, fields.iter().map(|field| field.quoted).collect()),
    };
    let names = missing.unwrap_or_else(|| fields.iter().map(|field| field.text().trim().into()).collect());
    if record.width == 1
        && given.is_none()
        && best.rows[at + 1..].iter().filter(|row| row.record.width == 2).any(SampleRow::begins_with_value)
        && best.dialect.separator == b','
    {
        // Either the values have decimal commas, or the header lacks a name.
        if options.decimal_comma != Some(true) {
            bail!(
                Data,
                "its header has one name, and its rows have commas; {}",
                spell("correct the header, or give `file.decimal = comma`")
            );
        }
        best.dialect.separator = b';';
    }
    let is_spaced = |row: &SampleRow| {
        let mut fields = Vec::new();
        Dialect { padded: false, ..best.dialect }.records(row.record.text, 1).next(&mut fields);
        fields.len() > 1 && fields[1..].iter().all(|field| field.raw.starts_with(' ') && !field.quoted)
    };
    // Rows with quotes are skipped: parsed without padding, they would be split at a quoted separator.
    let padded = is_spaced(&best.rows[at])
        && best.rows[at + 1..].iter().filter(|row| !row.record.text.contains('"')).all(is_spaced);
    let title_lines = best.rows[..at].iter().filter(|row| !row.record.text.starts_with("sep=")).count();
    Ok(CsvHeader { dialect: Dialect { padded, ..best.dialect }, line, quoted, names, title_lines })
}
