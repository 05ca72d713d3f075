//! A writer's record of where its rows are, kept correct through deletes, scans and rewrites.

mod remap;
mod repair;

use std::collections::{HashMap, HashSet, VecDeque};

use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::fingerprint::Fingerprint;
use remap::PendingRemap;
use repair::RewriteRepair;

use super::buffer::Buffer;
use super::file_numbers::FileNumbers;
use super::pending_deletes::{PendingDelete, PendingDeletes, Relocation};
use super::tombstones::TombstoneMap;
use crate::message::{FileId, Positions};
use crate::row_index::{InMemoryIndex, IndexEntry, RowIndex, RowLocation};
use crate::write_modes::StoredKey;

/// How many keys' index slots are prefetched together, in a scan or a remap.
const PREFETCH_BATCH: usize = 64;

pub struct RowLocations {
    index: InMemoryIndex,
    files: FileNumbers,
    /// Until a reconciliation ends, the table's rows that the view has not matched, by fingerprint of the whole row.
    unmatched: Option<InMemoryIndex>,
    pub(super) tombstones: TombstoneMap,
    pub(super) pending_deletes: PendingDeletes,
    /// The remaps that are still to be applied, oldest first.
    remaps: VecDeque<PendingRemap>,
    /// Set during a scan of files that another program rewrote.
    repair: Option<RewriteRepair>,
}

impl RowLocations {
    pub(super) fn new(sequenced: bool, reconcile: bool) -> Self {
        Self {
            index: InMemoryIndex::new(sequenced),
            files: FileNumbers::default(),
            unmatched: reconcile.then(|| InMemoryIndex::new(false)),
            tombstones: TombstoneMap::default(),
            pending_deletes: PendingDeletes::default(),
            remaps: VecDeque::new(),
            repair: None,
        }
    }

    /// How many keys the index holds, and in how many bytes.
    pub fn index_size(&self) -> (u64, u64) {
        self.index.size()
    }

    /// Looks up a batch of keys, as [`RowIndex::lookup`] does.
    pub(super) fn lookup(&self, keys: &[Fingerprint], entries: &mut [Option<IndexEntry>]) {
        self.index.lookup(keys, entries);
    }

    /// What the table holds for a key, given its index entry. Tombstones from before `expiry` have expired.
    #[inline]
    pub(super) fn stored_key(&self, key: Fingerprint, entry: Option<IndexEntry>, expiry: i64) -> StoredKey {
        match entry {
            Some(entry) => StoredKey { copies: entry.copies, sequence: Some(entry.sequence) },
            None => StoredKey { copies: 0, sequence: self.tombstones.sequence(key, expiry) },
        }
    }

    pub(super) fn add(&mut self, key: Fingerprint, (file, position): (FileId, u32), sequence: i128) {
        self.index.insert(key, self.files.acquire(file, position), sequence);
    }

    /// Deletes one copy of a key's row.
    pub(super) fn delete(&mut self, key: Fingerprint) {
        if let Some(old) = self.index.remove(key) {
            self.mark_deleted(key, old);
        }
    }

    /// Deletes a key's only row and adds another.
    pub(super) fn replace(&mut self, key: Fingerprint, (file, position): (FileId, u32), sequence: i128) {
        if let Some(old) = self.index.replace(key, self.files.acquire(file, position), sequence) {
            self.mark_deleted(key, old);
        }
    }

    fn mark_deleted(&mut self, fingerprint: Fingerprint, (location, sequence): (RowLocation, i128)) {
        let (file, position) = self.files.release(location);
        self.pending_deletes.fresh.push(PendingDelete { fingerprint, file, position, sequence });
    }

    /// Forgets the key's rows in files that are not `live`.
    pub(super) fn forget_uncommitted(&mut self, key: Fingerprint, live: &HashSet<FileId>) {
        for location in self.index.remove_where(key, |location| !live.contains(&self.files.locate(location).0)) {
            self.files.release(location);
        }
    }

    /// Drops all pending deletes, and puts their rows back in the index if their file is `live`.
    pub(super) fn undo_deletes(&mut self, live: &HashSet<FileId>) -> Result<()> {
        for delete in self.pending_deletes.remove_where(|_| true)? {
            if live.contains(&delete.file) {
                self.add(delete.fingerprint, (delete.file, delete.position), delete.sequence);
            }
        }
        Ok(())
    }

    /// In a reconciliation, keeps a stored copy of `whole_row` under `key`. Returns false if there is none.
    pub(super) fn match_stored_row(&mut self, key: Fingerprint, whole_row: Fingerprint) -> bool {
        let Some((location, _)) = self.unmatched.as_mut().and_then(|unmatched| unmatched.remove(whole_row)) else {
            return false;
        };
        self.index.insert(key, location, 0);
        true
    }

    /// Ends a reconciliation: the rows that the view did not match are deleted in the changeset that ends at `upper`.
    pub(super) fn delete_unmatched(&mut self, upper: i64, dead: &mut Positions, buffer: &mut Buffer) -> Result<()> {
        for (whole_row, location) in self.unmatched.take().into_iter().flat_map(InMemoryIndex::into_locations) {
            self.mark_deleted(whole_row, (location, 0));
            if self.pending_deletes.fresh.len() * size_of::<PendingDelete>() > buffer.budget {
                self.pending_deletes.end_pass(upper, dead, buffer)?;
            }
        }
        self.pending_deletes.end_pass(upper, dead, buffer)
    }

    /// Records where fragments begin in the files that coalesce them.
    pub(super) fn on_coalesced(&mut self, fragments: HashMap<FileId, (FileId, u32)>) {
        for (fragment, start) in &fragments {
            self.files.coalesced(*fragment, *start);
        }
        self.pending_deletes.relocate(Relocation::Fragments(fragments));
    }
}
