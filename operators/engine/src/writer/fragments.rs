//! A writer's half of `optimize_write`: the file fragments that it holds back, and those that it coalesces into files.

use std::collections::HashMap;
use std::rc::Rc;

use arrow::array::RecordBatch;
use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_core::row::wire::{WireBatch, bytes_of};

use super::buffer::{Buffer, Spilled};
use super::row_placement::FilePlan;
use crate::committer::write_coalescer::by_worker;
use crate::message::{CoalesceRequest, Coalescing, FileId};

struct HeldFragment {
    rows: Spilled<Vec<WireBatch>>,
    bytes: usize,
    in_memory: bool,
}

#[derive(Default)]
pub struct FragmentStore {
    held: HashMap<FileId, HeldFragment>,
    /// The size of the held fragments, whether or not they are spilled.
    pub bytes: usize,
    in_memory: usize,
    /// The fragments of the files that this worker writes. A fragment may arrive before its request.
    arrived: HashMap<FileId, Vec<WireBatch>>,
    requests: Vec<CoalesceRequest>,
}

impl FragmentStore {
    pub fn hold(&mut self, id: FileId, batches: Vec<RecordBatch>, bytes: usize, buffer: &mut Buffer) -> Result<()> {
        let batches: Vec<_> = batches.into_iter().map(WireBatch::from).collect();
        let in_memory = self.in_memory + bytes <= buffer.budget / 2;
        let rows: Spilled<_> = if in_memory { Rc::new(move || Ok(batches.clone())) } else { buffer.spill(&batches)? };
        self.bytes += bytes;
        self.in_memory += if in_memory { bytes } else { 0 };
        self.held.insert(id, HeldFragment { rows, bytes, in_memory });
        Ok(())
    }

    /// Removes a fragment, if this worker holds it.
    pub fn take(&mut self, id: FileId) -> Option<Spilled<Vec<WireBatch>>> {
        let held = self.held.remove(&id)?;
        self.bytes -= held.bytes;
        self.in_memory -= if held.in_memory { held.bytes } else { 0 };
        Some(held.rows)
    }

    /// Handles the committer's requests on `worker`, and returns the fragments to send to other workers.
    pub fn on_requests(&mut self, worker: usize, requests: Vec<CoalesceRequest>) -> Result<Vec<(usize, Coalescing)>> {
        let mut sent = Vec::new();
        for request in requests {
            for fragment in &request.fragments {
                match self.take(*fragment).map(|load| load()).transpose()? {
                    Some(rows) if request.writer == worker => {
                        self.arrived.insert(*fragment, rows);
                    }
                    Some(rows) => sent.push((request.writer, (*fragment, rows))),
                    None => {}
                }
            }
            if request.writer == worker {
                self.requests.push(request);
            }
        }
        Ok(by_worker(sent, Coalescing::Fragments))
    }

    pub fn on_fragments(&mut self, fragments: Vec<(FileId, Vec<WireBatch>)>) {
        self.arrived.extend(fragments);
    }

    /// Removes the files whose fragments have all arrived, and returns them with their size. Fragments are recast,
    /// because they may be older than a column of `layout`.
    pub fn take_complete(&mut self, layout: &Layout) -> Result<(Vec<FilePlan>, usize)> {
        let whole = |request: &mut CoalesceRequest| {
            request.fragments.iter().all(|fragment| self.arrived.contains_key(fragment))
        };
        let (requests, mut bytes): (Vec<_>, _) = (self.requests.extract_if(.., whole).collect(), 0);
        let files = requests.into_iter().map(|request| {
            let fragments = request.fragments.iter().filter_map(|fragment| self.arrived.remove(fragment));
            let batches = fragments.flatten().map(|batch| layout.recast(&batch)).collect::<Result<Vec<_>>>()?;
            bytes += batches.iter().map(bytes_of).sum::<usize>();
            Ok(FilePlan::of_batches(request.file, request.group, batches))
        });
        Ok((files.collect::<Result<_>>()?, bytes))
    }
}
