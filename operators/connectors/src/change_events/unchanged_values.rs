//! Fills in the values that change events leave out because they did not change.
//!
//! The sink writes whole rows, so the old value is fetched here: from an earlier event of the file, or else from the
//! table. Only the keys that need it are remembered. The stored index finds their rows, and only those pages are read.
//!
//! A key change may arrive as a delete and a create with one position in the database's log, in either order. The
//! create then takes the values of the deleted row. If the delete came in the previous file, that file is replayed on
//! the table version before it, to recover the values.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, RecordBatch, UInt32Array};
use arrow::compute::{interleave, take};
use arrow::datatypes::Schema;
use differential_deltalake_core::diff_batch::SNAPSHOT_DIFF;
use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::options::SinkConfig;
use differential_deltalake_core::row::conform::Conformer;
use differential_deltalake_core::row::fingerprint::{Fingerprint, Fingerprinter};
use differential_deltalake_core::row::layout::{Layout, VALID_FROM, VALID_TO, recast, sequence_at};
use differential_deltalake_core::row::schema::position;
use differential_deltalake_core::row::table_layout::{find, find_all};
use differential_deltalake_core::row::tombstones;
use differential_deltalake_delta::data_files::read::{DataFileReader, RowSelector};
use differential_deltalake_delta::history::{EpochVersion, History};
use differential_deltalake_delta::log::snapshot::Snapshot;
use differential_deltalake_delta::row_finder::{CURRENT, RowFinder};
use differential_deltalake_delta::runtime;
use differential_deltalake_delta::source::fetch::live_files;
use differential_deltalake_delta::store::Store;
use differential_deltalake_delta::stored_index::IndexFolder;
use differential_deltalake_delta::stream::progress::StreamCounter;
use differential_deltalake_delta::stream::side_files::{StateManifest, first_seed};
use differential_deltalake_engine::message::FoundRow;
use differential_deltalake_formats::{FileRows, InputReader, ParseError};
use roaring::RoaringBitmap;

use crate::files::input_file::FileRange;
use crate::files::plan::PlannedFile;

/// A key's state after its latest upsert or delete.
#[derive(Clone, Default)]
struct KeyState {
    sequence: Option<i128>,
    /// One value for each column that needs filling. `None` if the key has no row.
    values: Option<Vec<ArrayRef>>,
    /// If the row has filled-in values, the sequence of the last event that left none out.
    filled_from: Option<Option<i128>>,
}

/// Fills in the unchanged values of one file.
#[derive(Clone)]
pub struct UnchangedValueFiller {
    layout: Arc<Layout>,
    /// This field and the next two are column positions in the file's batches.
    keys: Vec<usize>,
    sequence: Option<usize>,
    columns: Vec<usize>,
    seed: u64,
    last: HashMap<Fingerprint, KeyState>,
    /// By log position: the key that a create replaces and, once that key is deleted, the values that it had.
    replaced: HashMap<u64, (Fingerprint, Option<Vec<ArrayRef>>)>,
}

fn failed(cause: arrow::error::ArrowError) -> differential_deltalake_core::error::Error {
    error!(Data, "unchanged values cannot be filled in ({cause}); use smaller files")
}

/// Copies one value, so that it does not keep its batch alive.
fn copy(array: &dyn Array, row: usize) -> Result<ArrayRef> {
    take(array, &UInt32Array::from(vec![row as u32]), None).map_err(failed)
}

impl UnchangedValueFiller {
    /// Reads the file once more to find the keys, and then reads their rows from the table. All input before this file
    /// must be committed. `previous` is the file range that was loaded last, with its epoch.
    pub fn new(planned: &PlannedFile, previous: Option<&(FileRange, u64)>, options: &SinkConfig) -> Result<Self> {
        let (schema, mut reader) = (planned.reader.schema(), planned.reader.clone());
        let (store, snapshot) = runtime::on_own_thread(|| {
            let store = Store::open(&options.location)?;
            Snapshot::existing(&store).map(|snapshot| (store, snapshot))
        })?;
        // A table that has no rows yet may not have its columns either.
        let table_spec = snapshot.table_metadata().table_spec_for(options)?;
        let table_spec =
            if options.replaces_blank { snapshot.table_metadata().replacement(schema, options)? } else { table_spec };
        let mut filler = Self {
            layout: Arc::new(Layout::new(table_spec, options.clone())?),
            keys: find_all(schema.fields(), "merge_keys", &options.merge_keys)?,
            sequence: find_all(schema.fields(), "sequence_column", options.sequence_column.as_slice())?.pop(),
            columns: planned.unchanged.iter().filter_map(|name| position(schema.fields(), name)).collect(),
            seed: 0,
            last: HashMap::new(),
            replaced: HashMap::new(),
        };
        // Keys get the fingerprints that they have in the tombstones and in the stored index.
        let manifest = runtime::on_own_thread(|| filler.manifest(&store, &snapshot))?;
        let table_id = snapshot.table_id();
        filler.seed = manifest.as_ref().map_or_else(|| first_seed(table_id, &options.app_id), |own| own.seed(table_id));
        let mut unlinked = HashSet::new();
        filler.find_keys(&reader, &planned.part, &mut unlinked)?;
        if let Some((part, epoch)) = previous.filter(|_| !unlinked.is_empty()) {
            reader.rejects = true;
            filler.replay(&reader, part, *epoch, unlinked, &store)?;
        }
        runtime::on_own_thread(|| filler.read_from_table(&store, &snapshot, manifest, schema))?;
        Ok(filler)
    }

    /// Recovers the rows that the previous file range, `part`, deleted at the `unlinked` log positions.
    fn replay(
        &mut self,
        reader: &InputReader,
        part: &FileRange,
        epoch: u64,
        mut unlinked: HashSet<u64>,
        store: &Store,
    ) -> Result<()> {
        let (wanted, mut earlier) =
            (unlinked.clone(), Self { last: HashMap::new(), replaced: HashMap::new(), ..self.clone() });
        // If that file cannot be read any more, the creates are refused for their missing values.
        let is_read = part.file.check_unchanged().and_then(|()| earlier.find_keys(reader, part, &mut unlinked)).is_ok();
        if !is_read || wanted.is_subset(&unlinked) {
            return Ok(());
        }
        let history = runtime::on_own_thread(|| History::read_from(store))?.app_id(&self.layout.options.app_id);
        if let EpochVersion::Exact(version) = history.version_at(epoch as i64 - 1) {
            runtime::on_own_thread(|| {
                let snapshot = Snapshot::at(store, version)?;
                earlier.read_from_table(store, &snapshot, earlier.manifest(store, &snapshot)?, reader.schema())
            })?;
            reader.read(part.file.open()?, &part.extent, &mut |rows, _| {
                earlier.fill(rows)?;
                Ok(())
            })?;
            self.replaced.extend(earlier.replaced.into_iter().filter(|(position, _)| wanted.contains(position)));
        }
        Ok(())
    }

    /// Collects the keys whose old values are needed. Leaves in `unlinked` the log positions of creates with no delete.
    fn find_keys(&mut self, reader: &InputReader, part: &FileRange, unlinked: &mut HashSet<u64>) -> Result<()> {
        let mut deletes = HashMap::new();
        reader.read(part.file.open()?, &part.extent, &mut |rows, _| {
            let mut keys = self.keys_of(&rows.batch);
            for &(row, _) in &rows.unchanged {
                let old = rows.moved.binary_search(&row).is_ok().then(|| row - 1);
                self.last.extend(old.into_iter().chain([row]).map(|row| (keys.row(row), KeyState::default())));
            }
            for &(row, position) in &rows.positions {
                if rows.diff(row) < 0 {
                    deletes.insert(position, keys.row(row));
                } else {
                    unlinked.insert(position);
                }
                if let Some(old) = deletes.get(&position).filter(|_| unlinked.remove(&position)) {
                    self.last.entry(*old).or_default();
                    self.replaced.insert(position, (*old, None));
                }
            }
            Ok(())
        })
    }

    fn keys_of(&self, batch: &RecordBatch) -> Fingerprinter {
        let keys = self.keys.iter().map(|at| batch.column(*at));
        if self.layout.keyed { self.layout.keys(keys, self.seed) } else { Fingerprinter::new(keys, 0) }
    }

    fn index<'a>(&'a self, store: &'a Store, snapshot: &'a Snapshot) -> IndexFolder<'a> {
        IndexFolder { store, layout: &self.layout, table_id: snapshot.table_id() }
    }

    /// The stream's state at a version, if it may have tombstones.
    fn manifest(&self, store: &Store, snapshot: &Snapshot) -> Result<Option<StateManifest>> {
        let app_id = &self.layout.options.app_id;
        let id = StreamCounter::State.get(app_id, &snapshot.transactions()?).filter(|_| self.layout.sequence.is_some());
        id.map(|id| store.block(StateManifest::read(store, app_id, id))).transpose()
    }

    /// Reads the sequences and old values of the collected keys from the table and its tombstones.
    fn read_from_table(
        &mut self,
        store: &Store,
        snapshot: &Snapshot,
        manifest: Option<StateManifest>,
        schema: &Schema,
    ) -> Result<()> {
        let layout = &*self.layout.clone();
        if !layout.keyed {
            return self.read_from_history(snapshot, schema);
        }
        if let Some(mut manifest) = manifest {
            let horizon = layout.options.tombstone_expiry(runtime::now());
            store.block(manifest.read_tombstones(store, layout, self.seed, horizon))?;
            for (key, sequence, _) in manifest.tombstones().flat_map(tombstones::decode) {
                if let Some(last) = self.last.get_mut(&key) {
                    last.sequence = last.sequence.max(Some(sequence));
                }
            }
        }
        let files = live_files(store, snapshot, layout)?;
        let keys = self.last.keys().copied().collect();
        let found = self.index(store, snapshot).find(&files, self.seed, keys)?;
        let (mut wanted, mut keys) = (HashMap::<_, RoaringBitmap>::new(), HashMap::new());
        for FoundRow { key, file, position, sequence } in found {
            // The index has the lowest number of its type for a missing sequence.
            let is_present = layout.sequence.is_some() && ![i64::MIN.into(), i128::MIN].contains(&sequence);
            let last = self.last.entry(key).or_default();
            last.sequence = last.sequence.max(is_present.then_some(sequence));
            wanted.entry(file).or_default().insert(position);
            keys.insert((file, position), key);
        }
        let in_table: Vec<_> =
            self.columns.iter().map(|at| position(layout.table.fields(), schema.field(*at).name())).collect();
        let columns: Vec<_> = in_table.iter().flatten().copied().collect();
        let picked = files.iter().filter_map(|live| Some((&live.file, RowSelector::Only(wanted.get(&live.file.id)?))));
        let picked: Vec<_> = picked.collect();
        DataFileReader { store, layout, columns: &columns }.read(&picked, &mut |rows| {
            let mut read = rows.batch.columns().iter();
            let arrays = self.columns.iter().zip(&in_table).map(|(at, stored)| {
                match (schema.field(*at), stored.and_then(|_| read.next())) {
                    (field, Some(array)) => {
                        Conformer { column: field.name(), truncate: false }.conform(array, field.data_type())
                    }
                    (field, None) => Ok(arrow::array::new_null_array(field.data_type(), rows.positions.len())),
                }
            });
            let arrays = arrays.collect::<Result<Vec<_>>>()?;
            for (row, place) in rows.positions.iter().enumerate() {
                let values = arrays.iter().map(|array| copy(array, row)).collect::<Result<_>>()?;
                self.last.entry(keys[&(picked[rows.nth].0.id, *place)]).or_default().values = Some(values);
            }
            Ok(())
        })
    }

    /// Reads the keys' current versions. A history's own index does not know its rows by their keys.
    fn read_from_history(&mut self, snapshot: &Snapshot, schema: &Schema) -> Result<()> {
        let (mut finder, schema) = (RowFinder::new(&self.layout.options, 0, 1)?, Arc::new(schema.clone()));
        finder.move_to(snapshot)?;
        finder.find(&Vec::from_iter(self.last.keys().map(|key| (*key, CURRENT))), &mut |found| {
            let ends = found.column(find(found.schema_ref().fields(), "write_mode", VALID_TO)?);
            let starts = found.column(find(found.schema_ref().fields(), "write_mode", VALID_FROM)?);
            let rows = recast(&found, &schema)?;
            for (row, key) in self.keys_of(&rows).all(rows.num_rows()).into_iter().enumerate() {
                if let Some(last) = self.last.get_mut(&key).filter(|_| ends.is_null(row)) {
                    last.sequence = self.sequence.and_then(|_| sequence_at(starts, row));
                    last.values =
                        Some(self.columns.iter().map(|at| copy(rows.column(*at), row)).collect::<Result<_>>()?);
                }
            }
            Ok(())
        })
    }

    /// Fills in the file's next rows. A row whose key has no earlier row becomes a bad record.
    pub fn fill(&mut self, mut rows: FileRows) -> Result<FileRows> {
        let (batch, count) = (rows.batch.clone(), rows.batch.num_rows());
        // For each column to fill, the arguments of `interleave`: the source arrays, and each row's index in them.
        let mut sources: Vec<_> = self
            .columns
            .iter()
            .map(|at| (vec![batch.column(*at).clone()], (0..count).map(|row| (0, row)).collect::<Vec<_>>()))
            .collect();
        let (mut kept, mut gaps) = (vec![true; count], rows.unchanged.iter().peekable());
        let mut deleted = None;
        for (row, key) in self.keys_of(&batch).all(count).into_iter().enumerate() {
            let (is_moved, of_old_key) = (rows.moved.binary_search(&row).is_ok(), deleted.take());
            let gaps: Vec<_> =
                std::iter::from_fn(|| gaps.next_if(|(own, _)| *own == row)).map(|(_, column)| *column).collect();
            let replaced = rows.position(row).and_then(|position| self.replaced.get_mut(&position));
            let of_replaced = replaced
                .as_ref()
                .and_then(|(old, values)| values.clone().or_else(|| self.last.get(old)?.values.clone()));
            let Some(last) = self.last.get_mut(&key) else { continue };
            let sequence = self.sequence.and_then(|at| sequence_at(batch.column(at), row));
            let (is_late, is_insert) = (sequence < last.sequence, rows.diff(row) > 0);
            let sequence =
                if rows.diff(row) == SNAPSHOT_DIFF { last.sequence.or(sequence.min(Some(0))) } else { sequence };
            let old = match replaced {
                _ if is_moved => of_old_key,
                // If the pair is redelivered, the old key has no row any more, and the new key has the values.
                Some(_) if is_insert => of_replaced.or(last.values.clone()),
                Some(replaced) if !is_late => {
                    *replaced = (key, last.values.clone());
                    last.values.clone()
                }
                _ => last.values.clone(),
            };
            let parse_error = match gaps.first() {
                None if is_late && is_insert && last.filled_from.is_some_and(|from| sequence > from) => {
                    Some(ParseError::of_record(
                        "comes after a later event of its key, which left a value out as unchanged; sort the events by their sequence",
                    ))
                }
                Some(column) if !is_late && old.is_none() => Some(ParseError::of_value(
                    batch.schema_ref().field(*column).name(),
                    None,
                    "is left out as unchanged, and the table has no earlier row of that key; load the earlier events first",
                )),
                _ => None,
            };
            if let Some(parse_error) = parse_error {
                rows.bad.push(parse_error.at(rows.lines[row], &as_json(&batch.slice(row, 1))));
                kept[row - usize::from(is_moved)..=row].fill(false);
                continue;
            } else if is_late {
                // A late event loses to the newer row anyway, so one with missing values can be dropped.
                kept[row] = gaps.is_empty();
                continue;
            }
            let values =
                self.columns.iter().zip(&mut sources).enumerate().map(|(nth, (at, (arrays, places)))| {
                    match old.as_ref().filter(|_| gaps.contains(at)) {
                        Some(old) => {
                            places[row] = (arrays.len(), 0);
                            arrays.push(old[nth].clone());
                            Ok(old[nth].clone())
                        }
                        None => copy(batch.column(*at), row),
                    }
                });
            let values = values.collect::<Result<_>>()?;
            let filled_from = (!gaps.is_empty() && !is_moved).then(|| last.filled_from.unwrap_or(last.sequence));
            deleted = old.filter(|_| !is_insert);
            *last = KeyState { sequence, values: is_insert.then_some(values), filled_from };
        }
        let mut columns = batch.columns().to_vec();
        for (at, (arrays, places)) in self.columns.iter().zip(sources) {
            columns[*at] =
                interleave(&arrays.iter().map(|array| &**array).collect::<Vec<_>>(), &places).map_err(failed)?;
        }
        rows.batch = RecordBatch::try_new(batch.schema(), columns).map_err(failed)?;
        rows.only(&kept)
    }
}

/// Formats an event's row for the rejects file.
fn as_json(row: &RecordBatch) -> String {
    let mut writer = arrow::json::writer::LineDelimitedWriter::new(Vec::new());
    // The text only illustrates the bad record, whose line and cause are reported even if this fails.
    _ = writer.write(row);
    String::from_utf8_lossy(&writer.into_inner()).trim_end().into()
}
