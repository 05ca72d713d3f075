//! A source's position in its table, stored as an offset in each sink.

use std::collections::BTreeMap;

use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_delta::source::follower::OpenedSourceTable;
use differential_deltalake_delta::source::options::SourceConfig;
use differential_deltalake_delta::stream::progress::DELTA_SOURCE;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Position {
    /// The last version whose changes the sink holds.
    pub version: Option<u64>,
    /// The hash of that version's commit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit: Option<u64>,
    /// Whether the sink also holds the first epochs of a change log's next version.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub begun: bool,
    /// The table's location when the position was stored.
    pub path: String,
    /// A hash of which rows and columns were read.
    #[serde(default)]
    pub selection: String,
}

impl Position {
    /// The offset's name. It uses the table's id, which stays the same when the table is moved.
    pub fn source(id: &str, options: &SourceConfig) -> String {
        format!("{DELTA_SOURCE}{id}{}", options.name.as_ref().map(|name| format!(":{name}")).unwrap_or_default())
    }

    /// Hashes the options that choose rows and columns. The hash is stored, so it must not change.
    pub fn selection(options: &SourceConfig) -> String {
        let mut columns: Vec<_> = options.columns.iter().flatten().map(|name| name.to_lowercase()).collect();
        columns.sort();
        let all = serde_json::json!([options.filter.as_deref().map(str::trim), columns, options.purpose]);
        format!("{:016x}", xxhash_rust::xxh3::xxh3_64(all.to_string().as_bytes()))
    }

    /// Refuses to resume a mirror that was written with another filter or other columns, because its rows would then
    /// match neither selection.
    pub fn check_selection(&self, options: &SourceConfig) -> Result<()> {
        if self.version.is_some() && self.selection != Self::selection(options) {
            bail!(
                Options,
                "a mirror holds this table under another `filter`, other `columns` or another query; use those, or start \
                 once with `on_restart = reconcile`"
            );
        }
        Ok(())
    }

    /// Refuses a table that has another history than the one which the sink has read.
    pub fn check_history(&self, table: &OpenedSourceTable) -> Result<()> {
        self.version.zip(self.commit).map_or(Ok(()), |(version, commit)| table.check_history(version, commit))
    }

    pub fn path(options: &SourceConfig) -> String {
        let location = &options.location;
        let is_local =
            location.store().is_none() && location.in_catalog().is_none() && !location.path().contains("://");
        let local = is_local.then(|| std::fs::canonicalize(location.path()).ok()).flatten();
        local.map_or_else(|| location.to_string().trim_end_matches('/').into(), |path| path.display().to_string())
    }

    /// Finds a source's position among a sink's offsets. Fails if the sink read an earlier table at the same path.
    pub fn find(offsets: &BTreeMap<String, String>, id: &str, options: &SourceConfig) -> Result<Self> {
        if let Some(offset) = offsets.get(&Self::source(id, options)) {
            return serde_json::from_str(offset).map_err(|cause| {
                error!(Table(cause), "a sink's position in this table cannot be read ({cause}); use a newer library")
            });
        }
        let (path, own) = (Self::path(options), format!("{DELTA_SOURCE}{id}"));
        let others = offsets.iter().filter(|(source, _)| source.starts_with(DELTA_SOURCE) && !source.starts_with(&own));
        if others.filter_map(|(_, offset)| serde_json::from_str::<Self>(offset).ok()).any(|other| other.path == path) {
            bail!(
                Conflict,
                "a sink holds the rows of an earlier table at this path, which has since been replaced; start with \
                 `on_restart = reconcile`, or with a new `app_id` to keep those rows"
            );
        }
        Ok(Self::default())
    }
}
