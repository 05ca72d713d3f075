//! The in-memory row index: a compact multimap from fingerprints to row locations.
//!
//! A general hash map doubles as it grows, and peaks above 60 bytes a row. This index is 256 small tables of 24-byte
//! slots with linear probing. Each table grows by a quarter, on its own, when it is 80% full, so a row costs 30 to 38
//! bytes at every moment. Sequences add 16 bytes a slot.

use std::collections::HashMap;

use differential_deltalake_core::row::fingerprint::{Fingerprint, scaled};

use super::{IndexEntry, RowIndex, RowLocation};

const SHARDS: usize = 256;

#[derive(Clone, Copy, Default)]
struct Slot {
    key: Fingerprint,
    location: RowLocation,
}

impl Slot {
    fn is_empty(&self) -> bool {
        self.key.0 == 0
    }
}

#[derive(Default)]
struct Shard {
    slots: Vec<Slot>,
    /// Parallel to `slots` if the index has sequences, and otherwise empty.
    sequences: Vec<i128>,
    used: usize,
}

impl Shard {
    fn with_slots(size: usize, sequenced: bool) -> Self {
        Self { slots: vec![Slot::default(); size], sequences: vec![0; if sequenced { size } else { 0 }], used: 0 }
    }

    fn home(&self, key: Fingerprint) -> usize {
        scaled(key.0 >> 32, self.slots.len())
    }

    fn after(&self, at: usize) -> usize {
        if at + 1 == self.slots.len() { 0 } else { at + 1 }
    }

    /// The key's slot, or else the empty one where it would go.
    fn find(&self, key: Fingerprint) -> Result<usize, usize> {
        let mut at = self.home(key);
        loop {
            match self.slots.get(at) {
                Some(slot) if slot.key == key => return Ok(at),
                Some(slot) if !slot.is_empty() => at = self.after(at),
                _ => return Err(at),
            }
        }
    }

    fn set(&mut self, at: usize, slot: Slot, sequence: i128) {
        self.slots[at] = slot;
        if let Some(stored) = self.sequences.get_mut(at) {
            *stored = sequence;
        }
    }

    fn sequence(&self, at: usize) -> i128 {
        self.sequences.get(at).copied().unwrap_or_default()
    }

    /// Grows by a quarter, or towards `expected` slots in steps of 16 times. The steps keep a wrong estimate from
    /// allocating a huge table.
    fn grow(&mut self, sequenced: bool, expected: usize) {
        let least = (self.slots.len() + self.slots.len() / 4).max(8);
        let steps = std::iter::successors(Some(expected), |size| Some(size / 16));
        let size = steps.take_while(|size| *size >= least).last().unwrap_or(least);
        let old = std::mem::replace(self, Shard { used: self.used, ..Shard::with_slots(size, sequenced) });
        for (from, slot) in old.slots.iter().enumerate().filter(|(_, slot)| !slot.is_empty()) {
            let (Ok(at) | Err(at)) = self.find(slot.key);
            self.set(at, *slot, old.sequence(from));
        }
    }

    /// Empties a slot, and shifts later entries back so that no probe ends early.
    fn vacate(&mut self, mut hole: usize) {
        let mut at = self.after(hole);
        while !self.slots[at].is_empty() {
            let home = self.home(self.slots[at].key);
            let reachable = if hole < at { hole < home && home <= at } else { hole < home || home <= at };
            if !reachable {
                self.set(hole, self.slots[at], self.sequence(at));
                hole = at;
            }
            at = self.after(at);
        }
        self.slots[hole] = Slot::default();
        self.used -= 1;
    }
}

/// The further locations of a key that the table holds more than once.
#[derive(Default)]
struct ExtraCopies {
    locations: Vec<RowLocation>,
    /// Parallel to `locations` if the index has sequences, and otherwise empty.
    sequences: Vec<i128>,
}

pub struct InMemoryIndex {
    shards: Vec<Shard>,
    copies: HashMap<Fingerprint, ExtraCopies>,
    sequenced: bool,
    /// How many slots each shard is expected to need.
    expected: usize,
}

fn shard_of(key: Fingerprint) -> usize {
    key.0 as usize % SHARDS
}

impl InMemoryIndex {
    pub fn new(sequenced: bool) -> Self {
        Self { shards: (0..SHARDS).map(|_| Shard::default()).collect(), copies: HashMap::new(), sequenced, expected: 0 }
    }

    /// Gives an estimate of how many keys will be inserted, which saves rehashing each of them several times.
    pub fn expect(&mut self, keys: u64) {
        let mean = keys as f64 / SHARDS as f64;
        self.expected = ((mean + 3.0 * mean.sqrt()) * 1.27) as usize;
    }

    /// How many keys it holds, and in how many bytes.
    pub fn size(&self) -> (u64, u64) {
        let bytes = |shard: &Shard| size_of_val(&shard.slots[..]) + size_of_val(&shard.sequences[..]);
        let of_copies = self.copies.capacity() * size_of::<(Fingerprint, ExtraCopies)>();
        let keys = self.shards.iter().map(|shard| shard.used as u64).sum();
        (keys, (self.shards.iter().map(bytes).sum::<usize>() + of_copies) as u64)
    }

    /// Loads the keys' slots into the CPU cache. No load depends on another, so the cache misses overlap.
    pub fn prefetch(&self, keys: &[Fingerprint]) {
        let touch = |key: &Fingerprint| {
            let shard = &self.shards[shard_of(*key)];
            let near = shard.slots.get(shard.home(*key)..).unwrap_or_default();
            near.iter().step_by(3).take(2).fold(0, |sum, slot| sum ^ slot.key.0)
        };
        std::hint::black_box(keys.iter().map(touch).fold(0, |sum, word| sum ^ word));
    }

    #[inline]
    fn get(&self, key: Fingerprint) -> Option<IndexEntry> {
        let shard = &self.shards[shard_of(key)];
        let sequence = shard.sequence(shard.find(key).ok()?);
        Some(match self.copies.get(&key) {
            Some(ExtraCopies { locations, sequences }) => IndexEntry {
                copies: 1 + locations.len(),
                sequence: sequences.iter().copied().fold(sequence, i128::max),
            },
            None => IndexEntry { copies: 1, sequence },
        })
    }

    /// Removes those of the key's locations that pass `test`, and returns them.
    pub fn remove_where(&mut self, key: Fingerprint, test: impl Fn(RowLocation) -> bool) -> Vec<RowLocation> {
        let mut kept: Vec<_> = std::iter::from_fn(|| self.remove(key)).collect();
        let removed = kept.extract_if(.., |(location, _)| test(*location)).map(|(location, _)| location).collect();
        for (location, sequence) in kept.into_iter().rev() {
            self.insert(key, location, sequence);
        }
        removed
    }

    /// The keys with a location that passes `test`. This scans the whole index, and may return a key twice.
    pub fn keys_where(&self, test: impl Fn(RowLocation) -> bool) -> Vec<Fingerprint> {
        let slots = self.shards.iter().flat_map(|shard| &shard.slots);
        let by_first = slots.filter(|slot| !slot.is_empty() && test(slot.location)).map(|slot| slot.key);
        let by_copy = self.copies.iter().filter(|(_, copies)| copies.locations.iter().any(|location| test(*location)));
        by_first.chain(by_copy.map(|(key, _)| *key)).collect()
    }

    /// Removes the locations that fail `keep`, and frees their memory.
    pub fn retain(&mut self, mut keep: impl FnMut(RowLocation) -> bool) {
        let copies = std::mem::take(&mut self.copies);
        self.expected = 0;
        for nth in 0..SHARDS {
            let old = std::mem::take(&mut self.shards[nth]);
            let kept: Vec<_> =
                old.slots.iter().enumerate().filter(|(_, slot)| !slot.is_empty() && keep(slot.location)).collect();
            // The slots are in the order of their keys, so they would pile up in a table that grew on the way.
            self.shards[nth] = Shard::with_slots(kept.len() * 4 / 3, self.sequenced);
            for (at, slot) in kept {
                self.insert(slot.key, slot.location, old.sequence(at));
            }
        }
        for (key, ExtraCopies { locations, sequences }) in copies {
            for (at, location) in locations.into_iter().enumerate().filter(|(_, location)| keep(*location)) {
                self.insert(key, location, sequences.get(at).copied().unwrap_or_default());
            }
        }
    }

    /// All of a key's locations.
    pub fn locations(&self, key: Fingerprint) -> impl Iterator<Item = RowLocation> {
        let shard = &self.shards[shard_of(key)];
        let copies = self.copies.get(&key).into_iter().flat_map(|copies| &copies.locations);
        shard.find(key).ok().map(|at| shard.slots[at].location).into_iter().chain(copies.copied())
    }

    /// The key's `nth` location.
    pub fn location_mut(&mut self, key: Fingerprint, nth: usize) -> Option<&mut RowLocation> {
        if nth > 0 {
            return self.copies.get_mut(&key)?.locations.get_mut(nth - 1);
        }
        let shard = &mut self.shards[shard_of(key)];
        let at = shard.find(key).ok()?;
        Some(&mut shard.slots[at].location)
    }

    /// Sets the sequence of the key's `nth` location, if the index has sequences.
    pub fn set_sequence(&mut self, key: Fingerprint, nth: usize, sequence: i128) {
        let shard = &mut self.shards[shard_of(key)];
        let stored = match nth {
            _ if !self.sequenced => None,
            0 => shard.find(key).ok().and_then(|at| shard.sequences.get_mut(at)),
            _ => self.copies.get_mut(&key).and_then(|copies| copies.sequences.get_mut(nth - 1)),
        };
        if let Some(stored) = stored {
            *stored = sequence;
        }
    }

    pub fn has_copies(&self, key: Fingerprint) -> bool {
        self.copies.contains_key(&key)
    }

    /// Every location, with its key.
    pub fn into_locations(self) -> impl Iterator<Item = (Fingerprint, RowLocation)> {
        let firsts = self.shards.into_iter().flat_map(|shard| shard.slots).filter(|slot| !slot.is_empty());
        let copies = self
            .copies
            .into_iter()
            .flat_map(|(key, copies)| copies.locations.into_iter().map(move |location| (key, location)));
        firsts.map(|slot| (slot.key, slot.location)).chain(copies)
    }
}

impl RowIndex for InMemoryIndex {
    fn lookup(&self, keys: &[Fingerprint], entries: &mut [Option<IndexEntry>]) {
        debug_assert_eq!(keys.len(), entries.len());
        self.prefetch(keys);
        for (key, entry) in keys.iter().zip(entries) {
            *entry = self.get(*key);
        }
    }

    fn insert(&mut self, key: Fingerprint, location: RowLocation, sequence: i128) {
        let shard = &mut self.shards[shard_of(key)];
        if (shard.used + 1) * 5 > shard.slots.len() * 4 {
            shard.grow(self.sequenced, self.expected);
        }
        match shard.find(key) {
            Ok(_) => {
                let copies = self.copies.entry(key).or_default();
                copies.locations.push(location);
                copies.sequences.extend(self.sequenced.then_some(sequence));
            }
            Err(at) => {
                shard.set(at, Slot { key, location }, sequence);
                shard.used += 1;
            }
        }
    }

    fn replace(&mut self, key: Fingerprint, location: RowLocation, sequence: i128) -> Option<(RowLocation, i128)> {
        let shard = &mut self.shards[shard_of(key)];
        let at = shard.find(key).ok()?;
        let old = (shard.slots[at].location, shard.sequence(at));
        shard.set(at, Slot { key, location }, sequence);
        Some(old)
    }

    fn remove(&mut self, key: Fingerprint) -> Option<(RowLocation, i128)> {
        if let Some(copies) = self.copies.get_mut(&key) {
            let removed = (copies.locations.pop()?, copies.sequences.pop().unwrap_or(0));
            if copies.locations.is_empty() {
                self.copies.remove(&key);
            }
            return Some(removed);
        }
        let shard = &mut self.shards[shard_of(key)];
        let at = shard.find(key).ok()?;
        let removed = (shard.slots[at].location, shard.sequence(at));
        shard.vacate(at);
        Some(removed)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::prelude::*;

    use super::*;

    #[test]
    fn it_agrees_with_a_map_of_vectors() {
        let mut rng = StdRng::seed_from_u64(1);
        // Few shards, so that probes wrap around and clusters form.
        let keys: Vec<_> = (0..3000).map(|_| Fingerprint(rng.random::<u64>() << 8 | 1, rng.random())).collect();
        let (mut index, mut model) = (InMemoryIndex::new(true), BTreeMap::<_, Vec<(RowLocation, i128)>>::new());
        for position in 0..100_000 {
            let key = *keys.choose(&mut rng).unwrap();
            let rows = model.entry(key).or_default();
            if rng.random_bool(0.48) {
                let (location, sequence) = (RowLocation { file: position % 3, position }, rng.random_range(0..99));
                index.insert(key, location, sequence);
                rows.push((location, sequence));
            } else if rng.random_bool(0.1) {
                let expected: Vec<_> = rows.extract_if(.., |row| row.0.file == 0).map(|row| row.0).collect();
                assert!(index.remove_where(key, |location| location.file == 0).iter().rev().eq(&expected));
            } else {
                assert_eq!(index.remove(key), rows.pop());
            }
            let highest = rows.iter().map(|(_, sequence)| *sequence).max();
            let mut entries = [None];
            index.lookup(&[key], &mut entries);
            assert_eq!(entries, [highest.map(|sequence| IndexEntry { copies: rows.len(), sequence })]);
        }
        let in_file = model.iter().filter(|(_, rows)| rows.iter().any(|row| row.0.file == 1)).map(|(key, _)| *key);
        assert!(
            std::collections::BTreeSet::from_iter(index.keys_where(|location| location.file == 1))
                .into_iter()
                .eq(in_file)
        );
        let mut all: Vec<_> = index.into_locations().collect();
        all.sort();
        let mut expected: Vec<_> = model
            .into_iter()
            .flat_map(|(key, rows)| rows.into_iter().map(move |(location, _)| (key, location)))
            .collect();
        expected.sort();
        assert_eq!(all, expected);
    }

    #[test]
    fn an_expected_count_costs_no_more_and_a_wild_one_little() {
        for (expected, most) in [(300_000, 36), (u64::MAX, 40 * 16)] {
            let (mut rng, mut index) = (StdRng::seed_from_u64(3), InMemoryIndex::new(false));
            index.expect(expected);
            for _ in 0..300_000 {
                index.insert(Fingerprint(rng.random::<u64>().max(1), rng.random()), RowLocation::default(), 0);
            }
            assert!(index.size().0 == 300_000 && index.size().1 <= most * 300_000, "{:?}", index.size());
        }
    }

    #[test]
    fn a_row_never_costs_more_than_forty_bytes() {
        let (mut rng, mut index) = (StdRng::seed_from_u64(2), InMemoryIndex::new(false));
        for rows in 1..=600_000 {
            index.insert(Fingerprint(rng.random::<u64>().max(1), rng.random()), RowLocation::default(), 0);
            if rows >= 20_000 && rows % 1000 == 0 {
                let bytes: usize = index.shards.iter().map(|shard| shard.slots.capacity() * size_of::<Slot>()).sum();
                assert!(bytes <= 40 * rows, "{bytes} bytes for {rows} rows");
            }
        }
    }
}
