//! The handle through which a program waits for its source, and hears of its failure.

use std::cell::RefCell;
use std::rc::Rc;

use differential_deltalake_core::error::Result;
use differential_deltalake_delta::source::read_plan::SourceSummary;
use timely::dataflow::ProbeHandle;
use timely::worker::Worker;

use super::node::SourceNode;
use crate::epoch::Epoch;

/// One worker's handle on a source.
///
/// A source that fails keeps its frontier where it is, and fails the sinks of its dataflow. So a program with a sink
/// needs only the sink's handle. A program without one waits through this handle.
///
/// In a dataflow without sinks, dropping the handle stops the source from following its table. If the source then
/// fails, its dataflow is dropped.
#[must_use = "without a sink, only the handle tells that the source has failed"]
pub struct DeltaSource {
    pub(super) node: Rc<RefCell<SourceNode>>,
    pub(super) worker: Worker,
    pub(super) dataflow: usize,
    /// The operator holds a weak reference to this, to notice when the handle is dropped.
    pub(super) _alive: Rc<()>,
}

impl DeltaSource {
    /// The error of the source, or of a sink of its dataflow, if this worker has heard of one. It does not wait.
    pub fn check(&self) -> Result<()> {
        self.node.borrow().outcome.clone().unwrap_or(Ok(()))
    }

    /// What all workers have read and skipped, as far as this one has heard.
    pub fn summary(&self) -> SourceSummary {
        self.node.borrow().summary
    }

    /// Whether the source has emitted all its updates on this worker.
    pub fn is_finished(&self) -> bool {
        matches!(self.node.borrow().outcome, Some(Ok(())))
    }

    /// Pauses this worker's updates, for a consumer that has fallen behind. Sinks apply backpressure by themselves.
    pub fn set_paused(&self, paused: bool) {
        self.node.borrow_mut().paused = paused;
        self.node.borrow().activator.activate();
    }

    /// Makes a following source end at the table's current latest version. One worker's call is enough.
    pub fn stop_following(&self) {
        self.node.borrow_mut().stop_following();
    }

    /// Steps the worker until `probe` has passed `epoch`.
    pub fn wait_for<T: Epoch>(&self, worker: &mut Worker, probe: &ProbeHandle<T>, epoch: T) -> Result<()> {
        self.wait(worker, || !probe.less_equal(&epoch))
    }

    /// Steps the worker until the source has ended. A following source ends only when it is stopped.
    pub fn finish(self, worker: &mut Worker) -> Result<SourceSummary> {
        self.wait(worker, || self.is_finished()).map(|()| self.summary())
    }

    fn wait(&self, worker: &mut Worker, is_ready: impl Fn() -> bool) -> Result<()> {
        while !is_ready() {
            self.check()?;
            worker.step_or_park(None);
        }
        Ok(())
    }
}

impl Drop for DeltaSource {
    fn drop(&mut self) {
        let Ok(mut node) = self.node.try_borrow_mut() else { return };
        node.activator.activate();
        if std::thread::panicking() && node.outcome != Some(Ok(())) {
            node.leave("panicked");
            drop(node);
            self.worker.drop_dataflow(self.dataflow);
        }
    }
}

impl std::fmt::Debug for DeltaSource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("DeltaSource")
            .field("table", &self.node.borrow().table)
            .field("summary", &self.summary())
            .finish()
    }
}
