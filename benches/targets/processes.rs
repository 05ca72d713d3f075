//! The processes that measure, ours and the peers', and what they report.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::appends::Bulk;
use crate::common::{self, Failure};
use crate::stream::Stream;
use crate::{appends, large, tpch, views};

/// What this program does when it is started by itself.
#[derive(Serialize, Deserialize)]
pub enum Task {
    Stream(Stream),
    Bulk(Bulk, PathBuf),
    Query3(PathBuf),
    Narrow(large::Narrow),
    /// With whether the sums are stored.
    Sums(PathBuf, bool),
}

/// One process's run of some epochs.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Measured {
    /// For each epoch.
    pub seconds: Vec<f64>,
    /// From the first of them until the writer has ended.
    pub total_seconds: f64,
    pub cpu_seconds: f64,
    /// What the table's folder gained in that time.
    pub bytes: f64,
    /// What this process itself wrote to disks in that time.
    pub own_bytes: f64,
    /// When each epoch began, in seconds since 1970.
    pub began: Vec<f64>,
    /// From before the writer is made until the first epoch is durable.
    pub first_commit: f64,
    pub peak_memory: f64,
    /// The median seconds of each stage of a commit.
    pub stages: [f64; 4],
}

impl Measured {
    pub fn median(&self) -> f64 {
        common::median(self.seconds.iter().copied())
    }

    pub fn mean(&self) -> f64 {
        self.total_seconds / self.seconds.len() as f64
    }

    pub fn print_stages(&self) {
        let [apply, queue, write, commit] = self.stages.map(|seconds| seconds * 1e3);
        println!("Median ms by stage: apply {apply:.2}, queue {queue:.2}, write {write:.2}, commit {commit:.2}.");
    }

    pub fn quantile(&self, share: f64) -> f64 {
        let mut seconds = self.seconds.clone();
        seconds.sort_by(f64::total_cmp);
        seconds[((share * seconds.len() as f64).ceil() as usize).max(1) - 1]
    }
}

impl Task {
    pub fn carry_out(self) -> Result<(), Failure> {
        let mut measured = match self {
            Self::Stream(stream) => stream.measure()?,
            Self::Bulk(bulk, folder) => appends::measure(bulk, &folder)?,
            Self::Narrow(narrow) => narrow.measure()?,
            Self::Sums(table, stores_state) => views::measure_epochs(&table, stores_state)?,
            Self::Query3(folder) => tpch::measure(&folder)?,
        };
        measured.peak_memory = common::peak_memory("self").ok_or("the system does not report peak memory")? as f64;
        println!("{}", serde_json::to_string(&measured)?);
        Ok(())
    }

    pub fn start(&self) -> Result<Child, Failure> {
        start(Command::new(std::env::current_exe()?).arg(serde_json::to_string(self)?))
    }

    pub fn run(&self) -> Result<Measured, Failure> {
        result(self.start()?)
    }
}

/// A script of this folder.
pub fn python(script: &str) -> Result<Command, Failure> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut command = Command::new(std::env::var("DDLAKE_PYTHON").map_err(|_| "run this through benches/run")?);
    command.arg(root.join("targets").join(script)).env("PYTHONPATH", root.join("../tests/python"));
    Ok(command)
}

/// Calls a function of `peers.py`.
pub fn peer<T: DeserializeOwned>(function: &str, arguments: impl Serialize) -> Result<T, Failure> {
    result(start(python("peers.py")?.arg(function).arg(serde_json::to_string(&arguments)?))?)
}

/// Starts a process once the last one's writes have reached the disk.
pub fn start(command: &mut Command) -> Result<Child, Failure> {
    Command::new("sync").status()?;
    Ok(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?)
}

pub fn result<T: DeserializeOwned>(child: Child) -> Result<T, Failure> {
    let output = child.wait_with_output()?;
    if !output.status.success() {
        return Err("a measurement failed".into());
    }
    Ok(serde_json::from_slice(&output.stdout)?)
}

/// What all threads of this process have used, in the kernel too.
pub fn cpu_seconds() -> Result<f64, Failure> {
    /// Linux counts in these, whatever its own rate.
    const TICKS_A_SECOND: f64 = 100.0;
    let status = std::fs::read_to_string("/proc/self/stat")?;
    let fields = status.rsplit(')').next().unwrap_or_default().split_whitespace();
    Ok(fields.skip(11).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()? / TICKS_A_SECOND)
}

/// How many bytes this process has sent to disks, in whole pages.
pub fn own_bytes() -> Result<f64, Failure> {
    let counts = std::fs::read_to_string("/proc/self/io")?;
    Ok(counts
        .lines()
        .find_map(|line| line.strip_prefix("write_bytes: "))
        .ok_or("the system does not count writes")?
        .parse()?)
}

/// Zero for what is not there: a URL, or a file that has just been renamed.
pub fn bytes_in(path: &Path) -> f64 {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| bytes_in(&entry.path())).sum(),
        Err(_) => path.metadata().map_or(0.0, |file| file.len() as f64),
    }
}
