//! Tells the world how a run is going, whatever its worker is doing: the metrics facade, and the run's record.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use differential_deltalake_core::error::{Error, ErrorKind, Result};
use differential_deltalake_core::options::SinkConfig;
use differential_deltalake_delta::log::actions::FORMAT;
use differential_deltalake_delta::log_context::log;
use differential_deltalake_delta::runtime;
use differential_deltalake_delta::store::Store;
use differential_deltalake_delta::stream::fencing::marker;
use differential_deltalake_delta::stream::run_record::{self, LONGEST_ERROR, RunRecord};
use differential_deltalake_engine::committer::Activity;

use crate::control_channel::COORDINATOR;
use crate::metrics::meter::Meter;

const PUBLISH_EVERY: Duration = Duration::from_millis(500);

/// How long a run that ends waits for a put that is already under way.
pub const LAST_PUT: Duration = Duration::from_secs(5);

/// Keeps a run's record, on a thread of its own. No failure of it stops the run.
pub struct Recorder {
    wake: Sender<()>,
    /// Disconnects when the thread ends.
    ended: Receiver<()>,
}

/// A worker's meter, which publishes itself from now on, and on worker 0 the recorder.
pub fn begin(options: &SinkConfig, worker: usize, workers: usize) -> (Arc<Meter>, Option<Recorder>) {
    let meter = Meter::new(options, worker);
    let published = Arc::downgrade(&meter);
    let publish = async move {
        while published.upgrade().is_some_and(|meter| meter.publish()) {
            tokio::time::sleep(PUBLISH_EVERY).await;
        }
    };
    // Without threads the sink fails too, and says why.
    runtime::handle().map(|runtime| drop(runtime.spawn(publish))).unwrap_or_default();
    let period = options.heartbeat.filter(|_| worker == COORDINATOR && options.validate().is_ok());
    let recorder = period.and_then(|period| Recorder::spawn(options, workers, period, meter.clone()).ok());
    (meter, recorder)
}

/// Reports for a job that has no sink, because it has nothing to write yet or has failed before it could.
pub struct Standby(Arc<Meter>, Option<Recorder>);

impl Standby {
    pub fn new(options: &SinkConfig, workers: usize) -> Self {
        let (meter, recorder) = begin(options, COORDINATOR, workers);
        Self(meter, recorder)
    }

    /// Shows it as a run that waits for input.
    pub fn idle(self) -> Self {
        self.0.on_idle();
        self.1.iter().for_each(Recorder::wake);
        self
    }

    pub fn end(self, outcome: Result<()>) {
        self.0.end(outcome, true);
        self.1.into_iter().for_each(|recorder| recorder.stop(Instant::now() + LAST_PUT));
    }

    /// For a job that found nothing new. It leaves a record only to say that its stream's trouble is over.
    pub fn succeed(options: &SinkConfig, workers: usize) {
        let last = runtime::apart(|| {
            let store = Store::open(&options.location)?;
            store.block(run_record::latest(&store, |run| run.app_id == options.app_id))
        });
        if last.is_ok_and(|last| last.is_some_and(|run| !run.ended || run.error.is_some())) {
            Self::new(options, workers).end(Ok(()));
        }
    }
}

impl Recorder {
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
            let Ok(store) = Store::open_on(&location, &meter.log_context) else { return };
            while !record.ended {
                woken.recv_timeout(period).unwrap_or_default();
                update(&mut record, &meter);
                if let Err(error) = store.block(write(&store, &record, &path)) {
                    log!(WARN, meter.log_context, error = error.to_string(), "the run's record could not be written");
                }
            }
        })?;
        Ok(Self { wake, ended })
    }

    /// Has the record written now.
    pub fn wake(&self) {
        self.wake.send(()).unwrap_or_default();
    }

    /// Waits for the last record, once the meter has ended.
    pub fn stop(self, deadline: Instant) {
        self.wake();
        self.ended.recv_deadline(deadline).unwrap_or_default();
    }
}

/// A run that is yet to claim its table touches it only if its stream has been there, and then only to say that it
/// failed, or has nothing to write. No run writes where its table has been removed.
async fn write(store: &Store, record: &RunRecord, path: &str) -> Result<()> {
    let may_be_told =
        record.error_kind.map_or(record.stage != Some(Activity::Start), |kind| kind != ErrorKind::Storage);
    if (record.version.is_some() || may_be_told) && store.exists(&marker(&record.app_id)).await? {
        record.write(store, path).await?;
    }
    Ok(())
}

fn update(record: &mut RunRecord, meter: &Meter) {
    // In this order, so that the record of an ended run has its last numbers.
    let (course, metrics) = (meter.course(), meter.snapshot());
    let error: Option<&Error> = course.outcome.as_ref().and_then(|outcome| outcome.as_ref().err());
    *record = RunRecord {
        updated: runtime::now().max(record.updated),
        ended: course.outcome.is_some(),
        error: error.map(|error| error.to_string().chars().take(LONGEST_ERROR).collect()),
        error_kind: error.map(Error::kind),
        stage: Some(course.activity),
        stage_ms: course.spent.iter().map(|(stage, spent)| (*stage, spent.as_millis() as u64)).collect(),
        version: metrics.version,
        durable_frontier: metrics.durable_frontier,
        lag_ms: metrics.lag.as_millis() as u64,
        stalled_ms: metrics.stalled.as_millis() as u64,
        commits: metrics.commit_count,
        updates_in: course.load.fed,
        updates_applied: course.load.given,
        rows_added: metrics.rows_added,
        rows_removed: metrics.rows_removed,
        latency: course.latency.map(|(version, took)| (version, took.as_micros() as u64)),
        ..std::mem::take(record)
    };
}
