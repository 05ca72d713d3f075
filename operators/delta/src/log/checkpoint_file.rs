//! Writes a checkpoint, without the `remove` actions that protect no file.
//!
//! A checkpoint keeps a `remove` so that any program's vacuum retains the data file and the deletion-vector file that
//! it names. Each new vector of a file leaves a `remove`, so a sink produces millions. The latest `remove` of a file
//! protects it for longest, so only that one is kept.
//!
//! Spark's VACUUM fails on a `remove` with an inline vector, which format 1 could write. An inline vector has no file
//! to protect, so it is dropped from the action.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, StringArray, StructArray, new_null_array};
use arrow::compute::filter_record_batch;
use arrow::datatypes::{DataType, FieldRef, Fields, Int64Type, Schema};
use arrow::error::ArrowError;
use delta_kernel::DeltaResult;
use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::options::Compression;
use differential_deltalake_core::row::column_mapping::{relabel, retyped};
use differential_deltalake_core::row::schema::{list_of, map_fields, map_of};
use serde_json::json;
use xxhash_rust::xxh3::xxh3_128;

use super::snapshot::Snapshot;
use super::{FOLDER, LAST_CHECKPOINT, hinted_checkpoint};
use crate::data_files::parquet_file::{Pages, ParquetFile};
use crate::deletion_vectors::INLINE;
use crate::store::Store;

#[derive(Default)]
struct CheckpointBuilder {
    file: Option<ParquetFile>,
    drops_removes: bool,
    /// The hashes of the live files' names.
    live: HashSet<u128>,
    /// By the hash of a file's name, the time of the latest `remove` that was kept for it.
    protected: HashMap<u128, i64>,
    /// The `remove` actions that have an inline vector and protect a data file. Those of live files are dropped at the
    /// end.
    inline: Vec<RecordBatch>,
}

#[derive(Clone, Copy, PartialEq)]
enum RemoveFate {
    Kept,
    Inline,
    Dropped,
}

fn member<'a>(action: &'a ArrayRef, name: &str) -> Option<&'a ArrayRef> {
    action.as_struct_opt()?.column_by_name(name)
}

fn text<'a>(action: &'a ArrayRef, name: &str) -> Option<&'a StringArray> {
    member(action, name)?.as_string_opt()
}

fn hash(name: &str) -> u128 {
    xxh3_128(name.as_bytes())
}

/// `field` with the standard names for list elements and map entries. Spark's legacy Parquet layout uses other names.
fn with_standard_names(field: &FieldRef) -> FieldRef {
    let inner = |field: &FieldRef| with_standard_names(field).data_type().clone();
    let data_type = match field.data_type() {
        DataType::Struct(fields) => DataType::Struct(fields.iter().map(with_standard_names).collect()),
        DataType::List(item) => list_of(inner(item), item.is_nullable()),
        DataType::Map(entries, _) if let Some((key, value)) = map_fields(entries) => {
            map_of(inner(key), inner(value), value.is_nullable())
        }
        flat => flat.clone(),
    };
    retyped(field, data_type)
}

impl CheckpointBuilder {
    /// Decides which rows of `batch` to keep. `None` if the batch has no `remove` column of the expected form.
    fn fates(&mut self, batch: &RecordBatch) -> Option<Vec<RemoveFate>> {
        let remove = batch.column_by_name("remove")?;
        let (times, vector) =
            (member(remove, "deletionTimestamp")?.as_primitive_opt::<Int64Type>()?, member(remove, "deletionVector")?);
        let (paths, kinds, vectors) =
            (text(remove, "path")?, text(vector, "storageType")?, text(vector, "pathOrInlineDv")?);
        let fate = |row: usize| {
            if self.drops_removes && remove.is_valid(row) {
                return RemoveFate::Dropped;
            } else if remove.is_null(row) || times.is_null(row) {
                return RemoveFate::Kept;
            }
            let (time, is_inline) = (times.value(row), vector.is_valid(row) && kinds.value(row) == INLINE);
            let mut protects = |name: &str| {
                let until = self.protected.entry(hash(name)).or_insert(i64::MIN);
                std::mem::replace(until, time.max(*until)) < time
            };
            // Not `||`: the vector's file must be recorded even if the data file's is.
            let is_needed =
                protects(paths.value(row)) | (vector.is_valid(row) && !is_inline && protects(vectors.value(row)));
            if !is_needed {
                RemoveFate::Dropped
            } else if is_inline {
                RemoveFate::Inline
            } else {
                RemoveFate::Kept
            }
        };
        Some((0..batch.num_rows()).map(fate).collect())
    }

    fn take(&mut self, batch: RecordBatch) -> DeltaResult<()> {
        let fields: Fields = batch.schema_ref().fields().iter().map(with_standard_names).collect();
        let columns = batch.columns().iter().zip(&fields).map(|(column, field)| relabel(column, field.data_type()));
        let columns = columns.collect::<Result<_, _>>()?;
        let mut batch = RecordBatch::try_new(Arc::new(Schema::new(fields)), columns)?;
        if let Some(fates) = self.fates(&batch) {
            let with = |wanted| filter_record_batch(&batch, &fates.iter().map(|fate| *fate == wanted).collect());
            if fates.contains(&RemoveFate::Inline) {
                self.inline.push(with(RemoveFate::Inline)?);
            }
            batch = with(RemoveFate::Kept)?;
        }
        if let Some((adds, paths)) = batch.column_by_name("add").and_then(|adds| Some((adds, text(adds, "path")?))) {
            self.live.extend((0..adds.len()).filter(|row| adds.is_valid(*row)).map(|row| hash(paths.value(row))));
        }
        let new = || ParquetFile::new(batch.schema(), Some(Compression::Snappy), Pages::Large);
        Ok(self.file.get_or_insert_with(new).write(batch)?)
    }

    /// Clears the vectors in a batch of `remove` actions, and drops the actions that name live files.
    fn without_vectors(&self, batch: &RecordBatch) -> Result<RecordBatch, ArrowError> {
        let (schema, mut columns, rows) = batch.clone().into_parts();
        let remove = &mut columns[schema.index_of("remove")?];
        let paths = text(remove, "path").into_iter().flatten();
        let is_gone: BooleanArray = paths.map(|path| path.map(|path| !self.live.contains(&hash(path)))).collect();
        let (fields, mut members, nulls) = remove.as_struct().clone().into_parts();
        if let Some((at, vector)) = fields.find("deletionVector") {
            members[at] = new_null_array(vector.data_type(), rows);
        }
        *remove = Arc::new(StructArray::try_new(fields, members, nulls)?);
        filter_record_batch(&RecordBatch::try_new(schema, columns)?, &is_gone)
    }
}

/// Writes the checkpoint of a version, replacing any that it already has.
pub fn write(store: &Store, snapshot: &Snapshot) -> Result<()> {
    write_with(store, snapshot, false)
}

/// As [`write`], for a purge. A `remove` has its file's partition values, so none is kept.
pub fn write_without_removes(store: &Store, snapshot: &Snapshot) -> Result<()> {
    write_with(store, snapshot, true)
}

fn write_with(store: &Store, snapshot: &Snapshot, drops_removes: bool) -> Result<()> {
    snapshot.check()?;
    let take = |checkpoint: &mut CheckpointBuilder, batch| {
        checkpoint.drops_removes = drops_removes;
        checkpoint.take(batch)
    };
    let (version, mut checkpoint) = (snapshot.version(), snapshot.reconciled(take)?);
    let Some(mut file) = checkpoint.file.take() else { return Ok(()) };
    let inline = checkpoint.inline.iter().try_for_each(|batch| file.write(checkpoint.without_vectors(batch)?));
    let (actions, adds) = (file.rows, checkpoint.live.len());
    let (bytes, _) = inline
        .and_then(|()| file.finish())
        .map_err(|cause| error!(Table(cause), "a checkpoint cannot be encoded: {cause}"))?;
    let hint = json!({ "version": version, "size": actions, "sizeInBytes": bytes.len(), "numOfAddFiles": adds });
    store.block(async {
        let path = format!("{FOLDER}/{version:020}.checkpoint.parquet");
        store.put_whole(&path, bytes).await?;
        if hinted_checkpoint(store).await? <= Some(version) {
            store.put_whole(LAST_CHECKPOINT, hint.to_string().into()).await
        } else if store.log.exists(store, version).await? {
            Ok(())
        } else {
            // A purge has removed this version meanwhile.
            store.delete(&path).await
        }
    })
}
