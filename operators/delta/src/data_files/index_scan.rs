//! Reads the table's rows as fingerprints and positions, to build or repair the index.

use std::collections::HashSet;
use std::sync::Arc;

use differential_deltalake_core::error::{Error, Result};
use differential_deltalake_core::row::layout::{Layout, sequence_at};
use differential_deltalake_engine::message::{FileId, Scan, ScannedRows};

use super::open_file;
use super::read::{DataFileReader, ReadRows, RowSelector};
use crate::store::Store;

pub struct IndexScanner<'a> {
    pub store: &'a Store,
    pub layout: &'a Layout,
    pub seed: u64,
}

impl IndexScanner<'_> {
    /// Delivers the scanned rows in batches, until `deliver` fails. Returns the files that the store no longer has:
    /// another program may have replaced and vacuumed them since the log was read.
    pub fn scan(
        &self,
        mut scan: Scan,
        deliver: &mut dyn FnMut(ScannedRows) -> Result<()>,
    ) -> Result<Vec<(FileId, Error)>> {
        for batch in &scan.tombstones {
            deliver(ScannedRows::of_tombstones(batch))?;
        }
        let mut missing = Vec::new();
        loop {
            let mut last = None;
            let read = self.files(&scan, &mut |nth, found| {
                last = found.positions.last().map(|position| (nth, *position)).or(last);
                deliver(found)
            });
            let Err(error) = read else { return Ok(missing) };
            // Skip the rows that were already delivered.
            if let Some((nth, position)) = last {
                scan.files.drain(..nth);
                Arc::make_mut(&mut scan.files[0].dead).insert_range(0..=position);
            }
            let paths = scan.files.iter().map(|live| live.file.path.as_str());
            let gone: HashSet<_> = self.store.block(self.store.missing(paths))?.into_iter().map(String::from).collect();
            if gone.is_empty() {
                return Err(error);
            }
            let gone = scan.files.extract_if(.., |live| gone.contains(&live.file.path));
            missing.extend(gone.map(|live| (live.file.id, open_file::missing(&live.file.path))));
        }
    }

    /// Delivers the rows of the files in order, each batch with the index of its file in `scan.files`.
    fn files(&self, scan: &Scan, deliver: &mut dyn FnMut(usize, ScannedRows) -> Result<()>) -> Result<()> {
        let Self { store, layout, seed } = *self;
        let whole_rows = scan.whole_rows && layout.keyed;
        // Read only what the index needs: the key columns first, and then the sequence column or all others.
        let mut columns = layout.index_positions();
        let rest: Vec<_> = layout.all().into_iter().filter(|at| whole_rows && !columns.contains(at)).collect();
        columns.extend(rest);
        let files: Vec<_> = scan.files.iter().map(|live| (&live.file, RowSelector::Except(&live.dead))).collect();
        DataFileReader { store, layout, columns: &columns }.read(&files, &mut |ReadRows { nth, positions, batch }| {
            let ((keys, rest), rows) = (batch.columns().split_at(layout.identity.len()), batch.num_rows());
            let whole = || layout.whole_rows(columns.iter().copied(), &batch, seed).all(rows);
            // A row that another program wrote with no sequence loses to any update.
            let sequences = || (0..rows).map(|row| sequence_at(&rest[0], row).unwrap_or(i128::MIN)).collect();
            deliver(
                nth,
                ScannedRows {
                    file: Some(files[nth].0.id),
                    keys: if layout.keyed { layout.keys(keys, seed).all(rows) } else { whole() },
                    positions,
                    whole_rows: if whole_rows { whole() } else { Vec::new() },
                    sequences: if layout.sequence.is_some() { sequences() } else { Vec::new() },
                    deleted_at: Vec::new(),
                },
            )
        })
    }
}
