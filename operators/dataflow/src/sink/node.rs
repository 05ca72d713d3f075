//! One worker's side of a sink: its life cycle, and the dispatch of messages to its parts.
//!
//! ```text
//! Starting ─ the table is claimed ─► Running ─ the last commit, or an error ─► Ended
//!     └──────────────────────────── an error ────────────────────────────────────┘
//! ```
//!
//! The two operators and the handle share the node. Its first error is final: the error is broadcast, all work stops,
//! and later input is discarded.

use std::sync::Arc;
use std::time::Instant;

use differential_deltalake_core::error::{Error, Result, error};
use differential_deltalake_core::options::SinkConfig;
use differential_deltalake_delta::spill::TemporaryFiles;
use differential_deltalake_delta::stream::fencing::{ResumeState, SinkInput};
use differential_deltalake_engine::backpressure::Backpressure;
use differential_deltalake_engine::message::{Offset, StateUpdates, ToCommitter, ToWriter};
use differential_deltalake_engine::writer::Writer;

use super::coordinator::{Coordinator, hello};
use super::end_of_input::EndOfInputSignal;
use super::handle::SinkSummary;
use super::io::{FileThread, IoEvent};
use super::progress::DurableProgress;
use super::routing::{DataMessage, DataPayload, Router};
use super::run_reporter::{RunReporter, SHUTDOWN_TIMEOUT};
use super::timer::MonotonicClock;
use super::wiring::SinkWiring;
use super::writer_driver::WriterDriver;
use crate::control_channel::{COORDINATOR, SinkMessage};
use crate::metrics::meter::Meter;
use crate::teardown::Departures;

enum SinkState {
    /// The table is not claimed yet. What arrives for the writer is buffered here.
    Starting {
        offsets: Vec<Offset>,
        messages: Vec<ToWriter>,
    },
    Running(Box<RunningSink>),
    Ended(Result<SinkSummary>),
}

/// The parts that exist from the claim until the run ends.
struct RunningSink {
    driver: WriterDriver,
    router: Router,
}

pub struct SinkNode {
    wiring: SinkWiring,
    pub options: SinkConfig,
    /// Until the dataflow is complete and first runs, since it may store collections that are built after the sink.
    unannounced: Option<SinkInput>,
    /// Only on worker 0, until the run ends.
    coordinator: Option<Coordinator>,
    pub meter: Arc<Meter>,
    /// Until the sink ends.
    reporter: Option<Arc<RunReporter>>,
    state: SinkState,
    /// Set by the claim. The handle and the sources still read it after the run has ended.
    pub resume_state: Option<ResumeState>,
    backpressure: Backpressure,
    end_of_input: EndOfInputSignal,
    pub progress: DurableProgress,
    pub departures: Departures,
    clock: MonotonicClock,
}

/// Starting, failing and ending.
impl SinkNode {
    pub(super) fn new(wiring: SinkWiring, options: &SinkConfig, input: Result<SinkInput>) -> Self {
        let SinkWiring { worker, workers, .. } = wiring;
        let reporter =
            wiring.context.job.get().cloned().unwrap_or_else(|| RunReporter::of_sink(options, worker, workers));
        let meter = reporter.meter.clone();
        meter.on_sink(options);
        let mut node = Self {
            wiring,
            options: options.clone(),
            unannounced: None,
            coordinator: None,
            meter,
            reporter: Some(reporter),
            state: SinkState::Starting { offsets: Vec::new(), messages: Vec::new() },
            resume_state: None,
            backpressure: Backpressure::new(options.memory_share(workers), workers),
            end_of_input: EndOfInputSignal::NotRequested,
            progress: DurableProgress::default(),
            departures: Departures::new(workers),
            clock: MonotonicClock::start(),
        };
        match options.validate().and(input) {
            Ok(input) => node.unannounced = Some(input),
            Err(error) => node.fail(error),
        }
        node
    }

    /// Sends this worker's settings to the coordinator, which is made here on worker 0.
    fn announce(&mut self) -> Result<()> {
        let Some(input) = self.unannounced.take().filter(|_| !self.has_ended()) else { return Ok(()) };
        let SinkWiring { worker, workers, context, control, .. } = &mut self.wiring;
        let input = SinkInput { state: context.state.formats(), ..input };
        self.options.stores_state |= !input.state.is_empty();
        self.options.has_other_sinks = context.sinks.count() > 1;
        control.send(COORDINATOR, hello(&self.options, &input)?);
        self.coordinator = (*worker == COORDINATOR).then(|| Coordinator::new(input, *workers, self.meter.clone()));
        Ok(())
    }

    /// Whether input must stay in its channel, because the table's schema is not known yet.
    pub fn is_starting(&self) -> bool {
        matches!(self.state, SinkState::Starting { .. })
    }

    /// Whether the sink is running and applies no backpressure.
    pub fn accepts_input(&self) -> bool {
        matches!(self.state, SinkState::Running(_)) && self.backpressure.has_capacity()
    }

    /// `None` until the run has ended.
    pub fn outcome(&self) -> Option<&Result<SinkSummary>> {
        if let SinkState::Ended(outcome) = &self.state { Some(outcome) } else { None }
    }

    pub fn error(&self) -> Option<&Error> {
        self.outcome()?.as_ref().err()
    }

    pub fn has_succeeded(&self) -> bool {
        matches!(self.state, SinkState::Ended(Ok(_)))
    }

    fn has_ended(&self) -> bool {
        matches!(self.state, SinkState::Ended(_))
    }

    /// Moves from `Starting` to `Running`, once the coordinator has claimed the table.
    fn start(&mut self, resume_state: ResumeState) -> Result<()> {
        let SinkState::Starting { offsets, messages } = &mut self.state else { return Ok(()) };
        let SinkWiring { worker, workers, .. } = self.wiring;
        let run = resume_state.writer_config(&self.options, workers)?;
        let router = Router::new(run.layout.clone(), &resume_state, &self.options, worker, workers)?;
        let mut writer = Writer::new(worker, run, Box::<TemporaryFiles>::default());
        for offset in offsets.drain(..) {
            writer.on_offset(offset)?;
        }
        for message in messages.drain(..) {
            writer.on_message(message)?;
        }
        let (formats, log_context) = (self.wiring.context.state.formats(), self.meter.log_context.clone());
        let files = FileThread::spawn(
            self.options.clone(),
            resume_state.clone(),
            formats,
            worker,
            log_context,
            &self.wiring.io_sender,
        )?;
        self.meter.on_claim(resume_state.beginning.start, resume_state.version);
        self.reporter.iter().for_each(|reporter| reporter.wake());
        self.state = SinkState::Running(Box::new(RunningSink { driver: WriterDriver::new(writer, files), router }));
        self.progress.frontier = Some(resume_state.beginning.start);
        self.resume_state = Some(resume_state);
        self.wiring.route_operator.activate();
        self.wiring.context.sinks.upstream.activate_all();
        self.wiring.context.sources.activate_all();
        self.wiring.context.state.operators.activate_all();
        Ok(())
    }

    /// Fails the sink on every worker, for a cause found on this one.
    pub fn fail(&mut self, error: Error) {
        if !self.has_ended() {
            let error = if self.options.location.is_missing() { error } else { error.at(&self.options.location) };
            self.wiring.control.broadcast(&SinkMessage::Failed(error.clone()));
            self.end(Err(error));
        }
    }

    /// Fails the sink for an upstream cause, in the program or in a source.
    pub fn abort(&mut self, error: Error) {
        if !self.has_ended() {
            self.meter.on_sink_ended(&Err(error.clone()), true);
        }
        self.fail(error);
    }

    /// Fails this worker's side of the sink, for a cause that another worker found.
    fn on_peer_failure(&mut self, error: Error) {
        if !self.has_ended() {
            self.wiring.watcher.on_peer_error(&error);
            self.end(Err(error));
        }
    }

    /// Handles the drop of the handle or of the dataflow. Returns whether the run had not succeeded.
    ///
    /// `died` means that this worker will never step the dataflow again.
    pub fn leave(&mut self, why: &str, died: bool) -> bool {
        if self.has_succeeded() {
            return false;
        }
        let worker = self.wiring.worker;
        let aborted =
            error!(Aborted, "worker {worker} {why}, so nothing more is committed; see its error, and start again");
        let error = self.error().cloned().unwrap_or_else(|| aborted.at(&self.options.location));
        if !self.departures.has_left(worker) || died {
            self.wiring.control.broadcast_shutdown(&SinkMessage::Left { error: error.clone(), died });
        }
        self.departures.on_left(worker, died);
        self.end(Err(error));
        true
    }

    /// Moves to `Ended` and stops the threads. If it is called again, the first outcome stays.
    fn end(&mut self, outcome: Result<SinkSummary>) {
        let ended = outcome.as_ref().map(|_| ()).map_err(Error::clone);
        let reporter = self.reporter.take().inspect(|_| self.meter.on_sink_ended(&ended, false));
        // A job ends its run itself, since it may go on with another sink.
        let reporter = reporter.filter(|_| self.wiring.context.job.get().is_none());
        if !self.has_ended() {
            self.state = SinkState::Ended(outcome);
        }
        let deadline = Instant::now() + SHUTDOWN_TIMEOUT;
        // The run ends first, so that its record is written while the log thread stops.
        if let Some(reporter) = &reporter {
            reporter.end(ended);
        }
        if let Some(coordinator) = self.coordinator.take() {
            coordinator.stop(deadline);
        }
        if let Some(reporter) = reporter {
            reporter.wait(Some(deadline));
        }
        self.wiring.route_operator.activate();
        self.wiring.write_operator.activate();
        self.wiring.context.sources.activate_all();
        self.wiring.context.state.operators.activate_all();
    }
}

/// Requests from the handle and the sources.
impl SinkNode {
    /// Asks for the epochs before `through` to be committed once the input closes. `None` finishes the run.
    pub fn signal_end_of_input(&mut self, through: Option<i64>) {
        if self.end_of_input.request(through) {
            if through.is_none() && !self.has_ended() {
                self.meter.on_finishing();
            }
            self.wiring.write_operator.activate();
        }
    }

    pub fn record_offset(&mut self, offset: Offset) -> Result<()> {
        match &mut self.state {
            SinkState::Starting { offsets, .. } => offsets.push(offset),
            SinkState::Running(running) => running.driver.writer.on_offset(offset)?,
            SinkState::Ended(_) => {}
        }
        Ok(())
    }

    /// Call it once the sink has claimed its table.
    pub fn store_state(&mut self, epoch: i64, updates: StateUpdates) {
        if let SinkState::Running(running) = &mut self.state {
            running.driver.writer.on_state(epoch, updates);
        }
    }

    pub fn tell_committer(&mut self, message: ToCommitter) {
        self.wiring.control.send(COORDINATOR, SinkMessage::Committer(message));
    }
}

/// The data path, from the route operator to the write operator.
impl SinkNode {
    pub(super) fn router(&mut self) -> Option<&mut Router> {
        if let SinkState::Running(running) = &mut self.state { Some(&mut running.router) } else { None }
    }

    /// Tells the writer what the router has found besides rows. That must happen before their epoch can close.
    pub(super) fn report_routed(&mut self) {
        let SinkState::Running(running) = &mut self.state else { return };
        let RunningSink { driver, router } = &mut **running;
        self.meter.on_fed(router.skipped);
        driver.writer.on_skipped(std::mem::take(&mut router.skipped));
        for (epoch, digest, count) in router.digests.drain(..) {
            driver.writer.on_digest(epoch, digest, count);
        }
        if let Some(fault) = router.fault.take() {
            driver.writer.on_bad_input(fault);
        }
    }

    /// Takes the router's output, and counts it against the backpressure budget.
    pub(super) fn take_routed(&mut self) -> Vec<DataMessage> {
        self.report_routed();
        let output = self.router().map(|router| std::mem::take(&mut router.output)).unwrap_or_default();
        self.meter.on_fed(output.iter().map(DataMessage::updates).sum());
        self.backpressure.sent(output.iter().map(|message| message.bytes).sum());
        self.meter.on_capacity(self.backpressure.has_capacity());
        output
    }

    pub(super) fn on_data_message(&mut self, message: DataMessage) {
        let SinkState::Running(running) = &mut self.state else { return };
        self.meter.on_received(message.updates());
        let DataMessage { from, bytes, payload, .. } = message;
        match payload {
            DataPayload::Routed(routed) => {
                if let Err(error) = running.driver.writer.on_routed(routed) {
                    self.fail(error);
                } else if let Some(flow) = self.backpressure.record_received(from, bytes) {
                    self.wiring.control.send(from, SinkMessage::FlowControl(flow));
                }
            }
            DataPayload::Columns(epoch, announcement, columns) => {
                if let Some(committer) = self.coordinator.as_mut().and_then(Coordinator::committer) {
                    committer.on_columns(epoch, announcement, columns.schema_ref().fields().clone());
                }
            }
        }
    }
}

/// Control messages, I/O events, and the work that follows from them.
impl SinkNode {
    /// Handles the control messages and I/O events that have arrived, and notices a lost worker.
    pub fn receive(&mut self) {
        if let Err(error) = self.announce() {
            self.fail(error);
        }
        while let Some((from, message)) = self.wiring.control.receive() {
            if let Err(error) = self.on_message(from, message) {
                self.fail(error);
            }
        }
        while let Ok(event) = self.wiring.io_events.try_recv() {
            if let Err(error) = self.on_event(event) {
                self.fail(error);
            }
        }
        if let Some(error) = self.wiring.watcher.lost().filter(|_| !self.departures.any_died()) {
            self.departures.on_died();
            self.on_peer_failure(error.at(&self.options.location));
        }
    }

    fn on_message(&mut self, from: usize, message: SinkMessage) -> Result<()> {
        let now = self.clock.now();
        match message {
            SinkMessage::Left { error, died } => {
                self.departures.on_left(from, died);
                self.on_peer_failure(error);
            }
            SinkMessage::Failed(error) => self.on_peer_failure(error),
            // A commit can land just as the sink fails, and must still be counted.
            SinkMessage::Writer(message @ ToWriter::Durable { .. }) => self.on_writer_message(message)?,
            _ if self.has_ended() => {}
            SinkMessage::Hello(settings) => {
                if let Some(coordinator) = &mut self.coordinator {
                    coordinator.on_hello(from, settings, &self.options, now, &self.wiring.io_sender)?;
                }
            }
            SinkMessage::Start(resume_state) => self.start(*resume_state)?,
            SinkMessage::Writer(message) => self.on_writer_message(message)?,
            SinkMessage::Committer(message) => {
                if let Some(committer) = self.coordinator.as_mut().and_then(Coordinator::committer) {
                    committer.on_message(from, message, now)?;
                }
            }
            SinkMessage::Load(load) => {
                if let Some(coordinator) = &mut self.coordinator {
                    coordinator.on_load(from, load);
                }
            }
            SinkMessage::Totals(totals) => self.meter.on_totals(totals),
            SinkMessage::FlowControl(flow) => {
                self.backpressure.on_flow(from, flow);
                self.meter.on_capacity(self.backpressure.has_capacity());
                self.wiring.context.sources.activate_all();
            }
        }
        Ok(())
    }

    fn on_writer_message(&mut self, message: ToWriter) -> Result<()> {
        match &message {
            ToWriter::Durable { frontier, commit } => {
                self.progress.frontier = Some(*frontier);
                if let Some(commit) = commit {
                    self.meter.on_commit(commit);
                    self.progress.on_commit(commit);
                }
                self.meter.on_durable(*frontier);
            }
            ToWriter::Barrier(_) => self.meter.on_barrier(),
            ToWriter::Finished { skipped, stale, version } => {
                self.end(Ok(self.progress.summary(*version, *skipped, *stale)));
            }
            _ => {}
        }
        match &mut self.state {
            SinkState::Starting { messages, .. } => messages.push(message),
            SinkState::Running(running) => running.driver.writer.on_message(message)?,
            SinkState::Ended(_) => {}
        }
        Ok(())
    }

    fn on_event(&mut self, event: IoEvent) -> Result<()> {
        let now = self.clock.now();
        match event {
            IoEvent::Failed(error) => return Err(error),
            IoEvent::Written(files, size) => {
                if let SinkState::Running(running) = &mut self.state {
                    running.driver.writer.on_written(files, size);
                }
            }
            IoEvent::LookedUp(found) => {
                if let SinkState::Running(running) = &mut self.state {
                    running.driver.writer.on_looked_up(found);
                }
            }
            IoEvent::StateStored(run) => {
                if let SinkState::Running(running) = &mut self.state {
                    running.driver.writer.on_state_stored(run);
                }
            }
            IoEvent::JobDone(job, done) => self.tell_committer(ToCommitter::JobDone(job, done)),
            IoEvent::Coordinator(event) => {
                if let Some(coordinator) = &mut self.coordinator {
                    coordinator.on_event(event, &self.options, now, &mut self.wiring)?;
                }
            }
        }
        Ok(())
    }

    /// Runs the committer and the writer at an input frontier, which is `None` once the input has closed.
    pub fn work(&mut self, frontier: Result<Option<i64>>) {
        let Err(error) = frontier.and_then(|frontier| self.try_work(frontier)) else { return };
        // The committer may just have announced a last commit, which the run record should count.
        while let Some((from, message)) = self.wiring.control.receive() {
            // A further error is dropped, because the sink reports only its first.
            self.on_message(from, message).unwrap_or_default();
        }
        self.fail(error);
    }

    fn try_work(&mut self, frontier: Option<i64>) -> Result<()> {
        let (now, frontier) = (self.clock.now(), self.wiring.context.state.hold_back(frontier));
        if let Some(frontier) = frontier.filter(|_| !self.has_ended()) {
            self.meter.on_frontier(frontier);
        }
        if let Some(coordinator) = &mut self.coordinator {
            coordinator.work(frontier, now, &mut self.wiring)?;
        }
        if let SinkState::Running(running) = &mut self.state {
            running.driver.work(frontier, &mut self.end_of_input, &mut self.wiring, &self.meter)?;
        }
        Ok(())
    }
}
