//! A stream's `txn` actions, which hold its progress and outlive checkpoints.

use std::collections::HashMap;

use serde::Serialize;

use crate::log::actions::{Action, Txn};

/// The start of the year 9000. Spark drops a `txn` whose time is older than the table's transaction
/// retention, or missing.
const NEVER_EXPIRES: i64 = 221_845_392_000_000;

/// The prefix of the name of a Delta source's offset. The source table's id follows it.
pub const DELTA_SOURCE: &str = "delta:";

/// The prefix of the name of a topic's offset.
pub const TOPIC_SOURCE: &str = "kafka:";

/// The name of the offset that says which table of a database is replicated.
pub const ORIGIN_SOURCE: &str = "postgres:table";

/// The prefix of the name of the offset that holds a key's tombstones in a history. The key's fingerprint follows it.
pub const TOMBSTONE_SOURCE: &str = "ddlake:deleted:";

/// The prefix of an offset that comes with no rows, and so is not listed in its commit's `inputs`.
pub const NOTE_OFFSET_PREFIX: &str = r#"{"note":true"#;

/// The offset that removes a source from the table's state.
pub fn removal_offset() -> String {
    format!("{NOTE_OFFSET_PREFIX}}}")
}

/// Formats a value as a note: an offset that comes with no rows.
pub fn as_note(value: &impl Serialize) -> String {
    format!("{NOTE_OFFSET_PREFIX},{}", &serde_json::to_string(value).expect("offsets have string keys")[1..])
}

/// The integers that a stream keeps, each in a `txn` of its own.
#[derive(Clone, Copy)]
pub enum StreamCounter {
    /// Raised by each writer that starts.
    Generation,
    /// The id of the newest increment of the stream's state manifest.
    State,
    /// The bounds of the last committed interval.
    Lower,
    Upper,
    /// The version that committed it.
    Version,
    /// The last version that resolved a restore for the stream.
    Settled,
    /// Up to this version, no other program has undone the stream's commits.
    Checked,
    /// Up to this version, no other program has changed a row since the stream's last commit.
    Unedited,
    /// When the stream last changed rows, in milliseconds since 1970. The files of that commit have this modification
    /// time.
    Written,
}

impl StreamCounter {
    pub fn name(self, app_id: &str) -> String {
        let counter = match self {
            Self::Generation => "generation",
            Self::State => "state",
            Self::Lower => "lower",
            Self::Upper => "upper",
            Self::Version => "version",
            Self::Settled => "settled",
            Self::Checked => "checked",
            Self::Unedited => "unedited",
            Self::Written => "written",
        };
        format!("ddlake:{counter}:{app_id}")
    }

    pub fn set(self, app_id: &str, value: i64) -> Action<'static> {
        Action::Txn(Txn { app_id: self.name(app_id), version: value, last_updated: Some(NEVER_EXPIRES) })
    }

    /// The streams that have this counter, with its value.
    pub fn all(self, transactions: &HashMap<String, i64>) -> impl Iterator<Item = (&str, i64)> {
        transactions.iter().filter_map(move |(name, value)| Some((self.stream(name)?, *value)))
    }

    /// The `app_id` in the name of a `txn`, if the `txn` holds this counter.
    pub fn stream(self, name: &str) -> Option<&str> {
        name.strip_prefix(&self.name(""))
    }

    pub fn get(self, app_id: &str, transactions: &HashMap<String, i64>) -> Option<i64> {
        transactions.get(&self.name(app_id)).copied()
    }
}

/// The generation of the stream's next writer, which fences all earlier ones.
pub fn next_generation(app_id: &str, transactions: &HashMap<String, i64>) -> i64 {
    StreamCounter::Generation.get(app_id, transactions).unwrap_or(0).saturating_add(1)
}

/// The actions by which the commit of `version` fences a stream's writer, and records that its state matches the rows.
pub fn settled(app_id: &str, transactions: &HashMap<String, i64>, version: u64) -> [Action<'static>; 2] {
    [
        StreamCounter::Generation.set(app_id, next_generation(app_id, transactions)),
        StreamCounter::Settled.set(app_id, version as i64),
    ]
}

/// A stream's last committed interval, and the version that committed it.
#[derive(Clone, Copy, Debug)]
pub struct StreamProgress {
    pub lower: i64,
    pub upper: i64,
    pub version: u64,
}

impl StreamProgress {
    pub fn read(app_id: &str, transactions: &HashMap<String, i64>) -> Option<Self> {
        let get = |counter: StreamCounter| counter.get(app_id, transactions);
        Some(Self {
            lower: get(StreamCounter::Lower)?,
            upper: get(StreamCounter::Upper)?,
            version: get(StreamCounter::Version)? as u64,
        })
    }

    pub fn actions(self, app_id: &str) -> [Action<'static>; 3] {
        let values = [
            (StreamCounter::Lower, self.lower),
            (StreamCounter::Upper, self.upper),
            (StreamCounter::Version, self.version as i64),
        ];
        values.map(|(counter, value)| counter.set(app_id, value))
    }
}
