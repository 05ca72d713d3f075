//! What is to be loaded, and how its properties become options.

use std::path::PathBuf;
use std::sync::Arc;

use arrow::datatypes::{Fields, SchemaRef};
use timely::dataflow::StreamVec;

use super::format::{Events, FileOptions};
use crate::error::{Result, bail};
use crate::options::{DEFAULT_APP_ID, Restart, SinkOptions, SourceOptions, TableLocation, Trigger, WriteMode};
use crate::row::schema::same_name;
use crate::{DiffBatch, Progress, SinkSummary};

/// Overwrites are streams of their own, so that they and other loads can take turns on one table.
const OVERWRITE_APP_ID: &str = "overwrite";

pub type Batches<'scope> = StreamVec<'scope, u64, DiffBatch>;

/// What lies between a job's inputs and its table. This much is known before their columns are.
pub trait Query: Send + Sync + std::fmt::Display {
    fn holds_state(&self) -> bool;

    fn drops_rows(&self) -> bool;

    /// Whether an input's column of this name becomes the table's, as it is.
    fn passes(&self, column: &str) -> bool;

    /// For inputs of these columns, and a table of those if it exists.
    fn plan(self: Arc<Self>, inputs: Vec<SchemaRef>, table: Option<Fields>) -> Result<Box<dyn View>>;
}

/// A query that has been planned.
pub trait View {
    fn schema(&self) -> SchemaRef;

    /// The columns that it needs of an input, unless that is all.
    fn columns(&self, nth: usize) -> Option<Vec<String>>;

    /// `start` has one row, in the run's first epoch.
    fn build<'scope>(self: Box<Self>, inputs: Vec<Batches<'scope>>, start: Batches<'scope>) -> Batches<'scope>;
}

#[derive(Clone, Debug)]
pub enum Input {
    /// Files, folders, globs and URLs, or one Delta table.
    Paths(Vec<PathBuf>),
    /// The table of an earlier job.
    Job(usize),
}

pub struct Job {
    /// For errors, where there may be several jobs.
    pub place: Option<String>,
    pub inputs: Vec<Input>,
    /// The sink's, and those under `source.` and `file.`.
    pub properties: Vec<(String, String)>,
    /// How many of those, from the first, it shares with other jobs, and may have no use for.
    pub shared: usize,
    pub query: Option<Arc<dyn Query>>,
}

/// Whoever watches the jobs.
pub trait Observer: Send + Sync {
    fn note(&self, note: &str);

    /// In bytes of input files.
    fn progress(&self, progress: Progress);

    /// From now on an interruption should let closed epochs commit.
    fn feeding(&self);

    fn interrupted(&self) -> bool;
}

/// What a job did. Only process 0 counts what was read.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Loaded {
    /// The table's path or URL.
    pub table: String,
    /// Input files that were read.
    pub files: u64,
    /// Rows of those files.
    pub rows: u64,
    /// Updates that Delta inputs gave.
    pub updates: u64,
    /// Bad records that went to the rejects file.
    pub rejected: u64,
    /// What the sink did. `None` if the table held all the input already, and was not touched.
    pub summary: Option<SinkSummary>,
}

/// A job's options.
#[derive(Clone)]
pub struct Settings {
    pub sink: SinkOptions,
    pub files: FileOptions,
    /// For any input.
    source: SourceOptions,
}

impl Job {
    pub fn holds_state(&self) -> bool {
        self.query.as_ref().is_some_and(|query| query.holds_state())
    }

    fn is_set(&self, wanted: &str) -> bool {
        self.properties.iter().any(|(key, _)| key == wanted)
    }

    /// The defaults depend on whether it reads a Delta table.
    pub fn settings(&self, reads_table: bool) -> Result<Settings> {
        let sink = SinkOptions::new("");
        let sink = match (self.holds_state(), reads_table) {
            (true, _) => sink.on_restart(Restart::Reconcile),
            (_, true) => {
                sink.trigger(Trigger::Epoch).on_restart(Restart::Resume).schema_evolution(true).merge_schema(true)
            }
            _ => sink.trigger(Trigger::Epoch).write_mode(if self.is_set("merge_keys") {
                WriteMode::Upsert
            } else {
                WriteMode::Append
            }),
        };
        let Settings { mut sink, files, mut source } = self
            .properties
            .iter()
            .try_fold(Settings::blank(sink), |settings, (key, value)| settings.set(key, value))?;
        if self.holds_state() && !(sink.write_mode.mirrors() && sink.on_restart == Some(Restart::Reconcile)) {
            bail!(
                Options,
                "the query holds state, so each run reads its inputs again and reconciles, which needs `write_mode` mirror \
                 or overwrite and `on_restart` reconcile; leave both out"
            );
        }
        if files.epoch_column.as_ref().zip(files.diff_column.as_ref()).is_some_and(|(a, b)| same_name(a, b)) {
            bail!(Options, "`--epoch-column` and `--diff-column` name one column; give each its own");
        } else if self.query.is_some() && files.control_columns().next().is_some() {
            bail!(Options, "a query's inputs have no epoch or diff column; load them into a table, and query that");
        }
        sink.last_wins = sink.write_mode == WriteMode::Upsert && files.diff_column.is_none() && !reads_table;
        sink.anew = sink.write_mode == WriteMode::Overwrite;
        if sink.anew && sink.app_id == DEFAULT_APP_ID {
            sink.app_id = OVERWRITE_APP_ID.into();
        }
        source.purpose = self.query.as_ref().map(|query| query.to_string()).unwrap_or_default();
        Ok(Settings { sink, files, source })
    }

    /// Refuses the properties that have nothing to act on.
    pub fn check_properties(&self, reads_table: bool, reads_files: bool) -> Result<()> {
        for (key, _) in &self.properties[self.shared..] {
            match key.split_once('.') {
                Some(("file", key)) if !reads_files => {
                    bail!(Options, "`--{}` is for files; leave it out", key.replace('_', "-"))
                }
                Some(("source", rest)) if !reads_table && !rest.starts_with("storage.") => {
                    bail!(Options, "`{key}` needs a Delta table as the input; leave it out")
                }
                _ => {}
            }
        }
        Ok(())
    }
}

impl Settings {
    /// With the defaults for any input.
    pub fn blank(sink: SinkOptions) -> Self {
        Self { sink, files: FileOptions::default(), source: SourceOptions::new("") }
    }

    pub fn set(mut self, key: &str, value: &str) -> Result<Self> {
        match key.split_once('.') {
            Some(("source", "table_path" | "follow")) => {
                bail!(Options, "`{key}` is given by the arguments; leave it out")
            }
            Some(("source", key)) => self.source = self.source.set(key, value)?,
            Some(("file", key)) => self.files.set(key, value)?,
            _ => self.sink = self.sink.set(key, value)?,
        }
        Ok(self)
    }

    /// Whether all input files are one epoch, and the table's whole content.
    pub fn is_whole_view(&self) -> bool {
        self.sink.write_mode == WriteMode::Overwrite || self.sink.on_restart == Some(Restart::Reconcile)
    }

    /// Whether what the table holds is skipped.
    pub fn resumes(&self) -> bool {
        !self.is_whole_view() && self.sink.on_restart.is_none_or(|restart| restart == Restart::Resume)
    }

    /// An input's place. A URL takes the table's `storage.*` options if it has none, and is of the same kind.
    pub fn location(&self, path: &str) -> TableLocation {
        let scheme = |path: &str| path.split_once("://").map(|(scheme, _)| scheme.to_owned());
        let (own, table) = (&self.source.location, &self.sink.location);
        let storage = match scheme(path) {
            None => Default::default(),
            of_input if own.storage.is_empty() && of_input == scheme(&table.path) => table.storage.clone(),
            _ => own.storage.clone(),
        };
        TableLocation { path: path.into(), storage, ..own.clone() }
    }

    pub fn source(&self, location: TableLocation, follow: bool) -> SourceOptions {
        SourceOptions { location, follow, ..self.source.clone() }
    }

    /// How change events are to be read.
    pub fn events(&self, job: &Job) -> Events {
        let keeps_commands =
            job.query.as_ref().is_none_or(|query| self.sink.merge_keys.iter().all(|key| query.passes(key)));
        match self.sink.write_mode == WriteMode::Upsert && keeps_commands {
            true => Events { keys: self.sink.merge_keys.clone(), sequence: self.sink.sequence_column.clone() },
            false => Events::default(),
        }
    }
}
