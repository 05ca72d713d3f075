//! The library's one error type.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A result whose error is this library's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, by what the caller can do about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ErrorKind {
    /// An option is wrong, or does not suit the table. Change the options.
    Options,
    /// The rows' columns cannot be stored, or differ from the table's. Change the row type.
    Schema,
    /// An update breaks the write mode's rules, or holds a value that cannot be stored. Fix the input.
    Data,
    /// The table is damaged, or uses a feature that this library cannot honour.
    Table,
    /// The store failed or refused. Once it works, start again.
    Storage,
    /// A newer writer took over this `app_id`. Do not start again: that would stop the newer one.
    Fenced,
    /// Another program changed the table in a way that the sink cannot absorb. Restart as the message says.
    Conflict,
    /// A worker stopped without finishing, or was lost. Start again.
    Aborted,
}

/// A failure, with its cause and its remedy.
///
/// Whatever the error, the table's last version is intact. The message is complete by itself. If another library's
/// error caused the failure in this process, [`source`](std::error::Error::source) returns that error, unless it holds
/// a credential.
#[derive(Clone, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// Whether a new start may succeed with nothing else changed.
    is_retryable: bool,
    #[serde(skip)]
    source: Option<Arc<AssertUnwindSafe<Source>>>,
}

type Source = Box<dyn std::error::Error + Send + Sync>;

impl Error {
    #[doc(hidden)]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), is_retryable: kind == ErrorKind::Storage, source: None }
    }

    #[doc(hidden)]
    pub fn caused_by(self, source: impl Into<Source>) -> Self {
        Self { source: Some(Arc::new(AssertUnwindSafe(source.into()))), ..self }
    }

    /// Marks an error that a new start may get past. One of the kind `Storage` is so marked already.
    #[doc(hidden)]
    pub fn retryable(self, is_retryable: bool) -> Self {
        Self { is_retryable, ..self }
    }

    #[doc(hidden)]
    pub fn is_retryable(&self) -> bool {
        self.is_retryable
    }

    /// The first error of type `T` in the chain of sources.
    #[doc(hidden)]
    pub fn cause<T: std::error::Error + 'static>(&self) -> Option<&T> {
        std::iter::successors(std::error::Error::source(self), |cause| cause.source())
            .find_map(|cause| cause.downcast_ref())
    }

    /// The kind of failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Puts `place` in front of the message.
    #[doc(hidden)]
    pub fn at(self, place: impl fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&*self.source.as_ref()?.0)
    }
}

/// Sources are not compared, because they do not cross processes.
impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.kind, &self.message) == (other.kind, &other.message)
    }
}

impl Eq for Error {}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// Readable, because this is what `unwrap` and a failing `main` print.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} error: {}", self.kind, self.message)
    }
}

/// Builds an [`Error`] from a kind and a format string. With `Kind(source)`, the error keeps that source.
#[macro_export]
macro_rules! new_error {
    ($kind:ident($source:expr), $($message:tt)+) => {
        $crate::new_error!($kind, $($message)+).caused_by($source)
    };
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`Error`] built from a kind and a format string.
#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => {
        return Err($crate::new_error!($($error)+))
    };
}

pub use crate::{bail, new_error as error};

/// The text of a caught panic.
pub fn panic_text(panic: &(dyn std::any::Any + Send)) -> &str {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    owned.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("a panic")
}

/// Runs `work`, and turns a panic into an error of `kind`. Decoders panic on some damaged files.
pub fn catch_panic<T>(kind: ErrorKind, work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|panic| Err(Error::new(kind, format!("unexpected failure: {}", panic_text(&*panic)))))
}

/// A "did you mean" hint with the candidate that `word` most likely misspells or shortens. Empty if none is close.
pub fn suggestion<'a>(word: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    let word = word.to_lowercase();
    let parts = |name: &str| name.split('_').map(|part| part.trim_end_matches('s').to_owned()).collect::<Vec<_>>();
    let score = |name: &str| {
        let (name, own) = (name.to_lowercase(), parts(&word));
        let (likeness, shares_part) =
            (strsim::jaro_winkler(&word, &name), parts(&name).iter().any(|p| own.contains(p)));
        // A shared word outranks any similarity except a typo of one letter.
        if shares_part { likeness.max(0.85 + likeness / 20.0) } else { likeness }
    };
    let scored = candidates.into_iter().map(|name| (score(name), name));
    let nearest = scored.filter(|(score, _)| *score > 0.75).max_by(|a, b| a.0.total_cmp(&b.0));
    nearest.map(|(_, name)| format!(" (did you mean `{name}`?)")).unwrap_or_default()
}
