//! The `Restore` command, which returns a table to an earlier version in one new commit.

use std::collections::{BTreeSet, HashMap};

use differential_deltalake_core::error::{ErrorKind, Result, bail, error};
use differential_deltalake_core::options::{SinkConfig, TableLocation};
use differential_deltalake_core::row::identity_columns::{HighWaterMarks, IdentityColumn, split_marks};
use differential_deltalake_engine::log_requests::RESTORE;

use super::{inline_vectors, on_table};
use crate::data_files::statistics;
use crate::log::LogListing;
use crate::log::actions::{self, Action, Add, Provenance, decode_path};
use crate::log::head::TableHead;
use crate::log::live_files::{LiveFiles, count_rows};
use crate::log::snapshot::Snapshot;
use crate::store::Store;
use crate::stream::foreign_restores;
use crate::stream::progress::{self, StreamCounter};
use crate::stream::state_manifest::StateManifest;
use crate::{deletion_vectors, runtime};

/// Returns a table's rows, columns and layout to an earlier version, with each stream's offsets, tombstones and
/// stored state.
///
/// It stops the table's live sinks. Their frontiers do not go back, so input that is loaded again gets later epochs.
///
/// ```
#[doc = crate::sample_lake!()]
/// use differential_deltalake::Restore;
///
/// let restored = Restore::new("lake/orders", 1).run()?;
/// assert_eq!((restored.version, restored.rows_before, restored.rows_after), (3, 2, 1));
/// # Ok::<(), differential_deltalake::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Restore {
    location: TableLocation,
    version: u64,
    dry_run: bool,
}

/// What [`Restore`] did, or in a dry run would do.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Restored {
    /// The table's latest version: the new one, unless this was a dry run.
    pub version: u64,
    /// Files that were added back, or got their earlier deletion vector back.
    pub files_added: u64,
    /// Files that were removed, or lost their later deletion vector.
    pub files_removed: u64,
    /// The table's row count before the restore.
    pub rows_before: u64,
    /// The row count after it.
    pub rows_after: u64,
    /// Whether its columns, partitions or buckets changed.
    pub schema_changed: bool,
    /// The `app_id` of each stream whose state was restored.
    pub streams: Vec<String>,
}

/// The files of `these` that `others` lack, or have with another deletion vector.
fn only_in<'a>(these: &'a HashMap<String, Add>, others: &HashMap<String, Add>) -> Vec<&'a Add> {
    let differs = |(path, add): &(&String, &Add)| {
        others.get(*path).is_none_or(|other| other.deletion_vector != add.deletion_vector)
    };
    let mut only: Vec<_> = these.iter().filter(differs).map(|(_, add)| add).collect();
    only.sort_by_key(|add| &add.path);
    only
}

/// Prepares files of `target` for a commit: a deletion vector must be in a file, and the statistics must have a row
/// count.
fn with_usable_vectors(store: &Store, head: &mut TableHead, target: &TableHead, adds: Vec<&Add>) -> Result<Vec<Add>> {
    let is_usable = |add: &Add| {
        add.deletion_vector.is_none() || (!add.has_inline_vector() && statistics::rows(add.stats.as_deref()).is_some())
    };
    let (mut usable, others): (Vec<_>, Vec<_>) = adds.into_iter().cloned().partition(is_usable);
    let files = store.block(LiveFiles::default().adopt(store, &target.table_metadata.layout()?, others.clone()))?;
    let others = others
        .into_iter()
        .zip(&files)
        .map(|(add, live)| (Add { deletion_vector: None, ..add }, live.file.rows, &*live.dead));
    usable.extend(head.stage_vectors(others.collect())?);
    Ok(usable)
}

impl Restore {
    /// Restores an existing table to a version whose files it still has.
    pub fn new(table: impl Into<TableLocation>, version: u64) -> Self {
        Self { location: table.into(), version, dry_run: false }
    }

    /// Only checks that the restore is possible, and reports what it would do.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    /// Runs the restore.
    pub fn run(&self) -> Result<Restored> {
        on_table(&self.location, |store| {
            let mut head = TableHead::of(store, &Snapshot::existing(store)?)?;
            head.table_metadata.check()?;
            let (target, options) = (self.target(store, &head)?, SinkConfig::new(&self.location));
            let restored = self.run_in(store, &mut head, &target)?;
            if !self.dry_run {
                if target.files.values().any(Add::has_inline_vector) {
                    inline_vectors::purge_past_limit(store, &mut head, &options)?;
                }
                inline_vectors::replace(store, &options)?;
            }
            Ok(restored)
        })
    }

    /// Loads the version to restore, and checks that all its files still exist.
    fn target<'a>(&self, store: &'a Store, head: &TableHead) -> Result<TableHead<'a>> {
        let (version, listing) = (self.version, store.block(LogListing::read(store))?);
        let oldest = listing.checkpoints.first().filter(|_| !listing.commits.contains(&0)).copied().unwrap_or(0);
        if !(oldest..=head.version).contains(&version) {
            bail!(Options, "the log has no version {version}; name one from {oldest} to {}", head.version);
        }
        let target = TableHead::of(store, &Snapshot::at(store, version)?)?;
        target.table_metadata.check()?;
        let mut features =
            target.table_metadata.protocol.reader_features().into_iter().flatten().map(ToString::to_string);
        if let Some(feature) = features.find(|feature| !head.table_metadata.supports(feature)) {
            bail!(
                Table,
                "version {version} uses {feature}, which the table has dropped since; restore a later version"
            );
        }
        let mut paths = BTreeSet::new();
        for add in only_in(&target.files, &head.files) {
            paths.insert(decode_path(&add.path));
            paths.extend(add.deletion_vector.as_ref().map(deletion_vectors::path).transpose()?.flatten());
        }
        if let Some(path) = store.block(store.missing(paths.iter().map(String::as_str)))?.first() {
            bail!(Table, "version {version} needs {path}, which has been vacuumed or lost; restore a later version");
        }
        Ok(target)
    }

    fn run_in(&self, store: &Store, head: &mut TableHead, target: &TableHead) -> Result<Restored> {
        let (mut states, mut counts) = (HashMap::new(), HashMap::new());
        if !self.dry_run {
            head.prepare()?;
        }
        loop {
            let (now, mut actions, mut streams) = (runtime::now(), Vec::new(), Vec::new());
            let (removed, added) = (only_in(&head.files, &target.files), only_in(&target.files, &head.files));
            if head.table_metadata.is_append_only() && !removed.is_empty() {
                bail!(Table, "the table has `delta.appendOnly`, and a restore removes rows; turn that off first");
            }
            let mut table_metadata = head.table_metadata.clone();
            table_metadata.follow(&target.table_metadata.table_spec()?)?;
            for marks in marks_since(store, target, head)? {
                table_metadata.advance_identities(&marks)?;
            }
            // The old rows need not meet a constraint that was added since.
            table_metadata.take_constraints(&target.table_metadata)?;
            for (app_id, current) in StreamCounter::State.all(&head.transactions) {
                if states.get(app_id).is_none_or(|id| *id <= current) {
                    states.insert(app_id.to_owned(), self.state(store, target, app_id, current)?);
                }
                actions.extend(progress::settled(app_id, &head.transactions, head.version + 1));
                actions.push(StreamCounter::State.set(app_id, states[app_id]));
                streams.push(app_id.to_owned());
            }
            streams.sort();
            let mut rows = |adds: &mut dyn Iterator<Item = &Add>| -> Result<u64> {
                let live = adds.map(|add| {
                    if !counts.contains_key(&add.path) {
                        counts.insert(add.path.clone(), store.block(count_rows(store, add))?);
                    }
                    Ok(counts[&add.path]
                        .saturating_sub(add.deletion_vector.as_ref().map_or(0, |dead| dead.cardinality as u64)))
                });
                live.sum()
            };
            let (rows_added, rows_removed) = (rows(&mut added.iter().copied())?, rows(&mut removed.iter().copied())?);
            let rows_after = rows(&mut target.files.values())?;
            let restored = Restored {
                version: head.version + u64::from(!self.dry_run),
                files_added: added.len() as u64,
                files_removed: removed.len() as u64,
                rows_before: rows_after + rows_removed - rows_added,
                rows_after,
                schema_changed: table_metadata != head.table_metadata,
                streams,
            };
            actions.extend(table_metadata.actions_after(&head.table_metadata));
            actions.extend(removed.iter().map(|add| Action::Remove(add.remove(now, true))));
            if self.dry_run {
                return Ok(restored);
            }
            let added = with_usable_vectors(store, head, target, added)?;
            let with_row_ids = |add: Add| {
                let rows = counts[&add.path];
                head.with_row_ids(add, rows)
            };
            let added: Vec<_> = added.into_iter().map(with_row_ids).collect();
            actions.extend(added.iter().map(Action::Add));
            if head.try_commit(RESTORE, Provenance { rows_added, rows_removed, ..Provenance::default() }, actions)? {
                return Ok(restored);
            }
        }
    }

    /// Stores a copy of a stream's state at the target version, or an empty state if the stream began later. Returns
    /// its id.
    fn state(&self, store: &Store, target: &TableHead, app_id: &str, current: i64) -> Result<i64> {
        let earlier = foreign_restores::state_of(store, app_id, &target.transactions, target.version);
        let had_state = !matches!(earlier, Ok(None));
        let manifest = earlier.and_then(|earlier| {
            let manifest = store.block(StateManifest::read_earlier(store, app_id, earlier, current))?;
            store.block(manifest.check_state(store)).map(|()| manifest)
        });
        let manifest = manifest.map_err(|error| match error.kind() {
            ErrorKind::Table if had_state => error!(
                Table,
                "version {} needs side files of the stream {app_id:?} that have been vacuumed or lost; restore a later \
                 version",
                self.version
            ),
            _ => error,
        })?;
        if self.dry_run { Ok(current) } else { store.block(manifest.store_copy(store)) }
    }
}

/// The high-water marks of the target's identity columns. If the table has lost such a column since, they include all that
/// it had in between.
fn marks_since(store: &Store, target: &TableHead, head: &TableHead) -> Result<Vec<HighWaterMarks>> {
    let columns = |own: &TableHead| IdentityColumn::all(own.table_metadata.metadata.schema_string());
    let (mut all, kept) = (vec![target.table_metadata.high_water_marks()], columns(head)?);
    if columns(target)?.iter().any(|column| kept.iter().all(|own| own.name != column.name)) {
        for version in target.version + 1..=head.version {
            let commit = store.block(store.log.read(store, version))?.unwrap_or_default();
            let metadata = actions::table_changes(&commit).find_map(|line| line.meta_data);
            all.extend(metadata.map(|own| split_marks(own.schema_string()).1));
        }
    }
    Ok(all)
}
