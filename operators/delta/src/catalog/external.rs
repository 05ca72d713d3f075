//! The log of an external table, which commits as any other, and tells its catalog of its columns.

use async_trait::async_trait;
use bytes::Bytes;
use delta_kernel::actions::Metadata;
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::row::identity_columns::split_marks;
use differential_deltalake_engine::log_requests::PutOutcome;
use tokio::sync::Mutex;

use crate::log::{ConditionalPutLog, LogStore, actions};
use crate::log_context::log;
use crate::store::Store;
use crate::table_metadata::TableMetadata;

/// One table's entry in a catalog.
#[async_trait]
pub trait CatalogEntry: Send + Sync {
    /// Adds the entry, unless the catalog has it with the same location.
    async fn register(&self, table: &TableMetadata) -> Result<()>;

    /// Gives the entry the table's columns, unless it has them.
    async fn describe(&self, metadata: &Metadata) -> Result<()>;
}

/// Checks where the catalog has a table whose name turned out to be taken. A lost reply to our own request looks so too.
pub fn check_same_place(found: Option<&str>, ours: &str) -> Result<()> {
    if found.map(Store::url_of).transpose()? != Some(Store::url_of(ours)?) {
        bail!(Conflict, "another table has just been given this name in the catalog; start again, or use another name");
    }
    Ok(())
}

pub struct ExternalLog<E> {
    entry: E,
    /// Whether the catalog lacked the table when it was opened.
    is_missing: bool,
    /// The schema that the catalog was last given.
    described: Mutex<Option<String>>,
}

impl<E: CatalogEntry> ExternalLog<E> {
    pub fn new(entry: E, is_missing: bool) -> Self {
        Self { entry, is_missing, described: Mutex::default() }
    }

    /// A failure only warns, because engines take the columns from the log, and the next start tries again.
    async fn describe(&self, store: &Store, metadata: &Metadata) {
        let schema = Some(split_marks(metadata.schema_string()).0);
        if std::mem::replace(&mut *self.described.lock().await, schema.clone()) != schema
            && let Err(error) = self.entry.describe(metadata).await
        {
            log!(
                WARN,
                store.log_context,
                error = error.to_string(),
                "the catalog does not have the table's new columns"
            );
        }
    }
}

#[async_trait]
impl<E: CatalogEntry> LogStore for ExternalLog<E> {
    async fn put(&self, store: &Store, version: u64, commit: Bytes) -> Result<PutOutcome> {
        let outcome = ConditionalPutLog.put(store, version, commit.clone()).await?;
        if matches!(outcome, PutOutcome::Stored)
            && version > 0
            && let Some(metadata) = actions::table_changes(&commit).find_map(|line| line.meta_data)
        {
            self.describe(store, &metadata).await;
        }
        Ok(outcome)
    }

    async fn register(&self, store: &Store, table: &TableMetadata) -> Result<()> {
        if self.is_missing {
            return self.entry.register(table).await;
        }
        self.describe(store, &table.metadata).await;
        Ok(())
    }
}
