//! The checksums in the JSON and Parquet files that this library writes. Other readers ignore them.
//!
//! A JSON file has a member `crc32`: the CRC-32 of the whole file, computed with that member's eight digits set to
//! zero. A Parquet file has a JSON entry of this kind in its footer. Its `crc32` covers the footer, and it lists the
//! CRC-32 of every other part of the file and then of every page. So a reader can check exactly the ranges that it
//! fetches.

use std::ops::Range;

use parquet::file::metadata::{KeyValue, ParquetMetaData};
use parquet::file::page_index::offset_index::PageLocation;

/// The placeholder value of a `crc32`, until [`seal_json`] fills it in.
pub const BLANK: &str = "00000000";

const MEMBER: &[u8] = b"\"crc32\":\"";
const FOOTER_KEY: &str = "ddlake.checksums";

/// Marks a Parquet file as ours. The checksum entry cannot, because some programs copy a footer's keys into the files
/// that they write. They do not copy `created_by`.
pub const CREATED_BY: &str =
    concat!("differential-deltalake version ", env!("CARGO_PKG_VERSION"), " (build parquet-rs)");

const BUILD: &str = "(build parquet-rs)";

/// The length of the magic number at the start of a Parquet file.
const MAGIC_LENGTH: u64 = 4;

fn hex(bytes: &[u8]) -> String {
    format!("{:08x}", crc32fast::hash(bytes))
}

/// The checksum of `bytes`, computed with the eight digits at offset `at` set to zero.
fn checksum_around(bytes: &[u8], at: usize) -> Option<String> {
    let mut hasher = crc32fast::Hasher::new();
    for part in [&bytes[..at], BLANK.as_bytes(), bytes.get(at + BLANK.len()..)?] {
        hasher.update(part);
    }
    Some(format!("{:08x}", hasher.finalize()))
}

fn seal(bytes: &mut [u8], at: usize) {
    let digits = checksum_around(bytes, at).expect("the blank is there");
    bytes[at..][..BLANK.len()].copy_from_slice(digits.as_bytes());
}

fn is_intact(bytes: &[u8], at: usize) -> bool {
    checksum_around(bytes, at).is_some_and(|digits| bytes[at..].starts_with(digits.as_bytes()))
}

/// The offset of the checksum's digits in a JSON file. The first match is ours, as it precedes any text from users.
fn first_member(bytes: &[u8]) -> Option<usize> {
    bytes.windows(MEMBER.len()).position(|text| text == MEMBER).map(|at| at + MEMBER.len())
}

/// The offset of the checksum's digits in a footer. The last match is ours, as it follows the statistics, which may
/// hold any text.
fn last_member(bytes: &[u8]) -> Option<usize> {
    bytes.windows(MEMBER.len()).rposition(|text| text == MEMBER).map(|at| at + MEMBER.len())
}

/// Fills in the blank `crc32` of a JSON file.
pub fn seal_json(mut bytes: Vec<u8>) -> bytes::Bytes {
    if let Some(at) = first_member(&bytes) {
        seal(&mut bytes, at);
    }
    bytes.into()
}

/// Whether a JSON file has a `crc32` that matches its contents.
pub fn is_intact_json(bytes: &[u8]) -> bool {
    first_member(bytes).is_some_and(|at| is_intact(bytes, at))
}

/// The parts of a Parquet file before its footer: each column chunk, the magic number, the column index and the
/// offset index.
fn parts(footer: &ParquetMetaData, footer_start: u64) -> Vec<Range<u64>> {
    let chunks = || footer.row_groups().iter().flat_map(|group| group.columns());
    let mut parts: Vec<_> =
        chunks().map(|chunk| chunk.byte_range()).map(|(start, length)| start..start + length).collect();
    let indexes = parts.last().map_or(MAGIC_LENGTH, |last| last.end);
    let offsets = chunks().find_map(|chunk| chunk.offset_index_offset()).map_or(footer_start, |start| start as u64);
    parts.extend([0..MAGIC_LENGTH, indexes..offsets, offsets..footer_start]);
    parts
}

/// How many of a file's parts are not column chunks.
const OTHER_PARTS: usize = 3;

/// The byte ranges of each column chunk's dictionary page (which may be empty) and data pages. `footer` must have its
/// offset index loaded.
fn pages(footer: &ParquetMetaData) -> Vec<Range<u64>> {
    let chunks = footer.row_groups().iter().flat_map(|group| group.columns());
    let mut pages = Vec::new();
    for (chunk, index) in chunks.zip(footer.offset_index().into_iter().flatten().flatten()) {
        let (start, locations) = (chunk.byte_range().0, index.page_locations());
        pages.push(start..locations.first().map_or(start, |first| first.offset as u64));
        let range = |page: &PageLocation| page.offset as u64..page.offset as u64 + page.compressed_page_size as u64;
        pages.extend(locations.iter().map(range));
    }
    pages
}

/// A placeholder footer entry, sized for the given numbers of column chunks and data pages. [`seal_parquet`] fills it
/// in.
pub fn blank_entry(chunks: usize, data_pages: usize) -> KeyValue {
    let digits = BLANK.repeat(2 * chunks + OTHER_PARTS + data_pages);
    KeyValue::new(FOOTER_KEY.into(), format!(r#"{{"crc32":"{BLANK}","parts":"{digits}"}}"#))
}

/// The length of a Parquet file's footer, with the eight bytes that end the file and give that length.
pub fn footer_length(tail: &[u8]) -> Option<u64> {
    Some(u64::from(u32::from_le_bytes(*tail.last_chunk::<8>()?.first_chunk()?)) + 8)
}

/// The distance from the digits of the footer's own checksum to the digits of the first part's.
const PARTS_AFTER: usize = BLANK.len() + r#"","parts":""#.len();

/// Fills in the placeholder checksums in the footer of a finished Parquet file.
pub fn seal_parquet(file: &mut [u8], footer: &ParquetMetaData) {
    let start = file.len() as u64 - footer_length(file).expect("the file has been ended");
    let parts = parts(footer, start).into_iter().chain(pages(footer));
    let digits: String = parts.map(|part| hex(&file[part.start as usize..part.end as usize])).collect();
    let tail = &mut file[start as usize..];
    let at = last_member(tail).expect("the footer has its blank entry");
    tail[at + PARTS_AFTER..][..digits.len()].copy_from_slice(digits.as_bytes());
    seal(tail, at);
}

/// Whether this library wrote a footer. Either end of `created_by` is enough, because the damage may be in that very
/// text.
fn is_ours(tail: &[u8], footer: &ParquetMetaData) -> bool {
    match footer.file_metadata().created_by() {
        Some(text) => text.split(' ').next() == CREATED_BY.split(' ').next() || text.ends_with(BUILD),
        None => tail.windows(FOOTER_KEY.len()).any(|text| text == FOOTER_KEY.as_bytes()),
    }
}

/// The checksums of a Parquet file's parts. Files of other programs and files of format 1 have none.
#[derive(Clone, Default)]
pub struct Checksums {
    /// Sorted by range.
    of_parts: Vec<(Range<u64>, [u8; BLANK.len()])>,
    /// The parts that are not column chunks, and so are not fetched by a read of all rows.
    pub unread_parts: Vec<Range<u64>>,
    /// The pages' checksums, followed by the rest of the footer. They wait here until the offset index gives the pages'
    /// ranges.
    of_pages: Vec<[u8; BLANK.len()]>,
}

impl Checksums {
    /// Parses the checksums from `tail`, the footer of a file of `size` bytes. `None` if the footer is damaged.
    pub fn read(tail: &[u8], size: u64, footer: &ParquetMetaData) -> Option<Self> {
        if !is_ours(tail, footer) {
            return Some(Self::default());
        }
        let at = last_member(tail).filter(|at| is_intact(tail, *at))?;
        let parts = parts(footer, size.checked_sub(tail.len() as u64)?);
        let (digits, of_pages) = tail.get(at + PARTS_AFTER..)?.as_chunks().0.split_at_checked(parts.len())?;
        let unread_parts = parts[parts.len() - OTHER_PARTS..].iter().filter(|part| !part.is_empty()).cloned().collect();
        let mut of_parts: Vec<_> = parts.into_iter().zip(digits.iter().copied()).collect();
        of_parts.sort_by_key(|(part, _)| (part.start, part.end));
        Some(Self { of_parts, unread_parts, of_pages: of_pages.into() })
    }

    /// Pairs the pages' checksums with their byte ranges. `footer` must have its offset index loaded.
    pub fn add_pages(&mut self, footer: &ParquetMetaData) {
        if !self.of_parts.is_empty() {
            self.of_parts.extend(pages(footer).into_iter().zip(std::mem::take(&mut self.of_pages)));
            self.of_parts.sort_by_key(|(part, _)| (part.start, part.end));
        }
    }

    pub fn parts(&self) -> impl Iterator<Item = &Range<u64>> {
        self.of_parts.iter().map(|(part, _)| part).filter(|part| !part.is_empty())
    }

    /// Whether `bytes` are what was written at `range`, or the file has no checksums.
    pub fn accept(&self, range: &Range<u64>, bytes: &[u8]) -> bool {
        let at = self.of_parts.binary_search_by_key(&(range.start, range.end), |(part, _)| (part.start, part.end));
        let stored = at.ok().and_then(|at| u32::from_str_radix(str::from_utf8(&self.of_parts[at].1).ok()?, 16).ok());
        self.of_parts.is_empty() || stored == Some(crc32fast::hash(bytes))
    }
}
