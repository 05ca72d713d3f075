//! What outlasts a job's dataflow: its run, and the decision to start again after an error that may pass.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use differential_deltalake_core::error::{Error, ErrorKind, Result, bail};
use differential_deltalake_dataflow::cluster::Cluster;
use differential_deltalake_dataflow::sink::handle::SinkSummary;
use differential_deltalake_dataflow::sink::run_reporter::RunReporter;

use crate::job::{Job, Loaded, Observer, with_job_name};

/// The pause before a new start doubles between these two. The processes of a cluster must meet again after it.
const PAUSES: RangeInclusive<Duration> = Duration::from_millis(250)..=Duration::from_secs(10);

/// After this long without an error, the next one counts as the first.
const RECOVERED_AFTER: Duration = Duration::from_secs(60);

/// The pauses between the starts of a run that keeps failing.
#[derive(Default)]
pub struct Retries {
    /// The last pause, when it ended, and the kind of the error that it followed.
    last: Option<(Duration, Instant, ErrorKind)>,
}

impl Retries {
    /// Tells of `error` unless it is like the last one, and pauses. Returns false if the run is interrupted.
    pub fn pause(&mut self, error: &Error, observer: &dyn Observer) -> bool {
        let last = self.last.take().filter(|(_, ended, _)| ended.elapsed() < RECOVERED_AFTER);
        if last.as_ref().is_none_or(|(.., earlier)| *earlier != error.kind()) {
            observer.note(&format!("trying again, after this: {error}"));
        }
        let pause = last.map_or(*PAUSES.start(), |(pause, ..)| (2 * pause).min(*PAUSES.end()));
        let until = Instant::now() + pause;
        while Instant::now() < until && !observer.interrupted() {
            std::thread::sleep(Duration::from_millis(20));
        }
        self.last = Some((pause, Instant::now(), error.kind()));
        !observer.interrupted()
    }
}

/// One job's run.
pub struct JobRun {
    /// Only in process 0.
    pub reporter: Option<Arc<RunReporter>>,
    state: Mutex<JobState>,
}

#[derive(Default)]
struct JobState {
    /// Whether the job has started a sink or has failed, so that the run's error is its own too.
    is_involved: bool,
    /// The id of its table, once there is one, and the generations that the stream may have if no other run has taken it.
    claim: Option<(Option<String>, RangeInclusive<i64>)>,
    loaded: Loaded,
}

impl JobRun {
    fn state(&self) -> MutexGuard<'_, JobState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn involve(&self) {
        self.state().is_involved = true;
    }

    pub fn count(&self, change: impl FnOnce(&mut Loaded)) {
        change(&mut self.state().loaded);
    }

    /// The job is about to claim a stream of this `generation`. It may never hear whether that worked.
    pub fn on_claiming(&self, table_id: Option<String>, generation: i64) {
        let mut state = self.state();
        (state.claim, state.is_involved) = (Some((table_id, generation..=generation + 1)), true);
    }

    pub fn on_claimed(&self, table_id: String, generation: i64) {
        self.state().claim = Some((Some(table_id), generation..=generation));
    }

    /// Refuses a new start that would take the stream back from a newer run, or write to another table.
    pub fn check_claim(&self, table_id: Option<&str>, generation: i64) -> Result<()> {
        match &self.state().claim {
            Some((Some(own), _)) if Some(own.as_str()) != table_id => {
                bail!(Conflict, "the table was removed or replaced while this run was trying again; start again")
            }
            Some((_, own)) if !own.contains(&generation) => bail!(
                Fenced,
                "a newer writer or a restore took over the stream while this run was trying again, so this one stops; run \
                 one writer for each `app_id`"
            ),
            _ => Ok(()),
        }
    }

    /// Ends the run of a job whose last sink has finished.
    pub fn finish(&self, mut summary: SinkSummary) {
        if let Some(reporter) = &self.reporter {
            let all = reporter.meter.snapshot();
            (summary.commit_count, summary.stale_updates) =
                (all.commit_count, all.stale_updates.max(summary.stale_updates));
            (summary.rows_added, summary.rows_removed) = (all.rows_added, all.rows_removed);
            reporter.end(Ok(()));
        }
        self.state().loaded.summary = Some(summary);
    }
}

pub struct Supervisor {
    pub runs: Vec<JobRun>,
    follow: bool,
    /// Whether a new start goes on where the last one stopped. One that replaces rows would do so again.
    can_restart: bool,
    /// Whether all jobs have passed their first checks. Until then, an error is more likely a mistake than an outage.
    pub has_begun: AtomicBool,
}

impl Supervisor {
    pub fn new(jobs: &[Job], follow: bool, cluster: &Cluster) -> Result<Self> {
        let settings = jobs.iter().map(|job| job.settings(false).map_err(|error| with_job_name(job, error)));
        let settings = settings.collect::<Result<Vec<_>>>()?;
        let run = |settings: &crate::Settings| JobRun {
            reporter: (cluster.process() == 0).then(|| RunReporter::of_job(&settings.sink, cluster.workers())),
            state: Mutex::new(JobState {
                loaded: Loaded { table: settings.sink.location.to_string(), ..Loaded::default() },
                ..JobState::default()
            }),
        };
        let can_restart = follow && settings.iter().all(crate::Settings::can_restart);
        Ok(Self { runs: settings.iter().map(run).collect(), follow, can_restart, has_begun: false.into() })
    }

    fn reporters(&self) -> impl Iterator<Item = (&JobRun, &RunReporter)> {
        self.runs.iter().filter_map(|run| Some((run, &**run.reporter.as_ref()?)))
    }

    /// Calls `start` until it succeeds or fails for good, and ends the jobs' runs.
    pub fn run(&self, observer: &dyn Observer, start: impl Fn() -> Result<()>) -> Result<Vec<Loaded>> {
        let mut retries = Retries::default();
        let outcome = loop {
            match start() {
                Err(error) if error.is_retryable() && self.can_restart && self.has_begun.load(SeqCst) => {
                    self.reporters().for_each(|(_, reporter)| reporter.retry(&error));
                    if !retries.pause(&error, observer) {
                        break Err(error);
                    }
                }
                outcome => break outcome,
            }
        };
        let all_are_involved = self.follow && self.has_begun.load(SeqCst);
        for (run, reporter) in self.reporters() {
            if all_are_involved || run.state().is_involved { reporter.end(outcome.clone()) } else { reporter.dismiss() }
        }
        for (run, reporter) in self.reporters() {
            reporter.wait(None);
            let metrics = reporter.meter.snapshot();
            run.count(|own| (own.rejected, own.rejected_files) = (metrics.rejected_records, metrics.rejected_files));
            // A run that has started again may have had no sink since.
            if let Some(version) = metrics.version.filter(|_| outcome.is_ok() && run.state().loaded.summary.is_none()) {
                let mut summary = SinkSummary::default();
                (summary.version, summary.frontier) = (version, metrics.durable_frontier.unwrap_or_default());
                run.finish(summary);
            }
        }
        outcome.map(|()| self.runs.iter().map(|run| run.state().loaded.clone()).collect())
    }
}
