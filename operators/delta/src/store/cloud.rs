//! S3, Azure and GCS, through `deltalake`'s factories, which find each cloud's usual credentials.

use std::sync::Arc;

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::TableLocation;
use object_store::ObjectStore;
use object_store::path::Path;
use url::Url;

/// The environment variables whose names begin with one of `prefixes`.
pub fn environment(prefixes: &[&str]) -> impl Iterator<Item = (String, String)> {
    let all = std::env::vars_os().filter_map(|(key, value)| Some((key.into_string().ok()?, value.into_string().ok()?)));
    all.filter(|(key, _)| prefixes.iter().any(|prefix| key.starts_with(prefix)))
}

/// Whether a value can go into a request's header or URL. The clients panic on one that cannot.
#[cfg(any(feature = "s3", feature = "azure", feature = "gcs"))]
fn is_sendable(key: &str, value: &str) -> bool {
    let is = |words: &[&str]| words.iter().any(|word| key.contains(word));
    let in_url = is(&["region", "endpoint", "account_name"]);
    is(&["service_account_key", "certificate"])
        || !value.contains(|letter: char| letter.is_control() || (in_url && !letter.is_ascii_graphic()))
}

/// Checks a URL and its storage options, and returns the factory of its store.
#[cfg(any(feature = "s3", feature = "azure", feature = "gcs"))]
pub fn check_options(url: &Url, location: &TableLocation) -> Result<Box<dyn deltalake::logstore::ObjectStoreFactory>> {
    use deltalake::logstore::ObjectStoreFactory;

    type KnowsOption = fn(&str) -> bool;
    let (factory, prefix, knows): (Box<dyn ObjectStoreFactory>, _, KnowsOption) = match url.scheme() {
        #[cfg(feature = "s3")]
        "s3" | "s3a" => (Box::new(deltalake::aws::storage::S3ObjectStoreFactory::default()), "AWS_", |key| {
            const OF_THE_SDK: &[&str] = &["aws_iam_role_arn", "aws_iam_role_session_name", "aws_force_credential_load"];
            key.parse::<object_store::aws::AmazonS3ConfigKey>().is_ok() || OF_THE_SDK.contains(&key)
        }),
        #[cfg(feature = "azure")]
        "az" | "abfs" | "abfss" | "adl" | "azure" => {
            (Box::new(deltalake::azure::AzureFactory::default()), "AZURE_", |key| {
                key.parse::<object_store::azure::AzureConfigKey>().is_ok()
            })
        }
        #[cfg(feature = "gcs")]
        "gs" => (Box::new(deltalake::gcp::GcpFactory::default()), "GOOGLE_", |key| {
            key.parse::<object_store::gcp::GoogleConfigKey>().is_ok()
        }),
        _ => return unknown_scheme(url),
    };
    let has_login = url.password().is_some() || url.query().is_some();
    if has_login {
        bail!(Options, "the table's URL holds a password or a query; give credentials as `storage.*` options");
    }
    const OF_RETRIES: &[&str] =
        &["max_retries", "retry_timeout", "backoff_config.init_backoff", "backoff_config.max_backoff"];
    let unknown = |key: &&String| !knows(&key.to_lowercase()) && !OF_RETRIES.contains(&key.as_str());
    if let Some(key) = location.storage_options().keys().find(unknown) {
        bail!(Options, "`storage.{key}` is not an option of `{}://` stores; correct it, or leave it out", url.scheme());
    }
    let options = location
        .storage_options()
        .iter()
        .map(|(key, value)| (format!("`storage.{key}`"), key.to_lowercase(), value.clone()));
    let variables: Vec<_> =
        environment(&[prefix]).map(|(key, value)| (format!("the variable {key}"), key.to_lowercase(), value)).collect();
    if let Some((name, ..)) = options.chain(variables).find(|(_, key, value)| knows(key) && !is_sendable(key, value)) {
        bail!(Options, "{name} has a line end or another character that cannot be sent; remove that from its value");
    }
    Ok(factory)
}

/// Opens the store of a URL. Returns it with the table's folder in it.
#[cfg(any(feature = "s3", feature = "azure", feature = "gcs"))]
pub fn open(url: &Url, location: &TableLocation) -> Result<(Arc<dyn ObjectStore>, Path)> {
    use differential_deltalake_core::error::error;

    let factory = check_options(url, location)?;
    deltalake::logstore::StorageConfig::parse_options(location.storage_options())
        .and_then(|config| factory.parse_url_opts(url, &config))
        .map_err(|cause| error!(Options, "the store cannot be set up ({cause}); check the `storage.*` options"))
}

#[cfg(not(any(feature = "s3", feature = "azure", feature = "gcs")))]
pub fn open(url: &Url, _: &TableLocation) -> Result<(Arc<dyn ObjectStore>, Path)> {
    unknown_scheme(url)
}

/// The error for a URL that this build cannot open. It names the missing cargo feature, if there is one for the scheme.
fn unknown_scheme<T>(url: &Url) -> Result<T> {
    let scheme = url.scheme();
    let feature = match scheme {
        "s3" | "s3a" => "s3",
        "az" | "abfs" | "abfss" | "adl" | "azure" => "azure",
        "gs" => "gcs",
        _ => bail!(
            Options,
            "`{scheme}://` is not a known store; use a local path, or file://, s3://, s3a://, az://, abfs://, \
             abfss://, adl://, azure:// or gs://"
        ),
    };
    bail!(
        Options,
        "`{scheme}://` is not a store of this build; turn on the cargo feature `{feature}` of `differential-deltalake`"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_scheme_names_its_feature_or_the_known_schemes() {
        let message = |url| unknown_scheme::<()>(&Url::parse(url).unwrap()).unwrap_err().to_string();
        for (url, feature) in [("s3a://b/t", "`s3`"), ("abfss://b/t", "`azure`"), ("gs://b/t", "`gcs`")] {
            let named: Vec<_> =
                ["`s3`", "`azure`", "`gcs`"].into_iter().filter(|name| message(url).contains(name)).collect();
            assert_eq!(named, [feature]);
        }
        assert!(message("ftp://b/t").contains("s3://") && !message("ftp://b/t").contains("feature"));
    }
}
