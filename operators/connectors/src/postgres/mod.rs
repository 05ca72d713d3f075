//! Keeps PostgreSQL's tables in Delta tables, by logical replication.
//!
//! ```text
//! catalog ─► plan ─► start ─┬─ snapshot (a thread for each connection) ─┐
//!                           └─ stream ─ decoder (one thread) ─ epochs ──┴─► session (worker 0) ─► a sink for each table
//! ```
//!
//! 1. An epoch holds whole transactions, and ends at the same position of the log in every table.
//! 2. Each table stores its position with its rows, and skips the transactions before it.
//! 3. The slot is told only of a position up to which every table is durable, and that the file of progress has.
//! 4. A table never goes on from a position that the slot has passed.

mod api;
mod background;
mod catalog;
mod changes;
mod client;
mod decoder;
mod definition;
pub(crate) mod inputs;
mod pgoutput;
mod plan;
mod progress;
mod replication;
mod session;
mod slot;
mod snapshot;
mod start;
mod stream;
mod table_writer;
mod unchanged;
mod values;
mod watch;

pub use api::{Replica, Replicate};
pub use replication::Replication;

use crate::job::is_database_url as is_url;
