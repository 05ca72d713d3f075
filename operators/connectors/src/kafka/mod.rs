//! Reads Kafka's topics. The table stores the offsets with its rows, so no consumer group is used.
//!
//! | Part | Job |
//! |---|---|
//! | `client` | Fetches exact ranges of offsets, as JSON Lines |
//! | `input`, `feeding`, `split` | A topic as an input of `load` and `sql` |
//! | `source`, `enumerator` | A topic as a collection in a Rust program |

#[cfg_attr(not(feature = "kafka"), path = "no_client.rs")]
mod client;
#[cfg(feature = "kafka")]
mod enumerator;
mod feeding;
pub(crate) mod input;
mod options;
mod position;
mod records;
#[cfg(feature = "kafka")]
mod source;
pub(crate) mod split;

pub(crate) use options::{TopicOptions, is_url};
#[cfg(feature = "kafka")]
pub use source::{KafkaOptions, KafkaRecord, KafkaSource, SourceKafka};

/// How often a follower looks where the partitions end.
pub(crate) const POLL_INTERVAL: std::time::Duration = std::time::Duration::from_millis(50);
