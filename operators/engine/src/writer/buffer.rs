//! The buffer of updates that wait for their barrier: in memory up to a budget, and spilled beyond it.

use std::collections::BTreeMap;
use std::rc::Rc;

use differential_deltalake_core::error::{Result, error};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::chunk::{Chunk, ChunkSlice};

/// Loads a spilled value. It can be called any number of times.
pub type Spilled<T> = Rc<dyn Fn() -> Result<T>>;

/// Storage for what does not fit in memory. Nothing in it needs to survive a crash.
pub trait Spill {
    fn put(&mut self, bytes: Vec<u8>) -> Result<Spilled<Vec<u8>>>;
}

/// A slice of updates, in memory or spilled.
#[derive(Clone)]
pub struct BufferedUpdates {
    rows: BufferedRows,
    first_epoch: i64,
    last_epoch: i64,
    pub bytes: usize,
    pub count: usize,
    retracts: bool,
    is_unpartitioned: bool,
}

#[derive(Clone)]
enum BufferedRows {
    Memory(ChunkSlice),
    Spilled(Spilled<Chunk>),
}

impl BufferedUpdates {
    pub(super) fn new(slice: ChunkSlice, spill: Option<&mut Buffer>) -> Result<Self> {
        let (bytes, count, is_unpartitioned) = (slice.bytes, slice.rows.len(), slice.chunk.keys.is_empty());
        let first_epoch = slice.epochs().first().copied().unwrap_or(i64::MIN);
        let last_epoch = slice.epochs().last().copied().unwrap_or(i64::MIN);
        // Computed only for a spilled slice, so that the rest of a long chunk is not scanned again for each epoch.
        let retracts = spill.is_some() && slice.diffs().iter().any(|diff| *diff < 0);
        let rows = match spill {
            Some(spill) => BufferedRows::Spilled(spill.spill(&slice.into_chunk())?),
            None => BufferedRows::Memory(slice),
        };
        Ok(Self { rows, first_epoch, last_epoch, bytes, count, retracts, is_unpartitioned })
    }

    fn in_memory(&self) -> usize {
        if matches!(self.rows, BufferedRows::Memory(_)) { self.bytes } else { 0 }
    }

    pub(super) fn may_retract(&self) -> bool {
        match &self.rows {
            BufferedRows::Memory(slice) => slice.diffs().iter().any(|diff| *diff < 0),
            BufferedRows::Spilled(_) => self.retracts,
        }
    }

    pub fn load(self) -> Result<ChunkSlice> {
        match self.rows {
            BufferedRows::Memory(slice) => Ok(slice),
            BufferedRows::Spilled(load) => load().map(ChunkSlice::from),
        }
    }
}

/// Updates by epoch. Each chunk must be in epoch order.
pub struct Buffer {
    /// Keyed by first epoch, and then by order of arrival.
    held: BTreeMap<(i64, u64), BufferedUpdates>,
    arrivals: u64,
    spill: Box<dyn Spill>,
    pub budget: usize,
    in_memory: usize,
    /// The input frontier.
    frontier: i64,
    /// The bytes of the chunks that begin before `frontier`.
    closed_bytes: usize,
}

impl Buffer {
    pub fn new(budget: usize, spill: Box<dyn Spill>) -> Self {
        Self { held: BTreeMap::new(), arrivals: 0, spill, budget, in_memory: 0, frontier: i64::MIN, closed_bytes: 0 }
    }

    pub fn spill<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<Spilled<T>> {
        let failure = |cause| error!(Storage(cause), "updates cannot be spilled ({cause}); raise `memory_limit`");
        let load = self.spill.put(bincode::serialize(value).map_err(failure)?)?;
        Ok(Rc::new(move || bincode::deserialize(&load()?).map_err(failure)))
    }

    pub fn has_room_for(&self, chunk: &Chunk) -> bool {
        self.in_memory + chunk.bytes() <= self.budget
    }

    pub fn push(&mut self, chunk: Chunk) -> Result<()> {
        self.arrivals += 1;
        let slice = ChunkSlice::from(chunk);
        let spill = self.in_memory + slice.bytes > self.budget;
        self.hold(self.arrivals, slice, spill)
    }

    fn hold(&mut self, arrival: u64, slice: ChunkSlice, spill: bool) -> Result<()> {
        if !slice.rows.is_empty() {
            let held = BufferedUpdates::new(slice, spill.then_some(&mut *self))?;
            self.insert(arrival, held);
        }
        Ok(())
    }

    /// Buffers updates again that [`Self::take`] returned.
    pub fn put_back(&mut self, held: BufferedUpdates) {
        self.arrivals += 1;
        self.insert(self.arrivals, held);
    }

    fn insert(&mut self, arrival: u64, held: BufferedUpdates) {
        self.in_memory += held.in_memory();
        self.closed_bytes += if held.first_epoch < self.frontier { held.bytes } else { 0 };
        self.held.insert((held.first_epoch, arrival), held);
    }

    /// Records that no update before `frontier` can still arrive.
    pub fn close(&mut self, frontier: i64) {
        if frontier > self.frontier {
            let newly = self.held.range((self.frontier, 0)..(frontier, 0)).map(|(_, held)| held.bytes);
            self.closed_bytes += newly.sum::<usize>();
            self.frontier = frontier;
        }
    }

    /// The bytes of closed epochs, spilled or not.
    pub fn closed_bytes(&self) -> usize {
        self.closed_bytes
    }

    pub fn first_epoch(&self) -> Option<i64> {
        self.held.keys().next().map(|(epoch, _)| *epoch)
    }

    /// Removes those updates of an open epoch that are in memory, and whose chunk holds no other epoch.
    pub fn take_from_memory(&mut self, epoch: i64) -> Vec<ChunkSlice> {
        let taken = self
            .held
            .extract_if((epoch, 0)..(epoch + 1, 0), |_, held| held.in_memory() > 0 && held.last_epoch == epoch);
        // Loading cannot fail, because these are in memory.
        let slices: Vec<_> = taken.filter_map(|(_, held)| held.load().ok()).collect();
        self.in_memory -= slices.iter().map(|slice| slice.bytes).sum::<usize>();
        slices
    }

    /// Removes the unpartitioned chunks that begin before `upper`.
    pub fn take_unpartitioned(&mut self, upper: i64) -> Vec<BufferedUpdates> {
        let taken: Vec<_> = self.held.extract_if(..(upper, 0), |_, held| held.is_unpartitioned).collect();
        taken.into_iter().map(|(_, held)| self.release(held)).collect()
    }

    /// Stops counting updates that have been removed.
    fn release(&mut self, held: BufferedUpdates) -> BufferedUpdates {
        self.in_memory -= held.in_memory();
        self.closed_bytes -= if held.first_epoch < self.frontier { held.bytes } else { 0 };
        held
    }

    /// Removes the updates before `upper`.
    pub fn take(&mut self, upper: i64) -> Result<Vec<BufferedUpdates>> {
        let (mut taken, mut loaded) = (Vec::new(), 0);
        while let Some(entry) = self.held.first_entry().filter(|entry| entry.key().0 < upper) {
            let ((_, arrival), held) = entry.remove_entry();
            let held = self.release(held);
            if held.last_epoch < upper {
                taken.push(held);
                continue;
            }
            // Memory may exceed the budget by a quarter, so that a chunk of many epochs is not spilled again for each
            // of them.
            let spilled = held.in_memory() == 0;
            loaded += if spilled { held.bytes } else { 0 };
            let spill = spilled && loaded > held.bytes && self.in_memory + loaded > self.budget + self.budget / 4;
            let (before, rest) = held.load()?.split_at(upper);
            taken.push(BufferedUpdates::new(before, spill.then_some(&mut *self))?);
            self.hold(arrival, rest, spill)?;
        }
        Ok(taken)
    }
}
