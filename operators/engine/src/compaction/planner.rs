//! The compaction planner, which decides which files a sink compacts, and when.
//!
//! Small files are merged once there are enough of them and none is more than a quarter of the result. So a row's file
//! grows at least fourfold with each merge, and a group has a logarithmic number of files. A file is purged of its dead
//! rows once they are a quarter of it, which writes at most three rows for each deleted one. While jobs follow each
//! other closely, a purge waits until half of the file is dead, which writes one.
//!
//! There are two lanes, for small and for large jobs. So small files do not pile up behind a large job. Each lane runs one
//! job at a time for every two workers.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::job::{JobResult, MAX_TASK_ROWS, RewriteTask};
use crate::committer::tracked_files::TrackedFiles;
use crate::message::{FileGroup, FileId, LiveFile};

const MAX_JOB_FILES: usize = 1000;

/// After a job, the compactor counts as busy for this many times as long as the job took.
const BUSY_FACTOR: u32 = 4;

/// How long the files of a job that failed are left alone.
const FAILURE_BACKOFF: Duration = Duration::from_secs(600);

pub struct CompactionPolicy {
    /// The fewest files that are merged.
    pub fan_in: usize,
    /// Fewer dead rows than this are not worth a commit.
    pub min_dead: u64,
}

/// A job, from its planning to its commit.
pub struct Compaction {
    pub id: u64,
    pub tasks: Vec<RewriteTask>,
    pub begun: Duration,
    pub is_cancelled: bool,
    lane: usize,
}

pub struct Compactor {
    pub policy: CompactionPolicy,
    /// Whether the run is ending, so that no large merge is started.
    is_last_round: bool,
    target: u64,
    jobs_per_lane: usize,
    /// For each lane, the groups that may hold a task for it.
    candidates: [BTreeSet<FileGroup>; 2],
    busy_until: Duration,
    /// The groups that were examined while the compactor was busy, and are examined again afterwards.
    deferred: BTreeSet<FileGroup>,
    running: Vec<Compaction>,
    /// The jobs whose files are stored, and which wait to be committed.
    pub ready: VecDeque<(Compaction, JobResult)>,
    /// The jobs that failed, each with the time until which its files are left alone.
    backing_off: VecDeque<(Duration, Compaction)>,
    /// The input files of all running, ready and failed jobs.
    inputs: BTreeSet<FileId>,
}

impl Compactor {
    pub fn new(target: u64, workers: usize) -> Self {
        Self {
            jobs_per_lane: workers.div_ceil(2),
            policy: CompactionPolicy { fan_in: 8, min_dead: 500 },
            is_last_round: false,
            target,
            candidates: Default::default(),
            busy_until: Duration::ZERO,
            deferred: BTreeSet::new(),
            running: Vec::new(),
            ready: VecDeque::new(),
            backing_off: VecDeque::new(),
            inputs: BTreeSet::new(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.ready.is_empty()
    }

    /// For a run that is ending. Returns true once, the first time that no job is outstanding.
    pub fn begin_last_round(&mut self) -> bool {
        self.is_idle() && !std::mem::replace(&mut self.is_last_round, true)
    }

    /// When a deferred purge may become due.
    pub fn due(&self, now: Duration) -> Option<Duration> {
        (now < self.busy_until && !self.deferred.is_empty()).then_some(self.busy_until)
    }

    /// Plans a job with this `id` and counts it as running, if a lane is free and has work.
    pub fn plan(&mut self, id: u64, live: &mut TrackedFiles, now: Duration) -> Option<Vec<RewriteTask>> {
        while let Some((_, failed)) = self.backing_off.pop_front_if(|(until, _)| *until <= now) {
            self.release(&failed);
        }
        let (mut touched, is_busy) = (std::mem::take(&mut live.touched), now < self.busy_until && !self.is_last_round);
        if !is_busy {
            touched.extend(std::mem::take(&mut self.deferred));
        }
        for candidates in &mut self.candidates {
            candidates.extend(touched.iter().cloned());
        }
        for lane in 0..2 {
            let jobs = self.running.iter().chain(self.ready.iter().map(|(job, _)| job));
            if jobs.filter(|job| job.lane == lane).count() >= self.jobs_per_lane {
                continue;
            }
            let (mut tasks, mut bytes, mut files, mut rows) = (Vec::new(), 0u64, 0, 0);
            while bytes <= self.limit(lane) && files < MAX_JOB_FILES && rows < MAX_TASK_ROWS {
                let Some(group) = self.candidates[lane].pop_first() else { break };
                self.deferred.extend(is_busy.then(|| group.clone()));
                let Some(task) = self.pick(live.of_group(&group), lane, is_busy) else { continue };
                bytes += task.iter().map(LiveFile::live_bytes).sum::<u64>();
                (files, rows) = (files + task.len(), rows + task.iter().map(|live| live.file.rows).sum::<u64>());
                self.inputs.extend(task.iter().map(|live| live.file.id));
                tasks.push(task);
            }
            if !tasks.is_empty() {
                self.running.push(Compaction { id, tasks: tasks.clone(), begun: now, is_cancelled: false, lane });
                return Some(tasks);
            }
        }
        None
    }

    /// The most bytes that a lane merges in a task.
    fn limit(&self, lane: usize) -> u64 {
        if lane == 0 { self.target / 16 } else { self.target.saturating_mul(4) }
    }

    fn pick<'a>(&self, group: impl Iterator<Item = &'a LiveFile>, lane: usize, is_busy: bool) -> Option<RewriteTask> {
        let CompactionPolicy { fan_in, min_dead } = self.policy;
        let is_small = |live: &LiveFile| {
            live.live_bytes() < self.target / 4 && live.live_rows() < MAX_TASK_ROWS / 4 && !live.file.is_never_merged()
        };
        let has_high_delete_ratio = |live: &LiveFile| {
            live.dead.len() >= min_dead && live.dead.len() * if is_busy { 2 } else { 4 } >= live.file.rows
        };
        let mut files: Vec<_> = group
            .filter(|live| (is_small(live) || has_high_delete_ratio(live)) && !self.inputs.contains(&live.file.id))
            .collect();
        files.sort_by_cached_key(|live| (!is_small(live), live.live_bytes()));
        let small = files.partition_point(|live| is_small(live));
        // Running totals of bytes and rows, from the smallest file up.
        let sums = files.iter().take(small.min(MAX_JOB_FILES)).scan((0, 0), |sum, live| {
            *sum = (sum.0 + live.live_bytes(), sum.1 + live.file.rows);
            Some(*sum)
        });
        let sums: Vec<_> =
            sums.take_while(|(bytes, rows)| *bytes <= self.limit(lane) && *rows <= MAX_TASK_ROWS).collect();
        let suits = |bytes: u64| (bytes <= self.limit(0)) == (lane == 0);
        let task = |files: &[&LiveFile]| files.iter().copied().cloned().collect::<RewriteTask>();
        if let Some(at) = files.iter().position(|live| has_high_delete_ratio(live) && suits(live.live_bytes())) {
            // Smaller files are merged in too, as long as that at most doubles the work.
            let (size, spare_rows) = (files[at].live_bytes(), MAX_TASK_ROWS.saturating_sub(files[at].file.rows));
            let along = sums
                .iter()
                .take(if files[at].file.is_never_merged() { 0 } else { at })
                .take_while(|(bytes, rows)| *bytes <= size && *rows <= spare_rows)
                .count();
            return Some([task(&files[at..=at]), task(&files[..along])].concat());
        }
        let grows = |last: usize| last + 1 >= fan_in && files[last].live_bytes() * (fan_in as u64 / 2) <= sums[last].0;
        // A result that is no longer small is never merged again, so it is worthwhile even if few files make it up.
        let is_final = |last: usize| {
            last > 0 && small >= fan_in && (sums[last].0 >= self.target / 2 || sums[last].1 >= MAX_TASK_ROWS / 2)
        };
        let last = (0..sums.len()).rfind(|last| grows(*last) || is_final(*last)).filter(|last| suits(sums[*last].0));
        let last = last.filter(|_| lane == 0 || !self.is_last_round)?;
        let mut task = task(&files[..=last]);
        // Oldest first, as far as the ids tell, to keep the order in which the rows arrived.
        task.sort_by_key(|live| age(live.file.id));
        Some(task)
    }

    /// Records the end of a job. `None` means that it failed.
    pub fn on_done(&mut self, id: u64, done: Option<JobResult>, now: Duration) {
        let Some(job) = self.running.extract_if(.., |job| job.id == id).next() else { return };
        self.busy_until = self.busy_until.max(now + now.saturating_sub(job.begun) * BUSY_FACTOR);
        match done {
            Some(done) => self.ready.push_back((job, done)),
            None if job.is_cancelled => self.release(&job),
            None => self.backing_off.push_back((now + FAILURE_BACKOFF, job)),
        }
    }

    /// Keeps the jobs that have begun from being committed. Their files may hold rows that have been deleted since.
    pub fn cancel_all(&mut self) {
        for job in self.running.iter_mut().chain(self.ready.iter_mut().map(|(job, _)| job)) {
            job.is_cancelled = true;
        }
    }

    /// Removes the first job that is ready, whether it was committed or dropped.
    pub fn pop(&mut self) -> Option<JobResult> {
        let (job, done) = self.ready.pop_front()?;
        self.release(&job);
        Some(done)
    }

    fn release(&mut self, job: &Compaction) {
        for live in job.tasks.iter().flatten() {
            self.inputs.remove(&live.file.id);
        }
        for candidates in &mut self.candidates {
            candidates.extend(job.tasks.iter().map(|task| task[0].file.group.clone()));
        }
    }
}

fn age(id: FileId) -> (u8, u64) {
    match id {
        FileId::Found(number) => (0, number),
        FileId::Rewritten { job, .. } => (1, job),
        FileId::Coalesced(number) | FileId::Written { number, .. } => (2, number),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::DataFile;

    #[test]
    fn a_busy_compactor_purges_a_half_dead_file_and_defers_the_others() {
        let file = |number, dead| LiveFile {
            file: DataFile::new(FileId::Found(number), String::new(), 100 << 20, 10_000, FileGroup::default()),
            dead: crate::message::all_positions(dead).into(),
        };
        let (mut compactor, mut live) = (Compactor::new(128 << 20, 1), TrackedFiles::default());
        // Each job takes a second.
        let mut purged = |new: Option<LiveFile>, seconds| {
            new.into_iter().for_each(|new| live.insert(new));
            let now = Duration::from_secs(seconds);
            let id = compactor.plan(seconds, &mut live, now).ok_or(compactor.due(now))?[0][0].file.id;
            live.remove(id);
            compactor.on_done(seconds, Some(JobResult::default()), now + Duration::from_secs(1));
            compactor.pop();
            Ok(id)
        };
        assert_eq!(purged(Some(file(0, 2500)), 0), Ok(FileId::Found(0)));
        assert_eq!(purged(Some(file(1, 4999)), 2), Err(Some(Duration::from_secs(5))));
        assert_eq!(purged(Some(file(2, 5000)), 3), Ok(FileId::Found(2)));
        assert_eq!(purged(None, 7), Err(Some(Duration::from_secs(8))));
        assert_eq!(purged(None, 8), Ok(FileId::Found(1)));
        assert_eq!(purged(Some(file(3, 2499)), 20), Err(None));
    }

    #[test]
    fn a_long_stream_of_small_files_keeps_few_and_writes_each_row_a_few_times() {
        let file = |id, size| LiveFile {
            file: DataFile::new(id, String::new(), size, size / 50, FileGroup::default()),
            dead: Default::default(),
        };
        let (mut compactor, mut live, mut rewritten) = (Compactor::new(128 << 20, 1), TrackedFiles::default(), 0);
        for commit in 0..20_000 {
            live.insert(file(FileId::Coalesced(commit), 50_000));
            while let Some(tasks) = compactor.plan(commit, &mut live, Duration::ZERO) {
                let size = tasks[0].iter().map(|input| input.file.size).sum();
                for input in &tasks[0] {
                    live.remove(input.file.id);
                }
                rewritten += size;
                live.insert(file(FileId::Found(rewritten), size));
                compactor.on_done(commit, Some(JobResult::default()), Duration::ZERO);
                compactor.pop();
            }
            assert!(live.all().filter(|live| live.file.size < 32 << 20).count() <= 30, "at commit {commit}");
        }
        assert!(rewritten <= 5 * 20_000 * 50_000, "{rewritten}");
    }
}
