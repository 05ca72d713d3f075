//! Counts a table's live files from the actions that add and remove them.

use serde::{Deserialize, Serialize};

use crate::log::CommitFile;
use crate::log::actions::{Action, Add, Remove, VectorDescriptor};

/// Totals over a table's live files, or the change that a commit makes to them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TableStatistics {
    pub files: i64,
    pub small_files: i64,
    pub bytes: i64,
    pub dead_rows: i64,
}

impl TableStatistics {
    /// Counts `files`. A file is small if it is below a quarter of `target` bytes.
    pub fn of<'a>(files: impl IntoIterator<Item = &'a Add>, target: u64) -> Self {
        files.into_iter().fold(Self::default(), |table_statistics, add| table_statistics.with(add, target))
    }

    pub fn after(self, actions: &[Action], target: u64) -> Self {
        actions.iter().fold(self, |table_statistics, action| match action {
            Action::Add(add) => table_statistics.with(add, target),
            Action::Remove(remove) => table_statistics.without(remove, target),
            _ => table_statistics,
        })
    }

    pub fn after_commit(self, commit: &CommitFile, target: u64) -> Self {
        let mut removes = commit.lines.iter().filter_map(|line| line.remove.as_ref()).peekable();
        // A commit that removes nothing and changes no data only adds live files again, with new statistics.
        if removes.peek().is_none() && !commit.changes_data() {
            return self;
        }
        let table_statistics = removes.fold(self, |table_statistics, remove| table_statistics.without(remove, target));
        commit
            .lines
            .iter()
            .filter_map(|line| line.add.as_ref())
            .fold(table_statistics, |table_statistics, add| table_statistics.with(add, target))
    }

    /// Adds `change`, or subtracts it if `sign` is -1.
    pub fn plus(self, change: Self, sign: i64) -> Self {
        let sum = |own: i64, change: i64| own.saturating_add(change.saturating_mul(sign));
        Self {
            files: sum(self.files, change.files),
            small_files: sum(self.small_files, change.small_files),
            bytes: sum(self.bytes, change.bytes),
            dead_rows: sum(self.dead_rows, change.dead_rows),
        }
    }

    fn with(self, add: &Add, target: u64) -> Self {
        self.counting(1, add.size, add.deletion_vector.as_ref(), target)
    }

    fn without(self, remove: &Remove, target: u64) -> Self {
        self.counting(-1, remove.size.unwrap_or(0), remove.deletion_vector.as_ref(), target)
    }

    fn counting(self, sign: i64, size: i64, vector: Option<&VectorDescriptor>, target: u64) -> Self {
        let (small_files, dead_rows) =
            (i64::from(size.unsigned_abs() < target / 4), vector.map_or(0, |vector| vector.cardinality));
        self.plus(Self { files: 1, small_files, bytes: size, dead_rows }, sign)
    }
}
