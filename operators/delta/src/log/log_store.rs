//! Reads commits by version, and puts a commit if its version is absent.

use async_trait::async_trait;
use backon::BackoffBuilder;
use bytes::Bytes;
use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_engine::log_requests::PutOutcome;

use super::{CommitFile, commit_path};
use crate::store::{BACKOFF, Store, no_conditional_put};
use crate::stream::side_files;
use crate::table_metadata::TableMetadata;

/// What the catalog of a catalog-managed table says of its log.
pub struct CatalogCommits {
    pub latest: u64,
    /// The last versions, in order. They may not be published yet.
    pub ratified: Vec<RatifiedCommit>,
}

pub struct RatifiedCommit {
    pub version: u64,
    /// The name of its staged file.
    pub name: String,
    pub size: u64,
    /// In milliseconds since 1970.
    pub modified: i64,
}

/// The kinds of maintenance that a catalog can forbid.
#[derive(Clone, Copy)]
pub enum Maintenance {
    Compaction,
    Vacuum,
    LogCleanup,
}

/// The authority on which commit each version of a table is. Sinks, claims and maintenance all commit through it.
///
/// The default methods are those of a table without a catalog: a version is the file that first took its name in
/// `_delta_log`.
#[async_trait]
pub trait LogStore: Send + Sync {
    /// Tries once to make `commit` the table's `version`. Of all the commits put for one version, at most one is stored.
    async fn put(&self, store: &Store, version: u64, commit: Bytes) -> Result<PutOutcome> {
        store.put_if_absent(&commit_path(version), commit).await
    }

    /// Takes back a commit that was just put, because the table was replaced or its log was cleaned up meanwhile.
    async fn remove(&self, store: &Store, version: u64) -> Result<()> {
        store.delete(&commit_path(version)).await
    }

    /// Where a version's commit may be, in the order in which to look.
    async fn paths(&self, version: u64) -> Result<Vec<String>> {
        Ok(vec![commit_path(version)])
    }

    /// `None` unless the table is catalog-managed.
    async fn catalog_commits(&self) -> Result<Option<CatalogCommits>> {
        Ok(None)
    }

    /// Makes sure that all versions up to this one have their usual names.
    async fn publish(&self, _: &Store, _version: u64) -> Result<()> {
        Ok(())
    }

    /// Enters the table in its catalog, or brings its entry up to date.
    async fn register(&self, _: &Store, _: &TableMetadata) -> Result<()> {
        Ok(())
    }

    /// Whether the table has no folder until [`Self::create`] has its catalog choose one.
    fn needs_creation(&self) -> bool {
        false
    }

    /// Creates the table through its catalog. Its store must then be opened again.
    fn create(&self, _: &Store, _: TableMetadata) -> Result<()> {
        Ok(())
    }

    fn allows(&self, _: Maintenance) -> bool {
        true
    }
}

impl dyn LogStore {
    /// Makes a request for a version's commit, wherever that is. `None` if there is no such version.
    async fn request<T, F>(&self, version: u64, request: impl Fn(String) -> F) -> Result<Option<T>>
    where
        F: Future<Output = Result<Option<T>>>,
    {
        for path in self.paths(version).await? {
            if let Some(found) = request(path).await? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// The bytes of a version's commit.
    pub async fn read(&self, store: &Store, version: u64) -> Result<Option<Bytes>> {
        self.request(version, |path| async move { store.get(&path).await }).await
    }

    /// At most the first `length` bytes of a version's commit.
    pub async fn read_start(&self, store: &Store, version: u64, length: u64) -> Result<Option<Bytes>> {
        let read = |path: String| async move { store.get_ranges(&path, std::slice::from_ref(&(0..length))).await };
        Ok(self.request(version, read).await?.and_then(|mut parts| parts.pop()))
    }

    pub async fn size(&self, store: &Store, version: u64) -> Result<Option<u64>> {
        self.request(version, |path| async move { store.size(&path).await }).await
    }

    pub async fn exists(&self, store: &Store, version: u64) -> Result<bool> {
        Ok(self.size(store, version).await?.is_some())
    }

    /// The first version that does not exist yet, given that those before `known` do. It lists nothing.
    pub async fn end(&self, store: &Store, mut known: u64) -> Result<u64> {
        let mut step = 1;
        loop {
            match self.exists(store, known + step - 1).await? {
                true => (known, step) = (known + step, 2 * step),
                false if step == 1 => return Ok(known),
                false => step = (step / 4).max(1),
            }
        }
    }

    /// Refuses maintenance that the table's catalog keeps for itself. `what` names it.
    pub fn check_allows(&self, maintenance: Maintenance, what: &str) -> Result<()> {
        if !self.allows(maintenance) {
            bail!(
                Table,
                "the table's catalog does not let other programs {what} it; leave that to the catalog's engine"
            );
        }
        Ok(())
    }
}

/// The log of a table that has no catalog.
pub struct ConditionalPutLog;

impl LogStore for ConditionalPutLog {}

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
