//! Table maintenance: vacuum, log cleanup, verification, advice, restore and migrations. See also `compaction`.
//!
//! A sink runs compaction, Z-order, vacuum and log cleanup by itself. Of the commands, only a restore fences the
//! table's writers, so the others are safe beside a live sink.

pub mod advise;
mod file_overlap;
pub mod inline_vectors;
pub(crate) mod log_cleanup;
pub mod progress;
pub mod restore;
pub(crate) mod table_files;
pub(crate) mod unreferenced_files;
pub mod vacuum;
pub mod verify;
mod verify_statistics;
pub mod widen;

use differential_deltalake_core::error::Result;
use differential_deltalake_core::options::TableLocation;

use crate::runtime;
use crate::store::Store;

/// Opens a table's store, and runs a command on a thread that the library owns.
pub(crate) fn on_table<T: Send>(
    location: &TableLocation,
    command: impl FnOnce(&Store) -> Result<T> + Send,
) -> Result<T> {
    runtime::on_own_thread(|| command(&Store::open(location)?)).map_err(|error| error.at(location))
}
