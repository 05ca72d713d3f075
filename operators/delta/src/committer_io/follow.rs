//! Reads other writers' commits for the committer.

use std::collections::BTreeMap;

use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_core::options::{AfterRestore, WriteMode};
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_core::row::table_spec::TableSpec;
use differential_deltalake_core::row::{field_rules, schema};
use differential_deltalake_engine::log_requests::LogEntry;

use super::CommitLog;
use crate::log::CommitFile;
use crate::log::actions::{Add, decode_path};
use crate::log::live_files::is_tracked;
use crate::runtime;
use crate::stream::foreign_restores::ForeignRestore;
use crate::stream::progress::StreamCounter;

/// For each file that a range of commits names, by path in the store: its last `add`, or `None` if it was removed.
type LastActions = BTreeMap<String, Option<Add>>;

impl CommitLog {
    /// Reads the commits from `first` to the log's head.
    pub(super) fn read(&mut self, first: u64) -> Result<Option<LogEntry>> {
        let (store, mut before) = (self.store.clone(), self.anchor.clone());
        assert_eq!(first, before.version + 1, "the committer and its log are at one version");
        let (mut entry, mut changes) = (None::<LogEntry>, LastActions::new());
        loop {
            while let Some(commit) = store.block(CommitFile::read(&store, self.anchor.version + 1))? {
                let entry = entry.get_or_insert_default();
                (entry.version, entry.token) = (self.anchor.version + 1, commit.token());
                if self.staged.as_ref().is_some_and(|staged| entry.token == Some(staged.token)) {
                    return self.anchor.check_after_put(&store).map(|()| Some(std::mem::take(entry)));
                }
                if !self.apply_foreign_commit(commit, entry, &mut changes)? {
                    return before.check(&store).map(|()| Some(std::mem::take(entry)));
                }
            }
            // Check this last: a missing next version proves that we are at the head only if the log was neither
            // replaced nor cleaned up.
            before.check(&store)?;
            let Some(found) = &mut entry else { return Ok(None) };
            match self.apply(&changes, found) {
                // A later commit may have replaced a deletion vector, and a vacuum removed it.
                Err(_) if store.block(store.log.exists(&store, self.anchor.version + 1))? => {}
                applied => return applied.map(|()| entry),
            }
        }
    }

    /// Adds another writer's commit to `entry` and `changes`. Returns whether the sink can continue after it.
    fn apply_foreign_commit(
        &mut self,
        commit: CommitFile,
        entry: &mut LogEntry,
        changes: &mut LastActions,
    ) -> Result<bool> {
        let (version, mode) = (entry.version, self.options.write_mode);
        self.anchor.advance(commit.start.clone());
        entry.operation = commit.operation().into();
        entry.claims = commit.sets_txn(&StreamCounter::Generation.name(&self.options.app_id));
        entry.changes_data |= commit.changes_data();
        if entry.claims {
            return Ok(false);
        }
        if let Some(settled) =
            self.settled.filter(|_| !mode.mirrors() && self.options.after_restore != Some(AfterRestore::Skip))
        {
            let undo = ForeignRestore::of(&self.store, version, &commit)?.filter(|undo| undo.undoes(settled));
            entry.conflict = undo.map(|undo| undo.error(&self.options.app_id));
        }
        if self.options.follows_overwrites && commit.changes_data() && commit.operation() == "OVERWRITE" {
            let stop =
                error!(Conflict, "the table was overwritten in version {version}; start again to go on from there");
            entry.conflict.get_or_insert(stop);
        }
        // A history may have read the deleted rows already, and would write them again with their ends.
        if mode == WriteMode::History && commit.removes_rows() {
            let stop = error!(Conflict, "rows of the history were removed in version {version}; start again");
            entry.conflict.get_or_insert(stop.retryable(true));
        }
        entry.purges |= self.purges.read(&commit);
        self.later_state = commit.txn(&StreamCounter::State.name(&self.options.app_id)).or(self.later_state);
        if entry.conflict.is_none() && commit.alters_table() {
            let place = format!("another program changed the table in version {version} ({})", entry.operation);
            entry.conflict = self.apply_metadata_change(&commit, entry).err().map(|error| error.at(place));
        }
        entry.row_ids = commit.row_ids()?.or(entry.row_ids);
        self.timestamp = commit.timestamp();
        self.table_statistics = self.table_statistics.after_commit(&commit, self.options.target_file_size);
        changes.extend(commit.lines.iter().filter_map(|line| Some((decode_path(&line.remove.as_ref()?.path), None))));
        changes.extend(
            commit.lines.into_iter().filter_map(|line| line.add).map(|add| (decode_path(&add.path), Some(add))),
        );
        Ok(entry.conflict.is_none() && !(entry.changes_data && mode.mirrors()))
    }

    /// Applies `changes` to the live files, and lists the added and removed files in `entry`. Safe to retry after an
    /// error.
    fn apply(&mut self, changes: &LastActions, entry: &mut LogEntry) -> Result<()> {
        if let Some(id) = self.later_state {
            let layout = Layout::new((*self.layout.table_spec).clone(), self.options.clone())?;
            let horizon = self.options.tombstone_expiry(runtime::now());
            let new = self.store.block(self.manifest.adopt(&self.store, &layout, id, horizon))?;
            entry.tombstones.get_or_insert_default().extend(new.into_iter().map(Into::into));
            self.later_state = None;
        }
        let mut adds = Vec::new();
        for (path, add) in changes {
            let add = add.as_ref().filter(|add| is_tracked(&self.options, add));
            let dead = |add: &Add| add.deletion_vector.as_ref().map_or(0, |vector| vector.cardinality);
            let Some(id) = self.files.id_of(path) else {
                adds.extend(add.cloned());
                continue;
            };
            let old = self.files.add(id);
            match add {
                // The live rows are the same. Only the statistics, the tags or the location of the deletion vector
                // changed.
                Some(add)
                    if add.deletion_vector == old.deletion_vector
                        || (!entry.changes_data && dead(add) == dead(old)) =>
                {
                    self.files.update(id, add.clone(), false);
                }
                Some(add) if entry.changes_data => adds.push(add.clone()),
                _ => {
                    entry.removed.push(id);
                    self.files.remove(id);
                    adds.extend(add.cloned());
                }
            }
        }
        entry.added = self.store.block(self.files.adopt(&self.store, &self.layout, adds))?;
        Ok(())
    }

    /// Switches to the metadata and protocol that another writer committed, or fails if the sink cannot write under
    /// them.
    fn apply_metadata_change(&mut self, commit: &CommitFile, entry: &mut LogEntry) -> Result<()> {
        let table_metadata = commit.apply_to(self.table_metadata.clone());
        table_metadata.check_for(&self.options)?;
        let layout = table_metadata.layout()?;
        let (old, new) = (&self.layout.table_spec, &layout.table_spec);
        if old.cluster_columns != new.cluster_columns || old.row_tracking != new.row_tracking {
            bail!(
                Conflict,
                "its clustering columns or its row tracking are now different; start again, which takes that in"
            );
        }
        // A mirror's rows come from its view alone, so it has no values for a new column.
        let is_compatible =
            layout.extends(&self.layout) && (!self.options.write_mode.mirrors() || layout.table == self.layout.table);
        if !is_compatible {
            bail!(Conflict, "its columns or partitions are now different; start again with rows that have its columns");
        }
        // The workers validate their input with the rules from the start of the run.
        let [before, after] = [&**old, &**new].map(|TableSpec { schema, constraints, .. }| {
            let mut lengths = field_rules::with_metadata(schema, field_rules::LENGTHS);
            lengths.retain(|(path, _)| {
                self.options.schema_evolution || self.layout.table.fields().find(&path[0]).is_some()
            });
            let expressions = [field_rules::defaults, field_rules::generated, field_rules::invariants];
            (constraints, expressions.map(|of| of(schema)), lengths)
        });
        if before != after || self.layout.identity_columns != layout.identity_columns {
            bail!(
                Conflict,
                "its constraints, or a column's default, length or generation, are now different; start again, which takes \
                 that in"
            );
        }
        let marks = table_metadata.high_water_marks();
        if marks != self.table_metadata.high_water_marks() {
            entry.high_water_marks = Some(marks);
        }
        if old.schema != new.schema {
            self.manifest.note_columns(&schema::paths(self.layout.table.fields()).into_iter().collect(), &layout.table);
            let table_spec = entry.table_spec.insert(table_metadata.table_spec_for(&self.options)?);
            table_spec.others_columns.clone_from(self.manifest.others_columns());
        }
        entry.deleting = Some(table_metadata.deleting(&self.options));
        (self.table_metadata, self.layout) = (table_metadata, layout);
        Ok(())
    }
}
