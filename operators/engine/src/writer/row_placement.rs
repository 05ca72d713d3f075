//! Row placement: assigns each new row a file and a position, before any file is encoded.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{Int64Array, RecordBatch};
use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::row::fingerprint::{Fingerprint, Fingerprinter};
use differential_deltalake_core::row::gather::{RowRef, RowSelection};
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_core::row::partition;
use differential_deltalake_core::row::wire::WireBatch;

use crate::message::{FileGroup, FileId};

/// A data file to write, or the next rows of one.
#[derive(Debug)]
pub struct FilePlan {
    pub id: FileId,
    pub group: FileGroup,
    /// How many rows earlier plans have given the file.
    pub first: u32,
    /// Whether these rows complete the file.
    pub ends: bool,
    rows: RowSelection,
    /// A change log's diffs, unless the rows have them already.
    diffs: Vec<i64>,
    /// The rows that are stored with another sequence than their own, in order.
    sequences: Vec<(usize, i128)>,
}

/// A file that a later plan continues.
#[derive(Clone)]
pub struct UnfinishedFile {
    id: FileId,
    group: FileGroup,
    rows: u32,
}

impl FilePlan {
    fn new(id: FileId, group: FileGroup, rows: RowSelection) -> Self {
        Self { id, group, first: 0, ends: true, rows, diffs: Vec::new(), sequences: Vec::new() }
    }

    /// A plan that continues a file, and has no rows yet.
    pub fn after(UnfinishedFile { id, group, rows }: UnfinishedFile, sources: Arc<[RecordBatch]>) -> Self {
        Self { first: rows, ..Self::new(id, group, RowSelection { sources, rows: Vec::new() }) }
    }

    pub fn of_batches(id: FileId, group: FileGroup, batches: Vec<RecordBatch>) -> Self {
        let rows =
            batches.iter().zip(0..).flat_map(|(batch, at)| (0..batch.num_rows() as u32).map(move |row| (at, row)));
        Self::new(id, group, RowSelection { rows: rows.collect(), sources: batches.into() })
    }

    pub fn len(&self) -> usize {
        self.rows.rows.len()
    }

    pub fn is_empty(&self) -> bool {
        self.rows.rows.is_empty()
    }

    /// The position after its last row.
    pub fn end(&self) -> u32 {
        self.first + self.len() as u32
    }

    pub fn leave_open(&mut self) -> UnfinishedFile {
        self.ends = false;
        UnfinishedFile { id: self.id, group: self.group.clone(), rows: self.end() }
    }

    /// Its rows, with all the table's columns.
    pub fn batches(&self, layout: &Layout) -> Result<Vec<RecordBatch>> {
        let mut batches = self.rows.batches()?;
        if !self.sequences.is_empty() {
            let (mut first, mut left) = (0, &self.sequences[..]);
            for batch in &mut batches {
                let (own, later) = left.split_at(left.partition_point(|(row, _)| *row < first + batch.num_rows()));
                *batch = layout.with_sequences(batch, own.iter().map(|(row, sequence)| (row - first, *sequence)))?;
                (first, left) = (first + batch.num_rows(), later);
            }
        }
        let Some((_, diff_column)) = layout.changelog.filter(|_| !self.diffs.is_empty()) else { return Ok(batches) };
        let mut diffs = self.diffs.iter().copied();
        let with_diffs = batches.into_iter().map(|batch| {
            let (schema, mut columns, rows) = batch.into_parts();
            columns[diff_column] = Arc::new(Int64Array::from_iter_values(diffs.by_ref().take(rows)));
            RecordBatch::try_new(schema, columns)
                .map_err(|cause| error!(Schema(cause), "`_diff` is not a long: {cause}"))
        });
        with_diffs.collect()
    }
}

/// Copies rows into batches, each of one file group.
pub(super) fn by_group(
    layout: &Layout,
    sources: Arc<[RecordBatch]>,
    rows: Vec<RowRef>,
    seed: u64,
) -> Result<Vec<(FileGroup, WireBatch)>> {
    let no_id = &mut || FileId::Found(0);
    let (mut placer, mut batches) = (RowPlacer::new(layout, sources, None, seed, usize::MAX, no_id), Vec::new());
    for row in rows {
        placer.place(row, 1)?;
    }
    for plan in placer.finish() {
        batches.extend(plan.rows.batches()?.into_iter().map(|batch| (plan.group.clone(), batch.into())));
    }
    Ok(batches)
}

/// Identifies a file group: the fingerprint of its partition, and its bucket.
type GroupKey = (Fingerprint, Option<u32>);

/// Finds the groups of one source's rows.
struct GroupFinder {
    partitions: Fingerprinter,
    buckets: Option<Box<dyn FnMut(usize) -> u32>>,
}

/// Fills files, one at a time for each group.
pub struct RowPlacer<'a> {
    layout: &'a Layout,
    sources: Arc<[RecordBatch]>,
    /// One for each source batch, made when it is first needed.
    groupers: Vec<Option<GroupFinder>>,
    seed: u64,
    open: HashMap<GroupKey, usize>,
    /// The group and file of the last row.
    last: Option<(GroupKey, usize)>,
    files: Vec<FilePlan>,
    rows_per_file: u32,
    new_id: &'a mut dyn FnMut() -> FileId,
}

impl<'a> RowPlacer<'a> {
    /// `open_file` becomes the first planned file, whether or not it gets rows.
    pub fn new(
        layout: &'a Layout,
        sources: Arc<[RecordBatch]>,
        open_file: Option<UnfinishedFile>,
        seed: u64,
        rows_per_file: usize,
        new_id: &'a mut dyn FnMut() -> FileId,
    ) -> Self {
        let groupers = sources.iter().map(|_| None).collect();
        let rows_per_file = rows_per_file.clamp(1, i32::MAX as usize) as u32;
        let files = open_file.map(|open_file| FilePlan::after(open_file, sources.clone())).into_iter().collect();
        Self { layout, sources, groupers, seed, open: HashMap::new(), last: None, files, rows_per_file, new_id }
    }

    #[inline]
    pub fn place(&mut self, row: RowRef, diff: i64) -> Result<(FileId, u32)> {
        let group = self.group(row);
        let at = match self.last {
            Some((last, at)) if last == group && self.files[at].end() < self.rows_per_file => at,
            _ => self.open(group, row)?,
        };
        let file = &mut self.files[at];
        file.rows.rows.push(row);
        if self.layout.changelog.is_some() {
            file.diffs.push(diff);
        }
        Ok((file.id, file.end() - 1))
    }

    /// Makes the row that was placed last be stored with this sequence.
    pub fn resequence_last(&mut self, sequence: i128) {
        if let Some((_, at)) = self.last {
            let file = &mut self.files[at];
            file.sequences.push((file.len() - 1, sequence));
        }
    }

    #[inline]
    fn group(&mut self, (source, row): RowRef) -> GroupKey {
        let (layout, batch) = (self.layout, &self.sources[source as usize]);
        if layout.partitions.is_empty() && layout.buckets.is_empty() {
            return GroupKey::default();
        }
        let GroupFinder { partitions, buckets } = self.groupers[source as usize].get_or_insert_with(|| GroupFinder {
            partitions: Fingerprinter::new(layout.partitions.iter().map(|at| batch.column(*at)), self.seed),
            buckets: layout.bucketer(batch).map(|bucketer| Box::new(bucketer) as _),
        });
        (partitions.row(row as usize), buckets.as_mut().map(|bucket| bucket(row as usize)))
    }

    /// The index of the group's file that is not full. A new file is started if there is none.
    fn open(&mut self, group: GroupKey, (source, row): RowRef) -> Result<usize> {
        let has_capacity = |at: &usize| self.files[*at].end() < self.rows_per_file;
        let at = match self.open.get(&group).copied().filter(has_capacity) {
            Some(at) => at,
            None => {
                let batch = &self.sources[source as usize];
                let values =
                    self.layout.partitions.iter().map(|column| partition::to_text(batch.column(*column), row as usize));
                let of = FileGroup { partition: values.collect::<Result<_>>()?, bucket: group.1, zoneless: None };
                let continues =
                    self.files.first().is_some_and(|file| file.is_empty() && file.group == of && has_capacity(&0));
                let at = if continues { 0 } else { self.files.len() };
                if !continues {
                    let rows = RowSelection { sources: self.sources.clone(), rows: Vec::new() };
                    self.files.push(FilePlan::new((self.new_id)(), of, rows));
                }
                self.open.insert(group, at);
                at
            }
        };
        self.last = Some((group, at));
        Ok(at)
    }

    pub fn finish(self) -> Vec<FilePlan> {
        self.files
    }
}
