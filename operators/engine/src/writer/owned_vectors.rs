//! A worker's copies of the deletion vectors that it stores for the committer.

use std::collections::HashMap;
use std::sync::Arc;

use roaring::RoaringBitmap;

use crate::message::{FileId, VectorChanges};

#[derive(Default)]
pub struct OwnedVectors(HashMap<FileId, Arc<RoaringBitmap>>);

impl OwnedVectors {
    /// Returns the whole vectors to store.
    pub fn apply(&mut self, VectorChanges { flipped, forgotten }: VectorChanges) -> Vec<(FileId, Arc<RoaringBitmap>)> {
        for id in forgotten {
            self.0.remove(&id);
        }
        let vectors = flipped.into_iter().map(|(id, flipped)| {
            let vector = self.0.entry(id).or_default();
            *Arc::make_mut(vector) ^= flipped;
            (id, vector.clone())
        });
        vectors.collect()
    }
}
