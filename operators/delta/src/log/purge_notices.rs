//! What a writer must know of the purges that have run since it began.
//!
//! A purge removes files that no commit names, if they hold erased rows. It first commits their names. Any writer reads
//! that commit before it can make a later one, so no version ever names a file that a purge has removed.

use std::collections::HashSet;

use differential_deltalake_core::error::{Result, error};
use differential_deltalake_engine::log_requests::PURGE;

use super::{CommitFile, file_name};

#[derive(Default)]
pub struct PurgeNotices {
    /// How many commits of purges have been read. A rewrite that began before one of them must not be committed.
    pub count: u64,
    discarded: HashSet<String>,
}

impl PurgeNotices {
    /// Takes in a commit, and returns whether it is one of a purge.
    pub fn read(&mut self, commit: &CommitFile) -> bool {
        let notice = commit.info().and_then(|info| info.ddlake.as_ref()).filter(|_| commit.operation() == PURGE);
        self.discarded.extend(notice.iter().flat_map(|own| own.discarded.clone()));
        self.count += u64::from(notice.is_some());
        notice.is_some()
    }

    /// Refuses a commit that would name one of the discarded files.
    pub fn check<'a>(&self, paths: impl IntoIterator<Item = &'a String>) -> Result<()> {
        let Some(name) = paths.into_iter().map(|path| file_name(path)).find(|name| self.discarded.contains(*name))
        else {
            return Ok(());
        };
        Err(error!(Conflict, "a purge removed {name} while it waited for its commit; start again").retryable(true))
    }
}
