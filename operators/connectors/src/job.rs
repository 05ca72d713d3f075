//! A job: the inputs, optional query and properties that keep one table, and what it reports.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use differential_deltalake_core::error::{Error, Result, bail};
use differential_deltalake_core::options::{TableLocation, spell, without_login};
use differential_deltalake_dataflow::sink::handle::SinkSummary;
use differential_deltalake_delta::maintenance::progress::Progress;

use crate::query::Query;

#[derive(Clone, Debug)]
pub enum JobInput {
    /// Files, folders, globs and URLs, or one Delta table, topic or database's table.
    Paths(Vec<PathBuf>),
    /// The Delta table that a database's table is replicated to.
    Table(TableLocation),
    /// The table of an earlier job.
    Job(usize),
}

pub(crate) fn is_database_url(text: &str) -> bool {
    text.starts_with("postgres://") || text.starts_with("postgresql://")
}

impl JobInput {
    /// The name of an input of files or of a topic, in metrics.
    pub(crate) fn shown(&self) -> String {
        let Self::Paths(paths) = self else { return String::new() };
        let first = paths.first().map(|path| without_login(&path.to_string_lossy())).unwrap_or_default();
        if paths.len() > 1 { format!("{first} and {} more", paths.len() - 1) } else { first }
    }

    /// The input's URL, if it is a topic.
    pub(crate) fn topic(&self) -> Result<Option<&str>> {
        let Self::Paths(paths) = self else { return Ok(None) };
        let texts = || paths.iter().filter_map(|path| path.to_str());
        match texts().find(|path| crate::kafka::is_url(path)) {
            // With that feature, such an input has been replaced by now.
            _ if texts().any(is_database_url) => {
                bail!(Options, "reading a database needs the cargo feature `postgres`; turn it on")
            }
            Some(_) if paths.len() > 1 => {
                bail!(
                    Options,
                    "a topic must be its input's only source; give the others a command or a name of their own"
                )
            }
            url => Ok(url),
        }
    }
}

pub struct Job {
    /// Names the job in errors, if there may be several jobs.
    pub place: Option<String>,
    pub inputs: Vec<JobInput>,
    /// The sink's properties, and those under `source.` and `file.`.
    pub properties: Vec<(String, String)>,
    /// How many of the first `properties` are shared with other jobs, and so need not apply to this one.
    pub shared: usize,
    pub query: Option<Arc<dyn Query>>,
}

/// Receives the jobs' notes and progress, and can interrupt them.
pub trait Observer: Send + Sync {
    fn note(&self, note: &str);

    /// Reports progress, in bytes of input files.
    fn progress(&self, progress: Progress);

    /// Called when feeding begins. From then on, an interruption should let closed epochs commit.
    fn feeding(&self);

    fn interrupted(&self) -> bool;
}

/// Logs notes, and is interrupted by a flag.
pub struct LoggingObserver(pub Option<Arc<AtomicBool>>);

impl Observer for LoggingObserver {
    fn note(&self, note: &str) {
        tracing::info!(note);
    }

    fn progress(&self, _: Progress) {}

    fn feeding(&self) {}

    fn interrupted(&self) -> bool {
        self.0.as_ref().is_some_and(|stop| stop.load(Ordering::SeqCst))
    }
}

/// What a job did. Only process 0 counts what was read.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Loaded {
    /// The table's path or URL.
    pub table: String,
    /// Input files that were read.
    pub files: u64,
    /// Rows of those files, and of topics.
    pub rows: u64,
    /// Updates that Delta inputs gave.
    pub updates: u64,
    /// Bad records that went to the rejects file.
    pub rejected: u64,
    /// Files that could not be read, and were set aside whole.
    pub rejected_files: u64,
    /// How many files were not loaded, for each reason, such as `already loaded`.
    pub left_out: BTreeMap<String, u64>,
    /// What the sink did. `None` if the table held all the input already, and was not touched.
    pub summary: Option<SinkSummary>,
}

/// Prefixes an error with the job's name, if it has one.
pub(crate) fn with_job_name(job: &Job, error: Error) -> Error {
    match &job.place {
        Some(place) => error.at(place),
        None => error,
    }
}

impl Job {
    pub fn holds_state(&self) -> bool {
        self.query.as_ref().is_some_and(|query| query.holds_state())
    }

    pub(crate) fn reads_topic(&self) -> bool {
        self.inputs.iter().any(|input| matches!(input.topic(), Ok(Some(_))))
    }

    pub(crate) fn is_set(&self, wanted: &str) -> bool {
        self.properties.iter().any(|(key, _)| key == wanted)
    }

    /// The input column that passes unchanged into the table's `column`, if any.
    pub fn source_of(&self, column: &str) -> Option<String> {
        self.query.as_ref().map_or(Some(column.into()), |query| query.source_of(column))
    }

    /// The input columns whose text becomes part of the table's `column`.
    pub fn texts_in(&self, column: &str) -> Vec<String> {
        self.query.as_ref().map_or(vec![column.into()], |query| query.texts_in(column))
    }

    pub(crate) fn sources_of(&self, columns: &[String]) -> Option<Vec<String>> {
        columns.iter().map(|column| self.source_of(column)).collect()
    }

    /// The name of an input, and a hash of the query. Both are empty for a plain load.
    pub fn reader(&self, nth: usize) -> (String, String) {
        (self.query.as_ref().map_or("", |query| query.input_name(nth)).into(), self.query_hash())
    }

    pub(crate) fn query_hash(&self) -> String {
        let hash =
            |query: &Arc<dyn Query>| format!("{:016x}", xxhash_rust::xxh3::xxh3_64(query.to_string().as_bytes()));
        self.query.as_ref().map(hash).unwrap_or_default()
    }

    /// Refuses properties for a kind of input that the job does not have.
    pub fn check_properties(&self, reads_table: bool, reads_files: bool) -> Result<()> {
        for (key, _) in &self.properties[self.shared..] {
            match key.split_once('.') {
                Some(("file", _)) if !reads_files => {
                    bail!(Options, "{} is for files; leave it out", spell(&format!("`{key}`")))
                }
                Some(("source", rest)) if rest.starts_with("kafka.") && self.reads_topic() => {}
                Some(("source", rest)) if rest.starts_with("kafka.") => {
                    bail!(Options, "`{key}` needs a topic as the input; leave it out")
                }
                Some(("source", rest))
                    if !reads_table && !rest.starts_with("storage.") && !rest.starts_with("catalog") =>
                {
                    bail!(Options, "`{key}` needs a Delta table as the input; leave it out")
                }
                _ => {}
            }
        }
        Ok(())
    }
}
