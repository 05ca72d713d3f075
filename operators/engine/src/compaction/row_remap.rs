//! Row remaps, which record where a rewrite put each row.
//!
//! Rows are numbered consecutively across a rewrite's input files, dead rows included. That is a row's *old number*.
//! Its *new number* counts across the output files in the same way.

use std::collections::HashMap;

use arrow::array::RecordBatch;
use differential_deltalake_core::row::fingerprint::Fingerprint;
use differential_deltalake_core::row::layout::Layout;
use serde::{Deserialize, Serialize};

use super::job::{MAX_TASK_ROWS, Owners};
use crate::message::{FileId, LiveFile, Positions};

/// The new number of a row that was already dead.
const NOWHERE: u32 = u32::MAX;

/// Files, each with the number of its first row.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FileSpans(Vec<(u32, FileId)>);

impl FileSpans {
    pub fn locate(&self, number: u32) -> (FileId, u32) {
        let (first, file) = self.0[self.0.partition_point(|(first, _)| *first <= number) - 1];
        (file, number - first)
    }
}

/// The part of a remap that holds the rows which one writer owns.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WriterRemap {
    pub inputs: FileSpans,
    pub outputs: FileSpans,
    /// Each row's fingerprint, old number and new number.
    pub rows: Vec<(Fingerprint, u32, u32)>,
    /// Parallel to `rows` if the stream has a sequence column, and otherwise empty.
    pub sequences: Vec<i128>,
}

/// Some rows of a [`WriterRemap`], to be looked up by their old locations.
pub struct RemapLookup {
    firsts: HashMap<FileId, u32>,
    outputs: FileSpans,
    sorted: Vec<(u32, u32)>,
}

impl RemapLookup {
    pub fn new(remap: &WriterRemap, mut rows: Vec<(u32, u32)>) -> Self {
        rows.sort_unstable();
        Self {
            firsts: remap.inputs.0.iter().map(|(first, file)| (*file, *first)).collect(),
            outputs: remap.outputs.clone(),
            sorted: rows,
        }
    }

    pub fn get(&self, (file, position): (FileId, u32)) -> Option<(FileId, u32)> {
        let at = self.sorted.binary_search_by_key(&(self.firsts.get(&file)? + position), |(from, _)| *from).ok()?;
        Some(self.outputs.locate(self.sorted[at].1))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RowRemap {
    inputs: FileSpans,
    outputs: FileSpans,
    /// For each old number, the new.
    to: Vec<u32>,
    written: u32,
    seed: u64,
    by_owner: Vec<Vec<(Fingerprint, u32, u32)>>,
    sequences_by_owner: Vec<Vec<i128>>,
}

impl RowRemap {
    pub fn new(inputs: &[LiveFile], owners: Option<Owners>) -> Self {
        let mut remap = Self::default();
        let mut first = 0;
        for live in inputs {
            remap.inputs.0.push((first, live.file.id));
            first += live.file.rows as u32;
        }
        // The row counts come from the log and are not checked until the files are opened, so the reservation is
        // capped.
        remap.to.reserve(u64::from(first).min(MAX_TASK_ROWS) as usize);
        if let Some(Owners { seed, workers }) = owners {
            let share = inputs.iter().map(LiveFile::live_rows).sum::<u64>().min(MAX_TASK_ROWS) as usize / workers;
            (remap.seed, remap.by_owner) =
                (seed, (0..workers).map(|_| Vec::with_capacity(share + share / 32)).collect());
            remap.sequences_by_owner = vec![Vec::new(); workers];
        }
        remap
    }

    /// The old number of the first row of the `nth` input.
    pub fn first_of(&self, nth: usize) -> u32 {
        self.inputs.0[nth].0
    }

    /// Records that the rows of `batch`, whose old numbers are `from`, come next in `file`.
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
                if layout.sequence.is_some() {
                    self.sequences_by_owner[key.owner(workers)].push(layout.sequence(batch, row).unwrap_or(i128::MIN));
                }
            }
            self.written += 1;
        }
    }

    /// Translates positions in the input files into positions in the output files.
    pub fn translate(&self, positions: &mut Positions) {
        for (first, file) in &self.inputs.0 {
            let numbers =
                positions.remove(file).into_iter().flatten().filter_map(|at| self.to.get((first + at) as usize));
            for (file, at) in numbers.filter(|to| **to != NOWHERE).map(|to| self.outputs.locate(*to)) {
                positions.entry(file).or_default().insert(at);
            }
        }
    }

    /// Takes each writer's part of the remap, in the order of the workers.
    pub fn take_writer_remaps(&mut self) -> impl Iterator<Item = WriterRemap> + '_ {
        self.by_owner.drain(..).zip(self.sequences_by_owner.drain(..)).map(|(rows, sequences)| WriterRemap {
            sequences,
            inputs: self.inputs.clone(),
            outputs: self.outputs.clone(),
            rows,
        })
    }
}
