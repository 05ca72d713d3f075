//! Worker 0's side of reading files on all workers: it divides files into splits, and collects what became of them.
//!
//! Worker 0 keeps a file's epoch open until all its splits are read, so a split that fails commits nothing of its file.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use differential_deltalake_core::error::Result;

use super::input_file::{FileOrigin, SharedFile};
use super::plan::PlannedFile;
use super::split_reader::{FileSplit, SplitOutcome};
use crate::kafka::split::TopicOutcome;

/// A smaller file is not worth a message and a thread, and a Parquet file gets a split for each of these.
const MIN_SPLIT_BYTES: u64 = 2 << 20;

/// Each file, or split of one, has this many line numbers.
const LINES_PER_SPLIT: u64 = 1 << 36;

/// The outcomes that have arrived, by their splits' first lines.
pub type SplitOutcomes = Rc<RefCell<BTreeMap<u64, SplitOutcome>>>;

pub struct SplitAssigner {
    workers_per_process: usize,
    /// The processes that have found every file so far.
    processes: Vec<usize>,
    turn: usize,
    next_line: u64,
    outcomes: SplitOutcomes,
    /// For each file that is being read, oldest first, its splits that have not been read.
    assigned: VecDeque<Vec<FileSplit>>,
}

/// What has happened to the oldest file since it was last asked for.
#[derive(Default)]
pub struct FileProgress {
    pub rows: u64,
    /// The splits that another process could not find, and that must be sent again.
    pub reassigned: Vec<FileSplit>,
    /// The processes that get no more splits for that reason.
    pub missing: Vec<usize>,
    pub is_done: bool,
}

impl SplitAssigner {
    pub fn new(workers: usize, workers_per_process: usize, outcomes: SplitOutcomes) -> Self {
        let processes = (0..workers / workers_per_process).collect();
        Self { workers_per_process, processes, turn: 0, next_line: 0, outcomes, assigned: VecDeque::new() }
    }

    pub fn files_in_flight(&self) -> usize {
        self.assigned.len()
    }

    /// Whether every process has a file to read. A process parses one text file on all its cores.
    pub fn is_full(&self) -> bool {
        self.assigned.len() >= self.processes.len()
    }

    /// The first line of the next file or split.
    pub fn take_lines(&mut self) -> u64 {
        self.next_line = self.next_line.wrapping_add(LINES_PER_SPLIT);
        self.next_line
    }

    /// Divides a file into splits, which the caller must send. `None` if worker 0 had better read it itself.
    pub fn assign(&mut self, PlannedFile { part, reader, .. }: &PlannedFile, epoch: u64) -> Option<Vec<FileSplit>> {
        let most = (part.extent.end.saturating_sub(part.extent.start) / MIN_SPLIT_BYTES) as usize;
        // Each reader of a remote file would download all of it.
        let is_divisible = reader.is_of_parquet() && matches!(part.file.origin, FileOrigin::Local(_));
        let count = most.min(if is_divisible { self.processes.len() * self.workers_per_process } else { 1 });
        if count == 0 || (count == 1 && self.processes.len() == 1) {
            return None;
        }
        let file = SharedFile::of(&part.file)?;
        let split = |nth| {
            self.turn += 1;
            let (process, thread) = (self.turn % self.processes.len(), self.turn / self.processes.len());
            FileSplit {
                worker: self.processes[process] * self.workers_per_process + thread % self.workers_per_process,
                epoch,
                first_line: self.take_lines(),
                file: file.clone(),
                extent: part.extent,
                reader: reader.part(nth, count),
            }
        };
        let splits: Vec<_> = (0..count).map(split).collect();
        self.assigned.push_back(splits.clone());
        Some(splits)
    }

    /// The outcome of a topic's split, once it has come.
    pub fn take_records(&self, first_line: u64) -> Option<Result<TopicOutcome>> {
        match self.outcomes.borrow_mut().remove(&first_line)? {
            SplitOutcome::Records(outcome) => Some(Ok(*outcome)),
            SplitOutcome::Failed(error) | SplitOutcome::NotFound(error) => Some(Err(error)),
            SplitOutcome::Read(_) => None,
        }
    }

    /// Takes the outcomes of the oldest file's splits, and forgets the file once all are read.
    pub fn poll(&mut self) -> Result<FileProgress> {
        let (mut progress, mut unread) = (FileProgress::default(), Vec::new());
        for mut split in self.assigned.pop_front().unwrap_or_default() {
            let (process, thread) = (split.worker / self.workers_per_process, split.worker % self.workers_per_process);
            let mut outcomes = self.outcomes.borrow_mut();
            match outcomes.remove(&split.first_line) {
                None => unread.push(split),
                Some(SplitOutcome::Read(rows)) => progress.rows += rows,
                Some(SplitOutcome::NotFound(_)) if process > 0 => {
                    progress.missing.extend(self.processes.extract_if(.., |own| *own == process));
                    split.worker = thread;
                    progress.reassigned.push(split.clone());
                    unread.push(split);
                }
                Some(SplitOutcome::NotFound(error) | SplitOutcome::Failed(error)) if unread.is_empty() => {
                    return Err(error);
                }
                // An earlier split may fail too, and its error goes first.
                Some(failure) => {
                    outcomes.insert(split.first_line, failure);
                    unread.push(split);
                }
            }
        }
        progress.is_done = unread.is_empty();
        if !progress.is_done {
            self.assigned.push_front(unread);
        }
        Ok(progress)
    }
}
