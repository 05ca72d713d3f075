//! The trigger, which decides when the committer sends a barrier and at which epoch.

use std::time::Duration;

use differential_deltalake_core::options::{SinkConfig, Trigger};

use super::schema_changes::{EndBefore, SchemaTracker};
use crate::message::{Barrier, Grouping};
use crate::restart::RunStart;

/// The kind of the next barrier. Only a run's first can be other than plain.
#[derive(Clone, Copy, Default)]
enum NextBarrier {
    #[default]
    Plain,
    /// It reconciles at this epoch.
    Reconciles(i64),
    /// It checks the restored view, which is complete at this frontier.
    Checks(i64),
    /// It replaces the table's rows. If the input is complete only at some epoch, the barrier ends with that epoch.
    Replaces(Option<i64>),
}

impl NextBarrier {
    fn last_epoch(self) -> Option<i64> {
        match self {
            Self::Plain => None,
            Self::Reconciles(epoch) => Some(epoch),
            Self::Checks(frontier) => Some(frontier.saturating_sub(1)),
            Self::Replaces(epoch) => epoch,
        }
    }
}

pub struct BarrierTrigger {
    trigger: Trigger,
    by_epoch: bool,
    start: i64,
    skip_from: i64,
    next: NextBarrier,
    /// The last finite input frontier.
    frontier: i64,
    /// For each worker that has called `finish`, the frontier that it has seen.
    finished: Vec<Option<i64>>,
    /// Barriers have covered every epoch before this one.
    upper: i64,
    /// The epochs before this do not wait for a timed trigger.
    flushed: i64,
    ended: bool,
}

impl BarrierTrigger {
    pub fn new(options: &SinkConfig, beginning: &RunStart, workers: usize) -> Self {
        Self {
            trigger: options.trigger,
            by_epoch: options.trigger == Trigger::Epoch || options.replace_partitions,
            start: beginning.start,
            skip_from: if beginning.skip_early { i64::MIN } else { beginning.start },
            next: match beginning {
                RunStart { replace: true, .. } => NextBarrier::Replaces(None),
                RunStart { reconcile: true, start, .. } => NextBarrier::Reconciles(*start),
                RunStart { restores: true, start, .. } => NextBarrier::Checks(*start),
                _ => NextBarrier::Plain,
            },
            frontier: i64::MIN,
            finished: vec![None; workers],
            upper: beginning.start,
            flushed: i64::MIN,
            ended: false,
        }
    }

    pub fn on_frontier(&mut self, frontier: i64) {
        self.frontier = self.frontier.max(frontier);
    }

    /// An input also closes when its program fails. So a barrier covers an open epoch only if a worker waits for that
    /// epoch, or once all workers have called `finish`.
    pub fn on_closed(&mut self, worker: usize, through: Option<i64>, seen: i64) {
        match through {
            Some(through) => self.on_frontier(through),
            None => self.finished[worker] = Some(seen),
        }
        if self.finishing() {
            self.frontier = self.finished.iter().flatten().copied().fold(self.frontier, i64::max);
        }
    }

    pub fn flush(&mut self, before: i64) {
        self.flushed = self.flushed.max(before);
    }

    pub fn restart_together(&mut self, epoch: i64) {
        match &mut self.next {
            NextBarrier::Reconciles(own) => *own = epoch.max(*own),
            _ => self.skip_from = epoch.min(self.skip_from),
        }
    }

    /// Delays the first barrier until a source's snapshot, so that the empty epochs before it do not replace the table.
    pub fn on_snapshot(&mut self, epoch: i64) {
        match &mut self.next {
            NextBarrier::Plain | NextBarrier::Checks(_) => {}
            NextBarrier::Reconciles(own) => *own = epoch.max(*own),
            NextBarrier::Replaces(own) => *own = Some(epoch.max(own.unwrap_or(self.start))),
        }
    }

    fn finishing(&self) -> bool {
        self.finished.iter().all(Option::is_some)
    }

    /// Whether the run's last barrier has been made.
    pub fn ended(&self) -> bool {
        self.ended
    }

    /// When the next barrier is due, given the time of the last commit. `None` if there are no epochs to cover.
    pub fn due(&self, last_commit: Option<Duration>) -> Option<Duration> {
        match (self.trigger, last_commit) {
            _ if self.ended => None,
            _ if self.finishing() => Some(Duration::ZERO),
            _ if self.frontier <= self.next.last_epoch().unwrap_or(self.upper) => None,
            (Trigger::Every(period), Some(last)) if self.flushed <= self.upper => Some(last.saturating_add(period)),
            _ => Some(Duration::ZERO),
        }
    }

    /// Makes the barrier that is due.
    pub fn barrier(&mut self, schemas: &mut SchemaTracker, now: Duration) -> Barrier {
        let (lower, last) = (self.upper, self.frontier.max(self.upper));
        let (from, mut upper, grouping, end) = match std::mem::take(&mut self.next) {
            NextBarrier::Reconciles(epoch) => {
                (i64::MIN, epoch.saturating_add(1), Grouping::Reconcile, EndBefore::Nothing)
            }
            NextBarrier::Checks(frontier) => (i64::MIN, frontier, Grouping::Check, EndBefore::Nothing),
            NextBarrier::Replaces(Some(epoch)) => (lower, epoch.saturating_add(1), Grouping::Whole, EndBefore::Nothing),
            _ if !self.by_epoch && !schemas.commits_each_epoch() => {
                (lower, last, Grouping::Whole, EndBefore::AdoptedColumn)
            }
            _ if self.trigger == Trigger::Epoch => (lower, last, Grouping::ByEpoch, EndBefore::AnyChange),
            _ => (lower, last, Grouping::ByEpoch, EndBefore::AdoptedColumn),
        };
        let fault = schemas.advance(from, &mut upper, end);
        let table_spec = schemas.take_changed_spec().map(Box::new);
        self.ended = self.finishing() && !matches!(grouping, Grouping::Reconcile | Grouping::Check) && upper == last;
        self.upper = upper;
        let (start, skip_from, now) = (self.start, self.skip_from, now.as_millis() as i64);
        Barrier { lower, upper, grouping, start, skip_from, now, table_spec, fault }
    }
}
