//! The collections that one dataflow stores, and the sink from which they are restored.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::TableLocation;
use differential_deltalake_delta::stored_state::{StateFormat, StateFormats};
use differential_deltalake_engine::message::StateRun;

use super::DataflowContext;
use super::activators::Activators;
use crate::control_channel::COORDINATOR;

/// One sink's stored state.
#[derive(Clone)]
pub struct RestoredState {
    /// The epoch before the sink's frontier, in which the state is given to the dataflow.
    pub epoch: i64,
    pub location: TableLocation,
    pub app_id: String,
    pub runs: Vec<StateRun>,
}

/// How the stored collections begin.
pub struct StateStart {
    /// `None` if they begin empty.
    pub restored: Option<RestoredState>,
}

impl StateStart {
    pub fn restored_at(&self) -> Option<i64> {
        self.restored.as_ref().map(|state| state.epoch)
    }
}

#[derive(Default)]
pub struct StateRegistry {
    formats: RefCell<StateFormats>,
    /// For each collection, the first epoch whose updates this worker has not given to the sinks. `None` once it has ended.
    frontiers: RefCell<Vec<Rc<Cell<Option<i64>>>>>,
    /// They are woken when a sink starts or ends.
    pub operators: Activators,
    start: OnceCell<Rc<StateStart>>,
}

impl StateRegistry {
    pub fn add(&self, name: &str, format: Arc<dyn StateFormat>) -> Result<()> {
        if self.formats.borrow_mut().insert(name.into(), format).is_some() {
            bail!(Options, "two collections of one dataflow are stored as {name:?}; give each `persist` its own name");
        }
        Ok(())
    }

    pub fn add_frontier(&self, first_epoch: i64) -> Rc<Cell<Option<i64>>> {
        let frontier = Rc::new(Cell::new(Some(first_epoch)));
        self.frontiers.borrow_mut().push(frontier.clone());
        frontier
    }

    pub fn formats(&self) -> StateFormats {
        self.formats.borrow().clone()
    }

    /// Holds a sink's input frontier back to the epochs whose state it has.
    pub fn hold_back(&self, frontier: Option<i64>) -> Option<i64> {
        self.frontiers.borrow().iter().filter_map(|own| own.get()).chain(frontier).min()
    }
}

impl DataflowContext {
    /// Returns `None` until every sink has claimed its table.
    pub(crate) fn state_start(&self, worker: usize) -> Result<Option<Rc<StateStart>>> {
        if let Some(start) = self.state.start.get() {
            return Ok(Some(start.clone()));
        }
        let Some(sinks) = self.sinks.claimed_streams() else { return Ok(None) };
        if sinks.iter().any(|sink| sink.restart.resumes() != sinks[0].restart.resumes()) {
            bail!(
                Options,
                "the dataflow stores its state, and only some of its sinks resume; set `on_restart` on all of them, or \
                 give them separate dataflows"
            );
        }
        let lowest = sinks.into_iter().min_by_key(|sink| sink.frontier);
        if let Some(lowest) = lowest.as_ref().filter(|lowest| worker == COORDINATOR && lowest.restart.resumes()) {
            self.sinks.restart_together(lowest.frontier);
        }
        let start = StateStart { restored: lowest.and_then(|lowest| lowest.state) };
        Ok(Some(self.state.start.get_or_init(|| start.into()).clone()))
    }
}
