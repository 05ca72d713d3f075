//! Splits a file into blocks of whole records, decompressed and in UTF-8, which several threads parse.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek};
use std::sync::{Arc, LazyLock};

use chardetng::{EncodingDetector, Iso2022JpDetection, Utf8Detection};
use differential_deltalake_core::error::{ErrorKind, Result, bail, catch_panic, error};
use differential_deltalake_core::options::spell;
use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use rayon::{ThreadPool, ThreadPoolBuilder};
use serde::{Deserialize, Serialize};

use crate::MAX_RECORD_BYTES;
use crate::csv::Dialect;
use crate::parse_error::{ParseError, damaged};

const BLOCK_BYTES: usize = 1 << 20;

/// The most bytes of blocks that are parsed at once. A single larger block is still allowed.
const MAX_BYTES_IN_FLIGHT: usize = 16 << 20;

pub type ByteStream = Box<dyn Read + Send>;

pub enum FileContent {
    Parquet(File),
    Text(TextStream),
}

/// The byte range of a file to read. If it does not start at 0, the earlier bytes were loaded before the file grew.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Extent {
    pub start: u64,
    pub end: u64,
    /// Whether `start` counts decompressed bytes, because the file was compressed after its start was loaded.
    pub starts_in_content: bool,
}

impl From<std::ops::Range<u64>> for Extent {
    fn from(range: std::ops::Range<u64>) -> Self {
        Self { start: range.start, end: range.end, starts_in_content: false }
    }
}

/// Decompresses a file's first `length` bytes if necessary. Also returns whether the file is compressed.
pub fn decompressed(file: &Arc<File>, length: u64) -> Result<(ByteStream, bool)> {
    let mut file = file.clone();
    let magic = file.rewind().and_then(|()| head(&mut file, 4)).and_then(|magic| file.rewind().map(|()| magic));
    let bytes = file.take(length);
    Ok(match magic.map_err(damaged)?[..] {
        [0x1f, 0x8b, ..] => (Box::new(MultiGzDecoder::new(BufReader::with_capacity(1 << 16, bytes))), true),
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            (Box::new(zstd::Decoder::new(bytes).map_err(damaged)?), true)
        }
        _ => (Box::new(bytes), false),
    })
}

/// Whether a file is uncompressed text that can be split after any newline byte.
pub fn is_plain_text(file: &Arc<File>, encoding: Option<&'static Encoding>) -> Result<bool> {
    let (mut input, is_compressed) = decompressed(file, u64::MAX)?;
    if is_compressed {
        return Ok(false);
    }
    let first = head(&mut input, 4).map_err(damaged)?;
    let encoding = Encoding::for_bom(&first).map(|(encoding, _)| encoding).or(encoding);
    Ok(first != b"PAR1" && encoding.is_none_or(Encoding::is_ascii_compatible))
}

/// Whether the bytes that were appended to a file begin on a new line.
pub fn continues(file: &Arc<File>, extent: &Extent, encoding: Option<&'static Encoding>) -> Result<bool> {
    match open(file, extent, encoding)? {
        FileContent::Parquet(_) => Ok(false),
        FileContent::Text(mut text) => Ok([text.skip(b'\n')?, text.start().first().copied()]
            .iter()
            .any(|byte| matches!(byte, Some(b'\n' | b'\r')))),
    }
}

/// Opens a file as Parquet or text. Its first bytes decide which, not its name.
pub fn open(file: &Arc<File>, extent: &Extent, encoding: Option<&'static Encoding>) -> Result<FileContent> {
    let mut unwanted = 0;
    if extent.start > 0 {
        let (length, most) =
            if extent.starts_in_content { (extent.end, extent.start) } else { (extent.start, u64::MAX) };
        if let FileContent::Text(mut before) = open_start(file, length, most, encoding)? {
            let rest = io::copy(&mut before.input, &mut io::sink()).map_err(damaged)?;
            unwanted = before.buffer.len() as u64 + rest;
        }
    }
    Ok(match open_start(file, extent.end, u64::MAX, encoding)? {
        FileContent::Text(text) => FileContent::Text(TextStream { unwanted, ..text }),
        parquet => parquet,
    })
}

/// Opens a file's first `length` bytes, and reads at most `most` bytes after decompression.
fn open_start(file: &Arc<File>, length: u64, most: u64, encoding: Option<&'static Encoding>) -> Result<FileContent> {
    let (input, is_compressed) = decompressed(file, length)?;
    let mut input = input.take(most);
    let first = head(&mut input, 256).map_err(damaged)?;
    let mut input: ByteStream = Box::new(Cursor::new(first.clone()).chain(input));
    if first.starts_with(b"PAR1") {
        let copy = |mut plain| io::copy(&mut input, &mut plain).map(|_| plain);
        let plain = if is_compressed { tempfile::tempfile().and_then(copy) } else { file.try_clone() };
        return plain.map(FileContent::Parquet).map_err(damaged);
    }
    refuse_other_formats(&first)?;
    let encoding = Encoding::for_bom(&first).map(|(encoding, _)| encoding).or(encoding);
    match encoding {
        // A NUL byte means a binary file, except below the header, where a quoted value may hold anything.
        None if first
            .iter()
            .position(|byte| *byte == 0)
            .is_some_and(|at| !(first[..at].contains(&b'\n') && first[..at].contains(&b'"'))) =>
        {
            let remedy = spell(
                "give `file.encoding = utf-16le` or `file.encoding = utf-16be` if it is UTF-16 with no byte order mark",
            );
            bail!(Data, "it is neither Parquet nor text; save it as CSV, JSON or Parquet, or {remedy}")
        }
        None => {}
        Some(_) => {
            let mut decoder = DecodeReaderBytesBuilder::new();
            decoder.encoding(encoding.filter(|encoding| *encoding != UTF_8)).utf8_passthru(true).strip_bom(true);
            input = Box::new(decoder.build(input));
        }
    }
    let mut text =
        TextStream { input, file: file.clone(), encoding, buffer: Vec::new(), ended: false, unwanted: 0, line: 1 };
    text.fill(BLOCK_BYTES)?;
    Ok(FileContent::Text(text))
}

/// Detects the encoding of a file that is not valid UTF-8. `usual` is the encoding of the stream's earlier files, which
/// wins if this file has few non-ASCII bytes.
pub fn detect(file: &Arc<File>, length: u64, usual: Option<&'static Encoding>) -> Result<&'static Encoding> {
    const FEW_BYTES: usize = 16;
    let (mut sample, mut input) = (Vec::new(), BufReader::new(decompressed(file, length)?.0));
    // The detector is slow, and learns nothing from ASCII.
    while sample.len() < BLOCK_BYTES {
        let before = sample.len();
        if (&mut input).take(BLOCK_BYTES as u64).read_until(b'\n', &mut sample).map_err(damaged)? == 0 {
            break;
        } else if sample[before..].is_ascii() {
            sample.truncate(before);
        }
    }
    let mut detector = EncodingDetector::new(Iso2022JpDetection::Deny);
    detector.feed(&sample, false);
    let guess = detector.guess(None, Utf8Detection::Deny);
    // The detector would take UTF-8 with one damaged byte for another encoding, which would alter all the sound lines.
    let valid = sample.utf8_chunks().flat_map(|chunk| chunk.valid().chars()).filter(|c| !c.is_ascii()).count();
    let invalid = sample.utf8_chunks().filter(|chunk| !chunk.invalid().is_empty()).count();
    if valid >= invalid || (valid > 0 && guess == WINDOWS_1252) {
        return Ok(UTF_8);
    }
    Ok(usual.filter(|_| sample.iter().filter(|byte| !byte.is_ascii()).count() < FEW_BYTES).unwrap_or(guess))
}

fn head(input: &mut impl Read, length: u64) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    input.take(length).read_to_end(&mut head).map(|_| head)
}

fn refuse_other_formats(first: &[u8]) -> Result<()> {
    let others: [(&[u8], &str); 9] = [
        (b"PK\x03\x04", "a zip archive or a spreadsheet"),
        (b"\xd0\xcf\x11\xe0", "a spreadsheet"),
        (b"\xfd7zXZ", "compressed with xz"),
        (b"BZh91AY", "compressed with bzip2"),
        (b"\x1f\x8b", "compressed twice"),
        (b"Obj\x01", "Avro"),
        (b"ARROW1", "an Arrow file"),
        (b"%PDF-", "a PDF"),
        (b"\xff\xfe\0\0", "UTF-32"),
    ];
    match others.iter().find(|(magic, _)| first.starts_with(magic)) {
        Some((_, what)) => bail!(Data, "it is {what}; save it as CSV, JSON or Parquet, plain or with gzip or zstd"),
        None => Ok(()),
    }
}

/// The threads that parse blocks, for all the files of the process.
fn parser_pool() -> Result<&'static ThreadPool> {
    static POOL: LazyLock<Result<ThreadPool>> = LazyLock::new(|| {
        let threads = std::thread::available_parallelism().map_or(2, usize::from).min(8);
        let pool = ThreadPoolBuilder::new().num_threads(threads).thread_name(|_| "ddlake-parse".into()).build();
        pool.map_err(|cause| error!(Aborted(cause), "no thread could be started ({cause}); raise the limit"))
    });
    POOL.as_ref().map_err(Clone::clone)
}

/// Where records end.
#[derive(Clone, Copy, Debug)]
pub enum Framing {
    Csv(Dialect),
    /// Records end at this byte, and a block has at most this many records.
    At(u8, usize),
}

impl Framing {
    /// The length of the whole records that `bytes` begins with.
    fn boundary(self, bytes: &[u8], ended: bool) -> usize {
        match self {
            Self::At(end, most) if let Some(at) = memchr::memchr_iter(end, bytes).nth(most - 1) => at + 1,
            _ if ended => bytes.len(),
            Self::At(end, _) => memchr::memrchr(end, bytes).map_or(0, |at| at + 1),
            Self::Csv(dialect) => dialect.boundary(bytes),
        }
    }
}

/// A text file that is being read as UTF-8.
pub struct TextStream {
    input: ByteStream,
    /// Kept to report progress by its read position.
    file: Arc<File>,
    /// `None` if the file is assumed to be UTF-8 until a block shows otherwise.
    encoding: Option<&'static Encoding>,
    buffer: Vec<u8>,
    ended: bool,
    /// How many bytes of text lie before the extent, and are still to be skipped.
    unwanted: u64,
    /// The line on which the buffer begins.
    line: u64,
}

/// Consecutive whole records, which one thread parses.
pub struct Block {
    pub text: String,
    /// The line on which the block begins.
    pub line: u64,
    /// Whether U+FFFD in the text replaces bytes that could not be decoded.
    lossy: bool,
    /// Whether the block is not UTF-8, and the file's encoding has yet to be detected.
    pub needs_encoding: bool,
}

impl Block {
    pub fn new(bytes: Vec<u8>, line: u64, encoding: Option<&'static Encoding>) -> Self {
        match String::from_utf8(bytes) {
            Ok(text) => {
                let lossy = encoding.is_some_and(|own| own != UTF_8) && text.contains(char::REPLACEMENT_CHARACTER);
                Self { text, line, lossy, needs_encoding: false }
            }
            Err(invalid) => {
                let text = String::from_utf8_lossy(invalid.as_bytes()).into_owned();
                Self { text, line, lossy: true, needs_encoding: encoding.is_none() }
            }
        }
    }

    pub fn of_text(text: String) -> Self {
        Self { text, line: 1, lossy: false, needs_encoding: false }
    }

    /// The error for a record of this block that holds undecodable bytes.
    pub fn parse_error(&self, record: &str) -> Option<ParseError> {
        (self.lossy && record.contains(char::REPLACEMENT_CHARACTER)).then(|| {
            ParseError::of_record(spell(
                "is not text in the encoding of the rest; correct it, or name the file's with `file.encoding`",
            ))
        })
    }
}

impl TextStream {
    fn fill(&mut self, length: usize) -> Result<()> {
        let wanted = length.saturating_sub(self.buffer.len());
        if !self.ended && wanted > 0 {
            self.buffer.reserve_exact(wanted);
            let read = (&mut self.input).take(wanted as u64).read_to_end(&mut self.buffer);
            self.ended = read.map_err(|cause| cause.downcast().unwrap_or_else(damaged))? < wanted;
        }
        Ok(())
    }

    /// The buffered bytes at the start of the text.
    pub fn start(&self) -> &[u8] {
        &self.buffer
    }

    /// Skips to the start of the extent, and returns the last byte before it.
    fn skip(&mut self, newline: u8) -> Result<Option<u8>> {
        let mut last = None;
        while self.unwanted > 0 && !self.buffer.is_empty() {
            let length = self.unwanted.min(self.buffer.len() as u64) as usize;
            self.line += memchr::memchr_iter(newline, &self.buffer[..length]).count() as u64;
            (last, self.unwanted) = (self.buffer.drain(..length).next_back(), self.unwanted - length as u64);
            self.fill(BLOCK_BYTES)?;
        }
        Ok(last)
    }

    /// Passes the bytes of the extent through `filter`.
    pub fn through(mut self, filter: impl FnOnce(ByteStream) -> ByteStream) -> Result<Self> {
        self.skip(b'\n')?;
        let input = filter(Box::new(Cursor::new(self.buffer).chain(self.input)));
        Ok(Self { input, buffer: Vec::new(), ended: false, ..self })
    }

    /// The length of the next block, which begins on `line`.
    fn measure(&mut self, framing: Framing, line: u64) -> Result<usize> {
        let mut length = BLOCK_BYTES;
        loop {
            self.fill(length)?;
            match framing.boundary(&self.buffer, self.ended) {
                0 if self.buffer.len() > MAX_RECORD_BYTES => bail!(
                    Data,
                    "line {line} begins a record of more than {} MiB; close its quote or bracket, or shorten it",
                    MAX_RECORD_BYTES >> 20
                ),
                0 if !self.ended => length = (2 * self.buffer.len()).min(MAX_RECORD_BYTES + 1),
                length => return Ok(length),
            }
        }
    }

    /// Returns the first block without consuming it.
    pub fn peek(&mut self, framing: Framing) -> Result<Block> {
        let length = self.measure(framing, 1)?;
        Ok(Block::new(self.buffer[..length].to_vec(), self.line, self.encoding))
    }

    /// Runs `work` on the blocks in parallel. Passes the results to `take` in order, each with the file's read
    /// position.
    pub fn each_block<T: Send>(
        mut self,
        framing: Framing,
        work: impl Fn(Block) -> Result<T> + Sync,
        mut take: impl FnMut(T, u64) -> Result<()>,
    ) -> Result<()> {
        let (encoding, file) = (self.encoding, self.file.clone());
        let work = |bytes, line| catch_panic(ErrorKind::Data, || work(Block::new(bytes, line, encoding)));
        let mut take = |done: Result<T>| take(done?, (&*file).stream_position().unwrap_or(0));
        let newline = if let Framing::Csv(dialect) = framing { dialect.newline } else { b'\n' };
        self.skip(newline)?;
        let (pool, work) = (parser_pool()?, &work);
        pool.in_place_scope_fifo(|scope| {
            let (mut line, mut waiting) = (self.line, VecDeque::new());
            loop {
                let length = self.measure(framing, line);
                let is_last = length.as_ref().is_ok_and(|length| self.ended && *length == self.buffer.len());
                let is_full = |waiting: &VecDeque<(usize, _)>| {
                    waiting.len() > 2 * pool.current_num_threads()
                        || waiting.iter().map(|(length, _)| length).sum::<usize>() > MAX_BYTES_IN_FLIGHT
                };
                while (is_last || length.is_err() || is_full(&waiting))
                    && let Some((_, result)) = waiting.pop_front()
                {
                    let result: crossbeam_channel::Receiver<_> = result;
                    take(result.recv().map_err(|_| error!(Aborted, "a reader stopped; load it again"))?)?;
                }
                let rest = self.buffer.split_off(length?);
                let bytes = std::mem::replace(&mut self.buffer, rest);
                if is_last {
                    return take(work(bytes, line));
                }
                let ((reply, result), lines) =
                    (crossbeam_channel::bounded(1), memchr::memchr_iter(newline, &bytes).count());
                waiting.push_back((bytes.len(), result));
                // After an error, nobody waits for the reply.
                scope.spawn_fifo(move |_| _ = reply.send(work(bytes, line)));
                line += lines as u64;
            }
        })
    }
}
