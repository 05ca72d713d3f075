//! The peak memory of `ddlake load` on one epoch of 20M rows, and of a Z-order of them, on default options.
//!
//! Run it with `benches/run memory`. It needs Linux, where the system reports a process's peak.

#[allow(dead_code)]
mod common;

use std::path::Path;
use std::process::{Command, ExitCode};

use common::{Failure, peak_of};
use differential_deltalake::History;

const ROWS: u64 = 20_000_000;
const MOST_BYTES: u64 = 1_000_000_000;

/// The least that the index takes for a row: a 24-byte slot in a table that is 80% full.
const LEAST_INDEX_BYTES: u64 = 30;

/// Runs a load that must add `rows` in one commit, and gives its peak resident bytes.
fn load(file: &Path, table: &Path, flags: &str, rows: u64) -> Result<u64, Failure> {
    let mut command = Command::new(common::ddlake_path());
    let peak = peak_of(command.arg("load").arg(file).arg("--table").arg(table).args(flags.split_whitespace()))?;
    let history = History::read(table)?;
    let added = history.versions().iter().rfind(|version| version.epochs.is_some()).and_then(|last| last.rows_added);
    if added != Some(rows) {
        return Err(format!("the load with {flags:?} added {added:?} rows in its last commit, not {rows}").into());
    }
    Ok(peak)
}

fn main() -> Result<ExitCode, Failure> {
    let scratch = tempfile::tempdir()?;
    let file = scratch.path().join("rows.parquet");
    common::export_first(&file, ROWS as usize)?;
    let cases = [
        ("append", "new", "--workers 1", ROWS),
        ("append, 4 workers", "new", "--workers 4", ROWS),
        ("upsert on 4 keys", "new", "--set merge_keys=status --workers 1", 4),
        ("upsert", "new", "--set merge_keys=id --workers 1", ROWS),
        ("upsert of every row again, 4 workers", "same", "--set merge_keys=id --set app_id=again --workers 4", ROWS),
    ];
    let (table, mut lines, mut met) = (scratch.path().join("table"), Vec::new(), true);
    for (name, into, flags, rows) in cases {
        if into == "new" && table.exists() {
            std::fs::remove_dir_all(&table)?;
        }
        let peak = load(&file, &table, flags, rows)?;
        let beside = peak.saturating_sub(if flags.contains("merge_keys") { rows * LEAST_INDEX_BYTES } else { 0 });
        lines.push(format!("| {name} | {} | {} |", peak / 1_000_000, beside / 1_000_000));
        met &= beside < MOST_BYTES;
    }
    let mut zorder = Command::new(common::ddlake_path());
    let peak = peak_of(zorder.arg("optimize").arg(&table).args(["--zorder", "customer,cents"]))?;
    lines.push(format!("| `optimize --zorder` on two columns | {0} | {0} |", peak / 1_000_000));
    met &= peak < MOST_BYTES;
    println!("\n| Work | Peak MB | Beside the index (under 1000) |\n|---|---|---|");
    println!("{}\n\n{}", lines.join("\n"), if met { "Every target is met." } else { "A target is missed." });
    Ok(if met { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
