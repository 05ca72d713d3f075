//! The writer: one on each worker, owning a share of the fingerprints.
//!
//! It buffers updates until the committer cuts them, decides which rows are new and which die, plans
//! the new files and reports. It never reads a data file to do so.

mod apply;
pub mod buffer;
mod eager_flush;
mod file_numbers;
mod files;
mod fragments;
mod hot_keys;
mod pass;
mod pending_deletes;
mod reshuffle;
mod rollback;
mod row_locations;
pub mod row_placement;
mod scan;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use apply::Active;
use buffer::{Buffer, Spill};
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::Trigger;
use differential_deltalake_core::row::layout::Layout;
use eager_flush::EagerFlush;
use fragments::Fragments;
use reshuffle::Reshuffler;
use rollback::Applied;
use row_locations::{PendingRemap, RowLocations};
use row_placement::FilePlan;
use scan::WriterScan;

use crate::message::*;
use crate::partitioner::Routed;
use crate::write_modes::Rules;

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
    /// Files of an epoch that no commit will name. Answered by [`Writer::on_rows_read_back`] for each batch of their rows, and
    /// then by [`Writer::on_read_back_ended`].
    ReadBack(i64, Vec<DataFile>, Arc<Layout>),
}

/// What all writers of a run agree on.
#[derive(Clone)]
pub struct WriterConfig {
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
    run: WriterConfig,
    rules: Rules,
    /// A quarter of the memory share each for: updates on their way, buffered, in a pass, and being written.
    budget: usize,
    target_file_size: f64,
    tombstone_millis: i64,
    buffer: Buffer,
    pub rows: RowLocations,
    pieces: Fragments,
    moving: VecDeque<PendingRemap>,
    offsets: BTreeMap<i64, Vec<Offset>>,
    eager_flush: EagerFlush,
    reshuffler: Reshuffler,
    /// The earliest bad input. It is reported with the cut that covers it.
    bad_input: Option<Fault>,
    skipped: u64,
    /// The input frontier; `i64::MAX` once the input has closed.
    frontier: i64,
    /// The last finite frontier, or the last update's epoch plus one.
    seen: i64,
    /// If each epoch gets a version, those with updates that no cut has taken yet.
    uncut: BTreeSet<i64>,
    barriers: VecDeque<Barrier>,
    active: Option<Active>,
    /// The ends of the reported cuts and parts that are not yet durable.
    undurable: VecDeque<i64>,
    /// In `upsert`, the input of those parts.
    applied: VecDeque<Applied>,
    scanning: Option<WriterScan>,
    /// What other writers found before this one was told to scan.
    early: Vec<Option<ScannedRows>>,
    writing: usize,
    /// Stored bytes for each byte of Arrow, as last measured.
    ratio: f64,
    files: u64,
    effects: Vec<WriterEffect>,
}

impl Writer {
    pub fn new(worker: usize, run: WriterConfig, spill: Box<dyn Spill>) -> Self {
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
            rows: RowLocations::new(sequenced, run.reconcile),
            pieces: Fragments::default(),
            moving: VecDeque::new(),
            offsets: BTreeMap::new(),
            eager_flush: EagerFlush::default(),
            reshuffler: Reshuffler::default(),
            bad_input: None,
            skipped: 0,
            frontier: i64::MIN,
            seen: i64::MIN,
            uncut: BTreeSet::new(),
            barriers: VecDeque::new(),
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

    pub fn on_routed(&mut self, routed: Routed) -> Result<()> {
        let chunk = match routed {
            Routed::Updates(chunk) => chunk,
            Routed::Retractions(epoch) => {
                self.reshuffler.epochs_with_retractions.insert(epoch);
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
        self.flush_eagerly(&chunk)?;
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
    pub fn signal_end_of_input(&mut self, through: Option<i64>) {
        self.tell(ToCommitter::Closed { through, seen: self.seen });
    }

    pub fn on_message(&mut self, message: ToWriter) -> Result<()> {
        match message {
            ToWriter::Barrier(barrier) => self.barriers.push_back(barrier),
            ToWriter::Durable { frontier, .. } => {
                self.rows.pending_deletes.durable(frontier);
                while self.undurable.pop_front_if(|upper| *upper <= frontier).is_some() {}
                while self.applied.pop_front_if(|applied| applied.upper <= frontier).is_some() {}
            }
            ToWriter::Scan(scan) => self.begin_scan(scan)?,
            ToWriter::Found(found) => self.on_scan_message(Some(found)),
            ToWriter::ScanEnded => self.on_scan_message(None),
            ToWriter::RollBack(live) => self.roll_back(&live.into_iter().collect())?,
            ToWriter::Coalescing(coalescing) => self.on_coalescing(coalescing)?,
            ToWriter::Reshuffle(reshuffle) => self.on_reshuffle(reshuffle)?,
            ToWriter::Remapped(moved) => self.moving.push_back(moved.into()),
            ToWriter::Finished { .. } => {}
        }
        Ok(())
    }

    fn on_coalescing(&mut self, message: Coalescing) -> Result<()> {
        match message {
            Coalescing::Placed(placed) => {
                let mut coalesced = HashMap::new();
                for (piece, place) in placed {
                    match place {
                        Some(place) => drop(coalesced.insert(piece, place)),
                        None => drop(self.pieces.take(piece)),
                    }
                }
                self.rows.coalesced(coalesced);
            }
            Coalescing::Orders(orders) => {
                let sent = self.pieces.on_orders(self.worker, orders)?.into_iter();
                self.effects.extend(sent.map(|(to, pieces)| WriterEffect::ToWriter(to, ToWriter::Coalescing(pieces))));
            }
            Coalescing::Fragments(pieces) => self.pieces.on_fragments(pieces),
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
        let files = files.into_iter().filter_map(|file| self.eager_flush.keep(file)).collect();
        self.tell(ToCommitter::Written(files));
    }

    /// Whether the input should wait. That never rests on an open epoch, or on a trigger's timer.
    pub fn congested(&self) -> bool {
        let applying = self.active.as_ref().and_then(|active| active.part.as_ref()).map_or(0, |part| part.2.bytes);
        let busy = self.scanning.is_some()
            || self.active.is_some()
            || self.reshuffler.is_under_way()
            || !self.undurable.is_empty();
        let backlog = self.buffer.closed_bytes() + applying + self.pieces.bytes + self.writing;
        let has_many_epochs = || self.uncut.iter().nth(MAX_UNDURABLE_PARTS).is_some_and(|epoch| *epoch < self.frontier);
        (busy && (backlog > self.budget || has_many_epochs()))
            || (self.run.layout.options.flushes_eagerly() && self.writing > self.budget)
            || self.undurable.len() > MAX_UNDURABLE_PARTS
    }

    fn tell(&mut self, message: ToCommitter) {
        self.effects.push(WriterEffect::ToCommitter(message));
    }

    /// Takes in a bounded share of the moves, between cuts, and says whether it did any.
    pub fn tidy(&mut self) -> bool {
        let Some(moving) = self.moving.front_mut().filter(|_| self.active.is_none()) else { return false };
        if self.rows.apply_remap(moving) {
            self.moving.pop_front();
            self.tell(ToCommitter::Remapped);
        }
        true
    }
}
