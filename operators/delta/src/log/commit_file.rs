//! Reads, validates and inspects one commit of the log.

use bytes::Bytes;
use differential_deltalake_core::error::{Error, Result, bail, error};
use differential_deltalake_engine::log_requests::Token;
use differential_deltalake_engine::message::RowIdCounter;
use futures::{Stream, StreamExt};

use super::actions::{CommitInfo, CommitLine, decode_path};
use super::domains::DomainMetadata;
use super::{AddsByPath, by_path, commit_path};
use crate::checksum;
use crate::store::{PARALLEL, Store};
use crate::table_metadata::TableMetadata;

/// How many leading bytes identify a commit. Writers put a time or a random id into their first action.
const START_LENGTH: usize = 1024;

/// The first bytes of a commit, which distinguish it from any other.
pub fn start_of(commit: &[u8]) -> Bytes {
    Bytes::copy_from_slice(&commit[..commit.len().min(START_LENGTH)])
}

/// A commit's actions.
pub struct CommitFile {
    pub lines: Vec<CommitLine>,
    /// The commit's first bytes, from [`start_of`].
    pub start: Bytes,
    /// The hash of all its bytes.
    pub hash: u64,
}

impl CommitFile {
    /// `None` if the version does not exist. A file that is empty, truncated or corrupt is an error.
    pub async fn read(store: &Store, version: u64) -> Result<Option<Self>> {
        let Some(bytes) = store.log.read(store, version).await? else { return Ok(None) };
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
        let commit = Self { lines, start: start_of(bytes), hash: xxhash_rust::xxh3::xxh3_64(bytes) };
        match commit.info().and_then(|info| info.ddlake.as_ref()) {
            _ if commit.lines.is_empty() => Err(damaged(version, "is empty")),
            Some(ours) if commit.lines.len() <= ours.actions => Err(damaged(version, "is cut short")),
            Some(ours) if ours.crc32.is_some() && !checksum::is_intact_json(bytes) => bail!(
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

    /// The operation name that the commit's writer recorded.
    pub fn operation(&self) -> &str {
        self.info().and_then(|info| info.operation.as_str()).unwrap_or("no operation given")
    }

    /// See [`Provenance::unchanged`](super::actions::Provenance::unchanged).
    pub fn unchanged(&self) -> &[u64] {
        self.info().and_then(|info| info.ddlake.as_ref()).map_or(&[], |ours| &ours.unchanged)
    }

    pub fn token(&self) -> Option<Token> {
        Token::from_str_radix(&self.info()?.ddlake.as_ref()?.token, 16).ok()
    }

    /// The in-commit timestamp, or 0 if there is none.
    pub fn timestamp(&self) -> i64 {
        self.info().and_then(|info| info.in_commit_timestamp.as_i64()).unwrap_or_default()
    }

    /// `table_metadata` with any protocol and metadata that this commit sets.
    pub fn apply_to(&self, mut table_metadata: TableMetadata) -> TableMetadata {
        for line in &self.lines {
            table_metadata.protocol = line.protocol.clone().unwrap_or(table_metadata.protocol);
            table_metadata.metadata = line.meta_data.clone().unwrap_or(table_metadata.metadata);
        }
        table_metadata.cluster_columns = self.cluster_columns().unwrap_or(table_metadata.cluster_columns);
        table_metadata
    }

    fn domains(&self) -> impl Iterator<Item = &DomainMetadata> {
        self.lines.iter().filter_map(|line| line.domain_metadata.as_ref())
    }

    fn cluster_columns(&self) -> Option<Vec<Vec<String>>> {
        self.domains().find_map(DomainMetadata::cluster_columns)
    }

    /// The row ids that the table has given out, if this commit gives out any.
    pub fn row_ids(&self) -> Result<Option<RowIdCounter>> {
        self.domains().find_map(|domain| domain.row_ids().transpose()).transpose()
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

    pub fn removes_rows(&self) -> bool {
        self.lines.iter().any(|line| line.remove.as_ref().is_some_and(|remove| remove.data_change))
    }

    /// The value that it gives the `txn` of this name.
    pub fn txn(&self, name: &str) -> Option<i64> {
        self.lines.iter().filter_map(|line| line.txn.as_ref()).find(|txn| txn.app_id == name).map(|txn| txn.version)
    }

    pub fn sets_txn(&self, name: &str) -> bool {
        self.txn(name).is_some()
    }

    /// Whether it sets the metadata, the protocol or the clustering columns.
    pub fn alters_table(&self) -> bool {
        self.lines.iter().any(|line| line.meta_data.is_some() || line.protocol.is_some())
            || self.cluster_columns().is_some()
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
