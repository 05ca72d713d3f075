//! What becomes of the files that a pass has planned: each is held as a piece, written whole, or left for the next pass.
//!
//! A pass holds too few rows for a file of the target size. If each wrote its own, compaction would write all of a
//! large epoch again, and until then each commit would name several times as many files.

use differential_deltalake_core::error::Result;

use super::row_placement::{FilePlan, Unended};
use super::{JobSize, Writer};
use crate::message::{Changeset, FragmentSize, PlannedDataFile};

/// A pass's place among those of its part. The default stands alone.
#[derive(Default)]
pub struct Relay {
    /// The file that the last pass left.
    pub unended: Option<Unended>,
    /// The size of its rows as Arrow.
    unencoded: usize,
    pub has_next: bool,
}

impl Writer {
    pub(super) fn rows_per_file(&self, row_bytes: f64) -> usize {
        (self.target_file_size / (row_bytes * self.ratio)) as usize
    }

    /// Adds the files to `part`. Their rows lie in `held` bytes of memory, and each takes about `row_bytes` of them.
    pub(super) fn hand_on(
        &mut self,
        files: Vec<FilePlan>,
        (row_bytes, held): (f64, usize),
        part: &mut Changeset,
        relay: &mut Relay,
    ) -> Result<()> {
        let (may_go_on, rows_per_file) = (files.len() == 1 && relay.has_next, self.rows_per_file(row_bytes));
        // A file is encoded in memory, which bounds it too.
        let largest = self.target_file_size.min(2.0 * self.budget as f64);
        let (mut direct, mut unencoded) = (Vec::new(), std::mem::take(&mut relay.unencoded));
        relay.unended = None;
        for mut plan in files {
            let in_memory = (plan.len() as f64 * row_bytes) as usize;
            // Narrow rows are a small part of what a full pass holds.
            let spans = plan.first > 0 || (may_go_on && in_memory >= self.budget / 32);
            let is_small = !spans && in_memory < self.budget / 2 && plan.len() < rows_per_file / 2;
            let piece = FragmentSize { in_memory, stored: (in_memory as f64 * self.ratio) as u64 };
            let piece = (is_small && self.run.layout.options.optimize_write).then_some(piece);
            let planned = PlannedDataFile { id: plan.id, group: plan.group.clone(), rows: plan.end(), piece };
            part.added.pop_if(|earlier| earlier.id == plan.id);
            part.added.push(planned);
            if piece.is_some() {
                self.pieces.hold(plan.id, plan.batches(&self.run.layout)?, in_memory, &mut self.buffer)?;
                continue;
            }
            unencoded += in_memory;
            if may_go_on && (unencoded + in_memory) as f64 * self.ratio <= largest {
                (relay.unended, relay.unencoded) = (Some(plan.leave_unended()), unencoded);
            }
            direct.push(plan);
        }
        self.write(direct, JobSize { held, unencoded, unended: 0 });
        Ok(())
    }

    /// Ends a file that no pass goes on with.
    pub(super) fn end_file(&mut self, relay: Relay) {
        let files = relay.unended.into_iter().map(|unended| FilePlan::after(unended, [].into()));
        self.write(files.collect(), JobSize::default());
    }
}
