//! The committer's requests to the Delta log, and the log's replies.
//!
//! The log answers requests one at a time, in order. An error that retrying cannot cure is not a reply: it stops the
//! sink.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use differential_deltalake_core::error::Error;
use differential_deltalake_core::row::identity_columns::HighWaterMarks;
use differential_deltalake_core::row::table_spec::TableSpec;
use differential_deltalake_core::row::wire::WireBatch;
use roaring::RoaringBitmap;

use crate::message::{DataFile, FileId, LiveFile, RowIdCounter, StateChanges, StateRun, StoredVector};

/// Unique to one attempt at a commit, and written into it.
pub type Token = u128;

/// The operation of a commit that returns the table to an earlier version.
pub const RESTORE: &str = "RESTORE";

/// The operation of a commit by which a run takes its stream over.
pub const CLAIM: &str = "CLAIM";

/// The operation of a commit that changes only a stream's stored state, and no row.
pub const PROGRESS: &str = "PROGRESS";

/// The operation of a compaction.
pub const OPTIMIZE: &str = "OPTIMIZE";

/// The operation of a commit that deletes the rows which meet a condition.
pub const DELETE: &str = "DELETE";

/// The operation of the commits by which a purge tells the table's writers of its steps. They change no row.
pub const PURGE: &str = "PURGE";

/// How rows are deleted in this table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeleteStrategy {
    /// Whether a delete sets a deletion vector. Otherwise the row's file is rewritten (copy on write).
    pub by_vector: bool,
    /// Whether a commit that deletes rows needs change files.
    pub change_feed: bool,
}

/// What must be stored before a commit, besides its data files.
#[derive(Clone, Debug)]
pub struct Staging {
    pub token: Token,
    /// The specification of the interval's rows. `None` for a compaction.
    pub table_spec: Option<Arc<TableSpec>>,
    /// The whole deletion vector of each file, live or new, that loses rows and keeps some. It is empty if the
    /// workers store them.
    pub vectors: BTreeMap<FileId, Arc<RoaringBitmap>>,
    pub offsets: BTreeMap<String, String>,
    pub tombstones: Vec<WireBatch>,
    /// The dataflow's whole state after the commit, and the commit's frontier. `None` if the commit leaves it alone.
    pub state: Option<(StateChanges, i64)>,
    /// Milliseconds since 1970.
    pub now: i64,
}

/// The rest of the commit that was last staged. Equal proposals are encoded as equal bytes.
#[derive(Clone, Debug)]
pub struct Proposal {
    pub version: u64,
    /// `None` for a compaction, which changes no row.
    pub epochs: Option<Range<i64>>,
    /// The table's new columns and layout.
    pub table_spec: Option<Arc<TableSpec>>,
    /// The first and last epoch at which the rows may have changed.
    pub changed: Option<(i64, i64)>,
    pub added: Vec<DataFile>,
    /// The table's row ids, once `added` have taken theirs.
    pub row_ids: Option<RowIdCounter>,
    /// The marks that `added` advance.
    pub high_water_marks: HighWaterMarks,
    pub change_files: Vec<DataFile>,
    /// The deletion vectors that workers have stored, in place of the staging.
    pub vectors: BTreeMap<FileId, StoredVector>,
    /// No file was begun before this time, in milliseconds since 1970.
    pub begun: i64,
    /// Files that have no live row left, or whose rows are in `added`.
    pub removed: Vec<FileId>,
    pub rows_added: u64,
    pub rows_removed: u64,
    /// The version of the run's previous interval, and how long it took. A commit cannot record its own latency.
    pub previous_latency: Option<(u64, Duration)>,
}

#[derive(Debug)]
pub enum LogRequest {
    /// Answered by [`LogReply::Staged`].
    Stage(Staging),
    /// Put if absent. Answered by [`LogReply::Put`].
    Put(Proposal),
    /// Reads the commits from this version to the log's head. Answered by [`LogReply::Read`].
    Read(u64),
    /// The last proposal is in the table. Not answered.
    Confirm,
    /// Answered by [`LogReply::Closed`] once background work has ended.
    Close,
}

#[derive(Debug)]
pub enum LogReply {
    /// The runs in which the updates of the state were stored.
    Staged(Vec<StateRun>),
    /// The outcome, and the size in bytes of the commit and of what was staged for it.
    Put(PutOutcome, u64),
    /// `None` if the version does not exist, and so the one before it is the head.
    Read(Option<Box<LogEntry>>),
    Closed,
}

#[derive(Debug)]
#[must_use]
pub enum PutOutcome {
    Stored,
    /// The store says that the version exists. It may be this very commit, or even be absent.
    Exists,
    /// The put may have been stored, or may yet be.
    Unclear(Error),
}

/// A summary of what consecutive versions of the log mean to this stream.
///
/// The versions reach the log's head, unless the first is the stream's own attempt or the last stops the stream.
#[derive(Debug, Default)]
pub struct LogEntry {
    /// The last of the versions.
    pub version: u64,
    /// The last version's token.
    pub token: Option<Token>,
    /// The last version's operation, for error messages.
    pub operation: String,
    /// Whether the last version claims this stream's `app_id`, which fences this run.
    pub claims: bool,
    /// Why the sink cannot go on after the last version: it sets unsuitable metadata or protocol, or undoes the
    /// stream's commits.
    pub conflict: Option<Error>,
    pub changes_data: bool,
    /// Whether a purge is under way, so that no compaction which has begun may be committed.
    pub purges: bool,
    /// Set if a delete has added to the stream's stored state. It has the new tombstones, and maybe some known ones.
    pub tombstones: Option<Vec<WireBatch>>,
    /// Set if the versions alter the metadata or protocol.
    pub deleting: Option<DeleteStrategy>,
    /// Set if the versions alter the schema. The table keeps all of its columns, and may have more.
    pub table_spec: Option<TableSpec>,
    /// Set if the versions gave out row ids.
    pub row_ids: Option<RowIdCounter>,
    /// Set if the versions gave out values of identity columns.
    pub high_water_marks: Option<HighWaterMarks>,
    /// The removed files, among those that the stream keeps track of.
    pub removed: Vec<FileId>,
    /// The added files. A file that only gets another deletion vector keeps its id.
    pub added: Vec<LiveFile>,
}
