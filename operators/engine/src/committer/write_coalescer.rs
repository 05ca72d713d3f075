//! The committer's half of `optimize_write`: which pieces make one file, and who writes it.
//!
//! A key's owner decides on its rows, so every worker has some rows of every partition. Each holds them back as a
//! piece. The pieces of a group are laid end to end, so an owner learns its rows' places from one offset.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};

use super::intervals::Interval;
use crate::message::{CoalesceRequest, Coalescing, FileGroup, FileId, FragmentSize, PlannedDataFile};

pub struct WriteCoalescer {
    target: u64,
    /// The most memory that the orders under way may take on one worker.
    room: usize,
    files: u64,
    /// For each worker, the memory of its orders under way, and the orders that wait.
    workers: Vec<(usize, VecDeque<(CoalesceRequest, usize)>)>,
    under_way: HashMap<FileId, (usize, usize)>,
}

/// The worker that holds a piece.
pub fn holder(piece: FileId) -> usize {
    if let FileId::Written { worker, .. } = piece { worker as usize } else { 0 }
}

impl WriteCoalescer {
    pub fn new(target: u64, room: usize, workers: usize) -> Self {
        Self { target, room, files: 0, workers: vec![Default::default(); workers], under_way: HashMap::new() }
    }

    /// Replaces the pieces in one cut's intervals by files, and gives what to tell their holders.
    pub fn pool(&mut self, intervals: &mut [Interval], unneeded: Vec<PlannedDataFile>) -> Vec<(usize, Coalescing)> {
        let mut placed: BTreeMap<_, _> =
            unneeded.iter().filter(|planned| planned.piece.is_some()).map(|planned| (planned.id, None)).collect();
        for Interval { part, .. } in intervals {
            let mut groups = BTreeMap::<FileGroup, Vec<_>>::new();
            for planned in std::mem::take(&mut part.added) {
                match planned.piece {
                    Some(size) => groups.entry(planned.group).or_default().push((planned.id, planned.rows, size)),
                    None => part.added.push(planned),
                }
            }
            for (group, mut pieces) in groups {
                pieces.sort_by_key(|(id, ..)| *id);
                let mut rest = &pieces[..];
                while !rest.is_empty() {
                    let coalesced = rest.split_off(..self.fitting(rest)).unwrap_or_default();
                    part.added.push(self.order(group.clone(), coalesced, &mut placed));
                }
            }
            // With a part for each epoch, one may delete rows of an earlier one.
            let coalesced = |id: &FileId| placed.get(id).copied().flatten();
            for (piece, dead) in part.dead.extract_if(.., |id, _| coalesced(id).is_some()).collect::<Vec<_>>() {
                let (file, offset) = coalesced(&piece).unwrap_or((piece, 0));
                part.dead.entry(file).or_default().extend(dead.iter().map(|at| at + offset));
            }
        }
        by_worker(placed.into_iter().map(|placed| (holder(placed.0), placed)), Coalescing::Placed)
    }

    /// How many of the first pieces make a file.
    fn fitting(&self, pieces: &[(FileId, u32, FragmentSize)]) -> usize {
        let (mut rows, mut in_memory, mut stored) = (0, 0, 0);
        let fits = |(_, count, size): &&(FileId, u32, FragmentSize)| {
            (rows, in_memory, stored) = (rows + u64::from(*count), in_memory + size.in_memory, stored + size.stored);
            rows <= i32::MAX as u64 && in_memory <= self.room && stored <= self.target
        };
        pieces.iter().take_while(fits).count().max(1)
    }

    fn order(
        &mut self,
        group: FileGroup,
        pieces: &[(FileId, u32, FragmentSize)],
        placed: &mut BTreeMap<FileId, Option<(FileId, u32)>>,
    ) -> PlannedDataFile {
        self.files += 1;
        let (file, mut rows) = (FileId::Coalesced(self.files), 0);
        for (piece, count, _) in pieces {
            placed.insert(*piece, Some((file, rows)));
            rows += count;
        }
        let by = pieces.iter().max_by_key(|(.., size)| size.in_memory).map_or(0, |(piece, ..)| holder(*piece));
        let order = CoalesceRequest {
            file,
            group: group.clone(),
            by,
            pieces: pieces.iter().map(|(piece, ..)| *piece).collect(),
        };
        self.workers[by].1.push_back((order, pieces.iter().map(|(.., size)| size.in_memory).sum()));
        PlannedDataFile { id: file, group, rows, piece: None }
    }

    /// Whether every file that was ordered is stored.
    pub fn is_idle(&self) -> bool {
        self.under_way.is_empty() && self.workers.iter().all(|(_, waiting)| waiting.is_empty())
    }

    pub fn on_written(&mut self, file: FileId) {
        if let Some((worker, bytes)) = self.under_way.remove(&file) {
            self.workers[worker].0 -= bytes;
        }
    }

    /// The orders that there is now room for, to each worker that has a piece of them.
    pub fn dispatch(&mut self) -> Vec<(usize, Coalescing)> {
        let mut orders = Vec::new();
        for (used, waiting) in &mut self.workers {
            while let Some((order, bytes)) =
                waiting.pop_front_if(|(_, bytes)| *used == 0 || *used + *bytes <= self.room)
            {
                *used += bytes;
                self.under_way.insert(order.file, (order.by, bytes));
                let holders: BTreeSet<_> = order.pieces.iter().copied().map(holder).collect();
                orders.extend(holders.into_iter().map(|worker| (worker, order.clone())));
            }
        }
        by_worker(orders, Coalescing::Orders)
    }
}

/// One message for each worker that has any items.
pub fn by_worker<T>(
    items: impl IntoIterator<Item = (usize, T)>,
    message: fn(Vec<T>) -> Coalescing,
) -> Vec<(usize, Coalescing)> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    items.into_iter().for_each(|(worker, item)| all.entry(worker).or_default().push(item));
    all.into_iter().map(|(worker, items)| (worker, message(items))).collect()
}
