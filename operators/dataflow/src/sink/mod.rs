//! The sink's operators: thin wiring between timely, the state machines and the table.
//!
//! ```text
//! collection ─► route ─ exchange ─► write ◄─ mail ─► the other workers; the committer is on worker 0
//!                                     │ ▲
//!                                     ▼ │
//!                                 I/O threads
//! ```
//!
//! Updates travel on a timely stream, whose frontier says when an epoch is whole. Control messages
//! travel as *mail*, on a channel outside progress tracking. So they need no timestamp, a repair can
//! take any number of rounds inside one epoch, and a failure gets through whatever the frontier does.

mod coordinator;
pub mod handle;
mod io;
pub(crate) mod node;
pub mod operators;
mod routing;
pub mod run_reporter;
pub(crate) mod together;
