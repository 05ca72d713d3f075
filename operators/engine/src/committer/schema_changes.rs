//! Schema evolution during a run.
//!
//! A worker announces the columns of each epoch's rows on the stream that carries those rows. So the committer knows
//! them all before a barrier can cover the epoch, and it checks them epoch by epoch.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::Fields;
use differential_deltalake_core::error::Result;
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_core::row::table_spec::TableSpec;

use crate::message::Fault;

pub struct SchemaTracker {
    /// The layout as of the last barrier.
    pub layout: Arc<Layout>,
    /// The layout that the writers were last given.
    given: Arc<Layout>,
    announced: BTreeMap<i64, Vec<Fields>>,
}

impl SchemaTracker {
    pub fn new(layout: Arc<Layout>) -> Self {
        Self { given: layout.clone(), layout, announced: BTreeMap::new() }
    }

    /// The table specification for a barrier to carry, if the writers do not have it yet.
    pub fn take_changed_spec(&mut self) -> Option<TableSpec> {
        let given = std::mem::replace(&mut self.given, self.layout.clone());
        (!Arc::ptr_eq(&given, &self.layout)).then(|| (*self.layout.table_spec).clone())
    }

    pub fn announce(&mut self, epoch: i64, fields: Fields) {
        let all = self.announced.entry(epoch).or_default();
        if !all.contains(&fields) {
            all.push(fields);
        }
    }

    /// Evolves the schema through the epochs of `[lower, upper)`, and returns the first fault.
    ///
    /// With `by_epoch` it stops before a later epoch that changes the schema, and lowers `upper` to that epoch.
    pub fn advance(&mut self, lower: i64, upper: &mut i64, by_epoch: bool) -> Option<Fault> {
        self.announced = self.announced.split_off(&lower);
        while let Some(mut entry) = self.announced.first_entry().filter(|entry| entry.key() < upper) {
            let epoch = *entry.key();
            match evolve(&self.layout, entry.get_mut()) {
                Ok(layout) if by_epoch && epoch > lower && !Arc::ptr_eq(&layout, &self.layout) => *upper = epoch,
                Ok(layout) => {
                    self.layout = layout;
                    entry.remove();
                }
                Err(error) => {
                    return Some(Fault { epoch, by_rule: false, error: error.at(format_args!("epoch {epoch}")) });
                }
            }
        }
        None
    }
}

/// The layout that fits all of one epoch's inputs. It does not depend on the order in which they arrived.
fn evolve(layout: &Arc<Layout>, inputs: &mut [Fields]) -> Result<Arc<Layout>> {
    let (table, evolution) = (layout.table.fields(), layout.evolution());
    if inputs.iter().all(|input| input == table) {
        return Ok(layout.clone());
    }
    inputs.sort();
    let among_inputs = evolution.among_inputs();
    let all = inputs.iter().try_fold(table.clone(), |all, input| {
        evolution.fit(table, input)?;
        among_inputs.fit(&all, input)
    })?;
    layout.evolve(&all)
}
