//! Side files: the files under `_ddlake` that hold each stream's state, with their paths, JSON format and backup
//! copies.
//!
//! [`StateManifest`] decides what goes into them.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use arrow::array::RecordBatch;
use bytes::Bytes;
use differential_deltalake_core::error::{Error, Result, bail, error};
use differential_deltalake_engine::restart::StreamDefinition;
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};

pub use super::state_manifest::{StateManifest, first_seed, random_seed};
use crate::checksum;
use crate::data_files::open_file::CheckedParquetFile;
use crate::log::actions::FORMAT;
use crate::store::Store;
use crate::stored_state::StoredState;
use crate::table_metadata::TableMetadata;

/// Readers and other programs' vacuums skip a folder whose name starts with an underscore.
pub const FOLDER: &str = "_ddlake";

/// Trino's vacuum skips only the log's folder, so side files that it could remove have a backup copy here. The name
/// sorts before the commits, where a reader's listing begins.
const BACKUP_FOLDER: &str = "_delta_log/.ddlake";

/// Whether Trino could checkpoint or vacuum the table. It writes only to object stores, and not to a table with
/// deletion vectors.
pub fn is_writable_by_trino(store: &Store, table_metadata: &TableMetadata) -> bool {
    !store.is_local && !table_metadata.supports("deletionVectors")
}

fn backup_path(path: &str) -> String {
    path.replacen(FOLDER, BACKUP_FOLDER, 1)
}

/// For the path of a backup copy, the path of its side file. Any other path is returned as it is.
pub fn original_path(path: &str) -> Cow<'_, str> {
    path.strip_prefix(BACKUP_FOLDER).map_or(path.into(), |rest| format!("{FOLDER}{rest}").into())
}

/// Side files, followed by their backup copies if those are `wanted`.
pub fn with_backups(mut files: Vec<(String, Bytes)>, wanted: bool) -> Vec<(String, Bytes)> {
    if wanted {
        files.extend(files.clone().into_iter().map(|(path, bytes)| (backup_path(&path), bytes)));
    }
    files
}

/// A stream's folder. Any `app_id` gives a short and safe name.
pub fn folder(app_id: &str) -> String {
    let plain: String = app_id.chars().filter(char::is_ascii_alphanumeric).take(32).collect();
    format!("{FOLDER}/{plain}-{:016x}", xxhash_rust::xxh3::xxh3_64(app_id.as_bytes()))
}

/// The JSON file of one increment of a state manifest.
#[derive(Serialize, Deserialize)]
pub(super) struct SideFile {
    pub format: u32,
    /// Absent from format 1.
    pub crc32: Option<String>,
    pub app_id: String,
    #[serde(flatten)]
    pub definition: StreamDefinition,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub columns: Option<BTreeSet<String>>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub others_columns: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub overwrite: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state: Option<StoredState>,
    pub parent: Option<i64>,
    pub offsets: BTreeMap<String, String>,
    /// Whether a Parquet file of the same name holds tombstones.
    pub tombstones: bool,
    /// Absent if there are none, and for tombstones of format 1, which hold their keys.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fingerprints: Option<FingerprintRule>,
}

/// How the fingerprints of tombstones were made.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct FingerprintRule {
    pub seed: u64,
    /// As [`tombstones::forms`](differential_deltalake_core::row::tombstones::forms) gives them.
    pub forms: BTreeMap<String, String>,
}

impl SideFile {
    pub async fn read(store: &Store, path: &str) -> Result<Self> {
        let bytes = read_bytes(store, path).await?;
        let json: serde_json::Value = serde_json::from_slice(&bytes).map_err(|cause| damaged(path, &cause))?;
        if let Some(format) = json["format"].as_u64().filter(|format| *format > FORMAT.into()) {
            bail!(Table, "{path} has format {format}, and this library knows {FORMAT}; use a newer library");
        }
        let file = Self::deserialize(json).map_err(|cause| damaged(path, &cause))?;
        if (file.format != 1 || file.crc32.is_some()) && !checksum::is_intact_json(&bytes) {
            return Err(damaged(path, &"it does not match its checksum"));
        }
        Ok(file)
    }
}

/// Reads a side file, or its backup copy if the file is gone.
pub(crate) async fn get(store: &Store, path: &str) -> Result<Option<Bytes>> {
    match store.get(path).await? {
        Some(bytes) => Ok(Some(bytes)),
        None => store.get(&backup_path(path)).await,
    }
}

pub(super) async fn read_bytes(store: &Store, path: &str) -> Result<Bytes> {
    get(store, path).await?.ok_or_else(|| damaged(path, &"it is missing"))
}

/// Opens a file of tombstones, and checks all of it.
pub(super) async fn open_tombstones(store: &Store, path: &str, bytes: Bytes) -> Result<CheckedParquetFile> {
    let open = async {
        let mut file = CheckedParquetFile::of_bytes(store, path, bytes).await?;
        file.check().await.map(|()| file)
    };
    open.await.map_err(|_| damaged(path, &"it is cut short, or does not match its checksum"))
}

pub(super) async fn decode_tombstones(store: &Store, path: &str) -> Result<Vec<RecordBatch>> {
    let (reader, decoding) = open_tombstones(store, path, read_bytes(store, path).await?).await?.rows()?;
    let (mut batches, mut all) = (reader.build().map_err(|cause| damaged(path, &cause))?, Vec::new());
    while let Some(batch) = batches.try_next().await.map_err(|cause| damaged(path, &cause))? {
        all.extend(decoding.finish(batch, false).map_err(|cause| damaged(path, &cause))?);
    }
    Ok(all)
}

pub(super) fn damaged(path: &str, cause: &dyn std::fmt::Display) -> Error {
    error!(
        Table,
        "the stream's side file {path} cannot be used ({cause}); restore it from a copy, or use a new `app_id`, which \
         knows nothing of what was loaded"
    )
}
