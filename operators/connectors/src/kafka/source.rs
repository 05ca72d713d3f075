//! The operator that reads a topic in a Rust program.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use differential_dataflow::{AsCollection, VecCollection};
use differential_deltalake_core::error::{Error, Result, error};
use differential_deltalake_dataflow::context::DataflowContext;
use differential_deltalake_formats::{Messages, RecordOrigin};
use serde::de::DeserializeOwned;
use timely::dataflow::Scope;

use super::enumerator::{SourceSplit, enumerate};
use super::options::{TopicAddress, TopicOptions};
use super::records::{RecordRules, Tombstones};
use super::split::SharedReader;
use crate::reader_threads::{Deliver, Work, read_on_threads};

/// Which topic a source reads, and how.
#[derive(Clone)]
#[must_use]
pub struct KafkaOptions {
    pub(super) address: TopicAddress,
    pub(super) topic: TopicOptions,
    pub(super) follow: bool,
}

impl KafkaOptions {
    /// The topic at `kafka://HOST:PORT/TOPIC`. By default it is read up to where it ends at the start.
    pub fn new(url: &str) -> Result<Self> {
        Ok(Self { address: TopicAddress::parse(url)?, topic: TopicOptions::default(), follow: false })
    }

    /// Sets a property of librdkafka, such as `security.protocol`, or `schema.registry.url` or `on_data_loss`.
    pub fn set(mut self, key: &str, value: &str) -> Result<Self> {
        self.topic.set(key, value).map(|()| self)
    }

    /// Whether to go on reading until [`KafkaSource::stop_following`].
    pub fn follow(self, follow: bool) -> Self {
        Self { follow, ..self }
    }
}

/// Leaves out the properties, which may hold credentials.
impl std::fmt::Debug for KafkaOptions {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("KafkaOptions")
            .field("topic", &self.address)
            .field("follow", &self.follow)
            .finish_non_exhaustive()
    }
}

/// One record of a topic.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KafkaRecord<D> {
    /// Its key as text. An Avro key is its JSON.
    pub key: Option<String>,
    /// `None` for a record that has no value.
    pub value: Option<D>,
    /// Its partition.
    pub partition: i32,
    /// Its offset in that partition.
    pub offset: i64,
    /// Its timestamp.
    pub time: Option<SystemTime>,
}

/// One worker's handle on a source. A source that fails also fails the sinks of its dataflow.
pub struct KafkaSource {
    context: Rc<DataflowContext>,
    follows: Rc<Cell<bool>>,
}

impl KafkaSource {
    /// The error of the source, or of a sink of its dataflow, if this worker has heard of one. It does not wait.
    pub fn check(&self) -> Result<()> {
        self.context.check()
    }

    /// Makes a following source end where the topic ends now. Only worker 0's call counts.
    pub fn stop_following(&self) {
        self.follows.set(false);
    }
}

impl std::fmt::Debug for KafkaSource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("KafkaSource").field("follows", &self.follows.get()).finish_non_exhaustive()
    }
}

mod sealed {
    pub trait Sealed {}

    impl Sealed for timely::dataflow::Scope<'_, u64> {}
}

/// Reads a Kafka topic as a collection.
pub trait SourceKafka<'scope>: sealed::Sealed {
    /// The topic's records, whose values are JSON objects or Avro records. Call it on every worker.
    ///
    /// The workers share the partitions. The dataflow's sinks commit the offsets with their rows, and the next run goes on
    /// from there. The source takes its epochs itself, from the same clock as the dataflow's Delta sources.
    fn source_kafka<D: DeserializeOwned + Clone + Send + 'static>(
        self,
        options: &KafkaOptions,
    ) -> (VecCollection<'scope, u64, KafkaRecord<D>, isize>, KafkaSource);
}

fn decode<D: DeserializeOwned>(messages: &Messages) -> Result<Vec<KafkaRecord<D>>> {
    if let Some(bad) = messages.bad_records().into_iter().next() {
        return Err(messages.locate(Error::from(bad)));
    }
    let record = |(RecordOrigin { partition, offset, time, key }, json): (&RecordOrigin, Option<&str>)| {
        let value = json.map(serde_json::from_str).transpose().map_err(|cause| {
            error!(
                Data(cause),
                "partition {partition}, offset {offset} does not suit its type ({cause}); change the type"
            )
        })?;
        let time =
            time.and_then(|millis| SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(millis.try_into().ok()?)));
        Ok(KafkaRecord { key: key.clone(), value, partition: *partition, offset: *offset, time })
    };
    messages.records().map(record).collect()
}

impl<'scope> SourceKafka<'scope> for Scope<'scope, u64> {
    fn source_kafka<D: DeserializeOwned + Clone + Send + 'static>(
        self,
        options: &KafkaOptions,
    ) -> (VecCollection<'scope, u64, KafkaRecord<D>, isize>, KafkaSource) {
        let (context, follows) = (DataflowContext::of(self), Rc::new(Cell::new(options.follow)));
        context.has_feeder.set(true);
        let splits = enumerate(self, options.clone(), follows.clone());
        let (options, consumer) = (Arc::new(options.clone()), SharedReader::default());
        let work = move |SourceSplit { epoch, ranges, .. }| {
            let (options, consumer) = (options.clone(), consumer.clone());
            let read = move |deliver: Deliver<_>| {
                let rules = RecordRules::new(
                    Tombstones::Delete { keys: Vec::new(), others: Vec::new(), keys_differ: false },
                    true,
                );
                consumer.read((&options.address, &options.topic, options.follow), (&ranges, &rules), &mut |batch| {
                    deliver(decode(&batch.messages)?.into_iter().map(|record| (record, epoch, 1)).collect())
                        .map(|()| true)
                })
            };
            Work::Read(epoch, Box::new(read))
        };
        (read_on_threads(splits, |split| split.worker as u64, work).as_collection(), KafkaSource { context, follows })
    }
}
