//! Chooses which of an input's files are to be read, and which bytes of each.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Instant;

use differential_deltalake_core::error::{Error, Result, bail, error};
use differential_deltalake_core::options::WriteMode;
use differential_deltalake_core::options::spell;
use differential_deltalake_formats::{Conventions, Extent, InferredFile, OnAmbiguous, OnChanged};

use super::file_log::{FileLog, LoadedFile};
use super::horizon::Unrecorded;
use super::input_file::{FileOrigin, FileRange, InputFile, hash_bytes};
use super::late::{self, LoadedOrder};
use super::left_out::{SkipReason, SkippedFiles};
use super::listing::{self, FoundFiles};
use super::matching::{FileMatch, FileMatcher, FileRelation};
use super::moved_files;
use super::rejects::Rejects;
use super::watcher::{DEFAULT_SETTLE, FileWatcher};
use crate::change_events::redelivery;
use crate::job::Observer;
use crate::settings::Settings;

pub struct FileSelector {
    pub paths: Vec<PathBuf>,
    pub(super) settings: Settings,
    /// The input's name, and the hash of the query that reads it.
    pub reader: (String, String),
    pub file_log: FileLog,
    /// Set if the job follows its inputs.
    pub watcher: Option<FileWatcher>,
    pub left_out: SkippedFiles,
    pub rejects: Rejects,
    /// The symbolic links of the last listing that are set aside.
    pub(super) broken_links: HashSet<String>,
    /// The error of each file that is set aside and may hold rows.
    pub(super) set_aside: BTreeMap<String, String>,
    /// The file log has forgotten the files from before this time. All times are in nanoseconds since 1970.
    pub forgotten_before: Option<u64>,
    /// When each file arrived that the last listing found new, and that has yet to settle.
    pub unsettled: Vec<u64>,
    /// When the oldest file began that the last listing found new, and that is to be loaded later.
    pub(super) oldest_held_back: Option<u64>,
    /// The files of the first listing that were loaded already.
    pub loaded: Vec<Rc<InputFile>>,
    /// The file range that was loaded last, and its epoch, if that file is still listed.
    pub latest: Option<(FileRange, u64)>,
    /// The names of the files that are being written, so that this run may lack some of their rows.
    unfinished: HashSet<String>,
    /// Whether the load replaces rows, and must wait for an open file that is still empty.
    awaits_empty_file: bool,
    /// Until a view that is restored has begun: the names under which the listed files were loaded.
    pub found: HashSet<String>,
    /// Set if such a view cannot go on from its stored state.
    pub reason_to_rebuild: Option<String>,
    /// The files that had given this input rows before the run.
    earlier: Vec<String>,
    /// Whether rows have been fed.
    pub has_begun: bool,
    has_polled: bool,
}

impl FileSelector {
    pub fn new(
        paths: Vec<PathBuf>,
        settings: Settings,
        reader: (String, String),
        file_log: FileLog,
        rejects: Rejects,
        follow: bool,
    ) -> Self {
        let (left_out, loaded, latest, unfinished, awaits_empty_file, has_begun, has_polled) = Default::default();
        let watcher = follow.then(FileWatcher::default);
        let is_own = |record: &LoadedFile| record.reader.as_ref().is_some_and(|own| *own == reader);
        let earlier = file_log.current().filter(|(_, own)| settings.restores_view() && is_own(own) && !own.has_no_rows);
        Self {
            earlier: earlier.map(|(name, _)| name.into()).collect(),
            paths,
            settings,
            reader,
            file_log,
            watcher,
            left_out,
            rejects,
            broken_links: HashSet::new(),
            set_aside: BTreeMap::new(),
            forgotten_before: None,
            unsettled: Vec::new(),
            oldest_held_back: None,
            loaded,
            latest,
            unfinished,
            awaits_empty_file,
            found: HashSet::new(),
            reason_to_rebuild: None,
            has_begun,
            has_polled,
        }
    }

    pub(super) fn is_in_name_order(&self) -> bool {
        self.settings.sink.write_mode.takes_commands() && self.settings.sink.sequence_column.is_none()
    }

    /// Whether the listed files replace rows, so that loading only some of them would remove too much.
    fn replaces_rows(&self) -> bool {
        self.settings.replaces_partitions() || (self.settings.sink.anew && !self.has_begun)
    }

    fn matcher<'a>(&'a self, file_log: &'a FileLog, seen: &'a HashSet<&'a str>) -> FileMatcher<'a> {
        let (replaced, found) = Default::default();
        let (takes_growth, repeats_rows) =
            (!self.settings.sink.replace_partitions, self.settings.sink.write_mode != WriteMode::Upsert);
        FileMatcher {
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

    /// Lists the input, and returns the file ranges that are not loaded yet, in order.
    pub fn poll(&mut self, conventions: &Conventions, observer: &dyn Observer) -> Result<Vec<FileRange>> {
        let (now, settle) = (Instant::now(), self.settings.files.settle.unwrap_or(DEFAULT_SETTLE));
        let archived = self.settings.restores_view().then_some(&self.file_log);
        let FoundFiles { mut files, roots, left_out, empty, broken_links } =
            listing::find(&self.paths, &self.settings, archived, self.watcher.is_some())?;
        self.forget_removed(&files);
        self.set_links_aside(broken_links, conventions, observer)?;
        self.awaits_empty_file = false;
        self.oldest_held_back = None;
        for mut file in
            empty.into_iter().filter(|_| self.settings.is_full_refresh() || self.settings.replaces_partitions())
        {
            file.check_open_writer(&self.settings.files, settle, now)?;
            // The file may also have been written since it was listed as empty.
            if file.is_open || file.signature.size > 0 {
                self.unfinished.extend(file.name().map(String::from));
                self.awaits_empty_file |= self.replaces_rows();
                if self.awaits_empty_file && self.watcher.is_none() {
                    return Err(still_written(&file));
                }
            }
        }
        self.left_out.keep_only(&left_out);
        for (shown, reason) in &left_out {
            self.left_out.add(shown, *reason, observer);
        }
        // A pipe can be read only once.
        let has_polled = std::mem::replace(&mut self.has_polled, true);
        files.retain(|file| !has_polled || !matches!(file.origin, FileOrigin::Pipe(_)));
        let in_order = self.is_in_name_order();
        let [mut files, others] = match &mut self.watcher {
            Some(watcher) => watcher.take(files, settle, in_order, now),
            None => [files, Vec::new()],
        };
        self.note_unsettled(&others);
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
        let mut readable = Vec::new();
        for mut file in files {
            let record = file.name().and_then(|name| self.file_log.get(name));
            let checked = match record {
                Some(record) if record.is_untouched(&file) => Ok(()),
                None if matches!(self.unrecorded(&file), Unrecorded::Forgotten) => {
                    self.left_out.add(&file.shown, SkipReason::Forgotten, observer);
                    continue;
                }
                _ => file.check_open_writer(&self.settings.files, settle, now),
            };
            match checked {
                Err(error) if self.sets_aside(&file, &error, conventions, observer)? => {}
                checked => readable.push(checked.map(|()| Rc::new(file))?),
            }
        }
        let files = readable;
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
            match self.unrecorded(file) {
                Unrecorded::Ambiguous(error) if matched.is_none() => {
                    if !self.sets_aside(file, &error, conventions, observer)? {
                        return Err(error.at(&file.shown));
                    }
                }
                _ => parts.extend(self.part(file, matched, is_unsettled, observer)?),
            }
        }
        // The unread end of a rotated log is older than the new file at its path.
        parts.sort_by_key(|part| part.was.is_none());
        if in_order && !parts.is_empty() {
            if self.settings.files.epoch_column.is_none() {
                late::arrange(&mut parts, self.settings.files.order)?;
            }
            let order = LoadedOrder::new(&self.file_log, &roots, all());
            let overtaken = |part: &FileRange| {
                Some((part.file.shown.clone(), order.overtaken_by(&part.file, part.was.as_deref())?.to_owned()))
            };
            for (shown, last) in parts.iter().filter_map(overtaken).collect::<Vec<_>>() {
                match self.settings.files.on_late {
                    OnAmbiguous::Error => bail!(
                        Data,
                        "{shown} has new rows, but sorts before {last}, which is loaded, so its older rows could replace \
                         newer ones; {}",
                        spell("give `file.on_late = load` if its rows are the newest, or `file.on_late = skip`")
                    ),
                    OnAmbiguous::Skip => {
                        parts.retain(|part| part.file.shown != shown);
                        self.left_out.add(&shown, SkipReason::Late, observer);
                    }
                    OnAmbiguous::Load => {}
                }
            }
        }
        self.hold_back(parts, is_unsettled, observer)
    }

    /// Notes which of the files that the watcher has not offered are new.
    fn note_unsettled(&mut self, others: &[InputFile]) {
        let is_waiting = |file: &&InputFile| self.watcher.as_ref().is_some_and(|own| own.is_waiting_for(&file.shown));
        let is_new = |file: &&InputFile| match file.name().and_then(|name| self.file_log.get(name)) {
            Some(record) => !record.is_untouched(file),
            None => !matches!(self.unrecorded(file), Unrecorded::Forgotten),
        };
        let new: Vec<_> = others.iter().filter(is_waiting).filter(is_new).map(|file| &file.signature).collect();
        self.oldest_held_back = new.iter().map(|own| own.began()).min();
        self.unsettled = new.iter().map(|own| own.arrived()).collect();
    }

    /// Files that replaced their partitions together must do so again when one of them is reloaded.
    fn with_siblings(
        &self,
        files: &[Rc<InputFile>],
        mut matches: Vec<Option<FileMatch>>,
    ) -> Result<Vec<Option<FileMatch>>> {
        if !self.settings.replaces_partitions() || self.settings.files.on_changed != OnChanged::Reload {
            return Ok(matches);
        }
        let epoch = |record: &LoadedFile| record.last_part.map(|(_, epoch)| epoch);
        let changed = matches.iter().flatten().filter(|matched| matched.relation == FileRelation::Changed);
        let epochs: HashSet<_> = changed.filter_map(|matched| epoch(&matched.record)).collect();
        let latest = self.file_log.current().filter_map(|(_, record)| epoch(record)).max();
        for (file, matched) in files.iter().zip(&mut matches) {
            let own =
                matched.as_ref().filter(|own| own.relation != FileRelation::Changed).and_then(|own| epoch(&own.record));
            match own.filter(|own| epochs.contains(own)) {
                None => {}
                own if own == latest => *matched = None,
                _ => bail!(
                    Data,
                    "a changed file was loaded together with {}, which may have rows of the same partitions; name only the \
                     changed file if it has all their rows, or else load copies of their files with {}",
                    file.shown,
                    spell("`file.on_duplicate = load`")
                ),
            }
        }
        Ok(matches)
    }

    /// The range of a file that is still to be read, if any.
    fn part(
        &mut self,
        file: &Rc<InputFile>,
        matched: Option<FileMatch>,
        is_unsettled: bool,
        observer: &dyn Observer,
    ) -> Result<Option<FileRange>> {
        let (whole, shown) = (FileRange::whole(file.clone()), &file.shown);
        let Some(FileMatch { name, record, relation, .. }) = matched else { return Ok(Some(whole)) };
        let has_moved = file.name() != Some(&name);
        let is_reloaded = relation == FileRelation::Changed && self.settings.files.on_changed == OnChanged::Reload;
        let is_of_other = record.reader.as_ref().is_some_and(|(input, _)| *input != self.reader.0);
        if self.settings.restores_view() && !self.has_begun {
            self.found.extend((relation != FileRelation::Changed).then(|| name.clone()));
            if is_reloaded || is_of_other {
                let what = if is_reloaded { "has changed" } else { "was read as another input" };
                self.reason_to_rebuild = Some(format!("{shown} {what}"));
                return Ok(None);
            }
        }
        let is_added = relation == FileRelation::Changed && self.settings.files.on_changed == OnChanged::Add;
        if is_added && self.settings.sink.stores_state {
            // A rebuild must still ask for the earlier delivery, and may find it in an archive.
            let earlier = format!("{name} (as of {})", chrono::DateTime::from_timestamp_nanos(record.modified as i64));
            self.file_log.note(&earlier, LoadedFile { id: None, ..record.clone() });
        }
        let (start, epoch) = record.last_part.unzip();
        let (was, start) = (
            record.was.or(has_moved.then_some(name)),
            start.filter(|_| matches!(relation, FileRelation::Same | FileRelation::Grown)).unwrap_or(0),
        );
        if let Some(epoch) = epoch.filter(|epoch| self.latest.as_ref().is_none_or(|(_, latest)| latest < epoch))
            && matches!(relation, FileRelation::Same | FileRelation::Grown)
        {
            self.latest = Some((FileRange { extent: (start..record.size).into(), ..whole.clone() }, epoch));
        }
        let reason = match (relation, record.through, self.settings.files.on_changed) {
            (FileRelation::Grown | FileRelation::GrownWithin, None, _) => {
                self.loaded.push(file.clone());
                let extent = Extent {
                    start: record.size,
                    end: file.length,
                    starts_in_content: relation == FileRelation::GrownWithin,
                };
                return Ok(Some(FileRange { extent, was, ..whole }));
            }
            (
                FileRelation::Same | FileRelation::Repacked | FileRelation::Grown | FileRelation::GrownWithin,
                through @ Some(_),
                _,
            ) => {
                return Ok(Some(FileRange { extent: (start..file.length).into(), through, was, ..whole }));
            }
            (FileRelation::Same | FileRelation::Repacked, ..) if file.is_open && file.length < file.signature.size => {
                SkipReason::OpenLastLine
            }
            (FileRelation::Same | FileRelation::Repacked, ..) if has_moved => SkipReason::Moved,
            (FileRelation::Same | FileRelation::Repacked, ..) => SkipReason::Loaded,
            (FileRelation::Changed, ..) if file.length == 0 => SkipReason::Open,
            // The file that was here may have been rotated to a name that has yet to settle.
            (FileRelation::Changed, ..) if is_unsettled => SkipReason::Waiting,
            (FileRelation::Changed, _, OnChanged::Skip) => SkipReason::Changed,
            (FileRelation::Changed, _, OnChanged::Reload) if self.settings.sink.stores_state => {
                bail!(Data, "{shown} has changed since the query read it; start again, which reads it as it is now")
            }
            (FileRelation::Changed, through, OnChanged::Reload) => return Ok(Some(FileRange { through, ..whole })),
            (FileRelation::Changed, _, OnChanged::Add) => return Ok(Some(whole)),
            (FileRelation::Changed, _, OnChanged::Error) if self.settings.sink.stores_state => bail!(
                Data,
                "{shown} has changed since it was read; {}",
                spell(
                    "give `file.on_changed = reload` if it replaces its earlier rows, `file.on_changed = add` if it is a \
                     new delivery, or `file.on_changed = skip`"
                )
            ),
            (FileRelation::Changed, Some(_), OnChanged::Error) => bail!(
                Data,
                "{shown} has changed since its first epochs were loaded; {}",
                spell("if only later rows changed, give `file.on_changed = reload` to go on after those epochs")
            ),
            (FileRelation::Changed, None, OnChanged::Error) => {
                bail!(
                    Data,
                    "{shown} has changed since it was loaded; {}",
                    spell("give `file.on_changed = skip` or `file.on_changed = reload`")
                )
            }
        };
        if !self.has_begun && relation != FileRelation::Changed {
            self.loaded.push(file.clone());
        }
        self.leave_out(file, reason, observer);
        Ok(None)
    }

    /// Skips a file. If the reason is temporary, the file watcher offers it again later.
    pub fn leave_out(&mut self, file: &InputFile, reason: SkipReason, observer: &dyn Observer) {
        self.left_out.add(&file.shown, reason, observer);
        if matches!(reason, SkipReason::Open | SkipReason::OpenLastLine | SkipReason::Waiting) {
            let is_needed = self.replaces_rows();
            if let Some(watcher) = &mut self.watcher {
                watcher.retry(&file.shown, is_needed, Instant::now());
            }
            self.unfinished.extend(file.name().map(String::from));
            self.oldest_held_back = self.oldest_held_back.into_iter().chain([file.signature.began()]).min();
        }
    }

    /// Holds back the files that are being written and cannot be loaded in part, and the files that must follow them.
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
        let by_epochs = self.settings.files.epoch_column.is_some() && !self.settings.is_full_refresh();
        let (mut is_held, mut kept) =
            (open.is_some() || (is_unsettled && self.settings.replaces_partitions()), Vec::new());
        for part in parts {
            let file = part.file.clone();
            match () {
                // The last epoch of a file that is being written may not be whole.
                () if file.is_open && (is_held || by_epochs || file.length == 0) => {
                    self.leave_out(&file, SkipReason::Open, observer)
                }
                () if is_held => self.leave_out(&file, SkipReason::Waiting, observer),
                () => kept.push(part),
            }
            is_held |= file.is_open && (by_epochs || self.is_in_name_order());
        }
        Ok(kept)
    }

    /// Adds a planned range to the file log, and returns the record that is to be committed with it.
    pub fn record_planned(
        &mut self,
        FileRange { file, extent, was, .. }: &FileRange,
        inferred: &InferredFile,
        observer: &dyn Observer,
    ) -> Result<Option<LoadedFile>> {
        self.left_out.read(&file.shown);
        let Some(name) = file.name() else { return Ok(None) };
        if file.length < file.signature.size {
            self.leave_out(file, SkipReason::OpenLastLine, observer);
        } else if file.is_open && self.watcher.is_none() {
            self.unfinished.insert(name.into());
        }
        let before = self.file_log.get(name).filter(|_| extent.start > 0);
        let has_rows = inferred.has_rows || inferred.has_truncate;
        let (last_event, snapshot) = before.map(|own| (own.last_event.clone(), own.snapshot)).unwrap_or_default();
        let (has_no_rows, last_part) =
            (!has_rows && before.is_none_or(|own| own.has_no_rows), before.and_then(|own| own.last_part));
        let (xxh3, reader, was) = (file.hash()?.into(), Some(self.reader.clone()), was.clone());
        let head = matches!(file.origin, FileOrigin::Local(_))
            .then(|| file.head())
            .transpose()?
            .map(|(head, _)| hash_bytes(&head));
        let record =
            LoadedFile { size: file.length, head, xxh3, reader, was, has_no_rows, last_part, ..LoadedFile::default() }
                .with_signature(&file.signature);
        let mut record = LoadedFile { last_event, snapshot, ..record };
        redelivery::remember(&inferred.positions, &mut record);
        self.file_log.add(name, record.clone());
        Ok(Some(record))
    }

    /// The names in `earlier` of the files that are among `parts`, whether unchanged, grown or to be reloaded.
    pub fn present<'a>(
        &self,
        earlier: &FileLog,
        parts: impl Iterator<Item = &'a FileRange>,
    ) -> Result<HashSet<String>> {
        let files: Vec<_> = parts.map(|part| &*part.file).collect();
        let seen = files.iter().filter_map(|file| file.name()).collect();
        let matches = self.matcher(earlier, &seen).run(&files, &[])?.into_iter().flatten();
        let reloads = self.settings.files.on_changed == OnChanged::Reload;
        Ok(matches
            .filter(|matched| reloads || matched.relation != FileRelation::Changed)
            .map(|matched| matched.name)
            .collect())
    }

    /// Refuses a view's input that covers none of its earlier files. Its files may add to those, or replace them.
    pub fn check_same_input(&self) -> Result<()> {
        let is_same = |path: &PathBuf| listing::names_any(path, self.earlier.iter().map(String::as_str));
        match self.earlier.first().filter(|_| self.found.is_empty() && self.settings.files.on_changed != OnChanged::Add)
        {
            Some(name) if !self.paths.iter().any(is_same) => bail!(
                Data,
                "`{}` was read from {name}, and is now given other paths; {}",
                self.reader.0,
                spell(
                    "give `file.on_changed = add` if their rows add to the earlier ones, or run once with \
                     `on_restart = reconcile` if they replace them"
                )
            ),
            _ => Ok(()),
        }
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
