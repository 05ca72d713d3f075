//! Fetches schemas from a registry with Confluent's API, and converts the records that name them to JSON.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_core::row::schema;
use differential_deltalake_delta::runtime;
use differential_deltalake_formats::AvroReader;
use serde::Deserialize;

use crate::kafka::options::TopicOptions;

const TIMEOUT: Duration = Duration::from_secs(20);
const ATTEMPTS: u32 = 5;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct RegisteredSchema {
    schema: String,
    schema_type: Option<String>,
    #[serde(default)]
    references: Vec<serde::de::IgnoredAny>,
}

/// The id of the schema that a record begins with, and the rest of the record.
fn framing(record: &[u8]) -> Option<(u32, &[u8])> {
    let ([0, id @ ..], rest) = record.split_first_chunk::<5>()? else { return None };
    Some((u32::from_be_bytes(*id), rest))
}

pub struct Registry {
    client: reqwest::Client,
    url: String,
    login: Option<String>,
    formats: HashMap<u32, RecordFormat>,
}

enum RecordFormat {
    Avro(Box<AvroReader>),
    Json,
    /// The registry has no such schema.
    Unknown,
}

impl Registry {
    pub fn new(options: &TopicOptions) -> Result<Option<Self>> {
        let Some(url) = options.registry_url.clone() else { return Ok(None) };
        let mut client = reqwest::Client::builder().timeout(TIMEOUT);
        if let Some(path) = &options.registry_authority {
            let unusable =
                |cause: &dyn std::fmt::Display| error!(Options, "cannot use {path} ({cause}); name a PEM file");
            let certificates =
                reqwest::Certificate::from_pem_bundle(&std::fs::read(path).map_err(|own| unusable(&own))?);
            client = certificates
                .map_err(|own| unusable(&own))?
                .into_iter()
                .fold(client, |client, own| client.add_root_certificate(own));
        }
        let client = client.build().map_err(|cause| error!(Options(cause), "no HTTP client can be made ({cause})"))?;
        Ok(Some(Self { client, url, login: options.registry_login.clone(), formats: HashMap::new() }))
    }

    fn fetch(&self, id: u32) -> Result<RecordFormat> {
        let get = async || {
            let mut request = self.client.get(format!("{}/schemas/ids/{id}", self.url));
            if let Some((user, password)) = self.login.as_ref().map(|own| own.split_once(':').unwrap_or((own, ""))) {
                request = request.basic_auth(user, Some(password));
            }
            let response = request.send().await?;
            let status = response.error_for_status_ref().map(drop);
            let body = response.bytes().await?;
            // A wrong URL has the status 404 too, but not this code.
            let is_unknown =
                serde_json::from_slice::<serde_json::Value>(&body).is_ok_and(|own| own["error_code"] == 40403);
            if is_unknown { Ok(None) } else { status.map(|()| Some(body)) }
        };
        let mut attempt = 0;
        let body = loop {
            attempt += 1;
            match runtime::handle()?.block_on(get()).map_err(reqwest::Error::without_url) {
                Ok(Some(body)) => break body,
                Ok(None) => return Ok(RecordFormat::Unknown),
                Err(cause)
                    if attempt == ATTEMPTS
                        || cause.is_builder()
                        || cause.status().is_some_and(|own| own.is_client_error()) =>
                {
                    bail!(
                        Storage(cause),
                        "the registry did not give the schema {id} ({cause}); check `source.kafka.schema.registry.url` and \
                     `source.kafka.basic.auth.user.info`"
                    )
                }
                Err(_) => std::thread::sleep(Duration::from_millis(100 << attempt)),
            }
        };
        let found: RegisteredSchema = serde_json::from_slice(&body).map_err(|cause| {
            error!(Options(cause), "the registry's answer is no schema; check `source.kafka.schema.registry.url`")
        })?;
        match found.schema_type.as_deref().unwrap_or("AVRO") {
            "JSON" => Ok(RecordFormat::Json),
            "AVRO" if found.references.is_empty() => {
                AvroReader::new(id, &found.schema).map(|own| RecordFormat::Avro(own.into()))
            }
            "AVRO" => bail!(Schema, "the schema {id} refers to others, which is not supported; register it whole"),
            other => bail!(Schema, "the schema {id} is {other}; write the topic as Avro or JSON"),
        }
    }

    /// The JSON of each record, or why it cannot be read. `None` for one that names no schema. The columns of the
    /// schemas are added to `declared`.
    pub fn convert(
        &mut self,
        records: &[Option<&[u8]>],
        declared: &mut Vec<String>,
    ) -> Result<Vec<Option<Result<Vec<u8>>>>> {
        let (mut all, mut by_schema) = (vec![None; records.len()], BTreeMap::<_, (Vec<_>, Vec<_>)>::new());
        for (at, record) in records.iter().enumerate() {
            if let Some((record, (id, _))) = record.and_then(|own| Some((own, framing(own)?))) {
                by_schema.entry(id).or_default().extend([(at, record)]);
            }
        }
        for (id, (places, records)) in by_schema {
            if !self.formats.contains_key(&id) {
                self.formats.insert(id, self.fetch(id)?);
            }
            let texts: Vec<_> = match &self.formats[&id] {
                RecordFormat::Avro(reader) => {
                    declared.push(schema::to_json(&reader.schema)?);
                    reader.to_json(&records).into_iter().map(|own| own.map(String::into_bytes)).collect()
                }
                RecordFormat::Unknown => vec![Err(error!(Data, "the registry has no schema {id}")); records.len()],
                RecordFormat::Json => records.iter().map(|own| Ok(framing(own).unwrap_or_default().1.into())).collect(),
            };
            for (at, text) in places.into_iter().zip(texts) {
                all[at] = Some(text);
            }
        }
        Ok(all)
    }
}
