//! How a command gets a version beside a sink that never pauses.
//!
//! To commit after a sink's version, `optimize` must read that version's deletion vectors and store its own, and by then
//! the sink has the next. So it leaves a request in the table. A sink looks for one about once a second, and waits.

use std::time::{Duration, Instant};

use bytes::Bytes;
use differential_deltalake_core::error::Result;

use super::commit_path;
use crate::store::Store;

const REQUEST: &str = "_ddlake/waiting";

/// How often a sink looks for a request, and a command makes a new one.
pub const PERIOD: Duration = Duration::from_secs(1);

/// How long a sink waits for the command, which may have been killed.
const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// Asks the table's sinks to leave a version free.
pub async fn ask(store: &Store) -> Result<()> {
    store.put_whole(REQUEST, uuid::Uuid::new_v4().to_string().into()).await
}

pub async fn withdraw(store: &Store) -> Result<()> {
    store.delete(REQUEST).await
}

/// A sink's side.
pub struct Requests {
    looked: Instant,
    /// The last request that it has seen. Each is granted once.
    seen: Option<Bytes>,
    is_open: bool,
}

impl Requests {
    pub fn new() -> Self {
        Self { looked: Instant::now(), seen: None, is_open: false }
    }

    /// Looks for a request, if that is due.
    pub async fn look(&mut self, store: &Store) -> Result<()> {
        if self.looked.elapsed() >= PERIOD {
            let request = store.get(REQUEST).await?;
            self.is_open = request.is_some() && request != self.seen;
            (self.looked, self.seen) = (Instant::now(), request);
        }
        Ok(())
    }

    /// If there is a request, waits for the command to take `version`.
    pub async fn grant(&mut self, store: &Store, version: u64) -> Result<()> {
        let (began, is_open) = (Instant::now(), std::mem::take(&mut self.is_open));
        while is_open && began.elapsed() < LONGEST_WAIT && !store.exists(&commit_path(version)).await? {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(())
    }
}
