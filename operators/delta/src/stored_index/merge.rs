//! Merges runs into one, and leaves out the entries of dead rows.

use differential_deltalake_core::error::Result;
use differential_deltalake_engine::compaction::job::JobResult;
use differential_deltalake_engine::message::{IndexRun, LiveFile, RunId};

use super::build::RunWriter;
use super::segment::{BLOCK_BYTES, Block, BlockAddress, Entry};
use super::{IndexFolder, sort};

/// How many blocks of an input are fetched at a time.
const BLOCKS_AT_ONCE: u32 = 2048;

/// Reads one run's live entries in order, with the numbers that they have in the merged run.
struct Cursor<'a> {
    run: &'a IndexRun,
    /// For each of the run's files, the number of its first row in the merged run.
    firsts: Vec<u64>,
    next: BlockAddress,
    entries: std::vec::IntoIter<Entry>,
}

enum MergeFailure {
    Lost(RunId),
    Other(differential_deltalake_core::error::Error),
}

impl Cursor<'_> {
    #[inline]
    fn next(&mut self, folder: &IndexFolder) -> Result<Option<Entry>, MergeFailure> {
        while self.entries.len() == 0 && self.next.segment < self.run.shape.segments.len() {
            self.fetch(folder)?;
        }
        Ok(self.entries.next())
    }

    fn fetch(&mut self, folder: &IndexFolder) -> Result<(), MergeFailure> {
        let (run, BlockAddress { segment, block: first, .. }) = (self.run, self.next);
        let (count, path) = (run.shape.segments[segment], folder.segment_path(run.id, segment));
        let end = count.min(first + BLOCKS_AT_ONCE);
        let range = u64::from(first) * BLOCK_BYTES as u64..u64::from(end) * BLOCK_BYTES as u64;
        // A segment that is cut short makes the request fail, so any failure counts as a loss.
        let bytes = folder.store.block(folder.store.get_ranges(&path, &[range])).ok().flatten();
        let (bytes, mut entries) = (bytes.into_iter().flatten().next().unwrap_or_default(), Vec::new());
        let mut blocks = bytes.chunks(BLOCK_BYTES);
        for block in first..end {
            let block =
                blocks.next().and_then(|bytes| Block::read(bytes, BlockAddress { block, ..self.next }, &run.shape));
            entries.extend(block.ok_or(MergeFailure::Lost(run.id))?.entries().filter_map(|entry| {
                let (nth, position) =
                    run.locate(entry.number).filter(|(nth, at)| !run.files[*nth].omitted.contains(*at))?;
                Some(Entry { number: self.firsts[nth] + u64::from(position), ..entry })
            }));
        }
        (self.next.segment, self.next.block) = if end == count { (segment + 1, 0) } else { (segment, end) };
        self.entries = entries.into_iter();
        Ok(())
    }
}

impl IndexFolder<'_> {
    /// Stores the merged run, or names an input that cannot be read. An error of `go_on` stops it.
    pub fn merge(&self, runs: &[IndexRun], seed: u64, go_on: &dyn Fn() -> Result<()>) -> Result<JobResult> {
        let files = runs.iter().flat_map(|run| &run.files);
        let mut writer =
            RunWriter::new(*self, files.map(|own| LiveFile { file: own.file.clone(), dead: own.omitted.clone() }));
        match self.merge_into(&mut writer, runs, go_on) {
            Ok(()) => Ok(JobResult { run: Some(writer.finish(seed)?), ..JobResult::default() }),
            Err(MergeFailure::Lost(run)) => Ok(JobResult { lost_run: Some(run), ..JobResult::default() }),
            Err(MergeFailure::Other(error)) => Err(error),
        }
    }

    fn merge_into(
        &self,
        writer: &mut RunWriter,
        runs: &[IndexRun],
        go_on: &dyn Fn() -> Result<()>,
    ) -> Result<(), MergeFailure> {
        let mut firsts = writer.run.files.iter().map(|own| own.first);
        let mut cursors = Vec::new();
        for run @ IndexRun { id, files, .. } in runs {
            let (firsts, next) =
                (firsts.by_ref().take(files.len()).collect(), BlockAddress { run: *id, segment: 0, block: 0 });
            cursors.push(Cursor { run, firsts, next, entries: Vec::new().into_iter() });
        }
        let deliver = |entry| go_on().and_then(|()| writer.push(entry)).map_err(MergeFailure::Other);
        sort::merge(&mut cursors, |cursor| cursor.next(self), deliver)
    }
}
