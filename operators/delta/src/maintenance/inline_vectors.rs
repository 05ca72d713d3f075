//! Migrates the inline deletion vectors that format 1 wrote into the log.
//!
//! Spark's VACUUM fails on an inline vector, both in a live file's `add` and in a recent `remove`. So each live vector
//! is moved into a file, and then a checkpoint drops the vectors of the `remove` actions.

use std::collections::HashSet;

use differential_deltalake_core::error::Result;
use differential_deltalake_core::options::SinkConfig;
use differential_deltalake_engine::compaction::vector_limit;
use differential_deltalake_engine::log_requests::OPTIMIZE;

use crate::compaction::optimize::Optimize;
use crate::log::actions::{Action, Add, Provenance};
use crate::log::checkpoint_file;
use crate::log::head::TableHead;
use crate::log::live_files::LiveFiles;
use crate::log::snapshot::{Removal, Snapshot};
use crate::runtime;
use crate::store::Store;

/// Replaces all inline vectors, without changing a row. It does nothing to a table that has none.
pub fn replace(store: &Store, options: &SinkConfig) -> Result<()> {
    let mut head = TableHead::of(store, &Snapshot::existing(store)?)?;
    if head.files.values().any(Add::has_inline_vector) {
        purge_past_limit(store, &mut head, options)?;
        head.prepare()?;
        while !try_to_move(store, &mut head)? {}
    }
    let latest = Snapshot::existing(store)?;
    let has_inline = |found: &mut bool, removal: Removal| {
        *found |= removal.deletion_vector.is_some_and(|vector| vector.is_inline());
    };
    if latest.removals(has_inline)? { checkpoint_file::write(store, &latest) } else { Ok(()) }
}

/// Rewrites files until the remaining vectors fit `max_files_with_vectors`, towards which inline ones did not count. If
/// the table no longer allows deletion vectors, it rewrites every file that has one.
pub(super) fn purge_past_limit(store: &Store, head: &mut TableHead, options: &SinkConfig) -> Result<()> {
    let with_vectors: Vec<_> = head.files.values().filter(|add| add.deletion_vector.is_some()).cloned().collect();
    let files = store.block(LiveFiles::default().adopt(store, &head.table_metadata.layout()?, with_vectors))?;
    let costs = files.iter().map(|live| (live.live_bytes(), live.file.id)).collect();
    let purged: HashSet<_> = if head.table_metadata.has_vectors() {
        vector_limit::to_purge(costs, options.max_files_with_vectors.unwrap_or(usize::MAX)).into_iter().collect()
    } else {
        files.iter().map(|live| live.file.id).collect()
    };
    let paths = files.iter().filter(|live| purged.contains(&live.file.id)).map(|live| live.file.path.clone());
    Optimize::for_sink(options).purge(store, head, &paths.collect()).map(drop)
}

/// Makes one attempt to commit the inline vectors as a file. Returns whether no live file has an inline vector now.
fn try_to_move(store: &Store, head: &mut TableHead) -> Result<bool> {
    let old: Vec<_> = head.files.values().filter(|add| add.has_inline_vector()).cloned().collect();
    if old.is_empty() {
        return Ok(true);
    }
    let files = store.block(LiveFiles::default().adopt(store, &head.table_metadata.layout()?, old.clone()))?;
    let new = old.iter().zip(&files).map(|(add, live)| {
        (Add { data_change: false, deletion_vector: None, ..add.clone() }, live.file.rows, &*live.dead)
    });
    let (new, now) = (head.stage_vectors(new.collect())?, runtime::now());
    let removes = old.iter().map(|add| Action::Remove(add.remove(now, false)));
    head.try_commit(OPTIMIZE, Provenance::default(), removes.chain(new.iter().map(Action::Add)).collect())
}
