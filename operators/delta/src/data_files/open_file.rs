//! A Parquet file in a store, whose parts are checked against their checksums as they are fetched.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;
use differential_deltalake_core::error::{Error, Result, error};
use differential_deltalake_core::row::parquet_decoding::Decoding;
use futures::future::BoxFuture;
use lru::LruCache;
use parquet::arrow::ParquetRecordBatchStreamBuilder;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::arrow::async_reader::AsyncFileReader;
use parquet::errors::ParquetError;
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaData, ParquetMetaDataReader};

use crate::checksum::{self, Checksums};
use crate::store::Store;

const BATCH_ROWS: usize = 16_384;

/// A file up to this size is fetched whole, in one request.
const SMALL_FILE: u64 = 256 << 10;

/// How much of a file's end is fetched first. It covers most footers.
const TAIL: u64 = 16 << 10;

/// A check of a whole file fetches this many parts at a time.
const PARTS_AT_ONCE: usize = 32;

/// Reads the rows of a [`CheckedParquetFile`].
pub type RowReader = ParquetRecordBatchStreamBuilder<CheckedParquetFile>;

#[derive(Clone)]
pub struct CheckedParquetFile {
    parts: CheckedRanges,
    pub footer: Arc<ParquetMetaData>,
}

#[derive(Clone)]
struct CheckedRanges {
    store: Store,
    path: String,
    size: u64,
    whole: Option<Bytes>,
    checksums: Arc<Checksums>,
}

/// The footers of the files whose rows were last read by position, with their pages' locations and checksums.
///
/// A stream of scattered deletes reads a few pages of the same files again and again. Decoding the list of all pages
/// would cost more than that.
pub struct FooterCache(Mutex<(LruCache<String, CachedFooter>, usize)>);

type CachedFooter = (Arc<ParquetMetaData>, Arc<Checksums>, usize);

/// About how much memory the footers of one store may take.
const FOOTER_CACHE_BYTES: usize = 64 << 20;

impl Default for FooterCache {
    fn default() -> Self {
        Self(Mutex::new((LruCache::unbounded(), 0)))
    }
}

impl FooterCache {
    fn get(&self, path: &str) -> Option<CachedFooter> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).0.get(path).cloned()
    }

    fn put(&self, file: &CheckedParquetFile) {
        let (footers, total) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // The checksums take about as much again.
        let size = 2 * file.footer.memory_size();
        *total += size;
        let replaced = footers.put(file.parts.path.clone(), (file.footer.clone(), file.parts.checksums.clone(), size));
        *total -= replaced.map_or(0, |old| old.2);
        while *total > FOOTER_CACHE_BYTES
            && let Some((_, old)) = footers.pop_lru()
        {
            *total -= old.2;
        }
    }
}

pub fn missing(path: &str) -> Error {
    error!(
        Table,
        "the data file {path} is missing, and may have been vacuumed; restore it from a copy, or if only old versions \
         need it read a later one, as `on_restart = reconcile` does"
    )
}

pub fn unreadable(path: &str, cause: ParquetError) -> Error {
    let ours = if let ParquetError::External(cause) = &cause { cause.downcast_ref::<Error>() } else { None };
    ours.cloned()
        .unwrap_or_else(|| error!(Table(cause), "the file {path} cannot be read ({cause}); restore it from a copy"))
}

impl CheckedRanges {
    fn truncated(&self) -> Error {
        error!(Table, "the file {} is cut short or damaged; restore it from a copy", self.path)
    }

    fn mismatch(&self) -> Error {
        error!(Table, "the file {} is damaged: it does not match its checksum; restore it from a copy", self.path)
    }

    async fn fetch(&mut self, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        let (store, path) = (&self.store, &self.path);
        if self.whole.is_none() && self.size <= SMALL_FILE {
            self.whole = Some(store.get_whole(path).await?.ok_or_else(|| missing(path))?);
        }
        let fetched = match &self.whole {
            Some(whole) => {
                let part =
                    |range: &Range<u64>| Some(whole.slice_ref(whole.get(range.start as usize..range.end as usize)?));
                ranges.iter().map(part).collect::<Option<_>>().ok_or_else(|| self.truncated())?
            }
            None => store.get_immutable(path, ranges).await?.ok_or_else(|| missing(path))?,
        };
        let is_intact = ranges.iter().zip(&fetched).all(|(range, bytes)| self.checksums.accept(range, bytes));
        if is_intact { Ok(fetched) } else { Err(self.mismatch()) }
    }

    async fn last(&mut self, length: u64) -> Result<Bytes> {
        let start = self.size.checked_sub(length).ok_or_else(|| self.truncated())?;
        let tail = self.fetch(std::slice::from_ref(&(start..self.size))).await?.pop();
        tail.filter(|tail| tail.len() as u64 == length).ok_or_else(|| self.truncated())
    }

    async fn open(mut self) -> Result<CheckedParquetFile> {
        let tail = self.last(TAIL.min(self.size)).await?;
        let length =
            checksum::footer_length(&tail).filter(|_| tail.ends_with(b"PAR1")).ok_or_else(|| self.truncated())?;
        let tail = match tail.len().checked_sub(length as usize) {
            Some(start) => tail.slice(start..),
            None => self.last(length).await?,
        };
        let footer = differential_deltalake_core::row::parquet_footer::decode(&tail[..tail.len() - 8]);
        let footer = footer.map_err(|cause| unreadable(&self.path, cause))?;
        self.checksums = Checksums::read(&tail, self.size, &footer).ok_or_else(|| self.mismatch())?.into();
        Ok(CheckedParquetFile { parts: self, footer: footer.into() })
    }
}

impl CheckedParquetFile {
    /// Opens an immutable file, and reads its footer.
    pub async fn open(store: &Store, path: &str, size: u64) -> Result<Self> {
        CheckedRanges { store: store.clone(), path: path.into(), size, whole: None, checksums: Arc::default() }
            .open()
            .await
    }

    /// As [`Self::open`], for a read of few rows. It then fetches only the pages that hold them.
    pub async fn open_by_page(store: &Store, path: &str, size: u64) -> Result<Self> {
        if let Some((footer, checksums, _)) = store.footers.get(path) {
            return Ok(Self {
                parts: CheckedRanges { store: store.clone(), path: path.into(), size, whole: None, checksums },
                footer,
            });
        }
        let mut file = Self::open(store, path, size).await?;
        if file.parts.whole.is_none() {
            let reader = ParquetMetaDataReader::new_with_metadata(ParquetMetaData::clone(&file.footer));
            let mut reader = reader.with_offset_index_policy(PageIndexPolicy::Optional);
            let footer = reader.load_page_index(&mut file).await.and_then(|()| reader.finish());
            file.footer = footer.map_err(|cause| unreadable(path, cause))?.into();
            Arc::make_mut(&mut file.parts.checksums).add_pages(&file.footer);
            store.footers.put(&file);
        }
        Ok(file)
    }

    /// Opens a file that has already been fetched whole.
    pub async fn of_bytes(store: &Store, path: &str, bytes: Bytes) -> Result<Self> {
        let (size, checksums) = (bytes.len() as u64, Arc::default());
        CheckedRanges { store: store.clone(), path: path.into(), size, whole: Some(bytes), checksums }.open().await
    }

    /// Whether this library wrote it, in a format with checksums.
    pub fn is_ours(&self) -> bool {
        self.parts.checksums.parts().next().is_some()
    }

    /// Checks the parts that no read of rows fetches.
    pub async fn check_unread_parts(&mut self) -> Result<()> {
        self.parts.fetch(&self.parts.checksums.unread_parts.clone()).await?;
        Ok(())
    }

    /// Checks every part.
    pub async fn check(&mut self) -> Result<()> {
        let mut parts: Vec<_> = self.parts.checksums.parts().cloned().collect();
        parts.sort_by_key(|part| part.start);
        for parts in parts.chunks(PARTS_AT_ONCE) {
            self.parts.fetch(parts).await?;
        }
        Ok(())
    }

    /// A reader of the file's rows.
    pub fn rows(self) -> Result<(RowReader, Decoding)> {
        let path = self.parts.path.clone();
        // Ignore any Arrow schema that another writer embedded, because its types are not Delta's.
        let file =
            ArrowReaderMetadata::try_new(self.footer.clone(), ArrowReaderOptions::new().with_skip_arrow_metadata(true));
        let (file, decoding) =
            file.and_then(|file| Decoding::of(file, BATCH_ROWS)).map_err(|cause| unreadable(&path, cause))?;
        Ok((RowReader::new_with_metadata(self, file).with_batch_size(decoding.batch_rows), decoding))
    }
}

impl AsyncFileReader for CheckedParquetFile {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, Result<Bytes, ParquetError>> {
        Box::pin(async move { Ok(self.get_byte_ranges(vec![range]).await?.pop().unwrap_or_default()) })
    }

    fn get_byte_ranges(&mut self, ranges: Vec<Range<u64>>) -> BoxFuture<'_, Result<Vec<Bytes>, ParquetError>> {
        Box::pin(async move { self.parts.fetch(&ranges).await.map_err(|error| ParquetError::External(error.into())) })
    }

    fn get_metadata<'a>(
        &'a mut self,
        _: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, Result<Arc<ParquetMetaData>, ParquetError>> {
        Box::pin(std::future::ready(Ok(self.footer.clone())))
    }
}
