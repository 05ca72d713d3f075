//! Failure detection inside one process of a [`Cluster`](super::Cluster).
//!
//! The watch tells sinks and sources that a worker is lost, and tells the cluster which worker's error came first.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use differential_deltalake_core::error::{Error, ErrorKind};
use timely::scheduling::SyncActivator;
use timely::worker::Worker;

/// The key of the [`FailureWatch`] in the workers' configuration.
pub(super) const KEY: &str = "ddlake/watch";

/// Where a worker's error came from. The cluster returns the error whose origin sorts first.
///
/// A peer's copy of an error can differ from the original: a sink puts its table's name before an error that the
/// program gave it. Preferring the original makes the result the same for any number of workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ErrorOrigin {
    /// No other worker's error stopped this worker.
    Own,
    /// The worker received another worker's error, which names the cause.
    PeerError,
    /// The worker only learned that another one had stopped.
    PeerAbort,
}

#[derive(Default)]
struct WatchState {
    lost: Option<Error>,
    /// The sink and source operators to wake when a worker is lost.
    operators: Vec<SyncActivator>,
    /// The workers that a peer's error stopped.
    origins: HashMap<usize, ErrorOrigin>,
}

/// The failure state that the workers of one process share.
#[derive(Clone, Default)]
pub struct FailureWatch(Arc<Mutex<WatchState>>);

impl FailureWatch {
    fn state(&self) -> MutexGuard<'_, WatchState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fails every sink and source of the process, including those that are built later.
    pub(super) fn fail_all(&self, error: Error) {
        let mut state = self.state();
        state.lost.get_or_insert(error);
        for operator in state.operators.drain(..) {
            // An error means that the operator's worker has ended, and needs no waking.
            operator.activate().unwrap_or_default();
        }
    }

    /// Returns `None` unless a [`Cluster`](super::Cluster) started the worker.
    pub fn of(worker: &Worker) -> Option<Self> {
        worker.config().get(KEY).cloned()
    }

    /// Returns the error that says which worker or process was lost, if any was.
    pub fn lost(&self) -> Option<Error> {
        self.state().lost.clone()
    }

    pub(super) fn error_origin(&self, worker: usize) -> ErrorOrigin {
        self.state().origins.get(&worker).copied().unwrap_or(ErrorOrigin::Own)
    }
}

/// One operator's view of the watch. It does nothing under timely's own `execute`, where there is no watch.
pub(crate) struct FailureWatcher {
    watch: Option<FailureWatch>,
    worker: usize,
}

impl FailureWatcher {
    pub fn new(worker: &Worker, operator: &[usize]) -> Self {
        let watch = FailureWatch::of(worker);
        if let Some(watch) = &watch {
            watch.state().operators.push(worker.sync_activator_for(operator.to_vec()));
        }
        Self { watch, worker: worker.index() }
    }

    pub fn lost(&self) -> Option<Error> {
        self.watch.as_ref()?.lost()
    }

    /// Records that another worker's error stopped this operator.
    pub fn on_peer_error(&self, error: &Error) {
        let Some(watch) = &self.watch else { return };
        let origin = if error.kind() == ErrorKind::Aborted { ErrorOrigin::PeerAbort } else { ErrorOrigin::PeerError };
        let mut state = watch.state();
        let known = state.origins.entry(self.worker).or_insert(origin);
        *known = origin.max(*known);
    }
}
