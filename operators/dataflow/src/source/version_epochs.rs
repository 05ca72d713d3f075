//! The version-to-epoch map of a source. It uses no timely and does no I/O.
//!
//! A sink with frontier F that holds versions up to P drops all updates before F. So a version up to P must get an
//! epoch before F, and a later version must get F or later. Within those bounds, a version gets the epoch that it
//! requests.

use differential_deltalake_core::error::{Result, bail};

/// A sink's frontier, and the last version of the source's table that it holds.
#[derive(Clone, Copy, Debug)]
pub struct SinkPosition {
    pub frontier: i64,
    pub version: Option<u64>,
}

/// The epoch that a version asks for.
#[derive(Clone, Copy, Debug)]
pub struct RequestedEpoch {
    pub version: u64,
    /// `None` means to use the current frontier's epoch, and to leave that epoch open.
    pub epoch: Option<i64>,
    /// The least frontier after this version.
    pub frontier: i64,
    pub is_empty: bool,
}

pub struct VersionEpochs {
    sinks: Vec<SinkPosition>,
    /// No later version gets an epoch before this.
    pub frontier: i64,
}

impl VersionEpochs {
    pub fn new(sinks: Vec<SinkPosition>, frontier: i64) -> Self {
        Self { sinks, frontier }
    }

    /// Whether no sink holds this version or a later one.
    pub fn is_new_to_all_sinks(&self, version: u64) -> bool {
        self.sinks.iter().all(|sink| sink.version < Some(version))
    }

    /// The first epoch that is accepted by every sink that lacks `version`.
    fn earliest_epoch(&self, version: u64) -> i64 {
        self.sinks
            .iter()
            .filter(|sink| sink.version < Some(version))
            .map(|sink| sink.frontier)
            .fold(self.frontier, i64::max)
    }

    /// Assigns a version its epoch and advances the frontier. Returns `None` for an empty version that requests no
    /// epoch, or one that has passed.
    pub fn assign_epoch(&mut self, requested: RequestedEpoch) -> Result<Option<i64>> {
        let earliest_epoch = self.earliest_epoch(requested.version);
        if !self.is_new_to_all_sinks(requested.version) {
            if self.sinks.iter().any(|sink| sink.version >= Some(requested.version) && sink.frontier <= earliest_epoch)
            {
                bail!(
                    Conflict,
                    "one sink is at a later epoch than another, and at an earlier version of this table; start with \
                     `on_restart = reconcile`, or run that sink alone until it has caught up"
                );
            }
            self.frontier = self.earliest_epoch(requested.version + 1).max(earliest_epoch);
            return Ok(Some(earliest_epoch));
        }
        if requested.is_empty && requested.epoch.is_none_or(|epoch| epoch < earliest_epoch) {
            self.frontier = earliest_epoch.max(requested.frontier);
            return Ok(None);
        }
        let epoch = requested.epoch.map_or(earliest_epoch, |epoch| epoch.max(earliest_epoch));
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
                // Each run requests different epochs, as sources that share a clock do.
                let stride = rng.random_range(0..4);
                let placed = (first..30).map(|version| {
                    let requested =
                        RequestedEpoch { version, epoch: Some(version as i64 * stride), frontier: 0, is_empty: false };
                    let before = version_epochs.frontier;
                    let epoch = version_epochs.assign_epoch(requested).unwrap().unwrap();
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
            for (_, got) in &sinks {
                assert_eq!(*got, (0..30).collect::<Vec<_>>(), "seed {seed}");
            }
        }
    }
}
