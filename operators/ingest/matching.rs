//! Tells which loaded file each file is, by its bytes, wherever it lies now.
//!
//! 1. At a loaded file's path, the same bytes are that file, and more bytes after them are that file grown.
//! 2. At another path they are that file moved, if it is no longer seen at its own and the times agree to the second.
//! 3. If only the times differ, it may be a copy or a second delivery, and the user must say.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::sync::Arc;

use super::format::{self, FileOptions};
use super::hive;
use super::input_file::InputFile;
use super::ledger::{Key, Ledger, Record, file_name};
use crate::error::Result;

/// A file is compared with at most this many replaced ones, to see whether it is one of them that has grown.
const MOST_REPLACED: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relation {
    Same,
    /// It is the loaded file, compressed.
    Compressed,
    Grown,
    /// It only lies where the loaded file did.
    Changed,
}

#[derive(Clone)]
pub struct Match {
    /// That of the loaded file.
    pub name: String,
    pub record: Record,
    pub relation: Relation,
    /// Whether it may as well be another delivery of the same rows.
    pub is_doubtful: bool,
}

pub struct Matcher<'a> {
    pub ledger: &'a Ledger,
    /// The names of all the files that the run sees.
    pub seen: &'a HashSet<&'a str>,
    pub options: &'a FileOptions,
    pub input: &'a str,
    /// Whether the rest of a grown file can be loaded by itself.
    pub takes_growth: bool,
    /// Whether rows that are loaded again would be there twice.
    pub repeats_rows: bool,
    /// The paths at which other bytes lie now, and the loaded files that have been found elsewhere.
    pub replaced: BTreeSet<&'a str>,
    pub found: HashSet<&'a str>,
}

type Entry<'a> = (&'a str, &'a Record);

impl<'a> Matcher<'a> {
    /// `None` for a new file.
    pub fn run(mut self, files: &[&'a InputFile]) -> Result<Vec<Option<Match>>> {
        type Search<'a> = fn(&Matcher<'a>, &InputFile, &str) -> Result<Option<(Entry<'a>, Relation, bool)>>;
        let searches: [Search; 5] = [
            |own, file, name| own.twin(file, name, |record| record.modified == file.stamp.modified),
            |own, file, name| {
                own.twin(file, name, |record| record.modified / 1_000_000_000 == file.stamp.modified / 1_000_000_000)
            },
            Self::renamed,
            Self::compressed,
            Self::copy,
        ];
        let mut all = vec![None; files.len()];
        for (file, name, matched) in unmatched(files, &mut all) {
            let Some(record) = self.ledger.get(name).filter(|record| !record.has_moved) else { continue };
            let relation = if record.is_untouched(file) { Some(Relation::Same) } else { self.relation(file, record)? };
            *matched = relation.map(|relation| Match {
                name: name.into(),
                record: record.clone(),
                relation,
                is_doubtful: false,
            });
            self.replaced.extend(relation.is_none().then_some(name));
            file.release();
        }
        for search in searches {
            for (file, name, matched) in unmatched(files, &mut all) {
                if let Some(((name, record), relation, is_doubtful)) = search(&self, file, name)? {
                    self.found.insert(name);
                    *matched = Some(Match { name: name.into(), record: record.clone(), relation, is_doubtful });
                }
                file.release();
            }
        }
        for (file, name, matched) in unmatched(files, &mut all) {
            let relation = match self.ledger.get(name) {
                Some(record) if record.has_moved && self.relation(file, record)? == Some(Relation::Same) => {
                    Relation::Same
                }
                Some(record) if !record.has_moved && !self.found.contains(name) && !record.has_no_rows => {
                    Relation::Changed
                }
                _ => continue,
            };
            *matched = self.ledger.get(name).map(|record| Match {
                name: name.into(),
                record: record.clone(),
                relation,
                is_doubtful: false,
            });
        }
        Ok(all)
    }

    /// How a file stands to a loaded one, if it begins with that one's bytes.
    fn relation(&self, file: &InputFile, record: &Record) -> Result<Option<Relation>> {
        if record.size == file.length {
            return Ok((file.hash()? == record.xxh3).then_some(Relation::Same));
        } else if record.size > file.stamp.size || file.hash_of(record.size)? != record.xxh3 {
            return Ok(None);
        } else if record.size > file.length {
            return Ok(Some(Relation::Same));
        }
        let continues =
            || format::continues(&Arc::new(file.open()?), &(record.size..file.length), self.options.encoding);
        Ok((self.takes_growth && continues().map_err(|error| error.at(&file.shown))?).then_some(Relation::Grown))
    }

    /// The files with `key` that are no longer seen at their paths, and have not been found.
    fn missing<'b>(&'b self, key: Key) -> impl Iterator<Item = Entry<'a>> + use<'a, 'b> {
        self.ledger.with(key).filter(|(name, record)| {
            (!self.seen.contains(name) || self.replaced.contains(name))
                && !self.found.contains(name)
                && record.reader.as_ref().is_none_or(|(input, _)| input == self.input)
        })
    }

    /// A missing file with the same bytes.
    fn twin(
        &self,
        file: &InputFile,
        name: &str,
        is_wanted: impl Fn(&Record) -> bool,
    ) -> Result<Option<(Entry<'a>, Relation, bool)>> {
        if self.ledger.with(Key::Size(file.length)).next().is_none() {
            return Ok(None);
        }
        let hash = file.hash()?;
        let mut twins = self.missing(Key::Hash(hash));
        let twin = twins.find(|(old, record)| record.xxh3 == hash && is_wanted(record) && !hive::differ(name, old));
        Ok(twin.map(|(old, record)| {
            // Two files of one second that both still exist differ in more than a copy's precision.
            let is_fine = [record.modified, file.stamp.modified].iter().all(|time| time % 1_000_000_000 != 0);
            let is_other = is_fine && record.modified / 1000 != file.stamp.modified / 1000;
            ((old, record), Relation::Same, is_other && !self.replaced.contains(old) && Path::new(old).exists())
        }))
    }

    /// A missing file that the file system knows it to be, though it has been written to since.
    fn renamed(&self, file: &InputFile, name: &str) -> Result<Option<(Entry<'a>, Relation, bool)>> {
        let is_it = |(_, record): &Entry| record.id == file.stamp.id;
        let Some((old, record)) = file.stamp.id.as_ref().and_then(|id| self.missing(Key::Id(id)).find(is_it)) else {
            return Ok(None);
        };
        Ok(self.relation(file, record)?.map(|relation| ((old, record), relation, hive::differ(name, old))))
    }

    /// A missing file that it holds. `gzip` and `zstd` keep a file's time, and add to its name.
    fn compressed(&self, file: &InputFile, name: &str) -> Result<Option<(Entry<'a>, Relation, bool)>> {
        let Some((stem, "gz" | "zst" | "gzip" | "zstd")) = file_name(name).rsplit_once('.') else { return Ok(None) };
        let candidates = || self.missing(Key::second_of(file.stamp.modified)).chain(self.missing(Key::FileName(stem)));
        let Some(hash) = candidates().next().map(|_| file.hash_of_content()).transpose()?.flatten() else {
            return Ok(None);
        };
        let found = candidates().find(|(old, record)| record.xxh3 == hash && !hive::differ(name, old));
        Ok(found.map(|entry| {
            (entry, Relation::Compressed, entry.1.modified / 1_000_000_000 != file.stamp.modified / 1_000_000_000)
        }))
    }

    /// A missing file that it may be a later copy of, with or without more rows.
    fn copy(&self, file: &InputFile, name: &str) -> Result<Option<(Entry<'a>, Relation, bool)>> {
        if let Some((entry, ..)) = self.twin(file, name, |record| !record.has_no_rows)? {
            return Ok(Some((entry, Relation::Same, true)));
        }
        let namesake = self.missing(Key::FileName(file_name(name))).next().filter(|_| self.repeats_rows);
        let replaced =
            self.replaced.iter().filter(|old| !self.found.contains(*old) && **old != name).take(MOST_REPLACED);
        for (old, record) in replaced.filter_map(|old| Some((*old, self.ledger.get(old)?))).chain(namesake) {
            if !record.has_no_rows && !hive::differ(name, old) && self.relation(file, record)? == Some(Relation::Grown)
            {
                return Ok(Some(((old, record), Relation::Grown, true)));
            }
        }
        Ok(None)
    }
}

fn unmatched<'a, 'b>(
    files: &'b [&'a InputFile],
    all: &'b mut [Option<Match>],
) -> impl Iterator<Item = (&'a InputFile, &'a str, &'b mut Option<Match>)> {
    let unmatched = files.iter().zip(all).filter(|(_, matched)| matched.is_none());
    unmatched.filter_map(|(file, matched)| Some((*file, file.name()?, matched)))
}
