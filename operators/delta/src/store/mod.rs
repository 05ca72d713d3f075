//! A table's folder in an object store: requests with retries, and errors without secrets.

mod cloud;
mod external_files;
mod local;

use std::collections::HashMap;
use std::fmt::Display;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bytes::Bytes;
use differential_deltalake_core::error::{Error, Result, bail, error};
use differential_deltalake_core::options::{FileCache, TableLocation, without_login};
use differential_deltalake_engine::log_requests::PutOutcome;
use external_files::Outside;
use futures::{StreamExt, TryStreamExt};
use local::{Awaited, FreshName, LocalStore};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, PutOptions};
use tokio::runtime::Handle;
use url::Url;

use crate::log::actions::is_absolute;
use crate::log_context::{LogContext, log};
use crate::runtime;

/// A request that failed for a passing reason is not begun again after this long.
const RETRY_FOR: Duration = Duration::from_secs(30);
const MAX_RETRIES: u32 = 8;

/// Files of more than two parts are uploaded in parts.
const PART_SIZE: usize = 8 << 20;

/// How many requests of one kind are in flight at once.
pub const PARALLEL: usize = 16;

const WHOLE: Range<u64> = 0..u64::MAX;

#[derive(Clone)]
pub struct Store {
    /// Paths are relative to the table's folder.
    pub objects: Arc<dyn ObjectStore>,
    pub runtime: Handle,
    pub is_local: bool,
    pub log_context: Arc<LogContext>,
    outside: Arc<Outside>,
    /// A local table's folder, with no link in its path.
    folder: Option<PathBuf>,
    secrets: Arc<[String]>,
    /// With what tells this table's files from others' in it.
    cache: Option<(FileCache, Arc<str>)>,
}

fn fresh() -> PutOptions {
    let mut options = PutOptions::default();
    options.extensions.insert(FreshName);
    options
}

/// Whether the process has as many files open as it may.
fn lacks_descriptors(error: &(dyn std::error::Error + 'static)) -> bool {
    const EMFILE: i32 = 24;
    let mut causes = std::iter::successors(Some(error), |error| error.source());
    causes.any(|cause| cause.downcast_ref().and_then(std::io::Error::raw_os_error) == Some(EMFILE))
}

impl Store {
    pub fn open(location: &TableLocation) -> Result<Self> {
        let runtime = runtime::handle()?;
        let secrets = secrets(location);
        let url = Url::parse(location.path()).ok().filter(|_| location.path().contains("://"));
        let is_local = location.store().is_none() && url.as_ref().is_none_or(|url| url.scheme() == "file");
        if let Some(key) = location.storage_options().keys().next().filter(|_| is_local || location.store().is_some()) {
            bail!(Options, "`storage.{key}` has no effect without an object store's URL; leave it out");
        }
        let bad_path = |cause: &dyn Display| error!(Options, "`table_path` cannot be used ({cause}); correct it");
        let (mut outside, mut local_folder) = (Outside::Unknown, None);
        let (objects, folder) = match (location.store(), url) {
            (Some(store), _) => (store.clone(), Path::parse(location.path()).map_err(|cause| bad_path(&cause))?),
            (None, None) if location.path().contains("://") => return Err(bad_path(&"it is not a valid URL")),
            (None, Some(url)) if !is_local => {
                let _runtime = runtime.enter();
                let opened =
                    cloud::open(&url, location).map_err(|error| Error::new(error.kind(), redact(&error, &secrets)))?;
                let buckets = HashMap::from([(url.authority().to_owned(), opened.0.clone())]);
                outside = Outside::Cloud(url, location.clone(), buckets.into());
                opened
            }
            (None, url) => {
                let path = url.map_or(Ok(location.path().into()), |url| url.to_file_path());
                let path = resolve(&path.map_err(|()| bad_path(&"it names a host"))?).map_err(|e| bad_path(&e))?;
                let files: Arc<dyn ObjectStore> = Arc::new(LocalStore::default());
                outside = Outside::Local(files.clone());
                (files, Path::from_absolute_path(local_folder.insert(path)).map_err(|e| bad_path(&e))?)
            }
        };
        let table = format!("{:?} {:?} {location}", location.store().map(Arc::as_ptr), objects.to_string());
        let cache = location.file_cache().cloned().filter(|_| !is_local).map(|cache| (cache, table.into()));
        let log_context = Arc::new(LogContext::new(location.to_string(), None));
        let (objects, outside) = (Arc::new(PrefixStore::new(objects, folder)), Arc::new(outside));
        Ok(Self { objects, runtime, is_local, log_context, outside, folder: local_folder, secrets, cache })
    }

    /// Opens it for a sink, whose events and retries it adds to.
    pub fn open_on(location: &TableLocation, log_context: &Arc<LogContext>) -> Result<Self> {
        Ok(Self { log_context: log_context.clone(), ..Self::open(location)? })
    }

    pub fn without_cache(&self) -> Self {
        Self { cache: None, ..self.clone() }
    }

    /// Waits for a future, on a thread of the library's own.
    pub fn block<T>(&self, future: impl Future<Output = T>) -> T {
        self.runtime.block_on(future)
    }

    /// A cause as text, without credentials.
    pub fn describe(&self, cause: &dyn Display) -> String {
        redact(cause, &self.secrets)
    }

    pub fn failure(&self, doing: &str, path: &str, cause: &object_store::Error) -> Error {
        use object_store::Error::*;
        let remedy = match cause {
            PermissionDenied { .. } | Unauthenticated { .. } => "check the credentials and their permissions",
            NotFound { .. } => "check that the bucket or folder exists",
            _ if lacks_descriptors(cause) => "raise the limit on open files with `ulimit -n`, or use fewer workers",
            _ => "once the store works, start again",
        };
        error!(Storage, "cannot {doing} {path}: {}; {remedy}", self.describe(cause))
    }

    /// Makes a request, and again with backoff while it fails for passing reasons.
    pub async fn retry<T, E, F>(&self, transient: fn(&E) -> bool, mut request: impl FnMut() -> F) -> Result<T, E>
    where
        E: Display,
        F: Future<Output = Result<T, E>>,
    {
        let (began, mut retries) = (Instant::now(), 0);
        loop {
            match request().await {
                Err(cause) if transient(&cause) && retries < MAX_RETRIES && began.elapsed() < RETRY_FOR => {
                    self.log_context.retries.fetch_add(1, Ordering::Relaxed);
                    log!(WARN, self.log_context, cause = self.describe(&cause), "retrying a request to the store");
                }
                done => return done,
            }
            tokio::time::sleep(Duration::from_millis(20 << retries)).await;
            retries += 1;
        }
    }

    /// Makes a request about one file. `None` if it does not exist.
    async fn about<T, F>(&self, doing: &str, path: &str, request: impl Fn(Path) -> F) -> Result<Option<T>>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        self.at(doing, path, parse(path)?, request).await
    }

    /// As [`Self::about`], for a read, which may be of a file outside the table's folder.
    async fn read<T, F>(
        &self,
        doing: &str,
        path: &str,
        request: impl Fn(Arc<dyn ObjectStore>, Path) -> F,
    ) -> Result<Option<T>>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let (objects, within) =
            if is_absolute(path) { self.outside.locate(path)? } else { (self.objects.clone(), path) };
        self.at(doing, path, parse(within)?, |location| request(objects.clone(), location)).await
    }

    async fn at<T, F>(&self, doing: &str, path: &str, location: Path, request: impl Fn(Path) -> F) -> Result<Option<T>>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        match self.retry(is_transient, || request(location.clone())).await {
            Err(object_store::Error::NotFound { .. }) if doing != "write" => Ok(None),
            other => other.map(Some).map_err(|cause| self.failure(doing, path, &cause)),
        }
    }

    pub async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        self.read("read", path, |objects, path| async move { objects.get(&path).await?.bytes().await }).await
    }

    /// Parts of a file. A range may end past the file's end, and must begin inside it.
    pub async fn get_ranges(&self, path: &str, ranges: &[Range<u64>]) -> Result<Option<Vec<Bytes>>> {
        self.read("read", path, |objects, path| async move { objects.get_ranges(&path, ranges).await }).await
    }

    /// Parts of a file that never changes, or with [`WHOLE`] all of it, through the cache if there is one.
    pub async fn get_fixed(&self, path: &str, ranges: &[Range<u64>]) -> Result<Option<Vec<Bytes>>> {
        let fetch = async |ranges: &[Range<u64>]| match ranges {
            [] => Ok(Some(Vec::new())),
            [WHOLE] => Ok(self.get(path).await?.map(|whole| vec![whole])),
            _ => self.get_ranges(path, ranges).await,
        };
        let Some((cache, table)) = &self.cache else { return fetch(ranges).await };
        let file = format!("{table}/{path}");
        let mut parts: Vec<_> = ranges.iter().map(|range| cache.get(&file, range)).collect();
        let missing: Vec<_> =
            ranges.iter().zip(&parts).filter(|(_, part)| part.is_none()).map(|(range, _)| range.clone()).collect();
        let Some(fetched) = fetch(&missing).await? else { return Ok(None) };
        for ((part, range), bytes) in parts.iter_mut().filter(|part| part.is_none()).zip(missing).zip(fetched) {
            cache.put(&file, range, part.insert(bytes));
        }
        Ok(parts.into_iter().collect())
    }

    /// A whole file that never changes.
    pub async fn get_whole(&self, path: &str) -> Result<Option<Bytes>> {
        Ok(self.get_fixed(path, &[WHOLE]).await?.and_then(|mut parts| parts.pop()))
    }

    pub async fn size(&self, path: &str) -> Result<Option<u64>> {
        self.read("look for", path, |objects, path| async move { Ok(objects.head(&path).await?.size) }).await
    }

    pub async fn exists(&self, path: &str) -> Result<bool> {
        Ok(self.size(path).await?.is_some())
    }

    /// Stores a file under a name that nothing refers to yet.
    pub async fn put_fresh(&self, path: &str, bytes: Bytes) -> Result<()> {
        self.put(path, bytes, fresh()).await
    }

    /// As [`Self::put_fresh`], for a thread of the library's own that has nothing else to do. A local put blocks it.
    pub async fn put_fresh_here(&self, path: &str, bytes: Bytes) -> Result<()> {
        let mut options = fresh();
        options.extensions.insert(Awaited);
        self.put(path, bytes, options).await
    }

    /// Waits for [`Self::put_fresh_here`].
    pub fn put_fresh_now(&self, path: &str, bytes: Bytes) -> Result<()> {
        self.block(self.put_fresh_here(path, bytes))
    }

    /// Stores or replaces a file, which no reader sees in part.
    pub async fn put_whole(&self, path: &str, bytes: Bytes) -> Result<()> {
        self.put(path, bytes, PutOptions::default()).await
    }

    async fn put(&self, path: &str, bytes: Bytes, options: PutOptions) -> Result<()> {
        let put = |path: Path| {
            let (bytes, options) = (bytes.clone(), options.clone());
            async move {
                if !self.is_local && bytes.len() > 2 * PART_SIZE {
                    return self.put_in_parts(&path, bytes).await;
                }
                self.objects.put_opts(&path, bytes.into(), options).await.map(drop)
            }
        };
        self.about("write", path, put).await.map(drop)
    }

    async fn put_in_parts(&self, path: &Path, bytes: Bytes) -> object_store::Result<()> {
        let mut upload = self.objects.put_multipart(path).await?;
        let starts = (0..bytes.len()).step_by(PART_SIZE);
        let parts: Vec<_> =
            starts.map(|at| upload.put_part(bytes.slice(at..bytes.len().min(at + PART_SIZE)).into())).collect();
        let sent = futures::stream::iter(parts).buffer_unordered(PARALLEL / 2).try_collect::<()>().await;
        let done = match sent {
            Ok(()) => upload.complete().await.map(drop),
            failed => failed,
        };
        if done.is_err() {
            // Parts that stay behind cost storage, and harm nothing.
            let _ = upload.abort().await;
        }
        done
    }

    /// One conditional put. The caller settles an outcome other than `ListedFile` by reading the file.
    pub async fn put_if_absent(&self, path: &str, bytes: Bytes) -> Result<PutOutcome> {
        use object_store::Error::*;
        let mut options = PutOptions::from(PutMode::Create);
        options.extensions.insert(Awaited);
        match self.objects.put_opts(&parse(path)?, bytes.into(), options).await {
            Ok(_) => Ok(PutOutcome::Stored),
            Err(AlreadyExists { .. } | Precondition { .. }) => Ok(PutOutcome::Exists),
            Err(NotImplemented { .. } | NotSupported { .. }) => Err(no_conditional_put()),
            Err(cause) if is_transient(&cause) => Ok(PutOutcome::Unclear(self.failure("write", path, &cause))),
            // The client has given up on a run of 5xx answers, of which one may have hidden a success.
            Err(Generic { .. }) if !self.is_local && self.exists(path).await.unwrap_or(false) => Ok(PutOutcome::Exists),
            Err(cause) => Err(self.failure("write", path, &cause)),
        }
    }

    /// The paths of the files in a folder and below it that `wanted` accepts, up to `limit` of them.
    pub async fn list(&self, folder: &str, limit: usize, wanted: impl Fn(&str) -> bool) -> Result<Vec<String>> {
        let wanted = &wanted;
        let list = |folder: Path| async move {
            let paths = self.objects.list(Some(&folder)).map_ok(|meta| meta.location.to_string());
            paths.try_filter(|path| std::future::ready(wanted(path))).take(limit).try_collect().await
        };
        Ok(self.about("list", folder, list).await?.unwrap_or_default())
    }

    /// Every file in a folder and below it.
    pub async fn inventory(&self, folder: &str) -> Result<Vec<ListedFile>> {
        let stored = |meta: ObjectMeta| ListedFile {
            path: meta.location.to_string(),
            size: meta.size,
            modified: meta.last_modified.timestamp_millis(),
        };
        let list = |folder: Path| async move { self.objects.list(Some(&folder)).map_ok(stored).try_collect().await };
        Ok(self.about("list", folder, list).await?.unwrap_or_default())
    }

    /// Removes a file, which may be gone already.
    pub async fn delete(&self, path: &str) -> Result<()> {
        self.about("remove", path, |path| async move { self.objects.delete(&path).await }).await.map(drop)
    }

    /// Whether a file that a listing showed really lies in the table's folder. A local listing follows links.
    pub fn holds(&self, path: &str) -> bool {
        let is_inside = |folder: &PathBuf| {
            let parent = folder.join(path).parent().and_then(|parent| parent.canonicalize().ok());
            parent.is_some_and(|parent| parent.starts_with(folder))
        };
        self.folder.as_ref().is_none_or(is_inside)
    }

    /// Those of `paths` that do not exist, in order.
    pub async fn missing<'a>(&self, paths: impl IntoIterator<Item = &'a str>) -> Result<Vec<&'a str>> {
        let look = async |path| Ok((!self.exists(path).await?).then_some(path));
        let found = futures::stream::iter(paths).map(look).buffered(PARALLEL);
        found.try_filter_map(|missing| std::future::ready(Ok(missing))).try_collect().await
    }
}

/// A file, as a listing shows it.
#[derive(Clone, Debug)]
pub struct ListedFile {
    pub path: String,
    pub size: u64,
    /// In milliseconds since 1970, by the store's clock.
    pub modified: i64,
}

pub fn no_conditional_put() -> Error {
    error!(
        Storage,
        "the store does not honour a conditional put (put if absent), without which two writers could overwrite \
         each other's commits; use a store that does"
    )
}

fn parse(path: &str) -> Result<Path> {
    Path::parse(path).map_err(|_| {
        error!(
            Table,
            "the log names {path:?}, which is not a file in the table's folder; copy the table's files into it"
        )
    })
}

/// Whether trying again may help.
pub fn is_transient(error: &object_store::Error) -> bool {
    let object_store::Error::Generic { store, source } = error else { return false };
    let mut causes =
        std::iter::successors(Some(&**source as &(dyn std::error::Error + 'static)), |cause| cause.source());
    match *store {
        local::NAME | "LocalFileSystem" => false,
        // These clients retry by status themselves. What they leave to us is a broken connection.
        "S3" | "MicrosoftAzure" | "GCS" => causes.any(|cause| cause.is::<object_store::client::HttpError>()),
        _ => true,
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

/// The credentials among the storage options and the clouds' environment variables.
fn secrets(location: &TableLocation) -> Arc<[String]> {
    let is_secret = |key: &str| ["key", "secret", "token", "sas", "password"].iter().any(|word| key.contains(word));
    let all = location.storage_options().clone().into_iter().chain(cloud::environment(&["AWS_", "AZURE_", "GOOGLE_"]));
    all.filter(|(key, value)| value.len() >= 6 && is_secret(&key.to_lowercase())).map(|(_, value)| value).collect()
}

/// Hides known secrets, and any URL's login and query.
fn redact(cause: &dyn Display, secrets: &[String]) -> String {
    let text = secrets.iter().fold(cause.to_string(), |text, secret| text.replace(secret, "<hidden>"));
    text.split(' ').map(without_login).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_cause_shows_no_secret() {
        let cause = "PUT http://me:hunter2@127.0.0.1:1/t?sig=abc failed with key s3cr3t. Why?";
        assert_eq!(
            super::redact(&cause, &["s3cr3t".into()]),
            "PUT http://me@127.0.0.1:1/t failed with key <hidden>. Why?"
        );
    }

    #[test]
    fn too_many_open_files_has_its_own_remedy() {
        let store = super::Store::open(&"table".into()).unwrap();
        let says_ulimit = |code| {
            let source = std::io::Error::from_raw_os_error(code).into();
            let cause = object_store::Error::Generic { store: "local", source };
            store.failure("write", "a file", &cause).to_string().contains("ulimit -n")
        };
        assert_eq!([24, 28].map(says_ulimit), [true, false]);
    }
}
