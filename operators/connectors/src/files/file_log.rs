//! The file log, which records the files that a table has loaded.
//!
//! Each file is a source of the stream, and its offset is a [`LoadedFile`] as JSON.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Not;
use std::rc::Rc;

use differential_deltalake_delta::stream::progress::{as_note, removal_offset};
use serde::{Deserialize, Serialize};

use super::input_file::{FileSignature, InputFile};

/// One file's record. It is stored as JSON, so the names of its fields must not change.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LoadedFile {
    /// How many of the file's first bytes are loaded, and their hash.
    pub size: u64,
    pub xxh3: String,
    /// Whether `size` and `xxh3` describe the decompressed content, because the file was compressed after its load.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub is_of_content: bool,
    /// For a local file, the hash of the first 4 KiB of its decompressed content.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub head: Option<String>,
    pub modified: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changed: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub etag: Option<String>,
    /// If only the file's first epochs are committed, the last of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub through: Option<u64>,
    /// The byte at which its latest range with rows began, and the epoch in which that range ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_part: Option<(u64, u64)>,
    /// The input's name and the query's hash, both empty for a plain load. Format 1 has neither.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reader: Option<(String, String)>,
    /// The name under which the file was first loaded, if it has moved since.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub was: Option<String>,
    /// Whether the file has moved away, and has another record under its new name.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub has_moved: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    pub has_no_rows: bool,
    /// Where change events count twice if they are sent again: the hashes of its last event, and of its snapshot's position.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_event: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<u64>,
}

impl LoadedFile {
    pub fn with_signature(self, signature: &FileSignature) -> Self {
        let FileSignature { modified, changed, id, etag, .. } = signature.clone();
        Self { modified, changed, id, etag, ..self }
    }

    pub fn offset(&self) -> String {
        serde_json::to_string(self).expect("a record has string keys")
    }

    /// Whether the metadata shows that the file is unchanged, so that it need not be read.
    pub fn is_untouched(&self, InputFile { signature, .. }: &InputFile) -> bool {
        // A copy can be given another file's size and modification time, but doing so updates its change time.
        let is_as_written = [self.changed, Some(signature.modified), None].contains(&signature.changed);
        self.size == signature.size
            && if signature.etag.is_some() {
                self.etag == signature.etag
            } else {
                self.modified == signature.modified && is_as_written
            }
    }
}

/// A key of the file log's secondary index.
#[derive(Hash)]
pub enum FileLogKey<'a> {
    Size(u64),
    Hash(&'a str),
    Id(&'a str),
    Head(&'a str),
    /// The modification time in seconds, for a record with no hash of its head.
    Second(u64),
}

impl FileLogKey<'_> {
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
    /// For each key's hash, the names that have or once had a record with that key, oldest first.
    index: HashMap<u64, Vec<Rc<str>>>,
    /// Offsets that are stored with the next rows, since they are not worth a commit of their own.
    pub notes: BTreeMap<String, String>,
}

impl FileLog {
    /// Builds the log from a stream's offsets, and ignores those that are not file records.
    pub fn new(offsets: &BTreeMap<String, String>) -> Self {
        let parse = |(name, offset): (_, &String)| Some((name, serde_json::from_str::<LoadedFile>(offset).ok()?));
        let (mut file_log, mut records): (_, Vec<(&String, _)>) =
            (Self::default(), offsets.iter().filter_map(parse).collect());
        records.sort_by_key(|(_, record)| record.modified);
        for (name, record) in records {
            file_log.add(name, record);
        }
        file_log
    }

    pub fn add(&mut self, name: &str, record: LoadedFile) {
        let name: Rc<str> = name.into();
        let head = record.head.as_deref().map_or(FileLogKey::second_of(record.modified), FileLogKey::Head);
        let keys = [FileLogKey::Size(record.size), FileLogKey::Hash(&record.xxh3), head];
        for key in keys.into_iter().chain(record.id.as_deref().map(FileLogKey::Id)) {
            let names = self.index.entry(key.number()).or_default();
            if names.last() != Some(&name) {
                names.push(name.clone());
            }
        }
        self.records.insert(name, record);
    }

    /// Adds a record that comes with no rows. It is stored as a note with the next commit.
    pub fn note(&mut self, name: &str, record: LoadedFile) {
        self.notes.insert(name.into(), as_note(&record));
        self.add(name, record);
    }

    /// Removes the records that pass `test`. The next commit stores that.
    pub fn forget(&mut self, test: impl Fn(&str, &LoadedFile) -> bool) {
        for (name, _) in self.records.extract_if(.., |name, record| test(name, record)) {
            self.notes.insert(name.to_string(), removal_offset());
        }
        self.index.retain(|_, names| {
            names.retain(|name| self.records.contains_key(name));
            !names.is_empty()
        });
    }

    pub fn get(&self, name: &str) -> Option<&LoadedFile> {
        self.records.get(name)
    }

    pub fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    /// The records of the files that have not moved away.
    pub fn current(&self) -> impl Iterator<Item = (&str, &LoadedFile)> {
        self.records.iter().map(|(name, record)| (&**name, record)).filter(|(_, record)| !record.has_moved)
    }

    /// The current records that may have `key`, newest first.
    pub fn with(&self, key: FileLogKey) -> impl Iterator<Item = (&str, &LoadedFile)> + use<'_> {
        let names = self.index.get(&key.number()).into_iter().flatten().rev();
        names.map(|name| (&**name, &self.records[name])).filter(|(_, record)| !record.has_moved)
    }
}
