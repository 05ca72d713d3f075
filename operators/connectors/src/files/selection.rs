//! Chooses which of an input's files are to be read, and which bytes of each.

use std::collections::HashSet;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Instant;

use differential_deltalake_core::error::{Error, Result, bail, error};
use differential_deltalake_core::options::WriteMode;
use differential_deltalake_formats::{Extent, OnChanged, OnDoubt};

use super::file_log::{FileLog, LoadedFile};
use super::input_file::{FileRange, InputFile, Origin, hash_bytes};
use super::late::LoadedOrder;
use super::left_out::{LeftOut, Reason};
use super::listing::{self, FoundFiles};
use super::matching::{Match, Matcher, Relation};
use super::moved_files;
use super::watcher::{FileWatcher, SETTLE};
use crate::job::{Observer, Settings};

pub struct Selector {
    pub paths: Vec<PathBuf>,
    settings: Settings,
    /// The input's name, and the hash of the query that reads it.
    pub reader: (String, String),
    pub file_log: FileLog,
    /// If it follows.
    pub watcher: Option<FileWatcher>,
    pub left_out: LeftOut,
    /// The loaded files that the first look saw.
    pub loaded: Vec<Rc<InputFile>>,
    /// The part that was loaded last, and its epoch, if that file is still seen.
    pub latest: Option<(FileRange, u64)>,
    /// The names of the files that were passed over only because they are being written.
    unfinished: HashSet<String>,
    /// Whether rows are to be replaced, and a file that a program has open is still empty.
    awaits_empty_file: bool,
    /// Whether rows have been fed.
    pub has_begun: bool,
    has_looked: bool,
}

impl Selector {
    pub fn new(
        paths: Vec<PathBuf>,
        settings: Settings,
        reader: (String, String),
        file_log: FileLog,
        follow: bool,
    ) -> Self {
        let (left_out, loaded, latest, unfinished, awaits_empty_file, has_begun, has_looked) = Default::default();
        let watcher = follow.then(FileWatcher::default);
        Self {
            paths,
            settings,
            reader,
            file_log,
            watcher,
            left_out,
            loaded,
            latest,
            unfinished,
            awaits_empty_file,
            has_begun,
            has_looked,
        }
    }

    fn is_in_name_order(&self) -> bool {
        self.settings.sink.write_mode == WriteMode::Upsert && self.settings.sink.sequence_column.is_none()
    }

    /// Whether the files of a look replace rows, so that a part of them would remove too much.
    fn replaces_rows(&self) -> bool {
        self.settings.replaces_partitions() || (self.settings.sink.anew && !self.has_begun)
    }

    fn matcher<'a>(&'a self, file_log: &'a FileLog, seen: &'a HashSet<&'a str>) -> Matcher<'a> {
        let (replaced, found) = Default::default();
        let (takes_growth, repeats_rows) =
            (!self.settings.sink.replace_partitions, self.settings.sink.write_mode != WriteMode::Upsert);
        Matcher {
            file_log,
            seen,
            options: &self.settings.files,
            input: &self.reader.0,
            takes_growth,
            repeats_rows,
            replaced,
            found,
        }
    }

    /// Looks for files, and gives the parts that are not loaded, in order.
    pub fn look(&mut self, observer: &dyn Observer) -> Result<Vec<FileRange>> {
        let (now, settle) = (Instant::now(), self.settings.files.settle.unwrap_or(SETTLE));
        let FoundFiles { mut files, roots, left_out, empty } =
            listing::find(&self.paths, &self.settings, self.watcher.is_some())?;
        self.awaits_empty_file = false;
        for mut file in
            empty.into_iter().filter(|_| self.settings.is_whole_view() || self.settings.replaces_partitions())
        {
            file.look_for_writer(&self.settings.files, settle, now)?;
            // It may also have been written in this moment.
            if file.is_open || file.stamp.size > 0 {
                self.unfinished.extend(file.name().map(String::from));
                self.awaits_empty_file |= self.replaces_rows();
                if self.awaits_empty_file && self.watcher.is_none() {
                    return Err(still_written(&file));
                }
            }
        }
        self.left_out.keep_only(&left_out);
        left_out.iter().for_each(|(shown, reason)| self.left_out.add(shown, *reason, observer));
        // A pipe gives its bytes once.
        let has_looked = std::mem::replace(&mut self.has_looked, true);
        files.retain(|file| !has_looked || !matches!(file.origin, Origin::Pipe(_)));
        let in_order = self.is_in_name_order();
        let [mut files, others] = match &mut self.watcher {
            Some(watcher) => watcher.take(files, settle, in_order, now),
            None => [files, Vec::new()],
        };
        if files.is_empty() {
            return Ok(Vec::new());
        }
        let mut named = HashSet::new();
        if self.settings.resumes() {
            for repeated in files.extract_if(.., |file| file.name().is_some_and(|name| !named.insert(name.to_owned())))
            {
                observer.note(&format!("skipping {}: it is already loaded", repeated.shown));
            }
        }
        for file in &mut files {
            if !file.name().and_then(|name| self.file_log.get(name)).is_some_and(|record| record.is_untouched(file)) {
                file.look_for_writer(&self.settings.files, settle, now)?;
            }
        }
        let files: Vec<_> = files.into_iter().map(Rc::new).collect();
        let all = || files.iter().map(|file| &**file).chain(&others);
        let seen = all().filter_map(InputFile::name).collect();
        let matches =
            self.matcher(&self.file_log, &seen).run(&files.iter().map(|file| &**file).collect::<Vec<_>>(), &others)?;
        let is_unsettled =
            self.awaits_empty_file || self.watcher.as_ref().is_some_and(|watcher| watcher.is_waiting(false));
        let matches = moved_files::accept(&mut self.file_log, &files, matches, &self.reader.1, &self.settings)?;
        let mut parts = Vec::new();
        let matches = self.with_siblings(&files, matches)?;
        for (file, matched) in files.iter().zip(matches) {
            parts.extend(self.part(file, matched, is_unsettled, observer)?);
        }
        // The rest of a log that was rotated is older than the file in its place.
        parts.sort_by_key(|part| part.was.is_none());
        if in_order && !parts.is_empty() {
            let order = LoadedOrder::new(&self.file_log, &roots, all());
            let late = |part: &FileRange| {
                Some((part.file.shown.clone(), order.overtaken_by(&part.file, part.was.as_deref())?.to_owned()))
            };
            for (shown, last) in parts.iter().filter_map(late).collect::<Vec<_>>() {
                match self.settings.files.on_late {
                    OnDoubt::Error => bail!(
                        Data,
                        "{shown} has new rows, but sorts before {last}, which is loaded, so its older rows could replace \
                         newer ones; give `--on-late load` if its rows are the newest, or `--on-late skip`"
                    ),
                    OnDoubt::Skip => {
                        parts.retain(|part| part.file.shown != shown);
                        self.left_out.add(&shown, Reason::Late, observer);
                    }
                    OnDoubt::Load => {}
                }
            }
        }
        self.hold_back(parts, is_unsettled, observer)
    }

    /// Files that replaced their partitions together must do so again when one of them is reloaded.
    fn with_siblings(&self, files: &[Rc<InputFile>], mut matches: Vec<Option<Match>>) -> Result<Vec<Option<Match>>> {
        if !self.settings.replaces_partitions() || self.settings.files.on_changed != OnChanged::Reload {
            return Ok(matches);
        }
        let epoch = |record: &LoadedFile| record.last_part.map(|(_, epoch)| epoch);
        let changed = matches.iter().flatten().filter(|matched| matched.relation == Relation::Changed);
        let epochs: HashSet<_> = changed.filter_map(|matched| epoch(&matched.record)).collect();
        let latest = self.file_log.current().filter_map(|(_, record)| epoch(record)).max();
        for (file, matched) in files.iter().zip(&mut matches) {
            let own =
                matched.as_ref().filter(|own| own.relation != Relation::Changed).and_then(|own| epoch(&own.record));
            match own.filter(|own| epochs.contains(own)) {
                None => {}
                own if own == latest => *matched = None,
                _ => bail!(
                    Data,
                    "a changed file was loaded together with {}, which may have rows of the same partitions; name only the \
                     changed file if it has all their rows, or else load copies of their files with `--on-duplicate load`",
                    file.shown
                ),
            }
        }
        Ok(matches)
    }

    /// What is to be read of a file.
    fn part(
        &mut self,
        file: &Rc<InputFile>,
        matched: Option<Match>,
        is_unsettled: bool,
        observer: &dyn Observer,
    ) -> Result<Option<FileRange>> {
        let (whole, shown) = (FileRange::whole(file.clone()), &file.shown);
        let Some(Match { name, record, relation, .. }) = matched else { return Ok(Some(whole)) };
        let has_moved = file.name() != Some(&name);
        let (start, epoch) = record.last_part.unzip();
        let (was, start) = (
            record.was.or(has_moved.then_some(name)),
            start.filter(|_| matches!(relation, Relation::Same | Relation::Grown)).unwrap_or(0),
        );
        if let Some(epoch) = epoch.filter(|epoch| self.latest.as_ref().is_none_or(|(_, latest)| latest < epoch))
            && matches!(relation, Relation::Same | Relation::Grown)
        {
            self.latest = Some((FileRange { extent: (start..record.size).into(), ..whole.clone() }, epoch));
        }
        let reason = match (relation, record.through, self.settings.files.on_changed) {
            (Relation::Grown | Relation::GrownWithin, None, _) => {
                self.loaded.push(file.clone());
                let extent = Extent {
                    start: record.size,
                    end: file.length,
                    starts_in_content: relation == Relation::GrownWithin,
                };
                return Ok(Some(FileRange { extent, was, ..whole }));
            }
            (Relation::Same | Relation::Repacked | Relation::Grown | Relation::GrownWithin, through @ Some(_), _) => {
                return Ok(Some(FileRange { extent: (start..file.length).into(), through, was, ..whole }));
            }
            (Relation::Same | Relation::Repacked, ..) if file.is_open && file.length < file.stamp.size => {
                Reason::OpenLastLine
            }
            (Relation::Same | Relation::Repacked, ..) if has_moved => Reason::Moved,
            (Relation::Same | Relation::Repacked, ..) => Reason::Loaded,
            (Relation::Changed, ..) if file.length == 0 => Reason::Open,
            // The file that was here may have been rotated to a name that has yet to settle.
            (Relation::Changed, ..) if is_unsettled => Reason::Waiting,
            (Relation::Changed, _, OnChanged::Skip) => Reason::Changed,
            (Relation::Changed, _, OnChanged::Reload) if self.settings.sink.reconcile_is_implied => {
                bail!(Data, "{shown} has changed since the query read it; start again, which reads it as it is now")
            }
            (Relation::Changed, through, OnChanged::Reload) => return Ok(Some(FileRange { through, ..whole })),
            (Relation::Changed, Some(_), OnChanged::Error) => bail!(
                Data,
                "{shown} has changed since its first epochs were loaded; if only later rows changed, give `--on-changed \
                 reload` to go on after those epochs"
            ),
            (Relation::Changed, None, OnChanged::Error) => {
                bail!(
                    Data,
                    "{shown} has changed since it was loaded; give `--on-changed skip` or `--on-changed reload`"
                )
            }
        };
        if !self.has_begun && relation != Relation::Changed {
            self.loaded.push(file.clone());
        }
        self.leave_out(file, reason, observer);
        Ok(None)
    }

    /// A follower looks at the file again later, if the reason may pass.
    pub fn leave_out(&mut self, file: &InputFile, reason: Reason, observer: &dyn Observer) {
        self.left_out.add(&file.shown, reason, observer);
        if matches!(reason, Reason::Open | Reason::OpenLastLine | Reason::Waiting) {
            let is_needed = self.replaces_rows();
            self.watcher.iter_mut().for_each(|watcher| watcher.retry(&file.shown, is_needed, Instant::now()));
            self.unfinished.extend(file.name().map(String::from));
        }
    }

    /// Takes out the files that are being written and cannot be loaded in part, and those that must come after them.
    fn hold_back(
        &mut self,
        parts: Vec<FileRange>,
        is_unsettled: bool,
        observer: &dyn Observer,
    ) -> Result<Vec<FileRange>> {
        let open = parts.iter().find(|part| part.file.is_open).filter(|_| self.replaces_rows());
        if let (Some(FileRange { file, .. }), None) = (open, &self.watcher) {
            return Err(still_written(file));
        }
        let by_epochs = self.settings.files.epoch_column.is_some() && !self.settings.is_whole_view();
        let (mut is_held, mut kept) =
            (open.is_some() || (is_unsettled && self.settings.replaces_partitions()), Vec::new());
        for part in parts {
            let file = part.file.clone();
            match () {
                // The last epoch of a file that is being written may not be whole.
                () if file.is_open && (is_held || by_epochs || file.length == 0) => {
                    self.leave_out(&file, Reason::Open, observer)
                }
                () if is_held => self.leave_out(&file, Reason::Waiting, observer),
                () => kept.push(part),
            }
            is_held |= file.is_open && (by_epochs || self.is_in_name_order());
        }
        Ok(kept)
    }

    /// Enters a part that is planned in the ledger, and gives the record that is to be committed with it.
    pub fn enter(
        &mut self,
        FileRange { file, extent, was, .. }: &FileRange,
        has_rows: bool,
        observer: &dyn Observer,
    ) -> Result<Option<LoadedFile>> {
        self.left_out.read(&file.shown);
        let Some(name) = file.name() else { return Ok(None) };
        if file.length < file.stamp.size {
            self.leave_out(file, Reason::OpenLastLine, observer);
        }
        let before = self.file_log.get(name).filter(|_| extent.start > 0);
        let (has_no_rows, last_part) =
            (!has_rows && before.is_none_or(|own| own.has_no_rows), before.and_then(|own| own.last_part));
        let (xxh3, reader, was) = (file.hash()?.into(), Some(self.reader.clone()), was.clone());
        let head = matches!(file.origin, Origin::Local(_))
            .then(|| file.head())
            .transpose()?
            .map(|(head, _)| hash_bytes(&head));
        let record =
            LoadedFile { size: file.length, head, xxh3, reader, was, has_no_rows, last_part, ..LoadedFile::default() }
                .stamped(&file.stamp);
        self.file_log.add(name, record.clone());
        Ok(Some(record))
    }

    /// The names in `earlier` of the files that are among `parts`, unchanged or grown.
    pub fn present<'a>(
        &self,
        earlier: &FileLog,
        parts: impl Iterator<Item = &'a FileRange>,
    ) -> Result<HashSet<String>> {
        let files: Vec<_> = parts.map(|part| &*part.file).collect();
        let seen = files.iter().filter_map(|file| file.name()).collect();
        let matches = self.matcher(earlier, &seen).run(&files, &[])?.into_iter().flatten();
        Ok(matches.filter(|matched| matched.relation != Relation::Changed).map(|matched| matched.name).collect())
    }

    pub fn is_unfinished(&self, name: &str) -> bool {
        self.unfinished.contains(name)
    }

    /// Whether a file that was there from the start has yet to settle.
    pub fn is_settling(&self) -> bool {
        self.awaits_empty_file || self.watcher.as_ref().is_some_and(|watcher| watcher.is_waiting(true))
    }
}

fn still_written(file: &InputFile) -> Error {
    error!(
        Data,
        "{} is still being written, and a part of it would replace rows; load it once it is complete", file.shown
    )
}
