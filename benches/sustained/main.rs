//! A sink that runs for long on default options: does its table stay fast, and does it?
//!
//! Run it with `benches/run sustained`.

#[allow(dead_code)]
#[path = "../common/mod.rs"]
mod common;

use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use common::{Failure, LOAD_BATCH, Row, row};
use differential_dataflow::input::Input;
use differential_deltalake::{Cluster, SinkDelta, SinkOptions, Verify, WriteMode};
use rand::prelude::*;
use serde::Deserialize;

const ROWS: usize = 1_000_000;
const EPOCHS: u64 = 2_000;
const UPDATES: usize = 1_000;
const WORKERS: usize = 2;
/// How many epochs at each end are compared.
const WINDOW: usize = 200;

const MOST_FILES: f64 = 50.0;
const MOST_SCAN: f64 = 2.0;
const MOST_SLOWDOWN: f64 = 1.25;

/// What `scan.py` finds. Times are of the table, of a fresh copy, and of a version just before a checkpoint.
#[derive(Deserialize)]
struct Examined {
    files: f64,
    most_files: u64,
    compactions: u64,
    stream_bytes: f64,
    compaction_bytes: f64,
    vector_bytes: f64,
    commit_bytes: f64,
    checkpoint_bytes: f64,
    all_columns: [f64; 3],
    one_column: [f64; 3],
}

fn updates(epoch: u64) -> impl Iterator<Item = usize> {
    rand::seq::index::sample(&mut StdRng::seed_from_u64(epoch), ROWS, UPDATES).into_iter()
}

/// Worker 0's seconds for each epoch, from before its rows are handed over until it is durable.
fn write(table: &Path) -> Result<Vec<f64>, Failure> {
    let options = SinkOptions::new(table).write_mode(WriteMode::Upsert).merge_keys(["id"]);
    let mut runs = Cluster::new(WORKERS).run(move |worker| -> Result<_, Failure> {
        let (mut input, sink) = worker.dataflow(|scope| {
            let (input, rows) = scope.new_collection::<Row, isize>();
            (input, rows.sink_delta(&options))
        });
        let share = |epoch| updates(epoch).skip(worker.index()).step_by(WORKERS).map(|id| row(id, epoch)).collect();
        let first =
            (worker.index()..ROWS.div_ceil(LOAD_BATCH)).step_by(WORKERS).flat_map(|nth| common::first_rows(ROWS, nth));
        let epochs: Vec<Vec<Row>> = [first.collect()].into_iter().chain((1..=EPOCHS).map(share)).collect();
        let mut seconds = Vec::new();
        for (epoch, rows) in (0..).zip(epochs) {
            let began = Instant::now();
            rows.into_iter().for_each(|row| input.insert(row));
            input.advance_to(epoch + 1);
            input.flush();
            sink.wait_for(worker, epoch)?;
            seconds.push(began.elapsed().as_secs_f64());
        }
        drop(input);
        sink.finish(worker)?;
        Ok(seconds.split_off(1))
    })?;
    Ok(runs.swap_remove(0))
}

fn main() -> Result<ExitCode, Failure> {
    let scratch = tempfile::tempdir()?;
    let (folder, table) = (scratch.path(), scratch.path().join("kept"));
    println!("{EPOCHS} epochs of {UPDATES} random updates into {ROWS} rows, on {WORKERS} workers\n");
    Command::new("sync").status()?;
    let mut seconds = write(&table)?;
    if let Some(problem) = Verify::new(&table).run()?.problems.pop() {
        return Err(problem.into());
    }
    let mut revisions = vec![0; ROWS];
    (1..=EPOCHS).for_each(|epoch| updates(epoch).for_each(|id| revisions[id] = epoch));
    let model: Vec<_> = revisions.into_iter().enumerate().map(|(id, revision)| row(id, revision)).collect();
    common::export(&folder.join("model.parquet"), model.chunks(LOAD_BATCH).map(Vec::from))?;
    let mut python = Command::new(std::env::var("DDLAKE_PYTHON").map_err(|_| "run this through benches/run")?);
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/sustained/scan.py")).arg(folder);
    let found: Examined = serde_json::from_slice(&python.stderr(Stdio::inherit()).output()?.stdout)?;

    let mean = |seconds: &[f64]| seconds.iter().sum::<f64>() / seconds.len() as f64 * 1e3;
    let means: Vec<_> = seconds.chunks(WINDOW).map(mean).collect();
    println!("The table equals the model. Mean ms of each {WINDOW} epochs: {means:.1?}");
    seconds.sort_by(f64::total_cmp);
    let [median, p99, slowest] =
        [0.5, 0.99, 1.0].map(|share| seconds[(share * (seconds.len() - 1) as f64) as usize] * 1e3);
    println!("An epoch in ms: median {median:.1}, 99th percentile {p99:.1}, slowest {slowest:.1}");
    println!("{} compactions; at most {} live files at any version", found.compactions, found.most_files);
    let Examined { stream_bytes, compaction_bytes, vector_bytes, commit_bytes, checkpoint_bytes, .. } = found;
    let megabytes =
        [stream_bytes, compaction_bytes, vector_bytes, commit_bytes, checkpoint_bytes].map(|bytes| bytes / 1e6);
    println!("MB of the epochs' rows, compactions, deletion vectors, commits and checkpoints: {megabytes:.1?}");
    let [of_rows, in_all] = [2, 5].map(|kinds| megabytes[..kinds].iter().sum::<f64>() / megabytes[0]);
    println!("Write amplification: {of_rows:.1} in data files, and {in_all:.1} in all");
    for (what, times) in [("all columns", found.all_columns), ("one column", found.one_column)] {
        let [kept, fresh, worst] = times.map(|seconds| seconds * 1e3);
        println!(
            "DuckDB scans {what} in {kept:.0} ms; a fresh copy in {fresh:.0}; just before a checkpoint in {worst:.0}"
        );
    }
    println!("\n| Figure | Measured | At most |\n|---|---|---|");
    let mut met = true;
    for (what, measured, most) in [
        ("Live files", found.files, MOST_FILES),
        ("Scan of all columns, over a fresh copy's", found.all_columns[0] / found.all_columns[1], MOST_SCAN),
        ("Last epochs over first", means[means.len() - 1] / means[0], MOST_SLOWDOWN),
    ] {
        println!("| {what} | {measured:.2} | {most} |");
        met &= measured <= most;
    }
    println!("\n{}", if met { "Every target is met." } else { "A target is missed." });
    Ok(if met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
