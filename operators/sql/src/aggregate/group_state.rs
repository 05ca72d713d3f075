//! What an aggregate knows of a group, as a differential diff.

use differential_dataflow::difference::{IsZero, Semigroup};
use serde::{Deserialize, Serialize};

use super::sums::Sums;
use crate::rows::Row;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct GroupState {
    pub sums: Sums,
    /// The results of `min` and `max`, each with its function, in their order. The bytes of a `max` sort in reverse, so
    /// the least row always wins. Nothing retracts them, so a diff has them only if its input is append-only.
    pub extremes: Box<[(usize, Row)]>,
}

impl GroupState {
    pub fn extreme(&self, nth: usize) -> Option<&Row> {
        self.extremes.iter().find(|(function, _)| *function == nth).map(|(_, value)| value)
    }
}

impl IsZero for GroupState {
    fn is_zero(&self) -> bool {
        self.sums.is_empty() && self.extremes.is_empty()
    }
}

impl Semigroup for GroupState {
    fn plus_equals(&mut self, other: &Self) {
        for (slot, value) in other.sums.iter() {
            self.sums.add(slot, value);
        }
        if !other.extremes.is_empty() {
            let mut all = [&self.extremes[..], &other.extremes].concat();
            all.sort();
            all.dedup_by_key(|(function, _)| *function);
            self.extremes = all.into();
        }
    }
}
