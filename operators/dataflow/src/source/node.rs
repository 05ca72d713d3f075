//! One worker's side of a source: it fetches its splits of each version, and decides when its capability advances.

use std::collections::VecDeque;
use std::rc::Rc;

use differential_deltalake_core::error::{Error, Result, error};
use differential_deltalake_delta::source::fetch::FetchedUpdates;
use differential_deltalake_delta::source::read_plan::SourceSummary;
use serde::{Deserialize, Serialize};
use timely::scheduling::Activator;

use super::io::{FetchEvent, SourceThread, SplitAssignment, ToFollower};
use super::split_enumerator::SplitEnumerator;
use crate::cluster::failure_watch::FailureWatcher;
use crate::context::DataflowContext;
use crate::control_channel::{COORDINATOR, ControlChannel};

/// The epoch of a version's updates, and the frontier after them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct VersionTiming {
    /// The epoch of all its updates. In a change log, whose rows have their own epochs, it is the last one.
    pub epoch: i64,
    pub frontier: i64,
    /// Whether a change log's rows from before the source's frontier are in the sinks already.
    pub drops_early: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum SourceMessage {
    /// A version to emit, the recipient's splits of it if there are any, and the summary so far.
    Read(VersionTiming, Option<Box<SplitAssignment>>, SourceSummary),
    Advance(i64),
    End(SourceSummary),
    /// To the split enumerator: the sender has emitted its splits of one more version.
    Done(SourceSummary),
    StopFollowing,
    Failed(Error),
}

/// What the split enumerator has told this worker to do, in order.
enum QueuedStep {
    /// The flag says whether this worker fetches any splits of the version.
    Version(VersionTiming, bool),
    Advance(i64),
    End(SourceSummary),
}

/// What the operator must do next.
pub enum SourceOutput {
    Updates(i64, FetchedUpdates),
    Frontier(i64),
    End,
}

pub struct SourceNode {
    pub table: String,
    pub worker: usize,
    pub control: ControlChannel<SourceMessage>,
    pub context: Rc<DataflowContext>,
    pub activator: Activator,
    watcher: FailureWatcher,
    pub enumerator: Option<SplitEnumerator>,
    pub fetcher: Option<SourceThread<SplitAssignment, FetchEvent>>,
    queue: VecDeque<QueuedStep>,
    frontier: i64,
    pub paused: bool,
    pub summary: SourceSummary,
    pub outcome: Option<Result<()>>,
}

impl SourceNode {
    pub fn new(
        table: String,
        worker: usize,
        control: ControlChannel<SourceMessage>,
        (context, activator): (Rc<DataflowContext>, Activator),
        watcher: FailureWatcher,
    ) -> Self {
        Self {
            table,
            worker,
            control,
            context,
            activator,
            watcher,
            enumerator: None,
            fetcher: None,
            queue: VecDeque::new(),
            frontier: i64::MIN,
            paused: false,
            summary: SourceSummary::default(),
            outcome: None,
        }
    }

    /// Fails the source on every worker, for a cause found on this one.
    pub fn fail(&mut self, error: Error) {
        if self.outcome.is_none() {
            let error = error.at(&self.table);
            self.control.broadcast_shutdown(&SourceMessage::Failed(error.clone()));
            self.end(Err(error));
        }
    }

    /// Fails the source because its handle or its dataflow was dropped.
    pub fn leave(&mut self, why: &str) {
        self.fail(error!(
            Aborted,
            "worker {} {why}, so nothing more is read; see its error, and start again", self.worker
        ));
    }

    fn end(&mut self, outcome: Result<()>) {
        if let Err(error) = self.outcome.get_or_insert(outcome) {
            self.context.fail(error);
        }
        (self.enumerator, self.fetcher) = (None, None);
        self.activator.activate();
    }

    pub fn stop_following(&mut self) {
        if self.outcome.is_none() {
            self.control.send(COORDINATOR, SourceMessage::StopFollowing);
        }
    }

    /// Handles the control messages that have arrived, notices failures elsewhere, and runs the split enumerator.
    pub fn receive(&mut self) {
        while let Some((from, message)) = self.control.receive() {
            match message {
                _ if self.outcome.is_some() => {}
                SourceMessage::Read(timing, assignment, summary) => {
                    self.queue.push_back(QueuedStep::Version(timing, assignment.is_some()));
                    if let (Some(fetcher), Some(assignment)) = (&self.fetcher, assignment) {
                        fetcher.send(*assignment);
                    }
                    self.summary = summary;
                }
                SourceMessage::Advance(frontier) => self.queue.push_back(QueuedStep::Advance(frontier)),
                SourceMessage::End(summary) => self.queue.push_back(QueuedStep::End(summary)),
                SourceMessage::Done(counts) => {
                    if let Some(enumerator) = &mut self.enumerator {
                        enumerator.on_done(from, counts);
                    }
                }
                SourceMessage::StopFollowing => {
                    if let Some(enumerator) = &self.enumerator {
                        enumerator.follower.send(ToFollower::StopFollowing);
                    }
                }
                SourceMessage::Failed(error) => {
                    self.watcher.on_peer_error(&error);
                    self.end(Err(error));
                }
            }
        }
        if let Some(error) =
            self.context.check().err().or_else(|| self.watcher.lost()).filter(|_| self.outcome.is_none())
        {
            return self.end(Err(error));
        }
        match self.enumerator.as_mut().map(|enumerator| Ok((enumerator.work(&mut self.control)?, enumerator.summary))) {
            Some(Ok((true, summary))) => {
                self.control.broadcast(&SourceMessage::End(summary));
                self.enumerator = None;
            }
            Some(Ok((false, summary))) => self.summary = summary,
            Some(Err(error)) => self.fail(error),
            None => {}
        }
    }

    /// Returns the next output, if one is ready.
    pub fn next(&mut self) -> Result<Option<SourceOutput>> {
        let counts = match self.queue.front().filter(|_| self.outcome.is_none()) {
            None => return Ok(None),
            Some(QueuedStep::Version(timing, true)) => loop {
                let fetcher = self.fetcher.as_ref().filter(|_| !self.paused && self.context.sinks.accept_input());
                match fetcher.and_then(|fetcher| fetcher.results.try_recv().ok()).transpose()? {
                    None => return Ok(None),
                    Some(FetchEvent::Done(counts)) => break counts,
                    Some(FetchEvent::Updates(updates)) => match updates.epoch {
                        Some(epoch) if epoch < self.frontier && timing.drops_early => {}
                        epoch => {
                            return Ok(Some(SourceOutput::Updates(
                                epoch.unwrap_or(timing.epoch).min(timing.epoch).max(self.frontier),
                                updates,
                            )));
                        }
                    },
                }
            },
            Some(_) => SourceSummary::default(),
        };
        self.frontier = match self.queue.pop_front() {
            Some(QueuedStep::Version(timing, _)) => {
                self.control.send(COORDINATOR, SourceMessage::Done(counts));
                timing.frontier
            }
            Some(QueuedStep::Advance(frontier)) => frontier,
            Some(QueuedStep::End(summary)) => {
                self.summary = summary;
                self.end(Ok(()));
                return Ok(Some(SourceOutput::End));
            }
            None => return Ok(None),
        };
        Ok(Some(SourceOutput::Frontier(self.frontier)))
    }
}
