//! A local folder as an object store whose puts are durable.
//!
//! `object_store`'s local store never calls fsync. This one syncs a file before giving it its name, and then syncs the
//! folder that holds the name.

use std::collections::{BTreeSet, HashSet};
use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path as FsPath, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::*;

use crate::log;

/// The store name in this store's errors. None of them is transient.
pub const NAME: &str = "local";

/// A large file is synced each time it has grown by this many bytes. One long sync would stall the syncs of commits.
const SYNC_STEP: usize = 4 << 20;

/// Copying this many bytes takes about as long as a system call.
const MAX_GAP: u64 = 4 << 10;

/// Marks a put to a name that nothing references yet, so the file need not appear atomically.
#[derive(Clone, Copy)]
pub struct FreshName;

/// Marks a put that may block the calling thread. Handing it to another thread takes as long as a small fsync.
#[derive(Clone, Copy)]
pub struct BlockingPut;

#[derive(Clone, Debug, Default)]
pub struct LocalStore {
    files: Arc<LocalFileSystem>,
    /// The folders whose entries in their parents are known to be durable.
    synced: Arc<Mutex<HashSet<PathBuf>>>,
}

impl LocalStore {
    fn put_blocking(&self, path: &FsPath, payload: &PutPayload, options: &PutOptions) -> io::Result<()> {
        let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
        let fresh = options.extensions.get::<FreshName>().is_some();
        let staged = if fresh { path.to_owned() } else { folder.join(format!(".{}.tmp", uuid::Uuid::new_v4())) };
        self.prepare(folder)?;
        let mut file = File::create(&staged)?;
        let write = |step: &[u8]| {
            file.write_all(step)?;
            if step.len() == SYNC_STEP { file.sync_data() } else { Ok(()) }
        };
        let written = payload.iter().flat_map(|bytes| bytes.chunks(SYNC_STEP)).try_for_each(write);
        let written = written.and_then(|()| file.sync_all());
        drop(file);
        let named = written.and_then(|()| match options.mode {
            _ if fresh => Ok(()),
            PutMode::Overwrite => remove_hadoop_checksum(path).and_then(|()| fs::rename(&staged, path)),
            PutMode::Create => fs::hard_link(&staged, path),
            PutMode::Update(_) => Err(io::ErrorKind::Unsupported.into()),
        });
        if !fresh || named.is_err() {
            // A leftover temporary file is harmless.
            let _ = fs::remove_file(&staged);
        }
        named.and_then(|()| File::open(folder)?.sync_all())
    }

    /// Creates the folder durably. An existing one is synced too, since a run may have crashed before syncing it.
    fn prepare(&self, folder: &FsPath) -> io::Result<()> {
        let synced = || self.synced.lock().unwrap_or_else(PoisonError::into_inner);
        if synced().contains(folder) && folder.is_dir() {
            return Ok(());
        }
        let Some(parent) = folder.parent() else { return Ok(()) };
        self.prepare(parent)?;
        let created = !folder.is_dir();
        if created {
            fs::create_dir_all(folder)?;
        }
        match File::open(parent).and_then(|parent| parent.sync_all()) {
            Err(cause) if created => return Err(cause),
            // The folders far above a table need not be readable, or on a file system that syncs.
            _ => synced().insert(folder.to_owned()),
        };
        Ok(())
    }
}

/// Reads ranges that lie close together as one. A range may end past the file's end.
fn read_ranges(path: &FsPath, ranges: &[Range<u64>]) -> io::Result<Vec<Bytes>> {
    let mut file = File::open(path)?;
    let size = file.metadata()?.len();
    if ranges.iter().any(|range| range.start >= size || range.start > range.end) {
        return Err(io::Error::new(
            io::ErrorKind::UnexpectedEof,
            "the file is shorter than the log or its footer says",
        ));
    }
    let groups = || ranges.chunk_by(|a, b| a.end <= b.start && b.start - a.end <= MAX_GAP);
    let span = |group: &[Range<u64>]| group[0].start..group[group.len() - 1].end.min(size);
    let mut bytes = Vec::with_capacity(groups().map(span).map(|span| (span.end - span.start) as usize).sum());
    let mut places = Vec::with_capacity(ranges.len());
    for group in groups() {
        let (span, at) = (span(group), bytes.len());
        let place = |offset: u64| at + (offset.min(size) - span.start) as usize;
        places.extend(group.iter().map(|range| place(range.start)..place(range.end)));
        // Unlike a read at an offset, this needs no zeroed buffer.
        file.seek(SeekFrom::Start(span.start))?;
        if ((&file).take(span.end - span.start).read_to_end(&mut bytes)? as u64) < span.end - span.start {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let bytes = Bytes::from(bytes);
    Ok(places.into_iter().map(|place| bytes.slice(place)).collect())
}

/// Hadoop keeps a checksum beside each local file that it writes, and refuses the file once that no longer matches.
fn remove_hadoop_checksum(path: &FsPath) -> io::Result<()> {
    let name = path.file_name().ok_or(io::ErrorKind::InvalidInput)?;
    match fs::remove_file(path.with_file_name(format!(".{}.crc", name.display()))) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

impl fmt::Display for LocalStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(NAME)
    }
}

impl LocalStore {
    /// Adds the commits that a listing missed. A folder is not read in name order, so a listing of a growing log can
    /// miss a commit and yet have a later one.
    fn without_gaps(&self, prefix: Option<&Path>, listing: ObjectStream) -> ObjectStream {
        let Some(folder) = prefix.filter(|prefix| prefix.filename() == Some(log::FOLDER)).cloned() else {
            return listing;
        };
        let files = self.files.clone();
        let whole = async move {
            let mut listed: Vec<_> = listing.try_collect().await?;
            let commit = |file: &ObjectMeta| file.location.filename()?.strip_suffix(".json")?.parse::<u64>().ok();
            let versions = Vec::from_iter(listed.iter().filter_map(commit).collect::<BTreeSet<_>>());
            for pair in versions.windows(2) {
                for version in pair[0] + 1..pair[1] {
                    match files.head(&folder.clone().join(format!("{version:020}.json"))).await {
                        Err(object_store::Error::NotFound { .. }) => break,
                        found => listed.push(found?),
                    }
                }
            }
            Ok::<_, object_store::Error>(futures::stream::iter(listed).map(Ok))
        };
        futures::stream::once(whole).try_flatten().boxed()
    }
}

type ObjectStream = BoxStream<'static, Result<ObjectMeta>>;

#[async_trait]
impl ObjectStore for LocalStore {
    async fn put_opts(&self, location: &Path, payload: PutPayload, options: PutOptions) -> Result<PutResult> {
        let (store, path) = (self.clone(), self.files.path_to_filesystem(location)?);
        let is_blocking = options.extensions.get::<BlockingPut>().is_some();
        let put = move || match store.put_blocking(&path, &payload, &options) {
            Ok(()) => Ok(PutResult { e_tag: None, version: None }),
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists && path.exists() => {
                Err(Error::AlreadyExists { path: path.display().to_string(), source: cause.into() })
            }
            Err(cause) => Err(Error::Generic { store: NAME, source: cause.into() }),
        };
        if is_blocking { put() } else { tokio::task::spawn_blocking(put).await? }
    }

    async fn put_multipart_opts(&self, _: &Path, _: PutMultipartOptions) -> Result<Box<dyn MultipartUpload>> {
        Err(Error::NotSupported { source: "a local file is put whole".into() })
    }

    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        self.files.get_opts(location, options).await
    }

    async fn get_ranges(&self, location: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let (path, ranges) = (self.files.path_to_filesystem(location)?, ranges.to_vec());
        tokio::task::spawn_blocking(move || {
            read_ranges(&path, &ranges).map_err(|cause| match cause.kind() {
                io::ErrorKind::NotFound => Error::NotFound { path: path.display().to_string(), source: cause.into() },
                _ => Error::Generic { store: NAME, source: cause.into() },
            })
        })
        .await?
    }

    fn delete_stream(&self, locations: BoxStream<'static, Result<Path>>) -> BoxStream<'static, Result<Path>> {
        self.files.delete_stream(locations)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.without_gaps(prefix, self.files.list(prefix))
    }

    fn list_with_offset(&self, prefix: Option<&Path>, offset: &Path) -> BoxStream<'static, Result<ObjectMeta>> {
        self.without_gaps(prefix, self.files.list_with_offset(prefix, offset))
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.files.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        let mode = if options.mode == CopyMode::Create { PutMode::Create } else { PutMode::Overwrite };
        self.put_opts(to, self.get(from).await?.bytes().await?.into(), mode.into()).await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_of_the_log_gets_the_commits_that_it_missed() {
        let (folder, store) = (tempfile::tempdir().unwrap(), LocalStore::default());
        let log = folder.path().join(log::FOLDER);
        fs::create_dir(&log).unwrap();
        for version in [0, 1, 2, 3, 7] {
            fs::write(log.join(format!("{version:020}.json")), "").unwrap();
        }
        let log = Path::from_filesystem_path(log).unwrap();
        let is_seen = |file: &ObjectMeta| !["1.json", "2.json"].iter().any(|end| file.location.as_ref().ends_with(end));
        let seen = store.files.list(Some(&log)).try_filter(move |file| std::future::ready(is_seen(file)));
        assert_eq!(futures::executor::block_on(store.without_gaps(Some(&log), seen.boxed()).count()), 5);
    }

    #[test]
    fn a_file_that_is_synced_in_steps_is_whole() {
        let (folder, store) = (tempfile::tempdir().unwrap(), LocalStore::default());
        let bytes: Bytes = (0..2 * SYNC_STEP + 1).map(|at| (at % 251) as u8).collect();
        // The payload's first part ends before a sync step, on one, and after one.
        for first in [SYNC_STEP - 1, SYNC_STEP, SYNC_STEP + 1] {
            let path = folder.path().join(first.to_string());
            let payload = [bytes.slice(..first), bytes.slice(first..)].into_iter().collect();
            store.put_blocking(&path, &payload, &PutMode::Create.into()).unwrap();
            assert!(fs::read(&path).unwrap() == bytes, "{first}");
        }
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 3);
    }
}
