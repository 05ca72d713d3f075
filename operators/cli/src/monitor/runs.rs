//! What a table's runs have done and how they stand, from their records and from the log.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use differential_deltalake_core::error::ErrorKind;
use differential_deltalake_delta::stream::run_record::RunRecord;

use super::view::{TableView, VersionView};

/// A run's status, ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    /// A newer run or a restore took over.
    Replaced,
    Finished,
    /// It has had no rows from which to make its table.
    Waiting,
    Running,
    Retrying,
    Stalled,
    Lost,
    Failed,
}

impl Status {
    pub const ALL: [Self; 8] = [
        Self::Replaced,
        Self::Finished,
        Self::Waiting,
        Self::Running,
        Self::Retrying,
        Self::Stalled,
        Self::Lost,
        Self::Failed,
    ];

    pub fn name(self) -> &'static str {
        ["replaced", "finished", "waiting", "running", "retrying", "stalled", "lost", "failed"][self as usize]
    }

    pub fn is_unhealthy(self) -> bool {
        self >= Self::Stalled
    }

    pub fn is_active(self) -> bool {
        (Self::Waiting..=Self::Stalled).contains(&self)
    }
}

/// A run's record as it was last read. Times are in milliseconds since 1970.
pub struct StoredRun {
    pub record: RunRecord,
    /// When the record was last renewed, by whichever clock is ahead: the writer's, the store's or this one.
    pub renewed_at: i64,
    /// When the record was last written, by the store's clock.
    pub stored_at: i64,
}

pub struct RunView {
    pub id: String,
    /// The run's record, with the commits that the run made after it last wrote that.
    pub record: RunRecord,
    /// The last sign of life.
    pub alive_at: i64,
    pub status: Status,
}

/// Adds the run's commits of epochs, oldest first, which its record may lack. A run that is killed never adds them.
fn add_commits(record: &mut RunRecord, commits: &[&VersionView]) {
    let Some(last) = commits.last() else { return };
    let later = &commits[commits.partition_point(|entry| Some(entry.version.version) <= record.version)..];
    // The sum of all is the larger one if the run lost the reply to a commit, and then started again.
    let total = |recorded: u64, of: fn(&VersionView) -> Option<u64>| {
        let sum = |commits: &[&VersionView]| commits.iter().filter_map(|entry| of(entry)).fold(0, u64::saturating_add);
        recorded.saturating_add(sum(later)).max(sum(commits))
    };
    record.commits = total(record.commits, |_| Some(1));
    record.rows_added = total(record.rows_added, |entry| entry.version.rows_added);
    record.rows_removed = total(record.rows_removed, |entry| entry.version.rows_removed);
    if !later.is_empty() {
        record.version = Some(last.version.version);
        record.durable_frontier = last.version.epochs.as_ref().map(|epochs| epochs.end);
        record.updated = record.updated.max(last.time);
    }
}

/// The runs by their ids, as of the view's last successful reading.
pub fn describe(stored: &BTreeMap<String, Arc<StoredRun>>, view: &TableView) -> BTreeMap<String, Arc<RunView>> {
    let (now, mut commits) = (view.read_at.unwrap_or_default(), HashMap::<_, Vec<_>>::new());
    for entry in view.versions.iter().filter(|entry| entry.version.epochs.is_some()) {
        commits.entry(entry.run.as_deref()).or_default().push(&**entry);
    }
    // For each stream, the latest start of a run that has taken it over, or is alive and will.
    let (mut successors, mut runs) = (HashMap::<&str, i64>::new(), BTreeMap::new());
    for (id, StoredRun { record: recorded, renewed_at, .. }) in stored.iter().rev().map(|(id, run)| (id, &**run)) {
        let (mut record, app_id) = (recorded.clone(), recorded.app_id.as_str());
        add_commits(&mut record, commits.get(&Some(id.as_str())).map_or(&[], Vec::as_slice));
        let alive_at =
            if record.updated > recorded.updated { record.updated.min(now).max(*renewed_at) } else { *renewed_at };
        // A run that was killed just before its successor began has not yet been silent for long enough to be lost.
        let is_succeeded = successors.get(app_id).is_some_and(|started| *started >= record.updated);
        let status = match record.error_kind {
            Some(ErrorKind::Fenced) => Status::Replaced,
            Some(_) => Status::Failed,
            None if record.ended => Status::Finished,
            None if now.saturating_sub(alive_at).max(0) as u64 > record.longest_silence() => Status::Lost,
            None if is_succeeded => Status::Replaced,
            None if Duration::from_millis(record.stalled_ms) > view.stall_after => Status::Stalled,
            None if record.retrying.is_some() => Status::Retrying,
            None if view.versions.is_empty() => Status::Waiting,
            None => Status::Running,
        };
        if status.is_active() || record.version.is_some() {
            successors.entry(app_id).or_insert(record.started);
        }
        runs.insert(id.clone(), Arc::new(RunView { id: id.clone(), record, alive_at, status }));
    }
    runs
}
