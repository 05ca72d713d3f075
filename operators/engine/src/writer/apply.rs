//! How a writer applies a barrier: one changeset at a time, and each changeset in passes that fit in memory.

use std::sync::Arc;

use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::options::WriteMode;
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_core::row::wire::bytes_of;

use super::file_output::{FileContinuation, PassOutput};
use super::hot_keys::reduce;
use super::pass::Pass;
use super::passes::{PassStep, Passes};
use super::reshuffle::ReshuffleProgress;
use super::row_placement::{RowPlacer, by_group};
use super::{Writer, WriterConfig, WriterEffect, WriterState};
use crate::chunk::{ChunkSlice, keys, sources};
use crate::message::{Barrier, BarrierReport, Changeset, Fault, Grouping, LookupResult, ToCommitter};
use crate::write_modes::WriteRules;

/// The most that a writer reports of a changeset's retracted rows.
const MAX_RETRACTED_BYTES: f64 = 8e6;

/// A barrier that is being applied.
pub struct ActiveBarrier {
    barrier: Barrier,
    report: BarrierReport,
    current: Option<ActiveChangeset>,
    /// Whether all its changesets are made, and the report waits only for state to be stored.
    is_applied: bool,
}

impl ActiveBarrier {
    /// The size of the updates of the changeset in progress.
    pub fn bytes(&self) -> usize {
        self.current.as_ref().map_or(0, |current| current.passes.bytes)
    }
}

/// A changeset that is being built.
struct ActiveChangeset {
    /// The frontier at which it ends.
    upper: i64,
    changeset: Changeset,
    passes: Passes,
    continuation: FileContinuation,
    /// The updates of the next pass, if their keys have been looked up in the stored index.
    looked_up: Option<Vec<ChunkSlice>>,
}

/// What a pass needs to know of its barrier.
#[derive(Clone, Copy)]
pub struct PassScope {
    pub grouping: Grouping,
    pub upper: i64,
    /// Milliseconds since 1970, for tombstones.
    pub now: i64,
    /// Whether anything but the only insert of a new key is a fault.
    pub inserts_only: bool,
}

impl Writer {
    /// Does one bounded step of applying barriers, and returns whether it did any work.
    pub fn work(&mut self) -> Result<bool> {
        if matches!(self.state, WriterState::Scanning(_) | WriterState::LookingUp(_))
            || matches!(&self.state, WriterState::Applying(active) if active.is_applied && self.stored_state.is_storing())
            || self.read_back()?
            || self.output.writing_bytes() > self.buffer.budget / 2
        {
            return Ok(false);
        }
        // With copy on write every commit remaps rows, and a stream that never pauses must not let those pile up.
        if self.rows.are_changes_overdue() && self.apply_index_changes()? {
            return Ok(true);
        }
        let barrier = match std::mem::take(&mut self.state) {
            WriterState::Applying(active) => return self.apply_step(active).map(|()| true),
            WriterState::Reshuffling(barrier) => *barrier,
            WriterState::Idle => match self.barriers.pop_front_if(|barrier| barrier.upper <= self.input.frontier) {
                Some(barrier) => barrier,
                None => return Ok(false),
            },
            WriterState::Scanning(_) | WriterState::LookingUp(_) => {
                unreachable!("a writer that waits has returned above")
            }
        };
        let progress = self.reshuffle_step(barrier.upper)?;
        if progress == ReshuffleProgress::Done {
            let active = self.begin_barrier(barrier)?;
            self.apply_step(Box::new(active))?;
        } else {
            self.state = WriterState::Reshuffling(barrier.into());
        }
        Ok(progress != ReshuffleProgress::Waiting)
    }

    /// Adopts a barrier's schema, and skips or refuses the updates that lie before its interval.
    fn begin_barrier(&mut self, mut barrier: Barrier) -> Result<ActiveBarrier> {
        if let Some(table_spec) = barrier.table_spec.take() {
            self.undo_eager_inserts();
            self.config.layout = Arc::new(Layout::new(*table_spec, self.config.layout.options.clone())?);
        }
        self.input.waiting_epochs = self.input.waiting_epochs.split_off(&barrier.upper);
        let mut report = BarrierReport {
            skipped: std::mem::take(&mut self.input.skipped),
            fault: self.input.fault.clone().filter(|fault| fault.epoch < barrier.upper),
            ..BarrierReport::default()
        };
        if let Some(fault) = barrier.fault.take() {
            fault.keep_earliest(&mut report.fault);
        }
        if self.eager_inserts.epoch().is_some_and(|epoch| epoch < barrier.lower.max(barrier.start)) {
            self.undo_eager_inserts();
        }
        if self.config.beginning.restores {
            self.stored_state.drop_stored(barrier.start, barrier.skip_from, &mut report);
        }
        if barrier.grouping == Grouping::Check {
            self.input.take_offsets(barrier.start);
        } else if barrier.grouping != Grouping::Reconcile {
            if self.buffer.first_epoch().is_some_and(|epoch| epoch >= barrier.skip_from) {
                report.skipped += self.buffer.take(barrier.start)?.iter().map(|held| held.count as u64).sum::<u64>();
            }
            // The table already holds these epochs, so their offsets are dropped.
            self.input.take_offsets(barrier.start);
            if let Some(epoch) = self.buffer.first_epoch().filter(|epoch| *epoch < barrier.lower) {
                let error = if epoch < barrier.start {
                    error!(
                        Data,
                        "an update has epoch {epoch}, but the table already holds the epochs before {}; go on from \
                         `resume_epoch()`, or set `on_restart = replay` if the program feeds its history again",
                        barrier.start
                    )
                } else {
                    error!(Data, "an update of epoch {epoch} came after it closed; check its capability")
                };
                Fault { epoch, by_rule: false, error }.keep_earliest(&mut report.fault);
            }
        }
        self.rows.tombstones.sweep(self.config.layout.options.tombstone_expiry(barrier.now));
        Ok(ActiveBarrier { barrier, report, current: None, is_applied: false })
    }

    /// Does one step of a barrier, and leaves the state `Applying`. After the last it reports, and leaves `Idle`.
    fn apply_step(&mut self, mut active: Box<ActiveBarrier>) -> Result<()> {
        if active.current.is_none() {
            active.current = self.begin_changeset(&active)?;
        }
        let Some(mut current) = active.current.take() else {
            if self.stored_state.is_storing() {
                active.is_applied = true;
                self.state = WriterState::Applying(active);
                return Ok(());
            }
            self.stored_state.report_runs(&mut active.report);
            self.undurable.on_reported(&active.report, active.barrier.upper);
            self.tell_committer(ToCommitter::Report(active.report));
            return Ok(());
        };
        let Barrier { grouping, upper, now, .. } = active.barrier;
        let WriterConfig { layout, seed, .. } = &self.config;
        let reduce = |chunk| reduce(chunk, layout, *seed, layout.options.last_wins);
        let step = match current.looked_up.take() {
            Some(slices) => PassStep::Pass(slices),
            None => match current.passes.step(&mut self.buffer, layout, reduce)? {
                PassStep::Pass(slices) if let Some(lookup) = self.rows.lookup_for(keys(&slices)) => {
                    self.effects.push(WriterEffect::Lookup(lookup, layout.clone()));
                    active.current = Some(ActiveChangeset { looked_up: Some(slices), ..current });
                    self.state = WriterState::LookingUp(active);
                    return Ok(());
                }
                step => step,
            },
        };
        match step {
            PassStep::Split => active.current = Some(current),
            PassStep::Pass(slices) => {
                let ActiveChangeset { upper: changeset_upper, changeset, passes, continuation, .. } = &mut current;
                continuation.has_next_pass = passes.has_next();
                let scope = PassScope { grouping, upper, now, inserts_only: false };
                self.run_pass(&slices, scope, changeset, &mut active.report.fault, continuation)?;
                self.rows.pending_deletes.end_pass(*changeset_upper, &mut changeset.dead, &mut self.buffer)?;
                active.current = Some(current);
            }
            PassStep::Done => {
                let upper = current.upper;
                let changeset = self.end_changeset(current, grouping)?;
                if grouping == Grouping::Check && !changeset.dead.is_empty() && active.report.fault.is_none() {
                    let error = error!(Data, "the table has rows that the view lacks");
                    active.report.fault = Some(Fault { epoch: upper, by_rule: true, error });
                }
                active.report.changesets.insert(upper, changeset);
            }
        }
        self.state = WriterState::Applying(active);
        Ok(())
    }

    /// Goes from `LookingUp` back to `Applying`.
    pub fn on_looked_up(&mut self, LookupResult { rows, lost_runs }: LookupResult) {
        let WriterState::LookingUp(active) = std::mem::take(&mut self.state) else {
            unreachable!("only a lookup is answered")
        };
        self.state = WriterState::Applying(active);
        self.rows.load(rows);
        for run in lost_runs {
            self.tell_committer(ToCommitter::RunLost(run));
        }
    }

    /// Takes the updates of the barrier's next changeset, if it has one.
    fn begin_changeset(
        &mut self,
        ActiveBarrier { barrier, report, .. }: &ActiveBarrier,
    ) -> Result<Option<ActiveChangeset>> {
        let end = report.fault.as_ref().map_or(barrier.upper, |fault| fault.epoch);
        let (upper, take_before) = match barrier.grouping {
            Grouping::ByEpoch => {
                let firsts = [
                    self.input.first_offset_epoch(),
                    self.eager_flush.first_epoch(),
                    self.eager_inserts.epoch(),
                    self.buffer.first_epoch(),
                    self.stored_state.first_epoch().map(|epoch| epoch.max(barrier.start)),
                ];
                let Some(epoch) = firsts.into_iter().flatten().min().filter(|epoch| *epoch < end) else {
                    return Ok(None);
                };
                (epoch + 1, epoch + 1)
            }
            _ if report.changesets.is_empty() => (barrier.upper, end),
            Grouping::Whole | Grouping::Reconcile | Grouping::Check => return Ok(None),
        };
        // A replay has rebuilt the state only once it has reached the stored frontier.
        let state =
            if take_before > barrier.start { self.stored_state.take_before(take_before) } else { Default::default() };
        let offsets = self.input.take_offsets(take_before);
        let mut updates = self.buffer.take(take_before)?;
        let (mut changeset, continuation, inserted) = match self.take_eager_inserts(take_before, &mut updates)? {
            Some(applied) => (applied.changeset, applied.continuation, applied.input),
            None => Default::default(),
        };
        changeset.has_updates = !(updates.is_empty() && inserted.is_empty());
        let mode = self.config.layout.options.write_mode;
        if mode == WriteMode::Upsert {
            self.undurable.keep_input(
                upper,
                [inserted, updates.clone()].concat(),
                (offsets.clone(), state.clone()),
                self.rows.evictions,
            );
        }
        changeset.offsets = offsets;
        changeset.state = self.state_changes(state, upper);
        let passes = Passes::new(updates, &self.buffer, mode == WriteMode::Append)?;
        let stored = self.eager_flush.take_before(take_before, &mut changeset);
        if !stored.is_empty() {
            self.tell_committer(ToCommitter::Written(stored));
        }
        Ok(Some(ActiveChangeset { upper, changeset, passes, continuation, looked_up: None }))
    }

    fn end_changeset(&mut self, current: ActiveChangeset, grouping: Grouping) -> Result<Changeset> {
        let ActiveChangeset { upper, mut changeset, continuation, .. } = current;
        self.effects.extend(self.output.close_file(continuation, &self.config.layout));
        if matches!(grouping, Grouping::Reconcile | Grouping::Check) {
            self.rows.delete_unmatched(upper, &mut changeset.dead, &mut self.buffer)?;
        }
        if changeset.changed.is_none() && !changeset.dead.is_empty() {
            changeset.note_change(upper - 1, upper - 1);
        }
        self.undurable.keep_tombstone_undo_log(&mut self.rows.tombstones);
        Ok(changeset)
    }

    /// Applies `slices` to the index and to `changeset`, and writes or holds the new files.
    pub(super) fn run_pass(
        &mut self,
        slices: &[ChunkSlice],
        PassScope { grouping, upper, now, inserts_only }: PassScope,
        changeset: &mut Changeset,
        fault: &mut Option<Fault>,
        continuation: &mut FileContinuation,
    ) -> Result<()> {
        let Some(sample) = slices.iter().map(|slice| &slice.chunk).max_by_key(|chunk| chunk.len()) else {
            return Ok(());
        };
        let row_bytes = (bytes_of(&sample.batch) as f64 / sample.len() as f64).max(1.0);
        let (rows_per_file, expiry) =
            (self.output.rows_per_file(row_bytes), self.config.layout.options.tombstone_expiry(now));
        let mut new_id = || self.output.new_file_id();
        let WriterConfig { layout, seed, .. } = &self.config;
        let open_file = continuation.open_file.clone();
        // The rows pass through the committer, so those of a changeset with several passes are read back instead.
        let is_only_pass = !continuation.has_next_pass && changeset.dead.is_empty();
        let lists_retractions = layout.table_spec.change_feed && is_only_pass && layout.retracts_whole_rows();
        let mut pass = Pass {
            layout,
            rules: WriteRules::new(layout),
            seed: *seed,
            reconcile: matches!(grouping, Grouping::Reconcile | Grouping::Check).then(|| upper - 1),
            only_checks: grouping == Grouping::Check,
            now,
            expiry,
            rows: &mut self.rows,
            placer: RowPlacer::new(layout, sources(slices), open_file, *seed, rows_per_file, &mut new_id),
            changeset,
            fault,
            retracted: lists_retractions.then(Vec::new),
            extra_copies: 0,
            inserts_only,
        };
        pass.run(slices)?;
        let (files, retracted) = (pass.placer.finish(), pass.retracted);
        if let Some(rows) = retracted.filter(|rows| rows.len() as f64 * row_bytes <= MAX_RETRACTED_BYTES) {
            changeset.retracted = by_group(layout, sources(slices), rows, *seed)?;
        }
        // This changeset will never be committed, so its files are not written.
        if fault.as_ref().is_some_and(|fault| grouping != Grouping::ByEpoch || fault.by_rule) {
            return Ok(());
        }
        let output = PassOutput { files, row_bytes, held: slices.iter().map(|slice| slice.bytes).sum() };
        self.effects.extend(self.output.add_pass(output, layout, changeset, continuation, &mut self.buffer)?);
        Ok(())
    }
}
