//! Eager inserts: in a mode with an index, a writer applies a large epoch's rows while the epoch is open, for as long as
//! each is the only update of a new key. A first load then needs no second pass over its spilled rows.
//!
//! The rows are still spilled. If a later update has one of their keys, or the index needs a repair, the writer forgets
//! the files that it wrote and buffers the rows again. The committer learns of a file only with the barrier that covers
//! its epoch.

use differential_deltalake_core::error::Result;

use super::apply::PassScope;
use super::buffer::BufferedUpdates;
use super::file_output::FileContinuation;
use super::{Writer, WriterState};
use crate::chunk::{Chunk, keys};
use crate::message::{Changeset, DataFile, FileId, Grouping, ToCommitter};

/// What has been applied of one open epoch.
pub struct AppliedInserts {
    epoch: i64,
    /// The writer's files from this one on hold the rows.
    first_file: FileId,
    pub changeset: Changeset,
    pub continuation: FileContinuation,
    pub input: Vec<BufferedUpdates>,
    stored: Vec<DataFile>,
}

#[derive(Default)]
pub struct EagerInserts {
    applied: Option<AppliedInserts>,
    /// The last epoch whose inserts were undone, and are not tried again.
    undone_epoch: Option<i64>,
}

impl AppliedInserts {
    fn has_file(&self, file: FileId) -> bool {
        matches!((self.first_file, file), (FileId::Written { worker: ours, number: first }, FileId::Written { worker, number }) if worker == ours && number >= first)
    }
}

impl EagerInserts {
    pub fn epoch(&self) -> Option<i64> {
        self.applied.as_ref().map(|applied| applied.epoch)
    }

    /// Withholds a stored file from the committer if it holds eager inserts. Any other file is returned.
    pub fn withhold(&mut self, file: DataFile) -> Option<DataFile> {
        let Some(applied) = self.applied.as_mut().filter(|applied| applied.has_file(file.id)) else {
            return Some(file);
        };
        applied.stored.push(file);
        None
    }
}

impl Writer {
    /// If `chunk` would overflow the buffer, applies the updates of the first open epoch that are in memory, provided
    /// that is allowed.
    pub(super) fn insert_eagerly(&mut self, chunk: &Chunk) -> Result<()> {
        let (epoch, options) = (self.input.frontier, &self.config.layout.options);
        let is_due = !self.buffer.has_room_for(chunk) && self.output.writing_bytes() <= self.buffer.budget;
        // Every earlier epoch has been applied, and the index in memory knows every key.
        let is_next = matches!(self.state, WriterState::Idle)
            && self.buffer.first_epoch() == Some(epoch)
            && epoch >= self.config.beginning.start;
        let is_allowed = options.write_mode.deletes() && !options.schema_evolution && self.rows.is_all_in_memory();
        let EagerInserts { applied, undone_epoch } = &self.eager_inserts;
        if !(is_due && is_next && is_allowed)
            || *undone_epoch == Some(epoch)
            || applied.as_ref().is_some_and(|applied| applied.epoch != epoch)
        {
            return Ok(());
        }
        let slices = self.buffer.take_from_memory(epoch).into_iter().map(|slice| slice.recast(&self.config.layout));
        let slices = slices.collect::<Result<Vec<_>>>()?;
        if slices.is_empty() {
            return Ok(());
        }
        let mut applied = self.eager_inserts.applied.take().unwrap_or_else(|| AppliedInserts {
            epoch,
            first_file: self.output.new_file_id(),
            changeset: Changeset { flushed_eagerly: true, ..Changeset::default() },
            continuation: FileContinuation::default(),
            input: Vec::new(),
            stored: Vec::new(),
        });
        applied.continuation.has_next_pass = true;
        let (scope, mut fault) =
            (PassScope { grouping: Grouping::Whole, upper: epoch + 1, now: 0, inserts_only: true }, None);
        self.run_pass(&slices, scope, &mut applied.changeset, &mut fault, &mut applied.continuation)?;
        for slice in slices {
            applied.input.push(BufferedUpdates::new(slice, Some(&mut self.buffer))?);
        }
        self.eager_inserts.applied = Some(applied);
        if fault.is_some() {
            self.undo_eager_inserts();
        }
        Ok(())
    }

    /// Takes the eager inserts for a changeset of the epochs before `upper`, whose other updates are `updates`. If one
    /// of those has an inserted key, the inserts are undone and added to `updates` instead.
    pub(super) fn take_eager_inserts(
        &mut self,
        upper: i64,
        updates: &mut Vec<BufferedUpdates>,
    ) -> Result<Option<AppliedInserts>> {
        let Some(applied) = self.eager_inserts.applied.as_ref().filter(|applied| applied.epoch < upper) else {
            return Ok(None);
        };
        for held in updates.iter() {
            if self.rows.has_any_in(keys(&[held.clone().load()?]), |file| applied.has_file(file)) {
                self.undo_eager_inserts();
                updates.splice(..0, self.buffer.take(upper)?);
                return Ok(None);
            }
        }
        let Some(mut applied) = self.eager_inserts.applied.take() else { return Ok(None) };
        self.tell_committer(ToCommitter::Written(std::mem::take(&mut applied.stored)));
        Ok(Some(applied))
    }

    /// Forgets the eagerly inserted rows, and buffers their updates again. Vacuum removes their files.
    pub(super) fn undo_eager_inserts(&mut self) {
        let Some(applied) = self.eager_inserts.applied.take() else { return };
        self.eager_inserts.undone_epoch = Some(applied.epoch);
        self.rows.forget_files(|file| applied.has_file(file));
        for planned in &applied.changeset.added {
            self.output.fragments.take(planned.id);
        }
        self.effects.extend(self.output.close_file(applied.continuation, &self.config.layout));
        for updates in applied.input {
            self.buffer.put_back(updates);
        }
    }
}
