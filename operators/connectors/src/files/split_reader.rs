//! The operator with which every worker reads the splits of files that worker 0 assigns to it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, TryRecvError};
use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{Error, ErrorKind, Result, catch_panic, error};
use differential_deltalake_dataflow::context::DataflowContext;
use differential_deltalake_delta::runtime;
use differential_deltalake_formats::{Extent, FileRows, InputReader};
use serde::{Deserialize, Serialize};
use timely::container::CapacityContainerBuilder;
use timely::dataflow::StreamVec;
use timely::dataflow::channels::pact::Exchange as ExchangePact;
use timely::dataflow::operators::core::OkErr;
use timely::dataflow::operators::vec::Map;
use timely::dataflow::operators::{Capability, Exchange, Inspect, Operator};
use timely::scheduling::SyncActivator;

use super::input_file::SharedFile;
use crate::input_writer::InputItem;
use crate::query::Batches;
use crate::settings::Settings;

/// How often a worker looks whether the sink accepts input again.
const BACKPRESSURE_POLL: Duration = Duration::from_millis(2);

/// A file, or some row groups of one, for one worker to read.
#[derive(Clone, Serialize, Deserialize)]
pub struct FileSplit {
    pub worker: usize,
    pub epoch: u64,
    /// Orders its rows after those of earlier splits, and identifies it.
    pub first_line: u64,
    pub file: SharedFile,
    pub extent: Extent,
    pub reader: InputReader,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum SplitOutcome {
    /// This many rows were read.
    Read(u64),
    /// The worker does not have the file, and has sent no row of it.
    NotFound(Error),
    Failed(Error),
}

/// A split's `first_line`, and what became of it.
pub type SplitReport = (u64, SplitOutcome);

#[derive(Clone)]
enum ReaderOutput {
    Updates(DiffBatch),
    Report(SplitReport),
}

/// Turns a file's rows into updates, with the diffs of its events or of `diff_column`.
pub fn updates(FileRows { batch, diffs, .. }: FileRows, diff_column: Option<&String>) -> Result<DiffBatch> {
    match (diff_column, diffs) {
        (Some(column), _) => DiffBatch::from_column(batch, column),
        (_, Some(diffs)) => DiffBatch::new(batch, diffs),
        _ => Ok(DiffBatch::inserts(batch)),
    }
}

impl FileSplit {
    fn read(self, settings: &Settings, deliver: &dyn Fn(DiffBatch) -> Result<()>) -> SplitOutcome {
        let (file, opened) = match self.file.find(settings).and_then(|file| file.open().map(|opened| (file, opened))) {
            Ok(found) => found,
            Err(error) => return SplitOutcome::NotFound(error),
        };
        let mut rows = 0;
        let deliver = &mut |read, _| {
            let updates = updates(read, settings.files.diff_column.as_ref())?.at_line(self.first_line + rows);
            rows += updates.diffs().len() as u64;
            deliver(updates)
        };
        let read = catch_panic(ErrorKind::Data, || self.reader.read(opened, &self.extent, deliver));
        match read.map_err(|error| error.at(&file.shown)).and_then(|()| file.check_unchanged()) {
            Ok(()) => SplitOutcome::Read(rows),
            Err(error) => SplitOutcome::Failed(error),
        }
    }

    /// Reads on a thread of its own, a little ahead of the worker. The report comes last.
    fn start(self, settings: Settings, activator: Arc<SyncActivator>) -> Result<Receiver<ReaderOutput>> {
        let (sender, outputs) = crossbeam_channel::bounded(2);
        runtime::spawn("ddlake-read", move || {
            let stopped = || error!(Aborted, "the worker has stopped");
            let send = |output| sender.send(output).ok().and_then(|()| activator.activate().ok()).ok_or_else(stopped);
            let report = (self.first_line, self.read(&settings, &|updates| send(ReaderOutput::Updates(updates))));
            // If the report cannot be sent, nobody is left to tell.
            send(ReaderOutput::Report(report)).unwrap_or_default();
        })?;
        Ok(outputs)
    }
}

/// Passes updates on, and replaces each split by its updates. `report` is called on worker 0, once for each split.
///
/// With `spreads`, the updates that worker 0 has read itself are spread over all workers.
pub fn read_splits<'scope>(
    items: StreamVec<'scope, u64, InputItem>,
    settings: Settings,
    spreads: bool,
    mut report: impl FnMut(SplitReport) + 'static,
) -> Batches<'scope> {
    let (scope, route) = (items.scope(), move |item: &InputItem| match item {
        InputItem::Split(split) => split.worker as u64,
        InputItem::Updates(updates) if spreads => xxhash_rust::xxh3::xxh3_64(&updates.first_line().to_le_bytes()),
        InputItem::Updates(_) => 0,
    });
    let context = DataflowContext::of(scope);
    // An exchange directly after an input would keep its items until the epoch ends, even if the input is flushed.
    let outputs = items.map(|item| item).unary::<CapacityContainerBuilder<Vec<ReaderOutput>>, _, _, _>(
        ExchangePact::new(route),
        "ReadSplits",
        move |_, info| {
            let waker = Arc::new(scope.worker().sync_activator_for(info.address.to_vec()));
            let activator = scope.activator_for(info.address);
            let mut waiting = VecDeque::<(Capability<u64>, FileSplit)>::new();
            let mut reading = None::<(Capability<u64>, Receiver<ReaderOutput>)>;
            move |input, output| {
                input.for_each(|time, items| {
                    for item in items.drain(..) {
                        match item {
                            InputItem::Updates(updates) => output.session(&time).give(ReaderOutput::Updates(updates)),
                            InputItem::Split(split) => waiting.push_back((time.delayed(&split.epoch, 0), *split)),
                        }
                    }
                });
                if reading.is_none()
                    && let Some((capability, split)) = waiting.pop_front()
                {
                    match split.start(settings.clone(), waker.clone()) {
                        Ok(outputs) => reading = Some((capability, outputs)),
                        Err(error) => context.fail(&error),
                    }
                }
                let Some((capability, outputs)) = &reading else { return };
                if context.check().is_err() {
                    (reading, waiting) = (None, VecDeque::new());
                } else if !context.accepts_input() {
                    activator.activate_after(BACKPRESSURE_POLL);
                } else {
                    match outputs.try_recv() {
                        Ok(next) => {
                            let is_report = matches!(next, ReaderOutput::Report(_));
                            output.session(capability).give(next);
                            reading.take_if(|_| is_report);
                            activator.activate();
                        }
                        Err(TryRecvError::Empty) => {}
                        Err(TryRecvError::Disconnected) => {
                            context.fail(&error!(Aborted, "a reader stopped; start again"))
                        }
                    }
                }
            }
        },
    );
    let (updates, reports) = outputs.ok_err::<Vec<_>, _, Vec<_>, _, _>(|output| match output {
        ReaderOutput::Updates(updates) => Ok(updates),
        ReaderOutput::Report(report) => Err(report),
    });
    reports.exchange(|_| 0).inspect(move |done: &SplitReport| report(done.clone()));
    updates
}
