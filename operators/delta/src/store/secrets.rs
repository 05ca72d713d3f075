//! Keeps credentials out of error messages and log events.

use std::collections::VecDeque;
use std::fmt::{self, Display};
use std::sync::{Arc, Mutex, PoisonError};

use differential_deltalake_core::options::{TableLocation, without_login};

use super::cloud;

/// Renewed credentials push the oldest out, long after those have expired.
const MAX_SECRETS: usize = 1000;

/// Whether an option or a variable holds a credential.
pub fn is_secret(key: &str) -> bool {
    ["key", "secret", "token", "sas", "password"].iter().any(|word| key.to_lowercase().contains(word))
}

/// The credentials that one table is reached with.
#[derive(Clone, Default)]
pub struct Secrets(Arc<Mutex<VecDeque<String>>>);

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

impl Secrets {
    /// Those among the options and the clouds' environment variables.
    pub fn of(location: &TableLocation) -> Self {
        let options = location.storage_options().clone().into_iter().chain(location.catalog_options().clone());
        let (all, secrets) = (options.chain(cloud::environment(&["AWS_", "AZURE_", "GOOGLE_"])), Self::default());
        secrets.add(all.filter(|(key, _)| is_secret(key)).map(|(_, value)| value));
        secrets
    }

    pub fn add(&self, new: impl IntoIterator<Item = String>) {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        for secret in new.into_iter().filter(|secret| secret.len() >= 6) {
            all.retain(|known| *known != secret);
            all.push_front(secret);
        }
        all.truncate(MAX_SECRETS);
    }

    /// Hides them, and any URL's login and query.
    pub fn redact(&self, cause: &dyn Display) -> String {
        let (text, all) = (cause.to_string(), self.0.lock().unwrap_or_else(PoisonError::into_inner));
        let text = all.iter().fold(text, |text, secret| text.replace(secret, "<hidden>"));
        text.split(' ').map(without_login).collect::<Vec<_>>().join(" ")
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_cause_shows_no_secret() {
        let (cause, secrets) =
            ("PUT http://me:hunter2@127.0.0.1:1/t?sig=abc failed with key s3cr3t. Why?", super::Secrets::default());
        secrets.add(["s3cr3t".into()]);
        assert_eq!(secrets.redact(&cause), "PUT http://me@127.0.0.1:1/t failed with key <hidden>. Why?");
    }
}
