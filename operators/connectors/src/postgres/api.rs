//! The library's ways to replicate a database, and to read its tables in a dataflow.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::{TableLocation, strings};
use differential_deltalake_delta::source::options::{SourceConfig, SourceOptions};

use super::background::{Failure, Follower};
use super::replication::Replication;
use crate::job::{Loaded, LoggingObserver};

/// Keeps a PostgreSQL database's tables in Delta tables, by logical replication.
///
/// The table `SCHEMA.TABLE` goes to `LAKE/SCHEMA/TABLE`. The first run copies it, and later runs apply its changes.
#[derive(Clone)]
#[must_use]
pub struct Replicate {
    url: String,
    lake: TableLocation,
    tables: Vec<String>,
    properties: Vec<(String, String)>,
    workers: usize,
    stop: Option<Arc<AtomicBool>>,
}

impl Replicate {
    /// A replication of all tables of the database at `url` into the folder `lake`, on one worker.
    pub fn new(url: impl Into<String>, lake: impl Into<TableLocation>) -> Self {
        Self { url: url.into(), lake: lake.into(), tables: Vec::new(), properties: Vec::new(), workers: 1, stop: None }
    }

    /// Replicates only these tables.
    pub fn tables(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { tables: strings(names), ..self }
    }

    /// Sets an option of every table's sink, or a `source.postgres.` property.
    pub fn set(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.properties.push((key.into(), value.into()));
        self
    }

    /// Sets the number of threads that write, and of connections that copy.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers, ..self }
    }

    /// Makes [`run`](Self::run) go on until `stop` is set.
    pub fn follow_until(self, stop: Arc<AtomicBool>) -> Self {
        Self { stop: Some(stop), ..self }
    }

    fn replication(&self) -> Result<Replication> {
        if self.workers == 0 {
            bail!(Options, "`workers` is 0; use at least 1");
        }
        let mut own = Replication::new(&self.url, self.lake.clone(), &self.tables, &self.properties)?;
        (own.workers, own.follow) = (self.workers, self.stop.is_some());
        Ok(own)
    }

    /// Replicates until the tables hold what the database held at the start. Returns what was done to each.
    pub fn run(&self) -> Result<Vec<Loaded>> {
        self.replication()?.run(Arc::new(LoggingObserver(self.stop.clone())))
    }

    /// Brings the tables up to date, and then keeps them so in the background, for a dataflow to read.
    pub fn start(&self) -> Result<Replica> {
        let (mut replication, observer) = (self.replication()?, Arc::new(LoggingObserver(None)));
        replication.follow = false;
        replication.run(observer.clone())?;
        let failure = Failure::default();
        let follower = Follower::start(&replication, observer, failure.clone())?;
        Ok(Replica { replication, failure, _follower: Arc::new(follower) })
    }

    /// Removes the slot and the publication from the database. The Delta tables stay.
    pub fn drop_slot(&self) -> Result<()> {
        self.replication()?.drop_slot().map(drop)
    }
}

/// Leaves out the URL and the properties, which may hold credentials.
impl std::fmt::Debug for Replicate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Replicate").field("lake", &self.lake).field("tables", &self.tables).finish_non_exhaustive()
    }
}

/// A replication that runs in the background, until the last clone of this handle is dropped.
#[derive(Clone)]
#[must_use = "dropping the handle ends the replication"]
pub struct Replica {
    replication: Replication,
    failure: Failure,
    _follower: Arc<Follower>,
}

impl Replica {
    /// The options of a source that follows one of the replicated tables, with each update's old row as a retraction.
    ///
    /// If the replication fails, so does the source, and with it the sinks of its dataflow.
    pub fn table(&self, name: &str) -> Result<SourceOptions> {
        let mut named = self.replication.clone();
        named.tables = vec![name.into()];
        Ok(SourceConfig {
            follow: true,
            writer_failure: self.failure.clone(),
            ..SourceConfig::new(named.last_location()?)
        }
        .into())
    }

    /// The replication's error, if it has failed.
    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}

impl std::fmt::Debug for Replica {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Replica").field("lake", &self.replication.lake).finish_non_exhaustive()
    }
}
