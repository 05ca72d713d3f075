//! Stored state: an operator that commits a collection with the dataflow's sinks, and gives it back after a restart.
//!
//! ```text
//! updates ─ exchange ─► store ─ consolidated updates ──────────────┬─► joins and aggregates ─► sinks
//!                         │ └─ "it is computed again" ─► restore ──┘                             ▲
//!                         └─ each epoch's updates, as Arrow batches ─────────────────────────────┘
//! ```
//!
//! Differential cannot restore an arrangement, and need not, since an arrangement is a function of a collection.
//!
//! Invariants:
//!
//! 1. Every sink stores every collection, so that any of them can be the one that is furthest behind.
//! 2. A sink's frontier on a worker passes an epoch only once that worker has given it the epoch's state.
//! 3. The state of the sink with the lowest frontier is restored, in the epoch before that frontier. So every sink gets
//!    its whole view in epochs that it already holds, and can check it.
//! 4. A collection that gets updates in that epoch is computed from other restored state. It passes them on, and is not
//!    restored as well.

mod codec;
mod restore;
mod store;

use std::hash::Hash;
use std::sync::Arc;

use differential_dataflow::difference::Semigroup;
use differential_dataflow::{AsCollection, ExchangeData, Hashable, VecCollection};
use timely::dataflow::operators::Concat;

pub use self::codec::StateCodec;
use self::codec::{Merger, SerdeCodec};
use crate::context::DataflowContext;
use crate::epoch::Epoch;
use crate::sealed::Sealed;

/// Stores a collection in the tables of its dataflow's sinks.
pub trait Persist: Sealed {
    /// Passes the collection on, and commits it with the sinks' rows and offsets under `name`. After a restart it gives
    /// the stored collection again, so the inputs go on from where they were. Call it on every worker.
    ///
    /// Put it before each aggregate, and on both inputs of a join. Before `count`, it stores one entry for each group.
    /// A start checks that the view which the stored state gives equals the table, and stops if it does not.
    ///
    /// ```
    /// use differential_dataflow::input::Input;
    /// use differential_deltalake::{Cluster, Persist, SinkDelta, SinkOptions};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("totals");
    /// let add_sale = |cents: isize| {
    ///     let options = SinkOptions::new(&path).column_names(["customer", "cents"]);
    ///     Cluster::new(1).run(move |worker| {
    ///         let (mut sales, sink) = worker.dataflow::<u64, _, _>(|scope| {
    ///             let (input, sales) = scope.new_collection::<(String, isize), isize>();
    ///             (input, sales.explode(Some).persist("totals").count().sink_delta(&options))
    ///         });
    ///         sales.advance_to(sink.resume_epoch(worker)?);
    ///         sales.insert(("ada".into(), cents));
    ///         drop(sales);
    ///         sink.finish(worker)
    ///     })
    /// };
    /// add_sale(250)?;
    /// let summaries = add_sale(100)?; // Replaces the row ("ada", 250) by ("ada", 350).
    /// assert_eq!((summaries[0].rows_removed, summaries[0].rows_added), (1, 1));
    /// # Ok::<(), differential_deltalake::Error>(())
    /// ```
    #[must_use = "only the returned collection has the restored state"]
    fn persist(self, name: &str) -> Self;
}

impl<T, D, R> Persist for VecCollection<'_, T, D, R>
where
    T: Epoch,
    D: ExchangeData + Hash,
    R: ExchangeData + Semigroup,
{
    fn persist(self, name: &str) -> Self {
        persist_with(self, name, SerdeCodec::new::<D, R>(), D::hashed)
    }
}

/// As [`Persist::persist`], with the columns that `codec` gives. Each update goes to the worker of its `hash`.
pub fn persist_with<'scope, T, D, R>(
    updates: VecCollection<'scope, T, D, R>,
    name: &str,
    codec: impl StateCodec<D, R>,
    hash: impl Fn(&D) -> u64 + 'static,
) -> VecCollection<'scope, T, D, R>
where
    T: Epoch,
    D: ExchangeData,
    R: ExchangeData + Semigroup,
{
    let (context, codec): (_, Arc<dyn StateCodec<D, R>>) = (DataflowContext::of(updates.scope()), Arc::new(codec));
    if let Err(error) = context.state.add(name, Arc::new(Merger(codec.clone()))) {
        context.fail(&error);
    }
    let (passed, is_computed) = store::store(updates.inner, name, codec.clone(), hash);
    passed.concat(restore::restore(is_computed, name, codec)).as_collection()
}
