//! Control messages between the workers of a sink or source, outside timely's progress tracking.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use differential_deltalake_core::error::Error;
use differential_deltalake_delta::stream::fencing::ResumeState;
use differential_deltalake_engine::backpressure::FlowControl;
use differential_deltalake_engine::message::{ToCommitter, ToWriter};
use serde::{Deserialize, Serialize};
use timely::Bincode;
use timely::communication::{Pull, Push};
use timely::worker::Worker;

use crate::metrics::{SinkTotals, WorkerLoad};

/// The worker that claims the table and commits.
pub const COORDINATOR: usize = 0;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum SinkMessage {
    /// The sender's settings, by name. The table is claimed only if all workers agree on them.
    Hello(Vec<(String, String)>),
    /// The table is claimed, and the workers may start.
    Start(Box<ResumeState>),
    Writer(ToWriter),
    Committer(ToCommitter),
    FlowControl(FlowControl),
    Load(WorkerLoad),
    Totals(SinkTotals),
    Failed(Error),
    /// The sender's handle was dropped, with this error. If it `died`, the sender will not step again.
    Left {
        error: Error,
        died: bool,
    },
}

/// A message and the index of its sender.
type Envelope<M> = Bincode<(usize, M)>;

/// One worker's end of the channel. A message's arrival activates the operator that the channel was created for.
pub struct ControlChannel<M = SinkMessage> {
    worker: usize,
    to: Vec<Box<dyn Push<Envelope<M>>>>,
    from: Box<dyn Pull<Envelope<M>>>,
}

impl<M: timely::ExchangeData + Clone> ControlChannel<M> {
    pub fn new(worker: &Worker, operator: Rc<[usize]>) -> Self {
        let (to, from) = worker.allocate(worker.new_identifier(), operator);
        Self { worker: worker.index(), to, from }
    }

    pub fn send(&mut self, to: usize, message: M) {
        self.to[to].send((self.worker, message).into());
        self.to[to].done();
    }

    /// Sends to every worker, including this one.
    pub fn broadcast(&mut self, message: &M) {
        for to in 0..self.to.len() {
            self.send(to, message.clone());
        }
    }

    /// Like [`Self::broadcast`], but safe in a destructor. Under timely's own networking a send to a dead process
    /// panics, which would abort a worker that is already unwinding for that reason.
    pub fn broadcast_shutdown(&mut self, message: &M) {
        for to in 0..self.to.len() {
            // The panic is dropped, because a dead process needs no message.
            catch_unwind(AssertUnwindSafe(|| self.send(to, message.clone()))).unwrap_or_default();
        }
    }

    /// Returns the next message with the index of its sender.
    pub fn receive(&mut self) -> Option<(usize, M)> {
        self.from.recv().map(|envelope| envelope.payload)
    }
}
