//! Writes a run, and builds one from the keys of data files.

use std::collections::HashMap;

use arrow::datatypes::DataType;
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::row::fingerprint::Fingerprint;
use differential_deltalake_engine::message::{IndexRun, LiveFile, RunFile, Scan};

use super::IndexFolder;
use super::segment::{self, Entry, SegmentEncoder, sort_key};
use crate::data_files::index_scan::IndexScanner;

/// Entries are first divided into this many ranges, each of which is then sorted within the CPU's cache.
const RANGES: usize = 1 << 11;

/// The most times that a build reads its files.
const MAX_READS: u64 = 8;

/// Stores a run segment by segment. If it is dropped before it is finished, it deletes what it has stored.
pub(super) struct RunWriter<'a> {
    folder: IndexFolder<'a>,
    pub run: IndexRun,
    encoder: SegmentEncoder,
    stored: Vec<String>,
}

impl<'a> RunWriter<'a> {
    /// Begins a run for the live rows of `files`.
    pub fn new(folder: IndexFolder<'a>, files: impl IntoIterator<Item = LiveFile>) -> Self {
        let (mut run, mut next) = (IndexRun { id: uuid::Uuid::new_v4().as_u64_pair().1, ..IndexRun::default() }, 0);
        for live in files {
            run.entries += live.live_rows();
            next += live.file.rows;
            run.files.push(RunFile { first: next - live.file.rows, file: live.file, omitted: live.dead });
        }
        let sequence_bytes = match folder.layout.sequence.map(|at| folder.layout.table.field(at).data_type()) {
            None => 0,
            Some(DataType::Decimal128(..)) => 16,
            Some(_) => 8,
        };
        let encoder = SegmentEncoder::new(run.id, segment::shape_for(run.entries, sequence_bytes));
        Self { folder, run, encoder, stored: Vec::new() }
    }

    /// Entries must come in order.
    #[inline]
    pub fn push(&mut self, entry: Entry) -> Result<()> {
        self.encoder.push(entry);
        if self.encoder.finished.is_empty() { Ok(()) } else { self.store_finished() }
    }

    fn store_finished(&mut self) -> Result<()> {
        for (segment, bytes) in std::mem::take(&mut self.encoder.finished) {
            let path = self.folder.segment_path(self.run.id, segment);
            self.stored.push(path.clone());
            self.folder.store.put_fresh_now(&path, bytes.into())?;
        }
        Ok(())
    }

    pub fn finish(mut self, seed: u64) -> Result<IndexRun> {
        let entries = self.encoder.finish();
        if entries != self.run.entries {
            bail!(Table, "a run of the index would have {entries} rows, and its files have {}", self.run.entries);
        }
        self.store_finished()?;
        self.run.shape = self.encoder.shape.clone();
        self.folder.store_manifest(&self.run, seed)?;
        self.stored.clear();
        Ok(std::mem::take(&mut self.run))
    }
}

impl Drop for RunWriter<'_> {
    fn drop(&mut self) {
        // The next start deletes what is left.
        self.folder.delete_files(std::mem::take(&mut self.stored)).unwrap_or_default();
    }
}

impl IndexFolder<'_> {
    /// Stores a run for the live rows of `files`. If those are far more than `rows_at_once`, it reads their keys several
    /// times, and keeps a range of fingerprints each time. An error of `go_on` stops it.
    pub fn build(
        &self,
        files: &[LiveFile],
        rows_at_once: u64,
        seed: u64,
        go_on: &dyn Fn() -> Result<()>,
    ) -> Result<IndexRun> {
        let scanner = IndexScanner { store: self.store, layout: self.layout, seed };
        let mut writer = RunWriter::new(*self, files.iter().cloned());
        let firsts: HashMap<_, _> = writer.run.files.iter().map(|own| (Some(own.file.id), own.first)).collect();
        let reads = (writer.run.entries / rows_at_once).clamp(1, MAX_READS) as usize;
        let range_of = |key| (((sort_key(key) >> 64) * (reads * RANGES) as u128) >> 64) as usize;
        let expected = (writer.run.entries / reads as u64).min(2 * rows_at_once) as usize;
        // The allocator gives two large buffers back to the system, whereas it would keep a small one for each range.
        let (mut unsorted, mut sorted) = (Vec::<ShortEntry>::with_capacity(expected + expected / 8), Vec::new());
        for read in 0..reads {
            let mut sequenced = Vec::new();
            let missing = scanner.scan(Scan { files: files.into(), ..Scan::default() }, &mut |found| {
                let first = firsts[&found.file];
                let rows = found.keys.iter().zip(&found.positions).enumerate();
                for (row, (key, position)) in rows.filter(|(_, (key, _))| range_of(**key) / RANGES == read) {
                    let number = first + u64::from(*position);
                    if let Some(sequence) = found.sequences.get(row) {
                        unsorted.push((*key, sequenced.len() as u64));
                        sequenced.push((number, *sequence));
                    } else {
                        unsorted.push((*key, number));
                    }
                }
                go_on()
            })?;
            if let Some((_, error)) = missing.into_iter().next() {
                return Err(error);
            }
            sort_into(&unsorted, &mut sorted, |key| range_of(key) % RANGES);
            unsorted.clear();
            for &(key, nth) in &sorted {
                let (number, sequence) = sequenced.get(nth as usize).copied().unwrap_or((nth, 0));
                writer.push(Entry { key: sort_key(key), number, sequence })?;
            }
        }
        writer.finish(seed)
    }
}

/// A key, and its row's number or else an index into a list of numbers and sequences.
type ShortEntry = (Fingerprint, u64);

/// Replaces `sorted` by `entries` in the order of their keys. `range_of` must keep that order.
fn sort_into(entries: &[ShortEntry], sorted: &mut Vec<ShortEntry>, range_of: impl Fn(Fingerprint) -> usize) {
    let mut ends = [0; RANGES];
    for (key, _) in entries {
        ends[range_of(*key)] += 1;
    }
    let mut total = 0;
    let starts = ends.map(|count| {
        total += count;
        total - count
    });
    sorted.resize(total, ShortEntry::default());
    ends = starts;
    for entry in entries {
        let end = &mut ends[range_of(entry.0)];
        sorted[*end] = *entry;
        *end += 1;
    }
    for (start, end) in starts.into_iter().zip(ends) {
        sorted[start..end].sort_unstable_by_key(|(key, _)| sort_key(*key));
    }
}
