//! Looks a batch of keys up in runs. A run that cannot be read is replaced by a scan of its data files.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::row::fingerprint::Fingerprint;
use differential_deltalake_engine::message::{
    FoundRow, IndexRun, LiveFile, Lookup, LookupResult, RunId, Scan, match_live_files,
};
use futures::{StreamExt, TryStreamExt};

use super::IndexFolder;
use super::disk_cache::DiskCache;
use super::segment::{self, BLOCK_BYTES, Block, BlockAddress, Blocks, sort_key};
use crate::data_files::index_scan::IndexScanner;
use crate::log_context::log;
use crate::positioned::read_at;
use crate::store::{PARALLEL, Store};

/// A read takes at most this many blocks.
const MAX_READ_BLOCKS: u32 = 256;

/// One read covers the homes of two keys if fewer blocks than this lie between them.
const MAX_GAP_BLOCKS: u32 = 6;

/// One worker's lookups.
#[derive(Default)]
pub struct RunReader {
    /// Only for an object store.
    caches: HashMap<RunId, Arc<DiskCache>>,
}

/// The search of one segment for the keys that lie in it.
struct SegmentSearch {
    store: Store,
    path: String,
    run: Arc<IndexRun>,
    segment: usize,
    cache: Option<Arc<DiskCache>>,
    /// In order.
    keys: Vec<Fingerprint>,
    /// The home block of each key.
    homes: Vec<u32>,
}

/// Reads a segment's blocks, and keeps those of the last read.
struct SegmentBlocks<'a> {
    search: &'a SegmentSearch,
    /// The segment itself, if it is a local file.
    file: Option<File>,
    bytes: Vec<u8>,
    held: Range<u32>,
    /// The homes of the keys that are still to be searched for.
    homes: &'a [u32],
}

impl Blocks for SegmentBlocks<'_> {
    type Error = io::Error;

    fn count(&self) -> u32 {
        self.search.run.shape.segments[self.search.segment]
    }

    fn get(&mut self, block: u32) -> io::Result<Block<'_>> {
        let SegmentSearch { store, path, run, segment, cache, .. } = self.search;
        if !self.held.contains(&block) {
            // The block after a home holds what overflowed from it.
            let mut end = block + 2;
            for home in self.homes.iter().take_while(|home| **home < block + MAX_READ_BLOCKS) {
                if *home > end + MAX_GAP_BLOCKS {
                    break;
                }
                end = end.max(home + 2);
            }
            self.held = block..end.min(self.count());
            self.bytes.resize(self.held.len() * BLOCK_BYTES, 0);
            let offset = u64::from(block) * BLOCK_BYTES as u64;
            if let Some(file) = &self.file {
                read_at(file, &mut self.bytes, offset)?;
            } else if let Some(cache) = cache {
                cache.fetch(store, path, *segment, self.held.clone())?;
                cache.read(*segment, &mut self.bytes, offset)?;
            }
        }
        let bytes = &self.bytes[(block - self.held.start) as usize * BLOCK_BYTES..][..BLOCK_BYTES];
        let block = Block::read(bytes, BlockAddress { run: run.id, segment: *segment, block }, &run.shape);
        block.ok_or_else(|| io::Error::other("a block does not match its checksum"))
    }
}

impl SegmentSearch {
    fn run(&self) -> io::Result<Vec<FoundRow>> {
        let Self { store, path, run, segment, cache, keys, homes } = self;
        if let Some(cache) = cache {
            cache.fetch(store, path, *segment, homes.iter().copied())?;
        }
        let file = store.local_path(path).map(File::open).transpose()?;
        let mut blocks = SegmentBlocks { search: self, file, bytes: Vec::new(), held: 0..0, homes: &[] };
        let mut rows = Vec::new();
        for (nth, &key) in keys.iter().enumerate() {
            blocks.homes = &homes[nth + 1..];
            segment::search(&mut blocks, homes[nth], sort_key(key), &mut |entry| {
                let found = |(nth, position): (usize, u32)| FoundRow {
                    key,
                    file: run.files[nth].file.id,
                    position,
                    sequence: entry.sequence,
                };
                rows.extend(run.locate(entry.number).map(found));
            })?;
        }
        Ok(rows)
    }
}

impl RunReader {
    pub fn look_up(
        &mut self,
        folder: IndexFolder,
        seed: u64,
        Lookup { mut keys, runs }: Lookup,
    ) -> Result<LookupResult> {
        keys.sort_unstable_by_key(|key| sort_key(*key));
        keys.dedup();
        self.caches.retain(|id, _| runs.iter().any(|run| run.id == *id));
        let mut result = LookupResult::default();
        for run in &runs {
            match self.search(folder, run, &keys) {
                Ok(rows) if result.rows.is_empty() => result.rows = rows,
                Ok(rows) => result.rows.extend(rows),
                Err(cause) => {
                    log!(
                        WARN,
                        folder.store.log_context,
                        cause = cause.to_string(),
                        "a run of the index cannot be read"
                    );
                    let files = run.files.iter().map(|own| LiveFile { file: own.file.clone(), dead: Arc::default() });
                    result.rows.extend(scan(folder, seed, files.collect(), &keys)?);
                    result.lost_runs.push(run.id);
                }
            }
        }
        Ok(result)
    }

    /// Searches several segments at once, so that the waits for a disk or a store overlap.
    fn search(&mut self, folder: IndexFolder, run: &Arc<IndexRun>, keys: &[Fingerprint]) -> io::Result<Vec<FoundRow>> {
        let store = folder.store;
        if !store.is_local && !self.caches.contains_key(&run.id) {
            self.caches.insert(run.id, Arc::new(DiskCache::new(&run.shape.segments)?));
        }
        let homes: Vec<_> =
            keys.iter().filter_map(|key| Some((segment::home(&run.shape, sort_key(*key))?, *key))).collect();
        let searches = homes.chunk_by(|((a, _), _), ((b, _), _)| a == b).map(|homes| {
            let ((segment, _), _) = homes[0];
            let (keys, homes) = homes.iter().map(|((_, home), key)| (*key, *home)).unzip();
            let (path, cache) = (folder.segment_path(run.id, segment), self.caches.get(&run.id).cloned());
            let search = SegmentSearch { store: store.clone(), path, run: run.clone(), segment, cache, keys, homes };
            store.runtime.spawn_blocking(move || search.run())
        });
        let found = futures::stream::iter(searches).buffered(PARALLEL).map(|found| found?);
        store.block(found.try_concat())
    }
}

impl IndexFolder<'_> {
    /// The live rows of `keys` in `files`. It reads the keys of only those files that no run covers, and changes
    /// nothing in the store.
    pub fn find(&self, files: &[LiveFile], seed: u64, mut keys: Vec<Fingerprint>) -> Result<Vec<FoundRow>> {
        let mut runs = self.runs(seed)?;
        match_live_files(&mut runs, files.iter());
        runs.retain(|run| !run.files.is_empty());
        let covered: HashSet<_> = runs.iter().flat_map(|run| &run.files).map(|own| own.file.id).collect();
        let uncovered = files.iter().filter(|live| !covered.contains(&live.file.id)).cloned().collect();
        keys.sort_unstable_by_key(|key| sort_key(*key));
        // The runs come first, before a sink merges and deletes them.
        let lookup = Lookup { keys: keys.clone(), runs: runs.into_iter().map(Arc::new).collect() };
        let mut rows = RunReader::default().look_up(*self, seed, lookup)?.rows;
        rows.extend(scan(*self, seed, uncovered, &keys)?);
        let dead: HashMap<_, _> = files.iter().map(|live| (live.file.id, &live.dead)).collect();
        rows.retain(|row| !dead[&row.file].contains(row.position));
        Ok(rows)
    }
}

/// Finds the rows of the sorted `keys` by reading data files.
fn scan(folder: IndexFolder, seed: u64, files: Vec<LiveFile>, keys: &[Fingerprint]) -> Result<Vec<FoundRow>> {
    let (scanner, mut rows) = (IndexScanner { store: folder.store, layout: folder.layout, seed }, Vec::new());
    let missing = scanner.scan(Scan { files, ..Scan::default() }, &mut |found| {
        for (row, (&key, &position)) in found.keys.iter().zip(&found.positions).enumerate() {
            if keys.binary_search_by_key(&sort_key(key), |key| sort_key(*key)).is_ok() {
                let sequence = found.sequences.get(row).copied().unwrap_or_default();
                rows.extend(found.file.map(|file| FoundRow { key, file, position, sequence }));
            }
        }
        Ok(())
    })?;
    match missing.into_iter().next() {
        Some((_, cause)) => {
            Err(error!(Conflict(cause), "a data file is gone whose keys the stored index does not have; start again"))
        }
        None => Ok(rows),
    }
}
