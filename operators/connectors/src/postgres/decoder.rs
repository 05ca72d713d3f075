//! Turns the changes of the stream's transactions into each table's batches.

use std::collections::HashMap;

use differential_deltalake_core::error::Result;

use super::catalog::Table;
use super::changes::{Chunk, Gap, RowBuilder, Spool, TableChanges};
use super::client::malformed;
use super::pgoutput::{Lsn, RelationColumn, RowChange, Value};
use super::plan::PlannedTable;

/// A table, and the changes that it has had in the open epoch.
pub struct TableDecoder {
    /// The table holds the transactions before this position already.
    position: Lsn,
    /// Whether it will be copied anyway, so that changes which do not suit its columns are applied as far as they do.
    is_lenient: bool,
    names: Vec<String>,
    /// The name that each column had at that position, if it had one.
    former_names: Vec<Option<String>>,
    keys: Vec<usize>,
    rows: RowBuilder,
    gaps: Vec<Gap>,
    changes: TableChanges,
    /// The commit that `changes.time` is of.
    timed: Lsn,
}

impl TableDecoder {
    pub fn new(planned: &PlannedTable, (position, time): (Lsn, i64)) -> Self {
        let (table, has_times, is_lenient) = (&planned.decoded(), planned.has_times(), planned.pending_copy.is_some());
        let stored = planned.stored_origin.iter().filter(|_| is_lenient).flat_map(|own| own.table.names());
        let stored: HashMap<_, _> = stored.collect();
        let named = table.columns.iter().map(|own| (own.name.clone(), stored.get(&own.number).copied().cloned()));
        let (names, former_names) = named.unzip();
        let keys = (0..table.columns.len()).filter(|at| table.keys().contains(&table.columns[*at].name)).collect();
        let (rows, changes) = (RowBuilder::new(table, has_times), TableChanges { time, ..TableChanges::default() });
        Self { position, is_lenient, names, former_names, keys, rows, gaps: Vec::new(), changes, timed: Lsn(0) }
    }

    /// The place of each of its columns among a relation's, which may still have their former names.
    fn places(&self, columns: &[RelationColumn]) -> Vec<Option<usize>> {
        let find = |name: &String| columns.iter().position(|own| own.name == *name);
        let former = self.former_names.iter().flatten().filter_map(find);
        let is_former = former.eq(0..columns.len());
        let place = |(name, former): (_, &Option<String>)| {
            let former = former.as_ref().and_then(find);
            if is_former { former } else { find(name).or(former) }
        };
        self.names.iter().zip(&self.former_names).map(place).collect()
    }

    fn flush(&mut self, spool: &mut Spool) -> Result<()> {
        if self.rows.rows() > 0 {
            let (bytes, gaps) = (self.rows.bytes, std::mem::take(&mut self.gaps));
            self.changes.has_gaps |= !gaps.is_empty();
            self.changes.chunks.push(spool.store(Chunk::Rows(self.rows.finish()?, gaps), bytes)?);
        }
        Ok(())
    }

    /// The time of a transaction's changes. Clocks and commits can disagree, so it is made later than the last one's.
    #[inline]
    fn time(&mut self, Transaction { commit, time }: Transaction) -> i64 {
        if std::mem::replace(&mut self.timed, commit) != commit {
            self.changes.time = time.max(self.changes.time.saturating_add(1));
        }
        self.changes.time
    }

    #[inline]
    fn push(&mut self, RowChange { old, new, .. }: &RowChange, places: &[Option<usize>], time: i64) -> Result<()> {
        fn value<'a>(values: &[Value<'a>], place: Option<usize>) -> Value<'a> {
            place.and_then(|at| values.get(at)).copied().unwrap_or(Value::Null)
        }
        let is_changed = |at: &usize| ![value(old, places[*at]), Value::Unchanged].contains(&value(new, places[*at]));
        let deletes = !old.is_empty() && (new.is_empty() || self.keys.is_empty() || self.keys.iter().any(is_changed));
        if deletes {
            for (column, place) in places.iter().enumerate() {
                let is_needed = self.keys.is_empty() || self.keys.contains(&column);
                match value(old, place.filter(|_| is_needed)) {
                    Value::Text(text) => self.rows.push(column, Some(text))?,
                    Value::Null => self.rows.push(column, None)?,
                    Value::Unchanged => return Err(malformed()),
                }
            }
            self.rows.end_row(-1, time);
        }
        if !new.is_empty() {
            for (column, place) in places.iter().enumerate() {
                match value(new, *place) {
                    Value::Text(text) => self.rows.push(column, Some(text))?,
                    Value::Null => self.rows.push(column, None)?,
                    Value::Unchanged if let Value::Text(text) = value(old, *place) => {
                        self.rows.push(column, Some(text))?
                    }
                    Value::Unchanged => {
                        self.gaps.push(Gap { row: self.rows.rows(), column, is_moved: deletes });
                        self.rows.push(column, None)?;
                    }
                }
            }
            self.rows.end_row(1, time);
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Default)]
pub struct Transaction {
    pub commit: Lsn,
    pub time: i64,
}

/// How the values of a relation's changes go into its table.
struct Route {
    table: usize,
    /// For each of the table's columns, its place among the values. A column that is newer than the change has none.
    places: Vec<Option<usize>>,
    /// Whether the relation's columns and identity were those of the table.
    fits: bool,
}

/// What the stream cannot tell of a table, which must therefore be copied.
pub struct CopyNeeded {
    pub table: usize,
    pub reason: &'static str,
}

pub struct Decoder {
    tables: Vec<TableDecoder>,
    /// `None` for a relation that is not replicated.
    routes: HashMap<u32, Option<Route>>,
    spool: Spool,
    pub has_changes: bool,
}

impl Decoder {
    pub fn new(tables: Vec<TableDecoder>) -> Self {
        Self { tables, routes: HashMap::new(), spool: Spool::default(), has_changes: false }
    }

    pub fn bytes(&self) -> usize {
        self.spool.bytes
    }

    /// Takes a relation's columns as they were at the changes that follow. `table` is the one that it belongs to.
    pub fn on_relation(&mut self, id: u32, columns: &[RelationColumn], table: Option<(usize, &Table)>) {
        let route = |(nth, table): (usize, &Table)| {
            let fits = |own: &RelationColumn| {
                let is_known =
                    table.columns.iter().any(|other| (&other.name, other.type_id) == (&own.name, own.type_id));
                is_known && (own.is_identity || !(table.keys().is_empty() || table.keys().contains(&own.name)))
            };
            Route { table: nth, places: self.tables[nth].places(columns), fits: columns.iter().all(fits) }
        };
        self.routes.insert(id, table.map(route));
    }

    #[inline]
    pub fn on_row(&mut self, change: &RowChange, transaction: Transaction) -> Result<Option<CopyNeeded>> {
        let Some(route) = self.routes.get(&change.relation).ok_or_else(malformed)? else { return Ok(None) };
        let table = &mut self.tables[route.table];
        if transaction.commit < table.position {
            return Ok(None);
        } else if !route.fits && !table.is_lenient {
            return Ok(Some(CopyNeeded { table: route.table, reason: "some of its changes have other columns" }));
        }
        let time = table.time(transaction);
        table.push(change, &route.places, time)?;
        self.has_changes = true;
        if table.rows.is_full() { table.flush(&mut self.spool).map(|()| None) } else { Ok(None) }
    }

    pub fn on_truncate(
        &mut self,
        ids: &[u32],
        tables: &[Table],
        transaction: Transaction,
    ) -> Result<Option<CopyNeeded>> {
        for (nth, (own, table)) in self.tables.iter_mut().zip(tables).enumerate() {
            let (count, all) = (table.leaves().filter(|leaf| ids.contains(&leaf.id)).count(), table.leaves().count());
            if count == 0 || transaction.commit < own.position {
                continue;
            } else if count == all {
                own.flush(&mut self.spool)?;
                let chunk = Chunk::Truncate(own.time(transaction));
                own.changes.chunks.push(self.spool.store(chunk, 0)?);
                self.has_changes = true;
            } else if !own.is_lenient {
                return Ok(Some(CopyNeeded { table: nth, reason: "some of its partitions were truncated" }));
            }
        }
        Ok(None)
    }

    /// Ends the epoch, and returns each table's changes.
    pub fn take(&mut self) -> Result<Vec<TableChanges>> {
        let mut spool = std::mem::take(&mut self.spool);
        self.has_changes = false;
        let take = |table: &mut TableDecoder| {
            table.flush(&mut spool)?;
            let next = TableChanges { time: table.changes.time, ..TableChanges::default() };
            Ok(std::mem::replace(&mut table.changes, next))
        };
        self.tables.iter_mut().map(take).collect()
    }
}
