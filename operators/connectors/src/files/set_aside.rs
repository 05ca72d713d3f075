//! With a rejects file, sets aside the input files that cannot be read at all, so that the others are loaded.
//!
//! Such a file is not recorded as loaded. So each run tries it again, and loads it once it is mended.

use std::collections::HashSet;
use std::fmt::Display;

use differential_deltalake_core::error::{Error, ErrorKind, Result, catch_panic, error};
use differential_deltalake_core::row::schema::same_name;
use differential_deltalake_formats::{Conventions, InferredFile, InputReader, OnChanged, ValidRecord};

use super::input_file::{FileRange, InputFile};
use super::plan::FilePlanner;
use super::selection::FileSelector;
use crate::job::Observer;

/// Whether a file's name says that it is meant for people, and holds no rows.
pub(super) fn is_document(file: &InputFile) -> bool {
    const ENDINGS: [&str; 11] = ["md", "rst", "pdf", "doc", "docx", "html", "htm", "png", "jpg", "jpeg", "gif"];
    let name = file.shown.rsplit('/').next().unwrap_or_default().to_lowercase();
    let (stem, ending) = name.rsplit_once('.').unwrap_or((&name, ""));
    ENDINGS.contains(&ending) || (["readme", "license", "notice"].contains(&stem) && ["", "txt"].contains(&ending))
}

fn not_set_aside(shown: &str, error: impl Display, reason: &str) -> Error {
    error!(Data, "{shown}: {error}. It is not set aside, because {reason}; mend it or move it away")
}

impl FileSelector {
    /// Why the rows of later files would be wrong without those of an earlier one, if they would.
    fn depends_on_every_file(&self, conventions: &Conventions) -> Option<&'static str> {
        let (sink, files) = (&self.settings.sink, &self.settings.files);
        let has_events = conventions.has_events;
        // A view that is built by itself refuses to lose a file that it has read.
        let builds_view = sink.reconcile_is_implied && files.on_changed != OnChanged::Reload;
        let refreshes_table = self.settings.is_full_refresh() && !self.has_begun && !builds_view;
        match () {
            () if refreshes_table || sink.replace_partitions => Some("the files replace rows together"),
            () if files.epoch_column.is_some() => Some("later files have later epochs"),
            () if self.is_in_name_order() => Some("without a `sequence_column`, later files depend on its order"),
            () if has_events && sink.write_mode.takes_commands() => Some("later change events may depend on its own"),
            () if sink.write_mode.mirrors() && (has_events || files.diff_column.is_some()) => {
                Some("later files may retract its rows")
            }
            () => None,
        }
    }

    /// Fails if files that came after one that is set aside have shown that they depend on it.
    pub(super) fn check_set_aside(&self, conventions: &Conventions) -> Result<()> {
        match self.set_aside.first_key_value().zip(self.depends_on_every_file(conventions)) {
            Some(((shown, error), reason)) => Err(not_set_aside(shown, error, reason)),
            None => Ok(()),
        }
    }

    /// Forgets the files that were set aside, and are no longer `listed`.
    pub(super) fn forget_removed(&mut self, listed: &[InputFile]) {
        if !self.set_aside.is_empty() {
            let listed: HashSet<_> = listed.iter().map(|file| &file.shown).chain(&self.broken_links).collect();
            self.set_aside.retain(|shown, _| listed.contains(shown));
        }
    }

    /// Sets aside the symbolic links that lead nowhere, each once. Where it may not, their error is one that may pass.
    pub(super) fn set_links_aside(
        &mut self,
        links: Vec<(InputFile, Error)>,
        conventions: &Conventions,
        observer: &dyn Observer,
    ) -> Result<()> {
        let known = std::mem::take(&mut self.broken_links);
        let is_needed = self.settings.files.rejects.is_none() || self.depends_on_every_file(conventions).is_some();
        for (file, error) in links {
            let error = if is_needed { error } else { error.retryable(false) };
            if !known.contains(&file.shown) && !self.sets_aside(&file, &error, conventions, observer)? {
                return Err(error);
            }
            self.broken_links.insert(file.shown);
        }
        Ok(())
    }

    /// Sets aside a file that has `error`, and returns true. Returns false if the error must stop the load as it is.
    pub(super) fn sets_aside(
        &mut self,
        file: &InputFile,
        error: &Error,
        conventions: &Conventions,
        observer: &dyn Observer,
    ) -> Result<bool> {
        let is_of_file = matches!(error.kind(), ErrorKind::Data | ErrorKind::Schema)
            && !error.is_retryable()
            && error.cause::<ValidRecord>().is_none();
        if self.settings.files.rejects.is_none() || file.name().is_none() || !is_of_file {
            return Ok(false);
        } else if let Some(reason) = self.depends_on_every_file(conventions).filter(|_| !is_document(file)) {
            return Err(not_set_aside(&file.shown, error, reason));
        }
        if !is_document(file) {
            self.set_aside.insert(file.shown.clone(), error.to_string());
        }
        self.rejects.add_file(&file.shown, error)?;
        self.left_out.read(&file.shown);
        observer.note(&format!("setting {} aside: {error}", file.shown));
        file.release();
        Ok(true)
    }
}

impl FilePlanner {
    /// Sets aside a file that can be parsed, and has nothing to do with the input: a document, a file with none of its
    /// columns, or one whose header is damaged.
    pub(super) fn sets_aside_stray(
        &mut self,
        file: &InputFile,
        inferred: &InferredFile,
        observer: &dyn Observer,
    ) -> Result<bool> {
        let takes_any_columns = self.evolution.adds && self.evolution.fills;
        let shares_column = self.expected.as_ref().map(|own| own.iter().any(|field| inferred.has_column(field.name())));
        let mut names: Vec<_> = inferred.csv_columns().iter().map(|column| &column.name).collect();
        names.retain(|name| !name.is_empty() && !self.is_control(name) && !self.is_delete_marker(name, inferred));
        let mut seen = HashSet::new();
        let repeated = names.iter().find(|name| !seen.insert(name.to_lowercase()));
        let is_known = |name: &&String| self.expected.iter().flatten().any(|field| same_name(field.name(), name));
        let begins_missing_name = |name: &&String| {
            let mut missing = self.expected.iter().flatten().filter(|field| !inferred.has_column(field.name()));
            missing.any(|field| field.name().to_lowercase().starts_with(&name.to_lowercase()))
        };
        let may_be_new = self.evolution.adds && !names.last().is_some_and(begins_missing_name);
        let is_cut = !inferred.has_rows && !may_be_new && !names.iter().all(is_known);
        let error = match shares_column {
            _ if let Some(name) = repeated => error!(Data, "two columns are called `{name}`; rename one"),
            Some(true) if is_cut => error!(Data, "it has no rows, and its header is not the input's"),
            Some(true) => return Ok(false),
            _ if is_document(file) => error!(Data, "it is a document, and no table of rows"),
            Some(false) if (inferred.has_rows || is_cut) && !takes_any_columns => error!(
                Data,
                "it has none of the input's columns; if those came from a wrong first file, load into a new table"
            ),
            _ => return Ok(false),
        };
        self.selector.sets_aside(file, &error, &self.conventions, observer)
    }

    /// Sets aside a Parquet file whose rows cannot be read. Inference has seen only its footer, and once some of its rows
    /// are fed it is too late.
    pub(super) fn sets_aside_parquet(
        &mut self,
        FileRange { file, extent, .. }: &FileRange,
        reader: &InputReader,
        observer: &dyn Observer,
    ) -> Result<bool> {
        if !reader.is_of_parquet() || self.settings.files.rejects.is_none() {
            return Ok(false);
        }
        let opened = file.open()?;
        let read = catch_panic(ErrorKind::Data, || reader.read(opened, extent, &mut |_, _| Ok(())));
        file.release();
        read.map_or_else(|error| self.selector.sets_aside(file, &error, &self.conventions, observer), |()| Ok(false))
    }
}
