//! What worker 0 does beside reading: it resumes from the sinks, gives versions their epochs, and deals out the files.

use std::collections::VecDeque;
use std::rc::Rc;

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::Restart;
use differential_deltalake_delta::source::follower::Begin;
use differential_deltalake_delta::source::options::{SourceConfig, SourceStart};
use differential_deltalake_delta::source::step::{SourceSummary, VersionRead, assign_tasks};
use differential_deltalake_engine::message::Offset;
use timely::scheduling::Activator;

use super::io::{Followed, OpenedTable, Thread, ToFollower};
use super::node::{Share, SourceMessage};
use super::position::Position;
use super::version_epochs::{RequestedEpoch, SinkPosition, VersionEpochs};
use crate::context::{ClaimedStream, DataflowContext};
use crate::control_channel::ControlChannel;

/// How many versions the fastest worker may be ahead of the slowest.
const WINDOW: usize = 32;

/// What exists once the sinks have said where they stand.
struct Enumeration {
    version_epochs: VersionEpochs,
    changelog: bool,
    /// The name of its offsets, unless it stores none.
    source: Option<String>,
    position: Position,
    /// The epoch of the snapshot, if the source counts together with others.
    base: Option<i64>,
    /// While a change log is replayed: the last version that the sinks have rows of, whether it may be the next with
    /// rows, and their frontier. Later versions must not come before that, whatever their own epochs.
    replayed: Option<(u64, bool, i64)>,
    /// The next version, once any snapshot has been placed.
    next: Option<u64>,
}

pub struct SplitEnumerator {
    pub follower: Thread<ToFollower, Followed>,
    options: SourceConfig,
    context: Rc<DataflowContext>,
    activator: Activator,
    first_epoch: i64,
    opened: Option<OpenedTable>,
    running: Option<Enumeration>,
    /// The versions that have been dealt out, and that some worker is not done with.
    under_way: VecDeque<u64>,
    /// How many of those each worker is done with.
    done: Vec<usize>,
    pub summary: SourceSummary,
    ended: bool,
}

impl SplitEnumerator {
    pub fn new(
        follower: Thread<ToFollower, Followed>,
        options: SourceConfig,
        (context, activator): (Rc<DataflowContext>, Activator),
        first_epoch: i64,
        workers: usize,
    ) -> Self {
        let (under_way, done, summary) = (VecDeque::new(), vec![0; workers], SourceSummary::default());
        Self {
            follower,
            options,
            context,
            activator,
            first_epoch,
            opened: None,
            running: None,
            under_way,
            done,
            summary,
            ended: false,
        }
    }

    pub fn on_done(&mut self, worker: usize, counts: SourceSummary) {
        self.summary.add(counts);
        self.done[worker] += 1;
        if !self.done.contains(&0) {
            self.done.iter_mut().for_each(|done| *done -= 1);
            self.summary.version = self.under_way.pop_front();
        }
    }

    /// Says whether the source has ended.
    pub fn work(&mut self, control: &mut ControlChannel<SourceMessage>) -> Result<bool> {
        while self.under_way.len() < WINDOW {
            match self.follower.results.try_recv().ok().transpose()? {
                Some(Followed::Opened(opened)) => self.opened = Some(opened),
                Some(Followed::Step(step)) => self.assign_tasks(*step, control)?,
                Some(Followed::End) => self.ended = true,
                None => break,
            }
        }
        if let Some((stood, opened)) =
            self.opened.as_ref().and_then(|_| self.context.stood()).and_then(|stood| Some((stood, self.opened.take()?)))
        {
            let floor = self.begin(&stood, opened)?;
            control.broadcast(&SourceMessage::Advance(floor));
        }
        // A source that has nothing to say must not hold the others back.
        if let Some(Enumeration { version_epochs, base: Some(_), next: Some(next), .. }) = &mut self.running
            && version_epochs.is_news(*next)
            && self.context.next_epoch() > version_epochs.frontier
        {
            version_epochs.frontier = self.context.next_epoch();
            control.broadcast(&SourceMessage::Advance(version_epochs.frontier));
        }
        Ok(self.ended && self.under_way.is_empty())
    }

    /// Refuses what only the dataflow's other sources make wrong.
    fn check_others(&self, opened: &OpenedTable, source: Option<&String>) -> Result<()> {
        let mut facts = self.context.facts.borrow_mut();
        if source.is_some_and(|source| facts.insert(source.clone(), String::new()).is_some()) {
            bail!(
                Options,
                "two sources of one dataflow read this table, and would share a position; give one a `name`"
            );
        }
        let first = self.options.by_bucket.then(|| facts.entry("buckets".into()).or_insert(opened.bucketing.clone()));
        match first.filter(|first| **first != opened.bucketing) {
            Some(first) => bail!(
                Options,
                "it has {}, and another source with `by_bucket` has {first}; bucket them alike",
                opened.bucketing
            ),
            None => Ok(()),
        }
    }

    /// Gives the first frontier.
    fn begin(&mut self, sinks: &[ClaimedStream], opened: OpenedTable) -> Result<i64> {
        let options = &self.options;
        let source = (!options.reload && !sinks.is_empty()).then(|| Position::source(&opened.id, options));
        self.check_others(&opened, source.as_ref())?;
        let restart = sinks.first().map_or(Restart::Resume, |sink| sink.restart);
        let (reconciles, has_snapshot) =
            (restart == Restart::Reconcile, !matches!(options.start, SourceStart::Changes(_)));
        if sinks.iter().any(|sink| sink.restart != restart) {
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
        let position = |sink: &ClaimedStream| match source.is_some() && !reconciles {
            true => Position::find(&sink.offsets, &opened.id, options),
            false => Ok(Position::default()),
        };
        let positions = sinks.iter().map(position).collect::<Result<Vec<_>>>()?;
        let frontiers = || sinks.iter().map(|sink| sink.frontier);
        let (lowest, highest) =
            (frontiers().min().unwrap_or(self.first_epoch), frontiers().max().unwrap_or(self.first_epoch));
        let floor = if restart == Restart::Resume { lowest } else { self.first_epoch };
        let mut mirrored = sinks.iter().zip(&positions).filter(|(sink, _)| sink.mirrors);
        mirrored.try_for_each(|(_, position)| position.check_selection(options))?;
        let earliest =
            positions.iter().min_by_key(|position| (position.version, position.begun)).cloned().unwrap_or_default();
        let catches_up =
            opened.changelog && restart == Restart::Replay && (earliest.version.is_some() || earliest.begun);
        let begin = match (earliest.version, positions.iter().filter_map(|position| position.version).min()) {
            (Some(held), _) if restart == Restart::Resume => Begin::After(held),
            (_, Some(held)) => Begin::NoLaterThan(held),
            (_, None) => Begin::AsAsked,
        };
        // A table that is looked things up in must be there for the sink that is furthest behind. So must a change
        // log's rows, which bring their own epochs.
        let is_free = !reconciles && (options.reload || opened.changelog);
        let held = frontiers()
            .zip(&positions)
            .map(|(frontier, position)| SinkPosition { frontier, version: position.version });
        let mut running = Enumeration {
            version_epochs: VersionEpochs::new(held.filter(|_| !is_free).collect(), floor),
            changelog: opened.changelog,
            source,
            position: Position {
                path: Position::path(options),
                selection: Position::selection(options),
                begun: earliest.begun && restart == Restart::Resume,
                ..earliest
            },
            replayed: catches_up.then_some((
                earliest.version.map_or(0, |held| held + u64::from(earliest.begun)),
                earliest.begun,
                lowest,
            )),
            base: (self.context.has_several() && !options.original_epochs).then(|| self.context.base(highest)),
            next: match (begin, options.start) {
                (Begin::After(held), _) => Some(held + 1),
                (_, SourceStart::Changes(first)) => Some(first),
                _ => None,
            },
        };
        if let Some(base) = &mut running.base {
            self.context.follow_clock(self.activator.clone());
            *base = if is_free { floor } else { *base };
        }
        if restart == Restart::Resume {
            self.context.restart_together(floor);
        }
        self.summary.version = if let Begin::After(held) = begin { Some(held) } else { None };
        self.follower.send(ToFollower::Begin(begin));
        self.running = Some(running);
        Ok(floor)
    }

    fn assign_tasks(&mut self, step: VersionRead, control: &mut ControlChannel<SourceMessage>) -> Result<()> {
        let Some(running) = &mut self.running else { return Ok(()) };
        let VersionRead { version, is_snapshot, epochs, request, tasks, skipped } = step;
        let (is_empty, from) = (tasks.is_empty() && !is_snapshot, running.version_epochs.frontier);
        let (epoch, frontier) = match (self.options.original_epochs, running.base) {
            (true, _) => epochs.map_or((None, i64::MIN), |(epoch, frontier)| (Some(epoch), frontier)),
            (false, Some(base)) if is_snapshot => (Some(base), i64::MIN),
            // An empty version takes an epoch too, or the stored position could fall behind the log's retention.
            (false, Some(_)) => (Some(self.context.next_epoch()), i64::MIN),
            (false, None) => (Some(version as i64), i64::MIN),
        };
        let epoch = running.version_epochs.place(RequestedEpoch { version, epoch, frontier, is_empty })?;
        let replayed = running.replayed.take_if(|(last, begun, _)| version >= *last && !(*begun && is_empty));
        running.version_epochs.frontier =
            replayed.map_or(i64::MIN, |(.., frontier)| frontier).max(running.version_epochs.frontier);
        let (frontier, position) = (running.version_epochs.frontier, &mut running.position);
        if let Some(epoch) = epoch.filter(|_| is_snapshot) {
            self.context.on_snapshot(epoch);
        }
        let record = |epoch, position: &Position| {
            let offset = serde_json::to_string(position).expect("a position has string keys");
            running.source.iter().try_for_each(|source| {
                self.context.record_offset(&Offset { epoch, source: source.clone(), offset: offset.clone() })
            })
        };
        let drops_early = position.begun;
        if let Some(epoch) = epoch {
            if running.changelog && !is_empty {
                record(from, &Position { begun: true, ..position.clone() })?;
            }
            (position.version, position.begun) = (Some(version), position.begun && is_empty);
            record(epoch, position)?;
        }
        running.next = Some(version + 1);
        if self.context.has_several() {
            self.context.advance_clock(frontier);
        }
        self.summary.add(skipped);
        self.under_way.push_back(version);
        let (workers, epoch) = (self.done.len(), epoch.unwrap_or(from));
        for (worker, tasks) in
            assign_tasks(tasks, workers, self.options.by_bucket, version as usize % workers).into_iter().enumerate()
        {
            let order = (!tasks.is_empty()).then(|| (version, request.clone(), tasks));
            control.send(
                worker,
                SourceMessage::Read(Share { epoch, frontier, drops_early }, order.map(Box::new), self.summary),
            );
        }
        Ok(())
    }
}
