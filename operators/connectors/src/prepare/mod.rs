//! Prepares a job on worker 0: reads the table's state and plans the inputs, before any worker builds the dataflow.

mod checks;
mod file_input;
mod readiness;
mod setup;
mod view;
mod widening;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use arrow::datatypes::{DataType, Fields};
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::{DEFAULT_APP_ID, WriteMode};
use differential_deltalake_core::row::evolution::Evolution;
use differential_deltalake_core::row::schema;
use differential_deltalake_core::row::table_spec::TableSpec;
use differential_deltalake_dataflow::metrics::backlog::InputMeter;
use differential_deltalake_dataflow::metrics::meter::Meter;
use differential_deltalake_delta::maintenance::inline_vectors;
use differential_deltalake_delta::runtime;
use differential_deltalake_delta::store::Store;
use differential_deltalake_delta::stream::peek::{self, StreamPreview, TableUsage};
use differential_deltalake_delta::stream::progress::{as_note, removal_offset};
use differential_deltalake_formats::{Conventions, EventOptions};

use crate::files::file_log::FileLog;
use crate::files::listing::is_table;
use crate::files::plan::FilePlanner;
use crate::files::rejects::Rejects;
use crate::files::selection::FileSelector;
use crate::files::watcher::FileWatcher;
use crate::job::{Job, JobInput, Observer};
use crate::kafka::input::TopicInput;
use crate::settings::Settings;
use crate::stored_inputs::{StoredInputs, conventions_source};

pub use checks::check_events;
pub use file_input::FileInput;
pub use readiness::Readiness;
pub use setup::{JobPlan, JobSetup};
pub use view::VIEW_SOURCE;
use view::ViewPreparation;

/// What worker 0 knows about a job's table and inputs.
pub struct JobPreparation {
    pub settings: Settings,
    /// `None` if there was no table.
    peek: Option<StreamPreview>,
    table: Option<Fields>,
    evolution: Evolution,
    /// The stored offsets that the plan is based on, if the job skips loaded input.
    pub offsets: Option<BTreeMap<String, String>>,
    stream: StoredInputs,
    view: ViewPreparation,
    /// Whether a full refresh is known to include all the files of the previous one.
    has_earlier_files: bool,
    is_blank: bool,
    may_be_unregistered: bool,
    /// The table's columns that are to be widened before the run, by lower-case name.
    wider: BTreeMap<String, DataType>,
    /// One for each input. `None` for a Delta table.
    pub files: Vec<Option<FileInput>>,
    /// If the table is its own input, the version that is read.
    pub rewrites: Option<u64>,
    follow: bool,
    /// That of the job's run.
    pub meter: Option<Arc<Meter>>,
    /// Whether the job is only planned, so that it counts as ready even with nothing new.
    pub is_explained: bool,
}

impl JobPreparation {
    pub fn new(job: &Job, follow: bool, meter: Option<Arc<Meter>>) -> Result<Self> {
        Self::with_view(job, (follow, meter), |settings| ViewPreparation::read(job, settings))
    }

    /// `read` looks at the table, and decides how a view starts.
    fn with_view(
        job: &Job,
        (follow, meter): (bool, Option<Arc<Meter>>),
        read: impl FnOnce(&Settings) -> Result<(ViewPreparation, Option<StreamPreview>)>,
    ) -> Result<Self> {
        let settings = job.settings(false)?;
        let of_files = |input: &JobInput| -> Result<Option<Vec<PathBuf>>> {
            Ok(match input {
                _ if input.topic()?.is_some() => Some(Vec::new()),
                JobInput::Paths(paths) if paths.len() > 1 || !is_table(&paths[0], &settings)? => Some(paths.clone()),
                _ => None,
            })
        };
        let paths = job.inputs.iter().map(of_files).collect::<Result<Vec<_>>>()?;
        job.check_properties(paths.contains(&None), paths.iter().any(Option::is_some))?;
        let settings = job.settings(paths.contains(&None))?;
        settings.sink.validate()?;
        let (view, mut peek) = read(&settings)?;
        let settings = view.setup.apply(job, settings);
        let (sink, mode) = (&settings.sink, settings.sink.write_mode);
        let (table_spec, stream) = peek.as_mut().map(|peek| (peek.table_spec.clone(), peek.stream.take())).unzip();
        let (stream, past) = (stream.flatten(), peek.as_ref().map(|peek| peek.past));
        let offsets = match stream.as_ref().filter(|_| settings.resumes()) {
            // The sink refuses these cases with its own message.
            Some((stored, _)) if !stored.is_of(sink) || (mode.mirrors() && sink.on_restart.is_none()) => None,
            stream => settings.resumes().then(|| stream.map(|(_, offsets)| offsets.clone()).unwrap_or_default()),
        };
        let stream = StoredInputs(stream.filter(|(stored, _)| stored.is_of(sink)).map(|(_, offsets)| offsets));
        if past == Some(TableUsage::Cloned) && mode == WriteMode::Append && sink.app_id == DEFAULT_APP_ID {
            bail!(
                Options,
                "{} is a clone, which does not know what was loaded into the original, so rows could be added twice; give \
                 only new input, with an `app_id` of its own",
                sink.location
            );
        }
        // A load that failed, or had no rows, does not fix the table's types.
        let is_blank =
            past == Some(TableUsage::Claimed) || (past == Some(TableUsage::Blank) && stream.has_read_no_row()?);
        let table_spec = table_spec.filter(|_| !sink.overwrite_schema && !is_blank);
        let is_inferred = table_spec.is_none() || job.query.is_some() || peek.as_ref().is_some_and(|peek| peek.is_ours);
        let table = table_spec.as_ref().map(TableSpec::columns).transpose()?;
        let table: Option<Fields> = table
            .map(|table| table.fields().iter().filter(|field| !settings.is_added(field.name())).cloned().collect());
        let table_spec = table_spec.unwrap_or_else(|| {
            // A table keeps its constraints when its columns are replaced.
            let (new, old) = (TableSpec::of_new_table(sink), peek.as_ref().map(|peek| &peek.table_spec.constraints));
            TableSpec { constraints: old.unwrap_or(&new.constraints).clone(), ..new }
        });
        let evolution = Evolution::new(sink, &table_spec);
        let files = paths.into_iter().enumerate().map(|(nth, paths)| {
            let (Some(paths), reader) = (paths, job.reader(nth)) else { return Ok(None) };
            let own = stream.conventions(&reader, &settings)?.filter(|_| !is_blank);
            let stored = own.as_ref().map(as_note).filter(|_| !settings.is_full_refresh());
            let (mut conventions, mut settings) =
                (Conventions { query: reader.1.clone(), ..own.unwrap_or_default() }, settings.clone());
            conventions.merge_options(&mut settings.files);
            let (mut evolution, mut expected) = (evolution.clone(), table.clone());
            if job.query.is_some() {
                evolution = Evolution::default().among_inputs();
                evolution.fills = sink.merge_schema;
                expected =
                    conventions.columns.as_deref().map(schema::from_json).transpose()?.map(|columns| columns.fields);
            }
            let passed = table.iter().flatten().filter(|_| job.query.is_some());
            let hints = passed.filter_map(|field| Some(field.as_ref().clone().with_name(job.source_of(field.name())?)));
            let declared = settings.files.schema.clone().into_iter().flat_map(|own| own.fields.to_vec());
            let declared = declared.map(Arc::unwrap_or_clone);
            let file_log = offsets.as_ref().map(FileLog::new).unwrap_or_default();
            let url = job.inputs[nth].topic()?;
            let input_meter = InputMeter::new(meter.iter().cloned().collect(), job.inputs[nth].shown());
            let rejects = Rejects::new(settings.files.rejects.clone(), meter.clone());
            let mut planner = FilePlanner {
                selector: FileSelector::new(paths, settings.clone(), reader, file_log, rejects, follow),
                events: EventOptions { is_of_messages: url.is_some(), ..settings.events(job) },
                settings,
                conventions,
                keys: sink.merge_keys.iter().flat_map(|key| job.texts_in(key)).collect(),
                query: job.query.clone(),
                is_inferred,
                evolution,
                table_spec: job.query.is_none().then(|| table_spec.clone()),
                expected,
                hints: declared.chain(hints).collect(),
                kept_types: view.kept_types(nth),
                schema: None,
                widened: BTreeMap::new(),
                noted: 0,
            };
            let parts: Vec<_> = planner.record_columns().map(|(_, name)| name.clone()).collect();
            for names in [&mut planner.events.keys, &mut planner.events.sequence] {
                names.retain(|name| !parts.iter().any(|own| schema::same_name(own, name)));
            }
            planner.selector.forgotten_before = planner.conventions.forgotten_before;
            let topic =
                url.map(|url| TopicInput::new(url, job, &planner, offsets.as_ref(), input_meter.clone(), follow));
            let (topic, planned) = (topic.transpose()?, Vec::new());
            Ok(Some(FileInput { planner, planned, topic, meter: input_meter, is_measured: false, stored }))
        });
        let (files, (has_earlier_files, wider, rewrites)) = (files.collect::<Result<_>>()?, Default::default());
        Ok(Self {
            may_be_unregistered: sink.location.in_catalog().is_some(),
            files,
            settings,
            peek,
            table,
            evolution,
            offsets,
            stream,
            view,
            has_earlier_files,
            is_blank,
            wider,
            rewrites,
            follow,
            meter,
            is_explained: false,
        })
    }

    fn start_over(
        &mut self,
        job: &Job,
        read: impl FnOnce(&Settings) -> Result<(ViewPreparation, Option<StreamPreview>)>,
    ) -> Result<()> {
        *self =
            Self { is_explained: self.is_explained, ..Self::with_view(job, (self.follow, self.meter.clone()), read)? };
        Ok(())
    }

    /// Lists the file inputs, and plans the new files.
    pub fn poll(&mut self, job: &Job, observer: &dyn Observer) -> Result<()> {
        self.files.iter_mut().flatten().try_for_each(|input| input.poll(observer))?;
        let mut names = std::collections::HashMap::new();
        for (at, files) in self.files.iter().enumerate().filter(|_| self.settings.resumes() && !job.holds_state()) {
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

    /// Plans again if another load committed between the plan and the claim. `offsets` are those that the claim found.
    pub fn replan(&mut self, offsets: &BTreeMap<String, String>, observer: &dyn Observer) -> Result<()> {
        let Some(before) = self.offsets.as_ref().filter(|before| *before != offsets) else { return Ok(()) };
        if before.iter().any(|(source, own)| !offsets.contains_key(source) && *own != removal_offset()) {
            bail!(Conflict, "the table was restored while this load was starting; run it again");
        } else if before.get(VIEW_SOURCE) != offsets.get(VIEW_SOURCE) {
            bail!(Conflict, "another run rebuilt the table while this one was starting; run it again");
        }
        let stream = StoredInputs(Some(offsets.clone()));
        for input in self.files.iter_mut().flatten() {
            let FileInput { planner, planned, stored, topic, .. } = input;
            if let Some(topic) = topic {
                topic.check_claimed(offsets)?;
                continue;
            }
            let source = conventions_source(&planner.selector.reader.0);
            let own = stream.conventions(&planner.selector.reader, &self.settings)?;
            if let Some(own) = own.filter(|_| offsets.get(&source) != before.get(&source)) {
                (*stored, planner.conventions) = (Some(as_note(&own)), own);
            }
            planner.selector.file_log = FileLog::new(offsets);
            planner.selector.forgotten_before = planner.conventions.forgotten_before;
            planner.selector.watcher = self.follow.then(FileWatcher::default);
            planned.retain(|planned| planned.record.is_none());
            input.poll(observer)?;
        }
        Ok(())
    }

    /// The table's id, if there was a table, and the generation that its stream had.
    pub fn stream_claim(&self) -> (Option<&str>, i64) {
        self.peek.as_ref().map_or((None, 0), |peek| (Some(&peek.table_id), peek.generation))
    }

    /// The offset that defines a view's state, if the table does not have it yet.
    pub fn new_view_offset(&self) -> Option<String> {
        self.view.own.as_ref().filter(|own| self.view.stored.as_ref() != Some(own)).map(as_note)
    }

    /// Does the sink's upkeep for a job that has nothing to write, and so has no sink. It registers the table,
    /// replaces inline deletion vectors, and stops a mirror once another program changes its rows.
    pub fn check_standing_by(&mut self) -> Result<()> {
        let (Some(peek), options) = (&mut self.peek, &self.settings.sink) else { return Ok(()) };
        if std::mem::take(&mut self.may_be_unregistered) {
            peek::register(&options.location)?;
        }
        if std::mem::take(&mut peek.may_have_inline_vectors) {
            runtime::on_own_thread(|| inline_vectors::replace(&Store::open(&options.location)?, options))?;
        }
        peek.check_mirror(options)
    }

    /// Whether a file that was there from the start has yet to settle.
    pub fn is_settling(&self) -> bool {
        self.files.iter().flatten().any(|files| files.planner.selector.is_settling())
    }
}
