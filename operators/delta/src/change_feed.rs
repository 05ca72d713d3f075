//! Writes a commit's files of the change data feed.
//!
//! Deleted rows are read back from the data pages that hold them, so they are exact whatever values the input's
//! retractions had. Without merge keys a retraction equals its row, which then need not be read. If a key both loses and
//! gains a row, the two are recorded as an update.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, StringArray};
use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::fingerprint::Fingerprint;
use differential_deltalake_engine::compaction::job::ChangedRows;
use differential_deltalake_engine::message::{DataFile, FileGroup};

use crate::compaction::rewrite::Rewriter;
use crate::data_files::encode::NewFile;
use crate::data_files::read::{DataFileReader, ReadRows, RowSelector};

impl Rewriter<'_> {
    /// Stores the change files that record `changes`, with separate files for each partition.
    pub fn change_files(&mut self, changes: &ChangedRows) -> Result<Vec<DataFile>> {
        let Self { store, layout, on_rows, .. } = *self;
        let seed = self.seed();
        let deleted = changes.deleted.iter().map(|(file, rows)| (file, RowSelector::Only(rows)));
        let files: Vec<_> = deleted.chain(changes.inserted.iter().map(|file| (file, RowSelector::All))).collect();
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

        let mut partitions = BTreeMap::<_, (&FileGroup, Vec<_>, Vec<_>)>::new();
        for (group, batch) in &changes.retracted {
            partitions.entry(group.logged_partition()).or_insert((group, Vec::new(), Vec::new())).1.push(batch);
        }
        for own @ (DataFile { group, .. }, _) in files {
            partitions.entry(group.logged_partition()).or_insert((group, Vec::new(), Vec::new())).2.push(own);
        }
        let mut stored = Vec::new();
        for (group, retracted, files) in partitions.into_values() {
            let mut open: Option<NewFile<_>> = None;
            let mut write = |batch: RecordBatch, is_deleted: bool| {
                let (alone, paired) =
                    if is_deleted { ("delete", "update_preimage") } else { ("insert", "update_postimage") };
                let mut keys = layout.identities(&batch, seed);
                let kind = |row| if !updated.is_empty() && updated.contains(&keys.row(row)) { paired } else { alone };
                let kinds: ArrayRef = Arc::new(StringArray::from_iter_values((0..batch.num_rows()).map(kind)));
                let file = open.get_or_insert_with(|| NewFile::changes(layout, group.clone()));
                file.write(&[batch.columns(), &[kinds]].concat())?;
                if let Some(full) = open.take_if(|file| file.size() >= layout.options.target_file_size) {
                    stored.push(full.store(store, (self.new_id)())?);
                }
                on_rows(batch.num_rows() as u64)
            };
            for batch in retracted {
                write(layout.recast(batch)?, true)?;
            }
            DataFileReader { store, layout, columns: &layout.all() }
                .read(&files, &mut |ReadRows { nth, batch, .. }| {
                    write(batch, matches!(files[nth].1, RowSelector::Only(_)))
                })?;
            if let Some(file) = open {
                stored.push(file.store(store, (self.new_id)())?);
            }
        }
        Ok(stored)
    }
}
