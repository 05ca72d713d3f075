//! A history's tombstones: the deletes that have ended no version yet, and how far a key's versions were erased. Each
//! key's are stored as an offset, and so are atomic with the commit.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use differential_deltalake_core::row::fingerprint::Fingerprint;
use differential_deltalake_engine::message::Offset;
use serde::{Deserialize, Serialize};

use super::progress::{TOMBSTONE_SOURCE, as_note, removal_offset};

/// Expired tombstones are looked for this often, in milliseconds.
const EXPIRY_PERIOD: i64 = 60_000;

/// It is stored as JSON, so the names of its fields must not change.
#[derive(Default, Serialize, Deserialize)]
struct KeyTombstones {
    sequences: BTreeSet<i128>,
    /// The last sequence whose version was deleted from the table.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    erased: Option<i128>,
    /// When they last changed, in milliseconds since 1970.
    changed: i64,
}

pub struct Tombstones {
    all: HashMap<Fingerprint, KeyTombstones>,
    /// The horizon of the last expiry.
    horizon: i64,
}

fn offset(epoch: i64, Fingerprint(high, low): Fingerprint, own: Option<&KeyTombstones>) -> Offset {
    let source = format!("{TOMBSTONE_SOURCE}{high:016x}{low:016x}");
    Offset { epoch, source, offset: own.map_or_else(removal_offset, as_note) }
}

impl Tombstones {
    /// Takes those of the keys that `is_owned` from a stream's offsets.
    pub fn new(offsets: &BTreeMap<String, String>, is_owned: impl Fn(&Fingerprint) -> bool) -> Self {
        let parse = |(source, offset): (&String, &String)| {
            let key = u128::from_str_radix(source.strip_prefix(TOMBSTONE_SOURCE)?, 16).ok()?;
            Some((
                Some(Fingerprint((key >> 64) as u64, key as u64)).filter(&is_owned)?,
                serde_json::from_str(offset).ok()?,
            ))
        };
        Self { all: offsets.iter().filter_map(parse).collect(), horizon: i64::MIN }
    }

    pub fn get(&self, key: Fingerprint) -> BTreeSet<i128> {
        self.all.get(&key).map(|own| own.sequences.clone()).unwrap_or_default()
    }

    /// Returns the offset that records the change, if it is one.
    pub fn set(&mut self, key: Fingerprint, sequences: BTreeSet<i128>, epoch: i64, now: i64) -> Option<Offset> {
        if self.get(key) == sequences {
            return None;
        }
        match self.erased(key) {
            None if sequences.is_empty() => self.all.remove(&key),
            erased => self.all.insert(key, KeyTombstones { sequences, erased, changed: now }),
        };
        Some(offset(epoch, key, self.all.get(&key)))
    }

    /// No update of the key up to this sequence may add a version.
    pub fn erased(&self, key: Fingerprint) -> Option<i128> {
        self.all.get(&key)?.erased
    }

    /// Records that a key's version from `sequence` is deleted, and returns the offset that says so.
    pub fn erase(&mut self, key: Fingerprint, sequence: i128, now: i64) -> Offset {
        let own = self.all.entry(key).or_default();
        (own.erased, own.changed) = (own.erased.max(Some(sequence)), now);
        offset(0, key, Some(own))
    }

    /// Forgets those that are older than `horizon`, and returns the offsets that remove them.
    pub fn expire(&mut self, horizon: i64, epoch: i64) -> Vec<Offset> {
        if horizon < self.horizon.saturating_add(EXPIRY_PERIOD) {
            return Vec::new();
        }
        self.horizon = horizon;
        self.all.extract_if(|_, own| own.changed < horizon).map(|(key, _)| offset(epoch, key, None)).collect()
    }
}
