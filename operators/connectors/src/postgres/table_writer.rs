//! Feeds one table's copy and changes to its sink.

use std::sync::Arc;

use arrow::array::{RecordBatch, TimestampMicrosecondArray};
use arrow::datatypes::SchemaRef;
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{Result, error};
use differential_deltalake_core::options::{SinkConfig, WriteMode};
use differential_deltalake_core::row::layout::recast;
use differential_deltalake_core::row::schema::timestamp;
use differential_deltalake_core::row::table_layout::find_all;
use differential_deltalake_dataflow::metrics::backlog::InputMeter;
use differential_deltalake_dataflow::sink::handle::DeltaSink;
use differential_deltalake_delta::row_finder::RowFinder;
use differential_deltalake_delta::runtime;
use differential_deltalake_delta::stream::progress::as_note;
use timely::dataflow::InputHandleVec;
use timely::worker::Worker;

use super::catalog::Table;
use super::changes::{Chunk, TableChanges};
use super::definition::Definition;
use super::pgoutput::Lsn;
use super::plan::{PlannedTable, resnapshot_remedy};
use super::progress::{Cut, ORIGIN_SOURCE, Origin, POSITION_SOURCE, Position, TableProgress};
use super::unchanged::GapFiller;

/// A sink's input, which numbers the rows so that a key's last change wins.
struct NumberedInput<'a> {
    handle: InputHandleVec<u64, DiffBatch>,
    sink: &'a DeltaSink<u64>,
    line: u64,
}

impl NumberedInput<'_> {
    fn send(&mut self, updates: DiffBatch, worker: &mut Worker) -> Result<()> {
        let first = self.line;
        self.line += updates.diffs().len() as u64;
        self.handle.send(updates.at_line(first));
        self.handle.flush();
        self.sink.wait_for_room(worker)
    }
}

pub struct TableWriter<'a> {
    pub name: String,
    input: NumberedInput<'a>,
    options: &'a SinkConfig,
    schema: SchemaRef,
    /// The origin, and the one that has been recorded.
    origin: (Origin, Option<Origin>),
    /// The last cut that the table has made.
    cut: Option<Cut>,
    changed: Lsn,
    finder: RowFinder,
    meter: InputMeter,
}

impl<'a> TableWriter<'a> {
    pub fn new(
        planned: &'a PlannedTable,
        handle: InputHandleVec<u64, DiffBatch>,
        sink: &'a DeltaSink<u64>,
        meter: InputMeter,
        worker: &mut Worker,
    ) -> Result<Self> {
        let (mut input, resumed) = (NumberedInput { handle, sink, line: 0 }, sink.resume_point(worker)?);
        let stored = |offsets: &std::collections::BTreeMap<_, String>| offsets.get(POSITION_SOURCE).cloned();
        if !planned.options.anew && stored(&resumed.offsets) != planned.stored_position {
            return Err(error!(
                Conflict,
                "{} changed while this run was starting; start again", planned.options.location
            ));
        }
        input.handle.advance_to(resumed.epoch);
        Ok(Self {
            name: planned.table.full_name(),
            input,
            options: &planned.options,
            schema: planned.schema(),
            origin: (planned.origin.clone(), planned.stored_origin.clone().filter(|_| planned.resumed.is_some())),
            cut: planned.resumed.map(|own| own.cut),
            changed: planned.changed,
            meter,
            finder: runtime::on_own_thread(|| RowFinder::new(&planned.options, 0, 1))?,
        })
    }

    /// Opens the epoch of a copy. A history keeps its rows, so it deletes every key, which the copy then inserts again.
    pub fn begin_copy(&mut self, epoch: u64, time: i64, worker: &mut Worker) -> Result<()> {
        self.input.sink.expect_snapshot(epoch)?;
        self.open(epoch);
        if self.options.anew { Ok(()) } else { self.delete_stored_rows(time, worker) }
    }

    pub fn send(&mut self, updates: DiffBatch, worker: &mut Worker) -> Result<()> {
        self.input.send(updates, worker)
    }

    fn open(&mut self, epoch: u64) {
        self.input.handle.advance_to(epoch.max(*self.input.handle.time()));
    }

    /// Records the table's position, and closes the epoch.
    pub fn close(&mut self, cut: Cut, time: i64, has_changed: bool) -> Result<()> {
        let (epoch, (origin, recorded)) = (*self.input.handle.time(), &mut self.origin);
        if recorded.as_ref() != Some(origin) {
            self.input.sink.record_offset(epoch, ORIGIN_SOURCE, as_note(recorded.insert(origin.clone())))?;
        }
        self.input.sink.record_offset(epoch, POSITION_SOURCE, serde_json::json!(Position { cut, time }))?;
        self.meter.on_fed(cut.lsn.0, epoch as i64 + 1);
        self.input.handle.advance_to(epoch + 1);
        (self.cut, self.changed) = (Some(cut), if has_changed { cut.lsn } else { self.changed });
        Ok(())
    }

    pub fn on_catalog(&mut self, table: &Table) {
        self.origin.0.table = Definition::of(table);
    }

    /// Sends an epoch's changes, unless the table has made that cut already. Every earlier epoch must be durable.
    pub fn apply(&mut self, cut: Cut, changes: &TableChanges, worker: &mut Worker) -> Result<()> {
        if self.cut.is_some_and(|own| own.epoch >= cut.epoch && own.lsn >= cut.lsn) {
            self.meter.on_fed(cut.lsn.0, *self.input.handle.time() as i64);
            return Ok(());
        }
        self.open(cut.epoch);
        let keys = find_all(self.schema.fields(), "merge_keys", &self.options.merge_keys)?;
        let mut filler = None;
        if changes.has_gaps {
            runtime::on_own_thread(|| self.finder.refresh())?;
            filler = Some(GapFiller::new(&changes.chunks, &keys)?);
        }
        let (location, remedy) = (&self.options.location, resnapshot_remedy(&self.name));
        let missing =
            || error!(Conflict, "{location} lacks a row whose large value an update left unchanged; {remedy}");
        let mut last_truncate = None;
        for (nth, chunk) in changes.chunks.iter().enumerate() {
            match (chunk.load()?, &mut filler) {
                (Chunk::Rows(updates, gaps), Some(filler)) => {
                    let deliver = &mut |rows| self.input.send(rows, worker);
                    filler.fill((nth, &updates, &gaps), &mut self.finder, &missing(), deliver)?
                }
                (Chunk::Rows(updates, _), None) => self.input.send(updates, worker)?,
                (Chunk::Truncate(time), _) => {
                    if last_truncate.is_none() {
                        self.delete_stored_rows(time, worker)?;
                    }
                    for earlier in &changes.chunks[last_truncate.replace(nth).unwrap_or(0)..nth] {
                        if let Chunk::Rows(updates, _) = earlier.load()? {
                            self.input.send(self.deletes(updates.batch(), updates.diffs(), time)?, worker)?;
                        }
                    }
                }
            }
        }
        self.close(cut, changes.time, !changes.chunks.is_empty())
    }

    /// The updates that undo these, at `time`.
    fn deletes(&self, rows: &RecordBatch, diffs: &[i64], time: i64) -> Result<DiffBatch> {
        if self.options.merge_keys.is_empty() {
            return DiffBatch::new(rows.clone(), Vec::from_iter(diffs.iter().map(|diff| -diff)));
        }
        let mut columns = recast(rows, &self.schema)?.columns().to_vec();
        if let (WriteMode::History, Some(times)) = (self.options.write_mode, columns.last_mut()) {
            *times = Arc::new(TimestampMicrosecondArray::from_value(time, diffs.len()).with_data_type(timestamp()));
        }
        let rows = RecordBatch::try_new(self.schema.clone(), columns);
        DiffBatch::new(
            rows.map_err(|cause| error!(Schema(cause), "a truncate failed: {cause}"))?,
            vec![-1; diffs.len()],
        )
    }

    fn delete_stored_rows(&mut self, time: i64, worker: &mut Worker) -> Result<()> {
        let ((sender, batches), options) = (crossbeam_channel::bounded(2), self.options);
        std::thread::scope(|scope| {
            let scan = scope.spawn(move || {
                let mut finder = RowFinder::new(options, 0, 1)?;
                finder.refresh()?;
                finder.scan(&options.merge_keys, &mut |rows| sender.send(rows).map_err(|_| error!(Aborted, "enough")))
            });
            for rows in batches {
                self.input.send(self.deletes(&rows, &vec![1; rows.num_rows()], time)?, worker)?;
            }
            scan.join().unwrap_or_else(|_| Err(error!(Table, "{} cannot be read; verify it", options.location)))
        })
    }

    /// Whether all that has been closed is durable.
    pub fn is_durable(&self) -> Result<bool> {
        self.input.sink.check().map(|()| self.input.sink.durable_frontier() >= *self.input.handle.time())
    }

    /// `None` if the table is ahead of `cut`. Call it only while the table is durable.
    pub fn progress(&self, cut: Cut) -> Option<TableProgress> {
        self.cut.filter(|own| own.lsn == cut.lsn)?;
        Some(TableProgress { version: self.input.sink.metrics().version?, changed: self.changed })
    }
}
