//! A list of timely operators that are woken together.

use std::cell::RefCell;

use timely::scheduling::Activator;

#[derive(Default)]
pub struct Activators(RefCell<Vec<Activator>>);

impl Activators {
    pub fn add(&self, activator: Activator) {
        self.0.borrow_mut().push(activator);
    }

    pub fn count(&self) -> usize {
        self.0.borrow().len()
    }

    pub fn activate_all(&self) {
        for activator in self.0.borrow().iter() {
            activator.activate();
        }
    }
}
