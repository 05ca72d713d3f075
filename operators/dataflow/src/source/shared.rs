//! One read of a table, kept as an arrangement for several dataflows.

use std::cell::RefCell;
use std::hash::Hash;
use std::rc::Rc;

use differential_dataflow::ExchangeData;
use differential_dataflow::lattice::Lattice;
use differential_dataflow::operators::arrange::{Arranged, TraceAgent};
use differential_dataflow::trace::TraceReader;
use differential_dataflow::trace::implementations::ValSpine;
use differential_deltalake_delta::source::options::SourceOptions;
use serde::de::DeserializeOwned;
use timely::dataflow::Scope;
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::Operator;
use timely::worker::Worker;

use super::handle::DeltaSource;
use super::operators::SourceDelta;
use crate::context::DataflowContext;
use crate::epoch::Epoch;

type Trace<T, K, V> = TraceAgent<ValSpine<K, V, T, isize>>;

/// A table that is read once and held in memory by key, for any of the worker's dataflows to join with.
///
/// The dataflows that import it share one epoch clock with it, and their sinks fail if it does.
///
/// ```
#[doc = differential_deltalake_delta::sample_lake!()]
/// use differential_dataflow::input::Input;
/// use differential_deltalake::{SharedTable, SourceOptions};
///
/// timely::execute_directly(|worker| {
///     let options = SourceOptions::new("lake/orders").columns(["customer", "day"]);
///     let orders = SharedTable::<u64, _, _>::read(worker, &options, |row: (String, i32)| row);
///     for customer in ["ada", "bob"] {
///         worker.dataflow(|scope| {
///             let wanted = scope.new_collection_from([(customer.to_string(), ())]).1;
///             wanted.join_core(orders.import(scope), |_, (), day| Some(*day)).inspect(|day| println!("{day:?}"));
///         });
///     }
///     orders.into_source().finish(worker)
/// })?;
/// # Ok::<(), differential_deltalake::Error>(())
/// ```
pub struct SharedTable<T: Epoch + Lattice, K: ExchangeData, V: ExchangeData> {
    trace: Rc<RefCell<Trace<T, K, V>>>,
    context: Rc<DataflowContext>,
    source: DeltaSource,
}

impl<T: Epoch + Lattice, K: ExchangeData + Hash, V: ExchangeData> SharedTable<T, K, V> {
    /// Reads the table in a dataflow of its own, and arranges the `(key, value)` that `split` returns for each row.
    /// Call it on every worker.
    pub fn read<D: DeserializeOwned + Clone + 'static>(
        worker: &mut Worker,
        options: &SourceOptions,
        split: impl Fn(D) -> (K, V) + 'static,
    ) -> Self
    where
        T: timely::progress::timestamp::Refines<()>,
    {
        worker.dataflow(|scope: Scope<T>| {
            let context = DataflowContext::of(scope);
            context.clock.share(scope);
            // Reserve the snapshot's epoch now, so that it lies before the epoch of any dataflow that imports the
            // table.
            context.clock.reserve_snapshot_epoch(T::minimum().to_i64().unwrap_or(i64::MIN));
            let (rows, source) = scope.source_delta::<D>(options);
            let Arranged { stream, trace } = rows.map(split).arrange_by_key();
            let trace = Rc::new(RefCell::new(trace));
            // Compact the trace, because a later import needs only the table's current rows.
            let held = Rc::downgrade(&trace);
            stream.sink(Pipeline, "ForgetHistory", move |(input, frontier)| {
                input.for_each(|_, _| {});
                if let Some(trace) = held.upgrade().filter(|_| !frontier.is_empty()) {
                    let (mut trace, mut upper) = (trace.borrow_mut(), timely::progress::Antichain::new());
                    trace.read_upper(&mut upper);
                    if !upper.is_empty() {
                        trace.set_logical_compaction(frontier.frontier());
                        trace.set_physical_compaction(upper.borrow());
                    }
                }
            });
            Self { trace, context, source }
        })
    }

    /// Imports the table into another dataflow: first its current rows, and then its changes.
    pub fn import<'scope>(&self, scope: Scope<'scope, T>) -> Arranged<'scope, Trace<T, K, V>> {
        let importer = DataflowContext::of(scope);
        importer.clock.share(scope);
        self.context.add_importer(&importer);
        let arranged = self.trace.borrow_mut().import(scope);
        // Keep the importer's context alive, so that a sink which is built later in that dataflow finds the same one.
        arranged.stream.clone().sink(Pipeline, "KeepContext", move |(input, _)| {
            let _keep_alive = &importer;
            input.for_each(|_, _| {});
        });
        arranged
    }

    /// The handle on its source.
    pub fn source(&self) -> &DeltaSource {
        &self.source
    }

    /// Drops the ability to import the table, and returns the handle on its source.
    pub fn into_source(self) -> DeltaSource {
        self.source
    }
}

impl<T: Epoch + Lattice, K: ExchangeData, V: ExchangeData> std::fmt::Debug for SharedTable<T, K, V> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("SharedTable").field(&self.source).finish()
    }
}
