//! The status record that each run writes into its table. Only monitoring and advice depend on it.

use std::collections::BTreeMap;

use differential_deltalake_core::error::{ErrorKind, Result, error};
use differential_deltalake_engine::committer::Activity;
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

use super::side_files;
use crate::checksum;
use crate::log::actions::FORMAT;
use crate::store::{ListedFile, PARALLEL, Store};

/// The largest size of a record in bytes. None reaches it, as errors are truncated to [`LONGEST_ERROR`] characters.
const MAX_RECORD_BYTES: u64 = 1 << 20;
pub const LONGEST_ERROR: usize = 4000;

/// The status of one run. Times are in milliseconds since 1970, by the writer's clock.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RunRecord {
    pub format: u32,
    /// Absent from format 1.
    pub crc32: Option<String>,
    pub app_id: String,
    pub write_mode: String,
    pub workers: usize,
    pub target_file_size: u64,
    pub started: i64,
    pub updated: i64,
    pub heartbeat_ms: u64,
    pub ended: bool,
    pub error: Option<String>,
    pub error_kind: Option<ErrorKind>,
    /// The current stage, or the stage in which the run ended.
    pub stage: Option<Activity>,
    pub stage_ms: BTreeMap<Activity, u64>,
    /// The version of the run's last commit of epochs, or else of its claim.
    pub version: Option<u64>,
    /// The last version that its sink has written or read. `None` while it has no sink.
    pub log_version: Option<u64>,
    pub durable_frontier: Option<i64>,
    pub lag_ms: u64,
    pub stalled_ms: u64,
    pub commits: u64,
    pub updates_in: u64,
    pub updates_applied: u64,
    pub rows_added: u64,
    pub rows_removed: u64,
    /// The version of the run's last commit, and that commit's latency in microseconds.
    pub latency: Option<(u64, u64)>,
    pub inputs: Vec<InputRecord>,
    pub rejected_records: u64,
    pub rejected_files: u64,
    /// How often it has started again by itself, and the error that it is trying to get past.
    pub restarts: u64,
    pub retrying: Option<String>,
}

/// How far a run is behind one of its inputs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct InputRecord {
    pub name: String,
    pub unit: String,
    pub backlog: u64,
    pub lag_ms: u64,
}

/// The folder of the records, beside those of the streams.
pub const FOLDER: &str = "runs";

/// A run is lost once it has missed this many heartbeats, plus the grace period.
const MISSED_HEARTBEATS: u64 = 3;
const GRACE_MS: u64 = 2000;

fn folder() -> String {
    format!("{}/{FOLDER}", side_files::FOLDER)
}

/// The id of a new run. Ids sort by time.
pub fn new_id(started: i64) -> String {
    format!("{:011x}{:05x}", started.clamp(0, (1 << 44) - 1), uuid::Uuid::new_v4().as_u128() & 0xf_ffff)
}

/// The path of a run's record. Vacuum treats it as a side file that no commit references.
pub fn path(id: &str) -> String {
    format!("{}/{id}.json", folder())
}

pub fn id_of(path: &str) -> &str {
    crate::log::file_name(path).trim_end_matches(".json")
}

/// The records, oldest first.
pub async fn list(store: &Store) -> Result<Vec<ListedFile>> {
    let mut all = store.list_files(&folder()).await?;
    all.retain(|file| file.path.ends_with(".json") && file.size <= MAX_RECORD_BYTES);
    all.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(all)
}

/// The record in each of `files`, as [`RunRecord::read`] gives it.
pub async fn read_all(store: &Store, files: &[ListedFile]) -> Result<Vec<Option<RunRecord>>> {
    futures::stream::iter(files).map(|file| RunRecord::read(store, &file.path)).buffered(PARALLEL).try_collect().await
}

/// The latest record that is `wanted`, among the last few.
pub async fn latest(store: &Store, wanted: impl Fn(&RunRecord) -> bool) -> Result<Option<RunRecord>> {
    for file in list(store).await?.iter().rev().take(20) {
        if let Some(run) = RunRecord::read(store, &file.path).await?.filter(&wanted) {
            return Ok(Some(run));
        }
    }
    Ok(None)
}

impl RunRecord {
    /// For how many milliseconds the record of a run that is alive may stay the same.
    pub fn longest_silence(&self) -> u64 {
        self.heartbeat_ms.saturating_mul(MISSED_HEARTBEATS).saturating_add(GRACE_MS)
    }

    /// `None` if it is gone, damaged or of a later format.
    pub async fn read(store: &Store, path: &str) -> Result<Option<Self>> {
        let Some(bytes) = store.get(path).await? else { return Ok(None) };
        let is_sound = |record: &Self| record.crc32.is_none() || checksum::is_intact_json(&bytes);
        Ok(serde_json::from_slice::<Self>(&bytes)
            .ok()
            .filter(|record| (1..=FORMAT).contains(&record.format) && is_sound(record)))
    }

    pub async fn write(&self, store: &Store, path: &str) -> Result<()> {
        let bytes = serde_json::to_vec(&Self { crc32: Some(checksum::BLANK.into()), ..self.clone() })
            .map_err(|cause| error!(Table(cause), "a run's record cannot be encoded: {cause}"))?;
        store.put_whole(path, checksum::seal_json(bytes)).await
    }
}
