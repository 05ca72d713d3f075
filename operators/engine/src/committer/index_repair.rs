//! Scans, by which the writers build their index and repair it after other programs' commits.
//!
//! ```text
//! Noted ─► Scanning ─► done, or a rollback if an edit is of keys that wait to be committed
//!   ▲          │ a file is missing
//!   │          ▼
//!   └── Explaining: the log must show that the file has left the table
//! ```

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use differential_deltalake_core::error::{Error, Result, bail};
use differential_deltalake_core::row::wire::WireBatch;

use super::{Committer, CommitterEffect};
use crate::message::*;

/// The net effect on the table's files of the commits that have been read and not yet repaired.
#[derive(Default)]
struct Noted {
    removed: BTreeSet<FileId>,
    added: BTreeMap<FileId, LiveFile>,
    /// Otherwise the added files hold just the rows that the index has in the removed ones.
    edits: bool,
}

struct RepairScan {
    waiting: usize,
    /// The files that a rewrite replaces. `None` in any other scan.
    replaced: Option<Vec<FileId>>,
    rows_differ: bool,
}

#[derive(Default)]
pub struct Repairs {
    noted: Option<Noted>,
    scanning: Option<RepairScan>,
    /// The files that the last scan did not find in the store.
    missing: Vec<(FileId, Error)>,
    /// How many reads of the log had been asked for by then.
    reads_before: u64,
    /// Whether an edit is of a key with updates that wait to be committed.
    overlaps: bool,
}

impl Repairs {
    pub fn note(&mut self, removed: Vec<FileId>, added: Vec<LiveFile>, edits: bool) {
        let noted = self.noted.get_or_insert_default();
        noted.edits |= edits;
        for id in removed {
            noted.added.remove(&id);
            noted.removed.insert(id);
        }
        noted.added.extend(added.into_iter().map(|added| (added.file.id, added)));
    }

    pub fn is_scanning(&self) -> bool {
        self.scanning.is_some()
    }
}

impl Committer {
    /// Does what is due of a scan, and says whether the writers' index is that of the table.
    pub(super) fn repair(&mut self) -> Result<bool> {
        if let Some(scan) = self.repairs.scanning.take_if(|scan| scan.waiting == 0) {
            if !self.repairs.missing.is_empty() {
                // The index lacks rows, or still has them in replaced files. The next scan finds those too.
                self.repairs.reads_before = self.reads.asked;
                let edits = scan.replaced.is_none();
                self.repairs.note(scan.replaced.unwrap_or_default(), Vec::new(), edits);
            } else if scan.rows_differ {
                bail!(
                    Conflict,
                    "another program said that it only rewrote files, but their rows differ; check the table, and start \
                     again (a mirror with `on_restart = reconcile`)"
                );
            } else if std::mem::take(&mut self.repairs.overlaps) {
                self.roll_back();
            }
        }
        if self.repairs.is_scanning() {
            return Ok(false);
        }
        if !self.repairs.missing.is_empty() && !self.knows_head_after(self.repairs.reads_before) {
            return Ok(false);
        }
        for (id, error) in std::mem::take(&mut self.repairs.missing) {
            if !self.repairs.noted.as_ref().is_some_and(|noted| noted.removed.contains(&id)) {
                return Err(error);
            }
        }
        let is_quiet =
            self.attempt.is_none() && !self.reads.is_under_way && !self.intervals.gathering() && self.remap.is_empty();
        if let Some(noted) = self.repairs.noted.take_if(|_| is_quiet) {
            self.begin_repair(noted);
        }
        Ok(self.repairs.noted.is_none() && !self.repairs.is_scanning())
    }

    fn begin_repair(&mut self, Noted { removed, added, edits }: Noted) {
        removed.iter().for_each(|id| self.live.remove(*id));
        let mut gone: Gone = removed.iter().map(|id| (*id, GoneRows::All)).collect();
        let mut files = Vec::new();
        for live in added.into_values() {
            match self.live.get(live.file.id) {
                Some(old) => {
                    gone.insert(live.file.id, GoneRows::At(&*live.dead - &*old.dead));
                    // A restore brings dead rows back, and only those are read.
                    let revived = &*old.dead - &*live.dead;
                    if !revived.is_empty() {
                        files.push(LiveFile {
                            file: live.file.clone(),
                            dead: Arc::new(every(live.file.rows) - revived),
                        });
                    }
                }
                None => files.push(live.clone()),
            }
            self.live.insert(live);
        }
        if edits {
            return self.scan(files, Vec::new(), Purpose::Edit(gone));
        }
        for interval in &mut self.intervals.queue {
            interval.part.dead.retain(|id, _| !removed.contains(id));
        }
        self.scan(files, Vec::new(), Purpose::Rewrite(removed.into_iter().collect()));
    }

    /// Shares files out among the writers, to be scanned.
    pub(super) fn scan(&mut self, mut files: Vec<LiveFile>, tombstones: Vec<WireBatch>, purpose: Purpose) {
        // Rows that the first commit replaces are never looked up.
        if !self.indexed() || self.replace {
            return;
        }
        let workers = self.owners.workers;
        let rows = files.iter().map(LiveFile::live_rows).fold(0, u64::saturating_add);
        let replaced = if let Purpose::Rewrite(replaced) = &purpose { Some(replaced.clone()) } else { None };
        let mut scans = vec![(0, Scan { rows, whole_rows: self.reconcile, purpose, ..Scan::default() }); workers];
        files.sort_by_key(|live| Reverse(live.file.size));
        for live in files {
            let (bytes, scan) = scans.iter_mut().min_by_key(|(bytes, _)| *bytes).expect("there is a worker");
            *bytes += live.file.size;
            scan.files.push(live);
        }
        for (nth, batch) in tombstones.into_iter().enumerate() {
            scans[nth % workers].1.tombstones.push(batch);
        }
        let scans = scans.into_iter().enumerate();
        self.effects.extend(scans.map(|(worker, (_, scan))| CommitterEffect::ToWriter(worker, ToWriter::Scan(scan))));
        self.repairs.scanning = Some(RepairScan { waiting: workers, replaced, rows_differ: false });
    }

    pub(super) fn on_scanned(&mut self, Scanned { mut moved, rows_differ, overlaps, missing }: Scanned) {
        if let Some(scan) = &mut self.repairs.scanning {
            scan.waiting -= 1;
            scan.rows_differ |= rows_differ;
        }
        self.repairs.overlaps |= overlaps;
        self.repairs.missing.extend(missing);
        for interval in &mut self.intervals.queue {
            let dead = moved.remove(&interval.upper).unwrap_or_default();
            interval.part.merge(Changeset { dead, ..Changeset::default() });
        }
    }

    /// Has every epoch that is not durable applied again, to the table as it is now.
    fn roll_back(&mut self) {
        self.intervals.roll_back(self.durable);
        self.revision = None;
        let live = self.live.all().map(|live| live.file.id).collect();
        self.effects.push(CommitterEffect::ToAll(ToWriter::RollBack(live)));
    }
}
