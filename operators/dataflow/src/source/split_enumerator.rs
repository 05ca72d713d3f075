//! The split enumerator on worker 0: it resumes from the sinks, maps versions to epochs, and assigns files to workers.

use std::collections::VecDeque;
use std::rc::Rc;

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::Restart;
use differential_deltalake_delta::source::follower::SourceBegin;
use differential_deltalake_delta::source::options::{SourceConfig, SourceStart};
use differential_deltalake_delta::source::read_plan::{SourceSummary, VersionRead, assign_tasks};
use differential_deltalake_engine::message::Offset;
use timely::scheduling::Activator;

use super::io::{FollowerEvent, OpenedTable, SourceThread, ToFollower};
use super::node::{SourceMessage, VersionTiming};
use super::position::Position;
use super::version_epochs::{RequestedEpoch, SinkPosition, VersionEpochs};
use crate::context::{ClaimedStream, DataflowContext};
use crate::control_channel::ControlChannel;
use crate::metrics::backlog::InputMeter;

/// How many versions the fastest worker may be ahead of the slowest.
const MAX_VERSIONS_IN_FLIGHT: usize = 32;

/// The state that exists once every sink has reported its position.
struct Enumeration {
    version_epochs: VersionEpochs,
    changelog: bool,
    /// The name under which the sinks store this source's position, unless it stores none.
    source: Option<String>,
    position: Position,
    /// The epoch of the snapshot, if the source takes its epochs from the dataflow's clock.
    snapshot_epoch: Option<i64>,
    /// The last version that shares the snapshot's epoch, in a source that resumes.
    caught_up_at: Option<u64>,
    replay: Option<ChangeLogReplay>,
    /// The next version to read. `None` while the snapshot still has no epoch.
    next_version: Option<u64>,
    meter: InputMeter,
}

/// The replay of a change log up to where the sinks stand.
struct ChangeLogReplay {
    /// The last version that the sinks have rows of.
    last_version: u64,
    /// Whether the sinks hold only part of it. It is then the first version with rows from `last_version` on.
    is_partial: bool,
    /// The sinks' frontier. Later versions must not come before it, whatever their own epochs.
    frontier: i64,
}

pub struct SplitEnumerator {
    pub follower: SourceThread<ToFollower, FollowerEvent>,
    options: SourceConfig,
    context: Rc<DataflowContext>,
    activator: Activator,
    first_epoch: i64,
    opened: Option<OpenedTable>,
    running: Option<Enumeration>,
    /// The versions that have been assigned, and that some worker has not finished.
    in_flight: VecDeque<u64>,
    /// How many of those versions each worker has finished.
    done: Vec<usize>,
    pub summary: SourceSummary,
    ended: bool,
}

impl SplitEnumerator {
    pub fn new(
        follower: SourceThread<ToFollower, FollowerEvent>,
        options: SourceConfig,
        (context, activator): (Rc<DataflowContext>, Activator),
        first_epoch: i64,
        workers: usize,
    ) -> Self {
        let (in_flight, done, summary) = (VecDeque::new(), vec![0; workers], SourceSummary::default());
        Self {
            follower,
            options,
            context,
            activator,
            first_epoch,
            opened: None,
            running: None,
            in_flight,
            done,
            summary,
            ended: false,
        }
    }

    pub fn on_done(&mut self, worker: usize, counts: SourceSummary) {
        self.summary.add(counts);
        self.done[worker] += 1;
        if !self.done.contains(&0) {
            for done in &mut self.done {
                *done -= 1;
            }
            self.summary.version = self.in_flight.pop_front();
        }
    }

    /// Assigns the versions that the follower has found. Returns whether the source has ended.
    pub fn work(&mut self, control: &mut ControlChannel<SourceMessage>) -> Result<bool> {
        while self.in_flight.len() < MAX_VERSIONS_IN_FLIGHT {
            match self.follower.results.try_recv().ok().transpose()? {
                Some(FollowerEvent::Opened(opened)) => self.opened = Some(opened),
                Some(FollowerEvent::Read(read)) => self.assign_tasks(*read, control)?,
                Some(FollowerEvent::End) => self.ended = true,
                None => break,
            }
        }
        if self.opened.is_some()
            && let Some(sinks) = self.context.sinks.claimed_streams()
            && let Some(opened) = self.opened.take()
        {
            let floor = self.begin(&sinks, opened)?;
            control.broadcast(&SourceMessage::Advance(floor));
        }
        // An idle source advances with the clock, so that it does not hold back the other inputs.
        if let Some(Enumeration {
            version_epochs,
            snapshot_epoch: Some(_),
            next_version: Some(next_version),
            caught_up_at,
            ..
        }) = &mut self.running
            && version_epochs.is_new_to_all_sinks(*next_version)
            && *caught_up_at < Some(*next_version)
            && self.context.clock.next_epoch() > version_epochs.frontier
        {
            version_epochs.frontier = self.context.clock.next_epoch();
            control.broadcast(&SourceMessage::Advance(version_epochs.frontier));
        }
        Ok(self.ended && self.in_flight.is_empty())
    }

    /// Decides from the sinks' positions where reading begins, and returns the first frontier.
    fn begin(&mut self, sinks: &[ClaimedStream], opened: OpenedTable) -> Result<i64> {
        let options = &self.options;
        let source = (!options.reload && !sinks.is_empty()).then(|| Position::source(&opened.id, options));
        if let Some(name) = &source {
            self.context.constraints.reserve_offset_name(name)?;
        }
        if options.by_bucket {
            self.context.constraints.check_bucketing(&opened.bucketing)?;
        }
        let restart_of = |sink: &ClaimedStream| if sink.restart.resumes() { Restart::Resume } else { sink.restart };
        let restart = sinks.first().map_or(Restart::Resume, restart_of);
        let (reconciles, has_snapshot) =
            (restart == Restart::Reconcile, !matches!(options.start, SourceStart::Changes(_)));
        if sinks.iter().any(|sink| restart_of(sink) != restart) {
            bail!(
                Options,
                "the dataflow's sinks differ in `on_restart`; set one for all, or give them separate dataflows"
            );
        } else if reconciles && !has_snapshot {
            bail!(
                Options,
                "`on_restart = reconcile` needs the whole table, and `changes_from` gives none of it; begin with a snapshot"
            );
        }
        let position = |sink: &ClaimedStream| {
            if source.is_some() && !reconciles && !options.starts_over {
                Position::find(&sink.offsets, &opened.id, options)
            } else {
                Ok(Position::default())
            }
        };
        let positions = sinks.iter().map(position).collect::<Result<Vec<_>>>()?;
        let frontiers = || sinks.iter().map(|sink| sink.frontier);
        let (lowest, highest) =
            (frontiers().min().unwrap_or(self.first_epoch), frontiers().max().unwrap_or(self.first_epoch));
        // A table that the restored view depends on is read in the epoch of the stored state.
        let restored = sinks.iter().min_by_key(|sink| sink.frontier).and_then(|sink| sink.state.as_ref());
        let floor = match restored.filter(|_| options.is_state || options.reload) {
            Some(restored) => restored.epoch,
            None if restart == Restart::Resume => lowest,
            None => self.first_epoch,
        };
        for (sink, position) in sinks.iter().zip(&positions) {
            if sink.mirrors {
                position.check_selection(options)?;
            }
        }
        let earliest =
            positions.iter().min_by_key(|position| (position.version, position.begun)).cloned().unwrap_or_default();
        let catches_up =
            opened.changelog && restart == Restart::Replay && (earliest.version.is_some() || earliest.begun);
        let begin = match (earliest.version, positions.iter().filter_map(|position| position.version).min()) {
            (Some(stored), _) if restart == Restart::Resume && !options.is_state => SourceBegin::After(stored),
            (_, Some(stored)) => SourceBegin::NoLaterThan(stored),
            (_, None) => SourceBegin::AsAsked,
        };
        // A lookup table (`reload`) must be present for the sink that is furthest behind. So must a change log's rows,
        // which bring their own epochs.
        let ignores_sink_positions = !reconciles && (options.reload || opened.changelog);
        let stored = frontiers()
            .zip(&positions)
            .map(|(frontier, position)| SinkPosition { frontier, version: position.version });
        let name = options.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
        let mut running = Enumeration {
            meter: self.context.sinks.input_meter(format!("{}{name}", options.location)),
            version_epochs: VersionEpochs::new(stored.filter(|_| !ignores_sink_positions).collect(), floor),
            changelog: opened.changelog,
            caught_up_at: (options.catches_up_at_once && begin != SourceBegin::AsAsked).then_some(opened.latest),
            source,
            position: Position {
                path: Position::path(options),
                selection: Position::selection(options),
                begun: earliest.begun && restart == Restart::Resume,
                ..earliest
            },
            replay: catches_up.then_some(ChangeLogReplay {
                last_version: earliest.version.map_or(0, |stored| stored + u64::from(earliest.begun)),
                is_partial: earliest.begun,
                frontier: lowest,
            }),
            snapshot_epoch: (self.context.uses_clock() && !options.original_epochs)
                .then(|| self.context.clock.reserve_snapshot_epoch(highest)),
            next_version: match (begin, options.start) {
                (SourceBegin::After(stored), _) => Some(stored + 1),
                (_, SourceStart::Changes(first)) => Some(first),
                _ => None,
            },
        };
        if let Some(snapshot_epoch) = &mut running.snapshot_epoch {
            self.context.clock.subscribe(self.activator.clone());
            *snapshot_epoch = if ignores_sink_positions { floor } else { *snapshot_epoch };
        }
        if restart == Restart::Resume {
            self.context.sinks.restart_together(lowest);
        }
        self.summary.version = if let SourceBegin::After(stored) = begin { Some(stored) } else { None };
        self.follower.send(ToFollower::Begin(begin, positions, running.meter.clone()));
        self.running = Some(running);
        Ok(floor)
    }

    fn assign_tasks(&mut self, read: VersionRead, control: &mut ControlChannel<SourceMessage>) -> Result<()> {
        let Some(running) = &mut self.running else { return Ok(()) };
        let VersionRead { version, commit, is_snapshot, epochs, request, tasks, skipped, .. } = read;
        let (is_empty, from) = (tasks.is_empty() && !is_snapshot, running.version_epochs.frontier);
        let (epoch, frontier) = match (self.options.original_epochs, running.snapshot_epoch) {
            (true, _) => epochs.map_or((None, i64::MIN), |(epoch, frontier)| (Some(epoch), frontier)),
            (false, Some(snapshot_epoch)) if is_snapshot => (Some(snapshot_epoch), i64::MIN),
            (false, Some(snapshot_epoch)) if Some(version) <= running.caught_up_at => {
                ((Some(version) == running.caught_up_at).then_some(snapshot_epoch), i64::MIN)
            }
            // An empty version takes an epoch too, or the stored position could fall behind the log's retention.
            (false, Some(_)) => (Some(self.context.clock.next_epoch()), i64::MIN),
            (false, None) => (Some(version as i64), i64::MIN),
        };
        let epoch = running.version_epochs.assign_epoch(RequestedEpoch { version, epoch, frontier, is_empty })?;
        let replayed =
            running.replay.take_if(|replay| version >= replay.last_version && !(replay.is_partial && is_empty));
        running.version_epochs.frontier =
            replayed.map_or(i64::MIN, |replay| replay.frontier).max(running.version_epochs.frontier);
        let (frontier, position) = (running.version_epochs.frontier, &mut running.position);
        if let Some(epoch) = epoch.filter(|_| is_snapshot) {
            self.context.sinks.announce_snapshot(epoch);
        }
        let record = |epoch, position: &Position| {
            let offset = serde_json::to_string(position).expect("a position has string keys");
            let Some(source) = &running.source else { return Ok(()) };
            self.context.sinks.record_offset(&Offset { epoch, source: source.clone(), offset })
        };
        let drops_early = position.begun;
        if let Some(epoch) = epoch {
            if running.changelog && !is_empty {
                record(from, &Position { begun: true, ..position.clone() })?;
            }
            (position.version, position.commit, position.begun) = (Some(version), commit, position.begun && is_empty);
            record(epoch, position)?;
        }
        running.next_version = Some(version + 1);
        running.meter.on_fed(version + 1, epoch.map_or(from, |epoch| frontier.max(epoch.saturating_add(1))));
        if self.context.uses_clock() {
            self.context.clock.advance_to(frontier);
        }
        self.summary.add(skipped);
        self.in_flight.push_back(version);
        let (workers, epoch) = (self.done.len(), epoch.unwrap_or(from));
        for (worker, tasks) in
            assign_tasks(tasks, workers, self.options.by_bucket, version as usize % workers).into_iter().enumerate()
        {
            let assignment = (!tasks.is_empty()).then(|| (version, request.clone(), tasks));
            control.send(
                worker,
                SourceMessage::Read(
                    VersionTiming { epoch, frontier, drops_early },
                    assignment.map(Box::new),
                    self.summary,
                ),
            );
        }
        Ok(())
    }
}
