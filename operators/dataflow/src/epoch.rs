//! Conversion between dataflow timestamps and the integer epochs that a table stores.

use std::time::Duration;

use differential_deltalake_core::error::{Result, error};
use timely::order::TotalOrder;
use timely::progress::Timestamp;

/// A totally ordered timestamp that maps to `i64`.
///
/// The map must keep order, and give distinct times distinct integers.
pub trait Epoch: Timestamp + TotalOrder {
    /// The integer for this time, if it has one.
    fn to_i64(&self) -> Option<i64>;

    /// The first time whose integer is at least `epoch`, if there is one.
    fn from_i64(epoch: i64) -> Option<Self>;
}

macro_rules! integers {
    ($($type:ty),+) => {$(
        impl Epoch for $type {
            fn to_i64(&self) -> Option<i64> {
                i64::try_from(*self).ok()
            }

            fn from_i64(epoch: i64) -> Option<Self> {
                Self::try_from(epoch).ok().or((epoch < 0).then_some(Self::MIN))
            }
        }
    )+};
}

integers!(u8, u16, u32, u64, usize, i8, i16, i32, i64, isize);

/// In nanoseconds.
impl Epoch for Duration {
    fn to_i64(&self) -> Option<i64> {
        self.as_nanos().try_into().ok()
    }

    fn from_i64(epoch: i64) -> Option<Self> {
        Some(Self::from_nanos(epoch.max(0) as u64))
    }
}

/// Converts a timestamp to its epoch. `i64::MAX` is reserved, so that every epoch has a frontier after it.
pub(crate) fn to_epoch<T: Epoch>(time: &T) -> Result<i64> {
    let number = time.to_i64().filter(|number| *number < i64::MAX);
    number.ok_or_else(|| error!(Data, "the time {time:?} is too large to store; use epochs below {}", i64::MAX))
}

/// Returns the first timestamp at or after an epoch.
pub(crate) fn to_time<T: Epoch>(number: i64) -> Result<T> {
    T::from_i64(number).ok_or_else(|| {
        let type_ = std::any::type_name::<T>();
        error!(Options, "the stream has reached epoch {number}, which `{type_}` cannot hold; use a wider time type")
    })
}
