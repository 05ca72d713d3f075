//! Parses a block of CSV into rows and cells, with a fast path for rows without quotes.

use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::options::spell;
use memchr::memchr;
use serde::{Deserialize, Serialize};

use super::{CsvField, CsvRecord, CsvRecords, Dialect, Escape, Quoting};
use crate::blocks::Block;
use crate::parse_error::{BadRecord, IncompleteFile, ParseError};

const OTHER_QUOTING: &str = "double the quotes in values, or give `file.quote = none` if quotes are ordinary \
    characters, or `file.escape = spark` if a backslash escapes them";

/// A file's header.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CsvHeader {
    pub dialect: Dialect,
    /// If the file has no header, the line before its first row.
    pub line: u64,
    /// Whether each name is quoted. Empty if the file has no header.
    pub quoted: Vec<bool>,
    /// The column names as written. A name is empty if the header gives none.
    pub names: Vec<String>,
    /// How many non-empty lines lie above the header.
    pub title_lines: usize,
}

/// A field's position in a block. A block is shorter than 2^30 bytes.
#[derive(Clone, Copy)]
pub struct CsvCell {
    start: u32,
    /// The top two bits hold the flags `QUOTED` and `ESCAPED`.
    length: u32,
}

const QUOTED: u32 = 1 << 31;
const ESCAPED: u32 = 1 << 30;

/// Reads eight bytes as a little-endian number.
#[inline]
fn word(bytes: &[u8], at: usize) -> Option<u64> {
    bytes.get(at..at + 8)?.try_into().ok().map(u64::from_le_bytes)
}

const ONES: u64 = u64::MAX / 255;

/// A bit mask of the bytes that equal `a` or `b`.
#[inline]
fn matches(bytes: &[u8; 64], a: u8, b: u8) -> u64 {
    let flags = bytes.map(|byte| u8::from(byte == a || byte == b));
    let words = flags
        .as_chunks::<8>()
        .0
        .iter()
        .map(|flags| u64::from_le_bytes(*flags).wrapping_mul(0x0102_0408_1020_4080) >> 56);
    words.enumerate().fold(0, |all, (nth, bits)| all | bits << (8 * nth))
}

/// A block's rows.
#[derive(Default)]
pub struct CsvTable<'a> {
    text: &'a str,
    escape: Escape,
    width: usize,
    /// Each row's line number and text.
    pub records: Vec<(u64, &'a str)>,
    /// In row-major order.
    cells: Vec<CsvCell>,
    pub bad: Vec<BadRecord>,
    /// How many rows were skipped, because they hold only separators or repeat the header.
    pub left_out: u64,
}

impl<'a> CsvTable<'a> {
    pub fn column(&self, at: usize) -> impl Iterator<Item = CsvCell> {
        self.cells.chunks_exact(self.width).map(move |row| row[at])
    }

    pub fn cell(&self, row: usize, column: usize) -> CsvCell {
        self.cells[row * self.width + column]
    }

    #[inline]
    pub fn field(&self, CsvCell { start, length }: CsvCell) -> CsvField<'a> {
        let raw = &self.text[start as usize..][..(length & (ESCAPED - 1)) as usize];
        CsvField { raw, quoted: length & QUOTED != 0, escape: (length & ESCAPED != 0).then_some(self.escape) }
    }

    /// Parses an unquoted field of 1 to 8 digits with no leading zero, without branching on its length.
    #[inline]
    pub fn short_integer(&self, CsvCell { start, length }: CsvCell) -> Option<u32> {
        let digits = word(self.text.as_bytes(), start as usize).filter(|_| (1..=8).contains(&length))? ^ (ONES * 0x30);
        let has_zero_in_front = (digits as u8 == 0) & (length > 1);
        let digits = digits << (64 - 8 * length);
        if has_zero_in_front | ((digits | digits.wrapping_add(ONES * 0x76)) & (ONES * 0x80) != 0) {
            return None;
        }
        let pairs = (digits.wrapping_mul(10) + (digits >> 8)) & 0x00ff_00ff_00ff_00ff;
        let fours = (pairs * 100 + (pairs >> 16)) & 0x0000_ffff_0000_ffff;
        Some((fours as u32) * 10_000 + (fours >> 32) as u32)
    }
}

impl CsvHeader {
    /// Whether a record repeats the header, as in concatenated files.
    fn is_repeated(&self, fields: &[CsvField]) -> bool {
        let same = |(field, name): (&CsvField, &String)| {
            field.raw.trim_start_matches('\u{feff}').trim_ascii().trim_matches('"') == name
        };
        // `ddlake read` quotes the last value of a row that equals the header.
        let is_marked =
            matches!(fields, [first, .., last] if !first.quoted && last.quoted) && self.quoted.last() != Some(&true);
        fields.len() > 1 && fields.len() == self.names.len() && !is_marked && fields.iter().zip(&self.names).all(same)
    }

    pub fn table<'a>(&self, block: &'a Block) -> Result<CsvTable<'a>> {
        let (text, mut fields) = (&*block.text, Vec::new());
        let (escape, cells) = (self.dialect.escape, Vec::with_capacity(text.len() / 8));
        let mut table = CsvTable { text, escape, width: self.names.len(), cells, ..CsvTable::default() };
        let mut records = self.dialect.records(text, block.line);
        let is_clean = !self.dialect.padded && escape != Escape::Backslash && block.parse_error(text).is_none();
        // After the fast path has taken no row, the full parser handles this many records before the next try.
        let mut slow_records = 0;
        loop {
            if is_clean && records.line > self.line && slow_records == 0 {
                let before = table.records.len();
                self.plain_rows(&mut records, &mut table);
                slow_records = if table.records.len() == before { 32 } else { 1 };
            }
            slow_records = 0.max(slow_records - 1);
            fields.clear();
            let Some(record) = records.next(&mut fields) else { return Ok(table) };
            self.add(record, &fields, block, &mut table)?;
        }
    }

    /// The fast path. It takes rows while they have no quotes, the right width, and a first field that is neither blank
    /// nor the header's. It is several times faster than [`CsvRecords::next`], and gives the same rows.
    fn plain_rows<'a>(&self, records: &mut CsvRecords<'a>, table: &mut CsvTable<'a>) {
        let (Dialect { separator, newline, .. }, text, origin) = (self.dialect, records.text, records.at);
        let rest = text.as_bytes().get(origin..).unwrap_or_default();
        let (chunks, _) = rest[..memchr(b'"', rest).unwrap_or(rest.len())].as_chunks::<64>();
        let (bytes, name, mut start) = (text.as_bytes(), self.names[0].as_bytes(), origin);
        'rows: for (chunk, first) in chunks.iter().zip((origin..).step_by(64)) {
            let mut ends = matches(chunk, separator, newline);
            while ends != 0 {
                let end = first + ends.trailing_zeros() as usize;
                table.cells.push(CsvCell { start: start as u32, length: (end - start) as u32 });
                (start, ends) = (end + 1, ends & (ends - 1));
                if bytes[end] == separator {
                    continue;
                }
                let (row, count) = (&bytes[records.at..end], table.records.len() * table.width);
                let row = row.strip_suffix(b"\r").unwrap_or(row);
                let is_plain = matches!(row, [first, .., last] if *first > b' ' && *first != separator && *first != 0xef && *last >= b' ');
                if table.cells.len() != count + table.width
                    || !is_plain
                    || (name.first() == row.first() && row.starts_with(name))
                {
                    break 'rows;
                }
                table.cells[count + table.width - 1].length -= (end - records.at - row.len()) as u32;
                table.records.push((records.line, &text[records.at..][..row.len()]));
                (records.at, records.line) = (start, records.line + 1);
            }
        }
        table.cells.truncate(table.records.len() * table.width);
    }

    fn add<'a>(
        &self,
        record: CsvRecord<'a>,
        fields: &[CsvField<'a>],
        block: &Block,
        table: &mut CsvTable<'a>,
    ) -> Result<()> {
        let (line, width) = (record.line, table.width);
        let parse_error = match record.quoting {
            Quoting::Unclosed => {
                let error =
                    error!(Data, "line {line} has a quote that is not closed; close it and {}", spell(OTHER_QUOTING));
                return Err(error.caused_by(IncompleteFile::default()));
            }
            _ if line <= self.line => None,
            Quoting::TextAfter => {
                Some(ParseError::of_record(format!("has text after a closing quote; {}", spell(OTHER_QUOTING))))
            }
            _ if fields.iter().all(|field| field.is_blank() && !field.quoted) || self.is_repeated(fields) => {
                table.left_out += u64::from(record.width > 1 || width == 1);
                None
            }
            _ if record.width != width => Some(ParseError::of_record(format!(
                "does not have the header's {width} fields, but {}; correct the line, and quote values that hold {:?}",
                record.width,
                char::from(self.dialect.separator)
            ))),
            _ if let Some(parse_error) = block.parse_error(record.text) => Some(parse_error),
            _ => {
                table.records.push((line, record.text));
                table.cells.extend(fields.iter().map(|field| CsvCell {
                    start: (field.raw.as_ptr().addr() - block.text.as_ptr().addr()) as u32,
                    length: field.raw.len() as u32
                        | if field.quoted { QUOTED } else { 0 }
                        | if field.escape.is_some() { ESCAPED } else { 0 },
                }));
                None
            }
        };
        table.bad.extend(parse_error.map(|parse_error| parse_error.at(line, record.text)));
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn the_short_cuts_give_what_the_full_parser_does() {
        let values = [
            "0",
            "7",
            "07",
            "12345678",
            "99999999",
            "123456789",
            "-1",
            "1:",
            "/1",
            "é",
            "",
            " ",
            "a",
            "b",
            "\u{feff}a",
            "\r",
            "\"1\"",
            "\u{1a}",
            "1,2",
        ];
        let header = CsvHeader {
            dialect: Dialect::default(),
            quoted: vec![false; 2],
            line: 1,
            names: vec!["a".into(), "b".into()],
            title_lines: 0,
        };
        for seed in 0..crate::fuzz::cases() / 10 {
            let mut rng = StdRng::seed_from_u64(seed);
            let row = |_| {
                format!(
                    "{},{}{}",
                    values.choose(&mut rng).unwrap(),
                    values.choose(&mut rng).unwrap(),
                    ["\n", "\r\n"][seed as usize % 2]
                )
            };
            let block = Block::new((0..300).map(row).collect::<String>().into(), 1, None);
            let (fast, mut full) =
                (header.table(&block).unwrap(), CsvTable { text: &block.text, width: 2, ..CsvTable::default() });
            let (mut records, mut fields) = (header.dialect.records(&block.text, 1), Vec::new());
            while let Some(record) = records.next(&mut fields) {
                header.add(record, &std::mem::take(&mut fields), &block, &mut full).unwrap();
            }
            let [a, b] = [&fast, &full].map(|table| {
                (
                    &table.records,
                    table.cells.iter().map(|cell| table.field(*cell)).collect::<Vec<_>>(),
                    table.bad.len(),
                    table.left_out,
                )
            });
            assert_eq!(a, b, "seed {seed}");
            for cell in &fast.cells[..fast.cells.len() - 8] {
                let CsvField { raw, quoted, .. } = fast.field(*cell);
                assert_eq!(
                    fast.short_integer(*cell),
                    raw.parse().ok().filter(|value: &u32| !quoted && raw.len() <= 8 && value.to_string() == raw)
                );
            }
        }
    }
}
