//! Creates a managed table: the catalog chooses its folder, we store version 0 there, and the catalog then names it.

use std::sync::Arc;

use differential_deltalake_core::error::Result;
use differential_deltalake_core::options::TableLocation;

use super::client::UnityTable;
use super::credentials;
use crate::catalog::NamedTable;
use crate::log::actions::{self, Action, CommitInfo, Provenance};
use crate::log::{LogStore, put_commit, token_text};
use crate::runtime;
use crate::store::{Secrets, Store};
use crate::table_metadata::TableMetadata;

/// The log of a table that the catalog does not have, and for which the options give no folder.
pub struct AbsentTable {
    table: Arc<UnityTable>,
    location: TableLocation,
    name: String,
    secrets: Secrets,
}

impl AbsentTable {
    pub fn new(table: Arc<UnityTable>, named: &NamedTable) -> Self {
        Self { table, location: named.location.clone(), name: named.name.into(), secrets: named.secrets.clone() }
    }

    fn stage_and_register(&self, mut table: TableMetadata) -> Result<()> {
        let runtime = runtime::handle()?;
        let staged =
            runtime.block_on(self.table.stage()).map_err(|refusal| refusal.explain("create a managed table"))?;
        for feature in &staged.required_protocol.writer_features {
            table.support(feature)?;
        }
        for (key, value) in staged.required_properties.iter().filter(|(_, value)| value.is_some()) {
            table.set(key, value.clone())?;
        }
        table.check()?;
        let named = NamedTable { location: &self.location, name: &self.name, secrets: self.secrets.clone() };
        let requests = UnityTable::staged_credentials(&staged.table_id);
        let store = credentials::open(&named, &self.table, &staged.location, requests)?;
        let store = store.clone().in_catalog(store.log_context, self.secrets.clone());
        let (now, token) = (runtime::now(), token_text(uuid::Uuid::new_v4().as_u128()));
        let info = CommitInfo::new("CREATE TABLE", now, true, Provenance { token, ..Provenance::default() });
        let mut all = vec![Action::Protocol(&table.protocol), Action::MetaData(&table.metadata)];
        all.extend(table.clustering_after(&[]));
        // Nobody else knows the folder, so any commit that is found there is this one.
        store.block(put_commit(&store, 0, &actions::encode(info.for_table(&table, 0), &all)))?;
        let created = runtime.block_on(self.table.create("MANAGED", &staged.location, &table, now));
        created.map_err(|refusal| refusal.explain("register the table"))
    }
}

impl LogStore for AbsentTable {
    fn needs_creation(&self) -> bool {
        true
    }

    fn create(&self, store: &Store, table: TableMetadata) -> Result<()> {
        // A failure does not matter if the table is there now: its reply was lost, or another writer was first.
        self.stage_and_register(table).or_else(|error| store.block(self.table.load())?.map(drop).ok_or(error))
    }
}
