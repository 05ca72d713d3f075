//! What the committer knows of the table, as of the last version that it read or wrote.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use differential_deltalake_core::options::SinkConfig;
use differential_deltalake_core::row::identity_columns::HighWaterMarks;
use differential_deltalake_core::row::layout::Layout;
use roaring::RoaringBitmap;

use super::Claimed;
use super::tracked_files::TrackedFiles;
use crate::log_requests::{DeleteStrategy, Proposal};
use crate::message::{Changeset, DataFile, FileId, LiveFile, RowIdCounter};

pub struct KnownTable {
    /// The last version read or written.
    pub version: u64,
    /// The last version that this run wrote.
    pub own_version: u64,
    /// `None` until the table has the run's schema.
    pub layout: Option<Arc<Layout>>,
    pub deleting: DeleteStrategy,
    pub row_ids: Option<RowIdCounter>,
    pub high_water_marks: HighWaterMarks,
    pub live: TrackedFiles,
    /// Data files that are stored, and that no commit names yet.
    pub uncommitted: HashMap<FileId, DataFile>,
}

impl KnownTable {
    pub fn new(claimed: &Claimed, layout: Arc<Layout>) -> Self {
        let mut live = TrackedFiles::default();
        for file in &claimed.files {
            live.insert(file.clone());
        }
        Self {
            version: claimed.version,
            own_version: claimed.version,
            layout: (!claimed.evolved).then_some(layout),
            deleting: claimed.deleting,
            row_ids: claimed.row_ids,
            high_water_marks: claimed.high_water_marks.clone(),
            live,
            uncommitted: HashMap::new(),
        }
    }

    /// The data files that a changeset adds, or `None` until all of them are stored.
    pub fn stored_files(&self, changeset: &Changeset) -> Option<Vec<&DataFile>> {
        changeset.added.iter().map(|planned| self.uncommitted.get(&planned.id)).collect()
    }

    /// Applies one of this run's own commits, with the deletion vectors that were staged for it.
    pub fn apply(&mut self, proposal: &Proposal, vectors: BTreeMap<FileId, Arc<RoaringBitmap>>, options: &SinkConfig) {
        for id in &proposal.removed {
            self.live.remove(*id);
        }
        for file in &proposal.added {
            self.uncommitted.remove(&file.id);
            if options.tracks(file.size) {
                self.live.insert(LiveFile { file: file.clone(), dead: Arc::default() });
            }
        }
        for (id, dead) in vectors {
            if let Some(file) = self.live.get(id).map(|live| live.file.clone()) {
                self.live.insert(LiveFile { file, dead });
            }
        }
        self.row_ids = proposal.row_ids;
        self.high_water_marks.extend(proposal.high_water_marks.clone());
        (self.version, self.own_version) = (proposal.version, proposal.version);
    }
}
