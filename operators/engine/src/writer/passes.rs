//! Divides an interval's updates into passes that each fit in memory.

use std::collections::VecDeque;

use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::fingerprint::Fingerprint;
use differential_deltalake_core::row::layout::Layout;
use hashbrown::HashSet;

use super::buffer::{Buffer, BufferedUpdates};
use crate::chunk::{Chunk, ChunkSlice, keys, split};

/// The keys of an interval with up to this many shares are compared in memory. They take an eighth of their updates.
const MAX_COMPARED_SHARES: usize = 8;

/// The low bits of a key's hash, which hold the number of its batch while the keys are compared.
const BATCH_BITS: u32 = 8;

/// One interval's updates, handed out in passes that each fit the budget.
///
/// All updates of a key are in one pass. The updates are read in batches, in their order. A key that only one batch has
/// stays in it. The other keys' updates are split into shares by fingerprint and spilled again, and the shares go last.
pub struct Passes {
    batches: VecDeque<Vec<BufferedUpdates>>,
    /// The hashes of the keys that several batches have. `None` stands for all keys.
    repeated: Option<HashSet<u64>>,
    shares: Vec<Vec<BufferedUpdates>>,
    pub bytes: usize,
}

/// What [`Passes::step`] did.
pub enum PassStep {
    /// It split some updates into shares, and has no pass yet.
    Split,
    Pass(Vec<ChunkSlice>),
    Done,
}

fn hash(key: Fingerprint) -> u64 {
    key.0 >> BATCH_BITS
}

/// The hashes of the keys that are in more than one batch.
fn repeated_keys(batches: &VecDeque<Vec<BufferedUpdates>>) -> Result<HashSet<u64>> {
    let mut all = Vec::with_capacity(batches.iter().flatten().map(|held| held.count).sum());
    for (batch, nth) in batches.iter().zip(0..) {
        for held in batch {
            all.extend(keys(&[held.clone().load()?]).map(|key| hash(*key) << BATCH_BITS | nth));
        }
    }
    all.sort_unstable();
    let pairs = all.windows(2).filter(|pair| pair[0] != pair[1] && pair[0] >> BATCH_BITS == pair[1] >> BATCH_BITS);
    Ok(pairs.map(|pair| pair[0] >> BATCH_BITS).collect())
}

impl Passes {
    /// With `inserts_stand_alone`, updates that hold no retraction are never split by key, and keep their order.
    pub fn new(held: Vec<BufferedUpdates>, buffer: &Buffer, inserts_stand_alone: bool) -> Result<Self> {
        let bytes = held.iter().map(|held| held.bytes).sum::<usize>();
        let in_order =
            bytes <= buffer.budget || (inserts_stand_alone && !held.iter().any(BufferedUpdates::may_retract));
        let (mut batches, mut last_bytes) = (VecDeque::<Vec<_>>::new(), 0);
        for held in held {
            last_bytes += held.bytes;
            match batches.back_mut() {
                Some(last) if last_bytes <= buffer.budget => last.push(held),
                _ => {
                    last_bytes = held.bytes;
                    batches.push_back(vec![held]);
                }
            }
        }
        let shares = (bytes + bytes / 16).div_ceil(buffer.budget);
        let repeated = match in_order {
            true => Some(HashSet::new()),
            false => (shares <= MAX_COMPARED_SHARES).then(|| repeated_keys(&batches)).transpose()?,
        };
        let shares = if repeated.as_ref().is_some_and(HashSet::is_empty) { 0 } else { shares };
        Ok(Self { batches, repeated, shares: vec![Vec::new(); shares], bytes })
    }

    pub fn has_next(&self) -> bool {
        !self.batches.is_empty() || !self.shares.is_empty()
    }

    /// Splits some updates, or returns the next pass. `reduce` shrinks a share that gets far more than an even part of
    /// them.
    pub fn step(
        &mut self,
        buffer: &mut Buffer,
        layout: &Layout,
        reduce: impl Fn(Chunk) -> Result<Option<Chunk>>,
    ) -> Result<PassStep> {
        let Some(batch) = self.batches.pop_front() else {
            let Some(share) = self.shares.pop() else { return Ok(PassStep::Done) };
            return share.into_iter().map(BufferedUpdates::load).collect::<Result<_>>().map(PassStep::Pass);
        };
        let bytes = batch.iter().map(|held| held.bytes).sum::<usize>();
        let slices = batch.into_iter().map(|held| held.load()?.recast(layout)).collect::<Result<Vec<_>>>()?;
        let count = self.shares.len();
        if count == 0 {
            return Ok(PassStep::Pass(slices));
        }
        let is_repeated = |key| self.repeated.as_ref().is_none_or(|repeated| repeated.contains(&hash(key)));
        for routed in split(&slices, count + 1, |key| if is_repeated(key) { key.share(count) } else { count }) {
            let (share, chunk) = routed?;
            // The updates that stay come last.
            if share == count {
                return Ok(PassStep::Pass(vec![chunk.into()]));
            }
            let is_skewed = chunk.bytes() > (bytes + bytes / 2) / count;
            let chunk = if is_skewed { reduce(chunk)? } else { Some(chunk) };
            let Some(chunk) = chunk else { continue };
            self.shares[share].push(BufferedUpdates::new(chunk.into(), Some(buffer))?);
        }
        Ok(PassStep::Split)
    }
}
