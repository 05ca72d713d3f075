//! Rewrites the live rows of some files: in their existing order, in Z-order, or partitioned into buckets.

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, RecordBatch, UInt32Array};
use arrow::datatypes::{DataType, Field, Schema, UInt32Type};
use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_engine::compaction::job::{Owners, RewriteTask, Rewritten};
use differential_deltalake_engine::compaction::row_remap::RowRemap;
use differential_deltalake_engine::message::{Clustering, FileGroup, FileId, LiveFile};

use super::external_sort::{ExternalSorter, keys_of};
use super::zorder::ZOrderCurve;
use crate::data_files::encode::NewFile;
use crate::data_files::open_file;
use crate::data_files::read::{DataFileReader, ReadExtras, ReadRows, RowSelector};
use crate::store::Store;

/// The most Z-order cells, and so files, that one task plans. A cell that is then too large is split by size.
const MAX_CELLS: u64 = 4096;

pub struct Rewriter<'a> {
    pub store: &'a Store,
    /// Its options give the file size, the codec, the memory limit and the Z-order columns.
    pub layout: &'a Layout,
    pub owners: Option<Owners>,
    pub new_id: &'a mut dyn FnMut() -> FileId,
    /// Called with the number of rows as they are read, and again as they are written. An error stops the rewrite.
    pub on_rows: &'a dyn Fn(u64) -> Result<()>,
}

enum Arrangement {
    ZOrderCurve(ZOrderCurve),
    Buckets(u32),
}

impl Rewriter<'_> {
    /// The seed of the run's fingerprints.
    pub(crate) fn seed(&self) -> u64 {
        self.owners.map_or(0, |owners| owners.seed)
    }

    /// Rewrites a task's files. With `arrange`, rows that have no bucket yet are bucketed, and other rows are put in
    /// Z-order if the options or the table have columns for that.
    pub fn rewrite(&mut self, task: &RewriteTask, arrange: bool) -> Result<Rewritten> {
        let Self { store, layout, on_rows, .. } = *self;
        let (options, group) = (&layout.options, &task[0].file.group);
        let (rows, bytes) = task.iter().fold((0, 0), |sum, live| (sum.0 + live.live_rows(), sum.1 + live.live_bytes()));
        let arrangement = match &layout.table_spec.buckets {
            _ if !arrange || rows == 0 => None,
            Some(buckets) if group.bucket.is_none() => Some(Arrangement::Buckets(buckets.count)),
            _ if layout.zorder.is_empty() || matches!(task[0].file.clustering, Clustering::Others(_)) => None,
            _ => {
                let files = bytes.div_ceil(options.target_file_size).clamp(1, MAX_CELLS.min(rows)) as u32;
                Some(Arrangement::ZOrderCurve(ZOrderCurve::sample(store, layout, task, files)?))
            }
        };
        let remap = RowRemap::new(task, self.owners);
        let firsts: Vec<_> = (0..task.len()).map(|nth| remap.first_of(nth)).collect();
        let slack = if matches!(arrangement, Some(Arrangement::ZOrderCurve(_))) { 2 } else { 1 };
        let full_size = options.target_file_size.saturating_mul(slack);
        let full_rows =
            (u128::from(full_size) * u128::from(rows) / u128::from(bytes.max(1))).min(i32::MAX as u128) as u64;
        let rewritten = Rewritten { files: Vec::new(), remap };
        let has_cells =
            matches!(&arrangement, Some(Arrangement::ZOrderCurve(curve)) if curve.leaves > curve.leaves_per_file);
        let is_cell = has_cells || (task.len() == 1 && task[0].file.is_cell());
        let clustering = match (&arrangement, &task[..]) {
            (None, [only]) => only.file.clustering.clone(),
            // Spark leaves a file that we call clustered alone, so a small one stays open to it.
            (Some(_), _) if is_cell && !layout.clustering.is_empty() => Clustering::Ours,
            _ => Clustering::None,
        };
        let inputs = task.iter().filter(|_| arrange).map(|live| live.file.path.as_str()).collect();
        let mut output =
            RewriteOutput { rewriter: self, inputs, is_cell, rewritten, open: None, full_size, full_rows, left: rows };
        let files: Vec<_> = task.iter().map(|LiveFile { file, dead }| (file, RowSelector::Except(dead))).collect();
        let read = |deliver: &mut dyn FnMut(RecordBatch, Vec<u32>) -> Result<()>| {
            let extras = ReadExtras { exact: true, row_ids: true, ..ReadExtras::default() };
            DataFileReader { store, layout, columns: &layout.all() }.read_with(
                &files,
                &extras,
                &mut |ReadRows { nth, mut positions, batch }| {
                    on_rows(positions.len() as u64)?;
                    for position in &mut positions {
                        *position += firsts[nth];
                    }
                    deliver(batch, positions)
                },
            )
        };
        match arrangement {
            None => read(&mut |batch, from| output.write(group, 0, &batch, &from))?,
            Some(arrangement) => {
                let mut sorter = ExternalSorter::new(arrangement.keys(), rows, options.memory_share(1) / 8);
                read(&mut |batch, from| {
                    sorter.push(with_numbers(&batch, [from, arrangement.place(layout, &batch)?])?)
                })?;
                sorter.finish(&mut |batch| arrangement.write(&batch, group, &mut output))?;
            }
        }
        output.end_file()?;
        for file in output.rewritten.files.iter_mut() {
            file.clustering = clustering.clone();
        }
        Ok(output.rewritten)
    }
}

/// `batch` with two more columns: each row's position among the input rows, and its sort key.
fn with_numbers(batch: &RecordBatch, numbers: [Vec<u32>; 2]) -> Result<RecordBatch> {
    let fields = batch
        .schema_ref()
        .fields()
        .iter()
        .cloned()
        .chain([(); 2].map(|()| Field::new("", DataType::UInt32, false).into()));
    let columns =
        batch.columns().iter().cloned().chain(numbers.map(|numbers| Arc::new(UInt32Array::from(numbers)) as ArrayRef));
    RecordBatch::try_new(Arc::new(Schema::new(fields.collect::<Vec<_>>())), columns.collect())
        .map_err(|cause| error!(Table(cause), "rows cannot be ordered: {cause}"))
}

impl Arrangement {
    fn keys(&self) -> u32 {
        match self {
            Self::ZOrderCurve(curve) => curve.leaves,
            Self::Buckets(count) => *count,
        }
    }

    fn place(&self, layout: &Layout, batch: &RecordBatch) -> Result<Vec<u32>> {
        match self {
            Self::ZOrderCurve(curve) => curve
                .place(&layout.zorder.iter().map(|path| path.values(batch.column(path.column))).collect::<Vec<_>>()),
            Self::Buckets(_) => {
                Ok(layout.bucketer(batch).into_iter().flat_map(|bucket| (0..batch.num_rows()).map(bucket)).collect())
            }
        }
    }

    /// Writes sorted rows, starting a new file for each cell or bucket.
    fn write(&self, sorted: &RecordBatch, group: &FileGroup, output: &mut RewriteOutput) -> Result<()> {
        let (columns, mut first) = (sorted.num_columns() - 2, 0);
        let from = sorted.column(columns).as_primitive::<UInt32Type>().values();
        let rows = sorted.project(&(0..columns).collect::<Vec<_>>()).expect("the columns are there");
        let cell = |key: &u32| if let Self::ZOrderCurve(curve) = self { key / curve.leaves_per_file } else { *key };
        for run in keys_of(sorted).chunk_by(|a, b| cell(a) == cell(b)) {
            let bucket = if let Self::Buckets(_) = self { Some(run[0]) } else { group.bucket };
            let group = FileGroup { bucket, ..group.clone() };
            output.write(&group, cell(&run[0]), &rows.slice(first, run.len()), &from[first..][..run.len()])?;
            first += run.len();
        }
        Ok(())
    }
}

struct RewriteOutput<'a, 'b> {
    rewriter: &'a mut Rewriter<'b>,
    /// The paths of the files that a compaction reads.
    inputs: Vec<&'a str>,
    rewritten: Rewritten,
    /// The file being written, with its id and its cell.
    open: Option<(NewFile<&'b Layout>, FileId, u32)>,
    is_cell: bool,
    full_size: u64,
    /// How many input rows take `full_size` bytes. The encoder's own estimate is too high until it has compressed them.
    full_rows: u64,
    left: u64,
}

impl RewriteOutput<'_, '_> {
    fn write(&mut self, group: &FileGroup, cell: u32, batch: &RecordBatch, from: &[u32]) -> Result<()> {
        let (layout, step) = (self.rewriter.layout, (self.full_rows as usize / 8).max(64));
        for (from, first) in from.chunks(step).zip((0..).step_by(step)) {
            // A file is not ended if only a few rows remain, since they would make a small file.
            let is_full = |file: &NewFile<_>| {
                file.size() >= self.full_size && (self.full_rows..=2 * self.left).contains(&file.rows())
            };
            if self.open.as_ref().is_some_and(|(file, _, open)| *open != cell || is_full(file)) {
                self.end_file()?;
            }
            let (file, id, _) = self.open.get_or_insert_with(|| {
                (NewFile::rewritten(layout, group.clone(), self.is_cell), (self.rewriter.new_id)(), cell)
            });
            let batch = batch.slice(first, from.len());
            file.write(batch.columns())?;
            self.rewritten.remap.wrote(
                *id,
                layout,
                &batch.project(&layout.all()).expect("the columns are there"),
                from,
            );
            self.left -= from.len() as u64;
            (self.rewriter.on_rows)(from.len() as u64)?;
        }
        Ok(())
    }

    fn end_file(&mut self) -> Result<()> {
        let (Some((file, id, _)), store) = (self.open.take(), self.rewriter.store) else { return Ok(()) };
        let file = file.store(store, id)?;
        // A purge removes old files before it looks for uncommitted ones. So either it sees this file, or an input is gone.
        if let Some(input) = store.block(store.missing(self.inputs.iter().copied()))?.first() {
            store.block(store.delete(&file.path))?;
            return Err(open_file::missing(input));
        }
        self.rewritten.files.push(file);
        Ok(())
    }
}
