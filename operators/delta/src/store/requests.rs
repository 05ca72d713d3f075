//! The requests on a table's files: reads, puts, listings and deletes.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use differential_deltalake_core::error::{Result, error};
use differential_deltalake_engine::log_requests::PutOutcome;
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, PutOptions};

use super::local::{BlockingPut, FreshName};
use super::{PARALLEL, Store, is_transient, no_conditional_put};
use crate::log::actions::is_absolute;

/// Files of more than two parts are uploaded in parts.
const PART_SIZE: usize = 8 << 20;

const WHOLE: Range<u64> = 0..u64::MAX;

/// A file, as a listing shows it.
#[derive(Clone, Debug)]
pub struct ListedFile {
    pub path: String,
    pub size: u64,
    /// In milliseconds since 1970, by the store's clock.
    pub modified: i64,
}

impl Store {
    /// Makes a request for one path in the table's folder. `None` if the path does not exist.
    async fn request_path<T, F>(&self, doing: &str, path: &str, request: impl Fn(Path) -> F) -> Result<Option<T>>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        self.at(doing, path, parse(path)?, request).await
    }

    /// As [`Self::request_path`], but for a read, which may be of a file outside the table's folder.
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
            if is_absolute(path) { self.external.locate(path)? } else { (self.objects.clone(), path) };
        self.at(doing, path, parse(within)?, |location| request(objects.clone(), location)).await
    }

    async fn at<T, F>(&self, doing: &str, path: &str, location: Path, request: impl Fn(Path) -> F) -> Result<Option<T>>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        match self.retry(is_transient, || request(location.clone())).await {
            Err(object_store::Error::NotFound { .. }) if doing != "write" => Ok(None),
            other => other.map(Some).map_err(|cause| self.failure(doing, path, cause)),
        }
    }

    pub async fn get(&self, path: &str) -> Result<Option<Bytes>> {
        self.read("read", path, |objects, path| async move { objects.get(&path).await?.bytes().await }).await
    }

    /// Reads byte ranges of a file. A range may end past the file's end, but must begin inside it.
    pub async fn get_ranges(&self, path: &str, ranges: &[Range<u64>]) -> Result<Option<Vec<Bytes>>> {
        self.read("read", path, |objects, path| async move { objects.get_ranges(&path, ranges).await }).await
    }

    /// Reads ranges of an immutable file, or all of it with `WHOLE`, through the cache if there is one.
    pub async fn get_immutable(&self, path: &str, ranges: &[Range<u64>]) -> Result<Option<Vec<Bytes>>> {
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

    /// Reads a whole immutable file, through the cache if there is one.
    pub async fn get_whole(&self, path: &str) -> Result<Option<Bytes>> {
        Ok(self.get_immutable(path, &[WHOLE]).await?.and_then(|mut parts| parts.pop()))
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

    /// As [`Self::put_fresh`], but a local put blocks the calling thread, which must be one that the library owns.
    pub async fn put_fresh_blocking(&self, path: &str, bytes: Bytes) -> Result<()> {
        let mut options = fresh();
        options.extensions.insert(BlockingPut);
        self.put(path, bytes, options).await
    }

    /// Runs [`Self::put_fresh_blocking`] to completion.
    pub fn put_fresh_now(&self, path: &str, bytes: Bytes) -> Result<()> {
        self.block(self.put_fresh_blocking(path, bytes))
    }

    /// Stores or replaces a file atomically.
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
        self.request_path("write", path, put).await?;
        Ok(())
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
            // Ignore a failed abort: leftover parts cost storage, but harm nothing.
            let _ = upload.abort().await;
        }
        done
    }

    /// Makes one conditional put, with no retry. The caller resolves any outcome but `Stored` by reading the file.
    pub async fn put_if_absent(&self, path: &str, bytes: Bytes) -> Result<PutOutcome> {
        use object_store::Error::*;
        let mut options = PutOptions::from(PutMode::Create);
        options.extensions.insert(BlockingPut);
        match self.objects.put_opts(&parse(path)?, bytes.into(), options).await {
            Ok(_) => Ok(PutOutcome::Stored),
            Err(AlreadyExists { .. } | Precondition { .. }) => Ok(PutOutcome::Exists),
            Err(NotImplemented { .. } | NotSupported { .. }) => Err(no_conditional_put()),
            Err(cause) if is_transient(&cause) => Ok(PutOutcome::Unclear(self.failure("write", path, cause))),
            // The client gave up after a series of 5xx responses, one of which may have hidden a success.
            Err(Generic { .. }) if !self.is_local && self.exists(path).await.unwrap_or(false) => Ok(PutOutcome::Exists),
            Err(cause) => Err(self.failure("write", path, cause)),
        }
    }

    /// The paths of the files in a folder and below it that `wanted` accepts, up to `limit` of them.
    pub async fn list(&self, folder: &str, limit: usize, wanted: impl Fn(&str) -> bool) -> Result<Vec<String>> {
        let wanted = &wanted;
        let list = |folder: Path| async move {
            let paths = self.objects.list(Some(&folder)).map_ok(|meta| meta.location.to_string());
            paths.try_filter(|path| std::future::ready(wanted(path))).take(limit).try_collect().await
        };
        Ok(self.request_path("list", folder, list).await?.unwrap_or_default())
    }

    /// Every file in a folder and below it.
    pub async fn list_files(&self, folder: &str) -> Result<Vec<ListedFile>> {
        let stored = |meta: ObjectMeta| ListedFile {
            path: meta.location.to_string(),
            size: meta.size,
            modified: meta.last_modified.timestamp_millis(),
        };
        let list = |folder: Path| async move { self.objects.list(Some(&folder)).map_ok(stored).try_collect().await };
        Ok(self.request_path("list", folder, list).await?.unwrap_or_default())
    }

    /// Removes a file, which may be gone already.
    pub async fn delete(&self, path: &str) -> Result<()> {
        self.request_path("remove", path, |path| async move { self.objects.delete(&path).await }).await?;
        Ok(())
    }

    /// Whether a listed file is really inside the table's folder. A local listing follows symbolic links.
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

fn fresh() -> PutOptions {
    let mut options = PutOptions::default();
    options.extensions.insert(FreshName);
    options
}

fn parse(path: &str) -> Result<Path> {
    Path::parse(path).map_err(|_| {
        error!(
            Table,
            "the log names {path:?}, which is not a file in the table's folder; copy the table's files into it"
        )
    })
}
