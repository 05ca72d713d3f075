//! What the next commit is, and what it does to the table's files.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::Trigger;

use super::attempt::FileChanges;
use super::intervals::Interval;
use super::{Committer, CommitterEffect, Failure, Revision};
use crate::compaction::job::{BackgroundJob, Carried, ChangedRows, MAX_TASK_ROWS, RewriteTask};
use crate::compaction::vector_limit;
use crate::message::*;

/// Progress with no change to the rows is committed at most this often, and at the end.
const PROGRESS_PERIOD: Duration = Duration::from_secs(60);

/// Moves a part's offsets into `latest`, which has one for each source.
fn take_offsets(part: &mut Changeset, latest: &mut BTreeMap<String, String>) {
    part.offsets.sort_by_key(|offset| offset.epoch);
    latest.extend(part.offsets.drain(..).map(|offset| (offset.source, offset.offset)));
}

impl Committer {
    /// Passes the intervals that need no commit, and stages a compaction or the first interval that does.
    pub(super) fn advance(&mut self, now: Duration) -> Result<Option<Duration>> {
        if self.reads.is_under_way {
            return Ok(None);
        }
        while self.attempt.is_none() && self.revision.is_none() && !self.compactor.ready.is_empty() {
            self.stage_compaction(now);
        }
        if self.attempt.is_some() {
            return Ok(None);
        }
        let (forced, before) = (self.replace || self.reconcile, self.durable);
        while let Some(next) = self.intervals.queue.front().filter(|next| !forced && !next.part.needs_commit()) {
            // Updates that change nothing in the table as it was may well change it as another writer has left it.
            if next.part.has_updates && !self.knows_head_after(next.reads_before) {
                break;
            }
            let mut empty = self.intervals.queue.pop_front().expect("it was just seen");
            take_offsets(&mut empty.part, &mut self.offsets);
            self.counters.stale_updates += empty.part.stale_updates;
            (self.durable, self.losses) = (empty.upper, None);
        }
        if self.durable > before {
            self.effects.push(CommitterEffect::ToAll(ToWriter::Durable { frontier: self.durable, commit: None }));
        }
        if self.reads.is_under_way {
            return Ok(None);
        }
        if self.intervals.queue.is_empty() {
            // An interval being gathered may well carry the progress with it.
            if self.durable == self.stored || !self.intervals.is_empty() || self.intervals.fault.is_some() {
                return Ok(None);
            }
            let period = if let Trigger::Every(period) = self.options.trigger { period } else { Duration::ZERO };
            let due = self.last_commit.unwrap_or(self.began).saturating_add(period.max(PROGRESS_PERIOD));
            if due > now && !self.barrier_trigger.ended() {
                return Ok(Some(due));
            }
            let (upper, layout) = (self.durable, self.schemas.layout.clone());
            self.intervals.queue.push_back(Interval {
                gathered_at: Some(now),
                ..Interval::new(upper, Changeset::default(), layout, now)
            });
        }
        self.stage_interval(now).map(|()| None)
    }

    fn stage_interval(&mut self, now: Duration) -> Result<()> {
        self.intervals.queue[0].staged_at.get_or_insert(now);
        match &self.revision {
            Some(Revision { outcome: None, .. }) => return Ok(()),
            Some(Revision { outcome: Some(Err(Failure { error, reads_before })), .. }) => {
                let error = error.clone();
                return if self.knows_head_after(*reads_before) { Err(error) } else { Ok(()) };
            }
            _ => {}
        }
        let Interval { part, layout, reconciles, upper, barrier_at, reads_before, .. } = &self.intervals.queue[0];
        let feeds = self.deleting.change_feed && !part.dead.is_empty();
        let inserted: Option<Vec<_>> = part.added.iter().map(|planned| self.written.get(&planned.id)).collect();
        if feeds && inserted.is_none() {
            return Ok(());
        }
        let partitions: BTreeSet<_> =
            part.added.iter().filter(|_| self.options.replace_partitions).map(|file| &file.group.partition).collect();
        let replaced: Vec<_> = match self.replace {
            true => self.live.all().collect(),
            false => partitions.iter().flat_map(|partition| self.live.of_partition(partition)).collect(),
        };
        let begun = if part.flushed_eagerly { self.began } else { *barrier_at };
        let mut change = FileChanges { begun, ..FileChanges::default() };
        change.removed.extend(replaced.iter().map(|live| live.file.id));
        change.rows_removed = replaced.iter().map(|live| live.live_rows()).sum();
        let (mut copied, mut deleted) = (Vec::new(), Vec::new());
        for (id, dying) in &part.dead {
            let before = self.live.get(*id).expect("rows die only in live files");
            let after = LiveFile { file: before.file.clone(), dead: Arc::new(&*before.dead | dying) };
            deleted.extend(feeds.then(|| (before.file.clone(), dying.clone())));
            change.rows_removed += dying.len();
            if after.live_rows() > 0 && self.deleting.by_vector {
                change.vectors.insert(*id, after.dead);
            } else {
                change.removed.push(*id);
                copied.extend((after.live_rows() > 0).then_some(after));
            }
        }
        if *reconciles && !self.options.allow_empty && change.rows_removed > 0 && part.added.is_empty() {
            let live: u64 = self.live.all().map(LiveFile::live_rows).sum();
            if live == change.rows_removed {
                bail!(
                    Data,
                    "`reconcile` would delete all {live} rows of the table, since the view is empty at epoch {}; \
                     feed the whole input at or before `resume_epoch()`, or set `allow_empty`",
                    *upper - 1
                );
            }
        }
        let purged = self.revision.as_ref().map_or_else(|| self.past_vector_limit(&change), |job| job.purged.clone());
        for id in &purged {
            let before = self.live.get(*id).expect("only live files are purged");
            let dead = change.vectors.remove(id).unwrap_or_else(|| before.dead.clone());
            change.removed.push(*id);
            copied.push(LiveFile { file: before.file.clone(), dead });
        }
        if let Some(Revision { outcome: Some(Ok(done)), .. }) = &self.revision {
            change.rewritten = done.tasks.iter().flat_map(|task| task.files.clone()).collect();
            change.change_files = done.change_files.clone();
        } else if feeds || !copied.is_empty() {
            let changes =
                feeds.then(|| ChangedRows { deleted, inserted: inserted.into_iter().flatten().cloned().collect() });
            let (id, layout) = (self.last_job + 1, layout.clone());
            if self.knows_head_after(*reads_before) {
                let tasks = copy_tasks(copied, self.options.target_file_size);
                let job = BackgroundJob { id, layout, owners: Some(self.owners), tasks, compacts: false, changes };
                self.effects.push(CommitterEffect::Job(job));
                (self.last_job, self.revision) = (id, Some(Revision { job: id, purged, outcome: None }));
            }
            return Ok(());
        }
        let Interval { part, upper, .. } = &mut self.intervals.queue[0];
        if self.replace && !change.removed.is_empty() {
            part.note_change(self.stored, part.changed.map_or(upper.saturating_sub(1), |(_, last)| last));
        }
        take_offsets(part, &mut self.offsets);
        let (offsets, tombstones) = (self.offsets.clone(), part.tombstones.clone());
        self.begin_attempt(change, offsets, tombstones, now);
        Ok(())
    }

    /// The files to rewrite, so that a change which marks rows leaves few enough with a deletion vector.
    fn past_vector_limit(&self, change: &FileChanges) -> Vec<FileId> {
        let most = self.live.with_vectors.len() + change.vectors.len();
        let Some(limit) =
            self.options.max_files_with_vectors.filter(|limit| !change.vectors.is_empty() && most > *limit)
        else {
            return Vec::new();
        };
        let removed: BTreeSet<_> = change.removed.iter().collect();
        let others =
            self.live.with_vectors.iter().filter(|id| !change.vectors.contains_key(id) && !removed.contains(id));
        let costs = change.vectors.keys().chain(others).filter_map(|id| {
            let live = self.live.get(*id)?;
            Some((live.file.bytes_without(change.vectors.get(id).unwrap_or(&live.dead)), *id))
        });
        vector_limit::to_purge(costs.collect(), limit)
    }

    /// Stages the first compaction that is ready, with the deletes made since it was planned, or drops it.
    fn stage_compaction(&mut self, now: Duration) {
        let may_mark = self.deleting.by_vector && self.indexed();
        let (job, done) = &self.compactor.ready[0];
        let mut change = FileChanges { compacts: true, begun: job.begun, ..FileChanges::default() };
        let mut with_vectors = self.live.with_vectors.len();
        let limit = self.options.max_files_with_vectors.unwrap_or(usize::MAX).max(with_vectors);
        for (task, rewritten) in job.tasks.iter().zip(&done.tasks) {
            let carried = rewritten.carry(task, |planned| Some(&*self.live.get(planned.file.id)?.dead), may_mark);
            let with_vectors_after = |Carried { removed, added }: &Carried| {
                with_vectors + added.iter().filter(|(_, dead)| !dead.is_empty()).count()
                    - removed.iter().filter(|id| self.live.with_vectors.contains(id)).count()
            };
            let carried = carried.filter(|carried| with_vectors_after(carried) <= limit);
            with_vectors = carried.as_ref().map_or(with_vectors, with_vectors_after);
            change.kept_tasks.push(carried.is_some());
            let Carried { removed, added } = carried.unwrap_or_default();
            change.removed.extend(removed);
            for (file, dead) in added {
                change.vectors.extend((!dead.is_empty()).then(|| (file.id, Arc::new(dead))));
                change.rewritten.push(file);
            }
        }
        match change.removed.is_empty() {
            true => drop(self.compactor.pop()),
            false => self.begin_attempt(change, BTreeMap::new(), Vec::new(), now),
        }
    }
}

/// For copy on write. The small files of a group are merged on the way, and a large one keeps its order and bounds.
fn copy_tasks(mut files: Vec<LiveFile>, target: u64) -> Vec<RewriteTask> {
    files.sort_by(|a, b| (&a.file.group, a.live_bytes()).cmp(&(&b.file.group, b.live_bytes())));
    let (mut tasks, mut bytes, mut rows) = (Vec::<RewriteTask>::new(), 0, 0);
    for live in files {
        (bytes, rows) = (bytes + live.live_bytes(), rows + live.file.rows);
        let fits = live.live_bytes() < target / 2 && bytes <= target && rows <= MAX_TASK_ROWS && !live.file.is_cell();
        match tasks.last_mut().filter(|task| fits && !task[0].file.is_cell() && task[0].file.group == live.file.group) {
            Some(task) => task.push(live),
            None => {
                (bytes, rows) = (live.live_bytes(), live.file.rows);
                tasks.push(vec![live]);
            }
        }
    }
    tasks
}
