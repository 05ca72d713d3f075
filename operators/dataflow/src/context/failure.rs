//! Failure propagation inside one worker: from a source or an operator to everything that depends on it.

use std::cell::{OnceCell, RefCell};
use std::rc::{Rc, Weak};

use differential_deltalake_core::error::Error;

use super::DataflowContext;
use super::activators::Activators;
use super::sinks::SinkRegistry;

#[derive(Default)]
pub struct FailurePropagator {
    first_error: OnceCell<Error>,
    /// The dataflows that import a shared table which this dataflow reads.
    importers: RefCell<Vec<Weak<DataflowContext>>>,
}

impl FailurePropagator {
    pub fn error(&self) -> Option<&Error> {
        self.first_error.get()
    }

    /// Registers an importer, and fails it if this dataflow has already failed.
    pub fn add_importer(&self, importer: &Rc<DataflowContext>) {
        self.importers.borrow_mut().push(Rc::downgrade(importer));
        if let Some(error) = self.error() {
            importer.fail(error);
        }
    }

    /// If `error` is the first, aborts the sinks, fails the importers, and wakes the sources so that they see it.
    pub fn propagate(&self, error: &Error, sinks: &SinkRegistry, sources: &Activators) {
        if self.first_error.set(error.clone()).is_ok() {
            sinks.abort_all(error);
            for importer in self.importers.borrow().iter().filter_map(Weak::upgrade) {
                importer.fail(error);
            }
            sources.activate_all();
        }
    }
}
