//! A replication that runs beside a dataflow, which reads its Delta tables.
//!
//! The log does not have an update's old row, and a join or an aggregate must retract it. The Delta table has it, on disk.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use differential_deltalake_core::error::{Error, ErrorKind, Result, catch_panic};
use differential_deltalake_delta::maintenance::progress::Progress;
use differential_deltalake_delta::runtime;

use super::client::StopSignal;
use super::replication::Replication;
use crate::job::Observer;

/// The first error of some replications.
pub type Failure = Arc<OnceLock<Error>>;

/// Passes notes on to `outer`, and decides by itself when it is interrupted.
pub struct Supervised {
    pub outer: Arc<dyn Observer>,
    pub shows_progress: bool,
    pub stop: StopSignal,
}

impl Observer for Supervised {
    fn note(&self, note: &str) {
        self.outer.note(note);
    }

    fn progress(&self, progress: Progress) {
        if self.shows_progress {
            self.outer.progress(progress);
        }
    }

    fn feeding(&self) {
        self.outer.feeding();
    }

    fn interrupted(&self) -> bool {
        (self.stop)()
    }
}

/// Dropping it ends the replication.
pub struct Follower {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Follower {
    /// Follows the database, whose tables must have been copied.
    pub fn start(replication: &Replication, outer: Arc<dyn Observer>, failure: Failure) -> Result<Self> {
        let (mut replication, stop) = (replication.clone(), Arc::<AtomicBool>::default());
        (replication.follow, replication.resnapshot) = (true, Vec::new());
        let is_stopped = stop.clone();
        let observer =
            Arc::new(Supervised { outer, shows_progress: false, stop: Arc::new(move || is_stopped.load(SeqCst)) });
        let run = move || {
            catch_panic(ErrorKind::Aborted, || replication.run(observer))
                .map_or_else(|error| _ = failure.set(error), drop)
        };
        Ok(Self { stop, thread: Some(runtime::spawn("ddlake-replicate", run)?) })
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.stop.store(true, SeqCst);
        // The thread reports its own failure.
        _ = self.thread.take().map(JoinHandle::join);
    }
}
