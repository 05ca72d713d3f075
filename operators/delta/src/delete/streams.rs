//! What a delete owes to the table's streams: it refuses a mirror, and gives a stream with a sequence its tombstones.

use std::collections::{BTreeMap, BTreeSet};

use differential_deltalake_core::error::{ErrorKind, Result, bail};
use differential_deltalake_core::options::{SinkConfig, WriteMode};
use differential_deltalake_core::row::fingerprint::Fingerprint;
use differential_deltalake_core::row::layout::{Layout, VALID_FROM, sequence_at};
use differential_deltalake_core::row::table_layout::find_all;
use differential_deltalake_core::row::table_spec::TableSpec;
use differential_deltalake_core::row::tombstones;
use differential_deltalake_engine::message::DataFile;
use differential_deltalake_engine::restart::StreamDefinition;
use roaring::RoaringBitmap;
use serde_json::Value;

use crate::data_files::read::{DataFileReader, ReadRows, RowSelector};
use crate::log::actions::Action;
use crate::log::head::TableHead;
use crate::row_finder::key_fingerprints;
use crate::store::Store;
use crate::stream::history_tombstones::Tombstones;
use crate::stream::progress::{DELTA_SOURCE, ORIGIN_SOURCE, StreamCounter, TOPIC_SOURCE};
use crate::stream::side_files;
use crate::stream::state_manifest::StateManifest;

/// A message names at most this many of a mirror's inputs.
const NAMED_INPUTS: usize = 5;

/// The key and the sequence of each deleted row.
pub type DeletedKeys = Vec<(Fingerprint, i128)>;

/// A stream that has committed to the table.
pub struct Stream {
    pub app_id: String,
    pub manifest: StateManifest,
    /// Set if the stream has a sequence, and the table still has its columns.
    sequenced: Option<Layout>,
    seed: u64,
}

/// The `app_id` of each stream that has committed, from the one that did so first to the latest.
pub fn app_ids(head: &TableHead) -> Vec<String> {
    let all: BTreeSet<_> = StreamCounter::Version.all(&head.transactions).map(|(own, last)| (last, own)).collect();
    let has_state = |app_id: &&str| StreamCounter::State.get(app_id, &head.transactions).is_some();
    all.into_iter().map(|(_, app_id)| app_id).filter(has_state).map(String::from).collect()
}

fn state_id(app_id: &str, head: &TableHead) -> i64 {
    StreamCounter::State.get(app_id, &head.transactions).unwrap_or_default()
}

impl Stream {
    pub fn read(store: &Store, head: &TableHead, app_id: String, table_spec: &TableSpec) -> Result<Self> {
        let manifest = store.block(StateManifest::read(store, &app_id, state_id(&app_id, head)))?;
        let StreamDefinition { write_mode, merge_keys, sequence_column } = manifest.definition.clone();
        let options = SinkConfig { write_mode, merge_keys, sequence_column, ..SinkConfig::new("") };
        let layout = |options: SinkConfig| {
            let layout = Layout::new(table_spec.clone(), options)?;
            find_all(layout.table.fields(), "merge_keys", &layout.options.merge_keys).map(|_| layout)
        };
        let sequenced = match options.sequence_column.is_some().then(|| layout(options)) {
            Some(Err(error)) if error.kind() == ErrorKind::Options => None,
            layout => layout.transpose()?,
        };
        Ok(Self { seed: manifest.seed(head.table_metadata.metadata.id()), app_id, manifest, sequenced })
    }

    pub fn has_sequence(&self) -> bool {
        self.sequenced.is_some()
    }

    /// Refuses to delete rows that the stream keeps equal to something else.
    pub fn check_no_mirror(&self) -> Result<()> {
        let (mode, offsets) = (self.manifest.definition.write_mode, self.manifest.offsets());
        // An overwrite by the command line has ended with its run.
        let mirrors = mode == WriteMode::Mirror || (mode.mirrors() && self.manifest.overwrite.is_none());
        let replicates = mode == WriteMode::Upsert && offsets.contains_key(ORIGIN_SOURCE);
        if !mirrors && !replicates {
            return Ok(());
        }
        let inputs: BTreeSet<_> = offsets.iter().filter_map(|(source, offset)| input_name(source, offset)).collect();
        let mut named: Vec<_> = inputs.iter().take(NAMED_INPUTS).cloned().collect();
        named.extend((inputs.len() > NAMED_INPUTS).then(|| "others".into()));
        named.extend(inputs.is_empty().then(|| format!("what a program feeds the stream {:?}", self.app_id)));
        bail!(
            Options,
            "the table is a mirror of {}, and would no longer equal it; delete the rows there, and let the mirror \
             follow. It can then be purged",
            named.join(" and ")
        )
    }

    /// Reads what the tombstones of some rows of a file need.
    pub fn keys(&self, store: &Store, file: &DataFile, rows: &RoaringBitmap) -> Result<DeletedKeys> {
        let (Some(layout), mut all) = (&self.sequenced, Vec::new()) else { return Ok(Vec::new()) };
        let columns = &match layout.options.write_mode {
            WriteMode::History => {
                let names = [&layout.options.merge_keys[..], &[VALID_FROM.into()]].concat();
                find_all(layout.table.fields(), "merge_keys", &names)?
            }
            _ => layout.index_positions(),
        };
        let files = [(file, RowSelector::Only(rows))];
        DataFileReader { store, layout, columns }.read(&files, &mut |ReadRows { batch, .. }| {
            let Some((sequences, keys)) = batch.columns().split_last() else { return Ok(()) };
            let keys = match layout.options.write_mode {
                WriteMode::History => key_fingerprints(keys, batch.num_rows()),
                _ => layout.keys(keys, self.seed).all(batch.num_rows()),
            };
            all.extend(keys.into_iter().enumerate().filter_map(|(row, key)| Some((key, sequence_at(sequences, row)?))));
            Ok(())
        })?;
        Ok(all)
    }

    /// Stores the stream's state as of `head` with tombstones for `keys`, and returns the action that commits it. With
    /// `drops_keys` it does so without new ones too, if old tombstones hold their keys.
    pub fn stage(
        &mut self,
        (store, head): (&Store, &TableHead),
        keys: &DeletedKeys,
        drops_keys: bool,
        now: i64,
    ) -> Result<Option<Action<'static>>> {
        let is_due = !keys.is_empty() || (drops_keys && self.manifest.holds_keys());
        let Some(layout) = self.sequenced.as_ref().filter(|_| is_due) else { return Ok(None) };
        let id = state_id(&self.app_id, head);
        if id != self.manifest.last_id {
            self.manifest = store.block(self.manifest.later(store, id))?;
        }
        // Only the stream's sink knows how long it keeps tombstones, so none expires here.
        store.block(self.manifest.read_tombstones(store, layout, self.seed, i64::MIN))?;
        self.manifest.set_fingerprints(self.seed, layout);
        let (mut offsets, mut batches) = (BTreeMap::new(), Vec::new());
        if layout.options.write_mode == WriteMode::History {
            let mut stored = Tombstones::new(&self.manifest.offsets(), |_| true);
            let erased = keys.iter().map(|(key, sequence)| stored.erase(*key, *sequence, now));
            offsets.extend(erased.map(|own| (own.source, own.offset)));
        } else {
            // An update wins over a tombstone with an equal sequence, and the row's own update must not.
            batches.push(tombstones::encode(keys.iter().map(|(key, own)| (*key, own.saturating_add(1), now))));
        }
        let mut increment = self.manifest.next_increment(offsets, &batches, self.manifest.state.clone(), i64::MIN)?;
        let backups = side_files::is_writable_by_trino(store, &head.table_metadata);
        for (path, bytes) in side_files::with_backups(std::mem::take(&mut increment.files), backups) {
            store.put_fresh_now(&path, bytes)?;
        }
        Ok(Some(StreamCounter::State.set(&self.app_id, increment.id())))
    }
}

/// The input that an offset belongs to, as its user knows it.
fn input_name(source: &str, offset: &str) -> Option<String> {
    let offset: Value = serde_json::from_str(offset).ok()?;
    if source.starts_with(DELTA_SOURCE) {
        Some(format!("the table {}", offset["path"].as_str()?))
    } else if source.starts_with(TOPIC_SOURCE) {
        Some(format!("the topic {}", source.rsplit(':').next()?))
    } else if source == ORIGIN_SOURCE {
        Some(format!("a table of the PostgreSQL database {}", offset["database"].as_str()?.split_once('/')?.1))
    } else {
        offset.get("xxh3").and(source.rsplit_once('/')).map(|(folder, _)| format!("files in {folder}"))
    }
}
