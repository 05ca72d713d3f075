//! Commits that other writers made: whether the sink can go on after them, and what they outdate.

use std::sync::Arc;

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_core::row::table_spec::TableSpec;

use super::Committer;
use crate::log_requests::{LogEntry, RESTORE};

impl Committer {
    /// Takes in other writers' commits, or stops.
    pub(super) fn foreign(&mut self, entry: LogEntry) -> Result<()> {
        self.version = entry.version;
        let (version, operation, app_id) = (self.version, &entry.operation, &self.options.app_id);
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
        if let Some(unfit) = entry.unfit {
            return Err(unfit);
        }
        if entry.changes_data && self.options.write_mode.mirrors() {
            bail!(
                Conflict,
                "another program changed the table's rows in version {version} ({operation}); start again with \
                 `on_restart = reconcile`, which repairs the table"
            );
        }
        let has_columns = entry.table_spec.map(|table_spec| self.take_columns(table_spec)).transpose()?.is_some();
        let altered =
            entry.deleting.is_some_and(|deleting| std::mem::replace(&mut self.deleting, deleting) != deleting);
        let has_files = !(entry.removed.is_empty() && entry.added.is_empty());
        let changes_ours =
            !entry.removed.is_empty() || entry.added.iter().any(|live| self.live.get(live.file.id).is_some());
        if let Some(attempt) = &mut self.attempt {
            // The stream's state names the new columns, so it is staged again.
            attempt.stale |= has_columns;
            attempt.stale |=
                altered || (has_files && self.options.removes_rows()) || (changes_ours && attempt.change.compacts);
        }
        if altered || changes_ours {
            self.revision = None;
        }
        if !self.indexed() {
            entry.removed.into_iter().for_each(|id| self.live.remove(id));
            entry.added.into_iter().for_each(|added| self.live.insert(added));
        } else if has_files {
            self.repairs.note(entry.removed, entry.added, entry.changes_data);
        }
        Ok(())
    }

    /// Goes on with the schema that another program has set. The files that lack its new columns read as null in them,
    /// but every rewrite from now on must copy them.
    fn take_columns(&mut self, table_spec: TableSpec) -> Result<()> {
        let Some(old) = self.layout.clone().filter(|layout| Arc::ptr_eq(layout, &self.schemas.layout)) else {
            bail!(
                Conflict,
                "another program changed the table's schema by version {}, just as this sink was changing it; start again",
                self.version
            );
        };
        let new = Arc::new(Layout::new(table_spec, self.options.clone())?);
        self.intervals.replace_layout(&old, &new);
        (self.layout, self.schemas.layout) = (Some(new.clone()), new);
        Ok(())
    }
}
