//! One worker's side of a source: it has its share of each version read, and moves its capability.

use std::collections::VecDeque;
use std::rc::Rc;

use differential_deltalake_core::error::{Error, Result, error};
use differential_deltalake_delta::source::fetch::FetchedUpdates;
use differential_deltalake_delta::source::step::SourceSummary;
use serde::{Deserialize, Serialize};
use timely::scheduling::Activator;

use super::io::{Fetched, SplitAssignment, Thread, ToFollower};
use super::split_enumerator::SplitEnumerator;
use crate::cluster::failure_watch::FailureWatcher;
use crate::context::DataflowContext;
use crate::control_channel::{COORDINATOR, ControlChannel};

/// When a version's updates happen.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Share {
    /// Of all its updates, or in a change log of the last.
    pub epoch: i64,
    pub frontier: i64,
    /// Whether a change log's rows from before the source's frontier are in the sinks already.
    pub drops_early: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum SourceMessage {
    /// With what has been read so far.
    Read(Share, Option<Box<SplitAssignment>>, SourceSummary),
    Advance(i64),
    End(SourceSummary),
    /// To the director: the sender has given its share of one more version.
    Done(SourceSummary),
    StopFollowing,
    Failed(Error),
}

enum Due {
    /// With whether anything is being fetched for it.
    Share(Share, bool),
    Advance(i64),
    End(SourceSummary),
}

/// What the operator is to do.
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
    pub fetcher: Option<Thread<SplitAssignment, Fetched>>,
    due: VecDeque<Due>,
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
            due: VecDeque::new(),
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

    /// The handle or the dataflow is gone.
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

    /// Takes in the mail, and directs.
    pub fn receive(&mut self) {
        while let Some((from, message)) = self.control.receive() {
            match message {
                _ if self.outcome.is_some() => {}
                SourceMessage::Read(share, order, summary) => {
                    self.due.push_back(Due::Share(share, order.is_some()));
                    self.fetcher.iter().zip(order).for_each(|(fetcher, order)| fetcher.send(*order));
                    self.summary = summary;
                }
                SourceMessage::Advance(frontier) => self.due.push_back(Due::Advance(frontier)),
                SourceMessage::End(summary) => self.due.push_back(Due::End(summary)),
                SourceMessage::Done(counts) => {
                    self.enumerator.iter_mut().for_each(|enumerator| enumerator.on_done(from, counts))
                }
                SourceMessage::StopFollowing => {
                    self.enumerator.iter().for_each(|enumerator| enumerator.follower.send(ToFollower::StopFollowing))
                }
                SourceMessage::Failed(error) => {
                    self.watcher.followed(&error);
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

    /// The next thing to do, if any can be done now.
    pub fn next(&mut self) -> Result<Option<SourceOutput>> {
        let counts = match self.due.front().filter(|_| self.outcome.is_none()) {
            None => return Ok(None),
            Some(Due::Share(share, true)) => loop {
                let fetcher = self.fetcher.as_ref().filter(|_| !self.paused && self.context.has_room());
                match fetcher.and_then(|fetcher| fetcher.results.try_recv().ok()).transpose()? {
                    None => return Ok(None),
                    Some(Fetched::Done(counts)) => break counts,
                    Some(Fetched::Updates(updates)) => match updates.epoch {
                        Some(epoch) if epoch < self.frontier && share.drops_early => {}
                        epoch => {
                            return Ok(Some(SourceOutput::Updates(
                                epoch.unwrap_or(share.epoch).min(share.epoch).max(self.frontier),
                                updates,
                            )));
                        }
                    },
                }
            },
            Some(_) => SourceSummary::default(),
        };
        self.frontier = match self.due.pop_front() {
            Some(Due::Share(share, _)) => {
                self.control.send(COORDINATOR, SourceMessage::Done(counts));
                share.frontier
            }
            Some(Due::Advance(frontier)) => frontier,
            Some(Due::End(summary)) => {
                self.summary = summary;
                self.end(Ok(()));
                return Ok(Some(SourceOutput::End));
            }
            None => return Ok(None),
        };
        Ok(Some(SourceOutput::Frontier(self.frontier)))
    }
}
