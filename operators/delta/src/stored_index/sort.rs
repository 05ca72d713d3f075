//! Sorts the entries of a run. If they do not fit in memory, it sorts parts of them, spills those, and merges them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::collections::binary_heap::PeekMut;

use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::fingerprint::Fingerprint;
use differential_deltalake_engine::message::ScannedRows;
use differential_deltalake_engine::writer::buffer::{Spill, Spilled};

use super::segment::{Entry, sort_key};
use crate::spill::TemporaryFiles;

/// A spilled part is read back this many entries at a time.
const SPILLED_ENTRIES: usize = 1 << 14;

/// Entries are first divided into this many ranges, each of which is then sorted within the CPU's cache.
const RANGES: usize = 1 << 11;

/// A key, and its row's number or else an index into a list of numbers and sequences.
type ShortEntry = (Fingerprint, u64);

pub struct EntrySorter {
    part_entries: usize,
    unsorted: Vec<ShortEntry>,
    /// The numbers and sequences that `unsorted` refers to, if the stream has a sequence.
    sequenced: Vec<(u64, i128)>,
    sorted: Vec<ShortEntry>,
    spill: TemporaryFiles,
    parts: Vec<SpilledPart>,
}

struct SpilledPart {
    pieces: std::vec::IntoIter<Spilled<Vec<u8>>>,
    has_sequences: bool,
    /// The piece that is being read, and how far.
    bytes: Vec<u8>,
    at: usize,
}

impl SpilledPart {
    #[inline]
    fn next(&mut self) -> Result<Option<Entry>> {
        if self.at == self.bytes.len() {
            let Some(load) = self.pieces.next() else { return Ok(None) };
            (self.bytes, self.at) = (load()?, 0);
        }
        let (key, number) = (u128::from_le_bytes(self.take()), u64::from_le_bytes(self.take()));
        Ok(Some(Entry { key, number, sequence: if self.has_sequences { i128::from_le_bytes(self.take()) } else { 0 } }))
    }

    fn take<const N: usize>(&mut self) -> [u8; N] {
        self.at += N;
        *self.bytes[self.at - N..].first_chunk().expect("a piece holds whole entries")
    }
}

impl EntrySorter {
    /// For this many `entries`, in equal parts of about `at_once`.
    pub fn new(entries: u64, at_once: u64) -> Self {
        let part_entries = entries.div_ceil(((entries + at_once / 2) / at_once).max(1)).max(1) as usize;
        let (sequenced, sorted, spill, parts) = Default::default();
        Self { part_entries, unsorted: Vec::with_capacity(part_entries), sequenced, sorted, spill, parts }
    }

    /// Adds rows of a file whose first row has the number `first`.
    pub fn push(&mut self, rows: &ScannedRows, first: u64) -> Result<()> {
        for (row, (key, position)) in rows.keys.iter().zip(&rows.positions).enumerate() {
            if self.unsorted.len() == self.part_entries {
                self.spill_part()?;
            }
            let number = first + u64::from(*position);
            if let Some(sequence) = rows.sequences.get(row) {
                self.unsorted.push((*key, self.sequenced.len() as u64));
                self.sequenced.push((number, *sequence));
            } else {
                self.unsorted.push((*key, number));
            }
        }
        Ok(())
    }

    fn entry(&self, (key, nth): ShortEntry) -> Entry {
        let (number, sequence) = self.sequenced.get(nth as usize).copied().unwrap_or((nth, 0));
        Entry { key: sort_key(key), number, sequence }
    }

    fn spill_part(&mut self) -> Result<()> {
        sort(&mut self.unsorted, &mut self.sorted);
        let (mut pieces, has_sequences) = (Vec::new(), !self.sequenced.is_empty());
        for entries in self.unsorted.chunks(SPILLED_ENTRIES) {
            let mut bytes = Vec::with_capacity(entries.len() * size_of::<Entry>());
            for Entry { key, number, sequence } in entries.iter().map(|entry| self.entry(*entry)) {
                bytes.extend_from_slice(&key.to_le_bytes());
                bytes.extend_from_slice(&number.to_le_bytes());
                if has_sequences {
                    bytes.extend_from_slice(&sequence.to_le_bytes());
                }
            }
            pieces.push(self.spill.put(bytes)?);
        }
        self.parts.push(SpilledPart { pieces: pieces.into_iter(), has_sequences, bytes: Vec::new(), at: 0 });
        self.unsorted.clear();
        self.sequenced.clear();
        Ok(())
    }

    /// Delivers all entries in the order of their keys.
    pub fn finish(mut self, deliver: impl FnMut(Entry) -> Result<()>) -> Result<()> {
        if self.parts.is_empty() {
            sort(&mut self.unsorted, &mut self.sorted);
            self.sorted = Vec::new();
            return self.unsorted.iter().map(|entry| self.entry(*entry)).try_for_each(deliver);
        }
        self.spill_part()?;
        let mut parts = std::mem::take(&mut self.parts);
        drop(self);
        merge(&mut parts, SpilledPart::next, deliver)
    }
}

/// Merges inputs, each of which gives its entries in the order of their keys.
pub fn merge<I, E>(
    inputs: &mut [I],
    mut next: impl FnMut(&mut I) -> Result<Option<Entry>, E>,
    mut deliver: impl FnMut(Entry) -> Result<(), E>,
) -> Result<(), E> {
    let mut entries = inputs.iter_mut().map(&mut next).collect::<Result<Vec<_>, E>>()?;
    let heads = entries.iter().enumerate().filter_map(|(nth, entry)| Some(Reverse((entry.as_ref()?.key, nth))));
    let mut heads: BinaryHeap<_> = heads.collect();
    while let Some(mut head) = heads.peek_mut() {
        let Reverse((_, nth)) = *head;
        let following = next(&mut inputs[nth])?;
        std::mem::replace(&mut entries[nth], following).map(&mut deliver).transpose()?;
        match following {
            Some(entry) => *head = Reverse((entry.key, nth)),
            None => _ = PeekMut::pop(head),
        }
    }
    Ok(())
}

/// Sorts by key, with two passes of a radix sort that leave few entries in each range.
fn sort(entries: &mut [ShortEntry], scratch: &mut Vec<ShortEntry>) {
    let sort_few = |few: &mut [ShortEntry]| few.sort_unstable_by_key(|(key, _)| sort_key(*key));
    scratch.resize(entries.len(), ShortEntry::default());
    for range in distribute(entries, scratch) {
        let entries = &mut entries[range.clone()];
        if range.len() < RANGES / 16 {
            entries.copy_from_slice(&scratch[range]);
            sort_few(entries);
        } else {
            distribute(&scratch[range], entries).for_each(|few| sort_few(&mut entries[few]));
        }
    }
}

/// Copies entries into equal ranges of the keys that they have, and returns the places of those that are not empty.
fn distribute(from: &[ShortEntry], to: &mut [ShortEntry]) -> impl Iterator<Item = std::ops::Range<usize>> + use<> {
    let high_bits = |(key, _): &ShortEntry| (sort_key(*key) >> 64) as u64;
    let (least, most) = from.iter().map(high_bits).fold((u64::MAX, 0), |(a, b), bits| (a.min(bits), b.max(bits)));
    let shift = (u64::BITS - most.saturating_sub(least).leading_zeros()).saturating_sub(RANGES.ilog2());
    let range_of = |entry: &ShortEntry| ((high_bits(entry) - least) >> shift) as usize % RANGES;
    let mut ends = [0; RANGES];
    for entry in from {
        ends[range_of(entry)] += 1;
    }
    let mut total = 0;
    for end in &mut ends {
        total += std::mem::replace(end, total);
    }
    for entry in from {
        let end = &mut ends[range_of(entry)];
        to[*end] = *entry;
        *end += 1;
    }
    ends.into_iter().scan(0, |start, end| Some(std::mem::replace(start, end)..end)).filter(|range| !range.is_empty())
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn entries_come_out_in_order_whatever_the_parts_and_the_spread_of_the_keys() {
        for seed in 0..24 {
            let mut rng = StdRng::seed_from_u64(seed);
            let (count, at_once) = (rng.random_range(0..50_000), [7, 20_000, 1 << 20][seed as usize % 3]);
            let (count, spread) = (if at_once == 7 { count / 100 } else { count }, rng.random_range(0..64));
            let rows = ScannedRows {
                keys: (0..count).map(|_| Fingerprint(rng.random_range(1..4), rng.random::<u64>() >> spread)).collect(),
                positions: (0..count).collect(),
                sequences: (0..count).filter(|_| seed % 2 == 0).map(|_| rng.random()).collect(),
                ..ScannedRows::default()
            };
            let (mut sorter, mut sorted) = (EntrySorter::new(count.into(), at_once), Vec::new());
            sorter.push(&rows, 5).unwrap();
            let deliver = |entry| {
                sorted.push(entry);
                Ok(())
            };
            sorter.finish(deliver).unwrap();
            assert!(sorted.is_sorted_by_key(|entry| entry.key), "seed {seed}");
            sorted.sort_by_key(|entry| entry.number);
            let expected = rows.keys.iter().enumerate().map(|(row, key)| Entry {
                key: sort_key(*key),
                number: 5 + row as u64,
                sequence: rows.sequences.get(row).copied().unwrap_or_default(),
            });
            assert!(sorted.into_iter().eq(expected), "seed {seed}");
        }
    }
}
