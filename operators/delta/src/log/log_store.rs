//! Reads commits by version, and puts a commit if its version is absent.

use async_trait::async_trait;
use backon::BackoffBuilder;
use bytes::Bytes;
use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_engine::log_requests::PutOutcome;

use super::{CommitFile, commit_path};
use crate::store::{BACKOFF, Store, no_conditional_put};
use crate::stream::side_files;

/// The authority on which commit each version of a table is. Sinks, claims and maintenance all commit through it.
#[async_trait]
pub trait LogStore: Send + Sync {
    /// The bytes of a version's commit. `None` if there is no such version.
    async fn read(&self, store: &Store, version: u64) -> Result<Option<Bytes>>;

    /// At most the first `length` bytes of a version's commit. `None` if there is no such version.
    async fn read_start(&self, store: &Store, version: u64, length: u64) -> Result<Option<Bytes>>;

    async fn exists(&self, store: &Store, version: u64) -> Result<bool>;

    /// Tries once to make `commit` the table's `version`. Of all the commits put for one version, at most one is stored.
    async fn put(&self, store: &Store, version: u64, commit: Bytes) -> Result<PutOutcome>;

    /// Takes back a commit that was just put, because the table was replaced or its log was cleaned up meanwhile.
    async fn remove(&self, store: &Store, version: u64) -> Result<()>;
}

/// The log of a table that has no catalog: a version is the file that first took its name in `_delta_log`.
pub struct ConditionalPutLog;

#[async_trait]
impl LogStore for ConditionalPutLog {
    async fn read(&self, store: &Store, version: u64) -> Result<Option<Bytes>> {
        store.get(&commit_path(version)).await
    }

    async fn read_start(&self, store: &Store, version: u64, length: u64) -> Result<Option<Bytes>> {
        let parts = store.get_ranges(&commit_path(version), std::slice::from_ref(&(0..length))).await?;
        Ok(parts.and_then(|mut parts| parts.pop()))
    }

    async fn exists(&self, store: &Store, version: u64) -> Result<bool> {
        store.exists(&commit_path(version)).await
    }

    async fn put(&self, store: &Store, version: u64, commit: Bytes) -> Result<PutOutcome> {
        store.put_if_absent(&commit_path(version), commit).await
    }

    async fn remove(&self, store: &Store, version: u64) -> Result<()> {
        store.delete(&commit_path(version)).await
    }
}

/// Retries the put of a commit until the version is known to exist. Returns `None` if the store confirmed the put, and
/// otherwise the commit that is there, which may still be ours.
pub async fn put_commit(store: &Store, version: u64, bytes: &Bytes) -> Result<Option<CommitFile>> {
    let (mut cause, mut tries) = (error!(Storage, "it exists, yet is absent"), 0);
    for pause in BACKOFF.build() {
        tries += 1;
        match store.log.put(store, version, bytes.clone()).await? {
            PutOutcome::Stored => return Ok(None),
            PutOutcome::Exists => {}
            PutOutcome::Unclear(error) => cause = error,
        }
        if let Some(commit) = CommitFile::read(store, version).await? {
            return Ok(Some(commit));
        }
        tokio::time::sleep(pause).await;
    }
    bail!(
        Storage(cause),
        "version {version} could not be committed in {tries} tries ({cause}); once the store works, start again"
    )
}

/// Checks that the store honours put-if-absent, by requiring it to refuse a second put. Some stores accept the
/// condition and ignore it.
pub async fn check_conditional_put(store: &Store) -> Result<()> {
    if store.is_local {
        return Ok(());
    }
    let (path, mut stored, mut pauses) = (format!("{}/probe", side_files::FOLDER), false, BACKOFF.build());
    loop {
        match store.put_if_absent(&path, Bytes::from_static(b"put if absent\n")).await? {
            PutOutcome::Exists => return Ok(()),
            PutOutcome::Stored if stored => return Err(no_conditional_put()),
            PutOutcome::Stored => stored = true,
            PutOutcome::Unclear(error) => tokio::time::sleep(pauses.next().ok_or(error)?).await,
        }
    }
}
