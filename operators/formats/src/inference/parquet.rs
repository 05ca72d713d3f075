//! Schema inference for a Parquet file, which declares its own columns, and the opening of such a file.

use std::fs::File;

use arrow::datatypes::{Fields, Schema};
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::row::column_mapping::retyped;
use differential_deltalake_core::row::parquet_decoding::Decoding;
use differential_deltalake_core::row::schema::{self, ByName, contains, position};
use differential_deltalake_core::row::variant::{self, is_variant};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ParquetRecordBatchReaderBuilder};
use parquet::basic::LogicalType;
use parquet::errors::ParquetError;
use parquet::file::metadata::{FileMetaData, FooterTail};
use parquet::file::reader::{ChunkReader, Length};
use parquet::schema::types::Type;

use super::{InferredColumns, InferredFile, SchemaInferrer, check_limits};
use crate::parse_error::damaged;

const PARQUET_BATCH_ROWS: usize = 32_768;

fn read_footer(file: &File) -> Result<ArrowReaderMetadata, ParquetError> {
    let before = |end: u64, length: usize| match end.checked_sub(length as u64) {
        Some(start) => file.get_bytes(start, length),
        None => Err(ParquetError::EOF("it is shorter than its footer".into())),
    };
    let tail = FooterTail::try_from(&before(file.len(), 8)?[..])?;
    let footer =
        differential_deltalake_core::row::parquet_footer::decode(&before(file.len() - 8, tail.metadata_length())?)?;
    ArrowReaderMetadata::try_new(footer.into(), Default::default())
}

pub fn open_parquet(file: File) -> Result<(ParquetRecordBatchReaderBuilder<File>, Decoding)> {
    let footer = read_footer(&file).and_then(|footer| Decoding::of(footer, PARQUET_BATCH_ROWS));
    let (footer, decoding) = footer.map_err(damaged)?;
    Ok((
        ParquetRecordBatchReaderBuilder::new_with_metadata(file, footer).with_batch_size(decoding.batch_rows),
        decoding,
    ))
}

/// A file's columns with their variants marked. Arrow reads one as a plain struct.
fn with_variants(fields: &Fields, footer: &FileMetaData) -> Result<Fields> {
    fn is_annotated(node: &Type) -> bool {
        matches!(node.get_basic_info().logical_type_ref(), Some(LogicalType::Variant { .. }))
    }
    fn has_annotated(node: &Type) -> bool {
        is_annotated(node) || (node.is_group() && node.get_fields().iter().any(|inner| has_annotated(inner)))
    }
    // Spark 4.0 does not annotate the Parquet type, but stores its own schema in the footer.
    let mut entries = footer.key_value_metadata().into_iter().flatten();
    let noted = entries.find(|entry| entry.key == "org.apache.spark.sql.parquet.row.metadata");
    let noted = noted.and_then(|entry| schema::from_json(entry.value.as_ref()?).ok()).unwrap_or_else(Schema::empty);
    let noted = ByName::new(noted.fields());
    let marked = fields.iter().zip(footer.schema().get_fields()).map(|(field, node)| {
        let name = field.name();
        Ok(match noted.field(name).filter(|noted| contains(noted.data_type(), &is_variant)) {
            Some(noted) => retyped(field, noted.data_type().clone()),
            None if is_annotated(node) => retyped(field, variant::data_type()),
            None if has_annotated(node) => {
                bail!(Data, "column `{name}` has a variant inside it; save that as JSON text")
            }
            None => field.clone(),
        })
    });
    marked.collect()
}

impl SchemaInferrer<'_> {
    pub(super) fn parquet(&self, file: File) -> Result<InferredFile> {
        let (reader, _) = open_parquet(file)?;
        check_limits(reader.schema().fields())?;
        let fields = with_variants(reader.schema().fields(), reader.metadata().file_metadata())?;
        let mut inferred =
            InferredFile { has_rows: reader.metadata().file_metadata().num_rows() > 0, ..InferredFile::default() };
        if let Some((name, at)) = self.request.epoch_column.and_then(|name| Some((name, position(&fields, name)?))) {
            let (mask, mut row) = (ProjectionMask::roots(reader.parquet_schema(), [at]), 0);
            for batch in reader.with_projection(mask).build().map_err(damaged)? {
                for epoch in DiffBatch::take_epochs(&mut batch.map_err(damaged)?, name)? {
                    row += 1;
                    inferred.observe_epoch(epoch, format_args!("row {row}"))?;
                }
            }
        }
        Ok(InferredFile { columns: InferredColumns::Parquet(fields), ..inferred })
    }
}
