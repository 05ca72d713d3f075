//! Reads the rows of data files in the table's current schema, whatever schema they were written with.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch, RecordBatchOptions, new_null_array};
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_core::row::column_mapping::{ColumnMappingMode, relabel};
use differential_deltalake_core::row::conform::Conformer;
use differential_deltalake_core::row::layout::CHANGE_TYPE_COLUMN;
use differential_deltalake_core::row::parquet_decoding::Decoding;
use differential_deltalake_core::row::schema::position;
use differential_deltalake_core::row::table_layout::TableLayout;
use differential_deltalake_core::row::{partition, text_lengths};
use differential_deltalake_engine::message::{DataFile, UNCOUNTED};
use futures::TryStreamExt;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::RowSelection;
use parquet::arrow::async_reader::ParquetRecordBatchStream;
use roaring::RoaringBitmap;

use super::open_file::{CheckedParquetFile, RowReader, unreadable};
use super::point_read::PointReader;
use super::row_ids::{row_id_columns, row_id_fields};
use crate::store::{PARALLEL, Store};

/// Which rows of a file to read.
#[derive(Clone, Copy)]
pub enum RowSelector<'a> {
    All,
    Except(&'a RoaringBitmap),
    /// Only the pages that hold these rows are fetched.
    Only(&'a RoaringBitmap),
}

/// A batch of rows from the `nth` file of a read.
pub struct ReadRows {
    pub nth: usize,
    pub positions: Vec<u32>,
    /// Its columns are all nullable.
    pub batch: RecordBatch,
}

pub struct DataFileReader<'a> {
    pub store: &'a Store,
    pub layout: &'a TableLayout,
    /// The columns to read, as positions in the table's schema.
    pub columns: &'a [usize],
}

/// A file that is ready to be read.
struct OpenedFile {
    batches: FileBatches,
    decoding: Decoding,
    /// The positions of the rows that `batches` yields.
    ranges: Vec<Range<u32>>,
}

enum FileBatches {
    Scan(ParquetRecordBatchStream<CheckedParquetFile>),
    Points(PointReader),
}

impl FileBatches {
    async fn next(&mut self) -> parquet::errors::Result<Option<RecordBatch>> {
        match self {
            Self::Scan(stream) => stream.try_next().await,
            Self::Points(reader) => reader.next().await,
        }
    }
}

impl RowSelector<'_> {
    /// Appends the ranges of selected rows that lie in `group`.
    fn push_ranges(self, group: Range<u32>, ranges: &mut Vec<Range<u32>>) {
        let mut push = |range: Range<u32>| match ranges.last_mut() {
            _ if range.is_empty() => {}
            Some(last) if last.end == range.start => last.end = range.end,
            _ => ranges.push(range),
        };
        match self {
            Self::All => push(group),
            Self::Only(picked) => picked.range(group).for_each(|row| push(row..row + 1)),
            Self::Except(dead) => {
                let mut first = group.start;
                for row in dead.range(group.clone()).chain([group.end]) {
                    push(std::mem::replace(&mut first, row + 1)..row);
                }
            }
        }
    }
}

/// The positions of the selected rows that have yet to be delivered.
struct RemainingPositions {
    current: Range<u32>,
    later: std::vec::IntoIter<Range<u32>>,
}

impl RemainingPositions {
    fn take(&mut self, count: usize) -> Vec<u32> {
        let mut positions = Vec::with_capacity(count);
        loop {
            let end = self.current.start + self.current.len().min(count - positions.len()) as u32;
            positions.extend(std::mem::replace(&mut self.current.start, end)..end);
            match (positions.len() < count).then(|| self.later.next()).flatten() {
                Some(next) => self.current = next,
                None => return positions,
            }
        }
    }
}

/// Options that only some reads need.
#[derive(Default)]
pub struct ReadExtras<'a> {
    /// Whether the files are change files. The change type is then read as the last column.
    pub change_type: bool,
    /// Whether to read each row's id and commit version as the last two columns, if the table keeps them.
    pub row_ids: bool,
    /// Says of each of a file's row groups whether it can be skipped.
    pub skip: Option<Skip<'a>>,
    /// Whether the rows will be written again, in which case no value may depend on the reader's time zone.
    pub exact: bool,
    /// Whether to strip the padding from `char(n)` values.
    pub unpads: bool,
    /// Whether to verify the checksums of the parts that hold no rows too. A read with `exact` always does.
    pub checks_all: bool,
}

type Skip<'a> = &'a dyn Fn(&RowReader, &Decoding) -> Vec<bool>;

impl DataFileReader<'_> {
    /// Delivers the selected rows of `files` in order, until `deliver` fails.
    pub fn read(
        &self,
        files: &[(&DataFile, RowSelector)],
        deliver: &mut dyn FnMut(ReadRows) -> Result<()>,
    ) -> Result<()> {
        self.read_with(files, &ReadExtras::default(), deliver)
    }

    pub fn read_with(
        &self,
        files: &[(&DataFile, RowSelector)],
        extras: &ReadExtras,
        deliver: &mut dyn FnMut(ReadRows) -> Result<()>,
    ) -> Result<()> {
        let change_type = extras.change_type.then(|| Arc::new(Field::new(CHANGE_TYPE_COLUMN, DataType::Utf8, true)));
        let fields = self.columns.iter().map(|at| self.layout.updates.fields()[*at].clone()).chain(change_type);
        let hidden = self.hidden_fields(extras);
        let schema = Arc::new(Schema::new(fields.chain(hidden.clone()).collect::<Vec<_>>()));
        for (files, first) in files.chunks(PARALLEL).zip((0..).step_by(PARALLEL)) {
            let opened = files.iter().map(|(file, pick)| self.open(file, *pick, extras));
            let opened = self.store.block(futures::future::try_join_all(opened))?;
            for ((OpenedFile { mut batches, decoding, ranges }, (file, _)), nth) in
                opened.into_iter().zip(files).zip(first..)
            {
                let mut remaining = RemainingPositions { current: 0..0, later: ranges.into_iter() };
                while let Some(batch) = self.store.block(batches.next()).map_err(|e| unreadable(&file.path, e))? {
                    let batches = decoding.finish(batch, extras.exact).map_err(|cause| {
                        error!(
                            Table(cause),
                            "the data file {} cannot be rewritten ({cause}); have Spark's OPTIMIZE do so", file.path
                        )
                    })?;
                    for batch in batches {
                        let positions = remaining.take(batch.num_rows());
                        let ids = row_id_columns(&hidden, file, &batch, &positions);
                        let batch = self.conform(file, &batch, ids, &schema, extras).map_err(|cause| {
                            error!(Table(cause), "the data file {} does not suit the table: {cause}", file.path)
                        })?;
                        deliver(ReadRows { nth, positions, batch })?;
                    }
                }
            }
        }
        Ok(())
    }

    fn hidden_fields(&self, extras: &ReadExtras) -> Vec<FieldRef> {
        if extras.row_ids { row_id_fields(self.layout) } else { Vec::new() }
    }

    async fn open(&self, file: &DataFile, pick: RowSelector<'_>, extras: &ReadExtras<'_>) -> Result<OpenedFile> {
        let layout = self.layout;
        let mut opened = match pick {
            RowSelector::Only(_) => CheckedParquetFile::open_by_page(self.store, &file.path, file.size).await?,
            _ => CheckedParquetFile::open(self.store, &file.path, file.size).await?,
        };
        if extras.checks_all || extras.exact {
            opened.check_unread_parts().await?;
        }
        let (mut reader, decoding) = opened.clone().rows()?;
        let rows = reader.metadata().file_metadata().num_rows() as u64;
        let named = if let RowSelector::Except(named) | RowSelector::Only(named) = pick { named.max() } else { None };
        if ![rows, UNCOUNTED].contains(&file.rows)
            || rows >= u32::MAX.into()
            || named.is_some_and(|last| u64::from(last) >= rows)
        {
            bail!(Table, "{} holds {rows} rows, which the log contradicts; restore it from a copy", file.path);
        }
        let in_file = self.columns.iter().filter(|at| !layout.partitions.contains(at));
        let find = layout.table_spec.mapping.finder(reader.schema().fields());
        let roots: Vec<_> = in_file.filter_map(|at| find(&layout.physical[*at])).collect();
        drop(find);
        let change_type = position(reader.schema().fields(), CHANGE_TYPE_COLUMN).filter(|_| extras.change_type);
        let hidden = self.hidden_fields(extras);
        let hidden = hidden.iter().filter_map(|field| position(reader.schema().fields(), field.name()));
        let roots: Vec<_> = roots.into_iter().chain(change_type).chain(hidden).collect();
        let (skipped, mut ranges, mut end) =
            (extras.skip.map(|skip| skip(&reader, &decoding)).unwrap_or_default(), Vec::new(), 0u32);
        for (nth, group) in reader.metadata().row_groups().iter().enumerate() {
            let first = end;
            end = end.saturating_add(group.num_rows() as u32).min(rows as u32);
            if skipped.get(nth) != Some(&true) {
                pick.push_ranges(first..end, &mut ranges);
            }
        }
        if let Some(points) = PointReader::new(&opened, reader.schema(), &roots, &ranges) {
            return Ok(OpenedFile { batches: FileBatches::Points(points), decoding, ranges });
        }
        if ranges.first() != Some(&(0..rows as u32)) {
            let selected = ranges.iter().map(|range| range.start as usize..range.end as usize);
            reader = reader.with_row_selection(RowSelection::from_consecutive_ranges(selected, rows as usize));
        }
        let mask = ProjectionMask::roots(reader.parquet_schema(), roots);
        let batches = reader.with_projection(mask).build().map_err(|cause| unreadable(&file.path, cause))?;
        Ok(OpenedFile { batches: FileBatches::Scan(batches), decoding, ranges })
    }

    fn conform(
        &self,
        file: &DataFile,
        batch: &RecordBatch,
        row_ids: Vec<ArrayRef>,
        schema: &SchemaRef,
        extras: &ReadExtras,
    ) -> Result<RecordBatch> {
        let (layout, rows, mapping) = (self.layout, batch.num_rows(), self.layout.table_spec.mapping);
        let refuse = |cause: arrow::error::ArrowError| error!(Table(cause), "{cause}");
        let find = mapping.finder(batch.schema_ref().fields());
        let column = |at: &usize| -> Result<ArrayRef> {
            let (field, physical) = (layout.table.field(*at), &layout.physical[*at]);
            let array = match layout.partitions.iter().position(|partition| partition == at) {
                Some(nth) => partition::from_text(field, file.group.partition[nth].as_deref(), rows)?,
                None => match find(physical).map(|at| batch.column(at)) {
                    // A column that was added after the file was written is null.
                    None => new_null_array(field.data_type(), rows),
                    Some(array) if mapping == ColumnMappingMode::None => array.clone(),
                    Some(array) => {
                        relabel(array, &mapping.logical(array.data_type(), physical.data_type(), field.data_type()))
                            .map_err(refuse)?
                    }
                },
            };
            let array = Conformer { column: field.name(), truncate: true }.conform(&array, field.data_type())?;
            Ok(if extras.unpads && layout.is_char(*at) { text_lengths::unpadded(&array) } else { array })
        };
        let change_type = batch.column_by_name(CHANGE_TYPE_COLUMN).filter(|_| extras.change_type).cloned().map(Ok);
        let options = RecordBatchOptions::new().with_row_count(Some(rows));
        RecordBatch::try_new_with_options(
            schema.clone(),
            self.columns
                .iter()
                .map(column)
                .chain(change_type)
                .chain(row_ids.into_iter().map(Ok))
                .collect::<Result<_>>()?,
            &options,
        )
        .map_err(refuse)
    }
}
