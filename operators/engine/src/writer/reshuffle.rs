//! Before they apply a cut with a mixed epoch, the writers bring its unowned rows to their owners.
//!
//! A writer whose frontier has passed a cut has heard of all its mixed epochs, so either all writers do this or none.

use std::collections::{BTreeMap, BTreeSet};

use differential_deltalake_core::error::Result;

use super::buffer::BufferedUpdates;
use super::{Writer, WriterEffect};
use crate::message::{Reshuffle, ToWriter};

#[derive(Default)]
pub struct Reshuffler {
    /// Of the cuts yet to begin.
    pub epochs_with_retractions: BTreeSet<i64>,
    /// For the next cut, once this writer has begun, the rows that it has yet to send. The last go first.
    leaving: Option<Vec<BufferedUpdates>>,
    /// Chunks that their owners have yet to take. Few are let out, since the mail has no bound.
    untaken: usize,
    /// For the upper of a cut, the writers that have sent all their rows.
    ended: BTreeMap<i64, usize>,
}

impl Reshuffler {
    pub fn is_under_way(&self) -> bool {
        self.leaving.is_some()
    }
}

/// Where a cut stands.
pub enum ReshuffleProgress {
    Reached,
    Nearer,
    Waiting,
}

impl Writer {
    /// Does one bounded step for the cut that ends at `upper`.
    pub(super) fn reshuffle_rows(&mut self, upper: i64) -> Result<ReshuffleProgress> {
        let (Reshuffler { epochs_with_retractions, leaving, untaken, ended }, run) = (&mut self.reshuffler, &self.run);
        let mut send = |to, message| self.effects.push(WriterEffect::ToWriter(to, ToWriter::Reshuffle(message)));
        if epochs_with_retractions.first().is_none_or(|epoch| *epoch >= upper) {
            return Ok(ReshuffleProgress::Reached);
        } else if ended.get(&upper) == Some(&run.workers) {
            (*epochs_with_retractions, *leaving) = (epochs_with_retractions.split_off(&upper), None);
            ended.remove(&upper);
            return Ok(ReshuffleProgress::Reached);
        }
        let held = match leaving {
            Some(held) if held.is_empty() || *untaken > run.workers => return Ok(ReshuffleProgress::Waiting),
            Some(held) => held,
            None => leaving.insert(self.buffer.take_unpartitioned(upper).into_iter().rev().collect()),
        };
        if let Some(next) = held.pop() {
            for (owner, chunk) in next.load()?.into_chunk().by_owner(&run.layout, run.seed, run.workers)? {
                *untaken += 1;
                send(owner, Reshuffle::Rows { from: self.worker, chunk });
            }
        }
        if held.is_empty() {
            (0..run.workers).for_each(|to| send(to, Reshuffle::Ended { upper }));
        }
        Ok(ReshuffleProgress::Nearer)
    }

    pub(super) fn on_reshuffle(&mut self, message: Reshuffle) -> Result<()> {
        match message {
            Reshuffle::Rows { from, chunk } => {
                self.effects.push(WriterEffect::ToWriter(from, ToWriter::Reshuffle(Reshuffle::Taken)));
                self.buffer.push(chunk)?;
            }
            Reshuffle::Taken => self.reshuffler.untaken -= 1,
            Reshuffle::Ended { upper } => *self.reshuffler.ended.entry(upper).or_default() += 1,
        }
        Ok(())
    }
}
