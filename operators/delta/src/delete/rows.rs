//! Finds the rows that a delete removes, and commits that.
//!
//! The commit removes exactly the rows that meet the condition in the version before it. So each attempt first takes in
//! what other writers have committed, and does again only the work for the files that they changed.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::{DEFAULT_FILE_SIZE, SinkConfig};
use differential_deltalake_core::row::layout::Layout;
use differential_deltalake_engine::compaction::job::ChangedRows;
use differential_deltalake_engine::log_requests::{DELETE, PROGRESS};
use differential_deltalake_engine::message::{DataFile, FileId, LiveFile};
use roaring::RoaringBitmap;

use super::condition::Condition;
use super::streams::{self, DeletedKeys, Stream};
use super::{Delete, Deleted};
use crate::committer_io::{RECHECK_STAGED_AFTER_MS, check_staged};
use crate::compaction::rewrite::Rewriter;
use crate::data_files::encode;
use crate::log::actions::{Action, Add, Provenance};
use crate::log::head::TableHead;
use crate::log::live_files::LiveFiles;
use crate::runtime;
use crate::store::Store;

/// The rows that one data file loses.
struct FileDelete {
    /// With all its dead rows after the delete.
    live: LiveFile,
    rows: RoaringBitmap,
    /// Whether its other rows are written again, in place of a deletion vector.
    is_copied: bool,
}

/// What has been read and stored for a [`FileDelete`].
struct Prepared {
    /// The deleted rows that it was made for, and those that its copies leave out.
    of: (RoaringBitmap, Option<Arc<RoaringBitmap>>),
    copies: Vec<DataFile>,
    change_files: Vec<DataFile>,
    /// For each stream.
    keys: Vec<DeletedKeys>,
}

/// A delete's work, for as long as the table has the same columns and streams.
struct RowDeleter<'a> {
    delete: &'a Delete,
    store: &'a Store,
    layout: Layout,
    streams: Vec<Stream>,
    condition: Condition,
    /// By path, the rows of each file that has been searched which meet the condition.
    found: HashMap<String, RoaringBitmap>,
    prepared: HashMap<String, Prepared>,
    begun: i64,
}

pub fn delete(delete: &Delete, store: &Store, head: &mut TableHead) -> Result<Deleted> {
    loop {
        let mut deleter = RowDeleter::new(delete, store, head)?;
        let files = deleter.plan(head)?;
        if delete.dry_run {
            return Ok(deleter.summary(&files));
        }
        // Do the long part before the race for a version begins.
        deleter.prepare(&files)?;
        head.prepare()?;
        while deleter.suits(head)? {
            let files = deleter.plan(head)?;
            deleter.prepare(&files)?;
            if deleter.try_commit(head, &files)? {
                return Ok(deleter.summary(&files));
            }
        }
    }
}

impl<'a> RowDeleter<'a> {
    fn new(delete: &'a Delete, store: &'a Store, head: &TableHead) -> Result<Self> {
        let table_spec = head.table_metadata.table_spec()?;
        let streams = streams::app_ids(head).into_iter().map(|own| Stream::read(store, head, own, &table_spec));
        let streams = streams.collect::<Result<_>>()?;
        let target_file_size = head.table_metadata.target_file_size().unwrap_or(DEFAULT_FILE_SIZE);
        let layout = Layout::new(table_spec, SinkConfig { target_file_size, ..SinkConfig::new(&delete.location) })?;
        let condition = Condition::new(&delete.condition, head.table_metadata.layout()?)?;
        let (found, prepared, begun) = (HashMap::new(), HashMap::new(), runtime::now());
        Ok(Self { delete, store, layout, streams, condition, found, prepared, begun })
    }

    fn suits(&self, head: &TableHead) -> Result<bool> {
        let is_known = |app_id: &String| self.streams.iter().any(|own| own.app_id == *app_id);
        Ok(head.table_metadata.table_spec()? == *self.layout.table_spec && streams::app_ids(head).iter().all(is_known))
    }

    /// Searches the files that are new to it.
    fn search(&mut self, head: &TableHead) -> Result<()> {
        let mut candidates = Vec::new();
        for (path, add) in &head.files {
            if !self.found.contains_key(path) {
                self.found.insert(path.clone(), RoaringBitmap::new());
                candidates.extend(self.condition.candidate(add)?);
            }
        }
        let stage = self.delete.listener.stage("finding rows", candidates.len() as u64);
        let found = self.condition.find(self.store, &candidates, &|| stage.advance(1))?;
        self.found.extend(candidates.into_iter().map(|file| file.path).zip(found));
        Ok(())
    }

    /// What the delete does to the files of `head`.
    fn plan(&mut self, head: &TableHead) -> Result<Vec<FileDelete>> {
        self.search(head)?;
        let adds: BTreeMap<_, _> = head.files.iter().filter(|(path, _)| !self.found[*path].is_empty()).collect();
        let adds = adds.into_values().cloned().collect();
        let with_vectors = head.files.values().filter(|add| add.deletion_vector.is_some()).count();
        let mut spare_vectors =
            self.layout.options.max_files_with_vectors.map_or(usize::MAX, |most| most.saturating_sub(with_vectors));
        let mut files = self.store.block(LiveFiles::default().adopt(self.store, &self.layout, adds))?;
        // The largest files get the vectors that are left.
        files.sort_by_key(|live| std::cmp::Reverse(live.file.size));
        let mut all = Vec::new();
        for LiveFile { file, dead } in files {
            let (rows, had_vector) = (&self.found[&file.path] - &*dead, !dead.is_empty());
            if rows.is_empty() {
                continue;
            }
            let live = LiveFile { dead: Arc::new(&*dead | &rows), file };
            let takes_vector = head.table_metadata.has_vectors() && (had_vector || spare_vectors > 0);
            let keeps_rows = live.live_rows() > 0;
            spare_vectors -= usize::from(takes_vector && keeps_rows && !had_vector);
            all.push(FileDelete { live, rows, is_copied: keeps_rows && !takes_vector });
        }
        if !all.is_empty() {
            // A mirror that another stream has written over is one no longer.
            let latest = streams::app_ids(head).pop();
            self.streams
                .iter()
                .filter(|own| Some(&own.app_id) == latest.as_ref())
                .try_for_each(Stream::check_no_mirror)?;
            if head.table_metadata.is_append_only() {
                bail!(Table, "the table has `delta.appendOnly`, so no row can be deleted; turn that off first");
            }
        }
        Ok(all)
    }

    /// Stores the copies and the change files that `files` need, and reads their keys.
    fn prepare(&mut self, files: &[FileDelete]) -> Result<()> {
        let (store, layout, mut before) = (self.store, &self.layout, std::mem::take(&mut self.prepared));
        let stage = self.delete.listener.stage("deleting rows", files.len() as u64);
        let mut number = 0;
        let new_id = &mut || {
            number += 1;
            FileId::Rewritten { job: 0, number }
        };
        let mut rewriter = Rewriter { store, layout, owners: None, new_id, on_rows: &|_| Ok(()) };
        for FileDelete { live, rows, is_copied } in files {
            let (file, of) = (&live.file, (rows.clone(), is_copied.then(|| live.dead.clone())));
            let prepared = match before.get(&file.path).filter(|own| own.of == of) {
                Some(_) => before.remove(&file.path).expect("it was just seen"),
                None => {
                    let changes = ChangedRows { deleted: vec![(file.clone(), rows.clone())], ..ChangedRows::default() };
                    let copies = is_copied.then(|| rewriter.rewrite(&vec![live.clone()], false)).transpose()?;
                    let change_files = layout.table_spec.change_feed.then(|| rewriter.change_files(&changes));
                    Prepared {
                        of,
                        copies: copies.map(|own| own.files).unwrap_or_default(),
                        change_files: change_files.transpose()?.unwrap_or_default(),
                        keys: self.streams.iter().map(|own| own.keys(store, file, rows)).collect::<Result<_>>()?,
                    }
                }
            };
            self.prepared.insert(file.path.clone(), prepared);
            stage.advance(1);
        }
        let mut unused = before.values().flat_map(|own| own.copies.iter().chain(&own.change_files));
        unused.try_for_each(|file| store.block(store.delete(&file.path)))
    }

    /// Makes one attempt, and returns whether the delete is done.
    fn try_commit(&mut self, head: &mut TableHead, files: &[FileDelete]) -> Result<bool> {
        let (store, now, mut actions) = (self.store, runtime::now(), Vec::new());
        for (nth, stream) in self.streams.iter_mut().enumerate() {
            let keys = self.prepared.values().flat_map(|own| &own.keys[nth]).copied().collect();
            actions.extend(stream.stage((store, head), &keys, self.delete.purge, now)?);
        }
        if files.is_empty() && actions.is_empty() {
            return Ok(true);
        }
        let (mut added, mut with_vectors) = (Vec::new(), Vec::new());
        for FileDelete { live, is_copied, .. } in files {
            let (old, prepared) = (head.files[&live.file.path].clone(), &self.prepared[&live.file.path]);
            actions.push(Action::Remove(old.remove(now, true)));
            actions.extend(prepared.change_files.iter().map(|file| Action::Cdc(encode::cdc(&self.layout, file))));
            for copy in &prepared.copies {
                added.push(head.with_row_ids(encode::add(&self.layout, copy, now, true), copy.rows));
            }
            if !is_copied && live.live_rows() > 0 {
                let add = head.with_row_ids(Add { data_change: true, ..old }, live.file.rows);
                with_vectors.push((add, live.file.rows, &*live.dead));
            }
        }
        if now - self.begun > RECHECK_STAGED_AFTER_MS {
            let stored = self.prepared.values().flat_map(|own| own.copies.iter().chain(&own.change_files));
            store.block(check_staged(store, stored.map(|file| file.path.as_str())))?;
        }
        added.extend(head.stage_vectors(with_vectors)?);
        actions.extend(added.iter().map(Action::Add));
        let provenance = Provenance { rows_removed: self.summary(files).rows, ..Provenance::default() };
        head.try_commit(if files.is_empty() { PROGRESS } else { DELETE }, provenance, actions)
    }

    fn summary(&self, files: &[FileDelete]) -> Deleted {
        let named = |is_wanted: fn(&Stream) -> bool| {
            self.streams.iter().filter(|own| is_wanted(own)).map(|own| own.app_id.clone()).collect()
        };
        Deleted {
            rows: files.iter().map(|own| own.rows.len()).sum(),
            streams_with_tombstones: if files.is_empty() { Vec::new() } else { named(Stream::has_sequence) },
            streams_with_state: named(|own| own.manifest.state.is_some()),
            ..Deleted::default()
        }
    }
}
