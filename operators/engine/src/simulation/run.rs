//! One simulated run: the real writers and committer, with everything between them in queues.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use arrow::array::RecordBatch;
use arrow::compute::concat_batches;
use differential_deltalake_core::error::{Error, Result};
use differential_deltalake_core::options::{Restart, SinkConfig, SinkOptions, Trigger};
use differential_deltalake_core::row::layout::Layout;
use rand::prelude::*;

use super::io::{adopt, read};
use super::model::ModelRow;
use super::stored_state::{digest_of, share_of, state_of};
use super::table::{Actions, SimulatedFiles};
use super::{EPOCHS, Sabotage, World};
use crate::committer::stored_index::IndexPolicy;
use crate::committer::stored_state::MergePolicy;
use crate::committer::{Claimed, Committer, CommitterEffect};
use crate::compaction::job::BackgroundJob;
use crate::compaction::planner::CompactionPolicy;
use crate::compaction::row_remap::WriterRemap;
use crate::log_requests::*;
use crate::message::*;
use crate::partitioner::{Partitioner, Routed};
use crate::restart::{ForeignEdits, begin};
use crate::writer::buffer::{Spill, Spilled};
use crate::writer::{self, WriteJob, Writer, WriterEffect};

/// So that an epoch comes in several chunks, which can overflow a small buffer.
const ROWS_PER_BATCH: usize = 3;

struct MemorySpill;

impl Spill for MemorySpill {
    fn put(&mut self, bytes: Vec<u8>) -> Result<Spilled<Vec<u8>>> {
        Ok(std::rc::Rc::new(move || Ok(bytes.clone())))
    }
}

/// Something that is yet to deliver.
enum PendingEvent {
    /// A worker's program feeds one epoch, or with `None` finishes.
    Feed(usize, Option<i64>),
    /// A data message for a worker, with the epoch at which it holds back that worker's frontier.
    Routed(usize, i64, Routed),
    /// A worker learns the frontier.
    Progress(usize),
    ToWriter(usize, ToWriter),
    ToCommitter(usize, ToCommitter),
    Write(usize, WriteJob),
    Store(String, RecordBatch),
    StoreState(usize, Vec<StateUpdates>, i64),
    Found(usize, ScannedRows),
    ScanEnded(usize, Vec<(FileId, Error)>),
    RowsReadBack(usize, Option<(i64, RecordBatch)>),
    Job(usize, BackgroundJob, Arc<Layout>),
    Done(usize, ToCommitter),
    Lookup(usize, Lookup, Arc<Layout>),
    LookedUp(usize, LookupResult),
    Request(LogRequest),
    Reply(LogReply),
}

/// The events of one lane happen in order, and lanes overtake each other freely.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Lane {
    Program(usize),
    Data(usize, usize),
    Progress(usize),
    ControlChannel(usize, usize),
    Scan(usize),
    Requests,
    Replies,
    Unordered(u64),
}

pub struct SimulatedRun {
    pub generation: usize,
    /// The id of the table that it claimed.
    pub table: usize,
    /// As of the claim.
    layout: Arc<Layout>,
    pub(super) seed: u64,
    pub(super) deleting: DeleteStrategy,
    pub(super) vector_limit: Option<usize>,
    /// The last frontier that was called durable.
    pub(super) durable: i64,
    /// For each epoch, the table's version when the last of its updates was fed.
    fed_at: BTreeMap<i64, usize>,
    partitioners: Vec<Partitioner>,
    writers: Vec<Writer>,
    committer: Committer,
    lanes: BTreeMap<Lane, VecDeque<PendingEvent>>,
    /// Each worker's input time, until it has closed.
    inputs: Vec<Option<i64>>,
    /// The epoch at which the whole view is fed.
    reconcile: Option<i64>,
    /// The epoch in which the view of the restored state is fed.
    restored_at: Option<i64>,
    /// Whether that view has a row too many, as after a change of the logic.
    pub(super) has_wrong_view: bool,
    /// The files as this run's log knows them.
    pub(super) files: BTreeMap<FileId, String>,
    pub(super) vectors: SimulatedFiles,
    pub(super) staged: Option<Staging>,
    pub(super) proposed: Option<(Proposal, Actions)>,
    pub(super) counter: u64,
    /// The rows so far of the files that are still open.
    open_files: BTreeMap<FileId, Vec<RecordBatch>>,
}

impl SimulatedRun {
    pub fn claim(world: &mut World) -> Self {
        let (table, rng) = (&world.table, &mut world.rng);
        let stored = table.frontier();
        let start = stored.unwrap_or(0);
        let may_reconcile = world.stream.mirrors() && start as usize + 1 < world.story.states.len();
        let restarts = [Restart::Resume, Restart::Replay, Restart::Reconcile];
        let restart = *restarts[..if may_reconcile { 3 } else { 2 }].choose(rng).unwrap();
        let trigger =
            *[Trigger::Progress, Trigger::Epoch, Trigger::Every(Duration::from_millis(30))].choose(rng).unwrap();
        let options = world
            .stream
            .configure(SinkOptions::new("simulated"))
            .trigger(trigger)
            .allow_empty(true)
            .memory_limit(*[4_000, 20_000, 1 << 30].choose(rng).unwrap())
            .target_file_size(*[30, 100, 1 << 20].choose(rng).unwrap())
            .optimize_write(rng.random_bool(0.7))
            .auto_compact(rng.random_bool(0.8));
        let mut options = SinkConfig::from(options);
        let vector_limit = *[None, Some(0), Some(1), Some(3)].choose(rng).unwrap();
        options.max_files_with_vectors = vector_limit.filter(|_| world.sabotage != Some(Sabotage::NoVectorLimit));
        options.stores_state = world.stores_state;
        let repairs =
            world.stores_state && table.tampered_at().is_some() && world.stream.mirrors() && rng.random_bool(0.6);
        let restart = if repairs { Restart::Repair } else { restart };
        let since = || Ok(table.tampered_at().map_or(ForeignEdits::Unchanged, ForeignEdits::ChangedAt));
        let mut begin = |restart| {
            options.on_restart = Some(restart);
            begin(&options, stored, 0, !table.live.is_empty(), since)
        };
        let beginning = begin(restart).or_else(|_| begin(Restart::Reconcile)).unwrap();
        let (seed, runs) = (table.seed, table.runs.values().map(|stored| stored.run.clone()).collect());
        let workers = rng.random_range(1..=4);
        let forget = world.sabotage == Some(Sabotage::ForgetTombstones);
        let tombstones = table.log.iter().filter(|_| !forget).flat_map(|version| version.tombstones.clone()).collect();
        let deleting = DeleteStrategy { by_vector: rng.random_bool(0.7), change_feed: rng.random_bool(0.2) };
        let layout = Layout::new((*table.layout.table_spec).clone(), options).unwrap().into();
        let shared = writer::WriterConfig { layout, seed, workers, beginning };
        let state = if beginning.restores { table.stored_state() } else { StateChanges::default() };
        let (version, live) = (table.log.len() as u64, table.live.clone());
        world.note(format_args!("a run of {workers} workers begins: {trigger}, {beginning:?}, {deleting:?}"));
        world.commit(Actions { operation: "CLAIM", ..Actions::default() });

        let mut files = BTreeMap::new();
        let found = adopt(world, &live, &mut files, &mut 0);
        let claimed = Claimed {
            beginning,
            version,
            files: found,
            runs,
            tombstones,
            state,
            deleting,
            evolved: false,
            row_ids: None,
            high_water_marks: Default::default(),
            seed: world.rng.random(),
        };
        let mut run = Self {
            generation: world.table.generation(),
            table: world.table.id,
            layout: shared.layout.clone(),
            seed,
            deleting,
            vector_limit,
            durable: start,
            fed_at: BTreeMap::new(),
            partitioners: (0..workers).map(|nth| Partitioner::new(seed, nth, workers)).collect(),
            writers: (0..workers).map(|nth| Writer::new(nth, shared.clone(), Box::new(MemorySpill))).collect(),
            committer: Committer::new(shared, claimed, world.now),
            lanes: BTreeMap::new(),
            inputs: vec![Some(0); workers],
            reconcile: beginning.reconcile.then_some(start),
            restored_at: beginning.checks().then_some(start - 1),
            has_wrong_view: beginning.checks() && world.draw_fault(0.2),
            counter: live.len() as u64,
            files,
            vectors: live,
            open_files: BTreeMap::new(),
            staged: None,
            proposed: None,
        };
        run.committer.compactor.policy = CompactionPolicy { fan_in: world.rng.random_range(2..=4), min_dead: 1 };
        run.committer.vector_owners.min_share_bytes = *[0, 10, 1000].choose(&mut world.rng).unwrap();
        if world.rng.random_bool(0.6) {
            let (rows_in_memory, rows_at_once) = (world.rng.random_range(0..8), world.rng.random_range(1..12));
            run.committer.index.policy =
                IndexPolicy { rows_in_memory, rows_at_exit: rows_in_memory / 2, rows_at_once, fan_in: 2 };
            for writer in &mut run.writers {
                writer.rows.most_loaded_rows = rows_in_memory;
            }
        }
        if world.stores_state {
            run.committer.stored_state.policy = MergePolicy { fan_in: world.rng.random_range(2..=4), min_rows: 3 };
            for writer in &mut run.writers {
                writer.stored_state.max_reported_bytes = *[0, 20, 1000].choose(&mut world.rng).unwrap();
            }
        }
        let first = if beginning.skip_early { 0 } else { run.restored_at.unwrap_or(start) };
        // A reconciliation that comes after the story's last epoch gets an epoch of its own.
        let end = if beginning.reconcile { start + 1 } else { run.restored_at.map_or(0, |_| start) }.max(EPOCHS as i64);
        while world.story.bad_epoch.is_none() && world.story.states.len() <= end as usize {
            world.story.states.push(world.story.states[EPOCHS].clone());
        }
        for worker in 0..workers {
            let feeds = (first..end).map(Some).chain([None]).map(|epoch| PendingEvent::Feed(worker, epoch));
            run.lanes.insert(Lane::Program(worker), feeds.collect());
        }
        run
    }

    fn enqueue(&mut self, lane: Lane, event: PendingEvent) {
        self.lanes.entry(lane).or_default().push_back(event);
    }

    fn enqueue_unordered(&mut self, event: PendingEvent) {
        self.counter += 1;
        self.enqueue(Lane::Unordered(self.counter), event);
    }

    /// Delivers one event, and returns the run's outcome if that ended it.
    pub fn step(&mut self, world: &mut World) -> Option<Result<()>> {
        self.lanes.retain(|_, events| !events.is_empty());
        // Programs are slow compared with the sink, so that there are many commits.
        let weight = |lane: &Lane| if matches!(lane, Lane::Program(_)) { 1 } else { 6 };
        let lanes: Vec<_> = self.lanes.keys().copied().collect();
        let event =
            lanes.choose_weighted(&mut world.rng, weight).ok().and_then(|lane| self.lanes.get_mut(lane)?.pop_front());
        match event {
            Some(PendingEvent::ToWriter(_, ToWriter::Finished { .. })) => return Some(Ok(())),
            None => world.now += Duration::from_millis(500),
            Some(_) => {}
        }
        event.map_or(Ok(()), |event| self.deliver(event, world)).and_then(|()| self.work(world)).err().map(Err)
    }

    /// An epoch may be durable without a commit only if it changes nothing in some version of the table since it was
    /// fed.
    pub fn check_durable(&self, frontier: i64, world: &World) {
        for epoch in self.durable..frontier {
            let (nth, states) = (epoch as usize, &world.story.states);
            let changes_nothing = if world.history.is_empty() {
                states[nth].texts() == states[nth + 1].texts()
            } else {
                let mut since = world.history[self.fed_at.get(&epoch).copied().unwrap_or(0)..].iter();
                since.any(|model| model.after(nth, &world.story.epochs[nth]).unwrap().texts() == model.texts())
            };
            assert!(changes_nothing, "epoch {epoch} is called durable");
        }
        let state = state_of(&world.story, self.durable..frontier);
        assert!(!world.stores_state || state.is_empty(), "the state before {frontier} is not stored");
    }

    fn work(&mut self, world: &mut World) -> Result<()> {
        self.committer.work(world.now)?;
        for effect in self.committer.take_effects() {
            let (workers, message) = match effect {
                CommitterEffect::ToWriter(worker, message) => (worker..worker + 1, message),
                CommitterEffect::ToAll(message) => (0..self.writers.len(), message),

                CommitterEffect::Log(request) => {
                    self.enqueue(Lane::Requests, PendingEvent::Request(request));
                    continue;
                }
            };
            if let ToWriter::Durable { frontier, commit } = &message {
                if self.table != world.table.id {
                    // The message is about a table that was replaced. A commit into the new table fails that table's
                    // checks.
                } else if commit.is_some() {
                    assert!(world.table.frontier() >= Some(*frontier), "{frontier} is called stored");
                } else {
                    self.check_durable(*frontier, world);
                }
                self.durable = *frontier;
            }
            for to in workers {
                self.enqueue(Lane::ControlChannel(0, to), PendingEvent::ToWriter(to, message.clone()));
            }
        }
        for from in 0..self.writers.len() {
            while world.rng.random_bool(0.8) && self.writers[from].work()? {}
            while world.rng.random_bool(0.2) && self.writers[from].apply_index_changes()? {}
            for effect in self.writers[from].take_effects() {
                match effect {
                    WriterEffect::ToCommitter(message) => {
                        self.enqueue(Lane::ControlChannel(from, 0), PendingEvent::ToCommitter(from, message))
                    }
                    WriterEffect::ToWriter(to, message) => {
                        self.enqueue(Lane::ControlChannel(from, to), PendingEvent::ToWriter(to, message))
                    }
                    WriterEffect::StoreState(..) if world.sabotage == Some(Sabotage::ReportStateEarly) => {
                        self.writers[from].on_state_stored(None)
                    }
                    WriterEffect::StoreState(updates, frontier) => {
                        self.enqueue_unordered(PendingEvent::StoreState(from, updates, frontier))
                    }
                    WriterEffect::Job(job, layout) => self.enqueue_unordered(PendingEvent::Job(from, job, layout)),
                    WriterEffect::Lookup(lookup, layout) => {
                        self.enqueue_unordered(PendingEvent::Lookup(from, lookup, layout))
                    }
                    WriterEffect::Write(job) => {
                        for plan in job
                            .files
                            .iter()
                            .filter(|plan| !plan.ends && world.sabotage != Some(Sabotage::ForgetOpenFile))
                        {
                            self.open_files.entry(plan.id).or_default().extend(plan.batches(&job.layout)?);
                        }
                        self.enqueue_unordered(PendingEvent::Write(from, job));
                    }
                    WriterEffect::ReadBack(epoch, files, layout) => {
                        let kept = files.iter().filter(|_| world.sabotage != Some(Sabotage::ForgetReadBack));
                        let rows = kept.map(|file| Ok(Some((epoch, read(world, file, &layout)?)))).chain([Ok(None)]);
                        for rows in rows.collect::<Result<Vec<_>>>()? {
                            self.enqueue(Lane::Scan(from), PendingEvent::RowsReadBack(from, rows));
                        }
                    }
                    WriterEffect::Scan(scan, layout) => {
                        let (found, missing) = self.scan(&scan, &layout, world);
                        for found in found {
                            self.enqueue(Lane::Scan(from), PendingEvent::Found(from, found));
                        }
                        self.enqueue(Lane::Scan(from), PendingEvent::ScanEnded(from, missing));
                    }
                }
            }
        }
        Ok(())
    }

    fn deliver(&mut self, event: PendingEvent, world: &mut World) -> Result<()> {
        match event {
            PendingEvent::Feed(worker, epoch) => {
                if let Some(epoch) = epoch {
                    self.feed(worker, epoch, world)?;
                }
                self.inputs[worker] = epoch.map(|epoch| epoch + 1);
                self.notify_progress();
            }
            PendingEvent::Routed(to, _, routed) => {
                self.writers[to].on_routed(routed)?;
                // A worker may learn of the new frontier before the owner of these rows does.
                self.notify_progress();
            }
            PendingEvent::Progress(worker) => {
                let sent = self.lanes.values().flatten().filter_map(|event| match event {
                    PendingEvent::Routed(to, epoch, _) if *to == worker => Some(*epoch),
                    _ => None,
                });
                let frontier = self.inputs.iter().flatten().copied().chain(sent).min();
                self.writers[worker].on_frontier(frontier);
                match frontier {
                    Some(frontier) if worker == 0 => self.committer.on_frontier(frontier),
                    Some(_) => {}
                    None => self.writers[worker].signal_end_of_input(None),
                }
            }
            PendingEvent::ToWriter(to, message) => {
                if let (ToWriter::Barrier(barrier), Some(Sabotage::TrustTheBarrier)) = (&message, world.sabotage) {
                    self.writers[to].on_frontier(Some(barrier.upper));
                }
                let message = match (message, world.sabotage) {
                    (ToWriter::Remapped(remap), Some(Sabotage::IgnoreRemaps)) => {
                        ToWriter::Remapped(WriterRemap { rows: Vec::new(), ..remap })
                    }
                    (ToWriter::Reshuffle(Reshuffle::Rows { from, .. }), Some(Sabotage::DropReshuffle)) => {
                        self.enqueue(
                            Lane::ControlChannel(to, from),
                            PendingEvent::ToWriter(from, ToWriter::Reshuffle(Reshuffle::Taken)),
                        );
                        return Ok(());
                    }
                    (ToWriter::IndexUpdate(mut update), Some(Sabotage::CoverDeadRows)) => {
                        for own in update.added.iter_mut().flat_map(|run| &mut run.files) {
                            own.omitted = Default::default();
                        }
                        ToWriter::IndexUpdate(update)
                    }
                    (message, _) => message,
                };
                self.writers[to].on_message(message)?;
            }
            PendingEvent::ToCommitter(from, ToCommitter::Scanned(mut scanned)) => {
                scanned.overlaps &= world.sabotage != Some(Sabotage::NoRollback);
                self.committer.on_message(from, ToCommitter::Scanned(scanned), world.now)?;
            }
            PendingEvent::ToCommitter(from, ToCommitter::Report(mut report)) => {
                report.fault.take_if(|_| world.sabotage == Some(Sabotage::SkipCheck) && self.has_wrong_view);
                self.committer.on_message(from, ToCommitter::Report(report), world.now)?;
            }
            PendingEvent::StoreState(worker, updates, frontier) => {
                self.writers[worker].on_state_stored(world.store_state(&updates, frontier))
            }
            PendingEvent::ToCommitter(from, message) => self.committer.on_message(from, message, world.now)?,
            PendingEvent::Write(worker, job) => {
                let files = job.files.iter().filter(|plan| plan.ends).map(|plan| {
                    let (layout, path) = (&job.layout, self.path(plan.id));
                    let rows = [self.open_files.remove(&plan.id).unwrap_or_default(), plan.batches(layout).unwrap()];
                    let rows: Vec<_> = rows.iter().flatten().map(|rows| layout.recast(rows).unwrap()).collect();
                    let rows = concat_batches(&layout.updates, &rows).unwrap();
                    match world.sabotage {
                        Some(Sabotage::ReportEarly) => self.enqueue_unordered(PendingEvent::Store(path, rows)),
                        _ => {
                            world.table.data.insert(path, rows);
                        }
                    }
                    self.describe(plan.id, plan.end() as usize, plan.group.clone())
                });
                let files = files.collect();
                self.writers[worker].on_written(files, job.size);
            }
            PendingEvent::Store(path, rows) => {
                world.table.data.insert(path, rows);
            }
            PendingEvent::Found(worker, found) => self.writers[worker].on_rows_scanned(found),
            PendingEvent::ScanEnded(worker, missing) => self.writers[worker].on_scan_ended(missing),
            PendingEvent::RowsReadBack(worker, Some((epoch, rows))) => {
                self.writers[worker].on_rows_read_back(epoch, rows)?
            }
            PendingEvent::RowsReadBack(worker, None) => self.writers[worker].on_read_back_ended(),
            PendingEvent::Job(worker, job, layout) => {
                let done = ToCommitter::JobDone(job.id, self.job(&job, &layout, world).into());
                self.enqueue_unordered(PendingEvent::Done(worker, done));
            }
            PendingEvent::Done(worker, done) => {
                self.enqueue(Lane::ControlChannel(worker, 0), PendingEvent::ToCommitter(worker, done))
            }
            PendingEvent::Lookup(worker, lookup, layout) => {
                self.enqueue_unordered(PendingEvent::LookedUp(worker, self.look_up(&lookup, &layout, world)?))
            }
            PendingEvent::LookedUp(worker, found) => self.writers[worker].on_looked_up(found),
            PendingEvent::Request(request) => {
                if let Some(reply) = self.serve(request, world)? {
                    self.enqueue(Lane::Replies, PendingEvent::Reply(reply));
                }
            }
            PendingEvent::Reply(reply) => self.committer.on_reply(reply, world.now)?,
        }
        Ok(())
    }

    fn notify_progress(&mut self) {
        for worker in 0..self.writers.len() {
            self.lanes.insert(Lane::Progress(worker), [PendingEvent::Progress(worker)].into());
        }
    }

    fn feed_state(&mut self, worker: usize, epoch: i64, world: &World) {
        let (is_restored, workers) = (self.restored_at == Some(epoch), self.writers.len());
        let is_rebuilt = self.reconcile == Some(epoch) && self.layout.options.on_restart == Some(Restart::Reconcile);
        let epochs = if is_rebuilt || is_restored { 0 } else { epoch }..epoch + 1;
        if let Some(updates) =
            share_of(state_of(&world.story, epochs.clone()), worker, workers).filter(|_| !is_restored)
        {
            self.writers[worker].on_state(epoch, updates);
        }
        if !world.stream.mirrors() && epoch as usize % workers == worker {
            let digest = digest_of(epochs.start + i64::from(is_restored && self.has_wrong_view)..epochs.end);
            self.writers[worker].on_digest(epoch, digest, 1);
        }
    }

    fn feed(&mut self, worker: usize, epoch: i64, world: &World) -> Result<()> {
        let workers = self.writers.len();
        let is_restored = self.restored_at == Some(epoch);
        let updates = if is_restored && !world.stream.mirrors() {
            Vec::new()
        } else if is_restored || self.reconcile == Some(epoch) {
            let extra = ModelRow { k: Some(-1), v: 0, s: None, p: None };
            let rows = world.story.states[epoch as usize + 1].rows.iter().cloned();
            rows.chain((is_restored && self.has_wrong_view).then_some(extra)).map(|row| (row, 1)).collect()
        } else {
            world.story.epochs[epoch as usize].clone()
        };
        if world.stores_state {
            self.feed_state(worker, epoch, world);
        }
        let (rows, diffs): (Vec<_>, Vec<_>) = updates.into_iter().skip(worker).step_by(workers).unzip();
        if epoch as usize % workers == worker {
            self.writers[worker].on_offset(Offset { epoch, source: "source".into(), offset: epoch.to_string() })?;
        }
        for (rows, diffs) in rows.chunks(ROWS_PER_BATCH).zip(diffs.chunks(ROWS_PER_BATCH)) {
            self.fed_at.insert(epoch, world.table.log.len() - 1);
            let batch = world.table.encoder.encode(rows.iter())?;
            let (layout, epochs) = (&self.layout, vec![epoch; rows.len()]);
            for (to, routed) in self.partitioners[worker].route(layout, &batch, (&epochs, diffs, Vec::new()))? {
                self.enqueue(Lane::Data(worker, to), PendingEvent::Routed(to, epoch, routed));
            }
        }
        Ok(())
    }
}
