//! Resolves files that the log names by an absolute URL, as the log of a shallow clone does.
//!
//! Such files are only read, and only from the service that holds the table. So a malicious log cannot make the library
//! send credentials to another host, or read a local file for a table in an object store.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::options::TableLocation;
use object_store::ObjectStore;
use url::Url;

use super::cloud;

pub enum ExternalStores {
    /// The local file system.
    Local(Arc<dyn ObjectStore>),
    /// The table's URL and options, and the buckets that have been opened.
    Cloud(Url, Box<TableLocation>, Mutex<HashMap<String, Arc<dyn ObjectStore>>>),
    /// A store that the program built, whose URL is not known.
    Unknown,
}

/// Maps the schemes that reach the same service to one name.
fn service(scheme: &str) -> &str {
    match scheme {
        "s3a" | "s3n" => "s3",
        "abfs" => "abfss",
        "adl" | "azure" => "az",
        other => other,
    }
}

impl ExternalStores {
    /// The store that holds the file at the percent-decoded `url`, and the file's path in it.
    pub fn locate<'a>(&self, url: &'a str) -> Result<(Arc<dyn ObjectStore>, &'a str)> {
        let refuse = || {
            error!(
                Table,
                "the log names {url:?}, which is not in the table's own store; have the table's writer copy the file, as \
                 a deep clone or OPTIMIZE does"
            )
        };
        let (scheme, rest) = url.split_once(':').filter(|_| !url.starts_with('/')).unwrap_or(("", url));
        let (authority, path) =
            rest.strip_prefix("//").map_or(Some(("", rest)), |rest| rest.split_once('/')).ok_or_else(refuse)?;
        match self {
            Self::Local(files) if ["", "file"].contains(&scheme) && authority.is_empty() => Ok((files.clone(), path)),
            Self::Cloud(table, location, buckets)
                if scheme.is_empty() || service(scheme) == service(table.scheme()) =>
            {
                let authority = if authority.is_empty() { table.authority() } else { authority };
                // Azure's URLs can name a host after the container. Any other authority is a bucket's name.
                let split = |authority: &'_ str| authority.split_once('@').map(|(_, host)| host.to_owned());
                let bucket = authority.split('@').next().unwrap_or_default();
                let is_name = bucket.chars().all(|letter| letter.is_ascii_alphanumeric() || "-._".contains(letter));
                if !is_name || split(authority) != split(table.authority()) {
                    return Err(refuse());
                }
                let mut buckets = buckets.lock().unwrap_or_else(PoisonError::into_inner);
                if !buckets.contains_key(authority) {
                    let root = Url::parse(&format!("{}://{authority}/", table.scheme())).map_err(|_| refuse())?;
                    buckets.insert(authority.into(), cloud::open(&root, location)?.0);
                }
                Ok((buckets[authority].clone(), path))
            }
            _ => Err(refuse()),
        }
    }
}

#[cfg(test)]
mod tests {
    use object_store::memory::InMemory;

    use super::*;

    #[test]
    fn only_the_tables_own_service_is_reached() {
        let store = || Arc::new(InMemory::new()) as Arc<dyn ObjectStore>;
        let cloud = |url: &str| {
            let url = Url::parse(url).unwrap();
            let opened = Mutex::new([(url.authority().to_owned(), store())].into());
            ExternalStores::Cloud(url, TableLocation::new("").into(), opened)
        };
        let (local, s3) = (ExternalStores::Local(store()), cloud("s3://lake/t"));
        let azure = cloud("abfss://lake@ours.dfs.core.windows.net/t");
        for (external, url, path) in [
            (&local, "file:/a/b c", Some("/a/b c")),
            (&local, "file:///a", Some("a")),
            (&local, "/a", Some("/a")),
            (&local, "file://host/a", None),
            (&local, "s3://lake/a", None),
            (&s3, "s3a://lake/other/a", Some("other/a")),
            (&s3, "file:/etc/passwd", None),
            (&s3, "https://lake/a", None),
            (&s3, "gs://lake/a", None),
            (&s3, "s3://lake@elsewhere.test/a", None),
            (&s3, "s3://elsewhere.test:1/a", None),
            (&s3, "s3://elsewhere.test#/a", None),
            (&azure, "abfss://lake@ours.dfs.core.windows.net/a", Some("a")),
            (&azure, "abfss://lake@theirs.dfs.core.windows.net/a", None),
            (&ExternalStores::Unknown, "file:/a", None),
        ] {
            assert_eq!(external.locate(url).ok().map(|(_, path)| path), path, "{url}");
        }
    }
}
