//! `ddlake history`.

use std::io::{self, Write};

use chrono::{DateTime, SecondsFormat};
use differential_deltalake_core::error::Result;
use differential_deltalake_delta::history::{History, Version};
use serde::Serialize;

use crate::output::write_aligned;
use crate::{TableArguments, print, printable};

/// List a table's versions, oldest first, with the epochs and rows of each
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ddlake history lake/orders\n  ddlake history lake/orders --json | tail -n 1")]
pub struct HistoryArguments {
    #[command(flatten)]
    table: TableArguments,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct HistoryRow<'a> {
    version: u64,
    time: Option<String>,
    operation: Option<&'a str>,
    app_id: Option<&'a str>,
    lower: Option<i64>,
    upper: Option<i64>,
    rows_added: Option<u64>,
    rows_removed: Option<u64>,
    inputs: &'a [String],
}

impl<'a> HistoryRow<'a> {
    fn new(version: &'a Version) -> Self {
        let millis = version.time.and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
        let time = millis.and_then(|since| DateTime::from_timestamp_millis(since.as_millis().try_into().ok()?));
        Self {
            version: version.version,
            time: time.map(|time| time.to_rfc3339_opts(SecondsFormat::Millis, true)),
            operation: version.operation.as_deref(),
            app_id: version.app_id.as_deref(),
            lower: version.epochs.as_ref().map(|epochs| epochs.start),
            upper: version.epochs.as_ref().map(|epochs| epochs.end),
            rows_added: version.rows_added,
            rows_removed: version.rows_removed,
            inputs: &version.inputs,
        }
    }

    fn cells(&self) -> [String; 8] {
        let cell = |value: Option<String>| value.map_or("-".into(), |text| printable(&text));
        [
            self.version.to_string(),
            cell(self.time.clone()),
            cell(self.operation.map(String::from)),
            cell(self.app_id.map(String::from)),
            cell(self.lower.zip(self.upper).map(|(lower, upper)| format!("[{lower}, {upper})"))),
            cell(self.rows_added.map(|rows| rows.to_string())),
            cell(self.rows_removed.map(|rows| rows.to_string())),
            printable(&self.inputs.join(", ")),
        ]
    }
}

impl HistoryArguments {
    pub fn run(self) -> Result<()> {
        let history = History::read(self.table.open(&[])?.0)?;
        let rows: Vec<_> = history.versions().iter().map(HistoryRow::new).collect();
        print(|out| if self.json { print_json(&rows, out) } else { print_table(&rows, out) })
    }
}

fn print_json(rows: &[HistoryRow], out: &mut dyn Write) -> io::Result<()> {
    rows.iter().try_for_each(|row| writeln!(out, "{}", serde_json::to_string(row)?))
}

fn print_table(rows: &[HistoryRow], out: &mut dyn Write) -> io::Result<()> {
    let header = ["version", "time", "operation", "app_id", "epochs", "added", "removed", "inputs"].map(String::from);
    write_aligned(
        &[header].into_iter().chain(rows.iter().map(HistoryRow::cells)).map(Vec::from).collect::<Vec<_>>(),
        out,
    )
}
