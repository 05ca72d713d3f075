//! The reshuffle. Append mode skips the hash exchange, so if an epoch holds a retraction after all, the writers send
//! its unpartitioned rows to their owners before they apply its barrier. Inserts and retractions then meet.
//!
//! A writer whose frontier has passed a barrier knows all of its epochs with retractions, so either every writer
//! reshuffles or none does.

use std::collections::{BTreeMap, BTreeSet};

use differential_deltalake_core::error::Result;

use super::buffer::BufferedUpdates;
use super::{Writer, WriterEffect};
use crate::message::{Reshuffle, ToWriter};

#[derive(Default)]
pub struct Reshuffler {
    /// The epochs with retractions, in barriers that have not been begun.
    pub epochs_with_retractions: BTreeSet<i64>,
    /// During a reshuffle, the rows that this writer has yet to send. The last element is sent first.
    outgoing: Option<Vec<BufferedUpdates>>,
    /// How many chunks their owners have yet to acknowledge. This is limited, because the control channel is unbounded.
    in_flight: usize,
    /// For the upper of a barrier, how many writers have sent all their rows.
    ended: BTreeMap<i64, usize>,
}

/// What a step of a reshuffle achieved.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReshuffleProgress {
    Done,
    Advanced,
    Waiting,
}

impl Writer {
    /// Does one bounded step of the reshuffle for the barrier that ends at `upper`, if that needs one.
    pub(super) fn reshuffle_step(&mut self, upper: i64) -> Result<ReshuffleProgress> {
        let (Reshuffler { epochs_with_retractions, outgoing, in_flight, ended }, config) =
            (&mut self.reshuffler, &self.config);
        let mut send = |to, message| self.effects.push(WriterEffect::ToWriter(to, ToWriter::Reshuffle(message)));
        if epochs_with_retractions.first().is_none_or(|epoch| *epoch >= upper) {
            return Ok(ReshuffleProgress::Done);
        } else if ended.get(&upper) == Some(&config.workers) {
            (*epochs_with_retractions, *outgoing) = (epochs_with_retractions.split_off(&upper), None);
            ended.remove(&upper);
            return Ok(ReshuffleProgress::Done);
        }
        let held = match outgoing {
            Some(held) if held.is_empty() || *in_flight > config.workers => return Ok(ReshuffleProgress::Waiting),
            Some(held) => held,
            None => outgoing.insert(self.buffer.take_unpartitioned(upper).into_iter().rev().collect()),
        };
        if let Some(next) = held.pop() {
            for (owner, chunk) in next.load()?.into_chunk().by_owner(&config.layout, config.seed, config.workers)? {
                *in_flight += 1;
                send(owner, Reshuffle::Rows { from: self.worker, chunk });
            }
        }
        if held.is_empty() {
            for to in 0..config.workers {
                send(to, Reshuffle::Ended { upper });
            }
        }
        Ok(ReshuffleProgress::Advanced)
    }

    pub(super) fn on_reshuffle(&mut self, message: Reshuffle) -> Result<()> {
        match message {
            Reshuffle::Rows { from, chunk } => {
                self.effects.push(WriterEffect::ToWriter(from, ToWriter::Reshuffle(Reshuffle::Taken)));
                self.buffer.push(chunk)?;
            }
            Reshuffle::Taken => self.reshuffler.in_flight -= 1,
            Reshuffle::Ended { upper } => *self.reshuffler.ended.entry(upper).or_default() += 1,
        }
        Ok(())
    }
}
