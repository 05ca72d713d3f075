//! Watches the catalog while the stream is read.

use std::sync::Arc;
use std::time::{Duration, Instant};

use differential_deltalake_core::error::Result;

use super::catalog::{Selection, Table};
use super::client::{Connection, malformed};
use super::definition::{Definition, Difference};
use super::pgoutput::Lsn;

/// The least time between two looks. A slow look lengthens it, to take at most a twentieth of the time.
const PERIOD: Duration = Duration::from_secs(1);

/// How long a look may take before the connection counts as lost.
const TIMEOUT: Duration = Duration::from_secs(300);

pub struct CatalogWatch {
    connection: Connection,
    selection: Selection,
    user: String,
    pub tables: Arc<Vec<Table>>,
    /// The tables that are selected and cannot be replicated.
    skipped: Vec<u32>,
    due: Instant,
}

impl CatalogWatch {
    pub fn new(
        connection: Connection,
        selection: Selection,
        user: &str,
        tables: Vec<Table>,
        skipped: Vec<u32>,
    ) -> Self {
        Self { connection, selection, user: user.into(), tables: tables.into(), skipped, due: Instant::now() + PERIOD }
    }

    pub fn table_of(&self, relation: u32) -> Option<(usize, &Table)> {
        self.tables.iter().enumerate().find(|(_, table)| table.leaves().any(|leaf| leaf.id == relation))
    }

    /// The server describes a relation again after any DDL on it, so the catalog is checked before the epoch ends, or
    /// at once if the relation is new. Returns whether the tables must be planned again.
    pub fn on_relation(&mut self, relation: u32, transaction: u32) -> Result<bool> {
        self.due = Instant::now();
        if self.table_of(relation).is_some() {
            return Ok(false);
        }
        // A commit is in the log a moment before others see it.
        let running = format!("SELECT 1 FROM pg_locks WHERE transactionid::text = '{transaction}' AND granted");
        self.connection.deadline = Some(self.due + TIMEOUT);
        while self.due.elapsed() < 10 * PERIOD && !self.connection.row(&running)?.is_empty() {
            std::thread::sleep(Duration::from_millis(5));
        }
        self.has_changed()
    }

    /// How far the server has flushed its log, and so could send it.
    pub fn log_end(&mut self) -> Result<Lsn> {
        self.connection.deadline = Some(Instant::now() + TIMEOUT);
        self.connection.row("SELECT pg_current_wal_flush_lsn()")?.pop().ok_or_else(malformed)?.try_into()
    }

    pub fn check_if_due(&mut self) -> Result<bool> {
        if Instant::now() < self.due { Ok(false) } else { self.has_changed() }
    }

    /// Whether the tables must be planned again. Any other change is taken in.
    pub fn has_changed(&mut self) -> Result<bool> {
        let began = Instant::now();
        self.connection.deadline = Some(began + TIMEOUT);
        let mut now = self.selection.describe(&mut self.connection)?;
        self.due = Instant::now() + PERIOD.max(20 * began.elapsed());
        now.retain(|table| !self.skipped.contains(&table.id) || table.obstacle(&self.user).is_none());
        if now.len() != self.tables.len() {
            return Ok(true);
        }
        for (old, new) in self.tables.iter().zip(&now).filter(|(old, new)| old != new) {
            let is_same = (old.full_name(), &old.columns) == (new.full_name(), &new.columns);
            if !is_same
                || new.obstacle(&self.user).is_some()
                || Definition::of(old).compare(new, &mut self.connection)? != Difference::Harmless
            {
                return Ok(true);
            }
        }
        if *self.tables != now {
            self.tables = now.into();
        }
        Ok(false)
    }
}
