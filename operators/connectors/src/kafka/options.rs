//! A topic's address and options.

use std::collections::BTreeMap;

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_formats::RecordPart;
use serde::{Deserialize, Serialize};

/// What exactly-once reading depends on.
pub const FIXED: [(&str, &str); 5] = [
    ("isolation.level", "read_committed"),
    ("auto.offset.reset", "error"),
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("enable.partition.eof", "true"),
];

const PARTS: [(&str, RecordPart); 4] = [
    ("key_column", RecordPart::Key),
    ("partition_column", RecordPart::Partition),
    ("offset_column", RecordPart::Offset),
    ("time_column", RecordPart::Time),
];

pub fn is_url(text: &str) -> bool {
    text.starts_with("kafka://")
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicAddress {
    pub servers: String,
    pub name: String,
}

impl TopicAddress {
    pub fn parse(url: &str) -> Result<Self> {
        let is_name =
            |name: &str| !name.is_empty() && name.chars().all(|own| own.is_ascii_alphanumeric() || "._-".contains(own));
        match url.strip_prefix("kafka://").and_then(|rest| rest.split_once('/')) {
            Some((servers, name)) if !servers.is_empty() && !servers.contains('@') && is_name(name) => {
                Ok(Self { servers: servers.into(), name: name.into() })
            }
            _ => bail!(
                Options,
                "a topic's URL is malformed; write kafka://HOST:PORT/TOPIC, and give any login as `source.kafka.sasl.…`"
            ),
        }
    }
}

impl std::fmt::Display for TopicAddress {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "kafka://{}/{}", self.servers, self.name)
    }
}

/// The properties under `source.kafka.`. It has no `Debug`, since they may hold passwords.
#[derive(Clone, Default)]
pub struct TopicOptions {
    /// The columns that get the parts of each record.
    pub columns: BTreeMap<RecordPart, String>,
    /// Whether to go on after records that are gone.
    pub skips_lost: bool,
    pub registry_url: Option<String>,
    pub registry_login: Option<String>,
    pub registry_authority: Option<String>,
    /// The properties of librdkafka.
    pub client: BTreeMap<String, String>,
}

impl TopicOptions {
    pub fn set(&mut self, key: &str, value: &str) -> Result<()> {
        match (key, value) {
            _ if let Some((_, part)) = PARTS.iter().find(|(own, _)| *own == key) => {
                _ = self.columns.insert(*part, value.into())
            }
            ("on_data_loss", "skip" | "error") => self.skips_lost = value == "skip",
            ("on_data_loss", _) => bail!(Options, "`source.kafka.on_data_loss` cannot be {value:?}; use error or skip"),
            ("schema.registry.url", _) => self.registry_url = Some(value.trim_end_matches('/').into()),
            ("basic.auth.user.info", _) => self.registry_login = Some(value.into()),
            ("schema.registry.ssl.ca.location", _) => self.registry_authority = Some(value.into()),
            _ if FIXED.iter().any(|(own, fixed)| *own == key && *fixed != value) => {
                bail!(Options, "`source.kafka.{key}` is fixed, because each record is read exactly once; leave it out")
            }
            _ => _ = self.client.insert(key.into(), value.into()),
        }
        Ok(())
    }
}
