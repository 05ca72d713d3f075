//! Tombstones: the sequence at which each key was deleted, so that an older update that comes late cannot revive it.

use std::collections::HashMap;

use differential_deltalake_core::row::fingerprint::Fingerprint;

/// Expired tombstones are not swept while there are fewer than this.
const MIN_SWEEP_SIZE: usize = 1024;

/// A key's sequence when it was deleted, and the time of the delete in milliseconds since 1970.
type Tombstone = (i128, i64);

/// The keys that got a tombstone, in order, each with the tombstone that it had before.
pub type TombstoneUndoLog = Vec<(Fingerprint, Option<Tombstone>)>;

#[derive(Default)]
pub struct TombstoneMap {
    by_key: HashMap<Fingerprint, Tombstone>,
    /// Those that scans found in the table. They are kept apart, because a rollback must not undo them.
    stored: HashMap<Fingerprint, Tombstone>,
    undo_log: TombstoneUndoLog,
    /// How many tombstones the last sweep left.
    size_after_sweep: usize,
}

impl TombstoneMap {
    /// The sequence of a key's tombstone. Those from before the time `expiry` have expired.
    pub fn sequence(&self, key: Fingerprint, expiry: i64) -> Option<i128> {
        let both = self.by_key.get(&key).into_iter().chain(self.stored.get(&key));
        both.filter(|(_, deleted_at)| *deleted_at >= expiry).map(|(sequence, _)| *sequence).max()
    }

    pub fn add(&mut self, key: Fingerprint, sequence: i128, deleted_at: i64) {
        self.undo_log.push((key, self.by_key.insert(key, (sequence, deleted_at))));
    }

    /// Adds a tombstone that a scan found in the table, unless the key has a later one.
    pub fn add_stored(&mut self, key: Fingerprint, stored: Tombstone) {
        self.stored.entry(key).and_modify(|kept| *kept = stored.max(*kept)).or_insert(stored);
    }

    /// Takes what is needed to undo every [`Self::add`] since the last call.
    pub fn take_undo_log(&mut self) -> TombstoneUndoLog {
        std::mem::take(&mut self.undo_log)
    }

    pub fn undo(&mut self, log: TombstoneUndoLog) {
        for (key, previous) in log.into_iter().rev() {
            match previous {
                Some(tombstone) => self.by_key.insert(key, tombstone),
                None => self.by_key.remove(&key),
            };
        }
    }

    /// Frees the tombstones from before `expiry`, if their number has doubled since the last sweep.
    pub fn sweep(&mut self, expiry: i64) {
        if self.by_key.len() + self.stored.len() >= (2 * self.size_after_sweep).max(MIN_SWEEP_SIZE) {
            for all in [&mut self.by_key, &mut self.stored] {
                all.retain(|_, (_, deleted_at)| *deleted_at >= expiry);
            }
            self.size_after_sweep = self.by_key.len() + self.stored.len();
        }
    }
}
