//! Keeps a view of a table current, reading only what is new.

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

use super::view::{RunView, Status, TableView, VersionView};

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
}

/// What the view needs from a commit.
struct CommitDigest {
    version: Version,
    change: TableStatistics,
    latency: Option<(u64, u64)>,
    name: Option<Option<String>>,
}

impl TableWatcher {
    pub fn new(store: Store, view: TableView) -> Self {
        Self { store, view, head: None }
    }

    pub fn refresh(&mut self) -> TableView {
        let read = catch_panic(ErrorKind::Table, || {
            self.read_log()?;
            self.read_runs()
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
                name: commit.lines.iter().find_map(|line| Some(line.meta_data.as_ref()?.name().map(String::from))),
            }))
        };
        let digests = futures::stream::iter(versions).map(read).buffered(PARALLEL);
        let unbroken = digests.try_take_while(|digest: &Option<_>| std::future::ready(Ok(digest.is_some())));
        self.store.block(unbroken.try_filter_map(|digest| std::future::ready(Ok(digest))).try_collect())
    }

    fn read_log(&mut self) -> Result<()> {
        let size = |store: &Store, version| store.block(store.log.size(store, version));
        let (mut version, mut table_statistics) = match self.head {
            // If the size differs, the table has been replaced, or its log was cleaned up past that version.
            Some((version, known @ Some(_), table_statistics)) if size(&self.store, version)? == known => {
                (version, table_statistics)
            }
            _ => self.reload()?,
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
        Ok(())
    }

    /// Loads the latest snapshot's statistics, and derives those of earlier versions by undoing their commits.
    fn reload(&mut self) -> Result<(u64, TableStatistics)> {
        self.head = None;
        let snapshot = Snapshot::existing(&self.store)?;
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

    fn push(&mut self, CommitDigest { version, latency, name, .. }: CommitDigest, table_statistics: TableStatistics) {
        let versions = &mut self.view.versions;
        let time =
            version.time.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_millis().try_into().ok());
        let time = time.max(versions.back().map(|last| last.time)).unwrap_or_default();
        versions.push_back(Arc::new(VersionView { version, time, table_statistics, latency: None }));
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

    fn read_runs(&mut self) -> Result<()> {
        let (store, known, now) = (&self.store, &self.view.runs, runtime::now());
        let mut listed = store.block(run_record::list(store))?;
        // Keep the most recently written records. A run that started months ago still renews its record, so a thousand
        // short runs do not push it out.
        listed.sort_by_key(|file| std::cmp::Reverse(file.modified));
        listed.truncate(MAX_RUNS);
        let read = async |file: ListedFile| {
            let old = known.get(&file.path);
            let is_settled = |old: &&Arc<RunView>| {
                old.record.ended || (self.view.status(old) == Status::Lost && file.modified == old.stored_at)
            };
            if let Some(old) = old.filter(is_settled) {
                return Ok(Some((file.path, old.clone())));
            }
            Ok::<_, Error>(RunRecord::read(store, &file.path).await?.map(|record| {
                let alive_at = match old {
                    Some(old) if old.record.updated == record.updated => old.alive_at,
                    Some(_) => now,
                    None => record.updated.max(file.modified).min(now),
                };
                (file.path, Arc::new(RunView { record, alive_at, stored_at: file.modified }))
            }))
        };
        let runs = futures::stream::iter(listed).map(read).buffered(PARALLEL).try_collect::<Vec<_>>();
        self.view.runs = store.block(runs)?.into_iter().flatten().collect();
        (self.view.read_at, self.view.heard_at) = (Some(now), runtime::now());
        let latencies: Vec<_> = self.view.runs.values().map(|run| run.record.latency).collect();
        for latency in latencies {
            self.record_latency(latency);
        }
        Ok(())
    }
}
