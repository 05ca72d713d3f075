//! Identifies change events by their positions in the database's log, so that one which is sent again can be noticed.

use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::json::{self, JsonObject, member};

/// The members of `source` that give a position, in the connectors for PostgreSQL, MySQL, SQL Server and Oracle.
const POSITION: [&str; 7] = ["lsn", "file", "pos", "row", "change_lsn", "event_serial_no", "scn"];

#[derive(Clone, Debug, Default)]
pub struct EventPositions {
    /// For each streamed event in order, the hash of its position and its rows.
    pub streamed: Vec<u128>,
    /// The hashes of the positions of the first two snapshots.
    pub snapshots: Vec<u64>,
}

impl EventPositions {
    pub(super) fn note(&mut self, op: &str, envelope: &JsonObject) {
        let source = member(envelope, "source").and_then(|raw| json::members(raw).ok()).unwrap_or_default();
        let position = POSITION.iter().filter_map(|name| member(&source, name)).collect::<Vec<_>>().join(" ");
        if op == "r" {
            // The connector reads an incremental snapshot while its position moves on.
            let is_incremental = member(&source, "snapshot") == Some("\"incremental\"");
            self.note_snapshot(if is_incremental { 0 } else { xxh3_64(position.as_bytes()) });
        } else if !position.is_empty() {
            let [before, after] = ["before", "after"].map(|name| member(envelope, name).unwrap_or_default());
            let whole = [&position, op, before, after].join("\n");
            self.streamed.push(xxh3_128(whole.as_bytes()));
        }
    }

    fn note_snapshot(&mut self, position: u64) {
        if self.snapshots.len() < 2 && !self.snapshots.contains(&position) {
            self.snapshots.push(position);
        }
    }

    pub(crate) fn extend(&mut self, later: Self) {
        self.streamed.extend(later.streamed);
        later.snapshots.into_iter().for_each(|position| self.note_snapshot(position));
    }
}
