//! Decides whether a job has new input, and if so builds its setup.

use arrow::datatypes::{Schema, SchemaRef};
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::Restart;
use differential_deltalake_core::row::schema;
use differential_deltalake_dataflow::source::position::Position;
use differential_deltalake_delta::runtime;
use differential_deltalake_delta::source::follower::OpenedSourceTable;
use differential_deltalake_delta::source::options::SourceConfig;
use differential_deltalake_delta::store::Store;
use differential_deltalake_delta::stream::peek;

use super::setup::source_config;
use super::view::{ViewPreparation, ViewSetup, ViewStart};
use super::{FileInput, JobPlan, JobPreparation, JobSetup};
use crate::job::{Job, JobInput, Observer};
use crate::settings::changed_query;

#[must_use]
pub enum Readiness {
    Ready(JobSetup),
    /// The table holds all the input, or an input has no file yet.
    NothingNew,
}

impl JobPreparation {
    /// Decides whether the job has anything to write. `upcoming` has the schemas of earlier jobs' tables, which may not
    /// exist yet.
    pub fn readiness(
        &mut self,
        jobs: &[Job],
        nth: usize,
        upcoming: &[Option<SchemaRef>],
        observer: &dyn Observer,
    ) -> Result<Readiness> {
        let (job, is_full_refresh) = (&jobs[nth], self.settings.is_full_refresh());
        let (restores_view, is_settling) = (self.settings.restores_view(), self.is_settling());
        let has_new = self
            .files
            .iter()
            .flatten()
            .any(|files| !files.planned.is_empty() || files.topic.as_ref().is_some_and(|own| own.has_new));
        // A full refresh from only some of the files would remove the other files' rows from the table.
        if is_full_refresh && !self.has_earlier_files && !is_settling {
            let mut files: Vec<_> = self.files.iter_mut().flatten().collect();
            let reason = self.view.rebuild_reason.as_deref();
            self.has_earlier_files = self.stream.has_earlier_files(&mut files, reason, self.follow)?;
        }
        let must_wait = match () {
            () if is_full_refresh => !self.has_earlier_files,
            // A file that has yet to settle may need the view to be rebuilt.
            () if restores_view => is_settling,
            () => !has_new && !self.is_explained && self.files.iter().all(Option::is_some),
        };
        if must_wait {
            return Ok(Readiness::NothingNew);
        } else if restores_view {
            self.files.iter().flatten().try_for_each(|files| files.planner.selector.check_same_input())?;
        }
        let view = ViewSetup { has_events: job.holds_state() && self.has_events(), ..self.view.setup };
        let table_id = self.peek.as_ref().map(|peek| peek.table_id.clone());
        let mut setup = JobSetup {
            inputs: Vec::new(),
            input_bytes: Vec::new(),
            table: None,
            table_id,
            is_blank: self.is_blank,
            partition_columns: None,
            view,
        };
        let mut openings = Vec::new();
        for (input, files) in job.inputs.iter().zip(&mut self.files) {
            let (columns, opening) = match (files, input) {
                (Some(FileInput { planner, topic, .. }), _) => {
                    planner.recover_columns(observer)?;
                    match planner.input_schema() {
                        Some(columns) => (columns, None),
                        None if self.follow => return Ok(Readiness::NothingNew),
                        None if let Some(topic) = topic => {
                            bail!(
                                Data,
                                "{} has no record that tells its columns; run this once it has one",
                                topic.address
                            )
                        }
                        None if is_full_refresh && job.query.is_none() => {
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
                    let from = source_config(jobs, input, &self.settings, self.follow)?;
                    let sink = &self.settings.sink;
                    let is_own = Position::path(&from) == Position::path(&SourceConfig::new(sink.location.clone()));
                    if is_own && !(sink.overwrite_schema && job.query.is_none() && !self.follow) {
                        bail!(Options, "{} is both the input and the table; load it into another", from.location);
                    }
                    let opening =
                        runtime::on_own_thread(|| OpenedSourceTable::new(&Store::open(&from.location)?, &from));
                    // An earlier job has no table until it has a file.
                    if !matches!(input, JobInput::Paths(_)) && peek::exists(&from.location) == Ok(false) {
                        return Ok(Readiness::NothingNew);
                    }
                    let opening = opening.map_err(|error| error.at(&from.location))?;
                    self.rewrites = opening.last.filter(|_| is_own);
                    (opening.schema(), Some(opening))
                }
            };
            let partitions = opening.as_ref().map_or(&[][..], OpenedSourceTable::partition_columns);
            let is_kept = |name: &String| schema::position(columns.fields(), name).is_some();
            if job.query.is_none()
                && self.table.is_none()
                && self.settings.sink.cluster_columns.is_none()
                && partitions.iter().all(is_kept)
                && (1..columns.fields().len()).contains(&partitions.len())
            {
                setup.partition_columns = Some(partitions.to_vec());
            }
            setup.inputs.push((false, schema::to_json(&columns)?));
            openings.push(opening);
        }
        for (input, files) in setup.inputs.iter_mut().zip(&self.files) {
            input.0 = files.is_none();
        }
        setup.input_bytes = self.input_bytes(job, &openings)?;
        self.plan_widening(jobs, nth, &setup)?;
        setup.table = self.table.clone().map(|table| schema::to_json(&Schema::new(table))).transpose()?;
        let mut is_behind = has_new || self.offsets.is_none() || self.is_explained;
        let plan = setup.build(jobs, nth, self.follow);
        let query = plan.as_ref().ok().and_then(|plan| plan.query.as_deref());
        let own = query
            .filter(|_| self.settings.sink.stores_state)
            .map(|query| self.define_view(job, query, &openings, &setup.input_bytes));
        if self.must_keep_types(own.as_ref()) {
            let read = |settings: &_| ViewPreparation::read(job, settings);
            let keeping = |(view, peek)| (ViewPreparation { keeps_types: true, ..view }, peek);
            self.start_over(job, |settings| read(settings).map(keeping))?;
            return self.poll(job, observer).and_then(|()| self.readiness(jobs, nth, upcoming, observer));
        }
        let JobPlan { sources, .. } = plan?;
        if let Some(own) = own {
            match self.view_start(job, &own, sources.iter().zip(&openings))? {
                ViewStart::Restore => {}
                ViewStart::RereadTables(reason) => {
                    if !std::mem::replace(&mut self.view.setup.rereads_tables, true) {
                        observer
                            .note(&format!("{}: {reason}, so it is read as it is now", self.settings.sink.location));
                    }
                    (setup.view.rereads_tables, self.settings) =
                        (true, self.view.setup.apply(job, self.settings.clone()));
                }
                ViewStart::Rebuild(reason) => {
                    self.start_over(job, |own| ViewPreparation::rebuild(job, own, Some(reason)))?;
                    return self.poll(job, observer).and_then(|()| self.readiness(jobs, nth, upcoming, observer));
                }
            }
            let needs_check = self.peek.as_ref().is_some_and(|peek| peek.needs_check);
            is_behind |= needs_check
                || self.follow
                || self.settings.sink.on_restart == Some(Restart::Repair)
                || !self.wider.is_empty();
            self.view.own = Some(own);
        }
        if self.settings.sink.reconcile_is_implied {
            self.stream.check_owner(job, sources.iter().zip(&openings))?;
        }
        if let Some(reason) = self.view.rebuild_reason.take() {
            observer.note(&format!("{}: {reason}, so all inputs are read again", self.settings.sink.location));
        }
        for (from, opening) in sources.iter().zip(openings) {
            is_behind |= match (from, opening) {
                (Some(from), Some(opening)) if !setup.view.rereads_tables => {
                    self.is_behind(from, &opening).map_err(|error| error.at(&from.location))?
                }
                (from, _) => from.is_some(),
            };
        }
        Ok(if is_behind { Readiness::Ready(setup) } else { Readiness::NothingNew })
    }

    /// Whether a source has versions that the table lacks. Refuses to resume a mirror of other inputs.
    fn is_behind(&self, from: &SourceConfig, opening: &OpenedSourceTable) -> Result<bool> {
        let Some(offsets) = &self.offsets else { return Ok(true) };
        let position = Position::find(offsets, &opening.id, from)?;
        if !from.reload {
            runtime::on_own_thread(|| position.check_history(opening))?;
        }
        if !self.settings.sink.write_mode.mirrors() && !from.reload && position.check_selection(from).is_err() {
            return Err(changed_query("this input", &self.settings.sink));
        } else if self.settings.sink.write_mode.mirrors() {
            position.check_selection(from)?;
            if from.reload {
                bail!(
                    Options,
                    "`source.reload` would add every row to the mirror again; use `on_restart = reconcile` instead"
                );
            } else if position.version.is_none()
                && !position.begun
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
        Ok(from.reload || opening.last.is_none() || position.version != opening.last)
    }
}
