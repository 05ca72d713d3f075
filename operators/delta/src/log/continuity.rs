//! Whether the log that a writer knows is still the table's.
//!
//! A put of version N+1 succeeds wherever that name is free: also in another table at the same path, and in a log from
//! which cleanup has removed another writer's N+1, where nobody would read it. Cleanup goes oldest first, and every
//! commit is unique. So if commit N is still there, with the bytes that it had, neither has happened.

use std::time::{Duration, Instant};

use bytes::Bytes;
use differential_deltalake_core::error::{Error, ErrorKind, Result, error};

use super::snapshot::Snapshot;
use super::{CommitFile, LogListing, commit_path};
use crate::store::Store;

/// A check of a remote log is trusted for this long, so that a prompt commit needs no further round trip.
const TRUSTED_FOR: Duration = Duration::from_secs(1);

/// The last version that a writer has read or written.
#[derive(Clone)]
pub struct Anchor {
    pub version: u64,
    /// The first bytes of its commit. `None` if only a checkpoint is left of it.
    start: Option<Bytes>,
    table_id: String,
    checked: Instant,
}

/// What has become of a writer's log.
enum Loss {
    Removed,
    Replaced,
    Cleaned,
}

impl Anchor {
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

    /// The usual half of a check, which is one request and can go beside others. `None` if the commit is gone.
    pub async fn look(&mut self, store: &Store) -> Result<Option<bool>> {
        self.checked = Instant::now();
        let Some(start) = &self.start else { return Ok(None) };
        let found =
            store.get_ranges(&commit_path(self.version), std::slice::from_ref(&(0..start.len() as u64))).await?;
        Ok(found.map(|parts| parts.first() == Some(start)))
    }

    /// The other half, given what [`Self::look`] found.
    pub fn conclude(&self, store: &Store, is_same: Option<bool>) -> Result<()> {
        self.loss(store, is_same)?.map_or(Ok(()), |loss| Err(self.explain(&loss)))
    }

    pub fn check(&mut self, store: &Store) -> Result<()> {
        let is_same = store.block(self.look(store))?;
        self.conclude(store, is_same)
    }

    /// Checks again, if the last check is no longer recent.
    pub fn check_before_put(&mut self, store: &Store) -> Result<()> {
        let recent = if store.is_local { TRUSTED_FOR / 50 } else { TRUSTED_FOR };
        if self.checked.elapsed() > recent { self.check(store) } else { Ok(()) }
    }

    /// Makes sure that the next version, which was just stored, went into this log. If it did not, it is removed.
    pub fn check_after_put(&mut self, store: &Store) -> Result<()> {
        if !store.is_local && self.checked.elapsed() <= TRUSTED_FOR {
            return Ok(());
        }
        let is_same = store.block(self.look(store))?;
        let Some(loss) = self.loss(store, is_same)? else { return Ok(()) };
        // To remove a commit that another has followed would leave a gap in a log that is read.
        if matches!(loss, Loss::Cleaned) || !store.block(store.exists(&commit_path(self.version + 2)))? {
            store.block(store.delete(&commit_path(self.version + 1)))?;
        }
        Err(self.explain(&loss))
    }

    fn loss(&self, store: &Store, is_same: Option<bool>) -> Result<Option<Loss>> {
        if let Some(is_same) = is_same {
            return Ok((!is_same).then_some(Loss::Replaced));
        }
        let latest = match Snapshot::latest(store) {
            Err(error) if error.kind() == ErrorKind::Table => None,
            latest => latest?,
        };
        let checkpoints = store.block(LogListing::read(store))?.checkpoints;
        Ok(match latest {
            None => Some(Loss::Removed),
            Some(latest)
                if latest.table_metadata().metadata.id() != self.table_id || latest.version() < self.version =>
            {
                Some(Loss::Replaced)
            }
            // Cleanup keeps the commit of the checkpoint that it stops at, and all later ones.
            Some(_) if checkpoints.range(self.version..=self.version + 1).next().is_some() => None,
            Some(_) => Some(Loss::Cleaned),
        })
    }

    fn explain(&self, loss: &Loss) -> Error {
        let (what, remedy) = match loss {
            Loss::Removed => ("was removed", "remove what is left of its folder, and start again to make a new one"),
            Loss::Replaced => ("was replaced by another", "start again to write to the new one"),
            Loss::Cleaned => ("moved on and its log was cleaned up", "start again"),
        };
        error!(Conflict, "the table {what} while this writer was at version {}; {remedy}", self.version)
    }
}
