//! The writer: one on each worker, owning a share of the fingerprints.
//!
//! It buffers updates until the committer cuts them, decides which rows are new and which die, plans
//! the new files and reports. It never reads a data file to do so.

mod ahead;
mod apply;
mod files;
mod homing;
mod rollback;
mod scan;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use self::ahead::Ahead;
use self::apply::Active;
use self::homing::Homecoming;
use self::rollback::Applied;
use self::scan::Scanning;
use super::buffer::{Buffer, Spill};
use super::dealer::Dealt;
use super::message::*;
use super::pieces::Pieces;
use super::placer::FilePlan;
use super::rows::{Moving, Rows};
use super::rules::Rules;
use crate::error::{Result, bail};
use crate::options::Trigger;
use crate::row::layout::Layout;

/// With more parts than this undurable, or waiting for their cut, the store is too slow for the input. However few its
/// rows, a part takes about 10 kB.
const MAX_UNDURABLE_PARTS: usize = 1024;

/// Files to encode and store. Jobs are encoded in order, since one may go on with the file of another.
#[derive(Debug)]
pub struct WriteJob {
    pub layout: Arc<Layout>,
    pub files: Vec<FilePlan>,
    pub size: JobSize,
}

/// Handed back when a job is done.
#[derive(Clone, Copy, Debug, Default)]
pub struct JobSize {
    /// The memory that the job holds.
    held: usize,
    /// The size of its files' rows as Arrow.
    unencoded: usize,
    /// Filled in by whoever writes: the encoded size of the file that the job leaves unended.
    pub unended: u64,
}

#[derive(Debug)]
pub enum WriterEffect {
    ToCommitter(ToCommitter),
    ToWriter(usize, ToWriter),
    /// Answered by [`Writer::on_written`].
    Write(WriteJob),
    /// Answered by [`Writer::on_found`] for each batch, and then by [`Writer::on_scan_ended`].
    Scan(Scan, Arc<Layout>),
    /// Files of an epoch that no commit will name. Answered by [`Writer::on_recalled`] for each batch of their rows, and
    /// then by [`Writer::on_recall_ended`].
    Recall(i64, Vec<DataFile>, Arc<Layout>),
}

/// What all writers of a run agree on.
#[derive(Clone)]
pub struct Run {
    /// As of the last cut.
    pub layout: Arc<Layout>,
    pub seed: u64,
    pub workers: usize,
    /// The frontier that the run resumed from.
    pub start: i64,
    /// Whether the run begins with a reconciliation.
    pub reconcile: bool,
}

pub struct Writer {
    worker: usize,
    run: Run,
    rules: Rules,
    /// A quarter of the memory share each for: updates on their way, buffered, in a pass, and being written.
    budget: usize,
    target_file_size: f64,
    tombstone_millis: i64,
    buffer: Buffer,
    pub rows: Rows,
    pieces: Pieces,
    moving: VecDeque<Moving>,
    offsets: BTreeMap<i64, Vec<Offset>>,
    ahead: Ahead,
    homecoming: Homecoming,
    /// The earliest bad input. It is reported with the cut that covers it.
    bad_input: Option<Fault>,
    skipped: u64,
    /// The input frontier; `i64::MAX` once the input has closed.
    frontier: i64,
    /// The last finite frontier, or the last update's epoch plus one.
    seen: i64,
    /// If each epoch gets a version, those with updates that no cut has taken yet.
    uncut: BTreeSet<i64>,
    cuts: VecDeque<Cut>,
    active: Option<Active>,
    /// The ends of the reported cuts and parts that are not yet durable.
    undurable: VecDeque<i64>,
    /// In `upsert`, the input of those parts.
    applied: VecDeque<Applied>,
    scanning: Option<Scanning>,
    /// What other writers found before this one was told to scan.
    early: Vec<Option<Found>>,
    writing: usize,
    /// Stored bytes for each byte of Arrow, as last measured.
    ratio: f64,
    files: u64,
    effects: Vec<WriterEffect>,
}

impl Writer {
    pub fn new(worker: usize, run: Run, spill: Box<dyn Spill>) -> Self {
        let options = &run.layout.options;
        let (keyed, sequenced) = (run.layout.keyed, run.layout.sequence.is_some());
        let budget = (options.memory_share(run.workers) / 4).max(1);
        Self {
            worker,
            rules: Rules {
                mode: options.write_mode,
                keyed,
                sequenced,
                last_wins: options.last_wins,
                deletes_must_match: options.deletes_must_match,
            },
            budget,
            target_file_size: options.target_file_size as f64,
            tombstone_millis: options.tombstone_millis(),
            buffer: Buffer::new(budget, spill),
            rows: Rows::new(sequenced, run.reconcile),
            pieces: Pieces::default(),
            moving: VecDeque::new(),
            offsets: BTreeMap::new(),
            ahead: Ahead::default(),
            homecoming: Homecoming::default(),
            bad_input: None,
            skipped: 0,
            frontier: i64::MIN,
            seen: i64::MIN,
            uncut: BTreeSet::new(),
            cuts: VecDeque::new(),
            active: None,
            undurable: VecDeque::new(),
            applied: VecDeque::new(),
            scanning: None,
            early: Vec::new(),
            writing: 0,
            ratio: 0.5,
            files: 0,
            effects: Vec::new(),
            run,
        }
    }

    pub fn take_effects(&mut self) -> Vec<WriterEffect> {
        std::mem::take(&mut self.effects)
    }

    pub fn on_dealt(&mut self, dealt: Dealt) -> Result<()> {
        let chunk = match dealt {
            Dealt::Updates(chunk) => chunk,
            Dealt::Mixed(epoch) => {
                self.homecoming.mixed.insert(epoch);
                return Ok(());
            }
        };
        let (Some(&first), Some(&last)) = (chunk.epochs.first(), chunk.epochs.last()) else { return Ok(()) };
        self.see(last);
        if self.bad_input.as_ref().is_some_and(|fault| fault.epoch <= first) {
            return Ok(());
        }
        if self.run.layout.options.trigger == Trigger::Epoch {
            self.uncut.extend(chunk.epochs.chunk_by(i64::eq).map(|run| run[0]));
        }
        self.write_ahead_of(&chunk)?;
        self.buffer.push(chunk)
    }

    /// Input on this worker that could not be made a chunk.
    pub fn on_bad_input(&mut self, fault: Fault) {
        self.see(fault.epoch);
        fault.keep_earliest(&mut self.bad_input);
    }

    /// Updates that this worker's input dropped as already stored.
    pub fn on_skipped(&mut self, updates: u64) {
        self.skipped += updates;
    }

    pub fn on_offset(&mut self, offset: Offset) -> Result<()> {
        let Offset { epoch, source, .. } = &offset;
        if *epoch < self.frontier {
            bail!(
                Data,
                "the offset of {source:?} came after epoch {epoch} closed; record it before advancing the input"
            );
        }
        self.see(*epoch);
        self.offsets.entry(*epoch).or_default().push(offset);
        Ok(())
    }

    fn see(&mut self, epoch: i64) {
        self.seen = self.seen.max(epoch.saturating_add(1));
    }

    /// The input frontier, or `None` once the input has closed.
    pub fn on_frontier(&mut self, frontier: Option<i64>) {
        self.seen = self.seen.max(frontier.unwrap_or(i64::MIN));
        self.frontier = frontier.unwrap_or(i64::MAX);
        self.buffer.close(self.frontier);
    }

    /// After the input has closed, the program waits for the epochs before `through`, or with `None` finishes.
    pub fn vouch(&mut self, through: Option<i64>) {
        self.tell(ToCommitter::Closed { through, seen: self.seen });
    }

    pub fn on_message(&mut self, message: ToWriter) -> Result<()> {
        match message {
            ToWriter::Cut(cut) => self.cuts.push_back(cut),
            ToWriter::Durable { frontier, .. } => {
                self.rows.kills.durable(frontier);
                while self.undurable.pop_front_if(|upper| *upper <= frontier).is_some() {}
                while self.applied.pop_front_if(|applied| applied.upper <= frontier).is_some() {}
            }
            ToWriter::Scan(scan) => self.begin_scan(scan)?,
            ToWriter::Found(found) => self.on_scan_message(Some(found)),
            ToWriter::ScanEnded => self.on_scan_message(None),
            ToWriter::RollBack(live) => self.roll_back(&live.into_iter().collect())?,
            ToWriter::Pooling(pooling) => self.on_pooling(pooling)?,
            ToWriter::Homing(homing) => self.on_homing(homing)?,
            ToWriter::Moved(moved) => self.moving.push_back(moved.into()),
            ToWriter::Finished { .. } => {}
        }
        Ok(())
    }

    fn on_pooling(&mut self, message: Pooling) -> Result<()> {
        match message {
            Pooling::Placed(placed) => {
                let mut pooled = HashMap::new();
                for (piece, place) in placed {
                    match place {
                        Some(place) => drop(pooled.insert(piece, place)),
                        None => drop(self.pieces.take(piece)),
                    }
                }
                self.rows.pooled(pooled);
            }
            Pooling::Orders(orders) => {
                let sent = self.pieces.on_orders(self.worker, orders)?.into_iter();
                self.effects.extend(sent.map(|(to, pieces)| WriterEffect::ToWriter(to, ToWriter::Pooling(pieces))));
            }
            Pooling::Pieces(pieces) => self.pieces.on_pieces(pieces),
        }
        let (files, held) = self.pieces.complete(&self.run.layout)?;
        self.write(files, JobSize { held, unencoded: held, unended: 0 });
        Ok(())
    }

    fn write(&mut self, files: Vec<FilePlan>, size: JobSize) {
        if !files.is_empty() {
            self.writing += size.held;
            self.effects.push(WriterEffect::Write(WriteJob { layout: self.run.layout.clone(), files, size }));
        }
    }

    pub fn on_written(&mut self, files: Vec<DataFile>, size: JobSize) {
        self.writing -= size.held;
        let stored = size.unended + files.iter().map(|file| file.size).sum::<u64>();
        // In small files the footer outweighs the rows, and a file's first rows are not encoded at once.
        if size.unencoded > files.len().max(1) << 16 && stored > 0 {
            self.ratio = stored as f64 / size.unencoded as f64;
        }
        let files = files.into_iter().filter_map(|file| self.ahead.keep(file)).collect();
        self.tell(ToCommitter::Written(files));
    }

    /// Whether the input should wait. That never rests on an open epoch, or on a trigger's timer.
    pub fn congested(&self) -> bool {
        let applying = self.active.as_ref().and_then(|active| active.part.as_ref()).map_or(0, |part| part.2.bytes);
        let busy = self.scanning.is_some()
            || self.active.is_some()
            || self.homecoming.is_under_way()
            || !self.undurable.is_empty();
        let backlog = self.buffer.closed_bytes() + applying + self.pieces.bytes + self.writing;
        let has_many_epochs = || self.uncut.iter().nth(MAX_UNDURABLE_PARTS).is_some_and(|epoch| *epoch < self.frontier);
        (busy && (backlog > self.budget || has_many_epochs()))
            || (self.run.layout.options.writes_ahead() && self.writing > self.budget)
            || self.undurable.len() > MAX_UNDURABLE_PARTS
    }

    fn tell(&mut self, message: ToCommitter) {
        self.effects.push(WriterEffect::ToCommitter(message));
    }

    /// Takes in a bounded share of the moves, between cuts, and says whether it did any.
    pub fn tidy(&mut self) -> bool {
        let Some(moving) = self.moving.front_mut().filter(|_| self.active.is_none()) else { return false };
        if self.rows.take_in(moving) {
            self.moving.pop_front();
            self.tell(ToCommitter::Moved);
        }
        true
    }
}
