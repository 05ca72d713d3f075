//! What is to be loaded, and how its properties become options.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::datatypes::{Fields, SchemaRef};
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{Error, Result, bail, error};
use differential_deltalake_core::options::{
    DEFAULT_APP_ID, Restart, SinkConfig, SinkOptions, TableLocation, Trigger, WriteMode, list,
};
use differential_deltalake_core::row::schema::same_name;
use differential_deltalake_dataflow::sink::handle::SinkSummary;
use differential_deltalake_dataflow::source::position::Position;
use differential_deltalake_delta::maintenance::progress::Progress;
use differential_deltalake_delta::source::options::SourceConfig;
use differential_deltalake_formats::{EventOptions, FileOptions};
use timely::dataflow::StreamVec;

/// Overwrites are streams of their own, so that they and other loads can take turns on one table.
const OVERWRITE_APP_ID: &str = "overwrite";

/// An overwrite with the table's own rows must leave the state of the last real one alone.
const REWRITE_APP_ID: &str = "rewrite";

pub type Batches<'scope> = StreamVec<'scope, u64, DiffBatch>;

/// What lies between a job's inputs and its table. This much is known before their columns are.
pub trait Query: Send + Sync + std::fmt::Display {
    fn holds_state(&self) -> bool;

    fn drops_rows(&self) -> bool;

    /// The inputs' column that becomes the table's `column` as it is, if one does.
    fn source_of(&self, column: &str) -> Option<String>;

    /// The inputs' columns whose text goes into the table's `column`.
    fn texts_in(&self, column: &str) -> Vec<String>;

    /// The name that it knows an input by.
    fn input_name(&self, nth: usize) -> &str;

    /// For inputs of these columns, and a table of those if it exists.
    fn plan(self: Arc<Self>, inputs: Vec<SchemaRef>, table: Option<Fields>) -> Result<Box<dyn PlannedQuery>>;
}

/// A query that has been planned.
pub trait PlannedQuery {
    fn schema(&self) -> SchemaRef;

    /// The columns that it needs of an input, unless that is all.
    fn columns(&self, nth: usize) -> Option<Vec<String>>;

    /// `start` has one row, in the run's first epoch.
    fn build<'scope>(self: Box<Self>, inputs: Vec<Batches<'scope>>, start: Batches<'scope>) -> Batches<'scope>;
}

#[derive(Clone, Debug)]
pub enum JobInput {
    /// Files, folders, globs and URLs, or one Delta table.
    Paths(Vec<PathBuf>),
    /// The table of an earlier job.
    Job(usize),
}

pub struct Job {
    /// For errors, where there may be several jobs.
    pub place: Option<String>,
    pub inputs: Vec<JobInput>,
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
    /// How many files were not loaded, for each reason, such as `already loaded`.
    pub left_out: BTreeMap<String, u64>,
    /// What the sink did. `None` if the table held all the input already, and was not touched.
    pub summary: Option<SinkSummary>,
}

/// A job's options.
#[derive(Clone)]
pub struct Settings {
    pub sink: SinkConfig,
    pub files: FileOptions,
    /// The columns that order a key's updates. If there are several, the sink's is made of them.
    pub sequence: Vec<String>,
    /// For any input.
    source: SourceConfig,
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
        let Settings { mut sink, files, mut source, .. } = self
            .properties
            .iter()
            .try_fold(Settings::blank(sink.into()), |settings, (key, value)| settings.set(key, value))?;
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
            let place = |path: &str| Position::path(&SourceConfig::new(path));
            let is_itself = |input: &JobInput| matches!(input, JobInput::Paths(paths) if place(&paths[0].to_string_lossy()) == place(sink.location.path()));
            sink.app_id = if self.inputs.iter().any(is_itself) { REWRITE_APP_ID } else { OVERWRITE_APP_ID }.into();
        }
        sink.follows_overwrites = !sink.write_mode.mirrors() && !sink.anew;
        sink.reconcile_is_implied = self.holds_state() && !sink.anew && !self.is_set("on_restart");
        sink.deletes_must_match = sink.last_wins && self.sources_of(&sink.merge_keys).is_none();
        // Without an epoch column nothing says which epoch a file once had, so the table's record of files decides.
        if sink.on_restart == Some(Restart::Replay) && !reads_table && files.epoch_column.is_none() && !sink.anew {
            let is_pipe = |input: &JobInput| matches!(input, JobInput::Paths(paths) if paths.iter().any(|path| path.as_os_str() == "-"));
            if self.inputs.iter().any(is_pipe) {
                bail!(
                    Options,
                    "`replay` cannot tell which rows of standard input are loaded; give `--epoch-column`, or leave `on_restart` out"
                );
            }
            sink.on_restart = Some(Restart::Resume);
        }
        let sequence = match sink.sequence_column.as_ref().filter(|names| names.contains(',') && !reads_table) {
            Some(names) => list("sequence_column", names)?,
            None => sink.sequence_column.clone().into_iter().collect(),
        };
        match sequence.len() {
            0 | 1 => {}
            2 | 3 if self.query.is_none() => sink.sequence_column = Some(sequence.join("+")),
            2 | 3 => bail!(
                Options,
                "a query has one `sequence_column`; compute one from {}, or load the files into a table first",
                sequence.join(" and ")
            ),
            _ => {
                bail!(Options, "`sequence_column` names more than three columns; name those that order a key's updates")
            }
        }
        source.purpose = self.query.as_ref().map(|query| query.to_string()).unwrap_or_default();
        Ok(Settings { sink, files, sequence, source })
    }

    /// The input's column that becomes the table's `column` as it is, if one does.
    pub fn source_of(&self, column: &str) -> Option<String> {
        self.query.as_ref().map_or(Some(column.into()), |query| query.source_of(column))
    }

    /// The inputs' columns whose text goes into the table's `column`.
    pub fn texts_in(&self, column: &str) -> Vec<String> {
        self.query.as_ref().map_or(vec![column.into()], |query| query.texts_in(column))
    }

    fn sources_of(&self, columns: &[String]) -> Option<Vec<String>> {
        columns.iter().map(|column| self.source_of(column)).collect()
    }

    /// The name of an input, and a hash of the query. Both are empty for a plain load.
    pub fn reader(&self, nth: usize) -> (String, String) {
        let Some(query) = &self.query else { return Default::default() };
        (query.input_name(nth).into(), format!("{:016x}", xxhash_rust::xxh3::xxh3_64(query.to_string().as_bytes())))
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
    pub fn blank(sink: SinkConfig) -> Self {
        Self { sink, files: FileOptions::default(), sequence: Vec::new(), source: SourceConfig::new("") }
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

    /// Whether the files of each look are one epoch, which replaces the partitions that it has rows for.
    pub fn replaces_partitions(&self) -> bool {
        self.sink.replace_partitions && self.files.epoch_column.is_none()
    }

    /// The sequence column, if it is made of several.
    pub fn packed_sequence(&self) -> Option<&String> {
        self.sink.sequence_column.as_ref().filter(|_| self.sequence.len() > 1)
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
            of_input if own.storage_options().is_empty() && of_input == scheme(table.path()) => {
                table.storage_options().clone()
            }
            _ => own.storage_options().clone(),
        };
        own.with_path(path, storage)
    }

    pub fn source(&self, location: TableLocation, follow: bool) -> SourceConfig {
        SourceConfig { location, follow, ..self.source.clone() }
    }

    /// How change events are to be read.
    pub fn events(&self, job: &Job) -> EventOptions {
        let is_upsert = self.sink.write_mode == WriteMode::Upsert && self.files.diff_column.is_none();
        match job.sources_of(&self.sink.merge_keys).filter(|_| is_upsert) {
            Some(keys) => {
                let sequence = self.sequence.iter().map(|name| job.source_of(name).unwrap_or(name.clone()));
                EventOptions { is_upsert, keys, sequence: sequence.collect() }
            }
            None => EventOptions { is_upsert, ..EventOptions::default() },
        }
    }
}

/// The error for rows that another query has made of `input`.
pub fn changed_query(input: impl std::fmt::Display, sink: &SinkConfig) -> Error {
    let rebuild = match sink.write_mode {
        WriteMode::Mirror => "run it once with `on_restart = reconcile` to rebuild the table",
        WriteMode::Append => {
            "run it once with `write_mode = overwrite` and `overwrite_schema = true` to replace the table's rows"
        }
        _ => "write to a new `table_path`",
    };
    let beside = if sink.write_mode.mirrors() {
        ""
    } else {
        ", or give it an `app_id` of its own to read all its input again beside them"
    };
    error!(
        Options,
        "the table has rows that another query made of {input}, and this one's would be mixed with them; {rebuild}{beside}"
    )
}
