//! A writer's half of `optimize_write`: the pieces that it holds back, and those that it makes files of.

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
pub struct Fragments {
    held: HashMap<FileId, HeldFragment>,
    /// Of those held, spilled or not.
    pub bytes: usize,
    in_memory: usize,
    /// For this worker's orders. A piece may come before its order.
    arrived: HashMap<FileId, Vec<WireBatch>>,
    orders: Vec<CoalesceRequest>,
}

impl Fragments {
    pub fn hold(&mut self, id: FileId, batches: Vec<RecordBatch>, bytes: usize, buffer: &mut Buffer) -> Result<()> {
        let batches: Vec<_> = batches.into_iter().map(WireBatch::from).collect();
        let in_memory = self.in_memory + bytes <= buffer.budget / 2;
        let rows: Spilled<_> = if in_memory { Rc::new(move || Ok(batches.clone())) } else { buffer.spill(&batches)? };
        self.bytes += bytes;
        self.in_memory += if in_memory { bytes } else { 0 };
        self.held.insert(id, HeldFragment { rows, bytes, in_memory });
        Ok(())
    }

    /// Lets go of a piece, if this worker holds it.
    pub fn take(&mut self, id: FileId) -> Option<Spilled<Vec<WireBatch>>> {
        let held = self.held.remove(&id)?;
        self.bytes -= held.bytes;
        self.in_memory -= if held.in_memory { held.bytes } else { 0 };
        Some(held.rows)
    }

    /// Takes in orders on `worker`, and gives the pieces to send to others.
    pub fn on_orders(&mut self, worker: usize, orders: Vec<CoalesceRequest>) -> Result<Vec<(usize, Coalescing)>> {
        let mut sent = Vec::new();
        for order in orders {
            for piece in &order.pieces {
                match self.take(*piece).map(|load| load()).transpose()? {
                    Some(rows) if order.by == worker => drop(self.arrived.insert(*piece, rows)),
                    Some(rows) => sent.push((order.by, (*piece, rows))),
                    None => {}
                }
            }
            self.orders.extend((order.by == worker).then_some(order));
        }
        Ok(by_worker(sent, Coalescing::Fragments))
    }

    pub fn on_fragments(&mut self, pieces: Vec<(FileId, Vec<WireBatch>)>) {
        self.arrived.extend(pieces);
    }

    /// The files of which every piece is here, and their bytes. A piece may be older than a column of `layout`.
    pub fn complete(&mut self, layout: &Layout) -> Result<(Vec<FilePlan>, usize)> {
        let whole = |order: &mut CoalesceRequest| order.pieces.iter().all(|piece| self.arrived.contains_key(piece));
        let (orders, mut bytes): (Vec<_>, _) = (self.orders.extract_if(.., whole).collect(), 0);
        let files = orders.into_iter().map(|order| {
            let pieces = order.pieces.iter().filter_map(|piece| self.arrived.remove(piece));
            let batches = pieces.flatten().map(|batch| layout.recast(&batch)).collect::<Result<Vec<_>>>()?;
            bytes += batches.iter().map(bytes_of).sum::<usize>();
            Ok(FilePlan::of_batches(order.file, order.group, batches))
        });
        Ok((files.collect::<Result<_>>()?, bytes))
    }
}
