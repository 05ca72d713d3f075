//! The operator that reads a stored collection at a start. Each worker reads a share of its files.

use std::sync::Arc;

use differential_dataflow::ExchangeData;
use differential_deltalake_core::error::Result;
use differential_deltalake_delta::store::Store;
use differential_deltalake_delta::stored_state::{StateFolder, paths};
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;
use timely::dataflow::operators::vec::Broadcast;
use timely::scheduling::SyncActivator;

use super::codec::StateCodec;
use crate::context::{DataflowContext, RestoredState};
use crate::epoch::{Epoch, to_time};
use crate::source::io::SourceThread;

/// A thread that gives a worker's updates, and then `None`.
type StateReader<D, R> = SourceThread<(), Option<Vec<(D, R)>>>;

/// Gives the stored collection, unless some worker says in `is_computed` that the dataflow computes it again.
pub fn restore<'scope, T: Epoch, D: ExchangeData, R: ExchangeData>(
    is_computed: StreamVec<'scope, T, ()>,
    name: &str,
    codec: Arc<dyn StateCodec<D, R>>,
) -> StreamVec<'scope, T, (D, T, R)> {
    let (scope, context, name) = (is_computed.scope(), DataflowContext::of(is_computed.scope()), name.to_owned());
    let mut builder = OperatorBuilder::new(format!("Restore({name})"), scope);
    let mut input = builder.new_input(is_computed.broadcast(), Pipeline);
    let (mut output, restored) = builder.new_output::<Vec<(D, T, R)>>();
    let address = builder.operator_info().address;
    let waker = Arc::new(scope.worker().sync_activator_for(address.to_vec()));
    let (activator, share) = (scope.activator_for(address), (scope.index(), scope.peers()));
    context.state.operators.add(activator.clone());
    builder.build(|mut capabilities| {
        let (mut capability, mut reader) = (capabilities.pop(), None);
        move |frontiers| {
            input.for_each(|_, _| capability = None);
            let mut work = || -> Result<()> {
                let Some(held) = capability.as_mut() else { return Ok(()) };
                context.check()?;
                let Some(start) = context.state_start(share.0)? else { return Ok(()) };
                let Some(state) = &start.restored else {
                    capability = None;
                    return Ok(());
                };
                held.downgrade(&to_time(state.epoch)?);
                if frontiers[0].less_equal(held.time()) {
                    return Ok(());
                }
                let reader = match &mut reader {
                    Some(reader) => reader,
                    None => reader.insert(read(state.clone(), &name, share, codec.clone(), waker.clone())?),
                };
                match reader.results.try_recv().ok().transpose()? {
                    Some(Some(updates)) => {
                        let timed = updates.into_iter().map(|(data, diff)| (data, held.time().clone(), diff));
                        output.activate().give(held, &mut timed.collect());
                        activator.activate();
                    }
                    Some(None) => capability = None,
                    None => {}
                }
                Ok(())
            };
            if let Err(error) = work() {
                reader = None;
                context.fail(&error);
            }
        }
    });
    restored
}

fn read<D: ExchangeData, R: ExchangeData>(
    RestoredState { location, app_id, runs, .. }: RestoredState,
    name: &str,
    (worker, workers): (usize, usize),
    codec: Arc<dyn StateCodec<D, R>>,
    waker: Arc<SyncActivator>,
) -> Result<StateReader<D, R>> {
    let files = runs.iter().filter(|run| run.collection == name).flat_map(|run| paths(&app_id, run));
    let files: Vec<_> = files.skip(worker).step_by(workers).collect();
    SourceThread::spawn("ddlake-restore", waker, move |_, send| {
        if !files.is_empty() {
            let store = Store::open(&location)?;
            let folder = StateFolder { store: &store, app_id: &app_id, has_backups: false };
            for path in files {
                folder.read(&path, codec.schema())?.try_for_each(|batch| send(Some(codec.decode(&batch?)?)))?;
            }
        }
        send(None)
    })
}
