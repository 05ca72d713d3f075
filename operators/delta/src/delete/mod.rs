//! The `Delete` command, which removes the rows that meet a condition, and can erase them from the table's folder.

mod condition;
mod leftovers;
mod purge;
mod rows;
mod streams;

use std::ops::RangeInclusive;

use differential_deltalake_core::error::Result;
use differential_deltalake_core::options::TableLocation;

use self::purge::Purge;
use crate::log::head::TableHead;
use crate::log::snapshot::Snapshot;
use crate::maintenance::on_table;
use crate::maintenance::progress::{Progress, ProgressListener};

/// Deletes the rows that meet a condition, in one commit. It is safe beside a live sink.
///
/// In a stream with a sequence it leaves a tombstone for each key, so that an update which is sent again does not bring
/// the row back. It refuses to delete from a mirror, whose rows must go from its source.
///
/// ```
#[doc = crate::sample_lake!()]
/// # let orders = differential_deltalake::Delete::new("lake/orders", "customer = 'ada'").run();
/// # assert!(orders.is_err_and(|error| error.to_string().contains("mirror")));
/// use differential_deltalake::Delete;
///
/// let delete = Delete::new("lake/orders", "customer = 'eve'").purge(true);
/// if let Some(purge) = delete.clone().dry_run(true).run()?.purged {
///     println!("this ends time travel to the versions {:?}", purge.versions);
/// }
/// println!("deleted {} rows", delete.run()?.rows);
/// # Ok::<(), differential_deltalake::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Delete {
    location: TableLocation,
    condition: String,
    purge: bool,
    dry_run: bool,
    listener: ProgressListener,
}

/// What [`Delete`] did, or in a dry run would do.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Deleted {
    /// The last version that it wrote or read.
    pub version: u64,
    /// The rows that met the condition.
    pub rows: u64,
    /// The `app_id` of each stream that got tombstones for them.
    pub streams_with_tombstones: Vec<String>,
    /// The `app_id` of each stream that stores its dataflow's state. A purge leaves the rows of that state alone.
    pub streams_with_state: Vec<String>,
    /// Set if a purge was asked for.
    pub purged: Option<Purged>,
}

/// What a purge did. A dry run gives only its `versions`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Purged {
    /// The versions that can no longer be read or restored, and whose changes are gone.
    pub versions: RangeInclusive<u64>,
    /// Data files that were written again without their deleted rows.
    pub files_rewritten: u64,
    /// Files that were removed, those of the log included.
    pub files_removed: u64,
    /// Their total size.
    pub bytes_removed: u64,
    /// The other tables that lie inside this one's folder, such as a query's copy of a database. It leaves them alone.
    pub inner_tables: Vec<String>,
}

impl Delete {
    /// Deletes from an existing table. The condition is written like a source's [filter](crate::SourceOptions::filter).
    pub fn new(table: impl Into<TableLocation>, condition: impl Into<String>) -> Self {
        let (location, condition) = (table.into(), condition.into());
        Self { location, condition, purge: false, dry_run: false, listener: ProgressListener::default() }
    }

    /// Also erases every deleted row from the table's folder, whenever it was deleted. That ends all time travel to earlier
    /// versions, and cannot be undone. A mirror can be purged once none of its rows meets the condition.
    pub fn purge(self, purge: bool) -> Self {
        Self { purge, ..self }
    }

    /// Only reports what would be done.
    pub fn dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    /// Calls `listener` with progress reports.
    pub fn on_progress(self, listener: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { listener: ProgressListener::new(listener), ..self }
    }

    /// Runs the delete. If a purge is interrupted, the table is whole, and running it again completes it.
    pub fn run(&self) -> Result<Deleted> {
        on_table(&self.location, |store| {
            let mut head = TableHead::of(store, &Snapshot::existing(store)?)?;
            head.table_metadata.check()?;
            head.table_metadata.check_data_files()?;
            let purge = self.purge.then(|| Purge::plan(self, store, &head)).transpose()?;
            let mut deleted = rows::delete(self, store, &mut head)?;
            deleted.purged = match purge {
                Some(purge) if self.dry_run => Some(purge.purged),
                purge => purge.map(|purge| purge.run(&mut head)).transpose()?,
            };
            Ok(Deleted { version: head.version, ..deleted })
        })
    }
}

/// Leaves out the condition, which may name a person.
impl std::fmt::Debug for Delete {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Delete").field("table", &self.location).field("purge", &self.purge).finish_non_exhaustive()
    }
}
