//! How an overwrite affects the table's other streams.
//!
//! An overwrite removes the rows of every file that those streams have loaded, and adds the rows of its own input. So
//! the next load continues from the overwrite's offsets. Each overwrite has an id, which a stream stores once it has
//! inherited those offsets.

use std::collections::HashMap;

use differential_deltalake_core::error::Result;
use differential_deltalake_core::options::WriteMode;

use super::foreign_restores;
use super::progress::{DELTA_SOURCE, StreamCounter};
use super::state_manifest::{StateHeader, StateManifest};
use crate::log::snapshot::Snapshot;
use crate::store::Store;

/// The state of the latest overwrite, unless the stream `app_id`, whose state is `own`, has already inherited it.
pub fn pending_overwrite(
    store: &Store,
    snapshot: &Snapshot,
    transactions: &HashMap<String, i64>,
    app_id: &str,
    own: Option<&StateManifest>,
) -> Result<Option<StateManifest>> {
    let mut others: Vec<_> = StreamCounter::Version.all(transactions).filter(|(other, _)| *other != app_id).collect();
    others.sort_by_key(|(_, version)| -version);
    let followed = own.and_then(|own| own.overwrite.as_ref());
    for (other, version) in others {
        let Some(state) = StreamCounter::State.get(other, transactions) else { continue };
        let StateHeader { write_mode, overwrite: id, .. } =
            store.block(StateManifest::read_header(store, other, state))?;
        if write_mode != WriteMode::Overwrite {
            continue;
        }
        // An overwrite of format 1 has no id.
        let is_later = foreign_restores::settled_at(app_id, transactions).is_none_or(|own| own < version as u64);
        let is_pending = |id: Option<&String>| if id.is_some() { id != followed } else { is_later };
        if !is_pending(id.as_ref()) {
            return Ok(None);
        }
        // Another program's restore may have undone it.
        let Some(state) = foreign_restores::state_of(store, other, transactions, snapshot.version())? else {
            return Ok(None);
        };
        let manifest = store.block(StateManifest::read(store, other, state))?;
        // An overwrite whose input was the table itself has kept the table's rows.
        let itself = format!("{DELTA_SOURCE}{}", snapshot.table_metadata().metadata.id());
        if !manifest.offsets().contains_key(&itself) {
            return Ok(is_pending(manifest.overwrite.as_ref()).then_some(manifest));
        }
    }
    Ok(None)
}
