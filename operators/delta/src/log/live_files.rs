//! The `add` action of each live file, so that a commit can name files without reading the log.

use std::collections::HashMap;
use std::sync::Arc;

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::SinkConfig;
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_core::row::partition;
use differential_deltalake_core::row::schema::same_name;
use differential_deltalake_engine::message::{DataFile, FileGroup, FileId, LiveFile};
use futures::{StreamExt, TryStreamExt};

use super::actions::{Add, Strings, Vector, decode_path, is_absolute};
use crate::data_files::open_file::OpenFile;
use crate::data_files::{encode, read, statistics};
use crate::deletion_vectors;
use crate::store::{PARALLEL, Store};

struct Known {
    add: Add,
    rows: u64,
    /// Whether its statistics are known to suit a deletion vector.
    widened: bool,
}

#[derive(Default)]
pub struct LiveFiles {
    known: HashMap<FileId, Known>,
    /// By name in the store.
    ids: HashMap<String, FileId>,
    found: u64,
}

impl LiveFiles {
    pub fn add(&self, id: FileId) -> &Add {
        &self.known[&id].add
    }

    /// The live file of a name in the store.
    pub fn id_of(&self, path: &str) -> Option<FileId> {
        self.ids.get(path).copied()
    }

    /// The action that adds a live file again, with another deletion vector.
    pub fn with_vector(&self, id: FileId, vector: Vector) -> Add {
        let Known { add, rows, widened } = &self.known[&id];
        let stats = if *widened { add.stats.clone() } else { Some(statistics::widened(add.stats.as_deref(), *rows)) };
        Add { stats, data_change: true, deletion_vector: Some(vector), ..add.clone() }
    }

    pub fn insert(&mut self, id: FileId, add: Add, rows: u64) {
        self.ids.insert(decode_path(&add.path), id);
        self.known.insert(id, Known { add, rows, widened: false });
    }

    /// Replaces a live file's action. With `ours`, it came from [`Self::with_vector`].
    pub fn update(&mut self, id: FileId, add: Add, ours: bool) {
        self.known.entry(id).and_modify(|known| (known.add, known.widened) = (add, ours));
    }

    pub fn remove(&mut self, id: FileId) {
        if let Some(known) = self.known.remove(&id) {
            self.ids.remove(&decode_path(&known.add.path));
        }
    }

    /// Takes in files that are already in the log, reading their deletion vectors. One that it has keeps its id.
    pub async fn adopt(&mut self, store: &Store, layout: &Layout, adds: Vec<Add>) -> Result<Vec<LiveFile>> {
        let described: Vec<_> = adds.iter().filter_map(|add| add.deletion_vector.as_ref()).collect();
        let mut bitmaps = deletion_vectors::read(store, &described).await?.into_iter();
        let counts: Vec<u64> =
            futures::stream::iter(&adds).map(|add| count_rows(store, add)).buffered(PARALLEL).try_collect().await?;
        let mut describer = Describer::default();
        let adopted = adds.into_iter().zip(counts).map(|(add, rows)| {
            self.found += 1;
            let id = self.id_of(&decode_path(&add.path)).unwrap_or(FileId::Found(self.found));
            let file = DataFile { id, rows, ..describer.describe(layout, &add.path, &add.partition_values, add.size)? };
            let dead = add.deletion_vector.as_ref().and_then(|_| bitmaps.next()).unwrap_or_default();
            self.insert(id, add, rows);
            Ok(LiveFile { file, dead: Arc::new(dead) })
        });
        adopted.collect()
    }
}

/// Describes the files of one layout as the log gives them, but for their ids and their counts of rows.
#[derive(Default)]
pub struct Describer {
    groups: HashMap<Strings, FileGroup>,
}

impl Describer {
    pub fn describe(&mut self, layout: &Layout, uri: &str, values: &Strings, size: i64) -> Result<DataFile> {
        let group = match self.groups.get(values) {
            Some(known) => known.clone(),
            None => self.groups.entry(values.clone()).or_insert(group(layout, values)?).clone(),
        };
        let path = decode_path(uri);
        let in_range = |bucket: &u32| layout.table_spec.buckets.as_ref().is_some_and(|buckets| *bucket < buckets.count);
        let group = FileGroup { bucket: encode::parse_name(&path).flatten().filter(in_range), ..group };
        Ok(DataFile { id: FileId::Found(0), path, size: size as u64, rows: read::UNCOUNTED, group, stats: None })
    }
}

/// Whether a sink with `options` must know of a file. One that only compacts leaves those of other tables alone.
pub fn is_tracked(options: &SinkConfig, add: &Add) -> bool {
    options.removes_rows() || (options.tracks(add.size as u64) && is_inside(add))
}

/// Whether the file and its deletion vector are in the table's folder.
pub fn is_inside(add: &Add) -> bool {
    !is_absolute(&add.path)
        && add.deletion_vector.as_ref().is_none_or(|vector| vector.storage_type != deletion_vectors::ABSOLUTE)
}

/// The group of a file with these partition values, but for its bucket.
fn group(layout: &Layout, given: &Strings) -> Result<FileGroup> {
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

/// The rows in a file, dead ones included.
pub async fn count_rows(store: &Store, add: &Add) -> Result<u64> {
    let path = decode_path(&add.path);
    let rows = match statistics::rows(add.stats.as_deref()) {
        Some(rows) => rows,
        None => OpenFile::open(store, &path, add.size as u64).await?.footer.file_metadata().num_rows() as u64,
    };
    if rows >= u32::MAX.into() {
        bail!(Table, "{path} holds {rows} rows, and the index allows a file {}; rewrite it as smaller files", u32::MAX);
    }
    Ok(rows)
}
