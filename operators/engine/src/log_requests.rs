//! What the committer asks of the table's log, and what it can be answered.
//!
//! The log answers requests one at a time, in order. An error that retrying cannot cure is no reply:
//! it stops the sink.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use differential_deltalake_core::error::Error;
use differential_deltalake_core::row::table_spec::TableSpec;
use differential_deltalake_core::row::wire::WireBatch;
use roaring::RoaringBitmap;

use crate::message::{DataFile, FileId, LiveFile};

/// Unique to one attempt at a commit, and written into it.
pub type Token = u128;

/// The operation of a commit that returns the table to an earlier version.
pub const RESTORE: &str = "RESTORE";

/// The operation of a commit by which a run takes its stream over.
pub const CLAIM: &str = "CLAIM";

/// The operation of a commit that changes only what a stream knows.
pub const PROGRESS: &str = "PROGRESS";

/// The operation of a compaction.
pub const OPTIMIZE: &str = "OPTIMIZE";

/// What deleting a row takes in this table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deleting {
    /// Otherwise its file is written again.
    pub by_vector: bool,
    pub change_feed: bool,
}

/// What a commit needs stored before it, beside its data files.
#[derive(Clone, Debug)]
pub struct Staging {
    pub token: Token,
    /// False for a compaction.
    pub has_epochs: bool,
    /// The whole deletion vector of each file, live or new, that loses rows and keeps some.
    pub vectors: BTreeMap<FileId, Arc<RoaringBitmap>>,
    pub offsets: BTreeMap<String, String>,
    pub tombstones: Vec<WireBatch>,
    /// Milliseconds since 1970.
    pub now: i64,
}

/// The rest of the commit that was last staged. An equal proposal makes equal bytes.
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
    pub change_files: Vec<DataFile>,
    /// No file was begun before this time, in milliseconds since 1970.
    pub begun: i64,
    /// Files that have no live row left, or whose rows are in `added`.
    pub removed: Vec<FileId>,
    pub rows_added: u64,
    pub rows_removed: u64,
    /// The version of the run's last interval, and how long that took. No commit can know its own time.
    pub earlier: Option<(u64, Duration)>,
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
    Staged,
    /// With the bytes of the commit and of what was staged for it.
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

/// What consecutive versions of the log mean to this stream.
///
/// They reach the log's head, unless the first is the stream's own attempt or the last is one that stops it.
#[derive(Debug, Default)]
pub struct LogEntry {
    /// The last of them.
    pub version: u64,
    /// The last one's.
    pub token: Option<Token>,
    /// What the last one's writer called it, for messages.
    pub operation: String,
    /// Whether the last one claims this stream's `app_id`.
    pub claims: bool,
    /// Why the sink cannot go on after the last one: it sets metadata or a protocol, or undoes the stream's commits.
    pub unfit: Option<Error>,
    pub changes_data: bool,
    /// Set if they alter the metadata or protocol.
    pub deleting: Option<Deleting>,
    /// Set if they alter the schema. It has the columns that it had, and maybe more.
    pub table_spec: Option<TableSpec>,
    /// Of the files that the stream keeps track of.
    pub removed: Vec<FileId>,
    /// A file that only has another deletion vector keeps its id.
    pub added: Vec<LiveFile>,
}
