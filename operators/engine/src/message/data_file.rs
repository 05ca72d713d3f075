//! Data files: their ids, their groups and their dead rows.

use std::collections::BTreeMap;
use std::sync::Arc;

use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

/// Names a data file within one run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum FileId {
    /// A file that the committer found in the log.
    Found(u64),
    /// A file, or a file fragment, that one worker planned.
    Written { worker: u32, number: u64 },
    /// A file that coalesces the fragments of several workers or passes.
    Coalesced(u64),
    /// A file that a background job made from other files' rows.
    Rewritten { job: u64, number: u32 },
}

/// The partition and bucket that a file's rows share. Files are coalesced and compacted only within one group.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FileGroup {
    /// The partition columns' values, in canonical text form.
    pub partition: Vec<Option<String>>,
    /// `None` if the table has no buckets, or another program wrote the file.
    pub bucket: Option<u32>,
    /// The partition values as the log has them, if a timestamp among them has no time zone. Spark reads such a value
    /// in its session's zone, so a rewrite must keep its text.
    pub zoneless: Option<Vec<Option<String>>>,
}

impl FileGroup {
    /// The partition values to write into the log.
    pub fn logged_partition(&self) -> &[Option<String>] {
        self.zoneless.as_ref().unwrap_or(&self.partition)
    }
}

/// Positions of rows, by file.
pub type Positions = BTreeMap<FileId, RoaringBitmap>;

/// The positions of all of a file's rows.
pub fn all_positions(rows: u64) -> RoaringBitmap {
    let mut all = RoaringBitmap::new();
    all.insert_range(0..rows as u32);
    all
}

/// A stored data file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DataFile {
    pub id: FileId,
    /// Its path in the store, relative to the table's folder.
    pub path: String,
    pub size: u64,
    /// The rows in the file, dead ones included.
    pub rows: u64,
    pub group: FileGroup,
    pub stats: Option<String>,
    /// Set once a commit has added the file to a table with row tracking.
    pub row_defaults: Option<RowDefaults>,
    pub clustering: Clustering,
}

/// The row id and the row commit version of the rows for which a file stores none.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RowDefaults {
    /// The id of the file's first row. The others count on from it.
    pub base_row_id: i64,
    pub commit_version: i64,
}

/// Gives out row ids that no file of the table has had.
#[derive(Clone, Copy, Debug)]
pub struct RowIdCounter {
    /// The highest id so far, or -1.
    pub high_water_mark: i64,
}

impl Default for RowIdCounter {
    fn default() -> Self {
        Self { high_water_mark: -1 }
    }
}

impl RowIdCounter {
    /// Takes the ids for a file of `rows` that the commit of `version` adds.
    pub fn assign(&mut self, rows: u64, version: u64) -> RowDefaults {
        let base_row_id = self.high_water_mark.saturating_add(1);
        self.high_water_mark = self.high_water_mark.saturating_add_unsigned(rows);
        RowDefaults { base_row_id, commit_version: version as i64 }
    }
}

/// Who has clustered a file's rows.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Clustering {
    /// Nobody, or this library by other columns than the table now has.
    #[default]
    None,
    Ours,
    /// Another program, which alone may cluster them again.
    Others(Arc<ClusteringMark>),
}

/// The `clusteringProvider` and the tags by which a program knows a file that it has clustered.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClusteringMark {
    pub provider: String,
    pub tags: Option<BTreeMap<String, Option<String>>>,
}

/// Ends the stem of a file's name if the file is one of several cells of a Z-order.
pub const ZORDER_CELL_SUFFIX: &str = ".zorder";

impl DataFile {
    /// Its estimated size without the `dead` rows.
    pub fn bytes_without(&self, dead: &RoaringBitmap) -> u64 {
        let live = self.rows.saturating_sub(dead.len());
        (u128::from(self.size) * u128::from(live) / u128::from(self.rows.max(1))) as u64
    }

    /// A file that no commit names yet.
    pub fn new(id: FileId, path: String, size: u64, rows: u64, group: FileGroup) -> Self {
        Self { id, path, size, rows, group, stats: None, row_defaults: None, clustering: Clustering::None }
    }

    /// Whether merging it with others would undo an order of the rows.
    pub fn is_never_merged(&self) -> bool {
        self.is_cell() || matches!(self.clustering, Clustering::Others(_))
    }

    /// Whether it is one of several cells of a Z-order.
    pub fn is_cell(&self) -> bool {
        self.path.strip_suffix(".parquet").is_some_and(|name| name.ends_with(ZORDER_CELL_SUFFIX))
    }
}

/// A data file of the table, and the positions of its dead rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LiveFile {
    pub file: DataFile,
    pub dead: Arc<RoaringBitmap>,
}

impl LiveFile {
    pub fn live_rows(&self) -> u64 {
        self.file.rows.saturating_sub(self.dead.len())
    }

    /// The file's estimated size without its dead rows.
    pub fn live_bytes(&self) -> u64 {
        self.file.bytes_without(&self.dead)
    }
}

/// A new file, before it is stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlannedDataFile {
    pub id: FileId,
    pub group: FileGroup,
    pub rows: u32,
    /// Set if its writer holds it back as a fragment, to be coalesced with others.
    pub fragment: Option<FragmentSize>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FragmentSize {
    pub in_memory: usize,
    /// Its estimated size once it is encoded.
    pub stored: u64,
}

/// The row count of a file whose statistics in the log have none.
pub const UNCOUNTED: u64 = u64::MAX;
