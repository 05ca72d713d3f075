//! The sink's operators: thin wiring between timely, the engine's state machines and the table.
//!
//! ```text
//! collection ─► route ─ exchange ─► write ◄─ control channel ─► the other workers; the committer is on worker 0
//!                                     │ ▲
//!                                     ▼ │
//!                                 I/O threads
//! ```
//!
//! Updates travel on a timely stream, whose frontier says when an epoch is complete. Control messages travel on a
//! channel outside progress tracking. So they need no timestamp, an index repair can take any number of rounds inside
//! one epoch, and a failure gets through whatever the frontier does.

mod coordinator;
mod delete_marks;
mod end_of_input;
pub mod handle;
mod history;
mod io;
mod job_thread;
pub(crate) mod multi_sink;
pub(crate) mod node;
pub mod operators;
mod progress;
mod routing;
pub mod run_reporter;
mod timer;
mod wiring;
mod writer_driver;
