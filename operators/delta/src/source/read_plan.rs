//! The plan for reading one version, and its division among workers. Tasks and requests can be sent between processes.

use std::collections::BTreeMap;

use differential_deltalake_core::row::table_spec::TableSpec;
use differential_deltalake_core::row::wire::WireBatch;
use differential_deltalake_engine::message::{DataFile, FileGroup};
use serde::{Deserialize, Serialize};

use crate::log::actions::VectorDescriptor;

/// What a source has read, and what it could skip. A file counts once for each version that names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SourceSummary {
    /// The last version that it has reached.
    pub version: Option<u64>,
    /// Rows that it emitted, each with its diff.
    pub updates: u64,
    /// Files that it opened.
    pub files_read: u64,
    /// Files that their partition ruled out.
    pub files_skipped_by_partition: u64,
    /// Files that their bucket ruled out.
    pub files_skipped_by_bucket: u64,
    /// Files that their statistics in the log ruled out.
    pub files_skipped_by_statistics: u64,
    /// Row groups that it did not rule out, in the files that it opened.
    pub row_groups_read: u64,
    /// Row groups that their statistics ruled out.
    pub row_groups_skipped: u64,
}

impl SourceSummary {
    #[doc(hidden)]
    pub fn add(&mut self, other: Self) {
        self.version = self.version.max(other.version);
        self.updates += other.updates;
        self.files_read += other.files_read;
        self.files_skipped_by_partition += other.files_skipped_by_partition;
        self.files_skipped_by_bucket += other.files_skipped_by_bucket;
        self.files_skipped_by_statistics += other.files_skipped_by_statistics;
        self.row_groups_read += other.row_groups_read;
        self.row_groups_skipped += other.row_groups_skipped;
    }
}

/// An optional deletion-vector descriptor that is serialized as JSON text, because bincode cannot skip fields.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct WireVector(pub Option<VectorDescriptor>);

impl From<WireVector> for String {
    fn from(dead: WireVector) -> Self {
        serde_json::json!(dead.0).to_string()
    }
}

impl TryFrom<String> for WireVector {
    type Error = serde_json::Error;

    fn try_from(json: String) -> Result<Self, Self::Error> {
        serde_json::from_str(&json).map(Self)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FileChange {
    Added(WireVector),
    Removed(WireVector),
    /// The file's deletion vector changed from the first to the second.
    VectorChanged(WireVector, WireVector),
    /// A file of the change data feed.
    ChangeFile,
    /// The `nth` of `parts` ranges of row groups, of a file that is the only one of its task.
    Part {
        change: Box<FileChange>,
        nth: usize,
        parts: usize,
    },
}

impl FileChange {
    /// Which of how many parts of its file it reads.
    pub fn part(&self) -> (usize, usize) {
        if let Self::Part { nth, parts, .. } = self { (*nth, *parts) } else { (0, 1) }
    }

    pub fn vectors(&self) -> Vec<&WireVector> {
        match self {
            Self::Added(dead) | Self::Removed(dead) => vec![dead],
            Self::VectorChanged(was, is) => vec![was, is],
            Self::ChangeFile => Vec::new(),
            Self::Part { change, .. } => change.vectors(),
        }
    }
}

/// Files that one worker reads together. Equal rows of its added and removed files cancel.
pub type ReadTask = Vec<(DataFile, FileChange)>;

/// The columns, the filter and the table specifications that a version's tasks are read with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReadRequest {
    /// An empty batch with the columns to read. The output columns come first.
    pub columns: WireBatch,
    /// The number of output columns.
    pub output_columns: usize,
    pub filter: Option<String>,
    /// Whether `_epoch` and `_diff` follow the output columns, and give each row's time and diff.
    pub changelog: bool,
    /// The table before the version. `None` if the version did not alter it.
    pub before: Option<TableSpec>,
    pub after: TableSpec,
}

/// A snapshot, or one version's changes.
#[derive(Debug)]
pub struct VersionRead {
    pub version: u64,
    /// The hash of the version's commit, unless the log has only a checkpoint of it.
    pub commit: Option<u64>,
    pub is_snapshot: bool,
    /// When the version was committed, in milliseconds since 1970. `None` for a snapshot, or if the commit does not say.
    pub time: Option<i64>,
    /// The last epoch that changed rows in this version, and the stream's frontier after it. `None` if the stream did
    /// not commit the version.
    pub epochs: Option<(i64, i64)>,
    pub request: ReadRequest,
    pub tasks: Vec<ReadTask>,
    pub skipped: SourceSummary,
}

/// Groups files whose rows may cancel into one task: those of a partition, or of a bucket if all files are bucketed.
pub fn tasks(files: Vec<(DataFile, FileChange)>, same_layout: bool) -> Vec<ReadTask> {
    let bucketed = same_layout && files.iter().all(|(file, _)| file.group.bucket.is_some());
    let (mut tasks, mut groups) = (Vec::new(), BTreeMap::<_, ReadTask>::new());
    for (file, change) in files {
        match change {
            FileChange::Added(_) | FileChange::Removed(_) => {
                let group = FileGroup { bucket: file.group.bucket.filter(|_| bucketed), ..file.group.clone() };
                groups.entry(same_layout.then_some(group)).or_default().push((file, change));
            }
            _ => tasks.push(vec![(file, change)]),
        }
    }
    for files in groups.into_values() {
        let removed = files.iter().filter(|(_, change)| matches!(change, FileChange::Removed(_))).count();
        if removed > 0 && removed < files.len() {
            tasks.push(files);
        } else {
            tasks.extend(files.into_iter().map(|file| vec![file]));
        }
    }
    tasks
}

/// A part of a file is at least this large.
const MIN_PART_BYTES: u64 = 16 << 20;

/// Divides each file that is a task by itself into parts, if it is large beside a worker's share of all the tasks.
fn split_large_files(tasks: Vec<ReadTask>, workers: usize) -> Vec<ReadTask> {
    let total = tasks.iter().flatten().map(|(file, _)| file.size).fold(0, u64::saturating_add);
    let part_bytes = (total / (4 * workers as u64)).max(MIN_PART_BYTES);
    let split = |task: ReadTask| match &task[..] {
        [(file, change)] if file.size / part_bytes > 1 => {
            let parts = ((file.size / part_bytes) as usize).min(workers);
            (0..parts)
                .map(|nth| vec![(file.clone(), FileChange::Part { change: change.clone().into(), nth, parts })])
                .collect()
        }
        _ => vec![task],
    };
    tasks.into_iter().flat_map(split).collect()
}

/// Distributes tasks among workers, by size or by bucket.
pub fn assign_tasks(mut tasks: Vec<ReadTask>, workers: usize, by_bucket: bool, first: usize) -> Vec<Vec<ReadTask>> {
    if workers > 1 && !by_bucket {
        tasks = split_large_files(tasks, workers);
    }
    let size = |task: &ReadTask| {
        task.iter()
            .map(|(file, change)| (file.size / change.part().1 as u64).saturating_add(1))
            .fold(0, u64::saturating_add)
    };
    tasks.sort_by_cached_key(|task| std::cmp::Reverse(size(task)));
    let (mut shares, mut loads) = (vec![Vec::new(); workers], vec![0u64; workers]);
    for task in tasks {
        let idlest =
            || (0..workers).map(|nth| (first + nth) % workers).min_by_key(|worker| loads[*worker]).unwrap_or(0);
        let worker =
            task[0].0.group.bucket.filter(|_| by_bucket).map_or_else(idlest, |bucket| bucket as usize % workers);
        loads[worker] = loads[worker].saturating_add(size(&task));
        shares[worker].push(task);
    }
    shares
}
