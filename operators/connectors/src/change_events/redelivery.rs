//! Refuses change events that are sent again, where they would count twice: in a mirror, and in a query with state.
//!
//! A connector that restarts sends all events since its last stored offset. So it also repeats the last event of some
//! file, and a file's record need keep only that one.

use std::collections::HashSet;

use differential_deltalake_core::error::{Error, Result, error};
use differential_deltalake_core::options::spell;
use differential_deltalake_formats::EventPositions;

use crate::files::file_log::{FileLog, LoadedFile};
use crate::files::input_file::FileRange;

fn refuse(shown: &str, what: &str) -> Error {
    error!(
        Data,
        "{shown} has {what}, which would count twice; load the events into a table with `merge_keys` and a \
         `sequence_column` such as `source.lsn`, and use that table as the input, or {}",
        spell("give `file.on_duplicate = load` if these are more rows, as a bulk insert of equal ones gives")
    )
}

pub fn check(file_log: &FileLog, files: &[(&FileRange, &EventPositions)]) -> Result<()> {
    if files.iter().all(|(_, own)| own.streamed.is_empty() && own.snapshots.is_empty()) {
        return Ok(());
    }
    let is_read_again = |(part, _): &&(&FileRange, _)| part.extent.start == 0 || part.through.is_some();
    let read_again: HashSet<_> = files.iter().filter(is_read_again).filter_map(|(part, _)| part.file.name()).collect();
    let loaded = || file_log.current().filter(|(name, _)| !read_again.contains(name)).map(|(_, record)| record);
    let mut seen: HashSet<_> =
        loaded().filter_map(|record| u128::from_str_radix(record.last_event.as_ref()?, 16).ok()).collect();
    let mut snapshot = loaded().find_map(|record| record.snapshot);
    for (FileRange { file, .. }, events) in files {
        if events.snapshots.iter().any(|own| *snapshot.get_or_insert(*own) != *own) {
            return Err(refuse(&file.shown, "a second snapshot"));
        }
        if !events.streamed.iter().all(|event| seen.insert(*event)) {
            return Err(refuse(&file.shown, "an event that was sent before"));
        }
    }
    Ok(())
}

/// Adds what later runs need to know of a file's events to its record.
pub fn remember(events: &EventPositions, record: &mut LoadedFile) {
    record.last_event = events.streamed.last().map(|event| format!("{event:x}")).or(record.last_event.take());
    record.snapshot = events.snapshots.first().copied().or(record.snapshot);
}
