//! Batching: barriers divide the epochs, and the writers' reports are merged into a queue of intervals.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use differential_deltalake_core::row::layout::Layout;

use super::interval::Interval;
use super::schema_changes::SchemaTracker;
use super::trigger::BarrierTrigger;
use crate::message::{Barrier, BarrierReport, Changeset, Fault, Grouping, RestoredView};
use crate::restart::RunStart;

/// A barrier, with the table's schema at it and the time when it was made.
pub struct SentBarrier {
    pub barrier: Barrier,
    layout: Arc<Layout>,
    barrier_at: Duration,
}

/// The reports so far on the last barrier.
struct GatheredReports {
    /// How many writers have yet to report.
    waiting: usize,
    changesets: BTreeMap<i64, Changeset>,
}

pub struct Batcher {
    pub trigger: BarrierTrigger,
    pub schemas: SchemaTracker,
    /// The barriers that were sent and may not be durable yet. Reports answer the last one.
    sent: VecDeque<SentBarrier>,
    /// The barriers to send again, after a rollback.
    replays: VecDeque<SentBarrier>,
    gathering: Option<GatheredReports>,
    pub queue: VecDeque<Interval>,
    /// The earliest fault. Once all reports are in, the queue holds only the epochs before it.
    pub fault: Option<Fault>,
    /// How many updates the writers dropped as already stored.
    pub skipped: u64,
    pub restored: RestoredView,
}

impl Batcher {
    pub fn new(layout: Arc<Layout>, beginning: &RunStart, workers: usize) -> Self {
        Self {
            trigger: BarrierTrigger::new(&layout.options, beginning, workers),
            schemas: SchemaTracker::new(layout),
            sent: VecDeque::new(),
            replays: VecDeque::new(),
            gathering: None,
            queue: VecDeque::new(),
            fault: None,
            skipped: 0,
            restored: RestoredView::default(),
        }
    }

    /// Whether every barrier so far has been committed.
    pub fn is_empty(&self) -> bool {
        !self.is_gathering() && self.queue.is_empty() && !self.has_replays()
    }

    /// Whether a barrier is waiting for reports.
    pub fn is_gathering(&self) -> bool {
        self.gathering.is_some()
    }

    pub fn has_replays(&self) -> bool {
        !self.replays.is_empty()
    }

    /// The fault that ends the run, once no outstanding report can show an earlier one.
    pub fn final_fault(&self) -> Option<&Fault> {
        self.fault.as_ref().filter(|_| !self.is_gathering() && !self.has_replays())
    }

    /// Makes the barrier that the trigger says is due.
    pub fn new_barrier(&mut self, now: Duration) -> SentBarrier {
        let barrier = self.trigger.barrier(&mut self.schemas, now);
        SentBarrier { barrier, layout: self.schemas.layout.clone(), barrier_at: now }
    }

    /// The next barrier to send again. It carries its schema, because the writers may have a later one.
    pub fn next_replay(&mut self) -> Option<SentBarrier> {
        let mut replay = self.replays.pop_front()?;
        replay.barrier.table_spec = Some(Box::new((*replay.layout.table_spec).clone()));
        Some(replay)
    }

    /// Waits for each writer's report on a barrier, and forgets the barriers that are `durable`.
    pub fn await_reports(&mut self, barrier: SentBarrier, workers: usize, durable: i64) {
        self.sent.retain(|earlier| earlier.barrier.upper > durable);
        self.sent.push_back(barrier);
        self.gathering = Some(GatheredReports { waiting: workers, changesets: BTreeMap::new() });
    }

    /// Once all writers have reported, returns the barrier's intervals for the caller to queue.
    pub fn on_report(&mut self, report: BarrierReport) -> Option<Vec<Interval>> {
        let gathering = self.gathering.as_mut()?;
        self.skipped += report.skipped;
        self.restored.digest += report.restored.digest;
        self.restored.has_rows |= report.restored.has_rows;
        if let Some(fault) = report.fault {
            fault.keep_earliest(&mut self.fault);
        }
        for (upper, changeset) in report.changesets {
            gathering.changesets.entry(upper).or_default().merge(changeset);
        }
        gathering.waiting -= 1;
        let GatheredReports { mut changesets, .. } = self.gathering.take_if(|all| all.waiting == 0)?;
        let SentBarrier { barrier, layout, barrier_at } = self.sent.back()?;
        changesets.entry(barrier.upper).or_default();
        if let Some(fault) = &self.fault {
            changesets.retain(|upper, _| barrier.grouping == Grouping::ByEpoch && *upper <= fault.epoch);
        }
        let reconciles = barrier.grouping == Grouping::Reconcile;
        let interval = |(upper, changeset)| Interval {
            reconciles,
            ..Interval::new(upper, changeset, layout.clone(), *barrier_at)
        };
        Some(changesets.into_iter().map(interval).collect())
    }

    /// Records `now` as the time at which the newly queued intervals were gathered.
    pub fn stamp_gathered(&mut self, now: Duration) {
        for interval in self.queue.iter_mut().rev().take_while(|interval| interval.gathered_at.is_none()) {
            interval.gathered_at = Some(now);
        }
    }

    /// Drops the queued intervals, and schedules their barriers to be sent again from `durable` on.
    pub fn roll_back(&mut self, durable: i64) {
        self.queue.clear();
        for mut sent in self.sent.drain(..).rev().filter(|sent| sent.barrier.upper > durable) {
            sent.barrier.lower = sent.barrier.lower.max(durable);
            self.replays.push_front(sent);
        }
    }

    /// Makes `new` the current layout, and that of every barrier and interval which has `old`.
    pub fn replace_layout(&mut self, old: &Arc<Layout>, new: &Arc<Layout>) {
        let of_barriers = self.sent.iter_mut().chain(&mut self.replays).map(|sent| &mut sent.layout);
        let of_intervals = self.queue.iter_mut().map(|interval| &mut interval.layout);
        for layout in of_barriers.chain(of_intervals).filter(|layout| Arc::ptr_eq(layout, old)) {
            *layout = new.clone();
        }
        self.schemas.layout = new.clone();
    }
}
