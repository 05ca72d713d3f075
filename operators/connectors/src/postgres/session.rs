//! One run of all tables' sinks, from a plan until the stream ends, fails or needs another plan.
//!
//! Worker 0 feeds every sink, and all workers write.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, TryRecvError};
use differential_deltalake_core::error::{ErrorKind, Result, catch_panic, error};
use differential_deltalake_dataflow::cluster::Cluster;
use differential_deltalake_dataflow::context::DataflowContext;
use differential_deltalake_dataflow::sink::handle::SinkSummary;
use differential_deltalake_dataflow::sink::operators::SinkDeltaArrow;
use differential_deltalake_dataflow::sink::run_reporter::RunReporter;
use differential_deltalake_delta::maintenance::progress::Progress;
use differential_deltalake_delta::runtime;
use timely::dataflow::operators::vec::Input;
use timely::worker::Worker;

use super::client::{Connection, is_outage};
use super::pgoutput::Lsn;
use super::plan::PlannedTable;
use super::progress::{Cut, LakeProgress, ProgressFile};
use super::snapshot::{Copied, Snapshot};
use super::stream::{self, Epoch, Signals, SlotReader, StreamEnd};
use super::table_writer::TableWriter;
use crate::job::Observer;

const PARK: Option<Duration> = Some(Duration::from_millis(50));

/// The least time between two writes of the file of progress.
const PROGRESS_PERIOD: Duration = Duration::from_secs(1);

pub struct Session {
    pub tables: Vec<PlannedTable>,
    /// One for each table.
    pub runs: Vec<Arc<RunReporter>>,
    pub reader: SlotReader,
    /// The tables that are not resumed are copied from it, and make this cut.
    pub snapshot: Option<(Snapshot, Cut)>,
    pub progress: (ProgressFile, LakeProgress),
}

/// Writes the file of progress in the background, and then lets the slot be told.
struct Acknowledger {
    file: ProgressFile,
    signals: Arc<Signals>,
    unwritten: Option<LakeProgress>,
    writing: Option<(Instant, Receiver<Result<()>>)>,
}

impl Acknowledger {
    /// With `waits`, all is written when it returns.
    fn advance(&mut self, waits: bool) -> Result<()> {
        if let Some((began, written)) = &self.writing {
            if !waits && (began.elapsed() < PROGRESS_PERIOD || written.is_empty()) {
                return Ok(());
            }
            written.recv().unwrap_or_else(|_| Err(error!(Aborted, "the progress was not written; start again")))?;
            self.writing = None;
        }
        let Some(progress) = self.unwritten.take() else { return Ok(()) };
        let ((done, written), file, signals) = (crossbeam_channel::bounded(1), self.file.clone(), self.signals.clone());
        runtime::spawn("ddlake-progress", move || {
            // The send fails only if the run has failed already.
            _ = done.send(file.write(&progress).map(|()| signals.acknowledged.store(progress.cut.lsn.0, SeqCst)));
        })?;
        self.writing = Some((Instant::now(), written));
        if waits { self.advance(true) } else { Ok(()) }
    }
}

/// What worker 0 takes.
struct Feed {
    snapshot: Option<(Snapshot, Cut)>,
    epochs: Receiver<Epoch>,
    acknowledger: Acknowledger,
    slot: String,
}

impl Session {
    /// Returns how the stream ended, and what each table's sink did. An outage of the server ends the sinks in order.
    pub fn run(self, workers: usize, observer: Arc<dyn Observer>) -> Result<(Result<StreamEnd>, Vec<SinkSummary>)> {
        let Self { tables, runs, reader, snapshot, progress: (file, progress) } = self;
        let (signals, (sender, epochs), is_fed) =
            (reader.signals.clone(), crossbeam_channel::bounded(1), AtomicBool::new(false));
        let meter = reader.meter.clone();
        let acknowledger = Acknowledger { file, signals: signals.clone(), unwritten: None, writing: None };
        let feed = Mutex::new(Some((Feed { snapshot, epochs, acknowledger, slot: progress.slot }, reader, sender)));
        let (reading, ended) = crossbeam_channel::bounded::<(Result<StreamEnd>, Connection)>(1);
        let summaries = Cluster::new(workers).run(move |worker| {
            let own = feed.lock().ok().filter(|_| worker.index() == 0).and_then(|mut own| own.take());
            let feed = own.map(|(feed, mut reader, sender)| {
                let (reading, waiting) = (reading.clone(), std::thread::current());
                let read = move || {
                    let end = catch_panic(ErrorKind::Data, || reader.run(sender, waiting.clone()));
                    waiting.unpark();
                    // The send fails only if the run has failed already.
                    _ = reading.send((end, reader.connection));
                };
                runtime::spawn("ddlake-slot", read).map(|_| feed)
            });
            let build = |(own, run): (&PlannedTable, &Arc<RunReporter>)| {
                worker.dataflow::<u64, _, _>(|scope| {
                    let ((input, batches), context) = (scope.new_input(), DataflowContext::of(scope));
                    if scope.index() == 0 {
                        context.job.get_or_init(|| run.clone());
                    }
                    (input, batches.sink_delta_arrow(own.schema(), &own.options.clone().into()))
                })
            };
            let (inputs, sinks): (Vec<_>, Vec<_>) = tables.iter().zip(&runs).map(build).unzip();
            if let Some(feed) = feed {
                let meters = runs.iter().map(|run| meter.of(&run.meter));
                let all = tables.iter().zip(inputs).zip(sinks.iter().zip(meters));
                let writers: Result<Vec<_>> = all
                    .map(|((own, input), (sink, meter))| TableWriter::new(own, input, sink, meter, worker))
                    .collect();
                let fed = feed.and_then(|feed| feed.run(writers?, &tables, worker, &*observer));
                if let Err(error) = &fed {
                    sinks.iter().for_each(|sink| sink.fail(error.clone()));
                }
                is_fed.store(true, SeqCst);
                fed?;
            } else {
                drop(inputs);
            }
            while !is_fed.load(SeqCst) && sinks.iter().all(|sink| sink.check().is_ok()) {
                worker.step_or_park(PARK);
            }
            sinks.into_iter().map(|sink| sink.finish(worker)).collect::<Result<Vec<_>>>()
        });
        signals.has_ended.store(true, SeqCst);
        let read = ended.recv();
        let summaries = match summaries {
            // The connection of a copy was lost.
            Err(error) if is_outage(&error) => return Ok((Err(error), Vec::new())),
            summaries => summaries?.swap_remove(0),
        };
        let (end, connection) = read.map_err(|_| error!(Aborted, "the slot's reader stopped; start again"))?;
        // If the slot does not hear of this, it only keeps some log until the next run.
        _ = stream::close(connection, Lsn(signals.acknowledged.load(SeqCst)));
        Ok((end, summaries))
    }
}

impl Feed {
    fn run(
        mut self,
        mut writers: Vec<TableWriter>,
        planned: &[PlannedTable],
        worker: &mut Worker,
        observer: &dyn Observer,
    ) -> Result<()> {
        if let Some((snapshot, cut)) = self.snapshot.take() {
            observer.progress(Progress::new("copying", 0, 0));
            copy(snapshot, cut, &mut writers, planned, worker)?;
        }
        observer.progress(Progress::new("replicating", 0, 0));
        let (signals, mut last) = (self.acknowledger.signals.clone(), None::<Cut>);
        let mut catalog = None;
        // A history that waits for its copy must go on waiting after a crash.
        let copies = planned.iter().filter_map(|own| Some((own.table.full_name(), own.pending_copy.clone()?)));
        let copies: std::collections::BTreeMap<_, _> = copies.collect();
        loop {
            while !writers.iter().try_fold(true, |all, own| own.is_durable().map(|is| is && all))? {
                worker.step_or_park(PARK);
            }
            let of_table = |cut, own: &TableWriter| Some((own.name.clone(), own.progress(cut)?));
            if let Some((cut, Some(tables))) =
                last.map(|cut| (cut, writers.iter().map(|own| of_table(cut, own)).collect()))
            {
                self.acknowledger.unwritten =
                    Some(LakeProgress { slot: self.slot.clone(), cut, tables, copies: copies.clone() });
            }
            signals.wants_epoch.store(true, SeqCst);
            let epoch = loop {
                self.acknowledger.advance(false)?;
                signals.has_ended.fetch_or(observer.interrupted(), SeqCst);
                match self.epochs.try_recv() {
                    Ok(epoch) => break epoch,
                    Err(TryRecvError::Disconnected) => return self.acknowledger.advance(true),
                    Err(TryRecvError::Empty) => worker.step_or_park(PARK),
                };
                writers.iter().try_for_each(|own| own.is_durable().map(drop))?;
            };
            if catalog.replace(epoch.tables.clone()).is_none_or(|old| !Arc::ptr_eq(&old, &epoch.tables)) {
                writers.iter_mut().zip(&*epoch.tables).for_each(|(own, table)| own.on_catalog(table));
            }
            for (own, changes) in writers.iter_mut().zip(&epoch.changes) {
                own.apply(epoch.cut, changes, worker)?;
            }
            last = Some(epoch.cut);
        }
    }
}

/// Feeds the copies. Each is committed as soon as it is whole, so a failure keeps those that have ended.
fn copy(
    snapshot: Snapshot,
    cut: Cut,
    writers: &mut [TableWriter],
    planned: &[PlannedTable],
    worker: &mut Worker,
) -> Result<()> {
    let (time, mut left) = (snapshot.time, Vec::from_iter((0..writers.len()).map(|nth| snapshot.parts_of(nth))));
    for (own, _) in writers.iter_mut().zip(&left).filter(|(_, parts)| **parts > 0) {
        own.begin_copy(cut.epoch, time, worker)?;
    }
    let copied = snapshot.start(planned.iter().any(PlannedTable::has_times))?;
    while left.iter().any(|parts| *parts > 0) {
        match copied.try_recv() {
            Ok(Ok(Copied::Rows(nth, rows))) => writers[nth].send(rows, worker)?,
            Ok(Ok(Copied::Part(nth))) => {
                left[nth] -= 1;
                if left[nth] == 0 {
                    writers[nth].close(cut, time, true)?;
                }
            }
            Ok(Err(error)) => return Err(error),
            Err(TryRecvError::Empty) => _ = worker.step_or_park(PARK),
            Err(TryRecvError::Disconnected) => return Err(error!(Aborted, "a copy stopped; start again")),
        }
    }
    Ok(())
}
