//! `ddlake load` on CSV beside pyarrow and `write_deltalake`, and the cost of a commit as loaded files add up.
//!
//! Run it with `benches/run files`.

#[allow(dead_code)]
#[path = "../common/mod.rs"]
mod common;

use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::time::Instant;

use common::{Failure, peak_of};
use differential_deltalake::History;

const ROUNDS: usize = 3;
const SIZES: [u64; 2] = [100_000_000, 1_000_000_000];
const LOADED_FILES: [usize; 2] = [100, 100_000];
/// The files whose commits are timed, after those.
const TIMED_FILES: usize = 1000;

const MOST_MEGABYTES: f64 = 1000.0;
const MOST_GROWTH: f64 = 1.25;

fn ddlake(input: &Path, table: &Path) -> Command {
    let mut command = Command::new(common::ddlake_path());
    command.arg("load").arg(input).arg("--table").arg(table).stderr(Stdio::null());
    command
}

fn peer(task: &str) -> Result<Command, Failure> {
    let mut command = Command::new(std::env::var("DDLAKE_PYTHON").map_err(|_| "run this through benches/run")?);
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/files/csv_peer.py")).arg(task);
    Ok(command)
}

fn write_csv(path: &Path, bytes: u64) -> Result<(), Failure> {
    let mut writer = csv::Writer::from_path(path)?;
    for nth in 0.. {
        common::first_rows(usize::MAX, nth).iter().try_for_each(|row| writer.serialize(row))?;
        if path.metadata()?.len() >= bytes {
            break;
        }
    }
    Ok(writer.flush()?)
}

/// Each writer's median seconds and highest peak bytes. The peer's clock leaves out the start of Python.
fn compare(file: &Path, folder: &Path) -> Result<[(f64, f64); 3], Failure> {
    let (tables, timed) = (["whole", "streamed", "ours"].map(|name| folder.join(name)), folder.join("seconds"));
    let mut rounds = [(); 3].map(|()| Vec::new());
    for _ in 0..ROUNDS {
        for (nth, table) in tables.iter().enumerate() {
            table.exists().then(|| std::fs::remove_dir_all(table)).transpose()?;
            Command::new("sync").status()?;
            let began = Instant::now();
            rounds[nth].push(match ["whole", "streamed"].get(nth) {
                Some(task) => {
                    let peak = peak_of(peer(task)?.arg(file).arg(table).stdout(std::fs::File::create(&timed)?))?;
                    (std::fs::read_to_string(&timed)?.trim().parse()?, peak as f64)
                }
                None => peak_of(&mut ddlake(file, table)).map(|peak| (began.elapsed().as_secs_f64(), peak as f64))?,
            });
        }
    }
    peak_of(peer("compare")?.arg(&tables[0]).arg(&tables[2]))?;
    Ok(rounds.map(|mut rounds| {
        rounds.sort_by(|a, b| a.0.total_cmp(&b.0));
        (rounds[ROUNDS / 2].0, rounds.iter().map(|(_, peak)| *peak).fold(0.0, f64::max))
    }))
}

/// The mean milliseconds of a file's commit once `loaded` files are in the table, and those of a run with none new.
fn commits(loaded: usize, folder: &Path) -> Result<(f64, f64), Failure> {
    let (input, table) = (folder.join(format!("in{loaded}")), folder.join(format!("table{loaded}")));
    std::fs::create_dir(&input)?;
    let write = |nth: usize| std::fs::write(input.join(format!("{nth}.csv")), format!("id,note\n{nth},file\n"));
    (0..loaded).try_for_each(write)?;
    peak_of(ddlake(&input, &table).args(["--set", "trigger=5s"]))?;
    let began = Instant::now();
    peak_of(&mut ddlake(&input, &table))?;
    let idle = began.elapsed().as_secs_f64() * 1e3;
    (loaded..loaded + TIMED_FILES).try_for_each(write)?;
    Command::new("sync").status()?;
    peak_of(&mut ddlake(&input, &table))?;
    let history = History::read(&table)?;
    let own: Vec<_> = history.versions().iter().filter(|version| version.epochs.is_some()).collect();
    let (rows, timed): (u64, _) =
        (own.iter().filter_map(|version| version.rows_added).sum(), &own[own.len() - TIMED_FILES..]);
    if rows != (loaded + TIMED_FILES) as u64 || timed.iter().any(|version| version.rows_added != Some(1)) {
        return Err(format!("the table has {rows} rows, or a file has no commit of its own").into());
    }
    let (first, last) = timed[0].time.zip(timed[TIMED_FILES - 1].time).ok_or("a commit has no time")?;
    Ok((last.duration_since(first)?.as_secs_f64() * 1e3 / (TIMED_FILES - 1) as f64, idle))
}

fn main() -> Result<ExitCode, Failure> {
    let scratch = tempfile::tempdir()?;
    let (file, mut sizes) = (scratch.path().join("rows.csv"), Vec::new());
    println!("| Writer | MB of CSV | Seconds | Peak MB |\n|---|---|---|---|");
    for size in SIZES {
        write_csv(&file, size)?;
        let (size, writers) = (file.metadata()?.len() as f64, compare(&file, scratch.path())?);
        for (name, (seconds, peak)) in ["pyarrow, whole", "pyarrow, streamed", "`ddlake load`"].iter().zip(writers) {
            println!("| {name} | {:.0} | {seconds:.2} | {:.0} |", size / 1e6, peak / 1e6);
        }
        sizes.push((size, writers));
    }
    println!("\n| Files loaded before | ms a commit | ms for a run with nothing new |\n|---|---|---|");
    let mut costs = Vec::new();
    for loaded in LOADED_FILES {
        let (cost, idle) = commits(loaded, scratch.path())?;
        println!("| {loaded} | {cost:.2} | {idle:.0} |");
        costs.push(cost);
    }
    let ((small, [.., (of_small, _)]), (large, [(whole, _), (streamed, _), (ours, peak)])) = (sizes[0], sizes[1]);
    let ratios = [
        ("Time over the faster peer's", ours / whole.min(streamed), 1.0),
        ("Time a byte, at 1 GB over 100 MB", ours / large / (of_small / small), MOST_GROWTH),
        ("A commit, at file 100,000 over file 100", costs[1] / costs[0], MOST_GROWTH),
        ("Peak MB", peak / 1e6, MOST_MEGABYTES),
    ];
    println!();
    ratios.iter().for_each(|(name, figure, most)| println!("{name}: {figure:.2} (at most {most})"));
    let met = ratios.iter().all(|(_, figure, most)| figure <= most);
    println!("{}", if met { "Every target is met." } else { "A target is missed." });
    Ok(if met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
