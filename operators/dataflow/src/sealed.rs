//! Keeps other crates from implementing the extension traits.

use differential_dataflow::VecCollection;
use timely::dataflow::{Scope, StreamVec};
use timely::progress::Timestamp;

/// No other crate can name this trait, so none can implement an extension trait. Those can therefore gain methods.
pub trait Sealed {}

impl<T: Timestamp, D: 'static, R: 'static> Sealed for VecCollection<'_, T, D, R> {}
impl<T: Timestamp, D> Sealed for StreamVec<'_, T, D> {}
impl<T: Timestamp> Sealed for Scope<'_, T> {}
