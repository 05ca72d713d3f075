//! Counts and sums that can travel in a diff, so that an update costs one addition, whatever the size of its group.
//!
//! All sums are exact, even those of floats. So a sum does not drift under retractions, and depends neither on the
//! order of its values nor on the number of workers.

use arrow::datatypes::i256;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// The number of the group's rows.
pub const ROWS: u32 = 0;
/// It keeps the one group of an aggregate without keys from being empty.
pub const ALIVE: u32 = 1;

// After the group's own, each aggregate function has `SLOTS` accumulators.
/// The number of rows whose argument is null.
pub const NULLS: u32 = 0;
/// The number of values of a function with DISTINCT.
pub const DISTINCT: u32 = 1;
/// An integer is split into its low and high 64 bits.
pub const LOW: u32 = 2;
pub const HIGH: u32 = 3;
/// The first slot for floats.
pub const NAN: u32 = 4;
const INFINITE: [u32; 2] = [5, 6];
/// The first slot for finite floats. Each slot from here on sums the mantissas of 32 consecutive exponents.
const FINITE: u32 = 64;
pub const SLOTS: u32 = 128;

/// The number of one of the `nth` function's slots.
pub fn slot(nth: usize, own: u32) -> u32 {
    (nth as u32 + 1) * SLOTS + own
}

/// What an integer adds to its function's slots `LOW` and `HIGH`.
#[inline]
pub fn integer_parts(value: i128) -> [i128; 2] {
    let low = i128::from(value as i64);
    [low, (value >> 64) + i128::from(low < 0)]
}

/// The slot of its function that a float adds to, and what it adds.
#[inline]
pub fn float_part(value: f64) -> (u32, i128) {
    if !value.is_finite() {
        return (if value.is_nan() { NAN } else { INFINITE[usize::from(value < 0.0)] }, 1);
    }
    let bits = value.to_bits();
    let exponent = (bits >> 52) as u32 & 0x7ff;
    let mantissa = i128::from(bits & ((1 << 52) - 1) | u64::from(exponent > 0) << 52) << (exponent.max(1) % 32);
    (FINITE + exponent / 32, if value < 0.0 { -mantissa } else { mantissa })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[repr(C, packed(4))]
struct Accumulator {
    slot: u32,
    value: i128,
}

/// A sparse vector of accumulators: sorted by slot, and with no zeros. Those of one or two plain sums need no allocation.
#[derive(Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Sums(SmallVec<[Accumulator; 3]>);

impl Clone for Sums {
    fn clone(&self) -> Self {
        Self(SmallVec::from_slice(&self.0))
    }
}

impl Sums {
    #[inline]
    pub fn add(&mut self, slot: u32, value: i128) {
        match self.0.iter().rposition(|own| own.slot <= slot) {
            _ if value == 0 => {}
            Some(at) if self.0[at].slot != slot => self.0.insert(at + 1, Accumulator { slot, value }),
            Some(at) if self.0[at].value.wrapping_add(value) == 0 => _ = self.0.remove(at),
            Some(at) => self.0[at].value = self.0[at].value.wrapping_add(value),
            None => self.0.insert(0, Accumulator { slot, value }),
        }
    }

    #[inline]
    pub fn get(&self, slot: u32) -> i128 {
        self.0.binary_search_by_key(&slot, |own| own.slot).map_or(0, |at| self.0[at].value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, i128)> {
        self.0.iter().map(|own| (own.slot, own.value))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The `nth` function's slots from `first` on, each by its number within the function.
    pub fn of_function(&self, nth: usize, first: u32) -> impl Iterator<Item = (u32, i128)> {
        let slots = slot(nth, first)..slot(nth, SLOTS);
        self.iter().filter(move |(slot, _)| slots.contains(slot)).map(|(slot, value)| (slot % SLOTS, value))
    }

    pub fn integer(&self, nth: usize) -> i256 {
        let low = i256::from_i128(self.get(slot(nth, LOW)));
        (i256::from_i128(self.get(slot(nth, HIGH))) << 64u8).wrapping_add(low)
    }

    pub fn float(&self, nth: usize) -> f64 {
        let finite = self.of_function(nth, FINITE).map(|(own, sum)| scaled(sum as f64, own));
        finite.chain(self.special_floats(nth)).fold(0.0, |sum, part| sum + part)
    }

    /// Floats that add up to the sum without rounding.
    pub fn exact_floats(&self, nth: usize) -> impl Iterator<Item = f64> {
        let pieces = |(own, sum): (u32, i128)| {
            let (low, middle) = (sum % (1 << 43), sum % (1 << 86));
            [low, middle - low, sum - middle].map(|piece| scaled(piece as f64, own))
        };
        self.of_function(nth, FINITE).flat_map(pieces).chain(self.special_floats(nth))
    }

    fn special_floats(&self, nth: usize) -> impl Iterator<Item = f64> {
        let special = [(NAN, f64::NAN), (INFINITE[0], f64::INFINITY), (INFINITE[1], f64::NEG_INFINITY)];
        special.into_iter().filter(move |(own, _)| self.get(slot(nth, *own)) != 0).map(|(_, value)| value)
    }
}

/// The value of a sum of mantissas in one of a function's slots.
fn scaled(sum: f64, own: u32) -> f64 {
    // Scale in two steps, because the whole power of two may be outside a float's range.
    let power = 32 * (own - FINITE) as i32 - 1075;
    let half = |power: i32| f64::from_bits(((power + 1023) as u64) << 52);
    sum * half(power / 2) * half(power - power / 2)
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn retractions_leave_exactly_the_value_that_stays() {
        let mut rng = StdRng::seed_from_u64(0);
        for _ in 0..2000 {
            let (mut sums, values) = (
                Sums::default(),
                [(); 5].map(|()| {
                    (f64::from_bits(rng.random::<u64>() >> (rng.random_range(0..2) * 12)), rng.random::<i128>())
                }),
            );
            for (diff, values) in [(3, &values[..]), (-3, &values[1..]), (-2, &values[..1])] {
                for (float, integer) in values {
                    let ((own, part), [low, high]) = (float_part(*float), integer_parts(*integer));
                    for (slot, value) in [(slot(1, own), part), (slot(2, LOW), low), (slot(2, HIGH), high)] {
                        sums.add(slot, value * diff);
                    }
                }
            }
            assert!(sums.float(1) == values[0].0 || (sums.float(1).is_nan() && values[0].0.is_nan()), "{values:?}");
            assert_eq!(sums.integer(2), i256::from_i128(values[0].1));
        }
    }
}
