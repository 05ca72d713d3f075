//! Background reporting of a run's status, to the `metrics` facade and to the run record in the table. It keeps going
//! while the worker is busy or blocked.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use differential_deltalake_core::error::{Error, ErrorKind, Result};
use differential_deltalake_core::options::SinkConfig;
use differential_deltalake_delta::log::actions::FORMAT;
use differential_deltalake_delta::log_context::log;
use differential_deltalake_delta::runtime;
use differential_deltalake_delta::store::Store;
use differential_deltalake_delta::stream::fencing::claim_marker_path;
use differential_deltalake_delta::stream::run_record::{self, LONGEST_ERROR, RunRecord};
use differential_deltalake_engine::committer::Activity;

use crate::control_channel::COORDINATOR;
use crate::metrics::meter::Meter;

const PUBLISH_EVERY: Duration = Duration::from_millis(500);

/// How long a run that ends waits for a put that is already under way.
pub(super) const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

/// Writes the run record from a thread of its own. Its failures never stop the run.
pub(super) struct RunRecorder {
    wake: Sender<()>,
    /// Disconnects when the thread ends.
    ended: Receiver<()>,
}

/// Creates a worker's meter and starts publishing it. On worker 0, also starts the recorder.
pub(super) fn start(options: &SinkConfig, worker: usize, workers: usize) -> (Arc<Meter>, Option<RunRecorder>) {
    let meter = Meter::new(options, worker);
    let published = Arc::downgrade(&meter);
    let publish = async move {
        while published.upgrade().is_some_and(|meter| meter.publish()) {
            tokio::time::sleep(PUBLISH_EVERY).await;
        }
    };
    // If the runtime cannot start, the sink fails too and reports why.
    if let Ok(runtime) = runtime::handle() {
        runtime.spawn(publish);
    }
    let period = options.heartbeat.filter(|_| worker == COORDINATOR && options.validate().is_ok());
    let recorder = period.and_then(|period| RunRecorder::spawn(options, workers, period, meter.clone()).ok());
    (meter, recorder)
}

/// Reports the status of a job that has no sink, because it has nothing to write yet or failed before it built one.
pub struct StandbyReporter {
    meter: Arc<Meter>,
    recorder: Option<RunRecorder>,
}

impl StandbyReporter {
    pub fn new(options: &SinkConfig, workers: usize) -> Self {
        let (meter, recorder) = start(options, COORDINATOR, workers);
        Self { meter, recorder }
    }

    /// Reports the job as a run that waits for input.
    pub fn idle(self) -> Self {
        self.meter.on_idle();
        if let Some(recorder) = &self.recorder {
            recorder.wake();
        }
        self
    }

    pub fn end(self, outcome: Result<()>) {
        self.meter.end(outcome, true);
        if let Some(recorder) = self.recorder {
            recorder.stop(Instant::now() + SHUTDOWN_TIMEOUT);
        }
    }

    /// Reports a job that found nothing new. It writes a record only if the stream's last run failed or never ended, to
    /// show that the stream has recovered.
    pub fn succeed(options: &SinkConfig, workers: usize) {
        let last = runtime::on_own_thread(|| {
            let store = Store::open(&options.location)?;
            store.block(run_record::latest(&store, |run| run.app_id == options.app_id))
        });
        if last.is_ok_and(|last| last.is_some_and(|run| !run.ended || run.error.is_some())) {
            Self::new(options, workers).end(Ok(()));
        }
    }
}

impl RunRecorder {
    fn spawn(options: &SinkConfig, workers: usize, period: Duration, meter: Arc<Meter>) -> Result<Self> {
        let ((wake, woken), (running, ended)) = (unbounded(), bounded(0));
        let mut record = RunRecord {
            format: FORMAT,
            app_id: options.app_id.clone(),
            write_mode: options.write_mode.to_string(),
            workers,
            target_file_size: options.target_file_size,
            started: runtime::now(),
            heartbeat_ms: period.as_millis() as u64,
            ..RunRecord::default()
        };
        let (location, path) = (options.location.clone(), run_record::new_path(record.started));
        runtime::spawn("ddlake-record", move || {
            let _running: Sender<()> = running;
            let Ok(mut store) = Store::open_on(&location, &meter.log_context) else { return };
            while !record.ended {
                // A timeout is the heartbeat, so every result leads to a write.
                woken.recv_timeout(period).unwrap_or_default();
                update(&mut record, &meter);
                if store.log.needs_creation() {
                    store = Store::open_on(&location, &meter.log_context).unwrap_or(store);
                }
                if let Err(error) = store.block(write(&store, &record, &path)) {
                    log!(WARN, meter.log_context, error = error.to_string(), "the run's record could not be written");
                }
            }
        })?;
        Ok(Self { wake, ended })
    }

    /// Asks for the record to be written now.
    pub fn wake(&self) {
        // An error means that the thread has ended, and has nothing more to write.
        self.wake.send(()).unwrap_or_default();
    }

    /// Waits for the final record. Call it after the meter has ended.
    pub fn stop(self, deadline: Instant) {
        self.wake();
        // Nothing is ever sent: the error is the expected disconnection, or the timeout.
        self.ended.recv_deadline(deadline).unwrap_or_default();
    }
}

/// Writes the record, but only if the stream's marker exists, so that a removed table is not recreated. Before its
/// claim, a run writes only to say that it failed or has nothing to write.
async fn write(store: &Store, record: &RunRecord, path: &str) -> Result<()> {
    let is_worth_recording =
        record.error_kind.map_or(record.stage != Some(Activity::Start), |kind| kind != ErrorKind::Storage);
    if (record.version.is_some() || is_worth_recording) && store.exists(&claim_marker_path(&record.app_id)).await? {
        record.write(store, path).await?;
    }
    Ok(())
}

fn update(record: &mut RunRecord, meter: &Meter) {
    // Read the status first, so that the record of an ended run has its final numbers.
    let (status, metrics) = (meter.status(), meter.snapshot());
    let error: Option<&Error> = status.outcome.as_ref().and_then(|outcome| outcome.as_ref().err());
    *record = RunRecord {
        updated: runtime::now().max(record.updated),
        ended: status.outcome.is_some(),
        error: error.map(|error| error.to_string().chars().take(LONGEST_ERROR).collect()),
        error_kind: error.map(Error::kind),
        stage: Some(status.activity),
        stage_ms: status.spent.iter().map(|(stage, spent)| (*stage, spent.as_millis() as u64)).collect(),
        version: metrics.version,
        durable_frontier: metrics.durable_frontier,
        lag_ms: metrics.lag.as_millis() as u64,
        stalled_ms: metrics.stalled.as_millis() as u64,
        commits: metrics.commit_count,
        updates_in: status.load.fed,
        updates_applied: status.load.received,
        rows_added: metrics.rows_added,
        rows_removed: metrics.rows_removed,
        latency: status.latency.map(|(version, took)| (version, took.as_micros() as u64)),
        ..std::mem::take(record)
    };
}
