//! Where a rewrite put each row.
//!
//! The rows of its inputs are numbered through all of them, dead ones too, and so are those of its outputs.

use std::collections::HashMap;

use arrow::array::RecordBatch;
use differential_deltalake_core::row::fingerprint::Fingerprint;
use differential_deltalake_core::row::layout::Layout;
use serde::{Deserialize, Serialize};

use super::job::{MAX_TASK_ROWS, Owners};
use crate::message::{FileId, LiveFile, Positions};

/// Where a row goes that was dead already.
const NOWHERE: u32 = u32::MAX;

/// Files, each with the number of its first row.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Spans(Vec<(u32, FileId)>);

impl Spans {
    pub fn locate(&self, number: u32) -> (FileId, u32) {
        let (first, file) = self.0[self.0.partition_point(|(first, _)| *first <= number) - 1];
        (file, number - first)
    }
}

/// The moves of the rows that one writer owns.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WriterRemap {
    pub inputs: Spans,
    pub outputs: Spans,
    /// Each with its old and new number.
    pub rows: Vec<(Fingerprint, u32, u32)>,
}

/// Some of one writer's moves, to be looked up by their old places.
pub struct Lookup {
    firsts: HashMap<FileId, u32>,
    outputs: Spans,
    sorted: Vec<(u32, u32)>,
}

impl Lookup {
    pub fn new(moved: &WriterRemap, mut rows: Vec<(u32, u32)>) -> Self {
        rows.sort_unstable();
        Self {
            firsts: moved.inputs.0.iter().map(|(first, file)| (*file, *first)).collect(),
            outputs: moved.outputs.clone(),
            sorted: rows,
        }
    }

    pub fn get(&self, (file, position): (FileId, u32)) -> Option<(FileId, u32)> {
        let at = self.sorted.binary_search_by_key(&(self.firsts.get(&file)? + position), |(from, _)| *from).ok()?;
        Some(self.outputs.locate(self.sorted[at].1))
    }
}

#[derive(Debug, Default)]
pub struct RowRemap {
    inputs: Spans,
    outputs: Spans,
    /// For each old number, the new.
    to: Vec<u32>,
    written: u32,
    seed: u64,
    by_owner: Vec<Vec<(Fingerprint, u32, u32)>>,
}

impl RowRemap {
    pub fn new(inputs: &[LiveFile], owners: Option<Owners>) -> Self {
        let mut remap = Self::default();
        let mut first = 0;
        for live in inputs {
            remap.inputs.0.push((first, live.file.id));
            first += live.file.rows as u32;
        }
        // Until the files are opened, their counts of rows are only the log's word.
        remap.to.reserve(u64::from(first).min(MAX_TASK_ROWS) as usize);
        if let Some(Owners { seed, workers }) = owners {
            let share = inputs.iter().map(LiveFile::live_rows).sum::<u64>().min(MAX_TASK_ROWS) as usize / workers;
            (remap.seed, remap.by_owner) =
                (seed, (0..workers).map(|_| Vec::with_capacity(share + share / 32)).collect());
        }
        remap
    }

    /// The old number of the first row of the `nth` input.
    pub fn first_of(&self, nth: usize) -> u32 {
        self.inputs.0[nth].0
    }

    /// Notes that the rows of `batch`, whose old numbers are `from`, come next in `file`.
    pub fn wrote(&mut self, file: FileId, layout: &Layout, batch: &RecordBatch, from: &[u32]) {
        if self.outputs.0.last().is_none_or(|(_, last)| *last != file) {
            self.outputs.0.push((self.written, file));
        }
        let end = from.iter().max().map_or(0, |last| *last as usize + 1);
        self.to.resize(self.to.len().max(end), NOWHERE);
        let workers = self.by_owner.len();
        let mut keys = (workers > 0).then(|| layout.identities(batch, self.seed));
        for (row, from) in from.iter().enumerate() {
            self.to[*from as usize] = self.written;
            if let Some(key) = keys.as_mut().map(|keys| keys.row(row)) {
                self.by_owner[key.owner(workers)].push((key, *from, self.written));
            }
            self.written += 1;
        }
    }

    /// Turns the positions in the inputs into those in the outputs.
    pub fn translate(&self, positions: &mut Positions) {
        for (first, file) in &self.inputs.0 {
            let numbers =
                positions.remove(file).into_iter().flatten().filter_map(|at| self.to.get((first + at) as usize));
            for (file, at) in numbers.filter(|to| **to != NOWHERE).map(|to| self.outputs.locate(*to)) {
                positions.entry(file).or_default().insert(at);
            }
        }
    }

    /// What to tell each writer.
    pub fn take_moved(&mut self) -> impl Iterator<Item = WriterRemap> + '_ {
        self.by_owner.drain(..).map(|rows| WriterRemap {
            inputs: self.inputs.clone(),
            outputs: self.outputs.clone(),
            rows,
        })
    }
}
