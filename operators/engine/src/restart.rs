//! The restart rules: how a run begins, given what the table stores about its stream.

use differential_deltalake_core::error::{Error, Result, bail, error};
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
    /// Whether the dataflow's stored state is restored. Otherwise the first commit replaces it.
    pub restores: bool,
    /// A version since the stream's last commit in which another program changed rows, if the state is restored.
    pub edited_at: Option<u64>,
}

impl RunStart {
    /// Whether the run begins by checking the view that the restored state gives.
    pub fn checks(&self) -> bool {
        self.restores && !self.reconcile
    }

    /// Whether the run begins by comparing a view with every row of the table.
    pub fn compares_rows(&self, mode: WriteMode) -> bool {
        self.reconcile || (self.restores && mode.mirrors())
    }

    /// The error for a restored view that fails its check. `difference` says how.
    pub fn failed_check(&self, difference: impl std::fmt::Display, mode: WriteMode) -> Error {
        let remedy = if mode.mirrors() {
            "or start once with `on_restart = repair` if only the steps after `persist` have changed, or with \
             `on_restart = reconcile` and the whole input"
        } else {
            "or write to a new table"
        };
        match self.edited_at {
            Some(version) => error!(
                Conflict,
                "another program changed the table's rows in version {version}, and {difference}; start once with \
                 `on_restart = repair`, which makes the table equal to the view again"
            ),
            None => error!(
                Options,
                "the stored state was restored, and {difference}. Either the logic has changed, or something that the \
                 view depends on lacks `persist`, or input came before `resume_epoch()`; correct that, {remedy}"
            ),
        }
    }
}

/// Whether a run restores the dataflow's stored state.
pub fn restores(options: &SinkConfig, stored_frontier: Option<i64>) -> bool {
    let resumes = options.on_restart.is_none_or(Restart::resumes);
    options.stores_state && resumes && stored_frontier.is_some() && !replaces(options, stored_frontier)
}

/// Whether the run's first commit replaces the table's rows.
pub fn replaces(options: &SinkConfig, stored_frontier: Option<i64>) -> bool {
    options.anew || (options.write_mode == WriteMode::Overwrite && stored_frontier.is_none())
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
    let (restores, mut edited_at) = (restores(options, stored_frontier), None);
    let repairs = restart == Some(Restart::Repair);
    let reconcile = (restart == Some(Restart::Reconcile) && !replace) || (repairs && restores);
    if repairs && !options.stores_state {
        bail!(Options, "`on_restart = repair` needs stored state, and the dataflow has none; use reconcile instead");
    }
    match stored_frontier {
        _ if !mode.mirrors() || replace || (reconcile && !options.reconcile_is_implied) => {}
        // The check of the restored view decides, and the log only explains its failure.
        Some(_) if restores && !reconcile => {
            if let ForeignEdits::ChangedAt(version) = since()? {
                edited_at = Some(version);
            }
        }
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
             history again) or resume (only new updates, if it holds no state), or store its state with `persist`"
        ),
        Some(_) => since()?.check()?,
    }
    let start = stored_frontier.unwrap_or(first_epoch);
    Ok(RunStart { start, skip_early: restart == Some(Restart::Replay), reconcile, replace, restores, edited_at })
}
