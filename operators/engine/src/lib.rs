//! The sink's logic as plain state machines: events in, effects out. No timely, no `async`, no I/O.
//!
//! ```text
//! updates ─ fingerprint ─ exchange ─► Writer (each worker) ─ reports ─► Committer (one) ─► version N+1
//!                                       ▲                                   │
//!                                       └──── cuts, scans, durability ──────┘
//! ```
//!
//! The frontiers, lowest first:
//!
//! - *stored*: the `upper` in the table's `txn` action. A restart resumes here.
//! - *durable*: every change before it is in the table. Only empty epochs lie between the two.
//! - *cut*: every update before it has been asked of the writers.
//! - *input*: timely's frontier. No update before it can still arrive.
//!
//! Invariants:
//!
//! 1. A fingerprint has one owner, whose index holds every place of that key or row. A retraction meets all
//!    the updates of its fingerprint and epoch there.
//! 2. The committer alone cuts intervals. They are adjacent, and every writer reports on each, even if empty.
//! 3. A writer applies a cut only when its own input frontier has passed it and no scan is under way.
//! 4. Intervals are committed in order, each only once every file that it names is stored.
//! 5. A version is tried with the same bytes until it is known whose commit it holds.
//! 6. No foreign commit is passed over unread. Updates are called durable only by a commit, or by a read of the log
//!    that began after they were applied.
//! 7. A writer keeps the fingerprints of the rows it deleted until that is durable, so that it can
//!    find them again in files that another program rewrote. In `upsert` it keeps the updates too, so that it can
//!    apply them again after another program's edit.
//! 8. Where the sink itself moves rows, the committer translates deletes of their old places until every
//!    writer has taken in the move. So no cut waits for one.
//! 9. A cut has one schema, which the committer has settled before any writer applies it.
//!
//! Messages between two workers arrive in the order sent. Nothing else is assumed of their timing.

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
pub mod write_modes;
pub mod writer;
