//! Reads the slot on a thread of its own, and cuts its transactions into epochs.
//!
//! An epoch ends between two transactions, and only once the one before it is durable in every table. So all tables
//! have a version for the same cuts, and epochs grow by themselves while commits are slow.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread::Thread;
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_dataflow::metrics::backlog::InputMeter;
use differential_deltalake_delta::runtime;
use postgres_protocol::escape::{escape_identifier, escape_literal};
use postgres_protocol::message::frontend;

use super::catalog::Table;
use super::changes::{MEMORY_BYTES, TableChanges};
use super::client::{Connection, IDLE_WAIT, outage};
use super::decoder::{CopyNeeded, Decoder, Transaction};
use super::pgoutput::{self, Lsn, Message, POSTGRES_EPOCH, RowChange};
use super::progress::Cut;
use super::watch::CatalogWatch;

/// The server is told of our position at least this often, and an epoch without changes ends at most this often.
const STATUS_PERIOD: Duration = Duration::from_secs(1);

/// A reader that is this far behind ends an epoch only this often, since fewer commits let it catch up sooner.
const CATCH_UP_PERIOD: Duration = Duration::from_secs(2);

/// The server answers each status, unless it is busy with a large transaction of other tables.
const SILENCE_LIMIT: Duration = Duration::from_secs(300);

const SHORT_WAIT: Duration = Duration::from_millis(1);

pub struct Epoch {
    pub cut: Cut,
    pub changes: Vec<TableChanges>,
    /// The tables as the catalog last described them.
    pub tables: Arc<Vec<Table>>,
}

/// What the worker tells the reader.
#[derive(Default)]
pub struct Signals {
    /// Whether every epoch so far is durable.
    pub wants_epoch: AtomicBool,
    /// The position that the slot may be told of.
    pub acknowledged: AtomicU64,
    pub has_ended: AtomicBool,
}

pub enum StreamEnd {
    Reached,
    Stopped,
    /// The tables must be planned again. This one is then to be copied, for this reason.
    Replan(Option<(String, &'static str)>),
}

pub struct SlotReader {
    pub connection: Connection,
    pub watch: CatalogWatch,
    pub decoder: Decoder,
    pub signals: Arc<Signals>,
    /// Cuts that some table has made already, and that the others must make too.
    pub cuts: VecDeque<Cut>,
    /// The next epoch after those, and the position that the open epoch has reached.
    pub next: Cut,
    pub end: Option<Lsn>,
    /// The least time between epochs.
    pub period: Duration,
    /// Tells every table's run how far it is behind.
    pub meter: InputMeter,
}

/// Starts to stream the transactions from `position` on.
pub fn start(connection: &mut Connection, slot: &str, position: Lsn) -> Result<()> {
    let (name, publication) = (escape_identifier(slot), escape_literal(slot));
    let sql = format!(
        "START_REPLICATION SLOT {name} LOGICAL {position} (proto_version '1', publication_names {publication})"
    );
    connection.send(|out| frontend::query(&sql, out))?;
    while connection.message()?.0 != b'W' {}
    Ok(())
}

fn send_status(connection: &mut Connection, Lsn(position): Lsn) -> Result<()> {
    let now = (runtime::now() * 1000 - POSTGRES_EPOCH) as u64;
    let status = [b"r", &[position, position, position, now].map(u64::to_be_bytes).concat()[..], b"\x01"].concat();
    connection.send(|out| frontend::CopyData::new(&status[..]).map(|message| message.write(out)))
}

/// Tells the slot of its last position, and waits until the server has taken that in.
pub fn close(mut connection: Connection, position: Lsn) -> Result<()> {
    send_status(&mut connection, position)?;
    connection.send(|out| {
        frontend::copy_done(out);
        Ok(())
    })?;
    connection.deadline = Some(Instant::now() + STATUS_PERIOD);
    while connection.message()?.0 != b'Z' {}
    Ok(())
}

/// What changes with each message.
struct Reading {
    transaction: Option<Transaction>,
    /// The id of the latest transaction.
    id: u32,
    is_behind: bool,
    /// Whether the open epoch has a transaction.
    is_dated: bool,
    /// The position of the last cut, and when it was made.
    last_cut: (Lsn, Instant),
    /// The position in the last status, and when it was sent.
    last_status: (Lsn, Instant),
    epochs: Sender<Epoch>,
    worker: Thread,
}

impl SlotReader {
    /// Sends epochs until the stream ends, and wakes `worker` for each. The changes of an open epoch are then dropped.
    pub fn run(&mut self, epochs: Sender<Epoch>, worker: Thread) -> Result<StreamEnd> {
        let (now, transaction) = (Instant::now(), None);
        let (last_cut, last_status) = ((self.next.lsn, now), (Lsn(0), now));
        let state = &mut Reading {
            transaction,
            id: 0,
            is_behind: false,
            is_dated: false,
            last_cut,
            last_status,
            epochs,
            worker,
        };
        let mut heard = now;
        loop {
            while self.connection.has_message() {
                if let Some(end) = self.take_message(state)? {
                    return Ok(end);
                }
            }
            let ended = if state.transaction.is_none() { self.cut_if_due(state)? } else { None };
            if let Some(end) = ended.or(self.signals.has_ended.load(SeqCst).then_some(StreamEnd::Stopped)) {
                return Ok(end);
            }
            // Only a keepalive shows that the stream has passed a position after which no table has changed.
            let is_waiting = state.transaction.is_none() && (self.end.is_some() || !self.cuts.is_empty());
            self.report(state, if is_waiting { IDLE_WAIT } else { STATUS_PERIOD })?;
            match self.connection.receive(if self.decoder.has_changes { SHORT_WAIT } else { IDLE_WAIT })? {
                0 if heard.elapsed() > SILENCE_LIMIT => return Err(outage("the server has gone silent")),
                0 => state.is_behind = false,
                count => {
                    heard = Instant::now();
                    // The server sends each change by itself, and is much faster if that need not wake this thread.
                    if state.is_behind && count < 64 << 10 {
                        std::thread::sleep(SHORT_WAIT);
                    }
                }
            }
        }
    }

    fn report(&mut self, state: &mut Reading, period: Duration) -> Result<()> {
        if self.meter.stale_end(STATUS_PERIOD).is_some() {
            self.meter.on_end(self.watch.log_end()?.0);
        }
        let position = Lsn(self.signals.acknowledged.load(SeqCst));
        if position != state.last_status.0 || state.last_status.1.elapsed() >= period {
            state.last_status = (position, Instant::now());
            send_status(&mut self.connection, position)?;
        }
        Ok(())
    }

    #[inline]
    fn take_message(&mut self, state: &mut Reading) -> Result<Option<StreamEnd>> {
        let mut change = RowChange::default();
        let message = match self.connection.message()? {
            (b'd', body) => pgoutput::parse(body, &mut change)?,
            (b'c' | b'C', _) => return Err(outage("the server ended the stream")),
            _ => Message::Other,
        };
        let needed = match (message, state.transaction) {
            (Message::Row, Some(transaction)) => match self.decoder.on_row(&change, transaction) {
                // A value may not fit because its column has just been altered.
                Err(_) if self.watch.has_changed()? => return Ok(Some(StreamEnd::Replan(None))),
                needed => needed?,
            },
            (Message::Truncate(ids), Some(transaction)) => {
                self.decoder.on_truncate(&ids, &self.watch.tables, transaction)?
            }
            (Message::Relation { id, columns }, _) => {
                if self.watch.on_relation(id, state.id)? {
                    return Ok(Some(StreamEnd::Replan(None)));
                }
                self.decoder.on_relation(id, &columns, self.watch.table_of(id));
                None
            }
            (Message::Begin { commit, time, delay, transaction }, None) => {
                (self.next.lsn, state.id) = (self.next.lsn.max(commit), transaction);
                state.is_behind = delay > STATUS_PERIOD.as_micros() as i64;
                let ended = self.cut_where_needed(state)?;
                if !std::mem::replace(&mut state.is_dated, true) {
                    self.meter.on_arrival(commit.0, runtime::now() - delay / 1000);
                }
                state.transaction = Some(Transaction { commit, time });
                return Ok(ended);
            }
            (Message::Commit { end }, Some(_)) => {
                (self.next.lsn, state.transaction) = (self.next.lsn.max(end), None);
                return self.cut_if_due(state);
            }
            (Message::Keepalive(position), None) => {
                self.next.lsn = self.next.lsn.max(position);
                None
            }
            (Message::Keepalive(_) | Message::Other, _) => None,
            _ => bail!(Storage, "the server sent a change outside its transaction; start again"),
        };
        let Some(CopyNeeded { table, reason }) = needed else { return Ok(None) };
        let name = self.watch.tables[table].full_name();
        Ok(Some(StreamEnd::Replan((!self.watch.has_changed()?).then_some((name, reason)))))
    }

    /// Makes the cuts that the stream has passed, and the last one.
    fn cut_where_needed(&mut self, state: &mut Reading) -> Result<Option<StreamEnd>> {
        while let Some(cut) = self.cuts.pop_front_if(|cut| cut.lsn <= self.next.lsn) {
            if let Some(end) = self.cut(cut, state)? {
                return Ok(Some(end));
            }
        }
        if !self.cuts.is_empty() || self.end.is_none_or(|end| self.next.lsn < end) {
            return Ok(None);
        }
        let ended = if self.next.lsn > state.last_cut.0 { self.cut(self.next, state)? } else { None };
        Ok(ended.or(Some(StreamEnd::Reached)))
    }

    fn cut_if_due(&mut self, state: &mut Reading) -> Result<Option<StreamEnd>> {
        let ended = self.cut_where_needed(state)?;
        if ended.is_some() || !self.cuts.is_empty() {
            return Ok(ended);
        }
        let period = match () {
            () if !self.decoder.has_changes => STATUS_PERIOD,
            () if state.is_behind => CATCH_UP_PERIOD,
            () => Duration::ZERO,
        };
        let is_due = self.signals.wants_epoch.load(SeqCst) && state.last_cut.1.elapsed() >= period.max(self.period);
        if (is_due && self.next.lsn > state.last_cut.0) || self.decoder.bytes() >= MEMORY_BYTES * 3 / 4 {
            return self.cut(self.next, state);
        }
        Ok((!self.decoder.has_changes && self.watch.check_if_due()?).then_some(StreamEnd::Replan(None)))
    }

    /// Waits until the worker wants an epoch, and gives it the open one.
    fn cut(&mut self, cut: Cut, state: &mut Reading) -> Result<Option<StreamEnd>> {
        while !self.signals.wants_epoch.swap(false, SeqCst) {
            if self.signals.has_ended.load(SeqCst) {
                return Ok(Some(StreamEnd::Stopped));
            }
            self.report(state, STATUS_PERIOD)?;
            std::thread::sleep(SHORT_WAIT);
        }
        if self.watch.check_if_due()? {
            return Ok(Some(StreamEnd::Replan(None)));
        }
        (state.last_cut, self.next.epoch) = ((cut.lsn, Instant::now()), self.next.epoch.max(cut.epoch + 1));
        state.is_dated = false;
        let sent = state.epochs.send(Epoch { cut, changes: self.decoder.take()?, tables: self.watch.tables.clone() });
        state.worker.unpark();
        Ok(sent.err().map(|_| StreamEnd::Stopped))
    }
}
