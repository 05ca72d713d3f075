//! Detects late files. In an `upsert` with no sequence column, file names give the order, so a new file that sorts
//! before a loaded one may hold older rows.

use std::collections::HashMap;
use std::time::Duration;

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::spell;
use differential_deltalake_formats::FileOrder;

use super::file_log::FileLog;
use super::input_file::{FileRange, InputFile};
use super::listing::{InputRoot, natural_order};

/// A copy or a download gives files their times in any order, so times that lie closer than this say nothing.
const TIME_TO_COPY: Duration = Duration::from_secs(600);

/// Puts the new files of each argument in order. They come in that of their names.
pub fn arrange(parts: &mut [FileRange], order: Option<FileOrder>) -> Result<()> {
    let time = |part: &FileRange| Duration::from_nanos(part.file.signature.modified);
    for parts in parts.chunk_by_mut(|a, b| a.file.argument == b.file.argument) {
        if order == Some(FileOrder::Time) {
            parts.sort_by_key(time);
        }
        let mut newest = &parts[0];
        for part in parts.iter().filter(|_| order.is_none()) {
            if time(part) + TIME_TO_COPY < time(newest) {
                bail!(
                    Data,
                    "{} sorts before {}, but was modified later, so either may have a key's newest row; {}",
                    newest.file.shown,
                    part.file.shown,
                    spell("give `file.order = name` or `file.order = time`")
                );
            }
            newest = std::cmp::max_by_key(newest, part, |own| time(own));
        }
    }
    Ok(())
}

pub struct LoadedOrder<'a> {
    /// For each argument's folder: the last argument that covers its own files, and the last that covers its
    /// subfolders.
    roots: HashMap<&'a str, [Option<usize>; 2]>,
    /// For each argument, the greatest loaded name of it or of a later argument. Files of earlier arguments count as
    /// older.
    last: Vec<Option<&'a str>>,
}

impl<'a> LoadedOrder<'a> {
    pub fn new<'f>(file_log: &'a FileLog, roots: &'a [InputRoot], seen: impl Iterator<Item = &'f InputFile>) -> Self {
        let mut order = Self { roots: HashMap::new(), last: vec![None; roots.len()] };
        for (argument, InputRoot { folder, is_deep }) in roots.iter().enumerate() {
            let [own, below] = order.roots.entry(folder.trim_end_matches('/')).or_default();
            (*own, *below) = (Some(argument), is_deep.then_some(argument).or(*below));
        }
        let mut arguments = HashMap::new();
        for file in seen {
            arguments.entry(file.name()).or_insert(file.argument);
        }
        for (name, record) in file_log.current().filter(|(_, record)| !record.has_no_rows) {
            if let Some(argument) = arguments.get(&Some(name)).copied().or_else(|| order.argument(name)) {
                order.last[argument] = later(order.last[argument], Some(order.place(name, record.was.as_deref())));
            }
        }
        for argument in (1..roots.len()).rev() {
            order.last[argument - 1] = later(order.last[argument - 1], order.last[argument]);
        }
        order
    }

    /// The last argument in whose folder a path lies.
    fn argument(&self, name: &str) -> Option<usize> {
        let folders = name.rmatch_indices('/').map(|(at, _)| &name[..at]).enumerate();
        folders.filter_map(|(height, folder)| self.roots.get(folder)?[height.min(1)]).max()
    }

    /// The name that a file sorts by. A file that was moved within the input keeps its place in the order.
    fn place<'n>(&self, name: &'n str, was: Option<&'n str>) -> &'n str {
        was.filter(|was| self.argument(was).is_some()).unwrap_or(name)
    }

    /// Finds a loaded file that sorts after `file`. `was` is the name that `file` was first loaded under, if it moved.
    pub fn overtaken_by(&self, file: &InputFile, was: Option<&str>) -> Option<&'a str> {
        let name = self.place(file.name()?, was);
        self.last[file.argument].filter(|last| natural_order(name, last).is_lt())
    }
}

fn later<'a>(a: Option<&'a str>, b: Option<&'a str>) -> Option<&'a str> {
    a.into_iter().chain(b).max_by(|a, b| natural_order(a, b))
}
