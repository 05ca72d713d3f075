//! The rejects file, to which bad records and unreadable files are appended as JSON Lines.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;
use std::sync::Arc;

use differential_deltalake_core::error::{Error, Result, error};
use differential_deltalake_dataflow::metrics::meter::Meter;
use differential_deltalake_formats::{BadRecord, Messages};
use serde::Serialize;

/// The member that marks the line of a file that is set aside.
const WHOLE_FILE: &str = "whole_file";

#[derive(Serialize)]
struct RejectLine<'a> {
    file: &'a str,
    #[serde(flatten)]
    bad: &'a BadRecord,
}

pub struct Rejects {
    path: Option<PathBuf>,
    file: Option<File>,
    /// Counts what is rejected. A job that is only explained has none, and writes nothing.
    meter: Option<Arc<Meter>>,
    /// The lines of the files that have been set aside, once one is in this run.
    of_files: Option<HashSet<String>>,
}

impl Rejects {
    pub fn new(path: Option<PathBuf>, meter: Option<Arc<Meter>>) -> Self {
        Self { path, file: None, meter, of_files: None }
    }

    /// Adds a file that is set aside whole. Each run tries it again, so a line that is there already is not repeated.
    pub fn add_file(&mut self, input: &str, error: &Error) -> Result<()> {
        let line = serde_json::json!({ "file": input, WHOLE_FILE: true, "cause": error.to_string() }).to_string();
        let known = self.of_files.get_or_insert_with(|| {
            let file = self.path.iter().filter(|path| path.is_file()).filter_map(|path| File::open(path).ok());
            let lines = file.flat_map(|file| BufReader::new(file).lines().map_while(io::Result::ok));
            lines.filter(|line| line.contains(WHOLE_FILE)).collect()
        });
        if known.insert(line.clone()) {
            self.append(&format!("{line}\n"))?;
        }
        self.meter.iter().for_each(|meter| meter.on_set_aside(&line));
        Ok(())
    }

    /// Adds the records of a topic that are not even JSON.
    pub fn add_messages(&mut self, topic: &str, messages: &Messages) -> Result<()> {
        self.add(topic, Some(messages), messages.bad_records()).map_err(|error| messages.locate(error))
    }

    /// Appends bad records and syncs them, so that they survive a crash. With no rejects file, the first is an error.
    ///
    /// `messages` are the records of a topic that the lines stand for.
    pub fn add(&mut self, input: &str, messages: Option<&Messages>, mut all: Vec<BadRecord>) -> Result<()> {
        if self.path.is_none() || all.is_empty() {
            return all.drain(..).next().map_or(Ok(()), |bad| Err(Error::from(bad).at(input)));
        }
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
        self.append(&all.iter().map(line).collect::<String>())?;
        self.meter.iter().for_each(|meter| meter.on_rejected(all.len() as u64));
        Ok(())
    }

    fn append(&mut self, lines: &str) -> Result<()> {
        let Some(path) = self.path.as_ref().filter(|_| self.meter.is_some()) else { return Ok(()) };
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
                .retryable(false)
        })
    }
}
