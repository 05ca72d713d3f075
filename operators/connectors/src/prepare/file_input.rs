//! The state of one of a job's inputs of files or of a topic.

use std::collections::BTreeMap;

use differential_deltalake_core::error::Result;
use differential_deltalake_dataflow::metrics::backlog::InputMeter;
use differential_deltalake_delta::stream::progress::as_note;

use super::check_events;
use crate::files::input_file::FileRange;
use crate::files::plan::{FilePlanner, PlannedFile};
use crate::job::Observer;
use crate::kafka::input::TopicInput;
use crate::stored_inputs::conventions_source;

/// A file input's planner, and the files that are planned but not yet fed.
pub struct FileInput {
    pub planner: FilePlanner,
    pub planned: Vec<PlannedFile>,
    /// Set if the input is a topic, whose records the planner gets as files.
    pub topic: Option<TopicInput>,
    pub meter: InputMeter,
    /// Whether `meter` has been started. Until the first listing, it still shows where an earlier start of the run stood.
    pub(super) is_measured: bool,
    /// The input's conventions as the table stores them.
    pub(super) stored: Option<String>,
}

impl FileInput {
    /// Looks at the input, and plans what is new.
    pub fn poll(&mut self, observer: &dyn Observer) -> Result<()> {
        if let Some(topic) = &mut self.topic {
            return topic.poll(&mut self.planner, observer);
        }
        let parts = self.planner.selector.poll(&self.planner.conventions, observer)?;
        self.measure(&parts);
        if !parts.is_empty() {
            let new = self.planner.plan(parts, observer)?;
            for planned in new.iter().filter(|planned| planned.is_of_events) {
                check_events(&self.planner, planned)?;
            }
            self.planned.extend(new);
            self.measure(&[]);
        }
        Ok(())
    }

    /// Tells the meter of the files that are planned, of the `new` ones, and of those that have yet to settle.
    fn measure(&mut self, new: &[FileRange]) {
        if !std::mem::replace(&mut self.is_measured, true) {
            self.meter.start("files", 0);
        }
        let parts = self.planned.iter().map(|planned| &planned.part).chain(new);
        let arrivals = parts.filter(|part| part.file.name().is_some()).map(|part| part.file.signature.arrived());
        let arrivals = arrivals.chain(self.planner.selector.unsettled.iter().copied());
        self.meter.on_unread(&arrivals.map(|nanoseconds| (nanoseconds / 1_000_000) as i64).collect::<Vec<_>>());
    }

    /// The offsets that are to be stored with the next rows.
    pub fn take_notes(&mut self) -> BTreeMap<String, String> {
        let FilePlanner { selector, conventions, .. } = &mut self.planner;
        conventions.forgotten_before = selector.forget(self.planned.iter().map(|planned| &planned.part));
        let (mut notes, now) = (std::mem::take(&mut selector.file_log.notes), as_note(conventions));
        if self.stored.replace(now.clone()).as_ref() != Some(&now) {
            notes.insert(conventions_source(&selector.reader.0), now);
        }
        notes
    }
}
