//! The files of `_delta_log`.

pub mod actions;
pub(crate) mod checkpoint;
pub(crate) mod checkpoint_file;
pub(crate) mod commit_turns;
pub(crate) mod continuity;
pub(crate) mod head;
pub(crate) mod live_files;
pub mod snapshot;

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use actions::{Add, CommitInfo, CommitLine, decode_path};
use bytes::Bytes;
use differential_deltalake_core::error::{Error, Result, bail, error};
use differential_deltalake_engine::log_requests::{PutOutcome, Token};
use futures::{Stream, StreamExt};
use serde::Deserialize;

use crate::checksum;
use crate::store::{PARALLEL, Store, no_conditional_put};
use crate::stream::side_files;
use crate::table_metadata::TableMetadata;

const MAX_PUTS: u32 = 8;

pub const FOLDER: &str = "_delta_log";

/// Names a recent checkpoint.
pub const HINT: &str = "_delta_log/_last_checkpoint";

/// How much of a commit tells it from any other. Writers put a time or a random id into their first action.
const START_LENGTH: usize = 1024;

/// What [`HINT`] says.
#[derive(Clone, Copy, Default, Deserialize)]
pub struct Hint {
    pub version: u64,
    /// The checkpoint's actions.
    #[serde(default)]
    pub size: u64,
}

pub async fn hint(store: &Store) -> Result<Option<Hint>> {
    Ok(store.get(HINT).await?.and_then(|hint| serde_json::from_slice(&hint).ok()))
}

pub async fn hinted_checkpoint(store: &Store) -> Result<Option<u64>> {
    Ok(hint(store).await?.map(|hint| hint.version))
}

/// The first bytes of a commit, which tell it from any other.
pub fn start_of(commit: &[u8]) -> Bytes {
    Bytes::copy_from_slice(&commit[..commit.len().min(START_LENGTH)])
}

pub fn commit_path(version: u64) -> String {
    format!("{FOLDER}/{version:020}.json")
}

/// Live files, by name in the store.
pub type AddsByPath = HashMap<String, Add>;

pub fn by_path(adds: impl IntoIterator<Item = Add>) -> AddsByPath {
    adds.into_iter().map(|add| (decode_path(&add.path), add)).collect()
}

/// A commit's actions.
pub struct CommitFile {
    pub lines: Vec<CommitLine>,
    /// As [`start_of`] gives it.
    pub start: Bytes,
}

impl CommitFile {
    /// `None` if the version does not exist. A file that is empty, cut short or not as it was written is an error.
    pub async fn read(store: &Store, version: u64) -> Result<Option<Self>> {
        let Some(bytes) = store.get(&commit_path(version)).await? else { return Ok(None) };
        Self::parse(version, &bytes).map(Some)
    }

    /// Reads some versions in order, several at a time.
    pub fn read_all(
        store: &Store,
        versions: impl IntoIterator<Item = u64>,
    ) -> impl Stream<Item = Result<(u64, Option<Self>)>> {
        let read = move |version| async move { Ok((version, Self::read(store, version).await?)) };
        futures::stream::iter(versions).map(read).buffered(PARALLEL)
    }

    pub fn parse(version: u64, bytes: &[u8]) -> Result<Self> {
        let lines = serde_json::Deserializer::from_slice(bytes).into_iter().collect::<Result<Vec<CommitLine>, _>>();
        let lines = lines.map_err(|cause| damaged(version, &format!("is cut short or damaged ({cause})")))?;
        let commit = Self { lines, start: start_of(bytes) };
        match commit.info().and_then(|info| info.ddlake.as_ref()) {
            _ if commit.lines.is_empty() => Err(damaged(version, "is empty")),
            Some(ours) if commit.lines.len() <= ours.actions => Err(damaged(version, "is cut short")),
            Some(ours) if ours.crc32.is_some() && !checksum::is_sound_json(bytes) => bail!(
                Table,
                "the commit {} does not match its checksum; restore it from a copy, or if it was edited on purpose \
                 remove `crc32` from its first line",
                commit_path(version)
            ),
            _ => Ok(commit),
        }
    }

    pub fn info(&self) -> Option<&CommitInfo> {
        self.lines.iter().find_map(|line| line.commit_info.as_ref())
    }

    /// What its writer called it.
    pub fn operation(&self) -> &str {
        self.info().and_then(|info| info.operation.as_str()).unwrap_or("no operation given")
    }

    pub fn token(&self) -> Option<Token> {
        Token::from_str_radix(&self.info()?.ddlake.as_ref()?.token, 16).ok()
    }

    /// Its in-commit timestamp, or else 0.
    pub fn timestamp(&self) -> i64 {
        self.info().and_then(|info| info.in_commit_timestamp.as_i64()).unwrap_or_default()
    }

    /// `table_metadata` with the protocol and metadata that it sets.
    pub fn apply_to(&self, mut table_metadata: TableMetadata) -> TableMetadata {
        for line in &self.lines {
            table_metadata.protocol = line.protocol.clone().unwrap_or(table_metadata.protocol);
            table_metadata.metadata = line.meta_data.clone().unwrap_or(table_metadata.metadata);
        }
        table_metadata
    }

    pub fn apply_to_files(&self, files: &mut AddsByPath) {
        for remove in self.lines.iter().filter_map(|line| line.remove.as_ref()) {
            files.remove(&decode_path(&remove.path));
        }
        files.extend(by_path(self.lines.iter().filter_map(|line| line.add.clone())));
    }

    pub fn changes_data(&self) -> bool {
        self.lines.iter().any(|line| {
            line.add.as_ref().is_some_and(|add| add.data_change)
                || line.remove.as_ref().is_some_and(|remove| remove.data_change)
        })
    }

    pub fn sets_txn(&self, app_id: &str) -> bool {
        self.lines.iter().any(|line| line.txn.as_ref().is_some_and(|txn| txn.app_id == app_id))
    }

    /// Whether it sets the metadata or the protocol.
    pub fn alters_table(&self) -> bool {
        self.lines.iter().any(|line| line.meta_data.is_some() || line.protocol.is_some())
    }
}

pub fn token_text(token: Token) -> String {
    format!("{token:032x}")
}

fn damaged(version: u64, how: &str) -> Error {
    error!(
        Table,
        "the commit {} {how}; restore it from a copy, or if it is the newest and its writer failed, remove it",
        commit_path(version)
    )
}

/// The version that a file of the log is of, and the rest of its name.
pub fn parse_name(path: &str) -> Option<(u64, &str)> {
    let (digits, kind) = path.strip_prefix(FOLDER)?.strip_prefix('/')?.split_once('.')?;
    Some((digits.parse().ok().filter(|_| digits.len() == 20)?, kind))
}

/// The versions that the log has files for.
#[derive(Default)]
pub struct LogListing {
    pub commits: BTreeSet<u64>,
    pub checkpoints: BTreeSet<u64>,
}

impl LogListing {
    pub async fn read(store: &Store) -> Result<Self> {
        let mut listing = Self::default();
        for path in store.list(FOLDER, usize::MAX, |_| true).await? {
            let Some((version, kind)) = parse_name(&path) else { continue };
            if kind == "json" {
                listing.commits.insert(version);
            } else if kind.starts_with("checkpoint.") {
                listing.checkpoints.insert(version);
            }
        }
        Ok(listing)
    }

    pub fn latest(&self) -> Option<u64> {
        self.commits.last().max(self.checkpoints.last()).copied()
    }
}

/// Puts a commit until the version is known to exist. `None` if the store said that it stored these bytes.
pub async fn settle(store: &Store, version: u64, bytes: &Bytes) -> Result<Option<CommitFile>> {
    let mut cause = String::from("it exists, yet is absent");
    for tries in 0..MAX_PUTS {
        match store.put_if_absent(&commit_path(version), bytes.clone()).await? {
            PutOutcome::Stored => return Ok(None),
            PutOutcome::Exists => {}
            PutOutcome::Unclear(error) => cause = error.to_string(),
        }
        if let Some(commit) = CommitFile::read(store, version).await? {
            return Ok(Some(commit));
        }
        tokio::time::sleep(Duration::from_millis(20 << tries)).await;
    }
    bail!(
        Storage,
        "version {version} could not be committed in {MAX_PUTS} tries ({cause}); once the store works, start again"
    )
}

/// Some stores accept the condition of a put and ignore it. One that honours it refuses a second put.
pub async fn check_conditional_put(store: &Store) -> Result<()> {
    if store.is_local {
        return Ok(());
    }
    let (path, mut stored) = (format!("{}/probe", side_files::FOLDER), false);
    for tries in 1.. {
        match store.put_if_absent(&path, Bytes::from_static(b"put if absent\n")).await? {
            PutOutcome::Exists => break,
            PutOutcome::Stored if stored => return Err(no_conditional_put()),
            PutOutcome::Stored => stored = true,
            PutOutcome::Unclear(error) if tries >= MAX_PUTS => return Err(error),
            PutOutcome::Unclear(_) => tokio::time::sleep(Duration::from_millis(10 << tries)).await,
        }
    }
    Ok(())
}
