//! Collects one table's changes of an epoch. They are kept until the epoch ends, on disk if they are many, because a
//! truncate or an unchanged value refers to the changes before it.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::Arc;

use arrow::array::{RecordBatch, TimestampMicrosecondBuilder};
use arrow::datatypes::{Field, Schema, SchemaRef};
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{Error, Result, error};
use differential_deltalake_core::options::spell_option;
use differential_deltalake_core::row::layout::VALID_FROM;
use differential_deltalake_core::row::schema::{timestamp, type_name};
use serde::{Deserialize, Serialize};

use super::catalog::Table;
use super::values::ColumnBuilder;

const BATCH_ROWS: usize = 16_384;
const BATCH_BYTES: usize = 8 << 20;

/// An epoch's changes beyond this many bytes go to a temporary file.
pub const MEMORY_BYTES: usize = 64 << 20;

/// The columns of a table's batches. A history's also have the time of each change.
pub fn batch_schema(table: &Table, has_times: bool) -> SchemaRef {
    let time = has_times.then(|| Arc::new(Field::new(VALID_FROM, timestamp(), true)));
    Arc::new(Schema::new(table.arrow_schema().fields().iter().cloned().chain(time).collect::<Vec<_>>()))
}

/// Builds batches of one table's rows.
pub struct RowBuilder {
    name: String,
    schema: SchemaRef,
    columns: Vec<ColumnBuilder>,
    times: Option<TimestampMicrosecondBuilder>,
    diffs: Vec<i64>,
    pub bytes: usize,
}

impl RowBuilder {
    pub fn new(table: &Table, has_times: bool) -> Self {
        Self {
            name: table.full_name(),
            schema: batch_schema(table, has_times),
            columns: table
                .columns
                .iter()
                .map(|own| ColumnBuilder::new(&own.data_type(), table.keys().contains(&own.name)))
                .collect(),
            times: has_times.then(|| TimestampMicrosecondBuilder::new().with_data_type(timestamp())),
            diffs: Vec::new(),
            bytes: 0,
        }
    }

    pub fn rows(&self) -> usize {
        self.diffs.len()
    }

    pub fn width(&self) -> usize {
        self.columns.len()
    }

    #[inline]
    pub fn push(&mut self, column: usize, value: Option<&[u8]>) -> Result<()> {
        self.bytes += 8 + value.map_or(0, <[u8]>::len);
        self.columns[column].push(value).ok_or_else(|| self.unfit(column, value.unwrap_or_default()))
    }

    #[cold]
    fn unfit(&self, column: usize, value: &[u8]) -> Error {
        let (field, shown) = (self.schema.field(column), String::from_utf8_lossy(&value[..value.len().min(80)]));
        error!(
            Data,
            "{}: column `{}` has the value {shown:?}, which Delta's {} cannot hold exactly; store the column's text with {}",
            self.name,
            field.name(),
            type_name(field.data_type()),
            spell_option("source.postgres.as_text", &format!("{}.{}", self.name, field.name()))
        )
    }

    #[inline]
    pub fn end_row(&mut self, diff: i64, time: i64) {
        self.diffs.push(diff);
        if let Some(times) = &mut self.times {
            times.append_value(time);
        }
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.diffs.len() >= BATCH_ROWS || self.bytes >= BATCH_BYTES
    }

    pub fn finish(&mut self) -> Result<DiffBatch> {
        let times = self.times.as_mut().map(|own| Some(Arc::new(own.finish()) as _));
        let columns = self.columns.iter_mut().map(ColumnBuilder::finish).chain(times).collect::<Option<_>>();
        let batch = columns.and_then(|columns| RecordBatch::try_new(self.schema.clone(), columns).ok());
        let batch =
            batch.ok_or_else(|| error!(Data, "{}: a text is not valid in its encoding; correct it", self.name))?;
        self.bytes = 0;
        DiffBatch::new(batch, std::mem::take(&mut self.diffs))
    }
}

/// A value that an update left out as unchanged.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Gap {
    pub row: usize,
    pub column: usize,
    /// Whether the key changed, so that the row before this one deletes the key that has the value.
    pub is_moved: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Chunk {
    Rows(DiffBatch, Vec<Gap>),
    /// All rows were deleted at this time.
    Truncate(i64),
}

pub enum StoredChunk {
    InMemory(Chunk),
    /// A file, with the chunk's offset and length.
    OnDisk(Arc<File>, u64, usize),
}

fn no_room(cause: impl std::error::Error + Send + Sync + 'static) -> Error {
    error!(Storage(cause), "a large transaction cannot be kept in a temporary file ({cause}); check TMPDIR")
}

impl StoredChunk {
    pub fn load(&self) -> Result<Chunk> {
        match self {
            Self::InMemory(chunk) => Ok(chunk.clone()),
            Self::OnDisk(file, offset, length) => {
                let (mut file, mut bytes) = (&**file, vec![0; *length]);
                file.seek(SeekFrom::Start(*offset)).and_then(|_| file.read_exact(&mut bytes)).map_err(no_room)?;
                bincode::deserialize(&bytes).map_err(no_room)
            }
        }
    }
}

/// Decides where the chunks of an epoch are kept.
#[derive(Default)]
pub struct Spool {
    pub bytes: usize,
    file: Option<Arc<File>>,
}

impl Spool {
    pub fn store(&mut self, chunk: Chunk, bytes: usize) -> Result<StoredChunk> {
        self.bytes += bytes;
        if self.bytes <= MEMORY_BYTES {
            return Ok(StoredChunk::InMemory(chunk));
        }
        let file = self.file.take().map_or_else(|| tempfile::tempfile().map(Arc::new), Ok).map_err(no_room)?;
        let (mut end, bytes) = (&**self.file.insert(file.clone()), bincode::serialize(&chunk).map_err(no_room)?);
        let offset = end.stream_position().and_then(|offset| end.write_all(&bytes).map(|()| offset));
        Ok(StoredChunk::OnDisk(file, offset.map_err(no_room)?, bytes.len()))
    }
}

/// One table's changes in an epoch, in order.
#[derive(Default)]
pub struct TableChanges {
    pub chunks: Vec<StoredChunk>,
    pub has_gaps: bool,
    /// The time of the table's last change so far.
    pub time: i64,
}
