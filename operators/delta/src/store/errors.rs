//! Classifies a store's errors, and turns them into this library's errors with a remedy.

use std::fmt::Display;

use differential_deltalake_core::error::{Error, error};

use super::{Store, local};

impl Store {
    /// Formats an error's cause, with credentials redacted.
    pub fn describe(&self, cause: &dyn Display) -> String {
        self.secrets.redact(cause)
    }

    pub fn no_table(&self) -> Error {
        match self.log.needs_creation() {
            true => error!(Table, "the catalog has no such table; check the name"),
            false => error!(Table, "there is no Delta table here; check the path"),
        }
    }

    /// The error for a failed request. It keeps `cause` as its source, unless that holds a credential.
    pub fn failure(&self, doing: &str, path: &str, cause: object_store::Error) -> Error {
        self.with_source(self.explain(doing, path, &cause), cause)
    }

    pub(crate) fn with_source(&self, error: Error, cause: impl std::error::Error + Send + Sync + 'static) -> Error {
        let is_public = [cause.to_string(), format!("{cause:?}")].iter().all(|text| self.describe(text) == *text);
        if is_public { error.caused_by(cause) } else { error }
    }

    pub(crate) fn explain(&self, doing: &str, path: &str, cause: &object_store::Error) -> Error {
        use object_store::Error::*;
        let remedy = match cause {
            PermissionDenied { .. } | Unauthenticated { .. } => "check the credentials and their permissions",
            NotFound { .. } => "check that the bucket or folder exists",
            _ if is_out_of_descriptors(cause) => "raise the limit on open files with `ulimit -n`, or use fewer workers",
            _ => "once the store works, start again",
        };
        error!(Storage, "cannot {doing} {path}: {}; {remedy}", self.describe(cause))
    }
}

/// Whether trying again may help.
pub fn is_transient(error: &object_store::Error) -> bool {
    let object_store::Error::Generic { store, source } = error else { return false };
    let mut causes =
        std::iter::successors(Some(&**source as &(dyn std::error::Error + 'static)), |cause| cause.source());
    match *store {
        local::NAME | "LocalFileSystem" => false,
        // These clients retry on HTTP statuses themselves, and leave only broken connections to us.
        "S3" | "MicrosoftAzure" | "GCS" => causes.any(|cause| cause.is::<object_store::client::HttpError>()),
        _ => true,
    }
}

pub fn no_conditional_put() -> Error {
    error!(
        Storage,
        "the store does not honour a conditional put (put if absent), without which two writers could overwrite \
         each other's commits; use a store that does"
    )
    .retryable(false)
}

/// Whether the error was caused by the process's limit on open files.
fn is_out_of_descriptors(error: &(dyn std::error::Error + 'static)) -> bool {
    const EMFILE: i32 = 24;
    let mut causes = std::iter::successors(Some(error), |error| error.source());
    causes.any(|cause| cause.downcast_ref().and_then(std::io::Error::raw_os_error) == Some(EMFILE))
}

#[cfg(test)]
mod tests {
    #[test]
    fn too_many_open_files_has_its_own_remedy() {
        let store = super::Store::open(&"table".into()).unwrap();
        let says_ulimit = |code| {
            let source = std::io::Error::from_raw_os_error(code).into();
            let cause = object_store::Error::Generic { store: "local", source };
            store.failure("write", "a file", cause).to_string().contains("ulimit -n")
        };
        assert_eq!([24, 28].map(says_ulimit), [true, false]);
    }

    #[test]
    fn a_failure_keeps_its_source_unless_that_holds_a_credential() {
        let store = super::Store::open(&"table".into()).unwrap();
        store.secrets.add(["s3cr3t".into()]);
        let keeps_source = |text: &str| {
            let cause = object_store::Error::Generic { store: "S3", source: text.into() };
            store.failure("write", "a file", cause).cause::<object_store::Error>().is_some()
        };
        let causes = ["the disk is full", "s3cr3t is no key", "PUT http://127.0.0.1/t?sig=abc failed"];
        assert_eq!(causes.map(keeps_source), [true, false, false]);
    }
}
