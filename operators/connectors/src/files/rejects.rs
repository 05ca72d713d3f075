//! The rejects file, to which bad records are appended as JSON Lines.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;

use differential_deltalake_core::error::{Error, Result, error};
use differential_deltalake_formats::{BadRecord, Messages};
use serde::Serialize;

#[derive(Serialize)]
struct RejectLine<'a> {
    file: &'a str,
    #[serde(flatten)]
    bad: &'a BadRecord,
}

pub struct Rejects {
    path: Option<PathBuf>,
    file: Option<File>,
    pub count: u64,
}

impl Rejects {
    pub fn new(path: Option<PathBuf>) -> Self {
        Self { path, file: None, count: 0 }
    }

    /// Adds the records of a topic that are not even JSON.
    pub fn add_messages(&mut self, topic: &str, messages: &Messages) -> Result<()> {
        self.add(topic, Some(messages), messages.bad_records()).map_err(|error| messages.locate(error))
    }

    /// Appends bad records and syncs them, so that they survive a crash. With no rejects file, the first is an error.
    ///
    /// `messages` are the records of a topic that the lines stand for.
    pub fn add(&mut self, input: &str, messages: Option<&Messages>, mut all: Vec<BadRecord>) -> Result<()> {
        let Some(path) = self.path.as_ref().filter(|_| !all.is_empty()) else {
            return all.drain(..).next().map_or(Ok(()), |bad| Err(Error::from(bad).at(input)));
        };
        let line = |bad| {
            let mut line = serde_json::json!(RejectLine { file: input, bad });
            if let (Some(origin), Some(members)) = (messages.and_then(|own| own.origin(bad.line)), line.as_object_mut())
            {
                members.remove("line");
                members
                    .extend([("partition".into(), origin.partition.into()), ("offset".into(), origin.offset.into())]);
            }
            format!("{line}\n")
        };
        let lines: String = all.iter().map(line).collect();
        let mut write = || -> io::Result<()> {
            let file = match self.file.take() {
                Some(file) => file,
                None => {
                    let file = File::options().append(true).create(true).open(path)?;
                    let folder = path.canonicalize().ok().and_then(|path| File::open(path.parent()?).ok());
                    if let Some(folder) = folder.filter(|_| path.is_file()) {
                        folder.sync_all()?;
                    }
                    file
                }
            };
            let file = self.file.insert(file);
            file.write_all(lines.as_bytes())?;
            if file.metadata()?.is_file() { file.sync_data() } else { Ok(()) }
        };
        write().map_err(|cause| {
            error!(Storage(cause), "cannot write the rejects file {} ({cause}); check the path", path.display())
        })?;
        self.count += all.len() as u64;
        Ok(())
    }
}
