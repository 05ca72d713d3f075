//! The format of a run's segments.
//!
//! A run's entries are sorted by fingerprint and divided into segments, each of which is a list of blocks. An entry's
//! *home* block follows from its fingerprint by interpolation, and it lies in the first block from there that had room.
//!
//! A writer's file holds only the fingerprints that the writer owns, so those of a run are not uniform. The run therefore
//! counts its entries in each of some equal ranges, and interpolates within those.

use differential_deltalake_core::row::fingerprint::Fingerprint;
use differential_deltalake_engine::message::{RunId, RunShape};

pub const BLOCK_BYTES: usize = 512;

/// A block ends with the number of its entries, and then its checksum.
const COUNT_AT: usize = BLOCK_BYTES - 5;
const CHECKSUM_AT: usize = BLOCK_BYTES - 4;

const KEY_BYTES: usize = 16;
const NUMBER_BYTES: usize = 5;

/// A segment is encoded in memory, and has at most this many home blocks.
const SEGMENT_BLOCKS: u64 = 1 << 16;

/// How full the blocks are on average, in percent.
const LOAD: u64 = 90;

/// An entry is seldom further than this from its home.
const FEW_BLOCKS: u32 = 2;

/// A run has a range for every thousand entries, up to this many. It has more only to keep each below `RANGE_ENTRIES`.
const RANGES: u64 = 4096;
const RANGE_ENTRIES: u64 = 1 << 18;

/// A fingerprint as a number. The bits that choose its owner come first, so each worker reads one range of a run.
pub fn sort_key(key: Fingerprint) -> u128 {
    u128::from(key.1) << 64 | u128::from(key.0)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub key: u128,
    /// The row's number among the rows of the run's files.
    pub number: u64,
    pub sequence: i128,
}

fn entry_bytes(shape: &RunShape) -> usize {
    KEY_BYTES + NUMBER_BYTES + shape.sequence_bytes
}

fn capacity(shape: &RunShape) -> usize {
    COUNT_AT / entry_bytes(shape)
}

/// The shape of a run for this many entries, before they have been counted and any block has overflowed.
pub fn shape_for(entries: u64, sequence_bytes: usize) -> RunShape {
    let shape = RunShape { sequence_bytes, ..RunShape::default() };
    let blocks = (entries * 100).div_ceil(capacity(&shape) as u64 * LOAD).max(1);
    let segments = blocks.div_ceil(SEGMENT_BLOCKS);
    let home_blocks = blocks.div_ceil(segments) as u32;
    let ranges = (entries / 1000).clamp(1, RANGES).max(entries / RANGE_ENTRIES) as usize;
    RunShape { segments: vec![home_blocks; segments as usize], home_blocks, ranks: vec![0; ranges + 1], ..shape }
}

/// Whether [`home`] and [`Block`] can work with a shape that was read from the store.
pub fn is_valid(shape: &RunShape) -> bool {
    [0, 8, 16].contains(&shape.sequence_bytes)
        && shape.home_blocks > 0
        && shape.ranks.len() > 1
        && shape.ranks.is_sorted()
        && shape.ranks.last() <= Some(&(1 << (8 * NUMBER_BYTES)))
        && shape.segments.iter().min().is_some_and(|blocks| *blocks >= shape.home_blocks)
}

/// A key's range, and how far into that it lies, as a fraction of 2^64.
#[inline]
fn range_of(shape: &RunShape, key: u128) -> (usize, u64) {
    let scaled = (key >> 64) * (shape.ranks.len() - 1) as u128;
    ((scaled >> 64) as usize, scaled as u64)
}

/// A key's segment, and its home block there. `None` if the run has no entry in the key's range.
#[inline]
pub fn home(shape: &RunShape, key: u128) -> Option<(usize, u32)> {
    let (range, fraction) = range_of(shape, key);
    let (first, count) = (shape.ranks[range], shape.ranks[range + 1] - shape.ranks[range]);
    let rank = first + ((u128::from(fraction) * u128::from(count)) >> 64) as u64;
    let home_blocks = u64::from(shape.home_blocks);
    let block = (rank * 100 / (capacity(shape) as u64 * LOAD)).min(home_blocks * shape.segments.len() as u64 - 1);
    (count > 0).then_some(((block / home_blocks) as usize, (block % home_blocks) as u32))
}

/// Where a block belongs. Its checksum depends on this, so a block in the wrong place counts as damaged.
#[derive(Clone, Copy)]
pub struct BlockAddress {
    pub run: RunId,
    pub segment: usize,
    pub block: u32,
}

impl BlockAddress {
    fn checksum(self, block: &[u8]) -> [u8; 4] {
        let place = (self.run as u32).wrapping_add((self.segment as u32) << 20).wrapping_add(self.block);
        let mut hasher = crc32fast::Hasher::new_with_initial(place);
        hasher.update(&block[..CHECKSUM_AT]);
        hasher.finalize().to_le_bytes()
    }
}

/// A block that matches its checksum.
#[derive(Clone, Copy)]
pub struct Block<'a> {
    entries: &'a [u8],
    shape: &'a RunShape,
}

impl<'a> Block<'a> {
    /// `None` if the block is damaged.
    pub fn read(bytes: &'a [u8], address: BlockAddress, shape: &'a RunShape) -> Option<Self> {
        let is_intact = bytes.len() == BLOCK_BYTES && bytes[CHECKSUM_AT..] == address.checksum(bytes);
        let entries =
            is_intact.then(|| bytes[..COUNT_AT].get(..usize::from(bytes[COUNT_AT]) * entry_bytes(shape)))??;
        Some(Self { entries, shape })
    }

    fn encoded(self) -> std::slice::ChunksExact<'a, u8> {
        self.entries.chunks_exact(entry_bytes(self.shape))
    }

    pub fn entries(self) -> impl Iterator<Item = Entry> {
        self.encoded().map(decode)
    }

    pub fn entries_of(self, key: u128) -> impl Iterator<Item = Entry> {
        self.encoded().filter(move |entry| key_of(entry) == key).map(decode)
    }

    /// The last key, if the block is full. Entries from that key on may have overflowed into the next block.
    pub fn overflows_from(self) -> Option<u128> {
        self.encoded().nth(capacity(self.shape) - 1).map(key_of)
    }
}

#[inline]
fn key_of(entry: &[u8]) -> u128 {
    u128::from_le_bytes(*entry.first_chunk().expect("an entry begins with its key"))
}

#[inline]
fn decode(entry: &[u8]) -> Entry {
    let (number, sequence) = entry[KEY_BYTES..].split_at(NUMBER_BYTES);
    let mut padded = [0; 8];
    padded[..NUMBER_BYTES].copy_from_slice(number);
    let sequence = match (sequence.try_into().map(i128::from_le_bytes), sequence.try_into().map(i64::from_le_bytes)) {
        (Ok(wide), _) => wide,
        (_, Ok(narrow)) => narrow.into(),
        _ => 0,
    };
    Entry { key: key_of(entry), number: u64::from_le_bytes(padded), sequence }
}

/// Encodes the segments of a run from its entries, which must come in order.
pub struct SegmentEncoder {
    run: RunId,
    pub shape: RunShape,
    /// The entries of the open range, whose homes depend on how many they are.
    waiting: Vec<Entry>,
    range: usize,
    /// The finished segments with their numbers, for the caller to take.
    pub finished: Vec<(usize, Vec<u8>)>,
    segment: usize,
    bytes: Vec<u8>,
    /// The block that got the last entry.
    block: usize,
}

impl SegmentEncoder {
    pub fn new(run: RunId, shape: RunShape) -> Self {
        let (waiting, finished, bytes) = Default::default();
        Self { run, shape, waiting, range: 0, finished, segment: 0, bytes, block: 0 }
    }

    #[inline]
    pub fn push(&mut self, entry: Entry) {
        while self.range < range_of(&self.shape, entry.key).0 {
            self.finish_range();
        }
        self.waiting.push(entry);
    }

    /// Finishes all segments, and returns the number of entries.
    pub fn finish(&mut self) -> u64 {
        while self.range + 1 < self.shape.ranks.len() {
            self.finish_range();
        }
        while self.segment < self.shape.segments.len() {
            self.finish_segment();
        }
        self.shape.ranks[self.range]
    }

    fn finish_range(&mut self) {
        let mut entries = std::mem::take(&mut self.waiting);
        self.shape.ranks[self.range + 1] = self.shape.ranks[self.range] + entries.len() as u64;
        for entry in entries.drain(..) {
            self.place(entry);
        }
        (self.waiting, self.range) = (entries, self.range + 1);
    }

    #[inline]
    fn place(&mut self, entry: Entry) {
        let (segment, home) = home(&self.shape, entry.key).expect("its range counts the entry");
        while self.segment < segment {
            self.finish_segment();
        }
        self.block = self.block.max(home as usize);
        if self
            .bytes
            .get(self.block * BLOCK_BYTES + COUNT_AT)
            .is_some_and(|count| usize::from(*count) == capacity(&self.shape))
        {
            self.block += 1;
        }
        self.grow_to(self.block + 1);
        let (block, width) = (&mut self.bytes[self.block * BLOCK_BYTES..][..BLOCK_BYTES], entry_bytes(&self.shape));
        let at = usize::from(block[COUNT_AT]) * width;
        block[COUNT_AT] += 1;
        let (key, rest) = block[at..at + width].split_at_mut(KEY_BYTES);
        let (number, sequence) = rest.split_at_mut(NUMBER_BYTES);
        key.copy_from_slice(&entry.key.to_le_bytes());
        number.copy_from_slice(&entry.number.to_le_bytes()[..NUMBER_BYTES]);
        if !sequence.is_empty() {
            // A missing sequence is the lowest `i128`, and stays the lowest in fewer bytes.
            let lowest = i128::MIN >> (128 - 8 * sequence.len());
            sequence.copy_from_slice(&entry.sequence.max(lowest).to_le_bytes()[..self.shape.sequence_bytes]);
        }
    }

    #[inline]
    fn grow_to(&mut self, blocks: usize) {
        if self.bytes.len() < blocks * BLOCK_BYTES {
            self.bytes.reserve(
                (self.shape.home_blocks as usize + 16).saturating_sub(self.bytes.len() / BLOCK_BYTES) * BLOCK_BYTES,
            );
            self.bytes.resize(blocks * BLOCK_BYTES, 0);
        }
    }

    fn finish_segment(&mut self) {
        let segment = self.segment;
        self.grow_to(self.shape.home_blocks as usize);
        let mut bytes = std::mem::take(&mut self.bytes);
        for (bytes, block) in bytes.chunks_exact_mut(BLOCK_BYTES).zip(0..) {
            let checksum = BlockAddress { run: self.run, segment, block }.checksum(bytes);
            bytes[CHECKSUM_AT..].copy_from_slice(&checksum);
        }
        self.shape.segments[segment] = (bytes.len() / BLOCK_BYTES) as u32;
        (self.segment, self.block) = (segment + 1, 0);
        self.finished.push((segment, bytes));
    }
}

/// The blocks of one segment, for a search.
pub trait Blocks {
    type Error;

    fn count(&self) -> u32;
    fn get(&mut self, block: u32) -> Result<Block<'_>, Self::Error>;
}

/// Delivers the entries of `key`, whose home block is `home`.
pub fn search<B: Blocks>(blocks: &mut B, home: u32, key: u128, found: &mut impl FnMut(Entry)) -> Result<(), B::Error> {
    let (mut at, count) = (home, blocks.count());
    while at < count {
        let block = blocks.get(at)?;
        block.entries_of(key).for_each(&mut *found);
        at = match block.overflows_from() {
            Some(last) if last < key && at >= home + FEW_BLOCKS => skip_lower_keys(blocks, at, key)?,
            Some(last) if last <= key => at + 1,
            _ => break,
        };
    }
    Ok(())
}

/// The first block after `low` that is not full of lower keys. The copies of one row can push the entries after them
/// along by many blocks, so the steps double, and a binary search follows.
fn skip_lower_keys<B: Blocks>(blocks: &mut B, mut low: u32, key: u128) -> Result<u32, B::Error> {
    let (mut high, mut step) = (blocks.count(), 1u32);
    while low + 1 < high {
        let probe = low + step.min((high - low) / 2);
        if blocks.get(probe)?.overflows_from().is_some_and(|last| last < key) {
            (low, step) = (probe, step.saturating_mul(2));
        } else {
            high = probe;
        }
    }
    Ok(high)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::prelude::*;

    use super::*;

    struct InMemory<'a>(&'a [u8], usize, &'a RunShape, usize);

    impl Blocks for InMemory<'_> {
        type Error = ();

        fn count(&self) -> u32 {
            self.2.segments[self.1]
        }

        fn get(&mut self, block: u32) -> Result<Block<'_>, ()> {
            self.3 += 1;
            let address = BlockAddress { run: 7, segment: self.1, block };
            Block::read(&self.0[block as usize * BLOCK_BYTES..][..BLOCK_BYTES], address, self.2).ok_or(())
        }
    }

    fn encode(entries: &[Entry], shape: RunShape) -> (Vec<Vec<u8>>, RunShape) {
        let mut encoder = SegmentEncoder::new(7, shape);
        entries.iter().for_each(|entry| encoder.push(*entry));
        assert_eq!(encoder.finish(), entries.len() as u64);
        (encoder.finished.into_iter().map(|(_, bytes)| bytes).collect(), encoder.shape)
    }

    #[test]
    fn a_search_agrees_with_a_map_in_few_reads_however_many_copies_a_key_has() {
        for seed in 0..60 {
            let (mut rng, mut model) = (StdRng::seed_from_u64(seed), BTreeMap::<u128, Vec<Entry>>::new());
            let sequence_bytes = [0, 8, 16][seed as usize % 3];
            for key in [0, u128::MAX].into_iter().chain((0..seed * 40).map(|_| rng.random())).collect::<Vec<_>>() {
                let copies = if rng.random_bool(0.002) { 3000 } else { rng.random_range(0..3) };
                let sequence = if sequence_bytes == 0 { 0 } else { rng.random::<i128>() >> (128 - 8 * sequence_bytes) };
                model.insert(key, (0..copies).map(|nth| Entry { key, number: (1 << 39) + nth, sequence }).collect());
            }
            let entries: Vec<_> = model.values().flatten().copied().collect();
            let mut shape = shape_for(entries.len() as u64 / (1 + seed % 4), sequence_bytes);
            shape.segments = vec![shape.home_blocks; 1 + seed as usize % 4];
            let (segments, shape) = encode(&entries, shape);
            for (key, expected) in model {
                let ((segment, home), mut found) = (home(&shape, key).unwrap_or_default(), Vec::new());
                let mut blocks = InMemory(&segments[segment], segment, &shape, 0);
                search(&mut blocks, home, key, &mut |entry| found.push(entry)).unwrap();
                assert_eq!(found, expected, "seed {seed}");
                assert!(blocks.3 <= 28 + found.len() / capacity(&shape), "{} reads", blocks.3);
            }
        }
    }

    #[test]
    fn the_keys_of_only_some_workers_take_as_little_room_and_as_few_reads() {
        for (workers, owners) in [(2, &[0][..]), (2, &[1]), (3, &[0, 0, 0, 1, 2]), (7, &[1, 5])] {
            let mut rng = StdRng::seed_from_u64(0);
            let (mut entries, keys) = (Vec::new(), std::iter::repeat_with(|| Fingerprint(rng.random(), rng.random())));
            for (key, owner) in keys.zip(owners.iter().cycle()).take(200_000 * workers) {
                let entry = Entry { key: sort_key(key), number: 0, sequence: 0 };
                entries.extend((key.owner(workers) == *owner).then_some(entry));
            }
            entries.sort();
            let (segments, shape) = encode(&entries, shape_for(entries.len() as u64, 0));
            assert!(segments.concat().len() < 24 * entries.len(), "{owners:?}");
            let mut blocks = InMemory(&segments[0], 0, &shape, 0);
            for entry in entries.iter().step_by(100) {
                search(&mut blocks, home(&shape, entry.key).unwrap().1, entry.key, &mut |_| {}).unwrap();
            }
            assert!(blocks.3 < 2 * entries.len() / 100, "{owners:?}: {} reads", blocks.3);
        }
    }

    #[test]
    fn an_entry_takes_under_24_bytes_and_any_flipped_bit_is_noticed() {
        let mut rng = StdRng::seed_from_u64(0);
        let mut entries: Vec<_> = (0..100_000).map(|number| Entry { key: rng.random(), number, sequence: 0 }).collect();
        entries.sort();
        let (segments, shape) = encode(&entries, shape_for(100_000, 0));
        assert!(segments.concat().len() < 24 * 100_000);
        let address = BlockAddress { run: 7, segment: 0, block: 0 };
        assert!(Block::read(&segments[0][BLOCK_BYTES..][..BLOCK_BYTES], address, &shape).is_none());
        for bit in 0..8 * BLOCK_BYTES {
            let mut block = segments[0][..BLOCK_BYTES].to_vec();
            block[bit / 8] ^= 1 << (bit % 8);
            assert!(Block::read(&block, address, &shape).is_none());
        }
    }
}
