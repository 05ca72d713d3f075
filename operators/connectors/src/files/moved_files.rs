//! Updates the file log for loaded files that have been moved, compressed or touched.

use std::rc::Rc;

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::spell;
use differential_deltalake_formats::OnAmbiguous;

use super::file_log::{FileLog, LoadedFile};
use super::input_file::InputFile;
use super::matching::{FileMatch, FileRelation};
use crate::settings::{Settings, changed_query};

/// Resolves ambiguous matches by `file.on_duplicate`, and records new names and signatures in the file log. `query` is the
/// hash of the query that reads the files.
pub fn accept(
    file_log: &mut FileLog,
    files: &[Rc<InputFile>],
    mut matches: Vec<Option<FileMatch>>,
    query: &str,
    settings: &Settings,
) -> Result<Vec<Option<FileMatch>>> {
    let mut notes = Vec::new();
    for (file, matched) in files.iter().zip(&mut matches) {
        let (Some(FileMatch { name: old, record, relation, is_ambiguous }), Some(name)) = (&*matched, file.name())
        else {
            continue;
        };
        match settings.files.on_duplicate {
            OnAmbiguous::Error if *is_ambiguous => bail!(
                Data,
                "{} {} the bytes of {old}, which is loaded, and may be a copy of it or a second delivery; {}",
                file.shown,
                if matches!(relation, FileRelation::Grown | FileRelation::GrownWithin) { "begins with" } else { "has" },
                spell("give `file.on_duplicate = skip` if it is a copy, or `file.on_duplicate = load`")
            ),
            OnAmbiguous::Load if *is_ambiguous => {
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
            FileRelation::Repacked => {
                new = LoadedFile {
                    size: file.length,
                    xxh3: file.hash()?.into(),
                    is_of_content: false,
                    last_part: None,
                    ..new
                }
                .with_signature(&file.signature)
            }
            FileRelation::GrownWithin => new = LoadedFile { is_of_content: true, last_part: None, ..new },
            FileRelation::Same if record.size == file.signature.size => new = new.with_signature(&file.signature),
            _ => {}
        }
        if has_moved {
            file_log.note(old, LoadedFile { has_moved, ..record.clone() });
        }
        if has_moved || (*relation == FileRelation::Same && !record.is_untouched(file) && new.is_untouched(file)) {
            notes.push((name, new));
        }
    }
    for (name, record) in notes {
        file_log.note(name, record);
    }
    Ok(matches)
}
