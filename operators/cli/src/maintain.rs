//! `ddlake optimize`, `vacuum`, `verify` and `restore`.

use std::time::{Duration, Instant};

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::{TableLocation, list, size};
use differential_deltalake_dataflow::metrics::series::gauge;
use differential_deltalake_delta::compaction::optimize::Optimize;
use differential_deltalake_delta::maintenance::progress::Progress;
use differential_deltalake_delta::maintenance::restore::Restore;
use differential_deltalake_delta::maintenance::vacuum::Vacuum;
use differential_deltalake_delta::maintenance::verify::Verify;
use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use metrics::Label;

use crate::{TableArguments, count, print, printable, say};

/// A progress bar on standard error, if that is a terminal. Dropping it clears the bar.
pub struct MaintenanceBar {
    bar: ProgressBar,
    started: Instant,
}

impl MaintenanceBar {
    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{msg:16} {wide_bar} {percent:>3}% {eta:>4} left");
        let bar = ProgressBar::new(1).with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        Self { bar: bar.with_message("reading the log"), started: Instant::now() }
    }

    pub fn listener(&self, table: &TableLocation) -> impl Fn(Progress) + use<> {
        let (bar, table) = (self.bar.clone(), Label::new("table", table.to_string()));
        move |Progress { stage, done, total, .. }| {
            if done == 0 {
                bar.reset();
                bar.set_message(stage);
                bar.set_length(total);
            }
            bar.set_position(done);
            let labels = [table.clone(), Label::new("stage", stage)];
            gauge("progress_ratio", "How far a maintenance command is through a stage", &labels)
                .set(done as f64 / total.max(1) as f64);
        }
    }

    /// Clears the bar, and returns the elapsed time as text.
    pub fn end(self) -> String {
        format!("{:.1} s", self.started.elapsed().as_secs_f64())
    }
}

impl Drop for MaintenanceBar {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

/// Merge small files, purge deleted rows and cluster new ones, or Z-order all. Safe beside a live sink
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ddlake optimize lake/orders
  ddlake optimize lake/orders --zorder customer,day --set target_file_size=32MiB

--set also takes target_file_size, memory_limit and compression.")]
pub struct OptimizeArguments {
    #[command(flatten)]
    table: TableArguments,
    /// Rewrite every file in Z-order, so that filters on these columns skip most files
    #[arg(long, value_name = "COLUMNS")]
    zorder: Option<String>,
}

impl OptimizeArguments {
    pub fn run(self) -> Result<()> {
        let (table, settings) = self.table.open(&["target_file_size", "memory_limit", "compression"])?;
        let columns = self.zorder.as_deref().map(|columns| list("--zorder", columns)).transpose()?;
        if columns.as_ref().is_some_and(Vec::is_empty) {
            bail!(Options, "`--zorder` names no column; name some, or leave it out");
        }
        let mut optimize = Optimize::new(table.clone()).zorder_by(columns.unwrap_or_default());
        for (key, value) in settings {
            optimize = match key {
                "target_file_size" => optimize.target_file_size(size(key, value)?),
                "memory_limit" => optimize.memory_limit(size(key, value)?),
                _ => optimize.compression(value.parse()?),
            };
        }
        let bar = MaintenanceBar::new();
        let done = optimize.on_progress(bar.listener(&table)).run()?;
        let (took, version) = (bar.end(), done.version);
        if done.commit_count > 0 {
            say(&format!(
                "{table}: rewrote {} ({}) as {} ({}) in {}; now at version {version} ({took})",
                count(done.files_removed, "file"),
                HumanBytes(done.bytes_removed),
                done.files_added,
                HumanBytes(done.bytes_written),
                count(done.commit_count, "commit"),
            ));
        } else if done.files_skipped == 0 {
            say(&format!("{table}: nothing to rewrite at version {version} ({took})"));
        }
        if let Some(version) = done.checkpoint {
            say(&format!("{table}: wrote a checkpoint of version {version}"));
        }
        if done.files_skipped > 0 {
            let skipped = count(done.files_skipped, "file");
            say(&format!("{table}: left {skipped} that another writer kept changing; run it again when that is idle"));
        }
        Ok(())
    }
}

/// Remove the files and log that no version inside the retention needs. Safe beside a live sink
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ddlake vacuum lake/orders --dry-run
  ddlake vacuum lake/orders --retain 1h --force")]
pub struct VacuumArguments {
    #[command(flatten)]
    table: TableArguments,
    /// How far back versions stay readable [default: the table's delta.deletedFileRetentionDuration, or 7d]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    retain: Option<Duration>,
    /// How far back the log goes [default: the table's delta.logRetentionDuration, or 30d]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    retain_log: Option<Duration>,
    /// Allow a retention below the table's own, which can break readers of older versions
    #[arg(long)]
    force: bool,
    /// Print the files that would be removed, and remove nothing
    #[arg(long)]
    dry_run: bool,
}

impl VacuumArguments {
    pub fn run(self) -> Result<()> {
        let (table, bar) = (self.table.open(&[])?.0, MaintenanceBar::new());
        let mut vacuum =
            Vacuum::new(table.clone()).force(self.force).dry_run(self.dry_run).on_progress(bar.listener(&table));
        if let Some(retention) = self.retain {
            vacuum = vacuum.retain(retention);
        }
        if let Some(retention) = self.retain_log {
            vacuum = vacuum.retain_log(retention);
        }
        let done = vacuum.run()?;
        let took = bar.end();
        if self.dry_run {
            print(|out| {
                done.paths.iter().chain(&done.log_paths).try_for_each(|path| writeln!(out, "{}", printable(path)))
            })?;
        }
        say(&format!(
            "{table}: {} {} and {} ({}), with a retention of {} ({took})",
            if self.dry_run { "would remove" } else { "removed" },
            count(done.paths.len() as u64, "file"),
            count(done.log_paths.len() as u64, "log file"),
            HumanBytes(done.bytes),
            humantime::format_duration(done.retention),
        ));
        Ok(())
    }
}

/// Check the log, files, row counts, statistics, deletion vectors and keys. Exits with 4 on damage
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ddlake verify lake/orders\n  ddlake verify lake/orders --keys customer,day")]
pub struct VerifyArguments {
    #[command(flatten)]
    table: TableArguments,
    /// The columns that must be unique [default: the merge_keys of the stream that committed last]
    #[arg(long, value_name = "COLUMNS")]
    keys: Option<String>,
}

impl VerifyArguments {
    pub fn run(self) -> Result<()> {
        let (table, bar) = (self.table.open(&[])?.0, MaintenanceBar::new());
        let keys = self.keys.as_deref().map(|keys| list("--keys", keys)).transpose()?;
        let mut verify = Verify::new(table.clone());
        if let Some(keys) = keys {
            verify = verify.keys(keys);
        }
        let done = verify.on_progress(bar.listener(&table)).run()?;
        let (took, version) = (bar.end(), done.version);
        print(|out| done.problems.iter().try_for_each(|problem| writeln!(out, "{}", printable(problem))))?;
        if !done.problems.is_empty() {
            bail!(Table, "{table}: version {version} is damaged: {}", count(done.problems.len() as u64, "problem"));
        }
        say(&format!(
            "{table}: version {version} is sound: {}, {}, {}{} ({took})",
            count(done.commit_count, "commit"),
            count(done.files, "file"),
            count(done.rows, "row"),
            if done.keys.is_empty() {
                ", and no key to check".into()
            } else {
                format!(", unique by {}", done.keys.join(", "))
            },
        ));
        Ok(())
    }
}

/// Return rows, columns, loaded files, offsets and tombstones to an earlier version. Stops live sinks
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ddlake restore lake/orders --version 41 --dry-run\n  ddlake restore lake/orders --version 41"
)]
pub struct RestoreArguments {
    #[command(flatten)]
    table: TableArguments,
    /// The version to return to, as `ddlake history` lists it
    #[arg(long, value_name = "V")]
    version: u64,
    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl RestoreArguments {
    pub fn run(self) -> Result<()> {
        let table = self.table.open(&[])?.0;
        let done = Restore::new(table.clone(), self.version).dry_run(self.dry_run).run()?;
        say(&format!(
            "{table}: {} version {}{}: {} in place of {}, {} added and {} removed; {} at version {}",
            if self.dry_run { "would restore" } else { "restored" },
            self.version,
            if done.schema_changed { " with its schema" } else { "" },
            count(done.rows_after, "row"),
            done.rows_before,
            count(done.files_added, "file"),
            done.files_removed,
            if self.dry_run { "still" } else { "now" },
            done.version,
        ));
        Ok(())
    }
}
