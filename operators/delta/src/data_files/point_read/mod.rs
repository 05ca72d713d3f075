//! Reads few rows of a data file by their positions. It fetches the pages that hold them, and decodes only their values.

mod page_values;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{ArrayRef, BinaryArray, BinaryBuilder, BooleanArray, PrimitiveArray, RecordBatch, StringArray};
use arrow::datatypes::*;
use bytes::Bytes;
use page_values::{ColumnFormat, Page, Width};
use parquet::arrow::async_reader::AsyncFileReader;
use parquet::basic::{Compression, Type};
use parquet::errors::{ParquetError, Result};
use parquet::file::metadata::ParquetMetaData;

use super::open_file::CheckedParquetFile;

/// A read of more than one row in this many is faster as a scan that skips the others.
const SPARSE: u64 = 32;

pub struct PointReader {
    file: CheckedParquetFile,
    schema: SchemaRef,
    /// For each column of `schema`, its index among the file's leaves.
    leaves: Vec<usize>,
    /// The row groups that are left, last first, each with the rows that are wanted of it.
    groups: Vec<(usize, Vec<usize>)>,
}

/// What is read of one column chunk.
struct ChunkPlan {
    format: ColumnFormat,
    has_dictionary: bool,
    /// For each data page, its first row, and its part of the row group's wanted rows.
    pages: Vec<(usize, Range<usize>)>,
}

impl PointReader {
    /// A reader of the columns with the indices `roots` in the file's `schema`. `None` unless the rows are few, and the
    /// file and the columns are of the kind that it knows.
    pub fn new(file: &CheckedParquetFile, schema: &Schema, roots: &[usize], ranges: &[Range<u32>]) -> Option<Self> {
        let (footer, count) = (&file.footer, ranges.iter().map(|range| range.len() as u64).sum::<u64>());
        let descriptor = footer.file_metadata().schema_descr();
        if !file.is_ours()
            || footer.offset_index().is_none()
            || count * SPARSE > footer.file_metadata().num_rows() as u64
        {
            return None;
        }
        let mut leaf_of = vec![0; schema.fields().len()];
        for leaf in 0..descriptor.num_columns() {
            leaf_of[descriptor.get_column_root_idx(leaf)] = leaf;
        }
        let (schema, leaves) = (schema.project(roots).ok()?, Vec::from_iter(roots.iter().map(|root| leaf_of[*root])));
        let (mut rows, mut end) = (ranges.iter().cloned().flatten().map(|row| row as usize).peekable(), 0);
        let groups = footer.row_groups().iter().enumerate().map(|(nth, group)| {
            let first = end;
            end += group.num_rows() as usize;
            (nth, std::iter::from_fn(|| rows.next_if(|row| *row < end)).map(|row| row - first).collect::<Vec<_>>())
        });
        let mut groups: Vec<_> = groups.filter(|(_, rows)| !rows.is_empty()).collect();
        groups.reverse();
        let no_values = BinaryBuilder::with_capacity(0, 0).finish();
        let is_known = !leaves.is_empty()
            && schema.fields().iter().all(|field| typed(no_values.clone(), field.data_type(), false).is_some())
            && groups.iter().all(|(group, _)| leaves.iter().all(|leaf| format(footer, *group, *leaf).is_some()));
        is_known.then(|| Self { file: file.clone(), schema: schema.into(), leaves, groups })
    }

    /// The wanted rows of the next row group that has any.
    pub async fn next(&mut self) -> Result<Option<RecordBatch>> {
        let Some((group, rows)) = self.groups.pop() else { return Ok(None) };
        let (footer, mut ranges) = (self.file.footer.clone(), Vec::new());
        let undecodable = || ParquetError::General("a page cannot be decoded".into());
        let plans = self.leaves.iter().map(|leaf| plan(&footer, (group, *leaf), &rows, &mut ranges));
        let plans = plans.collect::<Option<Vec<_>>>().ok_or_else(undecodable)?;
        let mut pages = self.file.get_byte_ranges(ranges).await?.into_iter();
        let columns = plans.iter().zip(&self.leaves).zip(self.schema.fields()).map(|((plan, leaf), field)| {
            let is_big_endian = footer.row_group(group).column(*leaf).column_type() == Type::FIXED_LEN_BYTE_ARRAY;
            typed(decode(plan, &rows, &mut pages)?, field.data_type(), is_big_endian)
        });
        let columns = columns.collect::<Option<_>>().ok_or_else(undecodable)?;
        Ok(Some(RecordBatch::try_new(self.schema.clone(), columns)?))
    }
}

fn format(footer: &ParquetMetaData, group: usize, leaf: usize) -> Option<ColumnFormat> {
    let chunk = footer.row_group(group).column(leaf);
    let width = match chunk.column_type() {
        Type::BOOLEAN => Width::Bit,
        Type::INT32 | Type::FLOAT => Width::Bytes(4),
        Type::INT64 | Type::DOUBLE => Width::Bytes(8),
        Type::FIXED_LEN_BYTE_ARRAY => Width::Bytes(chunk.column_descr().type_length().try_into().ok()?),
        Type::BYTE_ARRAY => Width::Variable,
        Type::INT96 => return None,
    };
    let is_snappy = chunk.compression() == Compression::SNAPPY;
    let format = ColumnFormat { width, is_nullable: chunk.column_descr().max_def_level() > 0, is_snappy };
    (is_snappy || chunk.compression() == Compression::UNCOMPRESSED).then_some(format)
}

/// Finds the pages of a column chunk that hold `rows`, and appends their byte ranges to `ranges`.
fn plan(
    footer: &ParquetMetaData,
    (group, leaf): (usize, usize),
    rows: &[usize],
    ranges: &mut Vec<Range<u64>>,
) -> Option<ChunkPlan> {
    let locations = footer.offset_index()?.get(group)?.get(leaf)?.page_locations();
    let dictionary = footer.row_group(group).column(leaf).byte_range().0..locations.first()?.offset as u64;
    let (has_dictionary, mut pages, mut done) = (!dictionary.is_empty(), Vec::new(), 0);
    ranges.extend(has_dictionary.then_some(dictionary));
    while let Some(row) = rows.get(done) {
        let next = locations.partition_point(|page| page.first_row_index as usize <= *row);
        let (page, end) =
            (&locations[next.checked_sub(1)?], locations.get(next).map(|page| page.first_row_index as usize));
        let count = rows[done..].iter().take_while(|row| end.is_none_or(|end| **row < end)).count();
        ranges.push(page.offset as u64..page.offset as u64 + page.compressed_page_size as u64);
        pages.push((page.first_row_index as usize, done..done + count));
        done += count;
    }
    Some(ChunkPlan { format: format(footer, group, leaf)?, has_dictionary, pages })
}

/// Takes a chunk's pages from `fetched`, and returns the bytes of each wanted value.
fn decode(plan: &ChunkPlan, rows: &[usize], fetched: &mut impl Iterator<Item = Bytes>) -> Option<BinaryArray> {
    let bytes = if plan.has_dictionary { fetched.next()? } else { Bytes::new() };
    let page = Page::open(&bytes, plan.format);
    let dictionary = page.as_ref().and_then(Page::as_dictionary);
    let mut values = BinaryBuilder::with_capacity(rows.len(), 8 * rows.len());
    for (first, own) in &plan.pages {
        let (bytes, own) = (fetched.next()?, rows[own.clone()].iter().map(|row| row - first));
        Page::open(&bytes, plan.format)?.read(own, dictionary.as_ref(), &mut |value| values.append_option(value))?;
    }
    Some(values.finish())
}

/// Gives the bytes of values their type. `None` for a type that is not flat, or that this library does not write.
fn typed(values: BinaryArray, data_type: &DataType, is_big_endian: bool) -> Option<ArrayRef> {
    fn array<T: ArrowPrimitiveType>(
        numbers: impl Iterator<Item = Option<i128>>,
        data_type: &DataType,
        convert: fn(i128) -> T::Native,
    ) -> ArrayRef {
        Arc::new(
            PrimitiveArray::<T>::from_iter(numbers.map(|number| number.map(convert))).with_data_type(data_type.clone()),
        )
    }
    let signed = |bytes: &[u8]| {
        let push = |number: Option<i128>, byte: &u8| {
            Some(number.map_or(i128::from(*byte as i8), |high| high << 8 | i128::from(*byte)))
        };
        if is_big_endian { bytes.iter().fold(None, push) } else { bytes.iter().rfold(None, push) }
    };
    let numbers = values.iter().map(|bytes| signed(bytes?));
    Some(match data_type {
        DataType::Binary => Arc::new(values),
        DataType::Utf8 => Arc::new(StringArray::try_from_binary(values).ok()?),
        DataType::Boolean => Arc::new(BooleanArray::from_iter(numbers.map(|bit| Some(bit? != 0)))),
        DataType::Int8 => array::<Int8Type>(numbers, data_type, |number| number as i8),
        DataType::Int16 => array::<Int16Type>(numbers, data_type, |number| number as i16),
        DataType::Int32 => array::<Int32Type>(numbers, data_type, |number| number as i32),
        DataType::Date32 => array::<Date32Type>(numbers, data_type, |number| number as i32),
        DataType::Int64 => array::<Int64Type>(numbers, data_type, |number| number as i64),
        DataType::Timestamp(TimeUnit::Microsecond, _) => {
            array::<TimestampMicrosecondType>(numbers, data_type, |number| number as i64)
        }
        DataType::Decimal128(..) => array::<Decimal128Type>(numbers, data_type, |number| number),
        DataType::Float32 => array::<Float32Type>(numbers, data_type, |bits| f32::from_bits(bits as u32)),
        DataType::Float64 => array::<Float64Type>(numbers, data_type, |bits| f64::from_bits(bits as u64)),
        _ => return None,
    })
}
