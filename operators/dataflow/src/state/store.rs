//! The operator that consolidates each epoch of a stored collection, gives it to the sinks, and passes it on.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use differential_dataflow::ExchangeData;
use differential_dataflow::consolidation::consolidate;
use differential_dataflow::difference::Semigroup;
use differential_deltalake_core::error::{ErrorKind, Result, bail, catch_panic};
use differential_deltalake_engine::message::StateUpdates;
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Exchange;
use timely::dataflow::operators::Capability;
use timely::dataflow::operators::generic::builder_rc::OperatorBuilder;

use super::codec::{BATCH_ROWS, StateCodec};
use crate::context::{DataflowContext, StateStart};
use crate::epoch::{Epoch, to_epoch};

/// An open epoch is consolidated whenever it has doubled, and has grown by at least this many updates.
const MIN_GROWTH: usize = 1 << 16;

/// The updates of an epoch that is still open.
struct OpenEpoch<D, R> {
    updates: Vec<(D, R)>,
    /// How many were left by the last consolidation.
    consolidated: usize,
}

struct StoreOperator<T: Epoch, D, R> {
    name: String,
    codec: Arc<dyn StateCodec<D, R>>,
    context: Rc<DataflowContext>,
    epochs: BTreeMap<T, OpenEpoch<D, R>>,
    /// For the first of `epochs`.
    capability: Option<Capability<T>>,
    /// Whether this worker has had an update in the epoch in which the state is restored.
    is_computed: bool,
}

type Updates<'scope, T, D, R> = StreamVec<'scope, T, (D, T, R)>;

/// Returns the consolidated updates, and a stream that has an item if the collection is computed from restored state.
pub fn store<'scope, T: Epoch, D: ExchangeData, R: ExchangeData + Semigroup>(
    updates: Updates<'scope, T, D, R>,
    name: &str,
    codec: Arc<dyn StateCodec<D, R>>,
    hash: impl Fn(&D) -> u64 + 'static,
) -> (Updates<'scope, T, D, R>, StreamVec<'scope, T, ()>) {
    let (scope, context) = (updates.scope(), DataflowContext::of(updates.scope()));
    let mut builder = OperatorBuilder::new(format!("Persist({name})"), scope);
    let mut input = builder.new_input(updates, Exchange::new(move |(data, ..): &(D, T, R)| hash(data)));
    let (mut output, passed) = builder.new_output::<Vec<(D, T, R)>>();
    let (mut signal, is_computed) = builder.new_output::<Vec<()>>();
    context.state.operators.add(scope.activator_for(builder.operator_info().address));
    let worker = scope.index();
    let given = context.state.add_frontier(to_epoch(&T::minimum()).unwrap_or(i64::MIN));
    let (name, epochs) = (name.into(), BTreeMap::new());
    let mut operator =
        StoreOperator { name, codec, context: context.clone(), epochs, capability: None, is_computed: false };
    builder.build(|mut capabilities| {
        let mut for_signal = capabilities.pop();
        move |frontiers| {
            let mut work = || {
                let mut accepted = context.check();
                input.for_each(|time, updates| match accepted {
                    Ok(()) => accepted = operator.accept(time.retain_least(0), updates),
                    Err(_) => updates.clear(),
                });
                accepted?;
                let Some(start) = context.state_start(worker)? else { return Ok(()) };
                let (frontier, mut output) = (frontiers[0].frontier().first().cloned(), output.activate());
                operator.close(frontier.as_ref(), &start, |capability, updates| output.give(capability, updates))?;
                let frontier = frontier.as_ref().map(to_epoch).transpose()?;
                let has_passed = frontier.is_none_or(|frontier| start.restored_at().is_none_or(|at| at < frontier));
                if let Some(capability) = for_signal.take_if(|_| has_passed).filter(|_| operator.is_computed) {
                    signal.activate().give(&capability, &mut vec![()]);
                }
                if given.replace(frontier) != frontier {
                    context.sinks.activate_all();
                }
                Ok(())
            };
            // The capabilities stay, so that a failure never looks like the end of the collection.
            if let Err(error) = catch_panic(ErrorKind::Data, &mut work) {
                operator.epochs.clear();
                context.fail(&error);
            }
        }
    });
    (passed, is_computed)
}

impl<T: Epoch, D: ExchangeData, R: ExchangeData + Semigroup> StoreOperator<T, D, R> {
    fn accept(&mut self, capability: Option<Capability<T>>, updates: &mut Vec<(D, T, R)>) -> Result<()> {
        let Some(capability) = capability.filter(|own| updates.iter().all(|(_, time, _)| own.time() <= time)) else {
            bail!(Data, "an update of {:?} came after its epoch; send it with an earlier capability", self.name)
        };
        for (data, time, diff) in updates.drain(..) {
            let open = self.epochs.entry(time).or_insert_with(|| OpenEpoch { updates: Vec::new(), consolidated: 0 });
            open.updates.push((data, diff));
            if open.updates.len() >= open.consolidated + open.consolidated.max(MIN_GROWTH) {
                consolidate(&mut open.updates);
                open.consolidated = open.updates.len();
            }
        }
        if self.capability.as_ref().is_none_or(|held| capability.time() < held.time()) {
            self.capability = Some(capability);
        }
        Ok(())
    }

    /// Stores and gives the epochs before `frontier`, which is `None` once the input has closed.
    fn close(
        &mut self,
        frontier: Option<&T>,
        start: &StateStart,
        mut give: impl FnMut(&Capability<T>, &mut Vec<(D, T, R)>),
    ) -> Result<()> {
        while let Some(mut capability) = self.capability.clone()
            && let Some(first) = self.epochs.first_entry().filter(|first| frontier.is_none_or(|own| first.key() < own))
        {
            let (time, OpenEpoch { mut updates, .. }) = first.remove_entry();
            consolidate(&mut updates);
            if !updates.is_empty() {
                self.store(to_epoch(&time)?, &updates, start)?;
            }
            capability.downgrade(&time);
            let mut updates = updates.into_iter().map(|(data, diff)| (data, time.clone(), diff));
            while updates.len() > 0 {
                give(&capability, &mut updates.by_ref().take(BATCH_ROWS).collect());
            }
        }
        self.capability =
            self.capability.take().zip(self.epochs.keys().next()).map(|(held, first)| held.delayed(first));
        Ok(())
    }

    fn store(&mut self, epoch: i64, updates: &[(D, R)], start: &StateStart) -> Result<()> {
        match start.restored_at() {
            Some(restored_at) if epoch < restored_at => bail!(
                Data,
                "the stored collection {:?} has an update in epoch {epoch}, but the table already holds the epochs before \
                 {}; go on from `resume_epoch()`, and do not `persist` an input that each run feeds whole",
                self.name,
                restored_at + 1
            ),
            Some(restored_at) if epoch == restored_at => self.is_computed = true,
            _ if self.context.sinks.is_empty() => {}
            _ => {
                let batches = updates.chunks(BATCH_ROWS).map(|updates| self.codec.encode(updates).map(Into::into));
                let updates = StateUpdates { collection: self.name.clone(), batches: batches.collect::<Result<_>>()? };
                self.context.sinks.store_state(epoch, &updates);
            }
        }
        Ok(())
    }
}
