//! Eager flush: in `append`, a writer stores a large epoch's rows while the epoch is open, instead of spilling them.
//!
//! Only a retraction in the same epoch can undo such a row. If one comes, each writer reads that epoch's files back
//! into its buffer, and goes on as if it had spilled them. The committer learns of a file only with the barrier that
//! covers its epoch.

use std::collections::{BTreeMap, HashMap};

use arrow::array::RecordBatch;
use differential_deltalake_core::error::Result;

use super::apply::PassScope;
use super::file_output::FileContinuation;
use super::{Writer, WriterEffect};
use crate::chunk::Chunk;
use crate::message::{Changeset, DataFile, FileId, Grouping};

#[derive(Default)]
pub struct EagerFlush {
    /// What has been flushed, by epoch.
    changesets: BTreeMap<i64, Changeset>,
    /// Those changesets' files, except fragments. Each has its description once it is stored.
    files: HashMap<FileId, Option<DataFile>>,
    is_reading_back: bool,
}

impl EagerFlush {
    pub fn first_epoch(&self) -> Option<i64> {
        self.changesets.keys().next().copied()
    }

    fn record(&mut self, epoch: i64, changeset: Changeset) {
        self.files.extend(changeset.added.iter().filter(|file| file.fragment.is_none()).map(|file| (file.id, None)));
        if !changeset.added.is_empty() {
            self.changesets.entry(epoch).or_default().merge(Changeset { flushed_eagerly: true, ..changeset });
        }
    }

    /// Withholds a stored file from the committer if it was flushed eagerly. Any other file is returned.
    pub fn withhold(&mut self, file: DataFile) -> Option<DataFile> {
        match self.files.get_mut(&file.id) {
            Some(kept) => kept.replace(file),
            None => Some(file),
        }
    }

    /// Moves what was flushed for the epochs before `upper` into `changeset`. Returns the files that were withheld.
    pub fn take_before(&mut self, upper: i64, changeset: &mut Changeset) -> Vec<DataFile> {
        for (_, flushed) in self.changesets.extract_if(..upper, |_, _| true) {
            changeset.merge(flushed);
        }
        self.take_stored(changeset)
    }

    fn take_stored(&mut self, changeset: &Changeset) -> Vec<DataFile> {
        changeset.added.iter().filter_map(|planned| self.files.remove(&planned.id).flatten()).collect()
    }
}

impl Writer {
    /// If `chunk` would overflow the buffer, flushes the buffer's first epoch, provided that is allowed.
    pub(super) fn flush_eagerly(&mut self, chunk: &Chunk) -> Result<()> {
        if !self.config.layout.options.flushes_eagerly() {
            return Ok(());
        }
        let may_flush = |epoch: &i64| {
            *epoch >= self.input.frontier.max(self.config.beginning.start)
                && !self.reshuffler.epochs_with_retractions.contains(epoch)
        };
        let is_due = self.output.writing_bytes() <= self.buffer.budget && !self.buffer.has_room_for(chunk);
        let Some(epoch) = self.buffer.first_epoch().filter(|epoch| is_due && may_flush(epoch)) else { return Ok(()) };
        let slices = self.buffer.take_from_memory(epoch).into_iter().map(|slice| slice.recast(&self.config.layout));
        let (slices, mut changeset) = (slices.collect::<Result<Vec<_>>>()?, Changeset::default());
        let scope = PassScope { grouping: Grouping::ByEpoch, upper: epoch + 1, now: 0, inserts_only: false };
        self.run_pass(&slices, scope, &mut changeset, &mut None, &mut FileContinuation::default())?;
        self.eager_flush.record(epoch, changeset);
        Ok(())
    }

    /// Begins to read back a flushed epoch that has retractions, if there is one. Returns whether barriers must wait.
    pub(super) fn read_back(&mut self) -> Result<bool> {
        let flush = &mut self.eager_flush;
        if flush.is_reading_back {
            return Ok(true);
        }
        let retracted = &self.reshuffler.epochs_with_retractions;
        let Some((&epoch, flushed)) = flush.changesets.iter().find(|(epoch, _)| retracted.contains(epoch)) else {
            return Ok(false);
        };
        let is_being_written = flushed.added.iter().any(|planned| matches!(flush.files.get(&planned.id), Some(None)));
        if is_being_written {
            return Ok(true);
        }
        let flushed = flush.changesets.remove(&epoch).expect("it was just found");
        flush.is_reading_back = true;
        self.effects.push(WriterEffect::ReadBack(epoch, flush.take_stored(&flushed), self.config.layout.clone()));
        for planned in flushed.added {
            let Some(load) = self.output.fragments.take(planned.id) else { continue };
            for batch in load()? {
                self.on_rows_read_back(epoch, RecordBatch::clone(&batch))?;
            }
        }
        Ok(true)
    }

    /// Buffers rows that were read back. They must have all the table's columns.
    pub fn on_rows_read_back(&mut self, epoch: i64, batch: RecordBatch) -> Result<()> {
        let (epochs, diffs) = (vec![epoch; batch.num_rows()], vec![1; batch.num_rows()]);
        self.buffer.push(Chunk { batch: batch.into(), epochs, diffs, keys: Vec::new(), lines: Vec::new() })
    }

    pub fn on_read_back_ended(&mut self) {
        self.eager_flush.is_reading_back = false;
    }
}
