//! Schema evolution during a run.
//!
//! A worker announces the columns of each epoch's rows on the stream that carries those rows. So the committer knows
//! them all before a barrier can cover the epoch, and it checks them epoch by epoch.
//!
//! An upsert keeps the stored values of the columns that other programs added. Such a column becomes the stream's own
//! in the first epoch whose input has it, and that epoch begins a new interval.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::datatypes::Fields;
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_core::row::schema;
use differential_deltalake_core::row::table_spec::TableSpec;

use crate::message::Fault;

/// What a worker says about some rows of an epoch.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub enum Announcement {
    /// The table needs these columns to take the rows.
    Needed,
    /// The input itself has exactly these columns.
    Supplied,
}

/// Where a barrier must end, so that one layout holds for all of its epochs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EndBefore {
    /// Its epochs count as one, so it cannot end early.
    Nothing,
    /// The epoch in which another program's column becomes the stream's own.
    AdoptedColumn,
    AnyChange,
}

/// The distinct announcements of one epoch.
#[derive(Default)]
struct EpochColumns {
    needed: Vec<Fields>,
    supplied: Vec<Fields>,
}

pub struct SchemaTracker {
    /// The layout as of the last barrier.
    pub layout: Arc<Layout>,
    /// The layout that the writers were last given.
    given: Arc<Layout>,
    announced: BTreeMap<i64, EpochColumns>,
    /// The paths of the fields that were another program's at some time in this run.
    were_others: BTreeSet<String>,
}

impl SchemaTracker {
    pub fn new(layout: Arc<Layout>) -> Self {
        Self { given: layout.clone(), layout, announced: BTreeMap::new(), were_others: BTreeSet::new() }
    }

    /// The table specification for a barrier to carry, if the writers do not have it yet.
    pub fn take_changed_spec(&mut self) -> Option<TableSpec> {
        let given = std::mem::replace(&mut self.given, self.layout.clone());
        (!Arc::ptr_eq(&given, &self.layout)).then(|| (*self.layout.table_spec).clone())
    }

    /// Whether no epoch's row may be passed over for a later one. A row that sets one of the stream's columns to null
    /// ends the value of another program's field inside it. And only its commit shows whether a row that keeps values
    /// violates a constraint.
    pub fn commits_each_epoch(&self) -> bool {
        let others = &self.layout.table_spec.others_columns;
        let is_nested = |path: &String| path.rsplit_once('.').is_some_and(|(parent, _)| !others.contains(parent));
        self.layout.checks_kept_values() || (self.layout.keeps_others_values() && others.iter().any(is_nested))
    }

    pub fn announce(&mut self, epoch: i64, announcement: Announcement, fields: Fields) {
        let columns = self.announced.entry(epoch).or_default();
        let all = match announcement {
            Announcement::Needed => &mut columns.needed,
            Announcement::Supplied => &mut columns.supplied,
        };
        if !all.contains(&fields) {
            all.push(fields);
        }
    }

    /// Evolves the schema through the epochs of `[lower, upper)`, and returns the first fault. It lowers `upper` to the
    /// first later epoch that `end` names.
    pub fn advance(&mut self, lower: i64, upper: &mut i64, end: EndBefore) -> Option<Fault> {
        self.announced = self.announced.split_off(&lower);
        self.were_others.extend(self.layout.table_spec.others_columns.iter().cloned());
        while let Some(mut entry) = self.announced.first_entry().filter(|entry| entry.key() < upper) {
            let (epoch, EpochColumns { needed, supplied }) = (*entry.key(), entry.get_mut());
            let layout = evolve(&self.layout, needed).and_then(|layout| adopt(layout, supplied, &self.were_others));
            let layout = match layout {
                Ok(layout) => layout,
                Err(error) => {
                    return Some(Fault { epoch, by_rule: false, error: error.at(format_args!("epoch {epoch}")) });
                }
            };
            let ends = match end {
                EndBefore::Nothing => false,
                EndBefore::AdoptedColumn => layout.table_spec.others_columns != self.layout.table_spec.others_columns,
                EndBefore::AnyChange => !Arc::ptr_eq(&layout, &self.layout),
            };
            if ends && epoch > lower {
                *upper = epoch;
            } else {
                self.layout = layout;
                entry.remove();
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

/// The layout in which every column that one of an epoch's `inputs` has is the stream's own. From then on, an input may
/// lack it only as it may lack any other column.
fn adopt(layout: Arc<Layout>, inputs: &[Fields], were_others: &BTreeSet<String>) -> Result<Arc<Layout>> {
    if were_others.is_empty() {
        return Ok(layout);
    }
    let inputs: Vec<_> = inputs.iter().map(|fields| BTreeSet::from_iter(schema::paths(fields))).collect();
    let mut others_columns = layout.table_spec.others_columns.clone();
    others_columns.retain(|path| !inputs.iter().any(|input| input.contains(path)));
    let is_lacking = |path: &&String| inputs.iter().any(|input| !input.contains(*path));
    if let Some(path) = were_others.difference(&others_columns).find(is_lacking)
        && !layout.options.merge_schema
    {
        bail!(
            Schema,
            "some rows have no column `{path}`, which other rows of this stream have had; give them that column, or set \
             `merge_schema = true` to store null or its default in it"
        );
    }
    if others_columns == layout.table_spec.others_columns {
        return Ok(layout);
    }
    Layout::new(TableSpec { others_columns, ..(*layout.table_spec).clone() }, layout.options.clone()).map(Arc::new)
}
