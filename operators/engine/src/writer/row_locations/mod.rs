//! A writer's record of where its rows are, kept correct through deletes, scans and rewrites.

mod changes;
mod remap;
mod repair;
mod stored;

use std::collections::{HashMap, HashSet, VecDeque};

use changes::IndexChange;
use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::fingerprint::Fingerprint;
use repair::RewriteRepair;

use super::buffer::Buffer;
use super::file_numbers::FileNumbers;
use super::pending_deletes::{PendingDelete, PendingDeletes, Relocation};
use super::tombstones::TombstoneMap;
use crate::message::{FileId, Positions};
use crate::row_index::{CoveredFiles, InMemoryIndex, IndexEntry, RowIndex, RowLocation};
use crate::write_modes::StoredKey;

/// How many keys' index slots are prefetched together, in a scan or a remap.
const PREFETCH_BATCH: usize = 64;

pub struct RowLocations {
    index: InMemoryIndex,
    files: FileNumbers,
    covered: CoveredFiles,
    /// How many rows lookups have added to `index` since the last eviction, and how many they may add.
    loaded_rows: u64,
    pub(crate) most_loaded_rows: u64,
    /// Keys with many copies, all of which are in `index`.
    loaded_keys: HashSet<Fingerprint>,
    /// How many times stored rows have been dropped from `index`.
    pub(super) evictions: u64,
    /// Until a reconciliation ends, the table's rows that the view has not matched, by fingerprint of the whole row.
    unmatched: Option<InMemoryIndex>,
    pub(super) tombstones: TombstoneMap,
    pub(super) pending_deletes: PendingDeletes,
    /// Oldest first.
    changes: VecDeque<IndexChange>,
    durable: i64,
    /// Set during a scan of files that another program rewrote.
    repair: Option<RewriteRepair>,
}

impl RowLocations {
    pub(super) fn new(sequenced: bool, reconcile: bool, most_loaded_rows: u64) -> Self {
        Self {
            covered: CoveredFiles::default(),
            loaded_rows: 0,
            most_loaded_rows,
            loaded_keys: HashSet::new(),
            evictions: 0,
            durable: i64::MIN,
            index: InMemoryIndex::new(sequenced),
            files: FileNumbers::default(),
            unmatched: reconcile.then(|| InMemoryIndex::new(false)),
            tombstones: TombstoneMap::default(),
            pending_deletes: PendingDeletes::default(),
            changes: VecDeque::new(),
            repair: None,
        }
    }

    /// How many keys the index holds in memory, and in how many bytes.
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
        self.covered.exclude((file, position));
        self.pending_deletes.fresh.push(PendingDelete { fingerprint, file, position, sequence });
    }

    /// Whether the index in memory has every live row, and no other.
    pub(super) fn is_all_in_memory(&self) -> bool {
        self.covered.is_empty() && self.unmatched.is_none()
    }

    /// Whether one of `keys` has a row in a file that passes `test`.
    pub(super) fn has_any_in<'a>(
        &self,
        keys: impl Iterator<Item = &'a Fingerprint>,
        test: impl Fn(FileId) -> bool,
    ) -> bool {
        let keys: Vec<_> = keys.copied().collect();
        keys.chunks(PREFETCH_BATCH).any(|keys| {
            self.index.prefetch(keys);
            keys.iter().flat_map(|key| self.index.locations(*key)).any(|location| test(self.files.locate(location).0))
        })
    }

    /// Forgets the rows of the files that pass `test`.
    pub(super) fn forget_files(&mut self, test: impl Fn(FileId) -> bool) {
        let by_number: Vec<_> = self.files.files().map(|file| file.is_some_and(&test)).collect();
        if by_number.contains(&true) {
            self.index.retain(|location| {
                let is_forgotten = by_number[location.file as usize];
                if is_forgotten {
                    self.files.release(location);
                }
                !is_forgotten
            });
        }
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

    /// In a reconciliation, prepares for [`Self::match_stored_row`] on some rows.
    pub(super) fn prefetch_unmatched(&self, whole_rows: impl Iterator<Item = Fingerprint>) {
        if let Some(unmatched) = &self.unmatched {
            unmatched.prefetch(&whole_rows.collect::<Vec<_>>());
        }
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
