//! The CSV parser: dialects, records and fields.
//!
//! The `csv` crates do not report whether a field was quoted, and we need that: `""` and `"NA"` are text, while the
//! unquoted forms may be null. Those crates also ignore text after a closing quote, and cannot find where a record ends
//! without parsing it.

pub(crate) mod choose_locale;
pub(crate) mod columns;
mod dialect;
mod inference;
pub(crate) mod table;

use std::borrow::Cow;

use memchr::{memchr, memchr_iter, memchr2, memchr3, memrchr};
use serde::{Deserialize, Serialize};

use crate::MAX_COLUMNS;

/// How a value escapes a character that would otherwise end it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Escape {
    /// A quote is doubled.
    #[default]
    Double,
    /// Between quotes, a backslash comes before a quote or a backslash.
    Spark,
    /// Anywhere, a backslash comes before any such character, and `\t` or `\n` stand for a tab or a line end.
    Backslash,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dialect {
    pub separator: u8,
    /// LF, with or without a CR before it, or else CR.
    pub newline: u8,
    /// Whether spaces around fields are padding, and are trimmed.
    pub padded: bool,
    /// Whether a quote at the start of a field encloses it.
    pub quotes: bool,
    pub escape: Escape,
}

impl Default for Dialect {
    fn default() -> Self {
        Self { separator: b',', newline: b'\n', padded: false, quotes: true, escape: Escape::Double }
    }
}

impl Dialect {
    fn is_pad(self, byte: u8) -> bool {
        self.padded && byte == b' ' && self.separator != b' '
    }

    /// The end of the quoted text that begins at `at`, and whether it has escapes.
    fn closing(self, bytes: &[u8], mut at: usize) -> Option<(usize, bool)> {
        let (is_doubling, mut escaped) = (self.escape == Escape::Double, false);
        loop {
            let rest = bytes.get(at..)?;
            at += if is_doubling { memchr(b'"', rest) } else { memchr2(b'"', b'\\', rest) }?;
            if bytes[at] == b'"' && !(is_doubling && bytes.get(at + 1) == Some(&b'"')) {
                return Some((at, escaped));
            }
            (at, escaped) = (at + 2, true);
        }
    }

    /// The end of the unquoted text that begins at `at`, and whether it has escapes.
    #[inline]
    fn bare_end(self, bytes: &[u8], mut at: usize) -> (usize, bool) {
        if self.escape != Escape::Backslash {
            return (memchr2(self.separator, self.newline, &bytes[at..]).map_or(bytes.len(), |end| at + end), false);
        }
        let mut escaped = false;
        while let Some(next) = bytes.get(at..).and_then(|rest| memchr3(self.separator, self.newline, b'\\', rest)) {
            if bytes[at + next] != b'\\' {
                return (at + next, escaped);
            }
            (at, escaped) = (at + next + 2, true);
        }
        (bytes.len(), escaped)
    }

    /// The length of the whole records that `bytes` begins with.
    pub fn boundary(self, bytes: &[u8]) -> usize {
        let (mut at, mut whole) = (0, 0);
        loop {
            let special = match self.escape {
                Escape::Backslash => memchr2(b'"', b'\\', &bytes[at..]),
                _ => memchr(b'"', &bytes[at..]),
            };
            let special = special.map_or(bytes.len(), |special| at + special);
            whole = memrchr(self.newline, &bytes[at..special]).map_or(whole, |end| at + end + 1);
            let begins_field = || match bytes[at..special].iter().rfind(|byte| !self.is_pad(**byte)) {
                Some(before) => [self.separator, self.newline].contains(before),
                None => at == 0,
            };
            at = match bytes.get(special) {
                None => return whole,
                Some(b'\\') => bytes.len().min(special + 2),
                _ if self.quotes && begins_field() => {
                    self.closing(bytes, special + 1).map_or(bytes.len(), |(end, _)| end + 1)
                }
                _ => special + 1,
            };
        }
    }

    /// The records of `text`, which begins on `line`.
    pub fn records(self, text: &str, line: u64) -> CsvRecords<'_> {
        CsvRecords { dialect: self, text, at: 0, line }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CsvField<'a> {
    /// Without the outer quotes.
    pub raw: &'a str,
    pub quoted: bool,
    /// How its escapes are written, if it has any.
    pub escape: Option<Escape>,
}

impl<'a> CsvField<'a> {
    #[inline]
    pub fn text(&self) -> Cow<'a, str> {
        match self.escape {
            None => self.raw.into(),
            Some(Escape::Double) => self.raw.replace("\"\"", "\"").into(),
            Some(escape) => unescaped(self.raw, escape).into(),
        }
    }

    pub fn is_blank(&self) -> bool {
        self.raw.trim_ascii().is_empty()
    }
}

/// The letters that stand for control characters after a backslash, as PostgreSQL and MySQL write them.
pub const CONTROLS: [(char, char); 8] = [
    ('t', '\t'),
    ('n', '\n'),
    ('r', '\r'),
    ('0', '\0'),
    ('b', '\u{8}'),
    ('f', '\u{c}'),
    ('v', '\u{b}'),
    ('Z', '\u{1a}'),
];

fn unescaped(raw: &str, escape: Escape) -> String {
    let (mut text, mut rest) = (String::with_capacity(raw.len()), raw.chars().peekable());
    while let Some(first) = rest.next() {
        let escaped = rest.next_if(|next| first == '\\' && (escape == Escape::Backslash || matches!(next, '"' | '\\')));
        let control = CONTROLS.iter().find(|(letter, _)| Some(*letter) == escaped).map(|(_, control)| *control);
        text.push(control.or(escaped).unwrap_or(first));
    }
    text
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quoting {
    Sound,
    TextAfter,
    Unclosed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CsvRecord<'a> {
    pub line: u64,
    pub text: &'a str,
    pub width: usize,
    pub quoting: Quoting,
}

pub struct CsvRecords<'a> {
    dialect: Dialect,
    pub text: &'a str,
    /// Where the next record begins.
    pub at: usize,
    pub line: u64,
}

impl<'a> CsvRecords<'a> {
    /// Reads a record and appends its fields to `fields`. It keeps at most one field more than a table may have.
    #[inline]
    pub fn next(&mut self, fields: &mut Vec<CsvField<'a>>) -> Option<CsvRecord<'a>> {
        let Self { dialect, text, at: start, line } = *self;
        let bytes = text.as_bytes();
        let (mut at, mut width, mut quoting) = (start, 0, Quoting::Sound);
        if start >= bytes.len() {
            return None;
        }
        loop {
            at += bytes[at..].iter().take_while(|byte| dialect.is_pad(**byte)).count();
            let mut quoted = None;
            if dialect.quotes && bytes.get(at) == Some(&b'"') {
                let (end, escaped) = dialect.closing(bytes, at + 1).unwrap_or_else(|| {
                    quoting = Quoting::Unclosed;
                    (bytes.len(), false)
                });
                self.line += memchr_iter(dialect.newline, &bytes[at..end]).count() as u64;
                quoted =
                    Some(CsvField { raw: &text[at + 1..end], quoted: true, escape: escaped.then_some(dialect.escape) });
                at = bytes.len().min(end + 1);
            }
            let (end, escaped) = dialect.bare_end(bytes, at);
            if escaped {
                self.line += memchr_iter(dialect.newline, &bytes[at..end]).count() as u64;
            }
            let (is_last, mut raw) = (bytes.get(end) != Some(&dialect.separator), &text[at..end]);
            if is_last {
                raw = raw.trim_end_matches(['\r', '\u{1a}']);
            }
            if dialect.padded {
                raw = raw.trim_end_matches(' ');
            }
            if quoted.is_some() && !raw.trim_ascii().is_empty() {
                quoting = Quoting::TextAfter;
            }
            if width <= MAX_COLUMNS {
                fields.push(quoted.unwrap_or(CsvField {
                    raw,
                    quoted: false,
                    escape: escaped.then_some(dialect.escape),
                }));
            }
            (at, width) = (end + 1, width + 1);
            if is_last {
                (self.at, self.line) = (at, self.line + 1);
                return Some(CsvRecord { line, text: text[start..end].trim_end_matches('\r'), width, quoting });
            }
        }
    }
}
