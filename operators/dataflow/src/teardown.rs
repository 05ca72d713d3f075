//! Teardown of a failed sink's dataflow.
//!
//! The dataflow cannot be left running: timely's exit loop would wait forever on a worker that panicked, or on a source
//! that never ends. It cannot be dropped at once either, because another worker may still be waiting on a probe that
//! needs this worker's progress. So it is dropped when every handle is gone, or when some worker has died.

use std::cell::RefCell;
use std::rc::Rc;

use timely::container::CapacityContainerBuilder;
use timely::worker::Worker;

use crate::sink::node::SinkNode;

/// Which workers have let go of a sink.
pub struct Departures {
    /// For each worker, whether its handle is gone.
    left: Vec<bool>,
    /// Whether some worker will never step again.
    any_died: bool,
}

impl Departures {
    pub fn new(workers: usize) -> Self {
        Self { left: vec![false; workers], any_died: false }
    }

    pub fn on_left(&mut self, worker: usize, died: bool) {
        self.left[worker] = true;
        self.any_died |= died;
    }

    pub fn on_died(&mut self) {
        self.any_died = true;
    }

    pub fn has_left(&self, worker: usize) -> bool {
        self.left[worker]
    }

    pub fn any_died(&self) -> bool {
        self.any_died
    }

    /// Whether the dataflow can be dropped, because no worker can still be waiting for this one to step it.
    pub fn allow_teardown(&self) -> bool {
        self.any_died || !self.left.contains(&false)
    }
}

/// Tells the sink when its dataflow is dropped. The write operator owns it.
pub(super) struct DataflowDropGuard(pub Rc<RefCell<SinkNode>>);

impl Drop for DataflowDropGuard {
    fn drop(&mut self) {
        if let Ok(mut node) = self.0.try_borrow_mut() {
            let why = if std::thread::panicking() { "panicked" } else { "dropped the sink's dataflow" };
            node.leave(why, true);
        }
    }
}

/// Drops `dataflow` once `may_drop` returns true.
///
/// By then the worker is in timely's exit loop, and an operator may not drop its own dataflow. So this uses a logger's
/// flush, which is the only hook that a worker calls between steps.
pub fn drop_when(worker: &Worker, dataflow: usize, may_drop: impl Fn() -> bool + 'static) {
    let mut pending = Some((worker.clone(), may_drop));
    let name = format!("ddlake/teardown/{}", uuid::Uuid::new_v4());
    let hook = move |_: &_, _: &mut _| {
        // Dropping the worker handle also breaks the reference cycle through its loggers.
        if let Some((mut worker, _)) = pending.take_if(|(_, may_drop)| may_drop()) {
            worker.drop_dataflow(dataflow);
        }
    };
    match worker.log_register() {
        Some(mut loggers) => drop(loggers.insert::<CapacityContainerBuilder<Vec<()>>, _>(&name, hook)),
        None => worker.clone().drop_dataflow(dataflow),
    }
}
