//! The clock that hands out epochs when several inputs share one timeline. Only worker 0's clock assigns epochs.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::{Rc, Weak};

use timely::dataflow::Scope;
use timely::progress::Timestamp;
use timely::scheduling::Activator;

use super::activators::Activators;
use super::{find_or_create, worker_key};

thread_local! {
    /// For each worker, the counter of all its dataflows that read or import a shared table.
    static SHARED_COUNTERS: RefCell<HashMap<usize, Weak<EpochCounter>>> = RefCell::default();
}

#[derive(Default)]
struct EpochCounter {
    /// The first epoch that no input has taken.
    next: Cell<Option<i64>>,
    /// The sources to wake when `next` moves.
    subscribers: Activators,
}

/// One dataflow's clock.
#[derive(Default)]
pub struct EpochClock {
    own: EpochCounter,
    /// Replaces `own` once the dataflow reads or imports a shared table.
    shared: OnceCell<Rc<EpochCounter>>,
    snapshot_epoch: Cell<Option<i64>>,
}

impl EpochClock {
    /// Switches to the counter that all the worker's shared tables use.
    pub fn share<T: Timestamp>(&self, scope: Scope<'_, T>) {
        self.shared.get_or_init(|| SHARED_COUNTERS.with_borrow_mut(|all| find_or_create(all, worker_key(scope))));
    }

    pub fn is_shared(&self) -> bool {
        self.shared.get().is_some()
    }

    fn counter(&self) -> &EpochCounter {
        self.shared.get().map_or(&self.own, |shared| shared)
    }

    /// Wakes an operator whenever the clock advances.
    pub fn subscribe(&self, activator: Activator) {
        self.counter().subscribers.add(activator);
    }

    pub fn next_epoch(&self) -> i64 {
        self.counter().next.get().unwrap_or(i64::MIN)
    }

    /// Marks the epochs before `next` as taken.
    pub fn advance_to(&self, next: i64) {
        if next > self.next_epoch() {
            self.counter().next.set(Some(next));
            self.counter().subscribers.activate_all();
        }
    }

    /// Reserves and returns the epoch of the dataflow's snapshots, which is at least `least`.
    pub fn reserve_snapshot_epoch(&self, least: i64) -> i64 {
        let epoch = self.snapshot_epoch.get().unwrap_or(self.next_epoch()).max(least);
        self.snapshot_epoch.set(Some(epoch));
        self.advance_to(epoch.saturating_add(1));
        epoch
    }
}
