//! Matches input files to the file log's records by content, so that moved and grown files are recognized.
//!
//! 1. At a loaded file's path, the same bytes mean the same file, and further bytes mean that it has grown.
//! 2. At another path, the same bytes mean that the file has moved, if it is gone from its old path and the
//!    modification times agree to the second. It may have been compressed. If it has kept its inode or its name, it
//!    may also have grown.
//! 3. If only the times differ, the file may be a copy or a second delivery, and the user must say which.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;
use std::sync::Arc;

use differential_deltalake_core::error::Result;
use differential_deltalake_formats::{self as formats, Extent, FileOptions, OnChanged};

use super::file_log::{FileLog, FileLogKey, LoadedFile};
use super::hive_folders;
use super::input_file::{FileOrigin, InputFile, hash_bytes};

/// To detect growth, a file is compared with at most this many loaded files that begin with the same bytes.
const MAX_CANDIDATES: usize = 16;

/// How an input file relates to a loaded file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileRelation {
    Same,
    /// It is the loaded file, compressed or decompressed.
    Repacked,
    Grown,
    /// It is the loaded file, grown and then compressed.
    GrownWithin,
    /// It has the loaded file's path, but other content.
    Changed,
}

#[derive(Clone)]
pub struct FileMatch {
    /// The loaded file's name.
    pub name: String,
    pub record: LoadedFile,
    pub relation: FileRelation,
    /// Whether the file may instead be a second delivery of the same rows.
    pub is_ambiguous: bool,
}

pub struct FileMatcher<'a> {
    pub file_log: &'a FileLog,
    /// The names of all the files that the run sees.
    pub seen: &'a HashSet<&'a str>,
    pub options: &'a FileOptions,
    pub input: &'a str,
    /// Whether the appended part of a grown file can be loaded by itself.
    pub takes_growth: bool,
    /// Whether loading rows again would duplicate them.
    pub repeats_rows: bool,
    /// The loaded paths that now hold other bytes, and the loaded files that have been found at another path.
    pub replaced: BTreeSet<&'a str>,
    pub found: HashSet<&'a str>,
}

type FileLogEntry<'a> = (&'a str, &'a LoadedFile);

impl<'a> FileMatcher<'a> {
    /// Returns each file's match, or `None` for a new file. The `others` were listed too, but are not read now.
    pub fn run(mut self, files: &[&'a InputFile], others: &'a [InputFile]) -> Result<Vec<Option<FileMatch>>> {
        type Search<'a> =
            fn(&FileMatcher<'a>, &InputFile, &str) -> Result<Option<(FileLogEntry<'a>, FileRelation, bool)>>;
        let searches: [Search; 5] = [
            |own, file, name| own.same_content(file, name, |record| record.modified == file.signature.modified),
            |own, file, name| {
                own.same_content(file, name, |record| {
                    record.modified / 1_000_000_000 == file.signature.modified / 1_000_000_000
                })
            },
            Self::renamed,
            |own, file, name| {
                let copy = own.same_content(file, name, |record| !record.has_no_rows)?;
                Ok(copy.map(|(entry, relation, _)| (entry, relation, true)))
            },
            Self::by_head,
        ];
        let mut all = vec![None; files.len()];
        for (file, name, matched) in unmatched(files, &mut all) {
            let Some(record) = self.file_log.get(name).filter(|record| !record.has_moved) else { continue };
            let is_other = record.id != file.signature.id || file.signature.etag.is_some();
            let relation = match () {
                () if record.is_untouched(file) => Some(FileRelation::Same),
                () if is_other && self.options.on_changed == OnChanged::Add => None,
                () => self.relation(file, record)?,
            };
            *matched = relation.map(|relation| FileMatch {
                name: name.into(),
                record: record.clone(),
                relation,
                is_ambiguous: false,
            });
            if relation.is_none() {
                self.replaced.insert(name);
            }
            file.release();
        }
        let has_unmatched = all.iter().any(Option::is_none);
        for other in others.iter().filter(|_| has_unmatched) {
            if let Some((name, record)) = other.name().and_then(|name| Some((name, self.file_log.get(name)?)))
                && !record.is_untouched(other)
                && matches!(other.origin, FileOrigin::Local(_))
                && other.hash_of(record.size).is_ok_and(|hash| hash != record.xxh3)
            {
                self.replaced.insert(name);
            }
        }
        for search in searches.into_iter().filter(|_| !self.file_log.is_empty()) {
            for (file, name, matched) in unmatched(files, &mut all) {
                if let Some(((name, record), relation, is_ambiguous)) = search(&self, file, name)? {
                    self.found.insert(name);
                    *matched = Some(FileMatch { name: name.into(), record: record.clone(), relation, is_ambiguous });
                }
                file.release();
            }
        }
        for (file, name, matched) in unmatched(files, &mut all) {
            let relation = match self.file_log.get(name) {
                Some(record) if record.has_moved && self.relation(file, record)? == Some(FileRelation::Same) => {
                    FileRelation::Same
                }
                Some(record) if !record.has_moved && !self.found.contains(name) && !record.has_no_rows => {
                    FileRelation::Changed
                }
                _ => continue,
            };
            *matched = self.file_log.get(name).map(|record| FileMatch {
                name: name.into(),
                record: record.clone(),
                relation,
                is_ambiguous: false,
            });
        }
        Ok(all)
    }

    /// How a file relates to a loaded one, if it begins with the loaded bytes.
    fn relation(&self, file: &InputFile, record: &LoadedFile) -> Result<Option<FileRelation>> {
        if record.is_of_content {
            return self.relation_within(file, record);
        } else if record.size == file.length {
            return Ok((file.hash()? == record.xxh3).then_some(FileRelation::Same));
        } else if record.size > file.signature.size || file.hash_of(record.size)? != record.xxh3 {
            return Ok(None);
        } else if record.size > file.length {
            return Ok(Some(FileRelation::Same));
        }
        Ok(self.continues(file, (record.size..file.length).into())?.then_some(FileRelation::Grown))
    }

    /// How a compressed file relates to a loaded one, if its content begins with the loaded bytes.
    fn relation_within(&self, file: &InputFile, record: &LoadedFile) -> Result<Option<FileRelation>> {
        let extent = Extent { start: record.size, end: file.length, starts_in_content: true };
        Ok(match file.hash_of_content(record.size)?.filter(|(hash, _)| *hash == record.xxh3) {
            Some((_, false)) => Some(FileRelation::Repacked),
            Some((_, true)) => self.continues(file, extent)?.then_some(FileRelation::GrownWithin),
            None => None,
        })
    }

    fn continues(&self, file: &InputFile, extent: Extent) -> Result<bool> {
        let continues = || formats::continues(&Arc::new(file.open()?), &extent, self.options.encoding);
        Ok(self.takes_growth && continues().map_err(|error| error.at(&file.shown))?)
    }

    /// Whether a file that this run did not list still exists at its path.
    fn is_still_there(&self, name: &str, record: &LoadedFile) -> bool {
        !self.replaced.contains(name) && Path::new(name).metadata().is_ok_and(|metadata| metadata.len() >= record.size)
    }

    /// The loaded files with `key` that are no longer listed at their paths, and have not been matched yet.
    fn missing<'b>(&'b self, key: FileLogKey) -> impl Iterator<Item = FileLogEntry<'a>> + use<'a, 'b> {
        self.file_log.with(key).filter(|(name, record)| {
            (!self.seen.contains(name) || self.replaced.contains(name))
                && !self.found.contains(name)
                && record.reader.as_ref().is_none_or(|(input, _)| input == self.input)
        })
    }

    /// Finds a missing file with the same bytes.
    fn same_content(
        &self,
        file: &InputFile,
        name: &str,
        is_wanted: impl Fn(&LoadedFile) -> bool,
    ) -> Result<Option<(FileLogEntry<'a>, FileRelation, bool)>> {
        if self.file_log.with(FileLogKey::Size(file.length)).next().is_none() {
            return Ok(None);
        }
        let hash = file.hash()?;
        let mut candidates = self.missing(FileLogKey::Hash(hash));
        let same_content = candidates
            .find(|(old, record)| record.xxh3 == hash && is_wanted(record) && !hive_folders::differ(name, old));
        Ok(same_content.map(|(old, record)| {
            // A copy that is given its original's modification time has a later change time.
            let is_original = record.id != file.signature.id && file.signature.changed == Some(file.signature.modified);
            ((old, record), FileRelation::Same, is_original && self.is_still_there(old, record))
        }))
    }

    /// Finds a missing file with the same inode, which may have been written to since.
    fn renamed(&self, file: &InputFile, name: &str) -> Result<Option<(FileLogEntry<'a>, FileRelation, bool)>> {
        let is_it = |(_, record): &FileLogEntry| record.id == file.signature.id;
        let Some((old, record)) =
            file.signature.id.as_ref().and_then(|id| self.missing(FileLogKey::Id(id)).find(is_it))
        else {
            return Ok(None);
        };
        Ok(self.relation(file, record)?.map(|relation| ((old, record), relation, hive_folders::differ(name, old))))
    }

    /// Finds a missing file with the same first bytes. It may have been compressed or decompressed, or copied and
    /// grown.
    fn by_head(&self, file: &InputFile, name: &str) -> Result<Option<(FileLogEntry<'a>, FileRelation, bool)>> {
        let FileOrigin::Local(_) = file.origin else { return Ok(None) };
        let (head, is_compressed) = file.head()?;
        // A file that was shorter than the head is a prefix of it, and ends at one of its line ends.
        let ends = memchr::memchr2_iter(b'\n', b'\r', &head).flat_map(|at| [at, at + 1]).chain([head.len()]);
        let short = ends.rev().filter(|end| self.file_log.with(FileLogKey::Size(*end as u64)).next().is_some());
        let (own, short): (_, Vec<_>) = (hash_bytes(&head), short.map(|end| hash_bytes(&head[..end])).collect());
        let keys = short
            .iter()
            .map(|hash| FileLogKey::Hash(hash))
            .chain([FileLogKey::Head(&own), FileLogKey::second_of(file.signature.modified)]);
        let replaced = self.replaced.iter().filter(|old| !self.found.contains(*old));
        let alike = keys
            .flat_map(|key| self.missing(key))
            .chain(replaced.filter_map(|old| Some((*old, self.file_log.get(old)?))));
        for (old, record) in alike.filter(|(old, record)| !record.has_no_rows && *old != name).take(MAX_CANDIDATES) {
            let is_of_its_time = record.modified / 1_000_000_000 == file.signature.modified / 1_000_000_000;
            let is_named_after =
                [Some(old), record.was.as_deref()].into_iter().flatten().any(|old| name.starts_with(old));
            let relation = match old.strip_prefix(name) {
                _ if hive_folders::differ(name, old) => None,
                Some(".gz" | ".zst") if record.head.as_ref() == Some(&own) && is_of_its_time => {
                    Some(FileRelation::Repacked)
                }
                _ if is_compressed => self.relation_within(file, record)?,
                _ => self.relation(file, record)?,
            };
            match relation {
                Some(FileRelation::Repacked) => {
                    return Ok(Some(((old, record), FileRelation::Repacked, !is_of_its_time)));
                }
                Some(grown @ (FileRelation::Grown | FileRelation::GrownWithin))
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
    all: &'b mut [Option<FileMatch>],
) -> impl Iterator<Item = (&'a InputFile, &'a str, &'b mut Option<FileMatch>)> {
    let unmatched = files.iter().zip(all).filter(|(_, matched)| matched.is_none());
    unmatched.filter_map(|(file, matched)| Some((*file, file.name()?, matched)))
}
