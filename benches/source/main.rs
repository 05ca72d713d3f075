//! The source: a full scan beside Python `deltalake`'s, the cost of following, and `broadcast_join` beside `join`.
//!
//! Run it with `benches/run source`.

#[allow(dead_code)]
#[path = "../common/mod.rs"]
mod common;
mod joins;

use std::cell::Cell;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::rc::Rc;
use std::time::Instant;

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use common::{Failure, LOAD_BATCH, Row, row};
use differential_dataflow::input::Input;
use differential_deltalake::{Cluster, DiffBatch, SinkDelta, SinkOptions, SourceDelta, SourceOptions, WriteMode};
use rand::prelude::*;
use timely::dataflow::operators::Inspect;

const ROWS: usize = 10_000_000;
const UPDATES: usize = 10_000;
const WORKERS: usize = 2;
const ROUNDS: usize = 5;
/// The newest rows, which are loaded in an epoch of their own.
const RECENT: usize = 2 * LOAD_BATCH;
/// The epochs that update recent rows, and then as many that update any.
const COMMITS: u64 = 20;

const LEAST_THROUGHPUT: f64 = 1.1;
const MOST_MEGABYTES: f64 = 1000.0;
/// For commits of recent rows, and of scattered ones.
const MOST_PERCENT: [f64; 2] = [5.0, 15.0];

/// Gives the version of each epoch.
fn write(table: &Path) -> Result<Vec<u64>, Failure> {
    let options = SinkOptions::new(table).write_mode(WriteMode::Upsert).merge_keys(["id"]);
    let summaries = Cluster::new(1).run(move |worker| -> Result<_, Failure> {
        let (mut input, sink) = worker.dataflow(|scope| {
            let (input, rows) = scope.new_collection::<Row, isize>();
            (input, rows.sink_delta(&options))
        });
        for epoch in 0..2 + 2 * COMMITS {
            let among = if epoch < 2 + COMMITS { RECENT } else { ROWS };
            let ids: Vec<_> = match epoch {
                0 => (0..ROWS - RECENT).collect(),
                1 => (ROWS - RECENT..ROWS).collect(),
                _ => rand::seq::index::sample(&mut StdRng::seed_from_u64(epoch), among, UPDATES)
                    .iter()
                    .map(|id| ROWS - 1 - id)
                    .collect(),
            };
            for ids in ids.chunks(LOAD_BATCH) {
                ids.iter().for_each(|id| input.insert(row(*id, epoch.saturating_sub(1))));
                input.flush();
                sink.wait_for_room(worker)?;
            }
            input.advance_to(epoch + 1);
            input.flush();
            sink.wait_for(worker, epoch)?;
        }
        drop(input);
        Ok(sink.finish(worker)?)
    })?;
    Ok(summaries[0].commits.iter().map(|commit| commit.version).collect())
}

/// The median seconds to open the table and read it to Arrow, with the updates read and their sum of `cents`.
fn read(options: &SourceOptions) -> Result<(f64, u64, i64), Failure> {
    let once = |_| -> Result<_, Failure> {
        let (options, began) = (options.clone(), Instant::now());
        let sums = Cluster::new(WORKERS).run(move |worker| -> Result<_, Failure> {
            let cents = Rc::new(Cell::new(0));
            let sum = cents.clone();
            let source = worker.dataflow::<u64, _, _>(|scope| {
                let (batches, source) = scope.source_delta_arrow(&options);
                batches.inspect(move |updates: &DiffBatch| {
                    let cents = updates.batch().column(2).as_primitive::<Int64Type>().values();
                    sum.set(
                        sum.get() + cents.iter().zip(updates.diffs()).map(|(cents, diff)| cents * diff).sum::<i64>(),
                    );
                });
                source
            });
            Ok((source.finish(worker)?.updates, cents.get()))
        })?;
        Ok((began.elapsed().as_secs_f64(), sums[0].0, sums.iter().map(|(_, cents)| cents).sum()))
    };
    let mut rounds = (0..ROUNDS).map(once).collect::<Result<Vec<_>, _>>()?;
    rounds.sort_by(|a, b| a.0.total_cmp(&b.0));
    Ok(rounds[ROUNDS / 2])
}

/// A scan in a process of its own: its seconds, rows, sum of `cents` and peak bytes.
fn scan(command: &mut Command, table: &Path, version: u64) -> Result<(f64, u64, i64, f64), Failure> {
    Ok(serde_json::from_slice(&command.arg(table).arg(version.to_string()).stderr(Stdio::inherit()).output()?.stdout)?)
}

fn main() -> Result<ExitCode, Failure> {
    if let [table, version] = &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        let (seconds, rows, cents) = read(&SourceOptions::new(table).at_version(version.parse()?))?;
        println!("{}", serde_json::json!([seconds, rows, cents, common::peak_memory("self")]));
        return Ok(ExitCode::SUCCESS);
    }
    let scratch = tempfile::tempdir()?;
    let table = scratch.path().join("table");
    let versions = write(&table)?;
    Command::new("sync").status()?;
    let python = std::env::var("DDLAKE_PYTHON").map_err(|_| "run this through benches/run")?;
    let peer = |version| {
        scan(Command::new(&python).arg(concat!(env!("CARGO_MANIFEST_DIR"), "/source/scan_peer.py")), &table, version)
    };
    let (theirs, ours) = (peer(versions[1])?, scan(&mut Command::new(std::env::current_exe()?), &table, versions[1])?);
    println!("| Full scan of {ROWS} rows | ms | Peak MB |\n|---|---|---|");
    for (name, (seconds, .., peak)) in [("`deltalake`", theirs), ("The source", ours)] {
        println!("| {name} | {:.0} | {:.0} |", seconds * 1e3, peak / 1e6);
    }
    println!("\n| Following a commit of {UPDATES} updates | ms | Percent of a full scan |\n|---|---|---|");
    let (mut cents, mut percents) = (ours.2, Vec::new());
    for (name, versions) in ["Recent rows", "Scattered rows"].iter().zip(versions[2..].chunks(COMMITS as usize)) {
        let (seconds, updates, change) =
            read(&SourceOptions::new(&table).changes_from(versions[0]).until_version(versions[versions.len() - 1]))?;
        cents += change;
        if updates != 2 * COMMITS * UPDATES as u64 {
            return Err(format!("{name} gave {updates} updates").into());
        }
        percents.push(100.0 * seconds / COMMITS as f64 / ours.0);
        println!("| {name} | {:.1} | {:.1} |", seconds / COMMITS as f64 * 1e3, percents[percents.len() - 1]);
    }
    if (ours.1, ours.2, cents) != (theirs.1, theirs.2, peer(versions[versions.len() - 1])?.2) {
        return Err("the source's rows differ from `deltalake`'s".into());
    }
    joins::compare()?;
    let throughput = theirs.0 / ours.0;
    println!("\nThroughput over `deltalake`'s: {throughput:.2} (at least {LEAST_THROUGHPUT})");
    let met = throughput >= LEAST_THROUGHPUT
        && ours.3 / 1e6 < MOST_MEGABYTES
        && percents.iter().zip(MOST_PERCENT).all(|(percent, most)| *percent < most);
    println!("{}", if met { "Every target is met." } else { "A target is missed." });
    Ok(if met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
