//! A consumer that belongs to no group, and the state of its topic.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use differential_deltalake_core::error::{Error, Result, bail, error};
use rdkafka::consumer::{BaseConsumer, Consumer as _, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::{ClientConfig, ClientContext, Offset, TopicPartitionList};

use super::describe::describe;
use crate::kafka::options::{FIXED, TopicAddress, TopicOptions};
use crate::kafka::position::TopicState;

/// How long a request may take, with librdkafka's own retries.
const TIMEOUT: Duration = Duration::from_secs(20);

const DEFAULTS: [(&str, &str); 5] = [
    // librdkafka wants a group's name, though it is never joined or told of an offset.
    ("group.id", "ddlake"),
    ("client.id", "ddlake"),
    ("check.crcs", "true"),
    ("fetch.wait.max.ms", "100"),
    // By default a consumer whose queue has been full fetches nothing for a second.
    ("fetch.queue.backoff.ms", "5"),
];

/// Keeps librdkafka's last explanation, since its errors are only codes.
#[derive(Default)]
pub struct LastReason(Mutex<String>);

impl ClientContext for LastReason {
    fn error(&self, error: KafkaError, reason: &str) {
        let is_telling = !matches!(error.rdkafka_error_code(), Some(Code::AllBrokersDown | Code::PartitionEOF));
        if let (Ok(mut own), true) = (self.0.lock(), is_telling) {
            *own = reason.into();
        }
    }
}

impl ConsumerContext for LastReason {}

pub struct Consumer {
    pub(super) inner: BaseConsumer<LastReason>,
    pub(super) address: TopicAddress,
}

impl Consumer {
    pub fn new(address: &TopicAddress, options: &TopicOptions) -> Result<Self> {
        let mut config = ClientConfig::new();
        config.set("bootstrap.servers", &address.servers);
        for (key, value) in
            DEFAULTS.into_iter().chain(options.client.iter().map(|(key, value)| (&**key, &**value))).chain(FIXED)
        {
            config.set(key, value);
        }
        let inner = config.create_with_context(LastReason::default()).map_err(|cause| match cause {
            // The error has the value too, which may be a password.
            KafkaError::ClientConfig(_, why, key, _) => {
                error!(Options, "`source.kafka.{key}` is refused ({why}); correct it")
            }
            cause => error!(Options, "the Kafka client cannot start ({cause}); correct the `source.kafka.` options"),
        })?;
        Ok(Self { inner, address: address.clone() })
    }

    pub(super) fn failed(&self, cause: impl std::fmt::Display) -> Error {
        let reason = self.inner.context().0.lock().map(|own| own.clone()).unwrap_or_default();
        let reason = if reason.is_empty() { cause.to_string() } else { reason };
        error!(
            Storage,
            "the brokers cannot be read ({reason}); check their address and `source.kafka.security.protocol`"
        )
    }

    /// Fails for an error that librdkafka's retries will not cure.
    pub(super) fn check(&self, error: &KafkaError) -> Result<()> {
        let reason = || self.inner.context().0.lock().map(|own| own.clone()).unwrap_or_default();
        match error.rdkafka_error_code() {
            Some(Code::Authentication | Code::SaslAuthenticationFailed) => {
                bail!(Options, "the login was refused ({}); check the `source.kafka.sasl.` options", reason())
            }
            Some(Code::SSL) => bail!(Options, "TLS failed ({}); check the `source.kafka.ssl.` options", reason()),
            Some(Code::TopicAuthorizationFailed) => {
                bail!(Options, "the topic may not be read; grant Describe and Read on it")
            }
            Some(
                Code::UnknownTopicOrPartition | Code::UnknownTopic | Code::UnknownPartition | Code::UnknownTopicId,
            ) => {
                bail!(Options, "there is no such topic; check its name")
            }
            Some(Code::AutoOffsetReset | Code::OffsetOutOfRange | Code::LogTruncation) => {
                bail!(
                    Conflict,
                    "records went away while they were being read ({}); start again, which says which",
                    reason()
                )
            }
            Some(
                Code::BadMessage | Code::BadCompression | Code::InvalidMessage | Code::NotImplemented | Code::Fatal,
            ) => {
                bail!(Data, "some records cannot be fetched ({}); repair the topic's log", reason())
            }
            _ => Ok(()),
        }
    }

    /// The topic's id, and its number of partitions. The consumer must not be reading.
    pub fn describe(&self) -> Result<(String, usize)> {
        let began = Instant::now();
        let is_waiting = || match self.inner.poll(Duration::ZERO) {
            Some(Err(error)) => self.check(&error),
            _ if began.elapsed() > 2 * TIMEOUT => Err(self.failed("no answer")),
            _ => Ok(()),
        };
        describe(self.inner.client(), &self.address.name, TIMEOUT, is_waiting)?
            .map_err(|code| self.check(&KafkaError::Global(code)).err().unwrap_or_else(|| self.failed(code)))
    }

    pub fn state(&self) -> Result<TopicState> {
        let (id, partitions) = self.describe()?;
        let offsets = |which| {
            let mut all = TopicPartitionList::new();
            (0..partitions as i32)
                .try_for_each(|partition| all.add_partition_offset(&self.address.name, partition, which))?;
            let found = self.inner.offsets_for_times(all, TIMEOUT)?;
            let offset = |own: &rdkafka::topic_partition_list::TopicPartitionListElem| match own
                .error()
                .map(|()| own.offset())?
            {
                Offset::Offset(offset) => Ok((own.partition(), offset)),
                _ => Err(KafkaError::OffsetFetch(Code::OffsetNotAvailable)),
            };
            found.elements().iter().map(offset).collect::<Result<std::collections::BTreeMap<_, _>, KafkaError>>()
        };
        let began = Instant::now();
        loop {
            match offsets(Offset::Beginning).and_then(|starts| Ok((starts, offsets(Offset::End)?))) {
                Ok((starts, ends)) => {
                    let range = |((partition, start), end)| (partition, start..end);
                    return Ok(TopicState {
                        id,
                        ranges: starts.into_iter().zip(ends.into_values()).map(range).collect(),
                    });
                }
                Err(cause) if began.elapsed() > TIMEOUT => return Err(self.failed(cause)),
                // A new partition has no leader at first.
                Err(_) => std::thread::sleep(Duration::from_millis(100)),
            }
        }
    }
}
