//! A writer's part in a scan: it reads some of the files, and takes the rows that it owns from all writers.

use std::collections::HashSet;

use differential_deltalake_core::error::{Error, Result};
use differential_deltalake_core::row::fingerprint::Fingerprint;

use super::{Writer, WriterEffect};
use crate::message::{FileId, Purpose, Scan, Scanned, ScannedRows, ToCommitter, ToWriter};

#[derive(Default)]
pub struct WriterScan {
    /// How many writers have yet to end their share.
    waiting: usize,
    /// In an edit, the keys with updates that are applied and not durable.
    undurable_keys: HashSet<Fingerprint>,
    overlaps: bool,
    missing: Vec<(FileId, Error)>,
}

impl WriterScan {
    fn see(&mut self, changed: &[Fingerprint]) {
        self.overlaps |= !self.undurable_keys.is_empty() && changed.iter().any(|key| self.undurable_keys.contains(key));
    }
}

impl Writer {
    pub(super) fn begin_scan(&mut self, mut scan: Scan) -> Result<()> {
        let mut scanning = WriterScan { waiting: self.run.workers, ..WriterScan::default() };
        match std::mem::take(&mut scan.purpose) {
            Purpose::Build => self.rows.expect(scan.rows / self.run.workers as u64),
            Purpose::Rewrite(replaced) => self.rows.begin_repair(replaced)?,
            Purpose::Edit(gone) => {
                scanning.undurable_keys = self.undurable_keys()?;
                scanning.see(&self.rows.forget(&gone)?);
            }
        }
        self.scanning = Some(scanning);
        self.effects.push(WriterEffect::Scan(scan, self.run.layout.clone()));
        std::mem::take(&mut self.early).into_iter().for_each(|early| self.on_scan_message(early));
        Ok(())
    }

    /// Rows of this writer's from any writer's share, or with `None` the end of that share.
    pub(super) fn on_scan_message(&mut self, found: Option<ScannedRows>) {
        let Some(scanning) = &mut self.scanning else { return self.early.push(found) };
        match found {
            Some(found) => {
                scanning.see(&found.keys);
                self.rows.found(&found);
            }
            None => scanning.waiting -= 1,
        }
        if let Some(WriterScan { overlaps, missing, .. }) = self.scanning.take_if(|scanning| scanning.waiting == 0) {
            let scanned = Scanned { overlaps, missing, ..self.rows.end_scan() };
            self.tell(ToCommitter::Scanned(scanned));
        }
    }

    /// Rows from this writer's own share, which it sends to their owners.
    pub fn on_found(&mut self, found: ScannedRows) {
        let workers = self.run.workers;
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

    /// This writer's own share has been read, but for the files that are `missing` from the store.
    pub fn on_scan_ended(&mut self, missing: Vec<(FileId, Error)>) {
        if let Some(scanning) = &mut self.scanning {
            scanning.missing = missing;
        }
        self.effects.extend((0..self.run.workers).map(|worker| WriterEffect::ToWriter(worker, ToWriter::ScanEnded)));
    }
}
