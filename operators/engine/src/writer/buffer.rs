//! A writer's updates that wait for their cut: in memory up to a budget, and spilled past it.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::row::layout::Layout;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::chunk::{Chunk, ChunkSlice, split};

/// Gives back what was spilled, as often as it is asked.
pub type Spilled<T> = Rc<dyn Fn() -> Result<T>>;

/// Somewhere to put what does not fit in memory. Nothing there need survive a crash.
pub trait Spill {
    fn put(&mut self, bytes: Vec<u8>) -> Result<Spilled<Vec<u8>>>;
}

/// Some updates, in memory or not.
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
    fn new(piece: ChunkSlice, spill: Option<&mut Buffer>) -> Result<Self> {
        let (bytes, count, is_unpartitioned) = (piece.bytes, piece.rows.len(), piece.chunk.keys.is_empty());
        let first_epoch = piece.epochs().first().copied().unwrap_or(i64::MIN);
        let last_epoch = piece.epochs().last().copied().unwrap_or(i64::MIN);
        // Only a spilled piece is asked, so the rest of a long chunk is not scanned for each epoch.
        let retracts = spill.is_some() && piece.diffs().iter().any(|diff| *diff < 0);
        let rows = match spill {
            Some(spill) => BufferedRows::Spilled(spill.spill(&piece.into_chunk())?),
            None => BufferedRows::Memory(piece),
        };
        Ok(Self { rows, first_epoch, last_epoch, bytes, count, retracts, is_unpartitioned })
    }

    fn in_memory(&self) -> usize {
        if matches!(self.rows, BufferedRows::Memory(_)) { self.bytes } else { 0 }
    }

    fn may_retract(&self) -> bool {
        match &self.rows {
            BufferedRows::Memory(piece) => piece.diffs().iter().any(|diff| *diff < 0),
            BufferedRows::Spilled(_) => self.retracts,
        }
    }

    pub fn load(self) -> Result<ChunkSlice> {
        match self.rows {
            BufferedRows::Memory(piece) => Ok(piece),
            BufferedRows::Spilled(load) => load().map(ChunkSlice::from),
        }
    }
}

/// Updates by epoch. Each chunk must be in epoch order.
pub struct Buffer {
    /// By first epoch, and then by arrival.
    held: BTreeMap<(i64, u64), BufferedUpdates>,
    arrivals: u64,
    spill: Box<dyn Spill>,
    pub budget: usize,
    in_memory: usize,
    /// The input frontier, and the bytes held before it.
    closed: (i64, usize),
}

impl Buffer {
    pub fn new(budget: usize, spill: Box<dyn Spill>) -> Self {
        Self { held: BTreeMap::new(), arrivals: 0, spill, budget, in_memory: 0, closed: (i64::MIN, 0) }
    }

    pub fn spill<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<Spilled<T>> {
        let failure = |cause| error!(Storage, "updates cannot be spilled ({cause}); raise `memory_limit`");
        let load = self.spill.put(bincode::serialize(value).map_err(failure)?)?;
        Ok(Rc::new(move || bincode::deserialize(&load()?).map_err(failure)))
    }

    pub fn has_room_for(&self, chunk: &Chunk) -> bool {
        self.in_memory + chunk.bytes() <= self.budget
    }

    pub fn push(&mut self, chunk: Chunk) -> Result<()> {
        self.arrivals += 1;
        let piece = ChunkSlice::from(chunk);
        let spill = self.in_memory + piece.bytes > self.budget;
        self.hold(self.arrivals, piece, spill)
    }

    fn hold(&mut self, arrival: u64, piece: ChunkSlice, spill: bool) -> Result<()> {
        if !piece.rows.is_empty() {
            let held = BufferedUpdates::new(piece, spill.then_some(&mut *self))?;
            self.insert(arrival, held);
        }
        Ok(())
    }

    /// Holds updates again that [`Self::take`] gave.
    pub fn put_back(&mut self, held: BufferedUpdates) {
        self.arrivals += 1;
        self.insert(self.arrivals, held);
    }

    fn insert(&mut self, arrival: u64, held: BufferedUpdates) {
        self.in_memory += held.in_memory();
        self.closed.1 += if held.first_epoch < self.closed.0 { held.bytes } else { 0 };
        self.held.insert((held.first_epoch, arrival), held);
    }

    /// Notes that no update before `frontier` can still arrive.
    pub fn close(&mut self, frontier: i64) {
        if frontier > self.closed.0 {
            let newly = self.held.range((self.closed.0, 0)..(frontier, 0)).map(|(_, held)| held.bytes);
            self.closed = (frontier, self.closed.1 + newly.sum::<usize>());
        }
    }

    /// The bytes of closed epochs, spilled or not.
    pub fn closed_bytes(&self) -> usize {
        self.closed.1
    }

    pub fn first_epoch(&self) -> Option<i64> {
        self.held.keys().next().map(|(epoch, _)| *epoch)
    }

    /// Removes those updates of an open epoch that are in memory, and share their chunk with no other's.
    pub fn take_from_memory(&mut self, epoch: i64) -> Vec<ChunkSlice> {
        let taken = self
            .held
            .extract_if((epoch, 0)..(epoch + 1, 0), |_, held| held.in_memory() > 0 && held.last_epoch == epoch);
        let pieces: Vec<_> = taken.filter_map(|(_, held)| held.load().ok()).collect();
        self.in_memory -= pieces.iter().map(|piece| piece.bytes).sum::<usize>();
        pieces
    }

    /// Removes the chunks that have no owner and begin before `upper`.
    pub fn take_unpartitioned(&mut self, upper: i64) -> Vec<BufferedUpdates> {
        let taken: Vec<_> = self.held.extract_if(..(upper, 0), |_, held| held.is_unpartitioned).collect();
        taken.into_iter().map(|(_, held)| self.release(held)).collect()
    }

    /// Stops counting updates that have been removed.
    fn release(&mut self, held: BufferedUpdates) -> BufferedUpdates {
        self.in_memory -= held.in_memory();
        self.closed.1 -= if held.first_epoch < self.closed.0 { held.bytes } else { 0 };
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
            // A quarter of a budget more may be loaded, so that a chunk of many epochs is not spilled for each.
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

/// One interval's updates, handed out in passes that each fit the budget.
///
/// All updates of a key are in one pass. If they do not fit in one, they are first dealt into shares
/// by fingerprint, and spilled again.
pub struct Passes {
    undealt: VecDeque<BufferedUpdates>,
    shares: Vec<Vec<BufferedUpdates>>,
    pub bytes: usize,
}

/// What [`Passes::step`] did.
pub enum PassStep {
    Routed,
    Pass(Vec<ChunkSlice>),
    Done,
}

impl Passes {
    /// With `inserts_stand_alone`, inserts need not meet unless something is retracted, and keep their order.
    pub fn new(held: Vec<BufferedUpdates>, buffer: &Buffer, inserts_stand_alone: bool) -> Self {
        let bytes = held.iter().map(|held| held.bytes).sum::<usize>();
        let in_order =
            bytes <= buffer.budget || (inserts_stand_alone && !held.iter().any(BufferedUpdates::may_retract));
        let shares = if in_order { 0 } else { (bytes + bytes / 16).div_ceil(buffer.budget) };
        Self { undealt: held.into(), shares: (0..shares).map(|_| Vec::new()).collect(), bytes }
    }

    pub fn has_next(&self) -> bool {
        !self.undealt.is_empty() || !self.shares.is_empty()
    }

    /// `reduce` shrinks a share that gets more than its part of what is dealt.
    pub fn step(
        &mut self,
        buffer: &mut Buffer,
        layout: &Layout,
        reduce: impl Fn(Chunk) -> Result<Option<Chunk>>,
    ) -> Result<PassStep> {
        let (mut pieces, mut bytes) = (Vec::new(), 0);
        while let Some(held) = self.undealt.pop_front_if(|held| bytes == 0 || bytes + held.bytes <= buffer.budget) {
            bytes += held.bytes.max(1);
            pieces.push(held.load()?.recast(layout)?);
        }
        if self.shares.is_empty() {
            return Ok(if pieces.is_empty() { PassStep::Done } else { PassStep::Pass(pieces) });
        }
        if pieces.is_empty() {
            let share = self.shares.pop().unwrap_or_default();
            return share.into_iter().map(BufferedUpdates::load).collect::<Result<_>>().map(PassStep::Pass);
        }
        let count = self.shares.len();
        for routed in split(&pieces, count, |key| key.share(count)) {
            let (share, chunk) = routed?;
            let crowded = chunk.bytes() > (bytes + bytes / 2) / count;
            let chunk = if crowded { reduce(chunk)? } else { Some(chunk) };
            let Some(chunk) = chunk else { continue };
            self.shares[share].push(BufferedUpdates::new(chunk.into(), Some(buffer))?);
        }
        Ok(PassStep::Routed)
    }
}
