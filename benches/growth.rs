//! Costs that must grow with the work and no faster, and the cost of the limit on deletion vectors.
//!
//! Run it with `benches/run growth`, or `benches/run growth PART...` for some of `week`, `columns` and `vectors`.

#[allow(dead_code)]
mod common;

use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use common::{Failure, Row, median, row};
use differential_dataflow::input::Input;
use differential_deltalake::{Cluster, SinkDelta, SinkOptions, Verify, WriteMode};
use rand::prelude::*;

/// Ten times the work may cost this many times as much.
const MOST_GROWTH: f64 = 15.0;

/// Each figure's name, and what ten times the work multiplies it by.
type Growths = Vec<(&'static str, f64)>;

/// Upserts each epoch's rows on one worker, and gives what `measure` makes of each epoch and its seconds.
fn upsert<T: Send + 'static>(
    options: SinkOptions,
    epochs: u64,
    rows: impl Fn(u64) -> Vec<Row> + Send + Sync + 'static,
    measure: impl Fn(u64, f64) -> Option<T> + Send + Sync + 'static,
) -> Result<Vec<T>, Failure> {
    let options = options.write_mode(WriteMode::Upsert).merge_keys(["id"]);
    let mut runs = Cluster::new(1).run(move |worker| -> Result<_, Failure> {
        let (mut input, sink) = worker.dataflow(|scope| {
            let (input, rows) = scope.new_collection::<Row, isize>();
            (input, rows.sink_delta(&options))
        });
        let mut measured = Vec::new();
        for epoch in 0..epochs {
            let (rows, began) = (rows(epoch), Instant::now());
            rows.into_iter().for_each(|row| input.insert(row));
            input.advance_to(epoch + 1);
            input.flush();
            sink.wait_for(worker, epoch)?;
            measured.extend(measure(epoch, began.elapsed().as_secs_f64()));
        }
        drop(input);
        Ok(sink.finish(worker).map(|_| measured)?)
    })?;
    Ok(runs.swap_remove(0))
}

/// The sizes of a folder's files whose names end with `suffix`.
fn sizes(folder: &Path, suffix: &str) -> Vec<f64> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let named = entries.filter(|entry| entry.file_name().to_string_lossy().ends_with(suffix));
    named.filter_map(|entry| Some(entry.metadata().ok()?.len() as f64)).collect()
}

/// The CPU seconds of this process's thread that writes checkpoints.
fn checkpoint_seconds() -> Option<f64> {
    let mut threads = std::fs::read_dir("/proc/self/task").ok()?.flatten().map(|thread| thread.path());
    let read = |thread: &Path, name| std::fs::read_to_string(thread.join(name)).unwrap_or_default();
    let thread = threads.find(|thread| read(thread, "comm").starts_with("ddlake-checkp"))?;
    Some(read(&thread, "schedstat").split(' ').next()?.parse::<f64>().ok()? / 1e9)
}

/// A week of one commit a second, without the pauses.
fn week(folder: &Path) -> Result<Growths, Failure> {
    const AFTER: [u64; 5] = [2_000, 6_000, 20_000, 60_000, 600_000];
    let (table, began) = (folder.join("week"), Instant::now());
    let log = table.join("_delta_log");
    println!("| Commits | Seconds | Checkpoints | Their MB | Their CPU seconds | MB of commits | Peak MB |");
    println!("|---|---|---|---|---|---|---|");
    let measure = move |epoch: u64, _| {
        let commits = AFTER.into_iter().find(|commits| *commits == epoch + 1)?;
        let (checkpoints, seconds) = (sizes(&log, ".parquet"), began.elapsed().as_secs_f64());
        let [of_checkpoints, of_commits] =
            [&checkpoints, &sizes(&log, ".json")].map(|all| all.iter().sum::<f64>() / 1e6);
        let (count, cpu, peak) = (checkpoints.len(), checkpoint_seconds()?, common::peak_memory("self")? as f64 / 1e6);
        println!(
            "| {commits} | {seconds:.0} | {count} | {of_checkpoints:.1} | {cpu:.1} | {of_commits:.0} | {peak:.0} |"
        );
        Some([of_checkpoints, cpu, peak])
    };
    let found = upsert(SinkOptions::new(&table), AFTER[4], |epoch| vec![row(epoch as usize % 100, epoch)], measure)?;
    let [.., tenth, all] = found[..] else { return Err("this part needs Linux's /proc".into()) };
    let names = ["Bytes of checkpoints", "CPU time of checkpoints", "Peak memory"];
    Ok((0..3).map(|nth| (names[nth], all[nth] / tenth[nth])).collect())
}

/// Loads three files of one row each.
fn columns(folder: &Path) -> Result<Growths, Failure> {
    let seconds = |count: usize| -> Result<f64, Failure> {
        let line = |prefix: &str| (0..count).map(|nth| format!("{prefix}{nth}")).collect::<Vec<_>>().join(",");
        let round = || -> Result<f64, Failure> {
            let folder = tempfile::tempdir_in(folder)?;
            let files = ["a.csv", "b.csv", "c.csv"].map(|name| folder.path().join(name));
            files.iter().try_for_each(|file| std::fs::write(file, format!("{}\n{}\n", line("column_"), line(""))))?;
            let (mut load, began) = (Command::new(common::ddlake_path()), Instant::now());
            load.arg("load").args(files).arg("--table").arg(folder.path().join("table")).stderr(Stdio::null());
            if load.status()?.success() { Ok(began.elapsed().as_secs_f64()) } else { Err("the load failed".into()) }
        };
        let seconds = median((0..5).map(|_| round()).collect::<Result<Vec<_>, _>>()?);
        println!("{count} columns load in {seconds:.3} s");
        Ok(seconds)
    };
    let tenth = seconds(300)?;
    Ok(vec![("Time of a load, by its columns", seconds(3_000)? / tenth)])
}

/// Scattered updates into 1,000 partitions, with the limit and without.
fn vectors(folder: &Path) -> Result<Growths, Failure> {
    const ROWS: usize = 2_000_000;
    const EPOCHS: u64 = 20;
    println!(
        "| Updates an epoch | `max_files_with_vectors` | Mean ms | MB of data files an epoch |\n|---|---|---|---|"
    );
    for (updates, limit) in [100, 10_000].into_iter().flat_map(|updates| [(updates, "399"), (updates, "off")]) {
        let table = folder.join(format!("{updates}-{limit}"));
        let options = SinkOptions::new(&table).partition_by(["day"]).set("max_files_with_vectors", limit)?;
        let rows = move |epoch| {
            let count = if epoch == 0 { ROWS } else { updates };
            let ids = rand::seq::index::sample(&mut StdRng::seed_from_u64(epoch), ROWS, count).into_iter();
            ids.map(|id| Row { day: (id % 1_000) as _, ..row(id, epoch) }).collect()
        };
        let root = table.clone();
        // The first half of the epochs brings the table to the limit.
        let measure = move |epoch, seconds| {
            let partitions = std::fs::read_dir(&root).ok().filter(|_| epoch >= EPOCHS)?.flatten();
            let partitions = partitions.filter(|entry| entry.file_name().to_string_lossy().contains('='));
            Some((seconds, partitions.flat_map(|entry| sizes(&entry.path(), ".parquet")).sum::<f64>()))
        };
        let found = upsert(options, 2 * EPOCHS + 1, rows, measure)?;
        if let Some(problem) = Verify::new(&table).run()?.problems.pop() {
            return Err(problem.into());
        }
        let millis = found[1..].iter().map(|(seconds, _)| seconds).sum::<f64>() * 1e3 / EPOCHS as f64;
        let megabytes = (found[EPOCHS as usize].1 - found[0].1) / 1e6 / EPOCHS as f64;
        println!("| {updates} | {limit} | {millis:.0} | {megabytes:.1} |");
    }
    Ok(Vec::new())
}

fn main() -> Result<ExitCode, Failure> {
    type Part = fn(&Path) -> Result<Growths, Failure>;
    // The first measures the peak memory of this process.
    let parts: [(&str, Part); 3] = [("week", week), ("columns", columns), ("vectors", vectors)];
    let names: Vec<_> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    if let Some(name) = names.iter().find(|name| parts.iter().all(|(known, _)| known != name)) {
        return Err(format!("there is no part {name}; the parts are week, columns and vectors").into());
    }
    let mut growths = Vec::new();
    for (name, part) in parts.iter().filter(|(name, _)| names.is_empty() || names.iter().any(|wanted| wanted == name)) {
        println!("\n## {name}\n");
        growths.extend(part(tempfile::tempdir()?.path())?);
    }
    println!("\n| At ten times the work | Times as much | At most |\n|---|---|---|");
    growths.iter().for_each(|(what, growth)| println!("| {what} | {growth:.1} | {MOST_GROWTH} |"));
    Ok(if growths.iter().all(|(_, growth)| *growth <= MOST_GROWTH) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
