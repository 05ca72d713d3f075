//! Lists the log's commits and checkpoints.

use std::collections::BTreeSet;

use differential_deltalake_core::error::Result;

use super::{FOLDER, parse_name};
use crate::store::Store;

/// The versions that the log has files for.
#[derive(Default)]
pub struct LogListing {
    pub commits: BTreeSet<u64>,
    pub checkpoints: BTreeSet<u64>,
}

impl LogListing {
    pub async fn read(store: &Store) -> Result<Self> {
        let mut listing = Self::default();
        for path in store.list(FOLDER, usize::MAX, |_| true).await? {
            let Some((version, kind)) = parse_name(&path) else { continue };
            if kind == "json" {
                listing.commits.insert(version);
            } else if kind.starts_with("checkpoint.") {
                listing.checkpoints.insert(version);
            }
        }
        if let Some(commits) = store.log.catalog_commits().await? {
            // A file that the catalog has not ratified is no version.
            listing.commits.retain(|version| *version <= commits.latest);
            listing.checkpoints.retain(|version| *version <= commits.latest);
            listing.commits.extend(commits.ratified.iter().map(|commit| commit.version));
        }
        Ok(listing)
    }

    pub fn latest(&self) -> Option<u64> {
        self.commits.last().max(self.checkpoints.last()).copied()
    }
}
