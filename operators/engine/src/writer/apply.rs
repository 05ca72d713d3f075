//! How a writer applies a cut: part by part, and each part in passes that fit its memory.

use std::sync::Arc;

use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::options::WriteMode;
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_core::row::wire::bytes_of;

use super::buffer::{PassStep, Passes};
use super::files::Relay;
use super::hot_keys::reduce;
use super::pass::Pass;
use super::reshuffle::ReshuffleProgress;
use super::rollback::Applied;
use super::row_locations::PendingRemap;
use super::row_placement::Placer;
use super::{Writer, WriterConfig};
use crate::chunk::{ChunkSlice, sources};
use crate::message::*;

/// Behind the moves that are being taken in, no more than these wait while cuts are applied.
const MAX_WAITING_REMAPS: usize = 1 << 20;

/// A cut that is being applied.
pub struct Active {
    barrier: Barrier,
    report: BarrierReport,
    /// The part under way, with the frontier at which it ends.
    pub part: Option<(i64, Changeset, Passes)>,
    relay: Relay,
    /// Whether any part has been begun.
    begun: bool,
}

impl Writer {
    /// Does one bounded step of the cuts that can be applied, and says whether it did any.
    pub fn work(&mut self) -> Result<bool> {
        if self.scanning.is_some() || self.read_back()? || self.writing > self.budget / 2 {
            return Ok(false);
        }
        // With copy on write every commit moves rows, and a stream that never pauses must not leave them behind.
        if self.moving.iter().skip(1).map(PendingRemap::rows).sum::<usize>() > MAX_WAITING_REMAPS && self.tidy() {
            return Ok(true);
        }
        let mut active = match self.active.take() {
            Some(active) => active,
            None => {
                let Some(barrier) = self.barriers.pop_front_if(|barrier| barrier.upper <= self.frontier) else {
                    return Ok(false);
                };
                match self.reshuffle_rows(barrier.upper)? {
                    ReshuffleProgress::Reached => self.begin(barrier)?,
                    home => {
                        self.barriers.push_front(barrier);
                        return Ok(matches!(home, ReshuffleProgress::Nearer));
                    }
                }
            }
        };
        if active.part.is_none() && !self.begin_part(&mut active)? {
            self.report(active);
            return Ok(true);
        }
        let (upper, mut part, mut passes) = active.part.take().expect("a part was begun");
        let (WriterConfig { layout, seed, .. }, last_wins) = (&self.run, self.rules.last_wins);
        match passes.step(&mut self.buffer, layout, |chunk| reduce(chunk, layout, *seed, last_wins))? {
            PassStep::Done => {
                self.end_file(std::mem::take(&mut active.relay));
                if active.barrier.grouping == Grouping::Reconcile {
                    self.rows.delete_unclaimed(upper, &mut part.dead, &mut self.buffer)?;
                }
                if part.changed.is_none() && !part.dead.is_empty() {
                    part.note_change(upper - 1, upper - 1);
                }
                if let Some(applied) = self.applied.back_mut() {
                    applied.replaced_tombstones = std::mem::take(&mut self.rows.replaced_tombstones);
                }
                active.report.parts.insert(upper, part);
            }
            step => {
                if let PassStep::Pass(pieces) = step {
                    active.relay.has_next = passes.has_next();
                    self.pass(
                        &pieces,
                        (active.barrier.grouping, active.barrier.upper, active.barrier.now),
                        &mut part,
                        &mut active.report.fault,
                        &mut active.relay,
                    )?;
                    self.rows.pending_deletes.settle(upper, &mut part.dead, &mut self.buffer)?;
                }
                active.part = Some((upper, part, passes));
            }
        }
        self.active = Some(active);
        Ok(true)
    }

    /// Deals with the updates that lie before a cut.
    fn begin(&mut self, mut barrier: Barrier) -> Result<Active> {
        if let Some(table_spec) = barrier.table_spec.take() {
            self.run.layout = Arc::new(Layout::new(table_spec, self.run.layout.options.clone())?);
        }
        self.uncut = self.uncut.split_off(&barrier.upper);
        let mut report = BarrierReport { skipped: std::mem::take(&mut self.skipped), ..BarrierReport::default() };
        report.fault = self.bad_input.clone().filter(|fault| fault.epoch < barrier.upper);
        barrier.fault.take().into_iter().for_each(|fault| fault.keep_earliest(&mut report.fault));
        if barrier.grouping != Grouping::Reconcile {
            if self.buffer.first_epoch().is_some_and(|epoch| epoch >= barrier.skip_from) {
                report.skipped += self.buffer.take(barrier.start)?.iter().map(|held| held.count as u64).sum::<u64>();
            }
            self.offsets = self.offsets.split_off(&barrier.start);
            if let Some(epoch) = self.buffer.first_epoch().filter(|epoch| *epoch < barrier.lower) {
                let error = match epoch < barrier.start {
                    true => error!(
                        Data,
                        "an update has epoch {epoch}, but the table already holds the epochs before {}; go on from \
                         `resume_epoch()`, or set `on_restart = replay` if the program feeds its history again",
                        barrier.start
                    ),
                    false => error!(Data, "an update of epoch {epoch} came after it closed; check its capability"),
                };
                Fault { epoch, by_rule: false, error }.keep_earliest(&mut report.fault);
            }
        }
        self.rows.sweep(barrier.now.saturating_sub(self.tombstone_millis));
        Ok(Active { barrier, report, part: None, relay: Relay::default(), begun: false })
    }

    /// Begins the cut's next part, if it has one.
    fn begin_part(&mut self, active: &mut Active) -> Result<bool> {
        let barrier = &active.barrier;
        let end = active.report.fault.as_ref().map_or(barrier.upper, |fault| fault.epoch);
        let (upper, take_before) = match barrier.grouping {
            Grouping::ByEpoch => {
                let next = self
                    .offsets
                    .keys()
                    .take(1)
                    .chain(self.eager_flush.parts.keys().take(1))
                    .copied()
                    .chain(self.buffer.first_epoch())
                    .min();
                let Some(epoch) = next.filter(|epoch| *epoch < end) else { return Ok(false) };
                (epoch + 1, epoch + 1)
            }
            _ if active.begun => return Ok(false),
            _ => (barrier.upper, end),
        };
        let later = self.offsets.split_off(&take_before);
        let offsets: Vec<_> = std::mem::replace(&mut self.offsets, later).into_values().flatten().collect();
        let updates = self.buffer.take(take_before)?;
        if self.rules.mode == WriteMode::Upsert {
            let (updates, offsets) = (updates.clone(), offsets.clone());
            self.applied.push_back(Applied { upper, updates, offsets, replaced_tombstones: Vec::new() });
        }
        let mut part = Changeset { offsets, has_updates: !updates.is_empty(), ..Changeset::default() };
        let passes = Passes::new(updates, &self.buffer, self.rules.mode == WriteMode::Append);
        self.take_flushed(take_before, &mut part);
        active.part = Some((upper, part, passes));
        active.begun = true;
        Ok(true)
    }

    /// The grouping, the upper and the time are those of the cut.
    pub(super) fn pass(
        &mut self,
        pieces: &[ChunkSlice],
        (grouping, upper, now): (Grouping, i64, i64),
        part: &mut Changeset,
        fault: &mut Option<Fault>,
        relay: &mut Relay,
    ) -> Result<()> {
        let Some(sample) = pieces.iter().map(|piece| &piece.chunk).max_by_key(|chunk| chunk.len()) else {
            return Ok(());
        };
        let row_bytes = (bytes_of(&sample.batch) as f64 / sample.len() as f64).max(1.0);
        let rows_per_file = self.rows_per_file(row_bytes);
        let mut new_id = || {
            self.files += 1;
            FileId::Written { worker: self.worker as u32, number: self.files }
        };
        let WriterConfig { layout, seed, .. } = &self.run;
        let mut pass = Pass {
            layout,
            rules: self.rules,
            seed: *seed,
            reconcile: (grouping == Grouping::Reconcile).then_some(upper - 1),
            now,
            horizon: now.saturating_sub(self.tombstone_millis),
            rows: &mut self.rows,
            placer: Placer::new(layout, sources(pieces), relay.unended.clone(), *seed, rows_per_file, &mut new_id),
            part,
            fault,
            copies: 0,
        };
        pass.run(pieces)?;
        let files = pass.placer.finish();
        if fault.as_ref().is_some_and(|fault| grouping != Grouping::ByEpoch || fault.by_rule) {
            return Ok(());
        }
        self.hand_on(files, (row_bytes, pieces.iter().map(|piece| piece.bytes).sum()), part, relay)
    }

    fn report(&mut self, Active { barrier, report, .. }: Active) {
        self.undurable
            .extend(report.parts.keys().copied().filter(|upper| *upper < barrier.upper).chain([barrier.upper]));
        self.tell(ToCommitter::Report(report));
    }
}
