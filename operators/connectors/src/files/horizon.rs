//! Forgets the loaded files that are older than a horizon, so that the file log stops growing.
//!
//! The stream stores the time before which it has forgotten files. A file from before that time is never loaded, since it may
//! have been already. That time never passes a file that is still to be loaded.

use differential_deltalake_core::error::{Error, error};
use differential_deltalake_delta::runtime;

use super::file_log::LoadedFile;
use super::input_file::{FileRange, InputFile};
use super::listing::natural_order;
use super::selection::FileSelector;

/// The stored time moves in steps of this fraction of the horizon, so that few commits pay for it.
const STEPS: u64 = 16;

/// What the horizon means for a file that the file log does not know.
pub enum Unrecorded {
    New,
    /// It has not changed since before the horizon, so it was there when files were forgotten.
    Forgotten,
    /// Its rows are from before the horizon, and it has been moved, copied or written to since.
    Ambiguous(Error),
}

impl FileSelector {
    pub(super) fn unrecorded(&self, file: &InputFile) -> Unrecorded {
        let (signature, Some(horizon)) = (&file.signature, self.forgotten_before.filter(|_| self.settings.resumes()))
        else {
            return Unrecorded::New;
        };
        if file.name().is_none() || signature.began() >= horizon {
            return Unrecorded::New;
        } else if signature.arrived() < horizon {
            return Unrecorded::Forgotten;
        }
        let time = chrono::DateTime::from_timestamp_nanos(horizon as i64).format("%Y-%m-%d %H:%M:%S UTC");
        Unrecorded::Ambiguous(error!(
            Data,
            "it is from before {time}, and the table has forgotten which files of that time it loaded; if all its rows \
             are new, put a fresh copy in its place, and otherwise move it away"
        ))
    }

    /// Forgets the files beyond the horizon, and returns the time before which the stream has forgotten them. The
    /// `planned` files are in the file log, and are not committed yet.
    pub fn forget<'a>(&mut self, planned: impl Iterator<Item = &'a FileRange>) -> Option<u64> {
        let Some(period) = self.settings.files.forget_after else { return self.forgotten_before };
        let period = u64::try_from(period.as_nanos()).unwrap_or(u64::MAX);
        let due = (runtime::now() as u64 * 1_000_000).saturating_sub(period);
        let pending = planned.map(|part| part.file.signature.began()).chain(self.oldest_held_back);
        let horizon = pending.fold(due, u64::min);
        if horizon > self.forgotten_before.map_or(0, |earlier| earlier.saturating_add(period / STEPS)) {
            let is_own = |record: &LoadedFile| record.reader.as_ref().is_none_or(|(input, _)| *input == self.reader.0);
            // The last name tells which new files are late.
            let names = self.file_log.current().filter(|(_, record)| is_own(record)).map(|(name, _)| name);
            let last = names.max_by(|a, b| natural_order(a, b)).map(String::from);
            self.file_log.forget(|name, record| {
                let arrived = record.changed.unwrap_or(0).max(record.modified);
                is_own(record) && arrived < horizon && record.through.is_none() && Some(name) != last.as_deref()
            });
            self.forgotten_before = Some(horizon);
        }
        self.forgotten_before
    }
}
