//! What a replication stores: two offsets in each table, and one file beside the tables.
//!
//! A table that has no changes makes no commit, so its own position falls behind. The file records how far all tables
//! are complete, and at which versions. The slot is told only of what that file says.

use std::collections::BTreeMap;

use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::options::TableLocation;
use differential_deltalake_delta::runtime;
use differential_deltalake_delta::store::Store;
pub use differential_deltalake_delta::stream::progress::ORIGIN_SOURCE;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::definition::Definition;
use super::pgoutput::Lsn;

pub const POSITION_SOURCE: &str = "postgres";

/// The end of an epoch. It is the same in all tables. These types are stored as JSON, so their names must not change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cut {
    pub epoch: u64,
    pub lsn: Lsn,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Position {
    #[serde(flatten)]
    pub cut: Cut,
    /// The time of the table's last change, in microseconds since 1970. A history's next version begins later.
    pub time: i64,
}

/// Where a table's rows come from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    /// The server's system identifier and the database's name.
    pub database: String,
    pub slot: String,
    /// The id of the copy that the rows began with.
    pub copy: String,
    pub table: Definition,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TableProgress {
    pub version: u64,
    /// The table is complete only if its own position is at least this.
    pub changed: Lsn,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LakeProgress {
    /// The name of both the slot and the publication.
    pub slot: String,
    #[serde(flatten)]
    pub cut: Cut,
    pub tables: BTreeMap<String, TableProgress>,
    /// The tables that are to be copied, each with the id that its copy gets.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub copies: BTreeMap<String, String>,
}

pub fn parse<T: DeserializeOwned>(json: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(json)
        .map_err(|cause| error!(Table(cause), "{what} cannot be read ({cause}); restore it from a copy"))
}

/// A name as one part of a path or URL. Any character that could mean something there is written as `~` and its code.
pub fn path_segment(name: &str) -> String {
    let is_plain = |letter: char| letter.is_alphanumeric() || "_-".contains(letter);
    name.chars()
        .map(|letter| if is_plain(letter) { letter.into() } else { format!("~{:02X}", letter as u32) })
        .collect()
}

#[derive(Clone)]
pub struct ProgressFile {
    store: Store,
    path: String,
}

impl ProgressFile {
    pub fn new(lake: &TableLocation, database: &str) -> Result<Self> {
        let store = runtime::on_own_thread(|| Store::open(lake)).map_err(|error| error.at(lake))?;
        Ok(Self { store, path: format!("_ddlake/replication/{}.json", path_segment(database)) })
    }

    pub fn read(&self) -> Result<Option<LakeProgress>> {
        let bytes = runtime::on_own_thread(|| self.store.block(self.store.get(&self.path)))?;
        bytes.map(|bytes| parse(&bytes, &self.path)).transpose()
    }

    pub fn write(&self, progress: &LakeProgress) -> Result<()> {
        let json = serde_json::to_vec_pretty(progress).expect("its keys are texts");
        runtime::on_own_thread(|| self.store.block(self.store.put_whole(&self.path, json.into())))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[track_caller]
    fn assert_is_read_whole<T: DeserializeOwned + Serialize>(stored: Value) {
        assert_eq!(json!(parse::<T>(stored.to_string().as_bytes(), "it").unwrap()), stored);
    }

    #[test]
    fn the_progress_of_format_2_is_read_whole() {
        assert_is_read_whole::<Position>(json!({"epoch": 3, "lsn": "1/A0", "time": 7}));
        assert_is_read_whole::<LakeProgress>(json!({
            "slot": "s", "epoch": 3, "lsn": "1/A0",
            "tables": {"public.a": {"version": 2, "changed": "0/B"}}, "copies": {"public.b": "c"},
        }));
        let table = json!({
            "id": 1, "keys": ["id"], "columns": {"1": ["id", "long"]}, "generated": [2], "type_parts": {"5": "x"},
            "membership": "m", "partitions": {"8": 9}, "leaves": {"8": {"file": 4, "attributes": 6, "membership": null}},
        });
        assert_is_read_whole::<Origin>(json!({"database": "d", "slot": "s", "copy": "c", "table": table}));
    }
}
