//! Which files a table has loaded. Each is a source whose offset, in JSON, says which bytes and how far.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Not;
use std::rc::Rc;

use differential_deltalake_delta::stream::progress::NOTE;
use serde::{Deserialize, Serialize};

use super::input_file::{InputFile, Stamp};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LoadedFile {
    /// How many of the file's first bytes are loaded, and their hash.
    pub size: u64,
    pub xxh3: String,
    /// Whether those two are of the bytes that the file holds, because it has been compressed since.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_of_content: bool,
    /// The hash of the first 4 KiB that a local file holds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub head: Option<String>,
    pub modified: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changed: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etag: Option<String>,
    /// While only its first epochs are committed, the last of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub through: Option<u64>,
    /// Where its latest part with rows began, and the epoch in which that ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_part: Option<(u64, u64)>,
    /// The input's name and the query's hash, both empty for a plain load. Format 1 has neither.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reader: Option<(String, String)>,
    /// The name under which it was first loaded, if it has moved since.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub was: Option<String>,
    /// Whether the file has moved on, and has a record under its new name.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub has_moved: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub has_no_rows: bool,
}

/// The offset that has the table forget a source.
pub fn forgotten() -> String {
    format!("{NOTE}}}")
}

/// A value as an offset that comes with no rows.
pub fn as_note(value: &impl Serialize) -> String {
    format!("{NOTE},{}", &serde_json::to_string(value).expect("offsets have string keys")[1..])
}

impl LoadedFile {
    pub fn stamped(self, stamp: &Stamp) -> Self {
        let Stamp { modified, changed, id, etag, .. } = stamp.clone();
        Self { modified, changed, id, etag, ..self }
    }

    pub fn offset(&self) -> String {
        serde_json::to_string(self).expect("a record has string keys")
    }

    /// Whether the file at its path is known to be the same, without reading it.
    pub fn is_untouched(&self, InputFile { stamp, .. }: &InputFile) -> bool {
        // A copy can be given the size and the time of another file, but that changes its metadata.
        let is_as_written = [self.changed, Some(stamp.modified), None].contains(&stamp.changed);
        self.size == stamp.size
            && if stamp.etag.is_some() {
                self.etag == stamp.etag
            } else {
                self.modified == stamp.modified && is_as_written
            }
    }
}

/// What a record can be found by.
#[derive(Hash)]
pub enum Key<'a> {
    Size(u64),
    Hash(&'a str),
    Id(&'a str),
    Head(&'a str),
    /// The time of a file with no hash of its head.
    Second(u64),
}

impl Key<'_> {
    pub fn second_of(nanoseconds: u64) -> Self {
        Self::Second(nanoseconds / 1_000_000_000)
    }

    fn number(&self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one(self)
    }
}

#[derive(Default)]
pub struct FileLog {
    records: BTreeMap<Rc<str>, LoadedFile>,
    /// The names that have or once had a record with each key, oldest first.
    index: HashMap<u64, Vec<Rc<str>>>,
    /// Offsets that are stored with the next rows, since they are not worth a commit of their own.
    pub notes: BTreeMap<String, String>,
}

impl FileLog {
    /// Offsets of other kinds are passed over.
    pub fn new(offsets: &BTreeMap<String, String>) -> Self {
        let parse = |(name, offset): (_, &String)| Some((name, serde_json::from_str::<LoadedFile>(offset).ok()?));
        let (mut file_log, mut records): (_, Vec<(&String, _)>) =
            (Self::default(), offsets.iter().filter_map(parse).collect());
        records.sort_by_key(|(_, record)| record.modified);
        records.into_iter().for_each(|(name, record)| file_log.add(name, record));
        file_log
    }

    pub fn add(&mut self, name: &str, record: LoadedFile) {
        let name: Rc<str> = name.into();
        let head = record.head.as_deref().map_or(Key::second_of(record.modified), Key::Head);
        let keys = [Key::Size(record.size), Key::Hash(&record.xxh3), head];
        for key in keys.into_iter().chain(record.id.as_deref().map(Key::Id)) {
            let names = self.index.entry(key.number()).or_default();
            names.extend((names.last() != Some(&name)).then(|| name.clone()));
        }
        self.records.insert(name, record);
    }

    /// Adds a record that no rows come with.
    pub fn note(&mut self, name: &str, record: LoadedFile) {
        self.notes.insert(name.into(), as_note(&record));
        self.add(name, record);
    }

    pub fn get(&self, name: &str) -> Option<&LoadedFile> {
        self.records.get(name)
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// The records of the files that are where they were last seen.
    pub fn current(&self) -> impl Iterator<Item = (&str, &LoadedFile)> {
        self.records.iter().map(|(name, record)| (&**name, record)).filter(|(_, record)| !record.has_moved)
    }

    /// Those of them that may have `key`, newest first.
    pub fn with(&self, key: Key) -> impl Iterator<Item = (&str, &LoadedFile)> + use<'_> {
        let names = self.index.get(&key.number()).into_iter().flatten().rev();
        names.map(|name| (&**name, &self.records[name])).filter(|(_, record)| !record.has_moved)
    }
}
