//! Splits JSON into records. Values stay raw text, so that numbers keep every digit.

pub(crate) mod columns;

use std::borrow::Cow;
use std::io::{self, Read};

use differential_deltalake_core::error::error;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::blocks::{Block, ByteStream, Framing, TextStream};
use crate::parse_error::IncompleteFile;
use crate::parse_error::ParseError;

/// The separator that [`JsonFramer`] puts between records. Valid JSON cannot contain it.
const RECORD_SEPARATOR: u8 = 0x1e;

/// How the records of a file are delimited.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JsonLayout {
    Lines,
    /// Arrays of records, or records over several lines.
    Free,
}

impl JsonLayout {
    /// Detects the layout from a file's first bytes. `None` if the text is not JSON.
    pub fn of(start: &[u8]) -> Option<Self> {
        let mut start = start.trim_ascii_start();
        while let Some(rest) =
            start.strip_prefix(b"null").filter(|rest| rest.first().is_none_or(|next| b"\r\n".contains(next)))
        {
            start = rest.trim_ascii_start();
            if start.is_empty() {
                return Some(Self::Lines);
            }
        }
        let second = start.get(1..)?.trim_ascii_start().first();
        match (start[0], second) {
            (b'[', None | Some(b'{' | b']' | b'[' | b'"' | b'0'..=b'9')) => Some(Self::Free),
            (b'[', _) if start[1..].trim_ascii_start().starts_with(b"null") => Some(Self::Free),
            (b'{', _) => {
                // A bad first line must not make the whole file one record.
                let is_whole =
                    |line: &[u8]| line.starts_with(b"{") && serde_json::from_slice::<&RawValue>(line).is_ok();
                Some(if start.split(|byte| *byte == b'\n').take(2).any(is_whole) { Self::Lines } else { Self::Free })
            }
            _ => None,
        }
    }

    /// Prepares the text for splitting into blocks of at most `most` records.
    pub fn frame(
        self,
        text: TextStream,
        most: usize,
    ) -> differential_deltalake_core::error::Result<(TextStream, Framing)> {
        Ok(match self {
            Self::Lines => (text, Framing::At(b'\n', most)),
            Self::Free => {
                (text.through(|input| Box::new(JsonFramer::new(input)))?, Framing::At(RECORD_SEPARATOR, most))
            }
        })
    }

    /// A block's records, with their lines.
    pub fn records(self, block: &Block) -> impl Iterator<Item = (u64, &str)> {
        let mut line = block.line;
        let newlines = |text: &str| memchr::memchr_iter(b'\n', text.as_bytes()).count() as u64;
        let (text, mut start) = (&*block.text, 0);
        let ends = memchr::memchr_iter(if self == Self::Lines { b'\n' } else { RECORD_SEPARATOR }, text.as_bytes());
        ends.chain([text.len()]).filter_map(move |end| {
            let segment = &text[std::mem::replace(&mut start, end + 1)..end];
            let record = segment.trim_start_matches([' ', '\t', '\r', '\n', '\u{feff}']);
            let (before, within) = match self {
                Self::Lines => (0, 1),
                _ => (newlines(&segment[..segment.len() - record.len()]), newlines(segment)),
            };
            let first = line + before;
            line += within;
            Some((first, record.trim_ascii_end())).filter(|(_, record)| !record.is_empty())
        })
    }
}

/// Unwraps top-level arrays and concatenated values, and puts [`RECORD_SEPARATOR`] after each value.
/// Line numbers are preserved.
struct JsonFramer {
    input: ByteStream,
    framed: io::Cursor<Vec<u8>>,
    in_array: bool,
    in_string: bool,
    escaped: bool,
    /// The nesting depth inside the current record.
    depth: u64,
}

impl JsonFramer {
    fn new(input: ByteStream) -> Self {
        Self { input, framed: io::Cursor::default(), in_array: false, in_string: false, escaped: false, depth: 0 }
    }

    fn frame(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut framed = Vec::with_capacity(bytes.len() + bytes.len() / 16);
        for &byte in bytes {
            // The parser refuses any control character, and so still refuses this record.
            framed.push(if byte == RECORD_SEPARATOR { 0 } else { byte });
            match byte {
                _ if self.escaped => self.escaped = false,
                b'"' => self.in_string = !self.in_string,
                _ if self.in_string => self.escaped = byte == b'\\',
                b'[' | b']' | b',' if self.depth == 0 && (byte != b'[' || !self.in_array) => {
                    self.in_array = byte == b'[' || (self.in_array && byte == b',');
                    framed.pop();
                    framed.push(RECORD_SEPARATOR);
                }
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' => {
                    self.depth = self.depth.saturating_sub(1);
                    if self.depth == 0 {
                        framed.push(RECORD_SEPARATOR);
                    }
                }
                _ => {}
            }
        }
        framed
    }
}

impl Read for JsonFramer {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.framed.position() == self.framed.get_ref().len() as u64 {
            let mut bytes = Vec::new();
            if (&mut self.input).take(1 << 16).read_to_end(&mut bytes)? == 0
                && (self.in_array || self.in_string || self.depth > 0)
            {
                let truncated = error!(
                    Data,
                    "its JSON ends with a bracket or quote that is not closed; get a whole copy, or correct it"
                );
                return Err(io::Error::other(truncated.caused_by(IncompleteFile::default())));
            }
            self.framed = io::Cursor::new(self.frame(&bytes));
        }
        self.framed.read(buffer)
    }
}

#[derive(serde::Deserialize)]
struct BorrowedText<'a>(#[serde(borrow)] Cow<'a, str>);

/// An object's names and values, in order.
pub type JsonObject<'a> = Vec<(Cow<'a, str>, &'a str)>;

struct ObjectVisitor<'a, 'o>(&'o mut JsonObject<'a>);

impl<'de> Visitor<'de> for ObjectVisitor<'de, '_> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some((BorrowedText(name), value)) = map.next_entry::<_, &RawValue>()? {
            self.0.push((name, value.get()));
        }
        Ok(())
    }
}

/// Replaces the members in `object` by those of `raw`.
pub fn read_members<'a>(raw: &'a str, object: &mut JsonObject<'a>) -> serde_json::Result<()> {
    let mut parser = serde_json::Deserializer::from_str(raw);
    object.clear();
    parser.deserialize_map(ObjectVisitor(object)).and_then(|()| parser.end())
}

pub fn members(raw: &str) -> serde_json::Result<JsonObject<'_>> {
    let mut object = Vec::with_capacity(16);
    read_members(raw, &mut object).map(|()| object)
}

/// A member's raw value, unless it is absent or null.
pub fn member<'a>(object: &JsonObject<'a>, name: &str) -> Option<&'a str> {
    object.iter().find(|(own, _)| own == name).map(|(_, raw)| *raw).filter(|raw| *raw != "null")
}

pub fn items(raw: &str) -> serde_json::Result<Vec<&str>> {
    serde_json::from_str::<Vec<&RawValue>>(raw).map(|items| items.into_iter().map(RawValue::get).collect())
}

/// A string's text, or any other value as it is written.
pub fn string(raw: &str) -> serde_json::Result<Cow<'_, str>> {
    match raw.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(text) if text.contains('\\') => serde_json::from_str(raw).map(|BorrowedText(text)| text),
        text => Ok(text.unwrap_or(raw).into()),
    }
}

/// The parser's message without its line number, which counts from the start of the record.
fn reason(cause: &serde_json::Error) -> String {
    crate::parse_error::shortened(cause.to_string().split(" at line ").next().unwrap_or_default())
}

pub fn invalid(column: &str, raw: &str, cause: &serde_json::Error) -> ParseError {
    ParseError::of_value(column, Some(raw), format!("cannot be read ({}); correct it", reason(cause)))
}

/// The members of a record.
pub fn record(text: &str) -> Result<JsonObject<'_>, ParseError> {
    members(text).map_err(|cause| {
        let (reason, column) = (reason(&cause), cause.column());
        ParseError::of_record(format!("is not a JSON object ({reason}, at column {column}); correct it"))
    })
}

/// A row of a table, from a record or from an event's image.
pub struct JsonRow<'a> {
    pub members: Vec<(Cow<'a, str>, Cow<'a, str>)>,
    pub diff: i64,
    /// The members that the event leaves out as unchanged.
    pub unchanged: Vec<String>,
    /// Whether the key changed, so that the row before this one deletes the old key.
    pub is_moved: bool,
    /// A hash of the event's position in the database's log. Set for a delete, and for a create that leaves values out.
    pub position: Option<u64>,
    /// Whether it stands for the deletion of every key.
    pub is_truncate: bool,
}

impl<'a> From<JsonObject<'a>> for JsonRow<'a> {
    fn from(members: JsonObject<'a>) -> Self {
        Self {
            members: members.into_iter().map(|(name, raw)| (name, raw.into())).collect(),
            diff: 1,
            unchanged: Vec::new(),
            is_moved: false,
            position: None,
            is_truncate: false,
        }
    }
}

impl JsonRow<'_> {
    pub fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.members.iter().map(|(name, raw)| (&**name, &**raw))
    }

    /// A member's raw value, unless it is absent or null. Letter case is ignored.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.pairs()
            .find(|(own, _)| differential_deltalake_core::row::schema::same_name(own, name))
            .map(|(_, raw)| raw)
            .filter(|raw| *raw != "null")
    }
}
