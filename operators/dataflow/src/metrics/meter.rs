//! One worker's measurements of a run. A run has one sink, or several in turn if it starts again by itself.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use differential_deltalake_core::error::{Error, ErrorKind};
use differential_deltalake_core::options::{SinkConfig, Trigger, WriteMode};
use differential_deltalake_delta::log_context::{FAILURES, LogContext, log};
use differential_deltalake_delta::runtime;
use differential_deltalake_delta::stream::run_record;
use differential_deltalake_engine::committer::{Activity, Counters};
use differential_deltalake_engine::message::Commit;

use super::backlog::Backlog;
use super::series::Series;
use super::{Metrics, SinkTotals, WorkerLoad};

/// The most pending frontiers that are timed separately. Further ones are merged into the last.
const MAX_PENDING: usize = 4096;

pub struct Meter {
    pub log_context: Arc<LogContext>,
    /// Whether this is worker 0's meter, which logs for the whole sink.
    is_coordinator: bool,
    state: Mutex<MeterState>,
    inputs: Mutex<BTreeMap<String, Backlog>>,
}

/// A run's activity, load and outcome, for the run record and `/health`.
#[derive(Clone)]
pub(crate) struct RunStatus {
    /// The current activity, or the one in which the run failed.
    pub activity: Activity,
    pub spent: BTreeMap<Activity, Duration>,
    pub load: WorkerLoad,
    /// The last commit's version and duration.
    pub latency: Option<(u64, Duration)>,
    pub write_mode: WriteMode,
    /// The last version that the sink has written or read, while there is a sink.
    pub log_version: Option<u64>,
    /// The error after which the run has started again, until it makes progress.
    pub retrying: Option<Error>,
    pub outcome: Option<Result<(), Error>>,
}

struct MeterState {
    metrics: Metrics,
    status: RunStatus,
    series: Series,
    /// The trigger's period.
    period: Duration,
    /// The metrics and the load as the run's earlier sinks left them.
    earlier: (Metrics, WorkerLoad),
    /// Whether the latest sink has ended.
    has_stopped: bool,
    retrying_since: Option<Instant>,
    set_aside: HashSet<String>,
    /// Input frontiers that are not durable, and when each was reached.
    pending: VecDeque<(i64, Instant)>,
    /// Set while the run starts or finishes.
    busy_since: Option<Instant>,
    backpressured_since: Option<Instant>,
    progressed_at: Instant,
    active_since: Instant,
    /// When the barrier that the writer is applying arrived.
    barrier_at: Option<Instant>,
}

impl Meter {
    pub fn new(options: &SinkConfig, worker: usize) -> Arc<Self> {
        let table = options.table_name.clone().unwrap_or_else(|| options.location.to_string());
        let log_context = LogContext::of_run(table, options.app_id.clone(), run_record::new_id(runtime::now()));
        let (log_context, now) = (Arc::new(log_context), Instant::now());
        let status = RunStatus {
            activity: Activity::Start,
            spent: BTreeMap::new(),
            load: WorkerLoad::default(),
            latency: None,
            write_mode: options.write_mode,
            log_version: None,
            retrying: None,
            outcome: None,
        };
        let state = MeterState {
            metrics: Metrics { skew: 1.0, ..Metrics::default() },
            status,
            series: Series::new(&log_context, worker),
            period: Duration::ZERO,
            earlier: Default::default(),
            has_stopped: false,
            retrying_since: None,
            set_aside: HashSet::new(),
            pending: VecDeque::new(),
            busy_since: None,
            backpressured_since: None,
            progressed_at: now,
            active_since: now,
            barrier_at: None,
        };
        let (state, inputs) = (Mutex::new(state), Mutex::default());
        let meter = Arc::new(Self { log_context, is_coordinator: worker == 0, state, inputs });
        #[cfg(feature = "prometheus")]
        super::server::register(&meter, worker);
        meter
    }

    fn state(&self) -> MutexGuard<'_, MeterState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn inputs(&self) -> MutexGuard<'_, BTreeMap<String, Backlog>> {
        self.inputs.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn snapshot(&self) -> Metrics {
        let (state, now, time) = (self.state(), Instant::now(), runtime::now());
        let inputs: Vec<_> = self
            .inputs()
            .iter_mut()
            .map(|(name, own)| own.measure(name, state.metrics.durable_frontier, time))
            .collect();
        let since = |time: Option<Instant>| time.map_or(Duration::ZERO, |time| now.saturating_duration_since(time));
        let (metrics, oldest) = (&state.metrics, state.pending.front().map(|(_, closed)| *closed));
        let waiting = [oldest, state.busy_since, state.backpressured_since, state.retrying_since];
        let waiting = waiting.into_iter().flatten().min();
        let behind = metrics.input_frontier.zip(metrics.durable_frontier).filter(|(input, durable)| input > durable);
        Metrics {
            backpressure: metrics.backpressure + since(state.backpressured_since),
            store_retries: self.log_context.retries.load(Ordering::Relaxed),
            lag_epochs: behind.map_or(0, |(input, durable)| input.abs_diff(durable)),
            lag: inputs.iter().map(|input| input.lag).fold(since(oldest), Duration::max),
            inputs,
            stalled: since(waiting.map(|waiting| waiting.max(state.progressed_at))).saturating_sub(state.period),
            ..metrics.clone()
        }
    }

    pub(crate) fn status(&self) -> RunStatus {
        let state = self.state();
        let mut status = state.status.clone();
        if status.outcome.is_none() {
            *status.spent.entry(status.activity).or_default() += state.active_since.elapsed();
        }
        status.load.fed = status.load.fed.max(state.metrics.updates_in);
        status
    }

    /// Publishes the metrics to the facade. Returns whether the run is still going.
    pub fn publish(&self) -> bool {
        let metrics = self.snapshot();
        let mut state = self.state();
        let running = state.status.outcome.is_none();
        if running {
            state.series.publish(&metrics, None);
        }
        if metrics.lag.is_zero() && state.busy_since.is_none() {
            state.end_retrying();
        }
        running
    }

    /// A sink with these options begins.
    pub fn on_sink(&self, options: &SinkConfig) {
        let mut state = self.state();
        state.configure(options);
        (state.metrics.input_frontier, state.metrics.durable_frontier) = (None, None);
        state.earlier = (state.metrics.clone(), state.status.load);
        (state.busy_since, state.has_stopped) = (Some(Instant::now()), false);
        state.switch_activity(Activity::Start);
    }

    /// The run is about to start again, after `error`.
    pub fn on_retry(&self, error: &Error) {
        let mut state = self.state();
        let now = Instant::now();
        (state.status.retrying, state.busy_since) = (Some(error.clone()), Some(now));
        state.retrying_since.get_or_insert(now);
        state.metrics.restarts += 1;
    }

    pub fn on_rejected(&self, records: u64) {
        self.state().metrics.rejected_records += records;
    }

    /// Counts a file, unless an earlier start of the run has set it aside with the same `description`.
    pub fn on_set_aside(&self, description: &str) {
        let MeterState { metrics, set_aside, .. } = &mut *self.state();
        metrics.rejected_files += u64::from(set_aside.insert(description.into()));
    }

    pub fn on_fed(&self, updates: u64) {
        self.state().metrics.updates_in += updates;
    }

    pub fn on_received(&self, updates: u64) {
        self.state().metrics.worker_updates += updates;
    }

    pub fn on_capacity(&self, has_capacity: bool) {
        let mut state = self.state();
        if !has_capacity {
            state.backpressured_since.get_or_insert_with(Instant::now);
        } else if let Some(since) = state.backpressured_since.take() {
            state.metrics.backpressure += since.elapsed();
        }
    }

    pub fn on_frontier(&self, frontier: i64) {
        let MeterState { metrics, pending, .. } = &mut *self.state();
        if metrics.input_frontier.replace(frontier) < Some(frontier) && metrics.durable_frontier < Some(frontier) {
            match pending.len() {
                MAX_PENDING => pending[MAX_PENDING - 1].0 = frontier,
                _ => pending.push_back((frontier, Instant::now())),
            }
        }
    }

    pub fn on_barrier(&self) {
        self.state().barrier_at = Some(Instant::now());
    }

    /// Records that the writer has applied a barrier or ended a scan. `index` is its index's keys and bytes.
    pub(crate) fn on_report(&self, index: (u64, u64)) -> WorkerLoad {
        let MeterState { metrics, barrier_at, series, .. } = &mut *self.state();
        (metrics.index_rows, metrics.index_bytes) = index;
        if let Some(barrier_at) = barrier_at.take() {
            series.on_applied(barrier_at.elapsed());
        }
        WorkerLoad { fed: metrics.updates_in, received: metrics.worker_updates }
    }

    pub fn on_activity(&self, activity: Activity, log_version: u64) {
        let mut state = self.state();
        state.status.log_version = Some(log_version);
        if state.status.activity != activity {
            state.switch_activity(activity);
        }
    }

    pub fn on_claim(&self, frontier: i64, version: u64) {
        let mut state = self.state();
        (state.metrics.version, state.status.log_version, state.busy_since) = (Some(version), Some(version), None);
        let stalled_since = state.retrying_since.map(|_| state.progressed_at);
        drop(state);
        self.on_durable(frontier);
        // A claim is no progress for a run that keeps failing after it.
        stalled_since.into_iter().for_each(|since| self.state().progressed_at = since);
        if self.is_coordinator {
            log!(INFO, self.log_context, "claimed the table");
        }
    }

    /// The job waits for input, and has no sink yet. Returns whether that is news.
    pub fn on_idle(&self, options: &SinkConfig) -> bool {
        let mut state = self.state();
        state.configure(options);
        state.busy_since = None;
        let was_idle = state.status.activity == Activity::Input;
        state.switch_activity(Activity::Input);
        !was_idle
    }

    pub fn on_finishing(&self) {
        self.state().busy_since.get_or_insert_with(Instant::now);
    }

    pub fn on_commit(&self, commit: &Commit) {
        let mut state = self.state();
        let Commit { version, rows_added, rows_removed, bytes_written: bytes, stages, .. } = *commit;
        let metrics = &mut state.metrics;
        metrics.version = Some(version);
        metrics.commit_count += 1;
        metrics.rows_added += rows_added;
        metrics.rows_removed += rows_removed;
        metrics.files_added += commit.files_added;
        metrics.bytes_written += bytes;
        metrics.stages.apply += stages.apply;
        metrics.stages.queue += stages.queue;
        metrics.stages.write += stages.write;
        metrics.stages.commit += stages.commit;
        state.status.latency = Some((version, commit.elapsed));
        state.series.on_commit(commit);
        state.end_retrying();
        drop(state);
        self.log_context.move_to(Some(commit.epochs.end.saturating_sub(1)), Some(version));
        if self.is_coordinator {
            log!(
                INFO,
                self.log_context,
                rows_added,
                rows_removed,
                bytes,
                seconds = commit.elapsed.as_secs_f64(),
                "committed"
            );
        }
    }

    pub fn on_durable(&self, frontier: i64) {
        let mut state = self.state();
        (state.metrics.durable_frontier, state.progressed_at) = (Some(frontier), Instant::now());
        while state.pending.pop_front_if(|(closed, _)| *closed <= frontier).is_some() {}
        self.log_context.move_to(Some(frontier), state.metrics.version);
    }

    pub(crate) fn on_totals(&self, SinkTotals { counters, table_statistics, load, skew }: SinkTotals) {
        let mut state = self.state();
        let (before, (earlier, earlier_load)) = (state.metrics.clone(), state.earlier.clone());
        state.status.load =
            WorkerLoad { fed: earlier_load.fed + load.fed, received: earlier_load.received + load.received };
        let counters = Counters {
            commit_retries: earlier.commit_retries + counters.commit_retries,
            conflicts: earlier.conflicts + counters.conflicts,
            stale_updates: earlier.stale_updates + counters.stale_updates,
            compactions: earlier.compactions + counters.compactions,
            compaction_failures: earlier.compaction_failures + counters.compaction_failures,
            compaction_bytes: earlier.compaction_bytes + counters.compaction_bytes,
        };
        state.metrics = Metrics {
            skew,
            commit_retries: counters.commit_retries,
            conflicts: counters.conflicts,
            stale_updates: counters.stale_updates,
            compactions: counters.compactions,
            compaction_failures: counters.compaction_failures,
            compaction_bytes: counters.compaction_bytes,
            files: table_statistics.files.max(0) as u64,
            small_files: table_statistics.small_files.max(0) as u64,
            table_bytes: table_statistics.bytes.max(0) as u64,
            dead_rows: table_statistics.dead_rows.max(0) as u64,
            ..before.clone()
        };
        drop(state);
        if self.is_coordinator && counters.compactions > before.compactions {
            log!(
                INFO,
                self.log_context,
                bytes = counters.compaction_bytes - before.compaction_bytes,
                files = table_statistics.files,
                "compacted"
            );
        }
        if self.is_coordinator && counters.conflicts > before.conflicts {
            log!(INFO, self.log_context, "another writer took a version first");
        }
    }

    /// Records that the sink has ended. Only the first call counts. `is_upstream` means that the program or a source
    /// failed, and not the sink.
    pub fn on_sink_ended(&self, outcome: &Result<(), Error>, is_upstream: bool) {
        self.on_capacity(true);
        let mut state = self.state();
        if std::mem::replace(&mut state.has_stopped, true) {
            return;
        }
        let activity = match outcome.as_ref().map_err(Error::kind) {
            Ok(()) => Activity::Finish,
            Err(kind) if is_upstream || kind == ErrorKind::Aborted => Activity::Input,
            Err(_) => state.status.activity,
        };
        state.switch_activity(activity);
        (state.status.log_version, state.busy_since) = (None, None);
        state.pending.clear();
        if outcome.is_ok() {
            state.metrics.input_frontier = state.metrics.durable_frontier;
        }
    }

    /// Records the run's outcome. Only the first call counts.
    pub fn end(&self, outcome: Result<(), Error>) {
        self.on_sink_ended(&outcome, true);
        let mut state = self.state();
        if state.status.outcome.is_some() {
            return;
        }
        (state.status.outcome, state.busy_since) = (Some(outcome.clone()), None);
        state.end_retrying();
        drop(state);
        if outcome.is_ok() {
            self.inputs().values_mut().for_each(Backlog::clear);
        }
        let metrics = self.snapshot();
        self.state().series.publish(&metrics, Some(outcome.is_ok()));
        let Metrics { commit_count: commits, rows_added, rows_removed, .. } = metrics;
        match outcome {
            _ if !self.is_coordinator => {}
            Ok(()) => log!(INFO, self.log_context, commits, rows_added, rows_removed, "finished"),
            Err(error) => {
                log!(target: FAILURES, ERROR, self.log_context, kind = ?error.kind(), error = error.to_string(), "the run failed")
            }
        }
    }
}

impl MeterState {
    fn configure(&mut self, options: &SinkConfig) {
        self.period = if let Trigger::Every(period) = options.trigger { period } else { Duration::ZERO };
        self.series.on_trigger(self.period);
        self.status.write_mode = options.write_mode;
    }

    fn end_retrying(&mut self) {
        (self.status.retrying, self.retrying_since) = (None, None);
    }

    fn switch_activity(&mut self, activity: Activity) {
        let now = Instant::now();
        let spent = now.saturating_duration_since(std::mem::replace(&mut self.active_since, now));
        *self.status.spent.entry(std::mem::replace(&mut self.status.activity, activity)).or_default() += spent;
    }
}
