//! The handle through which a program waits for its sink, and ends it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::rc::Rc;
use std::time::{Duration, Instant};

use differential_deltalake_core::error::{Error, Result, error};
use differential_deltalake_delta::log_context::log;
use differential_deltalake_delta::stream::progress::TOMBSTONE_SOURCE;
use differential_deltalake_engine::message::{Commit, Offset, ToCommitter};
use timely::worker::Worker;

use super::node::SinkNode;
use crate::epoch::{Epoch, to_epoch, to_time};
use crate::metrics::Metrics;
use crate::teardown::drop_when;

/// After this long without progress, a wait logs what the program may have left undone.
const WARN_AFTER: Duration = Duration::from_secs(60);

/// The stored position of a stream when this run claimed it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ResumePoint<T> {
    /// The stored frontier, or the least time if the stream is new.
    pub epoch: T,
    /// Each source's last offset that was recorded before that epoch.
    pub offsets: BTreeMap<String, String>,
}

/// What a run did. It is the same on every worker.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SinkSummary {
    /// The run's last version, which is its claim if it committed nothing.
    pub version: u64,
    /// The stored frontier, from which the next run resumes.
    pub frontier: i64,
    /// The run's commits, or the last 10,000 of them.
    pub commits: Vec<Commit>,
    /// How many commits it made in all.
    pub commit_count: u64,
    /// Rows written.
    pub rows_added: u64,
    /// Rows deleted.
    pub rows_removed: u64,
    /// Updates that were dropped because the table already held their epochs.
    pub skipped_updates: u64,
    /// Updates that were dropped because their key already had a higher sequence.
    pub stale_updates: u64,
}

/// One worker's handle on a sink.
///
/// The handle is a guard. In timely a failing program closes its inputs just as a successful one does, so only
/// [`finish`](Self::finish) commits the last epochs. Dropping an unfinished handle aborts the sink on every worker, and
/// the dataflow is dropped once all workers have dropped their handles.
///
/// Every wait steps the worker, and returns the sink's error if it has failed anywhere.
#[must_use = "dropping the handle aborts the sink; call `finish`"]
pub struct DeltaSink<T: Epoch> {
    pub(crate) node: Rc<RefCell<SinkNode>>,
    worker: Worker,
    dataflow: usize,
    time: PhantomData<T>,
}

impl<T: Epoch> DeltaSink<T> {
    pub(super) fn new(node: Rc<RefCell<SinkNode>>, worker: Worker, dataflow: usize) -> Self {
        Self { node, worker, dataflow, time: PhantomData }
    }

    /// Waits until the table is claimed, and returns the first epoch that it does not hold.
    pub fn resume_epoch(&self, worker: &mut Worker) -> Result<T> {
        self.resume_point(worker).map(|point| point.epoch)
    }

    /// Waits until the table is claimed, and returns the resume epoch with the offsets stored before it.
    pub fn resume_point(&self, worker: &mut Worker) -> Result<ResumePoint<T>> {
        let stored =
            |node: &SinkNode| node.resume_state.as_ref().map(|state| (state.beginning.start, state.offsets.clone()));
        let (epoch, mut offsets) = self.wait(worker, "build the sink on every worker", stored)?;
        offsets.retain(|source, _| !source.starts_with(TOMBSTONE_SOURCE));
        Ok(ResumePoint { epoch: to_time(epoch)?, offsets })
    }

    /// Records the offset that `source` has reached at the end of `epoch`. It is committed atomically with the epoch.
    ///
    /// Call it on one worker, before that worker's input moves past the epoch.
    pub fn record_offset(&self, epoch: T, source: impl Into<String>, offset: impl ToString) -> Result<()> {
        self.check()?;
        let offset = to_epoch(&epoch).map(|epoch| Offset { epoch, source: source.into(), offset: offset.to_string() });
        let recorded = offset.and_then(|offset| self.node.borrow_mut().record_offset(offset));
        // Fail the sink, because rows committed without their offset would be read again after a restart.
        if let Err(error) = recorded {
            self.node.borrow_mut().fail(error);
        }
        self.check()
    }

    /// Every change before this epoch is stored, as far as this worker has heard.
    pub fn durable_frontier(&self) -> T {
        let durable = self.node.borrow().progress.frontier;
        durable
            .and_then(|frontier| T::from_i64(frontier).or_else(|| T::from_i64(frontier - 1)))
            .unwrap_or_else(T::minimum)
    }

    /// The commits of this run that this worker has heard of, oldest first: at most the last 10,000.
    pub fn commits(&self) -> Vec<Commit> {
        self.node.borrow().progress.recent_commits.iter().cloned().collect()
    }

    /// A snapshot of the run's counters and current state.
    pub fn metrics(&self) -> Metrics {
        self.node.borrow().meter.snapshot()
    }

    /// Stops the sink on every worker, as dropping the handle does. The other workers, the log and the run record get
    /// an error that contains `cause`.
    pub fn abort(self, cause: impl std::fmt::Display) {
        self.node.borrow_mut().abort(error!(Aborted, "{cause}"));
    }

    /// The sink's error, if this worker has heard of one. It does not wait.
    pub fn check(&self) -> Result<()> {
        self.node.borrow().error().cloned().map_or(Ok(()), Err)
    }

    /// Waits until `epoch` is durable. Every worker's input must be advanced past it, and flushed.
    pub fn wait_for(&self, worker: &mut Worker, epoch: T) -> Result<()> {
        let epoch = to_epoch(&epoch)?;
        self.node.borrow_mut().signal_end_of_input(Some(epoch + 1));
        let durable = |node: &SinkNode| node.progress.frontier.filter(|frontier| *frontier > epoch);
        self.wait(worker, "advance every worker's input past the epoch, and flush it", durable)?;
        Ok(())
    }

    /// The table's id and the generation of this run's claim, once it has claimed the table.
    #[doc(hidden)]
    pub fn claim(&self) -> Option<(String, i64)> {
        self.node.borrow().resume_state.as_ref().map(|state| (state.table_id.clone(), state.generation))
    }

    /// Fails the sink on every worker.
    #[doc(hidden)]
    pub fn fail(&self, error: Error) {
        self.node.borrow_mut().abort(error);
    }

    /// Makes a sink that replaces its table's rows wait for those of `epoch`.
    #[doc(hidden)]
    pub fn expect_snapshot(&self, epoch: T) -> Result<()> {
        let epoch = to_epoch(&epoch)?;
        self.node.borrow_mut().tell_committer(ToCommitter::Snapshot { epoch });
        Ok(())
    }

    /// Like [`wait_for`](Self::wait_for), but commits at once instead of waiting for a timed trigger.
    #[doc(hidden)]
    pub fn flush_through(&self, worker: &mut Worker, epoch: T) -> Result<()> {
        let flush = ToCommitter::Flush { before: to_epoch(&epoch)? + 1 };
        self.node.borrow_mut().tell_committer(flush);
        self.wait_for(worker, epoch)
    }

    /// Steps the worker, and waits while the sink has fallen behind. Call it between batches of input.
    ///
    /// Timely has no backpressure: without this or [`wait_for`](Self::wait_for), a slow store fills the
    /// disk. It never waits for an open epoch, so it is safe in the middle of one.
    pub fn wait_for_room(&self, worker: &mut Worker) -> Result<()> {
        worker.step();
        self.wait(worker, "keep every worker stepping", |node| node.accepts_input().then_some(()))
    }

    /// Commits all that is left, and ends the run. Every worker closes its inputs first, and then calls this.
    pub fn finish(self, worker: &mut Worker) -> Result<SinkSummary> {
        self.node.borrow_mut().signal_end_of_input(None);
        self.wait(worker, "drop every input, and finish sinks in the same order on every worker", |node| {
            node.outcome()?.clone().ok()
        })
    }

    fn wait<R>(&self, worker: &mut Worker, advice: &str, ready: impl Fn(&SinkNode) -> Option<R>) -> Result<R> {
        let (mut warn_at, mut durable) = (Some(Instant::now() + WARN_AFTER), self.node.borrow().progress.frontier);
        loop {
            if let Some(result) = ready(&self.node.borrow()) {
                return Ok(result);
            }
            self.check()?;
            worker.step_or_park(warn_at.map(|until| until.saturating_duration_since(Instant::now())));
            if std::mem::replace(&mut durable, self.node.borrow().progress.frontier) != durable {
                warn_at = Some(Instant::now() + WARN_AFTER);
            } else if warn_at.take_if(|until| *until <= Instant::now()).is_some() {
                let log_context = self.node.borrow().meter.log_context.clone();
                log!(WARN, log_context, "still waiting for the sink; unless the store is slow, {advice}");
            }
        }
    }
}

impl<T: Epoch> Drop for DeltaSink<T> {
    fn drop(&mut self) {
        let panicking = std::thread::panicking();
        let why = if panicking { "panicked" } else { "dropped its handle without calling `finish`" };
        // A panic that the program catches leaves the worker running, so the dataflow is dropped even then.
        if self.node.try_borrow_mut().is_ok_and(|mut node| node.leave(why, panicking)) {
            if panicking {
                self.worker.drop_dataflow(self.dataflow);
            } else {
                let node = self.node.clone();
                drop_when(&self.worker, self.dataflow, move || node.borrow().departures.allow_teardown());
            }
        }
    }
}

impl<T: Epoch> std::fmt::Debug for DeltaSink<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let table = self.node.borrow().options.location.clone();
        f.debug_struct("DeltaSink").field("table", &table).field("durable_frontier", &self.durable_frontier()).finish()
    }
}
