//! In `append`, a writer stores a large epoch's rows while the epoch is still open, in place of spilling them.
//!
//! Only a retraction in the same epoch can undo such a row, and that makes the epoch mixed. Each writer *recalls* a
//! mixed epoch: it reads its files back into the buffer, and goes on as if it had spilled. The committer hears of no
//! file before the cut that holds it.

use std::collections::{BTreeMap, HashMap};

use arrow::array::RecordBatch;
use differential_deltalake_core::error::Result;

use super::files::Relay;
use super::{Writer, WriterEffect};
use crate::chunk::Chunk;
use crate::message::{Changeset, DataFile, FileId, Grouping, ToCommitter};

#[derive(Default)]
pub struct EagerFlush {
    pub parts: BTreeMap<i64, Changeset>,
    /// The files of those parts that are no pieces, each with its description once it is stored.
    files: HashMap<FileId, Option<DataFile>>,
    /// Whether files are being read back.
    recalling: bool,
}

impl EagerFlush {
    /// Keeps a stored file if it was written ahead, and otherwise gives it back.
    pub fn keep(&mut self, file: DataFile) -> Option<DataFile> {
        match self.files.get_mut(&file.id) {
            Some(kept) => kept.replace(file),
            None => Some(file),
        }
    }
}

impl Writer {
    /// Makes room for a chunk that is about to be buffered, if rows can be written ahead.
    pub(super) fn flush_eagerly(&mut self, chunk: &Chunk) -> Result<()> {
        if !self.run.layout.options.flushes_eagerly() {
            return Ok(());
        }
        let may = |epoch: &i64| {
            *epoch >= self.frontier.max(self.run.start) && !self.reshuffler.epochs_with_retractions.contains(epoch)
        };
        let is_due = self.writing <= self.budget && !self.buffer.has_room_for(chunk);
        let Some(epoch) = self.buffer.first_epoch().filter(|epoch| is_due && may(epoch)) else { return Ok(()) };
        let pieces = self.buffer.take_from_memory(epoch).into_iter().map(|piece| piece.recast(&self.run.layout));
        let (pieces, mut part) = (pieces.collect::<Result<Vec<_>>>()?, Changeset::default());
        self.pass(&pieces, (Grouping::ByEpoch, epoch + 1, 0), &mut part, &mut None, &mut Relay::default())?;
        self.eager_flush
            .files
            .extend(part.added.iter().filter(|file| file.piece.is_none()).map(|file| (file.id, None)));
        if !part.added.is_empty() {
            self.eager_flush.parts.entry(epoch).or_default().merge(Changeset { flushed_eagerly: true, ..part });
        }
        Ok(())
    }

    /// Recalls an epoch if one needs it, and says whether cuts must wait.
    pub(super) fn read_back(&mut self) -> Result<bool> {
        let (EagerFlush { parts, files, recalling }, epochs_with_retractions) =
            (&mut self.eager_flush, &self.reshuffler.epochs_with_retractions);
        let Some((&epoch, part)) =
            parts.iter().find(|(epoch, _)| epochs_with_retractions.contains(epoch) && !*recalling)
        else {
            return Ok(*recalling);
        };
        if part.added.iter().any(|planned| matches!(files.get(&planned.id), Some(None))) {
            return Ok(true);
        }
        let added = parts.remove(&epoch).unwrap_or_default().added;
        let stored = added.iter().filter_map(|planned| files.remove(&planned.id).flatten()).collect();
        *recalling = true;
        self.effects.push(WriterEffect::ReadBack(epoch, stored, self.run.layout.clone()));
        for planned in added {
            let batches = self.pieces.take(planned.id).map(|load| load()).transpose()?.unwrap_or_default();
            batches.iter().try_for_each(|batch| self.on_rows_read_back(epoch, RecordBatch::clone(batch)))?;
        }
        Ok(true)
    }

    /// Rows that were read back, with all the table's columns.
    pub fn on_rows_read_back(&mut self, epoch: i64, batch: RecordBatch) -> Result<()> {
        let (epochs, diffs) = (vec![epoch; batch.num_rows()], vec![1; batch.num_rows()]);
        self.buffer.push(Chunk { batch: batch.into(), epochs, diffs, keys: Vec::new(), lines: Vec::new() })
    }

    pub fn on_read_back_ended(&mut self) {
        self.eager_flush.recalling = false;
    }

    /// Moves what was written ahead for the epochs before `upper` into `part`.
    pub(super) fn take_flushed(&mut self, upper: i64, part: &mut Changeset) {
        let EagerFlush { parts, files, .. } = &mut self.eager_flush;
        parts.extract_if(..upper, |_, _| true).for_each(|(_, eager_flush)| part.merge(eager_flush));
        let stored: Vec<_> = part.added.iter().filter_map(|planned| files.remove(&planned.id).flatten()).collect();
        if !stored.is_empty() {
            self.tell(ToCommitter::Written(stored));
        }
    }
}
