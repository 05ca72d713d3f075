//! Unity Catalog, through its API for Delta tables.
//!
//! The messages are those of the kernel project's crate. Its client is not used, because that cannot send a commit's
//! new columns, or tell a conflict from a lost reply.

mod client;
mod creation;
mod credentials;
mod managed_log;

use std::sync::Arc;

use async_trait::async_trait;
use delta_kernel::actions::Metadata;
use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::identity_columns::split_marks;
use differential_deltalake_core::row::schema;
use serde_json::{Value, json};

use self::client::{UnityTable, columns_json, schema_string};
use self::creation::AbsentTable;
use self::managed_log::ManagedLog;
use super::external::{CatalogEntry, ExternalLog, check_same_place};
use super::http::with_retries;
use super::{NamedTable, without_folder};
use crate::runtime;
use crate::store::Store;
use crate::table_metadata::TableMetadata;

pub fn open(named: &NamedTable, catalog: &str) -> Result<Store> {
    let table = Arc::new(UnityTable::new(named, catalog)?);
    let Some(found) = runtime::handle()?.block_on(table.load())? else {
        let Some(url) = named.given_url()? else { return without_folder(AbsentTable::new(table, named)) };
        let store = credentials::open(named, &table, &url, table.new_table_credentials(&url))?;
        return Ok(store.with_log(ExternalLog::new(ExternalTable { table, url }, true)));
    };
    let url = found.table.metadata.location.clone();
    named.check_url(&url)?;
    let store = credentials::open(named, &table, &url, table.credentials())?;
    Ok(match found.is_catalog_managed() {
        true => store.with_log(ManagedLog::new(table, &found)),
        false => store.with_log(ExternalLog::new(ExternalTable { table, url }, false)),
    })
}

/// The updates that give a table's entry the columns of `metadata`.
fn column_updates(metadata: &Metadata) -> [Value; 2] {
    [
        json!({ "action": "set-columns", "columns": columns_json(metadata.schema_string()) }),
        json!({ "action": "set-partition-columns", "partition-columns": metadata.partition_columns() }),
    ]
}

struct ExternalTable {
    table: Arc<UnityTable>,
    url: String,
}

#[async_trait]
impl CatalogEntry for ExternalTable {
    async fn register(&self, table: &TableMetadata) -> Result<()> {
        match self.table.create("EXTERNAL", &self.url, table, runtime::now()).await {
            Ok(()) => Ok(()),
            // The catalog may object to the location before it does to the name.
            Err(refusal) => match self.table.load().await? {
                Some(found) => check_same_place(Some(&found.table.metadata.location), &self.url),
                None => Err(refusal.explain("register the table")),
            },
        }
    }

    async fn describe(&self, metadata: &Metadata) -> Result<()> {
        let Some(found) = self.table.load().await?.map(|found| found.table.metadata) else { return Ok(()) };
        let columns = |json: &str| schema::from_json(&split_marks(json).0);
        if columns(&schema_string(found.columns)) == columns(metadata.schema_string()) {
            return Ok(());
        }
        let updates = column_updates(metadata);
        let updated = with_retries(|| self.table.update(&found.table_uuid, &updates)).await;
        updated.map_err(|refusal| refusal.explain("update the table's columns"))
    }
}
