//! Our side of a workload: a sink on default options, with fsync and maintenance, that waits for each epoch.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Barrier;
use std::time::{Instant, SystemTime};

use differential_deltalake::{Cluster, SinkOptions, SinkSummary, WriteMode};
use serde::{Deserialize, Serialize};
use timely::worker::Worker;

use crate::WORKERS;
use crate::common::{self, Failure, LOAD_BATCH};
use crate::processes::{Measured, Task, bytes_in, cpu_seconds, own_bytes};
use crate::ways::{Arrow, Serde, Way};
use crate::workload::{Shape, Workload};

#[derive(Clone, Serialize, Deserialize)]
pub struct Stream {
    pub table: PathBuf,
    pub storage: BTreeMap<String, String>,
    pub workload: Workload,
    /// The first epoch to feed. The table holds those before it.
    pub from: u64,
    pub mode: WriteMode,
    pub is_arrow: bool,
    pub workers: usize,
    /// All processes' addresses, and this one's number.
    pub cluster: (Vec<String>, usize),
}

/// When something began and ended, in seconds since 1970.
pub type Span = (f64, f64);

pub fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

/// The workers' spans as one: an epoch lasts from the first worker's start to the last one's end.
pub fn joined(workers: &[&[Span]], summary: &SinkSummary) -> Measured {
    let epoch = |nth| {
        workers.iter().map(|spans| spans[nth]).fold((f64::MAX, 0.0), |a: Span, b: Span| (a.0.min(b.0), a.1.max(b.1)))
    };
    let (began, seconds): (Vec<_>, _) = (0..workers[0].len()).map(epoch).map(|(from, to)| (from, to - from)).unzip();
    let stages = summary.commits.iter().map(|commit| commit.stages).map(|at| [at.apply, at.queue, at.write, at.commit]);
    let stages = [0, 1, 2, 3].map(|nth| common::median(stages.clone().map(|times| times[nth].as_secs_f64())));
    Measured { stages, total_seconds: now() - began[0], seconds, began, ..Measured::default() }
}

impl Stream {
    /// Upserts of serde rows.
    pub fn new(table: PathBuf, workload: Workload) -> Self {
        let (storage, cluster) = Default::default();
        Self { table, storage, workload, from: 0, mode: WriteMode::Upsert, is_arrow: false, workers: WORKERS, cluster }
    }

    /// Measures it in a process of its own, and checks the table.
    pub fn run(&self) -> Result<Measured, Failure> {
        let measured = Task::Stream(self.clone()).run()?;
        self.workload.check(&self.table, &self.storage).map(|()| measured)
    }

    pub fn measure(self) -> Result<Measured, Failure> {
        let cluster = Cluster::new(self.workers).processes(&self.cluster.0, self.cluster.1);
        let (table, together) = (self.table.clone(), Barrier::new(self.workers));
        let runs = cluster.run(move |worker| match self.is_arrow {
            true => self.feed::<Arrow>(worker, &together),
            false => self.feed::<Serde>(worker, &together),
        })?;
        let spans: Vec<_> = runs.iter().map(|(spans, ..)| &spans[..]).collect();
        let (measured, before) = (joined(&spans, &runs[0].2), &runs[0].1);
        Ok(Measured {
            cpu_seconds: cpu_seconds()? - before.cpu_seconds,
            bytes: bytes_in(&table) - before.bytes,
            own_bytes: own_bytes()? - before.own_bytes,
            first_commit: before.first_commit,
            ..measured
        })
    }

    /// A worker's share of each epoch. A mirror is told of the old rows too.
    fn updates<W: Way>(&self, worker: &Worker) -> Result<Vec<(u64, W::Updates)>, Failure> {
        let mut revisions = vec![0; if self.mode == WriteMode::Mirror { self.workload.rows } else { 0 }];
        let mut prepare = |(epoch, ids): (u64, Vec<usize>)| {
            let share = || ids.iter().skip(worker.index()).step_by(worker.peers());
            let mut rows: Vec<_> =
                share().filter_map(|id| Some(self.workload.row(*id, *revisions.get(*id)?))).collect();
            ids.iter().for_each(|id| revisions.get_mut(*id).into_iter().for_each(|revision| *revision = epoch));
            let retracted = rows.len();
            rows.extend(share().map(|id| self.workload.row(*id, epoch)));
            Ok((epoch, W::prepare(rows, retracted)?))
        };
        self.workload.epochs().filter(|(epoch, _)| *epoch >= self.from).map(&mut prepare).collect()
    }

    /// Gives each epoch's span, and the counters as they were before the first.
    fn feed<W: Way>(
        &self,
        worker: &mut Worker,
        together: &Barrier,
    ) -> Result<(Vec<Span>, Measured, SinkSummary), Failure> {
        let keys = (self.mode == WriteMode::Upsert).then_some("id");
        let options = SinkOptions::new(&self.table).write_mode(self.mode).merge_keys(keys);
        let options = match self.workload.shape {
            Shape::Plain => options,
            Shape::ChangeFeed => options.change_data_feed(true),
            Shape::Tracked => options
                .cluster_by(["id"])
                .table_property("delta.enableRowTracking", "true")
                .constraint("paid", "cents >= 0"),
            Shape::Partitioned => options.partition_by(["day"]),
        };
        let options = self.storage.iter().fold(options, |options, (key, value)| options.storage_option(key, value));
        let epochs = self.updates::<W>(worker)?;
        together.wait();
        let started = Instant::now();
        let (mut input, sink) = W::build(worker, &options);
        if self.from == 0 {
            for nth in (worker.index()..self.workload.rows.div_ceil(LOAD_BATCH)).step_by(worker.peers()) {
                input.hand_over(W::prepare(self.workload.first_rows(nth), 0)?);
                sink.wait_for_room(worker)?;
            }
            input.advance(1);
            sink.wait_for(worker, 0)?;
        }
        input.advance(self.from.max(1));
        let mut before = Measured {
            cpu_seconds: cpu_seconds()?,
            bytes: bytes_in(&self.table),
            own_bytes: own_bytes()?,
            ..Measured::default()
        };
        let mut spans = Vec::new();
        together.wait();
        for (epoch, updates) in epochs {
            let began = now();
            // A remote commit has a side file too, as that of a program which reads a queue.
            if !self.storage.is_empty() && worker.index() == 0 {
                sink.record_offset(epoch, "queue", epoch)?;
            }
            input.hand_over(updates);
            input.advance(epoch + 1);
            sink.wait_for(worker, epoch)?;
            if spans.is_empty() {
                before.first_commit = started.elapsed().as_secs_f64();
            }
            spans.push((began, now()));
        }
        drop(input);
        Ok((spans, before, sink.finish(worker)?))
    }
}

/// A folder that goes when it is dropped, and the place for a table in it.
pub fn scratch() -> Result<(tempfile::TempDir, PathBuf), Failure> {
    let folder = tempfile::tempdir()?;
    let table = folder.path().join("table");
    Ok((folder, table))
}
