//! Applies closed epochs to the versions of one worker's keys.
//!
//! The versions come from the table. Those that may have changed in an epoch which is not durable yet are kept in
//! memory, so no epoch waits for the commit of an earlier one.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{Result, bail, error};
use differential_deltalake_core::row::evolution::Evolution;
use differential_deltalake_core::row::fingerprint::Fingerprint;
use differential_deltalake_core::row::layout::{Layout, VALID_FROM, VALID_TO, recast, sequence_array, sequence_at};
use differential_deltalake_core::row::schema::position;
use differential_deltalake_core::row::table_layout::find;
use differential_deltalake_delta::row_finder::{CURRENT, RowFinder};
use differential_deltalake_delta::runtime;
use differential_deltalake_delta::stream::history_tombstones::Tombstones;
use differential_deltalake_engine::timeline::{self, Event, Version};

use super::events::{self, KeyEvents, Row, cannot_end_version, fingerprints};
use super::{OwnedUpdates, take, without_times};
use crate::sink::node::SinkNode;

/// A key's versions that are current, or that ended at or after its floor. They replace what the table has.
#[derive(Default)]
struct RecentVersions {
    versions: Vec<Version<Row>>,
    /// Epochs that are not durable, each with the time that its events reach back to.
    reaches: VecDeque<(i64, i128)>,
}

impl RecentVersions {
    fn floor(&self) -> Option<i128> {
        self.reaches.iter().map(|(_, reach)| *reach).min()
    }
}

/// Rows of one batch that the table gains or loses: each row's position, times and diff.
type ChangedRows = (Rc<RecordBatch>, Vec<(u32, i128, Option<i128>, i64)>);

pub struct VersionKeeper {
    layout: Arc<Layout>,
    /// The first epoch that the table did not hold at the claim.
    start: i64,
    finder: RowFinder,
    recent: HashMap<Fingerprint, RecentVersions>,
    tombstones: Tombstones,
}

impl VersionKeeper {
    pub fn new(node: &mut SinkNode, worker: usize, workers: usize) -> Result<Self> {
        let (Some(layout), Some(state)) = (node.router().map(|router| router.layout.clone()), &node.resume_state)
        else {
            bail!(Aborted, "the sink has stopped");
        };
        Ok(Self {
            start: state.beginning.start,
            finder: runtime::on_own_thread(|| RowFinder::new(&layout.options, worker, workers))?,
            recent: HashMap::new(),
            tombstones: Tombstones::new(&state.offsets, |key| key.owner(workers) == worker),
            layout,
        })
    }

    /// Passes the changes of each of the `closed` epochs to `give`. A bad update fails its own epoch.
    pub fn apply(
        &mut self,
        closed: Vec<(i64, Vec<OwnedUpdates>)>,
        node: &mut SinkNode,
        give: &mut dyn FnMut(i64, DiffBatch),
    ) -> Result<()> {
        let (mut all, mut fault) = (Vec::new(), None);
        for (epoch, updates) in closed {
            if epoch < self.start {
                for own in updates {
                    give(epoch, without_times(&own.updates, &self.layout.updates)?);
                }
            } else if fault.is_none() {
                match events::of_epoch(&self.layout, epoch, updates) {
                    Ok(events) => all.push((epoch, events)),
                    Err(error) => fault = Some((epoch, error)),
                }
            }
        }
        self.forget_before(node.progress.frontier.unwrap_or(self.start));
        self.read_versions(&all)?;
        for (epoch, events) in all {
            if let Err(error) = self.apply_epoch(epoch, events, node, give) {
                fault = Some((epoch, error));
                break;
            }
        }
        if let (Some((epoch, error)), Some(router)) = (fault, node.router()) {
            router.reject(epoch, error);
        }
        Ok(())
    }

    fn forget_before(&mut self, durable: i64) {
        self.recent.retain(|_, own| {
            own.reaches.retain(|(epoch, _)| *epoch >= durable);
            own.floor().inspect(|floor| own.versions.retain(|own| own.to.is_none_or(|to| to >= *floor))).is_some()
        });
    }

    /// Reads the versions that the events reach and that are not in memory.
    fn read_versions(&mut self, all: &[(i64, HashMap<Fingerprint, KeyEvents>)]) -> Result<()> {
        let (mut reaches, Some((last, _))) = (HashMap::new(), all.last()) else { return Ok(()) };
        for (key, own) in all.iter().flat_map(|(_, events)| events) {
            let reach = reaches.entry(*key).or_insert(CURRENT);
            *reach = own.events.iter().map(Event::reach).fold(*reach, i128::min);
        }
        // For each key, the range of `valid_to` that is to be read.
        let mut wanted = HashMap::new();
        for (key, reach) in reaches {
            let own = self.recent.entry(key).or_default();
            match own.floor() {
                Some(floor) if floor <= reach => {}
                floor => _ = wanted.insert(key, reach..=floor.map_or(CURRENT, |floor| floor - 1)),
            }
            own.reaches.push_back((*last, reach));
        }
        if wanted.is_empty() {
            return Ok(());
        }
        let (finder, mut found) = (&mut self.finder, Vec::new());
        let keys: Vec<_> = wanted.iter().map(|(key, ends)| (*key, *ends.start())).collect();
        runtime::on_own_thread(|| {
            finder.refresh()?;
            finder.find(&keys, &mut |batch| {
                found.push(batch);
                Ok(())
            })
        })?;
        for batch in found {
            let batch = Rc::new(self.with_new_columns(&batch)?);
            let column = |name| find(batch.schema_ref().fields(), "write_mode", name).map(|at| batch.column(at));
            let (starts, ends) = (column(VALID_FROM)?, column(VALID_TO)?);
            for (row, (key, values)) in fingerprints(&self.layout, &batch)?.into_iter().enumerate() {
                let (from, to) = (sequence_at(starts, row).unwrap_or(i128::MIN), sequence_at(ends, row));
                if wanted.get(&key).is_some_and(|ends| ends.contains(&to.unwrap_or(CURRENT))) {
                    let version = Version { row: (batch.clone(), row as u32), values, from, to };
                    self.recent.entry(key).or_default().versions.push(version);
                }
            }
        }
        for key in wanted.into_keys() {
            self.recent.entry(key).or_default().versions.sort_by_key(|own| (own.from, own.to.unwrap_or(CURRENT)));
        }
        Ok(())
    }

    /// The table gains this run's new columns only with its first commit, but the sink wants them in every row.
    fn with_new_columns(&self, stored: &RecordBatch) -> Result<RecordBatch> {
        let mut fields = stored.schema_ref().fields().to_vec();
        for field in self.layout.updates.fields() {
            match position(stored.schema_ref().fields(), field.name()) {
                Some(at) if Evolution::has_only_grown(&fields[at], field) => fields[at] = field.clone(),
                Some(_) => {}
                None => fields.push(field.clone()),
            }
        }
        recast(stored, &Arc::new(Schema::new(fields)))
    }

    fn apply_epoch(
        &mut self,
        epoch: i64,
        events: HashMap<Fingerprint, KeyEvents>,
        node: &mut SinkNode,
        give: &mut dyn FnMut(i64, DiffBatch),
    ) -> Result<()> {
        let (options, now, mut changed) = (&self.layout.options, runtime::now(), HashMap::<_, ChangedRows>::new());
        let in_order = options.sequence_column.is_none() || options.is_in_order;
        let mut offsets = self.tombstones.expire(options.tombstone_expiry(now), epoch);
        for (key, KeyEvents { mut events, timeless_delete }) in events {
            if let Some(erased) = self.tombstones.erased(key) {
                events.retain(|event| match event {
                    Event::Insert(version) | Event::Snapshot(version) => version.from > erased,
                    Event::Delete(_) => true,
                });
            }
            let (versions, mut tombstones) =
                (&mut self.recent.entry(key).or_default().versions, self.tombstones.get(key));
            if let Some(row) = timeless_delete.filter(|_| versions.last().is_some_and(|last| last.to.is_none())) {
                return Err(cannot_end_version(&self.layout, &row));
            }
            timeline::apply(versions, &mut tombstones, events, in_order, |Version { row, from, to, .. }, diff| {
                let (_, rows) = changed.entry(Rc::as_ptr(&row.0)).or_insert_with(|| (row.0.clone(), Vec::new()));
                rows.push((row.1, *from, *to, diff));
            });
            offsets.extend(self.tombstones.set(key, tombstones, epoch, now));
        }
        for offset in offsets {
            node.record_offset(offset)?;
        }
        for rows in changed.into_values() {
            give(epoch, self.with_times(rows)?);
        }
        Ok(())
    }

    fn with_times(&self, (batch, mut rows): ChangedRows) -> Result<DiffBatch> {
        rows.sort_unstable();
        let taken = take(&batch, rows.iter().map(|row| row.0).collect())?;
        let (mut fields, mut columns) = (taken.schema_ref().fields().to_vec(), taken.columns().to_vec());
        let (starts, ends): (Vec<_>, Vec<_>) = rows.iter().map(|row| (Some(row.1), row.2)).unzip();
        for (name, times) in [(VALID_FROM, starts), (VALID_TO, ends)] {
            let table = self.layout.updates.fields();
            let field = &table[find(table, "write_mode", name)?];
            let times = sequence_array(times, field.data_type())?;
            match position(taken.schema_ref().fields(), name) {
                Some(at) => (fields[at], columns[at]) = (field.clone(), times),
                None => {
                    fields.push(field.clone());
                    columns.push(times);
                }
            }
        }
        let batch = RecordBatch::try_new(Arc::new(Schema::new(fields)), columns);
        let batch = batch.map_err(|cause| error!(Schema(cause), "the versions cannot be made rows: {cause}"))?;
        DiffBatch::new(batch, rows.iter().map(|row| row.3).collect::<Vec<_>>())
    }
}
