//! The latest version of a table, kept current for a maintenance command that commits concurrently with other writers.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::row::table_spec::RowTracking;
use differential_deltalake_engine::message::RowIdCounter;
use roaring::RoaringBitmap;

use super::actions::{self, Action, Add, CommitInfo, Provenance};
use super::continuity::LogAnchor;
use super::domains::DomainMetadata;
use super::purge_notices::PurgeNotices;
use super::snapshot::Snapshot;
use super::{AddsByPath, CommitFile, by_path, check_conditional_put, commit_turns, put_commit, token_text};
use crate::store::Store;
use crate::table_metadata::TableMetadata;
use crate::{deletion_vectors, runtime};

/// A commit gives up once it has lost this many races in a row, over at least this much time.
const MAX_LOST_RACES: u32 = 100;
const MAX_RACE_TIME: Duration = Duration::from_secs(60);

/// After this many lost races, a commit asks the table's sinks for a turn.
const LOST_RACES_BEFORE_ASKING: u32 = 2;

/// The races for a version that the current commit has lost.
struct LostRaces {
    count: u32,
    since: Instant,
    asked: Option<Instant>,
}

pub struct TableHead<'a> {
    store: &'a Store,
    pub version: u64,
    pub table_metadata: TableMetadata,
    pub files: AddsByPath,
    pub transactions: HashMap<String, i64>,
    pub purges: PurgeNotices,
    row_ids: RowIdCounter,
    /// `row_ids` once the next attempt's files have taken theirs, if any has.
    staged_row_ids: Option<RowIdCounter>,
    anchor: LogAnchor,
    timestamp: i64,
    lost_races: Option<LostRaces>,
    /// The deletion-vector file that was stored for the next attempt.
    staged: Option<String>,
}

impl<'a> TableHead<'a> {
    pub fn of(store: &'a Store, snapshot: &Snapshot) -> Result<Self> {
        snapshot.check()?;
        let (version, table_metadata) = (snapshot.version(), snapshot.table_metadata());
        let (files, transactions) = (by_path(snapshot.files()?), snapshot.transactions()?);
        let commit = store.block(CommitFile::read(store, version))?;
        let anchor = LogAnchor::new(version, commit.as_ref(), table_metadata.metadata.id());
        let timestamp = commit.map_or(0, |commit| commit.timestamp());
        Ok(Self {
            store,
            version,
            table_metadata,
            files,
            transactions,
            purges: PurgeNotices::default(),
            row_ids: snapshot.row_ids()?,
            staged_row_ids: None,
            anchor,
            timestamp,
            lost_races: None,
            staged: None,
        })
    }

    /// Checks the store and catches up with the log. Call it before committing, as the preceding work may have taken
    /// long.
    pub fn prepare(&mut self) -> Result<()> {
        self.store.block(check_conditional_put(self.store))?;
        self.catch_up(None)
    }

    /// Applies the commits up to the log's head. `first` is the next commit, if the caller has already read it.
    fn catch_up(&mut self, mut first: Option<CommitFile>) -> Result<()> {
        let (store, mut before) = (self.store, self.anchor.clone());
        while let Some(commit) = first
            .take()
            .map_or_else(|| store.block(CommitFile::read(store, self.version + 1)), |first| Ok(Some(first)))?
        {
            self.apply(commit)?;
        }
        before.check(store)?;
        self.table_metadata.check()
    }

    fn apply(&mut self, commit: CommitFile) -> Result<()> {
        self.row_ids = commit.row_ids()?.unwrap_or(self.row_ids);
        (self.version, self.timestamp) = (self.version + 1, commit.timestamp());
        self.anchor.advance(commit.start.clone());
        self.purges.read(&commit);
        if commit.alters_table() {
            self.table_metadata = commit.apply_to(self.table_metadata.clone());
        }
        commit.apply_to_files(&mut self.files);
        self.transactions
            .extend(commit.lines.into_iter().filter_map(|line| line.txn).map(|txn| (txn.app_id, txn.version)));
        Ok(())
    }

    /// Gives a file of `rows` that the next attempt adds its row ids, if it needs them and has none.
    pub fn with_row_ids(&mut self, mut add: Add, rows: u64) -> Add {
        if self.table_metadata.row_tracking() != RowTracking::Off && add.row_defaults().is_none() {
            let of_live = self.files.get(&actions::decode_path(&add.path)).and_then(Add::row_defaults);
            let new = || self.staged_row_ids.get_or_insert(self.row_ids).assign(rows, self.version + 1);
            add.set_row_defaults(Some(of_live.unwrap_or_else(new)));
        }
        add
    }

    /// Stores the deletion vectors for the next attempt, and returns the actions with their descriptors. Each file
    /// comes with its row count and its deleted rows.
    pub fn stage_vectors(&mut self, files: Vec<(Add, u64, &RoaringBitmap)>) -> Result<Vec<Add>> {
        let packed = deletion_vectors::pack(files.iter().map(|(.., dead)| *dead).filter(|dead| !dead.is_empty()))?;
        if let Some((path, bytes)) = packed.file {
            self.store.put_fresh_now(&path, bytes)?;
            self.staged = Some(path);
        }
        let mut vectors = packed.vectors.into_iter().map(deletion_vectors::describe);
        let with_vector = |(add, rows, dead): (Add, u64, &RoaringBitmap)| {
            if dead.is_empty() { add } else { add.with_vector(vectors.next().expect("each bitmap was packed"), rows) }
        };
        Ok(files.into_iter().map(with_vector).collect())
    }

    /// Tries to commit the next version, and returns whether it succeeded. If not, `self` has caught up with the log.
    pub fn try_commit(&mut self, operation: &str, provenance: Provenance, mut actions: Vec<Action>) -> Result<bool> {
        self.purges.check(actions.iter().filter_map(|action| match action {
            Action::Add(add) => Some(&add.path),
            Action::Cdc(cdc) => Some(&cdc.path),
            _ => None,
        }))?;
        actions.extend(self.staged_row_ids.take().map(DomainMetadata::of_row_ids).map(Action::DomainMetadata));
        let (store, token, version) = (self.store, uuid::Uuid::new_v4().as_u128(), self.version + 1);
        let info =
            CommitInfo::new(operation, runtime::now(), false, Provenance { token: token_text(token), ..provenance });
        let bytes = actions::encode(info.for_table(&self.table_metadata, self.timestamp), &actions);
        self.anchor.check_before_put(store)?;
        let commit = store.block(put_commit(store, version, &bytes))?;
        let (commit, staged) = (commit.map_or_else(|| CommitFile::parse(version, &bytes), Ok)?, self.staged.take());
        if commit.token() == Some(token) {
            self.anchor.check_after_put(store)?;
            self.apply(commit)?;
            if self.lost_races.take().is_some_and(|lost_races| lost_races.asked.is_some()) {
                // The commit has succeeded, so ignore a failure: a leftover request only makes each sink wait once.
                let _ = store.block(commit_turns::withdraw(store));
            }
            return Ok(true);
        }
        if let Some(path) = staged {
            store.block(store.delete(&path))?;
        }
        self.record_lost_race()?;
        self.catch_up(Some(commit)).map(|()| false)
    }

    fn record_lost_race(&mut self) -> Result<()> {
        let lost_races = self.lost_races.get_or_insert(LostRaces { count: 0, since: Instant::now(), asked: None });
        lost_races.count += 1;
        if lost_races.count >= MAX_LOST_RACES && lost_races.since.elapsed() >= MAX_RACE_TIME {
            let count = lost_races.count;
            bail!(Conflict, "other writers took {count} versions in a row first; try again when they are less busy");
        } else if lost_races.count >= LOST_RACES_BEFORE_ASKING
            && lost_races.asked.is_none_or(|at| at.elapsed() >= commit_turns::PERIOD)
        {
            lost_races.asked = Some(Instant::now());
            self.store.block(commit_turns::ask(self.store))?;
        }
        Ok(())
    }
}
