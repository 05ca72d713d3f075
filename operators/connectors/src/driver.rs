//! Runs jobs on a cluster. Worker 0 is the coordinator, and all workers carry out its commands in order.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use arrow::datatypes::SchemaRef;
use differential_deltalake_core::error::{Error, Result, bail};
use differential_deltalake_dataflow::cluster::Cluster;
use differential_deltalake_dataflow::cluster::failure_watch::FailureWatch;
use differential_deltalake_dataflow::context::DataflowContext;
use differential_deltalake_dataflow::sink::handle::DeltaSink;
use differential_deltalake_dataflow::sink::operators::SinkDeltaArrow;
use differential_deltalake_dataflow::source::handle::DeltaSource;
use differential_deltalake_dataflow::source::operators::SourceDelta;
use differential_deltalake_delta::maintenance::progress::Progress;
use differential_deltalake_delta::source::options::SourceConfig;
use serde::{Deserialize, Serialize};
use timely::dataflow::InputHandleVec;
use timely::dataflow::operators::Inspect;
use timely::dataflow::operators::vec::{Broadcast, Input as _};
use timely::worker::Worker;

use crate::change_events::row_counts::RowCounts;
use crate::files::feeder::{DataflowInputs, Feeder};
use crate::files::split_assigner::{SplitAssigner, SplitOutcomes};
use crate::files::split_reader::read_splits;
use crate::input_writer::JobContext;
use crate::job::{Job, Loaded, Observer, with_job_name};
use crate::prepare::{JobPlan, JobPreparation, JobSetup, Readiness};
use crate::query::QueryInput;
use crate::supervisor::Supervisor;

/// The shortest interval between listings of new files. A slow listing lengthens it, to take at most a fifth of the
/// time.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Serialize, Deserialize)]
enum DriverCommand {
    /// From each worker: a hash of the arguments that only worker 0 acts on, to check that they agree.
    Hello(u64),
    /// All jobs have passed their checks.
    Checked,
    Start(usize, JobSetup),
    Finish(usize),
    End(Result<()>),
}

/// A job's dataflow on one worker.
struct RunningJob {
    sink: DeltaSink<u64>,
    sources: Vec<(String, DeltaSource)>,
    /// Set on worker 0, while more files may come.
    feeder: Option<Feeder>,
}

struct Driver<'a> {
    jobs: &'a [Job],
    follow: bool,
    observer: &'a dyn Observer,
    worker: &'a mut Worker,
    workers_per_process: usize,
    commands: InputHandleVec<u64, DriverCommand>,
    received: Rc<RefCell<VecDeque<DriverCommand>>>,
    running: Vec<Option<RunningJob>>,
    supervisor: &'a Supervisor,
}

/// Runs the jobs one after the other. With `follow`, runs them side by side until they are interrupted, and
/// starts them again after an outage.
pub fn run(jobs: Vec<Job>, follow: bool, cluster: Cluster, observer: Arc<dyn Observer>) -> Result<Vec<Loaded>> {
    #[cfg(feature = "postgres")]
    return crate::postgres::inputs::run_with_databases(jobs, (follow, &cluster), observer, |jobs, observer| {
        run_on_cluster(jobs, follow, cluster.clone(), observer)
    });
    #[cfg(not(feature = "postgres"))]
    run_on_cluster(jobs, follow, cluster, observer)
}

fn run_on_cluster(jobs: Vec<Job>, follow: bool, cluster: Cluster, observer: Arc<dyn Observer>) -> Result<Vec<Loaded>> {
    let (supervisor, jobs) = (Arc::new(Supervisor::new(&jobs, follow, &cluster)?), Arc::<[Job]>::from(jobs));
    let workers_per_process = cluster.workers_per_process();
    supervisor.run(&*observer, || {
        let (jobs, supervisor, observer) = (jobs.clone(), supervisor.clone(), observer.clone());
        let drive = move |worker: &mut Worker| {
            let received = Rc::<RefCell<VecDeque<DriverCommand>>>::default();
            let queue = received.clone();
            let commands = worker.dataflow(|scope| {
                let (input, commands) = scope.new_input();
                commands.broadcast().inspect(move |own: &DriverCommand| queue.borrow_mut().push_back(own.clone()));
                input
            });
            let (jobs, observer, supervisor) = (&*jobs, &*observer, &*supervisor);
            let running = jobs.iter().map(|_| None).collect();
            Driver { jobs, follow, observer, worker, workers_per_process, commands, received, running, supervisor }
                .run()
        };
        cluster.clone().run(drive).map(drop)
    })
}

impl Driver<'_> {
    fn run(mut self) -> Result<()> {
        let arguments = self.jobs.iter().map(|job| {
            let of_inputs: Vec<_> =
                job.properties.iter().filter(|(key, _)| key.starts_with("file.") || key == "source.filter").collect();
            format!("{:?}", (&job.inputs, of_inputs, job.query.as_ref().map(|query| query.to_string()), self.follow))
        });
        let arguments = xxhash_rust::xxh3::xxh3_64(arguments.collect::<String>().as_bytes());
        self.send_command(DriverCommand::Hello(arguments));
        if self.worker.index() == 0 {
            let outcome = self.check_arguments(arguments).and_then(|()| self.coordinate());
            if let Err(error) = &outcome {
                for running in self.running.iter().flatten() {
                    running.sink.fail(error.clone());
                }
            }
            (0..self.jobs.len()).for_each(|nth| self.close_inputs(nth));
            self.send_command(DriverCommand::End(outcome.clone()));
            return outcome;
        }
        loop {
            match self.next_command()? {
                DriverCommand::Hello(_) => {}
                DriverCommand::Checked => self.supervisor.has_begun.store(true, Ordering::SeqCst),
                DriverCommand::Start(nth, setup) => _ = self.build(nth, &setup)?,
                DriverCommand::Finish(nth) => self.finish(nth)?,
                DriverCommand::End(outcome) => return outcome,
            }
        }
    }

    fn send_command(&mut self, command: DriverCommand) {
        self.commands.send(command);
        self.commands.flush();
        self.worker.step();
    }

    fn next_command(&mut self) -> Result<DriverCommand> {
        loop {
            if let Some(command) = self.received.borrow_mut().pop_front() {
                return Ok(command);
            }
            self.step()?;
        }
    }

    /// Checks for failures and steps the dataflows, parking only briefly.
    fn step(&mut self) -> Result<()> {
        if let Some(error) = FailureWatch::of(self.worker).unwrap_or_default().lost() {
            return Err(error);
        }
        for (job, running) in
            self.jobs.iter().zip(&mut self.running).filter_map(|(job, running)| Some((job, running.as_mut()?)))
        {
            running.sink.check().map_err(|error| with_job_name(job, error))?;
            if let Some(feeder) = &mut running.feeder {
                feeder.writer.keep_up();
            }
        }
        self.worker.step_or_park(Some(Duration::from_millis(20)));
        Ok(())
    }

    fn check_arguments(&mut self, arguments: u64) -> Result<()> {
        for _ in 0..self.worker.peers() {
            if !matches!(self.next_command()?, DriverCommand::Hello(other) if other == arguments) {
                bail!(
                    Options,
                    "the processes were given different inputs or columns; start them all with the same arguments"
                );
            }
        }
        Ok(())
    }

    fn build(&mut self, nth: usize, setup: &JobSetup) -> Result<DataflowInputs> {
        let JobPlan { settings, schema, query, sources } = setup.build(self.jobs, nth, self.follow)?;
        let shares_epochs = sources.iter().any(Option::is_some)
            && (self.jobs[nth].holds_state() || sources.iter().any(Option::is_none));
        let text_columns = |nth| query.iter().flat_map(|query| query.text_columns(nth)).collect();
        let (outcomes, text_columns) = (SplitOutcomes::default(), (0..sources.len()).map(text_columns).collect());
        let reporter = self.supervisor.runs[nth].reporter.clone().filter(|_| self.worker.index() == 0);
        let (running, (inputs, start, counts), clock) = self.worker.dataflow::<u64, _, _>(|scope| {
            let context = DataflowContext::of(scope);
            context.has_feeder.set(shares_epochs);
            if let Some(reporter) = reporter {
                context.job.get_or_init(|| reporter);
            }
            let (mut handles, mut streams, mut read) = (Vec::new(), Vec::new(), Vec::new());
            for options in &sources {
                let (handle, of_files) = scope.new_input();
                handles.push(handle);
                streams.push(if let Some(options) = options {
                    let (batches, source) = scope.source_delta_arrow(&options.clone().into());
                    read.push((options.location.to_string(), source));
                    batches
                } else {
                    let outcomes = outcomes.clone();
                    let report = move |(split, outcome)| _ = outcomes.borrow_mut().insert(split, outcome);
                    read_splits(of_files, settings.clone(), query.is_some(), report)
                });
            }
            let (start, started) = scope.new_input();
            let (stores_state, has_events) = (settings.sink.stores_state, setup.view.has_events);
            let of_files = streams.iter().cloned().enumerate().filter(|(nth, _)| sources[*nth].is_none());
            let columns = |nth| query.iter().flat_map(|query| query.column_types(nth).into_keys()).collect();
            let counts = has_events.then(|| RowCounts::new((0..sources.len()).map(columns).collect()));
            let counts = counts.map(|counts| if stores_state { counts.stored(scope, of_files) } else { counts });
            let input = |(batches, source): (_, &Option<SourceConfig>)| QueryInput {
                batches,
                is_append_only: source.is_none() && !has_events,
                needs_state: stores_state && source.as_ref().is_none_or(|source| !source.is_state),
            };
            let batches = match query {
                Some(query) => query.build(streams.into_iter().zip(&sources).map(input).collect(), started),
                None => streams.swap_remove(0),
            };
            let running = RunningJob {
                sink: batches.sink_delta_arrow(schema, &settings.sink.clone().into()),
                sources: read,
                feeder: None,
            };
            (running, (handles, start, counts), shares_epochs.then_some(context))
        });
        self.running[nth] = Some(running);
        let assigner = SplitAssigner::new(self.worker.peers(), self.workers_per_process, outcomes);
        Ok(DataflowInputs {
            settings,
            holds_state: self.jobs[nth].holds_state(),
            counts,
            inputs,
            start,
            assigner,
            text_columns,
            clock,
        })
    }

    fn finish(&mut self, nth: usize) -> Result<()> {
        if let Some(RunningJob { sink, .. }) = self.running[nth].take() {
            let summary = sink.finish(self.worker).map_err(|error| with_job_name(&self.jobs[nth], error))?;
            if self.worker.index().is_multiple_of(self.workers_per_process) {
                self.supervisor.runs[nth].finish(summary);
            }
        }
        Ok(())
    }

    /// Checks every job against its inputs, before any job writes.
    fn prepare(&mut self) -> Result<Vec<JobPreparation>> {
        let (mut all, mut upcoming) = (Vec::new(), Vec::<Option<SchemaRef>>::new());
        for (nth, job) in self.jobs.iter().enumerate() {
            let mut prepare = || {
                let run = &self.supervisor.runs[nth];
                let meter = run.reporter.as_ref().map(|reporter| reporter.meter.clone());
                let mut preparation = JobPreparation::new(job, self.follow, meter)?;
                let (table_id, generation) = preparation.stream_claim();
                run.check_claim(table_id, generation).map_err(|error| error.at(&preparation.settings.sink.location))?;
                preparation.poll(job, self.observer)?;
                upcoming.push(match preparation.readiness(self.jobs, nth, &upcoming, self.observer)? {
                    Readiness::Ready(setup) => Some(preparation.check(setup.build(self.jobs, nth, self.follow)?)?),
                    Readiness::NothingNew => None,
                });
                Ok(preparation)
            };
            all.push(prepare().map_err(|error| self.report_failure(nth, error))?);
        }
        Ok(all)
    }

    fn coordinate(&mut self) -> Result<()> {
        let mut all = self.prepare()?;
        self.supervisor.has_begun.store(true, Ordering::SeqCst);
        self.send_command(DriverCommand::Checked);
        self.observer.feeding();
        while self.follow && !self.observer.interrupted() {
            let began = Instant::now();
            for (nth, preparation) in all.iter_mut().enumerate() {
                preparation
                    .poll(&self.jobs[nth], self.observer)
                    .map_err(|error| self.commit_closed_epochs(nth, error))?;
            }
            let has_files = all.iter().flat_map(|own| own.files.iter().flatten()).any(|own| own.topic.is_none());
            let is_quick =
                !has_files && self.running.iter().all(Option::is_some) && self.jobs.iter().any(Job::reads_topic);
            let interval = if is_quick { crate::kafka::POLL_INTERVAL } else { POLL_INTERVAL };
            let until = Instant::now() + interval.max(4 * began.elapsed()).min(40 * POLL_INTERVAL);
            for (nth, preparation) in all.iter_mut().enumerate() {
                self.advance(nth, preparation)?;
            }
            self.observer.progress(Progress::new("following", 0, 0));
            while Instant::now() < until && !self.observer.interrupted() {
                self.received.borrow_mut().clear();
                self.step()?;
            }
        }
        for (nth, preparation) in all.iter_mut().enumerate() {
            if !self.follow {
                self.advance(nth, preparation)?;
            }
            self.end(nth)?;
            for files in preparation.files.iter().flatten() {
                self.supervisor.runs[nth].count(|own| files.planner.selector.left_out.count_into(&mut own.left_out));
            }
        }
        Ok(())
    }

    /// Commits the files that were fed completely, before `error` ends the run.
    fn commit_closed_epochs(&mut self, nth: usize, error: Error) -> Error {
        for RunningJob { sink, feeder, .. } in self.running.iter().flatten() {
            if let Some(feeder) = feeder {
                let mut context = JobContext { worker: self.worker, sink, observer: self.observer };
                // The run fails with `error` anyway, and a second error would hide that cause.
                _ = feeder.writer.commit_closed_epochs(&mut context);
            }
        }
        self.report_failure(nth, error)
    }

    /// Adds the job's name to the error, and makes it the error of the job's run.
    fn report_failure(&self, nth: usize, error: Error) -> Error {
        self.supervisor.runs[nth].involve();
        with_job_name(&self.jobs[nth], error)
    }

    /// Starts a job if it is ready, and feeds it the files that are planned.
    fn advance(&mut self, nth: usize, preparation: &mut JobPreparation) -> Result<()> {
        let job = &self.jobs[nth];
        let mut advance = || {
            if self.running[nth].is_none() {
                let Readiness::Ready(setup) = preparation.readiness(self.jobs, nth, &[], self.observer)? else {
                    preparation.check_standing_by()?;
                    self.stand_by(nth, preparation);
                    return Ok(());
                };
                let (run, (table_id, generation)) = (&self.supervisor.runs[nth], preparation.stream_claim());
                run.on_claiming(table_id.map(String::from), generation);
                preparation.widen(self.observer)?;
                self.send_command(DriverCommand::Start(nth, setup.clone()));
                let handles = self.build(nth, &setup)?;
                let Some(RunningJob { sink, feeder, .. }) = &mut self.running[nth] else { return Ok(()) };
                let mut context = JobContext { worker: self.worker, sink, observer: self.observer };
                // Wait for the claim, which creates the table, because a later job may read it.
                context.sink.resume_epoch(context.worker)?;
                context
                    .sink
                    .claim()
                    .into_iter()
                    .for_each(|(table_id, generation)| run.on_claimed(table_id, generation));
                if preparation.files.iter().any(Option::is_some) || job.holds_state() {
                    *feeder = Some(Feeder::new(handles, preparation, &mut context)?);
                }
                // The sink detects a change after its claim by itself, but would overwrite one between the read and the
                // claim.
                if let Some(read) = preparation.rewrites.filter(|read| context.sink.metrics().version != Some(read + 1))
                {
                    bail!(
                        Conflict,
                        "the table has changed since version {read}, which was to be rewritten; stop its writers, and start again"
                    );
                }
            }
            let Some(RunningJob { sink, feeder: Some(feeder), .. }) = &mut self.running[nth] else { return Ok(()) };
            feeder.feed(
                preparation,
                self.follow,
                &mut JobContext { worker: self.worker, sink, observer: self.observer },
            )
        };
        advance().map_err(|error| self.report_failure(nth, error))
    }

    /// Records the run of a job that has nothing to write.
    fn stand_by(&self, nth: usize, preparation: &JobPreparation) {
        let (run, options) = (&self.supervisor.runs[nth], &preparation.settings.sink);
        match &run.reporter {
            Some(reporter) if self.follow => reporter.idle(options),
            Some(reporter) if reporter.meter.snapshot().rejected_files > 0 => reporter.end(Ok(())),
            Some(reporter) => reporter.end_with_nothing_new(options),
            None => {}
        }
    }

    /// Drops a job's feeder, and counts what it has read.
    fn close_inputs(&mut self, nth: usize) {
        if let Some(Feeder { files, rows, .. }) = self.running[nth].as_mut().and_then(|own| own.feeder.take()) {
            self.supervisor.runs[nth].count(|own| (own.files, own.rows) = (own.files + files, own.rows + rows));
        }
    }

    /// Closes a job's inputs, waits for its sources to end, and has all workers finish it.
    fn end(&mut self, nth: usize) -> Result<()> {
        self.close_inputs(nth);
        let Some(running) = &self.running[nth] else { return Ok(()) };
        if self.follow {
            for (_, source) in &running.sources {
                source.stop_following();
            }
        }
        while self.running[nth].iter().flat_map(|running| &running.sources).any(|(_, source)| !source.is_finished()) {
            if self.observer.interrupted() && !self.follow {
                bail!(Aborted, "interrupted; only whole versions are committed, and the same command goes on");
            }
            self.step()?;
        }
        for (table, source) in self.running[nth].iter().flat_map(|running| &running.sources) {
            let read = source.summary();
            self.supervisor.runs[nth].count(|own| own.updates += read.updates);
            let updates = if read.updates == 1 { "1 update".into() } else { format!("{} updates", read.updates) };
            if let Some(version) = read.version {
                self.observer.note(&format!("{table}: read {updates}, up to version {version}"));
            }
        }
        self.observer.progress(Progress::new("committing", 0, 0));
        self.send_command(DriverCommand::Finish(nth));
        self.finish(nth)
    }
}
