//! The source's operator: thin wiring between timely and a table's change feed.
//!
//! ```text
//! log ─► follower thread ─► SplitEnumerator (worker 0) ─ control channel ─► SourceNode ─► fetch thread ─► updates
//!                              │     ▲                                     (each worker)
//!                      offsets ▼     └───────────────── done ───────────────────┘
//!                        the dataflow's sinks
//! ```
//!
//! Invariants:
//!
//! 1. Worker 0 alone reads the log and gives versions their epochs, so the workers agree on both.
//! 2. A worker's capability passes an epoch only once the worker has emitted all its updates up to that epoch.
//! 3. A source that has failed keeps its capability, so a failure never looks like the end of its input.
//! 4. A version's position is recorded in the epoch of its updates, and so is committed with them.

pub mod handle;
pub(crate) mod io;
mod node;
pub mod operators;
pub mod position;
pub(crate) mod shared;
mod split_enumerator;
mod version_epochs;
