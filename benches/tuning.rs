//! The effect of each option that the tuning page speaks of. It has no target, and fails only on a wrong result.
//!
//! Run it with `benches/run tuning`.

#[allow(dead_code)]
mod common;

use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use common::{Failure, median, peak_of};
use differential_deltalake::{Cluster, FileCache, History, SourceDelta, SourceOptions, TableLocation};
use futures::TryStreamExt;
use object_store::local::LocalFileSystem;
use object_store::memory::InMemory;
use object_store::throttle::{ThrottleConfig, ThrottledStore};
use object_store::{ObjectStore, ObjectStoreExt};

const ROWS: usize = 4_000_000;
const FEW_ROWS: usize = 10_000;
const EPOCHS: usize = 2000;
const ROUNDS: usize = 3;

fn ddlake(flags: &str) -> Command {
    let mut command = Command::new(common::ddlake_path());
    command.args(flags.split_whitespace()).stderr(Stdio::null());
    command
}

fn megabytes(path: &Path) -> std::io::Result<f64> {
    match path.is_dir() {
        true => std::fs::read_dir(path)?.map(|entry| megabytes(&entry?.path())).sum(),
        false => Ok(path.metadata()?.len() as f64 / 1e6),
    }
}

/// Loads a new table, and then runs any command on it. Gives the median seconds, and the highest peak in MB.
fn load(file: &Path, table: &Path, flags: &str, then: Option<&str>) -> Result<(f64, u64), Failure> {
    let (mut times, mut peak) = (Vec::new(), 0);
    for _ in 0..ROUNDS {
        table.exists().then(|| std::fs::remove_dir_all(table)).transpose()?;
        Command::new("sync").status()?;
        let began = Instant::now();
        peak = peak.max(peak_of(ddlake(&format!("load {flags}")).arg(file).arg("--table").arg(table))?);
        then.map(|then| peak_of(ddlake(then).arg(table))).transpose()?;
        times.push(began.elapsed().as_secs_f64());
    }
    Ok((median(times), peak / 1_000_000))
}

/// The median milliseconds of a read, its rows, and the table's files.
fn read(options: &SourceOptions) -> Result<(f64, u64, u64), Failure> {
    let (mut times, mut found) = (Vec::new(), (0, 0));
    for _ in 0..ROUNDS {
        let (options, began) = (options.clone(), Instant::now());
        let summary = Cluster::new(2).run(move |worker| {
            worker.dataflow::<u64, _, _>(|scope| scope.source_delta_arrow(&options).1).finish(worker)
        })?[0];
        times.push(began.elapsed().as_secs_f64() * 1e3);
        found = (summary.updates, summary.files_read);
    }
    Ok((median(times), found.0, found.1))
}

fn layouts(file: &Path, table: &Path, rows: usize, cases: &[(&str, Option<&str>)]) -> Result<(), Failure> {
    println!(
        "\n| {rows} rows | Seconds to write | Files | ms for a customer | ms for a day | ms for all |\n|---|---|---|---|---|---|"
    );
    let (mut expected, customer) = (None, serde_json::to_value(common::row(0, 0))?["customer"].clone());
    for (flags, then) in cases {
        let (seconds, _) = load(file, table, flags, *then)?;
        let filtered = |filter: &str| read(&SourceOptions::new(table).filter(filter));
        let (customer, day, all) =
            (filtered(&format!("customer = {customer}"))?, filtered("day = 7")?, read(&SourceOptions::new(table))?);
        if *expected.get_or_insert((customer.1, day.1, rows as u64)) != (customer.1, day.1, all.1) {
            return Err(format!("the table of {flags:?} gives other rows").into());
        }
        let name = then.unwrap_or(flags);
        println!("| {name} | {seconds:.2} | {} | {:.0} | {:.0} | {:.0} |", all.2, customer.0, day.0, all.0);
    }
    Ok(())
}

/// A copy of the folder `table`, since a throttled store cannot serve local files.
fn in_memory(parent: &Path) -> Result<InMemory, Failure> {
    let (local, copy) = (LocalFileSystem::new_with_prefix(parent)?, InMemory::new());
    futures::executor::block_on(async {
        for file in local.list(Some(&"table".into())).try_collect::<Vec<_>>().await? {
            copy.put(&file.location, local.get(&file.location).await?.bytes().await?.into()).await?;
        }
        Ok(copy)
    })
}

fn main() -> Result<(), Failure> {
    let scratch = tempfile::tempdir()?;
    let [file, few, epochs, table] =
        ["rows.parquet", "few.parquet", "epochs.csv", "table"].map(|name| scratch.path().join(name));
    common::export_first(&file, ROWS)?;
    common::export_first(&few, FEW_ROWS)?;
    std::fs::write(
        &epochs,
        (0..EPOCHS * 100).fold("id,t\n".to_owned(), |text, id| text + &format!("{id},{}\n", id / 100)),
    )?;

    println!("| An upsert of {ROWS} rows | Seconds | Peak MB | Table MB | ms to read |\n|---|---|---|---|---|");
    let workers = ["--workers 1", "--workers 2", "--workers 4"];
    let others = [
        "--set memory_limit=64MiB",
        "--set memory_limit=2GiB",
        "--set compression=zstd",
        "--set compression=uncompressed",
    ];
    for flags in workers.into_iter().chain(others) {
        let (seconds, peak) = load(&file, &table, &format!("--set merge_keys=id {flags}"), None)?;
        let (millis, rows, _) = read(&SourceOptions::new(&table))?;
        if rows != ROWS as u64 {
            return Err(format!("the table of {flags:?} has {rows} rows").into());
        }
        println!("| {flags} | {seconds:.2} | {peak} | {:.0} | {millis:.0} |", megabytes(&table)?);
    }

    println!("\n| {EPOCHS} epochs of 100 rows | Seconds | Versions | MB stored |\n|---|---|---|---|");
    for trigger in ["epoch", "progress", "1s"] {
        let (seconds, _) =
            load(&epochs, &table, &format!("--epoch-column t --set merge_keys=id --set trigger={trigger}"), None)?;
        println!(
            "| {trigger} | {seconds:.2} | {} | {:.1} |",
            History::read(&table)?.versions().len(),
            megabytes(&table)?
        );
    }

    layouts(&few, &table, FEW_ROWS, &[("", None), ("--set partition_columns=customer", None)])?;
    let cases = [
        ("", None),
        ("--set partition_columns=day", None),
        ("--set bucket_columns=customer --set bucket_count=16", None),
        ("", Some("optimize --zorder customer,day --set target_file_size=32MiB")),
        ("", Some("optimize --zorder customer,day --set target_file_size=4MiB")),
    ];
    layouts(&file, &table, ROWS, &cases)?;

    let slow = ThrottleConfig {
        wait_get_per_call: Duration::from_millis(30),
        wait_list_per_call: Duration::from_millis(30),
        ..ThrottleConfig::default()
    };
    let store = Arc::new(ThrottledStore::new(in_memory(scratch.path())?, slow));
    let remote = TableLocation::in_store(store, "table");
    let [plain, cached] =
        [remote.clone(), remote.cache(&FileCache::new(1 << 30))].map(|table| read(&SourceOptions::new(table)));
    println!(
        "\nms to read that table again, with 30 ms a request: {:.0}, and {:.0} through a cache",
        plain?.0, cached?.0
    );
    Ok(())
}
