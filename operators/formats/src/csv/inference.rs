//! The survey of a CSV file, which also finds how the file quotes and escapes its values.
//!
//! Nothing declares that, so the file is read as its stream's files were. If that leaves bad records, the other dialects
//! are tried, and one is taken if it leaves none and the file bears its signs.

use differential_deltalake_core::error::{Result, bail};
use memchr::memchr;

use super::columns::{CsvColumn, loose};
use super::table::{CsvTable, Header};
use super::{CONTROLS, Dialect, Escape, dialect};
use crate::NULL_MARK;
use crate::blocks::{Block, Framing};
use crate::inference::{Common, FileFormat, InferredColumns, InferredFile, Inferrer};

/// What the values of a file say of its dialect.
#[derive(Default)]
struct Signs {
    has_bad: bool,
    /// Whether a backslash comes before a character that needs one, and whether it comes before any other.
    has_escape: bool,
    has_stray_backslash: bool,
    /// Whether an unquoted value begins and ends with a quote.
    has_enclosed: bool,
    /// The line of a record that, but for its quotes, would be several whole rows.
    swallowing: Option<u64>,
}

impl Signs {
    fn of(table: &CsvTable, block: &Block, header: &Header) -> Self {
        let (mut signs, dialect) = (Self { has_bad: !table.bad.is_empty(), ..Self::default() }, header.dialect);
        let has = |byte: u8| memchr(byte, block.text.as_bytes()).is_some();
        if has(b'\\') || (!dialect.quotes && has(b'"')) {
            let fields = (0..header.names.len()).flat_map(|at| table.column(at)).map(|cell| table.field(cell));
            for field in fields.filter(|own| own.raw != NULL_MARK && !(own.quoted && dialect.escape == Escape::Double))
            {
                signs.has_enclosed |= field.raw.len() > 1 && field.raw.starts_with('"') && field.raw.ends_with('"');
                let mut rest = field.raw.chars();
                while rest.any(|c| c == '\\') {
                    // JSON in a value has backslashes before quotes, which need none where the quotes are bare.
                    let is_needed = |c: char| {
                        (c == '"' && dialect.escape != Escape::Double)
                            || ['\\', '\n', '\r', dialect.separator.into()].contains(&c)
                            || CONTROLS.iter().any(|own| own.0 == c)
                    };
                    let is_escape = rest.next().is_some_and(is_needed);
                    signs.has_escape |= is_escape;
                    signs.has_stray_backslash |= !is_escape;
                }
            }
        }
        if dialect.quotes && may_be_unquoted(dialect) && header.names.len() > 1 && has(b'"') {
            let is_row =
                |line: &str| line.bytes().filter(|byte| *byte == dialect.separator).count() + 1 == header.names.len();
            let newline = char::from(dialect.newline);
            let swallows = |(_, text): &&(u64, &str)| text.contains(newline) && text.split(newline).all(is_row);
            signs.swallowing = table.records.iter().find(swallows).map(|(line, _)| *line);
        }
        signs
    }

    fn merge(&mut self, later: Self) {
        self.has_bad |= later.has_bad;
        self.has_escape |= later.has_escape;
        self.has_stray_backslash |= later.has_stray_backslash;
        self.has_enclosed |= later.has_enclosed;
        self.swallowing = self.swallowing.or(later.swallowing);
    }

    /// Whether a file that was read in `dialect` can be believed to be written in it.
    fn bear_out(&self, dialect: Dialect) -> bool {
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

struct DialectAttempt {
    survey: InferredFile,
    dialect: Dialect,
    signs: Signs,
}

impl Inferrer<'_> {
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
            best.signs.has_bad |= best.signs.has_stray_backslash;
        }
        for other in others.map(given) {
            if self.needs_encoding.get() || best.as_ref().is_ok_and(|best| !best.signs.has_bad) {
                break;
            } else if !tried.contains(&other) {
                tried.push(other);
                best = self.attempt(other).ok().filter(|own| own.signs.bear_out(own.dialect)).map_or(best, Ok);
            }
        }
        let mut best = best?;
        let has_null_mark = best.survey.csv_columns().iter().any(|column| column.has_null_mark);
        let escaped = Dialect { escape: Escape::Backslash, ..best.dialect };
        let is_told = options.escape.or(stored.get(&escaped.separator.into()).and_then(|own| own.escape)).is_some();
        if !is_told && best.dialect != escaped && !best.signs.has_stray_backslash {
            // Databases write `\N` for null between tabs, and escape line ends and backslashes.
            if has_null_mark && may_be_unquoted(escaped) {
                best = self.attempt(escaped).ok().filter(|own| !own.signs.has_bad).unwrap_or(best);
            } else if (has_null_mark || escaped.separator == b'\t')
                && best.signs.has_escape
                && best.dialect.escape == Escape::Double
            {
                bail!(
                    Data,
                    "its backslashes may be ordinary characters, or escapes such as `\\n` for a line end; give `--escape double` \
                     to keep them, or `--escape backslash`"
                );
            }
        }
        let DialectAttempt { mut survey, dialect, signs } = best;
        if options.quotes.is_none() {
            const FLAGS: &str = "give `--quote none` if quotes are ordinary characters, or else `--quote double`";
            let is_odd = |own: &&CsvColumn| has_null_mark && may_be_unquoted(dialect) && own.has_needless_quotes;
            if let Some(line) = signs.swallowing {
                bail!(Data, "line {line} may be one row with line ends in a quoted value, or several rows; {FLAGS}");
            } else if let Some(CsvColumn { name, .. }) = survey.csv_columns().iter().find(is_odd) {
                bail!(
                    Data,
                    "some values of `{name}` are in quotes, which a database's export would mean as text; {FLAGS}"
                );
            }
            survey.notes.extend((!dialect.quotes).then(|| "its quotes are read as ordinary characters".into()));
        }
        if options.escape.is_none() && dialect.escape != Escape::Double {
            survey.notes.push("its backslashes are read as escapes".into());
        }
        Ok(survey)
    }

    fn header(&self, dialect: Dialect) -> Result<(crate::blocks::Text, Header)> {
        let mut text = self.text()?;
        let lines = Framing::At(dialect::newline(text.start()), usize::MAX);
        dialect::header(&text.peek(lines)?.text, dialect, self.request).map(|header| (text, header))
    }

    fn attempt(&self, dialect: Dialect) -> Result<DialectAttempt> {
        let ((text, header), options) = (self.header(dialect)?, self.request.options);
        let place = |name| header.names.iter().position(|own| loose(own) == loose(name));
        let epoch_at = self.request.epoch_column.and_then(place);
        let mut columns: Vec<_> = header.names.iter().map(|name| CsvColumn::named(name)).collect();
        let (mut survey, mut signs, mut left_out) = (InferredFile::default(), Signs::default(), 0);
        let work = |block: Block| {
            let (table, mut common) = (header.table(&block)?, Common::new(&block));
            (common.bad, common.has_rows) = (table.bad.first().cloned(), !table.records.is_empty());
            if let Some(at) = epoch_at {
                for (cell, (line, _)) in table.column(at).zip(&table.records) {
                    common.see_epoch(&header.names[at], Some(table.field(cell).raw), *line);
                }
            }
            let column = |at| CsvColumn::of(&table, at, header.dialect.separator, options);
            let columns: Vec<_> = (0..header.names.len()).map(column).collect();
            Ok((common, columns, table.left_out, Signs::of(&table, &block, &header)))
        };
        text.each_block(Framing::Csv(header.dialect), work, |(common, later, empty, seen), position| {
            columns.iter_mut().zip(later).for_each(|(column, later)| column.merge(later));
            signs.merge(seen);
            left_out += empty;
            self.take(&mut survey, common, position)
        })?;
        // As Spark names them. One that is empty throughout is no column.
        for (at, column) in columns.iter_mut().enumerate().filter(|(_, own)| own.name.is_empty() && own.is_used()) {
            column.name = format!("_c{at}");
        }
        if header.quoted.is_empty() && !options.no_header {
            survey.notes.push(format!("it has no header, and its columns are read as {}", header.names.join(", ")));
        } else if header.quoted.is_empty() && header.title_lines > 0 {
            survey.notes.push(format!("the comments above line {} are left out", header.line + 1));
        } else if header.title_lines > 0 {
            survey.notes.push(format!("its header is on line {}, and the text above is left out", header.line));
        }
        if left_out > 0 {
            survey.notes.push(format!("rows that are empty or repeat the header are left out: {left_out}"));
        }
        let dialect = header.dialect;
        Ok(DialectAttempt {
            survey: InferredFile { format: FileFormat::Csv(header), columns: InferredColumns::Csv(columns), ..survey },
            dialect,
            signs,
        })
    }
}
