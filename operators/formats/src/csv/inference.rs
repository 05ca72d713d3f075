//! Schema inference for a CSV file, which also detects how the file quotes and escapes its values.
//!
//! No file declares its dialect, so it is first read like the stream's earlier files. If that leaves bad records, the
//! other dialects are tried. One is chosen if it leaves no bad record and the file shows evidence of it.

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::spell;
use memchr::memchr;

use super::columns::{CsvColumn, normalized_name};
use super::table::{CsvHeader, CsvTable};
use super::{CONTROLS, Dialect, Escape, dialect};
use crate::NULL_MARK;
use crate::blocks::{Block, Framing};
use crate::inference::{BlockSummary, FileFormat, InferredColumns, InferredFile, SchemaInferrer};

/// The evidence that a file's values give for or against a dialect.
#[derive(Default)]
struct DialectEvidence {
    has_bad: bool,
    /// Whether a backslash comes before a character that needs one, and whether it comes before any other.
    has_escape: bool,
    has_stray_backslash: bool,
    /// Whether an unquoted value begins and ends with a quote.
    has_enclosed: bool,
    /// The line of a multi-line record that would be several whole rows if its quotes were ordinary characters.
    ambiguous_line: Option<u64>,
}

impl DialectEvidence {
    fn of(table: &CsvTable, block: &Block, header: &CsvHeader) -> Self {
        let (mut evidence, dialect) = (Self { has_bad: !table.bad.is_empty(), ..Self::default() }, header.dialect);
        let has = |byte: u8| memchr(byte, block.text.as_bytes()).is_some();
        if has(b'\\') || (!dialect.quotes && has(b'"')) {
            let fields = (0..header.names.len()).flat_map(|at| table.column(at)).map(|cell| table.field(cell));
            for field in fields.filter(|own| own.raw != NULL_MARK && !(own.quoted && dialect.escape == Escape::Double))
            {
                evidence.has_enclosed |= field.raw.len() > 1 && field.raw.starts_with('"') && field.raw.ends_with('"');
                let mut rest = field.raw.chars();
                while rest.any(|c| c == '\\') {
                    // JSON inside a value has backslashes before quotes. They are not CSV escapes if the dialect
                    // doubles quotes.
                    let is_needed = |c: char| {
                        (c == '"' && dialect.escape != Escape::Double)
                            || ['\\', '\n', '\r', dialect.separator.into()].contains(&c)
                            || CONTROLS.iter().any(|own| own.0 == c)
                    };
                    let is_escape = rest.next().is_some_and(is_needed);
                    evidence.has_escape |= is_escape;
                    evidence.has_stray_backslash |= !is_escape;
                }
            }
        }
        if dialect.quotes && may_be_unquoted(dialect) && header.names.len() > 1 && has(b'"') {
            let is_row =
                |line: &str| line.bytes().filter(|byte| *byte == dialect.separator).count() + 1 == header.names.len();
            let newline = char::from(dialect.newline);
            let swallows = |(_, text): &&(u64, &str)| text.contains(newline) && text.split(newline).all(is_row);
            evidence.ambiguous_line = table.records.iter().find(swallows).map(|(line, _)| *line);
        }
        evidence
    }

    fn merge(&mut self, later: Self) {
        self.has_bad |= later.has_bad;
        self.has_escape |= later.has_escape;
        self.has_stray_backslash |= later.has_stray_backslash;
        self.has_enclosed |= later.has_enclosed;
        self.ambiguous_line = self.ambiguous_line.or(later.ambiguous_line);
    }

    /// Whether the evidence from reading a file in `dialect` confirms that dialect.
    fn confirms(&self, dialect: Dialect) -> bool {
        let is_quoted_so = dialect.quotes || (may_be_unquoted(dialect) && !self.has_enclosed);
        let is_escaped_so = match dialect.escape {
            Escape::Double => true,
            Escape::Spark => self.has_escape,
            Escape::Backslash => self.has_escape && !self.has_stray_backslash,
        };
        !self.has_bad && is_quoted_so && is_escaped_so
    }
}

/// Values often hold commas and semicolons, so files with those separators need quotes.
fn may_be_unquoted(dialect: Dialect) -> bool {
    !b",;".contains(&dialect.separator)
}

/// The result of reading a whole file in one dialect.
struct DialectAttempt {
    inferred: InferredFile,
    dialect: Dialect,
    evidence: DialectEvidence,
}

impl SchemaInferrer<'_> {
    pub fn csv(&self) -> Result<InferredFile> {
        let (options, stored) = (self.request.options, &self.request.conventions.by_separator);
        let given = |(quotes, escape): (bool, Escape)| Dialect {
            quotes: options.quotes.unwrap_or(quotes),
            escape: options.escape.unwrap_or(escape),
            ..Dialect::default()
        };
        let others = [
            (true, Escape::Double),
            (true, Escape::Spark),
            (true, Escape::Backslash),
            (false, Escape::Double),
            (false, Escape::Backslash),
        ];
        let usual =
            stored.iter().filter(|(_, own)| own.unquoted || own.escape.is_some()).find_map(|(separator, own)| {
                let dialect = given((!own.unquoted, own.escape.unwrap_or_default()));
                let (_, header) = self.header(dialect).ok()?;
                (char::from(header.dialect.separator) == *separator).then_some(dialect)
            });
        let mut tried = vec![usual.unwrap_or(given(others[0]))];
        let mut best = self.attempt(tried[0]);
        if let (Ok(best), None, Escape::Backslash) = (&mut best, options.escape, tried[0].escape) {
            best.evidence.has_bad |= best.evidence.has_stray_backslash;
        }
        for other in others.map(given) {
            if self.needs_encoding.get() || best.as_ref().is_ok_and(|best| !best.evidence.has_bad) {
                break;
            } else if !tried.contains(&other) {
                tried.push(other);
                best = self.attempt(other).ok().filter(|own| own.evidence.confirms(own.dialect)).map_or(best, Ok);
            }
        }
        let mut best = best?;
        let has_null_mark = best.inferred.csv_columns().iter().any(|column| column.has_null_mark);
        let escaped = Dialect { escape: Escape::Backslash, ..best.dialect };
        let is_told = options.escape.or(stored.get(&escaped.separator.into()).and_then(|own| own.escape)).is_some();
        if !is_told && best.dialect != escaped && !best.evidence.has_stray_backslash {
            // Databases write `\N` for null between tabs, and escape line ends and backslashes.
            if has_null_mark && may_be_unquoted(escaped) {
                best = self.attempt(escaped).ok().filter(|own| !own.evidence.has_bad).unwrap_or(best);
            } else if (has_null_mark || escaped.separator == b'\t')
                && best.evidence.has_escape
                && best.dialect.escape == Escape::Double
            {
                bail!(
                    Data,
                    "its backslashes may be ordinary characters, or escapes such as `\\n` for a line end; {}",
                    spell("give `file.escape = double` to keep them, or `file.escape = backslash`")
                );
            }
        }
        let DialectAttempt { mut inferred, dialect, evidence } = best;
        if options.quotes.is_none() {
            let remedy =
                spell("give `file.quote = none` if quotes are ordinary characters, or else `file.quote = double`");
            let is_odd = |own: &&CsvColumn| has_null_mark && may_be_unquoted(dialect) && own.has_needless_quotes;
            if let Some(line) = evidence.ambiguous_line {
                bail!(Data, "line {line} may be one row with line ends in a quoted value, or several rows; {remedy}");
            } else if let Some(CsvColumn { name, .. }) = inferred.csv_columns().iter().find(is_odd) {
                bail!(
                    Data,
                    "some values of `{name}` are in quotes, which a database's export would mean as text; {remedy}"
                );
            }
            if !dialect.quotes {
                inferred.notes.push("its quotes are read as ordinary characters".into());
            }
        }
        if options.escape.is_none() && dialect.escape != Escape::Double {
            inferred.notes.push("its backslashes are read as escapes".into());
        }
        Ok(inferred)
    }

    fn header(&self, dialect: Dialect) -> Result<(crate::blocks::TextStream, CsvHeader)> {
        let mut text = self.text()?;
        let lines = Framing::At(dialect::newline(text.start()), usize::MAX);
        dialect::header(&text.peek(lines)?.text, dialect, self.request).map(|header| (text, header))
    }

    fn attempt(&self, dialect: Dialect) -> Result<DialectAttempt> {
        let ((text, header), options) = (self.header(dialect)?, self.request.options);
        let place = |name| header.names.iter().position(|own| normalized_name(own) == normalized_name(name));
        let epoch_at = self.request.epoch_column.and_then(place);
        let mut columns: Vec<_> = header.names.iter().map(|name| CsvColumn::named(name)).collect();
        let (mut inferred, mut evidence, mut left_out) = (InferredFile::default(), DialectEvidence::default(), 0);
        let work = |block: Block| {
            let (table, mut summary) = (header.table(&block)?, BlockSummary::new(&block));
            (summary.bad, summary.has_rows) = (table.bad.first().cloned(), !table.records.is_empty());
            if let Some(at) = epoch_at {
                for (cell, (line, _)) in table.column(at).zip(&table.records) {
                    summary.observe_epoch(&header.names[at], Some(table.field(cell).raw), *line);
                }
            }
            let column = |at| CsvColumn::of(&table, at, header.dialect.separator, options);
            let columns: Vec<_> = (0..header.names.len()).map(column).collect();
            Ok((summary, columns, table.left_out, DialectEvidence::of(&table, &block, &header)))
        };
        text.each_block(Framing::Csv(header.dialect), work, |(summary, later, empty, later_evidence), position| {
            for (column, later) in columns.iter_mut().zip(later) {
                column.merge(later);
            }
            evidence.merge(later_evidence);
            left_out += empty;
            self.take(&mut inferred, summary, position)
        })?;
        // Unnamed columns get Spark's names. An unnamed column with no values is dropped.
        for (at, column) in columns.iter_mut().enumerate().filter(|(_, own)| own.name.is_empty() && own.is_used()) {
            column.name = format!("_c{at}");
        }
        if header.quoted.is_empty() && !options.no_header {
            inferred.notes.push(format!("it has no header, and its columns are read as {}", header.names.join(", ")));
        } else if header.quoted.is_empty() && header.title_lines > 0 {
            inferred.notes.push(format!("the comments above line {} are left out", header.line + 1));
        } else if header.title_lines > 0 {
            inferred.notes.push(format!("its header is on line {}, and the text above is left out", header.line));
        }
        if left_out > 0 {
            inferred.notes.push(format!("rows that are empty or repeat the header are left out: {left_out}"));
        }
        let dialect = header.dialect;
        Ok(DialectAttempt {
            inferred: InferredFile {
                format: FileFormat::Csv(header),
                columns: InferredColumns::Csv(columns),
                ..inferred
            },
            dialect,
            evidence,
        })
    }
}
