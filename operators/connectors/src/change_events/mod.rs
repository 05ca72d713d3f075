//! Completes the change events that need the table's current rows.

pub(crate) mod truncate;
pub(crate) mod unchanged_values;
