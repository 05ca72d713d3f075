//! A replication's options, and the loop that runs one session after another.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use differential_deltalake_core::error::{Error, ErrorKind, Result, bail, suggestion};
use differential_deltalake_core::options::{SinkConfig, TableLocation, Trigger, WriteMode, list, spell};
use differential_deltalake_dataflow::sink::handle::SinkSummary;

use super::catalog::Table;
use super::client::{Connection, Parameters, StopSignal, is_outage};
use super::progress::{ProgressFile, path_segment};
use super::slot::{self, SlotState};
use super::start::RunMemory;
use super::stream::StreamEnd;
use crate::job::{Loaded, Observer};
use crate::supervisor::Retries;

/// A run that does not follow gives up once the server has been away for this long.
const OUTAGE_LIMIT: Duration = Duration::from_secs(60);

/// The options that follow from each source table.
const DERIVED: [&str; 7] =
    ["merge_keys", "sequence_column", "delete_when", "on_restart", "after_restore", "overwrite_schema", "column_names"];

#[derive(Clone)]
pub struct Replication {
    pub(super) parameters: Parameters,
    pub(super) lake: TableLocation,
    /// Whether `lake` is the one table, and not the folder of all.
    is_table: bool,
    pub(super) tables: Vec<String>,
    pub(super) as_text: Vec<String>,
    pub(super) resnapshot: Vec<String>,
    sink: SinkConfig,
    /// The least time between commits.
    pub(super) period: Duration,
    pub workers: usize,
    pub follow: bool,
}

impl Replication {
    /// A replication of `tables`, and of the one that the URL may name, or else of all.
    pub fn new(url: &str, lake: TableLocation, tables: &[String], properties: &[(String, String)]) -> Result<Self> {
        let (parameters, table) = Parameters::parse(url)?;
        let (mut sink, mut as_text, mut resnapshot) = (SinkConfig::new(lake), Vec::new(), Vec::new());
        for (key, value) in properties {
            match key.as_str() {
                "source.postgres.as_text" => as_text.extend(list(key, value)?),
                "source.postgres.resnapshot" => resnapshot.extend(list(key, value)?),
                _ if let Some(own) = key.strip_prefix("source.") => {
                    let near = suggestion(own, ["postgres.as_text", "postgres.resnapshot"]);
                    bail!(Options, "`{key}` is no option of a database{near}; leave it out")
                }
                _ if key.starts_with("file.") => {
                    bail!(Options, "{} is for files; leave it out", spell(&format!("`{key}`")))
                }
                _ if DERIVED.contains(&&**key) => bail!(Options, "`{key}` follows from the source table; leave it out"),
                _ => sink = sink.set(key, value)?,
            }
        }
        if !matches!(sink.write_mode, WriteMode::Mirror | WriteMode::Upsert | WriteMode::History) {
            bail!(
                Options,
                "a database cannot be replicated in `{}`; leave `write_mode` out, or use history",
                sink.write_mode
            );
        } else if sink.location.in_catalog().is_some() {
            bail!(Options, "a replication needs a folder or URL; give that, and then enter its tables in the catalog");
        }
        let period =
            if let Trigger::Every(period) = std::mem::take(&mut sink.trigger) { period } else { Duration::ZERO };
        let (tables, lake) = (tables.iter().cloned().chain(table).collect(), sink.location.clone());
        Ok(Self {
            parameters,
            lake,
            is_table: false,
            tables,
            as_text,
            resnapshot,
            sink,
            period,
            workers: 1,
            follow: false,
        })
    }

    /// Makes the lake itself the Delta table of the one source table.
    pub fn into_table(self) -> Result<Self> {
        if self.tables.len() != 1 {
            bail!(Options, "the database's URL names no table; end it with ?table=SCHEMA.TABLE");
        }
        Ok(Self { is_table: true, ..self })
    }

    pub(super) fn location_of(&self, schema: &str, name: &str) -> TableLocation {
        let path =
            format!("{}/{}/{}", self.lake.path().trim_end_matches('/'), path_segment(schema), path_segment(name));
        if self.is_table { self.lake.clone() } else { self.lake.with_path(&path, self.lake.storage_options().clone()) }
    }

    pub(super) fn options_of(&self, table: &Table) -> SinkConfig {
        SinkConfig { location: self.location_of(&table.schema, &table.name), ..self.sink.clone() }
    }

    pub(super) fn slot_note(&self, slot: &str) -> String {
        let remedy = spell("`Replicate::drop_slot`");
        format!(
            "creating the slot {slot}, which keeps the server's log until it is read; {remedy} on {} removes it",
            self.lake
        )
    }

    /// Replicates until the tables hold what the database held at the start, or with `follow` until it is interrupted.
    pub fn run(&self, observer: Arc<dyn Observer>) -> Result<Vec<Loaded>> {
        let mut memory = RunMemory::default();
        let outcome = self.run_sessions(&mut memory, observer);
        memory.runs.values().for_each(|run| run.end(outcome.as_ref().map(drop).map_err(Error::clone)));
        memory.runs.values().for_each(|run| run.wait(None));
        outcome
    }

    fn run_sessions(&self, memory: &mut RunMemory, observer: Arc<dyn Observer>) -> Result<Vec<Loaded>> {
        let (mut all, mut away_since, mut retries) = (BTreeMap::<_, SinkSummary>::new(), None, Retries::default());
        let watched = observer.clone();
        let stop: StopSignal = Arc::new(move || watched.interrupted());
        observer.feeding();
        loop {
            let ended = self.start(memory, &stop, &*observer).map_err(|error| error.at(&self.parameters));
            let ended = ended.and_then(|session| {
                let Some(session) = session else { return Ok(StreamEnd::Replan(None)) };
                let locations: Vec<_> = session.tables.iter().map(|own| own.options.location.to_string()).collect();
                let awaits_copy = session.tables.iter().any(|own| own.pending_copy.is_some());
                let (end, summaries) = session.run(self.workers, observer.clone())?;
                away_since = None;
                for (location, summary) in locations.into_iter().zip(summaries) {
                    add_up(all.entry(location).or_default(), summary);
                }
                memory.has_caught_up = awaits_copy && matches!(end, Ok(StreamEnd::Reached));
                if memory.has_caught_up {
                    Ok(StreamEnd::Replan(None))
                } else {
                    end.map_err(|error| error.at(&self.parameters))
                }
            });
            match ended {
                Ok(StreamEnd::Reached) => break,
                Ok(StreamEnd::Replan(copy)) if !stop() => memory.copies.extend(copy),
                Ok(_) if self.follow => break,
                Ok(_) => {
                    bail!(Aborted, "interrupted; only whole transactions are committed, and the same command goes on")
                }
                Err(error) if self.follow && stop() && error.kind() == ErrorKind::Aborted => break,
                Err(error) if (is_outage(&error) || (self.follow && error.is_retryable())) && memory.has_started => {
                    memory.runs.values().for_each(|run| run.retry(&error));
                    let away = away_since.get_or_insert_with(Instant::now).elapsed();
                    if (!self.follow && away > OUTAGE_LIMIT) || !retries.pause(&error, &*observer) {
                        return Err(error);
                    }
                }
                Err(error) => return Err(error),
            }
        }
        Ok(all
            .into_iter()
            .map(|(table, summary)| Loaded { table, summary: Some(summary), ..Loaded::default() })
            .collect())
    }

    /// Removes the slot and the publication, and returns their name. The Delta tables stay.
    pub fn drop_slot(&self) -> Result<String> {
        let stop: StopSignal = Arc::new(|| false);
        let remove = || {
            let mut control = Connection::open(&self.parameters, false, &stop)?;
            let Some(progress) = ProgressFile::new(&self.lake, self.parameters.of("dbname"))?.read()? else {
                bail!(
                    Options,
                    "{} holds no replication of this database; check the folder, or find the slot's NAME in \
                     pg_replication_slots and run `SELECT pg_drop_replication_slot('NAME'); DROP PUBLICATION NAME;`",
                    self.lake
                );
            };
            if SlotState::read(&mut control, &progress.slot)?.is_some() {
                slot::drop_slot(&mut slot::open_replication(&self.parameters, &stop)?, &progress.slot)?;
            }
            slot::drop_publication(&mut control, &progress.slot).map(|()| progress.slot)
        };
        remove().map_err(|error| error.at(&self.parameters))
    }
}

fn add_up(total: &mut SinkSummary, mut later: SinkSummary) {
    later.commit_count += total.commit_count;
    later.rows_added += total.rows_added;
    later.rows_removed += total.rows_removed;
    *total = later;
}
