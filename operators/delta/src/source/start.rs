//! Resolves a source's options to the version that it starts from.

use differential_deltalake_core::error::{Result, bail};

use crate::history::{EpochVersion, History};
use crate::log::snapshot::Snapshot;
use crate::log::{CommitFile, LogListing};
use crate::source::options::{SourceConfig, SourceStart};
use crate::store::Store;

/// Ends the errors that advise a later snapshot. It says how to get one when a sink's stored position overrides the
/// options.
pub const SNAPSHOT_AGAIN: &str =
    "which a mirror does with `on_restart = reconcile`, and any other mode with a new table";

/// The version of the snapshot, or of the first changes.
pub fn first_version(store: &Store, options: &SourceConfig, latest: u64) -> Result<u64> {
    Ok(match options.start {
        SourceStart::Latest => options.until.map_or(latest, |until| until.min(latest)),
        SourceStart::Version(version) | SourceStart::Changes(version) => version,
        SourceStart::Time(time) => {
            let history = History::read_from(store)?;
            // Writers' clocks may differ, so treat a version as no older than any version before it.
            let until =
                history.versions().iter().take_while(|version| version.time.is_none_or(|written| written <= time));
            let Some(version) = until.filter(|version| version.time.is_some()).last() else {
                let time = chrono::DateTime::<chrono::Utc>::from(time).to_rfc3339();
                bail!(
                    Options,
                    "the log has no version from {time} or earlier; `ddlake history` lists those that it has"
                )
            };
            version.version
        }
        SourceStart::Epoch(epoch) => match History::read_from(store)?.app_id(&options.app_id).version_at(epoch) {
            EpochVersion::Exact(version) => version,
            EpochVersion::Between { before, after } => bail!(
                Options,
                "epoch {epoch} was committed together with later ones; read version {before} or {after}, or write with \
                 `trigger = epoch`"
            ),
            EpochVersion::Pending => {
                bail!(
                    Options,
                    "the stream {:?} has not committed epoch {epoch}; name another epoch or `app_id`, of those that `ddlake history` lists",
                    options.app_id
                )
            }
            EpochVersion::Expired => bail!(Options, "the log no longer goes back to epoch {epoch}; name a later one"),
        },
    })
}

/// If a purge has removed `version`, and the oldest one that is left has the same rows, this gives that one and the hash of
/// the removed commit.
pub fn purged_version(store: &Store, version: u64) -> Result<Option<(u64, u64)>> {
    let listing = store.block(LogListing::read(store))?;
    let Some(&oldest) = listing.commits.first().filter(|oldest| version < **oldest) else { return Ok(None) };
    let commit = store.block(CommitFile::read(store, oldest))?;
    Ok(commit.and_then(|commit| Some((oldest, *commit.unchanged().get((oldest - version - 1) as usize)?))))
}

/// As [`snapshot`], but it loads the version that stands for a [purged one](purged_version). That one's commit changes no row.
pub fn snapshot_like(store: &Store, version: u64, latest: &Snapshot) -> Result<Snapshot> {
    snapshot(store, version, latest).or_else(|error| match purged_version(store, version)? {
        Some((oldest, _)) => snapshot(store, oldest, latest),
        None => Err(error),
    })
}

/// Loads a version, with an error that explains why if the log does not have it.
pub fn snapshot(store: &Store, version: u64, latest: &Snapshot) -> Result<Snapshot> {
    if version == latest.version() {
        return Ok(latest.clone());
    } else if version > latest.version() {
        bail!(Options, "the table has no version {version}; its latest is {}", latest.version());
    }
    Snapshot::at(store, version).or_else(|error| {
        let listing = store.block(LogListing::read(store))?;
        match listing.checkpoints.first().filter(|oldest| version < **oldest && !listing.commits.contains(&0)) {
            Some(oldest) => bail!(
                Table,
                "the log has been cleaned up to version {oldest}, and version {version} is needed; begin from a later \
                 snapshot, {SNAPSHOT_AGAIN}"
            ),
            None => Err(error),
        }
    })
}
