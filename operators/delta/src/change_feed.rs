//! Writes a commit's files of the change data feed.
//!
//! Deleted rows are read back from the data pages that hold them, so they are exact whatever values the input's
//! retractions had. If a key both loses and gains a row, the two are recorded as an update.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};
use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::fingerprint::Fingerprint;
use differential_deltalake_engine::compaction::job::ChangedRows;
use differential_deltalake_engine::message::DataFile;

use crate::compaction::rewrite::Rewriter;
use crate::data_files::encode::NewFile;
use crate::data_files::read::{DataFileReader, ReadRows, RowSelector};

impl Rewriter<'_> {
    /// Stores the change files that record `changes`, with separate files for each partition.
    pub fn change_files(&mut self, changes: &ChangedRows) -> Result<Vec<DataFile>> {
        let Self { store, layout, on_rows, .. } = *self;
        let seed = self.seed();
        let deleted = changes.deleted.iter().map(|(file, rows)| (file, RowSelector::Only(rows)));
        let mut files: Vec<_> = deleted.chain(changes.inserted.iter().map(|file| (file, RowSelector::All))).collect();
        let (deleted, inserted) = files.split_at(changes.deleted.len());

        let (mut new_keys, mut updated) = (HashSet::<Fingerprint>::new(), HashSet::new());
        if let Some(listed) = &changes.updated {
            updated.extend(listed.iter());
        } else if layout.keyed && !inserted.is_empty() {
            let reader = DataFileReader { store, layout, columns: &layout.identity };
            let keys = |rows: ReadRows| layout.keys(rows.batch.columns(), seed).all(rows.positions.len());
            reader.read(inserted, &mut |rows| {
                on_rows(0)?;
                new_keys.extend(keys(rows));
                Ok(())
            })?;
            reader.read(deleted, &mut |rows| {
                on_rows(0)?;
                updated.extend(keys(rows).into_iter().filter(|key| new_keys.remove(key)));
                Ok(())
            })?;
        }
        drop(new_keys);

        files.sort_by(|a, b| a.0.group.logged_partition().cmp(b.0.group.logged_partition()));
        let mut stored = Vec::new();
        for files in files.chunk_by(|a, b| a.0.group.logged_partition() == b.0.group.logged_partition()) {
            let mut open: Option<NewFile<_>> = None;
            DataFileReader { store, layout, columns: &layout.all() }.read(
                files,
                &mut |ReadRows { nth, batch, .. }| {
                    let (alone, paired) = match files[nth].1 {
                        RowSelector::Only(_) => ("delete", "update_preimage"),
                        _ => ("insert", "update_postimage"),
                    };
                    let mut keys = layout.identities(&batch, seed);
                    let kind =
                        |row| if !updated.is_empty() && updated.contains(&keys.row(row)) { paired } else { alone };
                    let kinds: ArrayRef = Arc::new(StringArray::from_iter_values((0..batch.num_rows()).map(kind)));
                    let file = open.get_or_insert_with(|| NewFile::changes(layout, files[0].0.group.clone()));
                    file.write(&[batch.columns(), &[kinds]].concat())?;
                    if let Some(full) = open.take_if(|file| file.size() >= layout.options.target_file_size) {
                        stored.push(full.store(store, (self.new_id)())?);
                    }
                    on_rows(batch.num_rows() as u64)
                },
            )?;
            if let Some(file) = open {
                stored.push(file.store(store, (self.new_id)())?);
            }
        }
        Ok(stored)
    }
}
