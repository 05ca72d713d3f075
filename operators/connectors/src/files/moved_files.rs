//! Enters in the ledger what has become of loaded files.

use std::rc::Rc;

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_formats::OnDoubt;

use super::file_log::{FileLog, LoadedFile};
use super::input_file::InputFile;
use super::matching::{Match, Relation};
use crate::job::{Settings, changed_query};

/// Settles the doubtful matches, and notes in the ledger where files have moved and which have new stamps. `query` is the hash of
/// the one that reads them.
pub fn accept(
    file_log: &mut FileLog,
    files: &[Rc<InputFile>],
    mut matches: Vec<Option<Match>>,
    query: &str,
    settings: &Settings,
) -> Result<Vec<Option<Match>>> {
    let mut notes = Vec::new();
    for (file, matched) in files.iter().zip(&mut matches) {
        let (Some(Match { name: old, record, relation, is_doubtful }), Some(name)) = (&*matched, file.name()) else {
            continue;
        };
        match settings.files.on_duplicate {
            OnDoubt::Error if *is_doubtful => bail!(
                Data,
                "{} {} the bytes of {old}, which is loaded, and may be a copy of it or a second delivery; give \
                     `--on-duplicate skip` if it is a copy, or `--on-duplicate load`",
                file.shown,
                if matches!(relation, Relation::Grown | Relation::GrownWithin) { "begins with" } else { "has" }
            ),
            OnDoubt::Load if *is_doubtful => {
                *matched = None;
                continue;
            }
            _ if record.reader.as_ref().is_some_and(|(_, own)| own != query) => {
                return Err(changed_query(&file.shown, &settings.sink));
            }
            _ => {}
        }
        let has_moved = old != name;
        let mut new = LoadedFile { was: record.was.clone().or(has_moved.then(|| old.clone())), ..record.clone() };
        match relation {
            Relation::Repacked => {
                new = LoadedFile {
                    size: file.length,
                    xxh3: file.hash()?.into(),
                    is_of_content: false,
                    last_part: None,
                    ..new
                }
                .stamped(&file.stamp)
            }
            Relation::GrownWithin => new = LoadedFile { is_of_content: true, last_part: None, ..new },
            Relation::Same if record.size == file.stamp.size => new = new.stamped(&file.stamp),
            _ => {}
        }
        if has_moved {
            file_log.note(old, LoadedFile { has_moved, ..record.clone() });
        }
        if has_moved || (*relation == Relation::Same && !record.is_untouched(file) && new.is_untouched(file)) {
            notes.push((name, new));
        }
    }
    notes.into_iter().for_each(|(name, record)| file_log.note(name, record));
    Ok(matches)
}
