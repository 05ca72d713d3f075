//! Which epoch each version gets. No timely, and no I/O.
//!
//! A sink with frontier F and position P drops what comes before F. So a version must come before F if it is at most
//! P, and from F on otherwise. Within that, it gets the epoch that the source's way of counting asks for.

use differential_deltalake_core::error::{Result, bail};

/// What a sink holds of the source's table.
#[derive(Clone, Copy, Debug)]
pub struct SinkPosition {
    pub frontier: i64,
    pub version: Option<u64>,
}

/// The epoch that a version asks for.
#[derive(Clone, Copy, Debug)]
pub struct RequestedEpoch {
    pub version: u64,
    /// `None` to join whichever epoch is next, and leave that open.
    pub epoch: Option<i64>,
    /// The least frontier after it.
    pub frontier: i64,
    pub is_empty: bool,
}

pub struct VersionEpochs {
    sinks: Vec<SinkPosition>,
    /// Nothing more comes before this.
    pub frontier: i64,
}

impl VersionEpochs {
    pub fn new(sinks: Vec<SinkPosition>, frontier: i64) -> Self {
        Self { sinks, frontier }
    }

    /// Whether no sink holds this version or a later one.
    pub fn is_news(&self, version: u64) -> bool {
        self.sinks.iter().all(|sink| sink.version < Some(version))
    }

    /// The first epoch that every sink which lacks `version` takes.
    fn least(&self, version: u64) -> i64 {
        self.sinks
            .iter()
            .filter(|sink| sink.version < Some(version))
            .map(|sink| sink.frontier)
            .fold(self.frontier, i64::max)
    }

    /// Gives a version its epoch and moves the frontier. `None` if it is empty, and its epoch has been taken.
    pub fn place(&mut self, requested: RequestedEpoch) -> Result<Option<i64>> {
        let least = self.least(requested.version);
        if !self.is_news(requested.version) {
            if self.sinks.iter().any(|sink| sink.version >= Some(requested.version) && sink.frontier <= least) {
                bail!(
                    Conflict,
                    "one sink is at a later epoch than another, and at an earlier version of this table; start with \
                     `on_restart = reconcile`, or run that sink alone until it has caught up"
                );
            }
            self.frontier = self.least(requested.version + 1).max(least);
            return Ok(Some(least));
        }
        if requested.is_empty && requested.epoch.is_none_or(|epoch| epoch < least) {
            self.frontier = least.max(requested.frontier);
            return Ok(None);
        }
        let epoch = requested.epoch.map_or(least, |epoch| epoch.max(least));
        self.frontier = requested.frontier.max(epoch.saturating_add(requested.epoch.is_some().into()));
        Ok(Some(epoch))
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn sinks_that_crash_anywhere_each_get_every_version_once() {
        for seed in 0..2000 {
            let mut rng = StdRng::seed_from_u64(seed);
            let mut sinks = vec![(SinkPosition { frontier: 0, version: None }, Vec::new()); rng.random_range(1..4)];
            for run in 0..6 {
                let first = sinks.iter().map(|(sink, _)| sink.version).min().flatten().map_or(0, |held| held + 1);
                let floor = sinks.iter().map(|(sink, _)| sink.frontier).min().unwrap();
                let mut version_epochs = VersionEpochs::new(sinks.iter().map(|(sink, _)| *sink).collect(), floor);
                // Each run counts otherwise, as sources that count together do.
                let stride = rng.random_range(0..4);
                let placed = (first..30).map(|version| {
                    let requested =
                        RequestedEpoch { version, epoch: Some(version as i64 * stride), frontier: 0, is_empty: false };
                    let before = version_epochs.frontier;
                    let epoch = version_epochs.place(requested).unwrap().unwrap();
                    assert!(before <= epoch && epoch <= version_epochs.frontier);
                    (version, epoch)
                });
                let placed: Vec<_> = placed.collect();
                for (sink, got) in &mut sinks {
                    let upper = if run == 5 {
                        version_epochs.frontier
                    } else {
                        rng.random_range(floor..=version_epochs.frontier)
                    };
                    for (version, _) in placed.iter().filter(|(_, epoch)| (sink.frontier..upper).contains(epoch)) {
                        got.push(*version);
                        sink.version = Some(*version);
                    }
                    sink.frontier = sink.frontier.max(upper);
                }
            }
            sinks.iter().for_each(|(_, got)| assert_eq!(*got, (0..30).collect::<Vec<_>>(), "seed {seed}"));
        }
    }
}
