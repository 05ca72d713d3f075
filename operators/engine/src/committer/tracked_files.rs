//! The live files that the committer keeps track of, by group.

use std::collections::{BTreeMap, BTreeSet};

use crate::message::{DataFile, FileGroup, FileId, LiveFile, RunId};

#[derive(Default)]
pub struct TrackedFiles {
    files: BTreeMap<FileId, LiveFile>,
    groups: BTreeMap<FileGroup, BTreeSet<FileId>>,
    /// The files that have a deletion vector.
    pub with_vectors: BTreeSet<FileId>,
    /// The groups that have changed since the compactor last emptied this set.
    pub touched: BTreeSet<FileGroup>,
    /// The run of the stored index that covers a file, and the reverse.
    run_of: BTreeMap<FileId, RunId>,
    covered: BTreeSet<(RunId, FileId)>,
    /// The live rows of the files that no run covers. The writers index them in memory.
    pub uncovered_rows: u64,
    /// The covered files that have left since the writers were last told.
    pub removed_covered: Vec<FileId>,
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
        let old = self.files.remove(&live.file.id);
        if let Some(old) = old.as_ref().filter(|old| old.file.group != live.file.group) {
            self.leave_group(&old.file);
        }
        if self.run_of(live.file.id).is_none() {
            self.uncovered_rows = self.uncovered_rows + live.live_rows() - old.map_or(0, |old| old.live_rows());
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
        let Some(live) = self.files.remove(&id) else { return };
        self.with_vectors.remove(&id);
        self.leave_group(&live.file);
        if self.uncover(id) {
            self.removed_covered.push(id);
        } else {
            self.uncovered_rows -= live.live_rows();
        }
    }

    fn leave_group(&mut self, file: &DataFile) {
        if self.groups.get_mut(&file.group).is_some_and(|ids| ids.remove(&file.id) && ids.is_empty()) {
            self.groups.remove(&file.group);
        }
    }

    pub fn run_of(&self, id: FileId) -> Option<RunId> {
        self.run_of.get(&id).copied()
    }

    pub fn covered_by(&self, run: RunId) -> impl Iterator<Item = &LiveFile> {
        let of_run = self.covered.range((run, FileId::Found(0))..).take_while(move |(own, _)| *own == run);
        of_run.map(|(_, id)| &self.files[id])
    }

    /// Records that a run covers a file from now on, if that file is live.
    pub fn cover(&mut self, id: FileId, run: RunId) {
        let Some(rows) = self.get(id).map(LiveFile::live_rows) else { return };
        if !self.uncover(id) {
            self.uncovered_rows -= rows;
        }
        self.run_of.insert(id, run);
        self.covered.insert((run, id));
    }

    /// Returns whether the file was covered.
    fn uncover(&mut self, id: FileId) -> bool {
        self.run_of.remove(&id).is_some_and(|run| self.covered.remove(&(run, id)))
    }
}
