//! What any kind of input needs to feed a job: epochs, a way to send batches, offsets, backpressure and durability.

use std::rc::Rc;

use differential_deltalake_core::diff_batch::DiffBatch;
use differential_deltalake_core::error::{Result, bail};
use differential_deltalake_dataflow::context::DataflowContext;
use differential_deltalake_dataflow::sink::handle::DeltaSink;
use differential_deltalake_delta::maintenance::progress::Progress;
use serde::{Deserialize, Serialize};
use timely::dataflow::InputHandleVec;
use timely::worker::Worker;

use crate::files::split_reader::FileSplit;
use crate::job::Observer;
use crate::kafka::split::TopicSplit;

/// What worker 0 sends into one of a job's inputs.
#[derive(Clone, Serialize, Deserialize)]
pub enum InputItem {
    Updates(DiffBatch),
    /// A worker replaces it by its updates, which may be of a later epoch.
    Split(Box<FileSplit>),
    Topic(Box<TopicSplit>),
}

pub type InputHandle = InputHandleVec<u64, InputItem>;

/// The worker, sink and observer of the job that is being fed.
pub struct JobContext<'a> {
    pub worker: &'a mut Worker,
    pub sink: &'a DeltaSink<u64>,
    pub observer: &'a dyn Observer,
}

/// Sends batches to a job's dataflow, in epochs.
pub struct InputWriter {
    /// One for each of the job's inputs, though that of a Delta table is unused. All are at `epoch`.
    inputs: Vec<InputHandle>,
    epoch: u64,
    /// Allocates the epochs, if the job shares them with Delta sources.
    clock: Option<Rc<DataflowContext>>,
    /// Whether all files of the first listing form the open epoch, as in a full refresh. The clock must not close it.
    pub keeps_epoch_open: bool,
}

impl InputWriter {
    pub fn new(
        inputs: Vec<InputHandle>,
        epoch: u64,
        clock: Option<Rc<DataflowContext>>,
        keeps_epoch_open: bool,
    ) -> Self {
        if let Some(clock) = &clock {
            clock.reserve_snapshot_epoch(epoch as i64);
        }
        let mut writer = Self { inputs, epoch, clock, keeps_epoch_open };
        writer.advance_to(epoch);
        writer
    }

    /// The epoch that is open.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn advance_to(&mut self, epoch: u64) {
        self.epoch = epoch;
        for input in &mut self.inputs {
            input.advance_to(epoch);
        }
    }

    /// Advances the inputs to the shared clock, so that they do not hold back the Delta sources.
    pub fn keep_up(&mut self) {
        let next = self.clock.as_ref().filter(|_| !self.keeps_epoch_open).map_or(0, |clock| clock.next_epoch().max(0));
        self.advance_to(self.epoch.max(next as u64));
    }

    /// Opens an epoch that no Delta source uses too.
    pub fn reserve_epoch(&mut self) {
        if let Some(clock) = self.clock.clone().filter(|_| !self.keeps_epoch_open) {
            self.keep_up();
            clock.advance_clock(self.epoch as i64 + 1);
        }
    }

    /// Sends updates of the job's `nth` input in the open epoch.
    pub fn send(&mut self, nth: usize, updates: DiffBatch) {
        self.inputs[nth].send(InputItem::Updates(updates));
    }

    /// Has other workers read splits of the job's `nth` input.
    pub fn send_splits(&mut self, nth: usize, splits: Vec<FileSplit>) {
        for split in splits {
            self.send_item(nth, InputItem::Split(split.into()));
        }
    }

    pub fn send_item(&mut self, nth: usize, item: InputItem) {
        self.inputs[nth].send(item);
        self.inputs[nth].flush();
    }

    /// Whether Delta sources take epochs too, so that the epochs after the open one are not known yet.
    pub fn shares_epochs(&self) -> bool {
        self.clock.is_some()
    }

    /// Records how far `source` has been read. The offset is committed with the open epoch.
    pub fn record_offset(&self, source: impl Into<String>, offset: String, context: &JobContext) -> Result<()> {
        context.sink.record_offset(self.epoch, source, offset)
    }

    /// Waits while the sink applies backpressure, reports progress, and stops on Ctrl-C.
    pub fn wait_for_backpressure(&mut self, nth: usize, progress: Progress, context: &mut JobContext) -> Result<()> {
        self.inputs[nth].flush();
        context.sink.wait_for_room(context.worker)?;
        context.observer.progress(progress);
        if context.observer.interrupted() {
            bail!(Aborted, "interrupted; the epochs that were complete are committed, and the same command goes on");
        }
        Ok(())
    }

    /// Waits until every epoch before the open one is durable.
    pub fn commit_closed_epochs(&self, context: &mut JobContext) -> Result<()> {
        if let Some(closed) = self.epoch.checked_sub(1) {
            context.sink.flush_through(context.worker, closed)?;
        }
        Ok(())
    }
}
