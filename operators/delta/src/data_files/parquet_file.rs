//! Encodes one Parquet file in memory, batch by batch.

use std::collections::HashSet;

use arrow::array::{Array, AsArray, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::{DataType, Float32Type, Float64Type, SchemaRef};
use bytes::Bytes;
use differential_deltalake_core::options::Compression;
use differential_deltalake_core::row::fingerprint::Fingerprinter;
use differential_deltalake_core::row::legacy_calendar;
use differential_deltalake_core::row::wire::bytes_of;
use parquet::arrow::arrow_writer::{ArrowColumnWriter, ArrowRowGroupWriterFactory, ArrowWriterOptions, compute_leaves};
use parquet::arrow::{ArrowSchemaConverter, ArrowWriter};
use parquet::basic::{self};
use parquet::errors::Result;
use parquet::file::metadata::{KeyValue, ParquetMetaData};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;

use crate::checksum;

/// How many values of a column are sampled to decide on a dictionary.
const SAMPLE: usize = 512;

/// How many bytes of a column are sampled to decide on compression.
const SAMPLE_BYTES: usize = 8 << 10;

/// The limits of a row group. Readers divide a file among their threads by row group, and hold one in memory at a time.
const GROUP_ROWS: usize = 1 << 18;
const GROUP_BYTES: usize = 64 << 20;

/// How large a file's data pages are. A row that is read by its position costs a whole page of each column.
#[derive(Clone, Copy)]
pub enum Pages {
    /// For scans.
    Large,
    /// For a table whose deleted rows are read back, by its change feed or by a source that follows it.
    Small,
}

const LARGE_PAGE_ROWS: usize = 20_000;
const SMALL_PAGE_ROWS: usize = 4096;
const SMALL_PAGE_BYTES: usize = 4 << 10;

/// The rows of a row group whose small pages only the `parquet` crate can read. Its time grows with the square of the
/// pages that it fetches from one.
const SHORT_GROUP_ROWS: usize = 1 << 16;

pub struct ParquetFile {
    schema: SchemaRef,
    /// `None` means Snappy, except for columns that it hardly shrinks.
    compression: Option<Compression>,
    pages: Pages,
    /// The first rows, buffered until there are enough to choose the encodings from.
    sample: Vec<RecordBatch>,
    sample_bytes: usize,
    open: Option<OpenParquetWriter>,
    pub rows: usize,
    /// Whether integers that need no dictionary get the encoding DELTA_BINARY_PACKED. That is smaller than PLAIN with
    /// Snappy, and faster to write and read, but some old readers lack it.
    packs_integers: bool,
}

struct OpenParquetWriter {
    file: SerializedFileWriter<Vec<u8>>,
    factory: ArrowRowGroupWriterFactory,
    /// The leaf column writers of the current row group, each with whether it has seen a NaN.
    leaves: Vec<(ArrowColumnWriter, bool)>,
    rows: usize,
    group_rows: usize,
    /// The data pages in the finished row groups.
    data_pages: usize,
}

impl ParquetFile {
    pub fn new(schema: SchemaRef, compression: Option<Compression>, pages: Pages) -> Self {
        Self {
            schema,
            compression,
            pages,
            sample: Vec::new(),
            sample_bytes: 0,
            open: None,
            rows: 0,
            packs_integers: false,
        }
    }

    pub fn with_packed_integers(self, packs_integers: bool) -> Self {
        Self { packs_integers, ..self }
    }

    /// The approximate size of the file if it were finished now.
    pub fn size(&self) -> usize {
        self.open.as_ref().map_or(0, |open| open.file.bytes_written() + open.group_size())
    }

    pub fn write(&mut self, batch: RecordBatch) -> Result<()> {
        self.rows += batch.num_rows();
        if let Some(open) = &mut self.open {
            return open.write(&batch);
        }
        self.sample_bytes += bytes_of(&batch);
        self.sample.push(batch);
        if self.rows >= SAMPLE || self.sample_bytes > 1 << 20 {
            self.open = Some(self.begin(false)?);
        }
        Ok(())
    }

    /// A file `is_tiny` if it ends within its sample. Dictionaries would then cost more time than all else.
    fn begin(&mut self, is_tiny: bool) -> Result<OpenParquetWriter> {
        let sample = concat_batches(&self.schema, &std::mem::take(&mut self.sample))?;
        let properties = WriterProperties::builder()
            .set_compression(self.compression.unwrap_or_default().codec())
            .set_dictionary_enabled(!is_tiny)
            .set_created_by(checksum::CREATED_BY.into());
        let mut properties = match self.pages {
            Pages::Large => properties.set_data_page_row_count_limit(LARGE_PAGE_ROWS).set_write_batch_size(4096),
            // Statistics for so many pages would make the file noticeably larger.
            Pages::Small => properties
                .set_data_page_row_count_limit(SMALL_PAGE_ROWS)
                .set_data_page_size_limit(SMALL_PAGE_BYTES)
                .set_write_batch_size(128)
                .set_statistics_enabled(EnabledStatistics::Chunk),
        };
        let leaves = ArrowSchemaConverter::new().convert(&self.schema)?;
        for (at, leaf) in leaves.columns().iter().enumerate().filter(|_| !is_tiny) {
            let column = sample.column(leaves.get_column_root_idx(at));
            if all_distinct(column) {
                properties = properties.set_column_dictionary_enabled(leaf.path().clone(), false);
                let is_integer = matches!(leaf.physical_type(), basic::Type::INT32 | basic::Type::INT64);
                let is_packed = self.packs_integers && is_integer && self.compression.is_none();
                if is_packed {
                    properties =
                        properties.set_column_encoding(leaf.path().clone(), basic::Encoding::DELTA_BINARY_PACKED);
                }
                if is_packed || (self.compression.is_none() && is_incompressible(column)) {
                    properties =
                        properties.set_column_compression(leaf.path().clone(), basic::Compression::UNCOMPRESSED);
                }
            }
        }
        let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
        let writer =
            ArrowWriter::try_new_with_options(Vec::new(), self.schema.clone(), options.with_parquet_schema(leaves))?;
        let (file, factory) = writer.into_serialized_writer()?;
        let needs_crate =
            self.compression.is_some() || self.schema.fields().iter().any(|field| field.data_type().is_nested());
        let group_rows = if matches!(self.pages, Pages::Small) && needs_crate { SHORT_GROUP_ROWS } else { GROUP_ROWS };
        let mut open = OpenParquetWriter { file, factory, leaves: Vec::new(), rows: 0, group_rows, data_pages: 0 };
        open.write(&sample)?;
        Ok(open)
    }

    pub fn finish(mut self) -> Result<(Bytes, ParquetMetaData)> {
        let mut open = self.open.take().map_or_else(|| self.begin(true), Ok)?;
        open.end_group()?;
        let (key, version) = legacy_calendar::PROLEPTIC_MARK;
        open.file.append_key_value_metadata(KeyValue::new(key.into(), version.to_owned()));
        let chunks = open.file.flushed_row_groups().iter().map(|group| group.num_columns()).sum();
        open.file.append_key_value_metadata(checksum::blank_entry(chunks, open.data_pages));
        let footer = open.file.finish()?;
        let mut bytes = std::mem::take(open.file.inner_mut());
        checksum::seal_parquet(&mut bytes, &footer);
        Ok((bytes.into(), footer))
    }
}

impl OpenParquetWriter {
    fn group_size(&self) -> usize {
        self.leaves.iter().map(|(leaf, _)| leaf.get_estimated_total_bytes()).sum()
    }

    fn write(&mut self, batch: &RecordBatch) -> Result<()> {
        if batch.num_rows() == 0 {
            return Ok(());
        } else if self.leaves.is_empty() {
            let writers = self.factory.create_column_writers(self.file.flushed_row_groups().len())?;
            self.leaves = writers.into_iter().map(|writer| (writer, false)).collect();
        }
        let mut leaves = self.leaves.iter_mut();
        for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
            for (values, (leaf, _)) in compute_leaves(field, column)?.iter().zip(&mut leaves) {
                leaf.write(values)?;
            }
        }
        let mut flags = self.leaves.iter_mut().map(|(_, has_nan)| has_nan);
        for column in batch.columns() {
            mark_nan(column, &mut flags);
        }
        self.rows += batch.num_rows();
        if self.rows >= self.group_rows || self.group_size() >= GROUP_BYTES { self.end_group() } else { Ok(()) }
    }

    fn end_group(&mut self) -> Result<()> {
        if std::mem::take(&mut self.rows) == 0 {
            return Ok(());
        }
        let mut group = self.file.next_row_group()?;
        for (leaf, has_nan) in self.leaves.drain(..) {
            let mut chunk = leaf.close()?;
            self.data_pages += chunk.close_mut().offset_index.as_ref().map_or(0, |index| index.page_locations().len());
            // Drop the statistics: Parquet's bounds leave NaN out, but query engines order it above every number.
            if has_nan {
                let closed = chunk.close_mut();
                closed.metadata = closed.metadata.clone().into_builder().clear_statistics().build()?;
                closed.column_index = None;
            }
            chunk.append_to_row_group(&mut group)?;
        }
        group.close()?;
        Ok(())
    }
}

/// Sets the flag of each leaf of `array` that holds a NaN.
fn mark_nan<'a>(array: &dyn Array, flags: &mut impl Iterator<Item = &'a mut bool>) {
    let found = match array.data_type() {
        DataType::Struct(_) => {
            for child in array.as_struct().columns() {
                mark_nan(child, flags);
            }
            return;
        }
        DataType::List(_) => return mark_nan(array.as_list::<i32>().values(), flags),
        DataType::Map(..) => return mark_nan(array.as_map().entries(), flags),
        DataType::Float32 => array.as_primitive::<Float32Type>().values().iter().any(|value| value.is_nan()),
        DataType::Float64 => array.as_primitive::<Float64Type>().values().iter().any(|value| value.is_nan()),
        _ => false,
    };
    if let Some(flag) = flags.next() {
        *flag |= found;
    }
}

/// Whether nearly all sampled values of a flat column are distinct. A dictionary would then cost time and save nothing.
fn all_distinct(column: &arrow::array::ArrayRef) -> bool {
    let sample = column.len().min(SAMPLE);
    if column.data_type().is_nested() || sample == 0 {
        return false;
    }
    let mut values = Fingerprinter::new([column], 0);
    let distinct: HashSet<u64> = (0..sample).map(|nth| values.row(nth * column.len() / sample).0).collect();
    distinct.len() * 100 >= sample * 98
}

/// Whether Snappy saves less than an eighth on a sample of a string or binary column. On such values it takes longer
/// than all other encoding together.
fn is_incompressible(column: &dyn Array) -> bool {
    let (offsets, values) = match column.data_type() {
        DataType::Utf8 => (column.as_string::<i32>().offsets(), column.as_string::<i32>().values()),
        DataType::Binary => (column.as_binary::<i32>().offsets(), column.as_binary::<i32>().values()),
        _ => return false,
    };
    let values = &values[offsets[0] as usize..offsets[column.len()] as usize];
    let compressed = values.get(..SAMPLE_BYTES).and_then(|sample| snap::raw::Encoder::new().compress_vec(sample).ok());
    compressed.is_some_and(|compressed| compressed.len() * 8 > SAMPLE_BYTES * 7)
}
