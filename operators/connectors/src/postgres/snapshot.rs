//! Copies tables as of a slot's snapshot, over several connections.

use std::sync::{Arc, Mutex};

use crossbeam_channel::{Receiver, Sender};
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{ErrorKind, Result, catch_panic, error};
use differential_deltalake_delta::runtime;
use postgres_protocol::escape::{escape_identifier, escape_literal};

use super::catalog::Table;
use super::changes::RowBuilder;
use super::client::{Connection, Parameters, StopSignal, malformed};

/// A large table is read in ranges of this many pages, which is 64 MiB.
const RANGE_PAGES: u64 = 8192;

pub struct Snapshot {
    /// Each is in a transaction that sees the snapshot.
    connections: Vec<Connection>,
    /// The server's time, in microseconds since 1970.
    pub time: i64,
    /// Each table's number, with a statement that copies a part of it.
    parts: Vec<(usize, Arc<Table>, String)>,
}

pub enum Copied {
    Rows(usize, DiffBatch),
    /// One of this table's parts has ended.
    Part(usize),
}

impl Snapshot {
    /// Imports the snapshot `name`, and locks the tables. A truncate or a rewrite would hide their rows from it.
    pub fn import(
        name: &str,
        tables: &[(usize, &Table)],
        (parameters, stop): (&Parameters, &StopSignal),
        most_connections: usize,
    ) -> Result<Self> {
        let names: Vec<_> = tables.iter().map(|(_, table)| table.root().sql_name.clone()).collect();
        let begin = format!(
            "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT {}",
            escape_literal(name)
        );
        let open = || Connection::open(parameters, false, stop).and_then(|mut own| own.row(&begin).map(|_| own));
        let (mut first, mut parts) = (open()?, Vec::new());
        let lock = |wait| format!("LOCK TABLE {} IN ACCESS SHARE MODE {wait}", names.join(", "));
        first.row(&lock(""))?;
        let mut number =
            |sql: String| first.row(&sql)?.pop().and_then(|own| own.parse::<u64>().ok()).ok_or_else(malformed);
        let time = number("SELECT (extract(epoch FROM now()) * 1000000)::int8".into())? as i64;
        for (nth, table) in tables {
            let columns: Vec<_> = table.columns.iter().map(|own| escape_identifier(&own.name)).collect();
            let (columns, shared) = (columns.join(", "), Arc::new(Table::clone(table)));
            let size =
                |id: u32| format!("SELECT coalesce(pg_relation_size({id}), 0) / current_setting('block_size')::int");
            let pages = table.leaves().map(|leaf| number(size(leaf.id))).collect::<Result<Vec<_>>>()?;
            // A range covers those pages of every partition. Reading through the table needs no right on those.
            let (ranges, only) =
                (pages.iter().max().unwrap_or(&0) / RANGE_PAGES + 1, table.leaves().any(|own| own.id == table.id));
            let from = format!("{} {}", if only { "ONLY" } else { "" }, table.root().sql_name);
            for range in 0..ranges {
                let [low, high] = [range, range + 1].map(|own| own * RANGE_PAGES);
                let sql = format!(
                    "COPY (SELECT {columns} FROM {from} WHERE ctid >= '({low},0)' AND ctid < '({high},0)') TO STDOUT"
                );
                parts.push((*nth, shared.clone(), sql));
            }
        }
        let mut connections = vec![first];
        while connections.len() < most_connections.min(parts.len()) {
            // If DDL already waits for the first connection's lock, another connection would wait behind it for ever.
            let Ok(locked) = open().and_then(|mut own| own.row(&lock("NOWAIT")).map(|_| own)) else { break };
            connections.push(locked);
        }
        Ok(Self { connections, time, parts })
    }

    pub fn parts_of(&self, table: usize) -> usize {
        self.parts.iter().filter(|(nth, ..)| *nth == table).count()
    }

    /// Starts a thread for each connection. They wake the calling thread, and end once the receiver is dropped.
    pub fn start(self, has_times: bool) -> Result<Receiver<Result<Copied>>> {
        let ((sender, copied), parts) = (crossbeam_channel::bounded(4), Arc::new(Mutex::new(self.parts.into_iter())));
        for mut connection in self.connections {
            let (sender, parts, waiting): (Sender<_>, _, _) = (sender.clone(), parts.clone(), std::thread::current());
            runtime::spawn("ddlake-copy", move || {
                let send =
                    |own| sender.send(own).map(|()| waiting.unpark()).map_err(|_| error!(Aborted, "the run has ended"));
                let copied = catch_panic(ErrorKind::Data, || {
                    while let Some((nth, table, sql)) = parts.lock().ok().and_then(|mut parts| parts.next()) {
                        let rows = RowBuilder::new(&table, has_times);
                        copy(&mut connection, &sql, rows, self.time, |rows| send(Ok(Copied::Rows(nth, rows))))?;
                        send(Ok(Copied::Part(nth)))?;
                    }
                    Ok(())
                });
                // If the error cannot be sent, nobody is left to tell.
                _ = copied.or_else(|error| send(Err(error)));
            })?;
        }
        Ok(copied)
    }
}

fn copy(
    connection: &mut Connection,
    sql: &str,
    mut rows: RowBuilder,
    time: i64,
    deliver: impl Fn(DiffBatch) -> Result<()>,
) -> Result<()> {
    let mut unescaped = Vec::new();
    connection.run(sql, |tag, line| {
        if tag == b'd' {
            push_line(line.strip_suffix(b"\n").ok_or_else(malformed)?, &mut rows, &mut unescaped)?;
            rows.end_row(1, time);
        }
        if rows.is_full() { deliver(rows.finish()?) } else { Ok(()) }
    })?;
    deliver(rows.finish()?)
}

/// Adds the values of a line in `COPY`'s text format.
#[inline]
fn push_line(mut line: &[u8], rows: &mut RowBuilder, unescaped: &mut Vec<u8>) -> Result<()> {
    let has_escapes = memchr::memchr(b'\\', line).is_some();
    for column in 0..rows.width() {
        let is_last = column + 1 == rows.width();
        let end = if is_last { line.len() } else { memchr::memchr(b'\t', line).ok_or_else(malformed)? };
        match &line[..end] {
            b"\\N" => rows.push(column, None)?,
            value if has_escapes => rows.push(column, Some(unescape(value, unescaped)))?,
            value => rows.push(column, Some(value))?,
        }
        line = line.get(end + 1..).unwrap_or_default();
    }
    Ok(())
}

fn unescape<'a>(mut value: &[u8], plain: &'a mut Vec<u8>) -> &'a [u8] {
    plain.clear();
    while let Some(at) = memchr::memchr(b'\\', value).filter(|at| at + 1 < value.len()) {
        plain.extend(&value[..at]);
        plain.push(b"btnvfr".iter().position(|own| *own == value[at + 1]).map_or(value[at + 1], |nth| 8 + nth as u8));
        value = &value[at + 2..];
    }
    plain.extend(value);
    plain
}
