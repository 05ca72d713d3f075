//! Lets a maintenance command take a turn to commit beside a sink that never pauses.
//!
//! To commit after a sink's version, `optimize` must read that version's deletion vectors and store its own. By then
//! the sink has committed the next version. So the command leaves a request file in the table. A sink polls for that
//! file about once a second, and then waits for the command's commit.

use std::time::{Duration, Instant};

use bytes::Bytes;
use differential_deltalake_core::error::Result;

use crate::store::Store;

const REQUEST: &str = "_ddlake/waiting";

/// How often a sink polls for a request, and how often a command renews its request.
pub const PERIOD: Duration = Duration::from_secs(1);

/// How long a sink waits for the command, which may have crashed.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// Asks the table's sinks to leave a version free.
pub async fn ask(store: &Store) -> Result<()> {
    store.put_whole(REQUEST, uuid::Uuid::new_v4().to_string().into()).await
}

pub async fn withdraw(store: &Store) -> Result<()> {
    store.delete(REQUEST).await
}

/// A sink's record of the requests for a turn.
pub struct TurnRequests {
    last_polled: Instant,
    /// The last request that the sink has seen. Each request is granted once.
    seen: Option<Bytes>,
    is_pending: bool,
}

impl TurnRequests {
    pub fn new() -> Self {
        Self { last_polled: Instant::now(), seen: None, is_pending: false }
    }

    /// Reads the request file, at most once per [`PERIOD`].
    pub async fn probe(&mut self, store: &Store) -> Result<()> {
        if self.last_polled.elapsed() >= PERIOD {
            let request = store.get(REQUEST).await?;
            self.is_pending = request.is_some() && request != self.seen;
            (self.last_polled, self.seen) = (Instant::now(), request);
        }
        Ok(())
    }

    /// If a request is pending, waits for the command to commit `version`.
    pub async fn grant(&mut self, store: &Store, version: u64) -> Result<()> {
        let (began, is_pending) = (Instant::now(), std::mem::take(&mut self.is_pending));
        while is_pending && began.elapsed() < LONGEST_WAIT && !store.log.exists(store, version).await? {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }
}
