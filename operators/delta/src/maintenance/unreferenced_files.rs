//! Finds the files that no version since a cutoff time needs, for vacuum.
//!
//! A file can be removed only if the log has referenced it or it has one of this library's names, and then only if:
//!
//! - it is live neither now nor in the version that was the latest at the cutoff, as data, a deletion vector or a
//!   stream's state;
//! - no `remove` since the cutoff names it, or its deletion vector; and
//! - the log named it before the cutoff, or else it is too old to be waiting for its commit.

use std::collections::HashMap;

use differential_deltalake_core::error::Result;
use futures::{StreamExt, TryStreamExt};

use super::log_cleanup::LogFiles;
use super::table_files::{FileKind, ReferencedFiles, inner_tables, kind};
use crate::committer_io::RECHECK_STAGED_AFTER_MS;
use crate::log::snapshot::Snapshot;
use crate::log::{self, CommitFile};
use crate::store::{ListedFile, PARALLEL, Store};
use crate::stored_state;
use crate::stream::side_files;

/// A file is assumed to wait at most this many milliseconds for its commit. A commit that took longer first checks that
/// its files still exist.
pub const MAX_UNCOMMITTED_AGE_MS: i64 = 24 * 3_600_000;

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
    let other_tables = inner_tables(all);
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
