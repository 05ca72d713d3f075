//! A cache of table files that never change.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use lru::LruCache;

/// The memory that an entry takes besides its bytes and its name.
const OVERHEAD: usize = 128;

/// Keeps the most recently read parts of data files and deletion vectors in memory, up to a size.
///
/// Clones share one cache, so workers, tables and dataflows can use it together. Local folders bypass it, since the
/// operating system caches those.
///
/// ```
/// # use differential_deltalake_core::options as differential_deltalake;
/// use differential_deltalake::{FileCache, TableLocation};
///
/// let cache = FileCache::new(256 << 20);
/// let table = TableLocation::new("s3://lake/airlines").cache(&cache);
/// assert_eq!(cache.counts().hits, 0);
/// ```
#[derive(Clone)]
pub struct FileCache(Arc<Mutex<CacheState>>);

struct CacheState {
    size: u64,
    parts: LruCache<(String, Range<u64>), Bytes>,
    counts: CacheCounts,
}

/// The counters of a [`FileCache`]. A part is a footer, a column of a row group, a page or a small file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheCounts {
    /// Parts that were found in the cache.
    pub hits: u64,
    /// Parts that had to be fetched.
    pub misses: u64,
    /// Parts that were dropped to stay within the size.
    pub evictions: u64,
    /// The bytes that the cache holds now.
    pub bytes: u64,
}

fn cost(file: &str, bytes: &Bytes) -> u64 {
    (file.len() + bytes.len() + OVERHEAD) as u64
}

impl FileCache {
    /// A cache of at most `bytes`.
    pub fn new(bytes: u64) -> Self {
        Self(Arc::new(Mutex::new(CacheState {
            size: bytes,
            parts: LruCache::unbounded(),
            counts: CacheCounts::default(),
        })))
    }

    fn state(&self) -> MutexGuard<'_, CacheState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The cache's counters so far.
    pub fn counts(&self) -> CacheCounts {
        self.state().counts
    }

    #[doc(hidden)]
    pub fn get(&self, file: &str, range: &Range<u64>) -> Option<Bytes> {
        let mut state = self.state();
        let part = state.parts.get(&(file.into(), range.clone())).cloned();
        *(if part.is_some() { &mut state.counts.hits } else { &mut state.counts.misses }) += 1;
        part
    }

    #[doc(hidden)]
    pub fn put(&self, file: &str, range: Range<u64>, bytes: &Bytes) {
        if cost(file, bytes) > self.state().size {
            return;
        }
        // The bytes may be a slice of a larger response, which they would keep alive.
        let (bytes, state) = (Bytes::copy_from_slice(bytes), &mut *self.state());
        state.counts.bytes += cost(file, &bytes);
        state.counts.bytes -= state.parts.put((file.into(), range), bytes).map_or(0, |old| cost(file, &old));
        while state.counts.bytes > state.size {
            let Some(((file, _), bytes)) = state.parts.pop_lru() else { break };
            state.counts.bytes -= cost(&file, &bytes);
            state.counts.evictions += 1;
        }
    }
}

impl std::fmt::Debug for FileCache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("FileCache").field("counts", &self.counts()).finish()
    }
}
