//! Views, which are the jobs whose query holds state: whether a run restores that state, or rebuilds it from all inputs.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use differential_deltalake_core::error::{ErrorKind, Result};
use differential_deltalake_core::options::{DEFAULT_APP_ID, Restart, SinkConfig, WriteMode};
use differential_deltalake_dataflow::source::position::Position;
use differential_deltalake_delta::runtime;
use differential_deltalake_delta::source::follower::OpenedSourceTable;
use differential_deltalake_delta::source::options::SourceConfig;
use differential_deltalake_delta::stream::peek::StreamPreview;
use serde::{Deserialize, Serialize};

use super::{FileInput, JobPreparation};
use crate::files::listing::is_pipe;
use crate::job::{Job, JobInput};
use crate::query::PlannedQuery;
use crate::settings::{OVERWRITE_APP_ID, Settings};

/// The name of the offset that holds a view's definition.
pub const VIEW_SOURCE: &str = "ddlake:view";

/// The size that a topic's record is taken to have, to order joins.
const RECORD_BYTES: u64 = 100;

/// The properties that choose a Delta input's rows.
const SOURCE_PROPERTIES: [&str; 5] = ["at_version", "at_time", "at_epoch", "until_version", "filter"];

/// The properties that change how a file's bytes are read.
const FILE_PROPERTIES: [&str; 13] = [
    "raw_events",
    "name_column",
    "schema",
    "separator",
    "quote",
    "escape",
    "header_line",
    "no_header",
    "no_folder_columns",
    "null",
    "encoding",
    "decimal",
    "date_order",
];

/// What a view's stored state depends on. It is stored as JSON, so the names of its fields must not change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ViewDefinition {
    /// The hashes of the query's text and of its plan.
    query: String,
    plan: String,
    /// For each input, the columns that the query reads and their types.
    columns: Vec<BTreeMap<String, String>>,
    /// For each input, whether it is a Delta table.
    tables: Vec<bool>,
    /// The sizes by which the joins were ordered.
    pub(super) input_bytes: Vec<u64>,
    /// The ids of the Delta tables, by input.
    table_ids: BTreeMap<usize, String>,
    source_properties: BTreeMap<String, String>,
    file_properties: BTreeMap<String, String>,
    has_events: bool,
    reads_pipe: bool,
}

/// What all workers must know of a view's run.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct ViewSetup {
    /// Whether all inputs are read again, though the user has not asked for that.
    pub rebuilds: bool,
    /// Whether the Delta inputs that feed joins are read at their latest versions, and the table is repaired.
    pub rereads_tables: bool,
    /// Whether an overwrite replaces the view's own stream, so that the next run can go on from it.
    pub overwrites_own: bool,
    /// Whether some file holds change events, so that files can retract rows.
    pub has_events: bool,
}

/// What worker 0 knows of a view.
#[derive(Default)]
pub struct ViewPreparation {
    pub setup: ViewSetup,
    /// The definition of the state that is restored.
    pub stored: Option<ViewDefinition>,
    /// The definition of this run, once it is ready.
    pub own: Option<ViewDefinition>,
    /// Why a stored result is computed again.
    pub rebuild_reason: Option<String>,
    /// Whether the columns that the query reads keep their types, because it cannot go on with wider ones.
    pub keeps_types: bool,
}

/// What a view does with its stored state, and why.
pub(super) enum ViewStart {
    Restore,
    RereadTables(String),
    Rebuild(String),
}

type Source<'a> = (&'a Option<SourceConfig>, &'a Option<OpenedSourceTable>);

impl ViewSetup {
    pub fn apply(self, job: &Job, mut settings: Settings) -> Settings {
        let sink = &mut settings.sink;
        if self.rebuilds {
            (sink.on_restart, sink.reconcile_is_implied) = (Some(Restart::Reconcile), true);
        } else if self.rereads_tables && sink.on_restart != Some(Restart::Repair) {
            (sink.on_restart, sink.reconcile_is_implied) = (Some(Restart::Repair), true);
        }
        if self.overwrites_own && sink.app_id == OVERWRITE_APP_ID && !job.is_set("app_id") {
            sink.app_id = DEFAULT_APP_ID.into();
        }
        sink.stores_state = job.holds_state() && (!sink.anew || self.overwrites_own);
        settings
    }
}

impl ViewPreparation {
    /// Decides what the table alone can tell: a view is rebuilt unless it has stored the state of this very query.
    pub fn read(job: &Job, settings: &Settings) -> Result<(Self, Option<StreamPreview>)> {
        let (mut view, sink) = (Self::default(), &settings.sink);
        if sink.anew && job.holds_state() {
            let app_id = if job.is_set("app_id") { &sink.app_id } else { DEFAULT_APP_ID }.into();
            let stream =
                StreamPreview::read(&SinkConfig { app_id, anew: false, ..sink.clone() })?.and_then(|own| own.stream);
            view.setup.overwrites_own = stream.is_some_and(|(stream, _)| stream.write_mode == WriteMode::Mirror);
        }
        let peek = StreamPreview::read(&view.setup.apply(job, settings.clone()).sink)?;
        if !job.holds_state() || settings.is_full_refresh() {
            return Ok((view, peek));
        }
        let stream = peek.as_ref().and_then(|peek| Some((peek.has_state, peek.stream.as_ref()?)));
        let Some((has_state, (stream, offsets))) = stream else { return Self::rebuild(job, settings, None) };
        view.stored = offsets.get(VIEW_SOURCE).and_then(|own| serde_json::from_str(own).ok()).filter(|_| has_state);
        let reason = match &view.stored {
            // The sink refuses this with its own message.
            _ if !stream.is_of(sink) => None,
            None => Some("the table has no stored state of a query"),
            Some(stored) if stored.query != job.query_hash() => Some("the query has changed"),
            Some(stored) if stored.reads_pipe || reads_pipe(job) => {
                Some("a pipe does not tell which of its rows are new")
            }
            Some(_) => return Ok((view, peek)),
        };
        Self::rebuild(job, settings, reason.map(String::from))
    }

    pub fn rebuild(job: &Job, settings: &Settings, reason: Option<String>) -> Result<(Self, Option<StreamPreview>)> {
        let setup = ViewSetup { rebuilds: true, ..ViewSetup::default() };
        let peek = StreamPreview::read(&setup.apply(job, settings.clone()).sink)?;
        Ok((Self { setup, rebuild_reason: reason, ..Self::default() }, peek))
    }

    /// The lower-case names of an input's columns that are not widened unasked.
    pub fn kept_types(&self, input: usize) -> BTreeSet<String> {
        let columns = self.stored.iter().filter(|_| self.keeps_types).filter_map(|stored| stored.columns.get(input));
        columns.flat_map(BTreeMap::keys).map(|name| name.to_lowercase()).collect()
    }
}

fn reads_pipe(job: &Job) -> bool {
    job.inputs.iter().any(|input| matches!(input, JobInput::Paths(paths) if paths.iter().any(|path| is_pipe(path))))
}

fn properties(job: &Job, prefix: &str, names: &[&str]) -> BTreeMap<String, String> {
    let is_named = |key: &str| key.strip_prefix(prefix).is_some_and(|name| names.contains(&name));
    job.properties.iter().filter(|(key, _)| is_named(key)).cloned().collect()
}

fn changed_column(
    input: impl Display,
    old: &BTreeMap<String, String>,
    new: &BTreeMap<String, String>,
) -> Option<String> {
    let name = new.keys().chain(old.keys()).find(|name| old.get(*name) != new.get(*name))?;
    Some(match (old.get(name), new.get(name)) {
        (Some(old), Some(new)) => format!("`{name}` of `{input}` has gone from {old} to {new}"),
        (None, _) => format!("`{input}` has gained the column `{name}`"),
        (_, None) => format!("`{input}` has lost the column `{name}`"),
    })
}

impl JobPreparation {
    pub(super) fn has_events(&self) -> bool {
        let is_planned = self.files.iter().flatten().flat_map(|files| &files.planned).any(|own| own.is_of_events);
        let mut topics = self.files.iter().flatten().filter_map(|files| files.topic.as_ref()?.latest.as_ref());
        is_planned
            || topics.any(|(_, is_of_events)| *is_of_events)
            || self.view.stored.as_ref().is_some_and(|stored| stored.has_events)
    }

    pub(super) fn define_view(
        &self,
        job: &Job,
        query: &dyn PlannedQuery,
        openings: &[Option<OpenedSourceTable>],
        input_bytes: &[u64],
    ) -> ViewDefinition {
        let ids = openings.iter().enumerate().filter_map(|(nth, own)| Some((nth, own.as_ref()?.id.clone())));
        let mut file_properties = self.view.stored.as_ref().map(|own| own.file_properties.clone()).unwrap_or_default();
        file_properties.extend(properties(job, "file.", &FILE_PROPERTIES));
        ViewDefinition {
            query: job.query_hash(),
            plan: format!("{:016x}", xxhash_rust::xxh3::xxh3_64(query.describe_state().as_bytes())),
            columns: (0..job.inputs.len()).map(|nth| query.column_types(nth)).collect(),
            tables: self.files.iter().map(Option::is_none).collect(),
            input_bytes: input_bytes.into(),
            table_ids: ids.collect(),
            source_properties: properties(job, "source.", &SOURCE_PROPERTIES),
            file_properties,
            has_events: self.has_events(),
            reads_pipe: reads_pipe(job),
        }
    }

    /// The sizes by which a view orders its joins. Another order would need other state, so a restored one keeps its own.
    pub(super) fn input_bytes(&self, job: &Job, openings: &[Option<OpenedSourceTable>]) -> Result<Vec<u64>> {
        if let Some(stored) = &self.view.stored {
            return Ok(stored.input_bytes.clone());
        }
        let bytes = |(files, opening): (&Option<FileInput>, &Option<OpenedSourceTable>)| match opening {
            Some(opening) => runtime::on_own_thread(|| opening.bytes()),
            None if let Some(topic) = files.as_ref().and_then(|files| files.topic.as_ref()) => {
                Ok(topic.unread().into_values().map(|range| (range.end - range.start) as u64 * RECORD_BYTES).sum())
            }
            None => Ok(files.iter().flat_map(|files| &files.planned).map(|own| own.part.file.length).sum()),
        };
        self.files.iter().zip(openings).filter(|_| job.holds_state() && job.inputs.len() > 1).map(bytes).collect()
    }

    /// Whether every file and record that the view has read is still among its inputs.
    fn has_all_files(&self) -> bool {
        let selectors = || self.files.iter().flatten().map(|files| &files.planner.selector);
        self.stream.has_only(|name| selectors().any(|selector| selector.found.contains(name)))
            && self.stream.expired_topic(self.files.iter().flatten()).is_none()
    }

    /// Whether new files have widened columns that the query reads, and it can neither go on nor be rebuilt. `own` is
    /// `None` if it cannot even be planned.
    pub(super) fn must_keep_types(&self, own: Option<&ViewDefinition>) -> bool {
        let Some(stored) = self.view.stored.as_ref().filter(|_| !self.view.keeps_types) else { return false };
        self.files.iter().flatten().any(|files| !files.planner.widened.is_empty())
            && own.is_none_or(|own| !self.has_all_files() && !own.has_types_of(stored))
    }

    /// Compares the stored state with the inputs as they are now.
    pub(super) fn view_start<'a>(
        &self,
        job: &Job,
        own: &ViewDefinition,
        sources: impl Iterator<Item = Source<'a>>,
    ) -> Result<ViewStart> {
        let (Some(stored), Some(offsets)) = (&self.view.stored, &self.offsets) else { return Ok(ViewStart::Restore) };
        let mut of_files = self.files.iter().flatten().map(|files| &files.planner.selector.reason_to_rebuild);
        let mut columns = stored.columns.iter().zip(&own.columns).enumerate();
        let changed = columns.find_map(|(nth, (old, new))| changed_column(job.reader(nth).0, old, new));
        Ok(ViewStart::Rebuild(match () {
            () if stored.tables != own.tables => "an input has changed between files and a table".into(),
            () if let Some(reason) = of_files.find_map(Option::clone) => reason,
            // Without the earlier files, new types and flags apply only to the new ones, as they do in a load.
            () if let Some(reason) = changed.filter(|_| !own.has_types_of(stored) || self.has_all_files()) => reason,
            () if stored.file_properties != own.file_properties && self.has_all_files() => {
                "the flags for reading files have changed".into()
            }
            () if stored.plan != own.plan => "the types that the query computes with have changed".into(),
            () if stored.has_events != own.has_events => {
                "a new file holds change events, and the earlier ones did not".into()
            }
            () if stored.source_properties != own.source_properties => {
                "the options of the Delta inputs have changed".into()
            }
            () => return stored.follow_tables(offsets, sources),
        }))
    }
}

impl ViewDefinition {
    /// Whether the state has the same types as the `stored` one. A column that has become text would compare otherwise,
    /// and the counts of events depend on every column's type.
    fn has_types_of(&self, stored: &Self) -> bool {
        let gains_text = |(old, new): (&BTreeMap<String, String>, &BTreeMap<String, String>)| {
            new.iter().any(|(name, own)| own == "string" && old.get(name) != Some(own))
        };
        self.plan == stored.plan
            && (!self.has_events || self.columns == stored.columns)
            && !stored.columns.iter().zip(&self.columns).any(gains_text)
    }

    /// Looks for Delta inputs that cannot be followed from their stored versions.
    fn follow_tables<'a>(
        &self,
        offsets: &BTreeMap<String, String>,
        sources: impl Iterator<Item = Source<'a>>,
    ) -> Result<ViewStart> {
        let mut start = ViewStart::Restore;
        for (nth, source) in sources.enumerate() {
            let (Some(from), Some(opening)) = source else { continue };
            let is_same = self.table_ids.get(&nth).is_none_or(|id| *id == opening.id) && !from.reload;
            let position = Position::find(offsets, &opening.id, from).ok();
            let position = position.filter(|own| is_same && own.check_selection(from).is_ok()).unwrap_or_default();
            let flaw = runtime::on_own_thread(|| match (position.version, position.check_history(opening)) {
                (_, Err(error)) if error.kind() != ErrorKind::Conflict => Err(error),
                (None, _) | (_, Err(_)) => Ok(Some("is not the table that the result was computed from".into())),
                (Some(version), _) if opening.can_resume(version, from.is_state)? => Ok(None),
                (Some(version), _) => Ok(Some(format!("can no longer be read from version {version} on"))),
            });
            let flaw: Option<String> = flaw.map_err(|error| error.at(&from.location))?;
            match flaw.map(|flaw| format!("{} {flaw}", from.location)) {
                Some(reason) if from.is_state && !from.reload => start = ViewStart::RereadTables(reason),
                Some(reason) => return Ok(ViewStart::Rebuild(reason)),
                None => {}
            }
        }
        Ok(start)
    }
}
