//! Finds the files that no version since a cutoff time needs, for vacuum.
//!
//! A file can be removed only if the log has referenced it or it has one of this library's names, and then only if:
//!
//! - it is live neither now nor in the version that was the latest at the cutoff, as data, a deletion vector or a
//!   stream's state;
//! - no `remove` since the cutoff names it, or its deletion vector; and
//! - the log named it before the cutoff, or else it is too old to be waiting for its commit.

use std::collections::{HashMap, HashSet};

use differential_deltalake_core::error::{ErrorKind, Result};
use futures::{StreamExt, TryStreamExt};
use uuid::Uuid;

use super::log_cleanup::LogFiles;
use crate::committer_io::RECHECK_STAGED_AFTER_MS;
use crate::data_files::encode::{CHANGE_FOLDER, parse_name};
use crate::deletion_vectors;
use crate::log::actions::{CommitLine, VectorDescriptor, decode_path, is_absolute};
use crate::log::snapshot::Snapshot;
use crate::log::{self, CommitFile};
use crate::store::{ListedFile, PARALLEL, Store};
use crate::stored_state;
use crate::stream::progress::StreamCounter;
use crate::stream::side_files;
use crate::stream::state_manifest::StateManifest;

/// A file is assumed to wait at most this many milliseconds for its commit. A commit that took longer first checks that
/// its files still exist.
pub const MAX_UNCOMMITTED_AGE_MS: i64 = 24 * 3_600_000;

/// A set of files that the log references.
#[derive(Default)]
struct ReferencedFiles {
    paths: HashSet<String>,
    /// The file name of each absolute path, since such a path may point into this table's own folder.
    elsewhere: HashSet<String>,
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

impl ReferencedFiles {
    fn add(&mut self, uri: &str, vector: Option<&VectorDescriptor>) {
        self.add_path(decode_path(uri.trim_start_matches("./")));
        // A vector with a damaged name references no file.
        if let Some(Ok(Some(path))) = vector.map(deletion_vectors::path) {
            self.add_path(path);
        }
    }

    fn add_path(&mut self, path: String) {
        if is_absolute(&path) {
            self.elsewhere.insert(file_name(&path).into());
        } else {
            self.paths.insert(path);
        }
    }

    fn add_line(&mut self, line: &CommitLine) {
        if let Some(add) = &line.add {
            self.add(&add.path, add.deletion_vector.as_ref());
        }
        if let Some(remove) = &line.remove {
            self.add(&remove.path, remove.deletion_vector.as_ref());
        }
        if let Some(cdc) = &line.cdc {
            self.add(&cdc.path, None);
        }
        if let Some(txn) = &line.txn
            && let Some(app_id) = StreamCounter::State.stream(&txn.app_id)
        {
            self.paths.extend(["json", "parquet"].map(|kind| StateManifest::path(app_id, txn.version, kind)));
        }
    }

    /// Adds all files of a version. With `is_old`, missing stream state is no error, as an earlier vacuum may have
    /// removed it.
    fn add_version(&mut self, store: &Store, snapshot: &Snapshot, is_old: bool) -> Result<()> {
        snapshot.check()?;
        for add in &snapshot.files()? {
            self.add(&add.path, add.deletion_vector.as_ref());
        }
        for (app_id, id) in StreamCounter::State.all(&snapshot.transactions()?) {
            match store.block(StateManifest::read(store, app_id, id)) {
                Err(error) if is_old && error.kind() == ErrorKind::Table => {}
                Err(error) => return Err(error),
                Ok(manifest) => self.paths.extend(manifest.paths().chain(manifest.state_paths())),
            }
        }
        Ok(())
    }

    /// Adds the files of the dataflow's state that a commit's line names, unless its side file has been removed.
    fn add_state(&mut self, store: &Store, line: &CommitLine) -> Result<()> {
        let Some((txn, app_id)) =
            line.txn.as_ref().and_then(|txn| Some((txn, StreamCounter::State.stream(&txn.app_id)?)))
        else {
            return Ok(());
        };
        match store.block(StateManifest::read_state_paths(store, app_id, txn.version)) {
            Err(error) if error.kind() == ErrorKind::Table => {}
            paths => self.paths.extend(paths?),
        }
        Ok(())
    }

    fn may_reference(&self, path: &str) -> bool {
        self.paths.contains(path) || self.elsewhere.contains(file_name(path))
    }
}

#[derive(PartialEq)]
enum FileKind {
    /// A data file or deletion-vector file with one of our names, or a temporary file that a put left behind.
    Ours,
    /// One of our change files, side files, files of stored state or run records. No `remove` ever names it, so its age stands in for its
    /// commit's.
    OursOfCommit,
    /// Possibly another writer's data.
    Parquet,
    Other,
}

fn kind(path: &str) -> FileKind {
    let (name, folders): (_, Vec<_>) = (file_name(path), path.rsplit('/').skip(1).collect());
    let is_uuid = |prefix, suffix| {
        name.strip_prefix(prefix)
            .and_then(|rest| rest.strip_suffix(suffix))
            .is_some_and(|id| Uuid::try_parse(id).is_ok())
    };
    let in_partition = |folders: &[&str]| folders.iter().all(|folder| folder.contains('='));
    let is_side_file = name.split_once('.').is_some_and(|(id, kind)| {
        id.len() == 16 && u64::from_str_radix(id, 16).is_ok() && ["json", "parquet"].contains(&kind)
    });
    match folders.split_last() {
        Some((&log::FOLDER, _)) => {
            if is_uuid(".", ".tmp") {
                FileKind::Ours
            } else {
                FileKind::Other
            }
        }
        Some((&side_files::FOLDER, [_])) if is_uuid(".", ".tmp") => FileKind::Ours,
        Some((&side_files::FOLDER, [_])) if is_side_file => FileKind::OursOfCommit,
        Some((&side_files::FOLDER, [stored_state::FOLDER, _])) if name.ends_with(".parquet") => FileKind::OursOfCommit,
        Some((&CHANGE_FOLDER, inner)) if in_partition(inner) && parse_name(name).is_some() => FileKind::OursOfCommit,
        _ if in_partition(&folders) && parse_name(name).is_some() => FileKind::Ours,
        None if is_uuid("deletion_vector_", ".bin") => FileKind::Ours,
        _ if name.ends_with(".parquet") || is_uuid("deletion_vector_", ".bin") => FileKind::Parquet,
        _ => FileKind::Other,
    }
}

/// The files of `all` that can be removed. `all` must have been listed after `now`, and before `latest` was loaded.
pub fn find(
    store: &Store,
    all: &[ListedFile],
    log: &LogFiles,
    latest: &Snapshot,
    cutoff: i64,
    now: i64,
) -> Result<Vec<ListedFile>> {
    let (mut needed, removed, earliest_removal) =
        latest.removals(|(recent, old, earliest): &mut (ReferencedFiles, ReferencedFiles, Option<i64>), removal| {
            let referenced = if removal.deletion_timestamp.is_some_and(|time| time <= cutoff) { old } else { recent };
            referenced.add(&removal.path, removal.deletion_vector.as_ref());
            *earliest = earliest.iter().copied().chain(removal.deletion_timestamp).min();
        })?;
    needed.add_version(store, latest, false)?;
    let last_expired = log.version_at(cutoff);
    if let Some(oldest) = last_expired.max(log.cleaned_up_to()).filter(|oldest| *oldest < latest.version()) {
        needed.add_version(store, &Snapshot::at(store, oldest)?, true)?;
        // The checkpoint has dropped the `remove` actions before some time, which may be later than the cutoff. Read
        // the commits up to that time instead.
        let forgotten = earliest_removal.map_or(i64::MAX, |time| time.saturating_add(RECHECK_STAGED_AFTER_MS));
        let versions = log
            .commits
            .range(oldest + 1..)
            .filter(|(version, time)| Some(**version) <= latest.checkpoint_version() && **time <= forgotten);
        let mut commits =
            futures::stream::iter(versions).map(|(version, _)| CommitFile::read(store, *version)).buffered(PARALLEL);
        while let Some(commit) = store.block(commits.try_next())? {
            for line in commit.iter().flat_map(|commit| &commit.lines) {
                needed.add_line(line);
            }
        }
    }
    let inner_log = format!("/{}/", log::FOLDER);
    let other_tables: HashSet<_> =
        all.iter().filter_map(|file| Some(&file.path[..=file.path.find(&inner_log)?])).collect();
    let (mut unreferenced, mut undecided) = (Vec::new(), HashMap::<_, Vec<_>>::new());
    for file in all.iter().filter(|file| !other_tables.iter().any(|table| file.path.starts_with(table))) {
        // A backup copy is kept for as long as its side file.
        let path = side_files::original_path(&file.path);
        match kind(&path) {
            _ if needed.may_reference(&path) => {}
            _ if removed.paths.contains(&file.path) && !file.path.starts_with(log::FOLDER) => {
                unreferenced.push(file.clone())
            }
            _ if file.modified > cutoff => {}
            FileKind::Ours if file.modified < now - MAX_UNCOMMITTED_AGE_MS => unreferenced.push(file.clone()),
            FileKind::OursOfCommit if file.modified < cutoff.saturating_sub(MAX_UNCOMMITTED_AGE_MS) => {
                unreferenced.push(file.clone())
            }
            FileKind::Other => {}
            _ => undecided.entry(path.into_owned()).or_default().push(file),
        }
    }
    // A commit cannot reference a file that was written after it, so older commits need not be read.
    let earliest = undecided.values().flatten().map(|file| file.modified).min().unwrap_or(i64::MAX);
    let has_state = undecided.keys().any(|path| path.rsplit('/').nth(1) == Some(stored_state::FOLDER));
    let versions =
        log.commits.iter().rev().filter(|(version, time)| Some(**version) <= last_expired && **time >= earliest);
    let mut commits =
        futures::stream::iter(versions).map(|(version, _)| CommitFile::read(store, *version)).buffered(PARALLEL);
    while let Some(commit) = store.block(commits.try_next())?.filter(|_| !undecided.is_empty()) {
        let mut referenced = ReferencedFiles::default();
        for line in commit.iter().flat_map(|commit| &commit.lines) {
            referenced.add_line(line);
            if has_state {
                referenced.add_state(store, line)?;
            }
        }
        unreferenced.extend(referenced.paths.iter().filter_map(|path| undecided.remove(path)).flatten().cloned());
    }
    unreferenced.retain(|file| store.holds(&file.path));
    unreferenced.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(unreferenced)
}
