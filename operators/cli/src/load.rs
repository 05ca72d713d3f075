//! `ddlake load` and `ddlake sql`.

use std::io::Read;
use std::path::PathBuf;

use clap::ValueHint;
use differential_deltalake_connectors::{Job, JobInput};
use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_sql::Sql;

use crate::jobs::{JobFlags, file_properties};

/// The largest SQL script, in bytes.
const MAX_SCRIPT_BYTES: u64 = 4 << 20;

/// Load files, a topic, a database's table or a Delta table into a table, skipping what it already holds
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ddlake load events/ --table lake/events
  ddlake load 'exports/*.csv.gz' --table lake/sales --date-order dmy --rejects rejects.jsonl
  ddlake load s3://cdc/customers --table lake/customers --set merge_keys=id --set sequence_column=source.lsn --follow
  ddlake load view.parquet --table lake/view --set write_mode=mirror --epoch-column t --diff-column diff
  ddlake load lake/orders --table backup/orders --follow
  ddlake load kafka://broker:9092/clicks --table lake/clicks --follow")]
pub struct LoadArguments {
    /// Files, folders, patterns, URLs, - for standard input, or one Delta table, kafka://HOST:PORT/TOPIC or
    /// postgres://USER@HOST/DB?table=SCHEMA.TABLE. A file is CSV, JSON, Debezium events or Parquet, and may be compressed with gzip or zstd
    #[arg(required = true, value_name = "INPUT")]
    inputs: Vec<PathBuf>,
    /// The table's folder or URL, or its name in a catalog. It is created if it does not exist
    #[arg(long, value_hint = ValueHint::DirPath)]
    table: String,
    /// An integer column that gives each row's epoch, in order [default: each file is one epoch]
    #[arg(long, value_name = "COLUMN")]
    epoch_column: Option<String>,
    /// An integer column that says how often each row is inserted or, if negative, retracted
    #[arg(long, value_name = "COLUMN")]
    diff_column: Option<String>,
    #[command(flatten)]
    flags: JobFlags,
}

impl LoadArguments {
    pub fn run(self) -> Result<()> {
        let mut properties = self.flags.properties()?;
        if properties.iter().any(|(key, _)| key == "table_path") {
            bail!(Options, "`table_path` is given by `--table`; leave the `--set` out");
        }
        properties.push(("table_path".into(), self.table));
        properties.extend(file_properties(&[("epoch_column", &self.epoch_column), ("diff_column", &self.diff_column)]));
        self.flags.run(vec![Job {
            place: None,
            inputs: vec![JobInput::Paths(self.inputs)],
            properties,
            shared: 0,
            query: None,
        }])
    }
}

/// Keep tables from files, topics, databases and Delta tables with INSERT INTO ... SELECT ... WITH (...)
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ddlake sql spent.sql --input orders=orders/
  ddlake sql spent.sql --input orders=lake/orders --follow --workers 4

where spent.sql is
  INSERT INTO spent SELECT customer, sum(amount) AS total FROM orders GROUP BY customer
  WITH (connector = 'delta_sink', table_path = 'lake/spent');")]
pub struct SqlArguments {
    /// The script, or - for standard input
    file: PathBuf,
    /// What a name in FROM stands for: anything that `ddlake load` takes. A name may be given several files
    #[arg(long = "input", value_name = "NAME=PATH")]
    inputs: Vec<String>,
    /// Print each statement's plan and what it keeps in memory, and write nothing
    #[arg(long)]
    explain: bool,
    #[command(flatten)]
    flags: JobFlags,
}

impl SqlArguments {
    fn script(&self) -> std::io::Result<String> {
        let bytes: Box<dyn Read> = if self.file.as_os_str() == "-" {
            Box::new(std::io::stdin())
        } else {
            Box::new(std::fs::File::open(&self.file)?)
        };
        let mut script = String::new();
        encoding_rs_io::DecodeReaderBytes::new(bytes).take(MAX_SCRIPT_BYTES + 1).read_to_string(&mut script)?;
        Ok(script)
    }

    pub fn run(self) -> Result<()> {
        let name = self.file.display();
        let script = self
            .script()
            .map_err(|cause| error!(Options, "cannot read {name} ({cause}); check the path, and save it in UTF-8"))?;
        if script.len() as u64 > MAX_SCRIPT_BYTES {
            bail!(Options, "{name} is longer than {} MiB; put its data in an input", MAX_SCRIPT_BYTES >> 20);
        }
        let mut sql =
            self.flags.properties()?.iter().try_fold(Sql::new(script), |sql, (key, value)| sql.set(key, value))?;
        for input in &self.inputs {
            let named = input
                .split_once('=')
                .filter(|(name, path)| !name.is_empty() && !name.contains("://") && !path.is_empty());
            let (name, path) = named
                .ok_or_else(|| error!(Options, "an `--input` lacks its name or its path; write `--input NAME=PATH`"))?;
            sql = sql.input(name.trim(), path);
        }
        let mut jobs = sql.jobs().map_err(|error| error.at(&name))?;
        for job in &mut jobs {
            job.place = job.place.take().map(|place| format!("{name}: the statement at {place}"));
        }
        if self.explain {
            let plans = JobFlags::explain(jobs)?;
            return crate::print(|out| plans.lines().try_for_each(|line| writeln!(out, "{}", crate::printable(line))));
        }
        self.flags.run(jobs)
    }
}
