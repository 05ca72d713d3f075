//! Starts a session: plans the tables, prepares the publication and the slot, and joins a snapshot to the stream.
//!
//! A slot exports the snapshot of exactly the transactions before its position. The first tables use that of their own
//! slot. A table that is copied later uses that of a temporary slot, and skips the stream's transactions before it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_core::options::spell;
use differential_deltalake_dataflow::metrics::backlog::InputMeter;
use differential_deltalake_dataflow::sink::run_reporter::RunReporter;
use differential_deltalake_delta::maintenance::widen::widen;

use super::catalog::{Selection, Table, find_table};
use super::client::{Connection, StopSignal, malformed};
use super::decoder::{Decoder, TableDecoder};
use super::definition::{Definition, Difference};
use super::plan::{Circumstances, PlannedTable};
use super::progress::{Cut, LakeProgress, Position, ProgressFile, parse};
use super::replication::Replication;
use super::session::Session;
use super::slot::{self, SlotState};
use super::snapshot::Snapshot;
use super::stream::{self, SlotReader};
use super::watch::CatalogWatch;
use crate::job::Observer;

/// The most connections that copy at once.
const COPY_CONNECTIONS: usize = 4;

/// What the sessions of one run pass on to each other.
#[derive(Default)]
pub struct RunMemory {
    /// The tables that are to be copied, each with the reason.
    pub copies: BTreeMap<String, &'static str>,
    /// Whether the user's request for copies has been stored.
    has_asked: bool,
    pub has_caught_up: bool,
    pub has_started: bool,
    /// The notes that have been shown.
    notes: BTreeSet<String>,
    /// Each table's run, by the table's location.
    pub runs: BTreeMap<String, Arc<RunReporter>>,
}

impl RunMemory {
    /// The runs of `tables`. Those of any other tables end.
    fn runs_of(&mut self, tables: &[PlannedTable], workers: usize) -> Vec<Arc<RunReporter>> {
        let (mut before, mut all) = (std::mem::take(&mut self.runs), Vec::new());
        for PlannedTable { options, .. } in tables {
            let location = options.location.to_string();
            let run = before.remove(&location).unwrap_or_else(|| RunReporter::of_job(options, workers));
            all.push(run.clone());
            self.runs.insert(location, run);
        }
        before.values().for_each(|run| run.end(Ok(())));
        all
    }

    fn note_once(&mut self, note: String, observer: &dyn Observer) {
        if self.notes.insert(note.clone()) {
            observer.note(&note);
        }
    }
}

impl Replication {
    /// The tables that can be replicated, and the ids of those that are passed over.
    fn choose(
        &self,
        (selection, progress): (&Selection, &LakeProgress),
        control: &mut Connection,
        memory: &mut RunMemory,
        observer: &dyn Observer,
    ) -> Result<(Vec<Table>, Vec<u32>)> {
        let (mut tables, user) = (selection.describe(control)?, self.parameters.of("user"));
        slot::unpublish_unsafe(control, &progress.slot, &tables)?;
        // A scratch table that appears later must not stop the others.
        let is_optional = |table: &Table| {
            self.tables.is_empty() && !progress.tables.is_empty() && !progress.tables.contains_key(&table.full_name())
        };
        let skipped: Vec<_> = tables.extract_if(.., |own| is_optional(own) && own.obstacle(user).is_some()).collect();
        for obstacle in skipped.iter().filter_map(|own| own.obstacle(user)) {
            memory.note_once(format!("a table is left out, because {obstacle}"), observer);
        }
        let obstacles: Vec<_> = tables.iter().filter_map(|own| own.obstacle(user)).collect();
        if !obstacles.is_empty() {
            let others = spell("Or name the other tables with `Replicate::tables`");
            bail!(Options, "{}. {others}", obstacles.join(". "));
        } else if tables.is_empty() {
            bail!(Options, "the database has no table; check its name");
        }
        let mut owners = BTreeMap::new();
        for table in &tables {
            if let Some(other) = table.leaves().find_map(|leaf| owners.insert(leaf.id, table.full_name())) {
                bail!(Options, "{other} and {} share a partition; name only one of them", table.full_name());
            }
            for column in table.left_out.iter().map(|own| &own.name) {
                let note =
                    format!("{}: `{column}` is left out, since the log lacks generated columns", table.full_name());
                memory.note_once(note, observer);
            }
        }
        let has = |table: &Table, name: &str| table.columns.iter().any(|own| own.is_named(&table.full_name(), name));
        for name in self.as_text.iter().filter(|name| !tables.iter().any(|own| has(own, name))) {
            memory.note_once(format!("`as_text` names {name}, which is no replicated SCHEMA.TABLE.COLUMN"), observer);
        }
        for name in progress.tables.keys().filter(|name| !tables.iter().any(|own| own.full_name() == **name)) {
            memory.note_once(format!("{name} is no longer replicated, and its Delta table stays as it is"), observer);
        }
        Ok((tables, skipped.iter().map(|own| own.id).collect()))
    }

    /// `None` if the tables changed meanwhile, so that the start must be tried again.
    pub(super) fn start(
        &self,
        memory: &mut RunMemory,
        stop: &StopSignal,
        observer: &dyn Observer,
    ) -> Result<Option<Session>> {
        let mut control = Connection::open(&self.parameters, false, stop)?;
        slot::check_server(&mut control)?;
        let mut connection = slot::open_replication(&self.parameters, stop)?;
        let system = connection.row("IDENTIFY_SYSTEM")?.into_iter().next().ok_or_else(malformed)?;
        let database = format!("{system}/{}", self.parameters.of("dbname"));
        let file = ProgressFile::new(&self.lake, self.parameters.of("dbname"))?;
        // Another run may write the file for as long as it has the slot.
        if let Some(known) = file.read()? {
            SlotState::read(&mut control, &known.slot)?;
        }
        let mut progress = file.read()?.unwrap_or_default();
        let mut selection =
            Selection { names: self.tables.clone(), as_text: self.as_text.clone(), publication: progress.slot.clone() };
        let (tables, skipped) = self.choose((&selection, &progress), &mut control, memory, observer)?;

        for wanted in self.resnapshot.iter().filter(|_| !memory.has_asked) {
            let names = tables.iter().map(|own| (&*own.schema, &*own.name));
            let chosen =
                if wanted == "*" { 0..tables.len() } else { find_table(wanted, names).map(|at| at..at + 1)? };
            memory.copies.extend(tables[chosen].iter().map(|own| (own.full_name(), "that was asked for")));
        }
        let read = |own: Table| {
            let (options, is_asked) = (self.options_of(&own), memory.copies.contains_key(&own.full_name()));
            let is_asked = is_asked || (memory.has_asked && progress.copies.contains_key(&own.full_name()));
            PlannedTable::read(own, options, &database, is_asked)
        };
        let mut tables = tables.into_iter().map(read).collect::<Result<Vec<_>>>()?;
        if progress.slot.is_empty() {
            // The name is stored before the slot is made, so that no slot is ever left that nobody knows.
            let known = tables.iter().find_map(|own| own.stored_origin.as_ref().filter(|own| own.database == database));
            progress.slot = known.map_or_else(slot::new_name, |own| own.slot.clone());
            return file.write(&progress).map(|()| None);
        }
        selection.publication.clone_from(&progress.slot);
        let state = SlotState::read(&mut control, &progress.slot)?;
        let circumstances =
            Circumstances { progress: &progress, slot: state.as_ref(), has_caught_up: memory.has_caught_up };
        let mut notes = Vec::new();
        for own in &mut tables {
            let name = own.table.full_name();
            let reason = own.decide(memory.copies.get(&name).copied(), &circumstances, &mut control)?;
            notes.extend(reason.map(|reason| format!("{name} is copied again, because {reason}")));
        }
        notes.iter().for_each(|note| observer.note(note));

        let is_new_slot = tables.iter().all(|own| own.resumed.is_none());
        let due =
            |own: &PlannedTable| own.pending_copy.clone().or(own.resumed.is_none().then(|| own.origin.copy.clone()));
        let copies = tables.iter().filter_map(|own| Some((own.table.full_name(), due(own)?))).collect();
        if progress.copies != copies {
            progress.copies = copies;
            file.write(&progress)?;
        }
        (memory.has_asked, memory.has_caught_up) = (true, false);
        memory.copies.clear();
        for own in tables.iter().filter(|own| !own.wider.is_empty()) {
            widen(&own.options, &own.wider)?;
        }
        if is_new_slot && state.is_some() {
            slot::drop_slot(&mut connection, &progress.slot)?;
        }
        slot::publish(&mut control, &progress.slot, tables.iter().map(|own| &own.table))?;

        let next_epoch = tables
            .iter()
            .map(|own| own.frontier)
            .chain((!progress.tables.is_empty()).then_some(progress.cut.epoch + 1));
        let next_epoch = next_epoch.max().unwrap_or_default();
        let copied: Vec<_> =
            tables.iter().map(|own| &own.table).enumerate().filter(|(nth, _)| tables[*nth].resumed.is_none()).collect();
        let mut snapshot = None;
        if !copied.is_empty() {
            let name = if is_new_slot { progress.slot.clone() } else { slot::new_name() };
            if is_new_slot {
                memory.note_once(self.slot_note(&name), observer);
            }
            let (lsn, exported) = slot::create(&mut connection, &name, !is_new_slot)?;
            let connections = self.workers.min(COPY_CONNECTIONS);
            let mut imported = Snapshot::import(&exported, &copied, (&self.parameters, stop), connections)?;
            let stored = tables.iter().filter_map(|own| own.stored_position.as_ref());
            for position in stored.map(|own| parse::<Position>(own.as_bytes(), "a table's position")) {
                imported.time = imported.time.max(position?.time.saturating_add(1));
            }
            snapshot = Some((imported, Cut { epoch: next_epoch, lsn }));
            if !is_new_slot {
                slot::drop_slot(&mut connection, &name)?;
            }
        }

        let mut now = selection.describe(&mut control)?;
        now.retain(|own| !skipped.contains(&own.id));
        if now.len() != tables.len() {
            return Ok(None);
        }
        for (own, table) in tables.iter_mut().zip(&now) {
            let (old, new) = (&own.origin.table, Definition::of(table));
            let is_same = match own.resumed {
                Some(_) if own.pending_copy.is_none() => old.compare(table, &mut control)? == Difference::Harmless,
                _ => old.clone().unpublished() == new.clone().unpublished(),
            };
            if !is_same {
                return Ok(None);
            }
            (own.origin.table, own.table) = (new, table.clone());
        }

        let of_copy = snapshot.as_ref().map(|(own, cut)| Position { cut: *cut, time: own.time }).unwrap_or_default();
        let positions: Vec<_> = tables.iter().map(|own| own.resumed.unwrap_or(of_copy)).collect();
        let cuts: BTreeSet<_> = positions.iter().map(|own| own.cut).collect();
        let first = cuts.iter().map(|cut| cut.lsn).min().unwrap_or_default();
        let is_bounded = !self.follow || tables.iter().any(|own| own.pending_copy.is_some());
        let end = is_bounded.then(|| slot::current_position(&mut control)).transpose()?;
        stream::start(&mut connection, &progress.slot, first)?;
        let decoder = |(own, start): (_, &Position)| TableDecoder::new(own, (start.cut.lsn, start.time));
        let runs = memory.runs_of(&tables, self.workers);
        let meter = InputMeter::new(runs.iter().map(|run| run.meter.clone()).collect(), self.parameters.to_string());
        meter.start("bytes", first.0);
        let mut reader = SlotReader {
            meter,
            connection,
            decoder: Decoder::new(tables.iter().zip(&positions).map(decoder).collect()),
            watch: CatalogWatch::new(control, selection, self.parameters.of("user"), now, skipped),
            signals: Default::default(),
            cuts: cuts.into_iter().collect(),
            next: Cut { epoch: next_epoch, lsn: first },
            end,
            period: self.period,
        };
        reader.meter.on_end(reader.watch.log_end()?.0);
        memory.has_started = true;
        Ok(Some(Session { tables, runs, reader, snapshot, progress: (file, progress) }))
    }
}
