//! The sink's logic as plain state machines: events in, effects out. No timely, no `async`, no I/O.
//!
//! ```text
//! updates ─ fingerprint ─ exchange ─► Writer (each worker) ─ reports ─► Committer (one) ─► version N+1
//!                                       ▲                                   │
//!                                       └─── barriers, scans, durability ───┘
//! ```
//!
//! A *fingerprint* is a 128-bit hash of a row's key, or of the whole row if there is no key. The [`partitioner`] routes
//! each update to the [`writer`] that *owns* its fingerprint. The [`committer`] sends a *barrier* to ask the writers
//! for an interval of epochs, and commits the *changesets* that they report.
//!
//! The frontiers, lowest first:
//!
//! - *stored*: the `upper` in the table's `txn` action. A restart resumes here.
//! - *durable*: every change before it is in the table. Only empty epochs lie between this and the stored frontier.
//! - *barrier*: the writers have been asked for every update before it.
//! - *input*: timely's frontier. No update before it can still arrive.
//!
//! Invariants:
//!
//! 1. A fingerprint has one owner, whose row index holds every location of that key or row. A retraction meets all
//!    the updates of its fingerprint and epoch there.
//! 2. Only the committer makes barriers. Their intervals are adjacent, and every writer reports on each, even if it is
//!    empty.
//! 3. A writer applies a barrier only when its own input frontier has passed it and no scan is in progress.
//! 4. Intervals are committed in order, each only once every file that it names is stored.
//! 5. A version is retried with the same bytes until the committer knows whose commit it holds.
//! 6. The committer reads every foreign commit. It calls updates durable only after a commit, or after a read of the
//!    log that began after they were applied.
//! 7. A writer keeps the fingerprints of the rows that it deleted until the delete is durable, so that it can find
//!    them again in files that another program rewrote. In `upsert` it keeps the updates too, so that it can apply
//!    them again after another program's edit.
//! 8. When the sink itself rewrites files, the committer translates deletes at the rows' old locations until every
//!    writer has applied the row remap. So no barrier waits for a remap.
//! 9. A barrier has one schema, which the committer has settled before any writer applies it.
//! 10. A writer's live row is in its memory, or in a run of the stored index, or in both. Before a pass, the live rows
//!     of all its keys are in memory.
//! 11. The state that a commit names is the sum of the dataflow's stored collections before the commit's frontier. A run
//!     that restores it commits nothing until the view that it gives has been checked.
//!
//! Messages between two workers arrive in the order sent. Nothing else is assumed about their timing.

pub mod backpressure;
mod chunk;
pub mod committer;
pub mod compaction;
pub mod log_requests;
pub mod message;
pub mod partitioner;
pub mod restart;
mod row_index;
#[cfg(test)]
mod simulation;
pub mod timeline;
pub mod write_modes;
pub mod writer;
