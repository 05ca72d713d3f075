//! A dataflow's state in its table: named collections, each stored as runs of sorted updates in Parquet files.
//!
//! The stream's newest side file lists the runs, so they are committed with its rows and offsets. State is no cache, and a
//! file that is missing or damaged is an error.

mod files;

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::row::schema::type_name;
use differential_deltalake_engine::message::{Digest, StateChanges, StateRun};
use serde::{Deserialize, Serialize};

pub use self::files::{FOLDER, StateFolder, paths};

/// The batches of one run, in order.
pub type SortedBatches<'a> = Box<dyn Iterator<Item = Result<RecordBatch>> + 'a>;

/// What only the dataflow knows of a collection: its columns, their order, and how its diffs add up.
pub trait StateFormat: Send + Sync {
    fn schema(&self) -> SchemaRef;

    /// Adds up runs, and gives the sorted and consolidated result to `emit`.
    fn merge(&self, runs: Vec<SortedBatches>, emit: &mut dyn FnMut(RecordBatch) -> Result<()>) -> Result<()>;
}

/// The collections that a dataflow stores, by name.
pub type StateFormats = BTreeMap<String, Arc<dyn StateFormat>>;

/// Each collection's columns and their types, as text.
pub fn describe(formats: &StateFormats) -> BTreeMap<String, String> {
    let columns = |format: &dyn StateFormat| {
        let schema = format.schema();
        let columns = schema.fields().iter().map(|field| format!("{}: {}", field.name(), type_name(field.data_type())));
        columns.collect::<Vec<_>>().join(", ")
    };
    formats.iter().map(|(name, format)| (name.clone(), columns(&**format))).collect()
}

/// A stream's state, as its side file has it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StoredState {
    /// As [`describe`] gives them.
    pub collections: BTreeMap<String, String>,
    pub runs: Vec<StateRun>,
    pub digest: Digest,
}

impl StoredState {
    pub fn empty(formats: &StateFormats) -> Self {
        Self { collections: describe(formats), ..Self::default() }
    }

    pub fn contents(&self) -> StateChanges {
        StateChanges { runs: self.runs.clone(), digest: self.digest, ..StateChanges::default() }
    }

    /// Refuses to go on from a `stored` state with a dataflow that has other collections.
    pub fn check_resumed(stored: Option<&Self>, own: Option<&Self>) -> Result<()> {
        const REBUILD: &str = "start once with `on_restart = reconcile` or replay, and feed the whole input";
        let none = BTreeMap::new();
        let [stored_ones, own_ones] = [stored, own].map(|state| state.map_or(&none, |state| &state.collections));
        if let Some(name) = stored_ones.keys().find(|name| !own_ones.contains_key(*name)) {
            bail!(
                Options,
                "the stream has stored the collection {name:?}, and the dataflow does not `persist` it; put that back, or {REBUILD}"
            );
        }
        for (name, columns) in own_ones {
            match stored_ones.get(name) {
                None => bail!(
                    Options,
                    "the stream has committed without storing the collection {name:?}, so it cannot be restored; {REBUILD}"
                ),
                Some(stored) if stored != columns => bail!(
                    Schema,
                    "the collection {name:?} was stored as ({stored}), and now is ({columns}); use the earlier type, or {REBUILD}"
                ),
                Some(_) => {}
            }
        }
        if stored.is_some() != own.is_some() {
            bail!(
                Options,
                "the stream was written by another kind of dataflow, whose state this one cannot use; {REBUILD}"
            );
        }
        Ok(())
    }
}
