//! The simulated stored index: runs that outlive a sink's run, and that are sometimes lost.

use std::collections::{BTreeSet, HashSet};

use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::row::fingerprint::Fingerprint;
use differential_deltalake_core::row::layout::Layout;
use rand::prelude::*;

use super::io::read;
use super::run::SimulatedRun;
use super::{Sabotage, World};
use crate::compaction::job::JobResult;
use crate::message::*;

/// A fingerprint, the number of its row, and its sequence.
type Entry = (Fingerprint, u64, i128);

pub struct SimulatedIndexRun {
    pub run: IndexRun,

    /// `None` once it is damaged.
    entries: Option<Vec<Entry>>,
}

impl World {
    pub fn damage_run(&mut self) {
        if let Some(stored) = self.table.runs.values_mut().choose(&mut self.rng) {
            stored.entries = None;
        }
    }

    fn entries(&self, run: &IndexRun) -> Option<&Vec<Entry>> {
        self.table.runs.get(&run.id)?.entries.as_ref()
    }
}

/// A run of these files that has no entry yet.
fn new_run(files: impl Iterator<Item = LiveFile>) -> IndexRun {
    let mut next = 0;
    let files = files.map(|LiveFile { file, dead }| {
        next += file.rows;
        RunFile { first: next - file.rows, file, omitted: dead }
    });
    IndexRun { files: files.collect(), ..IndexRun::default() }
}

impl SimulatedRun {
    fn read_entries(&self, run: &IndexRun, layout: &Layout, world: &World) -> Result<Vec<Entry>> {
        let mut entries = Vec::new();
        for RunFile { file, first, omitted } in &run.files {
            let batch = read(world, file, layout)?;
            let mut keys = layout.identities(&batch, self.seed);
            for row in (0..batch.num_rows()).filter(|row| !omitted.contains(*row as u32)) {
                entries.push((keys.row(row), first + row as u64, layout.sequence(&batch, row).unwrap_or_default()));
            }
        }
        Ok(entries)
    }

    fn store_run(&self, run: IndexRun, entries: Vec<Entry>, world: &mut World) -> JobResult {
        let run = IndexRun { id: world.rng.random(), entries: entries.len() as u64, ..run };

        world.table.runs.insert(run.id, SimulatedIndexRun { run: run.clone(), entries: Some(entries) });
        JobResult { run: Some(run), ..JobResult::default() }
    }

    pub(super) fn build_run(&self, files: &[LiveFile], layout: &Layout, world: &mut World) -> Result<JobResult> {
        let run = new_run(files.iter().cloned());
        let entries = self.read_entries(&run, layout, world)?;
        Ok(self.store_run(run, entries, world))
    }

    pub(super) fn merge_runs(&self, inputs: &[IndexRun], world: &mut World) -> JobResult {
        let files = inputs.iter().flat_map(|run| &run.files);
        let merged = new_run(files.map(|own| LiveFile { file: own.file.clone(), dead: own.omitted.clone() }));
        let (mut entries, mut outputs) = (Vec::new(), &merged.files[..]);
        for run in inputs {
            let Some(own) = world.entries(run) else {
                return JobResult { lost_run: Some(run.id), ..JobResult::default() };
            };
            entries.extend(own.iter().filter_map(|(key, number, sequence)| {
                let (nth, at) = run.locate(*number).filter(|(nth, at)| !outputs[*nth].omitted.contains(*at))?;
                Some((*key, outputs[nth].first + u64::from(at), *sequence))
            }));
            outputs = &outputs[run.files.len()..];
        }
        self.store_run(merged, entries, world)
    }

    pub(super) fn look_up(&self, lookup: &Lookup, layout: &Layout, world: &World) -> Result<LookupResult> {
        let (keys, mut result) = (BTreeSet::from_iter(&lookup.keys), LookupResult::default());
        let mut files = HashSet::new();
        for run in &lookup.runs {
            assert!(run.files.iter().all(|own| files.insert(own.file.id)), "two runs cover one file");
            let entries = match world.entries(run) {
                Some(entries) => entries.clone(),
                None if world.sabotage == Some(Sabotage::SkipLostRun) => Vec::new(),
                None => {
                    result.lost_runs.push(run.id);
                    self.read_entries(run, layout, world)
                        .map_err(|_| error!(Conflict, "a run was lost with its file"))?
                }
            };
            result.rows.extend(entries.iter().filter(|(key, ..)| keys.contains(key)).filter_map(
                |(key, number, sequence)| {
                    let (nth, position) = run.locate(*number)?;
                    Some(FoundRow { key: *key, file: run.files[nth].file.id, position, sequence: *sequence })
                },
            ));
        }
        Ok(result)
    }
}
