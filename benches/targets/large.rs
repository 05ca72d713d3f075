//! The parts with tables whose index is stored.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Instant;

use arrow::array::{Int32Array, Int64Array, RecordBatch};
use differential_deltalake::{Cluster, DiffBatch, SinkDeltaArrow, SinkOptions, WriteMode};
use rand::prelude::*;
use serde::{Deserialize, Serialize};

use crate::Bound::AtMost;
use crate::common::{self, Failure, LOAD_BATCH, median, peak_of};
use crate::processes::{Measured, Task, bytes_in, peer};
use crate::stream::{Span, Stream, joined, now, scratch};
use crate::updates::{EPOCHS, HEAD, ROWS, UPDATES, print, restart};
use crate::ways::{Arrow, Way};
use crate::workload::Workload;
use crate::{Report, WORKERS};

/// The bytes of a table's stored indexes.
fn index_bytes(table: &Path) -> Result<f64, Failure> {
    Ok(std::fs::read_dir(table.join("_ddlake"))?.flatten().map(|stream| bytes_in(&stream.path().join("index"))).sum())
}

pub fn hundred_million(report: &mut Report) -> Result<(), Failure> {
    const LARGE: usize = 100_000_000;
    let (folder, table) = scratch()?;
    let small = Stream::new(folder.path().join("small"), Workload::new(1_000_000, EPOCHS, UPDATES)).run()?;
    let stream = Stream::new(table, Workload::new(LARGE, EPOCHS, UPDATES));
    let (large, restart) = (Task::Stream(stream.clone()).run()?, restart(&stream, EPOCHS)?);
    println!("{HEAD}");
    print("upsert into 1M rows", &small);
    print("upsert into 100M rows, while their index is stored", &large);
    print("upsert into 100M rows, after a restart", &restart);
    println!();
    [&small, &large, &restart].into_iter().for_each(Measured::print_stages);
    println!("A restart takes {:.2} s, and peaks at {:.0} MB.", restart.first_commit, restart.peak_memory / 1e6);
    report.target("An epoch into 100M rows, over one into 1M", large.median() / small.median(), AtMost(2.0));
    report.target("The same after a restart", restart.median() / small.median(), AtMost(2.0));
    report.target("Peak bytes a row of a restart with 100M", restart.peak_memory / LARGE as f64, AtMost(40.0));
    Ok(())
}

/// The median seconds and the highest peak of `ddlake load` for 1,000 updates, and the index's bytes for each row.
fn small_loads(rows: usize) -> Result<(f64, f64, f64), Failure> {
    let (workload, (folder, table)) = (Workload::new(rows, 7, 1000), scratch()?);
    let load = |file: &Path| -> Result<_, Failure> {
        Command::new("sync").status()?;
        let (mut command, began) = (Command::new(common::ddlake_path()), Instant::now());
        command.arg("load").arg(file).arg("--table").arg(&table).args(["--set=merge_keys=id", "--workers=2"]);
        let peak = peak_of(command.stderr(Stdio::null()))? as f64;
        Ok((began.elapsed().as_secs_f64(), peak))
    };
    let file = |epoch: u64| folder.path().join(format!("{epoch}.parquet"));
    common::export_first(&file(0), rows)?;
    let (first, index) = (load(&file(0))?, index_bytes(&table)? / rows as f64);
    let loads = workload.epochs().map(|(epoch, ids)| {
        common::export(&file(epoch), [ids.into_iter().map(|id| workload.row(id, epoch)).collect()].into_iter())?;
        load(&file(epoch))
    });
    let (seconds, peaks): (Vec<_>, Vec<_>) = loads.collect::<Result<_, _>>()?;
    workload.check(&table, &Default::default())?;
    let (seconds, peak) = (median(seconds), peaks.into_iter().fold(0.0, f64::max));
    println!("| {rows} | {:.1} | {:.0} | {:.0} | {:.0} |", first.0, first.1 / 1e6, seconds * 1e3, peak / 1e6);
    Ok((seconds, peak, index))
}

pub fn small_load(report: &mut Report) -> Result<(), Failure> {
    println!("\n| Rows | Seconds for all | Peak MB | Median ms for 1,000 updates | Peak MB |\n|---|---|---|---|---|");
    let ((small, ..), (large, peak, index)) = (small_loads(1_000_000)?, small_loads(50_000_000)?);
    report.target("A load of 1,000 updates into 50M rows, over one into 1M", large / small, AtMost(3.0));
    report.target("Its peak MB", peak / 1e6, AtMost(400.0));
    report.target("The stored index's bytes a row", index, AtMost(24.0));
    Ok(())
}

/// A table of `id` and `rev`. One process appends its rows, and two more then update them in turn, as a new stream.
#[derive(Clone, Serialize, Deserialize)]
pub struct Narrow {
    table: PathBuf,
    rows: usize,
    appends: bool,
    epochs: Range<usize>,
}

/// The epochs that update 1% of the rows between them.
const BULK_EPOCHS: usize = 2;

const NARROW_EPOCHS: usize = 20;

impl Narrow {
    /// The distinct ids that each epoch updates. An epoch takes one from each of equal ranges.
    fn ids(&self, epoch: usize) -> impl Iterator<Item = i64> + use<> {
        let count = if epoch < BULK_EPOCHS { self.rows / 100 / BULK_EPOCHS } else { UPDATES };
        let (mut rng, range) = (StdRng::seed_from_u64(epoch as u64), self.rows / count);
        (0..count).map(move |nth| (nth * range + rng.random_range(0..range)) as i64)
    }

    fn batch(ids: impl IntoIterator<Item = i64>, rev: usize) -> Result<DiffBatch, Failure> {
        let ids = Int64Array::from_iter_values(ids);
        let (revs, diffs) = (Int32Array::from_value(rev as i32, ids.len()), vec![1; ids.len()]);
        Ok(DiffBatch::new(
            RecordBatch::try_from_iter([("id", Arc::new(ids) as _), ("rev", Arc::new(revs) as _)])?,
            diffs,
        )?)
    }

    pub fn measure(self) -> Result<Measured, Failure> {
        let options = match self.appends {
            // Files of about 8 million rows.
            true => {
                let options = SinkOptions::new(&self.table).write_mode(WriteMode::Append).app_id("first");
                options.deletion_vectors(true).memory_limit(2400 << 20)
            }
            false => SinkOptions::new(&self.table).write_mode(WriteMode::Upsert).merge_keys(["id"]),
        };
        let started = now();
        let runs = Cluster::new(WORKERS).run(move |worker| -> Result<_, Failure> {
            let (mut input, schema) = (Arrow::new(), Self::batch([], 0)?.batch().schema());
            let sink = worker.dataflow(|scope| input.to_stream(scope).sink_delta_arrow(schema, &options));
            let (mut spans, index) = (Vec::<Span>::new(), worker.index());
            input.advance(self.epochs.start as u64);
            for epoch in self.epochs.clone() {
                let ids: Vec<_> =
                    if self.appends { Vec::new() } else { self.ids(epoch).skip(index).step_by(WORKERS).collect() };
                let firsts =
                    (index * LOAD_BATCH..if self.appends { self.rows } else { 0 }).step_by(WORKERS * LOAD_BATCH);
                let appended =
                    firsts.map(|first| Self::batch(first as i64..self.rows.min(first + LOAD_BATCH) as i64, 0));
                let began = now();
                for batch in appended.chain(ids.chunks(LOAD_BATCH).map(|ids| Self::batch(ids.to_vec(), epoch + 1))) {
                    input.hand_over(batch?);
                    sink.wait_for_room(worker)?;
                }
                input.advance(epoch as u64 + 1);
                sink.wait_for(worker, epoch as u64)?;
                spans.push((began, now()));
            }
            drop(input);
            Ok((spans, sink.finish(worker)?))
        })?;
        let measured = joined(&runs.iter().map(|(spans, _)| &spans[..]).collect::<Vec<_>>(), &runs[0].1);
        Ok(Measured { first_commit: measured.began[0] + measured.seconds[0] - started, ..measured })
    }

    /// Gives the median seconds of the last process's epochs, and the peak memory of those that update. The first of
    /// them also has small epochs, while it still merges the index's runs. Checks the table.
    fn run(rows: usize) -> Result<(f64, f64), Failure> {
        let (_folder, table) = scratch()?;
        let narrow = Self { table, rows, appends: true, epochs: 0..1 };
        let update = |epochs| Task::Narrow(Self { appends: false, epochs, ..narrow.clone() }).run();
        let (middle, end) = (BULK_EPOCHS + NARROW_EPOCHS, BULK_EPOCHS + 2 * NARROW_EPOCHS);
        let (appended, run, later) = (Task::Narrow(narrow.clone()).run()?, update(0..middle)?, update(middle..end)?);
        let revs = (0..end).flat_map(|epoch| narrow.ids(epoch).map(move |id| (id, epoch as i64 + 1)));
        let revs: std::collections::HashMap<_, _> = revs.collect();
        let expected = (rows as i64, (rows * (rows - 1) / 2) as i64, revs.iter().map(|(id, rev)| id * rev).sum());
        if peer::<(i64, i64, i64)>("narrow_digest", [&narrow.table])? != expected {
            return Err("the table of narrow rows is wrong".into());
        }
        let (epoch, index) = (median(run.seconds[BULK_EPOCHS..].to_vec()), index_bytes(&narrow.table)? / 1e6);
        let [append, first, second] = [appended.total_seconds, run.seconds[0], run.seconds[1]];
        println!(
            "| {rows} | {append:.1} | {first:.1} | {second:.1} | {:.1} | {:.0} | {index:.0} | {:.2} | {:.1} | {:.0} |",
            epoch * 1e3,
            run.peak_memory / 1e6,
            later.first_commit,
            later.median() * 1e3,
            later.peak_memory / 1e6
        );
        later.print_stages();
        Ok((later.median(), run.peak_memory.max(later.peak_memory)))
    }
}

/// `NARROW_ROWS` gives another size, for a smaller disk. The part needs 52 bytes a row.
pub fn billion(report: &mut Report) -> Result<(), Failure> {
    let rows = std::env::var("NARROW_ROWS").map_or(Ok(1_000_000_000), |rows| rows.parse())?;
    println!(
        "\n| Rows | Seconds to append | To index, and update 0.5% | To update 0.5% more | Median ms | Peak MB | Index MB \
         | Seconds to restart | Median ms | Peak MB |"
    );
    println!("|---|---|---|---|---|---|---|---|---|---|");
    let ((small, _), (large, peak)) = (Narrow::run(ROWS)?, Narrow::run(rows)?);
    report.target(&format!("An epoch into {rows} narrow rows, over one into 10M"), large / small, AtMost(10.0));
    report.target("Its peak MB", peak / 1e6, AtMost(2000.0));
    Ok(())
}
