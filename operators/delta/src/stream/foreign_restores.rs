//! Detects and resolves another program's RESTORE or REPLACE.
//!
//! Such a commit takes rows out of the table but leaves the `txn` actions alone. A stream's offsets then cover input
//! that the table no longer holds. Only the user knows whether that input should be loaded again.

use std::collections::HashMap;

use differential_deltalake_core::error::{Error, ErrorKind, Result, bail, error};
use differential_deltalake_core::options::{AfterRestore, Restart, SinkConfig};
use differential_deltalake_engine::log_requests::{CLAIM, PROGRESS, RESTORE};
use futures::TryStreamExt;

use super::progress::{self, StreamCounter};
use super::state_manifest::StateManifest;
use crate::log::actions::{Provenance, VectorDescriptor, decode_path};
use crate::log::head::TableHead;
use crate::log::snapshot::Snapshot;
use crate::log::{CommitFile, LogListing};
use crate::store::Store;

/// A start that had to read this many commits of other writers records the result, so that the next start can skip
/// them.
const LONG_SEARCH: u64 = 1_000;

/// Up to this many versions are read without listing the log first.
const SHORT_SEARCH: u64 = 32;

/// The state that a restore returned the table's rows to.
#[derive(Clone, Copy)]
enum RestoreTarget {
    Version(u64),
    /// None of the earlier rows is left.
    Nothing,
    /// A version that the log no longer has.
    Unknown,
}

/// A commit that returned the table to an earlier version, or replaced all its rows.
#[derive(Clone)]
pub struct ForeignRestore {
    version: u64,
    operation: String,
    target: RestoreTarget,
}

/// Whether a commit is of a kind that can undo a stream's commits. Our own restore is not, as it restores their state
/// too.
pub fn may_undo(commit: &CommitFile) -> bool {
    let Some(info) = commit.info().filter(|info| info.ddlake.is_none() && commit.changes_data()) else { return false };
    let (operation, parameters) = (commit.operation().to_uppercase(), &info.operation_parameters);
    let overwrites = parameters["mode"].as_str().is_some_and(|mode| mode.eq_ignore_ascii_case("overwrite"))
        && parameters["predicate"].as_str().is_none_or(|predicate| ["", "[]"].contains(&predicate));
    operation == RESTORE || operation == "CLONE" || operation.contains("REPLACE TABLE") || overwrites
}

impl ForeignRestore {
    pub fn of(store: &Store, version: u64, commit: &CommitFile) -> Result<Option<Self>> {
        if !may_undo(commit) {
            return Ok(None);
        }
        let operation = commit.operation().to_owned();
        let target = if operation.eq_ignore_ascii_case(RESTORE) {
            let named = commit.info().map(|info| &info.operation_parameters["version"]);
            match named.and_then(|named| named.as_u64().or_else(|| named.as_str()?.parse().ok())) {
                Some(target) if target < version => RestoreTarget::Version(target),
                Some(_) => RestoreTarget::Unknown,
                None => with_same_files(store, version)?,
            }
        } else {
            // An overwrite of some partitions is an edit like any other.
            let added = commit.lines.iter().filter(|line| line.add.is_some()).count();
            match Snapshot::at(store, version).and_then(|snapshot| snapshot.files()) {
                Ok(files) if files.len() > added => return Ok(None),
                Err(error) if error.kind() != ErrorKind::Table => return Err(error),
                _ => RestoreTarget::Nothing,
            }
        };
        Ok(Some(Self { version, operation, target }))
    }

    /// Whether it undoes any commit of a stream whose state last changed in version `settled`.
    pub fn undoes(&self, settled: u64) -> bool {
        !matches!(self.target, RestoreTarget::Version(target) if target >= settled)
    }

    /// The error that stops the stream.
    pub fn error(&self, app_id: &str) -> Error {
        let what = match self.target {
            RestoreTarget::Version(target) => format!("restored the table to version {target}"),
            RestoreTarget::Unknown => "restored the table".into(),
            RestoreTarget::Nothing => "replaced the table's rows".into(),
        };
        let caution = match self.target {
            RestoreTarget::Nothing => "; if the new rows hold that input already, `reload` would add it twice",
            _ => "",
        };
        error!(
            Conflict,
            "another program {what} in version {} ({}), which undid input that the stream {app_id:?} counts as loaded; \
             start once with `after_restore = reload` to take that input again, or with `after_restore = skip` to leave \
             it out{caution}",
            self.version,
            self.operation
        )
    }
}

/// The latest earlier version that has the same files as `version`. A restore to a timestamp does not name its version.
fn with_same_files(store: &Store, version: u64) -> Result<RestoreTarget> {
    let mut changes = HashMap::new();
    let mut commits = CommitFile::read_all(store, (1..=version).rev());
    while let Some((version, Some(commit))) = store.block(commits.try_next())? {
        let identity = |path: &str, vector: &Option<VectorDescriptor>| {
            (decode_path(path), vector.as_ref().map(|vector| (vector.path_or_inline_dv.clone(), vector.offset)))
        };
        for line in &commit.lines {
            let added = line.add.iter().map(|add| (identity(&add.path, &add.deletion_vector), 1));
            let removed = line.remove.iter().map(|remove| (identity(&remove.path, &remove.deletion_vector), -1));
            for (file, sign) in added.chain(removed) {
                let sum = changes.remove(&file).unwrap_or(0) + sign;
                if sum != 0 {
                    changes.insert(file, sum);
                }
            }
        }
        if changes.is_empty() {
            return Ok(RestoreTarget::Version(version - 1));
        }
    }
    Ok(RestoreTarget::Unknown)
}

/// The last version that changed a stream's state, or resolved a restore for it. `None` if the stream has no progress.
pub fn settled_at(app_id: &str, transactions: &HashMap<String, i64>) -> Option<u64> {
    let committed = StreamCounter::Version.get(app_id, transactions)?;
    Some(StreamCounter::Settled.get(app_id, transactions).unwrap_or(0).max(committed) as u64)
}

/// The last version up to which the log is known to have no unresolved restore for the stream.
fn checked_at(app_id: &str, transactions: &HashMap<String, i64>) -> Option<u64> {
    Some(settled_at(app_id, transactions)?.max(StreamCounter::Checked.get(app_id, transactions).unwrap_or(0) as u64))
}

/// The result of searching the commits since a stream last checked the log.
struct RestoreSearch {
    /// The restore that the stream has yet to resolve.
    restore: Option<ForeignRestore>,
    /// Whether the log still has all of those commits.
    is_whole: bool,
}

fn search(store: &Store, app_id: &str, transactions: &HashMap<String, i64>, latest: u64) -> Result<RestoreSearch> {
    let Some((settled, checked)) = settled_at(app_id, transactions).zip(checked_at(app_id, transactions)) else {
        return Ok(RestoreSearch { restore: None, is_whole: true });
    };
    let mut first = checked.saturating_add(1);
    if latest.saturating_sub(checked) > SHORT_SEARCH {
        first = first.max(store.block(LogListing::read(store))?.commits.first().copied().unwrap_or(latest));
    }
    let (mut restores, mut commits) = (Vec::<ForeignRestore>::new(), CommitFile::read_all(store, first..=latest));
    let mut is_whole = first == checked.saturating_add(1);
    while let Some((version, commit)) = store.block(commits.try_next())? {
        is_whole &= commit.is_some();
        let Some(mut restore) = commit.map(|commit| ForeignRestore::of(store, version, &commit)).transpose()?.flatten()
        else {
            continue;
        };
        // A restore also reverts the restores after its target, and keeps those before it.
        if let RestoreTarget::Version(target) = restore.target {
            restores.retain(|earlier| earlier.version <= target);
            restore.target = restores.last().map_or(restore.target, |earlier| earlier.target);
            if (settled..checked).contains(&target) {
                let then = match Snapshot::at(store, target) {
                    Err(error) if error.kind() == ErrorKind::Table => HashMap::new(),
                    snapshot => snapshot?.transactions()?,
                };
                restore.target =
                    search(store, app_id, &then, target)?.restore.map_or(restore.target, |earlier| earlier.target);
            }
        }
        if restore.undoes(settled) {
            restores.push(restore);
        }
    }
    Ok(RestoreSearch { restore: restores.pop(), is_whole })
}

/// A heuristic for when log cleanup hides a restore: every file is older than the stream's last change. A compaction or
/// an edit would leave newer files.
fn looks_restored(app_id: &str, transactions: &HashMap<String, i64>, snapshot: &Snapshot) -> Result<bool> {
    let get = |counter: StreamCounter| counter.get(app_id, transactions);
    match get(StreamCounter::Written).filter(|_| get(StreamCounter::Settled) < get(StreamCounter::Version)) {
        Some(written) => Ok(snapshot.files()?.iter().all(|add| add.modification_time < written)),
        None => Ok(false),
    }
}

/// Refuses if a stream has a restore to resolve up to `latest`. Returns whether the log still shows that it has none.
pub fn check_resolved(store: &Store, app_id: &str, transactions: &HashMap<String, i64>, latest: u64) -> Result<bool> {
    let RestoreSearch { restore, is_whole } = search(store, app_id, transactions, latest)?;
    restore.map_or(Ok(()), |restore| Err(restore.error(app_id)))?;
    Ok(is_whole || !looks_restored(app_id, transactions, &Snapshot::at(store, latest)?)?)
}

/// The id of the stream's state that matches the rows of `version`, whose `txn` actions are `transactions`.
pub fn state_of(store: &Store, app_id: &str, transactions: &HashMap<String, i64>, version: u64) -> Result<Option<i64>> {
    match search(store, app_id, transactions, version)?.restore {
        Some(restore) => state_at(store, app_id, restore.target),
        None => Ok(StreamCounter::State.get(app_id, transactions)),
    }
}

fn state_at(store: &Store, app_id: &str, target: RestoreTarget) -> Result<Option<i64>> {
    match target {
        RestoreTarget::Version(version) => {
            state_of(store, app_id, &Snapshot::at(store, version)?.transactions()?, version)
        }
        RestoreTarget::Nothing => Ok(None),
        RestoreTarget::Unknown => bail!(Table, "the log no longer has that version"),
    }
}

/// After a long search, records that there is no restore up to the snapshot's version. Returns whether it committed.
fn record_search(store: &Store, options: &SinkConfig, snapshot: &Snapshot, checked: Option<u64>) -> Result<bool> {
    if checked.is_none_or(|checked| snapshot.version().saturating_sub(checked) < LONG_SEARCH) {
        return Ok(false);
    }
    snapshot.table_metadata().check_for(options)?;
    let (mut head, app_id) = (TableHead::of(store, snapshot)?, &options.app_id);
    head.prepare()?;
    while checked_at(app_id, &head.transactions) == checked {
        let provenance = Provenance { app_id: app_id.clone(), ..Provenance::default() };
        if head.try_commit(PROGRESS, provenance, vec![StreamCounter::Checked.set(app_id, snapshot.version() as i64)])? {
            break;
        }
    }
    Ok(true)
}

/// Refuses to start a stream whose commits another program has undone, or commits the choice in `after_restore`.
/// Returns whether it committed.
pub fn resolve(
    store: &Store,
    options: &SinkConfig,
    snapshot: &Snapshot,
    transactions: &HashMap<String, i64>,
) -> Result<bool> {
    let app_id = &options.app_id;
    // A mirror stops at any foreign change to its rows, and `reconcile` reads the whole input again.
    if options.write_mode.mirrors() {
        return Ok(false);
    }
    let RestoreSearch { restore, is_whole } = search(store, app_id, transactions, snapshot.version())?;
    let mut is_suspect = restore.is_none() && !is_whole && looks_restored(app_id, transactions, snapshot)?;
    match (restore, options.after_restore) {
        (None, _) if !is_suspect => return record_search(store, options, snapshot, checked_at(app_id, transactions)),
        (_, Some(AfterRestore::Skip)) => {}
        (None, _) => bail!(
            Conflict,
            "the table has no file as new as the last commit of the stream {app_id:?}, so another program may have \
             restored it, and the log no longer tells; start once with `after_restore = skip` to leave out whatever \
             was undone, or load that input under a new `app_id`"
        ),
        (Some(restore), None) => return Err(restore.error(app_id)),
        (Some(_), Some(_)) if options.on_restart == Some(Restart::Replay) => bail!(
            Options,
            "`replay` would drop the undone epochs as already held; start with `on_restart = resume`, and give that \
             input later epochs"
        ),
        (Some(_), Some(_)) => {}
    }
    let mut head = TableHead::of(store, snapshot)?;
    head.prepare()?;
    loop {
        let restore = search(store, app_id, &head.transactions, head.version)?.restore;
        if restore.is_none() && !is_suspect {
            return Ok(true);
        }
        let mut actions = Vec::from(progress::settled(app_id, &head.transactions, head.version + 1));
        if let Some((restore, current)) = restore.zip(StreamCounter::State.get(app_id, &head.transactions))
            && options.after_restore == Some(AfterRestore::Reload)
        {
            actions.push(StreamCounter::State.set(app_id, earlier_state(store, app_id, restore.target, current)?));
        }
        is_suspect &=
            !head.try_commit(CLAIM, Provenance { app_id: app_id.clone(), ..Provenance::default() }, actions)?;
    }
}

/// Stores a copy of the stream's state as it was at `target`, and returns its id.
fn earlier_state(store: &Store, app_id: &str, target: RestoreTarget, current: i64) -> Result<i64> {
    let read = || store.block(StateManifest::read_earlier(store, app_id, state_at(store, app_id, target)?, current));
    let manifest = read().map_err(|error| match error.kind() {
        ErrorKind::Table => error!(
            Table,
            "what the stream {app_id:?} had loaded at the restored version is no longer stored; start with \
             `after_restore = skip`, and load the undone input under a new `app_id`"
        ),
        _ => error,
    })?;
    store.block(manifest.store_copy(store))
}
