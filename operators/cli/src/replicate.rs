//! `ddlake replicate`.

use clap::ValueHint;
use differential_deltalake_connectors::Replication;
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::TableLocation;

use crate::jobs::{default_workers, supervise};
use crate::{properties, say};

/// Keep a PostgreSQL database's tables in Delta tables, by logical replication
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  ddlake replicate postgres://app@db:5432/shop --into lake --follow
  ddlake replicate postgres://app@db/shop --into history --tables public.customers --set write_mode=history
  ddlake replicate postgres://app@db/shop --into lake --drop-slot")]
pub struct ReplicateArguments {
    /// The database, as postgres://USER@HOST:PORT/DB. The password and TLS are found as psql finds them
    url: String,
    /// The folder or URL that gets a table at SCHEMA/TABLE for each of the database's
    #[arg(long, value_name = "LAKE", value_hint = ValueHint::DirPath)]
    into: String,
    /// The tables to replicate [default: all]
    #[arg(long, value_name = "SCHEMA.TABLE,...", value_delimiter = ',')]
    tables: Vec<String>,
    /// Keep taking changes, until Ctrl-C
    #[arg(long)]
    follow: bool,
    /// An option of every table's sink, such as write_mode=history or trigger=10s, or source.postgres.KEY
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<String>,
    /// Worker threads, and connections that copy [default: one for each core, up to 4]
    #[arg(long, short, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    workers: Option<u16>,
    /// Remove the slot and the publication from the database, and replicate nothing. The Delta tables stay
    #[arg(long, conflicts_with = "follow")]
    drop_slot: bool,
}

impl ReplicateArguments {
    pub fn run(self) -> Result<()> {
        let all: Vec<_> =
            properties(&self.settings)?.into_iter().map(|(key, value)| (key.to_owned(), value.into())).collect();
        if all.iter().any(|(key, _)| key == "table_path") {
            bail!(Options, "`table_path` is given by `--into`; leave the `--set` out");
        }
        let mut replication = Replication::new(&self.url, TableLocation::new(self.into), &self.tables, &all)?;
        (replication.workers, replication.follow) =
            (self.workers.map_or_else(default_workers, usize::from), self.follow);
        if self.drop_slot {
            return replication
                .drop_slot()
                .map(|name| say(&format!("the slot and the publication {name} are removed")));
        }
        supervise(|observer| replication.run(observer))
    }
}
