//! What keeps a table fast, small and sound: compaction, Z-order, vacuum, log cleanup, checks, advice and restores.
//!
//! A sink runs the first four by itself. On demand, only a restore claims the table, so the others are safe
//! beside a live sink.

mod advise;
mod bounds;
mod changes;
pub(crate) mod inline_vectors;
pub(crate) mod jobs;
mod log_cleanup;
mod optimize;
mod overlap;
mod progress;
mod restore;
mod rewrite;
mod sort;
pub(crate) mod vacuum;
mod verify;
mod waste;
#[cfg(feature = "sql")]
pub(crate) mod widen;
mod zorder;

pub use advise::{Advise, Finding};
pub use optimize::{Optimize, Optimized};
pub use progress::Progress;
pub use restore::{Restore, Restored};
pub use vacuum::{Vacuum, Vacuumed};
pub use verify::{Verified, Verify};

use crate::error::Result;
use crate::options::TableLocation;
use crate::table::runtime;
use crate::table::store::Store;

/// Runs a command on a thread of the library's own.
fn on_table<T: Send>(location: &TableLocation, command: impl FnOnce(&Store) -> Result<T> + Send) -> Result<T> {
    runtime::apart(|| command(&Store::open(location)?)).map_err(|error| error.at(location))
}
