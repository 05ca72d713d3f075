//! Finds a table's rows by their merge keys, for a step in front of the sink that needs a key's earlier values.
//!
//! Data files never change, so each file's keys are read once, and are kept in memory as a sorted list of hashes.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, RecordBatch};
use arrow::compute::{filter_record_batch, is_null};
use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::options::{SinkConfig, WriteMode};
use differential_deltalake_core::row::fingerprint::{Fingerprint, Fingerprinter};
use differential_deltalake_core::row::layout::{Layout, VALID_TO, sequence_at};
use differential_deltalake_core::row::table_layout::{find, find_all};
use differential_deltalake_engine::message::LiveFile;
use roaring::RoaringBitmap;

use crate::data_files::read::{DataFileReader, RowSelector};
use crate::log::snapshot::Snapshot;
use crate::source::fetch::live_files;
use crate::store::Store;

/// Stands for the end of a row that is current.
pub const CURRENT: i128 = i128::MAX;

/// The fingerprint of each row's key. A history's tombstones store it, so the seed must not change.
pub fn key_fingerprints<'a>(keys: impl IntoIterator<Item = &'a ArrayRef>, rows: usize) -> Vec<Fingerprint> {
    Fingerprinter::new(keys, 0).all(rows)
}

/// Half of a key's fingerprint, the row's `valid_to`, and its position.
type Entry = (u64, i64, u32);

fn clamp(time: i128) -> i64 {
    time.clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

/// Its methods block on the runtime.
pub struct RowFinder {
    store: Store,
    options: Arc<SinkConfig>,
    /// Only the keys that this worker owns are found.
    worker: usize,
    workers: usize,
    /// The entries of each data file, by its path.
    entries: HashMap<String, Vec<Entry>>,
    /// The table as of the last refresh, if it had files.
    table: Option<(Layout, Vec<LiveFile>)>,
}

impl RowFinder {
    pub fn new(options: &SinkConfig, worker: usize, workers: usize) -> Result<Self> {
        let (store, options) = (Store::open(&options.location)?, Arc::new(options.clone()));
        Ok(Self { store, options, worker, workers, entries: HashMap::new(), table: None })
    }

    /// Moves to the table's latest version.
    pub fn refresh(&mut self) -> Result<()> {
        self.move_to(&Snapshot::existing(&self.store)?)
    }

    pub fn move_to(&mut self, snapshot: &Snapshot) -> Result<()> {
        let before = self.table.take();
        if snapshot.files()?.is_empty() {
            return Ok(());
        }
        let layout = Layout::new(snapshot.table_metadata().table_spec_for(&self.options)?, self.options.clone())?;
        let files = live_files(&self.store, snapshot, &layout)?;
        let is_same = before.is_some_and(|(old, _)| old.table == layout.table);
        let mut known = if is_same { std::mem::take(&mut self.entries) } else { HashMap::new() };
        self.entries = files.iter().filter_map(|live| known.remove_entry(&live.file.path)).collect();
        self.table = Some((layout, files));
        Ok(())
    }

    fn valid_to(layout: &Layout) -> Result<Option<usize>> {
        let is_history = layout.options.write_mode == WriteMode::History;
        is_history.then(|| find(layout.table.fields(), "write_mode", VALID_TO)).transpose()
    }

    /// Delivers the rows of each key that ended at or after the time which comes with it, and those that are current.
    /// A few other rows may be among them.
    pub fn find(
        &mut self,
        keys: &[(Fingerprint, i128)],
        deliver: &mut dyn FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        self.read_new_files()?;
        let Some((layout, files)) = &self.table else { return Ok(()) };
        let positions = |live: &LiveFile| {
            let entries = &self.entries[&live.file.path];
            let of_key = |(key, since): &(Fingerprint, i128)| {
                let (hash, first) = (key.0, entries.partition_point(|own| *own < (key.0, clamp(*since), 0)));
                entries[first..].iter().take_while(move |own| own.0 == hash).map(|own| own.2)
            };
            keys.iter().flat_map(of_key).collect::<RoaringBitmap>() - &*live.dead
        };
        let found: Vec<_> = files.iter().map(|live| (live, positions(live))).collect();
        let found = found.iter().filter(|(_, rows)| !rows.is_empty());
        let picked: Vec<_> = found.map(|(live, rows)| (&live.file, RowSelector::Only(rows))).collect();
        let columns = &Vec::from_iter(0..layout.table.fields().len());
        DataFileReader { store: &self.store, layout, columns }.read(&picked, &mut |rows| deliver(rows.batch))
    }

    /// Delivers these columns of every current row. With no names, it delivers all columns.
    pub fn scan(&self, names: &[String], deliver: &mut dyn FnMut(RecordBatch) -> Result<()>) -> Result<()> {
        let Some((layout, files)) = &self.table else { return Ok(()) };
        let (fields, valid_to) = (layout.table.fields(), Self::valid_to(layout)?);
        let named = if names.is_empty() { (0..fields.len()).collect() } else { find_all(fields, "merge_keys", names)? };
        let columns = &Vec::from_iter(named.iter().copied().chain(valid_to));
        let all: Vec<_> = files.iter().map(|live| (&live.file, RowSelector::Except(&live.dead))).collect();
        DataFileReader { store: &self.store, layout, columns }.read(&all, &mut |mut rows| {
            if valid_to.is_none() {
                return deliver(rows.batch);
            }
            let ends = rows.batch.remove_column(named.len());
            let current = is_null(&ends).and_then(|is_current| filter_record_batch(&rows.batch, &is_current));
            deliver(current.map_err(|cause| error!(Table(cause), "the rows cannot be read: {cause}"))?)
        })
    }

    fn read_new_files(&mut self) -> Result<()> {
        let Some((layout, files)) = &self.table else { return Ok(()) };
        let keys = find_all(layout.table.fields(), "merge_keys", &self.options.merge_keys)?;
        let columns = &Vec::from_iter(keys.iter().copied().chain(Self::valid_to(layout)?));
        let new = files.iter().filter(|live| !self.entries.contains_key(&live.file.path));
        let new: Vec<_> = new.map(|live| (&live.file, RowSelector::All)).collect();
        let mut all = vec![Vec::new(); new.len()];
        DataFileReader { store: &self.store, layout, columns }.read(&new, &mut |rows| {
            let (own, ends) = rows.batch.columns().split_at(keys.len());
            let end = |row| ends.first().and_then(|ends| sequence_at(ends, row)).unwrap_or(CURRENT);
            let fingerprints = key_fingerprints(own, rows.positions.len()).into_iter().enumerate();
            let owned = fingerprints.filter(|(_, key)| key.owner(self.workers) == self.worker);
            all[rows.nth].extend(owned.map(|(row, key)| (key.0, clamp(end(row)), rows.positions[row])));
            Ok(())
        })?;
        for ((file, _), mut entries) in new.into_iter().zip(all) {
            entries.sort_unstable();
            entries.shrink_to_fit();
            self.entries.insert(file.path.clone(), entries);
        }
        Ok(())
    }
}
