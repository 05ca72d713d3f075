//! A run's start: check the table, or create it, and claim the stream by raising its generation.
//!
//! Everything that can refuse the run is checked before the claim, so a run with wrong options does not
//! stop one that is working.

use std::collections::{BTreeMap, HashMap};

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use bytes::Bytes;
use differential_deltalake_core::error::{ErrorKind, Result, bail};
use differential_deltalake_core::options::SinkConfig;
use differential_deltalake_core::row::evolution::Evolution;
use differential_deltalake_core::row::layout::{Layout, table_schema};
use differential_deltalake_core::row::table_spec::TableSpec;
use differential_deltalake_engine::committer::Claimed;
use differential_deltalake_engine::log_requests::{CLAIM, Token};
use differential_deltalake_engine::restart::{self, Beginning, Since, StreamDefinition};
use differential_deltalake_engine::writer::WriterConfig;
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};

use super::progress::{self, Counter, StreamProgress};
use super::side_files::{self, StateManifest};
use super::{foreign_restores, overwrites};
use crate::commit_log::{ClaimedTable, CommitLog};
use crate::log::actions::{self, Action, Add, CommitInfo, Provenance};
use crate::log::continuity::Anchor;
use crate::log::live_files::{LiveFiles, is_tracked};
use crate::log::snapshot::Snapshot;
use crate::log::{self, CommitFile, check_conditional_put, settle, token_text};
use crate::store::Store;
use crate::table_metadata::TableMetadata;
use crate::table_statistics::TableStatistics;

/// How often a claim is begun anew because another writer created or altered the table meanwhile.
const MAX_CLAIMS: u32 = 20;

/// The rows that a run will feed.
#[derive(Clone)]
pub struct SinkInput {
    /// A stored schema.
    pub schema: SchemaRef,
    /// Whether they are serde rows, whose schema is fixed and whose decimals suit any decimal column.
    pub is_serde: bool,
    /// The least time of the dataflow.
    pub first_epoch: i64,
}

/// What every worker needs to know of a claimed table.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResumeState {
    pub beginning: Beginning,
    pub seed: u64,
    pub version: u64,
    pub offsets: BTreeMap<String, String>,
    /// The claim's.
    token: Token,
    /// What the table is, or will be once the run's first rows are committed.
    table_spec: TableSpec,
}

impl ResumeState {
    /// Makes sure that a worker's store holds this very claim. One path can be two folders on two machines,
    /// and a commit would then name files that are not in the table.
    pub fn check_visible(&self, store: &Store, worker: usize) -> Result<()> {
        if store.block(CommitFile::read(store, self.version))?.and_then(|claim| claim.token()) != Some(self.token) {
            bail!(
                Options,
                "worker {worker} does not find the table that worker 0 claimed under this path; give every process a path or URL of one and the same table"
            );
        }
        Ok(())
    }

    pub fn run(&self, options: &SinkConfig, workers: usize) -> Result<WriterConfig> {
        let layout = Layout::new(self.table_spec.clone(), options.clone())?.into();
        let Beginning { start, reconcile, .. } = self.beginning;
        Ok(WriterConfig { layout, seed: self.seed, workers, start, reconcile })
    }
}

/// What an existing table holds of a stream.
pub struct StoredStream {
    pub snapshot: Snapshot,
    pub transactions: HashMap<String, i64>,
    pub progress: Option<StreamProgress>,
    /// Without its tombstones. `None` if the stream has committed nothing, or this run begins it anew.
    pub manifest: Option<StateManifest>,
    /// Whether the stream's last commit is known to be of this library's format.
    pub is_of_this_format: bool,
}

impl StoredStream {
    /// Reads the latest version, or else the one that this run claimed. `None` if there is no table.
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
        if claimed.is_none() && foreign_restores::settle(store, options, &snapshot, &transactions)? {
            return Self::read(store, options, None);
        }
        let progress = StreamProgress::read(app_id, &transactions);
        // A commit that lost its last lines would still say that its epochs are done.
        let last =
            progress.map(|progress| store.block(CommitFile::read(store, progress.version))).transpose()?.flatten();
        let format = last.as_ref().and_then(|last| Some(last.info()?.ddlake.as_ref()?.format));
        let state = Counter::State.get(app_id, &transactions).filter(|_| progress.is_some() && !options.anew);
        let mut manifest = state.map(|id| store.block(StateManifest::read(store, app_id, id))).transpose()?;
        if options.follows_overwrites
            && let Some(overwrite) = overwrites::unfollowed(store, &snapshot, &transactions, app_id, manifest.as_ref())?
        {
            manifest = Some(StateManifest::after(overwrite, app_id, StreamDefinition::of(options)));
        } else if let (Some(manifest), Some(StreamProgress { version, .. })) = (&mut manifest, progress)
            && !options.write_mode.mirrors()
            && version < snapshot.version()
        {
            match Snapshot::at(store, version) {
                Ok(then) => manifest.note_columns(
                    &then.table_metadata().table_spec()?.columns()?,
                    &snapshot.table_metadata().table_spec()?.columns()?,
                ),
                // The log has been cleaned up, and an input that lacks a new column then needs `merge_schema`.
                Err(error) if error.kind() == ErrorKind::Table => {}
                Err(error) => return Err(error),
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

/// A table that has passed every check.
struct Examined {
    snapshot: Option<Snapshot>,
    /// As it will be after the claim.
    table_metadata: TableMetadata,
    altered: bool,
    /// What the run's rows need the table to become, if it does not take them as it is.
    evolved: Option<TableSpec>,
    generation: i64,
    manifest: StateManifest,
    /// Whether the log names any state of the stream.
    has_state: bool,
    settled: Option<u64>,
    may_have_inline_vectors: bool,
    was_of_format_1: bool,
    beginning: Beginning,
    files: Vec<Add>,
    table_statistics: TableStatistics,
}

pub fn claim(
    store: &Store,
    options: &SinkConfig,
    input: &SinkInput,
    now: i64,
) -> Result<(ResumeState, Claimed, CommitLog)> {
    for _ in 0..MAX_CLAIMS {
        let mut table = examine(store, options, input, None, now)?;
        let expected = table.snapshot.as_ref().map_or(0, |snapshot| snapshot.version() + 1);
        let token: Token = uuid::Uuid::new_v4().as_u128();
        let Some((version, commit)) = commit_claim(store, options, &mut table, expected, token, now)? else { continue };
        store.block(store.put_fresh(&marker(&options.app_id), Bytes::new()))?;
        if table.altered {
            table.table_metadata.warn_of_names(store, table.snapshot.as_ref().map(Snapshot::table_metadata).as_ref());
        }
        if version != expected {
            table = examine(store, options, input, Some(version), now)?;
        }
        let Examined { snapshot, table_metadata, evolved, manifest, beginning, files: adds, table_statistics, .. } =
            table;
        let mut files = LiveFiles::default();
        let live = store.block(files.adopt(store, &table_metadata.layout()?, adds))?;
        let random = || uuid::Uuid::new_v4().as_u64_pair();
        let (seed, token_seed) = (random().0 ^ random().1, random().0 ^ random().1);
        let tombstones = manifest.tombstones().map(|batch| RecordBatch::clone(batch).into()).collect();
        let (deleting, offsets) = (table_metadata.deleting(options), manifest.offsets());
        let claimed = Claimed {
            beginning,
            version,
            files: live,
            tombstones,
            deleting,
            evolved: evolved.is_some(),
            seed: token_seed,
        };
        let table_spec = evolved.map_or_else(|| table_metadata.table_spec_for(options), Ok)?;
        let table_spec = TableSpec { others_columns: manifest.others_columns().clone(), ..table_spec };
        let start = ResumeState { beginning, seed, version, offsets, token, table_spec };
        let is_open_to_trino = side_files::is_open_to_trino(store, &table_metadata);
        let opened = ClaimedTable {
            anchor: Anchor::new(version, Some(&commit), table_metadata.metadata.id()),
            timestamp: commit.timestamp(),
            last_checkpoint: snapshot.and_then(|snapshot| snapshot.checkpoint_version()),
            settled: table.settled,
            table_metadata,
            files,
            manifest,
            table_statistics,
        };
        let mut log = CommitLog::new(store.clone(), options.clone(), opened)?;
        log.may_have_inline_vectors = table.may_have_inline_vectors;
        // Trino's checkpoint would keep the highest of format 1's random state ids, unless ours comes first.
        log.checkpointer.is_owed = is_open_to_trino && table.was_of_format_1;
        return Ok((start, claimed, log));
    }
    bail!(
        Conflict,
        "other writers kept claiming or altering the table; run one writer for each `app_id`, and start again"
    )
}

/// Says that a stream has been claimed, and outlives the loss of its `txn` actions.
pub fn marker(app_id: &str) -> String {
    format!("{}/claimed", side_files::folder(app_id))
}

/// Checks the latest version, or else the one that this run claimed.
fn examine(store: &Store, options: &SinkConfig, input: &SinkInput, claimed: Option<u64>, now: i64) -> Result<Examined> {
    let (mode, app_id) = (options.write_mode, &options.app_id);
    // Before the snapshot, which then holds any claim that the marker speaks of.
    let was_claimed = store.block(store.exists(&marker(app_id)))?;
    let (snapshot, transactions, progress, manifest, is_of_this_format) =
        match StoredStream::read(store, options, claimed)? {
            Some(StoredStream { snapshot, transactions, progress, manifest, is_of_this_format }) => {
                (Some(snapshot), transactions, progress, manifest, is_of_this_format)
            }
            None => (None, HashMap::new(), None, None, true),
        };
    let wanted = table_schema(&input.schema, mode)?;
    let (table_metadata, evolved) = match &snapshot {
        Some(snapshot) => {
            let replaced = (options.overwrite_schema && restart::replaces(options, progress.map(|p| p.upper)))
                || (options.replaces_blank && snapshot.files()?.is_empty());
            existing(snapshot.table_metadata(), options, manifest.as_ref(), &wanted, input.is_serde, replaced)?
        }
        None => {
            let table_metadata = TableMetadata::create(&wanted, options, now)?;
            let foreign = |path: &str| {
                ![log::FOLDER, side_files::FOLDER].iter().any(|ours| path.starts_with(&format!("{ours}/")))
            };
            if let Some(path) = store.block(store.list("", 1, foreign))?.first() {
                // Unless another writer has just created the table, and written to it.
                if Snapshot::latest(store)?.is_some() {
                    return examine(store, options, input, None, now);
                }
                bail!(
                    Table,
                    "the folder is no Delta table, and holds other files, such as {path}; use an empty folder"
                );
            }
            (table_metadata, None)
        }
    };
    let altered = snapshot.as_ref().is_none_or(|snapshot| snapshot.table_metadata() != table_metadata);
    let layout = Layout::new(evolved.clone().map_or_else(|| table_metadata.table_spec(), Ok)?, options.clone())?;
    let definition = StreamDefinition {
        write_mode: mode,
        merge_keys: if layout.keyed { layout.names(&layout.identity) } else { Vec::new() },
        sequence_column: layout.sequence.map(|at| layout.table.field(at).name().clone()),
    };
    let get = |counter: Counter| counter.get(app_id, &transactions);
    let present = |counters: &[Counter]| counters.iter().filter(|counter| get(**counter).is_some()).count();
    let whole = match (
        present(&[Counter::Generation, Counter::State]),
        present(&[Counter::Lower, Counter::Upper, Counter::Version]),
    ) {
        (0, 0) => !was_claimed,
        (2, 0 | 3) => true,
        _ => false,
    };
    if !whole {
        bail!(
            Table,
            "the stream {app_id:?} has written here, but the log has lost its `txn` actions, so its progress is \
             unknown; restore the log, or use a new `app_id` to start a new stream on the existing rows"
        );
    }
    // A new state takes the place of a stored one only with the run's first commit, so a run that fails destroys nothing.
    let mut manifest = manifest.unwrap_or_else(|| StateManifest::new(app_id, definition.clone()));
    manifest.last_id = get(Counter::State).unwrap_or(0);
    if manifest.is_new() {
        manifest.definition = definition;
    } else {
        definition.check(&manifest.definition, app_id)?;
    }
    if options.anew {
        manifest.overwrite = Some(uuid::Uuid::new_v4().simple().to_string());
    }
    let horizon = now.saturating_sub(options.tombstone_millis());
    store.block(manifest.read_tombstones(store, &layout.tombstone_schema(), horizon))?;
    let mut files = snapshot.as_ref().map(Snapshot::files).transpose()?.unwrap_or_default();
    let table_statistics = TableStatistics::of(&files, options.target_file_size);
    let may_have_inline_vectors =
        table_metadata.supports("deletionVectors") && (!is_of_this_format || files.iter().any(Add::has_inline_vector));
    files.retain(|add| is_tracked(options, add));
    let since = || match (progress, &snapshot) {
        (Some(progress), Some(snapshot)) => store.block(since(store, progress.version, snapshot.version())),
        _ => Ok(Since::Unchanged),
    };
    let beginning = restart::begin(options, progress.map(|p| p.upper), input.first_epoch, !files.is_empty(), since)?;
    let generation = progress::next_generation(app_id, &transactions);
    Ok(Examined {
        has_state: get(Counter::State).is_some(),
        settled: foreign_restores::settled_at(app_id, &transactions),
        snapshot,
        table_metadata,
        altered,
        evolved,
        generation,
        manifest,
        may_have_inline_vectors,
        was_of_format_1: progress.is_some() && !is_of_this_format,
        beginning,
        files,
        table_statistics,
    })
}

/// An existing table's shape after the claim, and what the run's first rows make of it.
fn existing(
    mut table_metadata: TableMetadata,
    options: &SinkConfig,
    manifest: Option<&StateManifest>,
    wanted: &Schema,
    is_serde: bool,
    replaced: bool,
) -> Result<(TableMetadata, Option<TableSpec>)> {
    table_metadata.check_for(options)?;
    table_metadata.grant(options)?;
    table_metadata.check_properties(options)?;
    let mut table_spec = table_metadata.table_spec_for(options)?;
    table_spec.others_columns.extend(manifest.iter().flat_map(|manifest| manifest.others_columns().clone()));
    let evolved = if replaced {
        Some(table_metadata.replacement(wanted, options)?).filter(|new| *new != table_spec)
    } else {
        table_metadata.check_layout(options)?;
        let mut evolution = Evolution::new(options, &table_spec);
        evolution.any_decimal = is_serde;
        // An earlier run's batches may have added columns. This run's are each checked as they come.
        evolution.fills |= evolution.adds && !is_serde;
        evolution.evolve(&table_spec, wanted.fields())?
    };
    Ok((table_metadata, evolved))
}

/// Whether any version after `ours`, up to `latest`, changed rows.
pub(super) async fn since(store: &Store, ours: u64, latest: u64) -> Result<Since> {
    let mut commits = CommitFile::read_all(store, ours.saturating_add(1)..=latest);
    while let Some((version, commit)) = commits.try_next().await? {
        match commit {
            None => return Ok(Since::Unknown),
            Some(commit) if commit.changes_data() => return Ok(Since::ChangedAt(version)),
            Some(_) => {}
        }
    }
    Ok(Since::Unchanged)
}

/// Commits the claim at `version` or later, and gives its version. `None` if the table must be examined again.
///
/// It steps over data commits without loading a snapshot, or a busy older writer would always win.
fn commit_claim(
    store: &Store,
    options: &SinkConfig,
    table: &mut Examined,
    mut version: u64,
    token: Token,
    now: i64,
) -> Result<Option<(u64, CommitFile)>> {
    let (app_id, table_id) = (&options.app_id, table.table_metadata.metadata.id());
    store.block(check_conditional_put(store))?;
    let mut actions = vec![Counter::Generation.set(app_id, table.generation)];
    if table.altered {
        actions.extend([
            Action::Protocol(&table.table_metadata.protocol),
            Action::MetaData(&table.table_metadata.metadata),
        ]);
    }
    if !table.has_state {
        let first = table.manifest.extension(BTreeMap::new(), &[], now)?;
        for (path, bytes) in
            side_files::with_spares(first.files.clone(), side_files::is_open_to_trino(store, &table.table_metadata))
        {
            store.put_fresh_now(&path, bytes)?;
        }
        actions.push(Counter::State.set(app_id, first.id()));
        table.manifest.extend(first);
    }
    let provenance = Provenance { app_id: app_id.clone(), token: token_text(token), ..Provenance::default() };
    let info = CommitInfo::new(if version == 0 { "CREATE TABLE" } else { CLAIM }, now, true, provenance);
    let (mut anchor, mut timestamp) = (None, 0);
    if let Some(last) = version.checked_sub(1) {
        let commit = store.block(CommitFile::read(store, last))?;
        // The snapshot may be older than this read, and of a table that has been replaced since.
        if table.snapshot.as_ref().is_some_and(|snapshot| !snapshot.ends_with(commit.as_ref())) {
            return Ok(None);
        }
        timestamp = commit.as_ref().map_or(0, CommitFile::timestamp);
        anchor = Some(Anchor::new(last, commit.as_ref(), table_id));
    }
    loop {
        let bytes =
            actions::encode(info.clone().after(table.table_metadata.has_timestamps().then_some(timestamp)), &actions);
        let commit = store.block(settle(store, version, &bytes))?;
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
                anchor.as_mut().filter(|_| !is_decisive && !commit.sets_txn(&Counter::Generation.name(app_id)))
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

/// Whether the version 0 that was just stored is the table's. If another writer has meanwhile created the table and
/// cleaned up its log, it is removed.
fn check_created(store: &Store, table_id: &str) -> Result<bool> {
    let is_ours = store.block(log::hinted_checkpoint(store))?.is_none()
        || Snapshot::existing(store)?.table_metadata().metadata.id() == table_id;
    if !is_ours {
        store.block(store.delete(&log::commit_path(0)))?;
    }
    Ok(is_ours)
}
