//! The monitor's view of a table: its recent versions and its runs.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use differential_deltalake_dataflow::metrics::series::gauge;
use differential_deltalake_delta::history::Version;
use differential_deltalake_delta::runtime;
use differential_deltalake_delta::table_statistics::TableStatistics;
use metrics::Label;

use super::runs::{RunView, Status};

/// For how many milliseconds reading a table may fail or hang before the table counts as unreadable.
const UNREADABLE_AFTER_MS: i64 = 30_000;

/// What the monitor last read of a table. Times are in milliseconds since 1970.
#[derive(Clone, Default)]
pub struct TableView {
    pub path: String,
    pub name: Option<String>,
    pub every: Duration,
    pub stall_after: Duration,
    /// The latest versions, oldest first. There are none until a run has made the table.
    pub versions: VecDeque<Arc<VersionView>>,
    /// Keyed by id, which sorts oldest first. They stand as at the last reading that succeeded, because an unreadable table
    /// says nothing about its runs.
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
    /// The id of the run that made it.
    pub run: Option<String>,
}

impl TableView {
    pub fn new(path: String, every: Duration, stall_after: Duration) -> Self {
        Self { path, every, stall_after, heard_at: runtime::now(), ..Self::default() }
    }

    pub fn title(&self) -> &str {
        self.name.as_deref().unwrap_or(&self.path)
    }

    /// Returns each stream's current run: its latest active run, or else its latest run.
    pub fn streams(&self) -> BTreeMap<&str, &RunView> {
        let mut streams = BTreeMap::<_, &RunView>::new();
        for run in self.runs.values() {
            let app_id = run.record.app_id.as_str();
            if run.status.is_active() || streams.get(app_id).is_none_or(|earlier| !earlier.status.is_active()) {
                streams.insert(app_id, run);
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
            let count = streams.values().filter(|run| run.status == status).count();
            let labels = [table.clone(), Label::new("status", status.name())];
            gauge("monitor_streams", "The table's streams, by the status of their last run", &labels).set(count as f64);
        }
    }
}
