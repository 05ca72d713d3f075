//! The live files that the committer keeps track of, by group.

use std::collections::{BTreeMap, BTreeSet};

use crate::message::{FileGroup, FileId, LiveFile};

#[derive(Default)]
pub struct TrackedFiles {
    files: BTreeMap<FileId, LiveFile>,
    groups: BTreeMap<FileGroup, BTreeSet<FileId>>,
    /// The files that have a deletion vector.
    pub with_vectors: BTreeSet<FileId>,
    /// The groups that have changed since the compactor last emptied this set.
    pub touched: BTreeSet<FileGroup>,
}

impl TrackedFiles {
    pub fn get(&self, id: FileId) -> Option<&LiveFile> {
        self.files.get(&id)
    }

    pub fn all(&self) -> impl Iterator<Item = &LiveFile> {
        self.files.values()
    }

    pub fn of_group(&self, group: &FileGroup) -> impl Iterator<Item = &LiveFile> + use<'_> {
        self.groups.get(group).into_iter().flatten().map(|id| &self.files[id])
    }

    /// The files of a partition, in all of its buckets.
    pub fn of_partition<'a>(&'a self, partition: &'a [Option<String>]) -> impl Iterator<Item = &'a LiveFile> {
        let groups = self.groups.range(FileGroup { partition: partition.to_vec(), ..FileGroup::default() }..);
        groups.take_while(move |(group, _)| group.partition == partition).flat_map(|(group, _)| self.of_group(group))
    }

    /// Adds a file, or replaces the one with its id.
    pub fn insert(&mut self, mut live: LiveFile) {
        live.file.stats = None;
        if self.get(live.file.id).is_some_and(|old| old.file.group != live.file.group) {
            self.remove(live.file.id);
        }
        if live.dead.is_empty() {
            self.with_vectors.remove(&live.file.id);
        } else {
            self.with_vectors.insert(live.file.id);
        }
        self.touched.insert(live.file.group.clone());
        self.groups.entry(live.file.group.clone()).or_default().insert(live.file.id);
        self.files.insert(live.file.id, live);
    }

    pub fn remove(&mut self, id: FileId) {
        let Some(LiveFile { file, .. }) = self.files.remove(&id) else { return };
        self.with_vectors.remove(&id);
        if self.groups.get_mut(&file.group).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
            self.groups.remove(&file.group);
        }
    }
}
