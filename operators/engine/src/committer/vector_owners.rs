//! Spreads the storing of large deletion vectors over the workers.
//!
//! A file has one vector, so each file gets an owning worker. That worker keeps a copy of the vector, and is sent only
//! the positions that differ from it.

use std::collections::BTreeMap;
use std::sync::Arc;

use roaring::RoaringBitmap;

use super::tracked_files::TrackedFiles;
use crate::message::{FileId, VectorChanges};

/// A worker's share of a commit's vectors is at least this many bytes. Less is not worth a file and a message.
const MIN_SHARE_BYTES: usize = 64 << 10;

pub struct VectorOwners {
    pub(crate) min_share_bytes: usize,
    /// Each file's owner, and the vector that the owner has.
    owned: BTreeMap<FileId, (usize, Arc<RoaringBitmap>)>,
    workers: usize,
}

impl VectorOwners {
    pub fn new(workers: usize) -> Self {
        Self { min_share_bytes: MIN_SHARE_BYTES, owned: BTreeMap::new(), workers }
    }

    /// What each worker must be sent to store its share of a commit's `vectors`. `None` if they are too small to share.
    pub fn share(
        &mut self,
        vectors: &BTreeMap<FileId, Arc<RoaringBitmap>>,
        live: &TrackedFiles,
    ) -> Option<Vec<VectorChanges>> {
        let bytes: usize = vectors.values().map(|vector| vector.serialized_size()).sum();
        if self.workers == 1 || vectors.len() < 2 || bytes / self.workers < self.min_share_bytes {
            return None;
        }
        let (mut shares, mut loads) = (vec![VectorChanges::default(); self.workers], vec![0; self.workers]);
        for (id, (owner, _)) in self.owned.extract_if(.., |id, _| live.get(*id).is_none() && !vectors.contains_key(id))
        {
            shares[owner].forgotten.push(id);
        }
        // A vector grows with its file's rows.
        let rows = |id: &FileId| live.get(*id).map_or(0, |live| live.file.rows);
        for (id, (owner, _)) in &self.owned {
            loads[*owner] += rows(id);
        }
        for (id, vector) in vectors {
            let (owner, held) = self.owned.entry(*id).or_insert_with(|| {
                // Worker 0 has the commit to write, so it comes last among equals.
                let owner = (0..self.workers).rev().min_by_key(|worker| loads[*worker]).expect("there is a worker");
                loads[owner] += rows(id).max(1);
                (owner, Arc::default())
            });
            shares[*owner].flipped.insert(*id, &**held ^ &**vector);
            *held = vector.clone();
        }
        Some(shares)
    }
}
