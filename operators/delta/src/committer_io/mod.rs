//! The I/O side of the committer: stages a commit's files, puts the commit, and reads other writers' commits.

mod follow;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::RecordBatch;
use bytes::Bytes;
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::SinkConfig;
use differential_deltalake_core::row::table_layout::TableLayout;
use differential_deltalake_core::row::table_spec::TableSpec;
use differential_deltalake_engine::log_requests::*;
use differential_deltalake_engine::message::{FileId, StateChanges, StateRun, StoredVector};
use futures::future::{try_join_all, try_join4};

use crate::data_files::encode;
use crate::log::actions::{self, Action, Add, CommitInfo, Provenance, decode_path};
use crate::log::checkpoint::Checkpointer;
use crate::log::continuity::LogAnchor;
use crate::log::domains::DomainMetadata;
use crate::log::live_files::LiveFiles;
use crate::log::purge_notices::PurgeNotices;
use crate::log::{commit_turns, start_of, token_text};
use crate::log_context::log;
use crate::store::Store;
use crate::store::page_cache::RemovedFiles;
use crate::stored_state::{self, StateFolder, StateFormats, StoredState};
use crate::stream::progress::{NOTE_OFFSET_PREFIX, StreamCounter, StreamProgress};
use crate::stream::side_files;
use crate::stream::state_manifest::{PendingIncrement, StateManifest};
use crate::table_metadata::TableMetadata;
use crate::table_statistics::TableStatistics;
use crate::{deletion_vectors, runtime};

/// Vacuum removes a file that no commit references once it is a day old. So if files were staged more than this many
/// milliseconds ago, the commit first checks that they still exist.
pub const RECHECK_STAGED_AFTER_MS: i64 = 3_600_000;

/// The files that were stored for the current commit attempt.
struct StagedCommit {
    token: Token,
    now: i64,
    vectors: BTreeMap<FileId, StoredVector>,
    increment: Option<PendingIncrement>,
    inputs: Vec<String>,
    paths: Vec<String>,
    bytes: u64,
    proposed: Option<ProposedCommit>,
}

/// The commit that was last put, and the state to switch to once it is confirmed.
struct ProposedCommit {
    proposal: Proposal,
    /// The first bytes of its commit.
    start: Bytes,
    /// The `add` actions of the existing files that got a new deletion vector.
    kept: Vec<(FileId, Add)>,
    /// The `add` actions of the new files.
    new: Vec<Add>,
    altered: Option<(TableMetadata, TableLayout)>,
    timestamp: Option<i64>,
    table_statistics: TableStatistics,
}

/// The state of the table just after a claim. The fields mean the same as those of [`CommitLog`].
pub(super) struct ClaimedTable {
    pub anchor: LogAnchor,
    pub table_metadata: TableMetadata,
    pub files: LiveFiles,
    pub manifest: StateManifest,
    pub table_statistics: TableStatistics,
    pub timestamp: i64,
    pub settled: Option<u64>,
    pub last_checkpoint: Option<u64>,
}

/// A sink's view of its table's log. It keeps the live files in memory, so a commit lists nothing and loads no
/// snapshot.
pub struct CommitLog {
    store: Store,
    options: SinkConfig,
    table_metadata: TableMetadata,
    /// Derived from `table_metadata`.
    layout: TableLayout,
    files: LiveFiles,
    manifest: StateManifest,
    state_formats: StateFormats,
    /// The specification whose columns the manifest has.
    followed: Option<Arc<TableSpec>>,
    pub checkpointer: Checkpointer,
    /// Covers all live files, as of the last version that was read or stored.
    pub table_statistics: TableStatistics,
    /// The last version's in-commit timestamp.
    timestamp: i64,
    staged: Option<StagedCommit>,
    anchor: LogAnchor,
    /// The last version in which the stream's state changed. A restore to an earlier version undoes some of its input.
    settled: Option<u64>,
    turn_requests: commit_turns::TurnRequests,
    purges: PurgeNotices,
    /// The id of the stream's state, if a delete has stored a later one than `manifest` is.
    later_state: Option<i64>,
    removed_files: RemovedFiles,
    /// Whether the log may hold inline deletion vectors, which format 1 wrote.
    pub may_have_inline_vectors: bool,
}

impl CommitLog {
    pub(super) fn new(
        store: Store,
        options: SinkConfig,
        state_formats: StateFormats,
        opened: ClaimedTable,
    ) -> Result<Self> {
        let ClaimedTable {
            anchor,
            table_metadata,
            files,
            manifest,
            table_statistics,
            timestamp,
            settled,
            last_checkpoint,
        } = opened;
        let of_table = table_metadata.property("delta.checkpointInterval").and_then(|interval| interval.parse().ok());
        Ok(Self {
            checkpointer: Checkpointer::new(options.checkpoint_interval.or(of_table), last_checkpoint),
            layout: table_metadata.layout()?,
            staged: None,
            followed: None,
            turn_requests: commit_turns::TurnRequests::new(),
            purges: PurgeNotices::default(),
            later_state: None,
            removed_files: RemovedFiles::default(),
            store,
            options,
            table_metadata,
            files,
            manifest,
            state_formats,
            table_statistics,
            timestamp,
            anchor,
            settled,
            may_have_inline_vectors: false,
        })
    }

    pub fn handle(&mut self, request: LogRequest) -> Result<Option<LogReply>> {
        Ok(Some(match request {
            LogRequest::Stage(staging) => self.stage(staging)?,
            LogRequest::Put(proposal) => self.put(proposal)?,
            LogRequest::Read(version) => LogReply::Read(self.read(version)?.map(Box::new)),
            LogRequest::Confirm => return self.confirm().map(|()| None),
            LogRequest::Close => {
                self.checkpointer.finish();
                LogReply::Closed
            }
        }))
    }

    fn stage(&mut self, staging: Staging) -> Result<LogReply> {
        let Staging { token, table_spec, vectors, offsets, tombstones, state, now } = staging;
        let has_epochs = table_spec.is_some();
        if let Some(table_spec) = table_spec.filter(|new| self.followed.as_ref() != Some(new)) {
            self.manifest.follow(&table_spec)?;
            self.followed = Some(table_spec);
        }
        let mut staged = StagedCommit {
            token,
            now,
            vectors: BTreeMap::new(),
            increment: None,
            inputs: Vec::new(),
            paths: Vec::new(),
            bytes: 0,
            proposed: None,
        };
        let mut files = Vec::new();
        if !vectors.is_empty() {
            let packed = deletion_vectors::pack(vectors.values().map(|bitmap| &**bitmap))?;
            staged.vectors = vectors.into_keys().zip(packed.vectors).collect();
            files.extend(packed.file);
        }
        let backups = side_files::is_writable_by_trino(&self.store, &self.table_metadata);
        let (mut after, mut new_runs) = (self.manifest.state.clone(), Vec::new());
        if let Some((after, (state, frontier))) = after.as_mut().zip(state) {
            let mut state_files = Vec::new();
            new_runs = self.encode_state(after, state, frontier, &mut state_files)?;
            files.extend(side_files::with_backups(state_files, backups));
        }
        let is_changed = !offsets.is_empty() || !tombstones.is_empty() || after != self.manifest.state;
        let is_new = |run: &&StateRun| self.manifest.state.iter().all(|before| !before.runs.contains(run));
        let named = after.iter().flat_map(|after| &after.runs).filter(is_new);
        staged.paths.extend(named.flat_map(|run| stored_state::paths(&self.options.app_id, run)));
        if is_changed || (self.manifest.is_unsaved && has_epochs) {
            staged.inputs = offsets
                .iter()
                .filter(|(_, own)| !own.starts_with(NOTE_OFFSET_PREFIX))
                .map(|(name, _)| name.clone())
                .collect();
            let tombstones: Vec<_> = tombstones.iter().map(|batch| RecordBatch::clone(batch)).collect();
            let horizon = self.options.tombstone_expiry(now);
            let increment =
                staged.increment.insert(self.manifest.next_increment(offsets, &tombstones, after, horizon)?);
            files.extend(side_files::with_backups(std::mem::take(&mut increment.files), backups));
        }
        staged.bytes = files.iter().map(|(_, bytes)| bytes.len() as u64).sum();
        staged.paths.extend(files.iter().map(|(path, _)| path.clone()));
        // The last put may block this thread, so it goes last in the join, after the other requests have started.
        let (last, store) = (files.pop(), &self.store);
        let puts = files.iter().map(|(path, bytes)| store.put_fresh(path, bytes.clone()));
        let last = last.iter().map(|(path, bytes)| store.put_fresh_blocking(path, bytes.clone()));
        let (is_same, ..) = store.block(try_join4(
            self.anchor.probe(store),
            self.turn_requests.probe(store),
            try_join_all(puts),
            try_join_all(last),
        ))?;
        self.anchor.check_probe(store, is_same)?;
        self.staged = Some(staged);
        Ok(LogReply::Staged(new_runs))
    }

    /// Sets `after` to `state`, whose updates become a run for each collection. Returns those runs, and adds their files.
    fn encode_state(
        &self,
        after: &mut StoredState,
        StateChanges { runs, mut updates, digest, .. }: StateChanges,
        frontier: i64,
        files: &mut Vec<(String, Bytes)>,
    ) -> Result<Vec<StateRun>> {
        let folder = StateFolder { store: &self.store, app_id: &self.options.app_id, has_backups: false };
        let mut new_runs = Vec::new();
        updates.sort_by(|a, b| a.collection.cmp(&b.collection));
        for updates in updates.chunk_by(|a, b| a.collection == b.collection) {
            let keep = &mut |path, bytes| {
                files.push((path, bytes));
                Ok(())
            };
            new_runs.extend(folder.encode(&self.state_formats, updates, frontier, keep)?);
        }
        (after.runs, after.digest) = ([runs, new_runs.clone()].concat(), digest);
        Ok(new_runs)
    }

    fn put(&mut self, proposal: Proposal) -> Result<LogReply> {
        self.purges.check(proposal.added.iter().chain(&proposal.change_files).map(|file| &file.path))?;
        let staged = self.staged.as_mut().expect("a put follows a staging");
        let (app_id, version, now) = (&self.options.app_id, proposal.version, staged.now);
        let alter = || {
            let mut table_metadata = self.table_metadata.clone();
            proposal.table_spec.iter().try_for_each(|table_spec| table_metadata.follow(table_spec))?;
            table_metadata.advance_identities(&proposal.high_water_marks)?;
            table_metadata.layout().map(|layout| (table_metadata, layout))
        };
        let altered = (proposal.table_spec.is_some() || !proposal.high_water_marks.is_empty()).then(alter);
        let altered = altered.transpose()?.filter(|(table_metadata, _)| *table_metadata != self.table_metadata);
        let (layout, data_change) =
            (altered.as_ref().map_or(&self.layout, |(_, layout)| layout), proposal.epochs.is_some());
        let vectors = staged.vectors.iter().chain(&proposal.vectors);
        let mut vectors: BTreeMap<_, _> =
            vectors.map(|(id, vector)| (*id, deletion_vectors::describe(*vector))).collect();
        let new = proposal.added.iter().map(|file| {
            let add = encode::add(layout, file, now, data_change);
            match vectors.remove(&file.id) {
                Some(vector) => add.with_vector(vector, file.rows),
                None => add,
            }
        });
        let new: Vec<_> = new.collect();
        let kept: Vec<_> = vectors.into_iter().map(|(id, vector)| (id, self.files.with_vector(id, vector))).collect();
        let mut actions =
            altered.as_ref().map_or(Vec::new(), |(altered, _)| altered.actions_after(&self.table_metadata));
        let epochs = proposal.epochs.as_ref().map(|epochs| (epochs.start, epochs.end));
        if let Some((lower, upper)) = epochs {
            actions.extend(StreamProgress { lower, upper, version }.actions(app_id));
        }
        if data_change && proposal.rows_added + proposal.rows_removed > 0 {
            actions.push(StreamCounter::Written.set(app_id, now));
        }
        actions.extend(staged.increment.as_ref().map(|increment| StreamCounter::State.set(app_id, increment.id())));
        let removed = proposal.removed.iter().chain(kept.iter().map(|(id, _)| id));
        actions.extend(removed.map(|id| Action::Remove(self.files.add(*id).remove(now, data_change))));
        actions.extend(kept.iter().map(|(_, add)| add).chain(&new).map(Action::Add));
        actions.extend(proposal.change_files.iter().map(|file| Action::Cdc(encode::cdc(layout, file))));
        let row_ids = proposal.row_ids.filter(|_| !new.is_empty());
        actions.extend(row_ids.map(DomainMetadata::of_row_ids).map(Action::DomainMetadata));
        let provenance = Provenance {
            app_id: app_id.clone(),
            run: self.store.log_context.run.clone(),
            token: token_text(staged.token),
            epochs,
            changed: proposal.changed,
            rows_added: proposal.rows_added,
            rows_removed: proposal.rows_removed,
            inputs: staged.inputs.clone(),
            latency: proposal.previous_latency.map(|(version, took)| (version, took.as_micros() as u64)),
            ..Provenance::default()
        };
        let operation = match proposal.rows_added + proposal.rows_removed {
            _ if !data_change && !proposal.removed.is_empty() => OPTIMIZE.into(),
            0 if altered.is_none() => PROGRESS.into(),
            _ => self.options.write_mode.to_string().to_uppercase(),
        };
        let info = CommitInfo::new(&operation, now, data_change && !self.options.removes_rows(), provenance);
        let info = info.for_table(&self.table_metadata, self.timestamp);
        let timestamp = info.in_commit_timestamp.as_i64();
        let bytes = actions::encode(info, &actions);
        let table_statistics = self.table_statistics.after(&actions, self.options.target_file_size);
        let size = staged.bytes + bytes.len() as u64;
        if runtime::now().saturating_sub(proposal.begun) > RECHECK_STAGED_AFTER_MS {
            let files = proposal.added.iter().chain(&proposal.change_files).map(|file| &file.path);
            let vectors: BTreeSet<_> =
                proposal.vectors.values().map(|vector| deletion_vectors::file_name(vector.file)).collect();
            self.store
                .block(check_staged(&self.store, files.chain(&staged.paths).chain(&vectors).map(String::as_str)))?;
        }
        staged.proposed =
            Some(ProposedCommit { proposal, start: start_of(&bytes), kept, new, altered, timestamp, table_statistics });
        self.store.block(self.turn_requests.grant(&self.store, version))?;
        self.anchor.check_before_put(&self.store)?;
        let outcome = self.store.block(self.store.log.put(&self.store, version, bytes))?;
        match &outcome {
            PutOutcome::Stored => {
                self.anchor.check_after_put(&self.store)?;
                self.table_statistics = table_statistics;
            }
            PutOutcome::Exists => {}
            PutOutcome::Unclear(error) => {
                log!(WARN, self.store.log_context, error = error.to_string(), "a commit got no clear reply")
            }
        }
        Ok(LogReply::Put(outcome, size))
    }

    /// For each file, how many of its bytes a commit leaves unused that removes some files and gives others new vectors.
    fn unused_bytes<'a>(&self, removed: &'a [FileId], kept: impl Iterator<Item = &'a FileId>) -> BTreeMap<String, u64> {
        let adds = removed.iter().map(|id| self.files.add(*id));
        let mut unused: BTreeMap<_, _> = adds.map(|add| (decode_path(&add.path), add.size as u64)).collect();
        for vector in removed.iter().chain(kept).filter_map(|id| self.files.add(*id).deletion_vector.as_ref()) {
            if let Ok(Some(path)) = deletion_vectors::path(vector) {
                *unused.entry(path).or_default() += vector.size_in_bytes as u64;
            }
        }
        unused
    }

    /// Applies the last put to the in-memory state, once the committer knows that it succeeded.
    fn confirm(&mut self) -> Result<()> {
        let staged = self.staged.take().expect("only what was staged is confirmed");
        let ProposedCommit { proposal, start, kept, new, altered, timestamp, table_statistics } =
            staged.proposed.expect("only what was put is confirmed");
        if let Some(increment) = staged.increment {
            self.manifest.extend(increment);
        }
        if self.store.is_local {
            let unused = self.unused_bytes(&proposal.removed, kept.iter().map(|(id, _)| id));
            self.removed_files.on_commit(&self.store, unused);
        }
        for id in &proposal.removed {
            self.files.remove(*id);
        }
        for (id, add) in kept {
            self.files.update(id, add, true);
        }
        let tracked = proposal.added.iter().zip(new).filter(|(file, _)| self.options.tracks(file.size));
        for (file, add) in tracked {
            self.files.insert(file.id, add, file.rows);
        }
        self.anchor.advance(start);
        self.settled = proposal.epochs.as_ref().map(|_| proposal.version).or(self.settled);
        if let Some(altered) = altered {
            altered.0.warn_about_column_names(&self.store, Some(&self.table_metadata));
            (self.table_metadata, self.layout) = altered;
        }
        (self.timestamp, self.table_statistics) = (timestamp.unwrap_or_default(), table_statistics);
        self.checkpointer.committed(&self.store, proposal.version)
    }
}

/// Checks that vacuum has not removed the files that a commit is about to reference.
pub async fn check_staged(store: &Store, paths: impl IntoIterator<Item = &str>) -> Result<()> {
    match store.missing(paths).await?.first() {
        Some(path) => bail!(Conflict, "{path} waited so long for its commit that it was vacuumed; start again"),
        None => Ok(()),
    }
}
