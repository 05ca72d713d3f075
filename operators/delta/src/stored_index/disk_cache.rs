//! Keeps the parts of an object store's run that a worker has read, in a temporary file.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use roaring::RoaringBitmap;

use super::segment::BLOCK_BYTES;
use crate::positioned::{read_at, write_at};
use crate::store::Store;

/// How many blocks are fetched and kept together. A request costs far more than these bytes do.
const PART_BLOCKS: u32 = 128;
const PART_BYTES: u64 = PART_BLOCKS as u64 * BLOCK_BYTES as u64;

/// A run's segments end to end, with holes where nothing has been fetched. The file has no name, so the system frees it
/// however the process ends.
pub struct DiskCache {
    file: File,
    /// For each segment, where it begins in the file, its size, and which of its parts are there.
    segments: Vec<(u64, u64, Mutex<RoaringBitmap>)>,
}

impl DiskCache {
    pub fn new(blocks: &[u32]) -> io::Result<Self> {
        let mut end = 0;
        let segments = blocks.iter().map(|blocks| {
            let size = u64::from(*blocks) * BLOCK_BYTES as u64;
            end += size;
            (end - size, size, Mutex::default())
        });
        Ok(Self { segments: segments.collect(), file: tempfile::tempfile()? })
    }

    /// Fetches the parts that hold some blocks of the segment at `path`, unless they are here.
    pub fn fetch(
        &self,
        store: &Store,
        path: &str,
        segment: usize,
        blocks: impl Iterator<Item = u32>,
    ) -> io::Result<()> {
        let (start, size, present) = &self.segments[segment];
        let mut present = present.lock().unwrap_or_else(PoisonError::into_inner);
        let missing = blocks.map(|block| block / PART_BLOCKS).filter(|part| !present.contains(*part));
        let missing: Vec<_> = missing.collect::<RoaringBitmap>().into_iter().collect();
        let range = |part: &u32| u64::from(*part) * PART_BYTES..(u64::from(*part + 1) * PART_BYTES).min(*size);
        // A few at a time, because the store also fetches what lies between ranges that are close.
        for parts in missing.chunks(64) {
            let ranges: Vec<Range<u64>> = parts.iter().map(range).collect();
            let fetched = store.block(store.get_ranges(path, &ranges)).map_err(io::Error::other)?;
            for (range, bytes) in ranges.iter().zip(fetched.ok_or(io::ErrorKind::NotFound)?) {
                write_at(&self.file, &bytes, start + range.start)?;
            }
            present.extend(parts);
        }
        Ok(())
    }

    /// Reads bytes of a segment that have been fetched.
    pub fn read(&self, segment: usize, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        read_at(&self.file, bytes, self.segments[segment].0 + offset)
    }
}
