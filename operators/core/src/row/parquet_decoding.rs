//! Decodes the Parquet files of tables and inputs in batches of bounded size, with legacy timestamps converted.
//!
//! A file's size says little about its decoded size, since a dictionary can repeat a long value in every row. Text that
//! may be that large is decoded as views, which copy nothing, and the batch is then split by their lengths.

use std::sync::Arc;

use arrow::array::{Array, AsArray, GenericListArray, OffsetSizeTrait, RecordBatch};
use arrow::datatypes::{DataType, FieldRef, Fields, Schema, TimeUnit};
use arrow::error::ArrowError;
use parquet::arrow::ARROW_SCHEMA_META_KEY;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::basic::{Encoding, Type};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};

use super::legacy_calendar::LegacyCalendar;

/// About how large a decoded batch is, unless one row is larger.
const BATCH_BYTES: u64 = 8 << 20;

/// A column chunk whose text may decode to more than this is read as views.
const LARGE_CHUNK: u64 = 64 << 20;

pub struct Decoding {
    /// How many rows to ask the reader for at a time.
    pub batch_rows: usize,
    has_views: bool,
    calendar: Option<LegacyCalendar>,
}

impl Decoding {
    /// Returns the file's metadata with the Arrow types to read it as, and its decoding in batches of at most
    /// `most_rows`.
    pub fn of(file: ArrowReaderMetadata, most_rows: usize) -> Result<(ArrowReaderMetadata, Self), ParquetError> {
        let (footer, leaves) = (file.metadata().clone(), file.parquet_schema().columns());
        let row_bytes = |group: &RowGroupMetaData| {
            let bytes = group.columns().iter().map(likely_bytes).fold(0, u64::saturating_add);
            bytes / (group.num_rows() as u64).max(1)
        };
        let widest = footer.row_groups().iter().map(row_bytes).max().unwrap_or(0).max(1);
        let has_views = footer.row_groups().iter().flat_map(RowGroupMetaData::columns).any(may_be_large);
        let decoding = Self {
            batch_rows: (BATCH_BYTES / widest).clamp(1, most_rows as u64) as usize,
            has_views,
            calendar: LegacyCalendar::of(footer.file_metadata()),
        };
        if !has_views && leaves.iter().all(|leaf| leaf.physical_type() != Type::INT96) {
            return Ok((file, decoding));
        }
        let mut entries = footer.file_metadata().key_value_metadata().into_iter().flatten();
        let zones_noted = entries.any(|entry| entry.key == ARROW_SCHEMA_META_KEY);
        let mut leaves = leaves.iter();
        let mut retype = |leaf: &DataType| match (leaves.next().map(|leaf| leaf.physical_type()), leaf) {
            // As nanoseconds, INT96 values would overflow outside the years 1677 to 2262, and 9999-12-31 is common.
            (Some(Type::INT96), DataType::Timestamp(_, zone)) if zones_noted => {
                DataType::Timestamp(TimeUnit::Microsecond, zone.clone())
            }
            (Some(Type::INT96), _) => super::schema::timestamp(),
            (Some(Type::BYTE_ARRAY), _) if has_views => as_view(leaf),
            _ => leaf.clone(),
        };
        let fields: Fields = file.schema().fields().iter().map(|field| with_leaves(field, &mut retype)).collect();
        let options = ArrowReaderOptions::new().with_schema(Arc::new(Schema::new(fields)));
        Ok((ArrowReaderMetadata::try_new(footer, options)?, decoding))
    }

    pub fn has_legacy_calendar(&self) -> bool {
        self.calendar.is_some()
    }

    /// Rebases a decoded batch's calendar, and splits it if it is too large. With `exact`, a value that depends on the
    /// reader's time zone is an error.
    pub fn finish(&self, batch: RecordBatch, exact: bool) -> Result<Vec<RecordBatch>, ArrowError> {
        let batch = match &self.calendar {
            Some(calendar) => calendar.convert(&batch, exact)?,
            None => batch,
        };
        let (mut done, mut left) = (Vec::new(), vec![batch]);
        while let Some(batch) = left.pop() {
            let bytes = || batch.columns().iter().map(|column| viewed_bytes(column)).sum::<u64>();
            match batch.num_rows() {
                rows @ 2.. if self.has_views && bytes() > 2 * BATCH_BYTES => {
                    left.extend([batch.slice(rows / 2, rows - rows / 2), batch.slice(0, rows / 2)]);
                }
                _ => done.push(batch),
            }
        }
        Ok(done)
    }
}

/// The decoded size of a chunk, as far as the footer tells.
fn likely_bytes(chunk: &ColumnChunkMetaData) -> u64 {
    let (width, text) = match chunk.column_type() {
        Type::BOOLEAN => (1, 0),
        Type::INT32 | Type::FLOAT => (4, 0),
        Type::INT64 | Type::INT96 | Type::DOUBLE => (8, 0),
        Type::FIXED_LEN_BYTE_ARRAY => (chunk.column_descr().type_length().max(16) as u64, 0),
        Type::BYTE_ARRAY => (4, chunk.unencoded_byte_array_data_bytes().unwrap_or(chunk.uncompressed_size())),
    };
    width.saturating_mul(chunk.num_values() as u64).saturating_add(text as u64)
}

fn may_be_large(chunk: &ColumnChunkMetaData) -> bool {
    use Encoding::{DELTA_BYTE_ARRAY, PLAIN_DICTIONARY, RLE_DICTIONARY};
    let repeats = chunk.encodings().any(|used| matches!(used, DELTA_BYTE_ARRAY | PLAIN_DICTIONARY | RLE_DICTIONARY));
    let at_most = chunk.uncompressed_size().saturating_mul(if repeats { chunk.num_values() } else { 1 });
    chunk.column_type() == Type::BYTE_ARRAY
        && chunk.unencoded_byte_array_data_bytes().unwrap_or(at_most) as u64 > LARGE_CHUNK
}

fn as_view(data_type: &DataType) -> DataType {
    match data_type {
        DataType::Utf8 | DataType::LargeUtf8 => DataType::Utf8View,
        DataType::Binary | DataType::LargeBinary => DataType::BinaryView,
        DataType::Dictionary(_, values) => as_view(values),
        other => other.clone(),
    }
}

/// `field` with the type that `retype` gives for each of its leaves in turn.
fn with_leaves(field: &FieldRef, retype: &mut dyn FnMut(&DataType) -> DataType) -> FieldRef {
    use DataType::*;
    let mut inner = |field: &FieldRef| with_leaves(field, retype);
    let data_type = match field.data_type() {
        Struct(fields) => Struct(fields.iter().map(inner).collect()),
        List(item) => List(inner(item)),
        LargeList(item) => LargeList(inner(item)),
        ListView(item) => ListView(inner(item)),
        LargeListView(item) => LargeListView(inner(item)),
        FixedSizeList(item, length) => FixedSizeList(inner(item), *length),
        Map(entries, sorted) => Map(inner(entries), *sorted),
        leaf => retype(leaf),
    };
    super::column_mapping::retyped(field, data_type)
}

/// The bytes that an array's views point at.
fn viewed_bytes(array: &dyn Array) -> u64 {
    fn of_list<O: OffsetSizeTrait>(list: &GenericListArray<O>) -> u64 {
        of_range(list.values(), list.offsets()[0].as_usize(), list.offsets()[list.len()].as_usize())
    }
    fn of_range(array: &dyn Array, start: usize, end: usize) -> u64 {
        viewed_bytes(&array.slice(start, end - start))
    }
    match array.data_type() {
        DataType::Utf8View => array.as_string_view().lengths().map(u64::from).sum(),
        DataType::BinaryView => array.as_binary_view().lengths().map(u64::from).sum(),
        DataType::Struct(_) => array.as_struct().columns().iter().map(|column| viewed_bytes(column)).sum(),
        DataType::List(_) => of_list(array.as_list::<i32>()),
        DataType::LargeList(_) => of_list(array.as_list::<i64>()),
        DataType::FixedSizeList(..) => viewed_bytes(array.as_fixed_size_list().values()),
        DataType::Map(..) => {
            let map = array.as_map();
            of_range(map.entries(), map.offsets()[0] as usize, map.offsets()[map.len()] as usize)
        }
        _ => 0,
    }
}
