//! The latest version of a table, kept up as others commit, for a command that commits beside them.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use differential_deltalake_core::error::{Result, bail};
use roaring::RoaringBitmap;

use super::actions::{self, Action, Add, CommitInfo, Provenance};
use super::continuity::Anchor;
use super::snapshot::Snapshot;
use super::{AddsByPath, CommitFile, by_path, check_conditional_put, commit_turns, settle, token_text};
use crate::store::Store;
use crate::table_metadata::TableMetadata;
use crate::{deletion_vectors, runtime};

/// A commit gives up once it has lost its version this often in a row, over at least this long.
const MAX_LOSSES: u32 = 100;
const MAX_LOSING: Duration = Duration::from_secs(60);

/// After this many losses it asks the table's sinks for a turn.
const LOSSES_BEFORE_ASKING: u32 = 2;

/// The versions that the commit under way has lost.
struct Losses {
    count: u32,
    since: Instant,
    asked: Option<Instant>,
}

pub struct Head<'a> {
    store: &'a Store,
    pub version: u64,
    pub table_metadata: TableMetadata,
    pub files: AddsByPath,
    pub transactions: HashMap<String, i64>,
    anchor: Anchor,
    timestamp: i64,
    losses: Option<Losses>,
    /// The deletion-vector file of the next try.
    staged: Option<String>,
}

impl<'a> Head<'a> {
    pub fn of(store: &'a Store, snapshot: &Snapshot) -> Result<Self> {
        snapshot.check()?;
        let (version, table_metadata) = (snapshot.version(), snapshot.table_metadata());
        let (files, transactions) = (by_path(snapshot.files()?), snapshot.transactions()?);
        let commit = store.block(CommitFile::read(store, version))?;
        let anchor = Anchor::new(version, commit.as_ref(), table_metadata.metadata.id());
        let timestamp = commit.map_or(0, |commit| commit.timestamp());
        Ok(Self { store, version, table_metadata, files, transactions, anchor, timestamp, losses: None, staged: None })
    }

    /// Gets ready to commit, after work that may have taken long.
    pub fn prepare(&mut self) -> Result<()> {
        self.store.block(check_conditional_put(self.store))?;
        self.catch_up(None)
    }

    /// Takes in the commits up to the log's head, of which the `first` may have been read already.
    fn catch_up(&mut self, mut first: Option<CommitFile>) -> Result<()> {
        let (store, mut before) = (self.store, self.anchor.clone());
        while let Some(commit) = first
            .take()
            .map_or_else(|| store.block(CommitFile::read(store, self.version + 1)), |first| Ok(Some(first)))?
        {
            self.apply(commit);
        }
        before.check(store)?;
        self.table_metadata.check()
    }

    fn apply(&mut self, commit: CommitFile) {
        (self.version, self.timestamp) = (self.version + 1, commit.timestamp());
        self.anchor.advance(commit.start.clone());
        if commit.alters_table() {
            self.table_metadata = commit.apply_to(self.table_metadata.clone());
        }
        commit.apply_to_files(&mut self.files);
        self.transactions
            .extend(commit.lines.into_iter().filter_map(|line| line.txn).map(|txn| (txn.app_id, txn.version)));
    }

    /// Stores the deletion vectors of the next try. Each file comes with its count of rows, and those that are dead.
    pub fn stage_vectors(&mut self, files: Vec<(Add, u64, &RoaringBitmap)>) -> Result<Vec<Add>> {
        let packed = deletion_vectors::pack(files.iter().map(|(.., dead)| *dead).filter(|dead| !dead.is_empty()))?;
        if let Some((path, bytes)) = packed.file {
            self.store.put_fresh_now(&path, bytes)?;
            self.staged = Some(path);
        }
        let mut vectors = packed.vectors.into_iter();
        let with_vector = |(add, rows, dead): (Add, u64, &RoaringBitmap)| match dead.is_empty() {
            true => add,
            false => add.with_vector(vectors.next().expect("each bitmap was packed"), rows),
        };
        Ok(files.into_iter().map(with_vector).collect())
    }

    /// Tries the next version, and says whether it got it. If not, the head is now later.
    pub fn try_commit(&mut self, operation: &str, provenance: Provenance, actions: &[Action]) -> Result<bool> {
        let (store, token, version) = (self.store, uuid::Uuid::new_v4().as_u128(), self.version + 1);
        let info =
            CommitInfo::new(operation, runtime::now(), false, Provenance { token: token_text(token), ..provenance });
        let bytes =
            actions::encode(info.after(self.table_metadata.has_timestamps().then_some(self.timestamp)), actions);
        self.anchor.check_before_put(store)?;
        let commit = store.block(settle(store, version, &bytes))?;
        let (commit, staged) = (commit.map_or_else(|| CommitFile::parse(version, &bytes), Ok)?, self.staged.take());
        if commit.token() == Some(token) {
            self.anchor.check_after_put(store)?;
            self.apply(commit);
            if self.losses.take().is_some_and(|losses| losses.asked.is_some()) {
                // A request that stays costs each sink one wait.
                store.block(commit_turns::withdraw(store)).unwrap_or_default();
            }
            return Ok(true);
        }
        staged.map(|path| store.block(store.delete(&path))).transpose()?;
        self.lose()?;
        self.catch_up(Some(commit)).map(|()| false)
    }

    fn lose(&mut self) -> Result<()> {
        let losses = self.losses.get_or_insert(Losses { count: 0, since: Instant::now(), asked: None });
        losses.count += 1;
        if losses.count >= MAX_LOSSES && losses.since.elapsed() >= MAX_LOSING {
            let count = losses.count;
            bail!(Conflict, "other writers took {count} versions in a row first; try again when they are less busy");
        } else if losses.count >= LOSSES_BEFORE_ASKING
            && losses.asked.is_none_or(|at| at.elapsed() >= commit_turns::PERIOD)
        {
            losses.asked = Some(Instant::now());
            self.store.block(commit_turns::ask(self.store))?;
        }
        Ok(())
    }
}
