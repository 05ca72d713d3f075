//! Tells which loaded file each file is, by its bytes, wherever it lies now.
//!
//! 1. At a loaded file's path, the same bytes are that file, and more bytes after them are that file grown.
//! 2. At another path they are that file moved, if it is no longer seen at its own and the times agree to the second.
//!    It may have been compressed, and if it has kept its inode or its name, it may have grown.
//! 3. If only the times differ, it may be a copy or a second delivery, and the user must say.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::sync::Arc;

use differential_deltalake_core::error::Result;
use differential_deltalake_formats::{self as formats, Extent, FileOptions};

use super::file_log::{FileLog, Key, LoadedFile};
use super::hive_folders;
use super::input_file::{InputFile, Origin, hash_bytes};

/// A file is compared with at most this many that begin as it does, to see whether it is one of them that has grown.
const MOST_ALIKE: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Relation {
    Same,
    /// It is the loaded file, compressed or decompressed.
    Repacked,
    Grown,
    /// It is the loaded file, grown and then compressed.
    GrownWithin,
    /// It only lies where the loaded file did.
    Changed,
}

#[derive(Clone)]
pub struct Match {
    /// That of the loaded file.
    pub name: String,
    pub record: LoadedFile,
    pub relation: Relation,
    /// Whether it may as well be another delivery of the same rows.
    pub is_doubtful: bool,
}

pub struct Matcher<'a> {
    pub file_log: &'a FileLog,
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

type FileLogEntry<'a> = (&'a str, &'a LoadedFile);

impl<'a> Matcher<'a> {
    /// `None` for a new file. The `others` are seen, but are not to be read now.
    pub fn run(mut self, files: &[&'a InputFile], others: &'a [InputFile]) -> Result<Vec<Option<Match>>> {
        type Search<'a> = fn(&Matcher<'a>, &InputFile, &str) -> Result<Option<(FileLogEntry<'a>, Relation, bool)>>;
        let searches: [Search; 5] = [
            |own, file, name| own.twin(file, name, |record| record.modified == file.stamp.modified),
            |own, file, name| {
                own.twin(file, name, |record| record.modified / 1_000_000_000 == file.stamp.modified / 1_000_000_000)
            },
            Self::renamed,
            |own, file, name| {
                let copy = own.twin(file, name, |record| !record.has_no_rows)?;
                Ok(copy.map(|(entry, relation, _)| (entry, relation, true)))
            },
            Self::by_head,
        ];
        let mut all = vec![None; files.len()];
        for (file, name, matched) in unmatched(files, &mut all) {
            let Some(record) = self.file_log.get(name).filter(|record| !record.has_moved) else { continue };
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
        let has_unmatched = all.iter().any(Option::is_none);
        for other in others.iter().filter(|_| has_unmatched) {
            if let Some((name, record)) = other.name().and_then(|name| Some((name, self.file_log.get(name)?)))
                && !record.is_untouched(other)
                && matches!(other.origin, Origin::Local(_))
                && other.hash_of(record.size).is_ok_and(|hash| hash != record.xxh3)
            {
                self.replaced.insert(name);
            }
        }
        for search in searches.into_iter().filter(|_| !self.file_log.is_empty()) {
            for (file, name, matched) in unmatched(files, &mut all) {
                if let Some(((name, record), relation, is_doubtful)) = search(&self, file, name)? {
                    self.found.insert(name);
                    *matched = Some(Match { name: name.into(), record: record.clone(), relation, is_doubtful });
                }
                file.release();
            }
        }
        for (file, name, matched) in unmatched(files, &mut all) {
            let relation = match self.file_log.get(name) {
                Some(record) if record.has_moved && self.relation(file, record)? == Some(Relation::Same) => {
                    Relation::Same
                }
                Some(record) if !record.has_moved && !self.found.contains(name) && !record.has_no_rows => {
                    Relation::Changed
                }
                _ => continue,
            };
            *matched = self.file_log.get(name).map(|record| Match {
                name: name.into(),
                record: record.clone(),
                relation,
                is_doubtful: false,
            });
        }
        Ok(all)
    }

    /// How a file stands to a loaded one, if it begins with that one's bytes.
    fn relation(&self, file: &InputFile, record: &LoadedFile) -> Result<Option<Relation>> {
        if record.is_of_content {
            return self.relation_within(file, record);
        } else if record.size == file.length {
            return Ok((file.hash()? == record.xxh3).then_some(Relation::Same));
        } else if record.size > file.stamp.size || file.hash_of(record.size)? != record.xxh3 {
            return Ok(None);
        } else if record.size > file.length {
            return Ok(Some(Relation::Same));
        }
        Ok(self.continues(file, (record.size..file.length).into())?.then_some(Relation::Grown))
    }

    /// How a compressed file stands to a loaded one, if it holds that one's bytes at its start.
    fn relation_within(&self, file: &InputFile, record: &LoadedFile) -> Result<Option<Relation>> {
        let extent = Extent { start: record.size, end: file.length, starts_in_content: true };
        Ok(match file.hash_of_content(record.size)?.filter(|(hash, _)| *hash == record.xxh3) {
            Some((_, false)) => Some(Relation::Repacked),
            Some((_, true)) => self.continues(file, extent)?.then_some(Relation::GrownWithin),
            None => None,
        })
    }

    fn continues(&self, file: &InputFile, extent: Extent) -> Result<bool> {
        let continues = || formats::continues(&Arc::new(file.open()?), &extent, self.options.encoding);
        Ok(self.takes_growth && continues().map_err(|error| error.at(&file.shown))?)
    }

    /// Whether a missing file still lies at its path, where this run does not look.
    fn is_still_there(&self, name: &str, record: &LoadedFile) -> bool {
        !self.replaced.contains(name) && Path::new(name).metadata().is_ok_and(|metadata| metadata.len() >= record.size)
    }

    /// The files with `key` that are no longer seen at their paths, and have not been found.
    fn missing<'b>(&'b self, key: Key) -> impl Iterator<Item = FileLogEntry<'a>> + use<'a, 'b> {
        self.file_log.with(key).filter(|(name, record)| {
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
        is_wanted: impl Fn(&LoadedFile) -> bool,
    ) -> Result<Option<(FileLogEntry<'a>, Relation, bool)>> {
        if self.file_log.with(Key::Size(file.length)).next().is_none() {
            return Ok(None);
        }
        let hash = file.hash()?;
        let mut twins = self.missing(Key::Hash(hash));
        let twin =
            twins.find(|(old, record)| record.xxh3 == hash && is_wanted(record) && !hive_folders::differ(name, old));
        Ok(twin.map(|(old, record)| {
            // A copy that is given the time of its original has its metadata changed later.
            let is_original = record.id != file.stamp.id && file.stamp.changed == Some(file.stamp.modified);
            ((old, record), Relation::Same, is_original && self.is_still_there(old, record))
        }))
    }

    /// A missing file that the file system knows it to be, though it has been written to since.
    fn renamed(&self, file: &InputFile, name: &str) -> Result<Option<(FileLogEntry<'a>, Relation, bool)>> {
        let is_it = |(_, record): &FileLogEntry| record.id == file.stamp.id;
        let Some((old, record)) = file.stamp.id.as_ref().and_then(|id| self.missing(Key::Id(id)).find(is_it)) else {
            return Ok(None);
        };
        Ok(self.relation(file, record)?.map(|relation| ((old, record), relation, hive_folders::differ(name, old))))
    }

    /// A missing file that begins as it does: it may be that file compressed or decompressed, or a copy that has grown.
    fn by_head(&self, file: &InputFile, name: &str) -> Result<Option<(FileLogEntry<'a>, Relation, bool)>> {
        let Origin::Local(_) = file.origin else { return Ok(None) };
        let (head, is_compressed) = file.head()?;
        // A short file has a shorter head than what it grows into, and ends at one of that one's line ends.
        let ends = memchr::memchr2_iter(b'\n', b'\r', &head).flat_map(|at| [at, at + 1]).chain([head.len()]);
        let short = ends.rev().filter(|end| self.file_log.with(Key::Size(*end as u64)).next().is_some());
        let (own, short): (_, Vec<_>) = (hash_bytes(&head), short.map(|end| hash_bytes(&head[..end])).collect());
        let keys =
            short.iter().map(|hash| Key::Hash(hash)).chain([Key::Head(&own), Key::second_of(file.stamp.modified)]);
        let replaced = self.replaced.iter().filter(|old| !self.found.contains(*old));
        let alike = keys
            .flat_map(|key| self.missing(key))
            .chain(replaced.filter_map(|old| Some((*old, self.file_log.get(old)?))));
        for (old, record) in alike.filter(|(old, record)| !record.has_no_rows && *old != name).take(MOST_ALIKE) {
            let is_of_its_time = record.modified / 1_000_000_000 == file.stamp.modified / 1_000_000_000;
            let is_named_after =
                [Some(old), record.was.as_deref()].into_iter().flatten().any(|old| name.starts_with(old));
            let relation = match old.strip_prefix(name) {
                _ if hive_folders::differ(name, old) => None,
                Some(".gz" | ".zst") if record.head.as_ref() == Some(&own) && is_of_its_time => {
                    Some(Relation::Repacked)
                }
                _ if is_compressed => self.relation_within(file, record)?,
                _ => self.relation(file, record)?,
            };
            match relation {
                Some(Relation::Repacked) => return Ok(Some(((old, record), Relation::Repacked, !is_of_its_time))),
                Some(grown @ (Relation::Grown | Relation::GrownWithin))
                    if (is_named_after || self.repeats_rows) && !self.is_still_there(old, record) =>
                {
                    return Ok(Some(((old, record), grown, !is_named_after)));
                }
                _ => {}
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
