//! The committer's states, as drawn in the parent module's diagram.

use std::time::Duration;

use super::attempt::CommitAttempt;
use super::index_repair::{IndexScan, MissingFiles, PlannedScan};
use super::preparing::Preparation;

#[derive(Default)]
pub enum CommitterState {
    /// No commit or scan is in progress.
    #[default]
    Idle,
    /// Background jobs write what the first queued interval needs before it can delete rows.
    Preparing(Preparation),
    /// The log stores the attempt's deletion vectors and side files.
    Staging(CommitAttempt),
    /// The attempt is put once `due` has come and its data files are stored.
    Staged { attempt: CommitAttempt, due: Duration },
    /// The conditional put is in flight.
    Putting(CommitAttempt),
    /// The put did not clearly succeed, so the log is read to learn whose commit the version holds.
    Reading(CommitAttempt),
    /// A scan waits, if its files have too many rows for memory, until the stored index covers them.
    Indexing(PlannedScan),
    /// The writers scan files, to build or repair their index.
    Scanning(IndexScan),
    /// A scan did not find some files in the store. The log is read, and must show that they have left the table.
    CheckingMissingFiles(MissingFiles),
    /// The log finishes its background work, and then the run ends.
    Closing,
}

impl CommitterState {
    pub fn is_idle(&self) -> bool {
        matches!(self, Self::Idle)
    }

    pub fn attempt(&self) -> Option<&CommitAttempt> {
        match self {
            Self::Staging(attempt) | Self::Staged { attempt, .. } | Self::Putting(attempt) | Self::Reading(attempt) => {
                Some(attempt)
            }
            _ => None,
        }
    }

    pub fn attempt_mut(&mut self) -> Option<&mut CommitAttempt> {
        match self {
            Self::Staging(attempt) | Self::Staged { attempt, .. } | Self::Putting(attempt) | Self::Reading(attempt) => {
                Some(attempt)
            }
            _ => None,
        }
    }

    /// Takes the attempt and leaves `Idle`. A state that has no attempt stays as it is.
    pub fn take_attempt(&mut self) -> Option<CommitAttempt> {
        match std::mem::take(self) {
            Self::Staging(attempt) | Self::Staged { attempt, .. } | Self::Putting(attempt) | Self::Reading(attempt) => {
                Some(attempt)
            }
            other => {
                *self = other;
                None
            }
        }
    }
}
