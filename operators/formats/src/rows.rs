//! A batch of a file's rows, with its change event metadata and its bad records.

use arrow::array::{BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use differential_deltalake_core::error::Result;

use crate::parse_error::{BadRecord, damaged};

pub struct FileRows {
    pub batch: RecordBatch,
    /// Set for change events. Other rows are inserts.
    pub diffs: Option<Vec<i64>>,
    /// Each row's line number, if the file is text.
    pub lines: Vec<u64>,
    /// The row and column of each value that an event leaves out as unchanged.
    pub unchanged: Vec<(usize, usize)>,
    /// The rows whose key changed. The row before each deletes the old key.
    pub moved: Vec<usize>,
    /// The rows that are deletes, or creates that leave values out, each with its position in the database's log.
    pub positions: Vec<(usize, u64)>,
    /// The rows that have no key, and stand for the deletion of every key.
    pub truncates: Vec<usize>,
    /// The records that were left out.
    pub bad: Vec<BadRecord>,
}

impl From<RecordBatch> for FileRows {
    fn from(batch: RecordBatch) -> Self {
        let (lines, unchanged, moved, positions, truncates, bad) = Default::default();
        Self { batch, diffs: None, lines, unchanged, moved, positions, truncates, bad }
    }
}

impl FileRows {
    pub fn diff(&self, row: usize) -> i64 {
        self.diffs.as_ref().map_or(1, |diffs| diffs[row])
    }

    pub fn position(&self, row: usize) -> Option<u64> {
        self.positions.binary_search_by_key(&row, |(row, _)| *row).ok().map(|at| self.positions[at].1)
    }

    /// Returns the rows that are `kept`. The bad records move to the result.
    pub fn only(&mut self, kept: &[bool]) -> Result<Self> {
        fn select<T: Copy>(all: &[T], kept: &[bool]) -> Vec<T> {
            all.iter().zip(kept).filter(|(_, kept)| **kept).map(|(item, _)| *item).collect()
        }
        let places = select(&(0..kept.len()).collect::<Vec<_>>(), kept);
        let place = |row: &usize| places.binary_search(row).ok();
        let batch = filter_record_batch(&self.batch, &BooleanArray::from(kept.to_vec()));
        Ok(Self {
            batch: batch.map_err(damaged)?,
            diffs: self.diffs.as_ref().map(|diffs| select(diffs, kept)),
            lines: select(&self.lines, kept),
            unchanged: self.unchanged.iter().filter_map(|(row, column)| Some((place(row)?, *column))).collect(),
            moved: self.moved.iter().filter_map(place).collect(),
            positions: self.positions.iter().filter_map(|(row, position)| Some((place(row)?, *position))).collect(),
            truncates: self.truncates.iter().filter_map(place).collect(),
            bad: std::mem::take(&mut self.bad),
        })
    }
}
