//! AWS Glue's Data Catalog, in which a table is entered so that both Athena and Spark take it for a Delta table.
//!
//! `deltalake`'s crate for Glue only looks tables up, and brings an SDK that takes minutes to build.

use arrow::datatypes::DataType;
use async_trait::async_trait;
use aws_config::{Region, SdkConfig};
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use delta_kernel::actions::Metadata;
use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_core::row::schema::{self, map_fields, type_name};
use object_store::aws::{AwsAuthorizer, AwsCredential};
use serde_json::{Value, json};

use super::NamedTable;
use super::external::{CatalogEntry, ExternalLog};
use super::http::{CatalogClient, Refusal, with_retries};
use crate::log::LogListing;
use crate::runtime;
use crate::store::Store;
use crate::table_metadata::TableMetadata;

const OPTIONS: &[&str] =
    &["id", "aws_region", "aws_endpoint", "aws_access_key_id", "aws_secret_access_key", "aws_session_token"];

/// The members of a table that an update must give again, or lose.
const TABLE_INPUT: [&str; 8] =
    ["Name", "Description", "Owner", "Retention", "StorageDescriptor", "PartitionKeys", "TableType", "Parameters"];

struct GlueTable {
    client: CatalogClient,
    config: SdkConfig,
    region: String,
    endpoint: String,
    catalog_id: Option<String>,
    database: String,
    name: String,
    /// Where the table is, or is to be created.
    url: String,
}

pub fn open(table: &NamedTable) -> Result<Store> {
    let runtime = runtime::handle()?;
    let mut glue = runtime.block_on(GlueTable::new(table))?;
    let found = runtime.block_on(glue.get())?.map(|entry| location(&entry)).transpose()?;
    let (given, is_missing) = (table.given_url()?, found.is_none());
    glue.url = match (found, &given) {
        (Some(found), _) => table.check_url(&found).map(|()| found)?,
        (None, Some(given)) => given.clone(),
        (None, None) => runtime.block_on(glue.default_url())?,
    };
    let store = table.open_url(&glue.url)?;
    // Version 0 may be all that a run stored before it could register the table.
    if is_missing && given.is_none() && store.block(LogListing::read(&store))?.latest() > Some(0) {
        bail!(
            Table,
            "the catalog has no such table, but {} holds one, as after a DROP; give that as `table_path` to register it \
             again, or another `table_path` for a new table",
            glue.url
        );
    }
    Ok(store.with_log(ExternalLog::new(glue, is_missing)))
}

/// Where an entry says that its Delta table is. Spark leaves only a placeholder in `Location`.
fn location(entry: &Value) -> Result<String> {
    let is_delta = |key| entry["Parameters"][key].as_str().is_some_and(|own| own.eq_ignore_ascii_case("delta"));
    let storage = &entry["StorageDescriptor"];
    match storage["SerdeInfo"]["Parameters"]["path"].as_str().or(storage["Location"].as_str()) {
        Some(url) if is_delta("table_type") || is_delta("spark.sql.sources.provider") => Ok(url.into()),
        _ => bail!(Table, "the catalog has this name for something other than a Delta table; use another name"),
    }
}

fn hive_type(data_type: &DataType) -> String {
    match data_type {
        DataType::Int8 => "tinyint".into(),
        DataType::Int16 => "smallint".into(),
        DataType::Int32 => "int".into(),
        DataType::Int64 => "bigint".into(),
        DataType::Timestamp(..) => "timestamp".into(),
        DataType::List(item) => format!("array<{}>", hive_type(item.data_type())),
        DataType::Map(entries, _) if let Some((key, value)) = map_fields(entries) => {
            format!("map<{},{}>", hive_type(key.data_type()), hive_type(value.data_type()))
        }
        DataType::Struct(fields) => {
            let fields = fields.iter().map(|field| format!("{}:{}", field.name(), hive_type(field.data_type())));
            format!("struct<{}>", fields.collect::<Vec<_>>().join(","))
        }
        other => type_name(other),
    }
}

/// Gives an entry a table's columns and partition keys. Those that it has keep their comments.
fn set_columns(entry: &mut Value, metadata: &Metadata) -> Result<()> {
    let (table, old) = (schema::from_json(metadata.schema_string())?, entry.clone());
    let old = [&old["StorageDescriptor"]["Columns"], &old["PartitionKeys"]];
    let column = |name: &String| {
        let mut known = old.iter().filter_map(|columns| columns.as_array()).flatten();
        let lower = name.to_lowercase();
        let mut column = known.find(|own| own["Name"] == lower).cloned().unwrap_or(json!({ "Name": lower }));
        column["Type"] = hive_type(table.field(schema::position(table.fields(), name)?).data_type()).into();
        Some(column)
    };
    let partitions = metadata.partition_columns();
    let others = table.fields().iter().map(|field| field.name()).filter(|name| !partitions.contains(name));
    entry["StorageDescriptor"]["Columns"] = others.filter_map(column).collect();
    entry["PartitionKeys"] = partitions.iter().filter_map(column).collect();
    Ok(())
}

impl GlueTable {
    async fn new(table: &NamedTable<'_>) -> Result<Self> {
        table.check_options(OPTIONS)?;
        let [database, name] = table.parts("DATABASE.TABLE")?.map(|part| part.to_lowercase());
        let of_store = |key: &str| {
            let mut all = table.location.storage_options().iter();
            all.find(|(own, _)| own.eq_ignore_ascii_case(key)).map(|(_, value)| value.as_str())
        };
        let mut config = aws_config::from_env();
        if let Some(region) = table.option("aws_region").or(of_store("aws_region")) {
            config = config.region(Region::new(region.to_owned()));
        }
        let has_own_keys = table.option("aws_access_key_id").is_some();
        let key = |key| if has_own_keys { table.option(key) } else { of_store(key) };
        if let Some((id, secret)) = key("aws_access_key_id").zip(key("aws_secret_access_key")) {
            let token = key("aws_session_token").map(String::from);
            config = config.credentials_provider(Credentials::new(id, secret, token, None, "options"));
        }
        let config = config.load().await;
        let is_name = |region: &String| region.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '-');
        let region = config.region().map(ToString::to_string).filter(is_name);
        let region = region.ok_or_else(|| error!(Options, "Glue needs a region; set `catalog.aws_region`"))?;
        let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let endpoint = table.option("aws_endpoint").map(String::from).or(std::env::var("AWS_ENDPOINT_URL_GLUE").ok());
        let endpoint = endpoint.or(config.endpoint_url().map(String::from));
        Ok(Self {
            client: CatalogClient::new(table.secrets.clone())?,
            endpoint: endpoint.unwrap_or(format!("https://glue.{region}.{domain}/")),
            catalog_id: table.option("id").map(String::from),
            url: String::new(),
            config,
            region,
            database,
            name,
        })
    }

    async fn call(&self, operation: &str, mut body: Value) -> Result<Value, Refusal> {
        if let Some(id) = &self.catalog_id {
            body["CatalogId"] = id.as_str().into();
        }
        let body = body.to_string();
        with_retries(async || {
            let provider =
                self.config.credentials_provider().ok_or_else(|| Refusal::local("there are no credentials"))?;
            let found = provider.provide_credentials().await.map_err(Refusal::local)?;
            let credential = AwsCredential {
                key_id: found.access_key_id().into(),
                secret_key: found.secret_access_key().into(),
                token: found.session_token().map(String::from),
            };
            let parts = [&credential.key_id, &credential.secret_key].into_iter().chain(&credential.token);
            self.client.secrets.add(parts.clone().cloned());
            // The signer panics on these.
            if parts.flat_map(|part| part.chars()).any(|letter| !letter.is_ascii_graphic()) {
                return Err(Refusal::local("a credential has a line end or another character that cannot be sent"));
            }
            let url = url::Url::parse(&self.endpoint).ok().filter(|url| url.has_host());
            let request = http::Request::post(url.ok_or_else(|| Refusal::local("its endpoint is no URL"))?.as_str())
                .header("content-type", "application/x-amz-json-1.1")
                .header("x-amz-target", format!("AWSGlue.{operation}"));
            let mut request = request.body(body.clone().into()).map_err(Refusal::local)?;
            AwsAuthorizer::new(&credential, "glue", &self.region).authorize(&mut request, None);
            let signed = self.client.http.post(&self.endpoint).headers(request.headers().clone());
            self.client.send(signed.body(body.clone()).build()).await
        })
        .await
    }

    /// `None` if the catalog has no such table.
    async fn get(&self) -> Result<Option<Value>> {
        match self.call("GetTable", json!({ "DatabaseName": self.database, "Name": self.name })).await {
            Ok(found) => Ok(found.get("Table").cloned()),
            Err(refusal) if refusal.kind.contains("EntityNotFound") => Ok(None),
            Err(refusal) => Err(refusal.explain("look the table up")),
        }
    }

    async fn default_url(&self) -> Result<String> {
        let found = self.call("GetDatabase", json!({ "Name": self.database })).await;
        let found = found.map_err(|refusal| refusal.explain("look the table's database up"))?;
        match found["Database"]["LocationUri"].as_str().filter(|url| !url.is_empty()) {
            Some(url) => Ok(format!("{}/{}", url.trim_end_matches('/'), self.name)),
            None => bail!(
                Table,
                "the catalog has no such table, and its database has no location for a new one; check the name, or give \
                 `table_path` beside `table_name`"
            ),
        }
    }
}

#[async_trait]
impl CatalogEntry for GlueTable {
    async fn register(&self, table: &TableMetadata) -> Result<()> {
        let mut entry = json!({
            "Name": self.name,
            "TableType": "EXTERNAL_TABLE",
            "Parameters": { "EXTERNAL": "TRUE", "table_type": "DELTA", "spark.sql.sources.provider": "delta" },
            "StorageDescriptor": {
                "Location": self.url,
                "InputFormat": "org.apache.hadoop.mapred.SequenceFileInputFormat",
                "OutputFormat": "org.apache.hadoop.hive.ql.io.HiveSequenceFileOutputFormat",
                "SerdeInfo": {
                    "SerializationLibrary": "org.apache.hadoop.hive.serde2.lazy.LazySimpleSerDe",
                    "Parameters": { "path": self.url, "serialization.format": "1" },
                },
            },
        });
        set_columns(&mut entry, &table.metadata)?;
        match self.call("CreateTable", json!({ "DatabaseName": self.database, "TableInput": entry })).await {
            Err(refusal) if refusal.kind.contains("AlreadyExists") => {
                let found = self.get().await?.map(|entry| location(&entry)).transpose()?;
                super::external::check_same_place(found.as_deref(), &self.url)
            }
            done => done.map(drop).map_err(|refusal| refusal.explain("register the table")),
        }
    }

    async fn describe(&self, metadata: &Metadata) -> Result<()> {
        let Some(found) = self.get().await? else { return Ok(()) };
        // Spark's entries have one placeholder column, and keep the real ones in their parameters.
        if found["StorageDescriptor"]["Columns"][0]["Name"] == "col" && found["Parameters"]["table_type"].is_null() {
            return Ok(());
        }
        let old: Value = TABLE_INPUT.iter().filter_map(|key| Some((*key, found.get(key)?.clone()))).collect();
        let mut entry = old.clone();
        set_columns(&mut entry, metadata)?;
        if entry == old {
            return Ok(());
        }
        let updated = self.call("UpdateTable", json!({ "DatabaseName": self.database, "TableInput": entry })).await;
        updated.map(drop).map_err(|refusal| refusal.explain("update the table's columns"))
    }
}
