//! The sinks of one dataflow, as its sources and stored collections see them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use differential_deltalake_core::error::{Error, Result};
use differential_deltalake_core::options::Restart;
use differential_deltalake_engine::message::{Offset, StateUpdates, ToCommitter};
use timely::scheduling::Activator;

use super::RestoredState;
use super::activators::Activators;
use crate::metrics::backlog::InputMeter;
use crate::sink::node::SinkNode;

/// The stored state of a sink's stream at the time of its claim.
pub struct ClaimedStream {
    pub restart: Restart,
    pub mirrors: bool,
    pub frontier: i64,
    pub offsets: BTreeMap<String, String>,
    /// Set if the sink restores the dataflow's state.
    pub state: Option<RestoredState>,
}

#[derive(Default)]
pub struct SinkRegistry {
    nodes: RefCell<Vec<Weak<RefCell<SinkNode>>>>,
    write_operators: Activators,
    /// The operators in front of a sink that wait for its claim.
    pub(crate) upstream: Activators,
}

impl SinkRegistry {
    pub(super) fn add(&self, node: &Rc<RefCell<SinkNode>>, write_operator: Activator) {
        self.nodes.borrow_mut().push(Rc::downgrade(node));
        self.write_operators.add(write_operator);
    }

    pub fn count(&self) -> usize {
        self.nodes.borrow().len()
    }

    pub fn activate_all(&self) {
        self.write_operators.activate_all();
    }

    /// Copies the list, so that it is not borrowed while a sink runs.
    fn live(&self) -> Vec<Rc<RefCell<SinkNode>>> {
        self.nodes.borrow().iter().filter_map(Weak::upgrade).collect()
    }

    /// The meter by which a source tells the sinks how far they are behind the input `name`.
    pub fn input_meter(&self, name: impl Into<String>) -> InputMeter {
        InputMeter::new(self.live().iter().map(|node| node.borrow().meter.clone()).collect(), name)
    }

    /// Whether the dataflow never had a sink.
    pub fn is_empty(&self) -> bool {
        self.nodes.borrow().is_empty()
    }

    /// Returns `None` until every sink has claimed its table.
    pub fn claimed_streams(&self) -> Option<Vec<ClaimedStream>> {
        let claimed = |node: &Rc<RefCell<SinkNode>>| {
            let node = node.borrow();
            let state = node.resume_state.as_ref()?;
            Some(ClaimedStream {
                restart: node.options.on_restart.unwrap_or(Restart::Resume),
                mirrors: node.options.write_mode.mirrors(),
                frontier: state.beginning.start,
                offsets: state.offsets.clone(),
                state: state.beginning.restores.then(|| RestoredState {
                    epoch: state.beginning.start.saturating_sub(1),
                    location: node.options.location.clone(),
                    app_id: node.options.app_id.clone(),
                    runs: state.state_runs.clone(),
                }),
            })
        };
        self.live().iter().map(claimed).collect()
    }

    /// Whether no sink applies backpressure. A sink that has ended applies none.
    pub fn accept_input(&self) -> bool {
        self.live().iter().all(|node| {
            let node = node.borrow();
            node.outcome().is_some() || node.accepts_input()
        })
    }

    /// Skips a sink that is mutably borrowed further up the stack.
    pub(super) fn first_error(&self) -> Option<Error> {
        self.live().iter().find_map(|node| node.try_borrow().ok()?.error().cloned())
    }

    /// Skips a sink that is borrowed further up the stack.
    pub(super) fn abort_all(&self, error: &Error) {
        for node in &self.live() {
            if let Ok(mut node) = node.try_borrow_mut() {
                node.abort(error.clone());
            }
        }
    }

    pub fn record_offset(&self, offset: &Offset) -> Result<()> {
        self.live().iter().try_for_each(|node| node.borrow_mut().record_offset(offset.clone()))
    }

    /// Gives every sink this worker's updates of a stored collection.
    pub fn store_state(&self, epoch: i64, updates: &StateUpdates) {
        for node in &self.live() {
            node.borrow_mut().store_state(epoch, updates.clone());
        }
    }

    /// Tells the sinks that input restarts at `epoch`, so that each skips the epochs which it already holds.
    pub fn restart_together(&self, epoch: i64) {
        for node in &self.live() {
            node.borrow_mut().tell_committer(ToCommitter::RestartTogether { epoch });
        }
    }

    /// Makes the sinks that replace or reconcile their rows wait for a snapshot at `epoch`.
    pub fn announce_snapshot(&self, epoch: i64) {
        for node in &self.live() {
            node.borrow_mut().tell_committer(ToCommitter::Snapshot { epoch });
        }
    }
}
