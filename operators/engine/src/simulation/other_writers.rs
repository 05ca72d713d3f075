//! What other programs do to the simulated table.

use std::sync::Arc;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};
use arrow::datatypes::{DataType, Field, Fields, Schema};
use differential_deltalake_core::options::WriteMode;
use differential_deltalake_core::row::layout::Layout;
use rand::prelude::*;
use roaring::RoaringBitmap;

use super::model::ModelRow;
use super::table::{ADDED_COLUMN, Actions, FOREIGN_VALUES, SimulatedFiles, SimulatedTable};
use super::{Sabotage, World};

impl World {
    /// A vacuum with no retention. It spares what the runs of `generations` have staged, as a real one does for a day.
    pub fn vacuum(&mut self, generations: impl Iterator<Item = usize>) {
        let (table, deletes_staged) = (&mut self.table, self.sabotage == Some(Sabotage::VacuumStaged));
        let running: Vec<_> = generations.map(|generation| format!("{generation}-")).collect();
        let is_unreferenced = |path: &String| {
            let is_staged = !table.rows.contains_key(path) && running.iter().any(|run| path.starts_with(run));
            !table.live.contains_key(path) && (!is_staged || deletes_staged)
        };
        table.vacuumed.extend(table.data.extract_if(.., |path, _| is_unreferenced(path)).map(|(path, _)| path));
    }

    /// Removes every commit but the last, as a cleanup after a checkpoint does.
    pub fn clean_log(&mut self) {
        self.note(format_args!("the log is cleaned up"));
        self.table.cleaned = self.table.log.len() as u64 - 1;
    }

    /// Removes the table's folder. The next run creates a new table there, and feeds the story from its beginning.
    pub fn replace_table(&mut self) {
        self.note(format_args!("the table is replaced"));
        let new = SimulatedTable::new(
            self.stream,
            self.table.layout.table_spec.buckets.is_some(),
            self.table.generation() + 1,
            self.rng.random(),
        );
        let old = std::mem::replace(&mut self.table, new);
        self.table.vacuumed.extend(old.vacuumed.into_iter().chain(old.data.into_keys()));
        self.history.clear();
    }

    /// Sets a property, and adds a nullable column if the stream can go on after that.
    fn alter(&mut self) {
        let layout = self.table.layout.clone();
        let may_add = matches!(self.stream.mode, WriteMode::Append | WriteMode::Upsert);
        if may_add && layout.table.index_of(ADDED_COLUMN).is_err() {
            let added = Arc::new(Field::new(ADDED_COLUMN, DataType::Int64, true));
            let columns = Schema::new(layout.table.fields().iter().cloned().chain([added]).collect::<Fields>());
            let table_spec = layout.table_spec.with_columns(&columns).unwrap();
            self.table.layout = Arc::new(Layout::new(table_spec, layout.options.clone()).unwrap());
            self.table.versions.clear();
        }
        self.commit(Actions { operation: "ALTER", ..Actions::default() });
    }

    /// Returns to an earlier version whose files are still there.
    fn restore(&mut self) {
        // A revived row may be older than its key's tombstone, and a mirror's repair must not meet the bad epoch.
        if self.stream.sequenced || (self.stream.mirrors() && self.story.bad_epoch.is_some()) {
            return;
        }
        let table = &self.table;
        let whole = table.versions.iter().filter(|(_, files)| files.keys().all(|path| table.data.contains_key(path)));
        let Some((version, target)) = whole.choose(&mut self.rng) else { return };
        let only_in = |these: &SimulatedFiles, others: &SimulatedFiles| -> SimulatedFiles {
            let only = these.iter().filter(|(path, dead)| others.get(*path) != Some(dead));
            only.map(|(path, dead)| (path.clone(), dead.clone())).collect()
        };
        let (removed, added) = (only_in(&table.live, target), only_in(target, &table.live));
        let changes_data = !(removed.is_empty() && added.is_empty());
        let undoes = changes_data && table.log[version + 1..].iter().any(|later| later.epochs.is_some());
        self.commit(Actions { operation: "RESTORE", changes_data, undoes, removed, added, ..Actions::default() });
    }

    /// Another program rewrites files, changes rows or metadata, or commits nothing at all.
    pub fn foreign_commit(&mut self) {
        if self.rng.random_bool(0.1) {
            return self.restore();
        } else if self.rng.random_bool(0.15) {
            return self.alter();
        } else if self.stream.mode == WriteMode::Upsert && self.rng.random_bool(0.6) {
            return self.edit();
        }
        let own = self.table.live.iter().filter(|(path, _)| !path.starts_with("APPEND"));
        let removed: SimulatedFiles =
            own.filter(|_| self.rng.random_bool(0.7)).map(|(path, dead)| (path.clone(), dead.clone())).collect();
        let rows: Vec<_> = removed.keys().map(|path| self.table.live_rows(path)).collect();
        let rows = concat_batches(&self.table.layout.updates, &rows).unwrap();
        let mut order: Vec<_> = (0..rows.num_rows() as u32).collect();
        order.shuffle(&mut self.rng);
        let mut actions = Actions { operation: "OPTIMIZE", removed, ..Actions::default() };
        if !order.is_empty() && self.rng.random_bool(0.2) {
            if !self.stream.mode.deletes() {
                actions = Actions { operation: "APPEND", changes_data: true, ..Actions::default() };
            } else if self.stream.mirrors() && self.story.bad_epoch.is_none() {
                actions = Actions { operation: "TAMPER", changes_data: true, ..actions };
                for row in order.iter_mut().step_by(2) {
                    *row = 0;
                }
            }
        }
        for order in order.chunks(self.rng.random_range(3..20)) {
            self.add_file(&mut actions, take_record_batch(&rows, &UInt32Array::from(order.to_vec())).unwrap());
        }
        self.commit(actions);
    }

    /// Deletes rows by vector or by rewriting their file, brings dead rows back, and inserts rows with any key.
    fn edit(&mut self) {
        let mut actions = Actions { operation: "MERGE", changes_data: true, ..Actions::default() };
        for (path, dead) in self.table.live.clone() {
            let (rows, how) = (self.table.data[&path].clone(), self.rng.random_range(0..10));
            let picked: RoaringBitmap = (0..rows.num_rows() as u32).filter(|_| self.rng.random_bool(0.5)).collect();
            match how {
                0 | 1 => {
                    actions.added.insert(path.clone(), Arc::new(&*dead | picked));
                }
                // A revived row may be older than its key's tombstone, which the model leaves open.
                2 if !self.stream.sequenced => {
                    actions.added.insert(path.clone(), Arc::new(picked));
                }
                3 | 4 if !picked.is_subset(&dead) => {
                    let kept = UInt32Array::from_iter_values(picked - &*dead);
                    self.add_file(&mut actions, take_record_batch(&rows, &kept).unwrap());
                }
                5 => {}
                _ => continue,
            }
            actions.removed.insert(path, dead);
        }
        let mut rows: Vec<_> = (0..self.rng.random_range(0..4)).map(|_| ModelRow::random(&mut self.rng)).collect();
        let tombstones = &self.history.last().unwrap().tombstones;
        let has_added_column = self.table.layout.table.index_of(ADDED_COLUMN).is_ok();
        for row in &mut rows {
            row.s = row.s.max(tombstones.get(&row.k).copied());
            if has_added_column {
                row.v += FOREIGN_VALUES;
            }
        }
        if !rows.is_empty() {
            let rows = self.table.encoder.encode(rows.iter()).unwrap();
            let columns = rows.columns().iter().chain(has_added_column.then_some(&rows["v"])).cloned().collect();
            self.add_file(&mut actions, RecordBatch::try_new(self.table.layout.updates.clone(), columns).unwrap());
        }
        self.commit(actions);
    }

    fn add_file(&mut self, actions: &mut Actions, rows: RecordBatch) {
        let path = format!("{}-{}-{}-{}", actions.operation, self.table.id, self.table.log.len(), actions.added.len());
        self.table.data.insert(path.clone(), rows);
        actions.added.insert(path, Arc::default());
    }
}
