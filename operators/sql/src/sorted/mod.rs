//! The operators that keep each partition's rows in order: top-k and windows.
//!
//! Their input has the partition's keys first, then the sort keys, and then all other columns.

mod frames;
mod top_k;
mod window;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::SortOptions;
use arrow::datatypes::{FieldRef, Schema, SchemaRef};
use datafusion_expr::SortExpr;
use differential_dataflow::consolidation::consolidate;
use differential_dataflow::{AsCollection, Data, Hashable};
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::Result;
use differential_deltalake_dataflow::context::DataflowContext;
use differential_deltalake_dataflow::state::StateCodec;
use serde::{Deserialize, Serialize};
use timely::container::CapacityContainerBuilder;
use timely::dataflow::channels::pact::Exchange;
use timely::dataflow::operators::Operator;

pub use self::top_k::{TopK, keeps_only_least};
pub use self::window::Window;
use crate::collections::{Collection, collect, or_fail};
use crate::dataflow::StatefulBuilder;
use crate::rows::{Row, RowCodec};
use crate::state::{NodeRows, StateColumns};

/// A row, which sorts by its partition and then by its place there.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Entry {
    partition: Row,
    order: Row,
    others: Row,
}

/// All rows of a worker's partitions, each with its number of copies.
#[derive(Default)]
struct Entries(BTreeMap<Entry, isize>);

impl Entries {
    fn of<'a>(&'a self, partition: &'a Row) -> impl Iterator<Item = (&'a Entry, isize)> {
        let all = self.0.range(Entry { partition: partition.clone(), ..Entry::default() }..);
        all.take_while(move |(own, _)| own.partition == *partition).map(|(own, count)| (own, *count))
    }

    fn update(&mut self, updates: &[(Entry, isize)]) {
        for (entry, diff) in updates {
            match self.0.entry(entry.clone()) {
                std::collections::btree_map::Entry::Occupied(own) if *own.get() == -diff => _ = own.remove(),
                other => *other.or_default() += diff,
            }
        }
    }
}

/// Converts between an operator's input and entries.
#[derive(Clone)]
pub struct SortedRows {
    partition: RowCodec,
    order: RowCodec,
    others: RowCodec,
    /// The positions of the sort keys.
    order_columns: Range<usize>,
    options: Vec<SortOptions>,
    schema: SchemaRef,
    columns: StateColumns,
}

impl SortedRows {
    pub fn new(fields: &[FieldRef], keys: usize, order: &[SortExpr]) -> Result<Self> {
        let options: Vec<_> = order.iter().map(|own| SortOptions::new(!own.asc, own.nulls_first)).collect();
        let order_columns = keys..keys + order.len();
        Ok(Self {
            partition: RowCodec::new(&fields[..keys])?,
            order: RowCodec::ordered(&fields[order_columns.clone()], options.iter().copied())?,
            others: RowCodec::new(&fields[order_columns.end..])?,
            schema: Arc::new(Schema::new(&fields[order_columns.end..])),
            columns: StateColumns::with_diffs(fields),
            order_columns,
            options,
        })
    }

    /// The columns after the keys.
    pub fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn has_one_partition(&self) -> bool {
        self.order_columns.start == 0
    }

    fn entries(&self, updates: &DiffBatch) -> Result<Vec<(Entry, isize)>> {
        let (columns, count, Range { start, end }) =
            (updates.batch().columns(), updates.diffs().len(), self.order_columns.clone());
        let keys = self
            .partition
            .encode_keys(&columns[..start], count)?
            .into_iter()
            .zip(self.order.encode_keys(&columns[start..end], count)?);
        let rows = keys.zip(self.others.encode_updates(&columns[end..], updates.diffs())?);
        Ok(rows.map(|((partition, order), (others, diff))| (Entry { partition, order, others }, diff)).collect())
    }

    /// The worker that an entry is first sent to. All workers share a query's only partition.
    fn route(&self) -> fn(&Entry) -> u64 {
        if self.has_one_partition() { Entry::hashed } else { |entry| entry.partition.hashed() }
    }

    fn stored<'scope>(
        &self,
        rows: NodeRows<'scope>,
        builder: &mut StatefulBuilder<'scope>,
    ) -> Collection<'scope, Entry> {
        let entries = |rows| {
            let own = self.clone();
            collect(rows, move |updates| own.entries(updates))
        };
        builder.stored(rows, entries, "sorted rows", self.clone(), self.route())
    }
}

impl StateCodec<Entry, isize> for SortedRows {
    fn schema(&self) -> SchemaRef {
        self.columns.schema.clone()
    }

    fn encode(&self, updates: &[(Entry, isize)]) -> Result<RecordBatch> {
        let entries = || updates.iter().map(|(entry, _)| entry);
        let columns = [
            self.partition.decode(entries().map(|own| &own.partition))?,
            self.order.decode(entries().map(|own| &own.order))?,
            self.others.decode(entries().map(|own| &own.others))?,
        ];
        self.columns.pack_updates(columns.concat(), updates)
    }

    fn decode(&self, stored: &RecordBatch) -> Result<Vec<(Entry, isize)>> {
        self.entries(&self.columns.unpack_updates(stored)?)
    }
}

/// Sends each entry to the worker that `route` gives, and calls `logic` with each complete epoch's sorted updates. It
/// must apply them to the entries, and return how its result changes.
fn maintain<'scope, D: Data>(
    updates: Collection<'scope, Entry>,
    route: fn(&Entry) -> u64,
    logic: impl Fn(&mut Entries, &[(Entry, isize)]) -> Result<Vec<(D, isize)>> + 'static,
) -> Collection<'scope, D> {
    let (context, mut entries, mut epochs) =
        (DataflowContext::of(updates.scope()), Entries::default(), BTreeMap::new());
    let pact = Exchange::new(move |(entry, ..): &(Entry, u64, isize)| route(entry));
    let changes = updates.inner.unary_frontier::<CapacityContainerBuilder<Vec<_>>, _, _, _>(pact, "Sorted", |_, _| {
        move |(input, frontier), output| {
            input.for_each(|time, updates| {
                for (entry, epoch, diff) in updates.drain(..) {
                    epochs.entry(epoch).or_insert_with(|| (time.delayed(&epoch, 0), Vec::new())).1.push((entry, diff));
                }
            });
            while let Some(first) = epochs.first_entry().filter(|first| !frontier.less_equal(first.key())) {
                let (epoch, (capability, mut updates)) = first.remove_entry();
                consolidate(&mut updates);
                let changes = or_fail(&context, || logic(&mut entries, &updates));
                output.session(&capability).give_iterator(changes.into_iter().map(|(row, diff)| (row, epoch, diff)));
            }
        }
    });
    changes.as_collection()
}

/// The updates of each partition.
fn by_partition(updates: &[(Entry, isize)]) -> impl Iterator<Item = (&Row, &[(Entry, isize)])> {
    updates.chunk_by(|(a, _), (b, _)| a.partition == b.partition).map(|own| (&own[0].0.partition, own))
}
