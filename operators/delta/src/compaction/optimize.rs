//! Compaction and Z-order on demand.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use differential_deltalake_core::error::Result;
use differential_deltalake_core::options::{Compression, SinkConfig, TableLocation, strings};
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_engine::compaction::job::{Carried, RewriteTask, Rewritten};
use differential_deltalake_engine::log_requests::OPTIMIZE;
use differential_deltalake_engine::message::{FileGroup, FileId, LiveFile};
use roaring::RoaringBitmap;

use super::rewrite::Rewriter;
use crate::commit_log::{LONG_STAGED, check_staged};
use crate::data_files::{encode, statistics};
use crate::log::actions::{Action, Provenance, Vector};
use crate::log::head::Head;
use crate::log::live_files::{LiveFiles, is_inside};
use crate::log::snapshot::Snapshot;
use crate::log::{checkpoint, checkpoint_file};
use crate::log_context::log;
use crate::maintenance::progress::{Listener, Progress};
use crate::maintenance::{inline_vectors, on_table};
use crate::store::Store;
use crate::{deletion_vectors, runtime};

/// The most rows that are ordered together. Where each one went takes four bytes.
const MAX_ROWS: u64 = 1 << 26;

/// A commit holds about this many full files, or else this many tasks.
const FILES_A_COMMIT: u64 = 8;
const TASKS_A_COMMIT: usize = 500;

/// How often the files of a group are planned, if other writers keep changing them.
const ROUNDS: usize = 4;

/// Merges a table's small files and purges its dead rows, or puts all its rows in Z-order.
///
/// It is safe beside a live sink, whose deletes it carries over. Its commits change no row.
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
    listener: Listener,
}

/// The files that a round looks at.
#[derive(Clone, Copy)]
enum Scope<'a> {
    All,
    Groups(&'a BTreeSet<FileGroup>),
    Files(&'a HashSet<String>),
}

/// What [`Optimize`] did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Optimized {
    /// Its last commit, or else the version that it found.
    pub version: u64,
    /// How many commits it made.
    pub commit_count: u64,
    /// Files that it replaced.
    pub files_removed: u64,
    /// Files that it wrote in their place.
    pub files_added: u64,
    /// The size of the former.
    pub bytes_removed: u64,
    /// The size of the latter.
    pub bytes_written: u64,
    /// Files that it left as they were, because other writers kept changing them.
    pub files_skipped: u64,
    /// The version that it wrote a checkpoint of, since 100 or more had passed without one.
    pub checkpoint: Option<u64>,
}

impl Optimize {
    /// For a table that exists.
    pub fn new(table: impl Into<TableLocation>) -> Self {
        Self { options: SinkConfig::new(table), listener: Listener::default() }
    }

    /// Rewrites every file, so that filters on any of these columns skip most of them.
    pub fn zorder_by(self, columns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { options: SinkConfig { zorder_columns: strings(columns), ..self.options }, ..self }
    }

    /// The size in bytes that files should reach. Default: 128 MiB.
    pub fn target_file_size(self, bytes: u64) -> Self {
        Self { options: SinkConfig { target_file_size: bytes, ..self.options }, ..self }
    }

    /// The bytes of rows that ordering holds, past which it uses temporary files. Default: 512 MiB.
    pub fn memory_limit(self, bytes: u64) -> Self {
        Self { options: SinkConfig { memory_limit: Some(bytes), ..self.options }, ..self }
    }

    /// The codec of the new files. Default: [`Compression::Snappy`].
    pub fn compression(self, compression: Compression) -> Self {
        Self { options: SinkConfig { compression: Some(compression), ..self.options }, ..self }
    }

    /// Calls `listener` as the work goes on.
    pub fn on_progress(self, listener: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { listener: Listener::new(listener), ..self }
    }

    /// Does it. After an error, what was committed stays.
    pub fn run(&self) -> Result<Optimized> {
        self.options.validate()?;
        on_table(&self.options.location, |store| {
            let mut head = Head::of(store, &Snapshot::existing(store)?)?;
            head.table_metadata.check()?;
            head.table_metadata.check_data_files()?;
            let mut optimized = Optimized { version: head.version, ..Optimized::default() };
            let mut again = None;
            for _ in 0..ROUNDS {
                optimized.files_skipped = 0;
                let groups =
                    self.round(store, &mut head, again.as_ref().map_or(Scope::All, Scope::Groups), &mut optimized)?;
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

    /// One that writes files as a sink with `options` does.
    pub(crate) fn like(options: &SinkConfig) -> Self {
        let SinkConfig { target_file_size, memory_limit, compression, .. } = *options;
        let options = SinkConfig { target_file_size, memory_limit, compression, ..SinkConfig::new(&options.location) };
        Self { options, listener: Listener::default() }
    }

    /// Rewrites the files of these names without their dead rows.
    pub(crate) fn purge(&self, store: &Store, head: &mut Head, paths: &HashSet<String>) -> Result<()> {
        self.round(store, head, Scope::Files(paths), &mut Optimized::default()).map(drop)
    }

    /// Works through the files of `scope`, and gives the groups that need another round.
    fn round(
        &self,
        store: &Store,
        head: &mut Head,
        scope: Scope,
        optimized: &mut Optimized,
    ) -> Result<BTreeSet<FileGroup>> {
        let layout = &Layout::new(head.table_metadata.table_spec()?, self.options.clone())?;
        let leaves_before = |at: usize| {
            layout
                .data
                .iter()
                .filter(|other| **other < at)
                .map(|other| statistics::columns_in(layout.table.field(*other)))
                .sum::<usize>()
        };
        for at in layout
            .zorder
            .iter()
            .filter(|at| matches!(scope, Scope::All) && leaves_before(**at) >= layout.table_spec.stats_columns)
        {
            let column = layout.table.field(*at).name();
            log!(
                WARN,
                store.log_context,
                column,
                "no file can be skipped by a column past `delta.dataSkippingNumIndexedCols`"
            );
        }
        let is_named = |path| !matches!(scope, Scope::Files(paths) if !paths.contains(path));
        let adds = head.files.iter().filter(|(path, add)| is_named(*path) && is_inside(add));
        let mut adds: Vec<_> = adds.map(|(_, add)| add.clone()).collect();
        adds.sort_by(|a, b| (a.modification_time, &a.path).cmp(&(b.modification_time, &b.path)));
        let mut files = store.block(LiveFiles::default().adopt(store, layout, adds))?;
        if let Scope::Groups(groups) = scope {
            files.retain(|live| groups.contains(&live.file.group));
        }
        let tasks = plan(files, layout);
        // Each row is read, and then written.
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
            while bytes / FILES_A_COMMIT < self.options.target_file_size
                && rows < MAX_ROWS
                && done.len() < TASKS_A_COMMIT
            {
                let Some(task) = rest.split_off_first() else { break };
                task.iter().for_each(|live| (bytes, rows) = (bytes + live.live_bytes(), rows + live.file.rows));
                done.push((task, rewriter.rewrite(task, true)?));
            }
            let outcomes = commit(store, head, layout, &done, begun)?;
            if outcomes.iter().any(Option::is_some) {
                (optimized.version, optimized.commit_count) = (head.version, optimized.commit_count + 1);
            }
            for ((task, _), outcome) in done.iter().zip(outcomes) {
                let group = &task[0].file.group;
                let Some(Carried { removed, added }) = outcome else {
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
                // Rows that have just got their buckets join those that were there.
                again.extend(added.into_iter().map(|(file, _)| file.group).filter(|new| new != group));
            }
        }
        Ok(again)
    }
}

fn plan(files: Vec<LiveFile>, layout: &Layout) -> Vec<RewriteTask> {
    let (target, mut groups) = (layout.options.target_file_size, BTreeMap::<_, Vec<_>>::new());
    files.into_iter().for_each(|live| groups.entry(live.file.group.clone()).or_default().push(live));
    let mut tasks = Vec::<RewriteTask>::new();
    for (group, files) in groups {
        let arranges = !layout.zorder.is_empty() || (layout.table_spec.buckets.is_some() && group.bucket.is_none());
        let (mut own, mut bytes, mut rows) = (Vec::<RewriteTask>::new(), 0, 0);
        for live in files.into_iter().filter(|live| arranges || !live.dead.is_empty() || live.file.size < target / 2) {
            if live.file.is_cell() && !arranges {
                tasks.extend((!live.dead.is_empty()).then(|| vec![live]));
                continue;
            }
            let fits = rows + live.file.rows <= MAX_ROWS && (arranges || bytes / FILES_A_COMMIT < target);
            if !fits || own.is_empty() {
                (bytes, rows) = (0, 0);
                own.push(Vec::new());
            }
            (bytes, rows) = (bytes + live.live_bytes(), rows + live.file.rows);
            own.last_mut().into_iter().for_each(|task| task.push(live.clone()));
        }
        tasks.extend(own.into_iter().filter(|task| arranges || task.len() > 1 || !task[0].dead.is_empty()));
    }
    tasks
}

/// Commits the tasks that are still of use, and says what became of each.
fn commit(
    store: &Store,
    head: &mut Head,
    layout: &Layout,
    done: &[(&RewriteTask, Rewritten)],
    begun: i64,
) -> Result<Vec<Option<Carried>>> {
    if runtime::now() - begun > LONG_STAGED {
        store
            .block(check_staged(store, done.iter().flat_map(|(_, done)| &done.files).map(|file| file.path.as_str())))?;
    }
    let inputs: HashMap<_, _> =
        done.iter().flat_map(|(task, _)| *task).map(|live| (live.file.id, &live.file.path)).collect();
    let (mut dead, none) = (HashMap::<FileId, (Vector, RoaringBitmap)>::new(), RoaringBitmap::new());
    head.prepare()?;
    loop {
        let vector = |id: &FileId| head.files.get(inputs[id]).map(|add| add.deletion_vector.as_ref());
        let unread = inputs.keys().filter_map(|id| Some((*id, vector(id)??)));
        let (ids, unread): (Vec<_>, Vec<_>) =
            unread.filter(|(id, new)| dead.get(id).is_none_or(|(old, _)| old != *new)).unzip();
        let bitmaps = store.block(deletion_vectors::read(store, &unread))?;
        dead.extend(ids.into_iter().zip(unread.into_iter().cloned().zip(bitmaps)));
        let dead_now = |live: &LiveFile| Some(vector(&live.file.id)?.map_or(&none, |_| &dead[&live.file.id].1));
        let suits = head.table_metadata.layout()?.extends(layout);
        let carry = |(task, done): &(&RewriteTask, Rewritten)| {
            done.carry(task, dead_now, head.table_metadata.has_vectors()).filter(|_| suits)
        };
        let outcomes: Vec<_> = done.iter().map(carry).collect();
        if outcomes.iter().all(Option::is_none) {
            return Ok(outcomes);
        }
        let (now, added) = (runtime::now(), outcomes.iter().flatten().flat_map(|carried| &carried.added));
        let adds = added.map(|(file, dead)| (encode::add(layout, file, now, false), file.rows, dead));
        let adds = head.stage_vectors(adds.collect())?;
        let removed = outcomes.iter().flatten().flat_map(|carried| &carried.removed);
        let removes = removed.map(|id| Action::Remove(head.files[inputs[id]].remove(now, false)));
        let actions: Vec<_> = removes.chain(adds.iter().map(Action::Add)).collect();
        if head.try_commit(OPTIMIZE, Provenance::default(), &actions)? {
            return Ok(outcomes);
        }
    }
}
