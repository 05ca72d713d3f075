//! Follows a table's log, and plans what to read for each version.

mod opening;

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use arrow::datatypes::Fields;
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_engine::message::DataFile;

pub use self::opening::{OpenedSourceTable, SourceBegin};
use super::query::SourceQuery;
use super::read_plan::{FileChange, SourceSummary, VersionRead, WireVector, tasks};
use super::start::SNAPSHOT_AGAIN;
use crate::log::actions::{Add, decode_path};
use crate::log::snapshot::Snapshot;
use crate::log::{AddsByPath, CommitFile, LogListing, commit_path, hinted_checkpoint};
use crate::source::options::SourceConfig;
use crate::store::Store;
use crate::table_metadata::TableMetadata;

/// How often a waiting follower checks that the next version can still come.
const GAP_CHECK_PERIOD: Duration = Duration::from_secs(2);

/// The hash of a version's commit, if the log has it.
fn commit_hash(store: &Store, version: u64) -> Result<Option<u64>> {
    Ok(store.block(store.log.read(store, version))?.map(|bytes| xxhash_rust::xxh3::xxh3_64(&bytes)))
}

fn select_file(query: &mut SourceQuery, add: &Add, skipped: &mut SourceSummary) -> Result<Option<DataFile>> {
    query.select_file((&add.path, &add.partition_values, add.size), add.stats.as_deref(), skipped)
}

#[must_use]
pub enum NextVersion {
    Read(Box<VersionRead>),
    /// The next version is not there yet.
    Wait,
    End,
}

pub struct Follower {
    store: Store,
    options: SourceConfig,
    changelog: bool,
    table_metadata: TableMetadata,
    query: SourceQuery,
    /// The columns at the source's last version.
    later: Fields,
    files: AddsByPath,
    snapshot: Option<VersionRead>,
    next: u64,
    last: Option<u64>,
    /// The versions up to this one are known to have existed.
    known: u64,
    last_gap_check: Instant,
    /// The latest version that is known to belong to this table, and the hash of its commit.
    anchor: (u64, Option<u64>),
    id: String,
}

impl Follower {
    /// The versions that are left to read and are known to exist. A snapshot counts as its version.
    pub fn known_versions(&self) -> Range<u64> {
        let first = self.snapshot.as_ref().map_or(self.next, |snapshot| snapshot.version);
        first..self.next.max(self.last.map_or(self.known, |last| last.min(self.known)) + 1)
    }

    /// Makes the follower end at the table's current latest version.
    pub fn stop_following(&mut self) -> Result<()> {
        self.known = self.store.block(LogListing::read(&self.store))?.latest().unwrap_or(0).max(self.known);
        self.last = Some(self.last.map_or(self.known, |last| last.min(self.known)));
        Ok(())
    }

    /// Plans the read of the next version, without waiting for it to be committed.
    pub fn next_version(&mut self) -> Result<NextVersion> {
        let version = self.next;
        if let Some(snapshot) = self.snapshot.take() {
            return Ok(NextVersion::Read(snapshot.into()));
        } else if self.last.is_some_and(|last| version > last) {
            return Ok(NextVersion::End);
        }
        match self.store.block(CommitFile::read(&self.store, version))? {
            Some(commit) => {
                if version > self.anchor.0 {
                    self.check_anchor()?;
                    self.anchor = (version, Some(commit.hash));
                }
                self.next += 1;
                self.changes(version, &commit).map(|read| NextVersion::Read(read.into()))
            }
            None if version <= self.known => bail!(
                Table,
                "the log lacks {}, so the changes of version {version} are unknown; restore it from a copy, or if it was \
                 cleaned up begin from a later snapshot, {SNAPSHOT_AGAIN}",
                commit_path(version)
            ),
            None => self.check_for_gap().map(|()| NextVersion::Wait),
        }
    }

    /// Periodically checks whether the next version will never come, because the log has a gap or the table was
    /// replaced.
    fn check_for_gap(&mut self) -> Result<()> {
        let (store, Some(last)) = (&self.store, self.next.checked_sub(1)) else { return Ok(()) };
        if self.last_gap_check.elapsed() < GAP_CHECK_PERIOD {
            return Ok(());
        }
        self.last_gap_check = Instant::now();
        let later = store.block(store.log.exists(store, last + 2))?.then_some(last + 2);
        self.known = later.max(store.block(hinted_checkpoint(store))?).unwrap_or(0).max(self.known);
        self.check_anchor()
    }

    /// Checks that the table is still the one that was opened. A new table at its path would reuse the version numbers.
    fn check_anchor(&self) -> Result<()> {
        let (version, hash) = self.anchor;
        let is_same = match commit_hash(&self.store, version)? {
            Some(now) => Some(now) == hash,
            None => Snapshot::latest(&self.store)?
                .is_some_and(|now| now.version() >= version && now.table_metadata().metadata.id() == self.id),
        };
        if !is_same {
            bail!(Conflict, "the table was removed or replaced after version {version}; start again on the new one");
        }
        Ok(())
    }

    fn new_read(&self, version: u64, epochs: Option<(i64, i64)>, before: Option<&SourceQuery>) -> VersionRead {
        let (request, skipped) = (self.query.request(self.changelog, before), SourceSummary::default());
        VersionRead {
            version,
            commit: None,
            is_snapshot: false,
            time: None,
            epochs,
            request,
            tasks: Vec::new(),
            skipped,
        }
    }

    fn with_tasks(
        &self,
        read: VersionRead,
        files: Vec<(DataFile, FileChange)>,
        same_layout: bool,
    ) -> Result<VersionRead> {
        if let Some((file, _)) = files.iter().find(|(file, _)| self.options.by_bucket && file.group.bucket.is_none()) {
            bail!(
                Table,
                "`by_bucket` is set, and {} has no bucket; run `ddlake optimize`, and read from that version",
                file.path
            );
        }
        Ok(VersionRead { tasks: tasks(files, same_layout), ..read })
    }

    /// Applies a commit's new protocol or metadata, and returns the previous query.
    fn alter(&mut self, version: u64, commit: &CommitFile) -> Result<SourceQuery> {
        let table_metadata = commit.apply_to(self.table_metadata.clone());
        table_metadata.check_readable()?;
        let layout = table_metadata.layout()?;
        self.query.check_followed_by(&layout, version)?;
        if self.options.by_bucket && layout.table_spec.buckets != self.query.layout.table_spec.buckets {
            bail!(
                Schema,
                "version {version} changes the table's buckets; begin from a snapshot of that version or a later one, {SNAPSHOT_AGAIN}"
            );
        }
        self.table_metadata = table_metadata;
        Ok(std::mem::replace(&mut self.query, SourceQuery::new(layout, &self.options, self.changelog, &self.later)?))
    }

    fn changes(&mut self, version: u64, commit: &CommitFile) -> Result<VersionRead> {
        let mut before = commit.alters_table().then(|| self.alter(version, commit)).transpose()?;
        let own = commit.info().and_then(|info| info.ddlake.as_ref()).filter(|own| own.app_id == self.options.app_id);
        let epochs = own.and_then(|own| Some((own.changed, own.epochs?.1)));
        let epochs = epochs.map(|(changed, upper)| (changed.map_or(upper.saturating_sub(1), |(_, last)| last), upper));
        let (mut read, mut files) = (self.new_read(version, epochs, before.as_ref()), Vec::new());
        // Each file whose rows the commit changes, with its `add` before the commit.
        let removes = commit
            .lines
            .iter()
            .filter_map(|line| line.remove.as_ref())
            .map(|remove| (&remove.path, remove.data_change));
        let adds = commit.lines.iter().filter_map(|line| line.add.as_ref()).map(|add| (&add.path, add.data_change));
        let paths = removes.chain(adds).filter(|(_, data_change)| *data_change).map(|(path, _)| decode_path(path));
        let touched: BTreeMap<_, _> = paths.map(|path| (path.clone(), self.files.get(&path).cloned())).collect();
        commit.apply_to_files(&mut self.files);
        // A change file mixes buckets, so a read by bucket cannot use it.
        let recorded: Vec<_> =
            commit.lines.iter().filter_map(|line| line.cdc.as_ref()).filter(|_| !self.options.by_bucket).collect();
        for cdc in &recorded {
            let file = self.query.select_file((&cdc.path, &cdc.partition_values, cdc.size), None, &mut read.skipped)?;
            files.extend(file.map(|file| (file, FileChange::ChangeFile)));
        }
        for (path, was) in touched.iter().filter(|_| recorded.is_empty()) {
            let dead = |add: &Add| WireVector(add.deletion_vector.clone());
            let (query, add, change) = match (was, self.files.get(path)) {
                (None, Some(is)) => (&mut self.query, is.clone(), FileChange::Added(dead(is))),
                (Some(was), None) => {
                    (before.as_mut().unwrap_or(&mut self.query), was.clone(), FileChange::Removed(dead(was)))
                }
                (Some(was), Some(is)) if was.deletion_vector != is.deletion_vector => {
                    // Bounds may cover only the live rows, so use those of the side with more live rows.
                    let count = |add: &Add| add.deletion_vector.as_ref().map_or(0, |dead| dead.cardinality);
                    let fuller = if count(was) <= count(is) { was } else { is };
                    let is_wide = count(fuller) == 0
                        || fuller.stats.as_ref().is_some_and(|stats| stats.contains(r#""tightBounds":false"#));
                    let add = Add { stats: fuller.stats.clone().filter(|_| is_wide), ..is.clone() };
                    (&mut self.query, add, FileChange::VectorChanged(dead(was), dead(is)))
                }
                _ => continue,
            };
            files.extend(select_file(query, &add, &mut read.skipped)?.map(|file| (file, change)));
        }
        let placing = |query: &SourceQuery| {
            (query.layout.names(&query.layout.partitions), query.layout.table_spec.buckets.clone())
        };
        read.commit = Some(commit.hash);
        read.time = commit.info().and_then(|info| info.in_commit_timestamp.as_i64().or(info.timestamp.as_i64()));
        self.with_tasks(read, files, before.as_ref().is_none_or(|before| placing(before) == placing(&self.query)))
    }
}
