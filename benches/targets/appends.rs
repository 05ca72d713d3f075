//! The parts that only add rows: many at once, and one at a time.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Mutex;
use std::time::Instant;

use arrow::array::RecordBatch;
use differential_deltalake::{Cluster, SinkOptions, WriteMode};
use serde::{Deserialize, Serialize};

use crate::Bound::{AtLeast, AtMost};
use crate::common::{self, Failure, LOAD_BATCH, Row, median};
use crate::processes::{Measured, Task, peer};
use crate::stream::{Stream, scratch};
use crate::ways::{Arrow, Serde, Way};
use crate::workload::Workload;
use crate::{Report, WORKERS, floor};

const ROWS: usize = 10_000_000;
const ROUNDS: usize = 5;

/// How the rows are written, all as one epoch.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Bulk {
    Arrow(WriteMode),
    Serde,
    /// No table, only a Parquet file from each thread.
    BareArrow,
    BareSerde,
}

/// Each thread's batches.
fn shares<T>(prepare: impl Fn(Vec<Row>) -> Result<T, Failure>) -> Result<Vec<Vec<T>>, Failure> {
    let share =
        |first| (first..ROWS / LOAD_BATCH).step_by(WORKERS).map(|nth| prepare(common::first_rows(ROWS, nth))).collect();
    (0..WORKERS).map(share).collect()
}

/// The clock includes making the table, and ending the run.
fn sink<W: Way>(table: &Path, mode: WriteMode) -> Result<f64, Failure> {
    let options = SinkOptions::new(table).write_mode(mode).merge_keys((mode == WriteMode::Upsert).then_some("id"));
    let (shares, began) = (Mutex::new(shares(|rows| W::prepare(rows, 0))?), Instant::now());
    Cluster::new(WORKERS).run(move |worker| -> Result<_, Failure> {
        let (mut input, sink) = W::build(worker, &options);
        let share = shares.lock().map_err(|_| "a worker panicked")?.pop();
        for updates in share.into_iter().flatten() {
            input.hand_over(updates);
            sink.wait_for_room(worker)?;
        }
        drop(input);
        Ok(sink.finish(worker)?)
    })?;
    Ok(began.elapsed().as_secs_f64())
}

fn bare<T: Send>(
    folder: &Path,
    shares: Vec<Vec<T>>,
    convert: fn(T) -> Result<RecordBatch, Failure>,
) -> Result<f64, Failure> {
    std::fs::create_dir(folder)?;
    let began = Instant::now();
    std::thread::scope(|scope| {
        let write = |(nth, share): (usize, Vec<T>)| {
            scope.spawn(move || floor::store(&folder.join(format!("{nth}.parquet")), share.into_iter().map(convert)))
        };
        let threads: Vec<_> = shares.into_iter().enumerate().map(write).collect();
        threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| "a thread panicked")?.map(drop))
    })?;
    Ok(began.elapsed().as_secs_f64())
}

pub fn measure(bulk: Bulk, table: &Path) -> Result<Measured, Failure> {
    let total_seconds = match bulk {
        Bulk::Arrow(mode) => sink::<Arrow>(table, mode)?,
        Bulk::Serde => sink::<Serde>(table, WriteMode::Append)?,
        Bulk::BareArrow => bare(table, shares(|rows| common::batch(&rows))?, Ok)?,
        Bulk::BareSerde => bare(table, shares(Ok)?, |rows| common::batch(&rows))?,
    };
    Ok(Measured { total_seconds, ..Measured::default() })
}

pub fn bulk(report: &mut Report) -> Result<(), Failure> {
    let (workload, (folder, table)) = (Workload::new(ROWS, 0, 0), scratch()?);
    workload.export(folder.path())?;
    let writers = [
        ("`write_deltalake`", None),
        ("`append`, Arrow", Some(Bulk::Arrow(WriteMode::Append))),
        ("The floor for Arrow", Some(Bulk::BareArrow)),
        ("`append`, serde rows", Some(Bulk::Serde)),
        ("The floor for serde rows", Some(Bulk::BareSerde)),
        ("`upsert`, Arrow", Some(Bulk::Arrow(WriteMode::Upsert))),
    ];
    let mut times = writers.map(|_| Vec::new());
    // The writers take turns, since a virtual machine's speed drifts.
    for round in 0..ROUNDS {
        for ((_, bulk), times) in writers.iter().zip(&mut times) {
            let run: Measured = match bulk {
                Some(bulk) => Task::Bulk(*bulk, table.clone()).run()?,
                None => peer("append_all", [folder.path()])?,
            };
            (round == 0).then(|| workload.check(&table, &BTreeMap::new())).transpose()?;
            std::fs::remove_dir_all(&table)?;
            times.push(run.total_seconds);
        }
    }
    println!("\n| Writer of 10M rows | Median seconds | Each round |\n|---|---|---|");
    for ((name, _), times) in writers.iter().zip(&times) {
        println!("| {name} | {:.2} | {times:.2?} |", median(times.clone()));
    }
    let [peer, arrow, _, serde, bare, keyed] = times.map(median);
    let (arrow, serde) = (peer / arrow, bare / serde);
    report.target("Throughput of an Arrow append, over `write_deltalake`'s", arrow, AtLeast(1.35));
    report.target("The time of a first load with keys, over `write_deltalake`'s", keyed / peer, AtMost(1.2));
    report.target("Throughput of a serde append, over a bare loop's", serde, AtLeast(0.7));
    Ok(())
}

pub fn one_row(report: &mut Report) -> Result<(), Failure> {
    let (workload, (folder, table)) = (Workload::new(0, 200, 1), scratch()?);
    workload.export(folder.path())?;
    let theirs: Measured = peer("append_each", [folder.path()])?;
    workload.check(&table, &BTreeMap::new())?;
    let ours = Stream { mode: WriteMode::Append, ..Stream::new(folder.path().join("ours"), workload.clone()) }.run()?;
    let [theirs, ours, floor] =
        [theirs.median(), ours.median(), floor::epochs(&workload, ours.bytes)?].map(|s| s * 1e3);
    println!("\nMedian ms: {theirs:.2} for `write_deltalake`, {ours:.2} for the sink, and {floor:.2} for the floor.");
    report.target("A one-row `write_deltalake` over an epoch of one row", theirs / ours, AtLeast(5.0));
    Ok(())
}
