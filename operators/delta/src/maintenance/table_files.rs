//! The files in a table's folder: which kind each is, and which of them the log references.

use std::collections::HashSet;

use differential_deltalake_core::error::{ErrorKind, Result};
use uuid::Uuid;
use uuid::fmt::Hyphenated;

use crate::data_files::encode::{CHANGE_FOLDER, parse_name};
use crate::log::actions::{CommitLine, VectorDescriptor, decode_path, is_absolute};
use crate::log::snapshot::Snapshot;
use crate::log::{self, file_name};
use crate::store::{ListedFile, Store};
use crate::stream::progress::StreamCounter;
use crate::stream::side_files;
use crate::stream::state_manifest::StateManifest;
use crate::{deletion_vectors, stored_state};

/// A set of files that the log references.
#[derive(Default)]
pub struct ReferencedFiles {
    pub paths: HashSet<String>,
    /// The file name of each absolute path, since such a path may point into this table's own folder.
    elsewhere: HashSet<String>,
}

impl ReferencedFiles {
    pub fn add(&mut self, uri: &str, vector: Option<&VectorDescriptor>) {
        self.add_path(decode_path(uri.trim_start_matches("./")));
        // A vector with a damaged name references no file.
        if let Some(Ok(Some(path))) = vector.map(deletion_vectors::path) {
            self.add_path(path);
        }
    }

    fn add_path(&mut self, path: String) {
        if is_absolute(&path) {
            self.elsewhere.insert(file_name(&path).into());
        } else {
            self.paths.insert(path);
        }
    }

    pub fn add_line(&mut self, line: &CommitLine) {
        if let Some(add) = &line.add {
            self.add(&add.path, add.deletion_vector.as_ref());
        }
        if let Some(remove) = &line.remove {
            self.add(&remove.path, remove.deletion_vector.as_ref());
        }
        if let Some(cdc) = &line.cdc {
            self.add(&cdc.path, None);
        }
        if let Some(txn) = &line.txn
            && let Some(app_id) = StreamCounter::State.stream(&txn.app_id)
        {
            self.paths.extend(["json", "parquet"].map(|kind| StateManifest::path(app_id, txn.version, kind)));
        }
    }

    /// Adds all files of a version. With `is_old`, missing stream state is no error, as an earlier vacuum may have
    /// removed it.
    pub fn add_version(&mut self, store: &Store, snapshot: &Snapshot, is_old: bool) -> Result<()> {
        snapshot.check()?;
        for add in &snapshot.files()? {
            self.add(&add.path, add.deletion_vector.as_ref());
        }
        for (app_id, id) in StreamCounter::State.all(&snapshot.transactions()?) {
            match store.block(StateManifest::read(store, app_id, id)) {
                Err(error) if is_old && error.kind() == ErrorKind::Table => {}
                Err(error) => return Err(error),
                Ok(manifest) => self.paths.extend(manifest.paths().chain(manifest.state_paths())),
            }
        }
        Ok(())
    }

    /// Adds the files of the dataflow's state that a commit's line names, unless its side file has been removed.
    pub fn add_state(&mut self, store: &Store, line: &CommitLine) -> Result<()> {
        let Some((txn, app_id)) =
            line.txn.as_ref().and_then(|txn| Some((txn, StreamCounter::State.stream(&txn.app_id)?)))
        else {
            return Ok(());
        };
        match store.block(StateManifest::read_state_paths(store, app_id, txn.version)) {
            Err(error) if error.kind() == ErrorKind::Table => {}
            paths => self.paths.extend(paths?),
        }
        Ok(())
    }

    pub fn may_reference(&self, path: &str) -> bool {
        self.paths.contains(path) || self.elsewhere.contains(file_name(path))
    }
}

#[derive(PartialEq)]
pub enum FileKind {
    /// A data file or deletion-vector file with one of our names, or a temporary file that a put left behind.
    Ours,
    /// One of our change files, side files, files of stored state or run records. No `remove` ever names it, so its age stands in for its
    /// commit's.
    OursOfCommit,
    /// Possibly another writer's data.
    Parquet,
    Other,
}

pub fn kind(path: &str) -> FileKind {
    let (name, folders): (_, Vec<_>) = (file_name(path), path.rsplit('/').skip(1).collect());
    let is_uuid = |prefix, suffix| {
        name.strip_prefix(prefix)
            .and_then(|rest| rest.strip_suffix(suffix))
            .is_some_and(|id| Uuid::try_parse(id).is_ok())
    };
    let in_partition = |folders: &[&str]| folders.iter().all(|folder| folder.contains('='));
    let is_side_file = name.split_once('.').is_some_and(|(id, kind)| {
        id.len() == 16 && u64::from_str_radix(id, 16).is_ok() && ["json", "parquet"].contains(&kind)
    });
    match folders.split_last() {
        Some((&log::FOLDER, _)) => {
            if is_uuid(".", ".tmp") {
                FileKind::Ours
            } else {
                FileKind::Other
            }
        }
        Some((&side_files::FOLDER, [_])) if is_uuid(".", ".tmp") => FileKind::Ours,
        Some((&side_files::FOLDER, [_])) if is_side_file => FileKind::OursOfCommit,
        Some((&side_files::FOLDER, [stored_state::FOLDER, _])) if name.ends_with(".parquet") => FileKind::OursOfCommit,
        Some((&CHANGE_FOLDER, inner)) if in_partition(inner) && parse_name(name).is_some() => FileKind::OursOfCommit,
        _ if in_partition(&folders) && parse_name(name).is_some() => FileKind::Ours,
        None if is_uuid("deletion_vector_", ".bin") => FileKind::Ours,
        _ if is_parquet(name) || is_uuid("deletion_vector_", ".bin") => FileKind::Parquet,
        _ => FileKind::Other,
    }
}

/// Whether a file's name says that it is Parquet.
pub fn is_parquet(name: &str) -> bool {
    name.ends_with(".parquet") || is_named_by_trino(name)
}

/// Trino names a data file by the id of its query, which begins with the date, and by a UUID. It adds no ending.
pub fn is_named_by_trino(name: &str) -> bool {
    let has_date = name.split_once('_').is_some_and(|(date, _)| date.len() == 8 && date.parse::<u32>().is_ok());
    has_date && name.get(name.len().saturating_sub(Hyphenated::LENGTH)..).is_some_and(|id| Uuid::try_parse(id).is_ok())
}

/// The folders of the other tables that lie inside this one's, each with a last slash.
pub fn inner_tables(all: &[ListedFile]) -> HashSet<&str> {
    let inner_log = format!("/{}/", log::FOLDER);
    all.iter().filter_map(|file| Some(&file.path[..=file.path.find(&inner_log)?])).collect()
}
