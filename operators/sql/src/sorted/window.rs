//! Window functions. A change computes its partition before and after, and passes on the rows that differ.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, UInt64Array};
use arrow::compute::take;
use arrow::datatypes::{FieldRef, Schema, SchemaRef};
use differential_dataflow::Hashable;
use differential_dataflow::consolidation::consolidate;
use differential_deltalake_core::error::Result;

use super::frames::{Place, SortedBatch};
use super::{Entries, Entry, SortedRows, by_partition, maintain};
use crate::collections::EpochBatches;
use crate::dataflow::StatefulBuilder;
use crate::relation::{Named, WindowCall};
use crate::rows::{Row, RowCodec};
use crate::state::NodeRows;
use crate::step::row_error;

/// Small partitions are computed together, until they have this many rows.
const BATCH_ROWS: usize = 8192;

/// Its input's other columns are the calls' arguments, and then those that it passes on.
#[derive(Clone)]
pub struct Window {
    rows: SortedRows,
    calls: Vec<Named<WindowCall<usize>>>,
    is_first_only: bool,
    schema: SchemaRef,
    results: RowCodec,
}

/// Whole partitions that wait to be computed.
#[derive(Default)]
struct Pending {
    rows: Vec<Row>,
    /// The first row of each group of tied rows.
    groups: Vec<usize>,
    /// Each partition's groups, and whether its rows are retracted.
    partitions: Vec<(Range<usize>, bool)>,
}

impl Pending {
    fn add<'a>(&mut self, entries: impl Iterator<Item = (&'a Entry, isize)>, is_old: bool) {
        let (first, mut last) = (self.groups.len(), None);
        for (entry, count) in entries.filter(|(_, count)| *count > 0) {
            if last.replace(&entry.order) != Some(&entry.order) {
                self.groups.push(self.rows.len());
            }
            self.rows.extend(std::iter::repeat_n(&entry.others, count as usize).cloned());
        }
        self.partitions.push((first..self.groups.len(), is_old));
    }
}

impl Window {
    pub fn new(
        rows: SortedRows,
        kept: &[FieldRef],
        calls: Vec<Named<WindowCall<usize>>>,
        is_first_only: bool,
    ) -> Result<Self> {
        let fields: Vec<_> = kept.iter().chain(calls.iter().map(|(field, _)| field)).cloned().collect();
        Ok(Self { rows, calls, is_first_only, results: RowCodec::new(&fields)?, schema: Arc::new(Schema::new(fields)) })
    }

    pub fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    pub fn build<'scope>(
        &self,
        input: NodeRows<'scope>,
        builder: &mut StatefulBuilder<'scope>,
    ) -> EpochBatches<'scope> {
        let (own, entries) = (self.clone(), self.rows.stored(input, builder));
        let changes =
            maintain(entries, |entry| entry.partition.hashed(), move |entries, updates| own.apply(entries, updates));
        self.results.batches(changes, self.schema())
    }

    fn apply(&self, entries: &mut Entries, updates: &[(Entry, isize)]) -> Result<Vec<(Row, isize)>> {
        let (mut pending, mut changes) = (Pending::default(), Vec::new());
        for (partition, updates) in by_partition(updates) {
            pending.add(entries.of(partition), true);
            entries.update(updates);
            pending.add(entries.of(partition), false);
            if pending.rows.len() >= BATCH_ROWS {
                changes.extend(self.compute(std::mem::take(&mut pending))?);
            }
        }
        changes.extend(self.compute(pending)?);
        Ok(changes)
    }

    fn compute(&self, Pending { rows, mut groups, partitions }: Pending) -> Result<Vec<(Row, isize)>> {
        groups.push(rows.len());
        let (mut places, mut diffs) = (Vec::new(), Vec::new());
        for (partition, is_old) in &partitions {
            let own = partition
                .clone()
                .flat_map(|group| (groups[group]..groups[group + 1]).map(move |row| Place { row, group, partition }));
            places.extend(own.take(if self.is_first_only { 1 } else { usize::MAX }));
            diffs.resize(places.len(), if *is_old { -1 } else { 1 });
        }
        if places.is_empty() {
            return Ok(Vec::new());
        }
        let columns = self.rows.others.decode(rows.iter())?;
        let kept = &columns[columns.len() - (self.schema.fields().len() - self.calls.len())..];
        let chosen = UInt64Array::from_iter_values(places.iter().map(|place| place.row as u64));
        let batch = SortedBatch {
            columns: &columns,
            groups: &groups,
            places: &places,
            options: self.rows.options.first().copied(),
        };
        let results = kept.iter().map(|column| take(column, &chosen, None).map_err(row_error));
        let results = results.chain(self.calls.iter().map(|(field, call)| batch.evaluate(call, field)));
        let mut changes = self.results.encode_updates(&results.collect::<Result<Vec<ArrayRef>>>()?, &diffs)?;
        consolidate(&mut changes);
        Ok(changes)
    }
}
