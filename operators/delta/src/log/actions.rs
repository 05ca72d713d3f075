//! The log's actions, as JSON.
//!
//! A path is kept exactly as the log spells it. `deltalake`'s types decode it and encode it again, and a `remove` whose
//! path is spelled differently from its `add` removes nothing.

use std::collections::{BTreeMap, HashSet};

use delta_kernel::actions::{Metadata, Protocol};
use differential_deltalake_engine::message::RowDefaults;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::domains::DomainMetadata;
use crate::checksum;
use crate::table_metadata::TableMetadata;

/// The version of this library's stored format: its `txn` names, its `commitInfo` and its side files.
pub const FORMAT: u32 = 2;

pub type StringMap = BTreeMap<String, Option<String>>;

/// The protocol's descriptor of a deletion vector: where it is stored, and how many rows it deletes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VectorDescriptor {
    pub storage_type: String,
    pub path_or_inline_dv: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<i32>,
    pub size_in_bytes: i32,
    pub cardinality: i64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Add {
    pub path: String,
    #[serde(default)]
    pub partition_values: StringMap,
    pub size: i64,
    pub modification_time: i64,
    pub data_change: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stats: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tags: Option<StringMap>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deletion_vector: Option<VectorDescriptor>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base_row_id: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_row_commit_version: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clustering_provider: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Remove {
    pub path: String,
    pub deletion_timestamp: Option<i64>,
    pub data_change: bool,
    pub extended_file_metadata: Option<bool>,
    pub partition_values: Option<StringMap>,
    pub size: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deletion_vector: Option<VectorDescriptor>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base_row_id: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub default_row_commit_version: Option<i64>,
}

/// A file of the change data feed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Cdc {
    pub path: String,
    #[serde(default)]
    pub partition_values: StringMap,
    pub size: i64,
    #[serde(default)]
    pub data_change: bool,
}

impl Add {
    /// The action that removes this file, with exactly its deletion vector.
    pub fn remove(&self, now: i64, data_change: bool) -> Remove {
        Remove {
            path: self.path.clone(),
            deletion_timestamp: Some(now),
            data_change,
            extended_file_metadata: Some(true),
            partition_values: Some(self.partition_values.clone()),
            size: Some(self.size),
            deletion_vector: self.deletion_vector.clone(),
            base_row_id: self.base_row_id,
            default_row_commit_version: self.default_row_commit_version,
        }
    }

    pub fn row_defaults(&self) -> Option<RowDefaults> {
        Some(RowDefaults { base_row_id: self.base_row_id?, commit_version: self.default_row_commit_version? })
    }

    pub fn set_row_defaults(&mut self, defaults: Option<RowDefaults>) {
        (self.base_row_id, self.default_row_commit_version) =
            defaults.map(|own| (own.base_row_id, own.commit_version)).unzip();
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Txn {
    pub app_id: String,
    pub version: i64,
    pub last_updated: Option<i64>,
}

/// Our part of a `commitInfo`, under its key `ddlake`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Provenance {
    pub format: u32,
    /// The checksum of the whole commit. Absent from format 1.
    pub crc32: Option<String>,
    /// Empty in a commit that belongs to no stream.
    pub app_id: String,
    /// The id of the run that made it. Absent from format 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<String>,
    /// Unique to one commit attempt, so that a writer can recognise its own commit.
    pub token: String,
    /// How many actions follow, so that a truncated file is detected.
    pub actions: usize,
    /// `[lower, upper)`. Absent from a claim.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub epochs: Option<(i64, i64)>,
    /// The first and last epoch at which the rows may have changed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changed: Option<(i64, i64)>,
    pub rows_added: u64,
    pub rows_removed: u64,
    /// The sources whose offsets advanced.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<String>,
    /// The version of the run's previous data commit, and that commit's latency in microseconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub latency: Option<(u64, u64)>,
    /// The names of files that no commit has named, and that a purge is about to remove.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub discarded: Vec<String>,
    /// In the commit before which a purge removes the log, the [hashes](super::CommitFile::hash) of the commits just before
    /// it whose versions had the same rows and columns, from the newest on.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unchanged: Vec<u64>,
}

/// The protocol allows any JSON in a `commitInfo`, so the fields that other writers also set are untyped.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct CommitInfo {
    #[serde(skip_serializing_if = "Value::is_null")]
    pub in_commit_timestamp: Value,
    pub timestamp: Value,
    pub operation: Value,
    pub operation_parameters: Value,
    pub operation_metrics: Value,
    pub is_blind_append: Value,
    pub engine_info: Value,
    #[serde(skip_serializing_if = "Value::is_null")]
    pub tags: Value,
    #[serde(skip_serializing_if = "Value::is_null")]
    pub txn_id: Value,
    pub ddlake: Option<Provenance>,
}

impl CommitInfo {
    pub fn new(operation: &str, now: i64, blind_append: bool, provenance: Provenance) -> Self {
        Self {
            in_commit_timestamp: Value::Null,
            timestamp: now.into(),
            operation: operation.into(),
            operation_parameters: serde_json::json!({}),
            operation_metrics: Value::Null,
            is_blind_append: blind_append.into(),
            engine_info: concat!("differential-deltalake/", env!("CARGO_PKG_VERSION")).into(),
            tags: Value::Null,
            txn_id: Value::Null,
            ddlake: Some(Provenance { format: FORMAT, crc32: Some(checksum::BLANK.into()), ..provenance }),
        }
    }

    /// Adds what the table's features ask for. `previous` is the last version's in-commit timestamp.
    pub(crate) fn for_table(mut self, table: &TableMetadata, previous: i64) -> Self {
        let timestamp = previous.saturating_add(1).max(self.timestamp.as_i64().unwrap_or_default());
        self.in_commit_timestamp = table.has_timestamps().then_some(timestamp).into();
        if table.supports("catalogManaged") {
            self.txn_id = self.ddlake.as_ref().map(|provenance| provenance.token.as_str()).into();
        }
        if table.row_tracking().columns().is_some() {
            self.tags = serde_json::json!({ "delta.rowTracking.preserved": "true" });
        }
        self
    }
}

/// An action to write.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Action<'a> {
    CommitInfo(&'a CommitInfo),
    Protocol(&'a Protocol),
    MetaData(&'a Metadata),
    Txn(Txn),
    Remove(Remove),
    Add(&'a Add),
    Cdc(Cdc),
    DomainMetadata(DomainMetadata),
}

/// One parsed line of a commit. All fields are `None` for an action that this library does not use.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CommitLine {
    pub commit_info: Option<CommitInfo>,
    pub protocol: Option<Protocol>,
    pub meta_data: Option<Metadata>,
    pub txn: Option<Txn>,
    pub remove: Option<Remove>,
    pub add: Option<Add>,
    pub cdc: Option<Cdc>,
    pub domain_metadata: Option<DomainMetadata>,
}

/// The bytes of a commit, with `info` first.
pub fn encode(mut info: CommitInfo, actions: &[Action]) -> bytes::Bytes {
    if let Some(provenance) = &mut info.ddlake {
        provenance.actions = actions.len();
        info.operation_metrics = metrics(provenance, actions);
    }
    let mut bytes = Vec::with_capacity(512 * (actions.len() + 1));
    for action in [&Action::CommitInfo(&info)].into_iter().chain(actions) {
        serde_json::to_writer(&mut bytes, action).expect("actions have string keys, and a vector takes any bytes");
        bytes.push(b'\n');
    }
    checksum::seal_json(bytes)
}

/// The lines of one of our own commits that are not about files.
pub fn table_changes(commit: &[u8]) -> impl Iterator<Item = CommitLine> {
    let is_of_file =
        |line: &&[u8]| [&b"{\"add\""[..], b"{\"remove\"", b"{\"cdc\""].iter().any(|kind| line.starts_with(kind));
    commit
        .split(|byte| *byte == b'\n')
        .filter(move |line| !is_of_file(line))
        .filter_map(|line| serde_json::from_slice(line).ok())
}

/// A commit's `operationMetrics`, under the names that Spark uses in DESCRIBE HISTORY.
fn metrics(provenance: &Provenance, actions: &[Action]) -> Value {
    let (mut added, mut removed, mut change_files) = (Vec::new(), Vec::new(), 0);
    for action in actions {
        match action {
            Action::Add(add) => added.push((&add.path, add.size)),
            Action::Remove(remove) => removed.push((&remove.path, remove.size.unwrap_or(0))),
            Action::Cdc(_) => change_files += 1,
            _ => {}
        }
    }
    // A file that only gets another deletion vector is both removed and added.
    let removed_paths: HashSet<_> = removed.iter().map(|(path, _)| *path).collect();
    let kept: HashSet<_> =
        added.extract_if(.., |(path, _)| removed_paths.contains(path)).map(|(path, _)| path).collect();
    removed.retain(|(path, _)| !kept.contains(path));
    let bytes =
        |files: &[(&String, i64)]| files.iter().map(|(_, size)| size.unsigned_abs()).fold(0, u64::saturating_add);
    let vectors = actions.iter().filter(|action| matches!(action, Action::Add(add) if add.deletion_vector.is_some()));
    let all = [
        ("numOutputRows", provenance.rows_added),
        ("numDeletedRows", provenance.rows_removed),
        ("numAddedFiles", added.len() as u64),
        ("numAddedBytes", bytes(&added)),
        ("numRemovedFiles", removed.len() as u64),
        ("numRemovedBytes", bytes(&removed)),
        ("numDeletionVectorsAdded", vectors.count() as u64),
        ("numAddedChangeFiles", change_files),
    ];
    all.into_iter().map(|(name, count)| (name, count.to_string())).collect()
}

/// The characters to escape in a folder name or a URI: all but letters, digits, `-`, `_` and `.`.
pub const UNRESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// Percent-encodes a path in the store for the log.
pub fn encode_path(name: &str) -> String {
    const PATH: &AsciiSet = &UNRESERVED.remove(b'/').remove(b'=');
    utf8_percent_encode(name, PATH).to_string()
}

pub fn decode_path(uri: &str) -> String {
    percent_decode_str(uri).decode_utf8_lossy().into_owned()
}

/// Whether a path from the log is a full URL or begins with `/`.
pub fn is_absolute(uri: &str) -> bool {
    let is_scheme = |text: &str| text.chars().all(|letter| letter.is_ascii_alphanumeric() || "+-.".contains(letter));
    uri.starts_with('/') || uri.split_once(":/").is_some_and(|(scheme, _)| is_scheme(scheme))
}

impl Add {
    /// Whether the file's deletion vector is inline in the log. Format 1 wrote small vectors that way.
    pub fn has_inline_vector(&self) -> bool {
        self.deletion_vector.as_ref().is_some_and(VectorDescriptor::is_inline)
    }

    /// This action with a deletion vector. `rows` is the file's row count, including deleted rows.
    pub fn with_vector(self, vector: VectorDescriptor, rows: u64) -> Self {
        Self {
            stats: Some(crate::data_files::statistics::widened(self.stats.as_deref(), rows)),
            deletion_vector: Some(vector),
            ..self
        }
    }
}

impl VectorDescriptor {
    pub fn is_inline(&self) -> bool {
        self.storage_type == crate::deletion_vectors::INLINE
    }
}
