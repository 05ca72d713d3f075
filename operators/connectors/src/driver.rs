//! Runs jobs on a cluster. Worker 0 decides, and all workers carry out its orders in turn.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::datatypes::SchemaRef;
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{Error, Result, bail};
use differential_deltalake_core::options::SinkConfig;
use differential_deltalake_dataflow::cluster::Cluster;
use differential_deltalake_dataflow::cluster::failure_watch::FailureWatch;
use differential_deltalake_dataflow::context::DataflowContext;
use differential_deltalake_dataflow::sink::handle::DeltaSink;
use differential_deltalake_dataflow::sink::operators::SinkDeltaArrow;
use differential_deltalake_dataflow::sink::run_reporter::Standby;
use differential_deltalake_dataflow::source::handle::DeltaSource;
use differential_deltalake_dataflow::source::operators::SourceDelta;
use differential_deltalake_delta::maintenance::progress::Progress;
use serde::{Deserialize, Serialize};
use timely::dataflow::InputHandleVec;
use timely::dataflow::operators::vec::{Broadcast, Input as _};
use timely::dataflow::operators::{Exchange, Inspect};
use timely::worker::Worker;

use crate::files::feeder::{Feeder, FeederContext, Inlets};
use crate::job::{Job, Loaded, Observer};
use crate::prepare::{Built, Preparation, Readiness, Setup};

/// How often new files are looked for, at most. No more than a fifth of the time goes to that.
const LOOK_EVERY: Duration = Duration::from_millis(250);

#[derive(Clone, Serialize, Deserialize)]
enum DriverCommand {
    /// From each worker: the arguments that only worker 0 acts on.
    Hello(u64),
    Start(usize, Setup),
    Finish(usize),
    End(Result<()>),
}

/// A job's dataflow on one worker.
struct RunningJob {
    sink: DeltaSink<u64>,
    sources: Vec<(String, DeltaSource)>,
    /// On worker 0, while files may come.
    feeder: Option<Feeder>,
}

struct Driver<'a> {
    jobs: &'a [Job],
    follow: bool,
    observer: &'a dyn Observer,
    worker: &'a mut Worker,
    orders: InputHandleVec<u64, DriverCommand>,
    received: Rc<RefCell<VecDeque<DriverCommand>>>,
    running: Vec<Option<RunningJob>>,
    /// On worker 0, for the jobs that follow their inputs and have had nothing to write.
    standing_by: HashMap<usize, Standby>,
    loaded: Vec<Loaded>,
}

/// Runs the jobs one after the other or, if they `follow` their inputs, side by side until they are interrupted.
pub fn run(jobs: Vec<Job>, follow: bool, cluster: Cluster, observer: Arc<dyn Observer>) -> Result<Vec<Loaded>> {
    let table = |job: &Job| {
        Ok(Loaded {
            table: job.settings(false).map_err(|error| placed(job, error))?.sink.location.to_string(),
            ..Loaded::default()
        })
    };
    let loaded = jobs.iter().map(table).collect::<Result<Vec<_>>>()?;
    let all = cluster.run(move |worker| {
        let received = Rc::<RefCell<VecDeque<DriverCommand>>>::default();
        let queue = received.clone();
        let orders = worker.dataflow(|scope| {
            let (input, orders) = scope.new_input();
            orders.broadcast().inspect(move |order: &DriverCommand| queue.borrow_mut().push_back(order.clone()));
            input
        });
        let (running, loaded) = (jobs.iter().map(|_| None).collect(), loaded.clone());
        let (observer, standing_by) = (&*observer, HashMap::new());
        Driver { jobs: &jobs, follow, observer, worker, orders, received, running, standing_by, loaded }.run()
    })?;
    Ok(all.into_iter().next().unwrap_or_default())
}

fn placed(job: &Job, error: Error) -> Error {
    job.place.iter().fold(error, Error::at)
}

impl Driver<'_> {
    fn run(mut self) -> Result<Vec<Loaded>> {
        let arguments = self.jobs.iter().map(|job| {
            let of_inputs: Vec<_> =
                job.properties.iter().filter(|(key, _)| key.starts_with("file.") || key == "source.filter").collect();
            format!("{:?}", (&job.inputs, of_inputs, job.query.as_ref().map(|query| query.to_string()), self.follow))
        });
        let arguments = xxhash_rust::xxh3::xxh3_64(arguments.collect::<String>().as_bytes());
        self.order(DriverCommand::Hello(arguments));
        if self.worker.index() == 0 {
            let led = self.greet(arguments).and_then(|()| self.lead());
            for (error, running) in led.as_ref().err().into_iter().cycle().zip(self.running.iter().flatten()) {
                running.sink.fail(error.clone());
            }
            self.standing_by.drain().for_each(|(_, standby)| standby.end(led.clone()));
            self.order(DriverCommand::End(led.clone()));
            return led.map(|()| self.loaded);
        }
        loop {
            match self.next_order()? {
                DriverCommand::Hello(_) => {}
                DriverCommand::Start(nth, setup) => _ = self.build(nth, &setup)?,
                DriverCommand::Finish(nth) => self.finish(nth)?,
                DriverCommand::End(led) => return led.map(|()| self.loaded),
            }
        }
    }

    fn order(&mut self, order: DriverCommand) {
        self.orders.send(order);
        self.orders.flush();
        self.worker.step();
    }

    fn next_order(&mut self) -> Result<DriverCommand> {
        loop {
            if let Some(order) = self.received.borrow_mut().pop_front() {
                return Ok(order);
            }
            self.step()?;
        }
    }

    /// Lets the dataflows work, for a moment at most.
    fn step(&mut self) -> Result<()> {
        FailureWatch::of(self.worker).unwrap_or_default().lost().map_or(Ok(()), Err)?;
        for (job, running) in
            self.jobs.iter().zip(&mut self.running).filter_map(|(job, running)| Some((job, running.as_mut()?)))
        {
            running.sink.check().map_err(|error| placed(job, error))?;
            running.feeder.iter_mut().for_each(Feeder::keep_up);
        }
        self.worker.step_or_park(Some(Duration::from_millis(20)));
        Ok(())
    }

    fn greet(&mut self, arguments: u64) -> Result<()> {
        for _ in 0..self.worker.peers() {
            if !matches!(self.next_order()?, DriverCommand::Hello(other) if other == arguments) {
                bail!(
                    Options,
                    "the processes were given different inputs or columns; start them all with the same arguments"
                );
            }
        }
        Ok(())
    }

    fn build(&mut self, nth: usize, setup: &Setup) -> Result<Inlets> {
        let Built { settings, schema, view, sources } = setup.build(self.jobs, nth, self.follow)?;
        let shares_epochs = sources.iter().any(Option::is_some)
            && (self.jobs[nth].holds_state() || sources.iter().any(Option::is_none));
        let (running, (inputs, start), clock) = self.worker.dataflow::<u64, _, _>(|scope| {
            let context = DataflowContext::of(scope);
            context.has_feeder.set(shares_epochs);
            let (mut handles, mut streams, mut read) = (Vec::new(), Vec::new(), Vec::new());
            for options in &sources {
                let (handle, of_files) = scope.new_input();
                handles.push(handle);
                let spread = |updates: &DiffBatch| xxhash_rust::xxh3::xxh3_64(&updates.first_line().to_le_bytes());
                let of_files = if view.is_some() { of_files.exchange(spread) } else { of_files };
                streams.push(options.as_ref().map_or(of_files, |options| {
                    let (batches, source) = scope.source_delta_arrow(&options.clone().into());
                    read.push((options.location.to_string(), source));
                    batches
                }));
            }
            let (start, started) = scope.new_input();
            let batches = match view {
                Some(view) => view.build(streams, started),
                None => streams.swap_remove(0),
            };
            let running = RunningJob {
                sink: batches.sink_delta_arrow(schema, &settings.sink.clone().into()),
                sources: read,
                feeder: None,
            };
            (running, (handles, start), shares_epochs.then_some(context))
        });
        self.running[nth] = Some(running);
        Ok(Inlets { settings, holds_state: self.jobs[nth].holds_state(), inputs, start, clock })
    }

    fn finish(&mut self, nth: usize) -> Result<()> {
        if let Some(RunningJob { sink, .. }) = self.running[nth].take() {
            self.loaded[nth].summary = Some(sink.finish(self.worker).map_err(|error| placed(&self.jobs[nth], error))?);
        }
        Ok(())
    }

    /// Checks every job against its inputs, before any writes.
    fn prepare(&mut self) -> Result<Vec<Preparation>> {
        let (mut all, mut upcoming) = (Vec::new(), Vec::<Option<SchemaRef>>::new());
        for (nth, job) in self.jobs.iter().enumerate() {
            let mut prepare = || {
                let mut preparation = Preparation::new(job, self.follow)?;
                preparation.look(job, self.observer)?;
                upcoming.push(match preparation.readiness(self.jobs, nth, &upcoming, self.observer)? {
                    Readiness::Ready(setup) => Some(preparation.check(setup.build(self.jobs, nth, self.follow)?)?),
                    Readiness::NothingNew => None,
                });
                Ok(preparation)
            };
            all.push(prepare().map_err(|error| self.blame(nth, error))?);
        }
        Ok(all)
    }

    fn lead(&mut self) -> Result<()> {
        let mut all = self.prepare()?;
        self.observer.feeding();
        while self.follow && !self.observer.interrupted() {
            let began = Instant::now();
            for (nth, preparation) in all.iter_mut().enumerate() {
                preparation.look(&self.jobs[nth], self.observer).map_err(|error| self.after_closed(nth, error))?;
            }
            let until = Instant::now() + LOOK_EVERY.max(4 * began.elapsed()).min(40 * LOOK_EVERY);
            all.iter_mut().enumerate().try_for_each(|(nth, preparation)| self.advance(nth, preparation))?;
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
                files.planner.selector.left_out.count_into(&mut self.loaded[nth].left_out);
            }
        }
        Ok(())
    }

    /// Lets the files that were fed be committed before `error` ends the run.
    fn after_closed(&mut self, nth: usize, error: Error) -> Error {
        for RunningJob { sink, feeder, .. } in self.running.iter().flatten() {
            let closed = feeder.as_ref().and_then(Feeder::last_closed);
            closed.into_iter().for_each(|closed| sink.flush_through(self.worker, closed).unwrap_or_default());
        }
        self.blame(nth, error)
    }

    /// Says which job failed, and reports one that has no sink to do so.
    fn blame(&self, nth: usize, error: Error) -> Error {
        let error = placed(&self.jobs[nth], error);
        let is_reported = self.running[nth].is_some() || self.standing_by.contains_key(&nth);
        if let (false, Ok(settings)) = (is_reported, self.jobs[nth].settings(false)) {
            Standby::new(&settings.sink, self.worker.peers()).end(Err(error.clone()));
        }
        error
    }

    /// Starts a job if it is ready, and feeds it the files that are planned.
    fn advance(&mut self, nth: usize, preparation: &mut Preparation) -> Result<()> {
        let job = &self.jobs[nth];
        let mut advance = || {
            if self.running[nth].is_none() {
                let Readiness::Ready(setup) = preparation.readiness(self.jobs, nth, &[], self.observer)? else {
                    preparation.check_standing_by()?;
                    if !preparation.is_settling() {
                        self.stand_by(nth, &preparation.settings.sink);
                    }
                    return Ok(());
                };
                self.standing_by.remove(&nth).into_iter().for_each(|standby| standby.end(Ok(())));
                preparation.widen(self.observer)?;
                self.order(DriverCommand::Start(nth, setup.clone()));
                let inlets = self.build(nth, &setup)?;
                let Some(RunningJob { sink, feeder, .. }) = &mut self.running[nth] else { return Ok(()) };
                let mut line = FeederContext { worker: self.worker, sink, observer: self.observer };
                if preparation.files.iter().any(Option::is_some) || job.holds_state() {
                    *feeder = Some(Feeder::new(inlets, preparation, &mut line)?);
                }
                // A later job may read the table.
                line.sink.resume_point(line.worker)?;
                // The sink would notice a later change by itself, and would overwrite an earlier one.
                if let Some(read) = preparation.rewrites.filter(|read| line.sink.metrics().version != Some(read + 1)) {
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
                &mut FeederContext { worker: self.worker, sink, observer: self.observer },
            )
        };
        advance().map_err(|error| self.blame(nth, error))
    }

    /// Reports a job that has nothing to write.
    fn stand_by(&mut self, nth: usize, options: &SinkConfig) {
        let workers = self.worker.peers();
        match self.follow {
            true => _ = self.standing_by.entry(nth).or_insert_with(|| Standby::new(options, workers).idle()),
            false => Standby::succeed(options, workers),
        }
    }

    /// Closes a job's inputs, lets its sources end, and has all workers finish it.
    fn end(&mut self, nth: usize) -> Result<()> {
        let Some(running) = &mut self.running[nth] else { return Ok(()) };
        if let Some(Feeder { files, rows, rejects, .. }) = running.feeder.take() {
            self.loaded[nth] = Loaded { files, rows, rejected: rejects.count, ..self.loaded[nth].clone() };
        }
        running.sources.iter().filter(|_| self.follow).for_each(|(_, source)| source.stop_following());
        while self.running[nth].iter().flat_map(|running| &running.sources).any(|(_, source)| !source.is_finished()) {
            if self.observer.interrupted() && !self.follow {
                bail!(Aborted, "interrupted; only whole versions are committed, and the same command goes on");
            }
            self.step()?;
        }
        for (table, source) in self.running[nth].iter().flat_map(|running| &running.sources) {
            let read = source.summary();
            self.loaded[nth].updates += read.updates;
            let updates = if read.updates == 1 { "1 update".into() } else { format!("{} updates", read.updates) };
            read.version
                .iter()
                .for_each(|version| self.observer.note(&format!("{table}: read {updates}, up to version {version}")));
        }
        self.observer.progress(Progress::new("committing", 0, 0));
        self.order(DriverCommand::Finish(nth));
        self.finish(nth)
    }
}
