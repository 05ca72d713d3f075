//! Turns a job's properties into the options of its sink, its sources and its files.

use differential_deltalake_core::error::{Error, Result, bail, error};
use differential_deltalake_core::options::spell;
use differential_deltalake_core::options::{
    DEFAULT_APP_ID, Restart, SinkConfig, SinkOptions, TableLocation, Trigger, WriteMode, list,
};
use differential_deltalake_core::row::layout::{DIFF_COLUMN, EPOCH_COLUMN, VALID_FROM, VALID_TO};
use differential_deltalake_core::row::schema::same_name;
use differential_deltalake_dataflow::source::position::Position;
use differential_deltalake_delta::source::options::SourceConfig;
use differential_deltalake_formats::{EventOptions, FileOptions, OnAmbiguous};

use crate::job::{Job, JobInput};
use crate::kafka::TopicOptions;

/// Overwrites use a stream of their own, so that they can alternate with other loads on one table.
pub const OVERWRITE_APP_ID: &str = "overwrite";

/// An overwrite from the table's own rows must not disturb the state of the last real overwrite.
const REWRITE_APP_ID: &str = "rewrite";

/// A job's options.
#[derive(Clone)]
pub struct Settings {
    pub sink: SinkConfig,
    pub files: FileOptions,
    pub topic: TopicOptions,
    /// The columns that order a key's updates. If there are several, the sink's sequence column is packed from them.
    pub sequence: Vec<String>,
    /// The source options that all inputs share.
    source: SourceConfig,
}

impl Job {
    /// Parses the job's properties. The defaults depend on whether the job reads a Delta table.
    pub fn settings(&self, reads_table: bool) -> Result<Settings> {
        let sink = SinkOptions::new("");
        let sink = match (self.holds_state(), reads_table) {
            (true, _) => sink.on_restart(Restart::Resume),
            (_, true) => {
                sink.trigger(Trigger::Epoch).on_restart(Restart::Resume).schema_evolution(true).merge_schema(true)
            }
            _ => sink.trigger(Trigger::Epoch).write_mode(if self.is_set("merge_keys") {
                WriteMode::Upsert
            } else {
                WriteMode::Append
            }),
        };
        // A topic's first records need not have all of its fields.
        let sink = if self.reads_topic() && !self.holds_state() { sink.schema_evolution(true) } else { sink };
        let Settings { mut sink, files, topic, mut source, .. } = self
            .properties
            .iter()
            .try_fold(Settings::blank(sink.into()), |settings, (key, value)| settings.set(key, value))?;
        if self.holds_state() && (!sink.write_mode.mirrors() || sink.on_restart == Some(Restart::Replay)) {
            bail!(
                Options,
                "the query holds state, so its table is a view, which needs `write_mode` mirror or overwrite, and cannot \
                 `replay`; leave `write_mode` and `on_restart` out"
            );
        }
        if files.epoch_column.as_ref().zip(files.diff_column.as_ref()).is_some_and(|(a, b)| same_name(a, b)) {
            bail!(
                Options,
                "{} name one column; give each its own",
                spell("`file.epoch_column` and `file.diff_column`")
            );
        } else if self.query.is_some() && files.control_columns().next().is_some() {
            bail!(Options, "a query's inputs have no epoch or diff column; load them into a table, and query that");
        } else if self.query.is_none() && files.schema.is_some() {
            bail!(Options, "`file.schema` is for the inputs of a query; use `schema`");
        }
        sink.last_wins = sink.write_mode.takes_commands() && files.diff_column.is_none() && !reads_table;
        sink.anew = sink.write_mode == WriteMode::Overwrite;
        if sink.anew && sink.app_id == DEFAULT_APP_ID {
            let place = |path: &str| Position::path(&SourceConfig::new(path));
            let is_itself = |input: &JobInput| matches!(input, JobInput::Paths(paths) if place(&paths[0].to_string_lossy()) == Position::path(&SourceConfig::new(&sink.location)));
            sink.app_id = if self.inputs.iter().any(is_itself) { REWRITE_APP_ID } else { OVERWRITE_APP_ID }.into();
        }
        sink.follows_overwrites = !sink.write_mode.mirrors() && !sink.anew;
        sink.deletes_must_match =
            !files.allow_unmatched_deletes && sink.last_wins && self.sources_of(&sink.merge_keys).is_none();
        // Without an epoch column a file's earlier epoch is unknown, so the load resumes from the file log.
        if sink.on_restart == Some(Restart::Replay) && !reads_table && files.epoch_column.is_none() && !sink.anew {
            let is_pipe = |input: &JobInput| matches!(input, JobInput::Paths(paths) if paths.iter().any(|path| path.as_os_str() == "-"));
            if self.inputs.iter().any(is_pipe) {
                bail!(
                    Options,
                    "`replay` cannot tell which rows of standard input are loaded; {}",
                    spell("give `file.epoch_column`, or leave `on_restart` out")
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
        source.catches_up_at_once = self.holds_state();
        Ok(Settings { sink, files, topic, sequence, source })
    }
}

impl Settings {
    /// Checks one property by itself.
    pub fn check_property(key: &str, value: &str) -> Result<()> {
        Self::blank(SinkOptions::new("").into()).set(key, value).map(drop)
    }

    /// Settings with default file and source options.
    fn blank(sink: SinkConfig) -> Self {
        Self {
            sink,
            files: FileOptions::default(),
            topic: TopicOptions::default(),
            sequence: Vec::new(),
            source: SourceConfig::new(""),
        }
    }

    fn set(mut self, key: &str, value: &str) -> Result<Self> {
        match key.split_once('.') {
            Some(("source", "table_path" | "follow")) => {
                bail!(Options, "`{key}` is given by the arguments; leave it out")
            }
            Some(("source", key)) if let Some(key) = key.strip_prefix("kafka.") => self.topic.set(key, value)?,
            // The replication reads these.
            Some(("source", "postgres.as_text" | "postgres.resnapshot")) => {}
            Some(("source", key)) => self.source = self.source.set(key, value)?,
            Some(("file", key)) => self.files.set(key, value)?,
            _ => self.sink = self.sink.set(key, value)?,
        }
        Ok(self)
    }

    /// Whether this is a full refresh: all input files form one epoch, which is the table's whole content.
    pub fn is_full_refresh(&self) -> bool {
        self.sink.write_mode == WriteMode::Overwrite || self.sink.on_restart == Some(Restart::Reconcile)
    }

    /// Whether the files of each listing form one epoch, which replaces the partitions that it has rows for.
    pub fn replaces_partitions(&self) -> bool {
        self.sink.replace_partitions && self.files.epoch_column.is_none()
    }

    /// The name of the sequence column, if it is packed from several.
    pub fn packed_sequence(&self) -> Option<&String> {
        self.sink.sequence_column.as_ref().filter(|_| self.sequence.len() > 1)
    }

    /// Whether the write mode adds this column to the input's.
    pub fn is_added(&self, name: &str) -> bool {
        let added: &[_] = match self.sink.write_mode {
            WriteMode::Changelog => &[EPOCH_COLUMN, DIFF_COLUMN],
            WriteMode::History => &[VALID_FROM, VALID_TO],
            _ => &[],
        };
        added.contains(&name) && !self.sequence.iter().any(|own| same_name(own, name))
    }

    /// Whether input that the table already holds is skipped.
    pub fn resumes(&self) -> bool {
        !self.is_full_refresh() && self.sink.on_restart.is_none_or(Restart::resumes)
    }

    /// Whether a second start would go on where the first one stopped.
    pub fn can_restart(&self) -> bool {
        !self.is_full_refresh() && !self.source.reload
    }

    /// Whether a query's stored state is restored.
    pub fn restores_view(&self) -> bool {
        self.sink.stores_state && self.resumes()
    }

    /// An input's location. A URL with no storage options of its own takes the table's, if their schemes match.
    pub fn location(&self, path: &str) -> TableLocation {
        if !path.contains("://") && !self.is_in_catalog(path) {
            let local = TableLocation::new(path);
            return self.source.location.file_cache().into_iter().fold(local, TableLocation::cache);
        }
        let scheme = |path: &str| path.split_once("://").map(|(scheme, _)| scheme.to_owned());
        let (own, table) = (&self.source.location, &self.sink.location);
        let storage = match scheme(path) {
            of_input
                if own.storage_options().is_empty() && (of_input.is_none() || of_input == scheme(table.path())) =>
            {
                table.storage_options().clone()
            }
            _ => own.storage_options().clone(),
        };
        own.with_path(path, storage).or_catalog_of(table)
    }

    /// Whether an input is a table's name in a catalog. A file or folder of that name comes first.
    pub fn is_in_catalog(&self, path: &str) -> bool {
        let location = self.source.location.with_path(path, Default::default()).or_catalog_of(&self.sink.location);
        location.in_catalog().is_some() && !std::path::Path::new(path).exists()
    }

    pub fn source(&self, location: TableLocation, follow: bool) -> SourceConfig {
        SourceConfig { location, follow, ..self.source.clone() }
    }

    /// How change events are to be read.
    pub fn events(&self, job: &Job) -> EventOptions {
        let is_upsert = self.sink.write_mode.takes_commands() && self.files.diff_column.is_none();
        let is_raw = self.files.raw_events;
        match job.sources_of(&self.sink.merge_keys).filter(|_| is_upsert) {
            Some(keys) => {
                let sequence = self.sequence.iter().map(|name| job.source_of(name).unwrap_or(name.clone()));
                let allow_unmatched_deletes = self.files.allow_unmatched_deletes;
                EventOptions {
                    is_upsert,
                    keys,
                    sequence: sequence.collect(),
                    allow_unmatched_deletes,
                    is_raw,
                    ..EventOptions::default()
                }
            }
            None => {
                let refuses_repeats = self.sink.write_mode.mirrors() && self.files.on_duplicate != OnAmbiguous::Load;
                EventOptions { is_upsert, refuses_repeats, is_raw, ..EventOptions::default() }
            }
        }
    }
}

/// The error for a table that holds rows which another query computed from `input`.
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
