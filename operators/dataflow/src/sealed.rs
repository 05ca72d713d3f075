//! Keeps other crates from implementing the extension traits.

use differential_dataflow::VecCollection;
use timely::dataflow::{Scope, StreamVec};
use timely::progress::Timestamp;

/// No other crate can name it, and so none can implement an extension trait, which may then gain methods.
pub trait Sealed {}

impl<T: Timestamp, D: 'static, R: 'static> Sealed for VecCollection<'_, T, D, R> {}
impl<T: Timestamp, D> Sealed for StreamVec<'_, T, D> {}
impl<T: Timestamp> Sealed for Scope<'_, T> {}
