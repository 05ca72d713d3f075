//! The parts that update random rows of a large table.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Stdio};

use differential_deltalake::WriteMode;

use crate::Bound::{AtLeast, AtMost};
use crate::common::{Failure, median, peak_of};
use crate::processes::{Measured, Task, peer, python, result, start};
use crate::stream::{Stream, scratch};
use crate::workload::{Shape, Workload};
use crate::{Report, floor, plot};

pub const ROWS: usize = 10_000_000;
pub const UPDATES: usize = 10_000;
pub const EPOCHS: usize = 50;
const MERGE_EPOCHS: usize = 10;

pub const HEAD: &str = "\n| Writer | Median ms | Slowest ms | MB written an epoch | Peak MB |\n|---|---|---|---|---|";

pub fn print(name: &str, run: &Measured) {
    let (median, slowest, written) =
        (run.median() * 1e3, run.quantile(1.0) * 1e3, run.bytes / run.seconds.len() as f64);
    println!("| {name} | {median:.1} | {slowest:.1} | {:.2} | {:.0} |", written / 1e6, run.peak_memory / 1e6);
}

fn merge(workload: &Workload) -> Result<Measured, Failure> {
    let (folder, table) = scratch()?;
    workload.export(folder.path())?;
    let measured = peer("merge", (folder.path(), workload.shape))?;
    workload.check(&table, &BTreeMap::new()).map(|()| measured)
}

/// MERGE's mean seconds and bytes an epoch.
fn merge_costs(report: &mut Report) -> Result<(f64, f64), Failure> {
    if let Some(costs) = report.merge {
        return Ok(costs);
    }
    let run = merge(&Workload::new(ROWS, MERGE_EPOCHS, UPDATES))?;
    println!("{HEAD}");
    print("MERGE", &run);
    Ok(*report.merge.insert((run.mean(), run.bytes / MERGE_EPOCHS as f64)))
}

/// Starts again on the table that `stream` left, with some more epochs.
pub fn restart(stream: &Stream, epochs: usize) -> Result<Measured, Failure> {
    let (mut workload, from) = (stream.workload.clone(), stream.workload.epochs().count() as u64 + 1);
    workload.runs.push((epochs, UPDATES));
    Stream { workload, from, ..stream.clone() }.run()
}

pub fn beside_merge(report: &mut Report) -> Result<(), Failure> {
    let ((merge, _), (folder, table)) = (merge_costs(report)?, scratch()?);
    let upsert = Stream::new(table, Workload::new(ROWS, EPOCHS, UPDATES));
    let run = |name: &str, mode, is_arrow| {
        let run = Stream { table: folder.path().join(name), mode, is_arrow, ..upsert.clone() }.run()?;
        std::fs::remove_dir_all(folder.path().join(name))?;
        print(name, &run);
        Ok::<_, Failure>(run)
    };
    let ours = upsert.run()?;
    print("upsert, serde rows", &ours);
    run("upsert, Arrow", WriteMode::Upsert, true)?;
    let mirror = run("mirror, serde rows", WriteMode::Mirror, false)?;
    run("mirror, Arrow", WriteMode::Mirror, true)?;
    let (floor, restart) = (floor::epochs(&upsert.workload, ours.bytes)?, restart(&upsert, 1)?.first_commit);
    println!("\nThe floor is {:.1} ms an epoch. A restart takes {restart:.2} s.", floor * 1e3);
    ours.print_stages();
    report.target("MERGE over `upsert`, at 10M rows", merge / ours.median(), AtLeast(200.0));
    report.target("Keyless `mirror` over `upsert`", mirror.median() / ours.median(), AtMost(1.3));
    report.target("A restart up to its first commit, over one MERGE", restart / merge, AtMost(0.5));
    Ok(())
}

pub fn sustained(report: &mut Report) -> Result<(), Failure> {
    const EPOCHS: usize = 2000;
    let ((merge, merge_bytes), (_folder, table)) = (merge_costs(report)?, scratch()?);
    let run = Stream::new(table.clone(), Workload::new(ROWS, EPOCHS, UPDATES)).run()?;
    let [mean, median, p99, slowest] =
        [run.mean(), run.median(), run.quantile(0.99), run.quantile(1.0)].map(|s| s * 1e3);
    let bytes = run.bytes / EPOCHS as f64;
    println!("\n| Mean ms | Median | 99th percentile | Slowest | MB written an epoch |\n|---|---|---|---|---|");
    println!("| {mean:.1} | {median:.1} | {p99:.1} | {slowest:.1} | {:.2} |", bytes / 1e6);
    // The same encoding, with no deletion vectors and no history.
    let fresh = table.with_file_name("fresh");
    peak_of(
        Command::new(crate::common::ddlake_path())
            .arg("load")
            .arg(&table)
            .arg("--table")
            .arg(&fresh)
            .arg("--set=write_mode=append")
            .stderr(Stdio::null()),
    )?;
    println!("\n| Median ms of a reader | That table | A fresh copy |\n|---|---|---|");
    for (reader, ours, fresh) in peer::<Vec<(String, f64, f64)>>("readers", [&table, &fresh])? {
        println!("| {reader} | {:.0} | {:.0} |", ours * 1e3, fresh * 1e3);
    }
    run.print_stages();
    report.target("MERGE over the mean of 2,000 epochs", merge / run.mean(), AtLeast(300.0));
    report.target("Their 99th percentile over their median", p99 / median, AtMost(5.0));
    report.target("Their bytes written, in percent of MERGE's", 100.0 * bytes / merge_bytes, AtMost(2.0));
    Ok(())
}

/// Gives the sink's run of `epochs` and MERGE's of the first `merges` of them, and prints both.
fn with_merge(shape: Shape, updates: usize, epochs: usize, merges: usize) -> Result<(Measured, Measured), Failure> {
    let (workload, (_folder, table)) =
        (|epochs| Workload { shape, ..Workload::new(ROWS, epochs, updates) }, scratch()?);
    let (theirs, ours) = (merge(&workload(merges))?, Stream::new(table, workload(epochs)).run()?);
    println!("{HEAD}");
    print("MERGE", &theirs);
    print("upsert", &ours);
    ours.print_stages();
    Ok((theirs, ours))
}

pub fn change_feed(report: &mut Report) -> Result<(), Failure> {
    let (merge, ours) = with_merge(Shape::ChangeFeed, UPDATES, EPOCHS, MERGE_EPOCHS / 2)?;
    report.target("MERGE over `upsert`, both with a change feed", merge.mean() / ours.median(), AtLeast(50.0));
    Ok(())
}

pub fn partitions(report: &mut Report) -> Result<(), Failure> {
    let (merge, ours) = with_merge(Shape::Partitioned, UPDATES, EPOCHS, MERGE_EPOCHS / 2)?;
    report.target("MERGE over `upsert`, in 100 partitions", merge.mean() / ours.median(), AtLeast(180.0));
    Ok(())
}

pub fn million(report: &mut Report) -> Result<(), Failure> {
    let (merge, ours) = with_merge(Shape::Plain, 1_000_000, MERGE_EPOCHS, MERGE_EPOCHS / 2)?;
    report.target("MERGE over `upsert`, for 1M updates an epoch", merge.mean() / ours.mean(), AtLeast(14.0));
    Ok(())
}

pub fn beside_spark(_: &mut Report) -> Result<(), Failure> {
    over_spark(Shape::Plain).map(drop)
}

pub fn tracked(report: &mut Report) -> Result<(), Failure> {
    report.target(
        "Spark's MERGE over `upsert`, with clustering, row tracking and a constraint",
        over_spark(Shape::Tracked)?,
        AtLeast(50.0),
    );
    Ok(())
}

/// How many epochs only warm Spark up.
const WARM_UP: usize = 20;

/// The seconds of Spark's MERGE with deletion vectors, for each epoch.
fn spark_merge(workload: &Workload) -> Result<Vec<f64>, Failure> {
    let (folder, table) = scratch()?;
    workload.export(folder.path())?;
    let shape = format!("{:?}", workload.shape);
    let seconds = result(start(python("spark_merge.py")?.arg(folder.path()).arg(shape).stderr(Stdio::null()))?)?;
    workload.check(&table, &BTreeMap::new()).map(|()| seconds)
}

/// The time of Spark's MERGE over that of an epoch.
fn over_spark(shape: Shape) -> Result<f64, Failure> {
    let (workload, (_folder, table)) =
        (Workload { shape, ..Workload::new(ROWS, WARM_UP + MERGE_EPOCHS, UPDATES) }, scratch()?);
    let (spark, ours) = (median(spark_merge(&workload)?[WARM_UP..].to_vec()), Stream::new(table, workload).run()?);
    let ours = median(ours.seconds[WARM_UP..].to_vec());
    println!(
        "\nMedian ms: {:.0} for Spark, and {:.1} for the sink, which is {:.0} times faster.",
        spark * 1e3,
        ours * 1e3,
        spark / ours
    );
    Ok(spark / ours)
}

const CLUSTER_EPOCHS: usize = 300;

/// Each process's run, on `processes` of `workers` each.
fn on_cluster((processes, workers): (usize, usize), shape: Shape) -> Result<Vec<Measured>, Failure> {
    let (_folder, table) = scratch()?;
    let stream =
        Stream { workers, ..Stream::new(table, Workload { shape, ..Workload::new(ROWS, CLUSTER_EPOCHS, UPDATES) }) };
    let ports = (0..processes).map(|_| TcpListener::bind("127.0.0.1:0")).collect::<Result<Vec<_>, _>>()?;
    let addresses = ports.into_iter().map(|port| Ok(port.local_addr()?.to_string()));
    let addresses = addresses.collect::<Result<Vec<_>, Failure>>()?;
    let start = |nth| Task::Stream(Stream { cluster: (addresses.clone(), nth), ..stream.clone() }).start();
    let children = (0..processes).map(start).collect::<Result<Vec<_>, _>>()?;
    let runs = children.into_iter().map(result).collect::<Result<Vec<Measured>, _>>()?;
    stream.workload.check(&stream.table, &stream.storage).map(|()| runs)
}

/// The CPU seconds a row, and the median seconds an epoch.
fn cost_on(cluster: (usize, usize)) -> Result<(f64, f64), Failure> {
    let runs = on_cluster(cluster, Shape::Plain)?;
    Ok((runs.iter().map(|run| run.cpu_seconds).sum::<f64>() / (CLUSTER_EPOCHS * UPDATES) as f64, runs[0].median()))
}

pub fn balance(report: &mut Report) -> Result<(), Failure> {
    let runs = on_cluster((4, 1), Shape::ChangeFeed)?;
    println!("\n| Process | CPU seconds | MB written |\n|---|---|---|");
    for (nth, run) in runs.iter().enumerate() {
        println!("| {nth} | {:.1} | {:.0} |", run.cpu_seconds, run.own_bytes / 1e6);
    }
    let skew = |of: fn(&Measured) -> f64| {
        runs.iter().map(of).fold(0.0, f64::max) * runs.len() as f64 / runs.iter().map(of).sum::<f64>()
    };
    report.target("The busiest of four processes' CPU time, over the mean", skew(|run| run.cpu_seconds), AtMost(1.5));
    report.target("The same for the bytes that they write", skew(|run| run.own_bytes), AtMost(1.5));
    Ok(())
}

pub fn workers(report: &mut Report) -> Result<(), Failure> {
    const ROUNDS: usize = 3;
    let clusters =
        [("1", (1, 1)), ("2 threads", (1, 2)), ("4 threads", (1, 4)), ("2 processes", (2, 1)), ("4 processes", (4, 1))];
    let mut costs = clusters.map(|_| Vec::new());
    // They take turns, since a virtual machine's speed drifts.
    for _ in 0..ROUNDS {
        for ((_, cluster), costs) in clusters.iter().zip(&mut costs) {
            costs.push(cost_on(*cluster)?);
        }
    }
    println!("\n| Workers | CPU ns a row | In each round | Median ms |\n|---|---|---|---|");
    let mut alone = None;
    for ((name, _), costs) in clusters.iter().zip(costs) {
        let (rounds, millis): (Vec<_>, Vec<_>) = costs.iter().map(|(cpu, epoch)| (cpu * 1e9, epoch * 1e3)).unzip();
        let cpu = median(rounds.clone());
        println!("| {name} | {cpu:.0} | {rounds:.0?} | {:.1} |", median(millis));
        match alone {
            Some(alone) => {
                report.target(&format!("CPU time a row on {name}, over one worker's"), cpu / alone, AtMost(1.3))
            }
            None => alone = Some(cpu),
        }
    }
    Ok(())
}

pub fn on_s3(report: &mut Report) -> Result<(), Failure> {
    let weed = std::env::var("DDLAKE_WEED").map_err(|_| "there is no S3 server; install micromamba or conda")?;
    let mut server = start(python("slow_s3.py")?.arg(weed).stderr(Stdio::null()))?;
    let mut lines = BufReader::new(server.stdout.take().ok_or("no output")?).lines();
    let storage = serde_json::from_str(&lines.next().ok_or("the store did not start")??)?;
    let run = Stream { storage, ..Stream::new("s3://lake/table".into(), Workload::new(100_000, 200, 100)) }.run();
    drop(server.stdin.take());
    let mut requests: Vec<(f64, f64)> = serde_json::from_str(&lines.next().ok_or("the store failed")??)?;
    let run = server.wait().map_err(Failure::from).and(run)?;
    requests.sort_by(|a, b| a.1.total_cmp(&b.1));
    // The most requests within an epoch of which each began after the one before had ended.
    let chain = |(began, seconds): (&f64, &f64)| {
        let within = requests.iter().filter(|request| request.1 <= began + seconds);
        within
            .fold(
                (0.0, *began),
                |(count, free), (from, to)| if *from >= free { (count + 1.0, *to) } else { (count, free) },
            )
            .0
    };
    let trips = median(run.began.iter().zip(&run.seconds).map(chain));
    println!("\nA commit takes {:.0} ms in the median, and {:.0} in the mean.", run.median() * 1e3, run.mean() * 1e3);
    report.target("Round trips in sequence of a small commit to S3", trips, AtMost(3.0));
    Ok(())
}

pub fn sweep(_: &mut Report) -> Result<(), Failure> {
    let sizes: Vec<_> = (0..=6).map(|power| 10usize.pow(power)).collect();
    let runs = [(WARM_UP, 1)].into_iter().chain(sizes.iter().map(|size| (MERGE_EPOCHS, *size))).collect();
    let (workload, (_folder, table)) = (Workload { rows: ROWS, runs, shape: Shape::Plain }, scratch()?);
    let means = |seconds: Vec<f64>| -> Vec<f64> {
        seconds[WARM_UP..].chunks(MERGE_EPOCHS).map(|own| own.iter().sum::<f64>() / MERGE_EPOCHS as f64).collect()
    };
    let (theirs, spark) = (means(merge(&workload)?.seconds), means(spark_merge(&workload)?));
    let ours = means(Stream::new(table, workload).run()?.seconds);
    println!("\n| Updates an epoch | Mean ms | `deltalake`'s | Spark's |\n|---|---|---|---|");
    for (nth, size) in sizes.iter().enumerate() {
        println!("| {size} | {:.1} | {:.0} | {:.0} |", ours[nth] * 1e3, theirs[nth] * 1e3, spark[nth] * 1e3);
    }
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("updates.svg");
    plot::draw(
        &path,
        &sizes,
        [("differential-deltalake", &ours), ("deltalake MERGE", &theirs), ("Spark MERGE", &spark)],
    )?;
    println!("\nThe plot is {}", path.display());
    Ok(())
}
