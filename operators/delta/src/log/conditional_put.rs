//! Puts a commit if its version is absent, and checks that the store honours that condition.

use std::time::Duration;

use bytes::Bytes;
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_engine::log_requests::PutOutcome;

use super::{CommitFile, commit_path};
use crate::store::{Store, no_conditional_put};
use crate::stream::side_files;

const MAX_PUTS: u32 = 8;

/// Retries the put of a commit until the version is known to exist. Returns `None` if the store confirmed the put, and
/// otherwise the commit that is there, which may still be ours.
pub async fn put_commit(store: &Store, version: u64, bytes: &Bytes) -> Result<Option<CommitFile>> {
    let mut cause = String::from("it exists, yet is absent");
    for tries in 0..MAX_PUTS {
        match store.put_if_absent(&commit_path(version), bytes.clone()).await? {
            PutOutcome::Stored => return Ok(None),
            PutOutcome::Exists => {}
            PutOutcome::Unclear(error) => cause = error.to_string(),
        }
        if let Some(commit) = CommitFile::read(store, version).await? {
            return Ok(Some(commit));
        }
        tokio::time::sleep(Duration::from_millis(20 << tries)).await;
    }
    bail!(
        Storage,
        "version {version} could not be committed in {MAX_PUTS} tries ({cause}); once the store works, start again"
    )
}

/// Checks that the store honours put-if-absent, by requiring it to refuse a second put. Some stores accept the
/// condition and ignore it.
pub async fn check_conditional_put(store: &Store) -> Result<()> {
    if store.is_local {
        return Ok(());
    }
    let (path, mut stored) = (format!("{}/probe", side_files::FOLDER), false);
    for tries in 1.. {
        match store.put_if_absent(&path, Bytes::from_static(b"put if absent\n")).await? {
            PutOutcome::Exists => break,
            PutOutcome::Stored if stored => return Err(no_conditional_put()),
            PutOutcome::Stored => stored = true,
            PutOutcome::Unclear(error) if tries >= MAX_PUTS => return Err(error),
            PutOutcome::Unclear(_) => tokio::time::sleep(Duration::from_millis(10 << tries)).await,
        }
    }
    Ok(())
}
