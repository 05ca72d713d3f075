//! Typed SQL expressions on Arrow batches.
//!
//! They are evaluated by Arrow's kernels, some of DataFusion's, and our own. [`bind`] builds them from the expressions of
//! a query's plan, and [`spark`] from the Spark SQL that a table keeps for its constraints and columns.

pub mod bind;
mod calendar;
pub mod casts;
pub mod comparison;
pub mod expression;
pub mod functions;
pub mod spark;
pub mod types;
