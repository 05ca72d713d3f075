//! The dataflow context, through which the sources and sinks of one dataflow find each other on one worker.
//!
//! The context is thread-local and is looked up by scope, so a program cannot forget to connect them.
//!
//! | Part | Job |
//! |---|---|
//! | `SinkRegistry` | Gives sources the sinks' resume state and backpressure, and gives sinks the sources' offsets |
//! | `StateRegistry` | Gives sinks the stored collections, and gives those the state to restore |
//! | `FailurePropagator` | Passes the first error to the sinks, and to dataflows that import a shared table |
//! | `EpochClock` | Hands out epochs when several inputs share one timeline |
//! | `SourceConstraints` | Checks what the sources must agree on, or must not share |

mod activators;
mod clock;
mod constraints;
mod failure;
mod sinks;
mod state;

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::hash::Hash;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use differential_deltalake_core::error::{Error, Result};
use timely::dataflow::Scope;
use timely::progress::Timestamp;
use timely::scheduling::Activator;

use self::activators::Activators;
use self::clock::EpochClock;
use self::constraints::SourceConstraints;
use self::failure::FailurePropagator;
pub(crate) use self::sinks::ClaimedStream;
use self::sinks::SinkRegistry;
use self::state::StateRegistry;
pub(crate) use self::state::{RestoredState, StateStart};
use crate::sink::node::SinkNode;
use crate::sink::run_reporter::RunReporter;

thread_local! {
    /// Keyed by worker and dataflow.
    static CONTEXTS: RefCell<HashMap<(usize, usize), Weak<DataflowContext>>> = RefCell::default();
}

/// Identifies the worker of `scope`. One thread can run several workers, so the thread alone does not.
fn worker_key<T: Timestamp>(scope: Scope<'_, T>) -> usize {
    Rc::as_ptr(&scope.activations()).addr()
}

/// Returns the live value under `key`, or registers a new one. The registry keeps no value alive.
fn find_or_create<K: Eq + Hash, V: Default>(registry: &mut HashMap<K, Weak<V>>, key: K) -> Rc<V> {
    registry.retain(|_, value| value.strong_count() > 0);
    let entry = registry.entry(key).or_default();
    let value = entry.upgrade().unwrap_or_default();
    *entry = Rc::downgrade(&value);
    value
}

/// The state that the sources and sinks of one dataflow share on one worker.
#[derive(Default)]
pub struct DataflowContext {
    pub sinks: SinkRegistry,
    pub(crate) sources: Activators,
    pub(crate) state: StateRegistry,
    failure: FailurePropagator,
    pub(crate) clock: EpochClock,
    pub(crate) constraints: SourceConstraints,
    /// Whether something other than a Delta source, such as a file feeder, also takes epochs from the clock.
    pub has_feeder: Cell<bool>,
    /// On worker 0, the run of the job whose sink is about to be built. The sink reports to that.
    pub job: OnceCell<Arc<RunReporter>>,
}

impl DataflowContext {
    /// Returns the context of the dataflow that `scope` belongs to.
    pub fn of<T: Timestamp>(scope: Scope<'_, T>) -> Rc<Self> {
        CONTEXTS.with_borrow_mut(|contexts| find_or_create(contexts, (worker_key(scope), scope.addr()[0])))
    }

    /// Registers a sink, and aborts it if the dataflow has already failed.
    pub(crate) fn add_sink(&self, node: &Rc<RefCell<SinkNode>>, write_operator: Activator) {
        self.sinks.add(node, write_operator);
        if let Some(error) = self.failure.error() {
            node.borrow_mut().abort(error.clone());
        }
    }

    /// Registers a dataflow that imports this one's shared table, so that it fails when this one does.
    pub(crate) fn add_importer(&self, importer: &Rc<Self>) {
        self.failure.add_importer(importer);
    }

    /// Returns the error of any source or sink of the dataflow.
    pub fn check(&self) -> Result<()> {
        self.failure.error().cloned().or_else(|| self.sinks.first_error()).map_or(Ok(()), Err)
    }

    /// Whether no sink applies backpressure.
    pub fn accepts_input(&self) -> bool {
        self.sinks.accept_input()
    }

    /// Fails the dataflow's sinks, importers and sources. Only the first call has an effect.
    pub fn fail(&self, error: &Error) {
        self.failure.propagate(error, &self.sinks, &self.sources);
    }

    /// Whether the sources take their epochs from the clock. A lone source uses its table's version numbers.
    pub(crate) fn uses_clock(&self) -> bool {
        self.clock.is_shared() || self.has_feeder.get() || self.sources.count() > 1
    }

    /// Returns the first epoch that no input has taken.
    pub fn next_epoch(&self) -> i64 {
        self.clock.next_epoch()
    }

    /// Marks the epochs before `next` as taken.
    pub fn advance_clock(&self, next: i64) {
        self.clock.advance_to(next);
    }

    /// Reserves and returns the epoch of the dataflow's snapshots, which is at least `least`.
    pub fn reserve_snapshot_epoch(&self, least: i64) -> i64 {
        self.clock.reserve_snapshot_epoch(least)
    }
}
