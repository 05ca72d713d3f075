//! The sink, the source, stored state, joins, clusters and metrics: thin wiring between timely, the engine and a Delta table.

pub mod cluster;
pub mod context;
mod control_channel;
mod epoch;
mod join;
pub mod metrics;
mod sealed;
pub mod sink;
pub mod source;
pub mod state;
mod teardown;

pub use cluster::Cluster;
pub use epoch::Epoch;
pub use join::Joins;
pub use metrics::Metrics;
pub use metrics::backlog::InputLag;
#[cfg(feature = "prometheus")]
pub use metrics::server::serve_metrics;
pub use sink::handle::{DeltaSink, ResumePoint, SinkSummary};
pub use sink::multi_sink::{CommonEpoch, ResumePoints, common_epoch, resume_together};
pub use sink::operators::{SinkDelta, SinkDeltaArrow};
pub use source::handle::DeltaSource;
pub use source::operators::SourceDelta;
pub use source::shared::SharedTable;
pub use state::Persist;
