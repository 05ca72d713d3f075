//! Expands a truncate event into a delete of every key, both in the table and earlier in the file.
//!
//! The deletes carry the event's sequence, so a redelivered truncate spares the rows that came after it.

use arrow::array::{ArrayRef, BooleanArray, RecordBatch, UInt32Array};
use arrow::compute::{filter, take};
use arrow::datatypes::Schema;
use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::options::SinkConfig;
use differential_deltalake_core::row::conform::Conformer;
use differential_deltalake_core::row::table_layout::find_all;
use differential_deltalake_delta::row_finder::RowFinder;
use differential_deltalake_delta::runtime;
use differential_deltalake_formats::FileRows;

pub struct Truncater {
    /// The positions of the merge keys in the file's batches.
    positions: Vec<usize>,
    /// Batches of the keys that may have a row.
    keys: Vec<Vec<ArrayRef>>,
}

fn failed(cause: arrow::error::ArrowError) -> differential_deltalake_core::error::Error {
    error!(Data, "a truncate cannot be applied ({cause}); load the later events into a new table")
}

impl Truncater {
    /// Reads the table's keys. All input before this file must be committed. `schema` is that of the file's batches.
    pub fn new(schema: &Schema, options: &SinkConfig) -> Result<Self> {
        let (positions, mut keys) = (find_all(schema.fields(), "merge_keys", &options.merge_keys)?, Vec::new());
        runtime::on_own_thread(|| {
            let mut finder = RowFinder::new(options, 0, 1)?;
            finder.refresh()?;
            finder.scan(&options.merge_keys, &mut |rows| {
                let columns = rows.columns().iter().zip(positions.iter().map(|at| schema.field(*at)));
                let conform = |(column, field): (_, &arrow::datatypes::Field)| {
                    Conformer { column: field.name(), truncate: false }.conform(column, field.data_type())
                };
                keys.push(columns.map(conform).collect::<Result<_>>()?);
                Ok(())
            })
        })?;
        Ok(Self { positions, keys })
    }

    /// Returns the rows in order, with each truncate replaced by deletes.
    pub fn expand(&mut self, mut rows: FileRows) -> Result<Vec<FileRows>> {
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
                all.push(FileRows {
                    diffs: Some(vec![-1; length]),
                    lines: vec![rows.lines[end]; length],
                    ..batch.into()
                });
            }
            start = end + 1;
        }
        Ok(all)
    }
}
