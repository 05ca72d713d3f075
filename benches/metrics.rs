//! What metrics and a run's record cost in the upsert benchmark, and how quick the monitor's page stays.
//!
//! Run it with `benches/run metrics`. Two sinks take the same epochs in turn, so that they meet the same disk.

#[allow(dead_code)]
mod common;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::sync::{Arc, Barrier, OnceLock};
use std::time::{Duration, Instant};

use common::{Failure, LOAD_BATCH, Row, median, row};
use differential_dataflow::input::Input;
use differential_deltalake::{Cluster, SinkDelta, SinkOptions, WriteMode, serve_metrics};
use rand::prelude::*;

const ROWS: usize = 10_000_000;
const UPDATES: usize = 10_000;
const EPOCHS: u64 = 1000;
const WORKERS: usize = 2;
const MOST_PERCENT: f64 = 2.0;

fn get(address: &str, path: &str) -> std::io::Result<String> {
    let mut socket = TcpStream::connect(address)?;
    write!(socket, "GET {path} HTTP/1.0\r\n\r\n")?;
    std::io::read_to_string(socket)
}

/// Each epoch's seconds in the sink that has no recorder and no record, and in the one that has both.
fn upserts(folder: &Path) -> Result<Vec<[f64; 2]>, Failure> {
    let options = ["plain", "watched"]
        .map(|name| SinkOptions::new(folder.join(name)).write_mode(WriteMode::Upsert).merge_keys(["id"]));
    let (together, served) = (Barrier::new(WORKERS), Arc::new(OnceLock::new()));
    let address = served.clone();
    let mut runs = Cluster::new(WORKERS).run(move |worker| -> Result<_, Failure> {
        let mut build = |options: &SinkOptions| {
            worker.dataflow::<u64, _, _>(|scope| {
                let (input, rows) = scope.new_collection::<Row, isize>();
                (input, rows.sink_delta(options))
            })
        };
        let plain = build(&options[0].clone().heartbeat(None));
        together.wait();
        served.get_or_init(|| serve_metrics("127.0.0.1:0").map(|address| scrape(address.to_string()))).clone()?;
        let (mut sinks, mut times) = ([plain, build(&options[1])], Vec::new());
        for (input, sink) in &mut sinks {
            for nth in (worker.index()..ROWS / LOAD_BATCH).step_by(WORKERS) {
                common::first_rows(ROWS, nth).into_iter().for_each(|row| input.insert(row));
                input.flush();
                sink.wait_for_room(worker)?;
            }
            input.advance_to(1);
            input.flush();
            sink.wait_for(worker, 0)?;
        }
        for epoch in 1..=EPOCHS {
            let (mut random, mut seconds) = (StdRng::seed_from_u64(epoch), [0.0; 2]);
            let ids = rand::seq::index::sample(&mut random, ROWS, UPDATES);
            for nth in if random.random() { [0, 1] } else { [1, 0] } {
                let rows: Vec<_> = ids.iter().skip(worker.index()).step_by(WORKERS).map(|id| row(id, epoch)).collect();
                let ((input, sink), began) = (&mut sinks[nth], Instant::now());
                rows.into_iter().for_each(|row| input.insert(row));
                input.advance_to(epoch + 1);
                input.flush();
                sink.wait_for(worker, epoch)?;
                seconds[nth] = began.elapsed().as_secs_f64();
            }
            times.push(seconds);
        }
        for (input, sink) in sinks {
            drop(input);
            sink.finish(worker)?;
        }
        Ok(times)
    })?;
    let text = get(&address.get().cloned().ok_or("nothing was served")??, "/metrics")?;
    let added = text.lines().filter(|line| line.starts_with("ddlake_rows_added_total")).collect::<Vec<_>>();
    match added[..] {
        [line] if line.ends_with(&format!(" {}", ROWS + UPDATES * EPOCHS as usize)) => Ok(runs.swap_remove(0)),
        _ => Err(format!("just one sink should have reported all its rows: {added:?}").into()),
    }
}

/// Asks for the metrics each second from now on.
fn scrape(address: String) -> String {
    let target = address.clone();
    std::thread::spawn(move || {
        while get(&target, "/metrics").is_ok() {
            std::thread::sleep(Duration::from_secs(1));
        }
    });
    address
}

/// The milliseconds until the page first shows a table of so many epochs, and then for each page, and its size.
fn page(folder: &Path, epochs: usize) -> Result<(f64, f64, usize), Failure> {
    let (file, table) = (folder.join("epochs.csv"), folder.join(epochs.to_string()));
    std::fs::write(&file, (0..epochs).fold("id,t\n".to_owned(), |text, epoch| text + &format!("{epoch},{epoch}\n")))?;
    let ddlake = || Command::new(common::ddlake_path());
    common::peak_of(
        ddlake().arg("load").arg(&file).arg("--table").arg(&table).arg("--epoch-column=t").stderr(Stdio::null()),
    )?;
    let began = Instant::now();
    let mut monitor = ddlake().arg("monitor").arg(&table).arg("--listen=127.0.0.1:0").stderr(Stdio::piped()).spawn()?;
    let mut measure = || {
        let line = BufReader::new(monitor.stderr.take().ok_or("no output")?).lines().next().ok_or("no address")??;
        let address = line.rsplit("http://").next().unwrap_or_default().trim_end_matches('/');
        while get(address, "/")?.contains("reading…") {
            std::thread::sleep(Duration::from_millis(10));
        }
        let (first, mut times, mut size) = (began.elapsed(), Vec::new(), 0);
        for _ in 0..50 {
            let (began, page) = (Instant::now(), get(address, "/")?);
            times.push(began.elapsed().as_secs_f64() * 1e3);
            size = page.contains("APPEND").then_some(page.len()).ok_or("the page shows no version")?;
        }
        Ok((first.as_secs_f64() * 1e3, median(times), size))
    };
    let measured = measure();
    monitor.kill().and_then(|()| monitor.wait())?;
    measured
}

fn main() -> Result<ExitCode, Failure> {
    let scratch = tempfile::tempdir()?;
    println!("| Epochs | ms until the first page | ms a page | kB |\n|---|---|---|---|");
    for epochs in [100, 10_000] {
        let (first, each, size) = page(scratch.path(), epochs)?;
        println!("| {epochs} | {first:.0} | {each:.1} | {} |", size / 1000);
    }
    let times = upserts(scratch.path())?;
    let [plain, watched] = [0, 1].map(|nth| median(times.iter().map(|pair| pair[nth] * 1e3)));
    let percent = 100.0 * (median(times.iter().map(|[plain, watched]| watched / plain)) - 1.0);
    println!("\nMedian ms an epoch: {plain:.2} without, and {watched:.2} with");
    println!("Median cost within a pair: {percent:.1}% (under {MOST_PERCENT})");
    Ok(if percent < MOST_PERCENT { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
