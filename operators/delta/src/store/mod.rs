//! A table's folder in a local file system or an object store: opening it, and retrying its requests.

pub(crate) mod cloud;
mod errors;
mod external_files;
mod local;
pub(crate) mod page_cache;
mod requests;
mod secrets;

use std::collections::HashMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use backon::{ExponentialBuilder, Retryable};
use differential_deltalake_core::error::{Error, Result, bail, error};
use differential_deltalake_core::options::{FileCache, TableLocation};
use object_store::ObjectStore;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use tokio::runtime::Handle;
use url::Url;

pub use self::errors::{is_transient, no_conditional_put};
use self::external_files::ExternalStores;
use self::local::LocalStore;
pub use self::requests::ListedFile;
pub(crate) use self::secrets::Secrets;
#[cfg(feature = "catalogs")]
pub(crate) use self::secrets::is_secret;
use crate::data_files::open_file::FooterCache;
use crate::log::{ConditionalPutLog, LogStore};
use crate::log_context::{LogContext, log};
use crate::runtime;

/// Transient failures are retried for at most this long.
const RETRY_FOR: Duration = Duration::from_secs(30);

/// The pauses between the tries of a request. The jitter keeps workers that failed together from retrying together.
pub const BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(15)).with_max_times(8).with_jitter();

/// How many requests of one kind are in flight at once.
pub const PARALLEL: usize = 16;

#[derive(Clone)]
pub struct Store {
    /// Paths are relative to the table's folder.
    pub objects: Arc<dyn ObjectStore>,
    pub runtime: Handle,
    pub is_local: bool,
    pub log_context: Arc<LogContext>,
    /// Decides which commit each version is.
    pub log: Arc<dyn LogStore>,
    pub(crate) footers: Arc<FooterCache>,
    external: Arc<ExternalStores>,
    /// A local table's folder, with symbolic links resolved.
    folder: Option<PathBuf>,
    secrets: Secrets,
    /// The file cache, and a key prefix that keeps this table's files apart from other tables'.
    cache: Option<(FileCache, Arc<str>)>,
}

impl Store {
    pub fn open(location: &TableLocation) -> Result<Self> {
        match location.in_catalog() {
            #[cfg(feature = "catalogs")]
            Some((catalog, name)) => return crate::catalog::open(location, catalog, name),
            #[cfg(not(feature = "catalogs"))]
            Some(_) => bail!(Options, "this build has no catalogs; turn on the cargo feature `catalogs`"),
            None => {}
        }
        let runtime = runtime::handle()?;
        let secrets = Secrets::of(location);
        let url = Url::parse(location.path()).ok().filter(|_| location.path().contains("://"));
        let is_local = location.store().is_none() && url.as_ref().is_none_or(|url| url.scheme() == "file");
        if let Some(key) = location.storage_options().keys().next().filter(|_| is_local || location.store().is_some()) {
            bail!(Options, "`storage.{key}` has no effect without an object store's URL; leave it out");
        }
        let bad_path = |cause: &dyn Display| error!(Options, "`table_path` cannot be used ({cause}); correct it");
        let (mut external, mut local_folder) = (ExternalStores::Unknown, None);
        let (objects, folder) = match (location.store(), url) {
            (Some(store), _) => (store.clone(), Path::parse(location.path()).map_err(|cause| bad_path(&cause))?),
            (None, None) if location.path().contains("://") => return Err(bad_path(&"it is not a valid URL")),
            (None, Some(url)) if !is_local => {
                let _runtime = runtime.enter();
                let opened =
                    cloud::open(&url, location).map_err(|error| Error::new(error.kind(), secrets.redact(&error)))?;
                let buckets = HashMap::from([(url.authority().to_owned(), opened.0.clone())]);
                external = ExternalStores::Cloud(url, location.clone().into(), buckets.into());
                opened
            }
            (None, url) => {
                let path = url.map_or(Ok(location.path().into()), |url| url.to_file_path());
                let path = resolve(&path.map_err(|()| bad_path(&"it names a host"))?).map_err(|e| bad_path(&e))?;
                let files: Arc<dyn ObjectStore> = Arc::new(LocalStore::default());
                external = ExternalStores::Local(files.clone());
                (files, Path::from_absolute_path(local_folder.insert(path)).map_err(|e| bad_path(&e))?)
            }
        };
        let table = format!("{:?} {:?} {location}", location.store().map(Arc::as_ptr), objects.to_string());
        let cache = location.file_cache().cloned().filter(|_| !is_local).map(|cache| (cache, table.into()));
        let log_context = Arc::new(LogContext::new(location.to_string(), None));
        let (objects, external) = (Arc::new(PrefixStore::new(objects, folder)), Arc::new(external));
        let log = Arc::new(ConditionalPutLog);
        Ok(Self {
            objects,
            runtime,
            is_local,
            log_context,
            log,
            footers: Arc::default(),
            external,
            folder: local_folder,
            secrets,
            cache,
        })
    }

    /// Opens the store for a sink. Its events and retries are attributed to the sink's `log_context`.
    pub fn open_on(location: &TableLocation, log_context: &Arc<LogContext>) -> Result<Self> {
        Ok(Self { log_context: log_context.clone(), ..Self::open(location)? })
    }

    #[cfg(feature = "catalogs")]
    pub(crate) fn with_log(self, log: impl LogStore + 'static) -> Self {
        Self { log: Arc::new(log), ..self }
    }

    /// Gives the store its name in a catalog, and the credentials that the catalog adds to.
    #[cfg(feature = "catalogs")]
    pub(crate) fn in_catalog(self, log_context: Arc<LogContext>, secrets: Secrets) -> Self {
        Self { log_context, secrets, ..self }
    }

    /// The one URL of a path or URL, without a last slash.
    #[cfg(feature = "catalogs")]
    pub(crate) fn url_of(path: &str) -> Result<String> {
        let local = match Url::parse(path) {
            Ok(url) if url.scheme() == "file" => url.to_file_path().ok(),
            _ if path.contains("://") => return Ok(path.trim_end_matches('/').into()),
            _ => Some(path.into()),
        };
        let url = local.and_then(|path| Url::from_file_path(resolve(&path).ok()?).ok());
        url.map(String::from).ok_or_else(|| error!(Options, "{path:?} is no folder; correct it"))
    }

    /// The file for a path in the table's folder, if the table is local.
    pub fn local_path(&self, path: &str) -> Option<PathBuf> {
        self.folder.as_ref().map(|folder| folder.join(path))
    }

    pub fn without_cache(&self) -> Self {
        Self { cache: None, ..self.clone() }
    }

    /// Waits for a future. Call it only on a thread that the library owns.
    pub fn block<T>(&self, future: impl Future<Output = T>) -> T {
        self.runtime.block_on(future)
    }

    /// Makes a request, and retries it with backoff after transient errors.
    pub async fn retry<T, E, F>(&self, transient: fn(&E) -> bool, request: impl FnMut() -> F) -> Result<T, E>
    where
        E: Display,
        F: Future<Output = Result<T, E>>,
    {
        let began = Instant::now();
        let note = |cause: &E, _| {
            self.log_context.retries.fetch_add(1, Ordering::Relaxed);
            log!(WARN, self.log_context, cause = self.describe(cause), "retrying a request to the store");
        };
        request.retry(BACKOFF).when(|cause| transient(cause) && began.elapsed() < RETRY_FOR).notify(note).await
    }
}

/// The absolute path of a folder that need not exist yet.
fn resolve(path: &std::path::Path) -> std::io::Result<std::path::PathBuf> {
    let path = std::path::absolute(path)?;
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Ok(found), ..) if found.is_dir() => Ok(found),
        (Ok(found), ..) => Err(std::io::Error::other(format!("{} is a file, not a folder", found.display()))),
        (Err(_), Some(parent), Some(name)) => Ok(resolve(parent)?.join(name)),
        (Err(cause), ..) => Err(cause),
    }
}
