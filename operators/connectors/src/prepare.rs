//! What worker 0 finds out about a job before any worker builds it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::datatypes::{DataType, Fields, Schema, SchemaRef};
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::{DEFAULT_APP_ID, WriteMode};
use differential_deltalake_core::row::evolution::Evolution;
use differential_deltalake_core::row::layout::{DIFF_COLUMN, EPOCH_COLUMN, find_all};
use differential_deltalake_core::row::schema::{self, ByName, same_name};
use differential_deltalake_core::row::table_spec::TableSpec;
use differential_deltalake_dataflow::source::position::Position;
use differential_deltalake_delta::maintenance::{inline_vectors, widen};
use differential_deltalake_delta::runtime;
use differential_deltalake_delta::source::follower::Opening;
use differential_deltalake_delta::source::options::SourceConfig;
use differential_deltalake_delta::store::Store;
use differential_deltalake_delta::stream::peek::{self, Past, Peek};
use differential_deltalake_formats::Conventions;
use serde::{Deserialize, Serialize};

use crate::files::file_log::{FileLog, as_note};
use crate::files::listing::is_table;
use crate::files::plan::{FilePlanner, PlannedFile, widened};
use crate::files::selection::Selector;
use crate::files::watcher::FileWatcher;
use crate::job::{Job, JobInput, Observer, PlannedQuery, Settings, changed_query};
use crate::stream::{Stream, conventions_source};

/// What every worker needs to build a job's dataflow. Schemas are JSON.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    /// Whether each input is a Delta table, and its columns.
    inputs: Vec<(bool, String)>,
    /// The columns of the table that a query's results must suit.
    table: Option<String>,
    table_id: Option<String>,
    /// Whether the table has never held a row, and is to be laid out anew.
    is_blank: bool,
    /// Those that a new copy takes from its source.
    partition_columns: Option<Vec<String>>,
}

/// A job as every worker builds it.
pub struct Built {
    pub settings: Settings,
    pub schema: SchemaRef,
    pub view: Option<Box<dyn PlannedQuery>>,
    /// `None` for files.
    pub sources: Vec<Option<SourceConfig>>,
}

/// An input's options, if it is a Delta table.
fn source(jobs: &[Job], input: &JobInput, settings: &Settings, follow: bool) -> Result<SourceConfig> {
    let location = match input {
        JobInput::Paths(paths) => settings.location(&paths[0].to_string_lossy()),
        JobInput::Job(earlier) => jobs[*earlier].settings(false)?.sink.location,
    };
    Ok(settings.source(location, follow))
}

impl Setup {
    pub fn build(&self, jobs: &[Job], nth: usize, follow: bool) -> Result<Built> {
        let job = &jobs[nth];
        let mut settings = job.settings(self.inputs.iter().any(|(is_table, _)| *is_table))?;
        settings.sink.partition_columns = settings.sink.partition_columns.or(self.partition_columns.clone());
        settings.sink.table_id.clone_from(&self.table_id);
        settings.sink.replaces_blank = self.is_blank;
        if self.is_blank && settings.sink.write_mode.deletes() {
            settings.sink.deletion_vectors.get_or_insert(true);
        }
        let inputs =
            self.inputs.iter().map(|(_, json)| schema::from_json(json).map(Arc::new)).collect::<Result<Vec<_>>>()?;
        let table = self.table.as_deref().map(schema::from_json).transpose()?.map(|table| table.fields);
        let view = job.query.clone().map(|query| query.plan(inputs.clone(), table)).transpose()?;
        let mut paths = std::collections::HashSet::new();
        let source = |(at, input): (usize, &JobInput)| {
            let options = self.inputs[at].0.then(|| source(jobs, input, &settings, follow)).transpose()?;
            let columns = view.as_ref().and_then(|view| view.columns(at));
            Ok(options.map(|options| {
                // Two names may be of one table.
                let name =
                    if paths.insert(Position::path(&options)) { options.name.clone() } else { Some(at.to_string()) };
                SourceConfig { name, columns: columns.or(options.columns.clone()), ..options }
            }))
        };
        let sources = job.inputs.iter().enumerate().map(source).collect::<Result<_>>()?;
        Ok(Built {
            schema: view.as_ref().map_or_else(|| inputs[0].clone(), |view| view.schema()),
            settings,
            view,
            sources,
        })
    }
}

/// An input of files, and those that are planned and not yet fed.
pub struct FileInput {
    pub planner: FilePlanner,
    pub planned: Vec<PlannedFile>,
    /// Its conventions, as the table has them.
    stored: Option<String>,
}

impl FileInput {
    /// The offsets that are to be stored with the next rows.
    pub fn take_notes(&mut self) -> BTreeMap<String, String> {
        let FilePlanner { selector, conventions, .. } = &mut self.planner;
        let (mut notes, now) = (std::mem::take(&mut selector.file_log.notes), as_note(conventions));
        if self.stored.replace(now.clone()).as_ref() != Some(&now) {
            notes.insert(conventions_source(&selector.reader.0), now);
        }
        notes
    }
}

/// Worker 0's knowledge of a job.
pub struct Preparation {
    pub settings: Settings,
    /// `None` if there was no table.
    peek: Option<Peek>,
    table: Option<Fields>,
    evolution: Evolution,
    /// The offsets that it rests on, if it skips what is loaded.
    pub offsets: Option<BTreeMap<String, String>>,
    stream: Stream,
    /// Whether a whole view is known to have the files that the last one was made of.
    has_earlier_files: bool,
    is_blank: bool,
    /// The table's columns that are to be widened before the run, by their names in lower case.
    wider: BTreeMap<String, DataType>,
    /// `None` for a Delta table.
    pub files: Vec<Option<FileInput>>,
    /// If the table is its own input, the version that is read.
    pub rewrites: Option<u64>,
    follow: bool,
}

#[must_use]
pub enum Readiness {
    Ready(Setup),
    /// The table holds all the input, or an input has no file yet.
    NothingNew,
}

impl Preparation {
    pub fn new(job: &Job, follow: bool) -> Result<Self> {
        let settings = job.settings(false)?;
        let of_files = |input: &JobInput| -> Result<Option<Vec<PathBuf>>> {
            Ok(match input {
                JobInput::Paths(paths) if paths.len() > 1 || !is_table(&paths[0], &settings)? => Some(paths.clone()),
                _ => None,
            })
        };
        let paths = job.inputs.iter().map(of_files).collect::<Result<Vec<_>>>()?;
        job.check_properties(paths.contains(&None), paths.iter().any(Option::is_some))?;
        let settings = job.settings(paths.contains(&None))?;
        let (sink, mode) = (&settings.sink, settings.sink.write_mode);
        sink.validate()?;
        let mut peek = Peek::read(sink)?;
        let (table_spec, stream) = peek.as_mut().map(|peek| (peek.table_spec.clone(), peek.stream.take())).unzip();
        let (stream, past) = (stream.flatten(), peek.as_ref().map(|peek| peek.past));
        let offsets = match stream.as_ref().filter(|_| settings.resumes()) {
            // The sink refuses these, and says why.
            Some((stored, _)) if !stored.is_of(sink) || (mode.mirrors() && sink.on_restart.is_none()) => None,
            stream => settings.resumes().then(|| stream.map(|(_, offsets)| offsets.clone()).unwrap_or_default()),
        };
        let stream = Stream(stream.filter(|(stored, _)| stored.is_of(sink)).map(|(_, offsets)| offsets));
        if past == Some(Past::Cloned) && mode == WriteMode::Append && sink.app_id == DEFAULT_APP_ID {
            bail!(
                Options,
                "{} is a clone, which does not know what was loaded into the original, so rows could be added twice; give \
                 only new input, with an `app_id` of its own",
                sink.location
            );
        }
        // A load that failed, or had no rows, has told nothing of the types.
        let is_blank = past == Some(Past::Claimed) || (past == Some(Past::Blank) && stream.has_read_no_row()?);
        let table_spec = table_spec.filter(|_| !sink.overwrite_schema && !is_blank);
        let is_inferred = table_spec.is_none() || job.query.is_some() || peek.as_ref().is_some_and(|peek| peek.is_ours);
        let is_own = |name: &str| mode != WriteMode::Changelog || ![EPOCH_COLUMN, DIFF_COLUMN].contains(&name);
        let table = table_spec.as_ref().map(TableSpec::columns).transpose()?;
        let table: Option<Fields> =
            table.map(|table| table.fields().iter().filter(|field| is_own(field.name())).cloned().collect());
        let evolution = Evolution::new(sink, table_spec.as_ref().unwrap_or(&TableSpec::of_new_table(sink)));
        let files = paths.into_iter().enumerate().map(|(nth, paths)| {
            let (Some(paths), reader) = (paths, job.reader(nth)) else { return Ok(None) };
            let own = stream.conventions(&reader, &settings)?.filter(|_| !is_blank);
            let stored = own.as_ref().map(as_note).filter(|_| !settings.is_whole_view());
            let (mut conventions, mut settings) =
                (Conventions { query: reader.1.clone(), ..own.unwrap_or_default() }, settings.clone());
            conventions.exchange(&mut settings.files);
            let (mut evolution, mut agreed) = (evolution.clone(), table.clone());
            if job.query.is_some() {
                evolution = Evolution::default().among_inputs();
                evolution.fills = sink.merge_schema;
                agreed =
                    conventions.columns.as_deref().map(schema::from_json).transpose()?.map(|columns| columns.fields);
            }
            let passed = table.iter().flatten().filter(|_| job.query.is_some());
            let hints = passed.filter_map(|field| Some(field.as_ref().clone().with_name(job.source_of(field.name())?)));
            let file_log = offsets.as_ref().map(FileLog::new).unwrap_or_default();
            let planner = FilePlanner {
                selector: Selector::new(paths, settings.clone(), reader, file_log, follow),
                events: settings.events(job),
                settings,
                conventions,
                keys: sink.merge_keys.iter().flat_map(|key| job.texts_in(key)).collect(),
                is_direct: job.query.is_none(),
                is_inferred,
                evolution,
                agreed,
                hints: hints.collect(),
                schema: None,
                widened: BTreeMap::new(),
                noted: 0,
            };
            Ok(Some(FileInput { planner, planned: Vec::new(), stored }))
        });
        let (files, (has_earlier_files, wider, rewrites)) = (files.collect::<Result<_>>()?, Default::default());
        Ok(Self {
            files,
            settings,
            peek,
            table,
            evolution,
            offsets,
            stream,
            has_earlier_files,
            is_blank,
            wider,
            rewrites,
            follow,
        })
    }

    /// Plans the files that have come.
    pub fn look(&mut self, job: &Job, observer: &dyn Observer) -> Result<()> {
        for FileInput { planner, planned, .. } in self.files.iter_mut().flatten() {
            let new = planner.look(observer)?;
            new.iter()
                .filter(|planned| planned.is_of_events)
                .try_for_each(|planned| check_events(job, planner, planned))?;
            planned.extend(new);
        }
        let mut names = std::collections::HashMap::new();
        for (at, files) in self.files.iter().enumerate().filter(|_| self.settings.resumes()) {
            let planned = files.iter().flat_map(|files| &files.planned).filter_map(|planned| planned.part.file.name());
            if let Some(name) = planned.into_iter().find(|name| *names.entry(*name).or_insert(at) != at) {
                bail!(
                    Options,
                    "{name} is in two inputs, and a table records each file once; use one input twice instead"
                );
            }
        }
        Ok(())
    }

    /// Leaves out what another load has committed between the plan and the claim, which found `offsets`.
    pub fn replan(&mut self, offsets: &BTreeMap<String, String>, observer: &dyn Observer) -> Result<()> {
        let Some(before) = self.offsets.as_ref().filter(|before| *before != offsets) else { return Ok(()) };
        if before.keys().any(|source| !offsets.contains_key(source)) {
            bail!(Conflict, "the table was restored while this load was starting; run it again");
        }
        let stream = Stream(Some(offsets.clone()));
        for FileInput { planner, planned, stored } in self.files.iter_mut().flatten() {
            let source = conventions_source(&planner.selector.reader.0);
            let own = stream.conventions(&planner.selector.reader, &self.settings)?;
            if let Some(own) = own.filter(|_| offsets.get(&source) != before.get(&source)) {
                (*stored, planner.conventions) = (Some(as_note(&own)), own);
            }
            planner.selector.file_log = FileLog::new(offsets);
            planner.selector.watcher = self.follow.then(FileWatcher::default);
            planned.retain(|planned| planned.record.is_none());
            planned.extend(planner.look(observer)?);
        }
        Ok(())
    }

    /// Rewrites the table, if columns are to be widened.
    pub fn widen(&mut self, observer: &dyn Observer) -> Result<()> {
        let wider = std::mem::take(&mut self.wider);
        for (name, data_type) in &wider {
            observer.note(&format!(
                "widening `{name}` to {}, which writes the table's files again",
                schema::type_name(data_type)
            ));
        }
        if wider.is_empty() { Ok(()) } else { widen::widen(&self.settings.sink, &wider) }
    }

    /// Finds the table's columns that must be wider, now that the inputs' are known.
    fn plan_widening(&mut self, jobs: &[Job], nth: usize, setup: &Setup) -> Result<()> {
        let of_inputs: BTreeMap<_, _> =
            self.files.iter().flatten().flat_map(|files| files.planner.widened.clone()).collect();
        let (Some(table), named) = (&self.table, &self.settings.files.widen) else { return Ok(()) };
        if jobs[nth].query.is_none() {
            self.wider.extend(of_inputs);
        } else if !named.is_empty() || !of_inputs.is_empty() {
            let results = Setup { table: None, ..setup.clone() }.build(jobs, nth, self.follow)?.schema;
            for (result, old) in
                results.fields().iter().filter_map(|own| Some((own, &table[schema::position(table, own.name())?])))
            {
                let (new, is_named) = (result.data_type(), named.iter().any(|name| same_name(name, result.name())));
                let is_passed =
                    jobs[nth].source_of(result.name()).is_some_and(|name| of_inputs.contains_key(&name.to_lowercase()));
                let gains_decimals =
                    !of_inputs.is_empty() && old.data_type().is_integer() && new.is_numeric() && !new.is_integer();
                if new != old.data_type() && !new.is_null() && (is_named || is_passed || gains_decimals) {
                    self.wider.insert(result.name().to_lowercase(), new.clone());
                }
            }
        }
        self.wider.retain(|name, _| schema::position(table, name).is_some());
        self.table = Some(widened(table, &self.wider));
        Ok(())
    }

    /// For a job that has nothing to write, and so no sink. It replaces inline deletion vectors as a sink would, and
    /// stops a mirror once another program changes its rows.
    pub fn check_standing_by(&mut self) -> Result<()> {
        let (Some(peek), options) = (&mut self.peek, &self.settings.sink) else { return Ok(()) };
        if std::mem::take(&mut peek.may_have_inline_vectors) {
            runtime::apart(|| inline_vectors::replace(&Store::open(&options.location)?, options))?;
        }
        peek.check_mirror(options)
    }

    /// Whether a file that was there from the start has yet to settle.
    pub fn is_settling(&self) -> bool {
        self.files.iter().flatten().any(|files| files.planner.selector.is_settling())
    }

    /// `upcoming` has the columns of the earlier jobs' tables that may not exist yet.
    pub fn readiness(
        &mut self,
        jobs: &[Job],
        nth: usize,
        upcoming: &[Option<SchemaRef>],
        observer: &dyn Observer,
    ) -> Result<Readiness> {
        let (job, is_whole) = (&jobs[nth], self.settings.is_whole_view());
        let has_new = self.files.iter().flatten().any(|files| !files.planned.is_empty());
        // A view of some of the files would take the others' rows out of the table.
        if is_whole && !self.has_earlier_files && !self.is_settling() {
            let (mut files, is_guarded): (Vec<_>, _) =
                (self.files.iter_mut().flatten().collect(), self.settings.sink.reconcile_is_implied);
            self.has_earlier_files = self.stream.has_earlier_files(&mut files, is_guarded, self.follow)?;
        }
        if (is_whole && !self.has_earlier_files) || (!is_whole && !has_new && self.files.iter().all(Option::is_some)) {
            return Ok(Readiness::NothingNew);
        }
        let table_id = self.peek.as_ref().map(|peek| peek.table_id.clone());
        let mut setup =
            Setup { inputs: Vec::new(), table: None, table_id, is_blank: self.is_blank, partition_columns: None };
        let mut openings = Vec::new();
        for (input, files) in job.inputs.iter().zip(&mut self.files) {
            let (columns, opening) = match (files, input) {
                (Some(FileInput { planner, .. }), _) => {
                    match planner.recall(observer).map(|()| planner.schema.clone())? {
                        Some(columns) => (columns, None),
                        None if self.follow => return Ok(Readiness::NothingNew),
                        None if is_whole && job.query.is_none() => {
                            bail!(
                                Data,
                                "the inputs hold no file, so the table would be emptied; to do that, load a file with no rows"
                            )
                        }
                        None => {
                            bail!(
                                Data,
                                "{} holds no file that tells its columns; give it one",
                                planner.selector.paths[0].display()
                            )
                        }
                    }
                }
                (_, JobInput::Job(earlier)) if let Some(Some(columns)) = upcoming.get(*earlier) => {
                    (Schema::clone(columns), None)
                }
                _ => {
                    let from = source(jobs, input, &self.settings, self.follow)?;
                    let sink = &self.settings.sink;
                    let is_own = Position::path(&from) == Position::path(&SourceConfig::new(sink.location.clone()));
                    if is_own && !(sink.overwrite_schema && job.query.is_none() && !self.follow) {
                        bail!(Options, "{} is both the input and the table; load it into another", from.location);
                    }
                    let opening = runtime::apart(|| Opening::new(&Store::open(&from.location)?, &from));
                    // An earlier job has no table until it has a file.
                    if matches!(input, JobInput::Job(earlier) if peek::exists(&jobs[*earlier].settings(false)?.sink.location) == Ok(false))
                    {
                        return Ok(Readiness::NothingNew);
                    }
                    let opening = opening.map_err(|error| error.at(&from.location))?;
                    self.rewrites = opening.last.filter(|_| is_own);
                    (opening.schema(), Some(opening))
                }
            };
            let partitions = opening.as_ref().map_or(&[][..], Opening::partition_columns);
            let is_kept = |name: &String| schema::position(columns.fields(), name).is_some();
            if job.query.is_none()
                && self.table.is_none()
                && partitions.iter().all(is_kept)
                && (1..columns.fields().len()).contains(&partitions.len())
            {
                setup.partition_columns = Some(partitions.to_vec());
            }
            setup.inputs.push((false, schema::to_json(&columns)?));
            openings.push(opening);
        }
        setup.inputs.iter_mut().zip(&self.files).for_each(|(input, files)| input.0 = files.is_none());
        self.plan_widening(jobs, nth, &setup)?;
        setup.table = self.table.clone().map(|table| schema::to_json(&Schema::new(table))).transpose()?;
        let mut is_behind = has_new || self.offsets.is_none();
        let sources = setup.build(jobs, nth, self.follow)?.sources;
        if self.settings.sink.reconcile_is_implied {
            self.stream.check_owner(job, sources.iter().zip(&openings))?;
        }
        for (from, opening) in sources.iter().zip(openings) {
            is_behind |= match (from, opening) {
                (Some(from), Some(opening)) => {
                    self.is_behind(from, &opening).map_err(|error| error.at(&from.location))?
                }
                (from, _) => from.is_some(),
            };
        }
        Ok(if is_behind { Readiness::Ready(setup) } else { Readiness::NothingNew })
    }

    /// Refuses what the sink would, so that no earlier job has written by then. Gives the rows' schema.
    pub fn check(&self, Built { settings: Settings { sink, .. }, schema, view, .. }: Built) -> Result<SchemaRef> {
        let named = [
            ("merge_keys", &sink.merge_keys[..]),
            ("sequence_column", sink.sequence_column.as_slice()),
            ("partition_columns", sink.partition_columns.as_deref().unwrap_or_default()),
        ];
        if let Some(table) = self.table.as_ref().filter(|_| view.is_some() && sink.schema.is_none()) {
            self.evolution.fit(table, schema.fields())?;
        }
        let own = ByName::new(schema.fields());
        let others = self.table.iter().flatten().filter(|field| own.position(field.name()).is_none());
        let columns: Fields = schema.fields().iter().chain(others).cloned().collect();
        for (property, names) in named.iter().filter(|_| sink.write_mode != WriteMode::Changelog) {
            find_all(&columns, property, names)?;
        }
        Ok(schema)
    }

    /// Whether the table lacks anything of a source. It refuses to resume a mirror that is of something else.
    fn is_behind(&self, from: &SourceConfig, opening: &Opening) -> Result<bool> {
        let Some(offsets) = &self.offsets else { return Ok(true) };
        let held = Position::find(offsets, &opening.id, from)?;
        if !self.settings.sink.write_mode.mirrors() && !from.reload && held.check_selection(from).is_err() {
            return Err(changed_query("this input", &self.settings.sink));
        } else if self.settings.sink.write_mode.mirrors() {
            held.check_selection(from)?;
            if from.reload {
                bail!(
                    Options,
                    "`source.reload` would add every row to the mirror again; use `on_restart = reconcile` instead"
                );
            } else if held.version.is_none()
                && !held.begun
                && !offsets.is_empty()
                && self.files.iter().all(Option::is_none)
            {
                bail!(
                    Options,
                    "{} is a mirror of other inputs; check the paths, or replace its rows with `on_restart = reconcile`",
                    self.settings.sink.location
                );
            }
        }
        Ok(from.reload || opening.last.is_none() || held.version != opening.last)
    }
}

/// Refuses change events that the job would get wrong.
fn check_events(job: &Job, planner: &FilePlanner, planned: &PlannedFile) -> Result<()> {
    let (shown, sink) = (&planned.part.file.shown, &planner.settings.sink);
    const FIRST: &str = "load the events into a table with `merge_keys`, and use that as the input";
    if sink.write_mode == WriteMode::Append {
        bail!(
            Options,
            "{shown} holds Debezium change events, and `append` cannot apply them; name the key with `merge_keys`"
        );
    } else if planner.settings.files.diff_column.is_some() {
        bail!(Options, "{shown} holds Debezium change events, which have their own diffs; leave `--diff-column` out");
    } else if job.query.as_ref().is_some_and(|query| query.drops_rows() && !query.holds_state()) {
        bail!(Options, "{shown} holds Debezium change events, whose deletes may lack what WHERE tests; {FIRST}");
    } else if planned.has_truncate && job.query.is_some() {
        bail!(Data, "{shown} has a truncate event, which only a plain `upsert` can apply; {FIRST}");
    } else if let Some(column) =
        planned.unchanged.first().filter(|_| job.query.is_some() || planner.events.keys.is_empty())
    {
        bail!(
            Data,
            "{shown} has events that leave `{column}` out as unchanged, which only a plain `upsert` can fill in; {FIRST}"
        );
    }
    Ok(())
}
