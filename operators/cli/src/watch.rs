//! `ddlake monitor` and `ddlake advise`.

use std::time::Duration;

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::{list, size};
use differential_deltalake_dataflow::metrics::server::STALLED;
use differential_deltalake_delta::maintenance::advise::Advise;

use crate::monitor::{Monitor, Webhook};
use crate::{TableArguments, count, print, printable, say};

/// Serve a read-only web page of some tables' runs and history, and post their trouble to a webhook
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ddlake monitor lake/orders lake/revenue
  ddlake monitor s3://lake/orders --set storage.aws_region=eu-west-1 --webhook https://chat.example/hook")]
pub struct MonitorArguments {
    /// Folders, URLs or names in a catalog. A table that does not exist yet counts as unreadable until it does
    #[arg(required = true, value_name = "TABLE")]
    tables: Vec<String>,
    /// An option of the object store, such as storage.aws_region=eu-west-1, for the tables that have one
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<String>,
    /// The page's address. It has no login, so think before you open it to a network
    #[arg(long, default_value = "127.0.0.1:8642", value_name = "ADDR")]
    listen: String,
    /// Post JSON here when a run fails, stalls or is lost, and when its stream recovers
    #[arg(long, value_name = "URL", env = "DDLAKE_WEBHOOK", hide_env_values = true)]
    webhook: Option<String>,
    /// How long work may wait with nothing becoming durable [default: 5m]
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    stall_after: Option<Duration>,
    /// How often the tables are read
    #[arg(long, default_value = "2s", value_name = "DURATION", value_parser = humantime::parse_duration)]
    every: Duration,
}

impl MonitorArguments {
    pub fn run(self) -> Result<()> {
        if !(50..=3_600_000).contains(&self.every.as_millis()) {
            bail!(Options, "`--every` must be between 50ms and an hour; correct it");
        }
        let is_remote = |table: &str| table.contains("://") && !table.starts_with("file:");
        let (any_remote, mut tables) = (self.tables.iter().any(|table| is_remote(table)), Vec::new());
        for (nth, table) in self.tables.iter().enumerate() {
            let applies = |setting: &&String| is_remote(table) || !any_remote || setting.starts_with("catalog");
            let settings = self.settings.iter().filter(applies).cloned().collect();
            if !self.tables[..nth].contains(table) {
                tables.push(TableArguments { table: table.clone(), settings }.open(&[])?.0);
            }
        }
        let webhook = self.webhook.as_deref().filter(|url| !url.is_empty()).map(Webhook::new).transpose()?;
        let stall_after = self.stall_after.unwrap_or(STALLED);
        let address = Monitor { tables, listen: self.listen, every: self.every, stall_after, webhook }.start()?;
        say(&format!("the page is at http://{address}/"));
        loop {
            std::thread::park();
        }
    }
}

/// Review a table's layout and history, and give the command that cures each finding
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ddlake advise lake/orders
  ddlake advise lake/orders --filter-columns customer,day --json

--set also takes target_file_size, which is otherwise that of the table's last run.")]
pub struct AdviseArguments {
    #[command(flatten)]
    table: TableArguments,
    /// The columns that queries filter by, each of which should skip files [default: any one column will do]
    #[arg(long, value_name = "COLUMNS")]
    filter_columns: Option<String>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

impl AdviseArguments {
    pub fn run(self) -> Result<()> {
        let (table, settings) = self.table.open(&["target_file_size"])?;
        let columns = list("--filter-columns", self.filter_columns.as_deref().unwrap_or_default())?;
        let mut advise = Advise::new(table.clone()).filter_columns(columns);
        for (key, value) in settings {
            advise = advise.target_file_size(size(key, value)?);
        }
        let findings = advise.run()?;
        print(|out| {
            findings.iter().try_for_each(|finding| {
                let [evidence, command, advice] =
                    [&finding.evidence, &finding.command, &finding.advice].map(|text| printable(text));
                if self.json {
                    writeln!(out, "{}", serde_json::to_string(finding)?)
                } else {
                    writeln!(out, "{}: {evidence}\n  {command}\n  {advice}\n", finding.kind.replace('_', " "))
                }
            })
        })?;
        say(&format!(
            "{table}: {}",
            if findings.is_empty() { "no findings".into() } else { count(findings.len() as u64, "finding") }
        ));
        Ok(())
    }
}
