//! Arrow rows with their diffs.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{DataType, Int64Type};
use serde::{Deserialize, Serialize};

use crate::error::{Result, bail, error};
use crate::row::conform::Conformer;
use crate::row::schema::{names, position};
use crate::row::wire::WireBatch;

/// With `last_wins`, the diff of a row that a database's snapshot read. The row wins or loses by its sequence, but its
/// key keeps the sequence that it had. A transaction that was open during the snapshot arrives later with a lower
/// sequence, and must still win.
pub const SNAPSHOT_DIFF: i64 = 2;

/// With `last_wins`, the diff of a delete whose key may be a connector's filler for a missing value. It must match a
/// row or a tombstone.
pub const DOUBTFUL_DELETE_DIFF: i64 = -2;

/// With `last_wins`, the diff of a delete that has only its key, as a topic's record with no value has. If it has no
/// sequence, it deletes the key whatever its sequence is.
pub const KEY_DELETE_DIFF: i64 = -3;

/// A record batch, and for each row how many copies it adds or, if negative, retracts.
///
/// Its epoch is the time of the timely message that carries it. Cloning it copies no rows, and it can
/// be exchanged between processes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DiffBatch {
    batch: WireBatch,
    diffs: Arc<[i64]>,
    /// The first row's position in its input.
    first_line: u64,
}

impl DiffBatch {
    /// Rows with one diff each.
    pub fn new(batch: RecordBatch, diffs: impl Into<Arc<[i64]>>) -> Result<Self> {
        let diffs = diffs.into();
        if diffs.len() != batch.num_rows() {
            bail!(Data, "a batch has {} rows and {} diffs; give each row one diff", batch.num_rows(), diffs.len());
        }
        Ok(Self { batch: batch.into(), diffs, first_line: 0 })
    }

    /// Inserts each row once.
    pub fn inserts(batch: RecordBatch) -> Self {
        Self { diffs: std::iter::repeat_n(1, batch.num_rows()).collect(), batch: batch.into(), first_line: 0 }
    }

    /// Takes the diffs out of an integer column, which is then not stored.
    pub fn from_column(mut batch: RecordBatch, column: &str) -> Result<Self> {
        let diffs = take_integers(&mut batch, column, "diff")?;
        Self::new(batch, diffs)
    }

    /// The rows.
    pub fn batch(&self) -> &RecordBatch {
        &self.batch
    }

    /// Each row's diff.
    pub fn diffs(&self) -> &[i64] {
        &self.diffs
    }

    /// The first row's position in its input.
    #[doc(hidden)]
    pub fn first_line(&self) -> u64 {
        self.first_line
    }

    /// Removes a column of epochs from `batch`.
    #[doc(hidden)]
    pub fn take_epochs(batch: &mut RecordBatch, column: &str) -> Result<Vec<i64>> {
        take_integers(batch, column, "epoch")
    }

    /// Replaces the rows with equally many others, and keeps the diffs.
    #[doc(hidden)]
    pub fn with_rows(&self, batch: RecordBatch) -> Self {
        Self { batch: batch.into(), diffs: self.diffs.clone(), first_line: self.first_line }
    }

    #[doc(hidden)]
    pub fn slice(&self, rows: std::ops::Range<usize>) -> Self {
        let (batch, first_line) =
            (self.batch.slice(rows.start, rows.len()).into(), self.first_line + rows.start as u64);
        Self { batch, diffs: self.diffs[rows].into(), first_line }
    }

    /// Sets the rows' position in their input, for a sink in which a key's last update wins.
    #[doc(hidden)]
    pub fn at_line(self, first_line: u64) -> Self {
        Self { first_line, ..self }
    }
}

fn take_integers(batch: &mut RecordBatch, column: &str, role: &str) -> Result<Vec<i64>> {
    let fields = batch.schema_ref().fields();
    let missing = || error!(Schema, "there is no {role} column {column:?}; the columns are {}", names(fields));
    let array = batch.remove_column(position(fields, column).ok_or_else(missing)?);
    if !array.data_type().is_integer() && !array.is_empty() {
        bail!(Schema, "the {role} column `{column}` is {}; use a column of integers", array.data_type());
    }
    if array.null_count() > 0 {
        bail!(Data, "the {role} column `{column}` has a null; give every row its {role}");
    }
    let integers = Conformer { column, truncate: false }.conform(&array, &DataType::Int64)?;
    Ok(integers.as_primitive::<Int64Type>().values().to_vec())
}
