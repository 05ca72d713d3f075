//! Detects that a table was replaced, or its log cleaned up, under a writer.
//!
//! A put of version N+1 succeeds wherever that name is free. It is also free in another table at the same path, and in
//! a log where cleanup has removed another writer's N+1, so that nobody would read ours. Cleanup removes the oldest
//! commits first, and every commit is unique. So if commit N still has the bytes that it had, neither has happened.

use std::time::{Duration, Instant};

use bytes::Bytes;
use differential_deltalake_core::error::{Error, ErrorKind, Result, error};

use super::snapshot::Snapshot;
use super::{CommitFile, LogListing};
use crate::store::Store;

/// A check of a remote log is trusted for this long, so that a prompt commit needs no further round trip.
const TRUSTED_FOR: Duration = Duration::from_secs(1);

/// The last version that a writer has read or written.
#[derive(Clone)]
pub struct LogAnchor {
    pub version: u64,
    /// The first bytes of that version's commit. `None` if only its checkpoint remains.
    start: Option<Bytes>,
    table_id: String,
    checked: Instant,
}

/// Why the log no longer continues from a writer's last version.
enum Discontinuity {
    Removed,
    Replaced,
    Cleaned,
}

impl LogAnchor {
    pub fn new(version: u64, commit: Option<&CommitFile>, table_id: &str) -> Self {
        Self {
            version,
            start: commit.map(|commit| commit.start.clone()),
            table_id: table_id.into(),
            checked: Instant::now(),
        }
    }

    /// Moves on to the next version, whose commit begins with `start`.
    pub fn advance(&mut self, start: Bytes) {
        (self.version, self.start) = (self.version + 1, Some(start));
    }

    /// The first half of a check: one request, which can run concurrently with others. Returns whether the commit is
    /// unchanged, or `None` if it is gone.
    pub async fn probe(&mut self, store: &Store) -> Result<Option<bool>> {
        self.checked = Instant::now();
        let Some(start) = &self.start else { return Ok(None) };
        let found = store.log.read_start(store, self.version, start.len() as u64).await?;
        Ok(found.map(|found| found == *start))
    }

    /// The second half of a check, given the result of [`Self::probe`].
    pub fn check_probe(&self, store: &Store, is_same: Option<bool>) -> Result<()> {
        self.discontinuity(store, is_same)?.map_or(Ok(()), |discontinuity| Err(self.explain(&discontinuity)))
    }

    pub fn check(&mut self, store: &Store) -> Result<()> {
        let is_same = store.block(self.probe(store))?;
        self.check_probe(store, is_same)
    }

    /// Checks again, if the last check is no longer recent.
    pub fn check_before_put(&mut self, store: &Store) -> Result<()> {
        let recent = if store.is_local { TRUSTED_FOR / 50 } else { TRUSTED_FOR };
        if self.checked.elapsed() > recent { self.check(store) } else { Ok(()) }
    }

    /// Checks that the next version, which was just stored, went into the same log. If it did not, removes it.
    pub fn check_after_put(&mut self, store: &Store) -> Result<()> {
        if !store.is_local && self.checked.elapsed() <= TRUSTED_FOR {
            return Ok(());
        }
        let is_same = store.block(self.probe(store))?;
        let Some(discontinuity) = self.discontinuity(store, is_same)? else { return Ok(()) };
        // If another commit already follows ours, removing ours would leave a gap in a log that readers use.
        if matches!(discontinuity, Discontinuity::Cleaned) || !store.block(store.log.exists(store, self.version + 2))? {
            store.block(store.log.remove(store, self.version + 1))?;
        }
        Err(self.explain(&discontinuity))
    }

    fn discontinuity(&self, store: &Store, is_same: Option<bool>) -> Result<Option<Discontinuity>> {
        if let Some(is_same) = is_same {
            return Ok((!is_same).then_some(Discontinuity::Replaced));
        }
        let latest = match Snapshot::latest(store) {
            Err(error) if error.kind() == ErrorKind::Table => None,
            latest => latest?,
        };
        let checkpoints = store.block(LogListing::read(store))?.checkpoints;
        Ok(match latest {
            None => Some(Discontinuity::Removed),
            Some(latest)
                if latest.table_metadata().metadata.id() != self.table_id || latest.version() < self.version =>
            {
                Some(Discontinuity::Replaced)
            }
            // Cleanup keeps the commit of the checkpoint that it stops at, and all later ones.
            Some(_) if checkpoints.range(self.version..=self.version + 1).next().is_some() => None,
            Some(_) => Some(Discontinuity::Cleaned),
        })
    }

    fn explain(&self, discontinuity: &Discontinuity) -> Error {
        let (what, remedy) = match discontinuity {
            Discontinuity::Removed => {
                ("was removed", "remove what is left of its folder, and start again to make a new one")
            }
            Discontinuity::Replaced => ("was replaced by another", "start again to write to the new one"),
            Discontinuity::Cleaned => ("moved on and its log was cleaned up", "start again"),
        };
        error!(Conflict, "the table {what} while this writer was at version {}; {remedy}", self.version)
            .retryable(matches!(discontinuity, Discontinuity::Cleaned))
    }
}
