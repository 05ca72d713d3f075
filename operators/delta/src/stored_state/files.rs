//! Writes, reads, merges and copies the Parquet files of a stream's state.

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use bytes::Bytes;
use differential_deltalake_core::error::{Error, Result, bail, error};
use differential_deltalake_core::row::wire::bytes_of;
use differential_deltalake_engine::message::{StateRun, StateUpdates};
use parquet::arrow::arrow_reader::{ArrowReaderOptions, ParquetRecordBatchReaderBuilder};

use super::{SortedBatches, StateFormat, StateFormats};
use crate::data_files::open_file::CheckedParquetFile;
use crate::data_files::parquet_file::{Pages, ParquetFile};
use crate::store::Store;
use crate::stream::side_files::{self, random_seed};

/// The folder of the state's files, inside the stream's.
pub const FOLDER: &str = "state";

/// The limits of a file. A worker restores a whole file, and a merge holds one of each of its runs.
const FILE_ROWS: usize = 1 << 16;
const FILE_BYTES: usize = 16 << 20;

const BATCH_ROWS: usize = 4096;

/// The paths of a run's files, in order.
pub fn paths(app_id: &str, run: &StateRun) -> impl Iterator<Item = String> + use<> {
    let (folder, id) = (side_files::folder(app_id), run.id);
    (0..run.files).map(move |nth| path(&folder, id, nth))
}

fn path(folder: &str, run: u64, nth: u32) -> String {
    format!("{folder}/{FOLDER}/{run:016x}-{nth}.parquet")
}

fn damaged(path: &str, cause: impl std::fmt::Display) -> Error {
    error!(
        Table,
        "the file {path} of the stored state cannot be used ({cause}); restore it from a copy, or start once with \
         `on_restart = reconcile` and the whole input"
    )
}

/// Where a stream's state is stored.
#[derive(Clone, Copy)]
pub struct StateFolder<'a> {
    pub store: &'a Store,
    pub app_id: &'a str,
    /// Whether each file gets a backup copy, as a side file does.
    pub has_backups: bool,
}

/// Divides one run's batches into files.
struct RunEncoder<'a> {
    folder: String,
    run: StateRun,
    /// The open file, and the size of its batches.
    file: Option<(ParquetFile, usize)>,
    deliver: &'a mut dyn FnMut(String, Bytes) -> Result<()>,
}

impl<'a> RunEncoder<'a> {
    fn new(
        app_id: &str,
        collection: &str,
        frontier: i64,
        deliver: &'a mut dyn FnMut(String, Bytes) -> Result<()>,
    ) -> Self {
        let run = StateRun { collection: collection.into(), id: random_seed(), files: 0, rows: 0, frontier };
        Self { folder: side_files::folder(app_id), run, file: None, deliver }
    }

    fn refuse(&self, cause: impl std::fmt::Display) -> Error {
        error!(Data, "the collection {:?} cannot be stored ({cause}); change its type", self.run.collection)
    }

    fn write(&mut self, batch: RecordBatch) -> Result<()> {
        let new = || (ParquetFile::new(batch.schema(), None, Pages::Large).with_packed_integers(true), 0);
        let (file, bytes) = self.file.get_or_insert_with(new);
        *bytes += bytes_of(&batch);
        self.run.rows += batch.num_rows() as u64;
        let is_full = file.rows + batch.num_rows() >= FILE_ROWS || *bytes >= FILE_BYTES;
        file.write(batch).map_err(|cause| self.refuse(cause))?;
        if is_full { self.end_file() } else { Ok(()) }
    }

    fn end_file(&mut self) -> Result<()> {
        let Some((file, _)) = self.file.take() else { return Ok(()) };
        let (bytes, _) = file.finish().map_err(|cause| self.refuse(cause))?;
        self.run.files += 1;
        (self.deliver)(path(&self.folder, self.run.id, self.run.files - 1), bytes)
    }

    fn finish(mut self) -> Result<Option<StateRun>> {
        self.end_file()?;
        Ok((self.run.files > 0).then_some(self.run))
    }
}

impl StateFolder<'_> {
    fn put(&self, path: String, bytes: Bytes) -> Result<()> {
        let files = side_files::with_backups(vec![(path, bytes)], self.has_backups);
        files.into_iter().try_for_each(|(path, bytes)| self.store.put_fresh_now(&path, bytes))
    }

    /// Encodes the sum of one collection's `updates` as a run, and gives each file to `deliver`.
    pub fn encode(
        &self,
        formats: &StateFormats,
        updates: &[StateUpdates],
        frontier: i64,
        deliver: &mut dyn FnMut(String, Bytes) -> Result<()>,
    ) -> Result<Option<StateRun>> {
        let Some(StateUpdates { collection, .. }) = updates.first() else { return Ok(None) };
        let mut encoder = RunEncoder::new(self.app_id, collection, frontier, deliver);
        let runs = updates.iter().map(|own| own.batches.iter().map(|batch| Ok(RecordBatch::clone(batch))));
        if updates.len() == 1 {
            runs.flatten().try_for_each(|batch| encoder.write(batch?))?;
        } else {
            let runs = runs.map(|run| Box::new(run) as SortedBatches).collect();
            format_of(formats, collection)?.merge(runs, &mut |batch| encoder.write(batch))?;
        }
        encoder.finish()
    }

    /// Stores the sum of one collection's `updates` as a run.
    pub fn store(&self, formats: &StateFormats, updates: &[StateUpdates], frontier: i64) -> Result<Option<StateRun>> {
        self.encode(formats, updates, frontier, &mut |path, bytes| self.put(path, bytes))
    }

    /// Stores the sum of some runs of one collection. It stops when `go_on` fails.
    pub fn merge(
        &self,
        formats: &StateFormats,
        runs: &[StateRun],
        go_on: &dyn Fn() -> Result<()>,
    ) -> Result<Option<StateRun>> {
        let Some(oldest) = runs.iter().min_by_key(|run| run.frontier) else { return Ok(None) };
        let format = format_of(formats, &oldest.collection)?;
        let batches = |run| {
            let of_file = |path: String| -> SortedBatches {
                self.read(&path, format.schema()).unwrap_or_else(|error| Box::new(std::iter::once(Err(error))))
            };
            Box::new(paths(self.app_id, run).flat_map(of_file)) as SortedBatches
        };
        let put = &mut |path, bytes| self.put(path, bytes);
        let mut encoder = RunEncoder::new(self.app_id, &oldest.collection, oldest.frontier, put);
        format.merge(runs.iter().map(batches).collect(), &mut |batch| go_on().and_then(|()| encoder.write(batch)))?;
        encoder.finish()
    }

    /// Fetches a file, and checks all of it.
    pub async fn fetch(&self, path: &str) -> Result<Bytes> {
        let bytes = side_files::get(self.store, path).await?.ok_or_else(|| damaged(path, "it is missing"))?;
        let check = async {
            let mut file = CheckedParquetFile::of_bytes(self.store, path, bytes.clone()).await?;
            file.check().await.map(|()| file.is_ours())
        };
        if !matches!(check.await, Ok(true)) {
            return Err(damaged(path, "it is cut short, or does not match its checksum"));
        }
        Ok(bytes)
    }

    /// Reads a file's updates, which have the columns of `schema`.
    pub fn read(&self, path: &str, schema: SchemaRef) -> Result<SortedBatches<'static>> {
        let (bytes, path) = (self.store.block(self.fetch(path))?, path.to_owned());
        let reader =
            ParquetRecordBatchReaderBuilder::try_new_with_options(bytes, ArrowReaderOptions::new().with_schema(schema));
        let reader = reader.and_then(|reader| reader.with_batch_size(BATCH_ROWS).build());
        let reader = reader.map_err(|cause| damaged(&path, cause))?;
        Ok(Box::new(reader.map(move |batch| batch.map_err(|cause| damaged(&path, cause)))))
    }

    /// Stores a run again under a new id.
    pub async fn copy(&self, run: &StateRun) -> Result<StateRun> {
        let copy = StateRun { id: random_seed(), ..run.clone() };
        for (from, to) in paths(self.app_id, run).zip(paths(self.app_id, &copy)) {
            for (path, bytes) in side_files::with_backups(vec![(to, self.fetch(&from).await?)], self.has_backups) {
                self.store.put_fresh(&path, bytes).await?;
            }
        }
        Ok(copy)
    }
}

fn format_of<'a>(formats: &'a StateFormats, collection: &str) -> Result<&'a dyn StateFormat> {
    match formats.get(collection) {
        Some(format) => Ok(&**format),
        None => bail!(Table, "the stream lists a run of the unknown collection {collection:?}; restore its side file"),
    }
}
