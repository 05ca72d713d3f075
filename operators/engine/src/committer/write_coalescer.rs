//! The committer's half of `optimize_write`: which file fragments make up one file, and which worker writes it.
//!
//! Rows are routed by key, so every worker has some rows of every partition. Each worker holds those back as a
//! fragment. The fragments of a group are concatenated, so a worker learns its rows' positions from one offset.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use super::interval::Interval;
use crate::message::{CoalesceRequest, Coalescing, FileGroup, FileId, FragmentSize, PlannedDataFile};

pub struct WriteCoalescer {
    target: u64,
    /// The most memory that the requests in flight may take on one worker.
    memory_budget: usize,
    files: u64,
    /// For each worker, the memory of its requests in flight, and the requests that wait, each with its memory.
    workers: Vec<(usize, VecDeque<(CoalesceRequest, usize)>)>,
    /// For each file that is being written, its worker and its memory.
    in_flight: HashMap<FileId, (usize, usize)>,
}

/// The worker that holds a fragment.
pub fn holder(fragment: FileId) -> usize {
    if let FileId::Written { worker, .. } = fragment { worker as usize } else { 0 }
}

impl WriteCoalescer {
    pub fn new(target: u64, memory_budget: usize, workers: usize) -> Self {
        Self { target, memory_budget, files: 0, workers: vec![Default::default(); workers], in_flight: HashMap::new() }
    }

    /// Replaces the fragments in one barrier's intervals by files, and returns the messages for their holders.
    pub fn plan(&mut self, intervals: &mut [Interval], unneeded: Vec<PlannedDataFile>) -> Vec<(usize, Coalescing)> {
        let mut placed: BTreeMap<_, _> =
            unneeded.iter().filter(|planned| planned.fragment.is_some()).map(|planned| (planned.id, None)).collect();
        for Interval { changeset, .. } in intervals {
            let mut groups = BTreeMap::<FileGroup, Vec<_>>::new();
            for planned in std::mem::take(&mut changeset.added) {
                match planned.fragment {
                    Some(size) => groups.entry(planned.group).or_default().push((planned.id, planned.rows, size)),
                    None => changeset.added.push(planned),
                }
            }
            for (group, mut fragments) in groups {
                fragments.sort_by_key(|(id, ..)| *id);
                let mut rest = &fragments[..];
                while !rest.is_empty() {
                    let coalesced = rest.split_off(..self.count_fitting(rest)).unwrap_or_default();
                    changeset.added.push(self.request(group.clone(), coalesced, &mut placed));
                }
            }
            // With a changeset for each epoch, a later one may delete rows in an earlier one's fragments.
            let coalesced = |id: &FileId| placed.get(id).copied().flatten();
            for (fragment, dead) in changeset.dead.extract_if(.., |id, _| coalesced(id).is_some()).collect::<Vec<_>>() {
                let (file, offset) = coalesced(&fragment).unwrap_or((fragment, 0));
                changeset.dead.entry(file).or_default().extend(dead.iter().map(|at| at + offset));
            }
        }
        by_worker(placed.into_iter().map(|placed| (holder(placed.0), placed)), Coalescing::Placed)
    }

    /// How many of the leading fragments fit in one file.
    fn count_fitting(&self, fragments: &[(FileId, u32, FragmentSize)]) -> usize {
        let (mut rows, mut in_memory, mut stored) = (0, 0, 0);
        let fits = |(_, count, size): &&(FileId, u32, FragmentSize)| {
            (rows, in_memory, stored) = (rows + u64::from(*count), in_memory + size.in_memory, stored + size.stored);
            rows <= i32::MAX as u64 && in_memory <= self.memory_budget && stored <= self.target
        };
        fragments.iter().take_while(fits).count().max(1)
    }

    fn request(
        &mut self,
        group: FileGroup,
        fragments: &[(FileId, u32, FragmentSize)],
        placed: &mut BTreeMap<FileId, Option<(FileId, u32)>>,
    ) -> PlannedDataFile {
        self.files += 1;
        let (file, mut rows) = (FileId::Coalesced(self.files), 0);
        for (fragment, count, _) in fragments {
            placed.insert(*fragment, Some((file, rows)));
            rows += count;
        }
        let writer =
            fragments.iter().max_by_key(|(.., size)| size.in_memory).map_or(0, |(fragment, ..)| holder(*fragment));
        let request = CoalesceRequest {
            file,
            group: group.clone(),
            writer,
            fragments: fragments.iter().map(|(fragment, ..)| *fragment).collect(),
        };
        self.workers[writer].1.push_back((request, fragments.iter().map(|(.., size)| size.in_memory).sum()));
        PlannedDataFile { id: file, group, rows, fragment: None }
    }

    /// Whether every requested file is stored.
    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty() && self.workers.iter().all(|(_, waiting)| waiting.is_empty())
    }

    pub fn on_written(&mut self, file: FileId) {
        if let Some((worker, bytes)) = self.in_flight.remove(&file) {
            self.workers[worker].0 -= bytes;
        }
    }

    /// Returns the requests that now fit in memory, addressed to each worker that holds one of their fragments.
    pub fn dispatch(&mut self) -> Vec<(usize, Coalescing)> {
        let mut requests = Vec::new();
        for (used, waiting) in &mut self.workers {
            while let Some((request, bytes)) =
                waiting.pop_front_if(|(_, bytes)| *used == 0 || *used + *bytes <= self.memory_budget)
            {
                *used += bytes;
                self.in_flight.insert(request.file, (request.writer, bytes));
                let holders: BTreeSet<_> = request.fragments.iter().copied().map(holder).collect();
                requests.extend(holders.into_iter().map(|worker| (worker, request.clone())));
            }
        }
        by_worker(requests, Coalescing::Requests)
    }
}

/// One message for each worker that has any items.
pub fn by_worker<T>(
    items: impl IntoIterator<Item = (usize, T)>,
    message: fn(Vec<T>) -> Coalescing,
) -> Vec<(usize, Coalescing)> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for (worker, item) in items {
        all.entry(worker).or_default().push(item);
    }
    all.into_iter().map(|(worker, items)| (worker, message(items))).collect()
}
