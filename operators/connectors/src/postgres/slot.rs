//! The slot and the publication, which are all that a replication makes in the database. They have one name.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use differential_deltalake_core::error::{Result, bail, error};
use postgres_protocol::escape::{escape_identifier, escape_literal};
use serde::Deserialize;

use super::catalog::Table;
use super::client::{Connection, Parameters, ServerError, StopSignal, has_code, malformed};
use super::pgoutput::Lsn;

/// The server takes a moment to notice that a killed run has gone.
const RELEASE_WAIT: Duration = Duration::from_secs(10);

/// Whether the publication `p` leaves out no change of its tables. Before PostgreSQL 15 it has no filters.
const IS_WHOLE: &str = "pubinsert AND pubupdate AND pubdelete AND pubtruncate AND NOT pubviaroot AND NOT EXISTS \
    (SELECT FROM pg_publication_rel m WHERE prpubid = p.oid AND jsonb_strip_nulls(to_jsonb(m)) ?| '{prqual,prattrs}')";

pub fn new_name() -> String {
    format!("ddlake_{}", &uuid::Uuid::new_v4().simple().to_string()[..12])
}

/// Refuses a server that cannot replicate.
pub fn check_server(control: &mut Connection) -> Result<()> {
    let settings = "SELECT current_setting('server_version_num')::int >= 140000, current_setting('wal_level'), \
                    pg_is_in_recovery()";
    match &control.row(settings)?[..] {
        [is_recent, ..] if is_recent != "t" => bail!(Options, "the server is older than PostgreSQL 14; upgrade it"),
        [_, level, _] if level != "logical" => bail!(
            Options,
            "the server's `wal_level` is {level}; run `ALTER SYSTEM SET wal_level = logical;` and restart the server"
        ),
        [.., is_standby] if is_standby == "t" => bail!(Options, "the server is a standby; give the primary's URL"),
        _ => Ok(()),
    }
}

pub fn open_replication(parameters: &Parameters, stop: &StopSignal) -> Result<Connection> {
    Connection::open(parameters, true, stop).map_err(|error| match has_code(&error, "42501") {
        true => error!(
            Options,
            "the user may not replicate; run `ALTER ROLE {} REPLICATION;`",
            escape_identifier(parameters.of("user"))
        ),
        false => error,
    })
}

/// A position after every transaction that has committed so far, even without `synchronous_commit`.
pub fn current_position(control: &mut Connection) -> Result<Lsn> {
    let mut position =
        |kind| control.row(&format!("SELECT pg_current_wal_{kind}_lsn()"))?.pop().ok_or_else(malformed)?.try_into();
    let (inserted, began): (Lsn, _) = (position("insert")?, Instant::now());
    loop {
        // The server sends only what it has flushed. It flushes a commit within a second, but nothing else need follow.
        let flushed: Lsn = position("flush")?;
        if flushed >= inserted || began.elapsed() > Duration::from_secs(1) {
            return Ok(flushed.min(inserted));
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[derive(Deserialize)]
pub struct SlotState {
    pub confirmed_flush_lsn: Option<Lsn>,
    wal_status: Option<String>,
    active_pid: Option<u32>,
    has_publication: bool,
}

impl SlotState {
    /// Waits until no other run uses the slot. `None` if there is no such slot.
    pub fn read(control: &mut Connection, name: &str) -> Result<Option<Self>> {
        let sql = format!(
            "SELECT *, EXISTS (SELECT FROM pg_publication p WHERE pubname = slot_name AND {IS_WHOLE}) AS has_publication \
             FROM pg_replication_slots WHERE slot_name = {} AND database = current_database()",
            escape_literal(name)
        );
        let began = Instant::now();
        loop {
            let state = control.query::<Self>(&sql)?.pop();
            let Some(process) = state.as_ref().and_then(|own| own.active_pid) else { return Ok(state) };
            if began.elapsed() > RELEASE_WAIT {
                bail!(
                    Conflict(ServerError { code: "55006".into(), message: "the slot is in use".into() }),
                    "another run is using the slot {name}; stop it, or if its machine is gone run \
                     `SELECT pg_terminate_backend({process});`"
                );
            }
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    /// Why the slot cannot be followed, if so.
    pub fn loss(state: Option<&Self>) -> Option<&'static str> {
        Some(match state {
            None => "is gone",
            Some(own) if own.wal_status.as_deref() == Some("lost") => "has fallen behind `max_slot_wal_keep_size`",
            Some(own) if !own.has_publication => "has lost its publication, or that was altered",
            Some(_) => return None,
        })
    }
}

/// Creates a slot, and returns its position and the name of the snapshot at that position. The snapshot can be imported
/// until the connection's next command.
pub fn create(replication: &mut Connection, name: &str, is_temporary: bool) -> Result<(Lsn, String)> {
    let (name, kind) = (escape_identifier(name), if is_temporary { "TEMPORARY" } else { "" });
    match &replication.row(&format!("CREATE_REPLICATION_SLOT {name} {kind} LOGICAL pgoutput EXPORT_SNAPSHOT"))?[..] {
        [_, position, snapshot, ..] => Ok((position.clone().try_into()?, snapshot.clone())),
        _ => Err(malformed()),
    }
}

pub fn drop_slot(replication: &mut Connection, name: &str) -> Result<()> {
    replication.row(&format!("DROP_REPLICATION_SLOT {}", escape_identifier(name))).map(drop)
}

fn change_publication(control: &mut Connection, sql: &str) -> Result<()> {
    control.row(sql).map(drop).map_err(|error| match error.cause::<ServerError>().filter(|own| own.code == "42501") {
        Some(cause) => error!(
            Options,
            "the user may not change the publication ({cause}); let it own the tables and create in the database, or have \
             an administrator run `{sql}`"
        ),
        None => error,
    })
}

pub fn drop_publication(control: &mut Connection, name: &str) -> Result<()> {
    change_publication(control, &format!("DROP PUBLICATION IF EXISTS {};", escape_identifier(name)))
}

/// Makes the publication name `wanted` and nothing else.
pub fn publish<'a>(control: &mut Connection, name: &str, wanted: impl Iterator<Item = &'a Table>) -> Result<()> {
    #[derive(Deserialize)]
    struct Publication {
        is_whole: bool,
        members: Option<BTreeMap<u32, String>>,
    }
    let found = control.query::<Publication>(&format!(
        "SELECT {IS_WHOLE} AS is_whole, \
         (SELECT json_object_agg(prrelid, prrelid::regclass) FROM pg_publication_rel WHERE prpubid = p.oid) AS members \
         FROM pg_publication p WHERE pubname = {}",
        escape_literal(name)
    ));
    let (found, quoted) = (found?.pop(), escape_identifier(name));
    let mut sql = match &found {
        Some(own) if own.is_whole => String::new(),
        Some(_) => format!("DROP PUBLICATION {quoted}; CREATE PUBLICATION {quoted}; "),
        None => format!("CREATE PUBLICATION {quoted}; "),
    };
    let present = found.filter(|own| own.is_whole).and_then(|own| own.members).unwrap_or_default();
    let wanted: BTreeMap<_, _> = wanted.flat_map(Table::to_publish).map(|own| (own.id, own.sql_name.clone())).collect();
    for (verb, all, others) in [("DROP", &present, &wanted), ("ADD", &wanted, &present)] {
        let names: Vec<_> =
            all.iter().filter(|(id, _)| !others.contains_key(id)).map(|(_, own)| format!("ONLY {own}")).collect();
        if !names.is_empty() {
            sql += &format!("ALTER PUBLICATION {quoted} {verb} TABLE {}; ", names.join(", "));
        }
    }
    if sql.is_empty() { Ok(()) } else { change_publication(control, sql.trim_end()) }
}

/// Takes the tables that have lost their replica identity out of the publication, so that their updates work again.
pub fn unpublish_unsafe(control: &mut Connection, name: &str, tables: &[Table]) -> Result<()> {
    let is_published = |table: &&Table| table.leaves().chain([table.root()]).any(|own| own.membership.is_some());
    if tables.iter().filter(is_published).any(Table::lacks_identity) {
        publish(control, name, tables.iter().filter(is_published).filter(|table| !table.lacks_identity()))?;
    }
    Ok(())
}
