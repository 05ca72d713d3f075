//! Divides an interval's updates into passes that each fit in memory.

use std::collections::VecDeque;

use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::layout::Layout;

use super::buffer::{Buffer, BufferedUpdates};
use crate::chunk::{Chunk, ChunkSlice, split};

/// One interval's updates, handed out in passes that each fit the budget.
///
/// All updates of a key are in one pass. If the interval does not fit in one pass, its updates are first split into
/// shares by fingerprint, and spilled again.
pub struct Passes {
    unsplit: VecDeque<BufferedUpdates>,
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

impl Passes {
    /// With `inserts_stand_alone`, updates that hold no retraction are never split by key, and keep their order.
    pub fn new(held: Vec<BufferedUpdates>, buffer: &Buffer, inserts_stand_alone: bool) -> Self {
        let bytes = held.iter().map(|held| held.bytes).sum::<usize>();
        let in_order =
            bytes <= buffer.budget || (inserts_stand_alone && !held.iter().any(BufferedUpdates::may_retract));
        let shares = if in_order { 0 } else { (bytes + bytes / 16).div_ceil(buffer.budget) };
        Self { unsplit: held.into(), shares: (0..shares).map(|_| Vec::new()).collect(), bytes }
    }

    pub fn has_next(&self) -> bool {
        !self.unsplit.is_empty() || !self.shares.is_empty()
    }

    /// Splits some updates, or returns the next pass. `reduce` shrinks a share that gets far more than an even part of
    /// them.
    pub fn step(
        &mut self,
        buffer: &mut Buffer,
        layout: &Layout,
        reduce: impl Fn(Chunk) -> Result<Option<Chunk>>,
    ) -> Result<PassStep> {
        let (mut slices, mut bytes) = (Vec::new(), 0);
        while let Some(held) = self.unsplit.pop_front_if(|held| bytes == 0 || bytes + held.bytes <= buffer.budget) {
            bytes += held.bytes.max(1);
            slices.push(held.load()?.recast(layout)?);
        }
        if self.shares.is_empty() {
            return Ok(if slices.is_empty() { PassStep::Done } else { PassStep::Pass(slices) });
        }
        if slices.is_empty() {
            let share = self.shares.pop().unwrap_or_default();
            return share.into_iter().map(BufferedUpdates::load).collect::<Result<_>>().map(PassStep::Pass);
        }
        let count = self.shares.len();
        for routed in split(&slices, count, |key| key.share(count)) {
            let (share, chunk) = routed?;
            let is_skewed = chunk.bytes() > (bytes + bytes / 2) / count;
            let chunk = if is_skewed { reduce(chunk)? } else { Some(chunk) };
            let Some(chunk) = chunk else { continue };
            self.shares[share].push(BufferedUpdates::new(chunk.into(), Some(buffer))?);
        }
        Ok(PassStep::Split)
    }
}
