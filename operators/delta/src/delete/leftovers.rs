//! Finds the files outside the log that a purge removes.

use std::collections::HashSet;
use std::path::Path;

use differential_deltalake_core::error::{ErrorKind, Result};
use futures::TryStreamExt;

use super::condition::Condition;
use crate::data_files::encode;
use crate::log::actions::{Add, encode_path};
use crate::log::snapshot::Snapshot;
use crate::log::{self, CommitFile, LogListing, file_name};
use crate::maintenance::table_files::{FileKind, ReferencedFiles, inner_tables, is_named_by_trino, is_parquet, kind};
use crate::maintenance::unreferenced_files::MAX_UNCOMMITTED_AGE_MS;
use crate::store::{ListedFile, Store};
use crate::stream::{run_record, side_files};
use crate::{runtime, stored_index, stored_state};

/// A file that is younger than this many milliseconds may be a running writer's.
pub const RECENT_MS: i64 = MAX_UNCOMMITTED_AGE_MS;

#[derive(Default)]
pub struct Leftovers {
    /// The files that only earlier versions need, and those that writers have given up.
    pub unused: Vec<ListedFile>,
    /// Files of rows that no commit names, and that may be waiting for one or be another program's.
    pub uncommitted: Vec<ListedFile>,
    /// Files that are no longer needed, and lie behind a symbolic link.
    linked: Vec<String>,
    pub inner_tables: Vec<String>,
}

/// Adds the files that some commits name. With `state`, that includes the files of the dataflows' state.
fn add_commits(store: &Store, files: &mut ReferencedFiles, versions: Vec<u64>, state: bool) -> Result<()> {
    let mut commits = CommitFile::read_all(store, versions);
    while let Some((_, commit)) = store.block(commits.try_next())? {
        for line in commit.iter().flat_map(|commit| &commit.lines) {
            files.add_line(line);
            if state {
                files.add_state(store, line)?;
            }
        }
    }
    Ok(())
}

/// The files that the versions from `first` to `last` need.
pub fn needed(store: &Store, first: &Snapshot, last: u64) -> Result<ReferencedFiles> {
    let mut needed = ReferencedFiles::default();
    needed.add_version(store, first, false)?;
    add_commits(store, &mut needed, (first.version() + 1..=last).collect(), true).map(|()| needed)
}

fn folder_name(path: &str) -> Option<&str> {
    path.starts_with(side_files::FOLDER).then(|| path.rsplit('/').nth(1))?
}

impl Leftovers {
    /// Sorts out the files of `all`, which is a listing of the table. `first` is the oldest version that stays.
    pub fn find(store: &Store, all: &[ListedFile], first: &Snapshot) -> Result<Self> {
        let (log, inner) = (store.block(LogListing::read(store))?, inner_tables(all));
        let needed = needed(store, first, log.latest().unwrap_or(0))?;
        let is_own = |file: &&ListedFile| !inner.iter().any(|table| file.path.starts_with(table));
        let files = all.iter().filter(is_own).map(|file| (file, side_files::original_path(&file.path)));
        let mut files: Vec<_> = files.filter(|(_, path)| !needed.may_reference(path)).collect();
        let index: Vec<_> = files.extract_if(.., |(_, path)| folder_name(path) == Some(stored_index::FOLDER)).collect();
        // The log may name a data file of any name.
        let may_be_data = |path: &str| !path.starts_with(log::FOLDER) && !path.starts_with(side_files::FOLDER);
        files.retain(|(_, path)| {
            (kind(path) != FileKind::Other || may_be_data(path)) && folder_name(path) != Some(run_record::FOLDER)
        });

        let mut past = ReferencedFiles::default();
        if !files.is_empty() {
            past =
                first.removals(|past: &mut ReferencedFiles, own| past.add(&own.path, own.deletion_vector.as_ref()))?;
            // The state of the log's first version is named only by its checkpoint.
            if let Some(oldest) = log.checkpoints.first().filter(|_| !log.commits.contains(&0)) {
                past.add_version(store, &Snapshot::at(store, *oldest)?, true)?;
            }
            let has_state = files.iter().any(|(_, path)| folder_name(path) == Some(stored_state::FOLDER));
            add_commits(store, &mut past, log.commits.range(..=first.version()).copied().collect(), has_state)?;
        }
        let mut found = Self {
            inner_tables: inner.iter().map(|own| own.trim_end_matches('/').into()).collect(),
            ..Self::default()
        };
        found.inner_tables.sort();
        found.add_index(store, index.into_iter().map(|(file, _)| file).collect(), &needed)?;
        files.retain(|(_, path)| kind(path) != FileKind::Other || past.paths.contains(&**path));
        for (file, path) in files {
            let (is_ours, is_recent) = (kind(&path) != FileKind::Parquet, file.modified > runtime::now() - RECENT_MS);
            let has_rows = is_parquet(file_name(&path)) && !path.starts_with(side_files::FOLDER);
            if !past.paths.contains(&*path) && (is_recent || !is_ours) {
                // A put's temporary file may be a commit or a checkpoint, which have statistics.
                found.uncommitted.extend((has_rows || path.ends_with(".tmp")).then(|| file.clone()));
            } else if store.holds(&file.path) {
                found.unused.push(file.clone());
            } else {
                found.linked.push(file.path.clone());
            }
        }
        Ok(found)
    }

    /// Adds the runs of the stored indexes that cover a file which is not `needed`.
    fn add_index(&mut self, store: &Store, files: Vec<&ListedFile>, needed: &ReferencedFiles) -> Result<()> {
        let (mut kept, mut outdated) = (HashSet::new(), HashSet::new());
        for (file, run) in files.iter().filter_map(|file| Some((file, file.path.strip_suffix(".run")?))) {
            let covered = store.block(store.get(&file.path))?.and_then(|bytes| stored_index::covered_paths(&bytes));
            let is_current = covered.is_some_and(|paths| paths.iter().all(|path| needed.may_reference(path)));
            if is_current {
                kept.insert(run)
            } else {
                outdated.insert(run)
            };
        }
        for file in files {
            let run = file.path.strip_suffix(".run").or(file.path.rsplit_once('-').map(|(run, _)| run));
            let is_abandoned = |run| !kept.contains(run) && file.modified < runtime::now() - RECENT_MS;
            if run.is_some_and(|run| outdated.contains(run) || is_abandoned(run)) && store.holds(&file.path) {
                self.unused.push(file.clone());
            }
        }
        Ok(())
    }

    /// Sorts out the uncommitted files. It returns those that one of our writers may be about to commit, those that can go at
    /// once with all that is unused, and those that may hold an erased row and must stay.
    ///
    /// A file may hold rows of any earlier delete. So it goes whatever it holds if it is abandoned, as ours are that were written
    /// before `abandoned_before`. Any other is searched for rows that meet the condition.
    pub fn sort_out(
        self,
        store: &Store,
        condition: &mut Condition,
        abandoned_before: i64,
    ) -> Result<(Vec<ListedFile>, Vec<ListedFile>, Vec<String>)> {
        let Self { mut unused, uncommitted, linked: mut left, .. } = self;
        let mut ours = Vec::new();
        for file in uncommitted {
            let is_ours = kind(&side_files::original_path(&file.path)) != FileKind::Parquet;
            let is_abandoned = match is_ours {
                true => file.path.ends_with(".tmp") || file.modified < abandoned_before,
                false => is_named_as_data(&file.path) && file.modified < runtime::now() - RECENT_MS,
            };
            match () {
                () if !is_abandoned && has_rows(store, &file, condition)? == Some(false) => {}
                () if !store.block(store.exists(&file.path))? => {}
                () if !store.holds(&file.path) || !(is_ours || is_abandoned) => left.push(file.path),
                () if is_ours && !file.path.ends_with(".tmp") => ours.push(file),
                () => unused.push(file),
            }
        }
        Ok((ours, unused, left))
    }
}

/// Whether a file has the name and the place that Spark, Trino and `deltalake` give to a table's data. Any other may be a
/// user's own.
fn is_named_as_data(path: &str) -> bool {
    let (name, mut folders) = (file_name(path), path.rsplit('/').skip(1));
    // With column mapping, Spark puts each file into a folder of two random characters.
    let is_of_data = |folder: &str| folder.contains('=') || folder == encode::CHANGE_FOLDER || folder.len() == 2;
    (name.starts_with("part-") || name.starts_with("cdc-") || is_named_by_trino(name)) && folders.all(is_of_data)
}

/// Whether a file that is in no commit has a row that meets the condition. `None` if it cannot be read as the table's.
fn has_rows(store: &Store, file: &ListedFile, condition: &mut Condition) -> Result<Option<bool>> {
    let add = Add {
        path: encode_path(&file.path),
        partition_values: encode::folder_values(&file.path),
        size: file.size as i64,
        ..Add::default()
    };
    let found = condition.candidate(&add).and_then(|file| condition.find(store, file.as_slice(), &|| {}));
    match found {
        Err(error) if error.kind() == ErrorKind::Storage => Err(error),
        found => Ok(found.ok().map(|found| found.iter().any(|rows| !rows.is_empty()))),
    }
}

/// Removes a local table's partition folders that are empty, since their names hold values.
pub fn remove_empty_partitions(store: &Store) {
    fn visit(folder: &Path) {
        for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let holds_rows = name.contains('=') || name == encode::CHANGE_FOLDER;
            if holds_rows && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                visit(&entry.path());
                // It fails unless the folder is empty.
                _ = std::fs::remove_dir(entry.path());
            } else if let Some(of) = name.strip_prefix('.').and_then(|name| name.strip_suffix(".crc"))
                && !folder.join(of).exists()
            {
                // Hadoop's checksum of a file that is gone would keep the folder.
                _ = std::fs::remove_file(entry.path());
            }
        }
    }
    store.local_path("").iter().for_each(|folder| visit(folder));
}
