//! What a writer knows of the stored index: its runs, the files that they cover, and which entries no longer count.

use std::collections::BTreeMap;
use std::sync::Arc;

use hashbrown::HashMap;
use roaring::RoaringBitmap;

use crate::message::{FileId, IndexRun, IndexUpdate};

/// Every live row of the writer is *stored* here, or is in its index in memory, or both.
#[derive(Default)]
pub struct CoveredFiles {
    /// Each has only the files that it covers now.
    runs: Vec<Arc<IndexRun>>,
    /// For each covered file, the positions that are not stored. Their rows are dead, have moved, or are only in memory.
    excluded: HashMap<FileId, RoaringBitmap>,
}

impl CoveredFiles {
    pub fn is_empty(&self) -> bool {
        self.excluded.is_empty()
    }

    pub fn runs(&self) -> &[Arc<IndexRun>] {
        &self.runs
    }

    /// The positions of a file that are not stored, or `None` if no run covers it.
    pub fn excluded(&self, file: FileId) -> Option<&RoaringBitmap> {
        self.excluded.get(&file)
    }

    pub fn is_stored(&self, (file, position): (FileId, u32)) -> bool {
        self.excluded(file).is_some_and(|excluded| !excluded.contains(position))
    }

    /// Stops a row from being stored, and returns whether it was.
    #[inline]
    pub fn exclude(&mut self, (file, position): (FileId, u32)) -> bool {
        !self.is_empty() && self.excluded.get_mut(&file).is_some_and(|excluded| excluded.insert(position))
    }

    pub fn exclude_all(&mut self, file: FileId, positions: &RoaringBitmap) {
        if let Some(excluded) = self.excluded.get_mut(&file) {
            *excluded |= positions;
        }
    }

    pub fn update(&mut self, IndexUpdate { added, removed, .. }: IndexUpdate) {
        // For each file that changes, its new run.
        let mut moved: BTreeMap<_, _> = removed.iter().map(|file| (*file, None)).collect();
        for file in &removed {
            self.excluded.remove(file);
        }
        for mut run in added {
            for own in &mut run.files {
                moved.insert(own.file.id, Some(run.id));
                *self.excluded.entry(own.file.id).or_default() |= &*std::mem::take(&mut own.omitted);
            }
            self.runs.push(Arc::new(run));
        }
        for run in &mut self.runs {
            let run = Arc::make_mut(run);
            run.files.retain(|own| moved.get(&own.file.id).is_none_or(|to| *to == Some(run.id)));
        }
        self.runs.retain(|run| !run.files.is_empty());
    }
}
