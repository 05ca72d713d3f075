//! The runs that hold the dataflow's state: those that each commit names, and the merges that keep them few.
//!
//! A merge has the sum of its inputs, so any later interval's commit can name it in their place. It gets a commit of its own only if
//! no other comes.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use crate::message::{Digest, StateChanges, StateRun};

/// How long a finished merge waits for a commit, and a failed one for its next try.
const MERGE_PATIENCE: Duration = Duration::from_secs(60);

/// A merge reads a part of each of its inputs at once, so it has at most this many.
const MAX_INPUTS: usize = 128;

/// When runs are merged. The runs of one commit count as one *level*, since different workers' shares do not overlap.
#[derive(Clone, Copy)]
pub struct MergePolicy {
    /// This many levels of similar size are merged.
    pub fan_in: usize,
    /// All levels are merged once the later ones have as many rows as the first, and at least this many. So the stored
    /// rows stay below about twice those of the last such merge.
    pub min_rows: u64,
}

impl MergePolicy {
    /// The first of the levels, oldest first, from which on all are to be merged.
    fn first_to_merge(self, sizes: &[u64], has_oldest: bool) -> Option<usize> {
        (0..sizes.len()).find(|&first| {
            let (later, has_many) = (sizes[first + 1..].iter().sum::<u64>(), sizes.len() - first >= self.fan_in);
            if first == 0 && has_oldest {
                later >= sizes[0] && (has_many || later >= self.min_rows)
            } else {
                has_many && later >= sizes[first] * (self.fan_in as u64 / 2)
            }
        })
    }
}

struct Merge {
    job: u64,
    inputs: HashSet<u64>,
    begun: Duration,
    /// Once it has ended: when, and its run.
    result: Option<(Duration, Option<StateRun>)>,
}

/// The state that the current attempt would commit.
struct StagedState {
    runs: Vec<StateRun>,
    digest: Digest,
    /// The jobs of the merges that it includes.
    merges: Vec<u64>,
}

pub struct StoredState {
    pub(crate) policy: MergePolicy,
    runs: Vec<StateRun>,
    pub digest: Digest,
    merges: Vec<Merge>,
    staged: Option<StagedState>,
    /// Set when the runs change or a merge fails: the time at which to look for merges.
    plan_at: Option<Duration>,
}

impl StoredState {
    pub fn new(StateChanges { runs, digest, .. }: StateChanges) -> Self {
        let policy = MergePolicy { fan_in: 16, min_rows: 1 << 16 };
        Self { policy, runs, digest, merges: Vec::new(), staged: None, plan_at: Some(Duration::ZERO) }
    }

    pub fn is_idle(&self) -> bool {
        self.merges.is_empty()
    }

    /// The whole state after a commit with these changes and all finished merges, and when the first of those began.
    pub fn stage(&mut self, changes: StateChanges) -> (StateChanges, Option<Duration>) {
        let mut state = StateChanges { runs: self.runs.clone(), digest: self.digest, ..StateChanges::default() };
        let finished = || self.merges.iter().filter_map(|merge| Some((merge, &merge.result.as_ref()?.1)));
        for (merge, run) in finished() {
            state.runs.retain(|run| !merge.inputs.contains(&run.id));
            state.runs.extend(run.clone());
        }
        state.merge(changes);
        let merges = finished().map(|(merge, _)| merge.job).collect();
        let begun = finished().map(|(merge, _)| merge.begun).min();
        self.staged = Some(StagedState { runs: state.runs.clone(), digest: state.digest, merges });
        (state, begun)
    }

    /// Records the runs in which the log has stored the staged updates.
    pub fn on_staged(&mut self, runs: Vec<StateRun>) {
        if let Some(staged) = &mut self.staged {
            staged.runs.extend(runs);
        }
    }

    pub fn on_committed(&mut self) {
        let Some(StagedState { runs, digest, merges }) = self.staged.take() else { return };
        (self.runs, self.digest) = (runs, digest);
        self.merges.retain(|merge| !merges.contains(&merge.job));
        self.plan_at.get_or_insert(Duration::ZERO);
    }

    /// When a finished merge needs a commit of its own.
    pub fn commit_due(&self, is_ending: bool) -> Option<Duration> {
        let finished = self.merges.iter().filter_map(|merge| Some(merge.result.as_ref()?.0)).min()?;
        Some(if is_ending { finished } else { finished.saturating_add(MERGE_PATIENCE) })
    }

    /// Plans a merge that is due, which must then be started as `job`.
    pub fn plan(&mut self, job: u64, now: Duration) -> Option<Vec<StateRun>> {
        self.plan_at.take_if(|at| *at <= now)?;
        let mut collections = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
        for run in &self.runs {
            collections.entry(&run.collection).or_default().entry(run.frontier).or_default().push(run);
        }
        let is_busy = |run: &&StateRun| self.merges.iter().any(|merge| merge.inputs.contains(&run.id));
        let inputs: Vec<_> = collections.into_values().find_map(|levels| {
            let levels: Vec<_> = levels.into_values().collect();
            let free = levels.iter().rposition(|level| level.iter().any(is_busy)).map_or(0, |last| last + 1);
            let sizes: Vec<_> = levels[free..].iter().map(|level| level.iter().map(|run| run.rows).sum()).collect();
            let first = free + self.policy.first_to_merge(&sizes, free == 0)?;
            Some(levels[first..].iter().flatten().rev().take(MAX_INPUTS).map(|run| StateRun::clone(run)).collect())
        })?;
        self.merges.push(Merge { job, inputs: inputs.iter().map(|run| run.id).collect(), begun: now, result: None });
        self.plan_at = Some(now);
        Some(inputs)
    }

    pub fn is_merging(&self, job: u64) -> bool {
        self.merges.iter().any(|merge| merge.job == job)
    }

    pub fn on_merged(&mut self, job: u64, run: Option<StateRun>, now: Duration) {
        if let Some(merge) = self.merges.iter_mut().find(|merge| merge.job == job) {
            merge.result = Some((now, run));
        }
    }

    pub fn on_merge_failed(&mut self, job: u64, now: Duration) {
        self.merges.retain(|merge| merge.job != job);
        self.plan_at = Some(now.saturating_add(MERGE_PATIENCE));
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn runs_stay_few_and_rows_are_rewritten_a_few_times() {
        const GROUPS: u64 = 400_000;
        for (seed, largest) in [(0, 1), (1, 1000), (2, 100_000)] {
            let (mut rng, mut state) = (StdRng::seed_from_u64(seed), StoredState::new(StateChanges::default()));
            let (mut ids, mut added, mut rewritten) = (1.., 0, 0);
            for frontier in 0..5000 {
                let rows = if frontier == 0 { GROUPS } else { rng.random_range(1..=largest) };
                let run = StateRun { collection: "sums".into(), id: ids.next().unwrap(), files: 1, rows, frontier };
                state.stage(StateChanges { runs: vec![run], ..StateChanges::default() });
                state.on_committed();
                added += rows;
                let job = ids.next().unwrap();
                if let Some(inputs) = state.plan(job, Duration::ZERO) {
                    let rows = inputs.iter().map(|run| run.rows).sum::<u64>();
                    let oldest = inputs.into_iter().min_by_key(|run| run.frontier).unwrap();
                    state.on_merged(job, Some(StateRun { id: job, rows: rows.min(GROUPS), ..oldest }), Duration::ZERO);
                    rewritten += rows;
                }
                assert!(state.runs.len() <= 64, "{} runs", state.runs.len());
                assert!(state.runs.iter().map(|run| run.rows).sum::<u64>() <= 2 * GROUPS + largest);
            }
            assert!(rewritten <= 5 * added, "{rewritten} rows were rewritten for {added}");
        }
    }
}
