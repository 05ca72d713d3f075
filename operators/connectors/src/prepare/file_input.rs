//! The state of one of a job's inputs of files or of a topic.

use std::collections::BTreeMap;

use differential_deltalake_delta::stream::progress::as_note;

use crate::files::plan::{FilePlanner, PlannedFile};
use crate::kafka::input::TopicInput;
use crate::stored_inputs::conventions_source;

/// A file input's planner, and the files that are planned but not yet fed.
pub struct FileInput {
    pub planner: FilePlanner,
    pub planned: Vec<PlannedFile>,
    /// Set if the input is a topic, whose records the planner gets as files.
    pub topic: Option<TopicInput>,
    /// The input's conventions as the table stores them.
    pub(super) stored: Option<String>,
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
