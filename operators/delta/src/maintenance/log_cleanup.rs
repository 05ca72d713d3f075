//! Finds the log files that no version within the log retention needs.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use differential_deltalake_core::error::Result;

use crate::log::actions::decode_path;
use crate::log::snapshot::Snapshot;
use crate::log::{FOLDER, hinted_checkpoint, parse_name, staged_version};
use crate::store::{ListedFile, Store};
use crate::table_metadata::DAY;

/// The log's commits and checkpoints, from a listing of the table.
pub struct LogFiles<'a> {
    all: &'a [ListedFile],
    /// The modification time of each commit, by version.
    pub commits: BTreeMap<u64, i64>,
    pub checkpoints: BTreeSet<u64>,
}

impl<'a> LogFiles<'a> {
    pub fn among(all: &'a [ListedFile]) -> Self {
        let mut log = Self { all, commits: BTreeMap::new(), checkpoints: BTreeSet::new() };
        for file in all {
            match parse_name(&file.path) {
                Some((version, "json")) => {
                    log.commits.insert(version, file.modified);
                }
                Some((version, kind)) if kind.starts_with("checkpoint.") => {
                    log.checkpoints.insert(version);
                }
                _ => {}
            }
        }
        log
    }

    /// The version that was the latest at `time`. If commit times are out of order, it errs towards an older version.
    pub fn version_at(&self, time: i64) -> Option<u64> {
        self.commits.iter().take_while(|(_, written)| **written <= time).last().map(|(version, _)| *version)
    }

    /// The oldest version that can be loaded, if that is not version 0.
    pub fn cleaned_up_to(&self) -> Option<u64> {
        self.checkpoints.first().copied().filter(|_| !self.commits.contains_key(&0))
    }

    /// The version at `cutoff`, if it needs the log before it, and may get a checkpoint that ends that need.
    pub fn lacking_checkpoint(&self, cutoff: i64, protected_before: u64) -> Option<u64> {
        let is_allowed = |version: &u64| *version > self.cleaned_up_to().unwrap_or(0) && *version >= protected_before;
        self.version_at(cutoff).filter(|version| is_allowed(version) && !self.checkpoints.contains(version))
    }

    /// The checkpoints from version `start` on that are older than `cutoff` and not the first of their day. Readers can
    /// replay the commits instead.
    pub fn redundant_checkpoints(&self, store: &Store, start: u64, cutoff: i64) -> Result<Vec<ListedFile>> {
        let newest = store.block(hinted_checkpoint(store))?.min(self.checkpoints.last().copied());
        let whole = self.all.iter().filter_map(|file| {
            parse_name(&file.path).filter(|(_, kind)| *kind == "checkpoint.parquet").map(|(version, _)| (version, file))
        });
        let (mut last, mut redundant_checkpoints) = (None::<(u64, i64)>, Vec::new());
        for (version, file) in whole.collect::<BTreeMap<_, _>>().split_off(&start) {
            let day = file.modified.div_euclid(DAY.as_millis() as i64);
            let follows = |(earlier, its_day): (u64, i64)| {
                its_day == day && self.commits.range(earlier + 1..=version).count() as u64 == version - earlier
            };
            if file.modified <= cutoff && Some(version) < newest && last.is_some_and(follows) {
                redundant_checkpoints.push(file.clone());
            }
            last = Some((version, day));
        }
        Ok(redundant_checkpoints)
    }

    /// The log files that precede the checkpoint from which the version at `cutoff` is loaded, oldest first. They are
    /// followed by their staged commits, and by the sidecars older than `long_ago` that only expired checkpoints reference.
    ///
    /// The versions before `protected_before` expire only together, and their checkpoints after their commits.
    pub fn expired(&self, store: &Store, cutoff: i64, long_ago: i64, protected_before: u64) -> Result<Vec<ListedFile>> {
        let Some(version) = self.version_at(cutoff) else { return Ok(Vec::new()) };
        // Some readers fail if the checkpoint that `_last_checkpoint` names is gone.
        let hint = store.block(hinted_checkpoint(store))?;
        let Some(&checkpoint) = self.checkpoints.range(..=version.min(hint.unwrap_or(u64::MAX))).next_back() else {
            return Ok(Vec::new());
        };
        self.before(store, checkpoint, cutoff.min(long_ago), protected_before)
    }

    /// As [`Self::expired`], for the files that precede `checkpoint`.
    pub fn before(
        &self,
        store: &Store,
        checkpoint: u64,
        long_ago: i64,
        protected_before: u64,
    ) -> Result<Vec<ListedFile>> {
        // The kernel skips a checkpoint that lacks parts, so ask it which one it used.
        let snapshot = Snapshot::at(store, checkpoint)?;
        let kept = snapshot.checkpoint_version().unwrap_or(0);
        self.before_version(store, &snapshot, kept, long_ago, protected_before)
    }

    /// As [`Self::before`], given that the version `kept` has a checkpoint, from which `snapshot` is loaded.
    pub fn before_version(
        &self,
        store: &Store,
        snapshot: &Snapshot,
        kept: u64,
        long_ago: i64,
        protected_before: u64,
    ) -> Result<Vec<ListedFile>> {
        let mut expired: Vec<_> = self
            .all
            .iter()
            .filter(|file| parse_name(&file.path).is_some_and(|(version, _)| version < kept))
            .cloned()
            .collect();
        if expired.is_empty() || kept < protected_before {
            return Ok(Vec::new());
        }
        // The checkpoint is about to become the only record of the expired commits, so check that it can be read.
        snapshot.check()?;
        snapshot.files()?;
        expired.sort_by_cached_key(|file| {
            let is_protected =
                |(version, kind): (u64, &str)| version < protected_before && kind.starts_with("checkpoint.");
            (parse_name(&file.path).is_some_and(is_protected), file.path.clone())
        });
        let is_staged = |file: &&ListedFile| staged_version(&file.path).is_some_and(|version| version < kept);
        expired.extend(self.all.iter().filter(is_staged).cloned());
        let folder = format!("{FOLDER}/_sidecars/");
        let old: Vec<_> =
            self.all.iter().filter(|file| file.path.starts_with(&folder) && file.modified < long_ago).collect();
        let mut named = HashSet::new();
        for checkpoint in self.checkpoints.range(kept..).filter(|_| !old.is_empty()) {
            let sidecars = Snapshot::at(store, *checkpoint)?.sidecars()?;
            named.extend(sidecars.iter().map(|path| decode_path(path.rsplit('/').next().unwrap_or(path))));
        }
        expired.extend(old.into_iter().filter(|file| !named.contains(&file.path[folder.len()..])).cloned());
        Ok(expired)
    }
}
