//! The simulated I/O threads of a run: scans, background jobs and the log.

use std::collections::BTreeMap;

use arrow::array::{RecordBatch, UInt32Array};
use arrow::compute::{concat_batches, take_record_batch};

use differential_deltalake_core::error::{Error, Result, bail, error};
use differential_deltalake_core::row::fingerprint::Fingerprinter;
use differential_deltalake_core::row::layout::Layout;
use rand::prelude::*;

use super::run::SimulatedRun;
use super::table::{Actions, SimulatedFiles};
use super::{Sabotage, World};
use crate::compaction::job::{BackgroundJob, JobResult, JobWork, RewriteTask, Rewritten};
use crate::compaction::row_remap::RowRemap;
use crate::log_requests::*;
use crate::message::*;

/// A file's rows, with the columns of `layout`.
pub fn read(world: &World, file: &DataFile, layout: &Layout) -> Result<RecordBatch> {
    assert!(
        world.table.data.contains_key(&file.path) || world.table.vacuumed.contains(&file.path),
        "{file:?} is not stored"
    );
    layout.recast(world.table.data.get(&file.path).ok_or_else(|| error!(Table, "{} was vacuumed", file.path))?)
}

impl SimulatedRun {
    pub(super) fn job(&self, job: &BackgroundJob, layout: &Layout, world: &mut World) -> Result<JobResult> {
        if world.draw_fault(0.03) {
            return Err(error!(Storage, "the job failed"));
        }
        match &job.work {
            JobWork::Compact(tasks) => self.rewrite(job, tasks, layout, world),
            JobWork::Prepare { tasks, changes } => {
                for changes in changes.iter() {
                    for file in changes.deleted.iter().map(|(file, _)| file).chain(&changes.inserted) {
                        read(world, file, layout)?;
                    }
                }
                self.rewrite(job, tasks, layout, world)
            }
            JobWork::BuildRun { files, .. } => self.build_run(files, layout, world),
            JobWork::StoreVectors(vectors) => {
                let stored = vectors.iter().map(|(id, vector)| {
                    world.vectors.push(vector.clone());
                    (
                        *id,
                        StoredVector {
                            file: world.vectors.len() as u128 - 1,
                            offset: 0,
                            size: 0,
                            cardinality: vector.len(),
                        },
                    )
                });
                Ok(JobResult { vectors: stored.collect(), ..JobResult::default() })
            }
            JobWork::MergeRuns(runs) => Ok(self.merge_runs(runs, world)),
            JobWork::MergeState(runs) => Ok(JobResult { state_run: world.merge_state(runs), ..JobResult::default() }),
            JobWork::DeleteRuns(runs) => {
                world.table.runs.retain(|id, _| runs.iter().all(|run| run.id != *id));
                Ok(JobResult::default())
            }
        }
    }

    /// Rewrites rows in any order, and into any number of files.
    fn rewrite(
        &self,
        job: &BackgroundJob,
        tasks: &[RewriteTask],
        layout: &Layout,
        world: &mut World,
    ) -> Result<JobResult> {
        let (mut done, mut number) = (JobResult::default(), 0);
        for task in tasks {
            let mut remap = RowRemap::new(task, job.owners);
            let inputs = task.iter().map(|live| read(world, &live.file, layout)).collect::<Result<Vec<_>>>()?;
            let rows = concat_batches(&layout.updates, &inputs).unwrap();
            let live = task.iter().enumerate().flat_map(|(nth, live)| {
                let first = remap.first_of(nth);
                (all_positions(live.file.rows) - &*live.dead).into_iter().map(move |at| first + at)
            });
            let (mut order, mut files) = (live.collect::<Vec<_>>(), Vec::new());
            order.shuffle(&mut world.rng);
            for from in order.chunks(if world.injects_faults { world.rng.random_range(2..20) } else { usize::MAX }) {
                number += 1;
                let (id, batch) = (
                    FileId::Rewritten { job: job.id, number },
                    take_record_batch(&rows, &UInt32Array::from(from.to_vec())).unwrap(),
                );
                remap.wrote(id, layout, &batch, from);
                files.push(self.describe(id, from.len(), task[0].file.group.clone()));
                world.table.data.insert(self.path(id), batch);
            }
            done.tasks.push(Rewritten { files, remap });
        }
        Ok(done)
    }

    pub(super) fn path(&self, id: FileId) -> String {
        format!("{}-{id:?}", self.generation)
    }

    pub(super) fn describe(&self, id: FileId, rows: usize, group: FileGroup) -> DataFile {
        DataFile::new(id, self.path(id), rows as u64, rows as u64, group)
    }

    pub(super) fn scan(&self, scan: &Scan, layout: &Layout, world: &World) -> (Vec<ScannedRows>, Vec<(FileId, Error)>) {
        let missing = scan.files.iter().filter_map(|live| Some((live.file.id, read(world, &live.file, layout).err()?)));
        let stored = scan.files.iter().filter_map(|live| Some((live, read(world, &live.file, layout).ok()?)));
        let files = stored.map(|(live, ref batch)| {
            let positions: Vec<_> = (0..batch.num_rows() as u32).filter(|row| !live.dead.contains(*row)).collect();
            let prints = |mut of: Fingerprinter| positions.iter().map(|row| of.row(*row as usize)).collect();
            let whole_rows = scan.whole_rows.then(|| prints(layout.whole_rows(0.., batch, self.seed)));
            ScannedRows {
                file: Some(live.file.id),
                keys: prints(layout.identities(batch, self.seed)),
                whole_rows: whole_rows.unwrap_or_default(),
                sequences: positions.iter().filter_map(|row| layout.sequence(batch, *row as usize)).collect(),
                positions,
                deleted_at: Vec::new(),
            }
        });
        let tombstones = scan.tombstones.iter().map(ScannedRows::of_tombstones);
        (files.chain(tombstones).collect(), missing.collect())
    }

    /// Simulates the log's answer to a request.
    pub(super) fn serve(&mut self, request: LogRequest, world: &mut World) -> Result<Option<LogReply>> {
        if let LogRequest::Put(Proposal { version, .. }) | LogRequest::Read(version) = request
            && self.has_lost_log(version, world)?
        {
            // The name is free, so a put succeeds and a read finds nothing.
            return Ok(Some(match request {
                LogRequest::Put(proposal) => {
                    self.proposed = Some((proposal, Actions::default()));
                    LogReply::Put(PutOutcome::Stored, 0)
                }
                _ => LogReply::Read(None),
            }));
        }
        Ok(Some(match request {
            LogRequest::Stage(mut staging) => {
                let store = |(state, frontier): &mut (StateChanges, i64)| {
                    let run = world.store_state(&std::mem::take(&mut state.updates), *frontier)?;
                    state.runs.push(run.clone());
                    Some(run)
                };
                let runs = Vec::from_iter(staging.state.as_mut().and_then(store));
                self.staged = Some(staging);
                LogReply::Staged(runs)
            }
            LogRequest::Put(proposal) => LogReply::Put(self.put(proposal, world), 0),
            LogRequest::Read(_) if world.sabotage == Some(Sabotage::StayBehind) && self.proposed.is_none() => {
                LogReply::Read(None)
            }
            LogRequest::Read(version) => LogReply::Read(self.read(version, world).map(Box::new)),
            LogRequest::Confirm => {
                let (proposal, actions) = self.proposed.take().unwrap();
                self.files.retain(|id, _| !proposal.removed.contains(id));
                self.files.extend(proposal.added.into_iter().map(|file| (file.id, file.path)));
                self.vectors.extend(actions.added);
                return Ok(None);
            }
            LogRequest::Close => LogReply::Closed,
        }))
    }

    /// Simulates the check that the log before `version` is still the table's. Returns true if sabotage hides that it
    /// is not.
    fn has_lost_log(&self, version: u64, world: &World) -> Result<bool> {
        let (is_replaced, is_cleaned) = (self.table != world.table.id, version < world.table.cleaned);
        if is_replaced && world.sabotage != Some(Sabotage::IgnoreReplacement) {
            bail!(Conflict, "the table was replaced");
        } else if is_cleaned && world.sabotage != Some(Sabotage::IgnoreCleanup) {
            bail!(Conflict, "the log was cleaned up");
        }
        Ok(is_cleaned)
    }

    fn put(&mut self, proposal: Proposal, world: &mut World) -> PutOutcome {
        assert!(!self.has_wrong_view, "a run commits though its restored view is wrong");
        let mut staged = self.staged.clone().unwrap();
        staged
            .vectors
            .extend(proposal.vectors.iter().map(|(id, stored)| (*id, world.vectors[stored.file as usize].clone())));
        let marked = staged.vectors.iter().filter(|(id, _)| proposal.added.iter().all(|file| file.id != **id));
        let removed = proposal.removed.iter().chain(marked.clone().map(|(id, _)| id)).map(|id| &self.files[id]);
        let removed: SimulatedFiles = removed.map(|path| (path.clone(), self.vectors[path].clone())).collect();
        let kept = marked.map(|(id, dead)| (self.files[id].clone(), dead.clone()));
        let carried = |id| staged.vectors.get(id).filter(|_| world.sabotage != Some(Sabotage::ForgetDeletes));
        let new = proposal.added.iter().map(|file| (file.path.clone(), carried(&file.id).cloned().unwrap_or_default()));
        let added: SimulatedFiles = kept.chain(new).collect();
        assert!(self.deleting.by_vector || staged.vectors.is_empty(), "a vector in a table that has none");
        let actions = Actions {
            operation: if proposal.epochs.is_some() { "SINK" } else { "COMPACT" },
            token: Some(staged.token),
            generation: Some(self.generation),
            epochs: proposal.epochs.clone(),
            first_new_epoch: self.durable,
            vector_limit: self.vector_limit.filter(|_| !staged.vectors.is_empty()),
            changes_data: proposal.epochs.is_some() && !(removed.is_empty() && added.is_empty()),
            undoes: false,
            removed,
            added,
            offsets: staged.offsets,
            tombstones: staged.tombstones,
            state: staged.state.map(|(state, _)| state),
        };
        let version = proposal.version;
        self.proposed = Some((proposal, actions.clone()));
        let unclear = match world.sabotage {
            Some(Sabotage::AssumeStored) => PutOutcome::Stored,
            _ => PutOutcome::Unclear(error!(Storage, "timed out")),
        };
        if world.draw_fault(0.15) {
            world.table.late.extend(world.rng.random_bool(0.7).then_some((version, actions)));
            return if world.rng.random_bool(0.3) { PutOutcome::Exists } else { unclear };
        }
        let stored = world.put(version, actions);
        if world.draw_fault(0.15) {
            unclear
        } else if stored && !world.draw_fault(0.1) {
            PutOutcome::Stored
        } else {
            PutOutcome::Exists
        }
    }

    fn read(&mut self, first: u64, world: &World) -> Option<LogEntry> {
        let (mut entry, mut changes) = (None::<LogEntry>, BTreeMap::new());
        for (version, actions) in (0..).zip(&world.table.log).skip(first as usize) {
            let entry = entry.get_or_insert_default();
            (entry.version, entry.operation) = (version, actions.operation.into());
            if actions.generation == Some(self.generation) {
                entry.token = actions.token.filter(|_| world.sabotage != Some(Sabotage::BlindRetry));
                return Some(std::mem::take(entry));
            }
            entry.claims = actions.operation == "CLAIM" && world.sabotage != Some(Sabotage::NoFencing);
            entry.changes_data |= actions.changes_data;
            if actions.undoes && !world.stream.mirrors() && world.sabotage != Some(Sabotage::IgnoreUndo) {
                entry.conflict = Some(error!(Conflict, "version {version} (RESTORE) undid commits"));
            }
            if entry.claims || entry.conflict.is_some() || (entry.changes_data && world.stream.mirrors()) {
                return Some(std::mem::take(entry));
            }
            if actions.operation == "ALTER" {
                self.deleting.change_feed ^= true;
                entry.deleting = Some(self.deleting);
                entry.table_spec =
                    (world.sabotage != Some(Sabotage::IgnoreColumn)).then(|| (*world.table.layout.table_spec).clone());
            }
            if actions.changes_data || world.sabotage != Some(Sabotage::IgnoreRewrites) {
                changes.extend(actions.removed.keys().map(|path| (path.clone(), None)));
                changes.extend(actions.added.iter().map(|(path, dead)| (path.clone(), Some(dead.clone()))));
            }
        }
        let mut entry = entry?;
        entry.removed =
            self.files.extract_if(.., |_, path| changes.get(path) == Some(&None)).map(|(id, _)| id).collect();
        let mut added: SimulatedFiles = changes.into_iter().filter_map(|(path, dead)| Some((path, dead?))).collect();
        self.vectors.extend(added.clone());
        added.retain(|path, _| !(world.sabotage == Some(Sabotage::IgnoreInserts) && path.starts_with("MERGE")));
        entry.added = adopt(world, &added, &mut self.files, &mut self.counter);
        Some(entry)
    }
}

pub fn adopt(
    world: &World,
    found: &SimulatedFiles,
    files: &mut BTreeMap<FileId, String>,
    counter: &mut u64,
) -> Vec<LiveFile> {
    let adopted = found.iter().filter(|(path, _)| !path.starts_with("APPEND")).map(|(path, dead)| {
        *counter += 1;
        let known = files.iter().find_map(|(id, known)| (known == path).then_some(*id));
        let (id, rows) = (known.unwrap_or(FileId::Found(*counter)), world.table.rows[path]);
        files.insert(id, path.clone());
        let file = DataFile::new(id, path.clone(), rows, rows, FileGroup::default());
        LiveFile { file, dead: dead.clone() }
    });
    adopted.collect()
}
