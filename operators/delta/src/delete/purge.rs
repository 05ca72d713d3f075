//! The purge, after which a table's folder holds no deleted row.
//!
//! 1. A commit tells other writers to drop the compactions that they have begun, whose files may hold the rows.
//! 2. Every file that has deleted rows is written again. From then on, the live files hold only live rows.
//! 3. A second commit gets a checkpoint, from which the table can be read without any earlier file.
//! 4. Once the live sinks have read that commit, all that only earlier versions need is removed. The log goes last, so a
//!    purge that is run again still finds the other files.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::SinkConfig;
use differential_deltalake_engine::log_requests::PURGE;
use differential_deltalake_engine::restart::ForeignEdits;
use futures::TryStreamExt;

use super::condition::Condition;
use super::leftovers::{self, Leftovers};
use super::{Delete, Purged, streams};
use crate::compaction::optimize::Optimize;
use crate::log::actions::{Action, Provenance};
use crate::log::head::TableHead;
use crate::log::snapshot::Snapshot;
use crate::log::{CommitFile, LogListing, Maintenance, checkpoint_file};
use crate::maintenance::log_cleanup::LogFiles;
use crate::maintenance::vacuum::remove;
use crate::runtime;
use crate::store::{ListedFile, PARALLEL, Store};
use crate::stream::progress::StreamCounter;
use crate::stream::run_record::RunRecord;
use crate::stream::state_manifest::StateManifest;
use crate::stream::stored_stream::edits_since_commit;
use crate::stream::{foreign_restores, run_record};

/// Sources, and sinks that keep no run record, get this long to read the last versions. They poll at least once a second.
const READERS_GRACE: Duration = Duration::from_secs(2);

/// A sink that is further behind after this long stops, and must start again.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// How many times the files are planned, if other writers keep changing them.
const ROUNDS: usize = 20;

/// A source that is more versions behind than this cannot go on after a purge, even if they changed no row.
const MAX_UNCHANGED: usize = 1000;

/// What takes the place of a failed run's error, which may quote a row.
const ERASED_ERROR: &str = "A purge has removed this run's error.";

pub struct Purge<'a> {
    delete: &'a Delete,
    store: &'a Store,
    pub purged: Purged,
    /// The counters by which streams will know what the removed log said, as far as it has been searched.
    searched: HashMap<String, i64>,
}

/// The hashes of the commits whose versions have the rows and columns of `latest`, from that one backwards. `searched` is an
/// earlier `latest` and its answer.
fn unchanged_commits(store: &Store, latest: u64, searched: Option<(u64, Vec<u64>)>) -> Result<Vec<u64>> {
    let (first, mut earlier) = searched.map_or((0, Vec::new()), |(version, hashes)| (version + 1, hashes));
    let mut commits = CommitFile::read_all(store, (first..=latest).rev().take(MAX_UNCHANGED));
    let mut hashes = Vec::new();
    while let Some((_, commit)) = store.block(commits.try_next())? {
        let Some(commit) = commit else { return Ok(hashes) };
        hashes.push(commit.hash);
        if commit.changes_data() || commit.alters_table() || !commit.unchanged().is_empty() {
            earlier = commit.unchanged().to_vec();
            break;
        }
    }
    Ok(hashes.into_iter().chain(earlier).take(MAX_UNCHANGED).collect())
}

/// The time before which an uncommitted file is nobody's: that of the purge's `notice`, or of the last commit of a run that is
/// `alive`.
fn abandoned_before(log: &LogFiles, notice: u64, alive: &[RunRecord]) -> i64 {
    let time_of = |version| log.commits.get(&version).copied();
    let of_runs = alive.iter().map(|run| run.version.and_then(time_of).unwrap_or(run.started));
    of_runs.fold(time_of(notice).unwrap_or(i64::MIN), i64::min)
}

impl<'a> Purge<'a> {
    /// Checks that the table can be purged, and changes nothing.
    pub fn plan(delete: &'a Delete, store: &'a Store, head: &TableHead) -> Result<Self> {
        for maintenance in [Maintenance::Compaction, Maintenance::Vacuum, Maintenance::LogCleanup] {
            store.log.check_allows(maintenance, "purge")?;
        }
        let log = store.block(LogListing::read(store))?;
        let oldest = log.commits.iter().chain(&log.checkpoints).min().copied().unwrap_or(0);
        let (files_rewritten, files_removed, bytes_removed, inner_tables) = Default::default();
        let purged =
            Purged { versions: oldest..=head.version, files_rewritten, files_removed, bytes_removed, inner_tables };
        let mut purge = Self { delete, store, purged, searched: HashMap::new() };
        purge.search_log(head)?;
        Ok(purge)
    }

    /// A stream's start searches the log for restores and edits since its last commit. This does that search while the log
    /// is there, and returns the actions that record the result.
    fn search_log(&mut self, head: &TableHead) -> Result<Vec<Action<'static>>> {
        let (store, mut actions, mut transactions) = (self.store, Vec::new(), head.transactions.clone());
        transactions.extend(self.searched.clone());
        for app_id in streams::app_ids(head) {
            let id = StreamCounter::State.get(&app_id, &transactions).unwrap_or_default();
            let header = store.block(StateManifest::read_header(store, &app_id, id))?;
            let (counter, holds) = if header.write_mode.mirrors() {
                let options =
                    SinkConfig { app_id: app_id.clone(), stores_state: header.has_state, ..SinkConfig::new("") };
                let edits = edits_since_commit(store, &options, &transactions, head.version)?;
                (StreamCounter::Unedited, edits == ForeignEdits::Unchanged)
            } else {
                (StreamCounter::Checked, foreign_restores::check_resolved(store, &app_id, &transactions, head.version)?)
            };
            if holds {
                self.searched.insert(counter.name(&app_id), head.version as i64);
                actions.push(counter.set(&app_id, head.version as i64));
            }
        }
        Ok(actions)
    }

    pub fn run(mut self, head: &mut TableHead) -> Result<Purged> {
        let store = self.store;
        head.prepare()?;
        while !head.try_commit(PURGE, Provenance::default(), Vec::new())? {}
        let notice = head.version;
        self.rewrite_files(head)?;
        head.prepare()?;
        let mut searched = None;
        loop {
            let (actions, unchanged) = (self.search_log(head)?, unchanged_commits(store, head.version, searched)?);
            searched = Some((head.version, unchanged.clone()));
            if head.try_commit(PURGE, Provenance { unchanged, ..Provenance::default() }, actions)? {
                break;
            }
        }
        // It is loaded before its checkpoint is written, and so still knows the files that have been removed.
        let (first, began) = (Snapshot::at(store, head.version)?, Instant::now());
        self.purged.versions = *self.purged.versions.start()..=first.version() - 1;
        checkpoint_file::write_without_removes(store, &first)?;
        let alive = self.wait_for_readers(first.version(), began)?;

        let all = store.block(store.list_files(""))?;
        let abandoned_before = abandoned_before(&LogFiles::among(&all), notice, &alive);
        self.remove(&Leftovers::find(store, &all, &first)?.unused, PARALLEL)?;
        let left = self.remove_uncommitted(head, &first, abandoned_before)?;
        self.erase_errors()?;
        self.remove_log(&first)?;
        leftovers::remove_empty_partitions(store);
        if let Some(path) = left.first() {
            bail!(
                Conflict,
                "the rest is purged, but {} of its files may hold such rows and are not the table's to remove, such as \
                 {path}; once no other program is writing to the table, remove them or move them away, and purge again",
                left.len()
            );
        }
        Ok(self.purged)
    }

    /// Replaces the files that have deleted rows. Another writer's rewrite does as well, since it began after the notice.
    fn rewrite_files(&mut self, head: &mut TableHead) -> Result<()> {
        let with_vectors = head.files.iter().filter(|(_, add)| add.deletion_vector.is_some());
        let mut paths: HashSet<_> = with_vectors.map(|(path, _)| path.clone()).collect();
        let optimize = Optimize::new(&self.delete.location).with_listener(self.delete.listener.clone());
        for _ in 0..ROUNDS {
            self.purged.files_rewritten += optimize.purge(self.store, head, &paths)?.files_removed;
            paths.retain(|path| head.files.get(path).is_some_and(|add| add.deletion_vector.is_some()));
            if paths.is_empty() {
                return Ok(());
            }
        }
        bail!(Conflict, "the rows are deleted, but other writers kept the purge from ending; run it again")
    }

    /// Waits until every run that is alive and has a sink has read `version`, and returns those runs.
    fn wait_for_readers(&self, version: u64, began: Instant) -> Result<Vec<RunRecord>> {
        let (store, _stage) = (self.store, self.delete.listener.stage("waiting for sinks", 1));
        std::thread::sleep(READERS_GRACE.saturating_sub(began.elapsed()));
        let mut files = store.block(run_record::list(store))?;
        files.retain(|file| file.modified > runtime::now() - leftovers::RECENT_MS);
        loop {
            let records = store.block(run_record::read_all(store, &files))?;
            let all: Vec<_> = files.into_iter().zip(records).filter_map(|(file, run)| Some((file, run?))).collect();
            let is_alive = |(_, run): &&(ListedFile, RunRecord)| {
                let silence = runtime::now().saturating_sub(run.updated).max(0) as u64;
                let is_fenced =
                    all.iter().any(|(_, other)| other.app_id == run.app_id && other.version > run.log_version);
                !run.ended && silence <= run.longest_silence() && run.log_version.is_some() && !is_fenced
            };
            let alive: Vec<_>;
            (files, alive) = all.iter().filter(is_alive).cloned().unzip();
            if alive.iter().all(|run| run.log_version >= Some(version)) || began.elapsed() > LONGEST_WAIT {
                return Ok(alive);
            }
            std::thread::sleep(Duration::from_millis(200));
        }
    }

    fn remove(&mut self, files: &[ListedFile], at_once: usize) -> Result<()> {
        self.purged.files_removed += files.len() as u64;
        self.purged.bytes_removed += files.iter().map(|file| file.size).sum::<u64>();
        remove(self.store, files, at_once, &self.delete.listener.stage("removing files", files.len() as u64))
    }

    /// Removes the files that no commit has named, if they may hold such rows. Returns those that must stay.
    fn remove_uncommitted(
        &mut self,
        head: &mut TableHead,
        first: &Snapshot,
        abandoned_before: i64,
    ) -> Result<Vec<String>> {
        let (store, all) = (self.store, self.store.block(self.store.list_files(""))?);
        let mut found = Leftovers::find(store, &all, first)?;
        if !found.uncommitted.is_empty() {
            // Most of them are being written, or are about to be committed.
            std::thread::sleep(READERS_GRACE);
            found = Leftovers::find(store, &all, first)?;
        }
        self.purged.inner_tables = std::mem::take(&mut found.inner_tables);
        let mut condition = Condition::new(&self.delete.condition, head.table_metadata.layout()?)?;
        let (mut ours, mut unused, left) = found.sort_out(store, &mut condition, abandoned_before)?;
        if !ours.is_empty() {
            let discarded = ours.iter().map(|file| crate::log::file_name(&file.path).into()).collect();
            let notice = Provenance { discarded, ..Provenance::default() };
            head.prepare()?;
            while !head.try_commit(PURGE, notice.clone(), Vec::new())? {}
            // Those that were committed just before the notice are the table's.
            let needed = leftovers::needed(store, first, head.version)?;
            ours.retain(|file| !needed.may_reference(&file.path));
        }
        unused.extend(ours);
        self.remove(&unused, PARALLEL).map(|()| left)
    }

    fn erase_errors(&self) -> Result<()> {
        let (store, files) = (self.store, self.store.block(run_record::list(self.store))?);
        for (file, record) in files.iter().zip(store.block(run_record::read_all(store, &files))?) {
            match record {
                Some(record) if record.error.as_deref().is_none_or(|error| error == ERASED_ERROR) => {}
                Some(record) => {
                    let erased = RunRecord { error: Some(ERASED_ERROR.into()), ..record };
                    store.block(erased.write(store, &file.path))?
                }
                None => store.block(store.delete(&file.path))?,
            }
        }
        Ok(())
    }

    fn remove_log(&mut self, first: &Snapshot) -> Result<()> {
        let (store, version) = (self.store, first.version());
        let all = store.block(store.list_files(crate::log::FOLDER))?;
        let log = LogFiles::among(&all);
        // A sink may have made these from an earlier checkpoint.
        for later in log.checkpoints.range(version + 1..) {
            checkpoint_file::write_without_removes(store, &Snapshot::at(store, *later)?)?;
        }
        let committed = log.commits.get(&version).copied().unwrap_or(i64::MIN);
        self.remove(&log.before(store, version, committed, first.table_metadata().protected_before()?)?, 1)
    }
}
