//! Writes a run, and builds one from the keys of data files.

use std::collections::HashMap;

use arrow::datatypes::DataType;
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_engine::message::{IndexRun, LiveFile, RunFile, Scan};

use super::IndexFolder;
use super::segment::{self, Entry, SegmentEncoder};
use super::sort::EntrySorter;
use crate::data_files::index_scan::IndexScanner;

/// Stores a run segment by segment. If it is dropped before it is finished, it deletes what it has stored.
pub(super) struct RunWriter<'a> {
    folder: IndexFolder<'a>,
    pub run: IndexRun,
    encoder: SegmentEncoder,
    stored: Vec<String>,
}

impl<'a> RunWriter<'a> {
    /// Begins a run for the live rows of `files`.
    pub fn new(folder: IndexFolder<'a>, files: impl IntoIterator<Item = LiveFile>) -> Self {
        let (mut run, mut next) = (IndexRun { id: uuid::Uuid::new_v4().as_u64_pair().1, ..IndexRun::default() }, 0);
        for live in files {
            run.entries += live.live_rows();
            next += live.file.rows;
            run.files.push(RunFile { first: next - live.file.rows, file: live.file, omitted: live.dead });
        }
        let sequence_bytes = match folder.layout.sequence.map(|at| folder.layout.table.field(at).data_type()) {
            None => 0,
            Some(DataType::Decimal128(..)) => 16,
            Some(_) => 8,
        };
        let encoder = SegmentEncoder::new(run.id, segment::shape_for(run.entries, sequence_bytes));
        Self { folder, run, encoder, stored: Vec::new() }
    }

    /// Entries must come in order.
    #[inline]
    pub fn push(&mut self, entry: Entry) -> Result<()> {
        self.encoder.push(entry);
        if self.encoder.finished.is_empty() { Ok(()) } else { self.store_finished() }
    }

    fn store_finished(&mut self) -> Result<()> {
        for (segment, bytes) in std::mem::take(&mut self.encoder.finished) {
            let path = self.folder.segment_path(self.run.id, segment);
            self.stored.push(path.clone());
            self.folder.store.put_fresh_now(&path, bytes.into())?;
        }
        Ok(())
    }

    pub fn finish(mut self, seed: u64) -> Result<IndexRun> {
        let entries = self.encoder.finish();
        if entries != self.run.entries {
            bail!(Table, "a run of the index would have {entries} rows, and its files have {}", self.run.entries);
        }
        self.store_finished()?;
        self.run.shape = self.encoder.shape.clone();
        self.folder.store_manifest(&self.run, seed)?;
        self.stored.clear();
        Ok(std::mem::take(&mut self.run))
    }
}

impl Drop for RunWriter<'_> {
    fn drop(&mut self) {
        // The next start deletes what is left.
        self.folder.delete_files(std::mem::take(&mut self.stored)).unwrap_or_default();
    }
}

impl IndexFolder<'_> {
    /// Stores a run for the live rows of `files`. An error of `go_on` stops it.
    pub fn build(
        &self,
        files: &[LiveFile],
        rows_at_once: u64,
        seed: u64,
        go_on: &dyn Fn() -> Result<()>,
    ) -> Result<IndexRun> {
        let scanner = IndexScanner { store: self.store, layout: self.layout, seed };
        let mut writer = RunWriter::new(*self, files.iter().cloned());
        let firsts: HashMap<_, _> = writer.run.files.iter().map(|own| (Some(own.file.id), own.first)).collect();
        let mut sorter = EntrySorter::new(writer.run.entries, rows_at_once);
        let missing = scanner.scan(Scan { files: files.into(), ..Scan::default() }, &mut |found| {
            sorter.push(&found, firsts[&found.file])?;
            go_on()
        })?;
        if let Some((_, error)) = missing.into_iter().next() {
            return Err(error);
        }
        sorter.finish(|entry| go_on().and_then(|()| writer.push(entry)))?;
        writer.finish(seed)
    }
}
