//! The Delta log: the names of the files in `_delta_log`, and the modules that read and write them.

pub mod actions;
pub(crate) mod checkpoint;
pub(crate) mod checkpoint_file;
mod commit_file;
pub(crate) mod commit_turns;
pub(crate) mod continuity;
pub mod domains;
pub(crate) mod head;
mod listing;
pub(crate) mod live_files;
mod log_store;
pub(crate) mod purge_notices;
pub mod snapshot;

use std::collections::HashMap;

use differential_deltalake_core::error::Result;
use serde::Deserialize;

use self::actions::{Add, decode_path};
pub use self::commit_file::{CommitFile, start_of, token_text};
pub use self::listing::LogListing;
pub use self::log_store::{
    CatalogCommits, ConditionalPutLog, LogStore, Maintenance, RatifiedCommit, check_conditional_put, put_commit,
};
use crate::store::Store;

pub const FOLDER: &str = "_delta_log";

/// The file that names a recent checkpoint.
pub const LAST_CHECKPOINT: &str = "_delta_log/_last_checkpoint";

/// The contents of `_last_checkpoint`.
#[derive(Clone, Copy, Default, Deserialize)]
pub struct CheckpointHint {
    pub version: u64,
    /// The number of actions in the checkpoint.
    #[serde(default)]
    pub size: u64,
}

pub async fn hint(store: &Store) -> Result<Option<CheckpointHint>> {
    Ok(store.get(LAST_CHECKPOINT).await?.and_then(|hint| serde_json::from_slice(&hint).ok()))
}

pub async fn hinted_checkpoint(store: &Store) -> Result<Option<u64>> {
    Ok(hint(store).await?.map(|hint| hint.version))
}

pub fn commit_path(version: u64) -> String {
    format!("{FOLDER}/{version:020}.json")
}

/// The path of a commit that is proposed to a catalog.
pub fn staged_path(name: &str) -> String {
    format!("{FOLDER}/_staged_commits/{name}")
}

/// The version that the file at this path was proposed for, if it is a staged commit.
pub fn staged_version(path: &str) -> Option<u64> {
    path.strip_prefix(&staged_path(""))?.split_once('.')?.0.parse().ok()
}

/// The last part of a path.
pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Live files, by path in the store.
pub type AddsByPath = HashMap<String, Add>;

pub fn by_path(adds: impl IntoIterator<Item = Add>) -> AddsByPath {
    adds.into_iter().map(|add| (decode_path(&add.path), add)).collect()
}

/// Splits the path of a log file into its version and the rest of its name.
pub fn parse_name(path: &str) -> Option<(u64, &str)> {
    let (digits, kind) = path.strip_prefix(FOLDER)?.strip_prefix('/')?.split_once('.')?;
    Some((digits.parse().ok().filter(|_| digits.len() == 20)?, kind))
}
