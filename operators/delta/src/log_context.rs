//! The fields that every log event has: the table, the stream, and the current epoch and version.

use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, PoisonError};

/// The `tracing` target of the event that ends a failed run. The caller gets the same error as a value.
pub const FAILURES: &str = "differential_deltalake::failure";

/// Shared by a worker and its I/O threads.
#[derive(Default)]
pub struct LogContext {
    pub table: String,
    pub app_id: Option<String>,
    /// The id of the run's record.
    pub run: Option<String>,
    place: Mutex<(Option<i64>, Option<u64>)>,
    pub retries: AtomicU64,
}

impl LogContext {
    pub fn new(table: String, app_id: Option<String>) -> Self {
        Self { table, app_id, ..Self::default() }
    }

    pub fn of_run(table: String, app_id: String, run: String) -> Self {
        Self { run: Some(run), ..Self::new(table, Some(app_id)) }
    }

    /// The current epoch, and the last version.
    pub fn place(&self) -> (Option<i64>, Option<u64>) {
        *self.place.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn move_to(&self, epoch: Option<i64>, version: Option<u64>) {
        *self.place.lock().unwrap_or_else(PoisonError::into_inner) = (epoch, version);
    }
}

/// Logs an event with the fields of a [`LogContext`].
#[macro_export]
macro_rules! log_event {
    (target: $target:expr, $level:ident, $log_context:expr, $($rest:tt)+) => {{
        let log_context = &$log_context;
        let (epoch, version) = log_context.place();
        let (table, app_id) = (log_context.table.as_str(), log_context.app_id.as_deref());
        tracing::event!(target: $target, tracing::Level::$level, table, app_id, epoch, version, $($rest)+)
    }};
    ($level:ident, $($rest:tt)+) => {
        $crate::log_event!(target: module_path!(), $level, $($rest)+)
    };
}

pub use crate::log_event as log;
