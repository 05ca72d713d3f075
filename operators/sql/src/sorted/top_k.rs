//! The first rows of each partition. A change reads only those, however large its partition is.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use differential_dataflow::Hashable;
use differential_dataflow::consolidation::consolidate;
use differential_dataflow::difference::{IsZero, Semigroup};
use differential_dataflow::operators::CountTotal;
use differential_deltalake_core::error::Result;
use differential_deltalake_dataflow::state::StateCodec;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{Entries, Entry, SortedRows, by_partition, maintain};
use crate::collections::{Collection, EpochBatches, collect};
use crate::dataflow::StatefulBuilder;
use crate::relation::Function;
use crate::rows::Row;
use crate::state::NodeRows;

#[derive(Clone)]
pub struct TopK {
    pub rows: SortedRows,
    /// `RowNumber`, `Rank` or `DenseRank`.
    pub function: Function,
    pub limit: u64,
}

/// Whether a top-k of an append-only input keeps only its result. That costs a copy of the result for each change.
pub fn keeps_only_least(function: Function, limit: u64) -> bool {
    function == Function::RowNumber && limit <= 1000
}

/// A partition's first rows, as a diff that nothing retracts.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Least {
    limit: u16,
    /// Each row's sort key and other columns, in order.
    rows: SmallVec<[(Row, Row); 1]>,
}

impl IsZero for Least {
    fn is_zero(&self) -> bool {
        self.rows.is_empty()
    }
}

impl Semigroup for Least {
    fn plus_equals(&mut self, other: &Self) {
        for row in &other.rows {
            let at = self.rows.partition_point(|own| own <= row);
            if at >= self.limit.into() {
                break;
            }
            self.rows.truncate(usize::from(self.limit) - 1);
            self.rows.insert(at, row.clone());
        }
    }
}

impl TopK {
    pub fn build<'scope>(
        &self,
        input: NodeRows<'scope>,
        is_append_only: bool,
        builder: &mut StatefulBuilder<'scope>,
    ) -> EpochBatches<'scope> {
        let first = if is_append_only && keeps_only_least(self.function, self.limit) {
            let least = |rows| {
                let own = self.clone();
                collect(rows, move |updates| Ok(own.least(own.rows.entries(updates)?)))
            };
            let least = builder.stored(input, least, "first rows", self.clone(), Row::hashed);
            least
                .count_total()
                .flat_map(|(_, least)| least.rows.into_iter().map(|(_, others)| others))
                .consolidate_stream()
        } else {
            let mut first = self.first(self.rows.stored(input, builder), self.rows.route());
            if self.rows.has_one_partition() {
                first = self.first(first, |_| 0);
            }
            first.map(|entry| entry.others)
        };
        self.rows.others.batches(first, self.rows.schema())
    }

    /// The first of the entries that `route` sends to each worker.
    fn first<'scope>(&self, entries: Collection<'scope, Entry>, route: fn(&Entry) -> u64) -> Collection<'scope, Entry> {
        let own = self.clone();
        maintain(entries, route, move |entries, updates| {
            let (mut all, mut changes) = (Vec::new(), Vec::new());
            for (partition, updates) in by_partition(updates) {
                changes.extend(own.first_of(entries, partition).map(|(entry, count)| (entry, -count)));
                entries.update(updates);
                changes.extend(own.first_of(entries, partition));
                consolidate(&mut changes);
                all.append(&mut changes);
            }
            Ok(all)
        })
    }

    fn first_of<'a>(&'a self, entries: &'a Entries, partition: &'a Row) -> impl Iterator<Item = (Entry, isize)> {
        let (mut rows, mut groups, mut last) = (0u64, 0, None);
        entries.of(partition).filter(|(_, count)| *count > 0).map_while(move |(entry, count)| {
            let (is_tied, room) = (last.replace(&entry.order) == Some(&entry.order), self.limit.saturating_sub(rows));
            (rows, groups) = (rows.saturating_add(count as u64), groups + u64::from(!is_tied));
            let count = match self.function {
                Function::RowNumber => room.min(count as u64) as isize,
                Function::Rank if is_tied || room > 0 => count,
                Function::DenseRank if groups <= self.limit => count,
                _ => 0,
            };
            (count > 0).then(|| (entry.clone(), count))
        })
    }

    fn least(&self, mut inserts: Vec<(Entry, isize)>) -> Vec<(Row, Least)> {
        inserts.sort_unstable();
        let least = |(partition, inserts): (&Row, &[(Entry, isize)])| {
            let copies = inserts.iter().flat_map(|(entry, count)| std::iter::repeat_n(entry, *count.max(&0) as usize));
            let rows = copies.take(self.limit as usize).map(|own| (own.order.clone(), own.others.clone()));
            (partition.clone(), Least { limit: self.limit as u16, rows: rows.collect() })
        };
        by_partition(&inserts).map(least).collect()
    }
}

/// Each of a partition's first rows is a row of its own.
impl StateCodec<Row, Least> for TopK {
    fn schema(&self) -> SchemaRef {
        StateCodec::schema(&self.rows)
    }

    fn encode(&self, updates: &[(Row, Least)]) -> Result<RecordBatch> {
        let entries = updates.iter().flat_map(|(partition, least)| {
            least.rows.iter().cloned().map(|(order, others)| (Entry { partition: partition.clone(), order, others }, 1))
        });
        self.rows.encode(&entries.collect::<Vec<_>>())
    }

    fn decode(&self, stored: &RecordBatch) -> Result<Vec<(Row, Least)>> {
        Ok(self.least(self.rows.decode(stored)?))
    }
}
