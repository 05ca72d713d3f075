//! Reads a Parquet file's rows, and converts them to the planned types.

use std::fs::File;

use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::row::conform::Conformer;
use differential_deltalake_core::row::schema::ByName;

use super::{BoundColumn, InputReader};
use crate::inference::parquet::open_parquet;
use crate::parse_error::damaged;
use crate::rows::FileRows;

impl InputReader {
    pub(super) fn parquet(&self, file: File, deliver: &mut dyn FnMut(FileRows, u64) -> Result<()>) -> Result<()> {
        let size = file.metadata().map_or(0, |metadata| metadata.len());
        let (reader, decoding) = open_parquet(file)?;
        let in_file = ByName::new(reader.schema().fields());
        let find = |BoundColumn { column, .. }: &BoundColumn| {
            let missing = || error!(Data, "it no longer has the column `{}`; load it once it is complete", column.name);
            in_file.position(&column.name).ok_or_else(missing)
        };
        let order = self.columns.iter().map(find).collect::<Result<Vec<_>>>()?;
        let (all, groups) =
            (reader.metadata().file_metadata().num_rows().max(1) as f64, reader.metadata().row_groups());
        let (nth, count) = self.part;
        let own = nth * groups.len() / count..(nth + 1) * groups.len() / count;
        let mut done: usize = groups[..own.start].iter().map(|group| group.num_rows() as usize).sum();
        for batch in reader.with_row_groups(own.collect()).build().map_err(damaged)? {
            for batch in batch.and_then(|batch| decoding.finish(batch, false)).map_err(damaged)? {
                let columns = self.columns.iter().zip(&order).map(|(BoundColumn { column, .. }, at)| {
                    Conformer { column: &column.name, truncate: column.truncate_timestamps }
                        .conform(batch.column(*at), &column.data_type)
                });
                let columns = columns
                    .collect::<Result<_>>()
                    .map_err(|error| error.at(format_args!("rows {} to {}", done + 1, done + batch.num_rows())))?;
                let rows = self.reject_violations(self.rows(columns, batch.num_rows())?, done)?;
                done += batch.num_rows();
                deliver(rows, (size as f64 * done as f64 / all) as u64)?;
            }
        }
        Ok(())
    }
}
