//! Checks and completes the change events that need more than their own file.

pub(crate) mod redelivery;
pub(crate) mod row_counts;
pub(crate) mod truncate;
pub(crate) mod unchanged_values;
