//! Background reporting of a run's status, to the `metrics` facade and to the run record in the table. It keeps going
//! while the worker is busy or blocked.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded, unbounded};
use differential_deltalake_core::error::{Error, ErrorKind, Result};
use differential_deltalake_core::options::SinkConfig;
use differential_deltalake_delta::log::{self, actions::FORMAT};
use differential_deltalake_delta::log_context::log;
use differential_deltalake_delta::runtime;
use differential_deltalake_delta::store::Store;
use differential_deltalake_delta::stream::fencing::claim_marker_path;
use differential_deltalake_delta::stream::run_record::{self, InputRecord, LONGEST_ERROR, RunRecord};
use differential_deltalake_delta::stream::side_files;
use differential_deltalake_engine::committer::Activity;

use crate::control_channel::COORDINATOR;
use crate::metrics::backlog::InputLag;
use crate::metrics::meter::Meter;

const PUBLISH_EVERY: Duration = Duration::from_millis(500);

/// How long a run that ends waits for a put that is already under way.
pub(super) const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);

/// One worker's meter, and on worker 0 the thread that writes the run's record. That thread's failures never stop the run.
///
/// A sink makes its own, unless its dataflow's context has one. That one is a job's, which lasts from before the job has a
/// sink until after its last one.
pub struct RunReporter {
    pub meter: Arc<Meter>,
    recorder: Option<RunRecorder>,
}

enum RecorderRequest {
    Write,
    /// The run is not worth a record.
    Dismiss,
}

struct RunRecorder {
    requests: Sender<RecorderRequest>,
    /// Disconnects when the thread ends.
    ended: Receiver<()>,
}

impl RunReporter {
    pub(super) fn of_sink(options: &SinkConfig, worker: usize, workers: usize) -> Arc<Self> {
        Self::new(options, worker, workers, false)
    }

    pub fn of_job(options: &SinkConfig, workers: usize) -> Arc<Self> {
        Self::new(options, COORDINATOR, workers, true)
    }

    fn new(options: &SinkConfig, worker: usize, workers: usize, is_job: bool) -> Arc<Self> {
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
        let recorder =
            period.and_then(|period| RunRecorder::spawn(options, (workers, is_job), period, meter.clone()).ok());
        Arc::new(Self { meter, recorder })
    }

    fn request(&self, request: RecorderRequest) {
        // An error means that the thread has ended, and has nothing more to write.
        if let Some(recorder) = &self.recorder {
            recorder.requests.send(request).unwrap_or_default();
        }
    }

    /// Asks for the record to be written now.
    pub fn wake(&self) {
        self.request(RecorderRequest::Write);
    }

    /// Reports a job that has no sink as one that waits for input.
    pub fn idle(&self, options: &SinkConfig) {
        if self.meter.on_idle(options) {
            self.wake();
        }
    }

    /// Reports that the job will start again after `error`.
    pub fn retry(&self, error: &Error) {
        self.meter.on_retry(error);
        self.wake();
    }

    /// Records the run's outcome. Only the first call counts.
    pub fn end(&self, outcome: Result<()>) {
        self.meter.end(outcome);
        self.wake();
    }

    /// Waits for the record of a run that has ended.
    pub fn wait(&self, deadline: Option<Instant>) {
        if let Some(recorder) = &self.recorder {
            // Nothing is ever sent: the error is the expected disconnection, or the timeout.
            recorder.ended.recv_deadline(deadline.unwrap_or(Instant::now() + SHUTDOWN_TIMEOUT)).unwrap_or_default();
        }
    }

    /// Ends a job that has not touched its table, and leaves no record.
    pub fn dismiss(&self) {
        self.request(RecorderRequest::Dismiss);
        self.wait(None);
        self.meter.end(Ok(()));
    }

    /// Ends a job that found nothing new. It leaves a record only if the stream's last run failed or never ended, to show
    /// that the stream has recovered.
    pub fn end_with_nothing_new(&self, options: &SinkConfig) {
        let last = runtime::on_own_thread(|| {
            let store = Store::open(&options.location)?;
            store.block(run_record::latest(&store, |run| run.app_id == options.app_id))
        });
        if last.is_ok_and(|last| last.is_some_and(|run| !run.ended || run.error.is_some())) {
            self.end(Ok(()));
        } else {
            self.dismiss();
        }
    }
}

impl RunRecorder {
    fn spawn(
        options: &SinkConfig,
        (workers, is_job): (usize, bool),
        period: Duration,
        meter: Arc<Meter>,
    ) -> Result<Self> {
        let ((requests, queue), (running, ended)) = (unbounded(), bounded(0));
        let mut record = RunRecord {
            format: FORMAT,
            app_id: options.app_id.clone(),
            workers,
            target_file_size: options.target_file_size,
            started: runtime::now(),
            heartbeat_ms: period.as_millis() as u64,
            ..RunRecord::default()
        };
        let (location, path) =
            (options.location.clone(), run_record::path(meter.log_context.run.as_deref().unwrap_or("")));
        runtime::spawn("ddlake-record", move || {
            let (_running, mut opened, mut has_written): (Sender<()>, _, _) = (running, None::<Store>, false);
            while !record.ended {
                // A timeout is the heartbeat.
                if let Ok(RecorderRequest::Dismiss) | Err(RecvTimeoutError::Disconnected) = queue.recv_timeout(period) {
                    return;
                }
                update(&mut record, &meter);
                // Before its claim, a run writes only to say that it has failed or has nothing to write.
                let is_starting = record.stage == Some(Activity::Start) && record.retrying.is_none() && !record.ended;
                if !has_written && record.version.is_none() && is_starting {
                    continue;
                }
                opened = opened.take().or_else(|| Store::open_on(&location, &meter.log_context).ok());
                opened.take_if(|store| store.log.needs_creation());
                let Some(store) = &opened else { continue };
                let write = async {
                    let is_allowed = may_write(store, &record, has_written.then_some(&path), is_job).await?;
                    if is_allowed { record.write(store, &path).await.map(|()| true) } else { Ok(false) }
                };
                match store.block(write) {
                    Ok(is_written) => has_written |= is_written,
                    Err(error) => {
                        log!(
                            WARN,
                            meter.log_context,
                            error = error.to_string(),
                            "the run's record could not be written"
                        )
                    }
                }
            }
        })?;
        Ok(Self { requests, ended })
    }
}

/// Whether the record belongs in the table's folder. It must not bring back a folder that was removed, or litter one that
/// the run was refused. `written` is its path, once it has been written.
async fn may_write(store: &Store, record: &RunRecord, written: Option<&String>, is_job: bool) -> Result<bool> {
    if store.exists(&claim_marker_path(&record.app_id)).await? {
        return Ok(true);
    } else if !is_job || record.version.is_some() {
        return Ok(false);
    } else if let Some(path) = written {
        return store.exists(path).await;
    } else if matches!(record.error_kind, Some(ErrorKind::Options | ErrorKind::Table)) {
        return Ok(false);
    }
    let is_table = !store.list(log::FOLDER, 1, |_| true).await?.is_empty();
    Ok(is_table || store.list("", 1, |path| !path.starts_with(side_files::FOLDER)).await?.is_empty())
}

fn update(record: &mut RunRecord, meter: &Meter) {
    // Read the status first, so that the record of an ended run has its final numbers.
    let (status, metrics) = (meter.status(), meter.snapshot());
    let error: Option<&Error> = status.outcome.as_ref().and_then(|outcome| outcome.as_ref().err());
    let text = |error: &Error| error.to_string().chars().take(LONGEST_ERROR).collect();
    let input = |InputLag { input, unit, backlog, lag }: &InputLag| InputRecord {
        name: input.clone(),
        unit: (*unit).into(),
        backlog: *backlog,
        lag_ms: lag.as_millis() as u64,
    };
    *record = RunRecord {
        write_mode: status.write_mode.to_string(),
        log_version: status.log_version,
        inputs: metrics.inputs.iter().map(input).collect(),
        rejected_records: metrics.rejected_records,
        rejected_files: metrics.rejected_files,
        restarts: metrics.restarts,
        retrying: status.retrying.as_ref().map(text),
        updated: runtime::now().max(record.updated),
        ended: status.outcome.is_some(),
        error: error.map(text),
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
