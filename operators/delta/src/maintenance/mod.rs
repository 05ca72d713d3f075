//! What keeps a table fast, small and sound: compaction, Z-order, vacuum, log cleanup, checks, advice and restores.
//!
//! A sink runs the first four by itself. On demand, only a restore claims the table, so the others are safe
//! beside a live sink.

pub mod advise;
mod file_overlap;
pub mod inline_vectors;
mod log_cleanup;
pub mod progress;
pub mod restore;
mod unreferenced_files;
pub mod vacuum;
pub mod verify;
mod verify_statistics;
pub mod widen;

use differential_deltalake_core::error::Result;
use differential_deltalake_core::options::TableLocation;

use crate::runtime;
use crate::store::Store;

/// Runs a command on a thread of the library's own.
pub(crate) fn on_table<T: Send>(
    location: &TableLocation,
    command: impl FnOnce(&Store) -> Result<T> + Send,
) -> Result<T> {
    runtime::apart(|| command(&Store::open(location)?)).map_err(|error| error.at(location))
}
