//! Index scans, by which the writers build their row index and repair it after other programs' commits.
//!
//! These are the states `Indexing`, `Scanning` and `CheckingMissingFiles`. A repair ends in a rollback if another program has
//! edited keys whose updates wait to be committed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use differential_deltalake_core::error::{Error, Result, error};
use differential_deltalake_core::row::wire::WireBatch;

use super::Committer;
use super::shares::shares;
use super::state::CommitterState;
use super::stored_index::SinkPhase;
use crate::message::*;

/// The net effect on the table's files of the foreign commits that the index does not reflect yet.
#[derive(Default)]
struct ForeignChanges {
    removed: BTreeSet<FileId>,
    added: BTreeMap<FileId, LiveFile>,
    /// If false, the added files hold exactly the rows that the index has in the removed files.
    changes_data: bool,
    tombstones: Vec<WireBatch>,
}

/// A scan that has yet to be divided among the writers.
#[derive(Default)]
pub struct PlannedScan {
    files: Vec<LiveFile>,
    tombstones: Vec<WireBatch>,
    purpose: Purpose,
}

/// A scan in progress, with the writers' answers so far.
#[derive(Default)]
pub struct IndexScan {
    /// How many writers have yet to answer.
    waiting: usize,
    /// The files that a foreign rewrite replaced. `None` in any other scan.
    replaced: Option<Vec<FileId>>,
    rows_differ: bool,
    missing: Vec<(FileId, Error)>,
}

/// The files that a scan did not find in the store.
pub struct MissingFiles {
    files: Vec<(FileId, Error)>,
    /// How many reads of the log had been requested when the scan ended.
    reads_before: u64,
}

/// The repair work that is outstanding between scans.
#[derive(Default)]
pub struct IndexRepair {
    pending: Option<ForeignChanges>,
    /// Whether another program has edited a key whose updates wait to be committed.
    needs_rollback: bool,
}

impl IndexRepair {
    /// Adds foreign changes to those that the next scan repairs.
    pub fn schedule(&mut self, removed: Vec<FileId>, added: Vec<LiveFile>, changes_data: bool) {
        let pending = self.pending.get_or_insert_default();
        pending.changes_data |= changes_data;
        for id in removed {
            pending.added.remove(&id);
            pending.removed.insert(id);
        }
        pending.added.extend(added.into_iter().map(|added| (added.file.id, added)));
    }

    /// Adds the tombstones of the rows that the scheduled changes delete.
    pub fn add_tombstones(&mut self, tombstones: Vec<WireBatch>) {
        self.pending.get_or_insert_default().tombstones.extend(tombstones);
    }

    /// Fails with the error of the first missing file that no foreign commit has removed.
    fn check_removed(&self, missing: Vec<(FileId, Error)>) -> Result<()> {
        for (id, error) in missing {
            if !self.pending.as_ref().is_some_and(|pending| pending.removed.contains(&id)) {
                return Err(error);
            }
        }
        Ok(())
    }
}

impl Committer {
    /// Advances any scan or repair, and returns whether the writers' index matches the table.
    pub(super) fn repair_index(&mut self, now: Duration) -> Result<bool> {
        if let CommitterState::Scanning(scan) = &mut self.state {
            if scan.waiting > 0 {
                return Ok(false);
            }
            let scan = std::mem::take(scan);
            self.end_scan(scan)?;
        }
        if let CommitterState::CheckingMissingFiles(missing) = &mut self.state {
            if !self.poller.confirm_head(missing.reads_before, self.table.version, &mut self.outbox) {
                return Ok(false);
            }
            self.repair.check_removed(std::mem::take(&mut missing.files))?;
            self.state = CommitterState::Idle;
        }
        let is_quiet =
            self.state.is_idle() && !self.poller.is_reading() && !self.batcher.is_gathering() && self.remaps.is_empty();
        if let Some(changes) = self.repair.pending.take_if(|_| is_quiet) {
            self.begin_repair(changes)?;
        }
        if matches!(self.state, CommitterState::Indexing(_)) {
            self.maintain_index(SinkPhase::Indexing, now);
            self.send_scan();
        }
        let is_scanning = matches!(self.state, CommitterState::Indexing(_) | CommitterState::Scanning(_));
        Ok(self.repair.pending.is_none() && !is_scanning)
    }

    fn begin_repair(&mut self, changes: ForeignChanges) -> Result<()> {
        let ForeignChanges { removed, added, changes_data, tombstones } = changes;
        // The writers cannot tell whether a rewrite kept the rows that only the stored index knows.
        let removed_rows: u64 = removed.iter().filter_map(|id| self.table.live.get(*id)).map(LiveFile::live_rows).sum();
        if self.index.is_used && !changes_data && removed_rows != added.values().map(LiveFile::live_rows).sum::<u64>() {
            return Err(rewrite_changed_rows());
        }
        for id in &removed {
            self.table.live.remove(*id);
        }
        let mut gone: RemovedRowsByFile = removed.iter().map(|id| (*id, RemovedRows::All)).collect();
        let mut files = Vec::new();
        for live in added.into_values() {
            match self.table.live.get(live.file.id) {
                Some(old) => {
                    gone.insert(live.file.id, RemovedRows::At(&*live.dead - &*old.dead));
                    // A restore brings dead rows back, and only those are read.
                    let revived = &*old.dead - &*live.dead;
                    if !revived.is_empty() {
                        let dead = Arc::new(all_positions(live.file.rows) - revived);
                        files.push(LiveFile { file: live.file.clone(), dead });
                    }
                }
                None => files.push(live.clone()),
            }
            self.table.live.insert(live);
        }
        if changes_data {
            self.begin_scan(files, tombstones, Purpose::Edit(gone));
            return Ok(());
        }
        for interval in &mut self.batcher.queue {
            interval.changeset.dead.retain(|id, _| !removed.contains(id));
            interval.changeset.retracted.clear();
        }
        self.begin_scan(files, Vec::new(), Purpose::Rewrite(removed.into_iter().collect()));
        Ok(())
    }

    /// Goes from `Idle` to `Indexing`.
    pub(super) fn begin_scan(&mut self, files: Vec<LiveFile>, tombstones: Vec<WireBatch>, purpose: Purpose) {
        // Rows that the first commit replaces are never looked up.
        if self.is_indexed() && !self.progress.replace_pending {
            self.state = CommitterState::Indexing(PlannedScan { files, tombstones, purpose });
        }
    }

    /// Divides the files among the writers by size, and goes from `Indexing` to `Scanning`, unless runs are being built
    /// that will spare the writers' memory many of the rows.
    fn send_scan(&mut self) {
        let CommitterState::Indexing(planned) = &mut self.state else { return };
        let is_uncovered = |live: &&LiveFile| self.table.live.run_of(live.file.id).is_none();
        let uncovered: u64 = planned.files.iter().filter(is_uncovered).map(LiveFile::live_rows).sum();
        if uncovered > self.index.policy.rows_at_exit && self.index.is_building() {
            return;
        }
        let PlannedScan { mut files, tombstones, purpose } = std::mem::take(planned);
        if matches!(purpose, Purpose::Build) {
            files.retain(|live| is_uncovered(&live));
        }
        let workers = self.owners.workers;
        let rows = files.iter().map(LiveFile::live_rows).fold(0, u64::saturating_add);
        let replaced = if let Purpose::Rewrite(replaced) = &purpose { Some(replaced.clone()) } else { None };
        let whole_rows =
            self.progress.reconcile_pending || (self.progress.check_pending && self.options.write_mode.mirrors());
        let scan = Scan { rows, whole_rows, has_stored_rows: self.index.is_used, purpose, ..Scan::default() };
        for (worker, files) in shares(files, workers, |live| live.file.size).into_iter().enumerate() {
            let tombstones = tombstones.iter().skip(worker).step_by(workers).cloned().collect();
            self.outbox.send(worker, ToWriter::Scan(Scan { files, tombstones, ..scan.clone() }));
        }
        self.state = CommitterState::Scanning(IndexScan { waiting: workers, replaced, ..IndexScan::default() });
    }

    pub(super) fn on_scanned(&mut self, Scanned { mut remapped_deletes, rows_differ, overlaps, missing }: Scanned) {
        if let CommitterState::Scanning(scan) = &mut self.state {
            scan.waiting -= 1;
            scan.rows_differ |= rows_differ;
            scan.missing.extend(missing);
        }
        self.repair.needs_rollback |= overlaps;
        for interval in &mut self.batcher.queue {
            if let Some(dead) = remapped_deletes.remove(&interval.upper) {
                interval.changeset.merge(Changeset { dead, ..Changeset::default() });
            }
        }
    }

    /// Goes from `Scanning` to `Idle` or `CheckingMissingFiles`.
    fn end_scan(&mut self, IndexScan { replaced, rows_differ, missing, .. }: IndexScan) -> Result<()> {
        self.state = CommitterState::Idle;
        if !missing.is_empty() {
            // The index lacks rows, or still has them in replaced files. The next scan repairs those too.
            let changes_data = replaced.is_none();
            self.repair.schedule(replaced.unwrap_or_default(), Vec::new(), changes_data);
            let reads_before = self.poller.reads_requested();
            self.state = CommitterState::CheckingMissingFiles(MissingFiles { files: missing, reads_before });
        } else if rows_differ {
            return Err(rewrite_changed_rows());
        } else if std::mem::take(&mut self.repair.needs_rollback) {
            // Every epoch that is not durable is applied again, to the table as it is now.
            self.batcher.roll_back(self.progress.durable);
            self.outbox.broadcast(ToWriter::RollBack(self.table.live.all().map(|live| live.file.id).collect()));
        }
        Ok(())
    }
}

fn rewrite_changed_rows() -> Error {
    error!(
        Conflict,
        "another program said that it only rewrote files, but their rows differ; check the table, and start again (a \
         mirror with `on_restart = reconcile`)"
    )
}
