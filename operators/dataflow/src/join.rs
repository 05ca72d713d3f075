//! Joins that do not shuffle their large side.

use differential_dataflow::difference::{Multiply, Semigroup};
use differential_dataflow::lattice::Lattice;
use differential_dataflow::operators::arrange::arrangement::arrange_core;
use differential_dataflow::operators::arrange::{Arranged, TraceAgent};
use differential_dataflow::trace::implementations::{ValBatcher, ValSpine};
use differential_dataflow::{AsCollection, ExchangeData, VecCollection};
use timely::dataflow::channels::pact::Pipeline;
use timely::dataflow::operators::vec::Broadcast;
use timely::progress::Timestamp;

use crate::sealed::Sealed;

/// The result of joining two collections of `(key, value)`.
type Joined<'scope, T, K, V, W, R> = VecCollection<'scope, T, (K, (V, W)), R>;

/// Incremental inner joins of `(key, value)` collections. The result equals that of differential's `join`, including
/// retractions on either side, but each result row stays on the worker that has the row of `self`.
pub trait Joins<'scope, T: Timestamp, K, V, R>: Sealed {
    /// Broadcasts `small` to every worker, and does not shuffle `self`.
    ///
    /// Each worker holds all of `small`, and holds its own rows of `self` until `small` can no longer change. If a
    /// retraction arrives on a different worker than its row, the result is still right, but both stay in memory.
    ///
    /// ```
    /// use differential_dataflow::input::Input;
    /// use differential_deltalake::Joins;
    ///
    /// timely::example(|scope| {
    ///     let flights = scope.new_collection_from([("UA".to_string(), 1545), ("ZZ".to_string(), 1)]).1;
    ///     let airlines = scope.new_collection_from([("UA".to_string(), "United".to_string())]).1;
    ///     let expected = scope.new_collection_from([("UA".to_string(), (1545, "United".to_string()))]).1;
    ///     flights.broadcast_join(airlines).assert_eq(expected);
    /// });
    /// ```
    fn broadcast_join<W: ExchangeData>(
        self,
        small: VecCollection<'scope, T, (K, W), R>,
    ) -> Joined<'scope, T, K, V, W, R>;

    /// Joins the rows on each worker, and shuffles neither side.
    ///
    /// Equal keys must already be on the same worker. That holds for two tables that are bucketed alike by the key and
    /// read with [`SourceOptions::by_bucket`](differential_deltalake_core::options::SourceOptions::by_bucket), unless
    /// an operator in between exchanges their rows.
    ///
    /// ```
    /// use differential_dataflow::input::Input;
    /// use differential_deltalake::Joins;
    ///
    /// timely::example(|scope| {
    ///     let orders = scope.new_collection_from([(7, 'a'), (8, 'b')]).1;
    ///     let payments = scope.new_collection_from([(7, 250)]).1;
    ///     orders.local_join(payments).assert_eq(scope.new_collection_from([(7, ('a', 250))]).1);
    /// });
    /// ```
    fn local_join<W: ExchangeData>(self, other: VecCollection<'scope, T, (K, W), R>) -> Joined<'scope, T, K, V, W, R>;
}

fn arrange_in_place<'scope, T, K, V, R>(
    rows: VecCollection<'scope, T, (K, V), R>,
) -> Arranged<'scope, TraceAgent<ValSpine<K, V, T, R>>>
where
    T: Timestamp + Lattice,
    K: ExchangeData,
    V: ExchangeData,
    R: ExchangeData + Semigroup,
{
    arrange_core(rows.inner, Pipeline, "ArrangeInPlace", ValBatcher::new)
}

impl<'scope, T, K, V, R> Joins<'scope, T, K, V, R> for VecCollection<'scope, T, (K, V), R>
where
    T: Timestamp + Lattice,
    K: ExchangeData,
    V: ExchangeData,
    R: ExchangeData + Semigroup + Multiply<Output = R>,
{
    fn broadcast_join<W: ExchangeData>(
        self,
        small: VecCollection<'scope, T, (K, W), R>,
    ) -> Joined<'scope, T, K, V, W, R> {
        self.local_join(small.inner.broadcast().as_collection())
    }

    fn local_join<W: ExchangeData>(self, other: VecCollection<'scope, T, (K, W), R>) -> Joined<'scope, T, K, V, W, R> {
        arrange_in_place(self)
            .join_core(arrange_in_place(other), |key, left, right| Some((key.clone(), (left.clone(), right.clone()))))
    }
}
