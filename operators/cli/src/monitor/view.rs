//! The monitor's view of a table: its recent versions, its runs, and each run's status.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use differential_deltalake_core::error::ErrorKind;
use differential_deltalake_dataflow::metrics::series::gauge;
use differential_deltalake_delta::history::Version;
use differential_deltalake_delta::runtime;
use differential_deltalake_delta::stream::run_record::RunRecord;
use differential_deltalake_delta::table_statistics::TableStatistics;
use metrics::Label;

/// A run is lost once it has missed this many heartbeats, plus the grace period.
const MISSED_HEARTBEATS: u64 = 3;
const GRACE_MS: u64 = 2000;

/// For how many milliseconds reading a table may fail or hang before the table counts as unreadable.
const UNREADABLE_AFTER_MS: i64 = 30_000;

/// What the monitor last read of a table. Times are in milliseconds since 1970.
#[derive(Clone, Default)]
pub struct TableView {
    pub path: String,
    pub name: Option<String>,
    pub every: Duration,
    pub stall_after: Duration,
    /// The latest versions, oldest first.
    pub versions: VecDeque<Arc<VersionView>>,
    /// Keyed by the path of the run record, which sorts oldest first.
    pub runs: BTreeMap<String, Arc<RunView>>,
    /// When the runs were listed, in the last reading that succeeded.
    pub read_at: Option<i64>,
    /// When that reading ended, or when the monitor started if none has succeeded.
    pub heard_at: i64,
    /// The error of the last reading.
    pub error: Option<String>,
}

#[derive(Clone)]
pub struct VersionView {
    pub version: Version,
    /// The commit time, raised if necessary so that it is never before the previous version's.
    pub time: i64,
    /// The table's statistics after this version.
    pub table_statistics: TableStatistics,
    pub latency: Option<Duration>,
}

pub struct RunView {
    pub record: RunRecord,
    /// The last sign of life, by whichever clock is ahead: the writer's, the store's or this one.
    pub alive_at: i64,
    /// When the record was last written, by the store's clock.
    pub stored_at: i64,
}

/// A run's status, ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Status {
    /// A newer writer or a restore took over.
    Replaced,
    Finished,
    Running,
    Stalled,
    Lost,
    Failed,
}

impl Status {
    const ALL: [Self; 6] = [Self::Replaced, Self::Finished, Self::Running, Self::Stalled, Self::Lost, Self::Failed];

    pub fn name(self) -> &'static str {
        ["replaced", "finished", "running", "stalled", "lost", "failed"][self as usize]
    }

    pub fn is_unhealthy(self) -> bool {
        self > Self::Running
    }

    pub fn is_active(self) -> bool {
        matches!(self, Self::Running | Self::Stalled)
    }
}

impl TableView {
    pub fn new(path: String, every: Duration, stall_after: Duration) -> Self {
        Self { path, every, stall_after, heard_at: runtime::now(), ..Self::default() }
    }

    pub fn title(&self) -> &str {
        self.name.as_deref().unwrap_or(&self.path)
    }

    /// Returns a run's status as of the last successful reading, because an unreadable table says nothing about its
    /// runs.
    pub fn status(&self, RunView { record, alive_at, .. }: &RunView) -> Status {
        let silent = self.read_at.unwrap_or_default().saturating_sub(*alive_at).max(0) as u64;
        match record.error_kind {
            Some(ErrorKind::Fenced) => Status::Replaced,
            Some(_) => Status::Failed,
            None if record.ended => Status::Finished,
            None if silent > record.heartbeat_ms.saturating_mul(MISSED_HEARTBEATS).saturating_add(GRACE_MS) => {
                Status::Lost
            }
            None if Duration::from_millis(record.stalled_ms) > self.stall_after => Status::Stalled,
            None => Status::Running,
        }
    }

    /// Returns each stream's current run: its latest active run, or else its latest run.
    pub fn streams(&self) -> BTreeMap<&str, (&str, &RunView, Status)> {
        let mut streams = BTreeMap::<_, (_, _, Status)>::new();
        for (path, run) in &self.runs {
            let (app_id, status) = (run.record.app_id.as_str(), self.status(run));
            if status.is_active() || streams.get(app_id).is_none_or(|(_, _, earlier)| !earlier.is_active()) {
                streams.insert(app_id, (path.as_str(), &**run, status));
            }
        }
        streams
    }

    /// Returns the reason if the table has been unreadable for too long.
    pub fn unreadable(&self, now: i64) -> Option<&str> {
        let every = self.every.as_millis() as i64;
        let limit = match (&self.error, self.read_at) {
            (Some(_), _) => UNREADABLE_AFTER_MS.min(15 * every),
            (None, Some(_)) => UNREADABLE_AFTER_MS,
            // The first reading of a long log on a remote store takes a while.
            (None, None) => 10 * UNREADABLE_AFTER_MS,
        };
        (now - self.heard_at > limit + every).then(|| self.error.as_deref().unwrap_or("the store does not answer"))
    }

    pub fn publish(&self) {
        let (table, streams) = (Label::new("table", self.path.clone()), self.streams());
        let readable =
            gauge("monitor_readable", "Whether the last reading of the table succeeded", std::slice::from_ref(&table));
        readable.set(u8::from(self.error.is_none()));
        for status in Status::ALL {
            let count = streams.values().filter(|(_, _, own)| *own == status).count();
            let labels = [table.clone(), Label::new("status", status.name())];
            gauge("monitor_streams", "The table's streams, by the status of their last run", &labels).set(count as f64);
        }
    }
}
