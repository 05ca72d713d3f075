//! `ddlake delete`.

use differential_deltalake_core::error::Result;
use differential_deltalake_core::options::TableLocation;
use differential_deltalake_delta::{Delete, Deleted};
use indicatif::HumanBytes;

use crate::maintain::MaintenanceBar;
use crate::{TableArguments, count, say};

/// Delete the rows that meet a condition, and with --purge erase them for good. Safe beside a live sink
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ddlake delete lake/orders --where \"day < '2020-01-01'\"
  ddlake delete lake/customers --where \"email = 'ada@example.com'\" --purge --dry-run")]
pub struct DeleteArguments {
    #[command(flatten)]
    table: TableArguments,
    /// Comparisons of columns with literals, joined by AND, OR and NOT
    #[arg(long = "where", value_name = "EXPR", allow_hyphen_values = true)]
    condition: String,
    /// Also erase all deleted rows from the table's files and log. This ends time travel to every earlier version
    #[arg(long)]
    purge: bool,
    /// Say what would be deleted and ended, and change nothing
    #[arg(long)]
    dry_run: bool,
}

impl DeleteArguments {
    pub fn run(self) -> Result<()> {
        let table = self.table.open(&[])?.0;
        let delete = Delete::new(table.clone(), self.condition).purge(self.purge);
        let run = |dry_run| {
            let bar = MaintenanceBar::new();
            let done = delete.clone().dry_run(dry_run).on_progress(bar.listener(&table)).run();
            done.map(|done| (done, bar.end()))
        };
        if self.purge || self.dry_run {
            let (planned, _) = run(true)?;
            if self.dry_run {
                say(&format!("{table}: would delete {} of version {}", count(planned.rows, "row"), planned.version));
            }
            if let Some(versions) = planned.purged.as_ref().map(|purged| &purged.versions) {
                say(&format!(
                    "{table}: a purge ends time travel to versions {} to {}, for good. A program that reads the table's \
                     changes, has not read them all, and is not running now, must then begin again from a snapshot",
                    versions.start(),
                    versions.end()
                ));
            }
            if self.dry_run {
                return Ok(());
            }
        }
        let (done, took) = run(false)?;
        report(&table, &done, &took);
        Ok(())
    }
}

fn report(table: &TableLocation, done: &Deleted, took: &str) {
    let tombstones = if done.streams_with_tombstones.is_empty() { "" } else { ", and left tombstones" };
    let purged = done.purged.as_ref().map(|purged| {
        let (rewritten, removed) = (count(purged.files_rewritten, "file"), count(purged.files_removed, "file"));
        format!("; wrote {rewritten} again, and removed {removed} ({})", HumanBytes(purged.bytes_removed))
    });
    let (rows, version) = (count(done.rows, "row"), done.version);
    say(&format!(
        "{table}: deleted {rows}{tombstones}{}; now at version {version} ({took})",
        purged.unwrap_or_default()
    ));
    let Some(purged) = &done.purged else { return };
    let states = done.streams_with_state.iter().map(|app_id| format!("the stored state of the stream {app_id:?}"));
    let inner = purged.inner_tables.iter().map(|path| format!("the table at {path}"));
    let elsewhere =
        "the table's inputs, tables made from it, rejects files, backups, and a bucket's old object versions";
    let others: Vec<_> = states.chain(inner).chain([elsewhere.into()]).collect();
    say(&format!("{table}: these may still hold the rows: {}", others.join(", ")));
}
