//! The state manifest: what a stream stores beside its `txn` actions, namely its definition, offsets and tombstones,
//! and the list of the runs that hold its dataflow's state.
//!
//! The manifest is a list of increments. Each is a side file that names its parent, and a `txn` names the newest.
//! A new increment merges its parent for as long as the parent is at most twice its size. So the list has logarithmic
//! length, and a commit's amortized cost is the size of its change times that logarithm.

use std::collections::{BTreeMap, BTreeSet};

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::compute::{concat_batches, filter_record_batch};
use arrow::datatypes::{Int64Type, Schema};
use bytes::Bytes;
use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_core::options::{Compression, WriteMode};
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_core::row::table_spec::TableSpec;
use differential_deltalake_core::row::{schema, tombstones};
use differential_deltalake_engine::restart::StreamDefinition;

use super::progress::removal_offset;
use super::side_files::{
    FingerprintRule, SideFile, damaged, decode_tombstones, folder, open_tombstones, read_bytes, with_backups,
};
use crate::checksum;
use crate::data_files::parquet_file::{Pages, ParquetFile};
use crate::log::actions::FORMAT;
use crate::store::Store;
use crate::stored_state::{self, StateFolder, StoredState};

/// Small batches of tombstones are concatenated, up to this many rows.
const JOINED_ROWS: usize = 4096;

/// The offsets and tombstones that one side file adds to those of its parent.
#[derive(Clone, Default)]
struct Increment {
    id: i64,
    offsets: BTreeMap<String, String>,
    /// The last column of each batch is the time at which the key was deleted.
    tombstones: Vec<RecordBatch>,
    newest_tombstone: i64,
    fingerprints: Option<FingerprintRule>,
    /// Whether it has tombstones in the store that have not been read.
    unread: bool,
    /// Whether the next increment merges it whatever its size. One of format 1 has no checksums and no backup copies,
    /// and its tombstones hold their keys.
    is_outdated: bool,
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

/// A stream's stored state, as a list of increments.
#[derive(Clone)]
pub struct StateManifest {
    app_id: String,
    pub definition: StreamDefinition,
    /// The fields that other programs have added to the table, and that the stream's input need not have.
    others_columns: BTreeSet<String>,
    /// All the table's fields as of the stream's last commit. Format 1 does not have them.
    pub columns: Option<BTreeSet<String>>,
    /// The id of the overwrite that this stream made, or whose offsets it inherited.
    pub overwrite: Option<String>,
    /// `None` if the dataflow stores no state.
    pub state: Option<StoredState>,
    /// That overwrite's offsets, until an increment stores them.
    inherited: BTreeMap<String, String>,
    /// The seed of its tombstones' fingerprints, if it has any.
    stored_seed: Option<u64>,
    /// How the run makes the fingerprints of new tombstones.
    rule: Option<FingerprintRule>,
    /// Oldest first.
    increments: Vec<Increment>,
    /// The id in the stream's `txn`. The next increment's id is higher.
    pub last_id: i64,
    /// Whether the next commit must store an increment even if it has no offsets or tombstones.
    pub is_unsaved: bool,
}

/// What a stream's newest side file says by itself. The fields mean the same as in [`StateManifest`].
pub struct StateHeader {
    pub write_mode: WriteMode,
    pub overwrite: Option<String>,
    pub has_state: bool,
}

/// A new increment that is not committed yet.
pub struct PendingIncrement {
    increment: Increment,
    /// How many of the manifest's increments remain as its ancestors. It has merged the others.
    kept: usize,
    /// How many of `others_columns` it stores. More may be added before it is committed.
    columns: usize,
    state: Option<StoredState>,
    pub files: Vec<(String, Bytes)>,
}

impl PendingIncrement {
    pub fn id(&self) -> i64 {
        self.increment.id
    }
}

impl StateManifest {
    pub fn new(app_id: &str, definition: StreamDefinition) -> Self {
        let (app_id, (others_columns, overwrite, inherited, increments)) = (app_id.into(), Default::default());
        Self {
            app_id,
            definition,
            others_columns,
            overwrite,
            inherited,
            increments,
            columns: None,
            state: None,
            stored_seed: None,
            rule: None,
            last_id: 0,
            is_unsaved: true,
        }
    }

    /// A new state that inherits the offsets of another stream's overwrite.
    pub fn after(overwrite: Self, app_id: &str, definition: StreamDefinition) -> Self {
        let inherited = overwrite.offsets();
        Self { inherited, overwrite: overwrite.overwrite, columns: overwrite.columns, ..Self::new(app_id, definition) }
    }

    /// Whether none of it is stored yet.
    pub fn is_new(&self) -> bool {
        self.increments.is_empty()
    }

    /// Reads only the newest side file of the state `id`, which is cheaper than reading all of it.
    pub async fn read_header(store: &Store, app_id: &str, id: i64) -> Result<StateHeader> {
        let SideFile { definition, overwrite, state, .. } =
            SideFile::read(store, &Self::path(app_id, id, "json")).await?;
        Ok(StateHeader { write_mode: definition.write_mode, overwrite, has_state: state.is_some() })
    }

    /// The paths of the files of the dataflow's state, as the side file `id` lists them.
    pub async fn read_state_paths(store: &Store, app_id: &str, id: i64) -> Result<Vec<String>> {
        let file = SideFile::read(store, &Self::path(app_id, id, "json")).await?;
        Ok(file.state.iter().flat_map(|state| &state.runs).flat_map(|run| stored_state::paths(app_id, run)).collect())
    }

    pub fn others_columns(&self) -> &BTreeSet<String> {
        &self.others_columns
    }

    /// Records the fields that another program added, given the paths that the table had `before`.
    pub fn note_columns(&mut self, before: &BTreeSet<String>, after: &Schema) {
        for path in schema::paths(after.fields()).into_iter().filter(|path| !before.contains(path)) {
            self.is_unsaved |= self.others_columns.insert(path);
        }
    }

    /// Records whether the table fills in a default or identity column for the stream.
    pub fn set_filled(&mut self, column: String, is_filled: bool) {
        self.is_unsaved |=
            if is_filled { self.others_columns.insert(column) } else { self.others_columns.remove(&column) };
    }

    pub fn set_columns(&mut self, table_spec: &TableSpec) -> Result<()> {
        let columns = Some(BTreeSet::from_iter(schema::paths(table_spec.columns()?.fields())));
        self.is_unsaved |= self.columns != columns;
        self.columns = columns;
        Ok(())
    }

    /// Records the fields with which the stream commits. Those that its input has had are no longer another program's.
    pub fn follow(&mut self, table_spec: &TableSpec) -> Result<()> {
        self.set_columns(table_spec)?;
        self.is_unsaved |= !self.others_columns.is_subset(&table_spec.others_columns);
        self.others_columns.retain(|path| table_spec.others_columns.contains(path));
        Ok(())
    }

    pub fn path(app_id: &str, id: i64, extension: &str) -> String {
        format!("{}/{id:016x}.{extension}", folder(app_id))
    }

    /// Reads the increment `id` and its ancestors, without their tombstones.
    pub async fn read(store: &Store, app_id: &str, id: i64) -> Result<Self> {
        Self::read_after(store, app_id, id, &[]).await
    }

    /// Reads the stream's later state `id`. Only the increments that this manifest lacks are fetched, and have their
    /// tombstones still unread.
    pub async fn later(&self, store: &Store, id: i64) -> Result<Self> {
        Self::read_after(store, &self.app_id, id, &self.increments).await
    }

    async fn read_after(store: &Store, app_id: &str, id: i64, known: &[Increment]) -> Result<Self> {
        let (mut next, mut increments, mut newest) = (Some(id), Vec::<Increment>::new(), None);
        while let Some(id) = next {
            if let Some(last) = known.iter().position(|own| own.id == id).filter(|_| newest.is_some()) {
                increments.splice(..0, known[..=last].iter().cloned());
                break;
            }
            let path = Self::path(app_id, id, "json");
            let file = SideFile::read(store, &path).await?;
            if increments.iter().any(|increment| increment.id == id) {
                return Err(damaged(&path, &"it is its own ancestor"));
            }
            let (offsets, unread, fingerprints) = (file.offsets, file.tombstones, file.fingerprints);
            let is_outdated = file.format == 1 || (unread && fingerprints.is_none());
            increments.insert(0, Increment { id, offsets, unread, fingerprints, is_outdated, ..Increment::default() });
            newest.get_or_insert((file.definition, file.columns, file.others_columns, file.overwrite, file.state));
            next = file.parent;
        }
        let (definition, columns, others_columns, overwrite, state) = newest.expect("one file was read");
        Ok(Self {
            stored_seed: increments.iter().find_map(|own| Some(own.fingerprints.as_ref()?.seed)),
            columns,
            others_columns,
            overwrite,
            state,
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

    /// The seed of the stream's fingerprints.
    pub fn seed(&self, table_id: &str) -> u64 {
        self.stored_seed.unwrap_or_else(|| first_seed(table_id, &self.app_id))
    }

    /// Whether it has tombstones of format 1, which hold their keys.
    pub fn holds_keys(&self) -> bool {
        let has_tombstones = |own: &Increment| own.unread || !own.tombstones.is_empty();
        self.increments.iter().any(|own| has_tombstones(own) && own.fingerprints.is_none())
    }

    /// Takes over the state `id` that a delete has stored beside this stream's sink, and returns the tombstones that are new.
    pub async fn adopt(&mut self, store: &Store, layout: &Layout, id: i64, horizon: i64) -> Result<Vec<RecordBatch>> {
        let (mut later, seed) = (self.later(store, id).await?, self.rule.as_ref().map_or(0, |rule| rule.seed));
        if later.stored_seed.is_some_and(|own| own != seed) {
            let error = error!(Conflict, "a delete has left tombstones that this run cannot match; start again");
            return Err(error.retryable(true));
        }
        let first_new = later.increments.partition_point(|own| self.increments.iter().any(|known| known.id == own.id));
        later.read_tombstones(store, layout, seed, horizon).await?;
        self.last_id = id;
        // A run that starts its stream anew owes nothing to the stored state.
        if self.is_new() {
            return Ok(Vec::new());
        }
        self.increments = later.increments;
        Ok(self.increments[first_new..].iter().flat_map(|own| own.tombstones.clone()).collect())
    }

    /// Reads the tombstones since `horizon`, and fails if they do not suit the keys of `layout`. Those of format 1 get
    /// their fingerprints with `seed`, which must be the stream's. Call it before adding an increment.
    pub async fn read_tombstones(&mut self, store: &Store, layout: &Layout, seed: u64, horizon: i64) -> Result<()> {
        let forms = tombstones::forms(layout);
        for increment in self.increments.iter_mut().filter(|increment| increment.unread) {
            let path = Self::path(&self.app_id, increment.id, "parquet");
            let mut batches = decode_tombstones(store, &path).await?;
            if increment.fingerprints.is_none() {
                for batch in &mut batches {
                    *batch = tombstones::of_format_1(batch, layout, seed).map_err(|cause| damaged(&path, &cause))?;
                }
            } else if batches.iter().any(|batch| *batch.schema_ref().fields() != *tombstones::schema().fields()) {
                return Err(damaged(&path, &"it does not have the columns of tombstones"));
            }
            increment.add_tombstones(&batches, horizon).map_err(|cause| damaged(&path, &cause))?;
            increment.unread = false;
            let mut stored = increment.fingerprints.iter().flat_map(|rule| &rule.forms);
            let changed = stored.find_map(|(path, was)| Some((path, was, forms.get(path).filter(|is| *is != was)?)));
            if let Some((path, was, is)) = changed.filter(|_| !increment.tombstones.is_empty()) {
                bail!(
                    Schema,
                    "`{path}` was {was} when keys were deleted, and as {is} it would not match their tombstones; wait until \
                     those expire, or give this run `tombstone_retention = 0s` to forget them"
                );
            }
            increment.is_outdated |= changed.is_some();
            self.is_unsaved |= increment.is_outdated;
        }
        Ok(())
    }

    /// Checks that the tombstones of a manifest that was just read can be decoded.
    pub async fn check_tombstones(&self, store: &Store) -> Result<()> {
        for path in self.paths().filter(|path| path.ends_with(".parquet")) {
            decode_tombstones(store, &path).await?;
        }
        Ok(())
    }

    /// Checks the files of the dataflow's state against their checksums.
    pub async fn check_state(&self, store: &Store) -> Result<()> {
        for path in self.state_paths() {
            StateFolder { store, app_id: &self.app_id, has_backups: false }.fetch(&path).await?;
        }
        Ok(())
    }

    pub fn state_paths(&self) -> impl Iterator<Item = String> {
        self.state.iter().flat_map(|state| &state.runs).flat_map(|run| stored_state::paths(&self.app_id, run))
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

    /// Encodes an increment that adds offsets and tombstones, and sets the state. Tombstones from before `horizon` may be
    /// dropped.
    pub fn next_increment(
        &self,
        offsets: BTreeMap<String, String>,
        tombstones: &[RecordBatch],
        state: Option<StoredState>,
        horizon: i64,
    ) -> Result<PendingIncrement> {
        let refuse = |cause: &dyn std::fmt::Display| error!(Data, "tombstones cannot be stored: {cause}");
        let (id, offsets) = (id_after(self.last_id), self.inherited.clone().into_iter().chain(offsets).collect());
        let (mut increment, mut kept) = (Increment { id, offsets, ..Increment::default() }, self.increments.len());
        increment.add_tombstones(tombstones, horizon).map_err(|cause| refuse(&cause))?;
        let outdated = self.increments.iter().position(|own| own.is_outdated).unwrap_or(kept);
        while let Some(parent) = self.increments[..kept]
            .last()
            .filter(|parent| kept > outdated || parent.size(horizon) <= 2 * increment.size(horizon))
        {
            let newer = std::mem::replace(&mut increment.offsets, parent.offsets.clone());
            increment.offsets.extend(newer);
            increment.add_tombstones(&parent.tombstones, horizon).map_err(|cause| refuse(&cause))?;
            kept -= 1;
        }
        let parent = self.increments[..kept].last().map(|parent| parent.id);
        if parent.is_none() {
            let removal = removal_offset();
            increment.offsets.retain(|_, offset| *offset != removal);
        }
        increment.fingerprints = self.rule.clone().filter(|_| !increment.tombstones.is_empty());
        let mut files = vec![self.encode_side_file(id, parent, &increment, state.clone())];
        if let Some(first) = increment.tombstones.first() {
            let mut file = ParquetFile::new(first.schema(), Some(Compression::Snappy), Pages::Large);
            let written = increment.tombstones.iter().try_for_each(|batch| file.write(batch.clone()));
            let (bytes, _) = written.and_then(|()| file.finish()).map_err(|cause| refuse(&cause))?;
            files.push((Self::path(&self.app_id, id, "parquet"), bytes));
        }
        Ok(PendingIncrement { increment, kept, columns: self.others_columns.len(), state, files })
    }

    fn encode_side_file(
        &self,
        id: i64,
        parent: Option<i64>,
        increment: &Increment,
        state: Option<StoredState>,
    ) -> (String, Bytes) {
        let (tombstones, fingerprints) =
            (increment.unread || !increment.tombstones.is_empty(), increment.fingerprints.clone());
        let (app_id, definition, offsets) = (self.app_id.clone(), self.definition.clone(), increment.offsets.clone());
        let (crc32, others_columns) = (Some(checksum::BLANK.into()), self.others_columns.clone());
        let (format, overwrite) = (FORMAT, self.overwrite.clone());
        let file = SideFile {
            format,
            crc32,
            app_id,
            definition,
            columns: self.columns.clone(),
            others_columns,
            overwrite,
            state,
            parent,
            offsets,
            tombstones,
            fingerprints,
        };
        let bytes = serde_json::to_vec(&file).expect("a side file has string keys");
        (Self::path(&self.app_id, id, "json"), checksum::seal_json(bytes))
    }

    /// Stores a copy of a manifest that was just read, and returns its id. Vacuum goes by the age of a state's files,
    /// so a restored state must not reuse the old files.
    pub async fn store_copy(&self, store: &Store) -> Result<i64> {
        let (mut parent, mut state) = (None, self.state.clone());
        for run in state.iter_mut().flat_map(|state| &mut state.runs) {
            *run = StateFolder { store, app_id: &self.app_id, has_backups: !store.is_local }.copy(run).await?;
        }
        for increment in self.increments.iter().chain(self.increments.is_empty().then_some(&Increment::default())) {
            let id = id_after(parent.unwrap_or(self.last_id));
            let mut files = vec![self.encode_side_file(id, parent.replace(id), increment, state.clone())];
            if increment.unread {
                let path = Self::path(&self.app_id, increment.id, "parquet");
                let tombstones = read_bytes(store, &path).await?;
                open_tombstones(store, &path, tombstones.clone()).await?;
                files.push((Self::path(&self.app_id, id, "parquet"), tombstones));
            }
            for (path, bytes) in with_backups(files, !store.is_local) {
                store.put_fresh(&path, bytes).await?;
            }
        }
        Ok(parent.expect("one link was stored"))
    }

    /// The files of a manifest that was just read.
    pub fn paths(&self) -> impl Iterator<Item = String> {
        let extensions = |increment: &Increment| ["json"].into_iter().chain(increment.unread.then_some("parquet"));
        self.increments.iter().flat_map(move |increment| {
            extensions(increment).map(|extension| Self::path(&self.app_id, increment.id, extension))
        })
    }

    /// Says how the fingerprints of new tombstones are made. The seed must be that of any stored ones.
    pub fn set_fingerprints(&mut self, seed: u64, layout: &Layout) {
        self.rule = Some(FingerprintRule { seed, forms: tombstones::forms(layout) });
    }

    /// Applies an increment once it is committed.
    pub fn extend(&mut self, pending: PendingIncrement) {
        self.last_id = pending.id();
        self.inherited.clear();
        self.state = pending.state;
        self.increments.truncate(pending.kept);
        self.increments.push(pending.increment);
        self.is_unsaved = pending.columns != self.others_columns.len();
    }
}

/// The next id. Ids increase, because Trino's checkpoints keep the highest version of a `txn` rather than the latest.
/// The step is random, so that racing writers choose different names. It shrinks with the remaining range, because an
/// id of format 1 may be any number.
fn id_after(last: i64) -> i64 {
    let (last, random) = (last.max(0), uuid::Uuid::new_v4().as_u64_pair().1 as u32);
    last.wrapping_add(1 + i64::from(random) % (((i64::MAX - last) >> 32) + 1)) & i64::MAX
}

/// The seed of a stream that has stored none. It is as random as the table's id, and a delete can work it out beside a sink.
pub fn first_seed(table_id: &str, app_id: &str) -> u64 {
    xxhash_rust::xxh3::xxh3_64(format!("{table_id}/{app_id}").as_bytes())
}

pub fn random_seed() -> u64 {
    // A few bits of each half are fixed.
    let (first, second) = uuid::Uuid::new_v4().as_u64_pair();
    first ^ second
}
