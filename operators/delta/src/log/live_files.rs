//! The `add` action of each live file, so that a commit can name files without reading the log.

use std::collections::HashMap;
use std::sync::Arc;

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::SinkConfig;
use differential_deltalake_core::row::partition;
use differential_deltalake_core::row::schema::same_name;
use differential_deltalake_core::row::table_layout::TableLayout;
use differential_deltalake_engine::message::{DataFile, FileGroup, FileId, LiveFile, UNCOUNTED};
use futures::{StreamExt, TryStreamExt};

use super::actions::{Add, StringMap, VectorDescriptor, decode_path, is_absolute};
use crate::data_files::open_file::CheckedParquetFile;
use crate::data_files::{encode, statistics};
use crate::deletion_vectors;
use crate::store::{PARALLEL, Store};

struct TrackedFile {
    add: Add,
    rows: u64,
    /// Whether the statistics are known to be in the form that a deletion vector requires.
    widened: bool,
}

#[derive(Default)]
pub struct LiveFiles {
    known: HashMap<FileId, TrackedFile>,
    /// By path in the store.
    ids: HashMap<String, FileId>,
    found: u64,
}

impl LiveFiles {
    pub fn add(&self, id: FileId) -> &Add {
        &self.known[&id].add
    }

    /// The id of the live file at a path in the store.
    pub fn id_of(&self, path: &str) -> Option<FileId> {
        self.ids.get(path).copied()
    }

    /// The action that adds a live file again, with another deletion vector.
    pub fn with_vector(&self, id: FileId, vector: VectorDescriptor) -> Add {
        let TrackedFile { add, rows, widened } = &self.known[&id];
        let stats = if *widened { add.stats.clone() } else { Some(statistics::widened(add.stats.as_deref(), *rows)) };
        Add { stats, data_change: true, deletion_vector: Some(vector), ..add.clone() }
    }

    pub fn insert(&mut self, id: FileId, add: Add, rows: u64) {
        self.ids.insert(decode_path(&add.path), id);
        self.known.insert(id, TrackedFile { add, rows, widened: false });
    }

    /// Replaces a live file's action. `ours` says that the action came from [`Self::with_vector`].
    pub fn update(&mut self, id: FileId, add: Add, ours: bool) {
        if let Some(known) = self.known.get_mut(&id) {
            (known.add, known.widened) = (add, ours);
        }
    }

    pub fn remove(&mut self, id: FileId) {
        if let Some(known) = self.known.remove(&id) {
            self.ids.remove(&decode_path(&known.add.path));
        }
    }

    /// Starts tracking files that are already in the log, and reads their deletion vectors. A tracked file keeps its
    /// id.
    pub async fn adopt(&mut self, store: &Store, layout: &TableLayout, adds: Vec<Add>) -> Result<Vec<LiveFile>> {
        let described: Vec<_> = adds.iter().filter_map(|add| add.deletion_vector.as_ref()).collect();
        let mut bitmaps = deletion_vectors::read(store, &described).await?.into_iter();
        let counts: Vec<u64> =
            futures::stream::iter(&adds).map(|add| count_rows(store, add)).buffered(PARALLEL).try_collect().await?;
        let mut describer = FileDescriber::default();
        let adopted = adds.into_iter().zip(counts).map(|(add, rows)| {
            self.found += 1;
            let id = self.id_of(&decode_path(&add.path)).unwrap_or(FileId::Found(self.found));
            let (row_defaults, clustering) = (add.row_defaults(), encode::clustering_of(layout, &add));
            let file = DataFile {
                id,
                rows,
                row_defaults,
                clustering,
                ..describer.describe(layout, &add.path, &add.partition_values, add.size)?
            };
            let dead = add.deletion_vector.as_ref().and_then(|_| bitmaps.next()).unwrap_or_default();
            self.insert(id, add, rows);
            Ok(LiveFile { file, dead: Arc::new(dead) })
        });
        adopted.collect()
    }
}

/// Builds a [`DataFile`] from a log entry, leaving its id and row count unset. It caches groups, so it serves one
/// layout.
#[derive(Default)]
pub struct FileDescriber {
    groups: HashMap<StringMap, FileGroup>,
}

impl FileDescriber {
    pub fn describe(&mut self, layout: &TableLayout, uri: &str, values: &StringMap, size: i64) -> Result<DataFile> {
        let group = match self.groups.get(values) {
            Some(known) => known.clone(),
            None => self.groups.entry(values.clone()).or_insert(group(layout, values)?).clone(),
        };
        let path = decode_path(uri);
        let in_range = |bucket: &u32| layout.table_spec.buckets.as_ref().is_some_and(|buckets| *bucket < buckets.count);
        let group = FileGroup { bucket: encode::parse_name(&path).flatten().filter(in_range), ..group };
        Ok(DataFile::new(FileId::Found(0), path, size as u64, UNCOUNTED, group))
    }
}

/// Whether a sink with `options` must track a file. A sink that only compacts ignores files outside the table's folder.
pub fn is_tracked(options: &SinkConfig, add: &Add) -> bool {
    options.removes_rows() || (options.tracks(add.size as u64) && is_inside(add))
}

/// Whether the file and its deletion vector are in the table's folder.
pub fn is_inside(add: &Add) -> bool {
    !is_absolute(&add.path)
        && add.deletion_vector.as_ref().is_none_or(|vector| vector.storage_type != deletion_vectors::ABSOLUTE)
}

/// The group of a file with these partition values, without its bucket.
fn group(layout: &TableLayout, given: &StringMap) -> Result<FileGroup> {
    let (mut partition, mut logged, mut has_zoneless) = (Vec::new(), Vec::new(), false);
    for at in &layout.partitions {
        let field = layout.table.field(*at);
        let text = given.iter().find(|(name, _)| same_name(name, layout.physical[*at].name()));
        let text = text.and_then(|(_, text)| text.as_deref());
        let ours = partition::to_text(&partition::from_text(field, text, 1)?, 0)?;
        let is_zoneless = partition::is_zoneless(field, text);
        logged.push(if is_zoneless { text.map(String::from) } else { ours.clone() });
        partition.push(ours);
        has_zoneless |= is_zoneless;
    }
    Ok(FileGroup { partition, bucket: None, zoneless: has_zoneless.then_some(logged) })
}

/// The number of rows in a file, including deleted ones.
pub async fn count_rows(store: &Store, add: &Add) -> Result<u64> {
    let path = decode_path(&add.path);
    let rows = match statistics::rows(add.stats.as_deref()) {
        Some(rows) => rows,
        None => CheckedParquetFile::open(store, &path, add.size as u64).await?.footer.file_metadata().num_rows() as u64,
    };
    if rows >= u32::MAX.into() {
        bail!(Table, "{path} holds {rows} rows, and the index allows a file {}; rewrite it as smaller files", u32::MAX);
    }
    Ok(rows)
}
