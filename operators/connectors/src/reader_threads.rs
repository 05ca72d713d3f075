//! The operator with which every worker reads the splits that worker 0 assigns to it, each on a thread of its own.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, TryRecvError};
use differential_deltalake_core::error::{Result, error};
use differential_deltalake_dataflow::context::DataflowContext;
use differential_deltalake_delta::runtime;
use timely::ExchangeData;
use timely::container::CapacityContainerBuilder;
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Exchange;
use timely::dataflow::operators::vec::Map;
use timely::dataflow::operators::{Capability, Operator};
use timely::scheduling::SyncActivator;

/// How often a worker looks whether the sink accepts input again.
const BACKPRESSURE_POLL: Duration = Duration::from_millis(2);

/// Passes outputs to the worker. It fails once the worker has stopped, even if it is given none.
pub type Deliver<'a, O> = &'a dyn Fn(Vec<O>) -> Result<()>;

type Reading<O> = Box<dyn FnOnce(Deliver<O>) -> Result<()> + Send>;

/// What a worker does with an item.
pub enum Work<O> {
    Pass(O),
    /// Its outputs are of this epoch. If it fails, so does the dataflow.
    Read(u64, Reading<O>),
}

enum ThreadEvent<O> {
    Outputs(Vec<O>),
    End(Result<()>),
}

/// Reads a little ahead of the worker.
fn start<O: Send + 'static>(reading: Reading<O>, activator: Arc<SyncActivator>) -> Result<Receiver<ThreadEvent<O>>> {
    let (sender, events) = crossbeam_channel::bounded(2);
    runtime::spawn("ddlake-read", move || {
        let stopped = || error!(Aborted, "the worker has stopped");
        let send = |event| sender.send(event).ok().and_then(|()| activator.activate().ok()).ok_or_else(stopped);
        // If the end cannot be sent, nobody is left to tell.
        send(ThreadEvent::End(reading(&|outputs| send(ThreadEvent::Outputs(outputs))))).unwrap_or_default();
    })?;
    Ok(events)
}

/// Sends each item to the worker that `route` names, which does its `work`. A worker reads one split at a time, in order.
pub fn read_on_threads<'scope, I: ExchangeData + Clone, O: Clone + Send + 'static>(
    items: StreamVec<'scope, u64, I>,
    route: impl Fn(&I) -> u64 + 'static,
    mut work: impl FnMut(I) -> Work<O> + 'static,
) -> StreamVec<'scope, u64, O> {
    let scope = items.scope();
    let context = DataflowContext::of(scope);
    // An exchange directly after an input would keep its items until the epoch ends, even if the input is flushed.
    items.map(|item| item).unary::<CapacityContainerBuilder<Vec<O>>, _, _, _>(
        Exchange::new(route),
        "ReadSplits",
        move |_, info| {
            let waker = Arc::new(scope.worker().sync_activator_for(info.address.to_vec()));
            let activator = scope.activator_for(info.address);
            let (mut waiting, mut reading) = (VecDeque::new(), None::<(Capability<u64>, Receiver<_>)>);
            move |input, output| {
                input.for_each(|time, items| {
                    for item in items.drain(..) {
                        match work(item) {
                            Work::Pass(own) => output.session(&time).give(own),
                            Work::Read(epoch, own) => waiting.push_back((time.delayed(&epoch, 0), own)),
                        }
                    }
                });
                if reading.is_none()
                    && let Some((capability, next)) = waiting.pop_front()
                {
                    match start(next, waker.clone()) {
                        Ok(events) => reading = Some((capability, events)),
                        Err(error) => context.fail(&error),
                    }
                }
                let Some((capability, events)) = &reading else { return };
                if context.check().is_err() {
                    (reading, waiting) = (None, VecDeque::new());
                    return;
                } else if !context.accepts_input() {
                    return activator.activate_after(BACKPRESSURE_POLL);
                }
                match events.try_recv() {
                    Ok(ThreadEvent::Outputs(outputs)) => output.session(capability).give_iterator(outputs.into_iter()),
                    Ok(ThreadEvent::End(Ok(()))) => reading = None,
                    Ok(ThreadEvent::End(Err(error))) => context.fail(&error),
                    Err(TryRecvError::Empty) => return,
                    Err(TryRecvError::Disconnected) => context.fail(&error!(Aborted, "a reader stopped; start again")),
                }
                activator.activate();
            }
        },
    )
}
