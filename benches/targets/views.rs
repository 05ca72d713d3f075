//! The parts on views with stored state: a first run, a restart, an epoch, a followed view beside Spark, and TPC-H.
//!
//! An event has one of 400,000 customers and some cents, and the view has each customer's sum.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Barrier};
use std::time::Instant;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use differential_dataflow::input::Input;
use differential_dataflow::operators::CountTotal;
use differential_deltalake::{Cluster, Persist, SinkDelta, SinkOptions};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::WriterProperties;
use xxhash_rust::xxh3::xxh3_64;

use crate::Bound::{AtLeast, AtMost};
use crate::common::{Failure, ddlake_path, median, peak_of};
use crate::processes::{Measured, Task, peer, python, result, start};
use crate::stream::{joined, now, scratch};
use crate::{Report, WORKERS};

const CUSTOMERS: u64 = 400_000;
const FILE_EVENTS: u64 = 5_000_000;
const EPOCH_EVENTS: u64 = 1000;
const EPOCHS: u64 = 1000;
const ROUNDS: usize = 5;

const QUERY: &str = "SELECT customer, sum(cents) AS cents FROM events GROUP BY customer";

/// The customer and cents of the `nth` event.
fn event(nth: u64) -> (i64, i64) {
    let bits = xxh3_64(&nth.to_le_bytes());
    (((bits >> 32) % CUSTOMERS) as i64, 1 + (bits as u32 % 10_000) as i64)
}

/// A folder of events, and a view of it.
struct View {
    folder: tempfile::TempDir,
    table: PathBuf,
    /// How many events were written.
    events: u64,
}

/// Checks a table against the first `events` events.
fn check(table: &Path, events: u64) -> Result<(), Failure> {
    let expected = (0..events).map(event).map(|(customer, cents)| i128::from((customer + 1) * cents)).sum::<i128>();
    let found: String = peer("sums_digest", [table])?;
    if found == expected.to_string() {
        Ok(())
    } else {
        Err(format!("the digest is {found}, and not {expected}").into())
    }
}

impl View {
    fn new() -> Result<Self, Failure> {
        let (folder, table) = scratch()?;
        let script = format!("INSERT INTO sums {QUERY} WITH (table_path = '{}')", table.display());
        std::fs::write(folder.path().join("view.sql"), script)?;
        std::fs::create_dir(folder.path().join("events"))?;
        Ok(Self { folder, table, events: 0 })
    }

    fn input(&self) -> PathBuf {
        self.folder.path().join("events")
    }

    /// Replaces the folder's files by those of the next `count` events.
    fn deliver(&mut self, count: u64, extension: &str) -> Result<(), Failure> {
        std::fs::remove_dir_all(self.input()).and_then(|()| std::fs::create_dir(self.input()))?;
        let end = self.events + count;
        for first in (self.events..end).step_by(FILE_EVENTS as usize) {
            let (customers, cents): (Vec<_>, Vec<_>) = (first..end.min(first + FILE_EVENTS)).map(event).unzip();
            let columns = [("customer", customers), ("cents", cents)];
            let rows = RecordBatch::try_from_iter(
                columns.map(|(name, own)| (name, Arc::new(Int64Array::from(own)) as ArrayRef)),
            )?;
            let file = File::create(self.input().join(format!("{first}.{extension}")))?;
            if extension == "csv" {
                arrow::csv::Writer::new(file).write(&rows)?;
            } else {
                let snappy = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
                let mut writer = ArrowWriter::try_new(file, rows.schema(), Some(snappy))?;
                writer.write(&rows).and_then(|()| writer.close())?;
            }
        }
        self.events = end;
        Ok(())
    }

    /// Runs `ddlake sql`, and gives its seconds and its peak bytes.
    fn run(&self) -> Result<(f64, f64), Failure> {
        let mut command = Command::new(ddlake_path());
        command
            .arg("sql")
            .arg(self.folder.path().join("view.sql"))
            .arg(format!("--input=events={}", self.input().display()));
        Command::new("sync").status()?;
        let began = Instant::now();
        let peak = peak_of(command.stderr(Stdio::null()))?;
        Ok((began.elapsed().as_secs_f64(), peak as f64))
    }

    /// The median seconds of a run that has one small file to read, and none of the earlier ones.
    fn restart(&mut self, extension: &str) -> Result<f64, Failure> {
        let restart = |_| self.deliver(EPOCH_EVENTS, extension).and_then(|()| self.run()).map(|(seconds, _)| seconds);
        let seconds = (0..ROUNDS).map(restart).collect::<Result<Vec<_>, _>>()?;
        check(&self.table, self.events).map(|()| median(seconds))
    }
}

pub fn first_run(report: &mut Report) -> Result<(), Failure> {
    println!("\n| 20M events | `ddlake sql`, seconds | Its peak MB | DuckDB, seconds |\n|---|---|---|---|");
    for (format, extension) in [("Parquet", "parquet"), ("CSV", "csv")] {
        let (mut view, mut rounds) = (View::new()?, Vec::new());
        view.deliver(20_000_000, extension)?;
        for _ in 0..ROUNDS {
            let (ours, peak) = view.run()?;
            check(&view.table, view.events)?;
            std::fs::remove_dir_all(&view.table)?;
            let files = view.input().join(format!("*.{extension}"));
            rounds.push([ours, peak / 1e6, peer("sum_by_customer", (QUERY, files, &view.table))?]);
            check(&view.table, view.events)?;
            std::fs::remove_dir_all(&view.table)?;
        }
        let [ours, peak, theirs] = [0, 1, 2].map(|nth| median(rounds.iter().map(|round| round[nth])));
        println!("| {format} | {ours:.2} | {peak:.0} | {theirs:.2} |");
        report.target(&format!("A view's first run over DuckDB's, from {format}"), ours / theirs, AtMost(4.0));
        report.target("Its peak MB", peak, AtMost(600.0));
    }
    Ok(())
}

pub fn restart(report: &mut Report) -> Result<(), Failure> {
    const EVENTS: u64 = 50_000_000;
    for (format, extension) in [("CSV", "csv"), ("Parquet", "parquet")] {
        let mut view = View::new()?;
        view.deliver(EVENTS, extension)?;
        let ((first, _), early) = (view.run()?, view.restart(extension)?);
        println!("\nFrom {format}, the first run took {first:.2} s, and a restart {early:.3} s.");
        report.target(
            &format!("A restart after 50M events, over the first run from {format}"),
            early / first,
            AtMost(0.1),
        );
        if extension == "parquet" {
            for _ in 1..10 {
                view.deliver(EVENTS, extension).and_then(|()| view.run())?;
            }
            let late = view.restart(extension)?;
            println!("After 500M events, a restart took {late:.3} s.");
            report.target("A restart after 500M events, over one after 50M", late / early, AtMost(1.2));
        }
    }
    Ok(())
}

/// Epochs of a program that reads a queue, after a first one that gives nearly every customer a row.
pub fn measure_epochs(table: &Path, stores_state: bool) -> Result<Measured, Failure> {
    let (options, together) = (SinkOptions::new(table).column_names(["customer", "cents"]), Barrier::new(WORKERS));
    let runs = Cluster::new(WORKERS).run(move |worker| -> Result<_, Failure> {
        let (mut input, sink) = worker.dataflow::<u64, _, _>(|scope| {
            let (input, cents) = scope.new_collection::<i64, isize>();
            (input, if stores_state { cents.persist("sums") } else { cents }.count_total().sink_delta(&options))
        });
        let (mut spans, mut next) = (Vec::new(), 0);
        for epoch in 0..=EPOCHS {
            let (began, end) = (now(), FILE_EVENTS + epoch * EPOCH_EVENTS);
            for (customer, cents) in (next..end).skip(worker.index()).step_by(WORKERS).map(event) {
                input.update(customer, cents as isize);
            }
            if worker.index() == 0 {
                sink.record_offset(epoch, "queue", end)?;
            }
            input.advance_to(epoch + 1);
            input.flush();
            sink.wait_for(worker, epoch)?;
            match std::mem::replace(&mut next, end) {
                0 => drop(together.wait()),
                _ => spans.push((began, now())),
            }
        }
        drop(input);
        Ok((spans, sink.finish(worker)?))
    })?;
    Ok(joined(&runs.iter().map(|(spans, _)| &spans[..]).collect::<Vec<_>>(), &runs[0].1))
}

pub fn epoch(report: &mut Report) -> Result<(), Failure> {
    println!("\n| Mean ms without stored state | With it |\n|---|---|");
    let run = |stores_state| -> Result<Measured, Failure> {
        let (_folder, table) = scratch()?;
        let measured = Task::Sums(table.clone(), stores_state).run()?;
        check(&table, FILE_EVENTS + EPOCHS * EPOCH_EVENTS).map(|()| measured)
    };
    let rounds = (0..ROUNDS).map(|_| Ok([run(false)?, run(true)?])).collect::<Result<Vec<_>, Failure>>()?;
    for [without, with] in &rounds {
        println!("| {:.2} | {:.2} |", without.mean() * 1e3, with.mean() * 1e3);
    }
    println!();
    rounds[0].iter().for_each(Measured::print_stages);
    let ratio = median(rounds.iter().map(|[without, with]| with.mean() / without.mean()));
    report.target("An epoch with stored state, over one without", ratio, AtMost(1.3));
    Ok(())
}

pub fn followed(report: &mut Report) -> Result<(), Failure> {
    let follow = |follower: &Path| -> Result<f64, Failure> {
        let mut view = View::new()?;
        view.deliver(FILE_EVENTS + 40 * EPOCH_EVENTS, "parquet")?;
        let mut command = python("followed_view.py")?;
        let seconds: Vec<f64> = result(start(command.arg(view.folder.path()).arg(follower))?)?;
        check(&view.table, view.events).map(|()| median(seconds))
    };
    let (ours, theirs) = (follow(&ddlake_path())?, follow("spark".as_ref())?);
    println!(
        "\nMedian ms from a commit to the view's: {:.1} for `ddlake sql`, and {:.0} for Spark.",
        ours * 1e3,
        theirs * 1e3
    );
    report.target("An epoch of Spark Structured Streaming, over one of a followed view", theirs / ours, AtLeast(100.0));
    Ok(())
}

pub fn tpch_queries(report: &mut Report) -> Result<(), Failure> {
    /// Our seconds and DuckDB's for the first run, our peak bytes, and the seconds for a change.
    type Figures = (f64, f64, f64, Option<f64>, Option<f64>);
    let (folder, _) = scratch()?;
    let queries: Vec<Figures> = result(start(python("tpch_views.py")?.arg(folder.path()).arg(ddlake_path()))?)?;
    println!("\n| Query | First run, s | DuckDB, s | Peak MB | A change, ms | DuckDB, ms |\n|---|---|---|---|---|---|");
    for (nth, (ours, theirs, peak, change, again)) in (1..).zip(&queries) {
        let [change, again] = [change, again].map(|own| own.map_or(String::new(), |own| format!("{:.0}", own * 1e3)));
        println!("| {nth} | {ours:.2} | {theirs:.2} | {:.0} | {change} | {again} |", peak / 1e6);
    }
    let mean = |ratio: fn(&Figures) -> Option<f64>| {
        let logarithms: Vec<_> = queries.iter().filter_map(ratio).map(f64::ln).collect();
        (logarithms.iter().sum::<f64>() / logarithms.len() as f64).exp()
    };
    report.target("The TPC-H queries that are right", queries.len() as f64, AtLeast(22.0));
    report.target("Their first run over DuckDB's", mean(|own| Some(own.0 / own.1)), AtMost(8.0));
    report.target("Their highest peak GB", queries.iter().map(|own| own.2 / 1e9).fold(0.0, f64::max), AtMost(8.0));
    report.target("DuckDB computing them again, over a change", mean(|own| Some(own.4? / own.3?)), AtLeast(15.0));
    Ok(())
}
