//! One attempt at a commit, from its staging until it is known whose the version is.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use differential_deltalake_core::error::{Error, Result, bail};
use differential_deltalake_core::row::wire::WireBatch;
use roaring::RoaringBitmap;

use super::{Committer, CommitterEffect, Revision};
use crate::compaction::job::Rewritten;
use crate::log_requests::*;
use crate::message::*;

/// How often one version is put without learning whose it is, before the sink gives up.
const MAX_TRIES: u32 = 10;

/// A sink gives up once other writers have outdated this many attempts in a row, over at least this long.
const MAX_LOSSES: u32 = 10;
const MAX_LOSING: Duration = Duration::from_secs(600);

/// What a commit does to the table's files, beside adding those that the writers stored.
#[derive(Default)]
pub struct FileChanges {
    /// Whether it is of the first compaction that is ready, or else of the first interval.
    pub compacts: bool,
    /// Which of a compaction's tasks it holds.
    pub kept_tasks: Vec<bool>,
    pub vectors: BTreeMap<FileId, Arc<RoaringBitmap>>,
    pub removed: Vec<FileId>,
    pub rewritten: Vec<DataFile>,
    pub change_files: Vec<DataFile>,
    pub rows_removed: u64,
    pub begun: Duration,
}

pub struct CommitAttempt {
    token: Token,
    phase: Phase,
    pub change: FileChanges,
    /// As last put, with the bytes that the log wrote for it.
    proposal: Option<(Proposal, u64)>,
    /// Whether another writer's commit has outdated the change.
    pub stale: bool,
    pub put_at: Option<Duration>,
    tries: u32,
    last_error: Option<Error>,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Staging,
    /// To be put, from this time on, once its data files are stored.
    Staged(Duration),
    Putting,
    Reading,
}

impl CommitAttempt {
    pub fn is_putting_interval(&self) -> bool {
        self.proposal.is_some() && !self.change.compacts
    }
}

impl Committer {
    pub(super) fn begin_attempt(
        &mut self,
        change: FileChanges,
        offsets: BTreeMap<String, String>,
        tombstones: Vec<WireBatch>,
        now: Duration,
    ) {
        self.last_token += 1;
        let (token, has_epochs, vectors) = (self.last_token, !change.compacts, change.vectors.clone());
        self.log(LogRequest::Stage(Staging {
            token,
            has_epochs,
            vectors,
            offsets,
            tombstones,
            now: now.as_millis() as i64,
        }));
        let phase = Phase::Staging;
        self.attempt = Some(CommitAttempt {
            token,
            phase,
            change,
            proposal: None,
            stale: false,
            put_at: None,
            tries: 0,
            last_error: None,
        });
    }

    pub fn on_reply(&mut self, reply: LogReply, now: Duration) -> Result<()> {
        match (reply, &mut self.attempt) {
            (LogReply::Closed, _) => {
                let (skipped, stale, version) = (self.intervals.skipped, self.counters.stale_updates, self.own_version);
                self.effects.push(CommitterEffect::ToAll(ToWriter::Finished { skipped, stale, version }));
            }
            (LogReply::Read(entry), _) => return self.on_read(entry.map(|entry| *entry), now),
            (LogReply::Staged, Some(attempt)) => attempt.phase = Phase::Staged(now),
            (LogReply::Put(outcome, bytes), Some(attempt)) => {
                attempt.proposal.iter_mut().for_each(|proposal| proposal.1 = bytes);
                attempt.last_error = match outcome {
                    PutOutcome::Stored => {
                        self.committed(now);
                        return Ok(());
                    }
                    PutOutcome::Exists => None,
                    PutOutcome::Unclear(error) => {
                        self.counters.commit_retries += 1;
                        Some(error)
                    }
                };
                attempt.tries += 1;
                attempt.phase = Phase::Reading;
                self.read_log();
            }
            (_, None) => unreachable!("only an attempt is staged and put"),
        }
        Ok(())
    }

    fn on_read(&mut self, entry: Option<LogEntry>, now: Duration) -> Result<()> {
        self.reads.is_under_way = false;
        if let Some((attempt, entry)) = self.attempt.as_mut().zip(entry.as_ref()) {
            if entry.token == Some(attempt.token) {
                self.committed(now);
                return Ok(());
            }
            // The version is another's, so no earlier put of this attempt can land any more.
            self.counters.conflicts += 1;
            attempt.tries = 0;
        }
        self.on_head(entry, now)?;
        let Some(attempt) = &mut self.attempt else { return Ok(()) };
        if attempt.tries >= MAX_TRIES {
            let cause = attempt.last_error.as_ref().map_or("it exists, yet is absent".into(), Error::to_string);
            bail!(
                Storage,
                "version {} could not be committed in {MAX_TRIES} tries ({cause}); once the store works, start \
                 again, which finds out whether it landed",
                self.version + 1
            );
        } else if attempt.stale {
            self.attempt = None;
            return self.lose(now);
        }
        let pause = Duration::from_millis(if attempt.tries == 0 { 0 } else { 10 << attempt.tries });
        attempt.phase = Phase::Staged(now + pause);
        Ok(())
    }

    /// Counts an attempt that other writers have outdated.
    fn lose(&mut self, now: Duration) -> Result<()> {
        let (since, count) = self.losses.get_or_insert((now, 0));
        *count += 1;
        if *count >= MAX_LOSSES && now.saturating_sub(*since) >= MAX_LOSING && !self.intervals.queue.is_empty() {
            bail!(
                Conflict,
                "other programs changed the table before each of this sink's last {count} attempts to commit; use \
                 smaller epochs, or start again when they are less busy"
            );
        }
        Ok(())
    }

    pub(super) fn put(&mut self, now: Duration) -> Option<Duration> {
        let attempt = self.attempt.as_mut()?;
        let Phase::Staged(due) = attempt.phase else { return None };
        if due > now {
            return Some(due);
        }
        let (change, interval) = (&attempt.change, self.intervals.queue.front().filter(|_| !attempt.change.compacts));
        let planned = interval.iter().flat_map(|interval| &interval.part.added);
        let new: Vec<_> = planned.map(|planned| self.written.get(&planned.id)).collect::<Option<_>>()?;
        let changed = interval.and_then(|interval| interval.part.changed);
        // New columns wait for a commit that has rows or tombstones.
        let layout =
            interval.filter(|interval| interval.part.needs_commit() || self.replace).map(|interval| &interval.layout);
        let layout = layout.filter(|new| self.layout.as_ref().is_none_or(|old| !Arc::ptr_eq(old, new)));
        let proposal = Proposal {
            version: self.version + 1,
            epochs: interval.map(|interval| self.stored..interval.upper),
            table_spec: layout.map(|layout| layout.table_spec.clone()),
            changed,
            rows_added: new.iter().map(|file| file.rows).sum(),
            rows_removed: change.rows_removed,
            added: new.into_iter().chain(&change.rewritten).cloned().collect(),
            change_files: change.change_files.clone(),
            begun: change.begun.as_millis() as i64,
            removed: change.removed.clone(),
            earlier: self.latency.filter(|_| interval.is_some()),
        };
        attempt.put_at.get_or_insert(now);
        (attempt.phase, attempt.proposal) = (Phase::Putting, Some((proposal.clone(), 0)));
        self.log(LogRequest::Put(proposal));
        None
    }

    fn committed(&mut self, now: Duration) {
        let CommitAttempt { change, proposal, put_at, .. } = self.attempt.take().expect("only an attempt is put");
        let (proposal, log_bytes) = proposal.expect("only a proposal is committed");
        proposal.removed.iter().for_each(|id| self.live.remove(*id));
        for file in &proposal.added {
            self.written.remove(&file.id);
            if self.options.tracks(file.size) {
                self.live.insert(LiveFile { file: file.clone(), dead: Arc::default() });
            }
        }
        for (id, dead) in change.vectors {
            let file = self.live.get(id).map(|live| live.file.clone());
            file.into_iter().for_each(|file| self.live.insert(LiveFile { file, dead: dead.clone() }));
        }
        (self.version, self.own_version) = (proposal.version, proposal.version);
        (self.reads.known_at, self.losses) = (now, None);
        self.log(LogRequest::Confirm);
        let bytes_written =
            log_bytes + proposal.added.iter().chain(&proposal.change_files).map(|file| file.size).sum::<u64>();
        let Some(epochs) = proposal.epochs else {
            self.counters.compactions += 1;
            self.counters.compaction_bytes += bytes_written;
            let tasks = self.compactor.pop().unwrap_or_default().tasks.into_iter().zip(change.kept_tasks);
            return tasks.filter(|(_, kept)| *kept).for_each(|(task, _)| self.follow(task));
        };
        let interval = self.intervals.queue.pop_front().expect("an attempt is of the first interval");
        self.counters.stale_updates += interval.part.stale_updates;
        let stages = interval.stages(put_at.unwrap_or(now), now);
        if proposal.table_spec.is_some() {
            self.layout = Some(interval.layout);
        }
        (self.stored, self.durable) = (interval.upper, interval.upper);
        (self.replace, self.reconcile, self.offsets, self.last_commit) = (false, false, BTreeMap::new(), Some(now));
        let commit = Commit {
            version: proposal.version,
            epochs,
            rows_added: proposal.rows_added,
            rows_removed: proposal.rows_removed,
            files_added: proposal.added.len() as u64,
            bytes_written,
            elapsed: now.saturating_sub(interval.barrier_at),
            stages,
        };
        self.latency = Some((commit.version, commit.elapsed));
        self.effects.push(CommitterEffect::ToAll(ToWriter::Durable { frontier: self.durable, commit: Some(commit) }));
        if let Some(Revision { outcome: Some(Ok(done)), .. }) = self.revision.take() {
            done.tasks.into_iter().for_each(|task| self.follow(task));
        }
    }

    /// Has waiting deletes, and then the writers, follow the rows of a committed rewrite.
    fn follow(&mut self, Rewritten { mut remap, .. }: Rewritten) {
        if self.indexed() {
            self.intervals.queue.iter_mut().for_each(|interval| remap.translate(&mut interval.part.dead));
            let moved = remap.take_moved().enumerate();
            self.effects
                .extend(moved.map(|(worker, moved)| CommitterEffect::ToWriter(worker, ToWriter::Remapped(moved))));
            self.remap.push_back(remap);
        }
    }
}
