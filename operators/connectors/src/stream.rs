//! What a stream has stored of its inputs, and what a job must not do in the light of that.

use std::collections::{BTreeMap, HashSet};

use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_dataflow::source::position::Position;
use differential_deltalake_delta::source::follower::Opening;
use differential_deltalake_delta::source::options::SourceConfig;
use differential_deltalake_delta::stream::progress::DELTA_SOURCE;
use differential_deltalake_formats::{Conventions, OnChanged};

use crate::files::file_log::{FileLog, forgotten};
use crate::job::{Job, Settings, changed_query};
use crate::prepare::FileInput;

const CONVENTIONS: &str = "ddlake:input:";

/// The name of the offset that holds an input's conventions.
pub fn conventions_source(input: &str) -> String {
    format!("{CONVENTIONS}{input}")
}

/// Its offsets, if it has committed anything.
pub struct Stream(pub Option<BTreeMap<String, String>>);

impl Stream {
    fn file_log(&self) -> FileLog {
        self.0.as_ref().map(FileLog::new).unwrap_or_default()
    }

    /// The conventions of each input, by its name.
    fn inputs(&self) -> Result<BTreeMap<&str, Conventions>> {
        let all =
            self.0.iter().flatten().filter_map(|(source, offset)| Some((source.strip_prefix(CONVENTIONS)?, offset)));
        let unreadable =
            |cause| error!(Table, "what the table stores of its input cannot be read ({cause}); use a newer library");
        let known = all.filter(|(_, offset)| **offset != forgotten());
        known.map(|(name, offset)| Ok((name, serde_json::from_str(offset).map_err(unreadable)?))).collect()
    }

    /// Whether it has only loaded files without rows, whose types nothing declared.
    pub fn has_read_no_row(&self) -> Result<bool> {
        let inputs = self.inputs()?;
        let is_inferred = !inputs.is_empty() && inputs.values().all(|own| own.declared.is_empty());
        Ok(is_inferred && self.file_log().current().all(|(_, record)| record.has_no_rows))
    }

    /// Those that hold for an input, given with its query's hash. It refuses a query that would go on from another's rows.
    pub fn conventions(&self, (input, query): &(String, String), settings: &Settings) -> Result<Option<Conventions>> {
        let mut inputs = self.inputs()?;
        if settings.is_whole_view() {
            // Its files are all read again, and may show other types, but a text must not turn into null.
            let own = inputs.remove(&**input).filter(|_| settings.sink.reconcile_is_implied);
            return Ok(own.map(|own| Conventions { na_is_null: own.na_is_null, ..Conventions::default() }));
        }
        let is_other = |own: &Conventions| !query.is_empty() && !own.query.is_empty() && own.query != *query;
        match inputs.iter().find(|(_, own)| is_other(own)) {
            Some((name, _)) => Err(changed_query(format_args!("`{name}`"), &settings.sink)),
            None => Ok(inputs.remove(&**input)),
        }
    }

    /// Whether a whole view has every file that the last one was made of. If it `is_guarded`, one that is gone or has changed
    /// is an error. The table then forgets those files, and learns the view's own as they are fed.
    pub fn has_earlier_files(&self, inputs: &mut [&mut FileInput], is_guarded: bool, follow: bool) -> Result<bool> {
        let (earlier, mut present) = (self.file_log(), HashSet::new());
        for FileInput { planner, planned, .. } in inputs.iter().map(|files| &**files) {
            present.extend(planner.selector.present(&earlier, planned.iter().map(|planned| &planned.part))?);
        }
        for (name, record) in earlier.current().filter(|(name, own)| !own.has_no_rows && !present.contains(*name)) {
            let planners = || inputs.iter().map(|files| &files.planner);
            let reader =
                planners().find(|own| record.reader.as_ref().is_none_or(|(input, _)| *input == own.selector.reader.0));
            match planners().any(|planner| planner.selector.is_unfinished(name)) {
                true if follow => return Ok(false),
                true => bail!(
                    Data,
                    "{name} is being written, and the result would lack its rows; run it once that is complete"
                ),
                false if is_guarded && reader.is_some_and(|own| own.settings.files.on_changed != OnChanged::Reload) => {
                    bail!(
                        Data,
                        "{name} is gone or has changed, and the result would lose the rows that it gave; put it back, or give \
                     `--on-changed reload` to compute the result from the files as they are now"
                    )
                }
                false => {}
            }
        }
        if let Some(files) = inputs.first_mut() {
            let known = self
                .0
                .iter()
                .flatten()
                .filter(|(source, own)| !source.starts_with(DELTA_SOURCE) && **own != forgotten());
            files.planner.selector.file_log.notes.extend(known.map(|(source, _)| (source.clone(), forgotten())));
        }
        Ok(true)
    }

    /// Refuses a query with state whose table a plain load, a program, or a query of other inputs has written.
    pub fn check_owner<'a>(
        &self,
        job: &Job,
        sources: impl Iterator<Item = (&'a Option<SourceConfig>, &'a Option<Opening>)>,
    ) -> Result<()> {
        let Some(offsets) = self.0.as_ref().filter(|_| !job.inputs.is_empty()) else { return Ok(()) };
        let (inputs, file_log) = (self.inputs()?, self.file_log());
        for (nth, source) in sources.enumerate() {
            let is_own = match source {
                (None, _) => {
                    inputs.contains_key(&*job.reader(nth).0) || file_log.current().any(|(_, own)| own.reader.is_none())
                }
                (Some(from), Some(opening)) => {
                    let copy =
                        Position::selection(&SourceConfig { purpose: String::new(), columns: None, ..from.clone() });
                    let held = Position::find(offsets, &opening.id, from).ok();
                    held.is_some_and(|held| held.version.is_some() && held.selection != copy)
                }
                // An earlier statement is yet to run.
                (Some(_), None) => true,
            };
            if is_own {
                return Ok(());
            }
        }
        bail!(
            Options,
            "the table was written from other inputs, or not by a query, and this statement's result would replace its rows; \
             write to another `table_path`, or run it once with `on_restart = reconcile` to replace them"
        )
    }
}
