//! What `load` and `sql` share: their flags, progress, Ctrl-C and summary.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use differential_deltalake_connectors::{Job, Loaded, Observer};
use differential_deltalake_core::error::Result;
use differential_deltalake_dataflow::cluster::Cluster;
use differential_deltalake_delta::maintenance::progress::Progress;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::{INTERRUPTED, count, properties, say};

/// Whether the job has started to feed input. Before that, Ctrl-C exits at once.
static FEEDING: AtomicBool = AtomicBool::new(false);
static INTERRUPT: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
pub struct JobFlags {
    /// A sink option, such as write_mode=upsert, merge_keys=id or partition_columns=year. For inputs also source.KEY,
    /// such as source.storage.aws_region, source.kafka.security.protocol, or source.filter for a Delta table
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<String>,
    /// Keep taking new files, records, changes and versions, until Ctrl-C
    #[arg(long)]
    follow: bool,
    #[command(flatten)]
    files: FileFlags,
    #[command(flatten)]
    cluster: ClusterFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Files")]
struct FileFlags {
    /// Append bad records and unreadable files to this file as JSON Lines, and go on [default: stop at the first]
    #[arg(long, value_name = "FILE")]
    rejects: Option<String>,
    /// What to do with a file that has changed since it was loaded. Its earlier rows stay, unless a view reloads it [default: error]
    #[arg(long, value_parser = ["error", "skip", "reload", "add"])]
    on_changed: Option<String>,
    /// What to do with a file that has a loaded file's bytes, under another name and time [default: error]
    #[arg(long, value_parser = ["error", "skip", "load"])]
    on_duplicate: Option<String>,
    /// What an upsert with no sequence does with a new file that sorts before a loaded one [default: error]
    #[arg(long, value_parser = ["error", "skip", "load"])]
    on_late: Option<String>,
    /// Which of a run's files such an upsert takes for the newest [default: they must agree]
    #[arg(long, value_parser = ["name", "time"])]
    order: Option<String>,
    /// How long a local file must stay unchanged before --follow takes it [default: 2s]
    #[arg(long, value_name = "DURATION")]
    settle: Option<String>,
    /// Forget loaded files once they are this old, and never load a file that is older [default: remember all]
    #[arg(long, value_name = "DURATION")]
    forget_after: Option<String>,
    /// Give these columns the wider types that new values need, which writes the table's files again
    #[arg(long, value_name = "COLUMNS")]
    widen: Vec<String>,
    /// Add a column with the path or URL of each row's file
    #[arg(long, value_name = "COLUMN")]
    name_column: Option<String>,
    /// Take no columns from folders such as day=1
    #[arg(long)]
    no_folder_columns: bool,
    /// Accept change events of another table than the earlier ones
    #[arg(long)]
    any_source_table: bool,
    /// Let a delete find no row even if its key, such as 0, could be a filler
    #[arg(long)]
    allow_unmatched_deletes: bool,
    /// Store each of Debezium's events as a row, for an audit table, instead of applying it
    #[arg(long)]
    raw_events: bool,
    /// The unquoted CSV text that means null [default: \N, and NA in a file that has it among numbers or dates]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    null: Option<String>,
    /// One character, or tab [default: a comma, semicolon, tab or bar, as the first lines show]
    #[arg(long, value_name = "CHARACTER", allow_hyphen_values = true)]
    separator: Option<String>,
    /// The line that names the columns [default: the first, or that below a title]
    #[arg(long, value_name = "N")]
    header_line: Option<String>,
    /// The first line is a row. Its columns are the table's, or those of schema, or _c0, _c1 and so on
    #[arg(long)]
    no_header: bool,
    /// Whether double quotes enclose values, or are ordinary characters [default: as the values show]
    #[arg(long, value_name = "KIND", value_parser = ["double", "none"])]
    quote: Option<String>,
    /// How values hold quotes: doubled, after a backslash, or with backslashes for all special characters [default: as
    /// the values show]
    #[arg(long, value_name = "KIND", value_parser = ["double", "spark", "backslash"])]
    escape: Option<String>,
    /// Such as windows-1250 or shift_jis [default: as the bytes show]
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
    /// The decimal mark: point or comma [default: as the numbers show]
    #[arg(long, value_name = "MARK")]
    decimal: Option<String>,
    /// The order in dates such as 01/02/2024; none keeps them as text [default: as the dates show]
    #[arg(long, value_name = "ORDER", value_parser = ["dmy", "mdy", "ymd", "none"])]
    date_order: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Workers")]
struct ClusterFlags {
    /// Worker threads in each process [default: one for each core, up to 4; with several processes, 1]
    #[arg(long, short, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    workers: Option<u16>,
    /// Processes in all. Start each with the same arguments; process 0 needs the files
    #[arg(long, default_value_t = 1, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=4096))]
    processes: u16,
    /// This process's number, from 0
    #[arg(long, default_value_t = 0, value_name = "N")]
    process: u16,
    /// A file with each process's host:port, one a line. Other hosts than loopback need a shared secret in
    /// DDLAKE_CLUSTER_SECRET [default: 127.0.0.1, from port 2101]
    #[arg(long, value_name = "FILE")]
    hostfile: Option<PathBuf>,
    /// How long a process may take to join, or be silent, before the others stop
    #[arg(long, default_value = "60s", value_name = "DURATION", value_parser = humantime::parse_duration)]
    peer_timeout: Duration,
}

/// Shows a bar on standard error, if that is a terminal.
struct TerminalObserver(ProgressBar);

impl Observer for TerminalObserver {
    fn note(&self, note: &str) {
        self.0.suspend(|| say(note));
    }

    fn progress(&self, Progress { stage, done, total, .. }: Progress) {
        let bar = &self.0;
        if bar.message() != stage || bar.length() != Some(total) || done < bar.position() {
            let template = if total == 0 {
                "{msg} {spinner} {elapsed}"
            } else {
                "{msg:8} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta:>4} left"
            };
            bar.set_style(ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()));
            bar.set_message(stage);
            bar.set_length(total);
            bar.reset();
            if total == 0 { bar.enable_steady_tick(Duration::from_millis(200)) } else { bar.disable_steady_tick() }
        }
        bar.set_position(done.min(total));
    }

    fn feeding(&self) {
        FEEDING.store(true, Ordering::SeqCst);
    }

    fn interrupted(&self) -> bool {
        interrupted()
    }
}

pub fn interrupted() -> bool {
    INTERRUPT.load(Ordering::SeqCst)
}

/// Converts the flags that were given into `file.*` properties.
pub fn file_properties(flags: &[(&str, &Option<String>)]) -> Vec<(String, String)> {
    flags.iter().filter_map(|(key, value)| Some((format!("file.{key}"), value.as_ref()?.clone()))).collect()
}

impl JobFlags {
    pub fn properties(&self) -> Result<Vec<(String, String)>> {
        let (flags, switch) = (&self.files, |is_on: bool| is_on.then(|| "true".to_owned()));
        let mut all = file_properties(&[
            ("rejects", &flags.rejects),
            ("on_changed", &flags.on_changed),
            ("on_duplicate", &flags.on_duplicate),
            ("on_late", &flags.on_late),
            ("order", &flags.order),
            ("settle", &flags.settle),
            ("forget_after", &flags.forget_after),
            ("name_column", &flags.name_column),
            ("no_folder_columns", &switch(flags.no_folder_columns)),
            ("allow_unmatched_deletes", &switch(flags.allow_unmatched_deletes)),
            ("any_source_table", &switch(flags.any_source_table)),
            ("raw_events", &switch(flags.raw_events)),
            ("null", &flags.null),
            ("separator", &flags.separator),
            ("header_line", &flags.header_line),
            ("no_header", &switch(flags.no_header)),
            ("quote", &flags.quote),
            ("escape", &flags.escape),
            ("encoding", &flags.encoding),
            ("decimal", &flags.decimal),
            ("date_order", &flags.date_order),
        ]);
        all.extend(flags.widen.iter().map(|columns| ("file.widen".into(), columns.clone())));
        all.extend(properties(&self.settings)?.into_iter().map(|(key, value)| (key.into(), value.into())));
        Ok(all)
    }

    pub fn explain(jobs: Vec<Job>) -> Result<String> {
        differential_deltalake_connectors::explain(jobs, &TerminalObserver(ProgressBar::hidden()))
    }

    pub fn run(self, jobs: Vec<Job>) -> Result<()> {
        let ClusterFlags { workers, processes, process, hostfile, peer_timeout } = self.cluster;
        // Every process must have the same number of workers, so with several processes the default ignores the cores.
        let cores = if processes == 1 { default_workers() } else { 1 };
        let cluster = Cluster::new(workers.map_or(cores, usize::from)).peer_timeout(peer_timeout).hosts(
            hostfile.as_deref(),
            processes.into(),
            process.into(),
        )?;
        supervise(|observer| differential_deltalake_connectors::run(jobs, self.follow, cluster, observer))
    }
}

pub fn default_workers() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from).min(4)
}

/// Shows the progress of `run`, lets Ctrl-C interrupt it, and says what it did to each table.
pub fn supervise(run: impl FnOnce(Arc<dyn Observer>) -> Result<Vec<Loaded>>) -> Result<()> {
    // Stopping at any moment is safe. The first Ctrl-C only lets the closed epochs commit first.
    let on_signal = || {
        if !FEEDING.load(Ordering::SeqCst) || INTERRUPT.swap(true, Ordering::SeqCst) {
            std::process::exit(INTERRUPTED.into());
        }
    };
    // Without a handler Ctrl-C kills the process, which is safe too.
    ctrlc::set_handler(on_signal).unwrap_or_default();
    let (bar, began) = (ProgressBar::new(0).with_finish(ProgressFinish::AndClear), Instant::now());
    let loaded = run(Arc::new(TerminalObserver(bar.clone())));
    bar.finish_and_clear();
    for loaded in &loaded? {
        say(&describe(loaded, began.elapsed()));
    }
    Ok(())
}

fn describe(loaded: &Loaded, took: Duration) -> String {
    let Loaded { table, files, rows, rejected, rejected_files, left_out, summary, .. } = loaded;
    let unless_zero = |number: u64, text: String| if number > 0 { text } else { String::new() };
    let reasons: Vec<_> = left_out.iter().map(|(reason, files)| format!("{files} {reason}")).collect();
    let all = left_out.values().sum();
    let left_out = unless_zero(*rejected_files, format!("; set {} aside", count(*rejected_files, "file")))
        + &unless_zero(all, format!("; left out {}: {}", count(all, "file"), reasons.join(", ")));
    let Some(summary) = summary else { return format!("{table}: nothing new to load{left_out}") };
    format!(
        "{table}: {}{}added {} and removed {} in {}{}{}{left_out}; now at version {} ({:.1} s)",
        unless_zero(*files, format!("read {} of {}, ", count(*rows, "row"), count(*files, "file")))
            + &unless_zero(if *files == 0 { *rows } else { 0 }, format!("read {}, ", count(*rows, "row"))),
        unless_zero(*rejected, format!("rejected {}, ", count(*rejected, "record"))),
        summary.rows_added,
        summary.rows_removed,
        count(summary.commit_count, "commit"),
        unless_zero(summary.skipped_updates, format!(", and dropped {} that it already held", summary.skipped_updates)),
        unless_zero(
            summary.stale_updates,
            format!("; dropped {} for a lower sequence", count(summary.stale_updates, "update"))
        ),
        summary.version,
        took.as_secs_f64(),
    )
}
