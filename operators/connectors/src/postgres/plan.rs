//! Decides for each table whether it goes on from its position or is copied, from the catalog and the Delta tables.

use std::collections::BTreeMap;

use arrow::datatypes::{DataType, SchemaRef};
use differential_deltalake_core::error::{ErrorKind, Result, bail, error};
use differential_deltalake_core::options::{ENABLE_LOCAL_TIMES, Restart, SinkConfig, WriteMode, spell_option};
use differential_deltalake_core::row::evolution::widens;
use differential_deltalake_core::row::layout::{VALID_FROM, VALID_TO};
use differential_deltalake_core::row::schema::{ByName, position, type_name};
use differential_deltalake_delta::history::History;
use differential_deltalake_delta::stream::peek::{self, StreamPreview, TableUsage};

use super::catalog::{Column, Table};
use super::changes::batch_schema;
use super::client::Connection;
use super::definition::{Definition, Difference};
use super::pgoutput::Lsn;
use super::progress::{LakeProgress, ORIGIN_SOURCE, Origin, POSITION_SOURCE, Position, parse};
use super::slot::SlotState;

pub fn resnapshot_remedy(table: &str) -> String {
    format!("give {} once, which copies it as it is now", spell_option("source.postgres.resnapshot", table))
}

pub struct PlannedTable {
    pub table: Table,
    pub options: SinkConfig,
    pub origin: Origin,
    pub stored_origin: Option<Origin>,
    /// The offset as the table has it.
    pub stored_position: Option<String>,
    /// Where the table goes on. `None` if it is copied.
    pub resumed: Option<Position>,
    /// The position of the table's last commit.
    pub changed: Lsn,
    /// The id of the copy that is due. A history first takes the changes so far, since the copy would lack them.
    pub pending_copy: Option<String>,
    /// The first epoch that the table does not hold.
    pub frontier: u64,
    /// The stored columns that a history must widen first, by lower-case name.
    pub wider: BTreeMap<String, DataType>,
    /// A history's columns that the table has dropped, and that the changes before the copy may still have.
    dropped: Vec<Column>,
}

/// What all tables are planned with.
pub struct Circumstances<'a> {
    pub progress: &'a LakeProgress,
    pub slot: Option<&'a SlotState>,
    /// Whether histories have caught up, so that they can be copied.
    pub has_caught_up: bool,
}

impl PlannedTable {
    /// Reads what the Delta table stores. `shared` has the user's options and the table's location.
    pub fn read(table: Table, shared: SinkConfig, database: &str, is_asked: bool) -> Result<Self> {
        let (name, is_history) = (table.full_name(), shared.write_mode == WriteMode::History);
        if is_history && table.keys().is_empty() {
            bail!(Options, "{name} has no key, so it can have no history; give it a primary key, or leave it out");
        } else if is_history
            && [VALID_FROM, VALID_TO].iter().any(|own| position(table.arrow_schema().fields(), own).is_some())
        {
            bail!(
                Schema,
                "{name} has a column `{VALID_FROM}` or `{VALID_TO}`, which a history adds; leave the table out"
            );
        }
        let write_mode = if table.keys().is_empty() {
            WriteMode::Mirror
        } else if is_history {
            WriteMode::History
        } else {
            WriteMode::Upsert
        };
        let mut options = SinkConfig {
            write_mode,
            merge_keys: table.keys().into(),
            sequence_column: is_history.then(|| VALID_FROM.into()),
            last_wins: write_mode.takes_commands(),
            is_in_order: true,
            on_restart: Some(Restart::Resume),
            schema_evolution: true,
            merge_schema: is_history,
            ..shared
        };
        let exists = peek::exists(&options.location)?;
        let preview = match StreamPreview::read(&options) {
            Err(error) if error.kind() == ErrorKind::Conflict && !is_history && is_asked => None,
            Err(error) if error.kind() == ErrorKind::Conflict && !is_history => {
                let (location, remedy) = (&options.location, resnapshot_remedy(&name));
                bail!(Conflict(error), "another program has changed or restored {location}; {remedy}")
            }
            preview => preview?,
        };
        let is_blank = !exists || preview.as_ref().is_some_and(|own| own.past == TableUsage::Claimed);
        if is_blank {
            // A column that is added later then raises no protocol.
            options.table_properties.insert(ENABLE_LOCAL_TIMES.into(), "supported".into());
        }
        let stream = preview.as_ref().and_then(|own| own.stream.as_ref());
        let stored = |source| stream.and_then(|(_, offsets)| offsets.get(source));
        let origin =
            stored(ORIGIN_SOURCE).map(|own| parse::<Origin>(own.as_bytes(), "the table's origin")).transpose()?;
        let location = &options.location;
        if stream.is_some_and(|(own, _)| (own.write_mode == WriteMode::History) != is_history) {
            bail!(Options, "{location} was written in another `write_mode`; use that one, or another folder");
        } else if origin.is_none() && !is_blank && (is_history || !is_asked) {
            let other =
                if is_history { String::new() } else { format!(", or {} over those", resnapshot_remedy(&name)) };
            bail!(Options, "{location} has rows that do not come from {name}; use another folder{other}");
        }
        if let Some(own) = origin.as_ref().filter(|own| is_history && own.table.keys != table.keys()) {
            bail!(
                Schema,
                "{name}: its key is now ({}), and the history is by ({}); move {location} away, which begins another",
                table.keys().join(", "),
                own.table.keys.join(", ")
            );
        }
        let (mut wider, mut dropped) = (BTreeMap::new(), Vec::new());
        for old in preview.iter().filter(|_| is_history && !is_blank).map(|own| own.table_spec.columns()) {
            let (old, new) = (old?, table.arrow_schema());
            let old = ByName::new(old.fields());
            let is_gone = |(number, name): &(i32, &String)| {
                table.columns.iter().all(|own| own.number != *number) && position(new.fields(), name).is_none()
            };
            for (number, name) in origin.iter().flat_map(|own| own.table.names()).filter(is_gone) {
                dropped.extend(old.field(name).map(|own| Column::dropped(name, number, own.data_type().clone())));
            }
            for (old, new) in new.fields().iter().filter_map(|new| Some((old.field(new.name())?, new))) {
                if widens(old.data_type(), new.data_type())
                    || (new.data_type().is_string() && !old.data_type().is_string() && !old.data_type().is_nested())
                {
                    wider.insert(new.name().to_lowercase(), new.data_type().clone());
                } else if old.data_type() != new.data_type() && !widens(new.data_type(), old.data_type()) {
                    let ([old, to], column) = ([old, new].map(|own| type_name(own.data_type())), new.name());
                    bail!(
                        Schema,
                        "{name}: `{column}` is now {to}, and the history has {old}; move {location} away, which begins another"
                    );
                }
            }
        }
        let position = stored(POSITION_SOURCE).map(|own| parse::<Position>(own.as_bytes(), "the table's position"));
        let resumed = position.transpose()?.filter(|_| origin.is_some());
        let frontier = match resumed {
            Some(own) => own.cut.epoch + 1,
            None if exists => History::read(location)?.app_id(&options.app_id).frontier().unwrap_or(0).max(0) as u64,
            None => 0,
        };
        let copy = origin.as_ref().map(|own| own.copy.clone()).unwrap_or_default();
        Ok(Self {
            origin: Origin { database: database.into(), slot: String::new(), copy, table: Definition::of(&table) },
            stored_position: stored(POSITION_SOURCE).cloned(),
            changed: resumed.unwrap_or_default().cut.lsn,
            table,
            options,
            stored_origin: origin,
            resumed,
            pending_copy: None,
            frontier,
            wider,
            dropped,
        })
    }

    pub fn has_times(&self) -> bool {
        self.options.write_mode == WriteMode::History
    }

    /// The table with the columns that its changes are read into.
    pub fn decoded(&self) -> Table {
        let mut table = self.table.clone();
        table.columns.extend(self.dropped.iter().filter(|_| self.pending_copy.is_some()).cloned());
        table.columns.sort_by_key(|own| own.number);
        table
    }

    pub fn schema(&self) -> SchemaRef {
        batch_schema(&self.decoded(), self.has_times())
    }

    /// Decides how the table starts, and returns why it is to be copied again, if so. `asked` is such a reason.
    pub fn decide(
        &mut self,
        asked: Option<&str>,
        all: &Circumstances,
        control: &mut Connection,
    ) -> Result<Option<String>> {
        let (name, Circumstances { progress, slot, .. }) = (self.table.full_name(), all);
        self.origin.slot.clone_from(&progress.slot);
        let (Some(stored), Some(position)) = (&self.stored_origin, &mut self.resumed) else {
            self.plan_copy(false);
            return Ok(None);
        };
        // The file of progress vouches for a table that has lost none of its commits.
        if progress.tables.get(&name).is_some_and(|own| own.changed <= position.cut.lsn) {
            position.cut = position.cut.max(progress.cut);
        }
        let is_unfinished = progress.copies.get(&name).is_some_and(|copy| *copy != stored.copy);
        let asked = asked.or(is_unfinished.then_some("its last copy did not end"));
        let difference = stored.table.compare(&self.table, control)?;
        let has_passed = slot.is_some_and(|own| own.confirmed_flush_lsn > Some(position.cut.lsn));
        let (every, own) =
            (resnapshot_remedy("*").replace("it as it is", "all tables as they are"), resnapshot_remedy(&name));
        let gap = match () {
            () if stored.database != self.origin.database || stored.slot != progress.slot => {
                Some(format!("it was replicated from another database or slot; use another folder, or {every}"))
            }
            () if let Some(loss) = SlotState::loss(*slot) => {
                Some(format!("the slot {} {loss}, so changes may be missing; {every}", progress.slot))
            }
            () if has_passed && !matches!(difference, Difference::Unpublished(_)) => Some(format!(
                "the slot has gone past the table's position {}, as after a restore; {own}",
                position.cut.lsn
            )),
            () => None,
        };
        let can_stream =
            gap.is_none() && stored.table.id == self.table.id && !matches!(difference, Difference::Unpublished(_));
        let reason = match (asked, gap, difference) {
            (Some(reason), ..) => reason.into(),
            (_, Some(gap), _) => return Err(error!(Conflict, "{name}: {gap}")),
            (.., Difference::Breaking(cause)) => bail!(Schema, "{name}: {cause}; {own}"),
            (.., Difference::NeedsCopy(reason) | Difference::Unpublished(reason)) => reason,
            (.., Difference::Harmless | Difference::NewColumns) => return Ok(None),
        };
        let waits = self.has_times() && can_stream && !all.has_caught_up;
        self.plan_copy(waits);
        // A history that has just caught up has had its note.
        Ok(Some(reason).filter(|_| !(all.has_caught_up && is_unfinished)))
    }

    fn plan_copy(&mut self, waits: bool) {
        let copy = uuid::Uuid::new_v4().simple().to_string();
        if waits {
            self.pending_copy = Some(copy);
        } else {
            let replaces = !self.has_times() || self.stored_origin.is_none();
            (self.origin.copy, self.resumed) = (copy, None);
            (self.options.anew, self.options.overwrite_schema) = (replaces, replaces);
            // A session's columns are final, and a sink that knows this writes the copy while it arrives.
            self.options.schema_evolution = !replaces;
        }
    }
}
