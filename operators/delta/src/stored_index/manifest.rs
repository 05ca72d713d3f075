//! A run's manifest, which says what its fingerprints were made from and which data files it covers.
//!
//! It is stored after the segments, so a run without one is incomplete.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use differential_deltalake_core::error::Result;
use differential_deltalake_engine::message::{DataFile, FileGroup, FileId, IndexRun, RunFile, RunId, RunShape};
use futures::{StreamExt, TryStreamExt};
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::IndexFolder;
use super::segment::{self, BLOCK_BYTES};
use crate::checksum;
use crate::log::actions::FORMAT;
use crate::log_context::log;
use crate::store::{ListedFile, PARALLEL};

#[derive(Serialize, Deserialize)]
struct Manifest {
    format: u32,
    crc32: String,
    id: RunId,
    table_id: String,
    seed: u64,
    /// What decides a row's fingerprint and its sequence.
    columns: Vec<String>,
    entries: u64,
    #[serde(flatten)]
    shape: RunShape,
    files: Vec<ManifestFile>,
}

#[derive(Serialize, Deserialize)]
struct ManifestFile {
    path: String,
    size: u64,
    rows: u64,
    /// Its partition values are part of its rows, but not of its bytes.
    #[serde(flatten)]
    group: FileGroup,
    /// A Roaring bitmap, in Z85.
    omitted: String,
}

/// The paths of the data files that a run's manifest names. `None` if it cannot be read.
pub fn covered_paths(manifest: &[u8]) -> Option<Vec<String>> {
    Some(serde_json::from_slice::<Manifest>(manifest).ok()?.files.into_iter().map(|file| file.path).collect())
}

impl IndexFolder<'_> {
    /// Stores the manifest of a run whose segments are stored. Its files must be numbered without gaps.
    pub(super) fn store_manifest(&self, run: &IndexRun, seed: u64) -> Result<()> {
        let file = |RunFile { file, omitted, .. }: &RunFile| {
            let mut bytes = Vec::new();
            omitted.serialize_into(&mut bytes).expect("a vector takes any bytes");
            ManifestFile {
                path: file.path.clone(),
                size: file.size,
                rows: file.rows,
                group: file.group.clone(),
                omitted: z85::encode(bytes),
            }
        };
        let manifest = Manifest {
            format: FORMAT,
            crc32: checksum::BLANK.into(),
            id: run.id,
            table_id: self.table_id.into(),
            seed,
            columns: self.layout.index_columns(),
            entries: run.entries,
            shape: run.shape.clone(),
            files: run.files.iter().map(file).collect(),
        };
        let bytes = checksum::seal_json(serde_json::to_vec(&manifest).expect("a manifest has string keys"));
        self.store.block(self.store.put_whole(&self.manifest_path(run.id), bytes))
    }

    /// A run, if the manifest is intact and suits the table and the seed.
    fn decode(&self, bytes: &[u8], wanted_seed: u64) -> Option<IndexRun> {
        let manifest: Manifest = serde_json::from_slice(bytes).ok().filter(|_| checksum::is_intact_json(bytes))?;
        let Manifest { format, id, table_id, seed, columns, entries, shape, files, .. } = manifest;
        if (format, &*table_id, seed, columns) != (FORMAT, self.table_id, wanted_seed, self.layout.index_columns())
            || !segment::is_valid(&shape)
        {
            return None;
        }
        let mut next = 0u64;
        let files = files.into_iter().map(|ManifestFile { path, size, rows, group, omitted }| {
            let omitted = Arc::new(RoaringBitmap::deserialize_from(&z85::decode(omitted).ok()?[..]).ok()?);
            next = next.checked_add(rows)?;
            let file = DataFile::new(FileId::Found(0), path, size, rows, group);
            Some(RunFile { file, first: next - rows, omitted })
        });
        Some(IndexRun { id, entries, shape, files: files.collect::<Option<_>>()? })
    }

    /// The runs that a sink can use, whose fingerprints have `seed`.
    pub fn runs(&self, seed: u64) -> Result<Vec<IndexRun>> {
        self.runs_among(&self.store.block(self.store.list_files(&self.path()))?, seed)
    }

    fn runs_among(&self, listed: &[ListedFile], seed: u64) -> Result<Vec<IndexRun>> {
        let store = self.store;
        let sizes: HashMap<_, _> = listed.iter().map(|file| (&file.path, file.size)).collect();
        let manifests = listed.iter().filter(|file| file.path.ends_with(".run"));
        let manifests = futures::stream::iter(manifests).map(|file| store.get(&file.path)).buffered(PARALLEL);
        let manifests: Vec<_> = store.block(manifests.try_collect())?;
        let is_whole = |run: &IndexRun| {
            let size = |segment| sizes.get(&self.segment_path(run.id, segment)).copied();
            run.shape
                .segments
                .iter()
                .enumerate()
                .all(|(nth, blocks)| size(nth) == Some(u64::from(*blocks) * BLOCK_BYTES as u64))
        };
        let mut ids = HashSet::new();
        let runs = manifests.iter().flatten().filter_map(|bytes| self.decode(bytes, seed));
        Ok(runs.filter(|run| is_whole(run) && ids.insert(run.id)).collect())
    }

    /// As [`Self::runs`], and deletes every other file in the folder. Call it after the claim, which fences any sink that
    /// still uses those.
    pub fn open(&self, seed: u64) -> Result<Vec<IndexRun>> {
        let store = self.store;
        let listed = store.block(store.list_files(&self.path()))?;
        let runs = self.runs_among(&listed, seed)?;
        let used: HashSet<_> = runs.iter().flat_map(|run| self.paths(run)).collect();
        let unused = listed.into_iter().map(|file| file.path).filter(|path| !used.contains(path) && store.holds(path));
        let unused: Vec<_> = unused.collect();
        if let Some(run) = unused.iter().find(|path| path.ends_with(".run")) {
            log!(
                WARN,
                store.log_context,
                run,
                "a run of the stored index is damaged or no longer suits, and is built again"
            );
        }
        // A sink may lack the permission to delete, and what is left only takes room.
        self.delete_files(unused).unwrap_or_default();
        Ok(runs)
    }
}
