//! Opens a table's store with the temporary credentials that the catalog hands out, and renews them.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_core::options::{TableLocation, switch};
use object_store::aws::{AmazonS3Builder, AwsCredential};
use object_store::azure::{AzureCredential, MicrosoftAzureBuilder};
use object_store::gcp::{GcpCredential, GoogleCloudStorageBuilder};
use object_store::{CredentialProvider, ObjectStore};
use percent_encoding::percent_decode_str;
use tokio::sync::Mutex;
use url::Url;

use super::client::{CredentialRequest, UnityTable};
use crate::catalog::NamedTable;
use crate::runtime;
use crate::store::{Store, cloud};

/// The keys and values of one cloud's credential.
type Config = HashMap<String, String>;

struct VendedCredentials<C> {
    table: Arc<UnityTable>,
    url: String,
    /// They are made in turn.
    requests: Vec<CredentialRequest>,
    convert: fn(&Config) -> Option<C>,
    current: Mutex<Option<CurrentCredential<C>>>,
}

/// The times are in milliseconds since 1970.
struct CurrentCredential<C> {
    credential: Arc<C>,
    renew_at: i64,
    expires_at: i64,
}

impl<C> fmt::Debug for VendedCredentials<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the catalog's credentials")
    }
}

impl<C> VendedCredentials<C> {
    async fn fetch(&self) -> Result<CurrentCredential<C>> {
        let mut cause = "it has none for the table's folder".to_owned();
        for request in &self.requests {
            let all = match self.table.vend(request).await {
                Ok(vended) => vended.storage_credentials,
                Err(refusal) if refusal.is_transient() => return Err(refusal.explain("hand out credentials")),
                Err(refusal) => {
                    cause = refusal.to_string();
                    continue;
                }
            };
            let covers = |prefix: &str| self.url.starts_with(prefix.trim_end_matches('/'));
            let best = all.iter().max_by_key(|own| (covers(&own.prefix), own.prefix.len()));
            // The stores' clients panic on a value that cannot go into a header.
            let best = best.filter(|own| own.config.values().all(|value| !value.contains(char::is_control)));
            if let Some((credential, best)) = best.and_then(|best| Some(((self.convert)(&best.config)?, best))) {
                let (now, expires_at) = (runtime::now(), best.expiration_time_ms.unwrap_or(i64::MAX));
                // The second half of its life is left for retries, and for clocks that differ.
                let renew_at = now + (expires_at.saturating_sub(now) / 2).max(1000);
                return Ok(CurrentCredential { credential: credential.into(), renew_at, expires_at });
            }
        }
        bail!(
            Storage,
            "the catalog hands out no credentials: {cause}; check your permissions there, or set `catalog.credentials = \
             false` to use your own"
        )
    }

    async fn get(&self) -> Result<Arc<C>> {
        let mut current = self.current.lock().await;
        let now = runtime::now();
        let renewed = match current.take() {
            Some(old) if now < old.renew_at => old,
            old => match (self.fetch().await, old) {
                (Ok(new), _) => new,
                (Err(_), Some(old)) if now < old.expires_at => {
                    CurrentCredential { renew_at: now + (old.expires_at - now) / 4, ..old }
                }
                (Err(error), _) => return Err(error),
            },
        };
        Ok(current.insert(renewed).credential.clone())
    }
}

#[async_trait]
impl<C: Send + Sync> CredentialProvider for VendedCredentials<C> {
    type Credential = C;

    async fn get_credential(&self) -> object_store::Result<Arc<C>> {
        let unauthenticated =
            |cause| object_store::Error::Unauthenticated { path: self.url.clone(), source: Box::new(cause) };
        self.get().await.map_err(unauthenticated)
    }
}

fn of_s3(config: &Config) -> Option<AwsCredential> {
    let [key_id, secret_key, token] =
        ["s3.access-key-id", "s3.secret-access-key", "s3.session-token"].map(|key| config.get(key).cloned());
    Some(AwsCredential { key_id: key_id?, secret_key: secret_key?, token })
}

fn of_azure(config: &Config) -> Option<AzureCredential> {
    let pairs =
        config.get("azure.sas-token")?.trim_start_matches('?').split('&').filter_map(|pair| pair.split_once('='));
    let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    Some(AzureCredential::SASToken(pairs.map(|(key, value)| (decoded(key), decoded(value))).collect()))
}

fn of_gcs(config: &Config) -> Option<GcpCredential> {
    Some(GcpCredential { bearer: config.get("gcs.oauth-token")?.clone() })
}

/// Opens the store at `url`. It makes `requests` for credentials, unless the options give their own.
pub fn open(named: &NamedTable, table: &Arc<UnityTable>, url: &str, requests: Vec<CredentialRequest>) -> Result<Store> {
    let has_own = named.location.storage_options().keys().any(|key| crate::store::is_secret(key));
    let vends = named.option("credentials").map_or(Ok(!has_own), |value| switch("catalog.credentials", value))?;
    let Some(parsed) = Url::parse(url).ok().filter(|url| vends && url.scheme() != "file") else {
        return named.open_url(url);
    };
    cloud::check_options(&parsed, named.location)?;
    // The three builders have these methods, but share no trait.
    macro_rules! build {
        ($builder:ty, $convert:expr) => {{
            let (table, url, current) = (table.clone(), url.to_owned(), Mutex::default());
            let credentials = VendedCredentials { table, url: url.clone(), requests, convert: $convert, current };
            runtime::handle()?.block_on(credentials.get())?;
            let options = named.location.storage_options().iter();
            let options = options.filter_map(|(key, value)| Some((key.to_lowercase().parse().ok()?, value)));
            let builder = options.fold(<$builder>::from_env(), |builder, (key, value)| builder.with_config(key, value));
            let built = builder.with_url(url).with_credentials(Arc::new(credentials)).build();
            built.map(|store| Arc::new(store) as Arc<dyn ObjectStore>)
        }};
    }
    let objects = match parsed.scheme() {
        "s3" | "s3a" => build!(AmazonS3Builder, of_s3),
        "gs" => build!(GoogleCloudStorageBuilder, of_gcs),
        _ => build!(MicrosoftAzureBuilder, of_azure),
    };
    let objects = objects.map_err(|cause| {
        error!(Options, "the store cannot be set up ({}); check the `storage.*` options", named.secrets.redact(&cause))
    })?;
    let location = TableLocation::in_store(objects, percent_decode_str(parsed.path()).decode_utf8_lossy());
    Store::open(&named.location.file_cache().into_iter().fold(location, TableLocation::cache))
}
