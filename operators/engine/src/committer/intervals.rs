//! Writers' reports, merged into the intervals that wait to be committed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use differential_deltalake_core::row::layout::Layout;

use crate::message::{Barrier, BarrierReport, Changeset, Fault, Grouping, PlannedDataFile, Stages};

/// Epochs that all writers have reported on. They begin where the interval before them ends.
pub struct Interval {
    pub upper: i64,
    pub part: Changeset,
    pub layout: Arc<Layout>,
    pub reconciles: bool,
    pub barrier_at: Duration,
    pub gathered_at: Option<Duration>,
    /// When its turn came.
    pub staged_at: Option<Duration>,
    /// How many reads of the log had been asked for when it was gathered.
    pub reads_before: u64,
}

impl Interval {
    pub fn new(upper: i64, part: Changeset, layout: Arc<Layout>, barrier_at: Duration) -> Self {
        Self { upper, part, layout, reconciles: false, barrier_at, gathered_at: None, staged_at: None, reads_before: 0 }
    }

    /// For one that was first put at `put_at`, and is durable `now`.
    pub fn stages(&self, put_at: Duration, now: Duration) -> Stages {
        let gathered_at = self.gathered_at.unwrap_or(self.barrier_at);
        let staged_at = self.staged_at.unwrap_or(gathered_at);
        Stages {
            apply: gathered_at.saturating_sub(self.barrier_at),
            queue: staged_at.saturating_sub(gathered_at),
            write: put_at.saturating_sub(staged_at),
            commit: now.saturating_sub(put_at),
        }
    }
}

/// A cut, with the table's columns at it and the time when it was made.
#[derive(Clone)]
pub struct SentBarrier {
    pub barrier: Barrier,
    pub layout: Arc<Layout>,
    pub barrier_at: Duration,
}

struct Gathering {
    waiting: usize,
    parts: BTreeMap<i64, Changeset>,
}

#[derive(Default)]
pub struct Intervals {
    /// The cuts that the writers were given and that may not be durable. Reports are of the last.
    barriers: VecDeque<SentBarrier>,
    /// The cuts to give them again, after a rollback.
    pub repeats: VecDeque<SentBarrier>,
    gathering: Option<Gathering>,
    pub queue: VecDeque<Interval>,
    /// The earliest fault. Once reports are in, the queue holds only what lies before it.
    pub fault: Option<Fault>,
    pub skipped: u64,
}

impl Intervals {
    /// Waits for each writer's report on a cut. The epochs before `durable` are done with.
    pub fn expect(&mut self, barrier: SentBarrier, workers: usize, durable: i64) {
        self.barriers.retain(|earlier| earlier.barrier.upper > durable);
        self.barriers.push_back(barrier);
        self.gathering = Some(Gathering { waiting: workers, parts: BTreeMap::new() });
    }

    /// Drops the intervals that wait, and has their cuts repeated from `durable` on.
    pub fn roll_back(&mut self, durable: i64) {
        self.queue.clear();
        for mut made in self.barriers.drain(..).rev().filter(|made| made.barrier.upper > durable) {
            made.barrier.lower = made.barrier.lower.max(durable);
            self.repeats.push_front(made);
        }
    }

    /// Puts the layout `new` wherever `old` stands.
    pub fn replace_layout(&mut self, old: &Arc<Layout>, new: &Arc<Layout>) {
        let of_barriers = self.barriers.iter_mut().chain(&mut self.repeats).map(|made| &mut made.layout);
        let all = of_barriers.chain(self.queue.iter_mut().map(|interval| &mut interval.layout));
        all.filter(|layout| Arc::ptr_eq(layout, old)).for_each(|layout| *layout = new.clone());
    }

    /// Whether every cut that was made has been committed.
    pub fn is_empty(&self) -> bool {
        !self.gathering() && self.queue.is_empty() && self.repeats.is_empty()
    }

    /// Whether a cut is waiting for reports.
    pub fn gathering(&self) -> bool {
        self.gathering.is_some()
    }

    /// Gives the cut's intervals once all have reported, for the caller to put in the queue.
    pub fn on_report(&mut self, report: BarrierReport) -> Option<Vec<Interval>> {
        let gathering = self.gathering.as_mut()?;
        self.skipped += report.skipped;
        report.fault.into_iter().for_each(|fault| fault.keep_earliest(&mut self.fault));
        for (upper, part) in report.parts {
            gathering.parts.entry(upper).or_default().merge(part);
        }
        gathering.waiting -= 1;
        let Gathering { mut parts, .. } = self.gathering.take_if(|all| all.waiting == 0)?;
        let SentBarrier { barrier, layout, barrier_at } = self.barriers.back()?;
        parts.entry(barrier.upper).or_default();
        let sound = |upper: &i64| {
            self.fault.as_ref().is_none_or(|fault| barrier.grouping == Grouping::ByEpoch && *upper <= fault.epoch)
        };
        let reconciles = barrier.grouping == Grouping::Reconcile;
        let sound = parts.into_iter().filter(|(upper, _)| sound(upper));
        Some(
            sound
                .map(|(upper, part)| Interval { reconciles, ..Interval::new(upper, part, layout.clone(), *barrier_at) })
                .collect(),
        )
    }
}

/// Makes one interval of epochs that each replace their partitions, and gives the files that later ones replace.
pub fn fold(intervals: &mut Vec<Interval>) -> Vec<PlannedDataFile> {
    let Some(mut all) = intervals.pop() else { return Vec::new() };
    let partitions =
        |part: &Changeset| part.added.iter().map(|file| file.group.partition.clone()).collect::<BTreeSet<_>>();
    let (mut taken, mut replaced) = (partitions(&all.part), Vec::new());
    while let Some(Interval { mut part, .. }) = intervals.pop() {
        replaced.extend(part.added.extract_if(.., |file| taken.contains(&file.group.partition)));
        taken.extend(partitions(&part));
        all.part.merge(part);
    }
    intervals.push(all);
    replaced
}
