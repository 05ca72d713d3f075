//! What a reader of a topic is asked for, and what it gives.

use std::collections::BTreeMap;

use differential_deltalake_formats::Messages;
use serde::{Deserialize, Serialize};

/// What a record with no value means.
#[derive(Clone, Serialize, Deserialize)]
pub enum Tombstones {
    Skip,
    /// It deletes the row whose merge keys its key gives. The row also gets a null in each of the other columns.
    Delete {
        keys: Vec<String>,
        others: Vec<String>,
        /// Whether an earlier record has shown that the topic's keys are not the merge keys.
        keys_differ: bool,
    },
    /// It is a bad record, since the delete could not be applied.
    Refuse,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct RecordRules {
    pub tombstones: Tombstones,
    pub keeps_keys: bool,
    /// Whether a record with no key is a bad one.
    pub needs_keys: bool,
    /// A batch ends once it has this many records or bytes.
    pub most_records: usize,
    pub most_bytes: usize,
}

impl RecordRules {
    /// For batches that stay in the processor's cache while they are parsed.
    pub fn new(tombstones: Tombstones, keeps_keys: bool) -> Self {
        Self { tombstones, keeps_keys, needs_keys: false, most_records: 8192, most_bytes: 4 << 20 }
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct RecordBatch {
    pub messages: Messages,
    /// Each partition's next offset after these records.
    pub next: BTreeMap<i32, i64>,
    /// Whether a record so far has shown that the topic's keys are not the merge keys.
    pub keys_differ: bool,
}
