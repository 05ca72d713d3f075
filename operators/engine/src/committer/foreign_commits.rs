//! Other writers' commits: whether they fence or stop the sink, and which of its work they conflict with.

use std::sync::Arc;

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::Restart;
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_core::row::table_spec::TableSpec;

use super::Committer;
use super::attempt::CommitSubject;
use super::state::CommitterState;
use crate::log_requests::{LogEntry, RESTORE};

impl Committer {
    /// Applies other writers' commits to the committer's state, or fails if the sink cannot go on after them.
    pub(super) fn on_foreign_commits(&mut self, entry: LogEntry) -> Result<()> {
        self.table.version = entry.version;
        let (version, operation, app_id) = (entry.version, &entry.operation, &self.options.app_id);
        if entry.claims && operation == RESTORE {
            bail!(
                Fenced,
                "the table was restored in version {version}, so this writer stops; start again to go on from there"
            );
        } else if entry.claims {
            bail!(
                Fenced,
                "a newer writer took over the stream {app_id:?} by version {version}, so this one stops; run one writer \
                 for each `app_id`"
            );
        }
        if let Some(conflict) = entry.conflict {
            return Err(conflict);
        }
        if entry.changes_data && self.options.write_mode.mirrors() {
            bail!(
                Conflict,
                "another program changed the table's rows in version {version} ({operation}); start again with \
                 `on_restart = {}`, which repairs the table",
                if self.options.stores_state { Restart::Repair } else { Restart::Reconcile }
            );
        }
        let changes_schema = entry.table_spec.is_some();
        if let Some(table_spec) = entry.table_spec {
            self.adopt_schema(table_spec)?;
        }
        let changes_deleting = entry.deleting.is_some_and(|deleting| deleting != self.table.deleting);
        self.table.deleting = entry.deleting.unwrap_or(self.table.deleting);
        self.table.row_ids = self.table.row_ids.map(|known| entry.row_ids.unwrap_or(known));
        // The identity values that a job has given out may now be taken.
        let takes_identities = entry.high_water_marks.is_some();
        self.table.high_water_marks.extend(entry.high_water_marks.into_iter().flatten());
        let has_files = !(entry.removed.is_empty() && entry.added.is_empty());
        let changes_live_files =
            !entry.removed.is_empty() || entry.added.iter().any(|live| self.table.live.get(live.file.id).is_some());
        if let Some(attempt) = self.state.attempt_mut() {
            // The stream's stored state names the columns, so a new schema means that it is staged again.
            attempt.has_conflict |= changes_schema
                || changes_deleting
                || takes_identities
                || entry.tombstones.is_some()
                || (has_files && self.options.removes_rows())
                || ((changes_live_files || entry.purges) && attempt.changes.subject == CommitSubject::Compaction);
        }
        if entry.purges {
            self.compactor.cancel_all();
        }
        // The log is not read in the state `Preparing`, so only a job that has ended can become obsolete.
        debug_assert!(!matches!(self.state, CommitterState::Preparing(_)));
        // A new file with a vector counts towards the limit, for which the job chose the files to purge.
        let adds_vectors = entry.added.iter().any(|live| !live.dead.is_empty());
        if (changes_deleting || takes_identities || changes_live_files || adds_vectors)
            && let Some(interval) = self.batcher.queue.front_mut()
        {
            interval.job_outcome = None;
        }
        if !self.is_indexed() {
            for id in entry.removed {
                self.table.live.remove(id);
            }
            for added in entry.added {
                self.table.live.insert(added);
            }
        } else if has_files {
            self.repair.schedule(entry.removed, entry.added, entry.changes_data);
            self.repair.add_tombstones(entry.tombstones.unwrap_or_default());
        }
        Ok(())
    }

    /// Adopts the schema that another program has set. Files that lack its new columns read as null in them, but every
    /// rewrite from now on must copy those columns.
    fn adopt_schema(&mut self, table_spec: TableSpec) -> Result<()> {
        let Some(old) = self.table.layout.clone().filter(|layout| Arc::ptr_eq(layout, &self.batcher.schemas.layout))
        else {
            bail!(
                Conflict,
                "another program changed the table's schema by version {}, just as this sink was changing it; start again",
                self.table.version
            );
        };
        let new = Arc::new(Layout::new(table_spec, self.options.clone())?);
        self.batcher.replace_layout(&old, &new);
        self.table.layout = Some(new);
        Ok(())
    }
}
