//! Fencing: a run claims its stream by committing a higher generation, which stops all earlier writers.
//!
//! The claim also creates the table if there is none. Everything that can refuse the run is checked before the claim,
//! so a run with wrong options does not stop one that is working. An earlier writer finds the claim when it reads
//! the log, in the engine's `committer/foreign_commits.rs`.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::SinkConfig;
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_core::row::table_spec::{RowTracking, TableSpec};
use differential_deltalake_engine::committer::Claimed;
use differential_deltalake_engine::log_requests::{CLAIM, Token};

use super::foreign_restores;
use super::progress::StreamCounter;
pub use super::resume_state::ResumeState;
use super::side_files;
use super::start_checks::{ValidatedTable, validate_table};
use super::state_manifest::random_seed;
use crate::committer_io::{ClaimedTable, CommitLog};
use crate::log::actions::{self, Action, CommitInfo, Provenance};
use crate::log::continuity::LogAnchor;
use crate::log::live_files::LiveFiles;
use crate::log::snapshot::Snapshot;
use crate::log::{self, CommitFile, Maintenance, check_conditional_put, put_commit, token_text};
use crate::log_context::{LogContext, log};
use crate::store::Store;
use crate::stored_index::IndexFolder;
use crate::stored_state::{StateFormats, StoredState};

/// How many times a claim is attempted, if other writers keep creating or altering the table.
const MAX_CLAIMS: u32 = 20;

/// Describes the rows that a run will write.
#[derive(Clone)]
pub struct SinkInput {
    /// The rows' schema, in the types that Delta stores.
    pub schema: SchemaRef,
    pub state: StateFormats,
    /// The minimum timestamp of the dataflow.
    pub first_epoch: i64,
}

/// Opens a sink's store. A catalog that chooses its tables' folders first creates the table, if it has none.
pub fn open_for_claim(
    options: &SinkConfig,
    input: &SinkInput,
    log_context: &Arc<LogContext>,
    now: i64,
) -> Result<Store> {
    let store = Store::open_on(&options.location, log_context)?;
    if !store.log.needs_creation() {
        return Ok(store);
    }
    store.log.create(&store, validate_table(&store, options, input, None, now)?.table_metadata)?;
    let store = Store::open_on(&options.location, log_context)?;
    if store.log.needs_creation() {
        bail!(Conflict, "the table was dropped from its catalog just after it was created; start again");
    }
    Ok(store)
}

/// Validates or creates the table, and claims the stream. Returns the starting state of the workers, that of the
/// committer, and the log for the run's commits.
pub fn claim(
    store: &Store,
    options: &SinkConfig,
    input: &SinkInput,
    now: i64,
) -> Result<(ResumeState, Claimed, CommitLog)> {
    let allows_compaction = store.log.allows(Maintenance::Compaction);
    if !allows_compaction || !store.log.allows(Maintenance::Vacuum) {
        log!(
            WARN,
            store.log_context,
            "the table's catalog keeps compaction or vacuum for itself, so this sink leaves that to it"
        );
    }
    let options = &SinkConfig { auto_compact: options.auto_compact && allows_compaction, ..options.clone() };
    for _ in 0..MAX_CLAIMS {
        let mut table = validate_table(store, options, input, None, now)?;
        if let Some(snapshot) = &table.snapshot {
            store.block(store.log.register(store, &snapshot.table_metadata()))?;
        }
        let expected = table.snapshot.as_ref().map_or(0, |snapshot| snapshot.version() + 1);
        let (token, generation): (Token, _) = (uuid::Uuid::new_v4().as_u128(), table.generation);
        let Some((version, commit)) = commit_claim(store, options, &mut table, expected, token, now)? else { continue };
        store.block(store.put_fresh(&claim_marker_path(&options.app_id), Bytes::new()))?;
        if version == 0 {
            store.block(store.log.register(store, &table.table_metadata))?;
        }
        if table.altered {
            table
                .table_metadata
                .warn_about_column_names(store, table.snapshot.as_ref().map(Snapshot::table_metadata).as_ref());
        }
        if version != expected {
            table = validate_table(store, options, input, Some(version), now)?;
        }
        let ValidatedTable {
            snapshot,
            table_metadata,
            evolved,
            mut manifest,
            beginning,
            files: adds,
            table_statistics,
            ..
        } = table;
        let mut files = LiveFiles::default();
        let live = store.block(files.adopt(store, &table_metadata.layout()?, adds))?;

        let table_id = table_metadata.metadata.id().to_owned();
        let (is_evolved, table_spec) =
            (evolved.is_some(), evolved.map_or_else(|| table_metadata.table_spec_for(options), Ok)?);
        let table_spec = TableSpec { others_columns: manifest.others_columns().clone(), ..table_spec };
        let layout = &Layout::new(table_spec.clone(), options.clone())?;
        let seed = manifest.seed(&table_id);
        let runs = if options.write_mode.deletes() && snapshot.is_some() {
            IndexFolder { store, layout, table_id: &table_id }.open(seed)?
        } else {
            Default::default()
        };
        manifest.set_fingerprints(seed, layout);
        let tombstones = manifest.tombstones().map(|batch| RecordBatch::clone(batch).into()).collect();
        let (deleting, offsets) = (table_metadata.deleting(options), manifest.offsets());
        let row_ids = snapshot.as_ref().map(Snapshot::row_ids).transpose()?.unwrap_or_default();
        let state = manifest.state.as_ref().map(StoredState::contents).unwrap_or_default();
        let state_runs = state.runs.clone();
        let claimed = Claimed {
            state,
            row_ids: (table_spec.row_tracking != RowTracking::Off).then_some(row_ids),
            high_water_marks: table_metadata.high_water_marks(),
            beginning,
            version,
            files: live,
            tombstones,
            deleting,
            evolved: is_evolved,
            runs,
            seed: random_seed(),
        };
        let is_writable_by_trino = side_files::is_writable_by_trino(store, &table_metadata);
        let start = ResumeState {
            beginning,
            seed,
            version,
            table_id,
            generation,
            offsets,
            state_runs,
            has_backups: is_writable_by_trino,
            token,
            table_spec,
            allows_compaction,
        };
        let opened = ClaimedTable {
            anchor: LogAnchor::new(version, Some(&commit), table_metadata.metadata.id()),
            timestamp: commit.timestamp(),
            last_checkpoint: snapshot.and_then(|snapshot| snapshot.checkpoint_version()),
            settled: table.settled,
            table_metadata,
            files,
            manifest,
            table_statistics,
        };
        let mut log = CommitLog::new(store.clone(), options.clone(), input.state.clone(), opened)?;
        log.may_have_inline_vectors = table.may_have_inline_vectors;
        // Trino's checkpoint would keep the highest of format 1's random state ids rather than the latest, so write
        // ours first.
        log.checkpointer.is_forced = is_writable_by_trino && table.was_of_format_1;
        return Ok((start, claimed, log));
    }
    bail!(
        Conflict,
        "other writers kept claiming or altering the table; run one writer for each `app_id`, and start again"
    )
}

/// The path of a file which records that a stream was claimed. It survives the loss of the stream's `txn` actions.
pub fn claim_marker_path(app_id: &str) -> String {
    format!("{}/claimed", side_files::folder(app_id))
}

/// Commits the claim at `version` or later, and returns its version and commit. `None` if the table must be validated
/// again.
///
/// It steps over data commits without loading a snapshot. Otherwise a busy older writer would always win the race.
fn commit_claim(
    store: &Store,
    options: &SinkConfig,
    table: &mut ValidatedTable,
    mut version: u64,
    token: Token,
    now: i64,
) -> Result<Option<(u64, CommitFile)>> {
    let (app_id, table_id) = (&options.app_id, table.table_metadata.metadata.id());
    store.block(check_conditional_put(store))?;
    let mut actions = vec![StreamCounter::Generation.set(app_id, table.generation)];
    if table.altered {
        actions.extend([
            Action::Protocol(&table.table_metadata.protocol),
            Action::MetaData(&table.table_metadata.metadata),
        ]);
    }
    if version == 0 {
        actions.extend(table.table_metadata.clustering_after(&[]));
    }
    if !table.has_state {
        table.manifest.set_columns(&table.table_metadata.table_spec()?)?;
        let first = table.manifest.next_increment(BTreeMap::new(), &[], table.manifest.state.clone(), now)?;
        for (path, bytes) in side_files::with_backups(
            first.files.clone(),
            side_files::is_writable_by_trino(store, &table.table_metadata),
        ) {
            store.put_fresh_now(&path, bytes)?;
        }
        actions.push(StreamCounter::State.set(app_id, first.id()));
        table.manifest.extend(first);
    }
    let run = store.log_context.run.clone();
    let provenance = Provenance { app_id: app_id.clone(), run, token: token_text(token), ..Provenance::default() };
    let info = CommitInfo::new(if version == 0 { "CREATE TABLE" } else { CLAIM }, now, true, provenance);
    let (mut anchor, mut timestamp) = (None, 0);
    if let Some(last) = version.checked_sub(1) {
        let commit = store.block(CommitFile::read(store, last))?;
        // The table may have been replaced since the snapshot was loaded.
        if table.snapshot.as_ref().is_some_and(|snapshot| !snapshot.ends_with(commit.as_ref())) {
            return Ok(None);
        }
        timestamp = commit.as_ref().map_or(0, CommitFile::timestamp);
        anchor = Some(LogAnchor::new(last, commit.as_ref(), table_id));
    }
    loop {
        let bytes = actions::encode(info.clone().for_table(&table.table_metadata, timestamp), &actions);
        let commit = store.block(put_commit(store, version, &bytes))?;
        let mut commit = commit.map_or_else(|| CommitFile::parse(version, &bytes), Ok)?;
        loop {
            if commit.token() == Some(token) {
                let is_read = match &mut anchor {
                    Some(anchor) => anchor.check_after_put(store).map(|()| true)?,
                    None => check_created(store, table_id)?,
                };
                return Ok(is_read.then_some((version, commit)));
            }
            let is_decisive = commit.alters_table() || foreign_restores::may_undo(&commit);
            let Some(anchor) =
                anchor.as_mut().filter(|_| !is_decisive && !commit.sets_txn(&StreamCounter::Generation.name(app_id)))
            else {
                return Ok(None);
            };
            anchor.advance(commit.start.clone());
            (version, timestamp) = (version + 1, commit.timestamp());
            match store.block(CommitFile::read(store, version))? {
                Some(next) => commit = next,
                None => break,
            }
        }
    }
}

/// Whether the version 0 that was just stored belongs to the table. If another writer has meanwhile created the table
/// and cleaned up its log, our commit is removed.
fn check_created(store: &Store, table_id: &str) -> Result<bool> {
    let is_ours = store.block(log::hinted_checkpoint(store))?.is_none()
        || Snapshot::existing(store)?.table_metadata().metadata.id() == table_id;
    if !is_ours {
        store.block(store.log.remove(store, 0))?;
    }
    Ok(is_ours)
}
