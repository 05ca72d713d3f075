//! What the sources and sinks of one dataflow know of each other, on one worker.
//!
//! They find each other here, so no program can forget to connect them. A source resumes from its sinks' offsets,
//! waits for their room, and fails them when it fails.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::rc::{Rc, Weak};

use differential_deltalake_core::error::{Error, Result};
use differential_deltalake_core::options::Restart;
use differential_deltalake_engine::message::{Offset, ToCommitter};
use timely::dataflow::Scope;
use timely::progress::Timestamp;
use timely::scheduling::Activator;

use crate::sink::node::SinkNode;

/// Stands for all the dataflows of a worker.
const ALL: usize = usize::MAX;

thread_local! {
    /// By worker and dataflow.
    static CONTEXTS: RefCell<HashMap<(usize, usize), Weak<DataflowContext>>> = RefCell::default();
}

/// Where a sink's stream stood when it was claimed.
pub struct ClaimedStream {
    pub restart: Restart,
    pub mirrors: bool,
    pub frontier: i64,
    pub offsets: BTreeMap<String, String>,
}

#[derive(Default)]
pub struct DataflowContext {
    sinks: RefCell<Vec<Weak<RefCell<SinkNode>>>>,
    sources: RefCell<Vec<Activator>>,
    /// The dataflows that import a table which this one reads.
    importers: RefCell<Vec<Weak<DataflowContext>>>,
    failure: OnceCell<Error>,
    /// The worker's own circuit, if this dataflow shares a table and so keeps that one's time.
    shared: OnceCell<Rc<DataflowContext>>,
    /// Where several sources count together, the next epoch that is free. Only worker 0 counts.
    next: Cell<Option<i64>>,
    /// The epoch of this dataflow's snapshots.
    base: Cell<Option<i64>>,
    /// Whether something that is no source takes epochs too.
    pub has_feeder: Cell<bool>,
    /// The sources that keep time by `next`.
    followers: RefCell<Vec<Activator>>,
    /// What its sources must agree on, or must not share.
    pub facts: RefCell<HashMap<String, String>>,
}

impl DataflowContext {
    pub fn of<T: Timestamp>(scope: Scope<'_, T>) -> Rc<Self> {
        Self::find(scope, scope.addr()[0])
    }

    fn find<T: Timestamp>(scope: Scope<'_, T>, dataflow: usize) -> Rc<Self> {
        CONTEXTS.with_borrow_mut(|all| {
            all.retain(|_, context| context.strong_count() > 0);
            let known = all.entry((Rc::as_ptr(&scope.activations()).addr(), dataflow)).or_default();
            let context = known.upgrade().unwrap_or_default();
            *known = Rc::downgrade(&context);
            context
        })
    }

    pub(super) fn add_sink(&self, node: &Rc<RefCell<SinkNode>>) {
        self.sinks.borrow_mut().push(Rc::downgrade(node));
        self.failure.get().into_iter().for_each(|error| node.borrow_mut().abort(error.clone()));
    }

    pub fn add_source(&self, activator: Activator) {
        self.sources.borrow_mut().push(activator);
    }

    pub fn wake_sources(&self) {
        self.sources.borrow().iter().for_each(Activator::activate);
    }

    fn sinks(&self) -> Vec<Rc<RefCell<SinkNode>>> {
        self.sinks.borrow().iter().filter_map(Weak::upgrade).collect()
    }

    pub fn has_sinks(&self) -> bool {
        !self.sinks.borrow().is_empty()
    }

    /// `None` until all have been claimed.
    pub fn stood(&self) -> Option<Vec<ClaimedStream>> {
        let stood = |node: &Rc<RefCell<SinkNode>>| {
            let node = node.borrow();
            let start = node.start.as_ref()?;
            let restart = node.options.on_restart.unwrap_or(Restart::Resume);
            Some(ClaimedStream {
                restart,
                mirrors: node.options.write_mode.mirrors(),
                frontier: start.beginning.start,
                offsets: start.offsets.clone(),
            })
        };
        self.sinks().iter().map(stood).collect()
    }

    pub fn has_room(&self) -> bool {
        self.sinks().iter().all(|node| {
            node.borrow().outcome.is_some() || (node.borrow().start.is_some() && node.borrow().room.has_room())
        })
    }

    /// The error of any of its sinks or sources.
    pub fn check(&self) -> Result<()> {
        let of_sink =
            || self.sinks().iter().find_map(|node| node.try_borrow().ok()?.outcome.as_ref()?.as_ref().err().cloned());
        self.failure.get().cloned().or_else(of_sink).map_or(Ok(()), Err)
    }

    pub fn fail(&self, error: &Error) {
        if self.failure.set(error.clone()).is_ok() {
            self.sinks()
                .iter()
                .filter_map(|node| node.try_borrow_mut().ok())
                .for_each(|mut node| node.abort(error.clone()));
            self.importers.borrow().iter().filter_map(Weak::upgrade).for_each(|importer| importer.fail(error));
            self.wake_sources();
        }
    }

    pub fn record_offset(&self, offset: &Offset) -> Result<()> {
        self.sinks().iter().try_for_each(|node| node.borrow_mut().record_offset(offset.clone()))
    }

    /// Has the sinks skip what they hold from `epoch` on.
    pub fn restart_together(&self, epoch: i64) {
        self.sinks().iter().for_each(|node| node.borrow_mut().tell_committer(ToCommitter::RestartTogether { epoch }));
    }

    /// Has the sinks that replace or reconcile their rows wait for a snapshot at `epoch`.
    pub fn on_snapshot(&self, epoch: i64) {
        self.sinks().iter().for_each(|node| node.borrow_mut().tell_committer(ToCommitter::Snapshot { epoch }));
    }

    /// Keeps the time of all the worker's shared tables from now on.
    pub fn share_time<T: Timestamp>(&self, scope: Scope<'_, T>) {
        self.shared.get_or_init(|| Self::find(scope, ALL));
    }

    pub fn add_importer(&self, importer: &Rc<Self>) {
        self.importers.borrow_mut().push(Rc::downgrade(importer));
        self.failure.get().into_iter().for_each(|error| importer.fail(error));
    }

    pub fn shares_time(&self) -> bool {
        self.shared.get().is_some()
    }

    /// Whether its sources count epochs together.
    pub fn has_several(&self) -> bool {
        self.shares_time() || self.has_feeder.get() || self.sources.borrow().len() > 1
    }

    fn clock(&self) -> &Self {
        self.shared.get().map_or(self, |shared| shared)
    }

    pub fn follow_clock(&self, activator: Activator) {
        self.clock().followers.borrow_mut().push(activator);
    }

    pub fn next_epoch(&self) -> i64 {
        self.clock().next.get().unwrap_or(i64::MIN)
    }

    /// Says that the epochs before `next` are taken.
    pub fn advance_clock(&self, next: i64) {
        if next > self.next_epoch() {
            self.clock().next.set(Some(next));
            self.clock().followers.borrow().iter().for_each(Activator::activate);
        }
    }

    /// The epoch of its snapshots, which is no earlier than `least`.
    pub fn base(&self, least: i64) -> i64 {
        let base = self.base.get().unwrap_or(self.next_epoch()).max(least);
        self.base.set(Some(base));
        self.advance_clock(base.saturating_add(1));
        base
    }
}
