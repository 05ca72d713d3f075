//! How a failed sink's dataflow ends.
//!
//! It cannot be left to run: timely's exit loop would wait for ever on a worker that panicked, or on a
//! source that never ends. It cannot be dropped at once either, since another worker may still be
//! waiting on a probe that needs this one's progress. So it is dropped when every handle is gone, or
//! when some worker has died.

use std::cell::RefCell;
use std::rc::Rc;

use timely::container::CapacityContainerBuilder;
use timely::worker::Worker;

use crate::sink::node::SinkNode;

/// Held by the sink's operator, to notice when the dataflow is dropped under it.
pub(super) struct Installed(pub Rc<RefCell<SinkNode>>);

impl Drop for Installed {
    fn drop(&mut self) {
        if let Ok(mut node) = self.0.try_borrow_mut() {
            let why = if std::thread::panicking() { "panicked" } else { "dropped the sink's dataflow" };
            node.leave(why, true);
        }
    }
}

/// Drops `dataflow` once it is deserted.
///
/// By then the worker is in timely's exit loop, and an operator may not drop its own dataflow. The one
/// hook that a worker calls between steps is the flush of its loggers.
pub fn drop_when(worker: &Worker, dataflow: usize, is_deserted: impl Fn() -> bool + 'static) {
    let mut pending = Some((worker.clone(), is_deserted));
    let name = format!("ddlake/teardown/{}", uuid::Uuid::new_v4());
    let hook = move |_: &_, _: &mut _| {
        // Letting go of the worker also breaks the cycle through its loggers.
        if let Some((mut worker, _)) = pending.take_if(|(_, is_deserted)| is_deserted()) {
            worker.drop_dataflow(dataflow);
        }
    };
    match worker.log_register() {
        Some(mut loggers) => drop(loggers.insert::<CapacityContainerBuilder<Vec<()>>, _>(&name, hook)),
        None => worker.clone().drop_dataflow(dataflow),
    }
}
