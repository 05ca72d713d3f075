//! What a stream stores beside its `txn` actions: its definition, source offsets and tombstones.
//!
//! The state is a chain of files, each of which names its parent. A `txn` names the newest. A new file
//! takes in its parent while that is at most twice its size. So the chain is logarithmic in length,
//! and a commit writes what changed, times that logarithm.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::compute::{concat_batches, filter_record_batch};
use arrow::datatypes::{Int64Type, Schema, SchemaRef};
use bytes::Bytes;
use differential_deltalake_core::error::{Error, Result, bail, error};
use differential_deltalake_core::options::{Compression, WriteMode};
use differential_deltalake_core::row::layout::recast;
use differential_deltalake_core::row::schema;
use differential_deltalake_engine::restart::StreamDefinition;
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};

use crate::checksum;
use crate::data_files::open_file::OpenFile;
use crate::data_files::parquet_file::{PAGE_ROWS, ParquetFile};
use crate::log::actions::FORMAT;
use crate::store::Store;
use crate::table_metadata::TableMetadata;

/// Readers and other programs' vacuums pass over a folder whose name starts with an underscore.
pub const FOLDER: &str = "_ddlake";

/// Trino's vacuum passes over the log's folder alone, so side files that it could take have a spare copy here. The
/// name sorts before the commits, where a reader's listing begins.
const SPARE_FOLDER: &str = "_delta_log/.ddlake";

/// Whether Trino could checkpoint or vacuum the table. It writes only to object stores, and not beside deletion vectors.
pub fn is_open_to_trino(store: &Store, table_metadata: &TableMetadata) -> bool {
    !store.is_local && !table_metadata.supports("deletionVectors")
}

fn spare_path(path: &str) -> String {
    path.replacen(FOLDER, SPARE_FOLDER, 1)
}

/// The path of the side file that this is the spare copy of, or else the path itself.
pub fn original_path(path: &str) -> Cow<'_, str> {
    path.strip_prefix(SPARE_FOLDER).map_or(path.into(), |rest| format!("{FOLDER}{rest}").into())
}

/// Side files, with their spare copies if those are `wanted`.
pub fn with_spares(mut files: Vec<(String, Bytes)>, wanted: bool) -> Vec<(String, Bytes)> {
    if wanted {
        files.extend(files.clone().into_iter().map(|(path, bytes)| (spare_path(&path), bytes)));
    }
    files
}

/// Batches of tombstones are joined up to this many rows.
const JOINED_ROWS: usize = 4096;

/// A stream's folder. Any `app_id` gives a short and safe name.
pub fn folder(app_id: &str) -> String {
    let plain: String = app_id.chars().filter(char::is_ascii_alphanumeric).take(32).collect();
    format!("{FOLDER}/{plain}-{:016x}", xxhash_rust::xxh3::xxh3_64(app_id.as_bytes()))
}

#[derive(Serialize, Deserialize)]
struct SideFile {
    format: u32,
    /// Absent from format 1.
    crc32: Option<String>,
    app_id: String,
    #[serde(flatten)]
    definition: StreamDefinition,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    others_columns: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    overwrite: Option<String>,
    parent: Option<i64>,
    offsets: BTreeMap<String, String>,
    /// Whether a Parquet file of the same name holds tombstones.
    tombstones: bool,
}

impl SideFile {
    async fn read(store: &Store, path: &str) -> Result<Self> {
        let bytes = get(store, path).await?;
        let json: serde_json::Value = serde_json::from_slice(&bytes).map_err(|cause| damaged(path, &cause))?;
        if let Some(format) = json["format"].as_u64().filter(|format| *format > FORMAT.into()) {
            bail!(Table, "{path} has format {format}, and this library knows {FORMAT}; use a newer library");
        }
        let file = Self::deserialize(json).map_err(|cause| damaged(path, &cause))?;
        if (file.format != 1 || file.crc32.is_some()) && !checksum::is_sound_json(&bytes) {
            return Err(damaged(path, &"it does not match its checksum"));
        }
        Ok(file)
    }
}

#[derive(Clone, Default)]
struct Increment {
    id: i64,
    offsets: BTreeMap<String, String>,
    /// Their last column is when the key was deleted.
    tombstones: Vec<RecordBatch>,
    newest_tombstone: i64,
    /// Whether it has tombstones that are only in the store.
    unread: bool,
    /// Format 1 has no checksums and no spare copies, so the next link takes it in.
    is_of_format_1: bool,
}

impl Increment {
    fn size(&self, horizon: i64) -> usize {
        let live = if self.newest_tombstone < horizon { &[] } else { &self.tombstones[..] };
        self.offsets.len() + live.iter().map(RecordBatch::num_rows).sum::<usize>()
    }

    fn add_tombstones(&mut self, batches: &[RecordBatch], horizon: i64) -> Result<(), arrow::error::ArrowError> {
        for batch in batches {
            let times = batch.column(batch.num_columns() - 1).as_primitive::<Int64Type>();
            let live = filter_record_batch(batch, &BooleanArray::from_unary(times, |time| time >= horizon))?;
            self.newest_tombstone = times.values().iter().copied().fold(self.newest_tombstone, i64::max);
            match self.tombstones.last_mut() {
                _ if live.num_rows() == 0 => {}
                Some(last) if last.num_rows() + live.num_rows() <= JOINED_ROWS => {
                    *last = concat_batches(live.schema_ref(), [&*last, &live])?;
                }
                _ => self.tombstones.push(live),
            }
        }
        Ok(())
    }
}

/// A stream's state.
#[derive(Clone)]
pub struct StateManifest {
    app_id: String,
    pub definition: StreamDefinition,
    /// The fields that other programs have added to the table, and that the stream's input need not have.
    others_columns: BTreeSet<String>,
    /// The id of the overwrite that the stream is, or goes on from.
    pub overwrite: Option<String>,
    /// That overwrite's offsets, until a link holds them.
    inherited: BTreeMap<String, String>,
    /// Oldest first.
    increments: Vec<Increment>,
    /// The id that the stream's `txn` has. The next link's is higher.
    pub last_id: i64,
    /// Whether the next commit must store a link even if it has nothing to add.
    pub is_unsaved: bool,
}

/// A new link that is not committed yet.
pub struct Extension {
    increment: Increment,
    /// How many of the chain's links stay below it.
    kept: usize,
    /// How many of the others' columns it names. More may be noted before it is committed.
    columns: usize,
    pub files: Vec<(String, Bytes)>,
}

impl Extension {
    pub fn id(&self) -> i64 {
        self.increment.id
    }
}

impl StateManifest {
    pub fn new(app_id: &str, definition: StreamDefinition) -> Self {
        let (app_id, (others_columns, overwrite, inherited, increments)) = (app_id.into(), Default::default());
        Self { app_id, definition, others_columns, overwrite, inherited, increments, last_id: 0, is_unsaved: true }
    }

    /// A new state that goes on from another stream's overwrite.
    pub fn after(overwrite: Self, app_id: &str, definition: StreamDefinition) -> Self {
        Self { inherited: overwrite.offsets(), overwrite: overwrite.overwrite, ..Self::new(app_id, definition) }
    }

    /// Whether none of it is stored yet.
    pub fn is_new(&self) -> bool {
        self.increments.is_empty()
    }

    /// The mode and the overwrite of the state `id`, which costs less than to read it whole.
    pub async fn glance(store: &Store, app_id: &str, id: i64) -> Result<(WriteMode, Option<String>)> {
        let file = SideFile::read(store, &Self::path(app_id, id, "json")).await?;
        Ok((file.definition.write_mode, file.overwrite))
    }

    pub fn others_columns(&self) -> &BTreeSet<String> {
        &self.others_columns
    }

    /// Notes the fields that another program has added to a table of the columns `before`.
    pub fn note_columns(&mut self, before: &Schema, after: &Schema) {
        let before = BTreeSet::from_iter(schema::paths(before.fields()));
        for path in schema::paths(after.fields()).into_iter().filter(|path| !before.contains(path)) {
            self.is_unsaved |= self.others_columns.insert(path);
        }
    }

    pub fn path(app_id: &str, id: i64, extension: &str) -> String {
        format!("{}/{id:016x}.{extension}", folder(app_id))
    }

    /// Reads the chain that ends at `id`, without its tombstones.
    pub async fn read(store: &Store, app_id: &str, id: i64) -> Result<Self> {
        let (mut next, mut increments, mut newest) = (Some(id), Vec::<Increment>::new(), None);
        while let Some(id) = next {
            let path = Self::path(app_id, id, "json");
            let file = SideFile::read(store, &path).await?;
            if increments.iter().any(|increment| increment.id == id) {
                return Err(damaged(&path, &"it is its own ancestor"));
            }
            let (offsets, unread, is_of_format_1) = (file.offsets, file.tombstones, file.format == 1);
            increments.insert(0, Increment { id, offsets, unread, is_of_format_1, ..Increment::default() });
            newest.get_or_insert((file.definition, file.others_columns, file.overwrite));
            next = file.parent;
        }
        let (definition, others_columns, overwrite) = newest.expect("one file was read");
        Ok(Self {
            others_columns,
            overwrite,
            increments,
            last_id: id,
            is_unsaved: false,
            ..Self::new(app_id, definition)
        })
    }

    /// The `earlier` state of a stream whose state is now `current`, or an empty one if it had none.
    pub async fn read_earlier(store: &Store, app_id: &str, earlier: Option<i64>, current: i64) -> Result<Self> {
        let manifest = match earlier {
            Some(id) => Self::read(store, app_id, id).await?,
            None => Self::new(app_id, Self::read(store, app_id, current).await?.definition),
        };
        Ok(Self { last_id: current, ..manifest })
    }

    /// Reads the tombstones since `horizon`. A chain is extended only after this.
    pub async fn read_tombstones(&mut self, store: &Store, schema: &SchemaRef, horizon: i64) -> Result<()> {
        for increment in self.increments.iter_mut().filter(|increment| increment.unread) {
            let path = Self::path(&self.app_id, increment.id, "parquet");
            let batches =
                decode(store, &path).await?.iter().map(|batch| recast(batch, schema)).collect::<Result<Vec<_>>>();
            let batches = batches.map_err(|cause| damaged(&path, &cause))?;
            increment.add_tombstones(&batches, horizon).map_err(|cause| damaged(&path, &cause))?;
            increment.unread = false;
        }
        Ok(())
    }

    /// Makes sure that the tombstones of a chain that was just read can be read too.
    pub async fn check_tombstones(&self, store: &Store) -> Result<()> {
        for path in self.paths().filter(|path| path.ends_with(".parquet")) {
            decode(store, &path).await?;
        }
        Ok(())
    }

    pub fn offsets(&self) -> BTreeMap<String, String> {
        self.inherited
            .clone()
            .into_iter()
            .chain(self.increments.iter().flat_map(|increment| increment.offsets.clone()))
            .collect()
    }

    pub fn tombstones(&self) -> impl Iterator<Item = &RecordBatch> {
        self.increments.iter().flat_map(|increment| &increment.tombstones)
    }

    /// The files that add offsets and tombstones. Tombstones from before `horizon` may be dropped.
    pub fn extension(
        &self,
        offsets: BTreeMap<String, String>,
        tombstones: &[RecordBatch],
        horizon: i64,
    ) -> Result<Extension> {
        let refuse = |cause: &dyn std::fmt::Display| error!(Data, "tombstones cannot be stored: {cause}");
        let (id, offsets) = (id_after(self.last_id), self.inherited.clone().into_iter().chain(offsets).collect());
        let (mut increment, mut kept) = (Increment { id, offsets, ..Increment::default() }, self.increments.len());
        increment.add_tombstones(tombstones, horizon).map_err(|cause| refuse(&cause))?;
        while let Some(parent) = self.increments[..kept]
            .last()
            .filter(|parent| parent.is_of_format_1 || parent.size(horizon) <= 2 * increment.size(horizon))
        {
            let newer = std::mem::replace(&mut increment.offsets, parent.offsets.clone());
            increment.offsets.extend(newer);
            increment.add_tombstones(&parent.tombstones, horizon).map_err(|cause| refuse(&cause))?;
            kept -= 1;
        }
        let parent = self.increments[..kept].last().map(|parent| parent.id);
        let mut files = vec![self.describe(id, parent, &increment.offsets, !increment.tombstones.is_empty())];
        if let Some(first) = increment.tombstones.first() {
            let mut file = ParquetFile::new(first.schema(), Some(Compression::Snappy), PAGE_ROWS);
            let written = increment.tombstones.iter().try_for_each(|batch| file.write(batch.clone()));
            let (bytes, _) = written.and_then(|()| file.finish()).map_err(|cause| refuse(&cause))?;
            files.push((Self::path(&self.app_id, id, "parquet"), bytes));
        }
        Ok(Extension { increment, kept, columns: self.others_columns.len(), files })
    }

    fn describe(
        &self,
        id: i64,
        parent: Option<i64>,
        offsets: &BTreeMap<String, String>,
        tombstones: bool,
    ) -> (String, Bytes) {
        let (app_id, definition, offsets) = (self.app_id.clone(), self.definition.clone(), offsets.clone());
        let (crc32, others_columns) = (Some(checksum::BLANK.into()), self.others_columns.clone());
        let (format, overwrite) = (FORMAT, self.overwrite.clone());
        let file =
            SideFile { format, crc32, app_id, definition, others_columns, overwrite, parent, offsets, tombstones };
        let bytes = serde_json::to_vec(&file).expect("a side file has string keys");
        (Self::path(&self.app_id, id, "json"), checksum::seal_json(bytes))
    }

    /// Stores a copy of a chain that was just read, and gives its id. Vacuum goes by the age of a state's files, so
    /// an old state that comes back must not be the old files.
    pub async fn store_copy(&self, store: &Store) -> Result<i64> {
        let mut parent = None;
        for increment in self.increments.iter().chain(self.increments.is_empty().then_some(&Increment::default())) {
            let id = id_after(parent.unwrap_or(self.last_id));
            let mut files = vec![self.describe(id, parent.replace(id), &increment.offsets, increment.unread)];
            if increment.unread {
                let path = Self::path(&self.app_id, increment.id, "parquet");
                let tombstones = get(store, &path).await?;
                open(store, &path, tombstones.clone()).await?;
                files.push((Self::path(&self.app_id, id, "parquet"), tombstones));
            }
            for (path, bytes) in with_spares(files, !store.is_local) {
                store.put_fresh(&path, bytes).await?;
            }
        }
        Ok(parent.expect("one link was stored"))
    }

    /// The files of a chain that was just read.
    pub fn paths(&self) -> impl Iterator<Item = String> {
        let extensions = |increment: &Increment| ["json"].into_iter().chain(increment.unread.then_some("parquet"));
        self.increments.iter().flat_map(move |increment| {
            extensions(increment).map(|extension| Self::path(&self.app_id, increment.id, extension))
        })
    }

    /// Gives the tombstones the types that their keys have now.
    pub fn recast(&mut self, schema: &SchemaRef) -> Result<()> {
        let stale = self
            .increments
            .iter_mut()
            .filter(|increment| increment.tombstones.first().is_some_and(|old| old.schema_ref() != schema));
        stale
            .flat_map(|increment| &mut increment.tombstones)
            .try_for_each(|batch| recast(batch, schema).map(|new| *batch = new))
    }

    /// Takes in an extension that was committed.
    pub fn extend(&mut self, extension: Extension) {
        self.last_id = extension.id();
        self.inherited.clear();
        self.increments.truncate(extension.kept);
        self.increments.push(extension.increment);
        self.is_unsaved = extension.columns != self.others_columns.len();
    }
}

/// Ids rise, since Trino's checkpoints keep the highest version of a `txn` and not the latest. They rise by a random
/// step, so that writers which race choose different names. The steps shrink with the room that is left, since an id
/// of format 1 may be any number.
fn id_after(last: i64) -> i64 {
    let (last, random) = (last.max(0), uuid::Uuid::new_v4().as_u64_pair().1 as u32);
    last.wrapping_add(1 + i64::from(random) % (((i64::MAX - last) >> 32) + 1)) & i64::MAX
}

async fn get(store: &Store, path: &str) -> Result<Bytes> {
    match store.get(path).await? {
        Some(bytes) => Ok(bytes),
        None => store.get(&spare_path(path)).await?.ok_or_else(|| damaged(path, &"it is missing")),
    }
}

/// Opens a file of tombstones, and checks all of it.
async fn open(store: &Store, path: &str, bytes: Bytes) -> Result<OpenFile> {
    let open = async {
        let mut file = OpenFile::of_bytes(store, path, bytes).await?;
        file.check().await.map(|()| file)
    };
    open.await.map_err(|_| damaged(path, &"it is cut short, or does not match its checksum"))
}

async fn decode(store: &Store, path: &str) -> Result<Vec<RecordBatch>> {
    let (reader, decoding) = open(store, path, get(store, path).await?).await?.rows(false).await?;
    let (mut batches, mut all) = (reader.build().map_err(|cause| damaged(path, &cause))?, Vec::new());
    while let Some(batch) = batches.try_next().await.map_err(|cause| damaged(path, &cause))? {
        all.extend(decoding.finish(batch, false).map_err(|cause| damaged(path, &cause))?);
    }
    Ok(all)
}

fn damaged(path: &str, cause: &dyn std::fmt::Display) -> Error {
    error!(
        Table,
        "the stream's side file {path} cannot be used ({cause}); restore it from a copy, or use a new `app_id`, which \
         knows nothing of what was loaded"
    )
}
