//! Keeps credentials out of error messages and log events.

use std::fmt::Display;
use std::sync::Arc;

use differential_deltalake_core::options::{TableLocation, without_login};

use super::cloud;

/// The credentials among the storage options and the clouds' environment variables.
pub fn secrets(location: &TableLocation) -> Arc<[String]> {
    let is_secret = |key: &str| ["key", "secret", "token", "sas", "password"].iter().any(|word| key.contains(word));
    let all = location.storage_options().clone().into_iter().chain(cloud::environment(&["AWS_", "AZURE_", "GOOGLE_"]));
    all.filter(|(key, value)| value.len() >= 6 && is_secret(&key.to_lowercase())).map(|(_, value)| value).collect()
}

/// Hides known secrets, and any URL's login and query.
pub fn redact(cause: &dyn Display, secrets: &[String]) -> String {
    let text = secrets.iter().fold(cause.to_string(), |text, secret| text.replace(secret, "<hidden>"));
    text.split(' ').map(without_login).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_cause_shows_no_secret() {
        let cause = "PUT http://me:hunter2@127.0.0.1:1/t?sig=abc failed with key s3cr3t. Why?";
        assert_eq!(
            super::redact(&cause, &["s3cr3t".into()]),
            "PUT http://me@127.0.0.1:1/t failed with key <hidden>. Why?"
        );
    }
}
