//! The log of a catalog-managed table.
//!
//! A commit is *staged* as a file of its own, the catalog *ratifies* it as a version, and it is then *published* under
//! its usual name. A staged file's name follows from its bytes, so a put that is repeated after a lost reply is the same
//! request, which the catalog accepts once.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_engine::log_requests::PutOutcome;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use unity_catalog_delta_client_api::Commit;

use super::client::{LoadedTable, UnityTable, protocol_json};
use super::column_updates;
use crate::log::domains::{CLUSTERING, ROW_TRACKING};
use crate::log::{CatalogCommits, LogStore, Maintenance, RatifiedCommit, actions, commit_path, staged_path};
use crate::log_context::log;
use crate::runtime;
use crate::store::Store;

pub struct ManagedLog {
    table: Arc<UnityTable>,
    table_id: String,
    allowed: Vec<String>,
    /// All versions up to this one are published.
    published: Mutex<u64>,
}

impl ManagedLog {
    pub fn new(table: Arc<UnityTable>, found: &LoadedTable) -> Self {
        let allowed = found.allowed_maintenance_operations.clone().unwrap_or_default();
        Self { table, table_id: found.table.metadata.table_uuid.clone(), allowed, published: Mutex::new(0) }
    }

    async fn load(&self) -> Result<LoadedTable> {
        let found = self.table.load().await?.filter(|found| found.table.metadata.table_uuid == self.table_id);
        found.ok_or_else(|| error!(Conflict, "the table was dropped, renamed or replaced in its catalog; start again"))
    }

    async fn commits(&self) -> Result<CatalogCommits> {
        let table = self.load().await?.table;
        let ratified = table.commits.into_iter().map(|commit| RatifiedCommit {
            version: commit.version.unsigned_abs(),
            name: commit.file_name,
            size: commit.file_size.unsigned_abs(),
            modified: commit.file_modification_timestamp,
        });
        let mut ratified: Vec<_> = ratified.collect();
        ratified.sort_by_key(|commit| commit.version);
        Ok(CatalogCommits { latest: table.latest_table_version.unwrap_or(0).max(0) as u64, ratified })
    }

    /// The updates by which the catalog learns what a commit changes about the table itself.
    async fn table_updates(&self, commit: &[u8]) -> Result<Vec<Value>> {
        let (mut updates, mut domains) = (Vec::new(), serde_json::Map::new());
        for line in actions::table_changes(commit) {
            updates
                .extend(line.protocol.map(|own| json!({ "action": "set-protocol", "protocol": protocol_json(&own) })));
            if let Some(metadata) = line.meta_data {
                let (old, new) = (self.load().await?.table.metadata.properties, metadata.configuration());
                // These are all that this library ever removes. The catalog has others that are not in the log.
                let is_ours = |key: &&String| key.starts_with("ddlake.") || key.starts_with("delta.constraints.");
                let removed: Vec<_> = old.keys().filter(is_ours).filter(|key| !new.contains_key(*key)).collect();
                updates.extend(
                    (!removed.is_empty()).then(|| json!({ "action": "remove-properties", "removals": removed })),
                );
                updates.push(json!({ "action": "set-properties", "updates": new }));
                updates.extend(column_updates(&metadata));
            }
            let domain = line.domain_metadata.filter(|own| [CLUSTERING, ROW_TRACKING].contains(&own.domain.as_str()));
            domains.extend(domain.and_then(|own| Some((own.domain, serde_json::from_str(&own.configuration).ok()?))));
        }
        updates.extend((!domains.is_empty()).then(|| json!({ "action": "set-domain-metadata", "updates": domains })));
        Ok(updates)
    }
}

async fn publish_one(store: &Store, version: u64, commit: Bytes) -> Result<()> {
    let path = commit_path(version);
    match store.put_if_absent(&path, commit.clone()).await? {
        PutOutcome::Unclear(error) => Err(error),
        PutOutcome::Exists if store.get(&path).await?.is_some_and(|found| found != commit) => {
            bail!(Table, "{path} is not the commit that the catalog has ratified; delete that file")
        }
        PutOutcome::Stored | PutOutcome::Exists => Ok(()),
    }
}

#[async_trait]
impl LogStore for ManagedLog {
    async fn paths(&self, version: u64) -> Result<Vec<String>> {
        if version <= *self.published.lock().await {
            return Ok(vec![commit_path(version)]);
        }
        let CatalogCommits { latest, ratified } = self.commits().await?;
        let mut published = self.published.lock().await;
        *published = ratified.first().map_or(latest, |first| first.version.saturating_sub(1)).max(*published);
        let staged = ratified.iter().find(|commit| commit.version == version).map(|commit| staged_path(&commit.name));
        // A staged file is removed only after it has been published.
        Ok(staged.into_iter().chain((version <= latest).then(|| commit_path(version))).collect())
    }

    async fn catalog_commits(&self) -> Result<Option<CatalogCommits>> {
        self.commits().await.map(Some)
    }

    async fn publish(&self, store: &Store, version: u64) -> Result<()> {
        let mut published = self.published.lock().await;
        if *published < version {
            let CatalogCommits { latest, ratified } = self.commits().await?;
            for commit in ratified.iter().filter(|commit| commit.version > *published) {
                let path = staged_path(&commit.name);
                match store.get(&path).await? {
                    Some(bytes) => publish_one(store, commit.version, bytes).await?,
                    None if store.exists(&commit_path(commit.version)).await? => {}
                    None => {
                        bail!(Table, "the catalog names the commit {path}, which is missing; restore it from a copy")
                    }
                }
            }
            *published = latest;
        }
        Ok(())
    }

    async fn put(&self, store: &Store, version: u64, commit: Bytes) -> Result<PutOutcome> {
        // Commits are published in order.
        self.publish(store, version - 1).await?;
        let id = uuid::Builder::from_random_bytes(xxhash_rust::xxh3::xxh3_128(&commit).to_le_bytes()).into_uuid();
        let name = format!("{version:020}.{id}.json");
        store.put_whole(&staged_path(&name), commit.clone()).await?;
        let timestamp = actions::table_changes(&commit).find_map(|line| line.commit_info?.in_commit_timestamp.as_i64());
        let now = runtime::now();
        let staged = Commit::new(version as i64, timestamp.unwrap_or(now), name, commit.len() as i64, now);
        let mut updates = self.table_updates(&commit).await?;
        updates.push(json!({ "action": "add-commit", "commit": staged }));
        if version > 1 {
            updates.push(json!({ "action": "set-latest-backfilled-version", "latest-published-version": version - 1 }));
        }
        match self.table.update(&self.table_id, &updates).await {
            Ok(()) => {}
            Err(refusal) if refusal.is_transient() => return Ok(PutOutcome::Unclear(refusal.explain("commit"))),
            Err(_) if self.commits().await?.latest >= version => return Ok(PutOutcome::Exists),
            Err(refusal) if matches!(refusal.status, Some(200..300 | 409)) => {
                return Ok(PutOutcome::Unclear(refusal.explain("commit")));
            }
            Err(refusal) => return Err(refusal.explain("commit")),
        }
        // The commit stands whether or not this succeeds, and the next one tries again.
        match publish_one(store, version, commit).await {
            Ok(()) => {
                let mut published = self.published.lock().await;
                *published = version.max(*published);
            }
            Err(error) => log!(WARN, store.log_context, error = error.to_string(), "a commit could not be published"),
        }
        Ok(PutOutcome::Stored)
    }

    /// The catalog has checked that the commit went into this very table, and never takes one back.
    async fn remove(&self, _: &Store, _: u64) -> Result<()> {
        Ok(())
    }

    fn allows(&self, maintenance: Maintenance) -> bool {
        let name = match maintenance {
            Maintenance::Compaction => "DATA_REORGANIZATION",
            Maintenance::Vacuum => "DATA_CLEANUP",
            Maintenance::LogCleanup => "METADATA_CLEANUP",
        };
        self.allowed.iter().any(|own| own == name)
    }
}
