//! Reads what a table stores for one stream: its `txn` actions, its progress and its state manifest.

use std::collections::HashMap;

use differential_deltalake_core::error::{ErrorKind, Result, bail};
use differential_deltalake_core::options::SinkConfig;
use differential_deltalake_core::row::schema;
use differential_deltalake_engine::restart::{ForeignEdits, StreamDefinition};
use futures::TryStreamExt;

use super::progress::{StreamCounter, StreamProgress};
use super::state_manifest::StateManifest;
use super::{foreign_restores, overwrites};
use crate::log::CommitFile;
use crate::log::actions;
use crate::log::snapshot::Snapshot;
use crate::store::Store;

/// What an existing table stores for one stream.
pub struct StoredStream {
    pub snapshot: Snapshot,
    pub transactions: HashMap<String, i64>,
    pub progress: Option<StreamProgress>,
    /// The stream's state, without its tombstones. `None` if the stream has committed nothing, or this run starts it
    /// anew.
    pub manifest: Option<StateManifest>,
    /// Whether the stream's last commit is known to have the current stored format.
    pub is_of_this_format: bool,
}

impl StoredStream {
    /// Reads the version `claimed`, or the latest if this run has no claim yet. `None` if there is no table.
    pub fn read(store: &Store, options: &SinkConfig, claimed: Option<u64>) -> Result<Option<Self>> {
        let app_id = &options.app_id;
        let snapshot =
            claimed.map_or_else(|| Snapshot::latest(store), |version| Snapshot::at(store, version).map(Some))?;
        let table_id = snapshot.as_ref().map(|snapshot| snapshot.table_metadata().metadata.id().to_owned());
        if options.table_id.is_some() && options.table_id != table_id {
            bail!(Conflict, "the table was removed or replaced since this run began; start again");
        }
        let Some(snapshot) = snapshot else { return Ok(None) };
        snapshot.check()?;
        let transactions = snapshot.transactions()?;
        if claimed.is_none() && foreign_restores::resolve(store, options, &snapshot, &transactions)? {
            return Self::read(store, options, None);
        }
        let progress = StreamProgress::read(app_id, &transactions);
        // Read the last commit to validate it: a truncated commit would still say that its epochs are done.
        let last =
            progress.map(|progress| store.block(CommitFile::read(store, progress.version))).transpose()?.flatten();
        let format = last.as_ref().and_then(|last| Some(last.info()?.ddlake.as_ref()?.format));
        let state = StreamCounter::State.get(app_id, &transactions).filter(|_| progress.is_some() && !options.anew);
        let mut manifest = state.map(|id| store.block(StateManifest::read(store, app_id, id))).transpose()?;
        if options.follows_overwrites
            && let Some(overwrite) =
                overwrites::pending_overwrite(store, &snapshot, &transactions, app_id, manifest.as_ref())?
        {
            manifest = Some(StateManifest::after(overwrite, app_id, StreamDefinition::of(options)));
        }
        if let Some(manifest) = manifest.as_mut().filter(|_| !options.write_mode.mirrors()) {
            let paths_at = |version| match Snapshot::at(store, version) {
                Ok(then) => Ok(Some(
                    schema::paths(then.table_metadata().table_spec()?.columns()?.fields()).into_iter().collect(),
                )),
                // The log has been cleaned up, and an input that lacks a new column then needs `merge_schema`.
                Err(error) if error.kind() == ErrorKind::Table => Ok(None),
                Err(error) => Err(error),
            };
            let known = match (manifest.columns.clone(), progress) {
                (None, Some(StreamProgress { version, .. }))
                    if version < snapshot.version() && manifest.overwrite.is_none() =>
                {
                    paths_at(version)?
                }
                (known, _) => known,
            };
            if let Some(known) = known {
                manifest.note_columns(&known, &snapshot.table_metadata().table_spec()?.columns()?);
            }
        }
        Ok(Some(Self {
            snapshot,
            transactions,
            progress,
            manifest,
            is_of_this_format: format == Some(actions::FORMAT),
        }))
    }
}

/// Whether any version after the stream's last commit, up to `latest`, changed rows. Our own restore does not count if
/// it has brought the dataflow's state back with the rows.
pub fn edits_since_commit(
    store: &Store,
    options: &SinkConfig,
    transactions: &HashMap<String, i64>,
    latest: u64,
) -> Result<ForeignEdits> {
    let ours = match options.stores_state {
        true => foreign_restores::settled_at(&options.app_id, transactions),
        false => StreamProgress::read(&options.app_id, transactions).map(|progress| progress.version),
    };
    let Some(ours) = ours else { return Ok(ForeignEdits::Unchanged) };
    let unedited = StreamCounter::Unedited.get(&options.app_id, transactions).unwrap_or(0) as u64;
    let mut commits = CommitFile::read_all(store, ours.max(unedited).saturating_add(1)..=latest);
    while let Some((version, commit)) = store.block(commits.try_next())? {
        match commit {
            None => return Ok(ForeignEdits::Unknown),
            Some(commit) if commit.changes_data() => return Ok(ForeignEdits::ChangedAt(version)),
            Some(_) => {}
        }
    }
    Ok(ForeignEdits::Unchanged)
}
