//! The requests about one table in Unity Catalog.

use delta_kernel::actions::Protocol;
use differential_deltalake_core::error::{Result, bail, error};
use percent_encoding::utf8_percent_encode;
use reqwest::Method;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use unity_catalog_delta_client_api::{CreateStagingTableResponse, CredentialsResponse, LoadTableResponse};
use url::{Host, Url};

use crate::catalog::NamedTable;
use crate::catalog::http::{CatalogClient, Refusal, with_retries};
use crate::log::actions::UNRESERVED;
use crate::log::domains::{CLUSTERING, ROW_TRACKING};
use crate::table_metadata::TableMetadata;

const OPTIONS: &[&str] = &["token", "token_file", "credentials"];
const TOKEN_VARIABLE: &str = "DDLAKE_CATALOG_TOKEN";

/// It has no `Debug`, so that the token cannot reach a log.
pub struct UnityTable {
    client: CatalogClient,
    /// The URL of the API, with a last slash.
    api: String,
    /// The path of the table's schema in the API.
    schema: String,
    name: String,
    token: Option<String>,
    token_file: Option<String>,
}

pub enum CredentialRequest {
    /// A path in the API.
    Table(String),
    /// The URL of a folder that has no table yet.
    Folder(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct LoadedTable {
    #[serde(flatten)]
    pub table: LoadTableResponse,
    #[serde(default)]
    pub allowed_maintenance_operations: Option<Vec<String>>,
}

impl LoadedTable {
    pub fn is_catalog_managed(&self) -> bool {
        self.table.metadata.table_type == "MANAGED"
    }
}

fn escaped(name: &str) -> String {
    utf8_percent_encode(name, UNRESERVED).to_string()
}

/// The members of Delta's schema JSON that the API spells differently.
const MEMBERS: [[&str; 2]; 5] = [
    ["elementType", "element-type"],
    ["containsNull", "contains-null"],
    ["keyType", "key-type"],
    ["valueType", "value-type"],
    ["valueContainsNull", "value-contains-null"],
];

fn rename_members(described: &mut Value, [from, to]: [&str; 2]) {
    match described {
        Value::Array(fields) => fields.iter_mut().for_each(|field| rename_members(field, [from, to])),
        Value::Object(members) => {
            if let Some(value) = members.remove(from) {
                members.insert(to.into(), value);
            }
            let inner = members.iter_mut().filter(|(key, _)| *key != "metadata");
            inner.for_each(|(_, inner)| rename_members(inner, [from, to]));
        }
        _ => {}
    }
}

/// A `schemaString` in the form of the API.
pub fn columns_json(schema: &str) -> Value {
    let mut columns = serde_json::from_str(schema).unwrap_or_default();
    MEMBERS.into_iter().for_each(|names| rename_members(&mut columns, names));
    columns
}

/// Undoes [`columns_json`].
pub fn schema_string(mut columns: Value) -> String {
    MEMBERS.into_iter().for_each(|[own, of_api]| rename_members(&mut columns, [of_api, own]));
    columns.to_string()
}

pub fn protocol_json(protocol: &Protocol) -> Value {
    let own = json!(protocol);
    let features = |key: &str| own.get(key).filter(|all| all.is_array()).cloned().unwrap_or(json!([]));
    json!({
        "min-reader-version": protocol.min_reader_version(),
        "min-writer-version": protocol.min_writer_version(),
        "reader-features": features("readerFeatures"),
        "writer-features": features("writerFeatures"),
    })
}

impl UnityTable {
    pub fn new(table: &NamedTable, catalog: &str) -> Result<Self> {
        let is_plain = |url: &Url| {
            ["http", "https"].contains(&url.scheme())
                && url.username().is_empty()
                && url.password().is_none()
                && url.query().is_none()
        };
        let Some(url) = Url::parse(catalog).ok().filter(is_plain) else {
            bail!(
                Options,
                "`catalog` is neither glue nor a plain URL of a Unity Catalog; write one such as https://HOST"
            );
        };
        table.check_options(OPTIONS)?;
        let [catalog, schema, name] = table.parts("CATALOG.SCHEMA.TABLE")?;
        let token = table.option("token").map(String::from).or(std::env::var(TOKEN_VARIABLE).ok());
        let token_file = table.option("token_file").map(String::from);
        let is_loopback = match url.host() {
            Some(Host::Ipv4(address)) => address.is_loopback(),
            Some(Host::Ipv6(address)) => address.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        };
        if (token.is_some() || token_file.is_some()) && url.scheme() == "http" && !is_loopback {
            bail!(
                Options,
                "`catalog` begins with http://, so anyone on the network could read its token; use https://"
            );
        }
        let root = url.as_str().trim_end_matches('/').trim_end_matches("/api/2.1/unity-catalog");
        Ok(Self {
            client: CatalogClient::new(table.secrets.clone())?,
            api: format!("{root}/api/2.1/unity-catalog/delta/v1/"),
            schema: format!("catalogs/{}/schemas/{}", escaped(&catalog), escaped(&schema)),
            name,
            token,
            token_file,
        })
    }

    fn path(&self) -> String {
        format!("{}/tables/{}", self.schema, escaped(&self.name))
    }

    /// Sends a request once. It is a POST if it has a body.
    async fn send<T: DeserializeOwned>(&self, path: &str, body: Option<&Value>) -> Result<T, Refusal> {
        let method = if body.is_some() { Method::POST } else { Method::GET };
        let mut request = self.client.http.request(method, format!("{}{path}", self.api));
        // The file is read for each request, so that another program can renew the token in it.
        let in_file = self.token_file.as_ref().map(std::fs::read_to_string).transpose();
        let in_file =
            in_file.map_err(|cause| Refusal::local(format_args!("`catalog.token_file` cannot be read: {cause}")))?;
        if let Some(token) = in_file.as_ref().or(self.token.as_ref()).map(|token| token.trim()) {
            self.client.secrets.add([token.to_owned()]);
            request = request.bearer_auth(token);
        }
        if let Some(body) = body {
            request = request.header("content-type", "application/json").body(body.to_string());
        }
        self.client.send(request.build()).await
    }

    /// `None` if the catalog has no such table.
    pub async fn load(&self) -> Result<Option<LoadedTable>> {
        let path = self.path();
        match with_retries(|| self.send(&path, None)).await {
            Ok(found) => Ok(Some(found)),
            Err(refusal) if refusal.kind == "NoSuchTableException" => Ok(None),
            Err(refusal) if refusal.kind == "UnsupportedTableFormatException" => {
                Err(error!(Table, "the catalog does not offer this as a Delta table: {refusal}; use another name"))
            }
            Err(refusal) => Err(refusal.explain("look the table up")),
        }
    }

    /// Applies `updates` atomically, provided that the table is still the one with this id.
    pub async fn update(&self, table_id: &str, updates: &[Value]) -> Result<(), Refusal> {
        let body = json!({ "requirements": [{ "type": "assert-table-uuid", "uuid": table_id }], "updates": updates });
        // Only a reply that describes the table shows that the catalog gave it.
        self.send::<LoadedTable>(&self.path(), Some(&body)).await.map(drop)
    }

    /// Has the catalog choose the folder and the id of a new managed table.
    pub async fn stage(&self) -> Result<CreateStagingTableResponse, Refusal> {
        let (path, body) = (format!("{}/staging-tables", self.schema), json!({ "name": self.name }));
        with_retries(|| self.send(&path, Some(&body))).await
    }

    /// Registers a table that has been stored at `url`. `kind` is `MANAGED` or `EXTERNAL`.
    pub async fn create(&self, kind: &str, url: &str, table: &TableMetadata, timestamp: i64) -> Result<(), Refusal> {
        let mut body = json!({
            "name": self.name,
            "location": url,
            "table-type": kind,
            "columns": columns_json(table.metadata.schema_string()),
            "partition-columns": table.metadata.partition_columns(),
            "protocol": protocol_json(&table.protocol),
            "properties": table.metadata.configuration(),
            "last-commit-timestamp-ms": timestamp,
        });
        if table.supports("clustering") {
            body["domain-metadata"][CLUSTERING] = json!({ "clusteringColumns": table.cluster_columns });
        }
        if kind == "MANAGED" && table.supports("rowTracking") {
            body["domain-metadata"][ROW_TRACKING] = json!({ "rowIdHighWaterMark": -1 });
        }
        let path = format!("{}/tables", self.schema);
        with_retries(|| self.send::<LoadedTable>(&path, Some(&body))).await.map(drop)
    }

    /// The requests for the table's credentials, to be made in turn. A user may be allowed only to read it.
    pub fn credentials(&self) -> Vec<CredentialRequest> {
        let path = |operation| format!("{}/credentials?operation={operation}", self.path());
        ["READ_WRITE", "READ"].map(path).map(CredentialRequest::Table).into()
    }

    /// The same for an external table that is about to be registered.
    pub fn new_table_credentials(&self, url: &str) -> Vec<CredentialRequest> {
        vec![self.credentials().remove(0), CredentialRequest::Folder(url.into())]
    }

    pub fn staged_credentials(table_id: &str) -> Vec<CredentialRequest> {
        vec![CredentialRequest::Table(format!("staging-tables/{}/credentials", escaped(table_id)))]
    }

    pub async fn vend(&self, request: &CredentialRequest) -> Result<CredentialsResponse, Refusal> {
        let vended: CredentialsResponse = with_retries(async || {
            let mut json: Value = match request {
                CredentialRequest::Table(path) => self.send(path, None).await?,
                CredentialRequest::Folder(url) => self.vend_for_folder(url).await?,
            };
            // The API lets the other clouds' keys be null, and the crate's type does not.
            let all = json.get_mut("storage-credentials").and_then(Value::as_array_mut).into_iter().flatten();
            for config in all.filter_map(|own| own.get_mut("config")?.as_object_mut()) {
                config.retain(|_, value| !value.is_null());
            }
            serde_json::from_value(json).map_err(|_| Refusal::local("its reply has no credentials"))
        })
        .await?;
        self.client.secrets.add(vended.storage_credentials.iter().flat_map(|own| own.config.values().cloned()));
        Ok(vended)
    }

    /// The server has this call only in its general API. The reply is put into the form of the API for Delta.
    async fn vend_for_folder(&self, url: &str) -> Result<Value, Refusal> {
        let body = json!({ "url": url, "operation": "PATH_CREATE_TABLE" });
        let reply: Value = self.send("../../temporary-path-credentials", Some(&body)).await?;
        let config = json!({
            "s3.access-key-id": reply["aws_temp_credentials"]["access_key_id"],
            "s3.secret-access-key": reply["aws_temp_credentials"]["secret_access_key"],
            "s3.session-token": reply["aws_temp_credentials"]["session_token"],
            "azure.sas-token": reply["azure_user_delegation_sas"]["sas_token"],
            "gcs.oauth-token": reply["gcp_oauth_token"]["oauth_token"],
        });
        let expiry = &reply["expiration_time"];
        let credential =
            json!({ "prefix": url, "operation": "READ_WRITE", "expiration-time-ms": expiry, "config": config });
        Ok(json!({ "storage-credentials": [credential] }))
    }
}
