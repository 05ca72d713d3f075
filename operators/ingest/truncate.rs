//! Turns a truncate event into a delete of every key: those of the table, and those that the file has brought so far.
//!
//! The deletes have the event's sequence, so a truncate that is delivered again spares the rows that came after it.

use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, UInt32Array};
use arrow::compute::{filter, take};
use arrow::datatypes::Schema;

use super::format::Rows;
use crate::error::{Result, error};
use crate::options::SinkOptions;
use crate::row::conform::Conformer;
use crate::row::layout::{Layout, find_all};
use crate::table::feed::fetch::live_files;
use crate::table::read::{Pick, Reader};
use crate::table::runtime;
use crate::table::snapshot::Snapshot;
use crate::table::store::Store;

pub struct Truncater {
    /// The positions of the merge keys in the file's batches.
    positions: Vec<usize>,
    /// Batches of the keys that may have a row.
    keys: Vec<Vec<ArrayRef>>,
}

fn failed(cause: arrow::error::ArrowError) -> crate::Error {
    error!(Data, "a truncate cannot be applied ({cause}); load the later events into a new table")
}

impl Truncater {
    /// Reads the keys of the table, which must hold all that came before the file, whose batches have `schema`.
    pub fn new(schema: &Schema, options: &SinkOptions) -> Result<Self> {
        let (positions, mut keys) = (find_all(schema.fields(), "merge_keys", &options.merge_keys)?, Vec::new());
        runtime::apart(|| {
            let store = &Store::open(&options.location)?;
            let snapshot = Snapshot::existing(store)?;
            if snapshot.files()?.is_empty() {
                return Ok(());
            }
            let layout = &Arc::new(Layout::new(snapshot.shape().blueprint_for(options)?, options.clone())?);
            let files = live_files(store, &snapshot, layout)?;
            let all: Vec<_> = files.iter().map(|(file, dead)| (file, Pick::Except(dead))).collect();
            let columns = &find_all(layout.table.fields(), "merge_keys", &options.merge_keys)?;
            Reader { store, layout, columns }.read(&all, &mut |rows| {
                let columns = rows.batch.columns().iter().zip(positions.iter().map(|at| schema.field(*at)));
                let conform = |(column, field): (_, &arrow::datatypes::Field)| {
                    Conformer { column: field.name(), truncate: false }.conform(column, field.data_type())
                };
                keys.push(columns.map(conform).collect::<Result<_>>()?);
                Ok(())
            })
        })?;
        Ok(Self { positions, keys })
    }

    /// The file's next rows, in order, with deletes in the place of each truncate.
    pub fn expand(&mut self, mut rows: Rows) -> Result<Vec<Rows>> {
        let (count, mut start, mut all) = (rows.batch.num_rows(), 0, Vec::new());
        for end in rows.truncates.clone().into_iter().chain([count]) {
            let before = rows.only(&(0..count).map(|row| (start..end).contains(&row)).collect::<Vec<_>>())?;
            let inserts: BooleanArray = (0..before.batch.num_rows()).map(|row| Some(before.diff(row) > 0)).collect();
            let keys = self.positions.iter().map(|at| filter(before.batch.column(*at), &inserts));
            self.keys.push(keys.collect::<Result<_, _>>().map_err(failed)?);
            all.push(before);
            for keys in self.keys.extract_if(.., |_| end < count) {
                let length = keys[0].len();
                let copies = UInt32Array::from_value(end as u32, length);
                let column = |(at, column): (usize, &ArrayRef)| match self.positions.iter().position(|own| *own == at) {
                    Some(nth) => Ok(keys[nth].clone()),
                    None => take(column, &copies, None),
                };
                let columns = rows.batch.columns().iter().enumerate().map(column).collect::<Result<_, _>>();
                let batch =
                    columns.and_then(|columns| RecordBatch::try_new(rows.batch.schema(), columns)).map_err(failed)?;
                all.push(Rows { diffs: Some(vec![-1; length]), lines: vec![rows.lines[end]; length], ..batch.into() });
            }
            start = end + 1;
        }
        Ok(all)
    }
}
