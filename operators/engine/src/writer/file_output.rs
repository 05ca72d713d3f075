//! A writer's new data files. Each is held as a fragment, written whole, or left open for the next pass.
//!
//! A pass holds too few rows for a file of the target size. If each pass wrote its own files, compaction would rewrite
//! all of a large epoch, and until then each commit would name several times as many files.

use std::sync::Arc;

use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::layout::Layout;

use super::WriterEffect;
use super::buffer::Buffer;
use super::fragments::FragmentStore;
use super::row_placement::{FilePlan, UnfinishedFile};
use crate::message::{Changeset, DataFile, FileId, FragmentSize, PlannedDataFile};

/// Files to encode and store. Jobs must be encoded in order, because one may continue the file of another.
#[derive(Debug)]
pub struct WriteJob {
    pub layout: Arc<Layout>,
    pub files: Vec<FilePlan>,
    pub size: JobSize,
}

/// The sizes of a [`WriteJob`], which are passed back to the writer when the job is done.
#[derive(Clone, Copy, Debug, Default)]
pub struct JobSize {
    /// The memory that the job holds.
    held: usize,
    /// The size of its files' rows as Arrow.
    unencoded: usize,
    /// The encoded size of the file that the job leaves open. Whoever runs the job fills it in.
    pub open_file_bytes: u64,
}

/// What links a pass to the other passes of its changeset. The default is for a pass that stands alone.
#[derive(Default)]
pub struct FileContinuation {
    /// The file that the previous pass left open.
    pub open_file: Option<UnfinishedFile>,
    /// The size of that file's rows as Arrow.
    unencoded: usize,
    pub has_next_pass: bool,
}

/// The files that one pass has planned.
pub struct PassOutput {
    pub files: Vec<FilePlan>,
    /// The estimated size of a row as Arrow.
    pub row_bytes: f64,
    /// The memory that the pass's updates hold.
    pub held: usize,
}

pub struct FileOutput {
    worker: u32,
    last_file_number: u64,
    target_file_size: f64,
    /// Stored bytes for each byte of Arrow, as last measured.
    compression_ratio: f64,
    /// The memory that the write jobs in flight hold.
    writing_bytes: usize,
    pub fragments: FragmentStore,
}

impl FileOutput {
    pub fn new(worker: usize, target_file_size: u64) -> Self {
        Self {
            worker: worker as u32,
            last_file_number: 0,
            target_file_size: target_file_size as f64,
            compression_ratio: 0.5,
            writing_bytes: 0,
            fragments: FragmentStore::default(),
        }
    }

    pub fn new_file_id(&mut self) -> FileId {
        self.last_file_number += 1;
        FileId::Written { worker: self.worker, number: self.last_file_number }
    }

    pub fn writing_bytes(&self) -> usize {
        self.writing_bytes
    }

    pub fn rows_per_file(&self, row_bytes: f64) -> usize {
        (self.target_file_size / (row_bytes * self.compression_ratio)) as usize
    }

    /// Adds a pass's files to `changeset`, holds the small ones as fragments, and returns the job that writes the rest.
    pub fn add_pass(
        &mut self,
        PassOutput { files, row_bytes, held }: PassOutput,
        layout: &Arc<Layout>,
        changeset: &mut Changeset,
        continuation: &mut FileContinuation,
        buffer: &mut Buffer,
    ) -> Result<Option<WriterEffect>> {
        let may_continue = files.len() == 1 && continuation.has_next_pass;
        let (rows_per_file, budget) = (self.rows_per_file(row_bytes), buffer.budget);
        // A file is encoded in memory, so the budget bounds its size too.
        let largest = self.target_file_size.min(2.0 * budget as f64);
        let (mut to_write, mut unencoded) = (Vec::new(), std::mem::take(&mut continuation.unencoded));
        continuation.open_file = None;
        for mut plan in files {
            let in_memory = (plan.len() as f64 * row_bytes) as usize;
            // The threshold is low, because narrow rows are only a small part of the memory of a full pass.
            let spans_passes = plan.first > 0 || (may_continue && in_memory >= budget / 32);
            let is_small = !spans_passes && in_memory < budget / 2 && plan.len() < rows_per_file / 2;
            let size = FragmentSize { in_memory, stored: (in_memory as f64 * self.compression_ratio) as u64 };
            let fragment = (is_small && layout.options.optimize_write).then_some(size);
            changeset.added.pop_if(|earlier| earlier.id == plan.id);
            changeset.added.push(PlannedDataFile {
                id: plan.id,
                group: plan.group.clone(),
                rows: plan.end(),
                fragment,
            });
            if fragment.is_some() {
                self.fragments.hold(plan.id, plan.batches(layout)?, in_memory, buffer)?;
                continue;
            }
            unencoded += in_memory;
            if may_continue && (unencoded + in_memory) as f64 * self.compression_ratio <= largest {
                (continuation.open_file, continuation.unencoded) = (Some(plan.leave_open()), unencoded);
            }
            to_write.push(plan);
        }
        Ok(self.write(to_write, JobSize { held, unencoded, open_file_bytes: 0 }, layout))
    }

    /// Returns the job that closes the file which the last pass left open, if it left one.
    pub fn close_file(&mut self, continuation: FileContinuation, layout: &Arc<Layout>) -> Option<WriterEffect> {
        self.write(vec![FilePlan::after(continuation.open_file?, [].into())], JobSize::default(), layout)
    }

    /// Returns the job that writes the files whose fragments have all arrived, if there are any.
    pub fn write_coalesced(&mut self, layout: &Arc<Layout>) -> Result<Option<WriterEffect>> {
        let (files, held) = self.fragments.take_complete(layout)?;
        Ok(self.write(files, JobSize { held, unencoded: held, open_file_bytes: 0 }, layout))
    }

    #[must_use]
    fn write(&mut self, files: Vec<FilePlan>, size: JobSize, layout: &Arc<Layout>) -> Option<WriterEffect> {
        if files.is_empty() {
            return None;
        }
        self.writing_bytes += size.held;
        Some(WriterEffect::Write(WriteJob { layout: layout.clone(), files, size }))
    }

    pub fn on_written(&mut self, files: &[DataFile], size: JobSize) {
        self.writing_bytes -= size.held;
        let stored = size.open_file_bytes + files.iter().map(|file| file.size).sum::<u64>();
        // Small jobs would distort the ratio: a footer outweighs few rows, and the encoder holds the first rows back.
        if size.unencoded > files.len().max(1) << 16 && stored > 0 {
            self.compression_ratio = stored as f64 / size.unencoded as f64;
        }
    }
}
