//! A table's location: its path, URL or name in a catalog, its storage options and its cache.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use object_store::ObjectStore;

use super::FileCache;

/// Where a table is, and how to reach it.
///
/// Any path or URL converts into one. Its `Debug` form hides the values of its options.
#[derive(Clone)]
pub struct TableLocation {
    pub(crate) path: String,
    pub(crate) storage: BTreeMap<String, String>,
    pub(crate) store: Option<Arc<dyn ObjectStore>>,
    pub(crate) cache: Option<FileCache>,
    /// The option `table_name`.
    pub(crate) name: Option<String>,
    catalog: Option<String>,
    catalog_options: BTreeMap<String, String>,
}

impl TableLocation {
    /// The table at a local path, or at an `s3://`, `az://`, `abfss://` or `gs://` URL.
    pub fn new(path: impl AsRef<Path>) -> Self {
        let (storage, store, cache, name, catalog, catalog_options) = Default::default();
        Self {
            path: path.as_ref().to_string_lossy().into_owned(),
            storage,
            store,
            cache,
            name,
            catalog,
            catalog_options,
        }
    }

    /// The table in the folder `path` of a store that the program built itself.
    ///
    /// The store must honour `PutMode::Create`, and a put must be durable once it returns.
    pub fn in_store(store: Arc<dyn ObjectStore>, path: impl Into<String>) -> Self {
        Self { store: Some(store), ..Self::new(path.into()) }
    }

    /// Has a catalog find the table: `glue`, or the URL of a Unity Catalog. It needs the cargo feature `catalogs`.
    ///
    /// The table's name, such as `main.sales.revenue`, then stands in place of its path. Property: `catalog`.
    #[must_use]
    pub fn catalog(self, catalog: impl Into<String>) -> Self {
        Self { catalog: Some(catalog.into()), ..self }
    }

    /// Sets an option of the catalog, such as `token`. Property: `catalog.KEY`.
    #[must_use]
    pub fn catalog_option(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.catalog_options.insert(key.into(), value.into());
        self
    }

    /// Sets an option of the object store, such as `aws_region`. Property: `storage.KEY`.
    #[must_use]
    pub fn storage_option(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.storage.insert(key.into(), value.into());
        self
    }

    /// Reads the table's files through `cache`. The property `cache_size` makes one.
    #[must_use]
    pub fn cache(self, cache: &FileCache) -> Self {
        Self { cache: Some(cache.clone()), ..self }
    }

    /// The cache that its files are read through, if any.
    pub fn file_cache(&self) -> Option<&FileCache> {
        self.cache.as_ref()
    }

    /// The path or URL as it was given, which may hold a secret.
    #[doc(hidden)]
    pub fn path(&self) -> &str {
        &self.path
    }

    #[doc(hidden)]
    pub fn storage_options(&self) -> &BTreeMap<String, String> {
        &self.storage
    }

    /// Whether nothing says where the table is.
    #[doc(hidden)]
    pub fn is_missing(&self) -> bool {
        self.path.trim().is_empty() && self.store.is_none() && self.in_catalog().is_none()
    }

    /// The catalog and the table's name in it, if that is how the table is found.
    #[doc(hidden)]
    pub fn in_catalog(&self) -> Option<(&str, &str)> {
        let is_word = |part: &str| !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || "_-".contains(c));
        let is_name = |path: &&str| path.contains('.') && path.split('.').all(is_word);
        self.catalog.as_deref().zip(self.name.as_deref().or(Some(self.path.as_str()).filter(is_name)))
    }

    #[doc(hidden)]
    pub fn catalog_options(&self) -> &BTreeMap<String, String> {
        &self.catalog_options
    }

    /// This location, with the catalog of `other` unless it has one itself.
    #[doc(hidden)]
    pub fn or_catalog_of(self, other: &Self) -> Self {
        match self.catalog {
            Some(_) => self,
            None => Self { catalog: other.catalog.clone(), catalog_options: other.catalog_options.clone(), ..self },
        }
    }

    /// The store that the program built, if any.
    #[doc(hidden)]
    pub fn store(&self) -> Option<&Arc<dyn ObjectStore>> {
        self.store.as_ref()
    }

    /// Another location, with its own storage options and this one's store, catalog and cache.
    #[doc(hidden)]
    pub fn with_path(&self, path: &str, storage: BTreeMap<String, String>) -> Self {
        Self { path: path.into(), storage, name: None, ..self.clone() }
    }

    /// Applies a property if it belongs to the location, and returns whether it did.
    #[doc(hidden)]
    pub fn set(&mut self, key: &str, value: &str) -> crate::error::Result<bool> {
        match (key, key.strip_prefix("storage.")) {
            (_, Some(option)) => {
                self.storage.insert(option.into(), value.into());
            }
            _ if let Some(option) = key.strip_prefix("catalog.") => {
                self.catalog_options.insert(option.into(), value.into());
            }
            ("catalog", _) => self.catalog = Some(value.trim().into()),
            ("table_path", _) => self.path = value.into(),
            ("cache_size", _) => self.cache = Some(FileCache::new(super::properties::size(key, value)?)),
            _ => return Ok(false),
        }
        Ok(true)
    }
}

impl<P: AsRef<Path>> From<P> for TableLocation {
    fn from(path: P) -> Self {
        Self::new(path)
    }
}

impl From<&TableLocation> for TableLocation {
    fn from(location: &TableLocation) -> Self {
        location.clone()
    }
}

/// A URL without its password and query, which may be secrets. Other text is unchanged.
pub fn without_login(text: &str) -> String {
    let Some((scheme, rest)) = text.split_once("://") else { return text.into() };
    let rest = rest.split('?').next().unwrap_or_default();
    match rest.rsplit_once('@').and_then(|(login, host)| Some((login.split_once(':')?.0, host))) {
        Some((user, host)) => format!("{scheme}://{user}@{host}"),
        None => format!("{scheme}://{rest}"),
    }
}

impl fmt::Display for TableLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&without_login(self.in_catalog().map_or(&self.path, |(_, name)| name)))
    }
}

impl fmt::Debug for TableLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let storage: Vec<_> = self.storage.keys().collect();
        f.debug_struct("TableLocation").field("path", &self.to_string()).field("storage", &storage).finish()
    }
}
