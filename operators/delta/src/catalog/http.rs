//! Sends JSON requests to a catalog, and explains their failures.

use std::fmt;
use std::time::Duration;

use backon::Retryable;
use differential_deltalake_core::error::{Error, Result, error};
use reqwest::{Client, Request};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::store::{BACKOFF, Secrets};

const TIMEOUT: Duration = Duration::from_secs(30);

/// The most characters of a catalog's message that are shown.
const LONGEST_MESSAGE: usize = 500;

#[derive(Clone, Debug)]
pub struct CatalogClient {
    pub http: Client,
    pub secrets: Secrets,
}

/// A request that got no reply, or one that refuses it. It holds no secret.
#[derive(Debug, Default)]
pub struct Refusal {
    /// `None` if there was no reply.
    pub status: Option<u16>,
    /// The catalog's name for the error, such as `NoSuchTableException`.
    pub kind: String,
    message: String,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.status {
            Some(status) => write!(f, "{} (status {status} {})", self.message, self.kind),
            None => f.write_str(&self.message),
        }
    }
}

impl Refusal {
    pub fn local(cause: impl fmt::Display) -> Self {
        Self { status: Some(401), message: cause.to_string(), ..Self::default() }
    }

    /// Whether trying again may help. The request may have taken effect.
    pub fn is_transient(&self) -> bool {
        self.status.is_none_or(|status| status == 429 || (status >= 500 && status != 501))
            || self.kind.contains("Throttl")
    }

    pub fn explain(&self, doing: &str) -> Error {
        match self.status {
            _ if self.is_transient() => {
                error!(Storage, "the catalog cannot {doing}: {self}; once it works, start again")
            }
            Some(401 | 403) => {
                error!(Storage, "the catalog refuses to {doing}: {self}; check the credentials and their permissions")
            }
            _ => error!(Options, "the catalog refuses to {doing}: {self}; check `catalog` and the table's name"),
        }
    }
}

impl CatalogClient {
    pub fn new(secrets: Secrets) -> Result<Self> {
        let http = Client::builder().timeout(TIMEOUT).redirect(reqwest::redirect::Policy::none());
        let http = http.user_agent(concat!("differential-deltalake/", env!("CARGO_PKG_VERSION"))).build();
        Ok(Self {
            http: http.map_err(|cause| error!(Options(cause), "no HTTP client can be set up: {cause}"))?,
            secrets,
        })
    }

    /// Sends a request once.
    pub async fn send<T: DeserializeOwned>(&self, request: reqwest::Result<Request>) -> Result<T, Refusal> {
        let shown = |text: &str| self.secrets.redact(&text).chars().take(LONGEST_MESSAGE).collect();
        let unanswered = |cause: reqwest::Error| {
            let causes = std::iter::successors(Some(&cause as &dyn std::error::Error), |cause| cause.source());
            let message = shown(&causes.map(ToString::to_string).collect::<Vec<_>>().join(": "));
            Refusal { status: cause.is_builder().then_some(401), message, ..Refusal::default() }
        };
        let response = self.http.execute(request.map_err(unanswered)?).await.map_err(unanswered)?;
        let (status, body) = (response.status(), response.bytes().await.map_err(unanswered)?);
        let json: Value = serde_json::from_slice(&body).unwrap_or_default();
        let refusal = |kind: &str, message: &str| Refusal {
            status: Some(status.as_u16()),
            kind: shown(kind),
            message: shown(message),
        };
        if status.is_success() {
            // The parser's message could quote a credential.
            return serde_json::from_value(json).map_err(|_| refusal("", "its reply is not the expected JSON"));
        }
        let error = json.get("error").unwrap_or(&json);
        let text = |keys: [&str; 2]| keys.iter().find_map(|key| error[key].as_str());
        let message = text(["message", "Message"]).or(status.canonical_reason()).unwrap_or_default();
        Err(refusal(text(["type", "__type"]).unwrap_or_default(), message))
    }
}

/// Repeats a request while it fails in a way that may pass.
pub async fn with_retries<T, F: Future<Output = Result<T, Refusal>>>(request: impl FnMut() -> F) -> Result<T, Refusal> {
    request.retry(BACKOFF).when(Refusal::is_transient).await
}
