//! The restart rules: how a run begins, given what the table stores about its stream.

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::{Restart, SinkConfig, WriteMode};
use serde::{Deserialize, Serialize};

const RECONCILE: &str = "start with `on_restart = reconcile` and feed the whole input, which repairs the table";

/// The options that define a stream. They are stored, and must not change under one `app_id`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StreamDefinition {
    pub write_mode: WriteMode,
    pub merge_keys: Vec<String>,
    pub sequence_column: Option<String>,
}

impl std::fmt::Display for StreamDefinition {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "`write_mode = {}`", self.write_mode)?;
        if !self.merge_keys.is_empty() {
            write!(f, ", `merge_keys = {}`", self.merge_keys.join(","))?;
        }
        if let Some(column) = &self.sequence_column {
            write!(f, ", `sequence_column = {column}`")?;
        }
        Ok(())
    }
}

impl StreamDefinition {
    /// Column names keep the case that `options` give them.
    pub fn of(options: &SinkConfig) -> Self {
        let (merge_keys, sequence_column) = (options.merge_keys.clone(), options.sequence_column.clone());
        Self { write_mode: options.write_mode, merge_keys, sequence_column }
    }

    /// Whether `options` define this stream, ignoring the case of column names.
    pub fn is_of(&self, options: &SinkConfig) -> bool {
        let lower = |names: &[String]| names.iter().map(|name| name.to_lowercase()).collect::<Vec<_>>();
        self.write_mode == options.write_mode
            && lower(&self.merge_keys) == lower(&options.merge_keys)
            && lower(self.sequence_column.as_slice()) == lower(options.sequence_column.as_slice())
    }

    /// Refuses to resume a stream that was stored with another definition.
    pub fn check(&self, stored: &StreamDefinition, app_id: &str) -> Result<()> {
        if self != stored {
            bail!(
                Options,
                "the stream {app_id:?} was written with {stored}, and this run has {self}; use the same options, \
                 or a new `app_id` to start a new stream on the existing rows"
            );
        }
        Ok(())
    }
}

/// What other programs did to the table's rows since the stream's last commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ForeignEdits {
    Unchanged,
    ChangedAt(u64),
    /// The log no longer holds all the versions.
    Unknown,
}

impl ForeignEdits {
    /// Refuses to resume a mirror whose rows may no longer equal its view.
    pub fn check(self) -> Result<()> {
        match self {
            Self::Unchanged => Ok(()),
            Self::ChangedAt(version) => {
                bail!(Conflict, "another program changed the table's rows in version {version}; {RECONCILE}")
            }
            Self::Unknown => {
                bail!(Conflict, "the log no longer tells whether another program changed the table's rows; {RECONCILE}")
            }
        }
    }
}

/// How a run begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunStart {
    /// The stored frontier, or else the first epoch of the dataflow's time.
    pub start: i64,
    /// Whether updates before `start` are dropped as already stored. Otherwise they are an error.
    pub skip_early: bool,
    pub reconcile: bool,
    /// Whether the first commit replaces the table's rows.
    pub replace: bool,
}

/// Whether the run's first commit replaces the table's rows.
pub fn replaces(options: &SinkConfig, stored_frontier: Option<i64>) -> bool {
    options.write_mode == WriteMode::Overwrite && (stored_frontier.is_none() || options.anew)
}

/// Decides how a run begins, or refuses a start that could silently corrupt the table.
pub fn begin(
    options: &SinkConfig,
    stored_frontier: Option<i64>,
    first_epoch: i64,
    has_rows: bool,
    since: impl FnOnce() -> Result<ForeignEdits>,
) -> Result<RunStart> {
    let (mode, app_id, restart) = (options.write_mode, &options.app_id, options.on_restart);
    let replace = replaces(options, stored_frontier);
    let reconcile = restart == Some(Restart::Reconcile) && !replace;
    match stored_frontier {
        _ if !mode.mirrors() || replace || (reconcile && !options.reconcile_is_implied) => {}
        None if has_rows && reconcile => bail!(
            Options,
            "the table has rows that this statement did not write, and its result would replace them; write to another \
             `table_path`, or run it once with `on_restart = reconcile` to replace them"
        ),
        None if has_rows => bail!(
            Options,
            "the table has rows, and no progress of the stream {app_id:?}, so `mirror` cannot know them; \
             {RECONCILE}, or use `overwrite`"
        ),
        None => {}
        Some(frontier) if restart.is_none() => bail!(
            Options,
            "the table holds the stream {app_id:?} up to epoch {frontier}, and `{mode}` cannot guess what a \
             restarted program feeds; set `on_restart` to reconcile (its whole current input), replay (the same \
             history again) or resume (only new updates, if it holds no state)"
        ),
        Some(_) => since()?.check()?,
    }
    let start = stored_frontier.unwrap_or(first_epoch);
    Ok(RunStart { start, skip_early: restart == Some(Restart::Replay), reconcile, replace })
}
