//! Keeps a view of a table current, reading only what is new.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use differential_deltalake_core::error::{Error, ErrorKind, Result, catch_panic};
use differential_deltalake_delta::history::{self, Version};
use differential_deltalake_delta::log::CommitFile;
use differential_deltalake_delta::log::snapshot::Snapshot;
use differential_deltalake_delta::runtime;
use differential_deltalake_delta::store::{ListedFile, PARALLEL, Store};
use differential_deltalake_delta::stream::run_record::{self, RunRecord};
use differential_deltalake_delta::table_statistics::TableStatistics;
use futures::{StreamExt, TryStreamExt};

use super::runs::{self, Status, StoredRun};
use super::view::{TableView, VersionView};

/// How many of the latest versions and runs are kept.
const MAX_VERSIONS: u64 = 20_000;
const MAX_RUNS: usize = 1000;

/// The most versions that one batch of reads asks for.
const MAX_BATCH: u64 = 1024;

pub struct TableWatcher {
    store: Store,
    view: TableView,
    /// The last version that was read, the size of its commit file if that exists, and the table's statistics after it.
    head: Option<(u64, Option<u64>, TableStatistics)>,
    /// The runs' records, by id.
    records: BTreeMap<String, Arc<StoredRun>>,
}

/// What the view needs from a commit.
struct CommitDigest {
    version: Version,
    change: TableStatistics,
    latency: Option<(u64, u64)>,
    run: Option<String>,
    name: Option<Option<String>>,
}

impl TableWatcher {
    pub fn new(store: Store, view: TableView) -> Self {
        Self { store, view, head: None, records: BTreeMap::new() }
    }

    pub fn refresh(&mut self) -> TableView {
        let read = catch_panic(ErrorKind::Table, || {
            let has_table = self.read_log()?;
            let (listed_at, records) = (runtime::now(), self.read_records()?);
            // Records can come before the table, from a first load that waits for data or has failed.
            if !has_table && (records.is_empty() || !self.view.versions.is_empty()) {
                return Err(self.store.no_table());
            }
            records.values().for_each(|run| self.record_latency(run.record.latency));
            (self.view.read_at, self.view.heard_at, self.records) = (Some(listed_at), runtime::now(), records);
            self.view.runs = runs::describe(&self.records, &self.view);
            Ok(())
        });
        self.view.error = read.err().map(|error| error.to_string());
        self.view.clone()
    }

    fn digests(&self, versions: impl Iterator<Item = u64>) -> Result<Vec<CommitDigest>> {
        let read = async |version| {
            Ok(CommitFile::read(&self.store, version).await?.map(|commit| CommitDigest {
                version: history::describe(version, commit.info().cloned()),
                change: TableStatistics::default().after_commit(&commit, 0),
                latency: commit.info().and_then(|info| info.ddlake.as_ref()?.latency),
                run: commit.info().and_then(|info| info.ddlake.as_ref()?.run.clone()),
                name: commit.lines.iter().find_map(|line| Some(line.meta_data.as_ref()?.name().map(String::from))),
            }))
        };
        let digests = futures::stream::iter(versions).map(read).buffered(PARALLEL);
        let unbroken = digests.try_take_while(|digest: &Option<_>| std::future::ready(Ok(digest.is_some())));
        self.store.block(unbroken.try_filter_map(|digest| std::future::ready(Ok(digest))).try_collect())
    }

    /// Returns whether there is a table.
    fn read_log(&mut self) -> Result<bool> {
        let size = |store: &Store, version| store.block(store.log.size(store, version));
        let (mut version, mut table_statistics) = match self.head {
            // If the size differs, the table has been replaced, or its log was cleaned up past that version.
            Some((version, known @ Some(_), table_statistics)) if size(&self.store, version)? == known => {
                (version, table_statistics)
            }
            _ => {
                self.head = None;
                let Some(snapshot) = Snapshot::latest(&self.store)? else { return Ok(false) };
                self.reload(&snapshot)?
            }
        };
        let (began, mut batch_size) = (version, 1);
        // The loop is bounded, because a writer may commit faster than this reads, and the runs must be read too.
        while version - began < MAX_VERSIONS {
            let digests = self.digests((1..=batch_size).map_while(|offset| version.checked_add(offset)))?;
            let Some(last) = digests.last().map(|digest| digest.version.version) else { break };
            let (size, is_all) = (size(&self.store, last)?, last - version < batch_size);
            for digest in digests {
                table_statistics = table_statistics.plus(digest.change, 1);
                self.push(digest, table_statistics);
            }
            (version, batch_size, self.head) =
                (last, MAX_BATCH.min(4 * batch_size), Some((last, size, table_statistics)));
            if is_all {
                break;
            }
        }
        Ok(true)
    }

    /// Loads the latest snapshot's statistics, and derives those of earlier versions by undoing their commits.
    fn reload(&mut self, snapshot: &Snapshot) -> Result<(u64, TableStatistics)> {
        let (latest, table_statistics) = (snapshot.version(), TableStatistics::of(&snapshot.files()?, 0));
        let digests = self.digests((latest.saturating_sub(MAX_VERSIONS - 1)..=latest).rev())?;
        let mut then =
            digests.iter().fold(table_statistics, |table_statistics, digest| table_statistics.plus(digest.change, -1));
        self.view.versions.clear();
        for digest in digests.into_iter().rev() {
            then = then.plus(digest.change, 1);
            self.push(digest, then);
        }
        self.view.name = snapshot.table_metadata().metadata.name().map(String::from);
        self.head = Some((latest, self.store.block(self.store.log.size(&self.store, latest))?, table_statistics));
        Ok((latest, table_statistics))
    }

    fn push(
        &mut self,
        CommitDigest { version, latency, run, name, .. }: CommitDigest,
        table_statistics: TableStatistics,
    ) {
        let versions = &mut self.view.versions;
        let time =
            version.time.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_millis().try_into().ok());
        let time = time.max(versions.back().map(|last| last.time)).unwrap_or_default();
        versions.push_back(Arc::new(VersionView { version, time, table_statistics, latency: None, run }));
        if versions.len() as u64 > MAX_VERSIONS {
            versions.pop_front();
        }
        if let Some(name) = name {
            self.view.name = name;
        }
        self.record_latency(latency);
    }

    fn record_latency(&mut self, latency: Option<(u64, u64)>) {
        let (Some((version, micros)), versions) = (latency, &mut self.view.versions) else { return };
        if let Ok(at) = versions.binary_search_by_key(&version, |entry| entry.version.version)
            && versions[at].latency.is_none()
        {
            Arc::make_mut(&mut versions[at]).latency = Some(Duration::from_micros(micros));
        }
    }

    fn read_records(&self) -> Result<BTreeMap<String, Arc<StoredRun>>> {
        let (store, now) = (&self.store, runtime::now());
        let mut listed = store.block(run_record::list(store))?;
        // Keep the most recently written records. A run that started months ago still renews its record, so a thousand
        // short runs do not push it out.
        listed.sort_by_key(|file| std::cmp::Reverse(file.modified));
        listed.truncate(MAX_RUNS);
        let read = async |file: ListedFile| {
            let id = run_record::id_of(&file.path).to_string();
            let (old, is_lost) =
                (self.records.get(&id), self.view.runs.get(&id).is_some_and(|run| run.status == Status::Lost));
            // A purge writes the records of ended runs again.
            if let Some(old) = old.filter(|old| (old.record.ended || is_lost) && file.modified == old.stored_at) {
                return Ok(Some((id, old.clone())));
            }
            Ok::<_, Error>(RunRecord::read(store, &file.path).await?.map(|record| {
                let renewed_at = match old {
                    Some(old) if old.record.updated == record.updated => old.renewed_at,
                    Some(_) => now,
                    None => record.updated.max(file.modified).min(now),
                };
                (id, Arc::new(StoredRun { record, renewed_at, stored_at: file.modified }))
            }))
        };
        let records = futures::stream::iter(listed).map(read).buffered(PARALLEL).try_collect::<Vec<_>>();
        Ok(store.block(records)?.into_iter().flatten().collect())
    }
}
