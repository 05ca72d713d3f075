//! The messages of a reshuffle, which an `append` needs for an epoch with retractions.

use serde::{Deserialize, Serialize};

use crate::chunk::Chunk;

/// The messages by which writers send unpartitioned rows to their owners.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reshuffle {
    Rows {
        from: usize,
        chunk: Chunk,
    },
    /// Acknowledges `Rows`.
    Taken,
    /// The sender has no more rows for the barrier that ends at `upper`.
    Ended {
        upper: i64,
    },
}
