//! Which of a table's files no version since a cutoff needs.
//!
//! A file is waste only if the log has named it or it has one of this library's names, and then only if:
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
use crate::commit_log::LONG_STAGED;
use crate::data_files::encode::{CHANGE_FOLDER, parse_name};
use crate::deletion_vectors;
use crate::log::actions::{CommitLine, Vector, decode_path, is_absolute};
use crate::log::snapshot::Snapshot;
use crate::log::{self, CommitFile};
use crate::store::{ListedFile, PARALLEL, Store};
use crate::stream::progress::Counter;
use crate::stream::side_files::{self, StateManifest};

/// No file waits longer for its commit, in milliseconds. One that did is looked for before it is committed.
pub const LONGEST_WAIT: i64 = 24 * 3_600_000;

/// Files that the log names.
#[derive(Default)]
struct Named {
    paths: HashSet<String>,
    /// The last part of each absolute path, which may well lead into this very folder.
    elsewhere: HashSet<String>,
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

impl Named {
    fn add(&mut self, uri: &str, vector: Option<&Vector>) {
        self.add_path(decode_path(uri.trim_start_matches("./")));
        // A vector whose name is damaged is in no file.
        if let Some(Ok(Some(path))) = vector.map(deletion_vectors::path) {
            self.add_path(path);
        }
    }

    fn add_path(&mut self, path: String) {
        match is_absolute(&path) {
            true => self.elsewhere.insert(file_name(&path).into()),
            false => self.paths.insert(path),
        };
    }

    fn add_line(&mut self, line: &CommitLine) {
        line.add.iter().for_each(|add| self.add(&add.path, add.deletion_vector.as_ref()));
        line.remove.iter().for_each(|remove| self.add(&remove.path, remove.deletion_vector.as_ref()));
        line.cdc.iter().for_each(|cdc| self.add(&cdc.path, None));
        let state = line.txn.as_ref().and_then(|txn| Some((Counter::State.stream(&txn.app_id)?, txn.version)));
        self.paths.extend(
            state
                .iter()
                .flat_map(|(app_id, id)| ["json", "parquet"].map(|kind| StateManifest::path(app_id, *id, kind))),
        );
    }

    /// With `is_old`, an earlier vacuum may have taken part of its streams' state.
    fn add_version(&mut self, store: &Store, snapshot: &Snapshot, is_old: bool) -> Result<()> {
        snapshot.check()?;
        snapshot.files()?.iter().for_each(|add| self.add(&add.path, add.deletion_vector.as_ref()));
        for (app_id, id) in Counter::State.all(&snapshot.transactions()?) {
            match store.block(StateManifest::read(store, app_id, id)) {
                Err(error) if is_old && error.kind() == ErrorKind::Table => {}
                manifest => self.paths.extend(manifest?.paths()),
            }
        }
        Ok(())
    }

    fn may_name(&self, path: &str) -> bool {
        self.paths.contains(path) || self.elsewhere.contains(file_name(path))
    }
}

#[derive(PartialEq)]
enum FileKind {
    /// Data or deletion vectors under one of our names, or what a put left behind.
    Ours,
    /// A change file, side file or run's record of ours. No `remove` ever names it, so its age stands for its commit's.
    OursOfCommit,
    /// It may be another writer's data.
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
        Some((&CHANGE_FOLDER, inner)) if in_partition(inner) && parse_name(name).is_some() => FileKind::OursOfCommit,
        _ if in_partition(&folders) && parse_name(name).is_some() => FileKind::Ours,
        None if is_uuid("deletion_vector_", ".bin") => FileKind::Ours,
        _ if name.ends_with(".parquet") || is_uuid("deletion_vector_", ".bin") => FileKind::Parquet,
        _ => FileKind::Other,
    }
}

/// `all` was listed after `now`, and before `latest` was loaded.
pub fn find(
    store: &Store,
    all: &[ListedFile],
    log: &LogFiles,
    latest: &Snapshot,
    cutoff: i64,
    now: i64,
) -> Result<Vec<ListedFile>> {
    let (mut needed, removed, earliest_removal) =
        latest.removals(|(recent, old, earliest): &mut (Named, Named, Option<i64>), removal| {
            let named = if removal.deletion_timestamp.is_some_and(|time| time <= cutoff) { old } else { recent };
            named.add(&removal.path, removal.deletion_vector.as_ref());
            *earliest = earliest.iter().copied().chain(removal.deletion_timestamp).min();
        })?;
    needed.add_version(store, latest, false)?;
    let last_expired = log.version_at(cutoff);
    if let Some(oldest) = last_expired.max(log.cleaned_up_to()).filter(|oldest| *oldest < latest.version()) {
        needed.add_version(store, &Snapshot::at(store, oldest)?, true)?;
        // The checkpoint has dropped the removes from before some time, which may be later than the cutoff.
        let forgotten = earliest_removal.map_or(i64::MAX, |time| time.saturating_add(LONG_STAGED));
        let versions = log
            .commits
            .range(oldest + 1..)
            .filter(|(version, time)| Some(**version) <= latest.checkpoint_version() && **time <= forgotten);
        let mut commits =
            futures::stream::iter(versions).map(|(version, _)| CommitFile::read(store, *version)).buffered(PARALLEL);
        while let Some(commit) = store.block(commits.try_next())? {
            commit.iter().flat_map(|commit| &commit.lines).for_each(|line| needed.add_line(line));
        }
    }
    let inner_log = format!("/{}/", log::FOLDER);
    let other_tables: HashSet<_> =
        all.iter().filter_map(|file| Some(&file.path[..=file.path.find(&inner_log)?])).collect();
    let (mut waste, mut doubtful) = (Vec::new(), HashMap::<_, Vec<_>>::new());
    for file in all.iter().filter(|file| !other_tables.iter().any(|table| file.path.starts_with(table))) {
        // A spare copy goes with its side file.
        let path = side_files::original_path(&file.path);
        match kind(&path) {
            _ if needed.may_name(&path) => {}
            _ if removed.paths.contains(&file.path) && !file.path.starts_with(log::FOLDER) => waste.push(file.clone()),
            _ if file.modified > cutoff => {}
            FileKind::Ours if file.modified < now - LONGEST_WAIT => waste.push(file.clone()),
            FileKind::OursOfCommit if file.modified < cutoff.saturating_sub(LONGEST_WAIT) => waste.push(file.clone()),
            FileKind::Other => {}
            _ => doubtful.entry(path.into_owned()).or_default().push(file),
        }
    }
    // No commit names a file before that is written.
    let earliest = doubtful.values().flatten().map(|file| file.modified).min().unwrap_or(i64::MAX);
    let versions =
        log.commits.iter().rev().filter(|(version, time)| Some(**version) <= last_expired && **time >= earliest);
    let mut commits =
        futures::stream::iter(versions).map(|(version, _)| CommitFile::read(store, *version)).buffered(PARALLEL);
    while let Some(commit) = store.block(commits.try_next())?.filter(|_| !doubtful.is_empty()) {
        let mut named = Named::default();
        commit.iter().flat_map(|commit| &commit.lines).for_each(|line| named.add_line(line));
        waste.extend(named.paths.iter().filter_map(|path| doubtful.remove(path)).flatten().cloned());
    }
    waste.retain(|file| store.holds(&file.path));
    waste.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(waste)
}
