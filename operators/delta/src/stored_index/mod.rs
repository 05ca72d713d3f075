//! The stored index: immutable runs that map fingerprints to the positions of rows in data files.
//!
//! A run is a [`manifest`], which names the data files, and [`segment`]s of sorted entries. It is only a cache. No
//! commit names it, and one that is missing, damaged or made for other columns is ignored, and built again.

mod build;
mod disk_cache;
mod lookup;
mod manifest;
mod merge;
mod segment;
mod sort;

use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_engine::message::{IndexRun, RunId};
use futures::{StreamExt, TryStreamExt};
pub use lookup::RunReader;
pub(crate) use manifest::covered_paths;

use crate::store::{PARALLEL, Store};
use crate::stream::side_files;

/// The folder of a stream's runs, inside that of its side files.
pub const FOLDER: &str = "index";

/// One stream's runs in a store.
#[derive(Clone, Copy)]
pub struct IndexFolder<'a> {
    pub store: &'a Store,
    pub layout: &'a Layout,
    pub table_id: &'a str,
}

impl IndexFolder<'_> {
    fn path(&self) -> String {
        format!("{}/{FOLDER}", side_files::folder(&self.layout.options.app_id))
    }

    fn manifest_path(&self, run: RunId) -> String {
        format!("{}/{run:016x}.run", self.path())
    }

    fn segment_path(&self, run: RunId, segment: usize) -> String {
        format!("{}/{run:016x}-{segment}.segment", self.path())
    }

    /// A run's files. The manifest comes first.
    fn paths(&self, run: &IndexRun) -> Vec<String> {
        let segments = (0..run.shape.segments.len()).map(|segment| self.segment_path(run.id, segment));
        [self.manifest_path(run.id)].into_iter().chain(segments).collect()
    }

    pub fn delete(&self, runs: &[IndexRun]) -> Result<()> {
        self.delete_files(runs.iter().flat_map(|run| self.paths(run)).collect())
    }

    /// Keeps the next start from trusting runs that cannot be read, since the sink may end before it has replaced them.
    pub fn disown(&self, runs: &[RunId]) {
        self.delete_files(runs.iter().map(|run| self.manifest_path(*run)).collect()).unwrap_or_default();
    }

    fn delete_files(&self, paths: Vec<String>) -> Result<()> {
        let deletes = futures::stream::iter(&paths).map(|path| self.store.delete(path));
        self.store.block(deletes.buffer_unordered(PARALLEL).try_collect())
    }
}
