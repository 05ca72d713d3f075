//! With a rejects file, sets aside the input files that cannot be read at all, so that the others are loaded.
//!
//! Such a file is not recorded as loaded. So each run tries it again, and loads it once it is mended.

use differential_deltalake_core::error::{Error, ErrorKind, Result, catch_panic, error};
use differential_deltalake_formats::{Conventions, InferredFile, InputReader};

use super::input_file::{FileRange, InputFile};
use super::plan::FilePlanner;
use super::selection::FileSelector;
use crate::job::Observer;

/// Whether a file's name says that it is meant for people, and holds no rows.
fn is_document(file: &InputFile) -> bool {
    const ENDINGS: [&str; 11] = ["md", "rst", "pdf", "doc", "docx", "html", "htm", "png", "jpg", "jpeg", "gif"];
    let name = file.shown.rsplit('/').next().unwrap_or_default().to_lowercase();
    let (stem, ending) = name.rsplit_once('.').unwrap_or((&name, ""));
    ENDINGS.contains(&ending) || (["readme", "license", "notice"].contains(&stem) && ["", "txt"].contains(&ending))
}

impl FileSelector {
    /// Why the rows of later files would be wrong without those of an earlier one, if they would.
    fn depends_on_every_file(&self, conventions: &Conventions) -> Option<&'static str> {
        let (sink, files) = (&self.settings.sink, &self.settings.files);
        let has_retractions = files.diff_column.is_some() || !conventions.source_tables.is_empty();
        match () {
            () if self.settings.is_full_refresh() || sink.replace_partitions => Some("the files replace rows together"),
            () if files.epoch_column.is_some() => Some("later files have later epochs"),
            () if self.is_in_name_order() => Some("without a `sequence_column`, later files depend on its order"),
            () if sink.write_mode.mirrors() && has_retractions => Some("later files may retract its rows"),
            () => None,
        }
    }

    /// Sets aside a file that has `error`, and returns true. Returns false if the error must stop the load as it is.
    pub(super) fn sets_aside(
        &mut self,
        file: &InputFile,
        error: &Error,
        conventions: &Conventions,
        observer: &dyn Observer,
    ) -> Result<bool> {
        let is_of_file = matches!(error.kind(), ErrorKind::Data | ErrorKind::Schema) && !error.is_retryable();
        if self.settings.files.rejects.is_none() || file.name().is_none() || !is_of_file {
            return Ok(false);
        } else if let Some(reason) = self.depends_on_every_file(conventions).filter(|_| !is_document(file)) {
            let shown = &file.shown;
            return Err(error!(
                Data,
                "{shown}: {error}. It is not set aside, because {reason}; mend it or move it away"
            ));
        }
        self.rejects.add_file(&file.shown, error)?;
        self.left_out.read(&file.shown);
        observer.note(&format!("setting {} aside: {error}", file.shown));
        file.release();
        Ok(true)
    }
}

impl FilePlanner {
    /// Sets aside a file that can be parsed, and has nothing to do with the input: a document, or a file with none of its
    /// columns.
    pub(super) fn sets_aside_stray(
        &mut self,
        file: &InputFile,
        inferred: &InferredFile,
        observer: &dyn Observer,
    ) -> Result<bool> {
        let takes_any_columns = self.evolution.adds && self.evolution.fills;
        let shares_column = self.expected.as_ref().map(|own| own.iter().any(|field| inferred.has_column(field.name())));
        let error = match shares_column {
            Some(true) => return Ok(false),
            _ if is_document(file) => error!(Data, "it is a document, and no table of rows"),
            Some(false) if inferred.has_rows && !takes_any_columns => {
                error!(Data, "it has none of the input's columns")
            }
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
