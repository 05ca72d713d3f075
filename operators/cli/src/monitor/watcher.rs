//! Keeps a view of a table current, reading only what is new.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use differential_deltalake_core::error::{ErrorKind, Result, catching};
use differential_deltalake_delta::history::{self, Version};
use differential_deltalake_delta::log::snapshot::Snapshot;
use differential_deltalake_delta::log::{CommitFile, commit_path};
use differential_deltalake_delta::runtime;
use differential_deltalake_delta::store::{ListedFile, PARALLEL, Store};
use differential_deltalake_delta::stream::run_record::{self, RunRecord};
use differential_deltalake_delta::table_statistics::TableStatistics;
use futures::{StreamExt, TryStreamExt};

use super::view::{RunView, Status, TableView, VersionView};

/// How many of the latest are kept.
const VERSIONS: u64 = 20_000;
const RUNS: usize = 1000;

/// How many versions are asked for at once, at most.
const STRIDE: u64 = 1024;

pub struct TableWatcher {
    store: Store,
    view: TableView,
    /// The last version that was read, the size of its commit if there is one, and the table after it.
    head: Option<(u64, Option<u64>, TableStatistics)>,
}

/// What is needed of a commit.
struct Digest {
    version: Version,
    change: TableStatistics,
    latency: Option<(u64, u64)>,
    name: Option<Option<String>>,
}

impl TableWatcher {
    pub fn new(store: Store, view: TableView) -> Self {
        Self { store, view, head: None }
    }

    pub fn look(&mut self) -> TableView {
        let read = catching(ErrorKind::Table, || {
            self.read_log()?;
            self.read_runs()
        });
        self.view.error = read.err().map(|error| error.to_string());
        self.view.clone()
    }

    fn digests(&self, versions: impl Iterator<Item = u64>) -> Result<Vec<Digest>> {
        let read = async |version| {
            Ok(CommitFile::read(&self.store, version).await?.map(|commit| Digest {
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
        let size = |store: &Store, version| store.block(store.size(&commit_path(version)));
        let (mut version, mut table_statistics) = match self.head {
            // Otherwise the table has been replaced, or its log cleaned up past that version.
            Some((version, known @ Some(_), table_statistics)) if size(&self.store, version)? == known => {
                (version, table_statistics)
            }
            _ => self.begin()?,
        };
        let (began, mut stride) = (version, 1);
        // A writer may be faster than this, and its runs are still to be read.
        while version - began < VERSIONS {
            let digests = self.digests((1..=stride).map_while(|step| version.checked_add(step)))?;
            let Some(last) = digests.last().map(|digest| digest.version.version) else { break };
            let (size, is_all) = (size(&self.store, last)?, last - version < stride);
            for digest in digests {
                table_statistics = table_statistics.plus(digest.change, 1);
                self.push(digest, table_statistics);
            }
            (version, stride, self.head) = (last, STRIDE.min(4 * stride), Some((last, size, table_statistics)));
            if is_all {
                break;
            }
        }
        Ok(())
    }

    /// Counts the latest version's files, and works back from there.
    fn begin(&mut self) -> Result<(u64, TableStatistics)> {
        self.head = None;
        let snapshot = Snapshot::existing(&self.store)?;
        let (latest, table_statistics) = (snapshot.version(), TableStatistics::of(&snapshot.files()?, 0));
        let digests = self.digests((latest.saturating_sub(VERSIONS - 1)..=latest).rev())?;
        let mut then =
            digests.iter().fold(table_statistics, |table_statistics, digest| table_statistics.plus(digest.change, -1));
        self.view.steps.clear();
        for digest in digests.into_iter().rev() {
            then = then.plus(digest.change, 1);
            self.push(digest, then);
        }
        self.view.name = snapshot.table_metadata().metadata.name().map(String::from);
        self.head = Some((latest, self.store.block(self.store.size(&commit_path(latest)))?, table_statistics));
        Ok((latest, table_statistics))
    }

    fn push(&mut self, Digest { version, latency, name, .. }: Digest, table_statistics: TableStatistics) {
        let steps = &mut self.view.steps;
        let time =
            version.time.and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_millis().try_into().ok());
        let time = time.max(steps.back().map(|last| last.time)).unwrap_or_default();
        steps.push_back(Arc::new(VersionView { version, time, table_statistics, latency: None }));
        if steps.len() as u64 > VERSIONS {
            steps.pop_front();
        }
        name.into_iter().for_each(|name| self.view.name = name);
        self.note(latency);
    }

    fn note(&mut self, latency: Option<(u64, u64)>) {
        let (Some((version, micros)), steps) = (latency, &mut self.view.steps) else { return };
        if let Ok(at) = steps.binary_search_by_key(&version, |step| step.version.version)
            && steps[at].latency.is_none()
        {
            Arc::make_mut(&mut steps[at]).latency = Some(Duration::from_micros(micros));
        }
    }

    fn read_runs(&mut self) -> Result<()> {
        let (store, known, now) = (&self.store, &self.view.runs, runtime::now());
        let mut listed = store.block(run_record::list(store))?;
        // A stream that has run for months comes before a thousand short ones, and is still renewed.
        listed.sort_by_key(|file| std::cmp::Reverse(file.modified));
        listed.truncate(RUNS);
        let read = async |file: ListedFile| {
            let old = known.get(&file.path);
            let is_settled = |old: &&Arc<RunView>| {
                old.record.ended || (self.view.status(old) == Status::Lost && file.modified == old.stored_at)
            };
            if let Some(old) = old.filter(is_settled) {
                return Ok(Some((file.path, old.clone())));
            }
            Ok::<_, differential_deltalake_core::error::Error>(RunRecord::read(store, &file.path).await?.map(
                |record| {
                    let alive_at = match old {
                        Some(old) if old.record.updated == record.updated => old.alive_at,
                        Some(_) => now,
                        None => record.updated.max(file.modified).min(now),
                    };
                    (file.path, Arc::new(RunView { record, alive_at, stored_at: file.modified }))
                },
            ))
        };
        let runs = futures::stream::iter(listed).map(read).buffered(PARALLEL).try_collect::<Vec<_>>();
        self.view.runs = store.block(runs)?.into_iter().flatten().collect();
        (self.view.read_at, self.view.heard_at) = (Some(now), runtime::now());
        let latencies: Vec<_> = self.view.runs.values().map(|run| run.record.latency).collect();
        latencies.into_iter().for_each(|latency| self.note(latency));
        Ok(())
    }
}
