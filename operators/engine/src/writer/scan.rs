//! A writer's part in a scan: it reads some of the files, and receives the rows that it owns from all writers.

use std::collections::HashSet;

use differential_deltalake_core::error::{Error, Result};
use differential_deltalake_core::row::fingerprint::Fingerprint;

use super::{Writer, WriterEffect, WriterState};
use crate::message::{FileId, Purpose, Scan, Scanned, ScannedRows, ToCommitter, ToWriter};

#[derive(Default)]
pub struct WriterScan {
    /// How many writers have yet to finish reading their share.
    waiting: usize,
    /// After another program's edit, the keys that have updates which are applied and not yet durable.
    undurable_keys: HashSet<Fingerprint>,
    overlaps: bool,
    missing: Vec<(FileId, Error)>,
}

impl WriterScan {
    fn check_overlap(&mut self, changed: &[Fingerprint]) {
        self.overlaps |= !self.undurable_keys.is_empty() && changed.iter().any(|key| self.undurable_keys.contains(key));
    }
}

impl Writer {
    pub(super) fn begin_scan(&mut self, mut scan: Scan) -> Result<()> {
        debug_assert!(matches!(self.state, WriterState::Idle));
        self.undo_eager_inserts();
        while self.apply_index_changes()? {}
        let mut scanning = WriterScan { waiting: self.config.workers, ..WriterScan::default() };
        match std::mem::take(&mut scan.purpose) {
            Purpose::Build => self.rows.expect(scan.rows / self.config.workers as u64),
            Purpose::Rewrite(replaced) => self.rows.begin_repair(replaced, scan.has_stored_rows)?,
            Purpose::Edit(removed) => {
                scanning.undurable_keys = self.undurable.keys()?;
                // An update that changed nothing has left its key's row alone, and the key is unknown if that row was evicted.
                scanning.overlaps = !removed.is_empty() && self.undurable.precedes_eviction(self.rows.evictions);
                scanning.check_overlap(&self.rows.forget_removed(&removed)?);
            }
        }
        self.state = WriterState::Scanning(scanning);
        self.effects.push(WriterEffect::Scan(scan, self.config.layout.clone()));
        for message in std::mem::take(&mut self.early_scan_messages) {
            self.on_scan_message(message);
        }
        Ok(())
    }

    /// Handles rows that this writer owns, from any writer's share of the scan. `None` is the end of that share.
    pub(super) fn on_scan_message(&mut self, found: Option<ScannedRows>) {
        let WriterState::Scanning(scanning) = &mut self.state else { return self.early_scan_messages.push(found) };
        match found {
            Some(found) => {
                scanning.check_overlap(&found.keys);
                self.rows.on_scanned_rows(&found);
            }
            None => scanning.waiting -= 1,
        }
        if scanning.waiting == 0 {
            let WriterScan { overlaps, missing, .. } = std::mem::take(scanning);
            self.state = WriterState::Idle;
            let scanned = Scanned { overlaps, missing, ..self.rows.end_scan() };
            self.tell_committer(ToCommitter::Scanned(scanned));
        }
    }

    /// Sends rows from this writer's share of the scan to their owners.
    pub fn on_rows_scanned(&mut self, found: ScannedRows) {
        let workers = self.config.workers;
        let mut shares = vec![ScannedRows { file: found.file, ..ScannedRows::default() }; workers];
        for (row, key) in found.keys.iter().enumerate() {
            let share = &mut shares[key.owner(workers)];
            share.keys.push(*key);
            share.positions.extend(found.positions.get(row));
            share.whole_rows.extend(found.whole_rows.get(row));
            share.sequences.extend(found.sequences.get(row));
            share.deleted_at.extend(found.deleted_at.get(row));
        }
        let shares = shares.into_iter().enumerate().filter(|(_, share)| !share.keys.is_empty());
        self.effects.extend(shares.map(|(owner, share)| WriterEffect::ToWriter(owner, ToWriter::Found(share))));
    }

    /// This writer's share has been read, except for the files that are `missing` from the store.
    pub fn on_scan_ended(&mut self, missing: Vec<(FileId, Error)>) {
        if let WriterState::Scanning(scanning) = &mut self.state {
            scanning.missing = missing;
        }
        self.effects.extend((0..self.config.workers).map(|worker| WriterEffect::ToWriter(worker, ToWriter::ScanEnded)));
    }
}
