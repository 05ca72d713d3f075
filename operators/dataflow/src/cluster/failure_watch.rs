//! How a [`Cluster`](super::Cluster) tells its sinks that some worker is lost.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use differential_deltalake_core::error::{Error, ErrorKind};
use timely::scheduling::SyncActivator;
use timely::worker::Worker;

/// Under this key, the workers' configuration holds a [`FailureWatch`].
pub const KEY: &str = "ddlake/watch";

#[derive(Default)]
struct WatchState {
    lost: Option<Error>,
    sinks: Vec<SyncActivator>,
    /// The workers whose sinks stopped only because another worker did.
    followers: HashSet<usize>,
}

/// Shared by the workers of one process.
#[derive(Clone, Default)]
pub struct FailureWatch(Arc<Mutex<WatchState>>);

impl FailureWatch {
    fn state(&self) -> MutexGuard<'_, WatchState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fails every sink of the process, now and later.
    pub fn lose(&self, error: Error) {
        let mut state = self.state();
        state.lost.get_or_insert(error);
        state.sinks.drain(..).for_each(|sink| sink.activate().unwrap_or_default());
    }

    pub fn of(worker: &Worker) -> Option<Self> {
        worker.config().get(KEY).cloned()
    }

    pub fn lost(&self) -> Option<Error> {
        self.state().lost.clone()
    }

    pub fn is_follower(&self, worker: usize) -> bool {
        self.state().followers.contains(&worker)
    }
}

/// One sink's view of the watch. There is none under timely's own `execute`.
pub struct FailureWatcher {
    watch: Option<FailureWatch>,
    worker: usize,
}

impl FailureWatcher {
    pub fn new(worker: &Worker, operator: &[usize]) -> Self {
        let watch = FailureWatch::of(worker);
        watch.iter().for_each(|watch| watch.state().sinks.push(worker.sync_activator_for(operator.to_vec())));
        Self { watch, worker: worker.index() }
    }

    pub fn lost(&self) -> Option<Error> {
        self.watch.as_ref()?.lost()
    }

    /// Notes that this worker's sink stopped with another's error.
    pub fn followed(&self, error: &Error) {
        if let Some(watch) = self.watch.as_ref().filter(|_| error.kind() == ErrorKind::Aborted) {
            watch.state().followers.insert(self.worker);
        }
    }
}
