//! What a stream has stored about its inputs, and the checks that a job is consistent with it.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_dataflow::source::position::Position;
use differential_deltalake_delta::source::follower::OpenedSourceTable;
use differential_deltalake_delta::source::options::SourceConfig;
use differential_deltalake_delta::stream::progress::{DELTA_SOURCE, removal_offset};
use differential_deltalake_formats::Conventions;

use crate::files::file_log::FileLog;
use crate::job::Job;
use crate::kafka::input::TopicInput;
use crate::prepare::{FileInput, VIEW_SOURCE};
use crate::settings::{Settings, changed_query};

const CONVENTIONS: &str = "ddlake:input:";

/// The name of the offset that holds an input's conventions.
pub fn conventions_source(input: &str) -> String {
    format!("{CONVENTIONS}{input}")
}

/// A stream's stored offsets. `None` if it has committed nothing.
pub struct StoredInputs(pub Option<BTreeMap<String, String>>);

impl StoredInputs {
    fn file_log(&self) -> FileLog {
        self.0.as_ref().map(FileLog::new).unwrap_or_default()
    }

    /// The conventions of each input, by its name.
    fn inputs(&self) -> Result<BTreeMap<&str, Conventions>> {
        let all =
            self.0.iter().flatten().filter_map(|(source, offset)| Some((source.strip_prefix(CONVENTIONS)?, offset)));
        let unreadable = |cause| {
            error!(Table(cause), "what the table stores of its input cannot be read ({cause}); use a newer library")
        };
        let known = all.filter(|(_, offset)| **offset != removal_offset());
        known.map(|(name, offset)| Ok((name, serde_json::from_str(offset).map_err(unreadable)?))).collect()
    }

    /// The columns of an input that had no value when it was last read.
    pub fn untyped(&self, input: &str) -> Result<BTreeSet<String>> {
        Ok(self.inputs()?.remove(input).map(|own| own.untyped).unwrap_or_default())
    }

    /// Whether every file that has given rows passes `test`.
    pub fn has_only(&self, test: impl Fn(&str) -> bool) -> bool {
        self.file_log().current().all(|(name, record)| record.has_no_rows || test(name))
    }

    /// A topic that no longer has all the records which the stream has read.
    pub fn expired_topic<'a>(&self, inputs: impl Iterator<Item = &'a FileInput>) -> Option<&'a TopicInput> {
        inputs
            .filter_map(|own| own.topic.as_ref())
            .find(|topic| self.0.as_ref().is_some_and(|own| !topic.is_retained(own)))
    }

    /// Whether the stream has loaded only files without rows, and no column type was declared.
    pub fn has_read_no_row(&self) -> Result<bool> {
        let inputs = self.inputs()?;
        let is_inferred = !inputs.is_empty() && inputs.values().all(|own| own.declared.is_empty());
        Ok(is_inferred && self.file_log().current().all(|(_, record)| record.has_no_rows))
    }

    /// The stored conventions of an input, given its name and its query's hash. Refuses a query that would add to the
    /// rows of another query.
    pub fn conventions(&self, (input, query): &(String, String), settings: &Settings) -> Result<Option<Conventions>> {
        let mut inputs = self.inputs()?;
        if settings.is_full_refresh() {
            // All files are read again, and may show other types. Only the meaning of `NA` is kept, so that a text does
            // not turn into null.
            let own = inputs.remove(&**input).filter(|_| settings.sink.reconcile_is_implied);
            return Ok(own.map(|own| Conventions { na_is_null: own.na_is_null, ..Conventions::default() }));
        }
        let is_other = |own: &Conventions| !query.is_empty() && !own.query.is_empty() && own.query != *query;
        match inputs.iter().find(|(_, own)| is_other(own)) {
            Some((name, _)) => Err(changed_query(format_args!("`{name}`"), &settings.sink)),
            None => Ok(inputs.remove(&**input)),
        }
    }

    /// Whether a full refresh includes every file of the previous one. If a view is rebuilt for some `reason`,
    /// a file that is gone or has changed is an error. On success the old file records are removed, and new ones are written as the files are fed.
    pub fn has_earlier_files(&self, inputs: &mut [&mut FileInput], reason: Option<&str>, follow: bool) -> Result<bool> {
        if let Some((reason, topic)) = reason.zip(self.expired_topic(inputs.iter().map(|files| &**files))) {
            bail!(
                Data,
                "{reason}, so all inputs must be read again, but records of {} have expired, and the result would lose \
                 their rows; undo that change, or run once with `on_restart = reconcile` to compute it from the records that are left",
                topic.address
            );
        }
        let (earlier, known, mut present) = (self.file_log(), self.inputs()?, HashSet::new());
        if let Some(reason) = reason.filter(|_| known.values().any(|own| own.forgotten_before.is_some())) {
            bail!(
                Data,
                "{reason}, so all inputs must be read again, but the table has forgotten its older files, and cannot tell \
                 whether all are there; undo that change, or run once with `on_restart = reconcile` to compute the result \
                 from the files as they are now"
            );
        }
        for FileInput { planner, planned, .. } in inputs.iter().map(|files| &**files) {
            present.extend(planner.selector.present(&earlier, planned.iter().map(|planned| &planned.part))?);
        }
        for (name, record) in earlier.current().filter(|(name, own)| !own.has_no_rows && !present.contains(*name)) {
            let planners = || inputs.iter().map(|files| &files.planner);
            // An input that the stream does not know may be an old one under a new name.
            let is_read = planners()
                .map(|own| &own.selector.reader.0)
                .any(|own| record.reader.as_ref().is_none_or(|(input, _)| input == own) || !known.contains_key(&**own));
            if planners().any(|planner| planner.selector.is_unfinished(name)) {
                if follow {
                    return Ok(false);
                }
                bail!(
                    Data,
                    "{name} is being written, and the result would lack its rows; run it once that is complete"
                );
            } else if let Some(reason) = reason.filter(|_| is_read) {
                bail!(
                    Data,
                    "{reason}, so all inputs must be read again, but {name} is gone or has changed, and the result would \
                     lose its rows; undo that change, or give the file again from any folder, or run once with `on_restart = reconcile` to \
                     compute the result from the files as they are now"
                );
            }
        }
        if let Some(files) = inputs.first_mut() {
            let known = self.0.iter().flatten().filter(|(source, own)| {
                !source.starts_with(DELTA_SOURCE) && *source != VIEW_SOURCE && **own != removal_offset()
            });
            files.planner.selector.file_log.notes.extend(known.map(|(source, _)| (source.clone(), removal_offset())));
        }
        Ok(true)
    }

    /// Refuses a stateful query whose table was written by a plain load, a program, or a query of other inputs.
    pub fn check_owner<'a>(
        &self,
        job: &Job,
        sources: impl Iterator<Item = (&'a Option<SourceConfig>, &'a Option<OpenedSourceTable>)>,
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
                    match Position::find(offsets, &opening.id, from) {
                        Ok(position) => position.version.is_some() && position.selection != copy,
                        // The table at this path has been replaced.
                        Err(_) => offsets.contains_key(VIEW_SOURCE),
                    }
                }
                // The input is the table of an earlier statement, which has yet to run.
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
