//! One worker's side of a sink: it moves messages between the mail, the state machines and the I/O threads.
//!
//! The two operators and the handle share it. Its first error is final: it is broadcast, all work
//! stops, and input is thrown away from then on.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use crossbeam_channel::Receiver;
use differential_deltalake_core::error::{Error, Result, error};
use differential_deltalake_core::options::SinkConfig;
use differential_deltalake_delta::spill::TemporaryFiles;
use differential_deltalake_delta::stream::fencing::{ResumeState, SinkInput};
use differential_deltalake_engine::backpressure::{Backpressure, Flow};
use differential_deltalake_engine::message::{Commit, Offset, ToCommitter, ToWriter};
use differential_deltalake_engine::partitioner::Partitioner;
use differential_deltalake_engine::writer::{Writer, WriterEffect};
use timely::scheduling::Activator;

use super::coordinator::{Coordinator, hello};
use super::handle::SinkSummary;
use super::io::{FileJob, FileThread, IoEvent, IoEventSender, Read};
use super::routing::{DataMessage, Payload, Router};
use super::run_reporter::{self, LAST_PUT, Recorder};
use crate::cluster::failure_watch::FailureWatcher;
use crate::context::DataflowContext;
use crate::control_channel::{COORDINATOR, ControlChannel, SinkMessage};
use crate::metrics::meter::Meter;

/// How many commits a handle remembers.
pub const RECENT_COMMITS: usize = 10_000;

/// How long the writer works before timely gets a turn.
const TURN: Duration = Duration::from_millis(10);

/// What exists from the claim until the run ends.
struct RunningSink {
    writer: Writer,
    files: FileThread,
    congested: bool,
}

/// What a node is connected to.
pub struct Wires {
    pub worker: usize,
    pub workers: usize,
    pub control: ControlChannel,
    pub events: (IoEventSender, Receiver<IoEvent>),
    pub route: Activator,
    pub write: Activator,
    pub watcher: FailureWatcher,
    pub context: Rc<DataflowContext>,
}

pub struct SinkNode {
    pub wires: Wires,
    pub options: SinkConfig,
    coordinator: Option<Coordinator>,
    pub meter: Arc<Meter>,
    recorder: Option<Recorder>,
    /// Messages for the writer that came before the start.
    early: Vec<ToWriter>,
    pub start: Option<ResumeState>,
    running: Option<RunningSink>,
    pub router: Option<Router>,
    offsets: Vec<Offset>,
    pub room: Backpressure,
    /// What the program has asked to be committed once the input closes, and whether the committer has been told.
    signalled_end_of_input: Option<(Option<i64>, bool)>,
    pub durable: Option<i64>,
    pub commits: VecDeque<Commit>,
    summary: SinkSummary,
    pub outcome: Option<Result<SinkSummary>>,
    /// The workers whose handles are gone.
    left: Vec<bool>,
    /// Whether some worker will never step again.
    peer_died: bool,
    /// Wall time at an instant. The sum never goes back.
    clock: (Duration, Instant),
    timer: Option<Duration>,
}

impl SinkNode {
    pub fn new(wires: Wires, options: &SinkConfig, input: Result<SinkInput>) -> Self {
        let workers = wires.workers;
        let (meter, recorder) = run_reporter::begin(options, wires.worker, workers);
        let mut node = Self {
            wires,
            options: options.clone(),
            coordinator: None,
            meter,
            recorder,
            early: Vec::new(),
            start: None,
            running: None,
            router: None,
            offsets: Vec::new(),
            room: Backpressure::new(options.memory_share(workers), workers),
            signalled_end_of_input: None,
            durable: None,
            commits: VecDeque::new(),
            summary: SinkSummary::default(),
            outcome: None,
            left: vec![false; workers],
            peer_died: false,
            clock: (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), Instant::now()),
            timer: None,
        };
        match options.validate().and(input).and_then(|input| Ok((hello(options, &input)?, input))) {
            Ok((hello, input)) => {
                node.coordinator =
                    (node.wires.worker == COORDINATOR).then(|| Coordinator::new(input, workers, node.meter.clone()));
                node.wires.control.send(COORDINATOR, hello);
            }
            Err(error) => node.fail(error),
        }
        node
    }

    fn now(&self) -> Duration {
        self.clock.0 + self.clock.1.elapsed()
    }

    /// Fails the sink on every worker, for a cause found on this one.
    pub fn fail(&mut self, error: Error) {
        if self.outcome.is_none() {
            let error = if self.options.location.path().is_empty() { error } else { error.at(&self.options.location) };

            self.wires.control.broadcast(&SinkMessage::Failed(error.clone()));
            self.end(Err(error));
        }
    }

    /// Fails the sink for a cause that lies before it, in the program or a source.
    pub fn abort(&mut self, error: Error) {
        self.meter.end(Err(error.clone()), true);
        self.fail(error);
    }

    fn end(&mut self, outcome: Result<SinkSummary>) {
        self.meter.end(outcome.as_ref().map(drop).map_err(Error::clone), false);
        self.outcome.get_or_insert(outcome);
        (self.running, self.router) = (None, None);
        let deadline = Instant::now() + LAST_PUT;
        self.recorder.iter().for_each(Recorder::wake);
        self.coordinator.take().into_iter().for_each(|coordinator| coordinator.stop(deadline));
        self.recorder.take().into_iter().for_each(|recorder| recorder.stop(deadline));
        self.wires.route.activate();
        self.wires.write.activate();
        self.wires.context.wake_sources();
    }

    /// The handle, or the dataflow, is gone. Says whether that abandons a run that had not finished.
    pub fn leave(&mut self, why: &str, died: bool) -> bool {
        if matches!(self.outcome, Some(Ok(_))) {
            return false;
        }
        let worker = self.wires.worker;
        let aborted =
            error!(Aborted, "worker {worker} {why}, so nothing more is committed; see its error, and start again");
        let error = self.outcome.clone().and_then(Result::err).unwrap_or_else(|| aborted.at(&self.options.location));
        if !std::mem::replace(&mut self.left[worker], true) || died {
            self.wires.control.broadcast_shutdown(&SinkMessage::Left { error: error.clone(), died });
        }
        self.peer_died |= died;
        self.end(Err(error));
        true
    }

    /// Whether no worker can still be waiting for this one to step the dataflow.
    pub fn deserted(&self) -> bool {
        self.peer_died || !self.left.contains(&false)
    }

    /// Once the input closes, asks for the epochs before `through` to be committed, or with `None` to finish.
    pub fn signal_end_of_input(&mut self, through: Option<i64>) {
        let rank = |through: Option<i64>| through.unwrap_or(i64::MAX);
        if self
            .signalled_end_of_input
            .is_none_or(|(old, _)| rank(old) < rank(through) || (old.is_some() && through.is_none()))
        {
            self.signalled_end_of_input = Some((through, false));
            if through.is_none() && self.outcome.is_none() {
                self.meter.on_finishing();
            }
            self.wires.write.activate();
        }
    }

    pub fn record_offset(&mut self, offset: Offset) -> Result<()> {
        match &mut self.running {
            Some(running) => running.writer.on_offset(offset),
            None => {
                self.offsets.push(offset);
                Ok(())
            }
        }
    }

    pub fn tell_committer(&mut self, message: ToCommitter) {
        self.wires.control.send(COORDINATOR, SinkMessage::Committer(message));
    }

    /// Whether input should stay in its channel, because the table's schema is not known yet.
    pub fn starting(&self) -> bool {
        self.start.is_none() && self.outcome.is_none()
    }

    /// Takes what the router has made.
    pub fn routed(&mut self) -> Vec<DataMessage> {
        let (Some(router), Some(running)) = (&mut self.router, &mut self.running) else { return Vec::new() };
        self.meter.on_fed(router.skipped + router.data_messages.iter().map(DataMessage::updates).sum::<u64>());
        running.writer.on_skipped(std::mem::take(&mut router.skipped));
        router.fault.take().into_iter().for_each(|fault| running.writer.on_bad_input(fault));
        self.room.sent(router.data_messages.iter().map(|data_message| data_message.bytes).sum());
        self.meter.on_room(self.room.has_room());
        std::mem::take(&mut router.data_messages)
    }

    pub fn on_data_message(&mut self, data_message: DataMessage) {
        let Some(running) = &mut self.running else { return };
        self.meter.on_given(data_message.updates());
        let DataMessage { from, bytes, payload, .. } = data_message;
        let routed = match payload {
            Payload::Routed(routed) => routed,
            Payload::Columns(epoch, columns) => {
                let committer = self.coordinator.iter_mut().flat_map(|coordinator| &mut coordinator.committer);
                return committer
                    .for_each(|committer| committer.on_columns(epoch, columns.schema_ref().fields().clone()));
            }
        };

        if let Err(error) = running.writer.on_routed(routed) {
            return self.fail(error);
        }
        self.room.took(from, bytes).into_iter().for_each(|flow| self.wires.control.send(from, SinkMessage::Flow(flow)));
    }

    /// Takes in the mail and the I/O threads' events.
    pub fn receive(&mut self) {
        while let Some((from, message)) = self.wires.control.receive() {
            self.on_message(from, message).unwrap_or_else(|error| self.fail(error));
        }
        while let Ok(event) = self.wires.events.1.try_recv() {
            self.on_event(event).unwrap_or_else(|error| self.fail(error));
        }
        if let Some(error) = self.wires.watcher.lost().filter(|_| !self.peer_died) {
            self.peer_died = true;
            self.follow(error.at(&self.options.location));
        }
    }

    /// Fails for a cause that another worker found.
    fn follow(&mut self, error: Error) {
        if self.outcome.is_none() {
            self.wires.watcher.followed(&error);
            self.end(Err(error));
        }
    }

    fn on_message(&mut self, from: usize, message: SinkMessage) -> Result<()> {
        let now = self.now();
        match message {
            SinkMessage::Left { error, died } => {
                (self.left[from], self.peer_died) = (true, self.peer_died || died);
                self.follow(error);
            }
            SinkMessage::Failed(error) => self.follow(error),
            // A commit can land just as the sink fails.
            SinkMessage::Writer(message @ ToWriter::Durable { .. }) => self.on_writer_message(message)?,
            _ if self.outcome.is_some() => {}
            SinkMessage::Hello(facts) => {
                let mut coordinator = self.coordinator.iter_mut();
                coordinator.try_for_each(|coordinator| {
                    coordinator.on_hello(from, facts.clone(), &self.options, now, &self.wires.events.0)
                })?;
            }
            SinkMessage::Start(start) => self.begin(*start)?,
            SinkMessage::Writer(message) => self.on_writer_message(message)?,
            SinkMessage::Committer(message) => {
                if let Some(committer) =
                    self.coordinator.as_mut().and_then(|coordinator| coordinator.committer.as_mut())
                {
                    committer.on_message(from, message);
                }
            }
            SinkMessage::Load(load) => {
                self.coordinator.iter_mut().for_each(|coordinator| coordinator.loads[from] = load)
            }
            SinkMessage::Totals(totals) => self.meter.on_totals(totals),
            SinkMessage::Flow(flow) => {
                self.room.on_flow(from, flow);
                self.meter.on_room(self.room.has_room());
                self.wires.context.wake_sources();
            }
        }
        Ok(())
    }

    fn on_writer_message(&mut self, message: ToWriter) -> Result<()> {
        match &message {
            ToWriter::Durable { frontier, commit } => {
                self.durable = Some(*frontier);
                commit.iter().for_each(|commit| self.remember(commit));
                self.meter.on_durable(*frontier);
            }
            ToWriter::Barrier(_) => self.meter.on_barrier(),
            ToWriter::Finished { skipped, stale, version } => {
                (self.summary.version, self.summary.stale_updates) = (*version, *stale);
                let (frontier, commits) = (self.durable.unwrap_or_default(), self.commits.clone().into());
                self.end(Ok(SinkSummary { frontier, commits, skipped_updates: *skipped, ..self.summary.clone() }));
            }
            _ => {}
        }
        match &mut self.running {
            Some(running) => running.writer.on_message(message)?,
            None => self.early.push(message),
        }
        Ok(())
    }

    fn remember(&mut self, commit: &Commit) {
        self.meter.on_commit(commit);
        self.summary.version = commit.version;
        self.summary.commit_count += 1;
        self.summary.rows_added += commit.rows_added;
        self.summary.rows_removed += commit.rows_removed;
        if self.commits.len() == RECENT_COMMITS {
            self.commits.pop_front();
        }
        self.commits.push_back(commit.clone());
    }

    fn begin(&mut self, start: ResumeState) -> Result<()> {
        let (Wires { worker, workers, .. }, options, seed) = (&self.wires, &self.options, start.seed);
        let (run, beginning) = (start.run(options, *workers)?, start.beginning);
        self.router = Some(Router {
            layout: run.layout.clone(),
            partitioner: Partitioner::new(seed, *worker, *workers),
            worker: *worker,
            memory_share: options.memory_share(*workers),
            skip_before: if beginning.skip_early { beginning.start } else { i64::MIN },
            last_wins: options.last_wins,

            data_messages: Vec::new(),
            skipped: 0,
            fault: None,
        });

        let mut writer = Writer::new(*worker, run, Box::<TemporaryFiles>::default());
        self.offsets.drain(..).try_for_each(|offset| writer.on_offset(offset))?;
        self.early.drain(..).try_for_each(|message| writer.on_message(message))?;
        let files = FileThread::spawn(
            options.location.clone(),
            start.clone(),
            *worker,
            self.meter.log_context.clone(),
            &self.wires.events.0,
        )?;
        self.meter.on_claim(beginning.start, start.version);
        self.recorder.iter().for_each(Recorder::wake);
        self.running = Some(RunningSink { writer, files, congested: false });
        (self.summary.version, self.durable, self.start) = (start.version, Some(beginning.start), Some(start));
        self.wires.route.activate();
        self.wires.context.wake_sources();
        Ok(())
    }

    fn on_event(&mut self, event: IoEvent) -> Result<()> {
        let now = self.now();
        match (event, &mut self.coordinator, &mut self.running) {
            (IoEvent::Failed(error), ..) => return Err(error),
            (IoEvent::Claimed(claimed), Some(coordinator), _) => {
                let (beginning, context) = (claimed.0.beginning, &self.wires.context);
                coordinator.on_claimed(*claimed, &self.options, now, &mut self.wires.control)?;
                // An imported table is whole only from the epoch that its time has reached.
                let base = context
                    .shares_time()
                    .then(|| context.base(beginning.start))
                    .filter(|_| beginning.reconcile || beginning.replace);
                coordinator
                    .committer
                    .iter_mut()
                    .zip(base)
                    .for_each(|(committer, epoch)| committer.on_message(COORDINATOR, ToCommitter::Snapshot { epoch }));
            }
            (IoEvent::TableStatistics(table_statistics), Some(coordinator), _) => {
                coordinator.table_statistics = table_statistics
            }
            (IoEvent::Log(reply), Some(Coordinator { committer: Some(committer), .. }), _) => {
                committer.on_reply(reply, now)?
            }
            (IoEvent::Done(job, done), Some(Coordinator { committer: Some(committer), .. }), _) => {
                committer.on_done(job, done, now)
            }
            (IoEvent::Written(files, size), _, Some(running)) => running.writer.on_written(files, size),
            _ => {}
        }
        Ok(())
    }

    /// Does what is due at an input frontier, which is `None` once the input has closed.
    pub fn work(&mut self, frontier: Result<Option<i64>>) {
        let Err(error) = frontier.and_then(|frontier| self.try_work(frontier)) else { return };
        // The committer may just have sent word of a last commit, which the run's record should count.
        while let Some((from, message)) = self.wires.control.receive() {
            self.on_message(from, message).unwrap_or_default();
        }
        self.fail(error);
    }

    fn try_work(&mut self, frontier: Option<i64>) -> Result<()> {
        let now = self.now();
        frontier.into_iter().filter(|_| self.outcome.is_none()).for_each(|frontier| self.meter.on_frontier(frontier));
        if let Some(coordinator) = &mut self.coordinator {
            coordinator
                .committer
                .iter_mut()
                .zip(frontier)
                .for_each(|(committer, frontier)| committer.on_frontier(frontier));
            let due = coordinator.work(now, &mut self.wires.control)?;
            // Timely cannot cancel a timer, so only one is set at a time.
            if let Some(due) = due.filter(|due| self.timer.is_none_or(|timer| timer <= now || *due < timer)) {
                let wait = due.saturating_sub(now).min(Duration::from_secs(3600));
                self.timer = Some(now + wait);
                self.wires.write.activate_after(wait);
            }
        }
        let Some(RunningSink { writer, files, congested }) = &mut self.running else { return Ok(()) };
        writer.on_frontier(frontier);
        for read in files.read.try_iter().take(8) {
            match read {
                Read::Found(found) => writer.on_found(found),
                Read::ScanEnded(missing) => writer.on_scan_ended(missing),
                Read::RowsReadBack(Some((epoch, batch))) => writer.on_rows_read_back(epoch, batch)?,
                Read::RowsReadBack(None) => writer.on_read_back_ended(),
            }
            self.wires.write.activate();
        }
        if let Some((through, told @ false)) = self.signalled_end_of_input.as_mut().filter(|_| frontier.is_none()) {
            writer.signal_end_of_input(*through);
            *told = true;
        }
        let began = Instant::now();
        loop {
            let worked = writer.work()?;
            // One share at a time, so that the program and its next cut do not wait for more.
            if !worked && writer.tidy() {
                self.wires.write.activate();
            }
            for effect in writer.take_effects() {
                if matches!(effect, WriterEffect::ToCommitter(ToCommitter::Report(_) | ToCommitter::Scanned(_))) {
                    self.wires
                        .control
                        .send(COORDINATOR, SinkMessage::Load(self.meter.on_report(writer.rows.index_size())));
                }
                match effect {
                    WriterEffect::ToCommitter(message) => {
                        self.wires.control.send(COORDINATOR, SinkMessage::Committer(message))
                    }
                    WriterEffect::ToWriter(worker, message) => {
                        self.wires.control.send(worker, SinkMessage::Writer(message))
                    }
                    WriterEffect::Write(job) => files.send(FileJob::Write(job)),
                    WriterEffect::Scan(scan, layout) => files.send(FileJob::Scan(scan, layout)),
                    WriterEffect::ReadBack(epoch, stored, layout) => {
                        files.send(FileJob::ReadBack(epoch, stored, layout))
                    }
                }
            }
            if !worked {
                break;
            } else if began.elapsed() > TURN {
                self.wires.write.activate();
                break;
            }
        }
        if std::mem::replace(congested, writer.congested()) != *congested {
            self.wires.control.broadcast(&SinkMessage::Flow(Flow::Congested(*congested)));
        }
        Ok(())
    }
}
