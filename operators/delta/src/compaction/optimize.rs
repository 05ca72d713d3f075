//! The `Optimize` command: compaction and Z-order on demand.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use differential_deltalake_core::error::Result;
use differential_deltalake_core::options::{
    Compression, DEFAULT_FILE_SIZE, SinkConfig, TableLocation, check_sizes, strings,
};
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_engine::compaction::job::{RewriteChanges, RewriteTask, Rewritten};
use differential_deltalake_engine::log_requests::OPTIMIZE;
use differential_deltalake_engine::message::{Clustering, FileGroup, FileId, LiveFile};
use roaring::RoaringBitmap;

use super::rewrite::Rewriter;
use crate::committer_io::{RECHECK_STAGED_AFTER_MS, check_staged};
use crate::data_files::{encode, statistics};
use crate::log::Maintenance;
use crate::log::actions::{Action, Provenance, VectorDescriptor};
use crate::log::head::TableHead;
use crate::log::live_files::{LiveFiles, is_inside};
use crate::log::snapshot::Snapshot;
use crate::log::{checkpoint, checkpoint_file};
use crate::log_context::log;
use crate::maintenance::progress::{Progress, ProgressListener};
use crate::maintenance::{inline_vectors, on_table};
use crate::store::Store;
use crate::{deletion_vectors, runtime};

/// The most rows that are sorted together. The row remap takes four bytes for each.
const MAX_ROWS: u64 = 1 << 26;

/// A commit ends after about this many full-sized files, or after this many tasks.
const FILES_PER_COMMIT: u64 = 8;
const TASKS_PER_COMMIT: usize = 500;

/// How many times a group's files are planned, if other writers keep changing them.
const ROUNDS: usize = 4;

/// Merges a table's small files and purges its deleted rows, or puts all its rows in Z-order. In a clustered
/// table it also clusters the rows that are not clustered yet.
///
/// It is safe to run beside a live sink: rows that the sink deletes meanwhile stay deleted. Its commits change no row.
///
/// ```
#[doc = crate::sample_lake!()]
/// use differential_deltalake::Optimize;
///
/// let optimized = Optimize::new("lake/orders").zorder_by(["customer", "day"]).run()?;
/// assert_eq!((optimized.files_removed, optimized.files_added), (2, 1));
/// # Ok::<(), differential_deltalake::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Optimize {
    options: SinkConfig,
    /// It takes the place of that in `options`.
    target_file_size: Option<u64>,
    listener: ProgressListener,
}

/// The files that a round considers.
#[derive(Clone, Copy)]
enum RoundScope<'a> {
    All,
    Groups(&'a BTreeSet<FileGroup>),
    Files(&'a HashSet<String>),
}

/// What [`Optimize`] did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Optimized {
    /// The version of its last commit or, if it made none, the version that it found.
    pub version: u64,
    /// How many commits it made.
    pub commit_count: u64,
    /// Files that it replaced.
    pub files_removed: u64,
    /// Files that it wrote in their place.
    pub files_added: u64,
    /// The size of the replaced files.
    pub bytes_removed: u64,
    /// The size of the new files.
    pub bytes_written: u64,
    /// Files that it left as they were, because other writers kept changing them.
    pub files_skipped: u64,
    /// The version for which it wrote a checkpoint. It writes one if 100 or more versions have passed without one.
    pub checkpoint: Option<u64>,
}

impl Optimize {
    /// Optimizes an existing table.
    pub fn new(table: impl Into<TableLocation>) -> Self {
        Self { options: SinkConfig::new(table), target_file_size: None, listener: ProgressListener::default() }
    }

    /// Rewrites every file, so that filters on any of these columns skip most of them.
    pub fn zorder_by(self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { options: SinkConfig { zorder_columns: strings(columns), ..self.options }, ..self }
    }

    /// The size in bytes that files should reach. Default: the table's `delta.targetFileSize`, else 128 MiB.
    pub fn target_file_size(self, bytes: u64) -> Self {
        Self { target_file_size: Some(bytes), ..self }
    }

    /// How many bytes of rows the sort keeps in memory before it spills to temporary files. Default: 512 MiB.
    pub fn memory_limit(self, bytes: u64) -> Self {
        Self { options: SinkConfig { memory_limit: Some(bytes), ..self.options }, ..self }
    }

    /// The codec of the new files. Default: [`Compression::Snappy`].
    pub fn compression(self, compression: Compression) -> Self {
        Self { options: SinkConfig { compression: Some(compression), ..self.options }, ..self }
    }

    /// Calls `listener` with progress reports.
    pub fn on_progress(self, listener: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { listener: ProgressListener::new(listener), ..self }
    }

    /// Runs the optimization. After an error, the commits that it has already made remain.
    pub fn run(&self) -> Result<Optimized> {
        check_sizes(self.target_file_size.unwrap_or(DEFAULT_FILE_SIZE), None)?;
        self.options.validate()?;
        on_table(&self.options.location, |store| {
            let mut head = TableHead::of(store, &Snapshot::existing(store)?)?;
            head.table_metadata.check()?;
            store.log.check_allows(Maintenance::Compaction, "optimize")?;
            head.table_metadata.check_data_files()?;
            let mut optimized = Optimized { version: head.version, ..Optimized::default() };
            let mut again = None;
            for _ in 0..ROUNDS {
                optimized.files_skipped = 0;
                let groups = self.round(
                    store,
                    &mut head,
                    again.as_ref().map_or(RoundScope::All, RoundScope::Groups),
                    &mut optimized,
                )?;
                if again.insert(groups).is_empty() {
                    break;
                }
            }
            if head.table_metadata.supports("deletionVectors") {
                inline_vectors::replace(store, &self.options)?;
            }
            let latest = Snapshot::existing(store)?;
            if latest.version() - latest.checkpoint_version().unwrap_or(0) >= checkpoint::DEFAULT_INTERVAL {
                checkpoint_file::write(store, &latest)?;
                optimized.checkpoint = Some(latest.version());
            }
            Ok(optimized)
        })
    }

    /// An `Optimize` that writes files with the size, codec and memory limit of a sink with `options`.
    pub(crate) fn for_sink(options: &SinkConfig) -> Self {
        let SinkConfig { target_file_size, memory_limit, compression, .. } = *options;
        let options = SinkConfig { memory_limit, compression, ..SinkConfig::new(&options.location) };
        Self { options, target_file_size: Some(target_file_size), listener: ProgressListener::default() }
    }

    /// An `Optimize` that reports to `listener`.
    pub(crate) fn with_listener(self, listener: ProgressListener) -> Self {
        Self { listener, ..self }
    }

    /// Rewrites the files at `paths` without their deleted rows, unless another writer comes between.
    pub(crate) fn purge(&self, store: &Store, head: &mut TableHead, paths: &HashSet<String>) -> Result<Optimized> {
        let mut optimized = Optimized::default();
        self.round(store, head, RoundScope::Files(paths), &mut optimized).map(|_| optimized)
    }

    /// Plans, rewrites and commits the files of `scope`. Returns the groups that need another round.
    fn round(
        &self,
        store: &Store,
        head: &mut TableHead,
        scope: RoundScope,
        optimized: &mut Optimized,
    ) -> Result<BTreeSet<FileGroup>> {
        let of_table = head.table_metadata.target_file_size();
        let target_file_size = self.target_file_size.or(of_table).unwrap_or(DEFAULT_FILE_SIZE);
        let options = SinkConfig { target_file_size, ..self.options.clone() };
        let layout = &Layout::new(head.table_metadata.table_spec()?, options)?;
        let leaves_before = |at: usize| {
            layout
                .data
                .iter()
                .filter(|other| **other < at)
                .map(|other| statistics::columns_in(layout.table.field(*other)))
                .sum::<usize>()
        };
        let asked = layout.zorder.iter().filter(|_| matches!(scope, RoundScope::All) && layout.clustering.is_empty());
        for path in asked.filter(|path| leaves_before(path.column) >= layout.table_spec.stats_columns) {
            let column = layout.table.field(path.column).name();
            log!(
                WARN,
                store.log_context,
                column,
                "no file can be skipped by a column past `delta.dataSkippingNumIndexedCols`"
            );
        }
        let purges = head.purges.count;
        let adds = head.files.iter().filter(|(path, add)| match scope {
            RoundScope::Files(paths) => paths.contains(*path),
            _ => is_inside(add),
        });
        let mut adds: Vec<_> = adds.map(|(_, add)| add.clone()).collect();
        adds.sort_by(|a, b| (a.modification_time, &a.path).cmp(&(b.modification_time, &b.path)));
        let mut files = store.block(LiveFiles::default().adopt(store, layout, adds))?;
        if let RoundScope::Groups(groups) = scope {
            files.retain(|live| groups.contains(&live.file.group));
        }
        let tasks = plan(files, layout);
        // Each row counts twice: once when it is read, and once when it is written.
        let stage = self.listener.stage("rewriting", 2 * tasks.iter().flatten().map(LiveFile::live_rows).sum::<u64>());
        let (mut number, mut again, mut rest) = (0, BTreeSet::new(), &tasks[..]);
        let new_id = &mut || {
            number += 1;
            FileId::Rewritten { job: 0, number }
        };
        let on_rows = &|rows| {
            stage.advance(rows);
            Ok(())
        };
        let mut rewriter = Rewriter { store, layout, owners: None, new_id, on_rows };
        while !rest.is_empty() {
            let (begun, mut done, mut bytes, mut rows) = (runtime::now(), Vec::new(), 0, 0);
            while bytes / FILES_PER_COMMIT < target_file_size && rows < MAX_ROWS && done.len() < TASKS_PER_COMMIT {
                let Some(task) = rest.split_off_first() else { break };
                for live in task {
                    bytes += live.live_bytes();
                    rows += live.file.rows;
                }
                let mut rewritten = rewriter.rewrite(task, true)?;
                for file in rewritten.files.iter_mut().filter(|_| !layout.clustering.is_empty()) {
                    if file.clustering == Clustering::None {
                        file.clustering = Clustering::Ours;
                    }
                }
                done.push((task, rewritten));
            }
            let outcomes = commit(store, head, layout, &done, (begun, purges))?;
            if outcomes.iter().any(Option::is_some) {
                (optimized.version, optimized.commit_count) = (head.version, optimized.commit_count + 1);
            }
            for ((task, _), outcome) in done.iter().zip(outcomes) {
                let group = &task[0].file.group;
                let Some(RewriteChanges { removed, added }) = outcome else {
                    optimized.files_skipped +=
                        task.iter().filter(|live| head.files.contains_key(&live.file.path)).count() as u64;
                    again.insert(group.clone());
                    continue;
                };
                optimized.files_removed += removed.len() as u64;
                optimized.bytes_removed +=
                    task.iter().filter(|live| removed.contains(&live.file.id)).map(|live| live.file.size).sum::<u64>();
                optimized.files_added += added.len() as u64;
                optimized.bytes_written += added.iter().map(|(file, _)| file.size).sum::<u64>();
                // Files that were just bucketed may now be merged with the files that their buckets already had.
                again.extend(added.into_iter().map(|(file, _)| file.group).filter(|new| new != group));
            }
        }
        Ok(again)
    }
}

/// Chooses the files to rewrite, and packs those of each group into tasks.
fn plan(files: Vec<LiveFile>, layout: &Layout) -> Vec<RewriteTask> {
    let (target, mut groups) = (layout.options.target_file_size, BTreeMap::<_, Vec<_>>::new());
    for live in files {
        groups.entry(live.file.group.clone()).or_default().push(live);
    }
    let mut tasks = Vec::<RewriteTask>::new();
    for (group, files) in groups {
        let arranges = !layout.zorder.is_empty() || (layout.table_spec.buckets.is_some() && group.bucket.is_none());
        // Whether a file's rows are not yet where the layout wants them.
        let is_new = |live: &LiveFile| arranges && live.file.clustering == Clustering::None;
        let (mut own, mut bytes, mut rows) = (Vec::<RewriteTask>::new(), 0, 0);
        for live in
            files.into_iter().filter(|live| is_new(live) || !live.dead.is_empty() || live.file.size < target / 2)
        {
            let is_full = live.file.clustering == Clustering::Ours && live.file.size >= target / 2;
            if (live.file.is_never_merged() || is_full) && !is_new(&live) {
                if !live.dead.is_empty() {
                    tasks.push(vec![live]);
                }
                continue;
            }
            let fits = rows + live.file.rows <= MAX_ROWS && (arranges || bytes / FILES_PER_COMMIT < target);
            if !fits || own.is_empty() {
                (bytes, rows) = (0, 0);
                own.push(Vec::new());
            }
            (bytes, rows) = (bytes + live.live_bytes(), rows + live.file.rows);
            if let Some(task) = own.last_mut() {
                task.push(live);
            }
        }
        tasks.extend(own.into_iter().filter(|task| is_new(&task[0]) || task.len() > 1 || !task[0].dead.is_empty()));
    }
    tasks
}

/// Commits the finished tasks, and returns the outcome of each: `None` if another writer's commit made it obsolete.
///
/// The tasks were `begun` at that time, and planned when `head` had read that many commits of purges.
fn commit(
    store: &Store,
    head: &mut TableHead,
    layout: &Layout,
    done: &[(&RewriteTask, Rewritten)],
    (begun, purges): (i64, u64),
) -> Result<Vec<Option<RewriteChanges>>> {
    if runtime::now() - begun > RECHECK_STAGED_AFTER_MS {
        store
            .block(check_staged(store, done.iter().flat_map(|(_, done)| &done.files).map(|file| file.path.as_str())))?;
    }
    let inputs: HashMap<_, _> =
        done.iter().flat_map(|(task, _)| *task).map(|live| (live.file.id, &live.file.path)).collect();
    let (mut dead, none) = (HashMap::<FileId, (VectorDescriptor, RoaringBitmap)>::new(), RoaringBitmap::new());
    head.prepare()?;
    loop {
        let vector = |id: &FileId| head.files.get(inputs[id]).map(|add| add.deletion_vector.as_ref());
        let unread = inputs.keys().filter_map(|id| Some((*id, vector(id)??)));
        let (ids, unread): (Vec<_>, Vec<_>) =
            unread.filter(|(id, new)| dead.get(id).is_none_or(|(old, _)| old != *new)).unzip();
        let bitmaps = store.block(deletion_vectors::read(store, &unread))?;
        dead.extend(ids.into_iter().zip(unread.into_iter().cloned().zip(bitmaps)));
        let dead_now = |live: &LiveFile| Some(vector(&live.file.id)?.map_or(&none, |_| &dead[&live.file.id].1));
        let is_compatible = head.table_metadata.layout()?.extends(layout) && head.purges.count == purges;
        let carry = |(task, done): &(&RewriteTask, Rewritten)| {
            done.carry(task, dead_now, head.table_metadata.has_vectors()).filter(|_| is_compatible)
        };
        let outcomes: Vec<_> = done.iter().map(carry).collect();
        if outcomes.iter().all(Option::is_none) {
            return Ok(outcomes);
        }
        let (now, added) = (runtime::now(), outcomes.iter().flatten().flat_map(|carried| &carried.added));
        let adds = added
            .map(|(file, dead)| (head.with_row_ids(encode::add(layout, file, now, false), file.rows), file.rows, dead));
        let adds = adds.collect();
        let adds = head.stage_vectors(adds)?;
        let removed = outcomes.iter().flatten().flat_map(|carried| &carried.removed);
        let removes = removed.map(|id| Action::Remove(head.files[inputs[id]].remove(now, false)));
        let actions: Vec<_> = removes.chain(adds.iter().map(Action::Add)).collect();
        if head.try_commit(OPTIMIZE, Provenance::default(), actions)? {
            return Ok(outcomes);
        }
    }
}
