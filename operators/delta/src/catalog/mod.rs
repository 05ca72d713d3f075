//! Finds a table by its name in a catalog, and registers a new one.
//!
//! The catalog of an *external* table knows where it is, and the table commits as any other. A *managed* table commits
//! through Unity Catalog. Either way the catalog stands behind the store's [`LogStore`](crate::log::LogStore).

mod external;
mod glue;
mod http;
mod unity;

use std::sync::Arc;

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::{TableLocation, without_login};
use object_store::memory::InMemory;

use crate::log::LogStore;
use crate::log_context::LogContext;
use crate::runtime;
use crate::store::{Secrets, Store};

/// Opens the table that has this name in this catalog.
pub fn open(location: &TableLocation, catalog: &str, name: &str) -> Result<Store> {
    let table = NamedTable { location, name, secrets: Secrets::of(location) };
    let store = runtime::on_own_thread(|| match catalog.eq_ignore_ascii_case("glue") {
        true => glue::open(&table),
        false => unity::open(&table, catalog),
    })?;
    Ok(store.in_catalog(Arc::new(LogContext::new(location.to_string(), None)), table.secrets))
}

/// A table as the options name it.
struct NamedTable<'a> {
    location: &'a TableLocation,
    name: &'a str,
    secrets: Secrets,
}

impl NamedTable<'_> {
    /// The parts of the name. `form` shows them, as in `DATABASE.TABLE`.
    fn parts<const N: usize>(&self, form: &str) -> Result<[String; N]> {
        let parts: Vec<_> = self.name.split('.').filter(|part| !part.is_empty()).map(String::from).collect();
        match parts.try_into() {
            Ok(parts) if self.name.matches('.').count() + 1 == N => Ok(parts),
            _ => {
                bail!(Options, "{:?} is no table's name in this catalog; write {form}, or ./ before a path", self.name)
            }
        }
    }

    fn option(&self, key: &str) -> Option<&str> {
        self.location.catalog_options().get(key).map(String::as_str)
    }

    fn check_options(&self, known: &[&str]) -> Result<()> {
        match self.location.catalog_options().keys().find(|key| !known.contains(&key.as_str())) {
            Some(key) => bail!(Options, "`catalog.{key}` is not an option of this catalog; use {}", known.join(", ")),
            None => Ok(()),
        }
    }

    /// The URL that the options give beside the name, if any.
    fn given_url(&self) -> Result<Option<String>> {
        match self.location.path().trim() {
            path if path.is_empty() || path == self.name => Ok(None),
            path => Store::url_of(path).map(Some),
        }
    }

    /// Refuses a `table_path` other than the one that the catalog has.
    fn check_url(&self, found: &str) -> Result<()> {
        let plain = |url: &str| Store::url_of(url).map(|url| url.replacen("s3a://", "s3://", 1));
        match self.given_url()? {
            Some(given) if plain(&given)? != plain(found)? => bail!(
                Options,
                "the catalog has this table at {}, and `table_path` is {}; leave `table_path` out, or use another name",
                without_login(found),
                without_login(&given)
            ),
            _ => Ok(()),
        }
    }

    /// Opens the table's folder with the user's own credentials.
    fn open_url(&self, url: &str) -> Result<Store> {
        let url = Store::url_of(url)?;
        let storage = self.location.storage_options().clone().into_iter().filter(|_| !url.starts_with("file:"));
        Store::open(&self.location.with_path(&url, storage.collect()))
    }
}

/// A store with no files, for a table that does not exist and has no folder yet.
fn without_folder(log: impl LogStore + 'static) -> Result<Store> {
    Ok(Store::open(&TableLocation::in_store(Arc::new(InMemory::new()), ""))?.with_log(log))
}
