//! `ddlake read` and `ddlake changes`.

use std::io::{self, BufWriter, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow::array::{ArrayRef, Int64Array, RecordBatch};
use arrow::datatypes::{DataType, Field, Fields, Schema};
use clap::ValueEnum;
use differential_deltalake_core::error::{ErrorKind, Result, bail, error};
use differential_deltalake_core::row::layout::recast;
use differential_deltalake_core::row::schema::position;
use differential_deltalake_delta::runtime;
use differential_deltalake_delta::source::fetch::{FetchedUpdates, fetch};
use differential_deltalake_delta::source::follower::{NextVersion, OpenedSourceTable, SourceBegin};
use differential_deltalake_delta::source::options::{SourceConfig, SourceStart};
use differential_deltalake_delta::source::read_plan::SourceSummary;
use differential_deltalake_delta::store::Store;

use crate::output::{OutputFormat, OutputStream, Printer};
use crate::{TableArguments, count, say};

/// The columns that `changes` puts before the table's own.
const CHANGE_COLUMNS: [&str; 2] = ["_commit_version", "_change"];

#[derive(clap::Args)]
struct ReadSelection {
    #[command(flatten)]
    table: TableArguments,
    /// Only the rows for which this holds, such as "day >= '2024-03-01' AND origin IN ('JFK', 'LGA')"
    #[arg(long = "where", value_name = "EXPR", allow_hyphen_values = true)]
    condition: Option<String>,
    /// Only these columns, in this order
    #[arg(long, value_name = "COLUMNS")]
    columns: Option<String>,
    /// At most this many rows
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
    /// [default: that of the output's extension, or else table]
    #[arg(long, value_enum)]
    format: Option<OutputFormat>,
    /// Write to this file, which appears only once it is whole [default: standard output]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
}

/// Print a table's rows, as they are or as they were
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ddlake read lake/flights --where \"origin = 'JFK' AND month = 7\" --columns carrier,dest --limit 20
  ddlake read lake/flights --version 41 --output flights.parquet")]
pub struct ReadArguments {
    #[command(flatten)]
    selection: ReadSelection,
    /// This version [default: the latest]
    #[arg(long, value_name = "V", group = "at")]
    version: Option<String>,
    /// The version that holds the updates up to and including this epoch
    #[arg(long, value_name = "E", group = "at", allow_hyphen_values = true)]
    epoch: Option<String>,
    /// The version that was the latest at this time, such as 2024-03-01T12:00:00Z
    #[arg(long, value_name = "TIME", group = "at")]
    time: Option<String>,
    /// The stream whose epoch is meant
    #[arg(long, value_name = "ID", requires = "epoch")]
    app_id: Option<String>,
}

/// Print the rows that some versions added and removed, with _commit_version and a _change of 1 or -1
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  ddlake changes lake/orders --from 40 --to 42\n  ddlake changes lake/orders --from 40 --format jsonl"
)]
pub struct ChangesArguments {
    #[command(flatten)]
    selection: ReadSelection,
    /// The first version whose changes are printed
    #[arg(long, value_name = "V")]
    from: u64,
    /// The last [default: the latest]
    #[arg(long, value_name = "V")]
    to: Option<u64>,
}

impl ReadArguments {
    pub fn run(self) -> Result<()> {
        let given =
            [("at_version", self.version), ("at_epoch", self.epoch), ("at_time", self.time), ("app_id", self.app_id)];
        let mut options = self.selection.options()?;
        for (key, value) in given {
            if let Some(value) = value {
                options = options.set(key, &value)?;
            }
        }
        self.selection.print(options, false)
    }
}

impl ChangesArguments {
    pub fn run(self) -> Result<()> {
        let options =
            SourceConfig { start: SourceStart::Changes(self.from), until: self.to, ..self.selection.options()? };
        self.selection.print(options, true)
    }
}

impl ReadSelection {
    fn options(&self) -> Result<SourceConfig> {
        let mut options = SourceConfig { filter: self.condition.clone(), ..SourceConfig::new(self.table.open(&[])?.0) };
        if let Some(columns) = &self.columns {
            options = options.set("columns", columns)?;
        }
        if options.columns.as_ref().is_some_and(Vec::is_empty) {
            bail!(Options, "`--columns` names none; name some, or leave it out");
        }
        Ok(options)
    }

    fn print(&self, options: SourceConfig, as_changes: bool) -> Result<()> {
        let of_extension = || OutputFormat::from_str(self.output.as_ref()?.extension()?.to_str()?, true).ok();
        let format = match (self.format.or_else(of_extension), self.output.as_ref().and_then(|path| path.extension())) {
            (None, Some(other)) if other != "txt" => {
                bail!(
                    Options,
                    "{other:?} is not csv, jsonl, parquet or txt; use one of those extensions, or give `--format`"
                )
            }
            (format, _) => format.unwrap_or(OutputFormat::Table),
        };
        // If the output is a symbolic link, keep the link and replace its target.
        let output = self.output.as_ref().map(|path| path.canonicalize().unwrap_or(path.clone()));
        if format == OutputFormat::Parquet && self.output.is_none() && io::stdout().is_terminal() {
            bail!(Options, "Parquet is not for a terminal; give `--output FILE`");
        }
        let unwritable = |cause: io::Error| error!(Storage, "cannot write the output: {cause}");
        let file = output
            .as_deref()
            .filter(|path| !path.exists() || path.is_file())
            .map(temporary_file_beside)
            .transpose()
            .map_err(unwritable)?;
        let out: OutputStream = match (&file, &self.output) {
            (Some(file), _) => Box::new(BufWriter::new(file.reopen().map_err(unwritable)?)),
            (None, Some(device)) => Box::new(BufWriter::new(std::fs::File::create(device).map_err(unwritable)?)),
            (None, None) => Box::new(BufWriter::new(io::stdout())),
        };
        let read = runtime::on_own_thread(|| self.read(&options, as_changes, format, out))
            .map_err(|error| error.at(&options.location))?;
        let summary = match read {
            Err(cause) if cause.kind() == io::ErrorKind::BrokenPipe => return Ok(()),
            read => read.map_err(unwritable)?,
        };
        if let Some((file, path)) = file.zip(output) {
            file.persist(path).map_err(|cause| unwritable(cause.error))?;
        }
        say(&format!("{}: {}", options.location, describe(summary, self.condition.is_some())));
        Ok(())
    }

    /// Reads and prints the rows. The outer error comes from the table, and the inner one from the output.
    fn read(
        &self,
        options: &SourceConfig,
        as_changes: bool,
        format: OutputFormat,
        out: OutputStream,
    ) -> Result<io::Result<SourceSummary>> {
        let store = Store::open(&options.location)?;
        let opening = OpenedSourceTable::new(&store, options)?;
        let own: Fields =
            opening.schema().fields().iter().map(|field| Field::clone(field).with_nullable(true)).collect();
        let added = CHANGE_COLUMNS.iter().filter(|_| as_changes);
        if let Some(name) = added.clone().find(|name| position(&own, name).is_some()) {
            bail!(Schema, "the table has a column `{name}`, which `changes` adds; leave it out with `--columns`");
        }
        let all = added.map(|name| Arc::new(Field::new(*name, DataType::Int64, false))).chain(own.iter().cloned());
        let (all, own) = (Arc::new(Schema::new(all.collect::<Fields>())), Arc::new(Schema::new(own)));
        let (mut follower, mut summary) = (opening.begin(SourceBegin::AsAsked)?, SourceSummary::default());
        let (mut printer, mut printed) = (Printer::new(format, all.clone(), out), 0);
        let limit = self.limit.unwrap_or(u64::MAX);
        while let NextVersion::Read(read) = follower.next_version()? {
            let fetched = fetch(&store, &read.request, &read.tasks, &mut |FetchedUpdates { batch, diffs, .. }| {
                let rows = (batch.num_rows() as u64).min(limit - printed) as usize;
                let numbers =
                    [Int64Array::from_value(read.version as i64, rows), Int64Array::from(diffs[..rows].to_vec())];
                let numbers = numbers.into_iter().filter(|_| as_changes).map(|numbers| Arc::new(numbers) as ArrayRef);
                let columns = numbers.chain(recast(&batch.slice(0, rows), &own)?.columns().iter().cloned()).collect();
                let batch = RecordBatch::try_new(all.clone(), columns).map_err(|cause| error!(Schema, "{cause}"))?;
                if let Some(Err(cause)) = printer.as_mut().ok().map(|printer| printer.print(&batch)) {
                    printer = Err(cause);
                }
                printed += rows as u64;
                if printer.is_err() || printed == limit { bail!(Aborted, "enough") } else { Ok(()) }
            });
            summary.add(read.skipped);
            summary.version = summary.version.max(Some(read.version));
            match fetched {
                Err(error) if error.kind() == ErrorKind::Aborted => break,
                fetched => summary.add(fetched.map_err(|error| error.at(format_args!("version {}", read.version)))?),
            }
        }
        summary.updates = printed;
        Ok(printer.and_then(Printer::finish).map(|()| summary))
    }
}

/// Creates a temporary file in the folder of `path`, with the permissions of an ordinary new file.
fn temporary_file_beside(path: &Path) -> io::Result<tempfile::NamedTempFile> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    tempfile::Builder::new().make_in(folder, |path| std::fs::File::create_new(path))
}

fn describe(summary: SourceSummary, filtered: bool) -> String {
    let version = summary.version.map(|version| format!(" at version {version}")).unwrap_or_default();
    let rows = count(summary.updates, "row");
    if !filtered {
        return format!("{rows}{version}");
    }
    format!(
        "{rows}{version}; skipped {} by partition, {} by bucket and {} by statistics, and {}",
        count(summary.files_skipped_by_partition, "file"),
        summary.files_skipped_by_bucket,
        summary.files_skipped_by_statistics,
        count(summary.row_groups_skipped, "row group"),
    )
}
