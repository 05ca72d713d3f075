//! Counts and sums as a differential diff type, so that an update costs one addition, whatever the size of its group.
//!
//! All sums are exact, even those of floats. So a sum does not drift under retractions, and depends neither on the
//! order of its values nor on the number of workers.

use arrow::datatypes::i256;
use differential_dataflow::difference::{IsZero, Semigroup};
use serde::{Deserialize, Serialize};

// Each aggregate function has `SLOTS` accumulators. An integer is split into its low and high 64 bits.
const COUNT: u32 = 0;
const LOW: u32 = 1;
const HIGH: u32 = 2;
const NAN: u32 = 3;
const INFINITE: [u32; 2] = [4, 5];
/// The first slot for finite floats. Each slot from here on sums the mantissas of 32 consecutive exponents.
const FINITE: u32 = 64;
const SLOTS: u32 = 128;

/// A sparse vector of accumulators: sorted by slot, and with no zeros.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Sums(Vec<(u32, i128)>);

impl Sums {
    fn add(&mut self, slot: u32, value: i128) {
        match self.0.binary_search_by_key(&slot, |(slot, _)| *slot) {
            Ok(at) if self.0[at].1.wrapping_add(value) == 0 => _ = self.0.remove(at),
            Ok(at) => self.0[at].1 = self.0[at].1.wrapping_add(value),
            Err(at) if value != 0 => self.0.insert(at, (slot, value)),
            Err(_) => {}
        }
    }

    fn get(&self, nth: usize, slot: u32) -> i128 {
        self.0.binary_search_by_key(&(nth as u32 * SLOTS + slot), |(slot, _)| *slot).map_or(0, |at| self.0[at].1)
    }

    pub fn add_count(&mut self, nth: usize, diff: i64) {
        self.add(nth as u32 * SLOTS + COUNT, diff.into());
    }

    pub fn add_integer(&mut self, nth: usize, value: i128, diff: i64) {
        let (first, low) = (nth as u32 * SLOTS, i128::from(value as i64));
        self.add(first + LOW, low * i128::from(diff));
        self.add(first + HIGH, ((value >> 64) + i128::from(low < 0)) * i128::from(diff));
    }

    pub fn add_float(&mut self, nth: usize, value: f64, diff: i64) {
        let (first, bits) = (nth as u32 * SLOTS, value.to_bits());
        if !value.is_finite() {
            return self
                .add(first + if value.is_nan() { NAN } else { INFINITE[usize::from(value < 0.0)] }, diff.into());
        }
        let exponent = (bits >> 52) as u32 & 0x7ff;
        let mantissa = i128::from(bits & ((1 << 52) - 1) | u64::from(exponent > 0) << 52) << (exponent.max(1) % 32);
        self.add(
            first + FINITE + exponent / 32,
            mantissa.wrapping_mul(i128::from(diff) * if value < 0.0 { -1 } else { 1 }),
        );
    }

    pub fn count(&self, nth: usize) -> i128 {
        self.get(nth, COUNT)
    }

    pub fn integer(&self, nth: usize) -> i256 {
        i256::from_i128(self.get(nth, HIGH))
            .wrapping_mul(i256::from_i128(1 << 64))
            .wrapping_add(i256::from_i128(self.get(nth, LOW)))
    }

    pub fn float(&self, nth: usize) -> f64 {
        let special = [(NAN, f64::NAN), (INFINITE[0], f64::INFINITY), (INFINITE[1], f64::NEG_INFINITY)];
        let special = special.into_iter().filter(|(slot, _)| self.get(nth, *slot) != 0).map(|(_, value)| value);
        let first = nth as u32 * SLOTS + FINITE;
        let finite =
            self.0.iter().filter(|(slot, _)| (first..first + SLOTS - FINITE).contains(slot)).map(|(slot, sum)| {
                // Scale in two steps, because the whole power of two may be outside a float's range.
                let power = 32 * (slot - first) as i32 - 1075;
                let half = |power: i32| f64::from_bits(((power + 1023) as u64) << 52);
                *sum as f64 * half(power / 2) * half(power - power / 2)
            });
        finite.chain(special).fold(0.0, |sum, part| sum + part)
    }
}

impl IsZero for Sums {
    fn is_zero(&self) -> bool {
        self.0.is_empty()
    }
}

impl Semigroup for Sums {
    fn plus_equals(&mut self, other: &Self) {
        for (slot, value) in &other.0 {
            self.add(*slot, *value);
        }
    }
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
                    sums.add_float(1, *float, diff);
                    sums.add_integer(2, *integer, diff);
                }
            }
            assert!(sums.float(1) == values[0].0 || (sums.float(1).is_nan() && values[0].0.is_nan()), "{values:?}");
            assert_eq!(sums.integer(2), i256::from_i128(values[0].1));
        }
    }
}
